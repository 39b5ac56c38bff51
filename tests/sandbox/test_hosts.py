"""The sandbox with the compilers, libraries and kernels that hosts have."""

import errno
import shutil
import subprocess
import sys

import pytest
from py_landlock import Scope

from badbatch_worker.sandbox.selftest import ESSENTIAL, Layers, selftest
from jobs import badbatch

# Triton reads a kernel's source from its file. Given a target, it needs no GPU.
TRITON_KERNEL = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def fill(out):
    tl.store(out + tl.arange(0, 4), 1.0)

source = triton.compiler.ASTSource(fill, {"out": "*fp32"})
print(triton.compile(source, GPUTarget("cuda", 80, 32)).asm["cubin"][1:4].decode())
"""
SHELTERED = """
import os, pathlib, sys
from badbatch.processes import child, shelter
code = "from badbatch.processes import guest; guest.settle_in(); import kernel"
with shelter.sheltered([sys.executable, "-c", code], pathlib.Path("scratch"), os.environ) as start:
    start(child.Streams(0, 1, 2)).wait()
"""
INDUCTOR_POOL = """
import os
from torch._inductor import async_compile, config
async_compile.AsyncCompile.warm_pool()
print(config.compile_threads, *sorted(x for x in os.environ if "INDUCTOR" in x and "DIR" not in x))
print(os.environ.get("TORCHINDUCTOR_CACHE_DIR", os.getcwd()).startswith(os.getcwd()))
"""
WORKER = """
import logging
from badbatch_worker import devices, worker
logging.basicConfig()
with devices.reserve("cpu") as reservation:
    print(worker._worker_info(reservation).confined)
"""


def test_triton_compiles_a_kernel(confined, tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "job/kernel.py").write_text(TRITON_KERNEL)
    assert confined("import kernel") == "ELF"


def test_triton_compiles_in_a_local_replay_on_the_oldest_landlock(old_kernel, tmp_path):
    pytest.importorskip("triton")
    old_kernel(1)
    (tmp_path / "kernel.py").write_text(TRITON_KERNEL)
    (tmp_path / "scratch").mkdir()
    done = subprocess.run([sys.executable, "-c", SHELTERED], cwd=tmp_path, capture_output=True)
    assert done.stdout == b"ELF\n", done.stderr


def test_inductor_gets_its_settings_but_no_pool_and_no_shared_cache(confined_here, monkeypatch):
    settings = {"FREEZING": "1", "COMPILE_THREADS": "4", "CACHE_DIR": "/cache", "REDIS_HOST": "a"}
    for name, value in settings.items():
        monkeypatch.setenv(f"TORCHINDUCTOR_{name}", value)
    said = confined_here(INDUCTOR_POOL).split()
    assert said == ["1", "TORCHINDUCTOR_COMPILE_THREADS", "TORCHINDUCTOR_FREEZING", "True"]


def test_a_library_in_the_loaders_cache_loads_and_its_folder_stays_shut(confined_here, canary):
    if not shutil.which("gcc") or subprocess.run(["sh", "-c", "unshare --mount true"]).returncode:
        pytest.skip("needs gcc, and root with CAP_SYS_ADMIN")
    folder = canary.parent
    build = ["gcc", "-shared", "-xc", "-", "-Wl,-soname,libseven.so.1", "-o", "libseven.so.1"]
    subprocess.run(build, input=b"int seven() { return 7; }", cwd=folder, check=True)
    mount = (
        f"ldconfig -X -C {folder}/cache {folder} && mount --bind {folder}/cache /etc/ld.so.cache"
    )
    launcher = ["unshare", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh"]
    script = f"""
import ctypes, os
print(ctypes.CDLL("libseven.so.1").seven(), os.system("cat {canary}") != 0)
"""
    assert confined_here(script, launcher=launcher) == "7 True"


def test_a_kernel_that_lacks_a_scope_that_it_claims_keeps_the_other_layers(old_kernel):
    old_kernel(6, lacks_scopes=int(Scope.SIGNAL))
    assert selftest("cpu") == Layers(ESSENTIAL, ("signals",))


@pytest.mark.parametrize(
    ("error", "remedy"),
    [(errno.ENOSYS, "Linux 5.13"), (errno.EOPNOTSUPP, "`lsm=`"), (errno.EPERM, "seccomp profile")],
)
def test_without_landlock_the_worker_says_why_and_what_to_do(old_kernel, error, remedy):
    old_kernel(0, error=error)
    done = subprocess.run([sys.executable, "-c", WORKER], capture_output=True, text=True)
    assert done.stdout == "False\n", done.stderr
    assert "NOT sandboxed; layers that hold: privileges, network, syscalls;" in done.stderr
    assert "can read and write the files" in done.stderr and remedy in done.stderr


def test_without_landlock_doctor_says_so_too_and_still_runs_a_job(old_kernel, tmp_path):
    old_kernel(0)
    done = badbatch("doctor", cwd=tmp_path)
    said = " ".join(done.stdout.split())
    assert "missing: files, signals" in said and "offers no Landlock. Run the worker on" in said
    assert done.returncode == 0 and "Jobs can run on cpu" in said
