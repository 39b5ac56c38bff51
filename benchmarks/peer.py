"""Picire's ddmin with a process per trial and the axes given, against badbatch"""

import json
import time
from collections.abc import Iterator
from pathlib import Path

import picire
import torch

from benchmarks.cases import AXES, Row, Saved, medians, run, saved, seconds


def measure(folder: Path) -> Iterator[Row]:
    for name in AXES:
        yield _measure(saved(name, folder))


def _measure(case: Saved) -> Row:
    plain, ours = medians(
        lambda: seconds(lambda: run(case.plain())),
        lambda: seconds(lambda: run(case.shrink())),
        rounds=3,
    )
    start = time.perf_counter()
    trials = _ddmin(case)
    theirs = time.perf_counter() - start
    report = json.loads(run(case.shrink()))
    return {
        "Case": case.name,
        "Picire": f"{theirs / plain:.1f}x",
        "Its trials": trials,
        "badbatch": f"{ours / plain:.2f}x",
        "Its trials and checks": report["trials"] + report["checks"],
    }


def _ddmin(case: Saved) -> int:
    """Reduces one axis after the other, and returns the number of processes that it ran."""
    inputs = torch.load(case.bundle, weights_only=False)["inputs"]
    cuts, trials = [], 0
    for dims in AXES[case.name]:

        def test(kept: list[int], label: tuple[str, ...], dims: dict = dims) -> picire.Outcome:
            nonlocal trials
            if "assert" in label:  # Picire's check of its own invariant is no trial
                return picire.Outcome.FAIL
            trials += 1
            failed = kept and run(case.plain(json.dumps([*cuts, [[*dims.items()], kept]])))
            return picire.Outcome.FAIL if failed else picire.Outcome.PASS

        key, dim = next(iter(dims.items()))
        kept = picire.DD(test)(list(range(inputs[key].shape[dim])))
        cuts.append([[*dims.items()], kept])
    return trials
