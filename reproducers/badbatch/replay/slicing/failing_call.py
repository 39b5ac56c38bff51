"""Takes a recorded failure to its listing: reduces it, and writes it down."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from badbatch.guards import faults
from badbatch.guards.table import Rule
from badbatch.replay.slicing.endings import ProgramRunner
from badbatch.replay.slicing.listing import Listing, listing
from badbatch.replay.slicing.program import Program, Value
from badbatch.replay.slicing.reducing import reduced

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FailingCall:
    program: Program
    offender: Value | None  # the argument whose values break a rule
    on_gpu: bool
    in_backward: bool
    needs_views: bool  # the fault is where an argument lies in its storage, which no constant shows

    def listing(self, rules: Sequence[Rule]) -> Listing | None:
        runner = ProgramRunner(rules)
        try:
            program = reduced(self.program, self.offender, runner, self.needs_views)
            found = listing(program, runner)
        except Exception as error:  # the result stands without it
            log.debug("the operators cannot be listed: %s", faults.describe(error))
            return None
        if not found or (self.needs_views and not found.is_checked):
            return None
        return replace(found, on_gpu=self.on_gpu, in_backward=self.in_backward)
