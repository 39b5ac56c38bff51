"""The process of one round of `badbatch scan`: the user's script, fed by the scan."""

import os
import random
import sys
from pathlib import Path

import numpy as np
import torch

from badbatch.hooks.when_imported import ImportHooks
from badbatch.scanning import trackers, wording
from badbatch.scanning.ledger_file import LedgerFile
from badbatch.scanning.loaders import Loaders, RoundOver
from badbatch.scanning.scanner import Scanner
from badbatch.scanning.shadow_files import ShadowFiles
from badbatch.script import Script, print_traceback


def main() -> None:
    """Takes SCRATCH [-m] NAME [ARGS...]. SCRATCH holds the ledger, and all that is written."""
    scratch, script = Path(sys.argv[1]), Script.from_words(sys.argv[2:])
    file = LedgerFile(scratch)
    ledger, process = file.read(), os.getpid()
    scanner = Scanner(ledger, lambda: file.write_if_due(ledger))
    loaders, hooks = Loaders(scanner), ImportHooks()
    ShadowFiles(scratch).install(hooks)
    # Reading a data set may take a POST. Once batches flow, one is a log entry or an upload.
    trackers.switch_off(hooks, scratch, lambda: scanner.is_loading or not loaders.has_begun)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)  # each round must split the data in the same way
    error = None
    try:
        with scanner.active(), loaders.active():
            script.execute()
    except RoundOver:
        pass
    except SystemExit as leaving:
        if leaving.code:
            error = leaving.__context__ or leaving
    except Exception as raised:
        error = raised
    if os.getpid() != process:
        os._exit(error is not None)
    ledger.error = None
    if error is None:
        scanner.finish()
        loaders.clear_skipped()
    else:
        print_traceback(error)
        if scanner.charge(error, is_fatal=True):
            ledger.was_cut_short = True
        else:
            ledger.error = f"{type(error).__name__}: {wording.message(error)}"
        scanner.finish()
    file.write(ledger)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # before the script's exit handlers, which may upload or wait for threads
