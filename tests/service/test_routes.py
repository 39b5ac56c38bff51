"""A job's life over HTTP, with the test in the worker's place."""

import io
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from badbatch.report import Elements, Progress, Report
from badbatch_api.protocol import Problem
from badbatch_worker.api import Claim, NotOurs, connect
from service.harness import WORKER_TOKEN

BUNDLE = ("bundle", "bundle.pt", b"data")
REPORT = Report(
    outcome="not_reproduced",
    device="cpu",
    cause="The batch ran.",
    elements=Elements(before=8, after=8),
    trials=1,
    checks=0,
    restarts=0,
    seconds=0.1,
)


@pytest.fixture
def claim(api):
    with closing(connect(api.url, WORKER_TOKEN)) as client:
        yield Claim.take(client, api.submit(BUNDLE))


def refusal(answer):
    error = answer.json()["error"]
    assert error.keys() == {"code", "message", "remedy"} and all(error.values())
    return answer.status_code, error["code"]


def test_every_v1_route_needs_the_token(api):
    stranger = api.client()
    paths = stranger.get("/openapi.json").json()["paths"]
    routes = [(verb, path) for path in paths if path.startswith("/v1") for verb in paths[path]]
    assert len(routes) == 6
    for verb, path in routes:
        assert refusal(stranger.request(verb, path)) == (401, "unauthorized")


@pytest.mark.parametrize(
    ("path", "says"),
    [("/healthz", '"ok"'), ("/docs", "openapi.json"), ("/metrics", 'jobs{status="queued"}')],
)
def test_the_open_routes(api, path, says):
    assert says in api.client().get(path).raise_for_status().text


@pytest.mark.parametrize(
    ("verb", "path", "expected"),
    [
        ("GET", "/v1/jobs/nope", (404, "no_such_job")),
        ("GET", "/v1/jobs/nope/files/report.md", (404, "no_such_job")),
        ("POST", "/v1/jobs/nope/cancel", (404, "no_such_job")),
        ("DELETE", "/v1/jobs/nope", (404, "no_such_job")),
        ("GET", "/v1/jobs/nope?wait=soon", (422, "bad_parameter")),
        ("GET", "/v1/jobs/nope?wait=nan", (422, "bad_parameter")),
        ("GET", "/v1/jobs?limit=0", (422, "bad_parameter")),
        ("GET", "/v2/jobs", (404, "not_found")),
        ("PUT", "/v1/jobs", (405, "method_not_allowed")),
    ],
)
def test_refusals_have_one_shape(api, verb, path, expected):
    assert refusal(api.user.request(verb, path)) == expected


def test_a_new_job_is_queued_at_its_location(api):
    answer = api.post(BUNDLE)
    job = api.user.get(answer.headers["Location"], params={"wait": 0.01}).json()
    assert job == answer.json()
    assert (job["status"], job["report"], job["files"], job["error"]) == ("queued", None, {}, None)
    assert refusal(api.file(job["id"], "reproducer.zip")) == (409, "not_ready")


def test_progress_shows_and_the_lease_does_not(api, claim):
    claim.heartbeat(Progress(phase="shrinking", trials=7, elements=90))
    job = api.job(claim.job_id)
    assert job["progress"] == {"phase": "shrinking", "trials": 7, "elements": 90}
    assert claim.lease not in str(job)


def test_wait_holds_until_the_job_ends(api, claim):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(api.job, claim.job_id, wait=600)  # beyond the client's patience
        claim.upload("report.md", io.BytesIO(b"# Not reproduced"))
        assert not waiting.done()
        claim.end(REPORT)
        job = waiting.result()
    assert (job["status"], Report(**job["report"])) == ("done", REPORT)
    assert api.user.get(job["files"]["report.md"]).content == b"# Not reproduced"
    archive = zipfile.ZipFile(io.BytesIO(api.user.get(job["files"]["reproducer.zip"]).content))
    assert archive.namelist() == ["report.md"] and archive.read("report.md") == b"# Not reproduced"
    assert refusal(api.file(job["id"], "minimal.pt")) == (404, "no_such_file")


def test_a_failed_job_says_why(api, claim):
    problem = Problem(code="bad_bundle", message="It is cut off.", remedy="Save it again.")
    claim.end(problem)
    job = api.job(claim.job_id)
    assert (job["status"], job["error"], job["files"]) == ("failed", problem.model_dump(), {})


def test_a_cancel_reaches_the_worker_by_heartbeat(api, claim):
    assert not claim.heartbeat(None).cancel
    assert api.user.post(f"/v1/jobs/{claim.job_id}/cancel").json()["cancel_requested"]
    assert claim.heartbeat(None).cancel
    claim.end(Problem(code="stopped", message="It was stopped.", remedy="Run it again."))
    job = api.user.post(f"/v1/jobs/{claim.job_id}/cancel").json()
    assert (job["status"], job["error"]) == ("cancelled", None)


def test_a_stale_worker_cannot_touch_the_result(api, claim):
    claim.upload("minimal.pt", io.BytesIO(b"stale"))
    claim.release()
    second = Claim.take(claim.client, claim.job_id)
    with pytest.raises(NotOurs):
        claim.upload("report.md", io.BytesIO(b"stale"))
    second.upload("report.md", io.BytesIO(b"fresh"))
    second.end(REPORT)
    assert list(api.job(claim.job_id)["files"]) == ["report.md", "reproducer.zip"]
    assert api.file(claim.job_id, "report.md").content == b"fresh"


def test_a_worker_moves_only_the_jobs_own_files(claim, tmp_path):
    with pytest.raises(httpx.HTTPStatusError, match="404"):
        claim.upload("conftest.py", io.BytesIO(b"x"))
    with pytest.raises(httpx.HTTPStatusError, match="404"):
        claim.download("state.pt", tmp_path / "state.pt")


def test_delete_removes_the_job_and_its_files(api, claim):
    assert api.user.delete(f"/v1/jobs/{claim.job_id}").status_code == 204
    assert refusal(api.user.get(f"/v1/jobs/{claim.job_id}")) == (404, "no_such_job")
    assert not (api.data / "jobs" / claim.job_id).exists()
    with pytest.raises(NotOurs):
        claim.heartbeat(None)


def test_pages_list_each_job_once_newest_first(api):
    submitted = [api.submit(BUNDLE) for _ in range(5)]
    listed, url = [], "/v1/jobs?limit=2"
    while url:
        page = api.user.get(url).json()
        assert 1 <= len(page["jobs"]) <= 2
        listed += [job["id"] for job in page["jobs"]]
        url = page["next"]
    assert listed[:5] == submitted[::-1]
    assert len(listed) == len(set(listed))
