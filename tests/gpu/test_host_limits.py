"""The guard refuses a size exactly where PyTorch's own CUDA host code does, and knows its words."""

import json
import os
import subprocess
import sys

import pytest

from gpu import host_limits

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    """Runs all probes in one child, since the simulator reads its mode as torch is imported."""
    result = tmp_path_factory.mktemp("host_limits") / "verdicts.json"
    environment = {**os.environ, "CUDA_FAKE_DRY": "1", "CUDA_FAKE_MB": "160000"}
    subprocess.run([sys.executable, host_limits.__file__, result], env=environment, check=True)
    return json.loads(result.read_text())


@pytest.mark.parametrize("name", [name for name, x in host_limits.PROBES.items() if x.runs])
def test_the_guard_passes_what_the_host_code_runs(verdicts, name):
    assert verdicts[name] == {"host": None, "guard": None}


@pytest.mark.parametrize("name", [name for name, x in host_limits.PROBES.items() if not x.runs])
def test_the_guard_predicts_the_error_of_the_host_code(verdicts, name):
    host, guard = verdicts[name]["host"], verdicts[name]["guard"]
    assert host
    assert guard
    assert guard in host
