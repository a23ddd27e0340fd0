"""What regions hold, how many kernels they launch, and that they are right for any strides."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fxfuser
from fxfuser.runtime.emulator import record_traffic
from fxfuser.thunder import compiling, explain

import thunder
from thunder.core.transforms import grad

from support import edge_values, whole_numbers
from thunder_support import check, check_call, inside, jit, last_traces, outside, regions


def input_slice_beside_broadcast_wheres(a, x, b):
    inner, outer = [(mask > 0)[:, :, None].expand(16, 16, 32) for mask in (b, a)]
    return x[:, :, 16:], torch.where(outer, 0.0, torch.where(inner, 0.0, x))


def chain_of_views_with_a_fork(x):
    wave = x.sin()
    shared = wave.view(10, 6)
    return wave.t(), shared.t(), shared.cos()


def shared_view_at_a_fork(x):
    wave = x.sin()
    shared = wave.view(10, 6)
    return wave, shared.t(), shared.cos()


PROGRAMS = {
    "input slice": (input_slice_beside_broadcast_wheres, [(16, 16), (16, 16, 32), (16, 16)]),
    "permute between": (lambda x: x.sin().t().cos(), [(6, 10)]),
    "chain with a fork": (chain_of_views_with_a_fork, [(6, 10)]),
    "returned slice": (lambda x: x.exp()[:, 16:32], [(8, 64)]),
    "shared view": (shared_view_at_a_fork, [(6, 10)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_views_cut_no_kernel(device, name):
    fn, shapes = PROGRAMS[name]
    args = [torch.randn(shape, device=device) for shape in shapes]
    ours, compileds = explain(check(fn, *args, kernels=1)), fxfuser.explain(fn, *args)
    assert ours.summary() == compileds.summary()


def test_a_region_of_views_launches_nothing(device):
    def heads(x):
        return [part.view(4, 8, 4, 8).transpose(1, 2) for part in x.chunk(3, -1)]

    compiled = check(heads, torch.randn(4, 8, 96, device=device), kernels=0)
    assert len(regions(*last_traces(compiled))) == 1
    assert {partition.kind for partition in explain(compiled).partitions} == {"meta"}


def test_a_trace_shows_the_regions():
    def mlp(x, w):
        return F.gelu(F.linear(F.layer_norm(x, (8,)), w))[:, :3]

    compiled = jit(mlp)
    compiled(torch.randn(4, 8, requires_grad=True), torch.randn(6, 8, requires_grad=True))
    bsyms = [bsym for trace in last_traces(compiled) for bsym in trace.bound_symbols if bsym.subsymbols]
    lines = (line for bsym in bsyms for line in bsym.python(0, print_depth=2) if not line.startswith("# /"))
    shown, numbers = [re.sub(r"  # \w+: .*", "", line) for line in lines if line], {}
    text = re.sub(r"\bt\d+\b", lambda name: f"t{numbers.setdefault(name[0], len(numbers))}", "\n".join(shown))
    assert_expected_inline(
        text,
        """\
[t0, t1, t2] = FxFuser0(x)
  # (t0, t1, t2) = aten_native_layer_norm(x, (8,), None, None, 1e-05)
t3 = torch.nn.functional.linear(t0, w, None)
  # t3 = ltorch.linear(t0, w, None)
[t4] = FxFuser1(t3)
  # t5 = aten_gelu(t3)
  # t4 = prims.slice_prim(t5, [0, 0], [4, 3], [1, 1])
[t6, t7, t8] = FxFuser2(t9, t3, t0)
  # t10 = prims.pad(t9, 0.0, ((0, 0, 0), (0, 3, 0)))
  # t11 = aten_gelu_backward(t10, t3)
  # t6 = ltorch.reshape(t11, -1, 6)
  # t12 = ltorch.reshape(t11, -1, 6)
  # t7 = prims.transpose(t12, (1, 0))
  # t8 = ltorch.reshape(t0, -1, 8)
t13 = torch.matmul(t6, w)
  # t13 = ltorch.matmul(t6, w)
t14 = torch.matmul(t7, t8)
  # t14 = ltorch.matmul(t7, t8)
[t15] = FxFuser3(t13, x, t1, t2)
  # t16 = ltorch.reshape(t13, (4, 8))
  # (t15, _, _) = aten_native_layer_norm_backward(t16, x, (8,), t1, t2, None, None, (True, False, False))""",
    )


def test_an_unrelated_matmul_cuts_no_kernel(device):
    def swiglu(x, gate, up):
        return F.silu(x @ gate) * (x @ up)

    args = [torch.randn(8, 8, device=device, requires_grad=True) for _ in range(3)]
    # One in the forward, one before the backward's matmuls, and one that adds up the two gradients of `x`.
    check(swiglu, *args, kernels=3, left=["matmul"], rtol=1e-4, atol=1e-4)


