"""Names the samples of the data set whose rows hold the offending values."""

from collections.abc import Sequence

from badbatch.batch.cut import Cell
from badbatch.batch.layout import Layout
from badbatch.batch.rows import row_of
from badbatch.bundle.record import Culprit, Samples
from badbatch.contract.report import Sample
from badbatch.contract.sample_names import sample_name
from badbatch.engine.diagnosis.claims import BadValues, Claim
from badbatch.engine.diagnosis.facts import Facts

CONTEXT = 8  # tokens on each side of a bad one


def samples(
    captured: Samples | None, layout: Layout, cells: Sequence[Cell], rows: Sequence[int]
) -> list[Sample]:
    """Names only what lies in leaves that the loader made. `rows` are along the batch axis."""
    if captured is None or any(path not in captured.places for path, _ in cells):
        return []
    found: dict[int | None, Cell | None] = {}
    for cell in cells:
        found.setdefault(_row_of(cell, captured, layout), cell)
    if has_rows_of(captured, layout):
        found = dict.fromkeys(rows) | found
    return [
        Sample(index=each.index, row=row, keys=dict(each.keys), text=_text(cell, captured, layout))
        for row, each in enumerate(captured.rows)
        if each and row in found and (each.index is not None or each.keys)
        for cell in [found[row]]
    ]


def is_behind(culprit: Culprit | None, facts: Facts, claim: Claim | None) -> bool:
    """Returns whether the claim is about the refused value that capture has followed."""
    if not (culprit and isinstance(claim, BadValues) and claim.verbatim):
        return False
    return bool(facts.value_at(claim.cells[0]) == culprit.value)


def with_culprit(named: list[Sample], culprit: Culprit, row: int) -> list[Sample]:
    """Adds what capture found of the record that holds the first bad value."""
    if named and culprit.index not in (None, named[0].index):
        return named
    first = named[0] if named else Sample(index=culprit.index, row=row)
    source = dict(culprit.source) if culprit.source else None
    found = {"keys": {**culprit.keys, **first.keys}, "source": source, "made_by": culprit.made_by}
    return [first.model_copy(update=found), *named[1:]]


def has_rows_of(captured: Samples, layout: Layout) -> bool:
    """Returns whether the rows that the search found are those of the loader."""
    if layout.batch_axis is None:
        return len(captured.rows) == 1
    axes = {layout.axis_at(x) if x else layout.batch_axis for x in captured.places.values()}
    return layout.batch_axis in axes and layout.axes[layout.batch_axis].size == len(captured.rows)


def led_by(cause: str, named: Sequence[Sample], is_stream: bool) -> str:
    """Puts the sample before the cause, and the number of the others that are at fault."""
    if not named:
        return cause
    more = f" and {len(named) - 1} more" if named[1:] else ""
    name = sample_name(named[0].index, named[0].keys, is_stream, named[0].source)
    return f"{name}{more}: {cause}"


def _row_of(cell: Cell, captured: Samples, layout: Layout) -> int | None:
    path, at = cell
    if (place := captured.places[path]) is None:
        return row_of(layout, cell) if has_rows_of(captured, layout) else None
    return at[place[1]] if place[0] == path else dict(layout.nodes[path].within).get(place[0])


def _text(cell: Cell | None, captured: Samples, layout: Layout) -> str | None:
    """Returns the text around a bad token, or around the token that a bad label belongs to."""
    node = layout.nodes.get(captured.tokens or "")
    if not (cell and node and len(node.shape) == 2 and layout.nodes[cell[0]].shape == node.shape):
        return None
    if captured.places.get(node.path) != (node.path, 0) or (ids := node.numbers()) is None:
        return None
    row, at = cell[1]
    first = max(0, at - CONTEXT)
    texts = [captured.pieces.get(str(x), f" <{x}>") for x in ids[row, first : at + CONTEXT + 1]]
    bad = texts[at - first]
    texts[at - first] = f"{bad[: len(bad) - len(bad.lstrip())]}[[{bad.strip()}]]"
    return "".join(texts).strip()
