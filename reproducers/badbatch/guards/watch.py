"""Runs the rules on the operators that a block of code calls."""

import contextlib
import functools
import logging
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch

from badbatch.batch.nested import tensors_in
from badbatch.bundle.wrappers import unwrapped
from badbatch.cuda import error_texts
from badbatch.guards import faults
from badbatch.guards.sharded import bad_shard
from badbatch.guards.table import BadArgument, RangeKey, Rule, leaving_unread
from badbatch.guards.violation import Violation
from badbatch.hooks import functions, internals, operators
from badbatch.hooks.internals import Operator
from badbatch.hooks.operators import Call
from badbatch.hooks.sites import Site, locals_of, site_of, stack
from badbatch.integrations import sharding

log = logging.getLogger(__name__)

MAX_NODES = 100_000  # forward sites kept for backward; a long run must not grow without bound
MAX_REPAIRS = 8  # one call may break several preconditions
# To compare the symbolic size of a fake tensor would add a guard to the compiled graph.
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, bool, int, float, list, type(None)})

Handler = Callable[[Violation, BadArgument, Call], bool]
"""Raises to stop the call, or says whether to repair it before it runs.

Whatever it raises reaches the caller of the operator.
"""


class RangeTaker(Protocol):
    """Is told which range a tensor must lie in, before any of its values is read."""

    def wants(self, call: Call) -> bool: ...

    def take(
        self, unread: BadArgument, describe: Callable[[], Violation], call: Call
    ) -> torch.Tensor | None:
        """Returns safe values for the call to run on, or None to have them checked at once."""


