"""Sends what a script writes to a scratch folder, from where it can read it back.

This lets a script go on behind the barrier: it makes folders, lists them, and loads its best
checkpoint. It protects nothing. A write that goes past these functions meets the barrier.
"""

import contextlib
import functools
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from badbatch.processes.file_gate import WRITING_FLAGS
from badbatch.processes.patching import around
from badbatch.processes.when_imported import ImportHooks

MAX_DATABASE_COPY = 256 << 20  # a larger database is a data set, and is opened read-only

# Functions that take a path, with its position and its keyword. Those of libraries are listed
# because they open the file in compiled code.
_READERS = {
    "os:stat": (0, "path"),
    "os:lstat": (0, "path"),
    "os:access": (0, "path"),
    "os:readlink": (0, "path"),
    "os:listxattr": (0, "path"),
    "torch.export:load": (0, "f"),
    "pyarrow.parquet:read_table": (0, "source"),
    "torch:load": (0, "f"),
    "torch.jit:load": (0, "f"),
    "safetensors.torch:load_file": (0, "filename"),
    "safetensors:safe_open": (0, "filename"),
    "pyarrow:memory_map": (0, "path"),
    "tokenizers:Tokenizer.from_file": (0, "path"),
    "cv2:imread": (0, "filename"),
}
_WRITERS = {
    "os:symlink": (1, "dst"),
    "torch:save": (1, "f"),
    "torch.jit:ScriptModule.save": (1, "f"),
    "torch.jit:RecursiveScriptModule.save": (1, "f"),
    "torch.export:save": (1, "f"),
    "pyarrow.parquet:write_table": (1, "where"),
    "safetensors.torch:save_file": (1, "filename"),
    "tokenizers:Tokenizer.save": (1, "path"),
    "cv2:imwrite": (0, "filename"),
}
_CHANGERS = {
    "os:chmod": (0, "path"),
    "os:utime": (0, "path"),
    "os:truncate": (0, "path"),
}

_stat, _lstat, _mkdir, _listdir = os.stat, os.lstat, os.mkdir, os.listdir
_rmtree, _open, _getcwd = shutil.rmtree, open, os.getcwd


