"""A job's life over HTTP, with the test in the worker's place."""

import io
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from badbatch.cli import main
from badbatch.client.remote.problem import Problem
from badbatch.contract.report import Elements, Progress, Report
from badbatch_api.protocol import WorkerInfo
from badbatch_worker.api_client import Claim, JobUnavailable, check_in, check_out, connect
from badbatch_worker.heartbeat import heartbeat
from service.harness import BUNDLE, WORKER, WORKER_TOKEN, Server, refusal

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


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def api(request, api, tmp_path_factory):
    if request.param == "sqlite":
        yield api
        return
    url = request.getfixturevalue("postgres").new_database()
    folder = tmp_path_factory.mktemp("routes")
    with Server(folder, "--workers", 0, BADBATCH_DATABASE_URL=url) as server:
        yield server


@pytest.fixture
def token(api, monkeypatch, capsys):
    """Runs `badbatch token` beside the server. Returns its exit status, and what it printed."""
    for name, value in api.settings.items():
        monkeypatch.setenv(name, value)

    def run(*words):
        return main(["token", *words, "--data", str(api.data)]), capsys.readouterr().out.strip()

    return run


@pytest.fixture
def claim(api):
    with closing(connect(api.url, WORKER_TOKEN)) as client:
        yield Claim.take(client, api.submit(BUNDLE), WORKER)


def test_every_v1_route_needs_the_token(api):
    stranger = api.client()
    paths = stranger.get("/openapi.json").json()["paths"]
    routes = [(verb, path) for path in paths if path.startswith("/v1") for verb in paths[path]]
    assert len(routes) == 13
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
        ("GET", "/v1/jobs?before=%00", (422, "bad_parameter")),
        ("GET", "/v1/jobs/%00", (404, "not_found")),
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
    claim.heartbeat(Progress(phase="shrinking", trials=7, elements=90, best={"rows": [(0, 9)]}))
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
    second = Claim.take(claim.client, claim.job_id, WORKER)
    with pytest.raises(JobUnavailable):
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
    claim.upload("report.md", io.BytesIO(b"only this job's"))
    (piece,) = (each for each in api.stored() if each.read_bytes() == b"only this job's")
    assert api.user.delete(f"/v1/jobs/{claim.job_id}").status_code == 204
    assert refusal(api.user.get(f"/v1/jobs/{claim.job_id}")) == (404, "no_such_job")
    assert not piece.exists()
    with pytest.raises(JobUnavailable):
        claim.heartbeat(None)


def test_a_cancel_does_not_wait_for_an_engine_that_has_not_begun(api, claim):
    with heartbeat(claim, stop=lambda: None):
        api.user.post(f"/v1/jobs/{claim.job_id}/cancel")
        assert api.result(claim.job_id)["status"] == "cancelled"


def test_retries_with_one_key_make_one_job(api):
    before, bundle = len(api.stored()), ("bundle", "new.pt", b"sent four times")
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: api.post(bundle, key="run 7"), range(4)))
    assert len({answer.headers["Location"] for answer in answers}) == 1
    assert len(api.stored()) == before + 1


def test_a_queued_job_says_when_no_worker_can_take_it(api, claim):
    job_id, worker = api.submit(BUNDLE), WorkerInfo(id="w", device="cpu", confined=False)
    check_in(claim.client, worker)
    assert api.job(job_id)["waiting"] is None
    assert 'workers{queue="cpu",sandboxed="false"} 1' in api.client().get("/metrics").text
    check_out(claim.client, worker)
    assert "No worker" in api.job(job_id)["waiting"]


def test_a_user_sees_only_their_own_jobs_until_revoked(api, token):
    secret = token("create", "ada")[1]
    ada, others = api.client(secret), api.post(BUNDLE, key="k").headers["Location"]
    own = ada.post("/v1/jobs", files={"bundle": b"x"}, headers={"Idempotency-Key": "k"}).json()
    assert ada.get("/v1/jobs").json()["jobs"] == [own]
    assert refusal(ada.get(others)) == refusal(ada.delete(others)) == (404, "no_such_job")
    assert refusal(ada.get("/internal/hello")) == (401, "unauthorized")
    assert "ada" in token("list")[1]
    assert not any(secret.encode() in path.read_bytes() for path in api.data.glob("jobs.db*"))
    assert token("create", "ada") == token("create", "two words") == (2, "")
    assert [token("revoke", "ada")[0] for _ in range(2)] == [0, 2]
    assert refusal(ada.get("/v1/jobs")) == (401, "unauthorized")


def test_revoking_a_token_ends_the_links_of_its_owner_alone(api, token):
    def link(user):
        job_id = user.post("/v1/jobs", files={"bundle": b"x"}).json()["id"]
        with closing(connect(api.url, WORKER_TOKEN)) as client:
            Claim.take(client, job_id, WORKER).end(REPORT)
        return user.post(f"/v1/jobs/{job_id}/share").json()["url"]

    links = [link(api.client(token("create", "bob")[1])), link(api.user)]
    assert [api.client().get(each).status_code for each in links] == [200, 200]
    token("revoke", "bob")
    jobs = api.client(token("create", "bob")[1]).get("/v1/jobs").json()["jobs"]
    assert [api.client().get(each).status_code for each in links] == [404, 200]
    assert [job["share"] for job in jobs] == [None]


def test_a_workers_token_does_only_a_workers_work(api, token):
    worker = api.client(token("create", "gpu-host", "--worker")[1])
    assert worker.get("/internal/hello").status_code == 204
    assert refusal(worker.get("/v1/jobs")) == (401, "unauthorized")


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
