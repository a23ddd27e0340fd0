"""An index out of range fails as in eager, and one that is masked off does not."""

import ctypes
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from support import assert_schedule, check, check_calls, logging_backend, replica, whole_numbers

aten = torch.ops.aten


class Use(NamedTuple):
    fn: Callable
    """Of a matrix, and three indices of its rows."""
    wraps: bool = False
    takes_int32: bool = True


def spread(index, x):
    return index[:, None].expand(-1, x.shape[1])


def rows(x):
    return x[:1].expand(3, -1) * 2


def reducing(how, include_self):
    return Use(lambda x, i: x.scatter_reduce(0, spread(i, x), rows(x), how, include_self=include_self), False, False)


def nll_backward(x, i):
    return aten.nll_loss_backward(x[0, 0], x.t()[:3], i, None, 2, -100, x[0, 1])


USES = {
    "embedding": Use(lambda x, i: F.embedding(i, x)),
    "index_select": Use(lambda x, i: x.t().index_select(1, i)),
    "gather": Use(lambda x, i: x.gather(0, spread(i, x)), takes_int32=False),
    "index": Use(lambda x, i: x[i], wraps=True),
    "index by two": Use(lambda x, i: x[i, i.abs() % 4], wraps=True),
    "take": Use(lambda x, i: x[:, 0].take(i), wraps=True, takes_int32=False),
    "of an expanded dimension": Use(lambda x, i: x[:1].expand(x.shape).index_select(0, i)),
    "of a constant": Use(lambda x, i: torch.ones_like(x)[i], wraps=True),
    "of a broadcast": Use(lambda x, i: (torch.zeros_like(x) + x[0])[i].sum(1), wraps=True),
    "of a range": Use(lambda x, i: torch.arange(len(x), device=x.device)[i], wraps=True),
    "index_put": Use(lambda x, i: x.index_put((i,), x[0] * 2), wraps=True),
    "index_put that adds": Use(lambda x, i: x.half().index_put((i,), rows(x).half(), accumulate=True), wraps=True),
    "scatter": Use(lambda x, i: x.scatter(0, spread(i, x), rows(x)), takes_int32=False),
    "scatter in place": Use(lambda x, i: x.scatter_(0, spread(i, x), 7), takes_int32=False),
    "scatter_add": Use(lambda x, i: x.scatter_add(0, spread(i, x), rows(x)), takes_int32=False),
    "scatter_reduce amax": reducing("amax", True),
    "scatter_reduce mean": reducing("mean", False),
    "index_add": Use(lambda x, i: x.index_add(0, i, rows(x), alpha=2)),
    "index_copy": Use(lambda x, i: x.index_copy(0, i, rows(x)), takes_int32=False),
    "index_fill": Use(lambda x, i: x.index_fill(0, i, 7), wraps=True, takes_int32=False),
    "one_hot": Use(lambda x, i: F.one_hot(i, len(x)), takes_int32=False),
    "nll_loss": Use(lambda x, i: F.nll_loss(x.t()[:3], i, x[:, 0].exp()), takes_int32=False),
    "nll_loss of images": Use(lambda x, i: F.nll_loss(x[None, :, :3, None], i.view(1, 3, 1)), takes_int32=False),
    "cross_entropy": Use(lambda x, i: F.cross_entropy(x.t()[:3], i, label_smoothing=0.1), takes_int32=False),
    "nll_loss backward": Use(nll_backward, takes_int32=False),
    "gradient alone": Use(lambda x, i: torch.func.grad(lambda y: F.nll_loss(y, i))(x.t()[:3]), takes_int32=False),
}


def outside(size, wraps, dtype=torch.int64):
    """The nearest on both sides, the extremes, and those that are in range once cut to 32 bits."""
    limits = torch.iinfo(dtype)
    found = [size, -size - 1 if wraps else -1, limits.max, limits.min, 2**32, -(2**32), 2**31]
    return [index for index in found if limits.min <= index <= limits.max]


def compile_once(fn, dynamic=False):
    """The compiled function, and the list of the graphs that it has run."""
    ran = []
    torch.compiler.reset()
    return torch.compile(fn, backend=logging_backend(ran), fullgraph=True, dynamic=dynamic), ran


def assert_refuses(compiled, size, *args):
    """The message is the emulator's own, so a kernel of ours has raised it."""
    with pytest.raises(IndexError, match=rf"index out of range for a dimension of size {size}\b"):
        compiled(*map(replica, args))


