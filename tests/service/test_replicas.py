"""Two APIs on one PostgreSQL, Redis and S3 server, with the test in the worker's place."""

import contextlib
import io
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from redis import Redis as RedisClient

from badbatch_api.http.examples import REPORT
from badbatch_worker.api_client import Claim, check_in, connect
from service.bucket import Bucket
from service.harness import (
    BUNDLE,
    WORKER,
    WORKER_TOKEN,
    Command,
    Redis,
    Server,
    eventually,
    refusal,
)


@pytest.fixture(scope="module")
def settings(tmp_path_factory, postgres, bucket):
    redis = Redis(tmp_path_factory.mktemp("redis"))
    yield bucket.variables | {
        "BADBATCH_STORAGE_URL": bucket.new_url(),
        "BADBATCH_DATABASE_URL": postgres.new_database(),
        "BADBATCH_BROKER_URL": redis.url,
        "BADBATCH_MAX_QUEUED": "5",
        "BADBATCH_SWEEP_SECONDS": "0.1",
    }
    redis.kill()


@pytest.fixture(scope="module")
def both(tmp_path_factory, settings):
    """They start together, on an empty database."""
    folder = tmp_path_factory.mktemp("replicas")
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: Server(folder, "--workers", 0, **settings), "12")
    with first, second:
        yield first, second
    assert not first.data.exists()


@pytest.fixture
def objects(both, bucket, settings):
    """Lists the bucket's pieces. Once the test's jobs are deleted, there must be none."""

    def objects():
        keys = bucket.files.find(settings["BADBATCH_STORAGE_URL"])
        return [key for key in keys if "/mark-" not in key]

    yield objects
    for job in both[0].user.get("/v1/jobs").json()["jobs"]:
        both[0].user.delete(f"/v1/jobs/{job['id']}").raise_for_status()
    assert objects() == []


def test_each_step_of_a_job_may_go_to_either(both, objects):
    first, second = both
    weights = os.urandom(9 << 20)
    job_id = first.submit(BUNDLE, ("state", "w.pt", weights))
    assert len(objects()) == 3 and "No worker" in first.job(job_id)["waiting"]
    with closing(connect(second.url, WORKER_TOKEN)) as client, ThreadPoolExecutor() as pool:
        check_in(client, WORKER)
        assert first.job(job_id)["waiting"] is None
        waiting = pool.submit(first.job, job_id, wait=600)  # beyond the client's patience
        reply, parts = second.received(job_id)
        assert parts == {"bundle.pt": BUNDLE[2], "state.pt": weights}
        claim = Claim(client, job_id, reply.lease, reply.submission, reply.parts)
        claim.upload("minimal.pt", io.BytesIO(weights[::-1]))
        claim.end(REPORT)
        assert waiting.result()["status"] == "done"
    assert first.file(job_id, "minimal.pt").content == weights[::-1]


def test_a_job_outlives_the_api_that_took_it(both, settings, objects, tmp_path):
    with Server(tmp_path, "--workers", 0, **settings) as third:
        job_id = third.submit(BUNDLE)
        third.process.kill()
    assert both[0].received(job_id)[1] == {"bundle.pt": BUNDLE[2]}


def test_they_share_a_users_limit_and_keys(both, objects):
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: both[n % 2].post(BUNDLE, key=str(n // 2)), range(16)))
    assert {answer.status_code for answer in answers} == {202, 429}
    assert len({answer.headers.get("Location") for answer in answers} - {None}) == 5
    assert len(both[1].user.get("/v1/jobs").json()["jobs"]) == 5


def test_neither_purges_the_queue(both, settings, objects):
    with RedisClient.from_url(settings["BADBATCH_BROKER_URL"]) as redis:
        for _ in range(3):
            both[0].submit(BUNDLE, device="cuda")
        eventually(lambda: redis.llen("cuda") >= 3)
        redis.pipeline().delete("cuda").lpush("cuda", "of another replica").execute()
        eventually(lambda: redis.llen("cuda") >= 4)
        assert b"of another replica" in redis.lrange("cuda", 0, -1)


def test_a_download_whose_piece_is_gone_does_not_look_whole(both, bucket, objects):
    job_id = both[0].submit(("bundle", "b.pt", os.urandom(9 << 20)))
    bucket.files.rm_file(min(objects(), key=bucket.files.size))
    with pytest.raises(httpx.RemoteProtocolError):
        both[1].received(job_id)


@pytest.mark.parametrize(
    ("changed", "says"),
    [
        ({"BADBATCH_STORAGE_URL": ""}, "are not in"),
        ({"BADBATCH_STORAGE_URL": "s3://badbatch/other"}, "badbatch move-data"),
        ({"BADBATCH_STORAGE_URL": "s3://key:secret@host"}, "not the URL of an S3 bucket"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "AWS_*"),
    ],
)
def test_a_replica_with_other_storage_does_not_start(both, settings, tmp_path, changed, says):
    with Command(tmp_path, "serve", "--port", 0, "--workers", 0, **settings | changed) as serve:
        assert serve.process.wait() == 2 and says in serve.output and "secret" not in serve.output


@pytest.mark.parametrize("keeps_sqlite", [True, False])
def test_a_folder_moves_to_a_bucket_and_says_what_can_go(bucket, postgres, tmp_path, keeps_sqlite):
    settings = bucket.variables | {"BADBATCH_STORAGE_URL": bucket.new_url()}
    settings["BADBATCH_DATABASE_URL"] = "" if keeps_sqlite else postgres.new_database()
    with Server(tmp_path, "--workers", 0) as server:
        job_id = server.submit(BUNDLE)
        with Command(tmp_path, "move-data", **settings) as move:
            assert move.process.wait() == 2 and "Another `badbatch serve`" in move.output
    with Command(tmp_path, "move-data", **settings) as move:
        assert move.process.wait() == 0
    unused = move.output.partition("you can delete ")[2].rstrip(".\n").split(", ")
    with Server(tmp_path, "--workers", 0, **settings) as server:
        subprocess.run(["rm", "-r", *unused], cwd=tmp_path, check=True)
        for each in (job_id, server.submit(BUNDLE)):
            assert server.received(each)[1] == {"bundle.pt": BUNDLE[2]}
    assert not (server.data / "pieces").exists()
    assert (server.data / "jobs.db").exists() == keeps_sqlite


def test_while_the_bucket_is_down_uploads_are_told_to_wait_and_deleting_works(tmp_path):
    (tmp_path / "s3").mkdir()
    with contextlib.ExitStack() as stack:
        stack.callback((bucket := Bucket(tmp_path / "s3")).kill)
        settings = bucket.variables | {"BADBATCH_STORAGE_URL": bucket.new_url()}
        server = stack.enter_context(Server(tmp_path, "--workers", 0, **settings))
        job_id = server.submit(BUNDLE)
        bucket.kill()
        assert refusal(server.post(("bundle", "b.pt", b"new"))) == (503, "no_storage")
        assert server.user.delete(f"/v1/jobs/{job_id}").status_code == 204
