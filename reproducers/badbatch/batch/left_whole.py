"""Lists the parts of a batch that hold data but could not be cut for lack of understanding."""

import gc
from collections import deque
from collections.abc import Sized
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from badbatch.batch.adapters import SCALARS
from badbatch.batch.cut import Plan
from badbatch.batch.layout import Layout
from badbatch.batch.tree import Node
from badbatch.search.search import Candidate

MOST_IN_AN_OPTION = 8  # a collection with more items than this is taken for data
MAX_VISITS = 2000  # objects looked at inside one leaf


def left_whole(layout: Layout, candidate: Candidate) -> list[str]:
    """Returns the paths of the parts of a cut batch that hold data and were not understood.

    Those are opaque objects with data inside, and sparse, nested and quantized tensors. If no axis
    was found at all, they are also the leaves that have a dimension longer than 1.
    """
    plan = layout.plan(candidate)
    nodes = [node for node in layout.nodes.values() if layout.is_alive(node.path, plan)]
    paths = [node.path for node in nodes if node.adapter is None and _hides_data(node, plan)]
    if not layout.axes:
        long = [node for node in nodes if max(node.shape, default=0) > 1]
        # Beside arrays, strings and short lists are options.
        uncut = [node for node in long if node.is_array] or long
        paths += [node.path for node in uncut]
    return list(dict.fromkeys(paths))


def _hides_data(leaf: Node, plan: Plan) -> bool:
    value = leaf.value
    if isinstance(value, torch.Tensor):
        return not leaf.shape and value.ndim > 0  # sparse, nested or quantized
    if isinstance(value, np.ndarray):
        if value.dtype != object:
            return False
        kept = [list(plan.along(leaf, dim)) for dim in range(value.ndim)]
        items = value[np.ix_(*kept)] if kept else value
        return any(_contains_data(item, most=1) for item in items.flat[:MAX_VISITS])
    return not leaf.shape and _contains_data(value, MOST_IN_AN_OPTION)


def _contains_data(value: Any, most: int) -> bool:
    """Whether an object leads to an array, or to a collection of more than `most` items.

    Code is not data, so a callable such as a module or a tokenizer is not looked into. The
    variables that a function closes over are.
    """
    queue = deque([value])
    seen: set[int] = set()
    while queue and len(seen) < MAX_VISITS:
        each = queue.popleft()
        if id(each) in seen or isinstance(each, (str, bytes, ModuleType, *SCALARS)):
            continue
        seen.add(id(each))
        if isinstance(each, FunctionType):
            queue += each.__closure__ or ()
        elif isinstance(each, torch.Tensor | np.ndarray):
            if each.ndim:
                return True
        elif not callable(each):
            if hasattr(type(each), "__array_interface__") or _count(each) > most:
                return True
            queue += gc.get_referents(each)
    return False


def _count(value: Any) -> int:
    """Returns the number of items in a collection. A dict is taken for settings, and counts 0."""
    try:
        return len(value) if isinstance(value, Sized) and not isinstance(value, dict) else 0
    except Exception:  # `__len__` is the user's code
        return 0
