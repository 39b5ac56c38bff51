import importlib.util
import os
import signal

import pytest
from hypothesis import settings

# Test workers and the engines that they start share a few cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# A shell's background job ignores Ctrl-C, and so would each command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("long", deadline=None, database=None, max_examples=10_000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def pytest_configure(config):
    """Hides every GPU unless `-m gpu` asks for one, so that all hosts give the same results."""
    if not config.option.markexpr.startswith("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.device_count():
            pytest.skip("needs a CUDA device, and `-m gpu`")
    if item.get_closest_marker("simulated") and not importlib.util.find_spec("simulated_gpu"):
        pytest.skip("needs the simulated GPU")
