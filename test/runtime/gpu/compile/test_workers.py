"""Compile workers that die or hang, and a helper that does. The jobs are Python expressions."""

import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

import fxfuser
from fxfuser.language.kernel import KernelBuildError
from fxfuser.runtime.gpu.compile import cubins, workers

from support import kernels_of

SM90 = (9, 0)
OS, PATH = "__import__('os')", "__import__('pathlib').Path"
SLEEP = "__import__('time').sleep(1000)"
NO_CORE_FILE = "__import__('resource').setrlimit(__import__('resource').RLIMIT_CORE, (0, 0))"
SEGFAULT = f"{NO_CORE_FILE} or __import__('ctypes').string_at(0)"

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(scope="module", autouse=True)
def no_helper_is_left():
    yield
    workers.stop()


@pytest.fixture(autouse=True)
def helper(monkeypatch):
    """One that is ready. Tests share it while it lives, since it takes seconds to start."""
    monkeypatch.setattr(workers, "_cores", lambda: 2)
    monkeypatch.setattr(workers, "_losses_in_a_row", 0)
    workers.start()
    assert run("1") == ({0: 1}, {})
    return workers._helpers[os.getpid()].process


def run(*expressions):
    """The results of the jobs that returned, and the harm of those that were given up, each by its position."""
    jobs = [workers.submit(eval, expression) for expression in expressions]
    assert len([*workers.as_completed(jobs)]) == len(jobs)
    results = {k: job.outcome.value for k, job in enumerate(jobs) if job.outcome and job.outcome.kind == "returned"}
    return results, {k: job.harm for k, job in enumerate(jobs) if job.harm}


def kill(number, whom="getpid"):
    return f"{OS}.kill({OS}.{whom}(), {number:d})"


def only_once(marker, expression):
    """Gives "again" at a second try."""
    return f"'again' if {PATH}({str(marker)!r}).exists() else {PATH}({str(marker)!r}).touch() or {expression}"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def living_members(group):
    members = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, its_group = path.read_text().rpartition(")")[2].split()[:3]
        except (OSError, ValueError):
            continue
        if int(its_group) == group and state != "Z":
            members.append(path.parent.name)
    return members


def test_a_job_that_kills_its_workers_costs_no_other(helper):
    results, given_up = run(SEGFAULT, "1", f"{OS}._exit(3)", "1 / 0", kill(signal.SIGKILL), "lambda: 0", "6")
    assert results == {1: 1, 6: 6} and given_up.keys() == {0, 2, 4}
    assert given_up[0] == "was killed by SIGSEGV, and a second was killed by SIGSEGV"
    assert given_up[2].count("exited with status 3") == given_up[4].count("out of memory") == 2
    assert helper.poll() is None


def test_a_worker_that_is_killed_by_chance_gets_another_try_alone(tmp_path):
    """Each job fails while the other runs, as when two are too much for the memory."""
    busy = tmp_path / "busy"
    alone = f"({OS}.mkdir({str(busy)!r}), __import__('time').sleep(0.2), {OS}.rmdir({str(busy)!r}), 'alone')[-1]"
    jobs = [f"({only_once(tmp_path / name, kill(signal.SIGKILL))}) and {alone}" for name in "ab"]
    assert run(*jobs) == ({0: "alone", 1: "alone"}, {})


