"""The part of the self-test that runs inside the sandbox: `python -m ...probes CANARY PORT [GPU]`.

It tries what a job must not be able to do, and prints a JSON object: the layers that stopped it
and, given the index of a GPU, CUDA's complaint if it cannot run a kernel there.
"""

import json
import os
import resource
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from badbatch.cuda.gpus import try_gpu
from badbatch_worker.sandbox import procfs


def holding(canary: Path, port: int) -> Iterator[str]:
    address, worker = ("127.0.0.1", port), os.getppid()
    # This must succeed, or the refusals below would show only that nothing works.
    Path("own").write_text("A job may write in its own folder.")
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
    canary, port, *gpu = sys.argv[1:]
    found: dict[str, object] = {"holding": list(holding(Path(canary), int(port)))}
    if gpu:
        # The call is made in a child, as in a job: a rule on /proc/self does not reach one.
        found |= {"complaint": try_gpu(int(gpu[0])), "exposed": procfs.exposed_settings()}
    print(json.dumps(found))
