"""Unpacks a zip of the user's code, within limits on its size and on where it may write."""

import os
import zipfile
import zlib
from pathlib import Path, PureWindowsPath
from typing import IO

from badbatch.contract.errors import BadInput

# The most that one compressed file may unpack to. A worker sets this variable to the number of
# bytes in its BADBATCH_MAX_UNPACKED.
MAX_UNPACKED_BYTES = int(os.environ.get("BADBATCH_UNPACKED_BYTES", 32 << 30))
MAX_ZIP_ENTRIES = 50_000
_CHUNK_BYTES = 1 << 20


def unzip(path: Path, folder: Path) -> None:
    """Unpacks the zip into plain files."""
    folder.mkdir()
    written = 0
    try:
        with zipfile.ZipFile(path) as archive:
            if len(entries := archive.infolist()) > MAX_ZIP_ENTRIES:
                message = f"{path.name} has more than {MAX_ZIP_ENTRIES:,} entries."
                raise BadInput("too_large", message, "Zip only the model's own code.")
            for entry in (entry for entry in entries if not entry.is_dir()):
                target = _target(entry, folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(entry) as packed, target.open("wb") as plain:
                    written = copy_unpacked(packed, plain, path.name, written)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise BadInput(
            "bad_code", f"{path.name} cannot be unpacked: {error}.", "Zip the folder again."
        ) from error


def copy_unpacked(packed: IO[bytes], plain: IO[bytes], name: str, written: int = 0) -> int:
    """Returns `written` plus the bytes copied. It counts, since declared sizes may be false."""
    while chunk := packed.read(_CHUNK_BYTES):
        check_unpacked(written := written + len(chunk), name)
        plain.write(chunk)
    return written


def check_unpacked(size: int, name: str) -> None:
    if size > MAX_UNPACKED_BYTES:
        message = f"{name} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes."
        remedy = "Give it uncompressed. On a service, BADBATCH_MAX_UNPACKED sets this limit."
        raise BadInput("too_large", message, remedy)


def visible_entries(folder: Path) -> list[Path]:
    """Returns what a folder holds, without what a file manager has left there."""
    litter = (".", "__MACOSX", "Thumbs.db", "desktop.ini")
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith(litter))


def _target(entry: zipfile.ZipInfo, folder: Path) -> Path:
    """Returns where the entry goes. Raises `ValueError` if it is not safe to unpack."""
    name = PureWindowsPath(entry.filename)  # knows both separators, and drives
    if name.anchor or ".." in name.parts:
        raise ValueError(f"{entry.filename!r:.200} lies outside its folder")
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        # `zipfile` inflates these a block at a time, and one block can fill the memory.
        raise ValueError("it is compressed with another method than deflate")
    return folder.joinpath(*name.parts)