def test_a_bias_gradient_joins_the_kernel_that_makes_its_terms(device):
    args = [torch.randn(shape, device=device, requires_grad=True) for shape in [(64, 8), (32, 8), (32,)]]
    check(lambda *args: F.linear(*args).tanh(), *args, kernels=2, left=["linear", "matmul"], rtol=1e-4, atol=1e-4)


def test_ops_outside_the_table_go_to_other_executors(device):
    def fn(x):
        return (x.exp().sort(-1)[0] + 1).lgamma().digamma() * 2, torch.complex(x, x).abs()

    compiled, x = jit(fn), torch.randn(4, 9, device=device)
    check_call(compiled, fn, x)
    assert outside(*last_traces(compiled)) >= {"sort", "digamma", "abs"}


def test_indexing(device):
    def fn(table, ids):
        rows = F.embedding(ids, table, padding_idx=2)
        return rows.gather(1, ids[:, :, None].expand(-1, -1, 6) // 2), table[ids[0]], table.index_select(1, ids[1] // 2)

    check(fn, torch.randn(9, 6, device=device, requires_grad=True), torch.randint(9, (3, 5), device=device))


@pytest.mark.parametrize("trains", [False, True])
def test_later_calls_with_other_strides_offsets_and_shapes(device, trains):
    def fn(x, y):
        return (x * y).softmax(-1), x[1:], x.reshape(-1) + 1

    compiled, storage = jit(fn), torch.randn(400, device=device)
    layouts = [((6, 8), (8, 1), 0), ((6, 8), (1, 6), 0), ((6, 8), (8, 1), 3), ((6, 8), (20, 2), 5), ((6, 8), (0, 1), 0)]
    for sizes, strides, offset in [*layouts, ((5, 8), (8, 1), 0), layouts[0]]:
        x = storage.as_strided(sizes, strides, offset).detach().requires_grad_(trains)
        check_call(compiled, fn, x, torch.randn(8, device=device))
    assert thunder.cache_misses(compiled) == 2


def test_one_tensor_given_twice(device):
    compiled, x, y = jit(torch.sub), *torch.randn(2, 5, device=device)
    for args in [(x, x), (x, y), (x, x), (y, x)]:
        torch.testing.assert_close(compiled(*args), torch.sub(*args))
        assert len(explain(compiled).kernels) == 1


@pytest.fixture
def compilations(monkeypatch):
    graphs, compile_graph = [], compiling.compile_graph
    monkeypatch.setattr(compiling, "compile_graph", lambda *args: graphs.append(compile_graph(*args)) or graphs[-1])
    return graphs


def test_equal_regions_and_known_strides_compile_once(compilations):
    def layers(x, w):
        for _ in range(4):
            x = (x @ w).erf()
        return x * -0.0

    compiled, w = jit(layers), torch.randn(7, 7)
    for x in (w, w.t(), w):
        torch.testing.assert_close(compiled(x, w), layers(x, w))
    assert len(regions(*last_traces(compiled))) == 4 and len(compilations) == 2


def test_regions_that_differ_in_a_constant_share_no_code():
    def fn(x):
        return [(x @ x).abs() * factor for factor in (0.0, -0.0)]

    x = torch.randn(4, 4)
    plus, minus = (jit(lambda x, k=k: fn(x)[k]) for k in range(2))
    assert not plus(x).signbit().any() and minus(x).signbit().all()


def test_numbers_that_change_are_arguments_of_the_kernel(device, compilations):
    def fn(x, rate, step):
        return x * rate + step

    compiled, x = jit(fn, cache="symbolic values"), torch.randn(3, 5, device=device)
    for rate, step in [(0.5, 2), (-3.25, 7), (1e-3, -(2**40))]:
        check_call(compiled, fn, x, rate, step, kernels=1)
    assert len(compilations) == 1


def test_a_number_whose_value_picks_the_code(device):
    def fn(x, power, flag):
        return x**power, (x > 1) & flag

    compiled, x = jit(fn, cache="symbolic values"), torch.rand(9, device=device) * 2
    for power, flag in [(2.0, True), (0.5, False), (-1.25, True)]:
        check_call(compiled, fn, x, power, flag)


@pytest.mark.parametrize("trains", [False, True])
def test_symbolic_sizes(device, trains):
    def fn(x, scale):
        return (x * scale).tanh().sum(-1) / x.shape[-1]

    compiled = jit(fn, cache="symbolic values")
    for shape, scale in [((3, 5), 2.0), ((4, 7), 0.5)]:
        check_call(compiled, fn, torch.randn(shape, device=device, requires_grad=trains), scale)


def test_a_0d_cpu_tensor_is_read_at_each_call(device):
    def fn(x, scale):
        return x * (scale + 1)

    compiled, x = jit(fn), torch.randn(9, device=device)
    for scale in (0.5, 3.0):
        check_call(compiled, fn, x, torch.tensor(scale, dtype=torch.float64), kernels=1)
    assert outside(*last_traces(compiled)) == ({"add"} if device == "cuda" else set())


@pytest.mark.parametrize("trains", [False, True])
def test_16_bit_floats_are_rounded_where_eager_rounds(device, trains):
    def fn(a, b, c):
        return a * b + c, F.gelu(a), F.layer_norm(b.view(8, -1), (256,))

    args = [torch.randn(2048, device=device).bfloat16().requires_grad_(trains) for _ in range(3)]
    actual, expected = jit(fn)(*args), fn(*args)
    assert torch.equal(actual[0], expected[0])
    # Thunder's own decomposition of GELU rounds five times.
    for ours, eagers in zip(actual[1:], expected[1:], strict=True):
        assert (ours != eagers).float().mean() < 0.01


@pytest.mark.parametrize("op", [torch.relu, F.hardtanh, lambda x: x.clamp(-1, 2), lambda x: x.sigmoid()])
def test_values_and_gradients_at_kinks_and_nan(device, op):
    values = edge_values(torch.float32).to(device)
    if op is F.hardtanh and device == "cpu":
        # At NaN, CPU eager's gradient depends on torch's release and on the element's position. CUDA eager's is 1.
        nan, values = values[values.isnan()].requires_grad_(), values[~values.isnan()]
        result = jit(op)(nan)
        assert result.isnan() and torch.autograd.grad(result, nan)[0] == 1
    check(op, values.requires_grad_(), kernels=2)


def test_integers(device):
    def fn(a, b):
        return a // b, a.remainder(b), torch.div(a, b, rounding_mode="trunc"), a / b, a * a, (a > b).sum()

    values = edge_values(torch.int8).to(device)
    check(fn, values[:, None], values[(values != 0) & (values != -1)])


def test_rematerialization_saves_operands_in_place_of_their_results(device):
    def fn(x, y):
        return (x.float().sin() * y.float().exp()).bfloat16()

    compiled = check(fn, *(torch.randn(99, device=device).bfloat16().requires_grad_() for _ in range(2)), kernels=2)
    forward, backward = last_traces(compiled)
    assert len(regions(forward)[0].output) == 1 and {"aten_sin", "aten_exp"} <= set(inside(backward))


def test_dropout_draws_anew_and_its_gradient_has_the_same_mask(device):
    compiled = jit(lambda x: F.dropout(x.exp(), 0.25))
    x = torch.zeros(4000, device=device, requires_grad=True)
    first, second = compiled(x), compiled(x)
    assert 900 < (first == 0).sum() < 1100 and not torch.equal(first, second)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first.detach())
    assert not outside(*last_traces(compiled)) and len(explain(compiled).kernels) == 2


