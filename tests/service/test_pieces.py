"""A large file goes in pieces: none is sent twice, and none outlasts the last that needs it."""

import hashlib
import io
import os
import random
import subprocess
import zipfile
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest

import badbatch
from badbatch.client.remote.connection import Connection
from badbatch.contract.pieces import LIST_TYPE, PIECE_BYTES, Cutter
from badbatch_api.protocol import PartInfo, Submission
from badbatch_api.store.database import open_database
from badbatch_api.store.files import LOOSE_SECONDS, Draft, FileStore
from badbatch_api.store.jobs import JobStore
from badbatch_api.store.pairing import pair
from badbatch_api.store.storage import Storage
from badbatch_worker.api_client import Claim, check_in, connect
from badbatch_worker.kept_files import KeptFiles
from service.harness import BADBATCH, TOKEN, WORKER, WORKER_TOKEN, Server, refusal


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("p"), "--workers", 0, BADBATCH_MAX_UPLOAD="80M") as server:
        yield server


@pytest.fixture(scope="module")
def ada(server):
    command = [BADBATCH, "token", "create", "ada", "--data", server.data]
    return server.client(subprocess.check_output(command, text=True).strip())


@pytest.fixture
def puts(monkeypatch):
    """Counts the pieces that the client sends. `on_each` may raise in place of one."""
    puts, request = SimpleNamespace(count=0, on_each=lambda: None), Connection.request

    def counted(self, method, path, **details):
        if method == "PUT":
            puts.on_each()
            puts.count += 1
        return request(self, method, path, **details)

    monkeypatch.setattr(Connection, "request", counted)
    return puts


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def post_list(user, *digests):
    return user.post("/v1/jobs", files={"bundle": ("b.pt", "\n".join(digests), LIST_TYPE)})


