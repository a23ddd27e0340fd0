"""Random chains of updates through views give eager's values, in the results and in all of the arguments' storage.

`FXFUSER_TEST_PROGRAMS=3000` runs more of them, and `FXFUSER_TEST_SEED` others.
"""

import os
import random
import warnings

import pytest
import torch

import fxfuser
from fxfuser.rewrites.updates import in_place

import update_support
from support import check, replica

PROGRAMS = int(os.environ.get("FXFUSER_TEST_PROGRAMS", "24"))
PER_PART = 8
SCOPE = {"torch": torch, **vars(update_support)}
LAYOUTS = [lambda x: x, lambda x: x, lambda x: x[1:], lambda x: x[:, ::2], lambda x: x.permute(2, 0, 1)]


def view(choose, x):
    """Source text for a view of `{0}` that has at least one dimension."""
    dim, other = choose.randrange(x.dim()), choose.randrange(x.dim())
    start = choose.randrange(x.shape[dim])
    part = f"{{0}}[{':, ' * dim}{start}:{start + choose.randint(1, 4)}:{choose.choice([1, 1, 2])}]"
    choices = [part, part, f"{{0}}.transpose({dim}, {other})", "{0}.view(-1, {0}.size(-1))", "{0}.view(2, -1)"]
    choices += [f"{{0}}.split(2, {dim})[-1]", f"{{0}}.unsqueeze({dim})"]
    if x.dim() > 1:
        choices += [f"{{0}}.select({dim}, {start})", f"{{0}}.unbind({dim})[{start}]", "{0}.diagonal()"]
    return choose.choice(choices)


def scatter(choose, x, suffix):
    """`slots` holds 1 and 0, so no assignment collides."""
    dim = choose.randrange(x.dim())
    source = f"{{0}}.narrow({dim}, 0, 2)" + choose.choice(
        [" + {1}.amax()", " * 0 + 3", ".flip(0)", ".clone()" * len(suffix)]
    )
    choices = [f"{{0}}.index_{name}{suffix}({dim}, slots, {source})" for name in ("copy", "add")]
    choices += [f"{{0}}.index_fill{suffix}({dim}, slots[:1], 7)", f"{{0}}.index_put{suffix}((slots,), {{1}}.amin())"]
    return choose.choice(choices)


def update(choose, x):
    choices = ["{0}.add_({1}.amax())", "{0}.fill_(2)", "{0}.copy_({0}.flip(0))", "{0}.copy_({1} + 0)"]
    choices += ["add_into({0}, {1}.amin())", "add_into_each([{0}[:1], {0}[1:]], {1}.amax())"]
    choices += ["add_into_both({0}, None, {1}.amax())", "add_into_both({0}, {1}, {0}[:1])"]
    return choose.choice(
        [*choices, *(scatter(choose, x, "_") for _ in range(4)), f"{{0}}.copy_({scatter(choose, x, '')})"]
    )


def value(choose, x):
    """A new tensor: from a kernel, from the library, or as another version of `{0}`."""
    choices = ["{0}.clone()", "{0} + 1", "{0} @ torch.ones_like({0}).flatten()[:1].expand({0}.size(-1), 4)"]
    choices += ["{0}.sort(-1)[0]"]
    if not x.storage_offset():  # Eager's result would keep the offset, and torch traces it without.
        choices += ["{0}.slice_scatter({0}[:1] * 2, 0, 0, 1)", "{0}.slice_scatter({0}[:-1], 0, 1)"]
    return choose.choice([*choices, scatter(choose, x, ""), scatter(choose, x, "")])


def program(choose):
    """Source text and arguments. Each step is tried in eager, and dropped if eager refuses it."""
    args = [choose.choice(LAYOUTS)(torch.randint(-3, 4, (4, 6, 5)).double()) for _ in range(2)]
    values = {f"v{k}": replica(arg) for k, arg in enumerate(args)}
    lines = ["def program(v0, v1, slots):"]
    for _ in range(choose.choice([6, 10, 14])):
        first, second = (choose.choice([*values, *list(values)[-2:] * 2]) for _ in range(2))
        step = choose.choice([view, view, view, update, update, update, value])
        text = step(choose, values[first]).format(first, second)
        try:
            result = eval(text, {**SCOPE, "slots": torch.tensor([1, 0])}, values)
        except (RuntimeError, IndexError):
            continue
        if step is update:
            lines.append(f"    {text}")
        elif result.numel():
            lines.append(f"    v{len(values)} = {text}")
            values[f"v{len(values)}"] = result
    names = choose.sample(list(values), k=min(4, len(values)))
    results = [choose.choice(["{}", "{} * 2", "{}.sort(0)[0]"]).format(name) for name in names]
    return "\n".join([*lines, f"    return {', '.join(results)}, slots + 1"]), args


@pytest.mark.parametrize("part", range(-(-PROGRAMS // PER_PART)))
def test_random_updates_match_eager(device, part, monkeypatch):
    monkeypatch.setattr(in_place, "_BYTES_PER_LAUNCH", 1)
    warnings.filterwarnings("ignore", ".*returns a view of an updated argument", fxfuser.FallbackWarning)
    choose = random.Random(int(os.environ.get("FXFUSER_TEST_SEED", "0")) << 16 | part)
    for _ in range(PER_PART):
        source, args = program(choose)
        print(source, [(t.shape, t.stride(), t.storage_offset()) for t in args], sep="\n")
        exec(source, scope := dict(SCOPE))
        args = [
            t.new_empty(0, device=device).set_(
                t.untyped_storage().to(device=device), t.storage_offset(), t.shape, t.stride()
            )
            for t in (*args, torch.tensor([1, 0]))
        ]
        is_symbolic = part % 3 == 2
        report = check(scope["program"], *args, dynamic=is_symbolic, fallbacks=None, rtol=0, atol=0)
        assert report.kernels or is_symbolic
