"""Reads what a failed run printed: its asserts, its errors, and the release that they imply."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath
from typing import BinaryIO, TypeVar

from badbatch.contract.errors import BadInput
from badbatch.contract.failure import Kind
from badbatch.cuda import error_texts
from badbatch.cuda.log_lines import lines_of_interest
from badbatch.cuda.log_tools import InvalidAccess, not_finite_loss, with_sanitizer_line

Version = tuple[int, int]
T = TypeVar("T")

MAX_KEPT = 100  # of each kind of finding; a log that is all errors must not fill memory

# A forum may have eaten an assert's backticks.
_ASSERT = re.compile(
    r"[Aa]ssertion `(.*?)[`'] failed|Assertion failed: `(.{0,300}?)`:"
    r"|Assertion (\w[^`]{3,300}?) failed|\.cpp:\d+, (index out of bounds: .*)"
)
_NCCL_FAILURE = re.compile(r"NCCL WARN Cuda failure (?:\d+ )?'(.*?)'")
_WATCHDOG = re.compile(r"[Ww]atchdog (?:thread terminated|(caught collective operation timeout))")
_RANK = re.compile(r"\b[Rr]ank ?(\d{1,6})\]")
_BOUNDS = re.compile(
    r"EmbeddingBoundsCheck.{0,80}? batch: (\d{1,19}), table: (\d{1,19}),(?: bag element: \d+,)? "
    r"idx: (-?\d{1,19}), num_rows: (\d{1,19})"
)
_KERNEL_FILE = re.compile(r"\b(\w+\.(?:cu|cuh|h|hip))(?::| line=)\d")
_EXCEPTION = re.compile(r"(?<![A-Za-z_.])[A-Za-z_][\w.]{0,200}Error: .*")
_DEVICE_ERROR = re.compile(
    r"(?:CUDA error|HIP error|cuDNN error|Triton Error \[CUDA\]): .*"
    r"|(?:cuda|cublas) runtime error .*"
)
_THC_CHECK = re.compile(r"THCudaCheck FAIL .*error=(\d+) : (.*)")
_FRAME = re.compile(r'File "([^"]+)", line (\d{1,9})(?:, in (\S+))?')
_CODE = re.compile(r"(?:\S*\]:)?  +\S")  # the line under a frame, perhaps after a rank
_STATED_VERSION = re.compile(r"PyTorch version:? (\d+\.\d+)")

# A wording, the first release that could print it, and the first that no longer does.
_ERAS: tuple[tuple[str, Version, Version | None], ...] = (
    ("cuda runtime error (", (0, 0), (1, 11)),
    ("THCudaCheck FAIL", (0, 0), (1, 11)),
    ("/THCUNN/", (0, 0), (1, 11)),
    ("aten/src/", (0, 3), None),
    ("CUDA error: ", (1, 0), None),
    *((f"RuntimeError: CUDA error: {text}", (1, 0), (2, 8)) for text in error_texts.KINDS),
    ("API call,so the stacktrace", (1, 0), (2, 0)),
    ("Compile with `TORCH_USE_CUDA_DSA`", (2, 0), None),
    ("AcceleratorError", (2, 8), None),
    ("vectorized gather kernel", (2, 8), None),
    ("Search for `cudaError", (2, 9), None),
)


@dataclass(frozen=True)
class Assert:
    text: str  # the condition; it may be empty
    file: str | None  # "Indexing.cu"

    def says(self, text: str) -> bool:
        """Whether this is the condition, or for a long one a part of it. Spaces do not count."""
        own, other = ("".join(each.split()) for each in (self.text, text))
        return own == other or (len(other) > 20 and other in own)


@dataclass(frozen=True)
class Bounds:
    """FBGEMM's line about an id that is past its table."""

    row: int
    table: int
    index: int
    rows: int
    goes_on: bool


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str | None
    code: str = field(default="", compare=False)

    @property
    def place(self) -> str:
        """Such as "model.py:31"; in a library, "torchcrf/__init__.py:140"."""
        inside = self.file.rpartition("-packages")[2].lstrip("/\\")
        path = PureWindowsPath(inside)  # takes both slashes
        return f"{path.as_posix() if '-packages' in self.file else path.name}:{self.line}"