def test_a_worker_that_is_stopped_by_chance_gets_another_try(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_FOR_A_JOB", 1.5)
    assert run(only_once(tmp_path / "tried", kill(signal.SIGSTOP)), "1") == ({0: "again", 1: 1}, {})


def test_a_worker_that_stops_in_the_middle_of_its_answer_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_FOR_A_JOB", 1)
    half_an_answer = f"__import__('sys')._getframe(1).f_locals['channel']._end.send(b'half') and {SLEEP}"
    assert run(half_an_answer, "1") == ({1: 1}, {0: ", and a second ".join(["did not finish in 1 seconds"] * 2)})


def test_a_kernel_that_kills_or_hangs_workers_is_named_and_is_never_compiled_here(tmp_path, monkeypatch):
    good = [kernels_of(lambda x, k=k: x * k, (64,))[0].kernel for k in (2, 3)]
    monkeypatch.setenv("FXFUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cubins, "_cubins", {})
    monkeypatch.setattr(cubins, "_failures", {})
    monkeypatch.setattr(cubins, "_compile_here", here := Mock())
    # The statement runs when the compile defines the kernel's function.
    crashes, hangs = (replace(good[0], source=f"{statement}\n{good[0].source}") for statement in (SEGFAULT, SLEEP))
    cubins.compile_together([crashes, *good], SM90)
    monkeypatch.setattr(workers, "_SECONDS_FOR_A_JOB", 1)
    cubins.compile_together([hangs], SM90)

    monkeypatch.setattr(workers, "submit", again := Mock())
    cubins.compile_together([crashes, hangs], SM90)
    for kernel, cause in ((crashes, "was killed by SIGSEGV"), (hangs, "did not finish in 1 seconds")):
        with pytest.raises(KernelBuildError, match=f"{kernel.name} {cause}"):
            cubins.cubin_of(kernel, SM90)
    assert all(cubins.cubin_of(kernel, SM90).startswith(b"\x7fELF") for kernel in good)
    assert not here.called and not again.called


def test_jobs_and_results_may_be_larger_than_any_pipe():
    results, given_up = run(*(repr("x" * 2_000_000 + str(k)) for k in range(4)))
    assert results == {k: "x" * 2_000_000 + str(k) for k in range(4)} and not given_up
    assert run("print('x' * 2_000_000, flush=True)") == ({0: None}, {})


def test_a_job_runs_while_nobody_waits_and_the_costliest_goes_next(tmp_path):
    order, gate = tmp_path / "order", tmp_path / "gate"
    os.mkfifo(gate)
    jobs = [workers.submit(eval, f"open({str(gate)!r}).read()", cost=9)]
    jobs += [workers.submit(eval, f"print({k}, file=open({str(order)!r}, 'a'), flush=True)", cost=k) for k in (1, 3, 2)]
    gate.write_text("open")  # Of two cores, one is left to this process, so the others have had to wait.
    wait_until(lambda: order.exists() and order.read_text().split() == ["3", "2", "1"])
    assert not any(job.outcome for job in jobs) and all(job.outcome for job in workers.as_completed(jobs))


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(4) as threads:
        answers = threads.map(lambda n: run(*(f"({n}, {k})" for k in range(8))), range(4))
    assert [*answers] == [({k: (n, k) for k in range(8)}, {}) for n in range(4)]


def test_a_child_forked_during_a_batch_neither_waits_for_it_nor_takes_its_answers(tmp_path):
    begun, gate = tmp_path / "begun", tmp_path / "gate"
    os.mkfifo(gate)

    def child():
        assert run("1") == ({}, {})
        workers.stop()

    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(run, f"{PATH}({str(begun)!r}).touch() or open({str(gate)!r}).read()")
        wait_until(begun.exists)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
        gate.write_text("open")
    assert process.exitcode == 0 and answer.result() == ({0: "open"}, {})


def test_a_helper_that_dies_is_replaced_and_leaves_no_worker(tmp_path, helper):
    jobs = ["0", only_once(tmp_path / "tried", f"{kill(signal.SIGKILL, 'getppid')} or {SLEEP}"), "2"]
    assert run(*jobs) == ({0: 0, 1: "again", 2: 2}, {})
    wait_until(lambda: not living_members(helper.pid))


@pytest.mark.parametrize("length", [1, 2_000_000], ids=["while we wait", "while we send"])
def test_a_stopped_helper_is_replaced(monkeypatch, helper, length):
    patience, start = workers._SECONDS_OF_SILENCE, workers.start
    monkeypatch.setattr(workers, "_SECONDS_OF_SILENCE", 0.5)
    monkeypatch.setattr(workers, "start", lambda: setattr(workers, "_SECONDS_OF_SILENCE", patience) or start())
    helper.send_signal(signal.SIGSTOP)
    assert run(f"len({'x' * length!r})") == ({0: length}, {})
    assert helper.wait(60) == -signal.SIGKILL


def test_ctrl_c_ends_the_workers_and_leaves_no_late_answer(tmp_path, helper):
    def interrupt():
        wait_until((tmp_path / "begun").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        with ThreadPoolExecutor(1) as thread, pytest.raises(KeyboardInterrupt):
            thread.submit(interrupt)
            run(only_once(tmp_path / "begun", SLEEP), "'late'")
    finally:
        signal.signal(signal.SIGINT, before)
    wait_until(lambda: not living_members(helper.pid))
    workers.start()
    assert run("0", "1") == ({0: 0, 1: 1}, {})


def test_no_worker_outlives_a_killed_process_even_if_a_child_of_that_does(tmp_path):
    script = f"""
        import os, runpy, sys
        helper = runpy.run_path({str(Path(workers.__file__).with_name("helper.py"))!r})
        helper["import_package_without_backend"]({fxfuser.__file__!r})  # Importing torch would take seconds.
        from fxfuser.runtime.gpu.compile import workers

        workers._cores = lambda: 2
        workers.start()
        if not os.fork():
            os._exit(len(sys.stdin.read()))
        print(workers._helpers[os.getpid()].process.pid, flush=True)
        print(*workers.as_completed([workers.submit(eval, {only_once(tmp_path / "begun", SLEEP)!r})]))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        group = int(user.stdout.readline())
        wait_until((tmp_path / "begun").exists)
        assert len(living_members(group)) == 2
        user.kill()
        wait_until(lambda: not living_members(group))


@pytest.mark.parametrize("failure", ["exit 1", "exec sleep 1000"])
def test_a_helper_that_cannot_start_is_tried_twice(tmp_path, monkeypatch, failure):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\n{failure}\n")
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(workers, "_helpers", {})
    monkeypatch.setattr(workers, "_Helper", made := Mock(wraps=workers._Helper))
    monkeypatch.setattr(workers, "_SECONDS_TO_START", 0.2)
    for _ in range(3):
        workers.start()
        assert run("1") == ({}, {})
    assert made.call_count == 2 and not workers._helpers


def test_a_daemonic_process_gets_workers_of_its_own():
    """A data loader's processes are daemonic, and `multiprocessing` would refuse them children."""

    def child():
        workers.start()
        assert run(f"{OS}.getppid()") == ({0: workers._helpers[os.getpid()].process.pid}, {})
        workers.stop()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0


def test_the_traceback_of_a_job_is_logged(logged):
    assert run("1 / 0") == ({}, {})
    (message,) = logged
    assert "Traceback" in message and "ZeroDivisionError" in message


def test_why_a_helper_cannot_start_is_logged(tmp_path, monkeypatch, logged):
    (tmp_path / "llvmlite.py").write_text("raise ImportError('a broken installation')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(workers, "_helpers", {})
    workers.start()
    assert run("1") == ({}, {})
    assert ["ImportError: a broken installation" in message for message in logged] == [True, True]
