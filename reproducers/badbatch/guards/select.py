"""Chooses the rules that apply, given what is known of the release that failed."""

import torch

from badbatch.cuda.log import Log, Version, parse_version
from badbatch.guards import rules as _rules  # noqa: F401
from badbatch.guards.table import RULES, Rule
from badbatch.guards.violation import Violation


def rules_for(log: Log | None, saved_version: str | None) -> list[Rule]:
    """Returns the rules whose text the log shows, and those of the release that likely failed."""
    log = log or Log()
    version = _likely_version(log, saved_version)
    return [
        rule
        for rule in RULES
        if (shown_by(log, rule) and _holds_in(rule, log.since))
        or (not rule.needs_log and _holds_in(rule, version))
    ]


def shown_by(log: Log, rule: Rule) -> bool:
    """Returns whether the log holds a text that breaking the rule would print."""
    return any(map(log.shows, rule.cuda_texts))


def rules_of(violation: Violation) -> list[Rule]:
    """Returns the rules that could have found this violation."""
    name = violation.op.removeprefix("aten.").rstrip("_").replace(".", "::")
    ours = [rule for rule in RULES if name in (each.partition(".")[0] for each in rule.operators)]
    return [rule for rule in ours if violation.cuda_text in rule.cuda_texts]


def cuda_texts_of(violation: Violation) -> list[str]:
    """Returns what CUDA prints for this violation, in every release and kernel that is known."""
    known = (text for rule in rules_of(violation) for text in rule.cuda_texts)
    return list(dict.fromkeys([violation.cuda_text, *known]))


def _holds_in(rule: Rule, version: Version) -> bool:
    return rule.until is None or version < rule.until


def _likely_version(log: Log, saved_version: str | None) -> Version:
    """Returns the saved or installed release, or the nearest that fits the log."""
    known = parse_version(saved_version or "") or parse_version(torch.__version__) or log.since
    if log.until is None or known < log.until:
        return max(known, log.since)
    major, minor = log.until
    return (major, minor - 1) if minor else (major - 1, 99)
