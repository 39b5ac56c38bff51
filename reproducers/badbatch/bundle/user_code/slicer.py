"""Selects the statements of a script that some names need, so that the rest need not run.

Say the pickle names the class `Net`, whose `forward` reads `SCALE`. The slicer asks for the recipe
of `Net`, and gets its `class` statement. That reads `nn` and `SCALE`, so it asks for those in turn.
Only the recipes differ between its two uses: `SCALE` is either computed again by the statements
that set it (`setup_statements`), or carried with the value that it has now (`live_values`).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from badbatch.bundle.user_code.names import ReadTime
from badbatch.bundle.user_code.parsed_script import Statement


@dataclass(frozen=True)
class Recipe:
    """How a name gets its value in a replay. With no statements, the script does not set it."""

    statements: Sequence[Statement] = ()
    needs: Sequence[str] = ()  # names that must be defined too, though no statement reads them


class Slicer:
    """Follows names to their statements, and statements to the names that they read."""

    def __init__(self, recipe_for: Callable[[str, ReadTime], Recipe]) -> None:
        # Unpickling calls no `__init__`, and what one reads may be the whole data set. So a recipe
        # may leave out a name that is read at "init", unless a factory builds the model.
        self.builds_model = False
        self._recipe_for = recipe_for
        self._selected: dict[str, Sequence[Statement]] = {}
        self._asked: set[tuple[str, ReadTime]] = set()

    @property
    def statements(self) -> list[Statement]:
        """All that have been selected so far."""
        return [each for statements in self._selected.values() for each in statements]

    def select(self, name: str, when: ReadTime = "definition") -> list[Statement]:
        """Selects the statements that `name` needs. Returns those of names not selected before."""
        when = "call" if when == "init" and self.builds_model else when
        if name in self._selected or (name, when) in self._asked:
            return []
        self._asked.add((name, when))
        recipe = self._recipe_for(name, when)
        added = [each for other in recipe.needs for each in self.select(other)]
        if recipe.statements:
            self._selected[name] = recipe.statements
        for statement in recipe.statements:
            added += [each for read in statement.reads for each in self.select(*read)]
            added.append(statement)
        return added
