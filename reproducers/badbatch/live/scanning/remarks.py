"""Says in words what a scan found beside bad samples, and what it did not check."""

from collections.abc import Iterator, Mapping

from badbatch.live.scanning.ledger import (
    DIED,
    SKIPPED,
    DatasetKey,
    DatasetKind,
    End,
    Ledger,
    LoaderLoop,
)
from badbatch.output.summary import counted

Names = Mapping[DatasetKey, str]


def faults(ledger: Ledger, names: Names) -> Iterator[str]:
    loops = ledger.relevant()
    explained = {found.fault.rule for each in loops for found in each.convictions.values()}
    for loop in (each for each in loops if each.is_hopeless):
        struck = (each.fault for each in loop.suspects.values() if each.strikes)
        fault = next(x for x in (*(each.fault for each in loop.bad), *struck) if x != SKIPPED)
        explained.add(fault.rule)
        yield (
            f"Each sample of the {names[loop.dataset]} loader that was tried fails, so look at "
            f"the model or the script, with `badbatch run`: {fault.cause}."
        )
    suspected = {why.fault.rule for each in loops for why in each.suspects.values()}
    for rule, fault in ledger.batch_faults.items():
        if rule in explained:
            continue
        found = "was shown to be the cause" if rule in suspected else "failed alone"
        yield (
            f"A batch failed, and none of its samples {found}. Look at the batch's size and mix, "
            f"and at any state that steps hand on: {fault.cause}."
        )
    for fault in (x for rule, x in ledger.strays.items() if x and rule not in explained):
        yield f"A step failed, and the scan could not follow its data: {fault.cause}."
    yield from ledger.faults


def unchecked(ledger: Ledger, names: Names) -> Iterator[str]:
    yield from _ending(ledger)
    for loop in (each for each in ledger.unfinished() if not each.is_hopeless):
        yield _left_of(loop, f"the {names[loop.dataset]} loader", ledger)
    yield from ledger.gaps
    for name in (name for name, file in ledger.token_files().items() if not file.is_done):
        yield f"The script maps {name}, and the scan could not follow it to a model."
    if ledger.wanted is not None:
        if ledger.relevant() and not any(each.asked for each in ledger.relevant()):
            yield "No loader that the script has read draws any of these samples."
        return
    for kind in sorted(ledger.unread().elements(), key=str):
        yield f"The script holds {_a(kind)}, and no batch of it reached a model."
    for kind, drawn in () if ledger.unread() else ledger.drawn.items():
        if missing := drawn.count(False):
            yield f"No loader draws {counted(missing, 'sample')} of {_a(kind)}."


def others(ledger: Ledger, names: Names) -> Iterator[str]:
    for loop in ledger.relevant():
        if skipped := sorted(x.index for x in loop.convictions.values() if x.fault == SKIPPED):
            yield (
                f"The script itself passes over {counted(len(skipped), 'sample')} of the "
                f"{names[loop.dataset]} loader, such as dataset[{skipped[0]}]."
            )
    if ledger.round.end is End.IDLE and ledger.wanted is None:
        yield "The script was ended early, so any data that it would load later was not seen."
    for name, file in ledger.token_files().items():
        if file.count > len(file.bad):
            yield f"{name} has {file.count:,} bad values. The first {len(file.bad):,} are listed."
    if any(each.limits.cleared for each in ledger.relevant()):
        yield (
            "Only batches outside those limits got a real step. A NaN that the model computes, or "
            "an error that no limit shows, needs a scan without --quick."
        )
    yield from ledger.notes


def may_read_more(ledger: Ledger) -> bool:
    """Returns whether the script might read another of its data sets, if it ran as written."""
    ending = ledger.round
    is_whole = ending.end is End.ITS_OWN and not ending.was_shortened
    if ledger.goes_by_index and any(each.checked for each in ledger.relevant()):
        is_whole = ending.end is not End.BY_A_BATCH or any(each.bad for each in ledger.relevant())
    return bool(ledger.unread()) and not (is_whole and not (ending.error or ending.refusal))


def _ending(ledger: Ledger) -> Iterator[str]:
    ending = ledger.round
    if ending.refusal:
        yield (
            f"The script ended when it tried to {ending.refusal}, which a scan does not allow. To "
            "get past that, leave it out when BADBATCH_SCAN is set."
        )
    elif ending.error == DIED:
        yield (
            "The script's process died with no exception, and no sample was shown to be at fault. "
            "scan.log has its last output."
        )
    elif ending.error:
        said = ending.error.detail
        text = f"The script ended with an error that no sample is to blame for: {said}."
        if not ledger.relevant():
            text = f"The script ended before any batch of a DataLoader reached a model: {said}."
        if ending.was_shortened:
            text += " The scan had cut its epochs short, which may be the cause."
        yield text
    elif ledger.records and not ledger.relevant():
        yield "The script has no DataLoader, so only the records that its steps drew were checked."
    elif not (ledger.relevant() or ledger.token_files()):
        yield (
            "No batch of a torch DataLoader reached an nn.Module in the script's own process. "
            "Try `badbatch.scan(model, loader)` in the script."
        )


def _left_of(loop: LoaderLoop, loader: str, ledger: Ledger) -> str:
    if loop.is_counted and not loop.left:
        return f"The last batch of {loader}, of {counted(loop.short_size, 'sample')}, has not run."
    left = counted(loop.left, "sample") if loop.is_counted else "the rest"
    if ledger.round.error or ledger.round.refusal or loop.suspects:
        return f"The scan did not get through {left} of {loader}."
    if loop.lead:
        return f"The script passes over {left} of {loader}. If it resumes, let it start afresh."
    return (
        f"The script ends before it has run {left} of {loader}. If it stops after a set number "
        "of steps, raise that."
    )


def _a(kind: DatasetKind) -> str:
    name, size = kind
    length = "" if size is None else f" of {counted(size, 'sample')}"
    return f"{'an' if name[0] in 'AEIOU' else 'a'} {name}{length}"
