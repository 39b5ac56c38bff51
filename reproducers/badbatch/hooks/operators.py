"""Sends the calls of chosen operators to Python, through dispatch keys that torch never sets.

Only an operator with a kernel under such a key reaches Python. All others fall through in C++,
where a dispatch mode would slow every one. The keys lie above autograd, so they see composites such
as `one_hot`, in inference mode too.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from operator import or_
from typing import Any, cast

import torch

from badbatch.batch.nested import map_tensors
from badbatch.contract.errors import BadbatchError
from badbatch.hooks import internals
from badbatch.hooks.internals import Operator

# Torch dispatches to them in this order, so a listener has heard a call that is then refused.
_LISTEN, _INTERCEPT = "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"
_OF_MODES = (
    *("Python", "PythonTLSSnapshot", "PreDispatch"),
    *("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"),
)


@dataclass(frozen=True)
class Call:
    """One call of an operator."""

    operator: Operator
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        return str(self.operator.overloadpacket)

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    def named(self) -> dict[str, Any]:
        """Returns every argument by its name in the schema, defaults included."""
        names, defaults = internals.signature(self.operator)
        return {**defaults, **dict(zip(names, self.args, strict=False)), **self.kwargs}

    def replacing(self, old: torch.Tensor, new: torch.Tensor) -> "Call":
        arguments = (self.args, dict(self.kwargs))
        args, kwargs = map_tensors(lambda x: new if x is old else x, arguments)
        return replace(self, args=args, kwargs=kwargs)


Handler = Callable[[Call], Any]


def intercepting(operators: Iterable[Operator], handler: Handler) -> AbstractContextManager[None]:
    """Has `handler` run these operators, for this thread and its backward passes.

    Where blocks are nested, the innermost handler alone gets the call.
    """
    return _key(_INTERCEPT).subscribed(operators, handler)


def intercept_too(operators: Iterable[Operator]) -> None:
    """Adds to the operators of the blocks that are intercepting now."""
    _key(_INTERCEPT).serve(operators)


def listening(operators: Iterable[Operator], listener: Handler) -> AbstractContextManager[None]:
    """Tells `listener` of each call of these operators before it runs.

    It may return a function, which gets the result if the operator returns.
    """
    return _key(_LISTEN).subscribed(operators, listener)


def in_this_thread_too() -> AbstractContextManager[Any]:
    """Sends a new thread's calls to the handlers and the listeners of the others."""
    keys = contextlib.ExitStack()
    for name in (_LISTEN, _INTERCEPT):
        keys.enter_context(torch._C._IncludeDispatchKeyGuard(_key(name).key))
    return keys


def paused() -> AbstractContextManager[Any]:
    """Hides a block from every handler and listener."""
    return torch._C._ExcludeDispatchKeyGuard(_both_keys())


def hidden() -> AbstractContextManager[Any]:
    """As `paused`, and hides it from dispatch modes, `vmap` and `grad` too."""
    return torch._C._ExcludeDispatchKeyGuard(_watching_keys())


def unheard() -> AbstractContextManager[Any]:
    """Hides a block from every listener."""
    return torch._C._ExcludeDispatchKeyGuard(_key(_LISTEN).as_set)


def intercepting_again() -> AbstractContextManager[Any]:
    """Undoes the exclusion of all higher keys that torch applies inside a dispatch mode."""
    return torch._C._SetExcludeDispatchKeyGuard(_key(_INTERCEPT).key, False)


class _Key:
    """One dispatch key, with the operators that have a kernel under it and who gets their calls."""

    def __init__(self, name: str, serve: Callable[["_Key", Call], Any]) -> None:
        self.name, self._serve = name, serve
        self.key = cast("torch._C.DispatchKey", torch._C._parse_dispatch_key(name))
        self.as_set = torch._C.DispatchKeySet(self.key)
        self.subscribers: list[tuple[int, Handler]] = []  # each with its thread
        self._operators: set[Operator] = set()
        self._kernels: dict[str, torch.library.Library] = {}  # they die with their library
        self._fallback = torch.library.Library("_", "IMPL")
        self._fallback.fallback(torch.library.fallthrough_kernel, name)
        # `torch.cond`, `flex_attention` and the other higher-order operators dispatch in Python,
        # where that fallback does not reach. Each has its own set of keys to skip.
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(self.key)
        for operator in torch._ops._higher_order_ops.values():
            operator.fallthrough(self.key)
        self._hidden_kernel = internals.hidden_from_compiler(self._kernel)

    def serve(self, operators: Iterable[Operator]) -> None:
        for operator in set(operators) - self._operators:
            self._operators.add(operator)
            if (space := operator.namespace) not in self._kernels:
                self._kernels[space] = torch.library.Library(space, "IMPL")
            self._kernels[space].impl(
                operator, functools.partial(self._hidden_kernel, operator), self.name
            )

    @contextlib.contextmanager
    def subscribed(self, operators: Iterable[Operator], handler: Handler) -> Iterator[None]:
        self.serve(operators)
        subscriber = threading.get_ident(), handler
        self.subscribers.append(subscriber)
        try:
            with torch._C._IncludeDispatchKeyGuard(self.key):
                yield
        finally:
            self.subscribers = [each for each in self.subscribers if each is not subscriber]

    def _kernel(self, operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
        return self._serve(self, Call(operator, args, kwargs))


def _intercept(key: _Key, call: Call) -> Any:
    # Backward on CUDA runs in threads of its own, whose calls go to the latest handler.
    thread = threading.get_ident()
    own = [each for each in key.subscribers if each[0] == thread] or key.subscribers
    with paused():
        # A trace would record the handler's own operators.
        return own[-1][1](call) if own and not torch.jit.is_tracing() else call.run()


def _listen(key: _Key, call: Call) -> Any:
    with paused():
        endings = [listener(call) for _, listener in key.subscribers]
    with unheard():  # a handler still gets this call, and those inside a composite
        result = call.run()
    for ending in filter(None, endings):
        ending(result)
    return result


@functools.cache
def _key(name: str) -> _Key:
    try:
        return _Key(name, _listen if name == _LISTEN else _intercept)
    except (AttributeError, RuntimeError, TypeError) as error:
        raise BadbatchError(
            "unsupported_torch",
            f"badbatch cannot hook into the dispatcher of torch {torch.__version__}: {error}",
            "Upgrade badbatch, or use a release of torch that its README names.",
        ) from error


@functools.cache
def _both_keys() -> Any:
    return _key(_LISTEN).as_set | _key(_INTERCEPT).as_set


@functools.cache
def _watching_keys() -> Any:
    keys = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, x)) for x in _OF_MODES)
    return functools.reduce(or_, keys, _both_keys())
