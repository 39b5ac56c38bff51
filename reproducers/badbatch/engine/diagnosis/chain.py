"""Words the way from an input value to the failing call, one line of the user's code at a time."""

from collections.abc import Sequence
from itertools import groupby

from badbatch.engine.diagnosis.facts import Facts
from badbatch.output.wording import short_name
from badbatch.replay.outcome import Link

FIRST_LINES, LAST_LINES = 3, 5  # of a longer chain; the middle is the model's usual work
MAX_OPS = 5  # named for one line
_HIDDEN = ("aten._unsafe_view", "aten.clone")  # torch calls these by itself, inside other operators


def chain(facts: Facts, links: Sequence[Link]) -> list[str]:
    steps = []
    shown = (link for link in links if link.op not in _HIDDEN)
    for site, group in groupby(shown, lambda link: link.site):
        names = list(dict.fromkeys(short_name(link.op) for link in group))
        if len(names) > MAX_OPS:
            names[MAX_OPS:] = ["..."]
        steps.append(facts.call(", ".join(names), site))
    if (left_out := len(steps) - FIRST_LINES - LAST_LINES) > 1:
        steps[FIRST_LINES:-LAST_LINES] = [f"{left_out} more lines"]
    return steps
