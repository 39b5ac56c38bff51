"""Runs the rules on the operators that a block of code calls."""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from badbatch.guards import faults
from badbatch.guards.table import BadArgument, Rule
from badbatch.guards.violation import Violation
from badbatch.hooks import internals
from badbatch.hooks.internals import Operator
from badbatch.sites import Site, site_of, stack

MAX_NODES = 100_000  # forward sites kept for backward; a long run must not grow without bound
MAX_REPAIRS = 8  # one call may break several preconditions


@dataclass(frozen=True)
class Call:
    operator: Operator
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        return str(self.operator.overloadpacket)

    def named(self) -> dict[str, Any]:
        """Every argument by its name in the schema, defaults included."""
        names, defaults = _signature(self.operator)
        return {**defaults, **dict(zip(names, self.args, strict=False)), **self.kwargs}

    def replacing(self, old: torch.Tensor, new: torch.Tensor) -> "Call":
        def swap(value: Any) -> Any:
            return (
                [*map(swap, value)] if isinstance(value, list) else new if value is old else value
            )

        kwargs = {name: swap(value) for name, value in self.kwargs.items()}
        return Call(self.operator, tuple(map(swap, self.args)), kwargs)


Handler = Callable[[Violation, BadArgument, Call], bool]
"""Raises to stop the call, or says whether to repair it before it runs.

Whatever it raises reaches the caller of the operator.
"""


@dataclass
class Watch:
    rules: Iterable[Rule]
    handler: Handler
    modules: Mapping[int, str] | None = None  # None: name them from the outermost one running
    thread: int = field(default_factory=threading.get_ident)
    _nodes: OrderedDict[int, Site] = field(default_factory=OrderedDict)
    _has_warned: bool = False

    def __post_init__(self) -> None:
        self._names: WeakKeyDictionary[torch.nn.Module, dict[int, str]] = WeakKeyDictionary()
        self._rules: dict[Operator, list[tuple[Rule, tuple[str, ...]]]] = {}
        for rule in self.rules:
            for operator, parameters in _operators(rule):
                self._rules.setdefault(operator, []).append((rule, parameters))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        _ACTIVE.append(self)
        try:
            with internals.intercepting():
                yield
        finally:
            _ACTIVE[:] = [watch for watch in _ACTIVE if watch is not self]

    def site(self) -> Site:
        """In backward, the site of the forward operator that made the running node."""
        node = internals.running_node()
        if node is not None and node in self._nodes:
            return self._nodes[node]
        return site_of(stack(), self._running_modules() if self.modules is None else self.modules)

    def remember_site(self) -> None:
        """Call after a forward operator, to name it should its backward fail."""
        node = internals.latest_node()
        if node not in self._nodes and internals.running_node() is None:
            self._nodes[node] = self.site()
            if len(self._nodes) > MAX_NODES:
                self._nodes.popitem(last=False)

    def run(self, call: Call) -> Any:
        """Checks the call and runs it. A fault in our own code costs a check, never the call."""
        call, fault = self._checked(call)
        result = call.operator(*call.args, **call.kwargs)
        # A rule may fail on malformed arguments. The operator has refused those by now, in its own
        # words, so a fault that is left is ours.
        if fault:
            self._warn_once(call, fault)
        try:
            if any(tensor.requires_grad for tensor in tensors_in([result])):
                self.remember_site()
        except Exception as error:
            self._warn_once(call, faults.describe(error))
        return result

    def _checked(self, call: Call) -> tuple[Call, str | None]:
        """Returns the call with the handler's repairs, and the error of a check that failed."""
        fault = None
        for rule, parameters in self._rules.get(call.operator, ()):
            for _ in range(MAX_REPAIRS):
                try:
                    found = _breach(rule, parameters, call)
                    if found is None:
                        break
                    violation = self._violation(rule, found, call)
                except Exception as error:
                    if faults.is_dead_context(error):
                        raise
                    fault = faults.describe(error)
                    break
                repair = self.handler(violation, found, call)
                if not repair or found.tensor is None or found.repaired is None:
                    break
                call = call.replacing(found.tensor, found.repaired)
        return call, fault

    def _warn_once(self, call: Call, fault: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            faults.warn_without_raising(
                f"badbatch could not check a call of {call.name}, and let it run ({fault}). "
                "It goes on checking, and will not warn of this again."
            )

    def _running_modules(self) -> Mapping[int, str]:
        frames = (frame for frame, _ in stack() if frame.f_code.co_name == "forward")
        selves = (frame.f_locals.get("self") for frame in frames)
        running = [each for each in selves if isinstance(each, torch.nn.Module)]
        if not running:
            return {}
        root = running[-1]
        if root not in self._names:
            self._names[root] = {id(module): name for name, module in root.named_modules()}
        return self._names[root]

    def _violation(self, rule: Rule, found: BadArgument, call: Call) -> Violation:
        name, value, coordinates, count = found.name, found.value, None, 1
        if found.tensor is not None and found.bad is not None:
            with internals.unobserved(), internals.untransformed():
                coordinates = tuple(found.bad.nonzero()[0].tolist())
                value, count = found.tensor[coordinates].item(), int(found.bad.sum())
            holders = (
                key
                for key, argument in call.named().items()
                if any(tensor is found.tensor for tensor in tensors_in([argument]))
            )
            name = name or next(holders, "input").replace("self", "input")
        site, text = self.site(), found.cuda_text or next(iter(rule.cuda_texts), "")
        return Violation(
            found.kind,
            call.name,
            site.module,
            site.line,
            name,
            value,
            coordinates,
            found.valid,
            count,
            text,
            rule.until,
            rule.doubtful or found.doubtful,
        )


_ACTIVE: list[Watch] = []


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _kernel(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    watch = _serving()
    with internals.not_intercepting():
        if watch is None or torch.jit.is_tracing():  # a trace would record our checks
            return operator(*args, **kwargs)
        return watch.run(Call(operator, args, kwargs))


def _serving() -> Watch | None:
    """Backward on CUDA runs in threads of its own, which serve the latest watch."""
    thread, latest_first = threading.get_ident(), _ACTIVE[::-1]
    own = (watch for watch in latest_first if watch.thread == thread)
    return next(own, None) or next(iter(latest_first), None)


def _breach(rule: Rule, parameters: tuple[str, ...], call: Call) -> BadArgument | None:
    named = call.named()
    arguments = [named[name] for name in parameters]
    if not all(map(_readable, tensors_in(arguments))):
        return None
    with internals.unobserved(), internals.untransformed():
        return rule.check(*arguments)


def _readable(tensor: torch.Tensor) -> bool:
    """Reading a value waits for the device, which the capture of a CUDA graph forbids."""
    return internals.has_values(tensor) and not (
        tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    )


@functools.cache
def _operators(rule: Rule) -> list[tuple[Operator, tuple[str, ...]]]:
    """The overloads that take what the rule reads. From now on their calls come to `_kernel`."""
    names = [*rule.operators, *(f"{name}_" for name in rule.operators if "." not in name)]
    operators = (operator for name in names for operator in internals.overloads(name))
    parameters = rule.parameters
    return [
        (_intercepted(op), parameters) for op in operators if {*parameters} <= {*_signature(op)[0]}
    ]


@functools.cache
def _intercepted(operator: Operator) -> Operator:
    internals.intercept(operator, functools.partial(_kernel, operator))
    return operator


@functools.cache
def _signature(operator: Operator) -> tuple[tuple[str, ...], dict[str, Any]]:
    arguments = internals.schema(operator).arguments
    return tuple(each.name for each in arguments), {x.name: x.default_value for x in arguments}
