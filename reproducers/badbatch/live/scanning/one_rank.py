"""Keeps a script that would start several ranks in its own process, as one that gets all data."""

import inspect
from collections.abc import Callable
from typing import Any

from badbatch.integrations.offers import offered
from badbatch.processes.patching import around
from badbatch.processes.when_imported import ImportHooks

_ARGUMENTS = {
    "torch.distributed:init_process_group": {"world_size": 1, "rank": 0},
    "torch.utils.data.distributed:DistributedSampler.__init__": {"num_replicas": 1, "rank": 0},
}
_SPAWNERS = ("spawn", "start_processes")


def keep_to_one_rank(hooks: ImportHooks) -> None:
    for path, values in (*_ARGUMENTS.items(), *offered("AS_ONE_RANK")):
        hooks.wrap(path, around(_replacing(values)))
    for name in _SPAWNERS:
        hooks.wrap(f"torch.multiprocessing:{name}", lambda _: _in_this_process)


def _replacing(values: dict[str, Any]) -> Callable[..., Any]:
    """Returns a hook that changes those of these arguments which the caller has given."""

    def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        names = [*inspect.signature(function).parameters]
        positional = (values.get(name, x) for name, x in zip(names, args, strict=False))
        named = {name: values.get(name, x) for name, x in kwargs.items()}
        return function(*positional, *args[len(names) :], **named)

    return call


def _in_this_process(
    fn: Callable[..., Any],
    args: tuple[Any, ...] = (),
    nprocs: int = 1,
    join: bool = True,
    *_: Any,
    **__: Any,
) -> Any:
    fn(0, *args)
    return None if join else _Joined()


class _Joined:
    def join(self, *_: Any, **__: Any) -> bool:
        return True
