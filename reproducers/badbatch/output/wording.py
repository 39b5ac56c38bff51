"""The phrases that a cause is made of. A report and a scan both use them."""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from badbatch.contract.failure import Kind, layer_name
from badbatch.guards.violation import Violation, number
from badbatch.hooks.sites import Site

MAX_MESSAGE = 200

Classes = Mapping[str, str]  # the class of each of the model's modules, by its path
_UNKNOWN: Classes = MappingProxyType({})


def short_name(op: str) -> str:
    """Returns the name that a user knows: "nll_loss" for "aten.nll_loss_forward"."""
    name = op.removeprefix("aten.").strip("_").removeprefix("native_").removesuffix("_forward")
    return "to" if name == "to_copy" else name


def layer(path: str, classes: Classes) -> str:
    """Returns a layer's path and class, such as "words (Embedding)"."""
    return layer_name(path) + (f" ({classes[path]})" if path in classes else "")


def call(op: str, site: Site, classes: Classes) -> str:
    """Returns an operator and its place, such as "softmax in mix (Attention) at net.py:9"."""
    module = f" in {layer(site.module, classes)}" if site.module else ""
    return short_name(op) + module + (f" at {site.line}" if site.line else "")


def value_text(value: float) -> str:
    return str(value) if isinstance(value, bool) else number(value)


def value_at(name: str, coordinates: Sequence[int] | None, value: float) -> str:
    """Returns "indices[3, 1] is 50"."""
    return f"{name}{list(coordinates or ()) or ''} is {value_text(value)}"


def limit(violation: Violation, classes: Classes = _UNKNOWN) -> str:
    """Returns "words (Embedding) takes 0 to 49"."""
    if violation.kind is Kind.ACCESS_OUT_OF_BOUNDS:
        low, high = map(int, violation.valid)
        text = "that tensor has 1 element" if high == 0 else f"that tensor has {high + 1} elements"
        return f"{text} from there to the end of its storage" if low < 0 else text
    name = call(violation.op, Site(violation.module), classes)
    if violation.module and violation.module in classes and name.startswith("embedding"):
        name = layer(violation.module, classes)
    return f"{name} takes {violation.limit}"


def error_line(message: str) -> str:
    """Returns the one line of an error's text that says what went wrong."""
    lines = message.strip().splitlines() or [""]
    # A loader's worker puts its traceback before it, and Inductor the path of its code.
    is_of_worker = "DataLoader worker process" in lines[0] and len(lines) > 1
    line = lines[-1].partition(": ")[2] if is_of_worker else lines[0]
    return re.sub(r"^kernel, \S+, ", "", line)[:MAX_MESSAGE].rstrip(".:")


def at_line(line: str | None) -> str:
    return f", at {line}" if line else ""
