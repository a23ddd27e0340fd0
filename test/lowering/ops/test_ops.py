"""Each op of the table against eager, on every dtype that eager takes, edge values included."""

import operator

import pytest
import torch
import torch.nn.functional as F

import fxfuser
from fxfuser.core.warnings import warn_once
from fxfuser.decompositions import decompositions
from fxfuser.lowering.ops import OPS

from support import DTYPES, FLOATS, INTEGERS, check, check_calls, edge_values, run_compiled, tensors


def named(names):
    return {name: getattr(torch, name) for name in names.split()}


UNARY = named("""
    abs neg sign sgn reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf erfc sin cos tan asin acos atan
    sinh cosh tanh asinh acosh atanh floor ceil trunc round sigmoid relu isnan isinf isfinite signbit logical_not
    bitwise_not nan_to_num clone square zeros_like ones_like
""")
UNARY |= {"silu": F.silu, "leaky_relu": F.leaky_relu, "relu6": F.relu6}
UNARY |= {f"pow {n}": lambda x, n=n: x**n for n in (0, 1, 2, 3, 5, -1, -2, 0.5, -0.5, 1.7)}
UNARY |= {
    "add scalar": lambda x: x + 3,
    "add wrapping scalar": lambda x: x + 300,
    "rsub": lambda x: 2.5 - x,
    "mul scalar": lambda x: x * 0.3,
    "div scalar": lambda x: x / 4,
    "div by zero": lambda x: x / 0,
    "floor divide scalar": lambda x: x // 2,
    "remainder scalar": lambda x: x % 3,
    "scalar power": lambda x: 2 ** x.clamp(0, 5),
    "compare scalar": lambda x: (x > 0.3, x == 2, x <= 1),
    "clamp": lambda x: (x.clamp(1, 7), x.clamp(min=0.5), x.clamp_max(2), x.clamp(7, 1)),
    "masked_fill": lambda x: x.masked_fill(x > 1, 1),
    "nan_to_num given": lambda x: x.nan_to_num(1.0, 2.0, 3.0),
    "full_like": lambda x: torch.full_like(x, 1),
    "mask scalar": lambda x: (x & 6, 1 | x, x ^ 1, (x + 0) << 2, (x + 0) >> 1),
}
BINARY = named("""
    add sub mul div maximum minimum fmax fmin atan2 copysign eq ne lt le gt ge logical_and logical_or logical_xor
    bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift pow
""")
BINARY |= {
    "where": lambda a, b: torch.where(a > b, a, b),
    "clamp tensor": lambda a, b: (a.clamp(min=b), a.clamp(max=b)),
    "shift": lambda a, b: (a << b, a >> b),
}
# Sums of products and quotients cancel or overflow at the edges, and there eager's own kernels differ.
MODERATE = {
    "add alpha": lambda a, b: torch.add(a, b, alpha=2),
    "addcmul": lambda a, b: (torch.addcmul(a, a, b), torch.addcmul(a, a, b, value=2)),
    "addcdiv": lambda a, b: torch.addcdiv(a, a, b, value=0.5),
    "lerp": lambda a, b: (torch.lerp(a, b, 0.25), torch.lerp(a, b, 0.75), torch.lerp(a, b, b / 8)),
    "gelu": lambda a, b: (F.gelu(a), F.gelu(a, approximate="tanh")),
    "floor divide": operator.floordiv,
    "trunc divide": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "remainder": torch.remainder,
    "fmod": torch.fmod,
}


def test_eager_accepts_each_entry_of_the_tables():
    """Otherwise `check_table` would leave it out for every dtype."""
    for table, arity in ((UNARY, 1), (BINARY, 2), (MODERATE, 2)):
        for name, function in table.items():
            trials = ([torch.ones(2, dtype=dtype)] * arity for dtype in (torch.float32, torch.int64))
            assert any(accepts(function, args) for args in trials), name


