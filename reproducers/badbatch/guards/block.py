"""The guard for a block of the user's own code."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from badbatch.guards.select import rules_for
from badbatch.guards.table import ILLEGAL_ACCESS, Breach, Rule
from badbatch.guards.violation import Violation
from badbatch.guards.watch import Call, Handler, Watch, tensors_in
from badbatch.sites import is_users, stack


class LimitWarning(RuntimeWarning):
    """A call is too large for its CUDA kernel, though the current device may run it."""


@contextlib.contextmanager
def guard(*, strict: bool = False) -> Iterator[None]:
    """Raises `Violation` before an operator runs on a value that its CUDA kernel refuses.

    A launch or size limit only warns, and the device has the last word: a CPU has no such limit,
    and CUDA survives its refusal. With `strict`, limits raise too.
    """

    def handle(violation: Violation, breach: Breach, call: Call) -> bool:
        if strict or not violation.kind.endswith("_limit") or kills_context(violation, call):
            raise violation
        files = [frame.f_code.co_filename for frame, _ in list(stack())]
        level = next((n for n, file in enumerate(files, 1) if is_users(file)), 1)
        warnings.warn(str(violation), LimitWarning, stacklevel=level)
        return False

    with guarded_by(handle):
        yield


def guarded_by(handler: Handler) -> contextlib.AbstractContextManager[None]:
    return _Block(rules_for(None, None), handler).active()


@contextlib.contextmanager
def listening(listener: Callable[[Call], None], operators: tuple[str, ...]) -> Iterator[None]:
    """Shows `listener` each call of these operators, and of those that a guard checks, first."""
    unguarded = _Block([Rule(operators, _anything, (), None)], lambda *_: False, guards=False)
    # Only the innermost watch serves, so ours must not displace a guard around it.
    guarded = any(block.thread == threading.get_ident() for block in _BLOCKS)
    _LISTENERS.append(listener)
    try:
        with contextlib.nullcontext() if guarded else unguarded.active():
            yield
    finally:
        _LISTENERS.remove(listener)


@dataclass(eq=False)
class _Block(Watch):
    guards: bool = True

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        _BLOCKS.append(self)
        try:
            with super().active():
                yield
        finally:
            _BLOCKS[:] = [block for block in _BLOCKS if block is not self]

    def checked(self, call: Call) -> Call:
        for listener in _LISTENERS:
            listener(call)
        return super().checked(call) if self.guards else call

    def remember_site(self) -> None:
        if self.guards:
            super().remember_site()


_BLOCKS: list[_Block] = []
_LISTENERS: list[Callable[[Call], None]] = []


def _anything() -> None:
    """A precondition that always holds."""


def kills_context(violation: Violation, call: Call) -> bool:
    return violation.cuda_text == ILLEGAL_ACCESS and any(x.is_cuda for x in tensors_in(call.args))
