"""Random programs of views, pointwise ops, reductions and updates give eager's values, strides and aliasing.

They also hold random ops, autocast regions, checkpoints, branches and nested compile regions, and some are trained.
Those that start from an image, in either layout, add convolutions, norms, pooling and upsampling.
`FXFUSER_TEST_PROGRAMS=3000` runs more of them, in parts that `pytest -n` spreads, and `FXFUSER_TEST_SEED` others.
`FXFUSER_TEST_SHRINK=1` shrinks a program that fails.
"""

import math
import os
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, assume, given, note, seed, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import fxfuser
from fxfuser.core.warnings import warn_once
from fxfuser.inspection.report import Report

from support import check, layout, logging_backend, replica

PROGRAMS = int(os.environ.get("FXFUSER_TEST_PROGRAMS", "80"))
PER_PART = 20
# Shrinking a failed program compiles hundreds of others.
PHASES = [Phase.generate, Phase.shrink] if os.environ.get("FXFUSER_TEST_SHRINK") else [Phase.generate]
SIZE_KINDS = ["known", "known", "symbolic", "symbolic and specialized"]
SIZES = st.sampled_from([5, 8, 3, 7, 2, 12, 1, 16, 33])
MOST_ELEMENTS = 20_000
LEFT_TO_PYTORCH = re.compile(r"rand|bernoulli|uniform|dropout|rng_state|cond|convolution|\b(b?mm|mv|dot)\b")
# The backward of an `unbind` can be a long `stack`, and a diagonal that is updated can be empty.
BEYOND_A_KERNEL = re.compile("it joins more than 32 tensors|its result is pinned or empty")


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


@st.composite
def images(draw):
    """A batch of signals, images or volumes, in the default layout or channels-last."""
    sides = draw(st.lists(st.sampled_from([4, 3, 6, 1]), min_size=1, max_size=3))
    sizes = draw(st.sampled_from([2, 3, 1])), draw(st.sampled_from([8, 16, 6, 1])), *sides
    image = torch.randint(-4, 5, sizes, generator=torch.Generator().manual_seed(sum(sizes))).float()
    return channels_last(image) if draw(st.booleans()) else image


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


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


def random_op(draw, x):
    """Whole numbers again. The results are left unused in some, which must still move the generator."""
    choices = ["{0} + torch.randint_like({0}, 5)", "{0} * (torch.rand({0}.shape, device={0}.device) > 0.5)"]
    choices += ["{0} - torch.randn_like({0}.float()).sign()", "(torch.randperm(7, device={0}.device), {0} + 1)[1]"]
    choices += ["F.dropout({0}.float(), 0.5)", "F.dropout({0}, 0.5, False)"]
    choices += ["({0}.detach().float().clone().uniform_(), -{0})[1]", "{0} * torch.empty_like({0}).bernoulli_(0.5)"]
    return draw(st.sampled_from(choices))


def autocast(draw, x):
    """A matmul of numbers that bfloat16 holds. Its dtype shows whether autocast applied, and so does its rounding."""
    dtype, is_on = draw(st.sampled_from(["bfloat16", "float16"])), draw(st.sampled_from([True, True, False]))
    return f"product({{0}}.float() % 16, {{1}}.detach().float() % 16, torch.{dtype}, {is_on})"


def product(a, b, dtype, is_on):
    with torch.autocast(a.device.type, dtype, is_on):
        result = a @ b.transpose(-1, -2)
    return result.float() + result.itemsize


def convolution(draw, x):
    if not 3 <= x.dim() <= 5:
        return "{0}.reshape(1, -1, *{0}.shape[-2:])"
    groups = draw(st.sampled_from([k for k in (1, 1, 2, x.shape[1]) if k and x.shape[1] % k == 0]))
    width, stride = draw(st.sampled_from([(3, 1), (1, 1), (3, 2), (2, 2)]))
    is_transposed, has_bias, is_channels_last = (draw(st.booleans()) for _ in range(3))
    return f"convolve({{0}}, {{1}}, {groups}, {width}, {stride}, {is_transposed}, {has_bias}, {is_channels_last})"


