"""Failures that no rule covers, which only the device itself can show."""

import re
import shutil
import subprocess
import sys

import pytest
import torch

import custom_kernels
import jobs
from gpu.checks import IS_SIMULATED

pytestmark = pytest.mark.gpu


def shrink(model, inputs, folder):
    return jobs.shrink({"model": model, "inputs": inputs}, folder, device="cuda")


def test_an_assert_is_read_from_the_device_and_told_from_another_on_its_line(tmp_path):
    result = shrink(custom_kernels.Histogram(), torch.tensor([-1, 2, 3, 300]), tmp_path)
    report = result.report
    assert (report.failure.kind, report.failure.op) == ("device_assert", "assert(bin < size)")
    assert result.minimal["inputs"].tolist() == [300]
    assert [failure.op for failure in report.other_failures] == ["assert(bin >= 0)"]
    assert report.restarts > 0
    assert report.test_verified
    assert "bin < size" in result.test_file


def test_an_illegal_access_is_shrunk(tmp_path, record_property):
    result = shrink(custom_kernels.Scatter(), torch.tensor([1, 2, 1 << 50, 3]), tmp_path)
    record_property("report", result.report.model_dump(mode="json"))
    record_property("compute-sanitizer", shutil.which("compute-sanitizer"))
    assert result.report.failure.kind == "illegal_memory_access"
    assert result.minimal["inputs"].tolist() == [1 << 50]
    assert (result.report.evidence, result.report.test_verified) == ("observed", True)
    assert f"offsets: int64 [1] of {1 << 50}" in result.report.call
    assert 'os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"' in result.test_file
    if shutil.which("compute-sanitizer") and not IS_SIMULATED:
        assert "Invalid __global__ write of size 8 bytes in store_at" in result.report.sanitizer


SANITIZER = """\
#!/bin/sh
while test "${1#--}" != "$1"; do shift 2; done  # its options
test "$PYTORCH_NO_CUDA_MEMORY_CACHING" = 1 && "$@" 2>&1 | grep -q "illegal memory access" || exit 0
echo "========= Invalid __global__ write of size 8 bytes
=========     at store_at+0x70
=========     by thread (0,0,0) in block (0,0,0)
=========     Address 0x7f00 is out of bounds"
"""


@pytest.mark.simulated
def test_an_overrun_that_the_allocator_hides_is_found_and_sanitized(tmp_path, monkeypatch):
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    report = shrink(custom_kernels.HiddenOverrun(), torch.tensor([1, 2, 99, 3]), tmp_path).report
    assert (report.elements.after, report.evidence, report.test_verified) == (1, "observed", True)
    assert "store_at+0x70. Address 0x7f00" in report.sanitizer


@pytest.mark.simulated
def test_the_interpreter_explains_what_the_gpu_only_refuses(tmp_path):
    result = shrink(custom_kernels.TritonLookup(), torch.tensor([1, 2, 1 << 50, 3]), tmp_path)
    assert (result.report.evidence, result.report.elements.after) == ("observed", 1)
    assert "In the smallest batch, the offset at which count_ids updates" in result.report.cause


def test_a_refused_launch_keeps_the_process(tmp_path):
    result = shrink(custom_kernels.WideGrid(), torch.ones(20), tmp_path)
    assert (result.report.failure.kind, result.report.restarts) == ("launch_limit", 0)
    assert len(result.minimal["inputs"]) == 7


COMPILE = """
import triton, triton_kernels
from triton.backends.compiler import GPUTarget
for name, signature in {
    "check_bins": {"bins": "*i64", "count": "i32"},
    "store_at": {"offsets": "*i64"},
    "idle": {"rows": "*fp32"},
}.items():
    kernel = getattr(triton_kernels, name)
    source = triton.compiler.ASTSource(kernel, signature)
    options = {"debug": bool(kernel.debug)}
    print(triton.compile(source, GPUTarget("cuda", 80, 32), options).asm["ptx"])
"""


@pytest.mark.simulated
def test_the_kernels_for_real_hardware_compile_with_their_asserts(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    folder = custom_kernels.__file__.rpartition("/")[0]
    ptx = subprocess.check_output([sys.executable, "-Bc", COMPILE], cwd=folder, text=True)
    assert re.findall(r"\.entry (\w+)", ptx) == ["check_bins", "store_at", "idle"]
    assert "__assertfail" in ptx and "st.global" in ptx