def test_rematerialization_draws_no_second_mask(device):
    def fn(x, eye):
        dropped = F.dropout(x, 0.5)
        return (x.sin() * 0 + dropped.abs()) @ eye - dropped

    compiled = jit(fn)
    assert not compiled(torch.ones(16, 16, device=device), torch.eye(16, device=device)).any()
    assert inside(*last_traces(compiled)).count("dropout") == 1


@pytest.mark.parametrize("settings", [{"p": 0.0}, {"training": False}])
def test_a_dropout_that_is_off_copies_nothing(settings):
    check(lambda x: F.dropout(x, **settings), torch.randn(8), kernels=0)


@pytest.mark.parametrize("trains", [False, True])
def test_eager_random_draws_what_eager_draws(device, trains):
    def fn(x):
        return F.dropout(x.sin(), 0.3).cos() + F.dropout(x, 0.6)

    def seeded(run):
        return lambda x: (torch.manual_seed(5), run(x))[1]

    compiled = jit(fn, fxfuser_options={"eager_random": True})
    x = torch.randn(64, device=device, requires_grad=trains)
    actual, expected = seeded(compiled)(x), seeded(fn)(x)
    torch.testing.assert_close(actual, expected)
    assert explain(compiled).kernels
    if trains:
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in (actual, expected)))


def test_checkpointing_computes_again_in_the_backward(device):
    def fn(x, w):
        return torch.utils.checkpoint.checkpoint(lambda x, w: F.gelu(x @ w) @ w, x, w, use_reentrant=False)

    args = [torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2)]
    compiled = check(fn, *args, left=["matmul"], rtol=1e-4, atol=1e-4)
    assert "aten_gelu" in inside(last_traces(compiled)[1])