def users_frame(frames: tuple[Frame, ...]) -> Frame:
    """Returns the innermost frame outside any library, or else the innermost."""
    return ([frame for frame in frames if "-packages" not in frame.file] or frames)[-1]


@dataclass
class Log:
    """What a log shows. Each finding is listed once, in the order of its first appearance."""

    asserts: tuple[Assert, ...] = ()
    files: tuple[str, ...] = ()  # kernel sources, named by an assert or by an error
    errors: tuple[str, ...] = ()  # "RuntimeError: CUDA error: ...", without any prefix
    kinds: frozenset[Kind] = frozenset()  # of the errors of CUDA's runtime among those
    statuses: tuple[str, ...] = ()  # of cuBLAS and cuDNN, where they may mask an earlier assert
    frames: tuple[Frame, ...] = ()  # outermost first; of the first device error, or the last error
    last_line: str | None = None  # the exception that ends those frames
    since: Version = (0, 0)  # the first release of torch that could have written this
    until: Version | None = None  # and the first that could not
    warns_of_delay: bool = False  # torch said that the traceback may point at a later call
    bounds: Bounds | None = None
    by_nccl: bool = False  # NCCL or its watchdog reported the error
    timed_out: bool = False  # a collective did
    rank: int | None = None  # of the first error of the device, or else of the first error
    forward_frames: tuple[Frame, ...] = ()  # of the call whose backward anomaly mode stopped in
    access: InvalidAccess | None = None
    not_finite: str | None = None  # the first line that shows such a loss

    @property
    def is_of_device(self) -> bool:
        found = self.asserts or self.statuses or self.access
        return bool(found or any(map(error_texts.kind_of, self.errors)))

    @property
    def comes_late(self) -> bool:
        return any(kind.kills_context for kind in self.kinds)

    @property
    def first_error(self) -> str | None:
        of_device = next(filter(error_texts.kind_of, self.errors), None)
        return of_device or self.last_line or next(iter(self.errors), None)

    @property
    def users_line(self) -> str | None:
        """The innermost frame outside any library, as "model.py:31"."""
        return users_frame(self.frames).place if self.frames else None

    def shows(self, text: str) -> bool:
        """Whether `text` is the condition of an assert, or part of an error."""
        asserted = any(each.says(text) for each in self.asserts)
        return asserted or (bool(text) and any(text in error for error in self.errors))


def read_log(source: str | os.PathLike[str] | BinaryIO) -> Log:
    """Reads a file or a stream of any size, in constant memory."""
    if not isinstance(source, str | os.PathLike):
        reader = _Reader()
        for line in lines_of_interest(source):
            reader.read(line)
        return reader.finish()
    try:
        with open(source, "rb") as stream:
            return read_log(stream)
    except OSError as error:
        raise BadInput(
            "no_log",
            f"Cannot read the log {os.fspath(source)}: {error.strerror}.",
            "Give the path of a file that holds what the failed run printed.",
        ) from error


def parse_version(text: str) -> Version | None:
    """Returns (2, 6) for "2.6.0+cu124"."""
    found = re.match(r"(\d{1,4})\.(\d{1,4})", text)
    return (int(found[1]), int(found[2])) if found else None


