"""Writes a cell as the expression that a user would type to read it from the batch as given."""

from torch.nn.utils.rnn import PackedSequence

from badbatch.batch.cut import Cell
from badbatch.batch.layout import Layout
from badbatch.batch.rows import row_of
from badbatch.batch.tree import Node
from badbatch.integrations.pandas import is_frame, is_indexed_by_position


def cell_text(layout: Layout, cell: Cell) -> str:
    """Returns how to index a cell in the batch as given, with its row if the index is flat."""
    path, at = cell
    leaf = layout.nodes[path]
    if not at:
        return path
    if leaf.is_set:
        return f"sorted({path}){list(at)}"
    if leaf.within and isinstance(layout.nodes[leaf.within[-1][0]].value, PackedSequence):
        return _packed_text(layout.nodes[leaf.within[-1][0]], leaf.within[-1][1], at)
    parent = layout.parent_of(leaf)
    if parent and is_frame(parent.value) and not is_indexed_by_position(parent.value):
        path += ".iloc"
    return f"{path}{list(at)}{_flat_context(layout, cell)}"


def _packed_text(node: Node, row: int, at: tuple[int, ...]) -> str:
    """A `PackedSequence` stores step 0 of every row, then step 1, with the longest row first."""
    packed, step = node.value, at[0]
    rank = row if packed.unsorted_indices is None else int(packed.unsorted_indices[row])
    index = int(packed.batch_sizes[:step].sum()) + rank
    return f"{node.path}.data{[index, *at[1:]]} (step {step} of row {row})"


def _flat_context(layout: Layout, cell: Cell) -> str:
    """Says which row an index into a flat tensor falls in, and where in that row."""
    row, flat = row_of(layout, cell), layout.axis_at((cell[0], 0))
    dividing = [x for x in layout.segments if (x.flat, x.rows) == (flat, layout.batch_axis)]
    if row is None or not dividing:
        return ""
    segments, item = dividing[0], cell[1][0]
    dim = layout.owners[segments.dependent.path, 0][1]
    if dim.blocks == 1:
        before = segments.bounds.clip(max=item)
        count = (before[1:] - before[:-1])[segments.run_rows == row].sum()
        return f" (item {count} of row {row})"
    run = segments.run_of(item)
    block, keys = run // dim.axis_size, segments.dependent.keys
    feature = repr(layout.nodes[keys].value[block]) if keys else block
    return f" (item {item - segments.bounds[run]} of row {row} of feature {feature})"