def convolve(x, other, groups, width, stride, is_transposed, has_bias, is_channels_last):
    """A convolution of numbers that TF32 holds. Its weight and bias depend on `other`, and so get gradients."""
    channels, rank = x.shape[1], x.dim() - 2
    shape, first = (channels, channels // groups, *[width] * rank), other.flatten()[0].float()
    weight = (torch.arange(math.prod(shape), device=x.device).view(shape) // 2 + first) % 3 - 1
    weight = channels_last(weight) if is_channels_last else weight
    bias = (torch.arange(channels, device=x.device) + first) % 5 if has_bias else None
    call = getattr(F, f"conv{'_transpose' * is_transposed}{rank}d")
    return call(x.float() % 8, weight, bias, stride, (width - 1) // 2, groups=groups)


def norm(draw, x):
    if x.dim() < 3:
        return "whole(F.layer_norm({0}.double(), {0}.shape[-1:], eps=1))"
    groups = draw(st.sampled_from([k for k in (2, 1, x.shape[1]) if k and x.shape[1] % k == 0]))
    affine = "*[torch.arange({0}.shape[1], device={0}.device).double() % 3 + 1] * 2"
    choices = [f"F.group_norm({{0}}.double(), {groups}, {affine}, eps=1)", "F.instance_norm({0}.double(), eps=1)"]
    choices += [f"F.batch_norm({{0}}.double(), None, None, {affine}, True, eps=1)"]
    choices += ["F.layer_norm({0}.double().movedim(1, -1), {0}.shape[1:2], eps=1).movedim(-1, 1)"]
    return f"whole({draw(st.sampled_from(choices))})"


def whole(y):
    """Rounds a float64 result to whole numbers, away from any tie. The gradient passes through."""
    y = y * 3.7 + 0.123
    return (y + (y.round() - y).detach()).float()


def resampling(draw, x):
    rank = min(max(x.dim() - 2, 1), 3)
    choices = [f"F.max_pool{rank}d({{0}}.float().relu(), 3, 2, 1)", f"F.avg_pool{rank}d({{0}}.float() * 8, 2)"]
    return draw(st.sampled_from([*choices, "F.interpolate({0}.float(), scale_factor=2)", "channels_last({0})"]))


def subgraph(draw, x):
    """Any other step, or another subgraph, as the body of a checkpoint, a nested region or a branch."""
    kind = draw(st.sampled_from(["checkpoint", "region", "cond", "checkpoint"]))
    steps = [pointwise, random_op, reduction, lookup, autocast, subgraph, update, view]
    step = draw(st.sampled_from([pointwise, reduction] if kind == "cond" else steps))
    body = step(draw, x).format("a", "b")
    if step is update:
        body = body.replace("a.", "(a + 1).", 1)
    if kind == "cond":
        branches = (f"lambda a, b: ({body}).contiguous() {sign} 1" for sign in "+-")
        return f"cond({{0}}.sum() > 0, {', '.join(branches)}, [{{0}}.detach().clone(), {{1}}.detach().clone()])"
    if kind == "region":
        return f"region(lambda a, b: ({body}) + 1, {{0}}, {{1}} + 1)"
    return f"checkpoint(lambda a, b: ({body}) + 1, {{0}}, {{1}}, use_reentrant=False)"


def cond(is_true, first, second, operands):
    """`torch.cond`, which in eager would compile its branches at each call."""
    if torch.compiler.is_compiling():
        return torch.cond(is_true, first, second, operands)
    return (first if is_true else second)(*operands)


def new_scope():
    region = torch.compiler.nested_compile_region(lambda body, a, b: body(a, b))
    helpers = {helper.__name__: helper for helper in (checkpoint, cond, product, convolve, whole, channels_last)}
    return {"torch": torch, "F": F, "region": region, **helpers}


def overlaps_itself(x):
    places = torch.arange(x.untyped_storage().nbytes() // x.itemsize).as_strided(
        x.shape, x.stride(), x.storage_offset()
    )
    return places.unique().numel() < x.numel()


@st.composite
def programs(draw, is_trained, has_images):
    """Source text and arguments. Each step is tried in eager, and dropped if eager refuses it.

    Programs to be trained update nothing, since autograd refuses most updates.
    """
    args = draw(st.lists(inputs(), min_size=1, max_size=3))
    if has_images:
        args[0] = draw(images())
    if is_trained:
        args[0] = args[0].double()
    values = {f"v{k}": replica(arg) for k, arg in enumerate(args)}
    lines = [f"def program({', '.join(values)}):"]
    # Functionalization cannot write back through a view that repeats elements, even to a part that does not.
    frozen = {name for name, value in values.items() if overlaps_itself(value)}
    steps = [pointwise, view, reduction, subgraph, view, pointwise, random_op, lookup, autocast]
    steps += [subgraph, random_op] if is_trained else [update, update]
    if has_images:
        steps = [convolution, norm, resampling, *steps, *[convolution, norm] * 4, resampling]
    for _ in range(draw(st.sampled_from([6, 4, 8] if is_trained else [8, 12, 4, 16]))):
        first, second = (draw(st.sampled_from([*reversed(values), *list(values)[-2:] * 2])) for _ in range(2))
        step = draw(st.sampled_from(steps))
        template = step(draw, values[first])
        if step is update and first in frozen:
            continue
        for operand in (second, first):
            try:
                result = eval(text := template.format(first, operand), new_scope(), values)
            except (RuntimeError, IndexError, ValueError):
                continue
            # A float16 product can overflow, and a CPU turns infinity into another integer than a GPU does.
            if result.numel() <= MOST_ELEMENTS and result.isfinite().all():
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
    # The sum is work that only a kernel of ours can have done.
    return "\n".join([*lines, f"    return {', '.join([*returned, list(values)[-1]])}, v0 + 1"]), args


def check_inference(fn, args, dynamic):
    """`check`, with the same draws in eager and compiled, and with a last one that shows where the generator stands."""

    def program(*args):
        if not torch.compiler.is_compiling():
            torch.manual_seed(1)
        results = fn(*args), torch.rand(2, device=args[0].device)
        if not torch.compiler.is_compiling():
            torch.manual_seed(1)  # For the compiled call, which `check` makes next.
        return results

    return check(program, *args, dynamic=dynamic, fallbacks=None, rtol=0, atol=0)


def trained(fn, args):
    """The results of `fn`, the gradient of their sum for its first argument, and a draw after the backward."""
    args = [replica(args[0]).requires_grad_(), *map(replica, args[1:])]
    torch.manual_seed(1)
    results = fn(*args)
    (gradient,) = torch.autograd.grad(sum(result.sum() for result in results if result.requires_grad), args[0])
    return results, gradient, torch.rand(2, device=gradient.device)


def check_training(fn, args, dynamic, budget, is_rounded):
    ran = []
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        actual = trained(torch.compile(fn, backend=logging_backend(ran), fullgraph=True, dynamic=dynamic), args)
    expected = trained(fn, args)
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=0)
    # Ties share the gradient of a maximum, so gradients are not whole numbers, and some pass through 16 bits.
    scale = 2**-6 if is_rounded else 2**-18
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=scale * expected[1].abs().max().item())
    torch.testing.assert_close(actual[2:], expected[2:], rtol=0, atol=0)
    assert [*map(layout, actual[0])] == [*map(layout, expected[0])]
    return Report(ran)


PARTS = [
    pytest.param(part, kind == "images", id=f"{part}-{kind}", marks=[] if part in quick else pytest.mark.slow)
    for kind, quick in (("plain", (0, 2)), ("images", (0, 1)))
    for part in range(-(-PROGRAMS // PER_PART))
]


@pytest.mark.parametrize(("part", "has_images"), PARTS)
def test_random_programs_match_eager(device, part, has_images, monkeypatch):
    sizes, count = SIZE_KINDS[part % 4], PER_PART // 2 if has_images else PER_PART
    monkeypatch.setenv("FXFUSER_EAGER_RANDOM", "1")
    if "specialized" in sizes:
        monkeypatch.setattr("fxfuser.lowering.variants.SMALL_WORK", 0)

    @seed(int(os.environ.get("FXFUSER_TEST_SEED", "0")) << 16 | part)
    @settings(max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck), phases=PHASES)
    @given(st.data())
    def matches_eager(data):
        budget = data.draw(st.sampled_from([None, 1.0, None, None, 0.0]), label="the memory budget, if it is trained")
        source, args = data.draw(programs(is_trained=budget is not None, has_images=has_images))
        note(f"{source}\n# {[(t.dtype, t.shape, t.stride(), t.storage_offset()) for t in args]}")
        scope = new_scope()
        exec(source, scope)
        moved = [
            t.new_empty(0, device=device).set_(
                t.untyped_storage().to(device=device), t.storage_offset(), t.shape, t.stride()
            )
            for t in args
        ]
        warn_once.cache_clear()
        with warnings.catch_warnings(record=True) as excuses:
            warnings.filterwarnings("always", ".*returns a view of an updated argument", fxfuser.FallbackWarning)
            try:
                if budget is None:
                    report = check_inference(scope["program"], moved, sizes != "known")
                else:
                    is_rounded = "product" in source or (device == "cuda" and "convolve" in source)  # In TF32.
                    report = check_training(scope["program"], moved, sizes != "known", budget, is_rounded)
            except torch._dynamo.exc.TorchRuntimeError:
                # At some symbolic sizes, Dynamo cannot match the strides of two branches. No backend is called.
                assume(sizes == "known" or "cond(" not in source)
                raise
        reasons = [str(each.message) for each in excuses if each.category is fxfuser.FallbackWarning]
        assert all("returns a view of an updated argument" in reason for reason in reasons)
        assert report.kernels or reasons
        left = (p for p in report.partitions if not any(map(BEYOND_A_KERNEL.search, p.reasons)))
        assert all(LEFT_TO_PYTORCH.search(op) for partition in left for op in partition.fallbacks), str(report)

    matches_eager()
