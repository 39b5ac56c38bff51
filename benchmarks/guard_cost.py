"""a healthy step, forward and backward, under the guard and under a bare dispatch mode"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import badbatch
from badbatch.hooks.observer import Observer
from benchmarks.cases import Row, medians, seconds


class Bare(Observer):
    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


def measure(_: Path) -> Iterator[Row]:
    bundle = importlib.import_module("class_label").build()
    model, targets = bundle["model"], bundle["targets"] % 20
    gru, series = torch.nn.GRU(7, 48), torch.randn(168, 32, 7)
    yield _measure(
        "`class_label`", lambda: bundle["loss_fn"](model(**bundle["inputs"]), targets), 5
    )
    yield _measure("GRU, 168 steps", lambda: gru(series)[0].sum(), 41)


def _measure(name: str, loss: Callable[[], torch.Tensor], rounds: int) -> Row:
    def under(context: Callable[[], Any]) -> Callable[[], float]:
        def step() -> None:
            with context():
                loss().backward()

        step()
        return lambda: seconds(step)

    alone, guarded, bare = medians(
        *map(under, (contextlib.nullcontext, badbatch.guard, Bare)), rounds=rounds
    )
    return {
        "Step": name,
        "Alone": f"{alone * 1000:.0f} ms",
        "Guard": f"{guarded / alone:.2f}x",
        "Bare dispatch mode": f"{bare / alone:.2f}x",
    }
