"""`badbatch.register_rule`: adds a rule for the user's own operator or function."""

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from badbatch.bundle.user_code.registered_rules import REGISTERED
from badbatch.contract.errors import BadInput
from badbatch.contract.failure import Kind
from badbatch.guards.table import RULES, BadArgument, Rule, values_in
from badbatch.guards.watch import watch_everywhere
from badbatch.hooks import functions, internals

Check = Callable[..., Any]


def register_rule(target: Any, check: Check | None = None) -> Any:
    """States what an operator or a function requires. Without `check`, it is a decorator.

    `target` is an operator, its name such as "mylib::lookup", a function, or "module:function".
    `check` takes the arguments that it needs by their names, and yields `(name, value, low, high)`
    for each tensor or number that must lie from `low` to `high`, both included.
    """
    if check is None:
        return functools.partial(register_rule, target)
    name, parameters = _name_of(target), tuple(inspect.signature(check).parameters)
    if (name, check) in REGISTERED:
        return check
    offered = _arguments_of(name)
    if unknown := [each for each in parameters if offered is not None and each not in offered]:
        message = f"The rule for {name} asks for `{unknown[0]}`, which is no argument of it."
        raise BadInput("bad_rule", message, f"Name some of these: {', '.join(offered or ())}.")
    if "::" not in name:
        functions.wrap(name, parameters if offered is None else ())
    REGISTERED.append((name, check))
    RULES.append(rule := Rule((name,), _as_rule(check), (), None, reached_by=(name,)))
    watch_everywhere(rule)
    return check


def _name_of(target: Any) -> str:
    if isinstance(target, str):
        return target
    module = getattr(target, "__module__", None)
    qualified = getattr(target, "__qualname__", "").rpartition("PyCapsule.")[2]
    return internals.operator_name(target) or f"{module}:{qualified}"


def _arguments_of(name: str) -> list[str] | None:
    """Returns None for a function of an extension, which does not say."""
    if "::" in name and (found := internals.overloads(name)):
        return [*dict.fromkeys(x for each in found for x in internals.signature(each)[0])]
    function = None
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        function = pkgutil.resolve_name(name) if ":" in name else None
    if not callable(function):
        remedy = "Import the operator's library first. A function must have a name in its module."
        raise BadInput("bad_rule", f"There is no operator or function {name}.", remedy)
    with contextlib.suppress(ValueError):
        return [*inspect.signature(function).parameters]
    return None


def _as_rule(check: Check) -> Callable[..., BadArgument | None]:
    names = [*inspect.signature(check).parameters]

    @functools.wraps(check)
    def first_broken(*arguments: Any) -> BadArgument | None:
        for name, value, low, high in check(**dict(zip(names, arguments, strict=True))) or ():
            valid = tuple(x.item() if torch.is_tensor(x) else x for x in (low, high))
            if found := _broken(value, valid[0], valid[1]):
                is_argument = any(value is each for each in arguments)
                return replace(found, name=name, repaired=found.repaired if is_argument else None)
        return None

    return first_broken


def _broken(value: Any, low: float, high: float) -> BadArgument | None:
    kind = Kind.ARGUMENT_OUT_OF_RANGE
    if torch.is_tensor(value):
        return values_in(value, low, high, kind)
    return None if low <= value <= high else BadArgument(kind, (low, high), value=value)
