"""Processes that compile cases side by side, and then time them one at a time."""

import contextlib
import fcntl
import functools
import multiprocessing
import os
import queue
import sys
import tempfile
import time
import traceback
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor

import torch

from benchmarks.measuring import kernel_microseconds

_START = time.monotonic()


class GpuLock:
    """A job's turn on the GPU. It can be nested, and a process that crashes gives it up."""

    def open(self, path, device):
        self.descriptor, self.device, self.is_held = os.open(path, os.O_RDONLY), device, False

    def _set(self, is_held):
        if is_held != self.is_held:
            torch.get_device_module(self.device).synchronize()
            fcntl.flock(self.descriptor, fcntl.LOCK_EX if is_held else fcntl.LOCK_UN)
            self.is_held = is_held

    @contextlib.contextmanager
    def held(self, is_held=True):
        before = self.is_held
        self._set(is_held)
        try:
            yield
        finally:
            self._set(before)


gpu_lock = GpuLock()


def log(*parts):
    print(f"{time.monotonic() - _START:4.0f} s", *parts, file=sys.stderr, flush=True)


def most_jobs(device, bytes_for_a_job):
    room = torch.cuda.get_device_properties().total_memory // bytes_for_a_job if device == "cuda" else 1
    return max(1, min(len(os.sched_getaffinity(0)), room))


@functools.cache
def tune_inductor_alone():
    """Makes Inductor take the GPU's lock to time its candidates, since another's work would make it choose badly."""
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    benchmarker.benchmark_gpu = gpu_lock.held()(benchmarker.benchmark_gpu)
    # This also makes the candidates' operands, and runs each once before it is timed.
    matmuls = gpu_lock.held()(AlgorithmSelectorCache.benchmark_in_current_process.__func__)
    AlgorithmSelectorCache.benchmark_in_current_process = classmethod(matmuls)
    with contextlib.suppress(ImportError):
        import triton

        triton.compile = gpu_lock.held(False)(triton.compile)  # A first call that tunes compiles as it goes.


def _start(lock_path, device):
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1 << 12
    gpu_lock.open(lock_path, device)
    # What is slow only the first time should not keep the others from the GPU.
    x = torch.zeros(8, 8, dtype=torch.bfloat16, device=device)
    kernel_microseconds([lambda: x @ x], device, 1)


def _reporting_failure(stage, case, options):
    try:
        return stage(case, options)
    except Exception:
        return {"wrong": [traceback.format_exc(limit=-4)]}


def measure_all(cases, prepare, measure, options, is_slow):
    """Each case with its result, in order. A case is measured in the process that prepared it, once all are idle."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Each job would start a process for each core.
    waiting, prepared = queue.SimpleQueue(), {}
    for case in sorted(cases, key=lambda case: not is_slow(case)):
        waiting.put(case)

    def run_in(job, stage, case):
        try:
            return job.submit(_reporting_failure, stage, case, options).result()
        except BrokenExecutor:
            return {"wrong": ["its process died"]}

    def feed(job):
        with contextlib.suppress(queue.Empty):
            while case := waiting.get_nowait():
                prepared[case] = job, run_in(job, prepare, case)
                log(f"compiled {len(prepared)}/{len(cases)}: {case}")

    with tempfile.NamedTemporaryFile() as lock, contextlib.ExitStack() as stack:
        start = multiprocessing.get_context("spawn"), _start, (lock.name, options.device)
        jobs = [ProcessPoolExecutor(1, *start) for _ in range(min(options.jobs, len(cases)))]
        stack.callback(lambda: [*ThreadPoolExecutor(len(jobs)).map(ProcessPoolExecutor.shutdown, jobs)])
        with ThreadPoolExecutor(len(jobs)) as feeders:
            [*feeders.map(feed, jobs)]
        for case in cases:
            job, failure = prepared[case]
            yield case, failure or run_in(job, measure, case)
