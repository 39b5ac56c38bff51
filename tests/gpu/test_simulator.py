"""The simulated GPU behaves as the other tests take a GPU to behave."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

BAD_ID = """
import torch
rows = torch.nn.Embedding(4, 2).cuda()(torch.tensor([7]).cuda())
print("launched", flush=True)
try:
    rows.cpu()
finally:
    torch.ones(1).cuda()
    print("alive")
"""


def python(code, **env):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


@pytest.mark.parametrize(("blocking", "printed"), [("0", "launched\n"), ("1", "")])
def test_an_assert_shows_at_a_later_call_unless_launches_block_and_then_stays(blocking, printed):
    done = python(BAD_ID, CUDA_LAUNCH_BLOCKING=blocking)
    assert done.stdout == printed
    assert "Assertion `srcIndex < srcSelectDimSize` failed" in done.stderr
    assert "CUDA error: device-side assert triggered" in done.stderr


@pytest.mark.simulated
def test_visible_devices_are_counted_from_0(contexts):
    code = "import torch; print(torch.ones(1).cuda().device, torch.cuda.device_count())"
    assert python(code, CUDA_VISIBLE_DEVICES="1").stdout == "cuda:0 1\n"
    assert contexts() == {1}
