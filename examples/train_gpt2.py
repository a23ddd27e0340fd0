"""Trains GPT-2 from scratch under bf16 autocast, in eager and with fxfuser, and compares the loss curves.

python examples/train_gpt2.py [--steps 100]

The model and its AdamW step are compiled. The text is Python's own documentation, byte by byte, so nothing is
downloaded. The trained model then generates text, compiled and not.
Without a GPU a tiny model runs in the emulator.
"""

import argparse
import copy
import time
from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import fxfuser  # noqa: F401  (registers the backend in a checkout that is not installed)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES, BATCH, LENGTHS = {}, 8, (384, 448, 512)
if DEVICE == "cpu":
    SIZES, BATCH, LENGTHS = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 256}, 2, (16, 24)


def batches(steps):
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    for step in range(steps):
        length = LENGTHS[step % len(LENGTHS)]
        starts = torch.randint(len(text) - length, (BATCH, 1))
        yield text[starts + torch.arange(length)].to(DEVICE)


def train(model, data, wrap):
    """The loss at each step, and the seconds that each took."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=True)
    forward, update = wrap(model), wrap(optimizer.step)
    losses, seconds = [], []
    for ids in data:
        start = time.perf_counter()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = forward(ids, labels=ids).loss
        loss.backward()
        update()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return torch.tensor(losses), torch.tensor(seconds)


@torch.no_grad()
def generate(model):
    """Greedy tokens in float32 with a KV cache: eager's, and then the compiled model's."""
    prompt = torch.tensor([list(b"The ")], device=DEVICE)
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": LENGTHS[0] // 8, "use_cache": True}
    options["no_repeat_ngram_size"] = 2  # So briefly trained, it would only ever write spaces.
    expected = model.eval().generate(prompt, **options)
    model.forward = torch.compile(model.forward, backend="fxfuser")
    return expected, model.generate(prompt, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = GPT2Config(**SIZES, **no_dropout, bos_token_id=0, eos_token_id=0, pad_token_id=0, use_cache=False)
    model, data = GPT2LMHeadModel(config).to(DEVICE), list(batches(steps))
    model.loss_type = "ForCausalLM"

    eager, eager_seconds = train(copy.deepcopy(model), data, lambda fn: fn)
    ours, our_seconds = train(model, data, lambda fn: torch.compile(fn, backend="fxfuser"))

    print("step    eager  fxfuser")
    for step in sorted({*range(0, steps, 10), steps - 1}):
        print(f"{step + 1:>4}  {eager[step]:7.4f}  {ours[step]:7.4f}")
    gap = ((ours - eager) / eager).abs().max()
    print(f"\nThe curves differ by at most {gap:.2%}.")
    print(f"Median step: eager {1000 * eager_seconds.median():.1f} ms, fxfuser {1000 * our_seconds.median():.1f} ms.")
    print(f"Its first two steps, which compile, took {our_seconds[:2].sum():.0f} s.")
    torch.testing.assert_close(ours, eager, rtol=0.02, atol=0)

    expected, tokens = generate(model)
    torch.testing.assert_close(tokens, expected)
    print(f"generate() gives eager's {tokens.shape[1]} tokens: {''.join(map(chr, tokens[0].tolist()))!r}")


if __name__ == "__main__":
    main()
