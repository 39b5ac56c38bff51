"""What a confined interpreter can and cannot do, to a canary and a listener of the test's own."""

import errno
import shutil
import socket

import pytest

from badbatch_worker.sandbox.selftest import selftest


def allowed(*attempts):
    """A script that prints the attempts that were not forbidden."""
    return f"""
import os, resource, socket
for attempt in {attempts!r}:
    try:
        eval(attempt)
        print(attempt)
    except PermissionError:
        pass
"""


COMPILES = """
import ctypes, subprocess
source = b"#include <vector>\\nextern \\"C\\" int f() { return std::vector<int>(7).size(); }"
command = ["g++", "-shared", "-fPIC", "-fopenmp", "-xc++", "-", "-o", "f.so"]
subprocess.run(command, input=source, check=True)
print(ctypes.CDLL("./f.so").f())
"""


def test_a_job_can_compile_and_load_a_kernel(confined):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    assert confined(COMPILES) == "7"


def test_the_selftest_finds_every_layer_that_the_kernel_has(abi):
    layers = selftest("cpu")
    assert layers.holding[:4] == ("privileges", "files", "network", "syscalls")
    assert (layers.holding[4:], layers.missing) == (
        (("signals",), ()) if abi >= 6 else ((), ("signals",))
    )
    assert layers.confined and not layers.advice


def test_the_selftest_notices_no_sandbox(monkeypatch):
    monkeypatch.setattr("badbatch_worker.sandbox.policy.Policy.wrap", lambda _, command: command)
    layers = selftest("cpu")
    assert {"files", "network", "syscalls", "signals"} <= set(layers.missing)
    assert not layers.confined


def test_files_outside_are_out_of_reach(confined, canary):
    before, name = canary.stat(), repr(str(canary))
    script = allowed(
        f"open({name})",
        f"open({name}, 'a')",
        f"open({name} + '2', 'w')",
        f"os.listdir(os.path.dirname({name}))",
        f"os.truncate({name}, 0)",
        f"os.unlink({name})",
        f"os.chown({name}, -1, -1)",
        f"os.symlink({name}, 'link') or open('link')",
        f"open('/proc/%d/root' % os.getppid() + {name})",
        "open('/proc/%d/environ' % os.getppid())",
        "open(os.__file__, 'a')",
    )
    assert confined(script + f"os.chmod({name}, 0o777); os.utime({name}, (0, 0))") == ""
    assert canary.stat() == before


def test_its_own_folder_works_as_usual(confined, abi):
    script = """
import pathlib, shutil, tempfile
pathlib.Path("a").touch()
shutil.copy2("a", pathlib.Path.home() / "b")
shutil.move(pathlib.Path("b").rename("c"), tempfile.mkdtemp())
try:
    print(pathlib.Path("a").rename(pathlib.Path(tempfile.mkdtemp(), "d")).exists())
except OSError as error:
    print(error.strerror)
"""
    assert confined(script) == ("True" if abi > 1 else "Invalid cross-device link")


def test_the_operator_can_make_a_path_readable(confined, canary):
    read, write = f"open({str(canary)!r})", f"open({str(canary)!r}, 'a')"
    assert confined(allowed(read, write), readable=[str(canary)]) == read


def test_a_project_on_the_path_shows_only_its_code(confined, tmp_path, monkeypatch):
    for name in ("team/__init__.py", "badbatch-data/jobs.db", ".env"):
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "project"), prepend=":")
    data = ("open('../project/badbatch-data/jobs.db')", "open('../project/.env')")
    assert confined(allowed("__import__('team')", *data)) == "__import__('team')"


@pytest.mark.parametrize("gpu", [False, True])
def test_no_listener_can_be_reached(confined, tmp_path, monkeypatch, gpu):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind("listener")
        unix.listen()
        script = allowed(
            f"socket.create_connection({tcp.getsockname()})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'', {tcp.getsockname()})",
            "socket.socketpair(type=socket.SOCK_DGRAM)",
            "socket.socketpair()",
            "socket.socket(socket.AF_UNIX).bind('')",
        )
        for_cuda = ["socket.socket(socket.AF_UNIX).bind('')"] if gpu else []
        assert confined(script, gpu=gpu).splitlines() == ["socket.socketpair()", *for_cuda]
        # NVIDIA's driver takes a missing socket to mean that no daemon of MPS runs.
        connects = "import socket; print(socket.socketpair()[0].connect_ex('../listener'))"
        assert int(confined(connects, gpu=gpu)) == (errno.ENOENT if gpu else errno.EPERM)


def test_it_cannot_leave_its_group_or_change_its_parent(confined):
    script = allowed(
        "os.setsid()", "os.setpgid(0, 0)", "resource.prlimit(os.getppid(), resource.RLIMIT_CORE)"
    )
    assert confined(script) == ""


def test_secrets_are_not_inherited(confined, monkeypatch):
    names = ["BADBATCH_WORKER_TOKEN", "DATABASE_URL", "NVIDIA_API_KEY", "BADBATCH_MAX_DEPTH"]
    for name in names:
        monkeypatch.setenv(name, "1")
    script = f"import os; print(*(name for name in {names} if name in os.environ))"
    assert confined(script) == "BADBATCH_MAX_DEPTH"


def test_a_file_that_may_be_read_cannot_be_truncated(confined, canary):
    name = repr(str(canary))
    script = allowed("open('a', 'w')", f"os.truncate({name}, 0)", f"os.open({name}, os.O_TRUNC)")
    assert confined(script, readable=[str(canary)]) == "open('a', 'w')"
    assert canary.read_text() == "secret"
