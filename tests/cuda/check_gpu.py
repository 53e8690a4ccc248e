"""Checks fastgrad on a GPU machine as it is, and writes one report. It installs nothing.

python -m tests.cuda.check_gpu [--emulated] [--report FILE] [PART ...]
"""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .standin import device_answers

ROOT = Path(__file__).parents[2]
SECONDS = 450  # For each part.
TOOLS = "memcheck", "racecheck", "synccheck"

LAUNCHERS = [
    f"tests/cuda/test_{name}.py"
    for name in ("reduce", "segments", "update", "convert", "launch_shapes", "grids", "transfers")
]
KERNELS = ["tests/kernels", *LAUNCHERS, "tests/cuda/test_standin_against_cupy.py"]
KERNELS += ["tests/cuda/test_training_step.py::test_a_fault_at_exit_fails_the_process"]
# The rest of tests/cuda checks the emulator and the compiler's output, which need no device.
NOT_IN_THE_SUITE = ["tests/kernels", "tests/cuda", "tests/examples"]
# It runs no layer, and a GPU machine's older PyTorch lacks some arguments.
FOR_THE_PINNED_PYTORCH = "tests/nn/test_layers.py::test_arguments_have_pytorchs_names"
# These meet a missing package in a process of their own, or in a doctest.
NEEDS = {
    "tests/distributed": ("mpi4py", "mpiexec"),
    "tests/test_docs.py::test_the_examples_print_what_they_show[privacy.md]": ("dp_accounting",),
}


def is_here(name):
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    return bool(importlib.util.find_spec(name) or shutil.which(name, path=search))


def pytest(*arguments, workers=None):
    workers = workers or min(len(os.sched_getaffinity(0)), 16)
    plugins = "-p no:benchmark -p tests.cuda.as_found"  # pytest-benchmark objects to workers.
    options = f"-q -rfEs --tb=short {plugins} -n {workers} --dist worksteal".split()
    return [sys.executable, "-m", "pytest", *options, "-m", "not own_process", *arguments]


def run(command, seconds):
    """Return whether a command passed in time, and its output."""
    variables = {**os.environ, "FASTGRAD_BACKEND": "cuda", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command, cwd=ROOT, env=variables, stdout=log, stderr=log, start_new_session=True
        )
        try:
            passed, note = process.wait(seconds) == 0, ""
        except subprocess.TimeoutExpired:
            passed, note = False, f"Stopped after {seconds} s.\n"
            os.killpg(process.pid, signal.SIGINT)  # pytest then lists its failures so far.
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return passed, log.read() + note


def kernels(options):
    return run(pytest(*KERNELS), options.seconds)


def suite(options):
    missing = {tests: [name for name in NEEDS[tests] if not is_here(name)] for tests in NEEDS}
    skipped = [tests for tests in missing if missing[tests]]
    ignored = [f"--ignore={tests}" for tests in NOT_IN_THE_SUITE + skipped]
    left_out = [f"--deselect={tests}" for tests in [*skipped, FOR_THE_PINNED_PYTORCH]]
    command = pytest("tests", *ignored, *left_out)
    passed, output = run(command, options.seconds)
    notes = (f"SKIPPED {tests}: needs {' and '.join(missing[tests])}\n" for tests in skipped)
    return passed, "".join(notes) + output


def sanitizer(options):
    if options.emulated or not is_here("compute-sanitizer"):
        return None, "SKIPPED: needs compute-sanitizer and a device\n"
    flags = "--target-processes all --error-exitcode 1 --report-api-errors no --print-limit 20"
    tests = pytest("--no-memory-pool", "tests/kernels", *LAUNCHERS, workers=5)
    commands = (["compute-sanitizer", "--tool", tool, *flags.split(), *tests] for tool in TOOLS)
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(run, commands, [options.seconds] * len(TOOLS)))
    output = (f"{tool}:\n{text}" for tool, (_, text) in zip(TOOLS, results, strict=True))
    return all(passed for passed, _ in results), "\n".join(output)


def benchmarks(options):
    size = "shrink=100, rounds=1" if options.emulated else ""
    start = "from tests.support import start_backend; start_backend()"
    code = f"{start}; from benchmarks.cuda import table; table.main({size})"
    return run([sys.executable, "-u", "-c", code], options.seconds)


PARTS = {part.__name__: part for part in (kernels, suite, sanitizer, benchmarks)}


def card(emulated):
    if emulated:
        return "EMULATED on the CPU: no GPU was used"
    import cupy

    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    return f"{name}, CuPy {cupy.__version__}, CUDA {cupy.cuda.runtime.runtimeGetVersion()}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; these add to the report")
    parser.add_argument("--emulated", action="store_true", help="rehearse with no device")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report.md")
    parser.add_argument("--seconds", type=int, default=SECONDS, help="the limit for each part")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(unknown)}")
    if options.emulated == device_answers():
        sys.exit("A device answers." if options.emulated else "No CUDA device answers.")
    failed = []
    with options.report.open("a" if options.parts else "w") as report:
        for name in options.parts or PARTS:
            began = time.monotonic()
            passed, output = PARTS[name](options)
            outcome = {True: "passed", False: "FAILED", None: "skipped"}[passed]
            heading = f"{name}: {outcome} in {time.monotonic() - began:.0f} s"
            print(heading, flush=True)
            print(f"## {heading}\n\n{card(options.emulated)}\n", file=report)
            print(f"```\n{output}```\n", file=report, flush=True)
            failed += [name] * (passed is False)
    print(f"The report is {options.report}.")
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