@dataclass(eq=False)
class Watch:
    """Checks each call against `rules` while it is active, and tells `handler` of violations."""

    rules: Iterable[Rule]
    handler: Handler
    modules: Mapping[int, str] | None = None  # None: name them from the outermost one running
    patch: Callable[[Call], Call] | None = None  # changes each call before it is checked
    places_backward: bool = True  # give a violation in backward the site of its forward operator
    overrules: bool = False  # a watch that starts within this one checks nothing
    ranges: RangeTaker | None = None
    _nodes: OrderedDict[int, tuple[Site, str | None]] = field(default_factory=OrderedDict)
    _has_warned: bool = False

    def __post_init__(self) -> None:
        self._names: WeakKeyDictionary[torch.nn.Module, dict[int, str]] = WeakKeyDictionary()
        self._rules: dict[Any, list[tuple[Rule, tuple[str, ...]]]] = {}  # by operator or function
        self._waiting, self._module_count = list(self.rules), 0
        self._add_waiting()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if any(each.overrules for each in _active):
            yield
            return
        ours = [each for each in self._rules if isinstance(each, Operator)]
        _active.append(self)
        try:
            with operators.intercepting(ours, self.run), functions.intercepting(self.run):
                yield
        finally:
            _active.remove(self)

    def add(self, rule: Rule) -> None:
        self._waiting.append(rule)
        self._add_waiting()

    def _add_waiting(self) -> None:
        """A rule for a library's operator has to wait until the script imports that library."""
        waiting, self._waiting, self._module_count = self._waiting, [], len(sys.modules)
        for rule in waiting:
            is_torchs = ":" not in rule.operators[0]
            found = _operators_of_torch(rule) if is_torchs else _operators(rule)
            if not (found or is_torchs):
                self._waiting.append(rule)
            for operator, parameters in found:
                self._rules.setdefault(operator, []).append((rule, parameters))
        if self in _active:
            operators.intercept_too(each for each in self._rules if isinstance(each, Operator))

    def site(self) -> Site:
        """Returns where the running operator was called; in backward, its forward operator."""
        node = internals.running_node()
        if node is not None and node in self._nodes:
            return self._nodes[node][0]
        return site_of(stack(), self._running_modules() if self.modules is None else self.modules)

    def remember_site(self) -> None:
        """Notes where the latest forward operator was called, in case its backward fails."""
        node = internals.latest_node()
        # With `create_graph`, backward makes nodes too. They belong to its forward operator.
        is_forward = internals.running_node() is None
        if node not in self._nodes and (is_forward or torch.is_grad_enabled()):
            self._nodes[node] = self.site(), self.backward_of()
            if len(self._nodes) > MAX_NODES:
                self._nodes.popitem(last=False)

    def backward_of(self) -> str | None:
        """Returns the forward operator that the running backward pass is about, if one runs."""
        node = internals.running_node()
        inherited = self._nodes[node][1] if node is not None and node in self._nodes else None
        return inherited or internals.running_backward()

    def run(self, call: Call) -> Any:
        """Checks the call and runs it. A fault in our own code costs a check, never the call."""
        if self._module_count != len(sys.modules):
            self._add_waiting()
        call, fault = self._checked(self.patch(call) if self.patch else call)
        result = call.run()
        # A rule may fail on malformed arguments. The operator has refused those by now, in its own
        # words, so a fault that is left is ours.
        if fault:
            self._warn_once(call, fault)
        try:
            if self.places_backward and any(x.requires_grad for x in tensors_in(result)):
                self.remember_site()
        except Exception as error:
            self._warn_once(call, faults.describe(error))
        return result

    def _checked(self, call: Call) -> tuple[Call, str | None]:
        """Returns the call with the handler's repairs, and the error of a check that failed."""
        fault = None
        for rule, parameters in self._rules.get(call.operator, ()):
            if not rule.reads_values and _sizes_pass(rule, parameters, call):
                continue
            for repairs in range(MAX_REPAIRS):
                try:
                    if not repairs and self.ranges and self.ranges.wants(call):
                        call, is_settled = self._handed_over(self.ranges, rule, parameters, call)
                        if is_settled:
                            break
                    found = _bad_argument(rule, parameters, call)
                    if found is None:
                        break
                    violation = self._violation(rule, found, call)
                except Exception as error:
                    if error_texts.kills_context(error):
                        raise
                    fault = faults.describe(error)
                    log.debug("the rule %s raised on %s: %s", rule.name, call.name, fault)
                    break
                repair = self.handler(violation, found, call)
                if not repair or found.tensor is None or found.repaired is None:
                    break
                call = call.replacing(found.tensor, found.repaired)
        return call, fault

    def _handed_over(
        self, taker: RangeTaker, rule: Rule, parameters: tuple[str, ...], call: Call
    ) -> tuple[Call, bool]:
        """Returns the call with the taker's safe values, and whether that settles the rule."""
        taken, is_settled = set[RangeKey](), True
        while (found := _bad_argument(rule, parameters, call, taken)) and found.is_unread:
            assert found.tensor is not None
            safe = taker.take(found, functools.partial(self._violation, rule, found, call), call)
            is_settled &= safe is not None
            call = call if safe is None else call.replacing(found.tensor, safe)
            taken.add((id(found.tensor if safe is None else safe), *found.valid))
            if len(taken) > MAX_REPAIRS:  # the rule makes a new tensor each time
                return call, False
        return call, is_settled and found is None

    def _warn_once(self, call: Call, fault: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            faults.warn_without_raising(
                f"badbatch could not check a call of {call.name}, and let it run ({fault}). "
                "It goes on checking, and will not warn of this again."
            )

    def _running_modules(self) -> Mapping[int, str]:
        frames = [frame for frame, _ in stack() if frame.f_code.co_name == "forward"]
        selves = (locals_of(frame).get("self") for frame in reversed(frames))
        if (outermost := next((x for x in selves if isinstance(x, torch.nn.Module)), None)) is None:
            return {}
        root = unwrapped(outermost)  # so that a layer has the name that it has in a replay
        if root not in self._names:
            named = root.named_modules()
            self._names[root] = {id(x): sharding.plain_name(name) for name, x in named}
        return self._names[root]

    def _violation(self, rule: Rule, found: BadArgument, call: Call) -> Violation:
        holders = (
            key.replace("self", "input")
            for key, argument in call.named().items()
            if any(tensor is found.tensor for tensor in tensors_in(argument))
        )
        site, text = self.site(), found.cuda_text or next(iter(rule.cuda_texts), "")
        violation = Violation(
            kind=found.kind,
            op=call.name,
            module=site.module,
            line=site.line,
            argument=found.name or next(holders, "input"),
            value=found.value,
            coordinates=None,
            valid=found.valid,
            count=1,
            cuda_text=text,
            until=rule.until,
            doubtful=rule.doubtful or found.doubtful,
            multiple_of=found.multiple_of,
        )
        return located(violation, found)


_active: list[Watch] = []


def watch_everywhere(rule: Rule) -> None:
    """Adds a new rule to the watches that are running, as that of `badbatch run` is."""
    for watch in _active:
        watch.add(rule)


def located(violation: Violation, found: BadArgument) -> Violation:
    """Adds the first offending value and its place, where single values offend."""
    if found.tensor is None or found.bad is None:
        return violation
    with operators.hidden():
        at = tuple(found.bad.nonzero()[0].tolist())
        value, count = found.tensor[at].item(), int(found.bad.sum())
    return replace(violation, value=value, coordinates=at, count=count)


def _sizes_pass(rule: Rule, parameters: tuple[str, ...], call: Call) -> bool:
    """Passes a healthy call without asking whether its values can be read, which takes longer.

    False only means that `_bad_argument` must decide.
    """
    try:
        arguments = [*map(call.named().__getitem__, parameters)]
        return _PLAIN.issuperset(map(type, arguments)) and rule.check(*arguments) is None
    except Exception:
        return False


def _bad_argument(
    rule: Rule, parameters: tuple[str, ...], call: Call, taken: set[RangeKey] | None = None
) -> BadArgument | None:
    """Runs the rule, unless the values cannot be read. With `taken`, it may leave them unread."""
    named = call.named()
    arguments = [named[name] for name in parameters]
    odd = [x for x in tensors_in(arguments) if not _readable(x)]
    is_sharded = odd and all(sharding.is_sharded(x) and _readable(sharding.local(x)) for x in odd)
    if not (is_sharded or all(rule.takes_sparse and x.is_sparse for x in odd)):
        return None
    with operators.hidden():
        if is_sharded:
            return bad_shard(rule, arguments)
        if taken is None:
            return rule.check(*arguments)
        with leaving_unread(taken):
            return rule.check(*arguments)


def _readable(tensor: torch.Tensor) -> bool:
    """Returns whether values can be read now. The capture of a CUDA graph forbids it."""
    return internals.has_values(tensor) and not (
        tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    )


def _operators(rule: Rule) -> list[tuple[Any, tuple[str, ...]]]:
    """Returns each overload that takes what the rule reads, with the names of those arguments."""
    if function := functions.original(rule.operators[0]):
        return [(function, rule.parameters)]
    overloads = (operator for name in rule.operators for operator in internals.overloads(name))
    names = rule.parameters
    return [(each, names) for each in overloads if {*names} <= {*internals.signature(each)[0]}]


_operators_of_torch = functools.cache(_operators)


@dataclass(frozen=True)
class Breach:
    """A broken rule, with the argument and the call that broke it."""

    violation: Violation
    found: BadArgument
    call: Call


def breach_behind(error: BaseException | None) -> Breach | None:
    """Returns the call behind a `Violation`, from its traceback: the error holds no tensor."""
    for frame, _ in traceback.walk_tb(error.__traceback__) if error else ():
        if frame.f_code is Watch._checked.__code__ and frame.f_locals.get("violation") is error:
            return Breach(*(frame.f_locals[name] for name in ("violation", "found", "call")))
    return None
