"""Scans the files that a script with no loader cuts its windows from.

Such a script draws windows at random, so no number of steps would cover a file. But a rule refuses
a value wherever it stands. So the script's windows are filled with the file's distinct values, from
the outermost inwards, until one passes. Each place that holds a refused value is then a bad sample.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import torch

from badbatch.batch.array import Array
from badbatch.batch.nested import tensors_in
from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.hooks import mapped_files, operators
from badbatch.hooks.mapped_files import TokenFile
from badbatch.live import monitor
from badbatch.live.policy import Policy, StepCall
from badbatch.live.scanning import faults
from badbatch.live.scanning.ledger import End, Fault, FileScan, Ledger, RoundOver
from badbatch.live.scanning.pace import IDLE_SECONDS, PATIENT_SECONDS

LEAST_WINDOW = 6
MAX_LISTED = 1000  # places of a file


@dataclass
class _Probe:
    """The state of one file."""

    waiting: Array  # its distinct values that have not been tried, the outermost first
    filler: int
    planted: Array = field(default_factory=lambda: np.empty(0))  # the inside of each window
    runs: int = 0  # calls of a model that got it
    refused: dict[int, Fault] = field(default_factory=dict)

    def window(self, length: int) -> Array:
        """Returns the values to try, between fillers: inputs and targets each drop one end."""
        if not self.planted.size:
            self.planted = np.resize(self.waiting, length - 2)
        return np.resize([self.filler, *self.planted, self.filler], length)

    def is_in(self, tensor: torch.Tensor) -> bool:
        """Returns whether it holds the window, even shifted, transposed or partly replaced."""
        if not (self.planted.size and tensor.ndim) or tensor.is_floating_point():
            return False
        size, lines = len(self.planted), (tensor.flatten(), tensor.transpose(0, -1).flatten())
        parts = (line[at : at + size].cpu().numpy() for line in lines for at in (0, 1))
        return any(len(x) == size and (x == self.planted).mean() > 0.5 for x in parts)


@dataclass
class TokenFiles(Policy):
    ledger: Ledger
    on_change: Callable[[Ledger], None]
    _probes: dict[TokenFile, _Probe] = field(default_factory=dict)
    _sliced: set[tuple[TokenFile, int]] = field(default_factory=set)  # with each length
    _has_stepped: bool = False
    _useful_at: float = field(default_factory=time.monotonic)

    def active(self) -> contextlib.AbstractContextManager[None]:
        return mapped_files.replacing_slices(self._slice)

    @property
    def is_in_use(self) -> bool:
        return bool(self._sliced) and not self.ledger.loops

    def _slice(self, file: TokenFile, part: Array) -> Array:
        """Returns a window of planted values in place of a slice, or else the slice itself."""
        is_run = part.ndim == 1 and part.dtype == file.dtype  # not after `reshape` or `view`
        if monitor.is_paused() or self.ledger.loops or not is_run or len(part) < LEAST_WINDOW:
            return part
        # A slice that splits the data is taken once, and before the first step.
        is_window = self._has_stepped and (file, len(part)) in self._sliced
        self._sliced.add((file, len(part)))
        # The script may fetch a window before the loss of the last, but not before its next call.
        self.settle(runs=2)
        if not is_window or self.ledger.files.setdefault(file.name, FileScan(file.size)).is_done:
            return part
        if file not in self._probes:
            self._probes[file], self._useful_at = _probe_of(file), time.monotonic()
        return self._probes[file].window(len(part)).astype(part.dtype)

    def on_step(self, call: StepCall, run: Callable[[], Any]) -> Any:
        if self.is_in_use:
            self._has_stepped = True
            with operators.paused():
                given = [*tensors_in((call.args, call.kwargs))]
                for probe in self._probes.values():
                    probe.runs += any(map(probe.is_in, given))
            self._end_if_idle()
        return run()

    def takes(self, violation: Violation, found: BadArgument) -> bool:
        """Returns whether the refused values are those of a file, and notes them if so."""
        if found.tensor is None or found.bad is None:
            return False
        with operators.paused():
            probes = [each for each in self._probes.values() if each.is_in(found.tensor)]
            values = found.tensor[found.bad].unique().tolist()
        for probe in probes:
            for value in set(values).intersection(probe.planted.tolist()):
                probe.refused.setdefault(value, faults.of_violation(violation, "it", value))
        return bool(probes)

    def settle(self, runs: int = 1) -> None:
        """Draws the conclusion from each window that has run so often."""
        for file, probe in [each for each in self._probes.items() if each[1].runs >= runs]:
            tried, self._useful_at = probe.planted, time.monotonic()
            probe.waiting = probe.waiting[~np.isin(probe.waiting, tried)]
            probe.planted, probe.runs = np.empty(0), 0
            if not (probe.waiting.size and probe.refused.keys() & {*tried.tolist()}):
                self.ledger.files[file.name] = _listed(file, self._probes.pop(file).refused)
                self.on_change(self.ledger)

    def _end_if_idle(self) -> None:
        for file in mapped_files.opened():  # even one that it has taken no window of
            self.ledger.files.setdefault(file.name, FileScan(file.size))
        is_done = all(each.is_done for each in self.ledger.files.values())
        if time.monotonic() - self._useful_at > (IDLE_SECONDS if is_done else PATIENT_SECONDS):
            self.ledger.round.end = End.IDLE
            raise RoundOver


def _probe_of(file: TokenFile) -> _Probe:
    distinct = reduce(np.union1d, (np.unique(chunk) for _, chunk in file.chunks()))
    by_turns = np.stack([distinct[::-1], distinct], 1).ravel()[: len(distinct)]
    return _Probe(by_turns, int(distinct[len(distinct) // 2]))


def _listed(file: TokenFile, refused: dict[int, Fault]) -> FileScan:
    scan = FileScan(file.size, is_done=True)
    for start, chunk in file.chunks() if refused else ():
        places = np.flatnonzero(np.isin(chunk, [*refused]))
        scan.count += len(places)
        listed = places[: MAX_LISTED - len(scan.bad)].tolist()
        scan.bad |= {file.offset_of(start + x): refused[chunk[x]] for x in listed}
    return scan
