"""Finds the download caches that a process behind the barrier may write to.

A setting such as HF_HOME often names a folder that holds the user's own work too. So a cache counts
only while each of its entries is of a kind that its library makes.
"""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from pathlib import Path

_ANY_CACHE = (".locks", "*.lock", "CACHEDIR.TAG", "version*.txt", "tmp*")
_MARK = "tmp-badbatch-"
_TRIES = 10


@contextlib.contextmanager
def download_caches() -> Iterator[list[Path]]:
    """Yields the caches, which exist throughout the block.

    One that is missing is made. It is removed again if it is empty, and no other run is using it.
    """
    with contextlib.ExitStack() as undo:
        found = []
        for cache, entries in _known_caches().items():
            with contextlib.suppress(OSError):
                if (_is_filled(cache) or _mark(cache, undo)) and _holds_only(cache, entries):
                    found.append(cache.resolve())
        yield found


def _is_filled(cache: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return not all(name.startswith(_MARK) for name in os.listdir(cache))
    return False


def _mark(cache: Path, undo: contextlib.ExitStack) -> bool:
    """Makes the cache with a file in it, and returns whether it could.

    The file keeps another run or rank, on any host, from removing the cache as it ends. Landlock's
    rule is for that very folder, and would not cover one that is made again.
    """
    mark = cache / f"{_MARK}{uuid.uuid4().hex}"
    for _ in range(_TRIES):  # until the file is there, another run may still remove a folder
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            for folder in reversed(mark.parents):
                if not folder.exists():
                    folder.mkdir()
                    undo.callback(_if_possible, folder.rmdir)  # only an empty one goes
            mark.touch()
            undo.callback(_if_possible, mark.unlink)
            return True
    return False


def _if_possible(remove: Callable[[], None]) -> None:
    with contextlib.suppress(OSError):
        remove()


def _known_caches() -> dict[Path, tuple[str, ...]]:
    """Returns each cache, with patterns that match its entries or something within them."""
    cache = _setting("XDG_CACHE_HOME", Path("~/.cache").expanduser())
    hugging_face = _setting("HF_HOME", cache / "huggingface")
    hub = _setting("HF_HUB_CACHE", _setting("HUGGINGFACE_HUB_CACHE", hugging_face / "hub"))
    return {
        hub: ("models--*", "datasets--*", "spaces--*", "kernels--*"),
        _setting("HF_XET_CACHE", hugging_face / "xet"): ("http*", "logs"),
        _setting("HF_MODULES_CACHE", hugging_face / "modules"): ("*_modules", "__*"),
        _setting("HF_DATASETS_CACHE", hugging_face / "datasets"): (
            "downloads",
            "*/*/*/*_builder.lock",
            "*/*/*/*/dataset_info.json",
        ),
        _setting("TORCH_HOME", cache / "torch") / "hub": (
            "checkpoints",
            "trusted_list",
            "*/hubconf.py",
        ),
    }


def _setting(name: str, default: Path) -> Path:
    return Path(os.environ.get(name) or default).expanduser().absolute()


def _holds_only(cache: Path, patterns: tuple[str, ...]) -> bool:
    names = [x for x in os.listdir(cache) if not any(fnmatch(x, each) for each in _ANY_CACHE)]
    own = {x.relative_to(cache).parts[0] for pattern in patterns for x in cache.glob(pattern)}
    return own.issuperset(names) and not Path.cwd().is_relative_to(cache.resolve())
