"""`badbatch.capture`: writes a bundle when a step of the user's own loop fails."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

from torch import nn

from badbatch.contract.bad_steps import Handling
from badbatch.contract.urls import refuse_url
from badbatch.live import host_copies
from badbatch.live.capturing.session import Session
from badbatch.live.monitor import Mode

P = ParamSpec("P")
R = TypeVar("R")


class capture:
    """Writes the failing step of `model` to `out`/bundle.pt, and lets the error through.

    Use it as `with capture(model):` around a loop or a trainer's `fit`, or as `@capture(model)`
    on a step function. Without a model, it follows every outermost module. Afterwards, `path` is
    the bundle, or None. If an update spoiled the weights, the bundle is the step that did.

    `bad_steps` and `max_skips` are as for `badbatch run`. With "stop" or "skip", rules are checked.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        out: str | os.PathLike[str] = "badbatch-out",
        *,
        bad_steps: Literal["report", "stop", "skip"] | None = None,
        max_skips: int = Handling.max_skips,
    ) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(
                f"capture takes a torch.nn.Module, not a {type(model).__name__}. "
                "On a function, write `@badbatch.capture(model)` or `@badbatch.capture()`."
            )
        refuse_url(out)
        self.path: Path | None = None
        self._is_decorator = False
        self._out = Path(out).absolute()
        self._handling = None if bad_steps is None else Handling(bad_steps, max_skips)
        mode = Mode.WATCH if bad_steps in (None, "report") else Mode.GUARD
        self._own = None if Session.of_run else Session(model, self._out, mode)
        self._blocks: list[contextlib.ExitStack] = []

    @property
    def _session(self) -> Session:
        session = self._own or (Session.of_run and Session.of_run())
        assert session
        return session

    def __enter__(self) -> "capture":
        session, block = self._session, contextlib.ExitStack()
        if self._own and not self._blocks:
            block.enter_context(session.active())
        block.callback(setattr, session, "handling", session.handling)
        session.handling = self._handling or session.handling
        self._blocks.append(block)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is None:
                host_copies.wait_for_device()  # the last step's error must not come after the block
                self._session.end_block()
        except (RuntimeError, FloatingPointError) as late:
            error = late
            raise
        finally:
            self._blocks.pop().close()
            written = self._session.first_bad.written
            if self._own and not self._is_decorator:
                written = written or next(iter(self._session.logbook.skipped()), None)
            if isinstance(error, Exception):
                written = self._session.write_failure(error, self._out)
            self.path = written.path if written else self.path
            self._session.recorder.enclosing = None

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        self._is_decorator = True

        @functools.wraps(function)
        def captured(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                given: tuple[Any, ...] = args
                is_step = len(given) == 2 and not kwargs and isinstance(given[0], nn.Module)
                if is_step and self._session.monitor.is_here:
                    self._session.recorder.enter_function(function, *given)
                return function(*args, **kwargs)

        return captured
