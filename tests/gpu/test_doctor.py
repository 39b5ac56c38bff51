"""`badbatch doctor` on a machine with a GPU."""

import json
import os
import sys

import pytest
import torch

from jobs import badbatch

pytestmark = pytest.mark.gpu


def test_a_job_runs_on_every_device(tmp_path, record_property):
    done = badbatch("doctor", "--json", cwd=tmp_path)
    record_property("doctor", done.stdout)
    assert (done.returncode, done.stderr) == (0, "")
    found = json.loads(done.stdout)
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    outcomes = [(each["device"], each["works"], each["problem"]) for each in found["devices"]]
    assert outcomes == [(device, True, None) for device in devices]
    assert "cuda" in found["sandbox"]["holding"], found["sandbox"]
    assert found["driver_cuda"] and found["torch"]["cuda"] == torch.version.cuda
    assert sys.prefix not in done.stdout


@pytest.mark.simulated
def test_an_old_driver_is_named_and_the_cpu_still_works(tmp_path):
    done = badbatch("doctor", cwd=tmp_path, env=os.environ | {"CUDA_FAKE_OLD_DRIVER": "1"})
    assert (done.returncode, done.stderr) == (0, "")
    said = " ".join(done.stdout.split())
    assert "cuda FAILED: The NVIDIA driver is too old" in said and "needs driver 580" in said
    assert "Jobs can run on cpu." in said
