"""Judges a scenario's result by the report's fields, and by runs in plain PyTorch."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from tests.inprocess import reduced

from benchmarks.accuracy.judge import Verdict, fix_complaint
from benchmarks.accuracy.scenarios import Scenario
from benchmarks.accuracy.statement import Statement


def judge_scenario(truth: Scenario) -> tuple[Verdict, Any]:
    found = reduced(**copy.deepcopy(truth.bundle))
    rows = found.offenders.rows if found.offenders else []
    statements = (
        Statement("claim", found.claim.source, found.claim.source in {*truth.sources, "unknown"}),
        Statement("offenders", f"rows {rows}", {*rows} <= {*truth.rows}),
    )
    missed = dict(_misses(truth, found, rows))
    is_wrong = found.fix_kind and truth.remedies.isdisjoint(found.fix_kind.split(" or "))
    return Verdict(missed, statements, bool(is_wrong)), found


def _misses(truth: Scenario, found: Any, rows: list[int]) -> Iterator[tuple[str, str]]:
    patterns = (rf"(?<!\d){re.escape(str(each))}(?!\d)" for each in truth.says)
    is_named = all(re.search(pattern, found.cause) for pattern in patterns)
    if found.claim.source not in truth.sources or not is_named:
        yield "value", found.cause
    if rows != truth.rows:
        yield "row", str(rows)
    truth.fix(fixed := copy.deepcopy(truth.bundle["model"]))
    if not _fails(copy.deepcopy(truth.bundle["model"]), found.inputs) or _fails(
        fixed, found.inputs
    ):
        yield "valid", "the smallest batch passes, or still fails after the real fix"
    if complaint := fix_complaint(found, truth.remedies):
        yield "fix", complaint


def _fails(model: Any, inputs: Any) -> bool:
    try:
        if isinstance(inputs, dict):
            result = model(**inputs)
        else:
            result = model(*inputs) if type(inputs) is tuple else model(inputs)
    except (IndexError, RuntimeError):
        return True
    if not result.requires_grad:
        return False
    result.sum().backward()
    gradients = (each.grad for each in model.parameters() if each.grad is not None)
    return not all(torch.isfinite(each).all() for each in (result, *gradients))
