"""Uploads are kept once and used again, a full disk can be cleared, and a link opens little."""

import contextlib
import io
import os
import shlex
import subprocess
import threading
import zipfile
from contextlib import closing

import pytest

import badbatch
from badbatch.contract.report import Picture
from badbatch.output.results.files import COPY_OF
from badbatch_api.http.examples import REPORT
from badbatch_worker.api_client import Claim, connect
from service.harness import (
    BADBATCH,
    BUNDLE,
    TOKEN,
    WORKER,
    WORKER_TOKEN,
    Command,
    Server,
    eventually,
    refusal,
)

LARGE = ("bundle", "large.pt", os.urandom(2 << 20))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("s"), "--workers", 0, BADBATCH_MAX_UPLOAD="4M") as server:
        yield server


@pytest.fixture(scope="module")
def ada(server):
    command = [BADBATCH, "token", "create", "ada", "--data", server.data]
    return server.client(subprocess.check_output(command, text=True).strip())


def ended(server, report=REPORT, **files):
    with closing(connect(server.url, WORKER_TOKEN)) as client:
        claim = Claim.take(client, server.submit(BUNDLE), WORKER)
        for name, content in files.items():
            claim.upload(".".join(name.rsplit("_", 1)), io.BytesIO(content))
        claim.end(report)
    return claim.job_id


def test_one_users_jobs_share_an_upload_until_the_last_is_deleted(server, ada):
    def copies():
        return sum(each.read_bytes() == LARGE[2] for each in server.stored())

    first, second = server.submit(LARGE), server.submit(LARGE)
    third = server.submit(from_job=first)
    hers = ada.post("/v1/jobs", files={"bundle": LARGE[1:]}).json()["id"]
    assert copies() == 2
    assert refusal(ada.post("/v1/jobs", files={"from_job": (None, first)})) == (404, "no_such_job")
    ada.delete(f"/v1/jobs/{hers}")
    for job_id, left in ((first, 1), (second, 1), (third, 0)):
        server.user.delete(f"/v1/jobs/{job_id}")
        assert copies() == left


def test_from_job_leaves_a_file_out_or_gives_it_another_role(server):
    files = [
        ("model", "net.pt", b"net"),
        ("state", "README.md", b"# Hi"),
        ("log", "a.py", b"a = 1"),
    ]
    first = server.job(server.submit(BUNDLE, *files))
    ids = {part["name"]: part["id"] for part in first["parts"]}

    def again(**roles):
        texts = [("role", None, f"{ids[name]}:{role}") for role, name in roles.items()]
        return server.post(*texts, from_job=first["id"], model="", state="", log="")

    assert again().json()["parts"] == first["parts"]  # a blank part replaces nothing
    job = again(none="README.md", code="a.py", state="net.pt").json()
    roles = [(part["name"], part["role"]) for part in job["parts"]]
    assert roles == [("bundle.pt", "bundle"), ("a.py", "code"), ("net.pt", "state")]
    received = {"bundle.pt": BUNDLE[2], "code/a.py": b"a = 1", "state.pt": b"net"}
    assert server.received(job["id"])[1] == received
    assert "'bundle.pt' and 'net.pt'" in again(bundle="net.pt").json()["error"]["message"]
    assert refusal(again(none="bundle.pt")) == refusal(again(x="a.py")) == (422, "bad_part")


def test_from_job_adds_and_replaces(server):
    code = [("code", name, b"old") for name in ("train (1).py", "model-v2.py", "src.zip")]
    first = server.submit(BUNDLE, *code, model="nets:build", budget="7", device="cuda", redact="1")
    new = [("code", "model-v2.py", b"new"), ("code", "more.zip", b"new"), ("model", "m.pt", b"new")]
    job = server.job(server.submit(*new, from_job=first, budget="9"))
    assert shlex.split(job["command"])[2:] == [
        *("bundle.pt", "--code=train (1).py", "--code=src.zip", "--code=model-v2.py"),
        *("--code=more.zip", "--model=m.pt", "--budget=9.0", "--redact"),
    ]
    assert "No GPU worker" in job["waiting"]
    for job_id, content in ((first, b"old"), (job["id"], b"new")):
        assert server.received(job_id)[1]["code/model-v2.py"] == content


def test_the_zip_is_not_stored(server):
    job_id = ended(server, minimal_pt=LARGE[2], report_md=b"# Cause")
    with zipfile.ZipFile(io.BytesIO(server.file(job_id, "reproducer.zip").content)) as archive:
        assert [*map(archive.read, archive.namelist())] == [b"# Cause", LARGE[2]]
    assert not any(each.read_bytes().startswith(b"PK\3") for each in server.stored())


def test_jobs_are_found_by_fingerprint(server, ada):
    same = [ended(server, REPORT.model_copy(update={"fingerprint": x})) for x in ("a1", "b2", "a1")]
    page = server.user.get("/v1/jobs?fingerprint=a1&limit=1").json()
    jobs = page["jobs"] + server.user.get(page["next"]).json()["jobs"]
    assert [job["id"] for job in jobs] == [same[2], same[0]]
    assert page["fingerprints"] == {"a1": 2}
    assert ada.get("/v1/jobs?fingerprint=a1").json()["jobs"] == []


