"""Searches among the items of a list, such as weights or edits, where there is no batch to cut."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from badbatch.search.search import Candidate, Extent, Search, Verdict

T = TypeVar("T")


def search_among(
    items: Sequence[T],
    suffices: Callable[[list[T]], bool],
    floor: int = 1,
    size: Callable[[T], int] = lambda _: 1,
) -> Search:
    """Returns a search whose one axis runs along `items`, all of which are known to suffice."""

    def trial(candidate: Candidate) -> Verdict:
        return Verdict.FAILS if suffices([items[x] for x in candidate[0]]) else Verdict.PASSES

    search = Search(trial, lambda candidate: sum(size(items[x]) for x in candidate[0]))
    search.add_axes([Extent(len(items), floor)])
    return search


@dataclass
class Accepting(Generic[T]):
    """Accepts as many changes as it can. It tries all at once, and halves a group that fails.

    Large groups go first, so that one change that cannot be made does not use up the trials.
    """

    accepted: list[T]
    untried: deque[list[T]]

    @classmethod
    def among(cls, changes: list[T]) -> "Accepting[T]":
        return cls([], deque([changes] if changes else []))

    def run(
        self, holds: Callable[[list[T]], bool], smaller: Callable[[T], list[T]], trials: int
    ) -> None:
        """Makes up to `trials` tries. `smaller` gives what to try for a change that fails alone."""
        while self.untried and (trials := trials - 1) >= 0:
            # The group stays among the untried ones if `holds` raises.
            does_hold = holds([*self.accepted, *self.untried[0]])
            group = self.untried.popleft()
            if does_hold:
                self.accepted += group
            elif len(group) > 1:
                self.untried += (group[: len(group) // 2], group[len(group) // 2 :])
            else:
                self.untried += filter(None, [smaller(group[0])])

    @property
    def left(self) -> list[T]:
        return [change for group in self.untried for change in group]
