"""The check that no updated argument overlaps another, which looks only at what moves from call to call."""

import pytest
import torch

from fxfuser.runtime import overlap


@pytest.mark.parametrize("size", [16, None], ids=["a fixed size", "a symbolic size"])
def test_an_input_that_moves_is_still_held_against_every_updated_tensor(monkeypatch, size):
    memory, sweeps, sweep = torch.zeros(64), [], overlap._refuse_overlap
    monkeypatch.setattr(overlap, "_refuse_overlap", lambda *args: sweeps.append(sweep(*args)))
    weight, caches = memory[:8], [memory[16:24], memory[40:44]]
    check = overlap.OverlapCheck([(32, False, 0), (32, True, 1), (16, True, 2), (size, False, 3)])
    for start in range(60):
        arguments = [weight, *caches, memory[start : start + 4]]
        if 12 < start < 24 or 36 < start < 44:
            with pytest.raises(overlap.UnplannedArguments):
                check(arguments)
        else:
            check(arguments)
    assert len(sweeps) <= 2
    with pytest.raises(overlap.UnplannedArguments):
        check([weight, memory[4:12], caches[1], memory[60:]])
