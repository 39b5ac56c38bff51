"""Writes a job's downloaded files into the output folder, in place of an earlier run's."""

import contextlib
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from badbatch.output_folder import writing_to
from badbatch.report import RESULT_FILES


def check_writable(out: Path) -> None:
    with _staging(out):
        pass


def replace_results(
    out: Path, offered: Collection[str], fetch: Callable[[Path], None], bundle: str | None
) -> None:
    """Downloads the known result files with `fetch`, and moves them to `out` once all are whole."""
    with _staging(out) as staging:
        for name in RESULT_FILES:
            if name in offered:
                fetch(staging / name)
        for name in RESULT_FILES:
            if name in offered:
                (staging / name).replace(out / name)
            # An earlier run's file is removed, unless it is this job's input.
            elif not (bundle and (out / name).resolve() == Path(bundle).resolve()):
                (out / name).unlink(missing_ok=True)


@contextlib.contextmanager
def _staging(out: Path) -> Iterator[Path]:
    with writing_to(out), tempfile.TemporaryDirectory(prefix=".download-", dir=out) as folder:
        yield Path(folder)
