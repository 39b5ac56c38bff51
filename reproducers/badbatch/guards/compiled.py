"""Checks the ids and labels that go into a compiled graph, whose fused kernels no rule can see.

The limits are read from the traced graph, so nothing runs twice. They only raise a suspicion: the
graph then runs eagerly, where the rules decide.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional as F

from badbatch.guards.table import IGNORED, extremes
from badbatch.hooks import internals, operators

if TYPE_CHECKING:
    from torch.fx import Graph, Node

# These give some of their first argument's values, and no others.
_MOVES = {
    *("getitem", "view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "expand"),
    *("transpose", "permute", "t", "contiguous", "clone", "detach", "to", "cuda", "long", "int"),
}
_LOSSES = (F.cross_entropy, F.nll_loss)


@dataclass(frozen=True)
class InputLimit:
    position: int  # among the graph's inputs
    count: int  # of the rows or the classes
    ignored: int | None = None


def limits_of(graph: "Graph") -> list[InputLimit]:
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    found = (
        InputLimit(inputs.index(source), count, ignored)
        for node in graph.nodes
        for index, count, ignored in _indexed_by(node)
        if type(count) is int and (source := _input_behind(index, ignored))
    )
    return [*dict.fromkeys(found)]


def exceeded(limits: Sequence[InputLimit], inputs: Sequence[Any]) -> list[InputLimit]:
    """Returns the limits that these inputs break, after one wait for the device."""
    limits = [each for each in limits if _holds_integers(inputs[each.position])]
    if not limits or internals.is_recording_graph():
        return []
    with operators.paused():
        ends = [_extremes(inputs[each.position], each.ignored) for each in limits]
        read = torch.stack([each.to(ends[0].device, torch.long) for each in ends]).tolist()
    return [x for x, (low, high) in zip(limits, read, strict=True) if low < 0 or high >= x.count]


def _indexed_by(node: "Node") -> Iterator[tuple[Any, Any, int | None]]:
    """Yields the node's index argument, the size that it indexes, and a value that is exempt."""

    def argument(position: int, name: str, default: Any = None) -> Any:
        return node.args[position] if node.args[position:] else node.kwargs.get(name, default)

    if node.target is F.embedding and (table := _shape(argument(1, "weight"))):
        yield argument(0, "input"), table[0], None
    elif node.target in _LOSSES and (scores := _shape(argument(0, "input"))):
        ignored = argument(4, "ignore_index", IGNORED)
        if type(ignored) is int:
            yield argument(1, "target"), scores[min(1, len(scores) - 1)], ignored
    elif node.target is F.one_hot and (classes := argument(1, "num_classes", -1)) != -1:
        yield argument(0, "input"), classes, None


def _input_behind(node: Any, ignored: int | None) -> "Node | None":
    while (kind := getattr(node, "op", None)) in ("call_function", "call_method"):
        name = getattr(node.target, "__name__", node.target)
        # A language model shifts its labels by padding them with the one that is ignored.
        pads = name == "pad" and node.kwargs.get("value", (*node.args, None)[-2]) == ignored
        node = node.args[0] if node.args and (name in _MOVES or pads) else None
    return node if kind == "placeholder" else None


def _shape(node: Any) -> tuple[Any, ...]:
    return tuple(getattr(getattr(node, "meta", {}).get("example_value"), "shape", ()))


def _holds_integers(value: Any) -> bool:
    is_tensor = type(value) is torch.Tensor and internals.has_values(value)
    return is_tensor and value.numel() > 0 and value.dtype in (torch.int64, torch.int32)


def _extremes(values: torch.Tensor, ignored: int | None) -> torch.Tensor:
    return extremes(values, None if ignored is None else values != ignored)
