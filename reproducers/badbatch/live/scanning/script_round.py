"""The process of one round of `badbatch scan`: the user's script, fed by the scan."""

import os
import random
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from badbatch.hooks import feeding
from badbatch.hooks.loaders import lost_a_worker
from badbatch.integrations import datasets
from badbatch.live.monitor import Mode, Monitor
from badbatch.live.scanning import faults
from badbatch.live.scanning.ledger import End, RoundOver
from badbatch.live.scanning.loaders import Loaders
from badbatch.live.scanning.one_rank import OneRank
from badbatch.live.scanning.scanner import Scanner
from badbatch.live.scanning.throttle import Throttle
from badbatch.processes import guest
from badbatch.processes.channel import Channel
from badbatch.processes.permit import Board
from badbatch.processes.script import Script, error_behind, print_traceback
from badbatch.processes.when_imported import ImportHooks


def main(command: Channel) -> None:
    """Takes SCRATCH FOLDER [-m] NAME [ARGS...]. Gets the ledger, and sends it back as it grows."""
    scratch, script = Path(sys.argv[1]), Script.from_words(sys.argv[3:])
    os.chdir(sys.argv[2])
    ledger, board, process = command.receive(), Board(scratch), os.getpid()
    board.is_setting_up = True
    scanner = Scanner(ledger, Throttle(command.send), board)
    (hooks := ImportHooks()).wrap(datasets.DOWNLOADER, board.loading())
    OneRank(ledger).keep_to_it(hooks)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)  # each round must split the data in the same way
    error: BaseException | None = None
    try:
        building = feeding.building_datasets_within(board.loading)
        monitor = Monitor([scanner.files, scanner], Mode.REHEARSE, ranges=scanner.learner)
        with monitor.active(), Loaders(scanner).active(), scanner.files.active(), building:
            script.execute()
            scanner.files.settle()
    except RoundOver:
        pass
    except SystemExit as leaving:
        if leaving.code:
            error = error_behind(leaving) or leaving
    except Exception as raised:
        error = raised
    if os.getpid() != process:
        os._exit(error is not None)
    if error is not None and lost_a_worker(error):
        print_traceback(error)
        command.send(ledger)
        os._exit(1)  # as if it had died itself, since the error may have come at any batch
    ledger.round.error, ledger.round.in_flight = None, []
    if error is not None:
        print_traceback(error)
        _account_for(error, scanner)
    scanner.finish()
    command.send(ledger)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # before the script's exit handlers, which may upload or wait for threads


def _account_for(error: BaseException, scanner: Scanner) -> None:
    ending = scanner.ledger.round
    if scanner.charge(error, is_fatal=True):
        ending.end = End.BY_A_BATCH
    elif refusal := guest.refusal_behind(error):
        ending.refusal = str(refusal)
    else:
        detail = f"{type(error).__name__}: {faults.message(error)}"
        ending.error = replace(faults.of_error(error), detail=detail)
