"""Runs the smallest batch under NVIDIA's compute-sanitizer, where that is installed."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from badbatch.replay.serving import NO_CACHING

SECONDS = 120
# Its first error. Older releases write `at 0x70 in file.cu:4:kernel`, and newer `at kernel+0x70`.
_ERROR = re.compile(
    r"^=+ (?P<access>Invalid .*)\n=+ +at (?:0x\w+ in )?(?P<kernel>.*)\n(?:=+ +(?:in|by) .*\n)*"
    r"=+ +(?P<address>(?:Address|Access) .*)(?:\n=+ +(?P<nearest>and is .*))?",
    re.MULTILINE,
)


def sanitized(test_file: Path, visible_gpu: str) -> str | None:
    """Returns the first invalid access of the file's `run_model`, in one sentence."""
    if not (program := shutil.which("compute-sanitizer")):
        return None
    code = f"import runpy; runpy.run_path({str(test_file)!r})['run_model']()"
    # A harmless error of the API would use up the one report.
    options = ["--tool", "memcheck", "--print-limit", "1", "--report-api-errors", "no"]
    command = [program, *options, sys.executable, "-Bc", code]
    # Inside one of the allocator's large blocks, the sanitizer would see nothing wrong.
    env = os.environ | {
        NO_CACHING: "1",
        "CUDA_LAUNCH_BLOCKING": "1",
        "CUDA_VISIBLE_DEVICES": visible_gpu,
    }
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(
            command,
            capture_output=True,
            cwd=test_file.parent,
            env=env,
            timeout=SECONDS,
            check=False,
        )
        return first_access(done.stdout.decode(errors="replace"))
    return None


def first_access(output: str) -> str | None:
    if not (found := _ERROR.search(output.replace("\r", ""))):
        return None
    where = " ".join(filter(None, [found["address"], found["nearest"]]))
    return f"{found['access']} in {found['kernel'][:300]}. {where}."
