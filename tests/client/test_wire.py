"""What the client sends and believes, against a service that is scripted to misbehave."""

import io
import json
import shutil
import threading
import zipfile
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from badbatch import BadbatchError, BadInput, Client
from badbatch.client.remote import connection

QUEUED = {"id": "1", "status": "queued", "progress": {"phase": "queued"}, "files": {}}
REPORT = {"outcome": "shrunk", "device": "cpu", "cause": "", "elements": {"before": 2, "after": 1}}
REPORT |= dict.fromkeys(("trials", "checks", "restarts", "seconds"), 1)
NO_JOBS, DROP, DOWN = {"jobs": [], "max_upload": 1 << 30}, None, "down"


class Scripted(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.headers, body))
        if self.server.answers and (answer := self.server.answers.pop(0)) is not DROP:
            self.send_response(503 if answer is DOWN else 200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = answer


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(connection, "RETRY_SECONDS", 0)
    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.client = [], Client(f"http://127.0.0.1:{server.server_port}", "token")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def parts(headers, body):
    form = message_from_bytes(f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode() + body)
    return {
        part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True)
        for part in form.get_payload()
    }


def test_an_upload_whose_answer_is_lost_is_repeated_under_the_same_key(service, bundle):
    service.answers = [NO_JOBS, DROP, QUEUED]
    assert service.client.submit(bundle, model="nets:build", model_kwargs={"n": 2}).id == "1"
    _, (first, body), (second, again) = service.seen
    assert first["Idempotency-Key"] and first["Idempotency-Key"] == second["Idempotency-Key"]
    sent = parts(second, again)
    assert parts(first, body) == sent and sent["bundle"] == bundle.read_bytes()
    assert (sent["model"], sent["model_kwargs"]) == (b"nets:build", b'{"n": 2}')


@pytest.mark.parametrize(
    ("code", "names"),
    [("app", ["app/net.py", "app/pkg/__init__.py"]), ("train-v2.py", ["train-v2.py"])],
)
def test_only_python_source_is_sent(service, bundle, tmp_path, code, names):
    private = ("app/.env", "app/data.csv", "app/.git/hook.py", "app/env/pyvenv.cfg", "app/env/x.py")
    for name in (*names, *private):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    service.answers = [NO_JOBS, QUEUED]
    service.client.submit(bundle, code=tmp_path / code)
    assert zipfile.ZipFile(io.BytesIO(parts(*service.seen[1])["code"])).namelist() == names


@pytest.mark.parametrize("code", ["app/net.py", "app", "app.zip"])
def test_source_is_sent_without_its_secrets(service, bundle, tmp_path, code):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/net.py").write_text("API_KEY = 'hunter2'\nPAD_TOKEN = '<pad>'\n")
    shutil.make_archive(tmp_path / "app", "zip", tmp_path, "app")
    service.answers = [NO_JOBS, QUEUED]
    service.client.submit(bundle, code=tmp_path / code)
    sent = parts(*service.seen[1])["code"]
    if not code.endswith(".py"):
        sent = zipfile.ZipFile(io.BytesIO(sent)).read("app/net.py")
    assert sent == b"API_KEY = '*******'\nPAD_TOKEN = '<pad>'\n"


def test_only_known_names_are_written_and_a_dropped_download_is_repeated(service, tmp_path):
    files = dict.fromkeys(("report.md", "conftest.py", "../beside.txt"), "/elsewhere")
    service.answers = [QUEUED | {"status": "done", "report": REPORT, "files": files}, DROP, "text"]
    service.client.download("1", tmp_path / "out")
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "out", tmp_path / "out/report.md"]


@pytest.mark.parametrize(
    ("code", "kind"),
    [("no_model", BadInput), ("worker_lost", BadbatchError), ("memory_limit", BadbatchError)],
)
def test_a_failed_job_raises_its_reason(service, tmp_path, code, kind):
    error = {"code": code, "message": "What.", "remedy": "How."}
    service.answers = [QUEUED | {"status": "failed", "error": error}]
    with pytest.raises(BadbatchError) as raised:
        service.client.download("1", tmp_path)
    assert (raised.type, str(raised.value)) == (kind, "What.\nHow.")


def test_patience_with_a_lost_service_ends(service, monkeypatch):
    monkeypatch.setattr(connection, "MAX_RETRY_SECONDS", 0)
    service.answers = [QUEUED]
    with pytest.raises(BadbatchError, match="has stopped answering"):
        service.client.wait("1")


def test_a_first_call_waits_through_a_short_outage(service, monkeypatch):
    service.answers = [DOWN, DOWN, DOWN, DROP, QUEUED]
    with monkeypatch.context() as patch, pytest.raises(BadInput, match="status 503"):
        patch.setattr(connection, "FIRST_RETRY_SECONDS", 0)
        service.client.job("1")
    assert service.client.job("1").id == "1"
