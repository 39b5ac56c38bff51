"""Names the result files, and tells those that badbatch wrote from a user's own of the same name.

They are known by their content, so a folder that was copied, or that an earlier release wrote, is
treated as any other.
"""

import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

REPORT_JSON = "report.json"
REPORT_MARKDOWN = "report.md"
MINIMAL_BUNDLE = "minimal.pt"
TEST_FILE = "test_reproducer.py"
RESULT_FILES = (REPORT_JSON, REPORT_MARKDOWN, MINIMAL_BUNDLE, TEST_FILE)  # of a search
COPY_OF = "# A copy of"  # in the pytest file, it stands above the user's own code

BUNDLE = "bundle.pt"
FIRST_BAD_STEP = "first-bad-step.pt"
REGRESSION_FILE = "test_regression.py"
CAPTURE_FILES = (BUNDLE, FIRST_BAD_STEP, REGRESSION_FILE)

FAILURES = "failures.jsonl"  # of all ranks and steps of one run

SCAN_JSON = "scan.json"
SCAN_LOG = "scan.log"
SCAN_FILES = (SCAN_JSON, SCAN_LOG)
SCAN_PROGRESS = ".scan-progress-*[0-9]"  # of each rank
SCAN_LOG_TITLE = "The script's output, under badbatch scan"

_HEAD_BYTES = 1 << 16
_RANK = re.compile(r"(?:^|-)rank(\d+)(?=/|\.pt$)")


def of_rank(name: str, rank: str | None) -> str:
    """Returns where one rank of several keeps a file: "bundle-rank3.pt", or "rank3/report.md"."""
    if rank is None:
        return name
    if name in (BUNDLE, FIRST_BAD_STEP):
        return f"{name.removesuffix('.pt')}-rank{rank}.pt"
    return f"rank{rank}/{name}"


def skipped_folder(fingerprint: str) -> str:
    """Returns the name of the folder for the first skipped step of a fingerprint."""
    return f"skipped-{fingerprint[:8]}"


def ranks_in(folder: Path) -> set[str]:
    names = (each.name + ("/" if each.is_dir() else "") for each in folder.glob("*rank*"))
    return {found[1] for name in names if (found := _RANK.search(name))}


def is_ours(file: Path) -> bool:
    """Returns whether badbatch wrote this file, which has one of the names above."""
    try:
        return not file.is_symlink() and _SIGNS[_RANK.sub("", file.name)](file)
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile):
        return False


def _has_fields(*names: str) -> Callable[[Path], bool]:
    return lambda file: set(json.loads(file.read_bytes())).issuperset(names)


def _says(text: str) -> Callable[[Path], bool]:
    def says(file: Path) -> bool:
        with file.open(encoding="utf-8", errors="replace") as stream:
            return text in " ".join(stream.read(_HEAD_BYTES).split())

    return says


def _is_captured(file: Path) -> bool:
    """Returns whether capture wrote the bundle, by its notes.

    A bundle from `badbatch.save` is the user's own, as one from `torch.save` is.
    """
    with zipfile.ZipFile(file) as archive:
        records = (name for name in archive.namelist() if name.endswith("/badbatch.json"))
        notes = [note for name in records for note in json.loads(archive.read(name))["notes"]]
    return any("Captured in " in note or ", outside the model" in note for note in notes)


_SIGNS: dict[str, Callable[[Path], bool]] = {
    REPORT_JSON: _has_fields("version", "outcome", "cause"),
    REPORT_MARKDOWN: _says("# badbatch report"),
    MINIMAL_BUNDLE: lambda file: is_ours(file.with_name(REPORT_JSON)),
    TEST_FILE: _says("Written by badbatch"),
    BUNDLE: _is_captured,
    FIRST_BAD_STEP: _is_captured,
    REGRESSION_FILE: _says('"-m", "badbatch", "scan"'),
    FAILURES: lambda file: not file.stat().st_size or _says('{"version": 1, "time": ')(file),
    SCAN_JSON: _has_fields("version", "checked", "samples"),
    SCAN_LOG: lambda file: _says(SCAN_LOG_TITLE)(file) or is_ours(file.with_name(SCAN_JSON)),
}