@pytest.mark.parametrize("eager_random", [False, True])
def test_checkpointing_keeps_dropouts_mask(device, eager_random):
    def fn(x):
        return torch.utils.checkpoint.checkpoint(lambda x: F.dropout(x, 0.5).square() * 3, x, use_reentrant=False)

    compiled = jit(fn, fxfuser_options={"eager_random": eager_random})
    x = torch.ones(200, device=device, requires_grad=True)
    result = compiled(x)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], 2 * result.detach())
    assert 0 < result.count_nonzero() < 200 and explain(compiled).kernels


def test_a_gradient_that_is_constant(device):
    def fn(x):
        return x.sgn() + 1

    check_call(jit(fn), fn, torch.randn(5, device=device, requires_grad=True))


def test_factories_keep_the_defaults_that_they_were_traced_with(device):
    def fn(x):
        return x * (torch.ones(3) + torch.arange(3))

    compiled, x = jit(fn), torch.randn(3, device=device, requires_grad=True)
    with torch.device(device):
        result = compiled(x)
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [1, 2, 3] and not outside(*last_traces(compiled))


def test_thunders_grad_transform(device):
    def fn(x):
        return F.gelu(F.layer_norm(x, (5,))).sum()

    compiled, x = grad(jit(fn)), torch.randn(4, 5, device=device, requires_grad=True)
    torch.testing.assert_close(compiled(x)[0], torch.autograd.grad(fn(x), x)[0])
    assert "aten_gelu_backward" in inside(*last_traces(compiled))


def test_a_custom_autograd_function_keeps_its_backward(device):
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.floor()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 3

    check(lambda x: StraightThrough.apply(x * 2).sin(), torch.randn(9, device=device, requires_grad=True))


def test_autocast(device):
    def fn(x, w):
        return F.gelu(F.linear(x, w)) * 2

    compiled = jit(fn)
    args = [torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2)]
    with torch.autocast(device, torch.bfloat16):
        check_call(compiled, fn, *args, rtol=2e-2, atol=2e-2)


def test_inference_mode(device):
    def fn(x):
        return F.layer_norm(x.mul_(2), (5,))

    with torch.inference_mode():
        check(fn, torch.randn(3, 5, device=device))


def test_memory_that_kernels_cannot_read_goes_to_pytorch():
    compiled, x = jit(torch.sin), torch.randn(7)
    compiled(x)
    with pytest.warns(fxfuser.FallbackWarning, match="not plain strided memory"), record_traffic() as launches:
        torch.testing.assert_close(compiled(x._neg_view()), (-x).sin())
    assert not launches


def test_as_strided_can_read_beyond_a_slice_from_another_region(device):
    def fn(x):
        part = x.exp()[:2]
        return (part @ x).sum() + part.as_strided((4, 4), (4, 1)), part.as_strided((3,), (5,)) * (part @ x @ x)[0, 0]

    check(fn, torch.rand(4, 4, device=device), left=["matmul"], rtol=1e-4, atol=1e-4)


def without_values(x):
    queries, keys, _ = F.linear(x, x.t() @ x).split(2, -1)
    return (queries @ keys.t()).softmax(-1)


UNUSED_RESULTS = {
    "split": lambda x: x.split(3, 1)[0].sin(),
    "var_mean": lambda x: torch.var_mean(x, 1)[0],
    "after a matmul": without_values,
}


@pytest.mark.parametrize("name", UNUSED_RESULTS)
def test_an_unused_result_has_a_gradient_of_zero(device, name):
    fn = UNUSED_RESULTS[name]
    check_call(jit(fn), fn, (torch.randn(2, 6, device=device) / 3).requires_grad_())


@pytest.mark.parametrize("trains", [False, True])
def test_each_op_of_a_region_keeps_its_own_memory_format(device, trains):
    def fn(x, y):
        return y.t().contiguous().sin(), x.to(memory_format=torch.channels_last), x.clone()

    check_call(jit(fn), fn, *(torch.randn(s, device=device, requires_grad=trains) for s in [(2, 4, 2, 5), (3, 4)]))


def test_threads_may_all_meet_new_strides_at_once(device):
    def fn(x):
        return (x.sin() * 3).softmax(1)

    compiled, together = jit(fn), threading.Barrier(3, timeout=60)
    compiled(torch.randn(4, 6, device=device))

    def work(k):
        together.wait()
        for step in range(2 + 3 * k, 5 + 3 * k):
            x = torch.randn(4, 6 * step, device=device)[:, ::step]
            torch.testing.assert_close(compiled(x), fn(x))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert explain(compiled).kernels


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.int8], ids=str)
def test_matmuls_of_few_rows_are_claimed_and_share_a_kernel(device, kind):
    def gated(x, gate, up):
        return F.linear(x * 2, gate.to(x.dtype)).relu() * F.linear(x * 2, up.to(x.dtype))

    x, *weights = (whole_numbers(rows, 256, device=device) for rows in (2, 256, 256))
    check(gated, x.bfloat16(), *(weight.to(kind) for weight in weights), kernels=1)
