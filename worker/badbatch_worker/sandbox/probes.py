"""`python -m ...probes CANARY PORT [DEVICE]`: the confined half of the self-test.

It tries what a job must not be able to do, and prints the name of each layer that stopped it.
"""

import os
import resource
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

_CUDA_CALL = "import sys, torch; torch.ones(1, device=sys.argv[1]).sum().item()"


def holding(canary: Path, port: int, device: str | None = None) -> Iterator[str]:
    address, worker = ("127.0.0.1", port), os.getppid()
    Path("own").write_text("A sandbox in which nothing works proves nothing.")
    if _has_no_privileges():
        yield "privileges"
    if _refused(
        canary.read_bytes,
        lambda: os.truncate(canary, 0),
        lambda: canary.with_name("new").touch(),
    ):
        yield "files"
    if _refused(
        lambda: socket.create_connection(address, timeout=5),
        lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"", address),
    ):
        yield "network"
    if sys.platform == "linux" and _refused(
        lambda: os.setpgid(0, 0), lambda: resource.prlimit(worker, resource.RLIMIT_CORE)
    ):
        yield "syscalls"
    if _refused(lambda: os.kill(worker, 0)):
        yield "signals"
    # In a child, as in a job: a rule on /proc/self does not reach one.
    if device and not subprocess.call([sys.executable, "-c", _CUDA_CALL, device]):
        yield "cuda"


def _has_no_privileges() -> bool:
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return {f"CapPrm:\t{0:016}", "NoNewPrivs:\t1"} <= set(lines)


def _refused(*attempts: Callable[[], object]) -> bool:
    for attempt in attempts:
        try:
            attempt()
        except PermissionError:
            continue
        except OSError:
            pass  # it failed, but not because anything forbade it
        return False
    return True


if __name__ == "__main__":
    print(*holding(Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]))
