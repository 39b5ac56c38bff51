"""Decides which connections and sends of a process tree may leave it.

A connection that was opened while that was allowed may be used later, when it no longer is. So each
write to a descriptor is looked at too.
"""

import contextlib
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from badbatch.processes import permit
from badbatch.processes.notifications import HeldCall
from badbatch.processes.seccomp import Ask

# The argument of each call that holds the descriptor that it sends to.
_DESCRIPTORS = {
    **dict.fromkeys(("connect", "sendto", "sendmsg", "sendmmsg"), 0),
    **dict.fromkeys(("write", "writev", "pwritev2", "sendfile"), 0),
    "splice": 2,
}
_MESSAGE_NAME = struct.Struct("PI")  # how a `struct msghdr` begins
_DNS_PORT = 53
# Daemons that look up users and hosts, or serve a GPU.
_SYSTEM_SOCKETS = ("/nscd/", "/sss/pipes/", "/systemd/userdb/", "/systemd/resolve/", "/nvidia-")
_UNKNOWN = "an unknown address"


class Access(Enum):
    GRANTED = auto()
    REFUSED = auto()
    ON_NEXT_LOAD = auto()
    """For a thread that a data set started, while the script is elsewhere. The script may have
    given it an upload; it has not, if it comes back for a batch without waiting for this call."""


@dataclass
class NetworkGate:
    board: permit.Board
    script: Future[int]  # its process id, which is known only after its first calls
    _outward: dict[str, str] = field(default_factory=dict)  # the peer of each "socket:[INODE]"

    @staticmethod
    def rules() -> Iterator[Ask]:
        yield Ask(" ".join(_DESCRIPTORS))

    def outside_peer(self, call: HeldCall) -> str | None:
        """Returns where the call sends to, or None if that is no socket, or one within the tree."""
        if not (self._outward or call.name.startswith(("connect", "send"))):
            return None
        try:
            own = os.readlink(f"/proc/{call.thread}/fd/{call.descriptor(_DESCRIPTORS[call.name])}")
        except FileNotFoundError:
            return None
        except OSError:
            return _UNKNOWN if call.name == "connect" else None
        try:
            address = _address(call)
            peer = self._outside(address, call) if address else self._outward.get(own)
        except OSError:
            peer = _UNKNOWN
        if call.name == "connect" and peer:
            self._outward[own] = peer
        return peer

    def access(self, thread: int) -> Access:
        script = self.script.result()
        try:
            is_script = Path(f"/proc/{script}/task/{thread}").exists()
            if permit.is_marked(thread):
                is_idle = is_script and not (self.board.loader or self.board.is_setting_up)
                return Access.ON_NEXT_LOAD if is_idle else Access.GRANTED
            # A fork is still the script, as the workers of `datasets.map` are.
            is_fork = _command_line(thread) == _command_line(script)
        except OSError:
            return Access.REFUSED
        return Access.GRANTED if is_fork and self.board.is_setting_up else Access.REFUSED

    def _outside(self, address: bytes, call: HeldCall) -> str | None:
        (family,) = struct.unpack_from("H", address.ljust(2))
        if family == socket.AF_UNIX:
            return self._outside_path(address[2:], call)
        if family in (socket.AF_UNSPEC, socket.AF_NETLINK):  # a disconnect, or the kernel itself
            return None
        if family not in (socket.AF_INET, socket.AF_INET6):
            return _UNKNOWN
        port = int.from_bytes(address[2:4], "big")
        host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
        if port in (0, _DNS_PORT) or (_is_local(host) and port in self._own_addresses("inet")):
            return None
        return f"{host}:{port}" if family == socket.AF_INET else f"[{host}]:{port}"

    def _outside_path(self, name: bytes, call: HeldCall) -> str | None:
        if name.startswith(b"\0"):  # an abstract name, which the kernel lists with "@"
            path = os.fsdecode(name.replace(b"\0", b"@"))
        else:
            path = os.fsdecode(name.partition(b"\0")[0])
            is_missing = not Path(f"/proc/{call.thread}/cwd", path).exists()
            if is_missing or any(part in path for part in _SYSTEM_SOCKETS):
                return None
        return None if path in self._own_addresses("unix") else path

    def _own_addresses(self, kind: str) -> Iterator[int | str]:
        """Yields the ports or the paths that the tree's processes are bound to."""
        import psutil  # late, since an engine waits for all that the command imports

        with contextlib.suppress(psutil.Error):
            script = psutil.Process(self.script.result())
            for process in (script, *script.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    for each in process.net_connections(kind):
                        if each.laddr and not each.raddr:
                            yield getattr(each.laddr, "port", each.laddr)


def _address(call: HeldCall) -> bytes:
    """Returns the `struct sockaddr` that the call names, if any."""
    if call.name == "connect":
        pointer, size = call.arguments[1:3]
    elif call.name == "sendto":
        pointer, size = call.arguments[4:6]
    elif call.name in ("sendmsg", "sendmmsg"):
        pointer, size = _MESSAGE_NAME.unpack(call.read(call.arguments[1], _MESSAGE_NAME.size))
    else:
        return b""
    return call.read(pointer, size & 0xFF) if pointer else b""


def _is_local(host: str) -> bool:
    import psutil

    address = ipaddress.ip_address(host)
    address = getattr(address, "ipv4_mapped", None) or address
    own = (x.address.partition("%")[0] for each in psutil.net_if_addrs().values() for x in each)
    return address.is_loopback or address.is_unspecified or str(address) in own


def _command_line(thread: int) -> bytes:
    return Path(f"/proc/{thread}/cmdline").read_bytes()
