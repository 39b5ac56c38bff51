"""Writes a run's results to a URL, by the rules of a local folder: none replaces another's.

A bucket has no locks. Instead each run takes the next turn, by creating `.badbatch/KIND-N.json`
unless it exists. The holder of the last turn owns the folder, and its turn lists its files.
"""

import contextlib
import json
import posixpath
import re
import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from badbatch.contract.urls import blaming, open_url, shown
from badbatch.output.results.folder import EARLIER, name_of_time

BUSY_SECONDS = 3600.0  # after which a run that never ended its write counts as killed
_TURNS = ".badbatch"


@dataclass(frozen=True)
class _Turn:
    files: list[str] = field(default_factory=list)
    time: float = 0.0  # of its last write
    is_busy: bool = False


class RemoteFolder:
    def __init__(self, url: str, kind: str, started: float, replaces: Collection[str] = ()) -> None:
        """Runs of another `kind` write other names. With `replaces`, only those names retire."""
        self._system, self._root = open_url(url)
        self._root_url, self._kind = url.rstrip("/"), kind
        self._started, self._replaces = started, replaces
        self._inner = ""  # a folder of this run's own, once the root has proved to be another's
        self._number: int | None = None
        self._files: set[str] = set()

    @property
    def url(self) -> str:
        return posixpath.join(self._root_url, self._inner)

    def check(self) -> None:
        """Raises unless files can be listed, written and deleted there."""
        self._system.makedirs(self._path(_TURNS), exist_ok=True)
        self._system.pipe_file(probe := self._path(f"{_TURNS}/{secrets.token_hex(8)}"), b"")
        self._system.rm_file(probe)
        self._last_number()

    def retire(self) -> str | None:
        """Moves an earlier run's results aside, unless it is at work. Returns their new URL."""
        with blaming(self._root_url, "written to"), contextlib.suppress(FileExistsError):
            if self._read(self._last_number()).files:
                earlier = self._take_turn()
                self._write(_Turn())
                return shown(f"{self._root_url}/{earlier}")
        return None

    def fetch(self, pattern: str, folder: Path) -> None:
        """Downloads those of the last run's files whose names match."""
        with blaming(self._root_url, "read"), contextlib.suppress(FileNotFoundError):
            for name in self._read(self._last_number()).files:
                if "/" not in name and Path(name).match(pattern):
                    (folder / name).write_bytes(self._system.cat_file(self._path(name)))

    def update(
        self, files: Mapping[str, Path], changed: Sequence[str], gone: Collection[str]
    ) -> None:
        """Uploads the changed ones of all the `files`, in that order, and deletes those `gone`."""
        if not self._inner and not self._begin_write(changed):
            self._inner = f"{name_of_time(time.time())}-{secrets.token_hex(3)}/"
            self._files = set()
        for name in dict.fromkeys([*changed, *(files.keys() - self._files)]):
            path = self._path(self._inner + name)
            self._system.makedirs(posixpath.dirname(path), exist_ok=True)
            self._system.put_file(str(files[name]), path)
            self._files.add(name)
        for name in self._files & {*gone}:
            with contextlib.suppress(FileNotFoundError):
                self._system.rm_file(self._path(self._inner + name))
            self._files.remove(name)
        if not self._inner:
            self._write(_Turn(sorted(self._files), time.time()))

    def _begin_write(self, names: Collection[str]) -> bool:
        """Returns whether the root is ours to write these names to."""
        try:
            if self._number is None:
                self._take_turn()
        except FileExistsError:
            return False
        turn = _Turn(sorted(self._files), time.time())
        if any(self._system.exists(self._path(name)) for name in {*names} - self._files):
            self._write(turn)
            return False
        self._files |= {*names}
        # We write and then look, and a newcomer creates and then looks, so one sees the other.
        self._write(replace(turn, files=sorted(self._files), is_busy=True))
        return self._last_number() == self._number

    def _take_turn(self) -> str:
        """Returns where the last turn's files went. Raises `FileExistsError` if it is in use."""
        last = self._read(number := self._last_number())
        is_writing = last.is_busy and time.time() < last.time + BUSY_SECONDS
        if is_writing or last.time >= self._started:
            raise FileExistsError
        ours = self._turn_path(number + 1)
        self._create(ours, _Turn(last.files, time.time(), is_busy=True))
        if self._read(number) != last:
            self._system.rm_file(ours)
            raise FileExistsError
        retired = [x for x in last.files if not self._replaces or x in self._replaces]
        earlier = f"{EARLIER}/{name_of_time(last.time)}-{self._kind}-{number}"
        for name in retired:
            target = self._path(f"{earlier}/{name}")
            self._system.makedirs(posixpath.dirname(target), exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # the user has deleted it
                self._system.cp_file(self._path(name), target)
                self._system.rm_file(self._path(name))
        self._number, self._files = number + 1, {*last.files} - {*retired}
        return earlier

    def _last_number(self) -> int:
        pattern = re.compile(rf"/{self._kind}-(\d+)\.json$")
        found = map(pattern.search, self._system.find(self._path(_TURNS)))
        return max((int(each[1]) for each in found if each), default=0)

    def _read(self, number: int) -> _Turn:
        if not number:
            return _Turn()
        return _Turn(**json.loads(self._system.cat_file(self._turn_path(number))))

    def _create(self, path: str, turn: _Turn) -> None:
        try:
            self._system.pipe_file(path, _encoded(turn), mode="create")
        except OSError as error:  # stores differ in how they refuse it
            if self._system.exists(path):
                raise FileExistsError from error
            raise

    def _write(self, turn: _Turn) -> None:
        assert self._number
        self._system.pipe_file(self._turn_path(self._number), _encoded(turn))

    def _turn_path(self, number: int) -> str:
        return self._path(f"{_TURNS}/{self._kind}-{number}.json")

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"


def _encoded(turn: _Turn) -> bytes:
    return json.dumps(asdict(turn)).encode()
