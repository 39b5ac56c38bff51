"""The forms that a report's `cause` is made of, and what makes each true."""

import re

from benchmarks.accuracy import cuts
from benchmarks.accuracy.faults import real_cells
from benchmarks.accuracy.plain import Call, Site
from benchmarks.accuracy.statement import (
    ALONG,
    CELLS,
    PATH,
    VALUE,
    Case,
    Form,
    all_hold,
    are_planted,
    axis_named,
    number,
    passes,
)

_LAYER = r"(?:layer )?(?P<module>[\w.]+) \((?P<cls>\w+)\)"
_LINE = r"(?P<line>[\w.]+\.py:\d+)"
_RANGE = r"takes (?:only |(?P<low>-?\d+) to )(?P<high>-?\d+)"
_INDEXING = ("index", "index_put")  # these count negative indices from the end


def forms(case: Case) -> tuple[Form, ...]:
    # A failure that no rule covers is told in the error's own words.
    said = case.draw.error.message.strip().splitlines()[0][:200].rstrip(".")
    quote = re.sub(r"\d+", r"\\d+", re.escape(said))
    return ((f"(?P<text>{quote})", lambda _, text: text == said), *_FORMS)


def real_limit(case: Case) -> tuple[int, int]:
    low, high = case.draw.fault.valid
    if case.draw.kind == "length":  # some tables hold spare rows before the first position
        layer = case.draw.subject.model.get_submodule(case.draw.error.site.module)
        high = getattr(layer, "num_embeddings", high + 1) - 1
    raising = case.trace.raising
    return (-high - 1 if raising and _short(raising.operator) in _INDEXING else low), high


def _short(operator: str) -> str:
    return operator.strip("_").removesuffix("_forward")


def _is_at(case: Case, site: Site, module: str | None, cls: str | None, line: str | None) -> bool:
    if (module or "") != site.module or (line and line not in site.lines):
        return False
    return not module or type(case.draw.subject.model.get_submodule(module)).__name__ == cls


def _is_call(
    case: Case, call: Call | None, op: str | None, module: str, cls: str, line: str | None = None
) -> bool:
    if call is None or (op and op != _short(call.operator)):
        return False
    return _is_at(case, call.site, module, cls, line)


def _blames(case: Case, cells: str, value: str) -> bool:
    return all_hold(case, cells, value) and are_planted(case, cells)


def _takes(
    case: Case, low: str | None, high: str, op: str | None = None, module: str = "", cls: str = ""
) -> bool:
    is_real = (int(low or high), int(high)) == real_limit(case)
    return is_real and _is_call(case, case.trace.raising, op, module, cls)


def _indexes(case: Case, path: str, low: str | None, high: str) -> bool:
    edges = next(iter(case.draw.fault.planted))
    if path != edges.removesuffix("edge_index") + "x":
        return False
    return (int(low or high), int(high)) == (0, len(case.draw.fault.batch[path]) - 1)


def _makes_first_nan(case: Case, op: str, module: str, cls: str, line: str | None) -> bool:
    return _is_call(case, case.trace.first_nan, op, module, cls, line)


def _infinity_from(case: Case, op: str, **_: str | None) -> bool:
    return op in map(_short, case.trace.infinity_makers)


def _reaches_operator(case: Case, value: str) -> bool:
    wanted, raising = number(value), case.trace.raising
    tensors = raising.tensors if raising else ()
    return any(bool((x.isnan() if wanted != wanted else x == wanted).any()) for x in tensors)


def _largest_index(case: Case, value: str) -> bool:
    tensors = case.trace.raising.tensors if case.trace.raising else ()
    return any(not x.is_floating_point() and int(x.max()) == int(value) for x in tensors)


def _row_length(case: Case, row: str, length: str, axis: str) -> bool:
    draw = case.draw
    if draw.kind != "length" or int(row) not in draw.rows or axis_named(case, axis) != "l":
        return False
    return int(real_cells(draw.subject, draw.subject.mask)[int(row)].sum()) == int(length)


def _batch_length(case: Case, length: str, axis: str) -> bool:
    draw = case.draw
    is_length = draw.kind == "length" and axis_named(case, axis) == "l"
    return is_length and cuts.sizes(draw.subject, draw.fault.batch, "l") == {int(length)}


def _longest_valid(case: Case, length: str) -> bool:
    draw = case.draw
    fits, more = (cuts.truncated(draw.subject, draw.fault.batch, int(length) + x) for x in (0, 1))
    return draw.kind == "length" and passes(case, fits) and not passes(case, more)


def _fails_in(case: Case, module: str | None, cls: str | None, line: str | None) -> bool:
    return _is_at(case, case.draw.error.site, module, cls, line)


def _computed_from(case: Case, paths: str) -> bool:
    return set(re.findall(PATH, paths)) <= set(case.draw.fault.planted)


def _blames_no_cell(case: Case) -> bool:
    """Never true: the batch holds the only fault, and passes without it."""
    return False


_FORMS: tuple[Form, ...] = (
    (rf"(?:it needs )?(?P<cells>{CELLS}) (?:is all|is|=) (?P<value>{VALUE})", _blames),
    (rf"it indexes (?P<path>{PATH}), which {_RANGE}", _indexes),
    (rf"(?:(?P<op>\w+) in )?{_LAYER} {_RANGE}", _takes),
    (rf"(?<![\w.])(?P<op>\w+) {_RANGE}", _takes),
    (rf"(?P<op>\w+)(?: in {_LAYER})?(?: at {_LINE})? makes the first NaN", _makes_first_nan),
    (rf"from an infinity that (?P<op>\w+)(?: in {_LAYER})?(?: at {_LINE})? made", _infinity_from),
    (rf"which (?:becomes|leads to) the (?:index|value) (?P<value>{VALUE})", _reaches_operator),
    (r"the (?:position ids reach|index reaches) (?P<value>\d+)", _largest_index),
    (r"where (?P<length>\d+) positions fit", _longest_valid),
    (rf"row (?P<row>\d+) has (?P<length>\d+) {ALONG}", _row_length),
    (rf"the batch has (?P<length>\d+) {ALONG}", _batch_length),
    (r"the step passes up to (?P<length>\d+)", _longest_valid),
    (rf"\(in (?:{_LAYER})?(?: at )?{_LINE}?\)", _fails_in),
    (rf"computed from (?P<paths>{PATH}(?: and {PATH})*)", _computed_from),
    (rf"\b(?:indices|index|self|target)(?:\[[\d, ]+\])? is (?P<value>{VALUE})", _reaches_operator),
    ("of unknown origin", lambda _: True),
    (
        r"from a random draw|from the model's own|on every input|every input that was tried"
        r"|batch is not at fault|holds (?:NaN|-?inf)|the batch is padded to|the batch has \d+ rows",
        _blames_no_cell,
    ),
)
