"""Takes out of the result every piece of data that the failure does not need, for `--redact`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from badbatch.batch.cut import Plan, cut
from badbatch.batch.tree import Node, parse
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.packing import pack
from badbatch.bundle.redaction import redacted, redacted_batch
from badbatch.engine.zeroing import Zeroing


@dataclass(frozen=True)
class Redaction:
    bundle: Bundle
    batch: Node  # the smallest one
    kept: tuple[str, ...]  # in words: what may hold data, and had to stay
    is_confirmed: bool  # the step was seen to fail without all the rest


def redact(bundle: Bundle, zeroing: Zeroing, zeroed: Plan, blank: Collection[int]) -> Redaction:
    """Returns the bundle and its smallest batch, with only what the failure needs.

    `blank` holds the ids of weights that make no difference, and need not be sent to a trial.
    If it is stopped, all that it has not shown to be needed is taken out.
    """
    shrunk, trials = zeroing.shrunk, zeroing.trials
    rest = redacted(bundle, lambda stored: zeroing.holds(zeroed, stand_in=pack(stored, blank)))
    stored = rest.bundle.step.without_batch()

    def fails_with(batch: dict[str, Any]) -> bool:
        outcome = trials.run(Plan(), stand_in=pack({**stored, **batch}, blank))
        return outcome.failures == shrunk.outcome.failures

    batch = redacted_batch(cut(shrunk.layout.root, zeroed).value, fails_with)
    tree = parse(batch.batch, bundle.step.calling == "args")
    return Redaction(
        rest.bundle, tree, (*batch.kept, *rest.kept), rest.confirmed and batch.confirmed
    )
