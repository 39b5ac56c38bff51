"""Names the records behind refused values, in a script that batches a list or a table by itself.

The scan cannot choose those batches, so it finds only what the script's own steps come to.
"""

import time
from dataclasses import dataclass

import numpy as np

from badbatch.batch.array import Array
from badbatch.contract.sample_names import source_name
from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.hooks.sites import callers
from badbatch.live.samples import holders
from badbatch.live.scanning import faults
from badbatch.live.scanning.ledger import BadRecord, End, Ledger, RoundOver

MAX_VALUES = 16  # of one call
MAX_SECONDS = 120.0  # for all searches
MAX_RETURNS = 8  # to records that are known, with no new one between


@dataclass
class Records:
    ledger: Ledger
    _seconds: float = 0.0
    _returns: int = 0

    def takes(self, violation: Violation, found: BadArgument) -> bool:
        """Returns whether a record holds one of the refused values, and notes each that does."""
        if found.tensor is None or found.bad is None or found.tensor.is_floating_point():
            return False
        values, before = found.tensor.cpu().numpy().ravel(), len(self.ledger.records)
        places = np.flatnonzero(found.bad.cpu().numpy())[:MAX_VALUES].tolist()
        named = [self._note(violation, values, at) for at in places if self._seconds < MAX_SECONDS]
        self._returns = self._returns + 1 if len(self.ledger.records) == before else 0
        if any(named) and self._returns >= MAX_RETURNS:
            self.ledger.round.end = End.IDLE
            raise RoundOver
        return any(named)

    def _note(self, violation: Violation, values: Array, at: int) -> bool:
        frames = callers()
        start, holder = time.monotonic(), holders.holder_of(values, at, frames, ())
        self._seconds += time.monotonic() - start
        if holder:
            fault = faults.of_violation(violation, "it", values[at].item())
            record = BadRecord(holder.source, holder.keys, fault)
            self.ledger.records.setdefault(source_name(holder.source), record)
        return holder is not None
