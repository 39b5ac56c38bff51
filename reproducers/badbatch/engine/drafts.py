"""Lists the pytest files that could be handed out, the most useful first.

| The file | Its `test_model` |
|---|---|
| is short, where `test_operator` can show the failure alone | builds the model; loads it; or runs the step from inside minimal.pt |
| runs alone, otherwise and with `--expect fixed` | embeds the code, and builds or embeds the model; or reads it from minimal.pt |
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
from badbatch.output.pytest_file.model_test import ModelStep, replayed
from badbatch.output.pytest_file.wrapping import WIDTH
from badbatch.output.pytest_file.writer import Body, operators_body, pytest_file, replay_module
from badbatch.replay.slicing.listing import Listing
from badbatch.secrets.literals import masked_source

MAX_LINES = 80  # of a short file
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
    project: Sequence[SourceFile] = ()  # the user's files, which it imports and does not embed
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
        if not listing or self.expectation.fixed:
            yield from self._running_alone(listing)
            return
        with contextlib.suppress(TypeError):  # a part of the batch has no literal
            for body, builds in self._plain_bodies(listing):
                if (text := self._short_text(listing, body)).count("\n") <= MAX_LINES:
                    # It imports the user's own files, in which nothing is masked.
                    yield TestDraft(text, listing, builds, not builds, self._project)
        replay = masked_source(replay_module(self._step.exact(None)), self._job.secrets)
        yield TestDraft(self._short_text(listing, replayed()), listing, replay=replay)

    def _plain_bodies(self, listing: Listing) -> Iterator[tuple[Body, Constructor | None]]:
        found, bundle = self._diagnosis, self._step.bundle
        needs_helpers = bundle.script or self._step.redirected or self._step.written_for_cpu
        if needs_helpers or listing.in_backward or found.shrunk.needs_seed or found.shrunk.rate < 1:
            return
        step, root = bundle.step, _import_root(self._step.sources, self._job.request.code)
        if found.shrunk.target.failure.module:  # so it never gets to the loss
            step = replace(step, stored={k: x for k, x in step.stored.items() if k != "loss_fn"})
        plain = replace(self._step, bundle=replace(bundle, step=step)).plain
        model = found.constructors.get("model")
        loss = found.constructors.get("loss_fn") if step.has("loss_fn") else None
        needs_pickle = step.has("step") or (step.has("loss_fn") and loss is None)
        needs_weights = listing.needs_weights or isinstance(found.source, BadWeight)
        if model and not (needs_pickle or needs_weights):
            yield plain(root or ".", model, loss), model
        is_pickled_whole = not (isinstance(step.stored["model"], str) or step.has("state_dict"))
        # Without a root, the copy of the code in minimal.pt is of more use.
        if is_pickled_whole and (root or not self._step.sources):
            yield plain(root or ".", None, None), None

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

    def _short_text(self, listing: Listing, model: Body) -> str:
        if (text := self._text(listing, model)).count("\n") <= MAX_LINES:
            return text
        cause = self._heading.partition("\n\n")[0]
        return self._text(listing, model, f"{cause}\n{SIGNATURE}.")

    def _text(self, listing: Listing | None, model: Body, heading: str | None = None) -> str:
        expect = self.expectation
        flags = [*step_source.setting_flags(self._step.bundle.step, expect.device)]
        operators = operators_body(listing, expect, flags) if listing else None
        text = pytest_file(heading or self._heading, expect, operators, model)
        return masked_source(
            text, self._job.secrets
        )  # a line that was written for it may quote one


def _with_config_from(given: str | None, model: Constructor) -> Constructor:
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
