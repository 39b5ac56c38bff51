"""Which rules apply, given what is known of the release that failed."""

import torch

from badbatch.guards import rules as _rules  # noqa: F401
from badbatch.guards.table import RULES, Rule
from badbatch.log import Log, Version, parse_version


def rules_for(log: Log | None, saved_version: str | None) -> list[Rule]:
    """A limit applies by the evidence of the log, else by the saved release, else by ours."""
    log = log or Log()
    version = _likely_version(log, saved_version)
    return [
        rule
        for rule in RULES
        if (shown_by(log, rule) and _holds_in(rule, log.since))
        or (not rule.needs_log and _holds_in(rule, version))
    ]


def shown_by(log: Log, rule: Rule) -> bool:
    """Whether the log holds a text that breaking the rule would print."""
    return any(map(log.shows, rule.cuda_texts))


def _holds_in(rule: Rule, version: Version) -> bool:
    return rule.until is None or version < rule.until


def _likely_version(log: Log, saved_version: str | None) -> Version:
    """The saved or installed release, or the nearest to it that could have written the log."""
    known = parse_version(saved_version or "") or parse_version(torch.__version__) or log.since
    if log.until is None or known < log.until:
        return max(known, log.since)
    major, minor = log.until
    return (major, minor - 1) if minor else (major - 1, 99)
