"""Follows single values of the batch through views, copies and elementwise operators.

Each value of the batch has a number. A *recipe* says how to lay those numbers out as a storage's
values are laid out, by running the same copies on them. Nothing runs until a value offends.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from badbatch.batch.nested import map_tensors, tensors_in
from badbatch.batch.tree import Node
from badbatch.hooks.operators import Call

Recipe = Callable[[], Tensor]
NOWHERE = -1

# These only move the values of their first argument.
_MOVES = {
    *("cat", "stack", "index", "index_select", "gather", "take", "masked_select"),
    *("repeat", "flip", "roll", "_pack_padded_sequence", "reshape", "flatten"),
}
# These give each place of the result from the same place of an argument.
_IN_PLACE_OF = {
    *("clone", "contiguous", "to", "_to_copy"),
    *("masked_fill", "index", "gather", "bucketize"),
}


@dataclass
class Numbering:
    leaves: list[Node] = field(default_factory=list)
    starts: list[int] = field(default_factory=lambda: [0])

    def add(self, leaf: Node) -> Recipe:
        start, shape = self.starts[-1], leaf.value.shape
        self.leaves.append(leaf)
        self.starts.append(start + shape.numel())
        return stored_as(leaf.value, lambda: torch.arange(start, start + shape.numel()).view(shape))

    def locate(self, numbers: Tensor) -> tuple[Node, Tensor] | None:
        """Returns the leaf of the first number, and the coordinates of all numbers in that leaf."""
        if not numbers.numel() or numbers[0] == NOWHERE:
            return None
        which = bisect_right(self.starts, int(numbers[0])) - 1
        leaf, (start, stop) = self.leaves[which], self.starts[which : which + 2]
        marks = torch.zeros(stop - start, dtype=torch.bool)
        marks[numbers[(numbers >= start) & (numbers < stop)] - start] = True
        first = torch.zeros_like(marks).index_fill_(0, numbers[:1] - start, True)
        shape = leaf.value.shape
        return leaf, torch.cat(
            [first.view(shape).nonzero(), (marks & ~first).view(shape).nonzero()]
        )

    def copied(self, numbers: Tensor, values: Tensor) -> dict[str, Tensor]:
        """Marks the places that `numbers` names, in each leaf that has these very values there."""
        found = {}
        for leaf, (start, stop) in zip(self.leaves, pairwise(self.starts), strict=True):
            is_its = (numbers >= start) & (numbers < stop)
            places = numbers[is_its] - start
            own = leaf.value.detach().cpu().flatten()[places] if len(places) else None
            if own is not None and torch.equal(own.double(), values[is_its].double()):
                marks = torch.zeros(stop - start, dtype=torch.bool).index_fill_(0, places, True)
                found[leaf.path] = marks.view(leaf.value.shape)
        return found


def viewed_as(tensor: Tensor, recipe: Recipe) -> Recipe:
    """Turns a recipe for a storage into one for this view of it. It does not keep the tensor."""
    view = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda: recipe().as_strided(*view)


def stored_as(tensor: Tensor, numbers: Recipe) -> Recipe:
    """Turns a recipe for this view into one for its whole storage."""
    view = tensor.shape, tensor.stride(), tensor.storage_offset()
    size = tensor.untyped_storage().nbytes() // tensor.element_size()

    def recipe() -> Tensor:
        storage = torch.full((size,), NOWHERE)
        storage.as_strided(*view).copy_(numbers())
        return storage

    return recipe


def recipe_for(
    call: Call, result: Tensor, numbers_of: Callable[[Tensor], Recipe | None]
) -> Recipe | None:
    """Returns the recipe for a call's result, if each of its values is from one of the batch."""
    name = call.name.removeprefix("aten.")
    if name in _MOVES:
        sources = list(tensors_in(call.args[:1]))
        recipes = [numbers_of(source) for source in sources]
        if any(recipes):
            return stored_as(result, _moved(call, [source.shape for source in sources], recipes))
    if name in _IN_PLACE_OF or torch.Tag.pointwise in call.operator.tags:
        same = (each for each in tensors_in(call.args) if each.shape == result.shape)
        if recipe := next(filter(None, map(numbers_of, same)), None):
            return stored_as(result, recipe)
    return None


def _moved(call: Call, shapes: Sequence[torch.Size], recipes: Sequence[Recipe | None]) -> Recipe:
    operator, many, rest = call.operator, not isinstance(call.args[0], Tensor), call.args[1:]

    def recipe() -> Tensor:
        parts = zip(shapes, recipes, strict=True)
        sources = [each() if each else torch.full(shape, NOWHERE) for shape, each in parts]
        on_host = map_tensors(Tensor.cpu, rest)
        return next(tensors_in(operator(sources if many else sources[0], *on_host)))

    return recipe
