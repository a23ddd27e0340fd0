"""Reading the profiler's events, on made-up traces."""

import torch

from fxfuser.inspection.profiling.trace import MARK, STEP_BEGINS, STEP_ENDS, read_trace

GPU = torch.device("cuda", 0)


def op(name, start, length=0, number=0, thread=1):
    return {"cat": "cpu_op", "name": name, "ts": start, "dur": length, "tid": thread, "args": {"External id": number}}


def kernel(name, start, length, op=None, launch=None, device=0, cat="kernel"):
    links = {"device": device, "correlation": launch} | ({"External id": op} if op else {})
    return {"cat": cat, "name": name, "ts": start, "dur": length, "tid": 7, "args": links}


def one_step(*events):
    (step,) = read_trace([op(STEP_BEGINS, 0), op(STEP_ENDS, 100), *events], GPU)
    return step


def test_a_kernel_belongs_to_the_innermost_mark_on_its_own_thread():
    launch = {
        "cat": "cuda_driver",
        "name": "cuLaunchKernel",
        "ts": 45,
        "dur": 1,
        "tid": 2,
        "args": {"correlation": 9},
    }
    step = one_step(
        op(f"{MARK}0", 10, 40, 1, thread=2),
        op(f"{MARK}1", 20, 10, 2, thread=2),
        op("aten::mm", 21, 5, 3, thread=2),
        op("Optimizer.step", 21, 20, 4),
        op("aten::linear", 22, 5, 5),
        op("aten::addmm", 23, 2, 6),
        launch,
        kernel("ours", 200, 1, op=1),
        kernel("library", 210, 1, op=3),
        kernel("eager", 220, 1, op=6),
        kernel("known by its launch", 230, 1, launch=9),
    )
    assert [(event.name, event.cause.mark, event.cause.ops) for event in step.on_device] == [
        ("ours", 0, ()),
        ("library", 1, ("aten::mm",)),
        ("eager", None, ("aten::linear", "aten::addmm")),
        ("known by its launch", 0, ()),
    ]


def test_time_that_kernels_share_counts_once():
    spans = [(10, 10), (12, 13), (14, 2), (40, 5)]
    step = one_step(op(f"{MARK}0", 1, 1, 1), *(kernel("k", *span, op=1) for span in spans))
    assert [event.microseconds for event in step.on_device] == [10, 5, 0, 5]


def test_only_the_work_of_a_finished_step_on_its_own_gpu_counts():
    def allocation(kind, index):
        block = {"Device Type": kind, "Device Id": index, "Addr": 512, "Bytes": 64}
        return {"cat": "cpu_instant_event", "name": "[memory]", "ts": 5, "tid": 1, "args": block}

    step = one_step(
        op("aten::copy_", 4, 2, 1),
        op("aten::copy_", 150, 2, 2),
        op(STEP_BEGINS, 140),
        kernel("Memcpy DtoD", 300, 3, op=1, cat="gpu_memcpy"),
        kernel("a range", 300, 50, op=1, cat="gpu_user_annotation"),
        kernel("on another GPU", 400, 3, op=1, device=1),
        kernel("after the step", 500, 3, op=2),
        *(allocation(*device) for device in [(1, 0), (1, 1), (0, -1)]),
    )
    assert (step.device_microseconds, [event.bytes for event in step.memory]) == (3, [64])
