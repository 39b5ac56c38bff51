"""Each rule on values objects just where the kernel does, and knows what that kernel prints."""

import json
import os
import subprocess
import sys

import pytest

from badbatch.guards.table import EMPTY_ASSERT
from gpu.value_rules import CALLS

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("value_rules")]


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
        assert_agrees(verdict)


def assert_agrees(verdict):
    guard, error = verdict["guard"], verdict["error"]
    if guard is None:
        assert error is None, "the guard let it through"
    elif error is None:
        assert guard["doubtful"] or not any(guard["texts"]), "the guard stops what CUDA accepts"
    else:
        said = f"{error}\n{verdict['printed']}"
        assert any((text or EMPTY_ASSERT) in said for text in guard["texts"]), said
