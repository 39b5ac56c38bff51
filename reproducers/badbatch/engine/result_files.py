"""Writes `minimal.pt` and the two reports into the output folder."""

import contextlib
import errno
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from badbatch.bundle import saving
from badbatch.bundle.record import Capture
from badbatch.bundle.step.placement import Placement, reachable_tensors
from badbatch.contract.errors import BadInput
from badbatch.contract.report import Report
from badbatch.engine.diagnose import Diagnosis
from badbatch.engine.load import Job
from badbatch.engine.shareable import shareable
from badbatch.output.markdown import markdown
from badbatch.output.results.files import MINIMAL_BUNDLE, REPORT_JSON, REPORT_MARKDOWN

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def blaming_a_full_disk() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        # `torch.save` raises an error of its own, as it fails to close the archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if not (isinstance(cause, OSError) and cause.errno in _NO_ROOM):
            raise
        message = f"The results cannot be written to their folder: {cause.strerror}."
        remedy = "Make room, or choose another folder with `-o`. minimal.pt holds the whole model."
        raise BadInput("bad_output", message, remedy) from error


def write_reports(report: Report, out: Path) -> None:
    (out / REPORT_JSON).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    (out / REPORT_MARKDOWN).write_text(markdown(report), encoding="utf-8")


def write_minimal(job: Job, diagnosis: Diagnosis) -> Path:
    """Writes the bundle with its smallest batch, and the generator states under which it fails."""
    shrunk, shared = diagnosis.shrunk, shareable(job, diagnosis, diagnosis.shrunk.plan)
    bundle, step, batch, root = shared.bundle, shared.bundle.step, shared.batch, shrunk.layout.root
    stored = {**bundle.unused, **step.stored, **batch.value}
    if job.bundle.step.placement.batch is not None:
        on_host = job.bundle.step.placement.host_leaves(root)
        staying = {id(leaf.value) for leaf in batch.leaves() if leaf.path in on_host}
        moving = (each for each in reachable_tensors(batch.value) if id(each) not in staying)
        stored["on_gpu"] = Placement(step.placement.model, tuple(moving)).as_key()
    seed = shrunk.conditions.seed
    if seed is not None or (shrunk.needs_seed and not step.has("rng_state")):
        stored["rng_state"] = torch.Generator().manual_seed(seed or 0).get_state()
        stored.pop("cuda_rng_state", None)
        if job.device.type == "cuda":  # its state is the seed, and an offset of 0
            stored["cuda_rng_state"] = torch.tensor([seed or 0, 0]).view(torch.uint8)
    record = bundle.record and replace(bundle.record, capture=Capture())  # it has other rows now
    blank = diagnosis.blank if job.request.options.weights == "needed" else ()
    path = Path(job.request.out, MINIMAL_BUNDLE)
    return saving.write(stored, path, record, saving.with_zeros_for(blank))