def assert_checks_as_eager(use, compiled, size, dtype=torch.int64):
    x = whole_numbers(size, 4, device="cpu")
    good = torch.tensor([size - 1, 0, -size if use.wraps else 0], dtype=dtype)
    torch.testing.assert_close(compiled(replica(x), good), use.fn(replica(x), good))
    for bad in outside(size, use.wraps, dtype):
        index = torch.tensor([0, bad, 0], dtype=dtype)
        assert_refuses(compiled, size, x, index)
        with pytest.raises((IndexError, RuntimeError)):
            use.fn(replica(x), index)


@pytest.mark.parametrize("size", [5, 1])
@pytest.mark.parametrize("name", USES)
def test_each_op_checks_its_indices_as_eager_does(name, size):
    assert_checks_as_eager(USES[name], compile_once(USES[name].fn)[0], size)


@pytest.mark.parametrize("name", [name for name, use in USES.items() if use.takes_int32])
def test_32_bit_indices(name):
    assert_checks_as_eager(USES[name], compile_once(USES[name].fn)[0], 5, torch.int32)


@pytest.mark.parametrize("name", ["embedding", "index", "of a constant", "index_add", "cross_entropy"])
def test_the_bound_follows_a_symbolic_size(name):
    compiled, ran = compile_once(USES[name].fn, dynamic=True)
    for size in (9, 6, 70):
        assert_checks_as_eager(USES[name], compiled, size)
    assert len(set(ran)) == 1


ON_A_SCALAR = {
    "gather": lambda x, i: x.gather(0, i),
    "index_select": lambda x, i: x.index_select(0, i),
    "scatter_add": lambda x, i: x.scatter_add(0, i, x[None] * 2),
    "index_fill": lambda x, i: x.index_fill(0, i, 2),
}


@pytest.mark.parametrize("name", ON_A_SCALAR)
def test_a_scalar_counts_as_one_element(name):
    compiled, x = compile_once(ON_A_SCALAR[name])[0], torch.tensor(3.0)
    torch.testing.assert_close(compiled(x, torch.tensor([0])), ON_A_SCALAR[name](x, torch.tensor([0])))
    assert_refuses(compiled, 1, x, torch.tensor([1]))


ON_NOTHING = {
    "embedding": USES["embedding"].fn,
    "gather": USES["gather"].fn,
    "scatter": lambda x, i: x.scatter(0, spread(i, x), 7),
    "scatter_add": lambda x, i: x.scatter_add(0, spread(i, x), torch.ones(3, 4)),
    "index_put": lambda x, i: x.index_put((i,), torch.ones(4)),
}


@pytest.mark.parametrize("name", ON_NOTHING)
def test_no_index_fits_an_empty_dimension(name):
    for fn in (ON_NOTHING[name], compile_once(ON_NOTHING[name])[0]):
        with pytest.raises((IndexError, RuntimeError), match=r"out of|size 0|should be positive"):
            fn(torch.ones(0, 4), torch.tensor([0, 0, 0]))


def norm_backward(x, y):
    return y - (x * y).mean(1, keepdim=True), (x * y).sum(0)


class Shape(NamedTuple):
    schedule: str
    fragments: tuple[str, ...]
    size: tuple[int, int]
    fn: Callable
    """Of what was looked up, and another matrix."""


SHAPES = {
    "pointwise": Shape("pointwise", (), (7, 37), torch.add),
    "transpose": Shape("transpose", (), (259, 261), lambda x, y: x + y.view(y.shape[::-1]).t()),
    "row": Shape("row", ("registers",), (7, 37), lambda x, y: (x + y).softmax(1)),
    "peeled row": Shape("row", ("edge",), (70, 1001), lambda x, y: (x + y).softmax(1)),
    "held row": Shape("row", ("window(", "prefetch(", "cluster"), (3, 40_001), lambda x, y: (x + y * y[0]).softmax(1)),
    "scan": Shape("scan", ("cumsum",), (3, 1301), lambda x, y: (x + y).cumsum(1)),
    "column": Shape("column", ("ticket",), (1031, 68), lambda x, y: (x + y).sum(0)),
    "full": Shape("full", ("ticket",), (259, 261), lambda x, y: (x + y).sum()),
    "row and column": Shape("row_and_column", ("prefetch(",), (1031, 1020), norm_backward),
}


def counted_from_one(shape):
    """An element past the end loads zero, which is then out of range."""
    return lambda table, index, y: shape.fn(table.gather(1, index - 1), y)


def operands(shape, device):
    table, y = whole_numbers(shape.size[0], 5, device=device), whole_numbers(*shape.size, device=device)
    return table, torch.randint(1, 6, shape.size, device=device), y