class ShadowFiles:
    """A layer over the real files, but for the devices and the folders that are `writable`."""

    def __init__(self, scratch: Path, writable: Sequence[Path]) -> None:
        self._root = str(scratch / "files")
        self._direct = tuple(
            os.path.join(each, "") for each in map(str, (scratch, *writable, "/dev", "/proc"))
        )
        self._removed: set[str] = set()

    def install(self, hooks: ImportHooks) -> None:
        tables = (
            (_READERS, self._to_read),
            (_WRITERS, self._to_write),
            (_CHANGERS, self._to_change),
        )
        for table, place in tables:
            for path, (position, keyword) in table.items():
                hooks.wrap(path, functools.partial(_redirected, place, position, keyword))
        own: dict[str, Callable[..., Any]] = {
            "builtins:open": self._open,
            "io:open": self._open,
            "os:open": self._open_descriptor,
            "h5py:File.__init__": self._open_hdf5,
            "numpy:memmap.__new__": self._map,
            **dict.fromkeys(("sqlite3:connect", "sqlite3.dbapi2:connect"), self._connect),
            "os:chdir": self._enter,
            "os:getcwd": lambda own: self._outside(own()),
            "os:mkdir": self._make_folder,
            "os:listdir": self._list,
            "os:scandir": self._scan,
            **dict.fromkeys(("os:rename", "os:replace"), self._move),
            "os:link": self._link,
            **dict.fromkeys(("os:remove", "os:unlink", "os:rmdir", "shutil:rmtree"), self._remove),
        }
        for path, method in own.items():
            hooks.wrap(path, around(method))
        _rebind()

    def _real(self, path: Any) -> str | None:
        """Returns the absolute path, or None for what is not shadowed, such as a descriptor."""
        if not isinstance(path, str | bytes | os.PathLike) or path in ("", ":memory:"):
            return None
        real = self._outside(os.path.abspath(os.fsdecode(path)))
        is_direct = os.path.join(real, "").startswith(self._direct)
        return None if is_direct and not real.startswith("/dev/shm/") else real

    def _outside(self, path: str) -> str:
        """Returns the path that the script knows a file of the layer by."""
        return path.removeprefix(self._root) if path.startswith(self._root + os.sep) else path

    def _is_removed(self, real: str) -> bool:
        return bool(self._removed) and any(
            str(each) in self._removed for each in (real, *Path(real).parents)
        )

    def _to_read(self, path: Any) -> Any:
        if (real := self._real(path)) is None:
            return path
        shadow = self._root + real
        if self._is_removed(real):
            return shadow
        is_written = _exists(shadow) and not (_is_folder(shadow) and _exists(real))
        if is_written:
            return shadow
        return real if _getcwd().startswith(self._root) else path

    def _to_write(self, path: Any) -> Any:
        if (real := self._real(path)) is None:
            return path
        if _is_folder(self._to_read(os.path.dirname(real))):
            for folder in reversed(Path(self._root + real).parents):
                if not _exists(folder):
                    _mkdir(folder)
        return self._root + real

    def _to_change(self, path: Any) -> Any:
        before, shadow = self._to_read(path), self._to_write(path)
        if before != shadow and _exists(before) and not _exists(shadow):
            if _is_folder(before):
                _mkdir(shadow)
            else:
                with _open(before, "rb") as old, _open(shadow, "wb") as new:
                    shutil.copyfileobj(old, new)
        return shadow

    def _by_mode(self, path: Any, mode: str) -> Any:
        if "w" in mode:
            return self._to_write(path)
        return self._to_change(path) if {*mode} & {*"ax+"} else self._to_read(path)

    def _open(self, own: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        has_opener = kwargs.get("opener")  # which calls `os.open` itself
        return own(file if has_opener else self._by_mode(file, mode), mode, *args, **kwargs)

    def _open_hdf5(self, own: Any, file: Any, name: Any, mode: str = "r", *a: Any, **k: Any) -> Any:
        return own(file, self._by_mode(name, mode), mode, *a, **k)

    def _open_descriptor(self, own: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            path = (self._to_change if flags & WRITING_FLAGS else self._to_read)(path)
        return own(path, flags, *args, **kwargs)

    def _map(
        self,
        own: Any,
        kind: Any,
        filename: Any,
        dtype: Any = "uint8",
        mode: str = "r+",
        *a: Any,
        **k: Any,
    ) -> Any:
        """Maps a real file copy-on-write. By default NumPy opens even a corpus for writing."""
        is_real = (real := self._real(filename)) is not None and not _exists(self._root + real)
        return own(kind, filename, dtype, "c" if is_real and mode == "r+" else mode, *a, **k)

    def _connect(self, own: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("uri"):
            return own(database, *args, **kwargs)
        real = self._real(database)
        if real and _exists(real) and _stat(real).st_size > MAX_DATABASE_COPY:
            return own(f"{Path(real).as_uri()}?mode=ro", *args, **kwargs | {"uri": True})
        return own(self._to_change(database), *args, **kwargs)

    def _enter(self, own: Any, path: Any) -> None:
        own(self._to_read(path))

    def _make_folder(self, own: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        existing = self._to_read(path)
        own(existing if _exists(existing) else self._to_write(path), *args, **kwargs)

    def _list(self, own: Any, path: Any = ".") -> Any:
        if not self._is_changed(path):
            return own(path)
        return [entry.name for entry in self._entries(path)]

    def _scan(self, own: Any, path: Any = ".") -> Any:
        return _Entries(self._entries(path)) if self._is_changed(path) else own(path)

    def _is_changed(self, folder: Any) -> bool:
        real = self._real("." if folder is None else folder)
        return real is not None and bool(_exists(self._root + real) or self._removed)

    def _entries(self, folder: Any) -> list["_Entry"]:
        real = str(self._real(folder or "."))
        names = {*_listdir(self._to_read(real))}
        names.update(_listdir(self._root + real) if _exists(self._root + real) else ())
        paths = (os.path.join(os.fsdecode(folder or "."), name) for name in sorted(names))
        return [_Entry(path) for path in paths if _exists(self._to_read(path))]

    def _move(self, own: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        if (real := self._real(src)) and _is_folder(real) and not self._is_removed(real):
            shutil.copytree(src, dst, dirs_exist_ok=True)
            self._remove(_rmtree, src)
        else:
            own(self._to_change(src), self._to_write(dst), **kwargs)
            self._removed.update([real] if real and _exists(real) else [])

    def _link(self, own: Any, src: Any, dst: Any, **_: Any) -> None:
        shutil.copyfile(src, dst)  # a write through a hard link would reach the real file

    def _remove(self, own: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None or (real := self._real(path)) is None:
            own(path, *args, **kwargs)
            return
        is_real = _exists(real) and not self._is_removed(real)
        if _exists(self._root + real) or not is_real:
            own(self._root + real, *args, **kwargs)
        if is_real:
            self._removed.add(real)


class _Entry(os.PathLike[str]):
    """Stands for `os.DirEntry`, which cannot be made from Python."""

    def __init__(self, path: str) -> None:
        self.path, self.name = path, os.path.basename(path)

    def __fspath__(self) -> str:
        return self.path

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)


class _Entries(contextlib.AbstractContextManager["_Entries"], Iterator[_Entry]):
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _redirected(place: Callable[[Any], Any], position: int, keyword: str, own: Any) -> Any:
    @functools.wraps(own, updated=())
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is not None:
            return own(*args, **kwargs)
        if keyword in kwargs:
            kwargs[keyword] = place(kwargs[keyword])
        elif position < len(args):
            args = (*args[:position], place(args[position]), *args[position + 1 :])
        return own(*args, **kwargs)

    return redirected


def _rebind() -> None:
    """Gives the new functions to the standard modules that took the old ones as they loaded."""
    functions: list[Any] = [open, *vars(os).values()]
    new = {id(each.__wrapped__): each for each in functions if hasattr(each, "__wrapped__")}
    for name in ("tarfile", "bz2"):
        scope = vars(sys.modules[name]) if name in sys.modules else {}
        scope.update({key: new[id(value)] for key, value in scope.items() if id(value) in new})
    if accessor := getattr(sys.modules["pathlib"], "_NormalAccessor", None):  # Python 3.10
        for key, value in list(vars(accessor).items()):
            if id(value) in new:
                setattr(accessor, key, staticmethod(new[id(value)]))


def _exists(path: Any) -> bool:
    try:
        _lstat(path)
    except (OSError, ValueError):
        return False
    return True


def _is_folder(path: Any) -> bool:
    try:
        return stat.S_ISDIR(_stat(path).st_mode)
    except (OSError, ValueError):
        return False