class _Reader:
    """Fills a `Log`, one line at a time."""

    def __init__(self) -> None:
        self._log = Log()
        self._eras: tuple[tuple[Version, Version | None], ...] = ()
        self._ranks: dict[bool, int] = {}  # of the first error, by whether it is of the device
        self._frames: list[Frame] = []  # of the traceback that is being read
        self._in_forward = False  # that traceback is the one that anomaly mode has kept
        self._after_frame = False

    def read(self, line: str) -> None:
        log, frame = self._log, _FRAME.search(line)
        is_code = self._after_frame and _CODE.match(line) and not frame
        is_forward = "Traceback of forward call" in line
        self._after_frame = False
        log.warns_of_delay |= "asynchronously reported" in line
        if is_forward or "Traceback (most recent call last)" in line:
            self._end_traceback()
            self._in_forward = is_forward
        elif is_code:
            self._frames[-1] = replace(self._frames[-1], code=line.rpartition("]: ")[2].strip())
        elif frame:
            self._frames = [*self._frames[-MAX_KEPT:], Frame(frame[1], int(frame[2]), frame[3])]
            self._after_frame = True
        else:
            log.access = with_sanitizer_line(log.access, line)
            log.not_finite = log.not_finite or not_finite_loss(line)
            line = self._read_libraries(line)
            self._read_kernel(line)
            self._read_error(line)
            self._read_era(line)

    def finish(self) -> Log:
        self._end_traceback()
        since = max((first for first, _ in self._eras), default=(0, 0))
        # An extension may word its errors as an older torch did, so the newer evidence wins.
        until = min((end for _, end in self._eras if end and end > since), default=None)
        rank = self._ranks.get(True, self._ranks.get(False))
        return replace(self._log, since=since, until=until, rank=rank)

    def _end_traceback(self) -> None:
        if self._in_forward:
            self._log.forward_frames = self._log.forward_frames or tuple(self._frames)
        self._frames, self._in_forward = [], False

    def _read_libraries(self, line: str) -> str:
        """Notes what NCCL, ROCm and FBGEMM print. Returns the line, in torch's words."""
        log = self._log
        if found := _BOUNDS.search(line):
            row, table, index, rows = map(int, found.groups())
            log.bounds = log.bounds or Bounds(row, table, index, rows, "Setting idx" in line)
            log.errors = _with(log.errors, found[0])
        if watchdog := _WATCHDOG.search(line):
            log.by_nccl, log.timed_out = True, log.timed_out or bool(watchdog[1])
            if watchdog[1] and watchdog[0] not in log.errors:
                log.errors += (watchdog[0],)
        if failure := _NCCL_FAILURE.search(line):
            log.by_nccl, line = True, f"{line[: failure.start()]}CUDA error: {failure[1]}"
        if "Memory access fault by GPU node" in line:
            line = f"HIP error: {error_texts.ILLEGAL_ACCESS}"
        of_device = _from_device(line) or bool(_ASSERT.search(line))
        if (of_device or watchdog or _EXCEPTION.search(line)) and (rank := _RANK.search(line)):
            self._ranks.setdefault(of_device, int(rank[1]))
        return line

    def _read_kernel(self, line: str) -> None:
        log, named = self._log, _KERNEL_FILE.search(line)
        if file := named and named[1]:
            log.files = _with(log.files, file.replace(".hip", ".cu"))  # ROCm's are made from CUDA's
        for found in _ASSERT.finditer(line):
            log.asserts = _with(log.asserts, Assert(next(filter(None, found.groups()), ""), file))

    def _read_error(self, line: str) -> None:
        log = self._log
        if check := _THC_CHECK.search(line):
            line = f"cuda runtime error ({check[1]}) : {check[2]}"
        if status := error_texts.MASKING_STATUS.search(line):
            log.statuses = _with(log.statuses, status[0])
        exception, device = _EXCEPTION.search(line), _DEVICE_ERROR.search(line)
        if not (found := exception or device):
            return
        error = found[0].strip()
        if device or "CUDA" in error or "HIP" in error:
            log.errors = _with(log.errors, error, 2 * MAX_KEPT)  # noise cannot crowd it out
            log.kinds |= {kind for text, kind in error_texts.KINDS.items() if text in error}
        else:
            log.errors = _with(log.errors, error)
        if exception:
            # Later tracebacks are those of the clean-up, of other ranks and of the launcher.
            if not (log.frames and _from_device(log.last_line or "")):
                log.frames, log.last_line = tuple(self._frames), error
            self._end_traceback()

    def _read_era(self, line: str) -> None:
        for wording, since, until in _ERAS:
            if wording in line:
                self._eras = _with(self._eras, (since, until))
        if (stated := _STATED_VERSION.search(line)) and (version := parse_version(stated[1])):
            self._eras = _with(self._eras, (version, (version[0], version[1] + 1)))


def _from_device(error: str) -> bool:
    return bool(_DEVICE_ERROR.search(error) or error_texts.MASKING_STATUS.search(error))


def _with(findings: tuple[T, ...], finding: T, most: int = MAX_KEPT) -> tuple[T, ...]:
    """Adds the finding, if it is new and there is room."""
    return (*findings, finding) if len(findings) < most and finding not in findings else findings