@pytest.mark.parametrize("name", SHAPES)
def test_no_schedule_checks_an_element_past_the_end(device, name):
    shape = SHAPES[name]
    report = check(counted_from_one(shape), *operands(shape, device))
    assert_schedule(report, shape.schedule, "check_index", *shape.fragments)


@pytest.mark.parametrize("name", SHAPES)
def test_each_schedule_checks_the_elements_at_its_edges(name):
    compiled, (table, index, y) = compile_once(counted_from_one(SHAPES[name]))[0], operands(SHAPES[name], "cpu")
    for place in [(0, 0), (1, 0), (-1, -1)]:
        bad = index.clone()
        bad[place] = 6
        assert_refuses(compiled, 5, table, bad, y)


MASKED = {
    "cat": lambda x, i: torch.cat([x[:2], F.embedding(i - 1, x), x]),
    "stack": lambda x, i: torch.stack([x[0, :3], x[:, 0].gather(0, i - 1)], 1),
    "pad": lambda x, i: F.pad(F.embedding(i - 1, x), (1, 2, 3, 4)),
    "padded constant": lambda x, i: F.pad(F.embedding(i - 1, torch.ones_like(x)), (0, 0, 3, 4)),
    "padded reduction": lambda x, i: F.pad(F.embedding(i - 1, x.repeat(1, 9)).sum(1), (3, 4)),
    "padded indices": lambda x, i: F.embedding(F.pad(i, (1, 1), value=1) - 1, x),
    "pooling": lambda x, i: F.avg_pool2d(F.embedding(i - 1, x)[None], 3, 1, 1),
    "slice_scatter": lambda x, i: x.slice_scatter(F.embedding(i - 1, x), 0, 0, 5, 2),
    "scatter": lambda x, i: x.index_add(0, i - 1, rows(x)),
    "of a row's result": lambda x, i: x[0].gather(0, x.repeat(1, 9).gt(9).sum(1) + i[0] - 1),
}


@pytest.mark.parametrize("name", MASKED)
def test_an_element_that_is_masked_off_raises_nothing(device, name):
    x, index = whole_numbers(5, 4, device=device), torch.tensor([1, 5, 2], device=device)
    assert any("check_index" in kernel.source for kernel in check(MASKED[name], x, index).kernels)
    if device == "cpu":
        assert_refuses(compile_once(MASKED[name])[0], "[45]", x, index - 1)


@pytest.mark.parametrize("ignored", [-100, -1, 2**40])
def test_an_ignored_target_raises_nothing(device, ignored):
    def step(x, target, weight):
        return F.cross_entropy(x, target, weight, ignore_index=ignored, label_smoothing=0.1)

    x, weight = torch.randn(3, 5, device=device, requires_grad=True), torch.rand(5, device=device)
    target, (compiled, ran) = torch.tensor([4, ignored, 0], device=device), compile_once(step)
    losses = [fn(x, target, weight) for fn in (compiled, step)]
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, x)) for loss in losses))
    assert len(ran) == 2 and all(graph.executable.launchers for graph in ran)


@pytest.mark.parametrize("padding", [-1, 2])
@pytest.mark.parametrize("by_frequency", [False, True])
def test_embedding_backward_by_itself_skips_padding_and_wraps_nothing(device, padding, by_frequency):
    def fn(gradient, index):
        return aten.embedding_dense_backward(gradient, index, 5, padding, by_frequency)

    gradient, index = whole_numbers(5, 4, device=device), torch.tensor([4, padding, 0, 4, padding], device=device)
    counts = torch.tensor([1, 1, 1, 1, 1 + by_frequency], device=device)
    expected = torch.zeros_like(gradient).index_add(0, index[[0, 2, 3]], gradient[[0, 2, 3]]) / counts[:, None]
    compiled, ran = compile_once(fn)
    torch.testing.assert_close(compiled(gradient, index), expected)
    assert ran[0].executable.launchers
    for bad in (-2, 5) if device == "cpu" else ():
        assert_refuses(compiled, 5, gradient, torch.tensor([0, 0, bad, 0, 0]))


def test_a_backward_does_not_check_again_what_its_forward_has():
    x, (compiled, ran) = torch.randn(3, 5, requires_grad=True), compile_once(F.nll_loss)
    compiled(x, torch.tensor([4, 1, 0])).backward()
    checks = [any("check_index" in v.general.choice.kernel.source for v in g.lowered.launches.values()) for g in ran]
    assert checks == [True, False]


