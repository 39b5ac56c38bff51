"""Scans with a user's script, and starts it again for as long as that shows more."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from badbatch.live.scanning.ledger import DIED, End, Ledger
from badbatch.live.scanning.locating import Located
from badbatch.live.scanning.pace import PATIENT_SECONDS, SPARE_SECONDS
from badbatch.output.results.files import SCAN_LOG_TITLE
from badbatch.processes.calls import PICKLE
from badbatch.processes.child import Child, how_it_ended
from badbatch.processes.shelter import sheltered

_ROUND = "badbatch.live.scanning.sheltered_round"
MAX_ROUNDS_AHEAD = 20  # for a script that ends by itself after a few batches
CAREFUL_BATCHES = 1000  # after a death, more than a ledger lags behind its script
# What torchrun sets. The script runs as one rank, whatever started the scan.
_OF_A_LAUNCHER = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"),
)
_ONE_SLURM_TASK = dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0")
_ONE_SLURM_TASK |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_NNODES"), "1")


@dataclass
class Rounds:
    located: Located
    log: Path  # for the script's own output
    show: Callable[[Ledger], None]
    is_protected: bool
    meanwhile: Callable[[], None]  # called often; it may raise `KeyboardInterrupt`
    was_stopped: bool = False  # by Ctrl-C
    _settings: dict[str, str] = field(default_factory=dict)

    def scan(self, ledger: Ledger) -> Ledger:
        """Checks what is left. If a wanted sample is not found by its mark, it checks all."""
        ledger = self._scan(ledger)
        marked = {index for index, mark in (ledger.wanted or {}).items() if mark}
        has_found = ledger.batch_faults or ledger.faults or _has_bad(ledger)
        if marked <= ledger.recognised or has_found or self.was_stopped or not ledger.loops:
            return ledger
        note = "A sample has changed or gone, so all the data was scanned in its place."
        return self._scan(Ledger(notes={note: None}))

    def _scan(self, ledger: Ledger) -> Ledger:
        ledger.may_fill = not ledger.goes_by_index
        ledger.spare_seconds = 0.0 if ledger.is_quick else SPARE_SECONDS
        while True:
            before, left = ledger.progress(), sum(each.left for each in ledger.unfinished())
            was_careful = ledger.careful_for > 0
            ledger = self._round(ledger)
            ending, is_patient = ledger.round, ledger.spare_seconds == PATIENT_SECONDS
            _settle_doubt(ledger)
            if self.was_stopped or ending.is_stuck:
                return ledger
            if ending.error == DIED and ledger.loops and ledger.careful_for <= 0:
                if was_careful and ledger.progress() == before:
                    return ledger
                ledger.careful_for = CAREFUL_BATCHES
            elif not (ledger.loops or self._settings) and _needs_a_launcher(ledger):
                self._settings = _world_of_one()
            elif (
                not ledger.may_fill and (ending.error or ledger.unread()) and not _has_found(ledger)
            ):
                ledger.may_fill = True  # the script may have tripped over an empty loader
            elif ledger.progress() != before and _is_worth_another(ledger, left):
                ledger.spare_seconds = PATIENT_SECONDS if is_patient else 0.0
            elif not is_patient and _may_be_our_doing(ledger):
                ledger.spare_seconds = PATIENT_SECONDS
                ledger.doubted = ending if ending.error else None
            else:
                return ledger

    def _round(self, ledger: Ledger) -> Ledger:
        ledger.begin_round()
        try:
            with self._started() as script:
                script.send(ledger)
                with contextlib.suppress(EOFError):
                    while True:
                        self.show(ledger)
                        self.meanwhile()
                        ledger = script.receive(meanwhile=self.meanwhile)
                if ledger.round.error == DIED and ledger.round.in_flight:
                    _charge_death(ledger, how_it_ended(script.wait(5) or 0))
        except KeyboardInterrupt:
            self.was_stopped = True
        return ledger

    @contextlib.contextmanager
    def _started(self) -> Iterator[Child]:
        """Runs the script in a session of its own, so that Ctrl-C cannot make it save its state."""
        given = {**os.environ, **self.located.settings}
        environment = {name: x for name, x in given.items() if name not in _OF_A_LAUNCHER}
        environment |= {name: x for name, x in _ONE_SLURM_TASK.items() if name in given}
        environment |= {"BADBATCH_SCAN": "1", **self._settings}
        environment.setdefault("PYTHONHASHSEED", "0")  # a set of file names must keep its order
        self.log.parent.mkdir(exist_ok=True)
        self.log.write_text(f"{SCAN_LOG_TITLE}\n\n")
        # Each round starts without the files of the last, or the script might resume from them.
        with tempfile.TemporaryDirectory(prefix="badbatch-", ignore_cleanup_errors=True) as scratch:
            folder = self.located.folder or os.curdir
            command = self.located.script.command(_ROUND, scratch, folder)
            shelter = sheltered(command, Path(scratch), environment, is_protected=self.is_protected)
            with shelter as start, Child(start, PICKLE, self.log.open("ab")) as child:
                yield child


def _charge_death(ledger: Ledger, how: str) -> None:
    from badbatch.live.scanning.verdicts import settle_death  # it needs torch

    ending = ledger.round
    for flight in ending.in_flight:
        settle_death(flight, how, ledger)
    if any(each.plan.subjects or each.plan.is_control for each in ending.in_flight):
        ending.error, ending.end, ledger.careful_for = None, End.BY_A_BATCH, CAREFUL_BATCHES


def _has_found(ledger: Ledger) -> bool:
    return ledger.round.end is End.BY_A_BATCH or _has_bad(ledger)


def _is_worth_another(ledger: Ledger, left_before: int) -> bool:
    unfinished = ledger.unfinished()
    if any(each.is_hopeless for each in unfinished):
        return False
    if ledger.wanted is not None:
        return bool(unfinished) or (ledger.round.end is End.BY_A_BATCH and not _has_bad(ledger))
    if ledger.round.end is End.BY_A_BATCH or any(
        x.suspects or (x.is_counted and not x.left) for x in unfinished
    ):
        return True
    counted = [each for each in unfinished if each.is_counted]  # a stream may never end
    left = sum(each.left for each in counted)
    done = left_before - left if left_before else sum(each.checked for each in counted)
    return 0 < left <= done * MAX_ROUNDS_AHEAD


def _has_bad(ledger: Ledger) -> bool:
    in_files = bool(ledger.records) or any(each.bad for each in ledger.files.values())
    return in_files or any(each.bad for each in ledger.loops.values())


def _may_be_our_doing(ledger: Ledger) -> bool:
    """Returns whether short epochs may be why the script failed, or left some data unread."""
    if not ledger.round.was_shortened or (ledger.wanted is not None and _has_bad(ledger)):
        return False
    if ledger.round.error not in (None, DIED):
        return True
    has_asked = ledger.goes_by_index and any(each.checked for each in ledger.loops.values())
    was_not_reached = any(not each.attempt.handed for each in ledger.unfinished())
    return was_not_reached or (bool(ledger.unread()) and not has_asked)


def _settle_doubt(ledger: Ledger) -> None:
    """Forgets an error that whole epochs have got past, and keeps one that they did not reach."""
    doubted, ending = ledger.doubted, ledger.round
    if not (doubted and doubted.error) or ending.error or ending.end is End.BY_A_BATCH:
        return
    if ending.passes > doubted.passes or ending.end is not End.IDLE:
        ledger.batch_faults.pop(doubted.error.rule, None)
    else:
        ending.error, ending.was_shortened = doubted.error, True


def _needs_a_launcher(ledger: Ledger) -> bool:
    said = ledger.round.error.detail if ledger.round.error else ""
    return any(name in said for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def _world_of_one() -> dict[str, str]:
    """Returns what torchrun would set for a single rank, which then gets all the data."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    return address | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
