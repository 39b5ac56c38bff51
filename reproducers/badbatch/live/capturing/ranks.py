"""Answers what capture must know of a run with several ranks."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from multiprocessing.process import BaseProcess

import torch
from torch import distributed, nn

from badbatch.integrations import deepspeed, sharding

_PEER_IS_GONE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|remote process exited|ncclRemoteError"
    r"|Watchdog caught collective operation timeout|NCCL communicator was aborted"
    r"|Timed out waiting \d+ms for (recv|send)|gloo.*Broken pipe"
)

_as_child: str | None = None


def count_as_rank(child: BaseProcess) -> None:
    """Numbers a process of `multiprocessing`, so that it shares one folder with its siblings."""
    global _as_child
    _as_child = str(child._identity[-1] - 1)


def rank() -> str | None:
    """Returns this process's rank, or None if there is only one."""
    own, ranks = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "1")
    if _has_group():
        own, ranks = str(distributed.get_rank()), str(distributed.get_world_size())
    return _as_child if ranks == "1" else own


def only_lost_its_peer(error: BaseException) -> bool:
    is_of_torch = isinstance(error, RuntimeError)
    return is_of_torch and rank() is not None and bool(_PEER_IS_GONE.search(str(error)))


def trains_in_lockstep(module: nn.Module) -> bool:
    """Returns whether every rank calls this model and its backward pass, as under DDP and FSDP."""
    if not has_peers() or "torch.distributed.pipelining" in sys.modules:
        return False
    if deepspeed.is_engine(module):  # it keeps the gradients and the updates to itself
        return False
    wrappers = [x for x in module.modules() if isinstance(x, nn.parallel.DistributedDataParallel)]
    for wrapper in wrappers:
        if (
            wrapper._join_config.enable
            or wrapper.process_group.size() < distributed.get_world_size()
        ):
            return False
    return bool(wrappers) or sharding.needs_other_ranks(module)


def has_peers() -> bool:
    return _has_group() and distributed.get_world_size() > 1


def on_any_rank(is_so: bool) -> bool:
    """Returns whether it is so on any rank. Every rank must call this at the same point."""
    device = "cuda" if "nccl" in distributed.get_backend() and torch.cuda.is_available() else "cpu"
    flag = torch.full((), int(is_so), dtype=torch.int32, device=device)
    distributed.all_reduce(flag, distributed.ReduceOp.MAX)
    return bool(flag)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Hides the process group, as a replay would, so that a rerun cannot wait for other ranks."""
    if not _has_group():
        yield
        return
    group, distributed.GroupMember.WORLD = distributed.GroupMember.WORLD, None
    try:
        yield
    finally:
        distributed.GroupMember.WORLD = group


def _has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()
