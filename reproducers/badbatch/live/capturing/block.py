"""`badbatch.capture`: writes a bundle when a step of the user's own loop fails."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from torch import nn

from badbatch.live import host_copies
from badbatch.live.capturing.session import Session

P = ParamSpec("P")
R = TypeVar("R")


class capture:
    """Writes the failing step of `model` to `out`/bundle.pt, and lets the error through.

    Use it as `with capture(model):` around a loop or a trainer's `fit`, or as `@capture(model)`
    on a step function. Without a model, it follows every outermost module. Afterwards, `path` is
    the bundle, or None. If an update spoiled the weights, the bundle is the step that did.
    """

    def __init__(
        self, model: nn.Module | None = None, out: str | os.PathLike[str] = "badbatch-out"
    ) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(
                f"capture takes a torch.nn.Module, not a {type(model).__name__}. "
                "On a function, write `@badbatch.capture(model)` or `@badbatch.capture()`."
            )
        self.path: Path | None = None
        self._out = Path(out).absolute()
        self._own = None if Session.of_run else Session(model, self._out)
        self._blocks: list[contextlib.AbstractContextManager[None]] = []

    @property
    def _session(self) -> Session:
        session = self._own or (Session.of_run and Session.of_run())
        assert session
        return session

    def __enter__(self) -> "capture":
        is_recording = self._blocks or not self._own
        monitor = self._session.monitor
        self._blocks.append(contextlib.nullcontext() if is_recording else monitor.active())
        self._blocks[-1].__enter__()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is None:
                host_copies.wait_for_device()  # the last step's error must not come after the block
        except RuntimeError as late:
            error = late
            raise
        finally:
            self._blocks.pop().__exit__(None, None, None)
            written = self._session.first_bad.written
            if isinstance(error, Exception):
                written = self._session.write_failure(error, self._out)
            self.path = written.path if written else self.path
            self._session.recorder.enclosing = None

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def captured(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                given: tuple[Any, ...] = args
                is_step = len(given) == 2 and not kwargs and isinstance(given[0], nn.Module)
                if is_step and self._session.monitor.is_here:
                    self._session.recorder.enter_function(function, *given)
                return function(*args, **kwargs)

        return captured
