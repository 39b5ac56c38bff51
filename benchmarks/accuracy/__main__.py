"""Runs a range of seeds, and prints what was right by kind of fault and by library."""

import argparse
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle

import torch

from benchmarks.accuracy.draw import FAMILIES, architectures, draw, family_of
from benchmarks.accuracy.faults import PLANTERS
from benchmarks.accuracy.isolated import Judged, judged
from benchmarks.accuracy.judge import MARKS
from benchmarks.accuracy.scenarios import SCENARIOS, scenario

SCENARIO_STEP = 2  # every other seed also draws a scenario
_SHOWN = {"cause", "control", "likely_fix", "fix_tested", "evidence", "minimal", "failure", "notes"}


def main() -> int:
    options = _parser().parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a fork cannot use its parent's pool of threads
    start = time.monotonic()
    families = {seed: options.family or family_of(seed) for seed in options.seeds}
    usable = {family for family in dict.fromkeys(families.values()) if _imports(family)}
    groups: dict[str, list[Judged]] = defaultdict(list)
    for seed, family in families.items():
        if family in usable:
            drawn = draw(seed, family)
            outcome = judged(drawn)
            for group in (drawn.kind, family, "all"):
                groups[group].append(outcome)
            if outcome.verdict.complaints:
                title = f"seed {seed}: {drawn.kind} in {drawn.architecture} of {family}"
                print(*_account(title, drawn.truth, outcome, options.show), sep="\n", flush=True)
    for seed, kind in zip(options.seeds[::SCENARIO_STEP], cycle(SCENARIOS), strict=False):
        groups[kind].append(outcome := judged(truth := scenario(seed, kind)))
        groups["scenarios"].append(outcome)
        if outcome.verdict.complaints:
            print(
                *_account(f"seed {seed}: {kind}", str(truth.says), outcome, options.show), sep="\n"
            )
    _print_table("Fault", list(PLANTERS), groups)
    _print_table("Library", [*FAMILIES, "all"], groups)
    _print_table("Scenario", [*SCENARIOS, "scenarios"], groups, ("value", "row", "valid", "fix"))
    done, seconds = groups["all"], time.monotonic() - start
    print(f"\n{len(done)} of {len(families)} seeds, torch {torch.__version__}, {seconds:.0f} s")
    return int(
        not done or any(each.error or each.verdict.false for each in (*done, *groups["scenarios"]))
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument(
        "--seeds", type=_seeds, default="0:60", metavar="A:B", help="from A up to B (0:60)"
    )
    parser.add_argument("--family", choices=FAMILIES, help="draw every model from this library")
    parser.add_argument("--show", action="store_true", help="print wrong and unjudged reports")
    return parser


def _seeds(text: str) -> range:
    first, _, end = text.partition(":")
    if not (first.isdigit() and end.isdigit() and int(first) < int(end)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a range such as 0:60")
    return range(int(first), int(end))


def _imports(family: str) -> bool:
    try:
        architectures(family)
    # torchvision raises a RuntimeError beside a torch that it was not built for.
    except (ImportError, RuntimeError) as error:
        print(f"The seeds of {family} are left out, since it cannot be imported: {error}")
        print('Install it with `pip install -e ".[accuracy]"`.')
        return False
    return True


def _account(title: str, truth: str, outcome: Judged, in_full: bool) -> Iterator[str]:
    complaints = outcome.error.splitlines() or outcome.verdict.complaints
    if not in_full:
        kinds = dict.fromkeys(each.partition(":")[0] for each in complaints)
        yield f"{title}: {complaints[-1] if outcome.error else ', '.join(kinds)}"
        return
    yield from (f"\n{title}", f"  truth: {truth}", *(f"  {each}" for each in complaints))
    if report := outcome.report:
        yield from (f"    {name} = {value}" for name, value in report if name in _SHOWN)
        yield f"    offenders = {str(report.offenders)[:300]}"
        yield from (f"    {axis.name} keeps {axis.kept} of {axis.dims}" for axis in report.axes)


def _print_table(
    heading: str,
    names: Sequence[str],
    groups: dict[str, list[Judged]],
    marks: Sequence[str] = MARKS,
) -> None:
    columns = [
        heading,
        "Draws",
        *map(str.title, marks),
        "Wrong fix",
        "Statements",
        "False",
        "Unjudged",
    ]
    rows = ([name, *_counts(groups[name], marks)] for name in names if groups.get(name))
    print()
    for cells in (columns, ["---"] * len(columns), *rows):
        print("|", " | ".join(map(str, cells)), "|")


def _counts(outcomes: list[Judged], marks: Sequence[str]) -> list[int]:
    verdicts = [each.verdict for each in outcomes]
    return [
        len(verdicts),
        *(sum(mark not in each.missed for each in verdicts) for mark in marks),
        sum(each.has_wrong_fix for each in verdicts),
        sum(len(each.statements) for each in verdicts),
        sum(len(each.false) for each in verdicts),
        sum(len(each.unjudged) for each in verdicts),
    ]


sys.exit(main())
