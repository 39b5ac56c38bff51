"""When a job on a GPU may write under /proc. Settings are judged by mount flags, never written."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from badbatch_worker.sandbox import procfs

WITHOUT_SYS_ADMIN = ["setpriv", "--bounding-set", "-sys_admin", "--inh-caps", "-sys_admin"]
# Runs a command with the kernel's settings read-only, as a container runtime does.
IN_A_CONTAINER = [
    sys.executable,
    "-c",
    "import os, sys; from badbatch_worker.sandbox import procfs;"
    "procfs.protect_settings(); os.execvp(sys.argv[1], sys.argv[1:])",
]
# What the NVIDIA driver does as it starts, in a child, as in a trial.
NAMES_A_THREAD = """
import subprocess
print(subprocess.run("echo cuda > /proc/self/task/$$/comm", shell=True).returncode == 0)
"""
WRITABLE_MOUNTS = """
import os, pathlib
entries = [each for each in pathlib.Path({!r}).iterdir() if not each.is_symlink()]
entries = [each for each in entries if not each.name.isdecimal()]
assert entries
print(*(each for each in entries if not os.statvfs(each).f_flag & os.ST_RDONLY))
"""


@pytest.fixture
def host_root():
    """Skips unless this is root outside a container: able to mount, with /proc/sys writable."""
    if not all(map(shutil.which, ("setpriv", "unshare", "mount"))):
        pytest.skip("needs util-linux")
    if not procfs.exposed_settings() or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs root with CAP_SYS_ADMIN, and a writable /proc/sys")


def after_mounting(*arguments):
    """A launcher whose mount only its own command sees."""
    script = f'mount {" ".join(map(str, arguments))} && exec "$@"'
    return ["unshare", "--mount", "--propagation", "private", "sh", "-c", script, "sh"]


def test_a_job_on_a_cpu_writes_nothing_there(confined):
    assert confined(NAMES_A_THREAD) == "False"


def test_the_children_of_a_job_on_a_gpu_can_name_their_threads(confined, request):
    if os.geteuid() == 0:
        request.getfixturevalue("host_root")
    assert confined(NAMES_A_THREAD, gpu=True) == "True"


def test_roots_job_has_read_only_settings_and_the_host_keeps_its_own(confined, host_root):
    before = Path("/proc/self/mountinfo").read_text()
    assert confined(WRITABLE_MOUNTS.format("/proc"), gpu=True) == ""
    assert Path("/proc/self/mountinfo").read_text() == before


def test_a_bind_mount_of_proc_is_protected_too(confined, host_root, tmp_path):
    (copy := tmp_path / "proc").mkdir()
    launcher = after_mounting("--bind", "/proc", copy)
    assert confined(WRITABLE_MOUNTS.format(str(copy)), gpu=True, launcher=launcher) == ""


def test_root_in_a_container_needs_no_capability(confined, host_root):
    launcher = [*IN_A_CONTAINER, *WITHOUT_SYS_ADMIN]
    assert confined(NAMES_A_THREAD, gpu=True, launcher=launcher) == "True"


def test_root_is_refused_while_the_settings_are_writable(confined, host_root):
    assert confined(NAMES_A_THREAD, gpu=True, launcher=WITHOUT_SYS_ADMIN) == "False"


def test_root_is_refused_if_a_mount_below_them_is_writable(confined, host_root):
    below = after_mounting("-t", "tmpfs", "none", "/proc/sys/fs")
    launcher = [*IN_A_CONTAINER, *below, *WITHOUT_SYS_ADMIN]
    assert confined(NAMES_A_THREAD, gpu=True, launcher=launcher) == "False"
