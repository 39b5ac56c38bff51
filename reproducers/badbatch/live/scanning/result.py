"""The result of a scan: `scan.json`, and the summary for a terminal."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from badbatch.contract.sample_names import sample_name
from badbatch.live.scanning import remarks
from badbatch.live.scanning.ledger import BadRecord, DatasetKey, Ledger, LoaderLoop
from badbatch.output.results.files import SCAN_JSON
from badbatch.output.summary import counted
from badbatch.output.terminal import table

MAX_SHOWN = 8  # samples of each cause


class BadSample(BaseModel):
    index: int | None
    """What the data set takes in `dataset[index]`; for an iterable one, its place in the stream."""
    loader: str
    """`train` if the script trains on it, and else `validation`."""
    cause: str
    keys: dict[str, str | int]
    rule: str
    """The part of `cause` that it shares with the samples that fail in the same way."""
    source: dict[str, str | int] | None = None
    """Where there is no data set: the place of the value, in a `file` or a `table`."""
    is_of_stream: bool = Field(default=False, exclude=True)


class ScanResult(BaseModel):
    """What a scan found. It prints as the command's summary."""

    version: Literal[1] = 1
    checked: int
    complete: bool
    samples: list[BadSample]
    notes: list[str]
    """All that is said in words. `faults` and `unchecked` are among it."""
    faults: list[str] = Field(default_factory=list)
    """What failed that no single sample is to blame for: a whole batch, or the model's state."""
    unchecked: list[str] = Field(default_factory=list)
    ran_whole: bool = False
    """The script ran to its own end, with no epoch cut short."""
    without_a_step: int = 0
    """How many of the checked samples a quick scan has passed by their limits alone."""
    limits: list[str] = Field(default_factory=list)
    """What those were held against."""

    @property
    def exit_status(self) -> int:
        if self.samples or self.faults:
            return 1
        return 0 if self.complete and self.checked and not self.unchecked else 2

    def save(self, folder: Path) -> None:
        (folder / SCAN_JSON).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def __str__(self) -> str:
        return table(self.rows())

    def rows(self) -> Iterator[tuple[str, str]]:
        checked = f"{counted(self.checked, 'sample')} checked"
        if self.samples:
            checked += f", {len(self.samples):,} bad"
        elif self.faults:
            checked += f", and {counted(len(self.faults), 'fault')} with no sample named"
        elif self.without_a_step:
            checked += ", and those are within the limits below"
        elif self.checked:
            checked += ", none is bad" if self.exit_status == 0 else ", and those passed"
        yield "Scanned" if self.complete and not self.unchecked else "Incomplete", checked
        by_rule = defaultdict(list)
        for sample in self.samples:
            by_rule[sample.rule, sample.loader].append(sample)
        for (rule, loader), samples in sorted(by_rule.items(), key=lambda item: -len(item[1])):
            holder = loader if samples[0].source else f"the {loader} loader"
            yield "Cause", f"{rule} ({counted(len(samples), 'sample')} of {holder})"
            for each in samples[:MAX_SHOWN]:
                name = sample_name(each.index, each.keys, each.is_of_stream, each.source)
                detail = each.cause.removesuffix(rule).removesuffix("; ")
                yield "", f"{name}: {detail}" if detail else name
            if samples[MAX_SHOWN:]:
                yield "", f"and {len(samples) - MAX_SHOWN:,} more, in {SCAN_JSON}"
        yield from (("" if n else "Limits", text) for n, text in enumerate(self.limits))
        labels = dict.fromkeys(self.faults, "Fault") | dict.fromkeys(self.unchecked, "Unchecked")
        yield from ((labels.get(note, "Note"), note) for note in self.notes)


def result_of(ledger: Ledger, was_stopped: bool, name: str | None = None) -> ScanResult:
    """`name` is that of the only loader, where no script shows what it is for."""
    loops = ledger.relevant()
    names = _loader_names(loops) if name is None else {each.dataset: name for each in loops}
    samples: dict[tuple[DatasetKey, int], BadSample] = {}
    for loop in (each for each in loops if not each.is_hopeless):
        for found in sorted(loop.bad, key=lambda each: each.index):
            sample = BadSample(
                index=found.index,
                loader=names[loop.dataset],
                cause=found.fault.cause,
                keys=dict(found.keys),
                rule=found.fault.rule,
                is_of_stream=loop.is_stream,
            )
            samples.setdefault((loop.dataset, found.index), sample)
    faults = [*remarks.faults(ledger, names)]
    unchecked = ["The scan was stopped."] if was_stopped else [*remarks.unchecked(ledger, names)]
    has_gaps = was_stopped or ledger.gaps or ledger.unfinished() or remarks.may_read_more(ledger)
    files = ledger.token_files().values()
    limits = (text for x in loops if x.limits.cleared for text in x.limits.described())
    return ScanResult(
        checked=counts(loops)[0]
        + sum(each.size for each in files if each.is_done)
        + len(ledger.records),
        complete=bool(loops or files) and not has_gaps and all(each.is_done for each in files),
        samples=[*samples.values(), *_without_a_loader(ledger)],
        notes=[*faults, *unchecked, *remarks.others(ledger, names)],
        faults=faults,
        unchecked=unchecked,
        without_a_step=counts(loops, lambda loop: loop.limits.cleared)[0],
        limits=[*dict.fromkeys(limits)],
        ran_whole=ledger.round.is_whole and not was_stopped and name is None,
    )


def _without_a_loader(ledger: Ledger) -> Iterator[BadSample]:
    in_files = (
        BadRecord({"file": name, "offset": offset}, {}, fault)
        for name, file in ledger.token_files().items()
        for offset, fault in file.bad.items()
    )
    for each in (*in_files, *ledger.records.values()):
        yield BadSample(
            index=None,
            loader=str(each.source.get("file") or each.source["table"]),
            cause=each.fault.cause,
            keys=dict(each.keys),
            rule=each.fault.rule,
            source=dict(each.source),
        )


def counts(
    loops: list[LoaderLoop], count: Callable[[LoaderLoop], int] = lambda loop: loop.checked
) -> tuple[int, int]:
    """Returns how many samples were checked, and of how many. Each data set counts once."""
    checked, total = Counter[DatasetKey](), Counter[DatasetKey]()
    for loop in loops:
        key, own = loop.dataset, count(loop)
        checked[key], total[key] = max(checked[key], own), max(total[key], own + loop.left)
    return checked.total(), total.total()


def _loader_names(loops: list[LoaderLoop]) -> dict[DatasetKey, str]:
    trained = {each.dataset for each in loops if each.trains}
    names, taken = {}, Counter[str]()
    for dataset in dict.fromkeys(each.dataset for each in loops):
        kind = "train" if dataset in trained else "validation"
        taken[kind] += 1
        names[dataset] = kind if taken[kind] == 1 else f"{kind} {taken[kind]}"
    return names
