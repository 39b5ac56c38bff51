"""Encodes a request as the multipart form of `POST /v1/jobs`, and streams it from disk."""

import contextlib
import copy
import io
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

import httpx

from badbatch.bundle.user_code.data_files import SUFFIXES
from badbatch.client.remote.data_files import data_files
from badbatch.contract.checkpoint_files import files_of
from badbatch.contract.errors import BadInput
from badbatch.contract.request import FACTORY, Request
from badbatch.hooks.sites import python_files
from badbatch.output.progress import ProgressLine
from badbatch.secrets.literals import masked_file
from badbatch.secrets.patterns import environment_secrets

Part = tuple[str | None, IO[bytes] | bytes]  # a file's name, or None for text, and the content


class Upload:
    """A request's form. Its files are opened at once, so a wrong path fails before any is sent."""

    def __init__(
        self, request: Request, files: contextlib.ExitStack, say: Callable[[str], None]
    ) -> None:
        self._files = files
        try:
            self._data_files = data_files(request, say)
            self._form = httpx.Request("POST", "/", files=list(self._parts(request)))
        except OSError as error:
            message = f"{error.filename} cannot be read: {error.strerror}."
            raise BadInput("unreadable_file", message, "Check its permissions.") from error

    @property
    def headers(self) -> dict[str, str]:
        return {name: self._form.headers[name] for name in ("Content-Type", "Content-Length")}

    def require_at_most(self, limit: int) -> None:
        if (size := int(self.headers["Content-Length"])) > limit:
            message = f"The upload has {size:,} bytes, and the server takes {limit:,}."
            remedy = "Run it without `--server`, or have BADBATCH_MAX_UPLOAD raised there."
            raise BadInput("too_large", message, remedy)

    def chunks(self, line: ProgressLine) -> Iterator[bytes]:
        """Yields the body and shows its progress. Each call starts over, for a retry."""
        assert isinstance(self._form.stream, httpx.SyncByteStream)
        sent, size = 0, int(self.headers["Content-Length"])
        for chunk in self._form.stream:
            line.say("uploading", f"{sent / size:.0%} of {_amount(size)}", sent / size)
            yield chunk
            sent += len(chunk)

    def _parts(self, request: Request) -> Iterator[tuple[str, Part]]:
        yield from ((name, (None, text.encode())) for name, text in request.options.to_texts())
        yield from (("code", self._code(Path(path))) for path in request.code)
        if request.model and FACTORY.fullmatch(request.model):
            yield "model", (None, request.model.encode())
        elif request.model:
            yield "model", self._checkpoints([Path(request.model)])
        if request.state:
            yield "state", self._checkpoints([*map(Path, request.state)])
        if request.log:
            yield "log", self._file(Path(request.log))
        yield "bundle", self._file(Path(request.bundle))

    def _checkpoints(self, paths: list[Path]) -> Part:
        """Returns one file as it is, and else a zip with a folder for each checkpoint."""
        groups = list(dict.fromkeys(tuple(files_of(path)) for path in paths))
        if len(groups) == len(groups[0]) == 1:
            return self._file(groups[0][0])
        packed = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
            for number, files in enumerate(groups, 1):
                for file in files:
                    archive.write(file, f"checkpoint-{number}/{file.name}")
        return "checkpoints.zip", packed

    def _file(self, path: Path) -> Part:
        if not path.is_file():
            raise BadInput("missing_file", f"There is no file at {path}.", "Check the path.")
        name = path.name.encode(errors="replace").decode()
        return name, self._files.enter_context(path.open("rb"))

    def _code(self, path: Path) -> Part:
        if not path.exists():
            raise BadInput("missing_file", f"There is no code at {path}.", "Check the path.")
        data = {each.name: each.path for each in self._data_files if each.code == path}
        if path.is_dir():
            files = {file.relative_to(path).as_posix(): file for file in python_files(path)} | data
            # Under the folder's own name, since it may be a package.
            return _zipped({f"{path.name}/{name}": file for name, file in files.items()})
        if zipfile.is_zipfile(path):
            return self._masked_zip(path)
        if path.suffix in SUFFIXES and not path.stem.endswith(".py"):
            return self._file(path)
        if path.suffix == ".py" and path.stem.isidentifier() and not data:
            return path.name, _as_sent(path.name, path.read_bytes())
        script = f"{path.name.removesuffix('.py')}.py"  # it may have any name
        return _zipped({script: path} | data)

    def _masked_zip(self, path: Path) -> Part:
        packed = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        try:
            with zipfile.ZipFile(path) as given, zipfile.ZipFile(packed, "w") as archive:
                for entry in given.infolist():
                    archive.writestr(copy.copy(entry), _as_sent(entry.filename, given.read(entry)))
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            message = f"{path.name} cannot be unpacked: {error}."
            raise BadInput("bad_code", message, "Zip the folder again.") from error
        return "code.zip", packed


def _zipped(files: Mapping[str, Path]) -> Part:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, file in files.items():
            entry = zipfile.ZipInfo.from_file(file, name, strict_timestamps=False)
            archive.writestr(entry, _as_sent(name, file.read_bytes()), zipfile.ZIP_DEFLATED)
    return "code.zip", packed.getvalue()


def _as_sent(name: str, data: bytes) -> bytes:
    """Returns a file's contents, without its secrets if it is source."""
    return masked_file(data, environment_secrets()) if name.endswith(".py") else data


def _amount(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
