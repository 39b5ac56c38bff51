"""The result of a scan: `scan.json`, and the summary for a terminal."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from badbatch.emit.summary import counted
from badbatch.emit.terminal import table
from badbatch.sample_names import sample_name
from badbatch.scanning.ledger import DIED, DatasetKey, Ledger, Source

SCAN_JSON = "scan.json"
MAX_SHOWN = 8  # samples of each cause
BAR_WIDTH = 20


class BadSample(BaseModel):
    index: int
    """What the data set takes in `dataset[index]`; for an iterable one, its place in the stream."""
    loader: str
    """`train` if the script trains on it, and else `validation`."""
    cause: str
    keys: dict[str, str | int]
    rule: str
    """The part of `cause` that it shares with the samples that fail in the same way."""
    is_of_stream: bool = Field(default=False, exclude=True)


class ScanResult(BaseModel):
    """What a scan found. It prints as the command's summary."""

    version: Literal[1] = 1
    checked: int
    complete: bool
    samples: list[BadSample]
    notes: list[str]

    def save(self, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        (out / SCAN_JSON).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def __str__(self) -> str:
        return table(self.rows())

    def rows(self) -> Iterator[tuple[str, str]]:
        found = f"{len(self.samples):,} bad" if self.samples else "none is bad"
        label = "Scanned" if self.complete else "Incomplete"
        yield (
            label,
            f"{counted(self.checked, 'sample')} checked" + f", {found}" * bool(self.checked),
        )
        by_rule = defaultdict(list)
        for sample in self.samples:
            by_rule[sample.rule, sample.loader].append(sample)
        for (rule, loader), samples in sorted(by_rule.items(), key=lambda item: -len(item[1])):
            yield "Cause", f"{rule} ({counted(len(samples), 'sample')} of the {loader} loader)"
            for each in samples[:MAX_SHOWN]:
                name = sample_name(each.index, each.keys, each.is_of_stream)
                detail = each.cause.removesuffix(rule).removesuffix("; ")
                yield "", f"{name}: {detail}" if detail else name
            if samples[MAX_SHOWN:]:
                yield "", f"and {len(samples) - MAX_SHOWN:,} more, in {SCAN_JSON}"
        yield from (("Note", note) for note in self.notes)


def result_of(ledger: Ledger, was_stopped: bool, name: str | None = None) -> ScanResult:
    """`name` is that of the only loader, where no script shows what it is for."""
    sources = ledger.relevant()
    names = _loader_names(sources)
    samples: dict[tuple[DatasetKey, int], BadSample] = {}
    for source in sources:
        if ledger.is_hopeless(source):
            continue
        for found in sorted(source.findings.values(), key=lambda each: each.index):
            sample = BadSample(
                index=found.index,
                loader=name or names[source.dataset],
                cause=found.fault.cause,
                keys=dict(found.keys),
                rule=found.fault.rule,
                is_of_stream=source.is_stream,
            )
            samples.setdefault((source.dataset, found.index), sample)
    may_hide_more = (ledger.error or ledger.was_cut_short) and ledger.unopened and not samples
    has_gaps = was_stopped or ledger.has_gaps or ledger.unfinished() or may_hide_more
    notes = ["The scan was stopped."] if was_stopped else [*_notes(ledger, names, samples.values())]
    return ScanResult(
        checked=_counts(sources)[0],
        complete=bool(sources) and not has_gaps,
        samples=list(samples.values()),
        notes=[*notes, *ledger.notes],
    )


def progress(ledger: Ledger) -> str:
    sources = ledger.relevant()
    checked, total = _counts(sources)
    bad = sum(len(each.findings) for each in sources)
    if not (total and all(each.is_counted for each in sources)):
        return f"{counted(checked, 'sample')}, {bad:,} bad"
    bar = ("#" * (BAR_WIDTH * checked // total)).ljust(BAR_WIDTH, "-")
    return f"[{bar}] {checked:,} of {total:,}, {bad:,} bad"


def _counts(sources: list[Source]) -> tuple[int, int]:
    """Returns how many samples were checked, and of how many. Each data set counts once."""
    checked, total = Counter[DatasetKey](), Counter[DatasetKey]()
    for source in sources:
        key, own = source.dataset, source.checked
        checked[key], total[key] = max(checked[key], own), max(total[key], own + source.left)
    return checked.total(), total.total()


def _loader_names(sources: list[Source]) -> dict[DatasetKey, str]:
    trained = {each.dataset for each in sources if each.trains}
    names, taken = {}, Counter[str]()
    for dataset in dict.fromkeys(each.dataset for each in sources):
        kind = "train" if dataset in trained else "validation"
        taken[kind] += 1
        names[dataset] = kind if taken[kind] == 1 else f"{kind} {taken[kind]}"
    return names


def _notes(
    ledger: Ledger, names: dict[DatasetKey, str], samples: Iterable[BadSample]
) -> Iterator[str]:
    explained = {each.rule for each in samples}
    for source in ledger.unfinished():
        loader = f"the {names[source.dataset]} loader"
        if ledger.is_hopeless(source):
            fault = next(iter(source.findings.values())).fault
            explained.add(fault.rule)
            yield (
                f"Each sample of {loader} that was tried fails, so look at the model or the "
                f"script, with `badbatch run`: {fault.cause}."
            )
        elif not ledger.error:
            left = f"{counted(source.left, 'sample')}" if source.is_counted else "the rest"
            yield (
                f"The script ends before it has run {left} of {loader}. If it stops after a set "
                "number of steps, raise that."
            )
    for rule, fault in ledger.batch_faults.items():
        if rule not in explained:
            yield f"A batch failed, and none of its samples failed alone: {fault.cause}."
    if ledger.error == DIED:
        yield (
            "The script's process died with no exception, so the scan cannot tell whether a "
            "sample is at fault. scan.log has its last output."
        )
    elif ledger.error:
        yield f"The script ended with an error that no sample is to blame for: {ledger.error}."
    elif not ledger.relevant():
        yield (
            "No batch of a torch DataLoader reached an nn.Module in the script's own process. "
            "Try `badbatch.scan(model, loader)` in the script."
        )
    for dataset, size, _ in sorted(ledger.unopened, key=str) if ledger.wanted is None else ():
        length = "" if size is None else f" of {counted(size, 'sample')}"
        yield f"The script made a loader for a {dataset}{length}, and did not get to read it."
