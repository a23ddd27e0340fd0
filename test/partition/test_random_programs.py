"""Random programs of views, pointwise ops, reductions and updates give eager's values, strides and aliasing.

`FXFUSER_TEST_PROGRAMS=5000` runs more of them, and `FXFUSER_TEST_SEED` others.
"""

import os
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from support import check, replica

PROGRAMS = int(os.environ.get("FXFUSER_TEST_PROGRAMS", "120"))
SIZES = st.sampled_from([5, 8, 3, 7, 2, 12, 1, 16, 33])
MOST_ELEMENTS = 20_000


@st.composite
def inputs(draw):
    """Whole numbers, so that sums are exact in any order; permuted, with gaps, offsets and zero strides."""
    sizes = [draw(SIZES) for _ in range(draw(st.sampled_from([2, 3, 1, 2, 3, 0])))]
    strides, span = [0] * len(sizes), 1
    for dim in draw(st.permutations(range(len(sizes)))):
        if draw(st.integers(0, 9)):
            strides[dim] = span * draw(st.sampled_from([1, 1, 1, 2])) + draw(st.sampled_from([0, 0, 0, 1]))
            span = strides[dim] * sizes[dim]
    offset = draw(st.sampled_from([0, 0, 1, 4, 7]))
    dtype = draw(st.sampled_from([torch.float32, torch.float32, torch.float64, torch.int32, torch.int64]))
    storage = torch.randint(-4, 5, (offset + span,), generator=torch.Generator().manual_seed(span)).to(dtype)
    return storage.as_strided(sizes, strides, offset)


def view(draw, x):
    """Source text for a view of `{0}`."""
    if not x.dim() or not x.numel():
        return draw(st.sampled_from(["{0}.unsqueeze(0)", "{0}.expand(3, *{0}.shape)"]))
    dim = draw(st.integers(0, x.dim() - 1))
    size, other = x.shape[dim], draw(st.integers(0, x.dim() - 1))
    start, length = draw(st.integers(0, size - 1)), draw(st.integers(1, size))
    factor = draw(st.sampled_from([k for k in range(1, 34) if x.numel() % k == 0]))
    choices = [
        f"{{0}}[{':, ' * dim}{start}:{start + length}:{draw(st.integers(1, 3))}]",
        f"{{0}}.permute({draw(st.permutations(range(x.dim())))})",
        f"{{0}}.reshape({factor}, -1)",
        f"{{0}}.select({dim}, {start})",
        f"{{0}}.split({length}, {dim})[-1]",
        f"{{0}}.unbind({dim})[{start}]",
        f"{{0}}.unsqueeze({dim}).expand({[*x.shape[:dim], draw(SIZES), *x.shape[dim:]]})",
        f"{{0}}.unfold({dim}, {length}, {draw(st.integers(1, 3))})",
        "{0}.flatten()",
        "{0}.squeeze()",
        f"{{0}}.diagonal({draw(st.integers(-1, 1))}, {dim}, {other})" if other != dim else f"{{0}}.unsqueeze({dim})",
        f"({{0}} + 1).as_strided(({-(-x.numel() // 3)},), (2,), {draw(st.integers(0, x.numel() // 4))})",
    ]
    return draw(st.sampled_from(choices))


def pointwise(draw, x):
    dim = draw(st.integers(-1, max(0, x.dim() - 1)))
    choices = ["{0} + {1}", "torch.maximum({0}, {1})", "torch.where({0} > 0, {1}, {0})", "{0} * {1}.sign()", "{0} - 1"]
    choices += [
        "-{0}",
        "{0}.abs()",
        "{0}.clone()",
        "{0}.contiguous()",
        "{0}.double()",
        "{0}.int()",
        f"{{0}}.flip({dim})",
    ]
    choices += [f"torch.cat([{{0}}, {{1}}], {dim})", f"torch.cat([{{0}} * 2, {{0}}], {dim})"]
    choices += [f"F.pad({{0}}, ({draw(st.integers(-1, 4))}, {draw(st.integers(-1, 4))}), value=2)"]
    return draw(st.sampled_from(choices))


def reduction(draw, x):
    dims = draw(st.lists(st.integers(0, max(0, x.dim() - 1)), min_size=1, unique=True))
    keep = draw(st.booleans())
    choices = [f"{{0}}.sum({dims}, {keep}) % 64", f"{{0}}.amax({dims}, {keep})", f"{{0}} - {{0}}.amin({dims}, True)"]
    return draw(st.sampled_from([*choices, f"{{0}}.cumsum({dims[0]}) % 64"]))


