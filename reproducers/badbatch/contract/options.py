"""Declares the options of a job, once for the command, the library, the client and the service.

To add an option, add a field to `Options` and read it as `request.options.NAME`. Its flag, its
keyword, its part of the HTTP form, its entry in /docs and its control on the web page all follow
from that field. It needs a default, since jobs that were stored earlier do not have it.
"""

import inspect
import json
import math
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, TypeVar, get_args

from badbatch.contract.errors import BadInput

Function = TypeVar("Function", bound=Callable[..., Any])

_DEVICE = re.compile(r"auto|cpu|cuda(:\d+)?", re.ASCII)
_AXIS = re.compile(r"(\w+)=(.+)")
# A comma also separates dimensions, so one inside a quoted key must not split its path.
_DIM = re.compile(r"\s*((?:inputs|targets).*?):(-?\d{1,9})\s*(?:,|$)")
MAX_JSON_DEPTH = 32
_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True)
_BOOLEANS |= dict.fromkeys(("false", "0", "no", "off"), False)


@dataclass(frozen=True)
class Format:
    """Converts one type of value: from a Python argument, and from and to text."""

    from_argument: Callable[[Any], Any]
    from_text: Callable[[str], Any]
    to_text: Callable[[Any], str]


TEXT = Format(str, str, str)  # `str` also turns a `torch.device` into its name
NUMBER = Format(lambda number: number, float, str)
BOOLEAN = Format(bool, lambda text: _BOOLEANS[text.lower()], json.dumps)


def _json(text: str) -> Any:
    value = json.loads(text)
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        nested = (each for each in level if isinstance(each, dict | list))
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise ValueError("it is nested too deeply")
    return value


JSON_OBJECT = Format(lambda value: _json(json.dumps(value or {})), _json, json.dumps)


@dataclass(frozen=True, kw_only=True)
class Option:
    """Describes a field of `Options`: how its value is written, checked and explained."""

    format: Format
    help: str  # for --help, help() and /docs
    label: str  # for the web page
    example: str  # as text; a checkbox on the web page sends this
    expected: str  # completes the remedy "Give ..."
    is_valid: Callable[[Any], object] = lambda _: True
    choices: tuple[str, ...] = ()
    metavar: str | None = None
    repeats: bool = False  # the value is a tuple, and the fields above describe one item of it

    def items(self, value: Any) -> tuple[Any, ...]:
        """Returns the items of a repeated option's value, or any other value as the only item."""
        return tuple(value) if self.repeats and not isinstance(value, str) else (value,)


def _dims_of(axis: str) -> list[tuple[str, int]]:
    """Returns nothing unless all of it parses. Each match starts at the last, which is linear."""
    if not (match := _AXIS.fullmatch(axis)):
        return []
    dims, at = [], match.start(2)
    while found := _DIM.match(axis, at):
        dims.append((found[1], int(found[2])))
        at = found.end()
    return dims if at == len(axis) else []