@pytest.mark.parametrize("size", [0, 1, PIECE_BYTES, PIECE_BYTES + 1, 2 * PIECE_BYTES])
def test_the_cuts_do_not_depend_on_the_writes(size):
    draw, pieces = random.Random(size), []
    source, cutter = io.BytesIO(data := draw.randbytes(size)), Cutter(pieces.append)
    while block := source.read(draw.randrange(1, PIECE_BYTES * 3 // 2)):
        cutter.write(block)
    cutter.close()
    assert pieces == [data[at : at + PIECE_BYTES] for at in range(0, size or 1, PIECE_BYTES)]


def test_an_upload_that_was_cut_goes_on_and_none_is_sent_again(server, puts, tmp_path):
    def interrupt():
        if puts.count >= 2:
            raise KeyboardInterrupt

    (bundle := tmp_path / "bundle.pt").write_bytes(data := os.urandom(8 * PIECE_BYTES + 5))
    client, puts.on_each = badbatch.Client(server.url, TOKEN, quiet=True), interrupt
    with pytest.raises(KeyboardInterrupt):
        client.submit(bundle)
    puts.on_each = lambda: None
    job_ids = [client.submit(bundle).id for _ in range(2)]
    assert puts.count == 9
    for job_id in job_ids:
        assert server.received(job_id)[1] == {"bundle.pt": data}
        server.user.delete(f"/v1/jobs/{job_id}")
    assert not any(each.stat().st_size == PIECE_BYTES for each in server.stored())


def test_shards_are_zipped_on_the_way_and_known_again_whatever_their_dates(server, puts, tmp_path):
    (bundle := tmp_path / "bundle.pt").write_bytes(b"small")
    shards = {tmp_path / f"{n}.safetensors": os.urandom(5 << 20) for n in range(2)}
    outages = [httpx.ReadError("reset")]

    def fail_once():
        if outages:
            raise outages.pop()

    puts.on_each = fail_once
    for date in (1e9, 2e9):
        for shard, data in shards.items():
            shard.write_bytes(data)
            os.utime(shard, (date, date))
        job = badbatch.Client(server.url, TOKEN, quiet=True).submit(bundle, state=shards)
    with zipfile.ZipFile(io.BytesIO(server.received(job.id)[1]["state"])) as archive:
        assert [*map(archive.read, archive.namelist())] == [*shards.values()]
    assert puts.count == 2


def test_a_piece_is_checked_and_is_its_owners_alone(server, ada):
    digest = sha256(data := os.urandom(PIECE_BYTES))
    url, asked = f"/v1/pieces/{digest}", {"digests": [digest]}
    assert refusal(server.user.put(url, content=b"other")) == (422, "bad_digest")
    assert refusal(server.user.put(url, content=data + b"!")) == (413, "too_large")
    assert server.user.put(url, content=data).status_code == 204
    assert server.user.post("/v1/pieces/missing", json=asked).json() == {"digests": []}
    assert ada.post("/v1/pieces/missing", json=asked).json() == asked
    assert refusal(post_list(ada, digest)) == (409, "missing_piece")
    assert refusal(post_list(server.user, "../x")) == (422, "bad_part")
    server.user.put(f"/v1/pieces/{sha256(b'short')}", content=b"short")
    assert refusal(post_list(server.user, sha256(b"short"), digest)) == (422, "bad_part")
    assert refusal(post_list(server.user, *[digest] * 11)) == (413, "too_large")
    job_ids = [post_list(server.user, digest).json()["id"], server.submit(("bundle", "b.pt", data))]
    job_ids.append(ada.post("/v1/jobs", files={"bundle": ("b.pt", data)}).json()["id"])
    listed, whole, hers = (server.received(each)[0].parts["bundle.pt"] for each in job_ids)
    assert listed == whole != hers


@pytest.mark.parametrize("size", [100, PIECE_BYTES + 100], ids=["in_the_form", "in_pieces"])
def test_a_file_that_the_storage_has_lost_can_be_sent_again(server, tmp_path, size):
    (bundle := tmp_path / "bundle.pt").write_bytes(data := os.urandom(size))
    client, others = badbatch.Client(server.url, TOKEN, quiet=True), server.stored()
    first = client.submit(bundle)
    for piece in {*server.stored()} - {*others}:
        piece.unlink()
    for job in (client.submit(bundle), first):
        assert server.received(job.id)[1] == {"bundle.pt": data}
        server.user.delete(f"/v1/jobs/{job.id}")


def test_a_workers_download_goes_on_and_it_hears_of_a_deletion(server, tmp_path):
    job_id = server.submit(("bundle", "b.pt", data := os.urandom(PIECE_BYTES + 100)))
    with closing(connect(server.url, WORKER_TOKEN)) as client:
        claim = Claim.take(client, job_id, WORKER)
        for kept in (0, 7, PIECE_BYTES, PIECE_BYTES + 7):
            (path := tmp_path / str(kept)).write_bytes(bytes(kept))
            claim.download("bundle.pt", path)
            assert path.read_bytes() == bytes(kept) + data[kept:]
        assert check_in(client, WORKER, (job_id,)).deleted == ()
        server.user.delete(f"/v1/jobs/{job_id}")
        assert check_in(client, WORKER, (job_id,)).deleted == (job_id,)


def test_a_worker_keeps_a_file_until_it_is_changed_crowded_out_or_deleted(tmp_path):
    kept, path = KeptFiles(2 * PIECE_BYTES), tmp_path / "weights"

    def is_fetched(job_id, letter):
        path.unlink(missing_ok=True)
        data, fetches = letter.encode() * PIECE_BYTES, []
        part = PartInfo(size=len(data), identity=letter * 64)
        kept.place(job_id, part, path, lambda: fetches.append(path.write_bytes(data)))
        assert path.read_bytes() == data
        return bool(fetches)

    with closing(kept):
        assert is_fetched("1", "a") and not is_fetched("2", "a")
        with path.open("r+b") as file:
            file.write(b"changed by the job")
        assert [is_fetched(x, x) for x in "abacab"] == [True, True, False, True, False, True]
        kept.drop_those_of(["a"])
        assert kept.job_ids() == ("b",) and path.stat().st_nlink == 2
    assert path.stat().st_nlink == 1


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_any_order_of_uploads_and_deletions_loses_nothing_and_leaves_nothing(
    request, tmp_path, kind
):
    url = None
    if kind == "postgresql":
        url = request.getfixturevalue("postgres").new_database().replace(":", "+psycopg:", 1)
    database, storage, clock = open_database(tmp_path, url), Storage.folder(tmp_path), [0.0]
    pair(database, storage)
    files, store = FileStore(database, storage, lambda: clock[0]), JobStore(database, 30)
    draw, drafts, jobs = random.Random(0), [], {}
    for _ in range(300):
        owner, data = draw.choice(["ada", "bob"]), draw.choice([b"a", b"bb", b"ccc", b"dddd"])
        match draw.choice(["begin", "append", "append", "add", "drop", "delete", "loose"]):
            case "begin":
                drafts.append((Draft(files, owner), owner, []))
            case "append" if drafts:
                draft, _, written = draw.choice(drafts)
                draft.append("file", data)
                written.append(data)
            case "add" | "drop" as end if drafts:
                draft, owner, written = drafts.pop(0)
                if end == "add" and written:
                    job, _ = store.add(owner, None, 999, Submission(name="", bundle=""), draft)
                    jobs[job.id, owner] = b"".join(written)
                draft.close()
            case "delete" if jobs:
                store.delete(*(key := draw.choice([*jobs])))
                del jobs[key]
            case "loose":
                files.keep_loose(owner, sha256(data), data)
        files.delete_dropped()
        assert {key: files.of_job(key[0])["file"].read() for key in jobs} == jobs
    for key in jobs:
        store.delete(*key)
    clock[0] += LOOSE_SECONDS + 1
    files.expire()
    files.delete_dropped()
    assert [each.name[:5] for each in (tmp_path / "pieces").iterdir()] == ["mark-"]
