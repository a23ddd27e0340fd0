"""`choose_layouts` and `split_convolution_biases`: which layouts inner tensors get, and that nothing outside shows."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fxfuser.inspection.report import Report
from fxfuser.partition.graph import Kind
from fxfuser.rewrites.convolutions import BACKWARD, FORWARD
from fxfuser.runtime import buffers

from support import check, layout, logging_backend, plan_of, run_compiled, whole_numbers

BF16 = torch.bfloat16
CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


@pytest.fixture(autouse=True)
def results_arrive_as_planned(monkeypatch):
    """The runtime would copy a library's result that has other strides than were planned, at a silent cost."""
    real = buffers.as_traced

    def as_traced(tensor, *planned):
        assert real(tensor, *planned) is tensor, f"{planned[-1]} has the strides {tensor.stride()}, not {planned[1]}"
        return tensor

    monkeypatch.setattr(buffers, "as_traced", as_traced)


def small(*shape, device, dtype=torch.float32):
    """Numbers whose products and sums are exact, in TF32 too."""
    return (whole_numbers(*shape, device=device, dtype=dtype) // 2).requires_grad_()


def plans(report):
    return [graph.compiled.plan for graph in report._graphs]


def convolutions(*plans):
    return [node for plan in plans for node in plan.graph.nodes if node.target in (FORWARD, BACKWARD)]


def is_channels_last(convolution):
    tensors = convolution.args[: 2 if convolution.target is FORWARD else 3]
    return all(tensor.layout.strides[1] == 1 or tensor.layout.sizes[1] == 1 for tensor in tensors)


def stored(plan):
    return [op for part in plan.partitions if part.group for op, _ in part.group.stores]


def check_gradients(fn, args, dynamic=False, **tolerance):
    """Holds the result and the gradients to eager's values and strides."""

    def observed(run):
        result = run(*args)
        seed = torch.empty_like(result).copy_(torch.arange(result.numel()).view(result.shape) % 3 - 1)
        return result, *torch.autograd.grad(result, args, seed)

    ran = []
    actual = observed(torch.compile(fn, backend=logging_backend(ran), fullgraph=True, dynamic=dynamic))
    expected = observed(fn)
    torch.testing.assert_close(actual, expected, **tolerance)
    assert [*map(layout, actual)] == [*map(layout, expected)]
    return Report(ran)


@pytest.mark.parametrize(
    ("rank", "is_transposed", "groups", "dynamic"),
    [
        (1, False, 1, True),
        (1, True, 2, False),
        (2, False, 1, False),
        (2, True, 1, False),
        (2, False, 2, False),
        (3, False, 1, False),
        (3, True, 1, False),
    ],
)
def test_convolutions_run_channels_last_in_both_passes(device, rank, is_transposed, groups, dynamic):
    convolve = (TRANSPOSED if is_transposed else CONVOLUTIONS)[rank]

    def fn(x, a, b, bias):
        y = convolve(x.relu(), a, bias, padding=1, groups=groups).clamp(-3, 3)
        return convolve(y, b, stride=2, padding=1, groups=groups) - 1

    weights = [small(16, 16 // groups, *[3] * rank, device=device) for _ in range(2)]
    args = [small(2, 16, *(6, 5, 4)[:rank], device=device), *weights, small(16, device=device)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        report = check_gradients(fn, args, dynamic, rtol=1e-2, atol=0.2)
    found = convolutions(*plans(report))
    assert len(found) == 4 and all(map(is_channels_last, found)), str(report)


def two_convolutions(x, a, b):
    return F.conv2d(F.conv2d(x * 2, a, padding=1).relu(), b, padding=1) + 1


@pytest.mark.parametrize(
    ("dtype", "allows_tf32", "gains"),
    [
        (BF16, False, True),
        (torch.float16, False, True),
        (torch.float32, True, True),
        (torch.float32, False, False),
        (torch.float64, True, False),
    ],
)
def test_only_the_dtypes_of_tensor_cores_change_layout(dtype, allows_tf32, gains):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allows_tf32):
        plan = plan_of(two_convolutions, (8, 64, 32, 32), (64, 64, 3, 3), (64, 64, 3, 3), dtype=dtype)
    assert [*map(is_channels_last, convolutions(plan))] == [gains] * 2


def test_a_convolution_with_no_neighbour_stays_one_call():
    plan = plan_of(F.conv2d, (8, 64, 32, 32), (64, 64, 3, 3), (64,), dtype=torch.float32)
    assert [part.kind for part in plan.partitions] == ["aten"]


def test_a_weight_gets_its_layout_from_the_cast_of_autocast():
    def fn(x, a, b):
        with torch.autocast("cpu", BF16):
            return two_convolutions(x, a, b)

    plan = plan_of(fn, (8, 64, 32, 32), (64, 64, 3, 3), (64, 64, 3, 3))
    assert [node.args[1].target for node in convolutions(plan)] == [torch.ops.aten._to_copy.default] * 2
    assert all(map(is_channels_last, convolutions(plan)))


def test_other_weights_share_a_launch():
    def fn(x, *weights):
        for weight in weights:
            x = F.conv2d(x, weight, padding=1).relu()
        return x

    plan = plan_of(fn, (8, 64, 32, 32), *[(64, 64, 3, 3)] * 6, dtype=BF16)
    assert all(map(is_channels_last, convolutions(plan)))
    assert sum(part.kind == "kernel" for part in plan.partitions) == 1 + 6


@pytest.mark.parametrize(("memory_format", "dynamic"), [(torch.contiguous_format, True), (torch.channels_last, False)])
def test_a_group_norm_writes_what_its_convolution_reads(device, memory_format, dynamic):
    def fn(x, a, b, scale):
        y = F.silu(F.group_norm(F.conv2d(x + 1, a, padding=1), 2, scale, scale))
        return F.conv2d(y, b).flatten(1).sin()

    shapes = (2, 16, 5, 6), (16, 16, 3, 3), (16, 16, 3, 3)
    args = [small(*shape, device=device).detach().to(memory_format=memory_format).requires_grad_() for shape in shapes]
    tolerance = {"rtol": 1e-3, "atol": 1e-3} if device == "cpu" else {"rtol": 0.05, "atol": 0.5}  # TF32 on a GPU.
    report = check_gradients(fn, [*args, small(16, device=device)], dynamic, **tolerance)
    assert all(map(is_channels_last, convolutions(*plans(report)))), str(report)
    images = [op for plan in plans(report) for op in stored(plan)]
    inner = [op for op in images if op.layout.sizes == images[0].layout.sizes]
    in_default_order = [op for op in inner if op.layout.memory_order[-1] != 1]
    assert len(in_default_order) <= (memory_format is torch.contiguous_format), str(report)  # The gradient of `x`.


def test_a_flatten_before_a_matmul_takes_no_kernel_of_its_own():
    def fn(x, a, b, w):
        return two_convolutions(x, a, b).flatten(1) @ w

    plan = plan_of(fn, (32, 64, 8, 8), (64, 64, 3, 3), (64, 64, 3, 3), (4096, 16), dtype=BF16)
    assert all(map(is_channels_last, convolutions(plan)))
    assert [part.kind for part in plan.partitions if part.kind != "meta"] == ["kernel", "aten"] * 3


def test_a_contiguous_that_has_nothing_left_to_do_is_dropped():
    def fn(x, a, w):
        return F.conv2d(x * 2, a).flatten(2).transpose(1, 2).contiguous() @ w

    plan = plan_of(fn, (8, 64, 8, 8), (64, 64, 3, 3), (64, 16), dtype=BF16)
    assert [part.kind for part in plan.partitions if part.kind != "meta"] == ["kernel", "aten", "aten"]


def residual_stream(x, w):
    x = x.transpose(1, 2) + 1
    for _ in range(3):
        x = x + F.layer_norm(x, x.shape[-1:]) @ w
    return x


@torch._functorch.config.patch(guess_tangent_strides_as_outputs=True)  # The default after torch 2.11.
def test_a_transposed_residual_stream_is_transposed_once(device):
    args = [small(2, 8, 6, device=device), small(8, 8, device=device)]
    forward, _ = plans(check_gradients(residual_stream, args, rtol=1e-3, atol=1e-3))
    transposed = [op for op in stored(forward) if op.layout.memory_order == [0, 2, 1] and not op.layout.offset]
    assert len(transposed) <= 1 and len(stored(forward)) > 3  # Only the result, which has eager's strides.


@torch.library.custom_op("layout_choice::first_in_memory", mutates_args=())
def first_in_memory(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((7,), (1,)).clone()


first_in_memory.register_fake(lambda x: x.new_empty(7))

WITNESSES = {
    "the result": lambda y: y,
    "aliases among the results": lambda y: (y[1:], y.transpose(1, 3), y.split(4, 1)[1]),
    "as_strided": lambda y: y.as_strided((5, 3), (7, 2), 1) + 1,
    "a view of another dtype": lambda y: y.view(torch.int16) + 1,
    "a view that merges": lambda y: y.view(2, 4, -1).amax(-1),
    "a custom op": lambda y: first_in_memory(y[1]),
    "empty_like": lambda y: torch.empty_like(y).copy_(y + 1),
    "random numbers": lambda y: y + torch.randint_like(y, 9),
    "a branch": lambda y: torch.cond(y.sum() > 0, lambda t: t.view(-1) + 1, lambda t: t.view(-1) - 1, [y]),
    "a scatter": lambda y: y.index_add(1, torch.arange(16, device=y.device) // 2, y),
}


@pytest.mark.parametrize("name", WITNESSES)
def test_what_can_see_strides_sees_those_of_eager(device, name, monkeypatch):
    def fn(x, a, b):
        if not torch.compiler.is_compiling():
            torch.manual_seed(1)
        y = F.conv2d(x * 2, a, padding=1).clamp(-3, 3)
        results = WITNESSES[name](y), F.conv2d(y, b).sum((2, 3))
        if not torch.compiler.is_compiling():
            torch.manual_seed(1)
        return results

    monkeypatch.setenv("FXFUSER_EAGER_RANDOM", "1")
    args = [small(*shape, device=device).detach() for shape in ((2, 16, 5, 6), (16, 16, 3, 3), (16, 16, 3, 3))]
    report = check(fn, *args, fallbacks=None, rtol=0, atol=0.01)
    assert all(map(is_channels_last, convolutions(*plans(report)))), str(report)


def test_an_updated_argument_keeps_its_strides(device):
    def fn(x, a, b):
        x += two_convolutions(x, a, b)
        return F.conv2d(x.sign(), a) + 1

    args = [small(*shape, device=device).detach() for shape in ((2, 16, 5, 6), (16, 16, 3, 3), (16, 16, 3, 3))]
    report = check(fn, *args, fallbacks=None, rtol=0, atol=0.01)
    assert all(map(is_channels_last, convolutions(*plans(report)))), str(report)


def test_a_result_in_an_unusual_order_can_be_updated(device):
    x, w = small(2, 8, 6, device=device), small(8, 8, device=device)
    result, _ = run_compiled(residual_stream, x, w)
    assert result.stride() == residual_stream(x, w).stride()
    result.mul_(2).sum().backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_dropout_draws_its_mask_in_the_new_order(device, dynamic):
    def fn(x, a):
        y = F.dropout(F.conv2d(x + 1, a).abs() + 1, 0.5)
        return F.conv2d(y, a) + 1, y.sum((1, 2, 3))

    x, a = small(2, 16, 7, 6, device=device), small(16, 16, 3, 3, device=device)
    _, report = run_compiled(fn, x, a, dynamic=dynamic)
    (mask,) = [n for n in plans(report)[0].graph.nodes if n.target is torch.ops.fxfuser.keep_mask.default]
    assert mask.kind is Kind.COMPUTE and mask.layout.memory_order == [0, 2, 3, 1]
    assert tuple(mask.args[3]) == mask.layout.strides


def test_a_checkpoint_recomputes_in_the_chosen_layout(device):
    def fn(x, a, b):
        return checkpoint(two_convolutions, x, a, b, use_reentrant=False).sin()

    args = [small(*shape, device=device) for shape in ((2, 16, 5, 6), (16, 16, 3, 3), (16, 16, 3, 3))]
    forward, backward = plans(check_gradients(fn, args, rtol=1e-2, atol=0.5))
    assert all(map(is_channels_last, convolutions(forward, backward)))
    assert [output.kind for output in forward.graph.outputs[1:]] == [Kind.INPUT] * 3


def test_a_bias_and_its_gradient_join_their_neighbours_kernels(device):
    def fn(x, w, bias):
        return F.conv2d(x, w, bias).relu() * 2

    args = [small(2, 16, 5, 6, device=device), small(16, 16, 3, 3, device=device), small(16, device=device)]
    report = check_gradients(fn, args, rtol=1e-2, atol=0.1)
    forward, backward = convolutions(*plans(report))
    assert forward.args[2] is None and not backward.args[-1][2]
    kernels = [" ".join(part.ops) for part in report.partitions]
    assert all("relu" in ops for ops in kernels if "add" in ops) and any("add" in ops for ops in kernels)
    assert ["threshold_backward" in ops for ops in kernels if "sum" in ops] == [True]


@pytest.mark.parametrize("groups", [1, 16])
def test_a_bias_is_rounded_as_in_eager(device, groups, monkeypatch):
    """Sums of up to 9 bits, which bfloat16 rounds, and a bias that would round another way if it came first."""
    monkeypatch.setenv("FXFUSER_DISABLE", "choose_layouts")
    x = torch.randint(100, 128, (2, 16, 6, 6), device=device).to(BF16)
    w = torch.ones(16, 16 // groups, 2, 2, device=device, dtype=BF16)
    bias = torch.randint(-9, 9, (16,), device=device).to(BF16)
    check(lambda x, w, bias: -F.conv2d(x, w, bias, groups=groups), x, w, bias, fallbacks=None, rtol=0, atol=0)
