"""Applies a rule to a call on `DTensor`s, from this rank's shards and with no collective."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from badbatch.batch.nested import map_tensors
from badbatch.guards.table import BadArgument, Rule
from badbatch.integrations import sharding


def bad_shard(rule: Rule, arguments: Sequence[Any]) -> BadArgument | None:
    """Checks the local indices against the whole sizes. Values of other types are left alone.

    Where the indexed dimension is itself sharded, PyTorch may mask a bad index, so it is in doubt.
    """
    with contextlib.suppress(RuntimeError, IndexError):  # the shards' shapes need not fit together
        found = rule.check(*map_tensors(_with_whole_size, arguments))
        if found and found.tensor is not None and not found.tensor.is_floating_point():
            own = rule.check(*map_tensors(sharding.local, arguments))
            is_certain = own is not None and own.valid == found.valid
            return replace(found, repaired=None, doubtful=found.doubtful or not is_certain)
    return None


def _with_whole_size(tensor: torch.Tensor) -> torch.Tensor:
    own = sharding.local(tensor)
    is_part = own.is_floating_point() and own.shape != tensor.shape
    return own.new_ones(()).expand(tensor.shape) if is_part else own
