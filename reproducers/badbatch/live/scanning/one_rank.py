"""Keeps a script that would start several ranks in its own process, as one that gets all data."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset

from badbatch.integrations.offers import offered
from badbatch.live.scanning.ledger import Ledger
from badbatch.processes.patching import around
from badbatch.processes.when_imported import ImportHooks

_MAY_BE_A_SHARE = (
    "The script ran as the first of its ranks, and has no DistributedSampler, so it may have read "
    "only that rank's share of the data. Scan it with one rank."
)


@dataclass
class OneRank:
    ledger: Ledger
    _has_sampler: bool = False
    _trainers: set[object] = field(default_factory=set)  # the functions that have run here

    def keep_to_it(self, hooks: ImportHooks) -> None:
        for path, values in offered("AS_ONE_RANK"):
            hooks.wrap(path, around(functools.partial(_call_with, values)))
        for name in ("spawn", "start_processes"):
            hooks.wrap(f"torch.multiprocessing:{name}", lambda _: self._spawn)
        hooks.wrap("multiprocessing.process:BaseProcess.start", around(self._start))
        hooks.wrap("torch.distributed:init_process_group", around(self._join_group))
        sampler = "torch.utils.data.distributed:DistributedSampler.__init__"
        hooks.wrap(sampler, around(self._make_sampler))

    def _spawn(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...] = (),
        nprocs: int = 1,
        join: bool = True,
        *_: Any,
        **__: Any,
    ) -> Any:
        self._expect(nprocs)
        fn(0, *args)
        return None if join else _Joined()

    def _start(self, start: Callable[[BaseProcess], None], process: Any) -> None:
        """Of the processes that are given a model and its data, the first runs in this one."""
        given = [type(x) for x in (*process._args, *process._kwargs.values())]
        kinds = (nn.Module, (Dataset, DataLoader))
        if not all(any(issubclass(x, kind) for x in given) for kind in kinds):
            start(process)
            return
        process._popen = _Joined()
        if process._target in self._trainers:
            self._expect(ranks=2)
        else:
            self._trainers.add(process._target)
            process.run()

    def _join_group(self, join: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._expect(inspect.signature(join).bind(*args, **kwargs).arguments.get("world_size", 1))
        return _call_with({"world_size": 1, "rank": 0}, join, *args, **kwargs)

    def _make_sampler(self, make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._has_sampler = True
        self.ledger.gaps.pop(_MAY_BE_A_SHARE, None)
        return _call_with({"num_replicas": 1, "rank": 0}, make, *args, **kwargs)

    def _expect(self, ranks: int) -> None:
        """Notes that a script which counts on several ranks may divide the data by itself."""
        if ranks > 1 and not self._has_sampler:
            self.ledger.gaps[_MAY_BE_A_SHARE] = None


def _call_with(
    values: dict[str, Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls the function, with `values` in place of those arguments which the caller has given."""
    names = [*inspect.signature(function).parameters]
    positional = (values.get(name, x) for name, x in zip(names, args, strict=False))
    named = {name: values.get(name, x) for name, x in kwargs.items()}
    return function(*positional, *args[len(names) :], **named)


class _Joined:
    """Stands for processes that have ended well."""

    def poll(self, *_: Any) -> int:
        return 0

    wait = terminate = kill = close = poll

    def join(self, *_: Any, **__: Any) -> bool:
        return True
