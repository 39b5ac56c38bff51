"""Reads what debugging tools and the training loop itself have printed into a log."""

import re
from dataclasses import dataclass, replace

_ACCESS = re.compile(r"=== Invalid (?:__(\w+?)__ )?(read|write|atomic) of size (\d+)")
_KERNEL = re.compile(
    r"===\s+at (?:0x\w+ in )?(?:(\S+:\d+):)?(?:void )?([\w:]+)(?:.* in (\S+:\d+)$)?"
)
_ADDRESS = re.compile(r"===\s+(?:Address|Access (?:at|to)) \w+ is (misaligned|out of bounds)")
_NOT_FINITE = re.compile(
    r"""(?<![a-z])(?:loss|grad_norm)\w{0,20}["']?\s{0,8}(?:[:=]|is)?\s{0,8}(?:tensor\(|["'])?-?(?:nan|inf)\b""",
    re.IGNORECASE,
)
MAX_QUOTED = 200


@dataclass(frozen=True)
class InvalidAccess:
    """The first that compute-sanitizer reports."""

    what: str  # "read of 16 bytes"
    kernel: str | None = None
    line: str | None = None  # known if it was compiled with -lineinfo
    fault: str | None = None  # "misaligned" or "out of bounds"


def with_sanitizer_line(access: InvalidAccess | None, line: str) -> InvalidAccess | None:
    if access is None:
        found = _ACCESS.search(line)
        return found and InvalidAccess(f"{found[2]} of {found[3]} bytes")
    if access.kernel is None and (kernel := _KERNEL.search(line)):
        return replace(access, kernel=kernel[2], line=kernel[1] or kernel[3])
    if access.fault is None and (address := _ADDRESS.search(line)):
        return replace(access, fault=address[1])
    return access


def not_finite_loss(line: str) -> str | None:
    """Returns the line, if it prints a loss or a gradient's norm that is NaN or infinite."""
    found = _NOT_FINITE.search(line)
    return found and line[max(0, found.end() - MAX_QUOTED // 2) :][:MAX_QUOTED].strip()