@pytest.mark.parametrize("position", [-1, 16, 2**32])
def test_a_pooling_backward_only_compares_its_indices(device, position):
    def fn(gradient, x, index):
        return aten.max_pool2d_with_indices_backward(gradient, x, [2, 2], [2, 2], [0, 0], [1, 1], False, index)

    gradient, x = torch.ones(1, 2, 2, device=device), torch.ones(1, 4, 4, device=device)
    compiled, ran = compile_once(fn)
    result = compiled(gradient, x, torch.tensor([[[0, position], [9, 15]]], device=device))
    assert result.flatten().nonzero().flatten().tolist() == [0, 9, 15] and ran[0].executable.launchers


# Torch 2.15 began to accept a bound that no value reaches.
CLAMP_BOUNDS = ((127,), 200) if torch.__version__ < "2.15" else ((127, 200), -200)
CONVERSIONS = {
    "full": (lambda x, n: torch.full(x.shape, n, dtype=x.dtype, device=x.device) + x, torch.int8, (-128, 127), 128),
    "fill_": (lambda x, n: x.fill_(n), torch.float16, (65504.0, float("inf")), -7e4),
    "unsigned": (lambda x, n: x.fill_(n), torch.uint8, (255, -255), -256),
    "masked_fill": (lambda x, n: x.masked_fill(x > 0, n), torch.float32, (-3e38,), -1e39),
    "float to integer": (lambda x, n: x.masked_fill(x > 0, n), torch.int32, (-2e9,), 3e9),
    "pad": (lambda x, n: torch.constant_pad_nd(x, (1, 1), n), torch.int16, (32767,), 32768),
    "scatter": (lambda x, n: x.scatter(0, x.long().abs(), n), torch.int32, (2**31 - 1,), 2**31),
    "clamp": (lambda x, n: x.clamp(max=n), torch.int8, *CLAMP_BOUNDS),
    "alpha": (lambda x, n: x.copy_(x.add(x.flip(0), alpha=n)), torch.int8, (-128,), 300),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_number_that_varies_must_fit_its_dtype(device, name):
    fn, dtype, fitting, too_large = CONVERSIONS[name]
    x, first = whole_numbers(6, device=device, dtype=dtype), type(too_large)(3)
    check_calls(fn, [(x, number) for number in (first, *fitting)], graphs=None)
    compiled, ran = compile_once(fn, dynamic=True)
    compiled(x.clone(), first)
    for run in (fn, compiled):
        with pytest.raises(RuntimeError, match=r"cannot be converted to type .* without overflow|representable range"):
            run(argument := x.clone(), too_large)
        assert torch.equal(argument, x)
    is_guarded = name == "full" and torch.__version__ >= "2.16"  # Dynamo then traces again, and that raises.
    assert len(ran) == (1 if is_guarded else 2) and ran[0] is ran[-1]


def outcome_on_a_gpu(case):
    """What a process prints and raises for one bad index, after a good call. Its CUDA context is then dead."""
    name, size, bad = case
    with tempfile.TemporaryFile("w+") as printed:
        for descriptor in (1, 2):
            os.dup2(printed.fileno(), descriptor)
        compiled, x = compile_once(USES[name].fn)[0], torch.ones(size, 4, device="cuda")
        compiled(x.clone(), torch.tensor([0, 0, 0], device="cuda"))
        torch.cuda.synchronize()
        try:
            compiled(x, torch.tensor([0, bad, 0], device="cuda"))
            torch.cuda.synchronize()
        except RuntimeError as error:
            ctypes.CDLL(None).fflush(None)
            printed.seek(0)
            return [printed.read(), str(error)]
    return ["", "nothing was raised"]


@pytest.mark.gpu
def test_on_a_gpu_it_is_a_device_assert_with_a_message():
    cases = [(name, 1, 1) for name in ("embedding", "gather", "index", "scatter_add", "cross_entropy")]
    cases += [(name, 5, -1) for name in ("index_select", "index_copy", "one_hot", "nll_loss backward")]
    cases += [("index", 5, -6), ("of a constant", 5, 5), ("embedding", 5, 2**32), ("index_put", 5, 2**63 - 1)]
    environment = {name: value for name, value in os.environ.items() if name != "FXFUSER_CHECK_BOUNDS"}
    # Asking the CUDA runtime for its devices would spoil the children that are forked afterwards.
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    command = [sys.executable, __file__, json.dumps(cases)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=180, env=environment)
    assert result.returncode == 0, result.stderr
    for case, (printed, raised) in zip(cases, json.loads(result.stdout.splitlines()[-1]), strict=True):
        assert "device-side assert" in raised, (case, raised)
        assert "fxfuser" in printed and "index out of range" in printed, (case, printed)


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    with multiprocessing.get_context("fork").Pool(len(given), maxtasksperchild=1) as pool:
        print(json.dumps(pool.map(outcome_on_a_gpu, given, chunksize=1)))