@dataclass(frozen=True)
class Options:
    """The choices of a job that are not files. Constructing one checks every value."""

    model_kwargs: Annotated[
        dict[str, Any],
        Option(
            format=JSON_OBJECT,
            help="arguments for the model's factory",
            label="Arguments for the factory, as JSON",
            metavar="JSON",
            example='{"vocab": 8000}',
            expected='a JSON object at most 32 levels deep, such as {"classes": 20}',
            is_valid=lambda value: isinstance(value, dict),
        ),
    ] = field(default_factory=dict)

    device: Annotated[
        str,
        Option(
            format=TEXT,
            help="where to replay; auto takes a GPU if there is one",
            label="Device: auto, cpu, cuda or cuda:N",
            metavar="auto|cpu|cuda[:N]",
            example="cpu",
            expected="auto, cpu, cuda or cuda:N",
            is_valid=_DEVICE.fullmatch,
        ),
    ] = "auto"

    axis: Annotated[
        tuple[str, ...],
        Option(
            format=TEXT,
            repeats=True,
            help="cut only these dimensions, together",
            label="Axes, one a line",
            metavar="NAME=PATH:DIM,...",
            example="batch=inputs[0]:0,targets:0",
            expected="NAME=PATH:DIM,..., such as batch=inputs[0]:0,targets:0",
            is_valid=_dims_of,
        ),
    ] = ()

    budget: Annotated[
        float,
        Option(
            format=NUMBER,
            help="how long to search",
            label="Budget in seconds",
            metavar="SECONDS",
            example="600",
            expected="a number of seconds above 0",
            is_valid=lambda value: isinstance(value, int | float) and 0 < value < math.inf,
        ),
    ] = 600.0

    expect: Annotated[
        str,
        Option(
            format=TEXT,
            choices=("failure", "fixed"),
            help="whether the pytest file passes while the failure is there, or once it is fixed",
            label="Write a regression test, which fails until the fix",
            example="fixed",
            expected="failure or fixed",
        ),
    ] = "failure"

    redact: Annotated[
        bool,
        Option(
            format=BOOLEAN,
            help="remove from the result all data that the failure does not need",
            label="Remove the data that the failure does not need",
            example="true",
            expected="true or false",
        ),
    ] = False

    weights: Annotated[
        str,
        Option(
            format=TEXT,
            choices=("all", "needed"),
            help="which weights minimal.pt holds; with needed, the others load as zeros",
            label="Keep only the weights that matter in minimal.pt",
            example="needed",
            expected="all or needed",
        ),
    ] = "all"

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            items = option.items(getattr(self, name))
            if option.repeats:  # stored JSON has a list here
                object.__setattr__(self, name, items)
            for item in items:
                if not option.is_valid(item) or (option.choices and item not in option.choices):
                    raise _bad_option(name, item)

    @classmethod
    def from_arguments(cls, **arguments: Any) -> "Options":
        """Converts the keyword arguments of a library call. An unknown one is a `TypeError`."""
        for name, option in OPTIONS.items():
            if name in arguments:
                items = option.items(arguments[name])
                arguments[name] = _converted(name, items, option.format.from_argument)
        return cls(**arguments)

    @classmethod
    def from_texts(cls, texts: Mapping[str, Sequence[str] | None]) -> "Options":
        """Parses the texts given for each flag or form part. Other names are ignored."""
        values = {
            name: _converted(name, given, option.format.from_text)
            for name, option in OPTIONS.items()
            if (given := texts.get(name))
        }
        return cls(**values)

    def to_texts(self) -> Iterator[tuple[str, str]]:
        """Yields the name and the text of each form part that `from_texts` would read back."""
        for name, option in OPTIONS.items():
            for item in option.items(getattr(self, name)):
                yield name, option.format.to_text(item)


OPTIONS: dict[str, Option] = {each.name: get_args(each.type)[1] for each in fields(Options)}


def describe(name: str) -> str:
    """Returns an option's help, with its default unless that is empty or false."""
    option, default = OPTIONS[name], getattr(Options(), name)
    if not default:
        return option.help
    texts = (option.format.to_text(item).removesuffix(".0") for item in option.items(default))
    return f"{option.help} (default: {', '.join(texts)})"


def takes_options(function: Function) -> Function:
    """Lists each option in the signature and docstring of a function that takes them as `**`."""
    signature, defaults = inspect.signature(function), Options()
    *named, others = signature.parameters.values()
    keywords = [
        inspect.Parameter(
            each.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=getattr(defaults, each.name),
            annotation=get_args(each.type)[0],
        )
        for each in fields(Options)
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*named, *keywords, others])
    lines = (f"    {name}: {describe(name)}" for name in OPTIONS)
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *lines])
    return function


def parse_axis(text: str) -> tuple[str, list[tuple[str, int]]]:
    """Splits `NAME=PATH:DIM,...` into the name and its (path, dimension) pairs."""
    if not (dims := _dims_of(text)):
        raise _bad_option("axis", text)
    return text.partition("=")[0], dims


def _converted(name: str, items: Sequence[Any], convert: Callable[[Any], Any]) -> Any:
    """Returns an option's value. Of a flag that does not repeat, the last one given counts."""
    values = []
    for item in items:
        try:
            values.append(convert(item))
        except (TypeError, ValueError, KeyError, RecursionError):
            raise _bad_option(name, item) from None
    return tuple(values) if OPTIONS[name].repeats else values[-1]


def _bad_option(name: str, value: object) -> BadInput:
    remedy = f"Give {OPTIONS[name].expected}."
    shown = repr(value) if isinstance(value, str) else reprlib.repr(value)
    return BadInput("bad_option", f"`{name}` cannot be {shown:.200}.", remedy)
