"""Runs the tests that tell most about a GPU, in the minutes for which one may be had.

Each result is added to a file of JSON lines as soon as it is known. The first line describes the
host. `make test-gpu-here` runs this, and CONTRIBUTING.md describes the file.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import psutil
import torch

HERE = Path(__file__).parent
IS_SIMULATED = importlib.util.find_spec("simulated_gpu") is not None
CASES = (
    *("empty_chunk", "reflection_pad", "position_table", "tag_lookup", "translation_vocab"),
    *("topk_nan", "scatter_offsets"),
)
# They start in this order, a few at a time.
CHECKS = (
    "test_doctor.py::test_a_job_runs_on_every_device",
    *(f"test_cases.py::test_it_shrinks_as_on_a_cpu[{name}]" for name in CASES),
    "test_service.py::test_post_poll_and_download_on_a_sandboxed_gpu",
    "test_value_rules.py",
    "test_custom_kernels.py::test_an_illegal_access_is_shrunk",
    "test_custom_kernels.py::test_an_assert_is_read_from_the_device_and_told_from_another_on_its_line",
    "test_compiled.py",
)
TIMED_CHECK, ITS_SECONDS = "test_cost.py", 80  # it comes last, and has the GPU to itself
AT_ONCE = min(4, len(os.sched_getaffinity(0)))


def host():
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "simulated": IS_SIMULATED,
        "gpus": [f"{x.name}, sm_{x.major}{x.minor}, {x.total_memory >> 20} MiB" for x in gpus],
        "driver": _output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": next((each.version for each in metadata.distributions(name="triton")), None),
        "commit": _output_of("git", "-C", HERE, "describe", "--always", "--dirty"),
    }


def add_line(results, **fields):
    """Writes in one call, so that the lines of several processes never mix."""
    with open(results, "ab", buffering=0) as file:
        file.write(json.dumps(fields).encode() + b"\n")


def passes(check, results, deadline):
    """Runs one check in a pytest of its own, which records each test. Stops it at the deadline."""
    started = time.monotonic()
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    command += [str(HERE / check), f"--results={results}"]
    status, output = _run(command, deadline - started) if started < deadline else (None, "")
    outcome = {0: "passed", 1: "failed", None: "out_of_time"}.get(status, "broken")
    seconds = round(time.monotonic() - started)
    details = {"output": output} if outcome in ("out_of_time", "broken") else {}
    add_line(results, check=check, outcome=outcome, seconds=seconds, **details)
    print(f"{outcome:<11} {seconds:>3} s  {check}", flush=True)
    if status != 0:
        print(output, flush=True)
    return status == 0


def _run(command, seconds):
    """Returns the exit status, or None if the time ran out, and what was printed."""
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # an image may have any
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = psutil.Popen(command, env=env, stdout=log, stderr=log)
        try:
            status = int(process.wait(seconds))
        except psutil.TimeoutExpired:
            status = None
            for each in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        log.seek(0)
        return status, log.read()


def _output_of(program, *arguments):
    if not shutil.which(program):
        return None
    done = subprocess.run([program, *arguments], capture_output=True, text=True)
    return done.stdout.strip() if done.returncode == 0 else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the file to add the results to")
    parser.add_argument("--seconds", type=int, required=True, help="when to stop")
    arguments = parser.parse_args()
    results, deadline = arguments.results.absolute(), time.monotonic() + arguments.seconds
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} can use no GPU here. `badbatch doctor` says why.")
    results.parent.mkdir(parents=True, exist_ok=True)
    add_line(results, host=host())
    with ThreadPoolExecutor(AT_ONCE) as pool:
        passed = list(pool.map(lambda each: passes(each, results, deadline - ITS_SECONDS), CHECKS))
    passed.append(passes(TIMED_CHECK, results, deadline))
    print(f"{sum(passed)} of {len(passed)} checks passed. The results are in {results}.")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
