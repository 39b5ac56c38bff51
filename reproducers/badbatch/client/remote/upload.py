"""Turns a request into the parts of `POST /v1/jobs`. A large file is read only as it is sent."""

import contextlib
import copy
import io
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from badbatch.bundle.user_code.data_files import SUFFIXES
from badbatch.client.remote.data_files import DataFile, data_files
from badbatch.contract.checkpoint_files import files_of
from badbatch.contract.errors import BadInput
from badbatch.contract.pieces import Cutter
from badbatch.contract.request import FACTORY, Request
from badbatch.hooks.sites import python_files
from badbatch.secrets.literals import masked_file
from badbatch.secrets.patterns import environment_secrets

BLOCK_BYTES = 1 << 20

Sink = io.BytesIO | Cutter


@dataclass(frozen=True)
class Part:
    name: str
    filename: str | None  # None for text
    size: int  # of a zip, without its headers
    write_to: Callable[[Sink], object]

    @classmethod
    def of_bytes(cls, name: str, filename: str | None, content: bytes) -> "Part":
        return cls(name, filename, len(content), lambda sink: sink.write(content))


def parts_of(request: Request, say: Callable[[str], None]) -> list[Part]:
    """Every file is looked at first, so a wrong path fails before any is sent."""
    parts = [Part.of_bytes(name, None, text.encode()) for name, text in request.options.to_texts()]
    with _reading():
        opened = data_files(request, say)
        parts += [_code(Path(path), opened) for path in request.code]
        if request.model and FACTORY.fullmatch(request.model):
            parts.append(Part.of_bytes("model", None, request.model.encode()))
        elif request.model:
            parts.append(_checkpoints("model", [Path(request.model)]))
        if request.state:
            parts.append(_checkpoints("state", [*map(Path, request.state)]))
        if request.log:
            parts.append(_file("log", Path(request.log)))
        return [*parts, _file("bundle", Path(request.bundle))]


def _file(name: str, path: Path) -> Part:
    def write_to(sink: Sink) -> None:
        with _reading(), path.open("rb") as file:
            shutil.copyfileobj(file, sink, BLOCK_BYTES)

    return Part(name, _filename(path.name), _readable_size(path), write_to)


def _checkpoints(name: str, paths: list[Path]) -> Part:
    """Returns one file as it is, and else a zip with a folder for each checkpoint."""
    groups = list(dict.fromkeys(tuple(files_of(path)) for path in paths))
    if len(groups) == len(groups[0]) == 1:
        return _file(name, groups[0][0])
    files = {f"checkpoint-{n}/{x.name}": x for n, group in enumerate(groups, 1) for x in group}

    def write_to(sink: Sink) -> None:
        with _reading(), zipfile.ZipFile(sink, "w") as archive:
            for member, path in files.items():
                # With no date, the same weights always give the same pieces.
                entry = archive.open(zipfile.ZipInfo(member), "w", force_zip64=True)
                with entry, path.open("rb") as file:
                    shutil.copyfileobj(file, entry, BLOCK_BYTES)

    return Part(name, "checkpoints.zip", sum(map(_readable_size, files.values())), write_to)


def _code(path: Path, opened: Sequence[DataFile]) -> Part:
    if not path.exists():
        raise BadInput("missing_file", f"There is no code at {path}.", "Check the path.")
    data = {each.name: each.path for each in opened if each.code == path}
    if path.is_dir():
        files = {file.relative_to(path).as_posix(): file for file in python_files(path)} | data
        # Under the folder's own name, since it may be a package.
        return _zipped({f"{path.name}/{name}": file for name, file in files.items()})
    if zipfile.is_zipfile(path):
        return _masked_zip(path)
    if path.suffix in SUFFIXES and not path.stem.endswith(".py"):
        return _file("code", path)
    if path.suffix == ".py" and path.stem.isidentifier() and not data:
        return Part.of_bytes("code", path.name, _as_sent(path.name, path.read_bytes()))
    script = f"{path.name.removesuffix('.py')}.py"  # it may have any name
    return _zipped({script: path} | data)


def _masked_zip(path: Path) -> Part:
    packed = io.BytesIO()
    try:
        with zipfile.ZipFile(path) as given, zipfile.ZipFile(packed, "w") as archive:
            for entry in given.infolist():
                archive.writestr(copy.copy(entry), _as_sent(entry.filename, given.read(entry)))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        message = f"{path.name} cannot be unpacked: {error}."
        raise BadInput("bad_code", message, "Zip the folder again.") from error
    return Part.of_bytes("code", "code.zip", packed.getvalue())


def _zipped(files: Mapping[str, Path]) -> Part:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, file in files.items():
            entry = zipfile.ZipInfo.from_file(file, name, strict_timestamps=False)
            archive.writestr(entry, _as_sent(name, file.read_bytes()), zipfile.ZIP_DEFLATED)
    return Part.of_bytes("code", "code.zip", packed.getvalue())


def _as_sent(name: str, data: bytes) -> bytes:
    """Returns a file's contents, without its secrets if it is source."""
    return masked_file(data, environment_secrets()) if name.endswith(".py") else data


def _filename(name: str) -> str:
    return name.encode(errors="replace").decode()


def _readable_size(path: Path) -> int:
    if not path.is_file():
        raise BadInput("missing_file", f"There is no file at {path}.", "Check the path.")
    with path.open("rb") as file:
        return file.seek(0, io.SEEK_END)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"{error.filename} cannot be read: {error.strerror}."
        raise BadInput("unreadable_file", message, "Check its permissions.") from error
