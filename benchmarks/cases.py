"""The batches that the benchmarks share, and the commands that they compare."""

import functools
import importlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(__file__).parents[1] / "tests" / "cases"
BADBATCH = str(Path(sys.executable).with_name("badbatch"))
sys.path.insert(0, str(FOLDER))

Row = dict[str, object]

# For each axis, the dimension of every tensor that has it. A key of None is the targets.
AXES: dict[str, list[dict[Any, int]]] = {
    "position_table": [{0: 0}, {0: 1}],
    "translation_vocab": [{0: 1, 1: 1, 2: 0}, {0: 0}, {1: 0}],
    "class_label": [{"ids": 0, "padding": 0, None: 0}, {"ids": 1, "padding": 1}],
}
_TOKENS = ("input_ids", "attention_mask")
LARGE: dict[str, list[dict[Any, int]]] = {
    "added_token": [dict.fromkeys((*_TOKENS, "labels"), dim) for dim in (0, 1)],
    "pretrained_classifier": [dict.fromkeys((*_TOKENS, "labels"), 0), dict.fromkeys(_TOKENS, 1)],
    "roberta_length": [dict.fromkeys((*_TOKENS, "token_type_ids"), dim) for dim in (0, 1)],
}


@dataclass(frozen=True)
class Saved:
    name: str
    bundle: Path

    @property
    def code(self) -> Path:
        return FOLDER / f"{self.name}.py"

    def plain(self, *more: str) -> list[str]:
        return [sys.executable, str(Path(__file__).with_name("plain.py")), str(self.bundle), *more]

    def shrink(self) -> list[str]:
        out = self.bundle.with_suffix("")
        return [
            BADBATCH,
            "shrink",
            str(self.bundle),
            "--code",
            str(self.code),
            "-o",
            str(out),
            "--json",
        ]


@functools.cache
def saved(name: str, folder: Path, times: int = 1) -> Saved:
    """The case's bundle, with each row `times` over."""
    bundle = importlib.import_module(name).build()
    if times > 1:
        _repeat_rows(bundle, AXES[name][0], times)
    torch.save(bundle, path := folder / f"{name}-{times}.pt")
    return Saved(name, path)


def _repeat_rows(bundle: dict[str, Any], dims: dict[Any, int], times: int) -> None:
    inputs = bundle["inputs"]
    parts = dict(inputs if isinstance(inputs, dict) else enumerate(inputs))
    for key, dim in dims.items():
        holder, key = (bundle, "targets") if key is None else (parts, key)
        holder[key] = holder[key].repeat_interleave(times, dim)
    bundle["inputs"] = parts if isinstance(inputs, dict) else tuple(parts.values())


def run(command: list[str]) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def medians(*timings: Callable[[], float], rounds: int) -> list[float]:
    """They take turns, so that a busy spell of the machine slows them all alike."""
    results = [[timing() for timing in timings] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


@dataclass(frozen=True)
class Ratio:
    median: float
    error: float  # half of its 95% interval, as the notch of a box plot has that


def ratios(
    alone: Callable[[], float], *timings: Callable[[], float], rounds: int
) -> tuple[float, list[Ratio]]:
    """Returns the median of `alone`, and each timing over the runs of that just before and after.

    So a difference shows even where the machine's speed drifts by more than it.
    """
    plain, found = [alone()], [list[float]() for _ in timings]
    for _ in range(rounds):
        for timing, own in zip(timings, found, strict=True):
            taken = timing()
            plain.append(alone())
            own.append(taken / statistics.mean(plain[-2:]))
    quartiles = map(statistics.quantiles, found)
    summed = [Ratio(mid, 1.58 * (high - low) / rounds**0.5) for low, mid, high in quartiles]
    return statistics.median(plain), summed
