"""What an integration may offer. Each is found by its name, so a new one touches only its file.

| A file that defines | Teaches badbatch |
|---|---|
| `ADAPTERS`, of `Adapter` | to cut the library's containers |
| `LOADERS`, of `BatchSource` | which samples a batch of its own loader holds |
| `TRAINERS`, of `StepCounter` | how its trainer numbers the steps |
| `RECIPES`, of functions that return a `Recipe` or None | to build its objects in the pytest file |
| `AS_ONE_RANK`, of a "module:function" and values for its arguments | to scan in one process |
"""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Parts = dict[Any, Any] | list[Any]
"""What a container splits into: a dict of fields, which all stay, or a list of items to cut."""


@dataclass(frozen=True)
class Adapter:
    """How to split and rebuild one kind of container."""

    matches: Callable[[Any], bool]
    split: Callable[[Any], Parts]
    join: Callable[[Any, Any], Any]  # (the original, its parts as cut) -> a new container
    step: str = "[{!r}]"  # how a field is written in a path
    take_rows: Callable[[Any, list[int]], Any] | None = None
    """Set for a frame, whose fields are columns. It selects the rows before `join` is called."""


@dataclass(frozen=True, eq=False)
class LoadedBatch:
    """A batch as a loader has yielded it."""

    value: Any
    dataset: Any
    collate: Callable[[list[Any]], Any]
    indices: tuple[Any, ...]  # for an iterable data set, the positions in its stream; or none
    samples: list[Any] | None = None  # those of a stream, if this process collated them


@dataclass(frozen=True)
class BatchSource:
    """A loader that is no `DataLoader` of torch's."""

    iterator: str  # "module:Class.__iter__"
    batches: Callable[[Any, Iterator[Any]], Iterator[LoadedBatch]]
    """Gets a loader and what it yields, and yields each with its indices, if those are known."""


@dataclass(frozen=True)
class StepCounter:
    """How a trainer counts its steps."""

    package: str
    trainer: str  # the name of its class
    name: str  # of the count, as its users know it
    read: Callable[[Any], int]
    first: int  # the count during the first step


@dataclass(frozen=True)
class Recipe:
    """A call that builds an object anew."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)


def is_instance(value: Any, module: str, name: str) -> bool:
    """As `isinstance`, for the class `module.name`. It does not import that module."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


@functools.cache
def offered(
    name: Literal["ADAPTERS", "LOADERS", "TRAINERS", "RECIPES", "AS_ONE_RANK"],
) -> tuple[Any, ...]:
    files = pkgutil.iter_modules([str(Path(__file__).parent)])
    modules = (importlib.import_module(f"{__package__}.{each.name}") for each in files)
    return tuple(offer for module in modules for offer in getattr(module, name, ()))
