"""The table itself, and the files that list it. `make tables` writes them again."""

import contextlib
import dataclasses
import json
import pkgutil
from pathlib import Path

import pytest
import torch

import badbatch
from badbatch.cuda.explaining.known_rules import (
    CPU_FILE,
    FILE,
    KnownRule,
    refused_on_cpu,
    without_numbers,
)
from badbatch.guards import rules
from badbatch.guards.table import RULES
from badbatch.guards.watch import Watch
from badbatch.hooks import internals
from guards.test_values import CHECKED_ON_CPU

PAGE = Path(__file__).parents[2] / "docs/reference/guard.md"
RULES_HEADING = "\n## The rules\n"  # all that follows it is generated
OPENING = """\
`make tables` writes this section from the table of rules. "CUDA prints" gives the current text, or
a part of it; the table in the source also holds the older ones.
"""
HEADER = """\
| Operators | Reached by | Precondition | CUDA prints | Applies |
|---|---|---|---|---|"""


def code(text):
    return f"`` {text} ``" if "`" in text else f"`{text}`"


def row(rule):
    applies = "before {}.{}".format(*rule.until) if rule.until else "any release"
    text = rule.cuda_texts[0] if rule.cuda_texts else None
    cells = [
        ", ".join(map(code, rule.operators)),
        "; ".join(rule.reached_by),
        rule.precondition,
        code(text) if text else "no text of its own" if text is None else "an empty assert",
        applies + ", if a log shows it" * rule.needs_log + ", in doubt" * rule.doubtful,
    ]
    return f"| {' | '.join(cells)} |"


def page():
    parts = [PAGE.read_text().partition(RULES_HEADING)[0] + RULES_HEADING, OPENING]
    for _, name, _ in pkgutil.iter_modules(rules.__path__):
        family = getattr(rules, name)
        rows = "\n".join(row(rule) for rule in RULES if rule.check.__module__ == family.__name__)
        parts.append(f"### {name.capitalize()}\n\n{family.__doc__.strip()}\n\n{HEADER}\n{rows}\n")
    return "\n".join(parts)


def known():
    names = [each.name for each in dataclasses.fields(KnownRule)]
    rules = sorted(RULES, key=lambda rule: rule.check.__module__)  # whatever was imported first
    lines = (json.dumps({name: getattr(rule, name) for name in names}) for rule in rules)
    return "[\n" + ",\n".join(lines) + "\n]\n"


def cpu_errors():
    """Yields what each operator really raises on a CPU, with the rule that foresees it."""
    watches = {rule.name: rule for rule in RULES if not rule.needs_log}
    for call, _, bad in CHECKED_ON_CPU.values():
        for value in bad:
            with pytest.raises((IndexError, RuntimeError)) as caught:
                call(value)
            with pytest.raises(badbatch.Violation) as foreseen, badbatch.guard():
                call(value)
            operator = foreseen.value.op.removeprefix("aten.").strip("_")
            for name, rule in watches.items():
                if any(x.split(".")[0].strip("_") == operator for x in rule.operators) and objects(
                    rule, call, value
                ):
                    yield str(caught.value).partition("\n")[0], name


def objects(rule, call, value):
    seen = []
    with (
        contextlib.suppress(IndexError, RuntimeError),
        Watch([rule], lambda *x: seen.append(x)).active(),
    ):
        call(value)
    return bool(seen)


def cpu_texts():
    """Keeps the texts that are there, which include those of older releases."""
    texts = json.loads(CPU_FILE.read_text())
    for error, name in cpu_errors():
        text = without_numbers(error.partition("(Could this error message")[0]).strip(" .")
        if name not in [rule.name for rule in refused_on_cpu(error)] and len(text) > 12:
            texts[text] = sorted({*texts.get(text, ()), name})
    return json.dumps(texts, indent=1, sort_keys=True) + "\n"


@pytest.mark.skipif(torch.__version__ < "2.13", reason="The texts are kept up for newer releases.")
def test_explain_knows_what_each_operator_raises_on_a_cpu():
    errors = [*cpu_errors()]
    assert len(errors) > len(CHECKED_ON_CPU)
    unknown = {x for x, name in errors if name not in [rule.name for rule in refused_on_cpu(x)]}
    assert unknown == {"no"}  # the caller's own message to `_assert_async`


def test_the_files_are_current():
    assert (PAGE.read_text(), FILE.read_text()) == (page(), known())


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.check.__name__)
def test_a_rule_explains_itself_and_fits_its_operators(rule):
    assert rule.precondition
    assert rule.reached_by
    for name in (each for each in rule.operators if "::" not in each):
        signatures = [*map(internals.signature, internals.overloads(name))]
        if not signatures and torch.__version__ < "2.13":
            continue  # the operator is newer
        assert any({*rule.parameters} <= {*names} for names, _ in signatures), name


if __name__ == "__main__":
    PAGE.write_text(page())
    FILE.write_text(known())
    CPU_FILE.write_text(cpu_texts())