def lookup(draw, x):
    """Sums of whole numbers do not depend on the order of a scatter's atomics."""
    dim = draw(st.integers(0, max(0, x.dim() - 1)))
    places = f"{{1}}.long() % {{0}}.size({dim})"
    choices = [f"{{0}}.gather({dim}, {places})", f"{{0}}.index_select({dim}, ({places}).flatten()[:9])"]
    choices += [f"{{0}}.scatter_add({dim}, {places}, {{1}}) % 64", f"{{0}}.scatter({dim}, {places}, 5)"]
    choices += [f"{{0}}.argmax({dim})", f"{{0}}.min({dim})[0]", f"{{0}}.roll({draw(st.integers(-3, 3))}, {dim})"]
    return draw(st.sampled_from(choices))


def update(draw, x):
    # The right-hand side is fresh: eager does not define an update from an overlapping tensor.
    return draw(
        st.sampled_from(["{0}.add_(3)", "{0}.neg_()", "{0}.sub_({1} + 1)", "{0}.copy_({1} + 1)", "{0}.zero_()"])
    )


def overlaps_itself(x):
    places = torch.arange(x.untyped_storage().nbytes() // x.itemsize).as_strided(
        x.shape, x.stride(), x.storage_offset()
    )
    return places.unique().numel() < x.numel()


@st.composite
def programs(draw):
    """Source text and arguments. Each step is tried in eager, and dropped if eager refuses it."""
    args = draw(st.lists(inputs(), min_size=1, max_size=3))
    values = {f"v{k}": replica(arg) for k, arg in enumerate(args)}
    lines = [f"def program({', '.join(values)}):"]
    # Functionalization cannot write back through a view that repeats elements, even to a part that does not.
    frozen = {name for name, value in values.items() if overlaps_itself(value)}
    for _ in range(draw(st.sampled_from([8, 12, 4, 16]))):
        first, second = (draw(st.sampled_from([*reversed(values), *list(values)[-2:] * 2])) for _ in range(2))
        step = draw(st.sampled_from([pointwise, view, reduction, view, pointwise, update, lookup]))
        template = step(draw, values[first])
        if step is update and first in frozen:
            continue
        for operand in (second, first):
            try:
                result = eval(text := template.format(first, operand), {"torch": torch, "F": F}, values)
            except (RuntimeError, IndexError):
                continue
            if result.numel() <= MOST_ELEMENTS:
                name = f"v{len(values)}"
                is_alias = result.untyped_storage().data_ptr() == values[first].untyped_storage().data_ptr()
                if (
                    overlaps_itself(result)
                    or (is_alias and first in frozen)
                    or "as_strided" in text
                    or "unfold" in text
                ):
                    frozen.add(name)
                values[name] = result
                lines.append(f"    {name} = {text}")
            break
    returned = draw(st.lists(st.sampled_from(list(values)), max_size=2, unique=True))
    returned += [
        name for name in list(values)[len(args) : -1] if len(re.findall(rf"\b{name}\b", "\n".join(lines))) == 1
    ]
    return "\n".join([*lines, f"    return {', '.join([*returned, list(values)[-1]])},"]), args


@pytest.mark.filterwarnings("ignore:.*returns a view of an updated argument:fxfuser.FallbackWarning")
@pytest.mark.parametrize(("part", "sizes"), list(enumerate(["known", "known", "symbolic", "symbolic and tuned"])))
def test_random_programs_match_eager(device, part, sizes, monkeypatch):
    if "tuned" in sizes:
        monkeypatch.setattr("fxfuser.lowering.variants.SMALL_WORK", 0)

    @seed(int(os.environ.get("FXFUSER_TEST_SEED", "0")) * 4 + part)
    @settings(max_examples=PROGRAMS // 4, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(programs())
    def matches_eager(program):
        source, args = program
        scope = {"torch": torch, "F": F}
        exec(source, scope)
        moved = [
            t.new_empty(0, device=device).set_(
                t.untyped_storage().to(device=device), t.storage_offset(), t.shape, t.stride()
            )
            for t in args
        ]
        check(scope["program"], *moved, dynamic=sizes != "known", rtol=0, atol=0)

    matches_eager()
