"""One step of decoding, at other batches and sizes than `llama_1b_decode` has."""

from benchmarks.networks.network import network
from benchmarks.networks.standard import decoder

decoding = network("decode")


@decoding
def llama_1b_decode_batch_4(n):
    return decoder(2048, 8192, 32, 8, n(16, 1), n(128256, 512), n(2048, 16), batch=4)


@decoding
def llama_1b_decode_batch_16(n):
    return decoder(2048, 8192, 32, 8, n(16, 1), n(128256, 512), n(2048, 16), batch=16)


@decoding
def qwen_1_5b_decode(n):
    """The sizes of Qwen2.5-1.5B."""
    return decoder(1536, 8960, 12, 2, n(28, 1), n(151936, 512), n(4096, 16), batch=1)
