"""Lists the pytest files that could be handed out, the most useful first.

| Its `test_model` | Where |
|---|---|
| builds the model, from a copy of its code in the file | that takes few lines, and no trained weight |
| runs the step from inside minimal.pt | `test_operator` can show the failure alone |
| embeds the code, and builds or embeds the model; or reads it from minimal.pt | otherwise, and with `--expect fixed` |
"""  # noqa: E501

import contextlib
import os
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from badbatch.bundle.literals import literal
from badbatch.bundle.masking import masked_sources
from badbatch.bundle.step import source as step_source
from badbatch.bundle.step.constructors import Constructor, spoiling
from badbatch.bundle.step.step import Step
from badbatch.bundle.user_code.pickling import GENERATED
from badbatch.bundle.user_code.sources import SourceFile, imported_sources
from badbatch.contract.report import Report
from badbatch.engine.diagnose import Diagnosis
from badbatch.engine.diagnosis.claims import BadWeight
from badbatch.engine.expectation import expectation
from badbatch.engine.reporting import Analysis
from badbatch.engine.shareable import Shareable
from badbatch.engine.zeroing import embedded
from badbatch.output import summary
from badbatch.output.pytest_file.model_test import ModelStep, replayed
from badbatch.output.pytest_file.wrapping import WIDTH
from badbatch.output.pytest_file.writer import Body, operators_body, pytest_file, replay_module
from badbatch.replay.slicing.listing import Listing
from badbatch.secrets.literals import masked_source

MAX_LINES = 200  # of a file in plain source
MAX_FILE_BYTES = 3 << 20  # a megabyte each of weights, values and code
MAX_CAUSE = 5 * WIDTH
SIGNATURE = "Written by badbatch"  # tells the file from one of the user's that has its name


@dataclass(frozen=True)
class TestDraft:
    """The text of a pytest file, and what it needs around it."""

    text: str
    listing: Listing | None
    builds: Constructor | None = None
    reads_minimal: bool = True
    replay: str | None = None  # the source that it expects inside minimal.pt


class Drafts:
    def __init__(
        self, analysis: Analysis, diagnosis: Diagnosis, shared: Shareable, report: Report
    ) -> None:
        job, replays = analysis.job, analysis.replays
        self.expectation = expectation(job, diagnosis, replays)
        self._job, self._diagnosis, self._heading = job, diagnosis, _heading(report)
        self._project = diagnosis.described.sources or imported_sources()  # a dead one sent none
        self._step = ModelStep(
            shared.bundle,
            shared.batch,
            masked_sources(self._project, job.secrets),
            self.expectation.device,
            diagnosis.shrunk.conditions.seed,
            replays.redirected,
            replays.written_for_cpu,
        )

    def with_listing(self, listing: Listing | None) -> Iterator[TestDraft]:
        with contextlib.suppress(TypeError, ImportError):  # a part has no plain source
            yield from self._plain(listing)
        if not listing or self.expectation.fixed:
            yield from self._running_alone(listing)
            return
        replay = masked_source(replay_module(self._step.exact(None)), self._job.secrets)
        yield TestDraft(self._text(listing, replayed()), listing, replay=replay)

    def _plain(self, listing: Listing | None) -> Iterator[TestDraft]:
        found, bundle, expect = self._diagnosis, self._step.bundle, self.expectation
        step = bundle.step if expect.fixed else _up_to_failure(bundle.step, found)
        builds = {key: each for key, each in found.constructors.items() if step.has(key)}
        if not all(key in builds for key in ("model", "loss_fn", "step") if step.has(key)):
            return
        # Here no run could show that other weights will not do.
        is_unsure = expect.is_predicted and listing and listing.needs_weights
        opens_files = not all(each.is_code for each in self._project)
        if is_unsure or opens_files or (expect.fixed and _has_config(self._job.request.model)):
            return
        if isinstance(found.source, BadWeight):
            state = (*builds["model"].state, spoiling(step.model, found.source.name))
            builds["model"] = replace(builds["model"], state=state)
        root = _import_root(self._step.sources, self._job.request.code) or "."
        plain = replace(self._step, bundle=replace(bundle, step=step)).plain
        body = plain(root, builds, found.shrunk.needs_seed)
        is_blind = expect.fixed and body.carried.has_script  # to a fix in the script
        if not is_blind and (text := self._text(listing, body)).count("\n") <= MAX_LINES:
            yield TestDraft(text, listing, builds["model"], reads_minimal=False)

    def _running_alone(self, listing: Listing | None) -> Iterator[TestDraft]:
        step, model = self._step, self._diagnosis.constructors.get("model")
        packed = embedded(step.bundle.step, self._diagnosis.blank)
        if packed and len(self._text(listing, step.exact(packed))) > MAX_FILE_BYTES:
            packed = None
        if self.expectation.fixed and model:
            builds = _with_config_from(self._job.request.model, model)
            for loads_weights in (False, True):  # saved ones would undo a fix in a buffer's values
                text = self._text(listing, step.exact(packed, builds, loads_weights))
                yield TestDraft(text, listing, builds, not packed)
        factory = model if isinstance(step.bundle.step.stored["model"], str) else None
        for each in dict.fromkeys([packed, None]):
            yield TestDraft(self._text(listing, step.exact(each)), listing, factory, not each)

    def _text(self, listing: Listing | None, model: Body) -> str:
        expect = self.expectation
        flags = [*step_source.setting_flags(self._step.bundle.step, expect.device)]
        operators = operators_body(listing, expect, flags) if listing else None
        text = pytest_file(self._heading, expect, operators, model)
        return masked_source(text, self._job.secrets)  # a line of ours may quote one


def _up_to_failure(step: Step, diagnosis: Diagnosis) -> Step:
    """Returns the step without the backward pass and the loss, where it never gets to those."""
    listing, failure = diagnosis.described.listing, diagnosis.shrunk.target.failure
    if not listing or listing.in_backward:
        return step
    stored = {key: x for key, x in step.stored.items() if not (key == "loss_fn" and failure.module)}
    return replace(step, stored=stored, backward=False)


def _has_config(model: str | None) -> bool:
    return bool(model and Path(model, "config.json").is_file())


def _with_config_from(given: str | None, model: Constructor) -> Constructor:
    """Has a model that came from a `save_pretrained` folder read that folder's config anew."""
    if not _has_config(given):
        return model
    folder, saved = literal(given), 'bundle["model"].config'
    config = f"type({saved}).from_pretrained({folder}) if os.path.isdir({folder}) else {saved}"
    return replace(model, source=f"{model.source.partition('(')[0]}({config})", reads_config=True)


def _import_root(sources: Sequence[SourceFile], code: Sequence[str]) -> str | None:
    """Returns the folder within the working one that the user's modules are imported from."""
    here, files = Path.cwd(), [x.file for x in sources if x.file != f"{GENERATED}.py"]
    near = (each for path in map(Path, code) for each in (path, path.parent, path / "src"))
    for root in (here, *near):
        if root.is_relative_to(here) and all((root / file).is_file() for file in files):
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
