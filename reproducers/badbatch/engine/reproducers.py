"""Lists the pytest files that could be handed out, the most useful first."""

import os
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from badbatch.bundle.masking import masked_sources
from badbatch.bundle.step import source as step_source
from badbatch.bundle.step.constructors import Constructor
from badbatch.bundle.user_code.sources import SourceFile, imported_sources
from badbatch.contract.report import Report
from badbatch.engine.diagnose import Diagnosis
from badbatch.engine.diagnosis.claims import BadWeight
from badbatch.engine.expectation import expectation
from badbatch.engine.reporting import Analysis
from badbatch.engine.shareable import Shareable
from badbatch.engine.zeroing import embedded
from badbatch.output import summary
from badbatch.output.model_test import ModelTest, PlainStep, replayed
from badbatch.output.reproducer import Reproducer
from badbatch.output.short_reproducer import MAX_LINES, ShortReproducer
from badbatch.output.wrapping import WIDTH
from badbatch.replay.slicing.listing import Listing
from badbatch.replay.slicing.spellings import literal
from badbatch.secrets.literals import masked_source

MAX_FILE_BYTES = 3 << 20  # a megabyte each of weights, values and code
MAX_CAUSE = 5 * WIDTH
SIGNATURE = "Written by badbatch"  # tells the file from one of the user's that has its name


@dataclass(frozen=True)
class TestDraft:
    """The text of a pytest file, and what it needs around it."""

    text: str
    listing: Listing | None
    builds: Constructor | None
    reads_minimal: bool
    project: Sequence[SourceFile] = ()  # the user's files, which it imports and does not embed
    replay: str | None = None  # the source that it expects inside minimal.pt


def candidates(
    analysis: Analysis, diagnosis: Diagnosis, shared: Shareable, report: Report
) -> Iterator[TestDraft]:
    for each in _candidates(analysis, diagnosis, shared, report):
        secrets = analysis.job.secrets  # the lines that were written for it may quote one too
        replay = each.replay and masked_source(each.replay, secrets)
        yield replace(each, text=masked_source(each.text, secrets), replay=replay)


def _candidates(
    analysis: Analysis, diagnosis: Diagnosis, shared: Shareable, report: Report
) -> Iterator[TestDraft]:
    job, replays = analysis.job, analysis.replays
    sources = diagnosis.described.sources or imported_sources()  # a process that died sent none
    base = Reproducer(
        _heading(report),
        expectation(job, diagnosis, replays),
        shared.bundle,
        shared.batch,
        None,
        diagnosis.shrunk.conditions.seed,
        masked_sources(sources, job.secrets),
        diagnosis.described.listing,
        replays.redirected,
        replays.written_for_cpu,
    )
    if base.listing and not base.expectation.fixed:
        # These import the user's own files, in which nothing is masked.
        yield from _short(base, base.listing, diagnosis, job.request.code, sources)
    yield from _self_contained(base, diagnosis, job.request.model)


def _short(
    base: Reproducer,
    listing: Listing,
    diagnosis: Diagnosis,
    code: Sequence[str],
    project: Sequence[SourceFile],
) -> Iterator[TestDraft]:
    flags = [*step_source.setting_flags(base.bundle.step, base.expectation.device)]
    for model in filter(None, _model_tests(base, listing, diagnosis, code)):
        file = ShortReproducer(base.heading, base.expectation, listing, flags, model)
        if (text := file.render()).count("\n") > MAX_LINES:
            cause = base.heading.partition("\n\n")[0]
            text = replace(file, heading=f"{cause}\n{SIGNATURE}.").render()
        if model.needs_replay:
            yield TestDraft(text, listing, None, True, replay=base.replay())
        elif text.count("\n") <= MAX_LINES:
            yield TestDraft(text, listing, model.builds, not model.builds, project)


def _model_tests(
    base: Reproducer, listing: Listing, diagnosis: Diagnosis, code: Sequence[str]
) -> Iterator[ModelTest | None]:
    shrunk, step, sources = diagnosis.shrunk, base.bundle.step, base.sources
    clearing = ["del sys.argv[1:]  # the code parses its arguments"]
    clearing *= any("parse_args" in each.text for each in sources)
    needs_helpers = base.bundle.script or base.redirected or base.written_for_cpu
    if not (needs_helpers or listing.in_backward or shrunk.needs_seed or shrunk.rate < 1):
        is_in_model = bool(shrunk.target.failure.module)
        stored = {
            key: x for key, x in step.stored.items() if not (is_in_model and key == "loss_fn")
        }
        root = _import_root(sources, code)
        plain = PlainStep(
            replace(step, stored=stored, backward=False),
            base.batch,
            base.expectation.device == "cuda",
            [f"sys.path.append({literal(root or '.')})", *clearing] if sources else [],
        )
        model, loss = diagnosis.constructors.get("model"), diagnosis.constructors.get("loss_fn")
        if model and not (listing.needs_weights or isinstance(diagnosis.source, BadWeight)):
            yield plain.built(model, None if is_in_model else loss)
        if root or not sources:  # or else the copy of the code in minimal.pt is of more use
            yield plain.saved()
    yield replayed(clearing, base.expectation.repeats if shrunk.rate < 1 else 1)


def _self_contained(
    base: Reproducer, diagnosis: Diagnosis, given: str | None
) -> Iterator[TestDraft]:
    best = replace(base, packed=embedded(base.bundle.step, diagnosis.blank))
    if best.packed and len(best.render()) > MAX_FILE_BYTES:
        best = base
    files = [best]
    model = diagnosis.constructors.get("model")
    if best.expectation.fixed and model:  # saved weights would undo a fix in a buffer's values
        built = replace(best, builds=_with_config_from(given, model, best))
        files[:0] = [replace(built, loads_weights=False), built]
    files += [replace(each, listing=None) for each in files if each.listing]
    files += [replace(base, listing=None)] if best.packed else []
    for each in files:
        builds = each.builds or (
            model if isinstance(each.bundle.step.stored["model"], str) else None
        )
        yield TestDraft(each.render(), each.listing, builds, not each.packed)


def _with_config_from(given: str | None, model: Constructor, file: Reproducer) -> Constructor:
    """Has a model that came from a `save_pretrained` folder read that folder's config anew."""
    if not (given and Path(given, "config.json").is_file()):
        return model
    folder, saved = literal(given), 'bundle["model"].config'
    config = f"type({saved}).from_pretrained({folder}) if os.path.isdir({folder}) else {saved}"
    return replace(model, source=f"{model.source.partition('(')[0]}({config})", reads_config=True)


def _import_root(sources: Sequence[SourceFile], code: Sequence[str]) -> str | None:
    """Returns the folder within the working one that the user's modules are imported from."""
    here = Path.cwd()
    near = (each for path in map(Path, code) for each in (path, path.parent, path / "src"))
    for root in (here, *near):
        if root.is_relative_to(here) and all((root / each.file).is_file() for each in sources):
            return Path(os.path.relpath(root)).as_posix()
    return None


def _heading(report: Report) -> str:
    if report.test_expects == "fixed":
        meaning = "test_model passes once the failure is gone."
    else:
        meaning = "The tests pass while the failure is there."
    paragraphs = [
        textwrap.shorten(report.cause, MAX_CAUSE, placeholder=" ..."),
        summary.likely_fix(report),
        f"{meaning} {summary.evidence(report)} Weights and values that make no difference are "
        f"zeros. {SIGNATURE}, under torch {torch.__version__}.",
    ]
    filled = (textwrap.fill(each, WIDTH - 3, break_long_words=False) for each in paragraphs if each)
    return "\n\n".join(filled)
