"""Picire's ddmin with a process per trial and the axes given"""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import picire
import torch

from benchmarks.cases import AXES, LARGE, Row, Saved, medians, run, saved, seconds

MAX_TRIALS = 30  # one length would take Picire over a thousand


def measure(folder: Path) -> Iterator[Row]:
    for name in AXES | LARGE:
        yield _measure(saved(name, folder))


def _measure(case: Saved) -> Row:
    (plain,) = medians(lambda: seconds(lambda: run(case.plain())), rounds=3)
    start = time.perf_counter()
    trials = _ddmin(case)
    theirs = time.perf_counter() - start
    return {
        "Case": case.name,
        "Picire": f"{theirs / plain:.1f}x" + ", and stopped" * (trials == MAX_TRIALS),
        "Its trials": trials,
    }


def _ddmin(case: Saved) -> int:
    """Reduces one axis after the other, and returns the number of processes that it ran."""
    inputs = torch.load(case.bundle, weights_only=False)["inputs"]
    fields = inputs[0] if isinstance(inputs, tuple) and isinstance(inputs[0], Mapping) else inputs
    cuts, trials = [], 0
    for dims in (AXES | LARGE)[case.name]:

        def test(kept: list[int], label: tuple[str, ...], dims: dict = dims) -> picire.Outcome:
            nonlocal trials
            if "assert" in label:  # Picire's check of its own invariant is no trial
                return picire.Outcome.FAIL
            if trials == MAX_TRIALS:
                raise TimeoutError
            trials += 1
            failed = kept and run(case.plain(json.dumps([*cuts, [[*dims.items()], kept]])))
            return picire.Outcome.FAIL if failed else picire.Outcome.PASS

        key, dim = next(iter(dims.items()))
        with contextlib.suppress(TimeoutError):
            cuts.append([[*dims.items()], picire.DD(test)(list(range(fields[key].shape[dim])))])
    return trials
