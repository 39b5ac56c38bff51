"""Example jobs for the OpenAPI description. They are real models, so they always fit the schema."""

from datetime import datetime, timedelta, timezone

from badbatch.client.remote.problem import Problem
from badbatch.contract.failure import Failure
from badbatch.contract.report import Elements, KeptAxis, Offenders, Report, Shape
from badbatch.output.results.files import RESULT_FILES
from badbatch_api.http.views import JOBS, JobView, PartView, ProgressView
from badbatch_api.store.archive import ARCHIVE
from badbatch_api.store.job import Status

JOB_ID = "06636e1e935e9a0e35533cdf"
SECRET = "5f0c9a1be7d24c3a8e61b0f4d92a7c35e8b1460fa3d97c52"
_UPLOADED = datetime(2026, 1, 15, 9, 30, tzinfo=timezone.utc)

REPORT = Report(
    outcome="shrunk",
    evidence="observed",
    device="cpu",
    failure=Failure("index_out_of_range", "aten.embedding", "words", "model.py:31"),
    cause="inputs[0][21, 37] is 8003; words (Embedding) takes 0 to 7999",
    offenders=Offenders(count=1, rows=[21], cells=[("inputs[0]", [21, 37])]),
    control="inputs[0][21, 37] fails as 8003, and passes as 7999",
    values_that_matter=["inputs[0]"],
    shapes=[Shape(path="inputs[0]", before=[64, 80], after=[1, 1])],
    axes=[
        KeptAxis(name="batch", dims=["inputs[0]:0"], size=64, kept=[(21, 22)]),
        KeptAxis(name="length", dims=["inputs[0]:1"], size=80, kept=[(37, 38)]),
    ],
    elements=Elements(before=5120, after=1),
    minimal=True,
    history=[(1, 5120), (2, 1)],
    trials=2,
    checks=5,
    restarts=0,
    seconds=0.4,
    test_verified=True,
)

QUEUED = JobView(
    id=JOB_ID,
    name="bundle.pt",
    parts=[
        PartView(id=0, name="bundle.pt", role="bundle"),
        PartView(id=1, name="model.py", role="code"),
    ],
    options={},
    status=Status.QUEUED,
    waiting=None,
    cancel_requested=False,
    attempts=0,
    progress=ProgressView(phase="queued"),
    report=None,
    files={},
    error=None,
    command="badbatch shrink bundle.pt --code=model.py",
    share=None,
    created_at=_UPLOADED,
    started_at=None,
    ended_at=None,
)


def _later(job: JobView, **changes: object) -> JobView:
    return JobView.model_validate(dict(job) | changes)


RUNNING = _later(
    QUEUED,
    status=Status.RUNNING,
    attempts=1,
    progress=ProgressView(phase="shrinking", trials=1, elements=5120),
    started_at=_UPLOADED,
)
STOPPING = _later(RUNNING, cancel_requested=True)
DONE = _later(
    RUNNING,
    status=Status.DONE,
    progress=ProgressView(phase="done", trials=2, elements=1),
    report=REPORT,
    files={name: f"{JOBS}/{JOB_ID}/files/{name}" for name in (*RESULT_FILES, ARCHIVE)},
    ended_at=_UPLOADED + timedelta(seconds=1),
)
FAILED = _later(
    RUNNING,
    status=Status.FAILED,
    progress=ProgressView(phase="failed"),
    error=Problem(code="bad_bundle", message="The bundle is cut off.", remedy="Save it again."),
    ended_at=DONE.ended_at,
)