def accepts(function, args):
    try:
        function(*args)
    except (RuntimeError, NotImplementedError, TypeError):
        return False
    return True


def check_table(table, *args):
    """One graph holds every entry that eager accepts for these arguments."""
    accepted = {name: function for name, function in table.items() if accepts(function, args)}
    assert accepted

    def all_of_them(*args):
        return {name: function(*args) for name, function in accepted.items()}

    return check(all_of_them, *args)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_unary_ops(device, dtype):
    table = dict(UNARY)
    if device == "cpu" and dtype is not torch.bool:
        # CPU eager takes these powers by other routes than CUDA eager, which governs; they differ at the extremes.
        for name in ("pow 0.5", "pow -0.5", "pow -2", "pow 3", "pow 1.7"):
            table[name] = lambda x, power=table[name]: power(x.where((x.abs() > 0.1) & (x.abs() < 31), 1))
    check_table(table, edge_values(dtype).to(device))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_binary_ops(device, dtype):
    edges = edge_values(dtype).to(device)
    check_table(BINARY, edges[:, None], edges.clone())


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS], ids=str)
def test_ops_of_several_steps(device, dtype):
    values = torch.tensor([1, 2, 3, 7, 12, -1, -2, -3, -12, 0.5, -1.25, 5.5], device=device)
    values = values if dtype.is_floating_point else values[:5] if dtype is torch.uint8 else values[:9]
    check_table(MODERATE, values.to(dtype)[:, None], values.to(dtype).clone())


def in_place(name):
    return lambda a, b: getattr(a + 0, name)(
        *{"zero_": (), "fill_": (2,), "masked_fill_": (b > 1, 2), "tril_": (), "cumsum_": (1,)}.get(name, (b,))
    )


@pytest.mark.parametrize("orders", [((2, 0, 1), (2, 0, 1)), ((0, 1, 2), (1, 2, 0)), ((2, 1, 0), (0, 1, 2))])
def test_results_have_eagers_strides(device, orders):
    a, b = (torch.empty_permuted((3, 4, 5), order, device=device).uniform_(1, 2) for order in orders)
    table = {name: lambda a, b, unary=unary: unary(a) for name, unary in UNARY.items()} | BINARY | MODERATE
    check_table(
        table
        | {name: in_place(name) for name in ("zero_", "fill_", "masked_fill_", "tril_", "cumsum_", "copy_", "add_")},
        a,
        b,
    )


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_conversions(device, source):
    x = edge_values(source).to(device)
    # A float beyond an integer's range converts differently on each kind of CPU.
    in_range = x if device == "cuda" or not source.is_floating_point else x[(x > -1) & (x < 127)]
    check(
        lambda x, y: [(x if t.is_floating_point or t is torch.bool else y).to(t, copy=True) for t in DTYPES],
        x,
        in_range,
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.bfloat16, torch.float32),
        (torch.int64, torch.float16),
        (torch.uint8, torch.int8),
        (torch.bool, torch.int32),
    ],
    ids=str,
)
def test_mixed_dtypes_promote_as_in_eager(device, first, second):
    a, b = ((torch.rand(5, 7, device=device) * 9).to(dtype) for dtype in (first, second))
    check(lambda a, b: (a + b, a * b[0, 0], a < b, a == b[1, 1], torch.where(a > 3, a, b), torch.cat([a, b])), a, b)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_fused_16_bit_value_is_rounded_where_eager_rounds_it(device, dtype):
    a, b, c = torch.randn(3, 64, 64, device=device, dtype=dtype)
    check(lambda a, b, c: ((a * b + c) * a - b) / c, a, b, c, kernels=1, rtol=0, atol=0)


