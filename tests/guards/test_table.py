"""The table itself, and the two files that list it. Run this file to write them again."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

from badbatch.cuda.explaining.known_rules import FILE, KnownRule
from badbatch.guards import rules
from badbatch.guards.table import RULES
from badbatch.hooks import internals

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
OPENING = """\
# Operators that the guard checks

Generated from the table of rules by `python tests/guards/test_table.py`. The
[guard's page](guard.md) says when a rule applies. "CUDA prints" gives the current text, or a part
of it; the table in the source also holds the older ones.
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
    parts = [OPENING]
    for name in rules.__all__:
        family = getattr(rules, name)
        rows = "\n".join(row(rule) for rule in RULES if rule.check.__module__ == family.__name__)
        parts.append(f"## {name.capitalize()}\n\n{family.__doc__.strip()}\n\n{HEADER}\n{rows}\n")
    return "\n".join(parts)


def known():
    names = [each.name for each in dataclasses.fields(KnownRule)]
    rules = sorted(RULES, key=lambda rule: rule.check.__module__)  # whatever was imported first
    lines = (json.dumps({name: getattr(rule, name) for name in names}) for rule in rules)
    return "[\n" + ",\n".join(lines) + "\n]\n"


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