@pytest.mark.parametrize(
    ("test", "status"), [(b"import torch\n", 200), (b"\nPACKED = []", 404), (COPY_OF.encode(), 404)]
)
def test_a_link_opens_nothing_of_the_upload(server, ada, test, status):
    picture = Picture(label="inputs[0]", size=(1, 1), width=1, pixels="PIXELS")
    report = REPORT.model_copy(update={"picture": picture})
    route = f"/v1/jobs/{ended(server, report, minimal_pt=b'x', test_reproducer_py=test)}/share"
    url, stranger = server.user.post(route).json()["url"], server.client()
    assert server.user.post(route).json()["url"] == url and ada.post(route).status_code == 404
    for answer in (stranger.get(url), stranger.get(f"{url}/files/report.json")):
        assert REPORT.cause in answer.text and "PIXELS" not in answer.text
    assert stranger.get(f"{url}/files/test_reproducer.py").status_code == status
    for name in ("minimal.pt", "reproducer.zip", "bundle.pt", "..%2Fparts%2Fbundle.pt"):
        assert stranger.get(f"{url}/files/{name}").status_code == 404
    shown, preview = stranger.get(url).json(), server.user.get(route).json()
    assert len(shown["left_out"]) == (3 if status == 200 else 4) and ada.get(route).is_error
    opened = {name: stranger.get(each).text for name, each in shown.pop("files").items()}
    assert {x: server.user.get(each).text for x, each in preview.pop("files").items()} == opened
    assert preview == shown
    server.user.delete(route)
    assert refusal(stranger.get(url)) == (404, "no_such_share")
    assert server.user.post(route).json()["url"] != url


def test_a_link_and_a_jobs_command_show_no_secret(server):
    builds = "Net(rows=10, api_key='LEAK')"  # as an earlier release wrote it
    files = {"report_md": builds.encode(), "test_reproducer_py": f"model = {builds}".encode()}
    job_id = ended(server, REPORT.model_copy(update={"test_builds": builds}), **files)
    url = server.user.post(f"/v1/jobs/{job_id}/share").json()["url"]
    for path in ("", "/files/report.json", "/files/report.md", "/files/test_reproducer.py"):
        assert "Net(rows=10, api_key='****')" in server.client().get(url + path).text
    job_id = server.submit(BUNDLE, model="nets:build", model_kwargs='{"api_key": "LEAK"}')
    assert '{"api_key": "****"}' in server.job(job_id)["command"]


def test_the_client_learns_the_limit_before_it_sends(server, tmp_path):
    (tmp_path / "bundle.pt").write_bytes(bytes(5 << 20))
    with pytest.raises(badbatch.BadInput, match="the server takes 4,194,304"):
        badbatch.Client(server.url, TOKEN, quiet=True).submit(tmp_path / "bundle.pt")


def test_a_second_service_on_one_folder_is_refused(server, tmp_path):
    with Command(tmp_path, "serve", "--port", 0, "--data", server.data) as second:
        assert second.process.wait() == 2 and "Another `badbatch serve`" in second.output


def test_a_service_leaves_alone_what_else_is_in_its_folder(tmp_path):
    others = [tmp_path / name for name in ("uploads/a.jpg", "incoming/a", "jobs/a/train.sh")]
    for file in others:
        file.parent.mkdir(parents=True)
        file.touch()
    with Server(tmp_path, "--workers", 0, "--data", tmp_path):
        assert all(file.exists() for file in others)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "badbatch-data").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("needs the right to mount a file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_shows_and_can_be_cleared(small_disk):
    with Server(small_disk.parent, "--workers", 0, BADBATCH_SWEEP_SECONDS="600") as server:
        first, second = server.submit(LARGE), server.submit(BUNDLE)
        with pytest.raises(OSError, match="No space"), (small_disk / "other").open("wb", 0) as file:
            while True:
                file.write(bytes(4096))
        assert server.user.post(f"/v1/jobs/{second}/cancel").json()["status"] == "cancelled"
        assert refusal(server.post(BUNDLE)) == (507, "disk_full")
        assert server.client().get("/healthz").status_code == 503
        assert "badbatch_disk_full 1" in server.client().get("/metrics").text
        assert server.user.delete(f"/v1/jobs/{first}").status_code == 204
        assert server.client().get("/healthz").status_code == 200
        assert server.post(BUNDLE).status_code == 202 and (small_disk / "reserve").exists()


def test_deleting_works_while_another_writer_takes_all_that_is_freed(small_disk):
    over = threading.Event()

    def fill():
        with contextlib.suppress(OSError), (small_disk / "other").open("ab", 0) as file:
            while True:
                file.write(bytes(4096))

    def keep_filling():
        while not over.wait(0.001):
            fill()

    with Server(small_disk.parent, "--workers", 0, BADBATCH_SWEEP_SECONDS="0.05") as server:
        long = REPORT.model_copy(update={"notes": ["a long note " * 8000]})
        job_ids = [ended(server, long, minimal_pt=os.urandom(100_000)) for _ in range(30)]
        (writer := threading.Thread(target=keep_filling)).start()
        try:
            eventually(lambda: not (small_disk / "reserve").exists())
            for job_id in job_ids:
                fill()
                for _ in range(20):  # more in all than the database's log has room for
                    server.worker.post("/internal/check-in", json=WORKER.model_dump())
                assert server.user.delete(f"/v1/jobs/{job_id}").status_code == 204
        finally:
            over.set()
            writer.join()
        assert server.stored() == []