def test_a_product_and_a_sum_are_not_contracted(device):
    a, b = torch.randn(2, 4096, device=device)
    check(lambda a, b, c: a * b - c, a, b, a * b, kernels=1, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_fast_activations_stay_within_a_rounding_step_on_every_16_bit_value(device, dtype):
    def activations(x):
        return x.sigmoid(), F.silu(x), F.gelu(x, approximate="tanh")

    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    check(activations, x, kernels=1, rtol=torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_gelu_and_its_gradient_stay_within_a_rounding_step_on_every_16_bit_value(device, dtype, approximate):
    def with_slope(x):
        slope = torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate=approximate)
        return F.gelu(x, approximate=approximate), slope

    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    (results, report), is_moderate = run_compiled(with_slope, x), x.abs() < 1e18
    assert len(report.kernels) == 1 and not report.fallbacks
    for ours, eager, exact in zip(results, with_slope(x), with_slope(x.double()), strict=True):
        # Eager's own formulas overflow in float32 beyond that. On a CPU they do so in other places than on a GPU.
        expected = torch.where(is_moderate | (device == "cpu"), exact.to(dtype), eager)
        compared = is_moderate | (device == "cuda") | x.isnan()
        close = {"rtol": torch.finfo(dtype).eps, "atol": 1e-6, "equal_nan": True}
        torch.testing.assert_close(ours[compared], expected[compared], **close)


def test_zeros_keep_their_signs(device):
    def signs(x):
        return [
            t.signbit()
            for t in (-x, x + 0.0, x - 0.0, 0.0 - x, x * -1, x.abs(), x.trunc(), x.round(), x // 3, x[:2].sum())
        ]

    check(signs, torch.tensor([-0.0, -0.0, 0.0, -0.25, 0.25], device=device))


def test_constants(device):
    def constants(x):
        on = {"device": x.device}
        return (
            [torch.arange(7, **on), torch.arange(3, 40, 5, **on), torch.arange(9, -9, -4, dtype=torch.int8, **on)],
            [torch.arange(0.5, 3, 0.25, **on), torch.arange(6, dtype=torch.bfloat16, **on), torch.arange(0, **on)],
            [torch.full((3, 2), 2**40, **on), torch.zeros(5, dtype=torch.bool, **on), torch.ones((), **on)],
            [x.new_full((2,), -torch.inf), x.new_zeros(3), x.new_ones(1, 4), torch.tensor([1.5, 2.5], **on) + x[0, 0]],
            [torch.zeros_like(x.t()), x.clone().fill_(x[1, 1]), x.clone().zero_()],
        )

    check(constants, torch.randn(3, 4, device=device))


def test_an_op_that_takes_only_a_shape_does_not_need_the_value(device):
    assert check(lambda x: torch.ones_like(x.exp()), torch.randn(8, device=device), kernels=1).bytes_read == 0


MOVEMENTS = {
    "cat": lambda x, i: [
        torch.cat([x, x.cos()[:, :2], x[:, :0]], 1),
        torch.cat([x, -x], -1).sin(),
        torch.cat([x[0], x[1]]),
    ],
    "cat of an empty list entry": lambda x, i: torch.cat([x.new_empty(0), x], -2),
    "slice of a cat": lambda x, i: torch.cat([x.exp(), x.sin()])[1:3] * 2,
    "stack": lambda x, i: [torch.stack([x, x * 2, x * 3], dim) for dim in (0, 2, -1)],
    "pad": lambda x, i: [
        F.pad(x.sin(), (1, 2), value=3.0).exp(),
        F.pad(x, (-2, 3, 2, -1)).sum(1),
        F.pad(x, (0, -8, 1, 0)),
    ],
    "embedding": lambda x, i: F.embedding(i, x[0]) * 2,
    "embedding of a result": lambda x, i: F.embedding((i + 1).int() % 3, x.sum(0)),
    "index": lambda x, i: [x[i], x[:, i], x[i, -i], x[i, :, i[0]], x[:, i[:, :1], i[0]], x[..., -1 - i]],
    "gather": lambda x, i: [x[0].gather(0, i), x[1].t().gather(-1, i)],
    "index_select": lambda x, i: [x.index_select(1, i[0]), x.index_select(-1, i[0, 0])],
    "flip": lambda x, i: [x.flip(-1), x.sin().flip(0, 2)],
    "repeat": lambda x, i: x.repeat(2, 1, 2, 3),
    "triangles": lambda x, i: [x.tril(), x.triu(2), x.tril(-9), x.mT.triu(-1)],
    "scatters": lambda x, i: [
        x.slice_scatter(x[:, :, :3] * 2, 2, 1, 8, 3),
        x.select_scatter(x[:, 0].exp(), 1, -2),
        x.diagonal_scatter(x.diagonal(1, 1, 2) + 1, 1, 1, 2),
    ],
    "dtype views": lambda x, i: [(x + 1).view(t) ^ 1 for t in (torch.int32, torch.int16, torch.uint8, torch.int64)],
}


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)])
@pytest.mark.parametrize("name", MOVEMENTS)
def test_movements(device, name, order):
    x = torch.empty_permuted((4, 6, 8), order, device=device).normal_()
    check(MOVEMENTS[name], x, torch.randint(3, (2, 5), device=device))


