"""Finds the download caches that a process behind the barrier may write to.

A setting such as HF_HOME often names a folder that holds the user's own work too. So a cache counts
only while each of its entries is of a kind that its library makes.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_ANY_CACHE = (".locks", "*.lock", "CACHEDIR.TAG", "version*.txt", "tmp*")


@contextlib.contextmanager
def download_caches() -> Iterator[list[Path]]:
    """Yields the caches. One that is missing is made, and removed again if it stays empty."""
    made: list[Path] = []
    found = []
    for cache, entries in _known_caches().items():
        with contextlib.suppress(OSError):
            for folder in (*reversed(cache.parents), cache):
                if not folder.exists():
                    folder.mkdir()
                    made.append(folder)
            if _holds_only(cache, (*entries, *_ANY_CACHE)):
                found.append(cache.resolve())
    try:
        yield found
    finally:
        for folder in reversed(made):
            with contextlib.suppress(OSError):
                folder.rmdir()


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
    own = {x.relative_to(cache).parts[0] for pattern in patterns for x in cache.glob(pattern)}
    return own.issuperset(os.listdir(cache)) and not Path.cwd().is_relative_to(cache.resolve())
