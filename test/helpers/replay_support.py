"""A stand-in for CUDA graphs, which replays a run at the addresses that it was captured with."""

import ctypes
import types

import torch

from support import tensors


def memory_of(tensor):
    """The bytes at a storage's address, whoever owns them by then."""
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), dtype=torch.uint8)


class StandIn:
    total_bytes = 1 << 40
    current_stream = is_capturing = staticmethod(int)

    def capture(self, run, arguments, shares):
        fixed = [
            memory_of(x).view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset()) if torch.is_tensor(x) else x
            for x in arguments
        ]
        before, state = [(memory, memory.clone()) for memory in map(memory_of, tensors(fixed))], torch.get_rng_state()
        results = run(arguments)
        torch.set_rng_state(state)
        for memory, contents in before:
            memory.copy_(contents)
        taken = {memory.data_ptr() for memory, _ in before}
        # A capture holds the value of a Python float, and not the address of the tensor that it came in.
        fixed = [x.clone() if torch.is_tensor(x) and (x.dtype, x.dim()) == (torch.float64, 0) else x for x in fixed]
        made = {k: memory_of(x) for k, x in enumerate(results) if torch.is_tensor(x)}
        made = {k: memory.fill_(255) for k, memory in made.items() if memory.data_ptr() not in taken}

        def again():
            results = run(fixed.copy())
            for k, memory in made.items():
                memory.copy_(memory_of(results[k]))

        return types.SimpleNamespace(replay=again, bytes=sum(map(len, made.values()))), results