@pytest.mark.parametrize("bad", [5, -1, 2**32 + 1])
def test_an_embedding_index_out_of_range_raises(bad):
    lookup = torch.compile(lambda ids, table: F.embedding(ids, table) * 2, backend="fxfuser")
    with pytest.raises(IndexError, match="index out of range for a dimension of size 5"):
        lookup(torch.tensor([0, bad]), torch.randn(5, 4))


def test_a_constant_that_overflows_raises_as_in_eager(device):
    x = torch.ones(3, device=device, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="overflow"):
        torch.compile(lambda x: x.masked_fill(x > 0, -1e9), backend="fxfuser")(x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reductions(device, dtype):
    def reductions(x):
        results = [x.sum(), x.sum(1), x.sum((0, 2), keepdim=True), x.sum(0, dtype=torch.float64), x[:, :, :6].prod(2)]
        results += [
            x.amax(2),
            x.amin((0, 1)),
            x.max(),
            x.min(),
            x.any(),
            x.all(1),
            x.any((1, 2)),
            x.cumsum(1),
            x.cumsum(-1),
        ]
        if x.is_floating_point():
            results += [x.mean(), x.mean(2), x.var(2), x.std((0, 1), correction=0)]
        return results

    # Small whole numbers make every order of summation exact.
    check(reductions, torch.randint(0 if dtype is torch.uint8 else -2, 3, (3, 7, 24), device=device).to(dtype))


def test_nan_and_infinity_pass_through_reductions(device):
    x = torch.randn(4, 70, device=device)
    x[0, 69], x[1], x[2, 5] = torch.nan, -torch.inf, torch.inf
    check(lambda x: (x.amax(1), x.amin(1), x.sum(1), x.amax(0), x.softmax(1), x.log_softmax(1)), x)


@pytest.mark.parametrize("width", [41, 768])
def test_the_norm_of_equal_values_is_zero(device, width):
    x = torch.tensor([[1.0], [-7.0], [0.375]], device=device).repeat(1, width)
    result, report = run_compiled(lambda x: F.layer_norm(x, (width,), eps=1e-12), x)
    assert not result.any() and not report.fallbacks


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_decompositions(device, dtype):
    def composites(x, w, b):
        norms = [F.layer_norm(x, (40,), *given) for given in ((), (w,), (None, b), (w, b))]
        transposed = [F.layer_norm(x.transpose(0, 1), (6, 40)), x.mT.softmax(1)]
        return norms, transposed, x.softmax(-1), x.softmax(0, dtype=torch.float32), x.log_softmax(-1)

    x, w, b = (torch.randn(shape, device=device, dtype=dtype) for shape in [(6, 5, 40), (40,), (40,)])
    if device == "cpu" and dtype.itemsize == 2:
        # CPU eager rounds between the steps of these ops and CUDA eager does not, so the reference is f32.
        expected = composites(x.float(), w.float(), b.float())
        actual, report = run_compiled(composites, x, w, b)
        torch.testing.assert_close(
            tensors(actual), [e.to(a.dtype) for a, e in zip(tensors(actual), tensors(expected), strict=True)]
        )
        assert report.kernels and not report.fallbacks
    else:
        check(composites, x, w, b)


def test_norms_remove_a_large_common_offset(device):
    def norms(x):
        return (
            F.layer_norm(x, (200,)),
            F.group_norm(x, 2),
            F.batch_norm(x, None, None, training=True),
            F.instance_norm(x),
            x.var(2),
        )

    x = torch.randn(3, 4, 200, dtype=torch.float64, device=device, requires_grad=True)
    shifted, report = run_compiled(norms, x + 3e6)
    gradients = [torch.autograd.grad(sum(y.sin().sum() for y in results), x) for results in (shifted, norms(x))]
    torch.testing.assert_close((shifted, gradients[0]), (norms(x), gradients[1]))
    assert not report.fallbacks


def test_rms_norm_and_its_backward(device):
    args = [torch.randn(shape, device=device, requires_grad=True) for shape in [(5, 3, 40), (40,)]]
    check_calls(lambda x, w: (F.rms_norm(x, (40,), w), F.rms_norm(x, (3, 40), eps=0.1)), [args], dynamic=False)


def test_an_empty_batch_flows_through_reductions(device):
    def fn(x):
        return x.argmax(2).reshape(len(x), 2, 3) + 1, x.softmax(2), x.sum((0, 2)), x.max(1), x.var(1)

    check(fn, torch.randn(0, 6, 4, device=device), kernels=1)


def test_a_write_shows_through_an_overlapping_argument(device):
    def fn(upper, lower):
        before = lower.sum(1)
        upper.mul_(3)
        return before, lower - 1

    grid = torch.randn(9, 5, device=device)
    expected = grid.clone()
    results, report = run_compiled(fn, grid[:6], grid[3:])
    torch.testing.assert_close((results, grid), (fn(expected[:6], expected[3:]), expected))
    assert not report.fallbacks


def test_as_strided_scatter_counts_from_the_start_of_the_storage(device):
    def fn(x):
        return x.as_strided_scatter(x.new_ones(2, 2), (2, 2), (4, 1), 9)

    pool, compiled = torch.randn(32, device=device), torch.compile(fn, backend="fxfuser")
    check(fn, pool[:16], kernels=1)
    compiled(pool[:16])
    with pytest.warns(fxfuser.FallbackWarning, match="has moved"):
        warn_once.cache_clear()
        torch.testing.assert_close(compiled(pool[8:24]), fn(pool[8:24]))


def test_every_pointwise_and_reduction_op_of_core_aten_is_lowered():
    names = (
        name.removeprefix("aten::").partition(".")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    )
    ops = [getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names]
    kinds = {torch.Tag.pointwise, torch.Tag.reduction}
    wanted = {op for op in ops if torch.Tag.core in op.tags and kinds & set(op.tags) and not op._schema.is_mutable}
    composite = {op for op in wanted if op.has_kernel_for_dispatch_key("CompositeImplicitAutograd")}
    assert len(wanted) > 80 and wanted - composite - OPS.keys() - decompositions().keys() == set()


def test_a_chain_of_shifted_writes_is_cut_before_its_indices_explode(device):
    def wrapped(x):
        for dim in (0, 1, 2):
            x = x.slice_scatter(x.narrow(dim, 5, 2), dim, 0, 2)
            x = x.slice_scatter(x.narrow(dim, 2, 1), dim, 7, 8)
        return x

    report = check(lambda x: wrapped(F.pad(x, (2, 1) * 3)), torch.randn(5, 5, 5, device=device))
    assert len(report.kernels) <= 3 and max(len(kernel.source) for kernel in report.kernels) < 20_000
