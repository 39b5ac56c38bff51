"""Sends what a script writes to a scratch folder, from where it can read it back.

Refusing the writes would not do: scripts make folders, list them, and load their best checkpoint.
"""

import contextlib
import functools
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from badbatch.hooks.when_imported import ImportHooks

_CACHES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# Functions that take a path, with its position and its keyword. Those of libraries are listed
# because they open the file in compiled code.
_READERS = {
    "os:stat": (0, "path"),
    "os:lstat": (0, "path"),
    "os:access": (0, "path"),
    "os:readlink": (0, "path"),
    "os:listxattr": (0, "path"),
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
    "safetensors.torch:save_file": (1, "filename"),
    "tokenizers:Tokenizer.save": (1, "path"),
    "cv2:imwrite": (0, "filename"),
}
_CHANGERS = {
    "os:chmod": (0, "path"),
    "os:utime": (0, "path"),
    "os:truncate": (0, "path"),
    "sqlite3:connect": (0, "database"),
    "sqlite3.dbapi2:connect": (0, "database"),
}

_stat, _lstat, _mkdir, _listdir = os.stat, os.lstat, os.mkdir, os.listdir
_rmtree, _open = shutil.rmtree, open


class ShadowFiles:
    """A layer over the real files. Only devices, download caches and `scratch` are written to."""

    def __init__(self, scratch: Path) -> None:
        self._root = str(scratch / "files")
        caches = [*filter(None, map(os.environ.get, _CACHES))]
        caches += map(os.path.expanduser, ("~/.cache", "~/.triton"))
        here = os.path.join(os.getcwd(), "")
        folders = (
            os.path.join(os.path.abspath(x), "") for x in (str(scratch), "/dev", "/proc", *caches)
        )
        self._direct = tuple(each for each in folders if not here.startswith(each))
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
            "os:mkdir": self._make_folder,
            "os:listdir": self._list,
            "os:scandir": self._scan,
            **dict.fromkeys(("os:rename", "os:replace"), self._move),
            "os:link": self._link,
            **dict.fromkeys(("os:remove", "os:unlink", "os:rmdir", "shutil:rmtree"), self._remove),
        }
        for path, method in own.items():
            hooks.wrap(path, functools.partial(_around, method))

    def _real(self, path: Any) -> str | None:
        """Returns the absolute path, or None for what is not shadowed, such as a descriptor."""
        if not isinstance(path, str | bytes | os.PathLike) or path in ("", ":memory:"):
            return None
        real = os.path.abspath(os.fsdecode(path))
        return None if os.path.join(real, "").startswith(self._direct) else real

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
        return shadow if is_written else path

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
            path = (self._to_change if flags & _WRITING_FLAGS else self._to_read)(path)
        return own(path, flags, *args, **kwargs)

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
        self._removed.update([real] * is_real)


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


def _around(method: Callable[..., Any], own: Any) -> Any:
    return functools.wraps(own)(lambda *args, **kwargs: method(own, *args, **kwargs))


def _redirected(place: Callable[[Any], Any], position: int, keyword: str, own: Any) -> Any:
    @functools.wraps(own, updated=())
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is not None or kwargs.get("uri"):
            return own(*args, **kwargs)
        if keyword in kwargs:
            kwargs[keyword] = place(kwargs[keyword])
        elif position < len(args):
            args = (*args[:position], place(args[position]), *args[position + 1 :])
        return own(*args, **kwargs)

    return redirected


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
