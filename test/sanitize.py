"""Runs the GPU tests of every schedule under compute-sanitizer.

python test/sanitize.py [--tools memcheck racecheck] [--jobs 8] [-k EXPRESSION]

The tools run side by side. Each must also find a planted fault, which shows that it sees our kernels.
"""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
KERNELS = "^(pointwise|transpose|row|column|full|foreach|matmul|wgmma|attention|scatter|segments)_"
# None of these may call cuBLAS, in whose matmuls the sanitizer aborts.
TESTS = [
    "test/lowering/schedules/matmul/test_matmuls.py::test_any_sizes",
    "test/lowering/schedules/matmul/test_matmuls.py::test_split_k_gives_the_same_bits_every_time",
    "test/lowering/schedules/matmul/test_few_rows.py::test_a_residual_a_norm_and_a_gated_unit_are_one_kernel",
    "test/lowering/schedules/matmul/test_few_rows.py::test_prologues_and_siblings_in_each_kind_of_configuration",
    "test/lowering/attention/test_decode.py::test_any_sizes",
    "test/lowering/schedules/dense/test_dense_running.py::test_each_configuration_is_right",
    "test/lowering/attention/test_flex.py::test_results_and_gradients_repeat_to_the_bit",
    *(f"test/lowering/schedules/test_{name}.py" for name in ("schedules", "long_rows", "tiles", "launch_shapes")),
    "test/lowering/schedules/test_scatter.py",
    "test/lowering/ops/test_scatters.py",
    "test/lowering/ops/test_bags.py",
    "test/test_training.py::test_an_optimizer_step_takes_a_launch_or_two",
    "test/test_training.py::test_foreach_results_that_are_returned_or_used",
]
# For each tool, an edit that spoils a kernel, and what the tool must then say.
PLANTED = {
    "memcheck": (r"(load\(in0, )", r"\g<1>4096 + ", "Invalid __global__ read"),
    "racecheck": (r"barrier\(\)", "thread_id()", "Race reported"),
}
SPOILT_RUN = """
import sys, pytest, torch, fxfuser, support
support.plant(pytest.MonkeyPatch(), *sys.argv[1:])
torch.compile(lambda x: x.t().contiguous(), backend="fxfuser")(torch.ones(1024, 1024, device="cuda")).cpu()
"""


def sanitized(tool, *arguments):
    # cuda.bindings probes for newer entry points, and the sanitizer would count each miss.
    options = ["--tool", tool, "--kernel-name", f"regex={KERNELS}", "--report-api-errors", "no", "--print-limit", "20"]
    paths = os.pathsep.join([str(ROOT), str(ROOT / "test/helpers"), *filter(None, [os.environ.get("PYTHONPATH")])])
    # Without torch's cache each tensor is an allocation of its own, which is all that memcheck knows.
    variables = {"PYTHONPATH": paths, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "FXFUSER_CHECK_BOUNDS": "0"}
    command = ["compute-sanitizer", *options, "--error-exitcode", "1", sys.executable, *arguments]
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env={**os.environ, **variables}, **merged)


def is_clean(tool, pytest_arguments):
    """Runs the planted fault and the tests under one tool, and prints their output as it comes."""

    def say(text):
        print("".join(f"{tool}: {line}\n" for line in text.splitlines()), end="", flush=True)

    old, new, complaint = PLANTED[tool]
    spoilt = sanitized(tool, "-c", SPOILT_RUN, old, new)
    settings = ["-m", "gpu", "--dist", "worksteal", "-o", "gpu_time_limit=1800"]  # The tools slow every kernel.
    tests = sanitized(tool, "-m", "pytest", *settings, *pytest_arguments, *TESTS)
    for line in tests.stdout:
        say(line)
    has_missed, has_failed = complaint not in (said := spoilt.communicate()[0]), tests.wait() != 0
    say(f"{said}\nmissed the planted fault" if has_missed else "found the planted fault")
    say("reported a fault in the tests, or a test has failed" if has_failed else "found no fault in the tests")
    return not (has_missed or has_failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tools", nargs="+", choices=PLANTED, default=list(PLANTED))
    parser.add_argument("--jobs", default="8", help="test processes for each tool")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="selects tests, as in pytest")
    options = parser.parse_args()
    if not shutil.which("compute-sanitizer"):
        sys.exit("compute-sanitizer is not on the PATH. It comes with the CUDA toolkit.")
    with ThreadPoolExecutor() as pool:
        runs = {tool: pool.submit(is_clean, tool, ["-n", options.jobs, "-k", options.k]) for tool in options.tools}
    if failed := [tool for tool, run in runs.items() if not run.result()]:
        sys.exit(f"not clean: {', '.join(failed)}")


if __name__ == "__main__":
    main()
