"""Each rule on values objects just where the kernel does, and knows what that kernel prints."""

import json
import os
import subprocess
import sys

import pytest

from gpu.checks import IS_SIMULATED
from gpu.value_rules import CALLS
from guards.test_values import UNCHECKED_ON_CPU

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("value_rules")]

# The simulator refuses what a CPU does, and has CUDA's own words for only some of that.
SIMULATED_TEXTS = ("embedding", "index", "gather", "scatter", "cross_entropy", "masked")


@pytest.fixture(scope="module")
def verdicts_on():
    command = [sys.executable, "-m", "gpu.value_rules"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_LAUNCH_BLOCKING": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as child:

        def ask(name):
            print(name, file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        yield ask


@pytest.mark.parametrize("name", CALLS)
def test_the_kernel_agrees(name, verdicts_on, record_property):
    verdicts = verdicts_on(name)
    record_property("verdicts", verdicts)
    assert (verdicts["good"]["guard"], verdicts["good"]["error"]) == (None, None)
    for verdict in verdicts["bad"]:
        guard = verdict["guard"]
        if guard is None:  # as for a rule that this release does not need
            assert verdict["error"] is None, "the guard passes what the kernel refuses"
        elif guard["texts"]:
            assert_refused(name, verdict)


def assert_refused(name, verdict):
    guard, error = verdict["guard"], verdict["error"]
    if error is None:
        is_unseen = IS_SIMULATED and name in UNCHECKED_ON_CPU
        assert guard["doubtful"] or is_unseen, "the guard stops what the kernel accepts"
    elif not IS_SIMULATED or name in SIMULATED_TEXTS:
        said = f"{error}\n{verdict['printed']}"
        assert any(text in said for text in guard["texts"]), said
