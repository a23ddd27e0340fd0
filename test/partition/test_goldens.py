"""Graphs whose best partition is known. Each is run against eager, and its plan is a golden."""

import torch

from fxfuser.testing import assert_plan

from support import check


def inputs(device, *shapes):
    return [torch.randn(shape, device=device) for shape in shapes]


def test_input_slice_beside_broadcast_wheres(device):
    def fn(a, x, b):
        inner = (b > 0)[:, :, None].expand(16, 16, 32)
        outer = (a > 0)[:, :, None].expand(16, 16, 32)
        return x[:, :, 16:], torch.where(outer, 0.0, torch.where(inner, 0.0, x))

    args = inputs(device, (16, 16), (16, 16, 32), (16, 16))
    check(fn, *args, kernels=1)
    assert_plan(
        fn,
        args,
        """\
inference graph
  in0: float32[16, 16]
  in1: float32[16, 16]
  in2: float32[16, 16, 32]
kernel (reads 34816 B, writes 32768 B)
  t0 = gt(in0): bool[16, 16]
  t1 = unsqueeze(t0): bool[16, 16, 1]
  t2 = expand(t1): bool[16, 16, 32] strides [16, 1, 0]
  t3 = gt(in1): bool[16, 16]
  t4 = unsqueeze(t3): bool[16, 16, 1]
  t5 = expand(t4): bool[16, 16, 32] strides [16, 1, 0]
  t6 = scalar_tensor(): float32[]
  t7 = where(t2, t6, in2): float32[16, 16, 32]
  t8 = where(t5, t6, t7): float32[16, 16, 32], stored
meta
  t9 = slice(in2): float32[16, 16, 16] strides [512, 32, 1] offset 16
return t9, t8""",
    )


def test_permute_between_pointwise_is_not_a_cut(device):
    def fn(x):
        return x.sin().t().cos()

    args = inputs(device, (6, 10))
    check(fn, *args, kernels=1)
    assert_plan(
        fn,
        args,
        """\
inference graph
  in0: float32[6, 10]
kernel (reads 240 B, writes 240 B)
  t0 = sin(in0): float32[6, 10]
  t1 = t(t0): float32[10, 6] strides [1, 10]
  t2 = cos(t1): float32[10, 6] strides [1, 10], stored
return t2""",
    )


def test_chain_of_views_with_a_fork(device):
    def fn(x):
        t0 = x.sin()
        t1 = t0.view(10, 6)
        return t0.t(), t1.t(), t1.cos()

    args = inputs(device, (6, 10))
    check(fn, *args, kernels=1)
    assert_plan(
        fn,
        args,
        """\
inference graph
  in0: float32[6, 10]
kernel (reads 240 B, writes 480 B)
  t0 = sin(in0): float32[6, 10], stored
  t1 = view(t0): float32[10, 6], cloned
  t2 = cos(t1): float32[10, 6], stored
meta
  t1 = view(t0): float32[10, 6], cloned
  t3 = t(t0): float32[10, 6] strides [1, 10]
  t4 = t(t1): float32[6, 10] strides [1, 6]
return t3, t4, t2""",
    )


def test_only_the_returned_slice_is_computed(device):
    def fn(x):
        return x.exp()[:, 16:32]

    args = inputs(device, (8, 64))
    check(fn, *args, kernels=1)
    assert_plan(
        fn,
        args,
        """\
inference graph
  in0: float32[8, 64]
kernel (reads 512 B, writes 512 B)
  t0 = exp(in0): float32[8, 64], stored in part
meta
  t1 = slice(t0): float32[8, 16] strides [64, 1] offset 16
return t1""",
    )


def test_shared_view_is_cloned_at_the_fork(device):
    def fn(x):
        out0 = x.sin()
        t0 = out0.view(10, 6)
        return out0, t0.t(), t0.cos()

    args = inputs(device, (6, 10))
    check(fn, *args, kernels=1)
    assert_plan(
        fn,
        args,
        """\
inference graph
  in0: float32[6, 10]
kernel (reads 240 B, writes 480 B)
  t0 = sin(in0): float32[6, 10], stored
  t1 = view(t0): float32[10, 6], cloned
  t2 = cos(t1): float32[10, 6], stored
meta
  t1 = view(t0): float32[10, 6], cloned
  t3 = t(t1): float32[6, 10] strides [1, 6]
return t0, t3, t2""",
    )


def test_input_views_leave_the_kernel_up_to_the_first_fork(device):
    def fn(x):
        gate, up = x.t()[2:].chunk(2, 1)
        return gate.relu() * up

    args = inputs(device, (8, 6))
    check(fn, *args, kernels=1)
    assert_plan(
        fn,
        args,
        """\
inference graph
  in0: float32[8, 6]
meta
  t0 = t(in0): float32[6, 8] strides [1, 6]
  t1 = slice(t0): float32[4, 8] strides [1, 6] offset 2
kernel (reads 128 B, writes 64 B)
  t2 = split(t1): float32[4, 4] strides [1, 6] offset 2
  t3 = split(t1): float32[4, 4] strides [1, 6] offset 26
  t4 = relu(t2): float32[4, 4] strides [1, 4]
  t5 = mul(t4, t3): float32[4, 4] strides [1, 4], stored
return t5""",
    )


def test_a_cheap_producer_is_computed_again_beyond_a_call(device):
    def fn(x, w):
        wide = x.half().double()
        return wide.sum(1).sort().values[:, None] * wide + w

    args = inputs(device, (32, 64), (64,))
    check(fn, *args, kernels=2, fallbacks=["aten.sort.default"])
    assert_plan(
        fn,
        args,
        """\
inference graph
  in0: float32[32, 64]
  in1: float32[64]
kernel (reads 8192 B, writes 4352 B)
  t0 = _to_copy(in0): float16[32, 64], stored
  t1 = _to_copy(t0): float64[32, 64], cloned
  t2 = sum(t1): float64[32], stored
aten
  t3 = sort(t2)
  t4 = getitem(t3): float64[32]
meta
  t5 = unsqueeze(t4): float64[32, 1]
kernel (reads 4608 B, writes 16384 B)
  t1 = _to_copy(t0): float64[32, 64], cloned
  t6 = mul(t5, t1): float64[32, 64]
  t7 = add(t6, in1): float64[32, 64], stored
return t7""",
    )
