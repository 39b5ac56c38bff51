"""Uses every public name, argument, flag and route of release 0.1.0. Run it in an empty folder.

It passes on that release, and must pass unedited on every later one. So it checks fields, types,
statuses and that the bad value is named, and never the wording of a cause or a note.
"""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import warnings
import zipfile
from datetime import datetime
from pathlib import Path

import httpx
import pytest
import torch
from torch import nn

import badbatch

BADBATCH = [sys.executable, "-c", "from badbatch.cli import main; raise SystemExit(main())"]
RESULT_FILES = {"report.json", "report.md", "minimal.pt", "test_reproducer.py"}
REPORT_FIELDS = {
    **dict.fromkeys(("version", "trials", "checks", "restarts"), int),
    **dict.fromkeys(("outcome", "evidence", "device", "cause", "control"), str),
    **dict.fromkeys(("failure", "offenders", "elements"), dict),
    **dict.fromkeys(("values_that_matter", "shapes", "axes", "history"), list),
    **dict.fromkeys(("other_failures", "notes"), list),
    **dict.fromkeys(("minimal", "test_verified"), bool),
    "likely_fix": str | None,
    "matches_log": bool | None,
    "rate": float | None,
    "seconds": float,
}

NETS = """\
import torch

import badbatch


class Rows:
    def __init__(self, rows):
        self.text = ";".join(map(str, rows))

    def split(self):
        return [torch.tensor([int(word)]) for word in self.text.split(";") if word]


badbatch.register_adapter(
    Rows,
    split=lambda rows: rows.split(),
    join=lambda original, rows: Rows(int(each) for row in rows for each in row),
)


def look_up_rows(rows):
    return torch.zeros(10)[torch.cat(rows.split())]


def build(words):
    return torch.nn.Embedding(words, 4)
"""
TRAIN = """\
import sys

import torch

model = torch.nn.Embedding(10, 4)
for last in (9, int(sys.argv[2])):
    model(torch.tensor([[1, 2], [3, last]])).sum().backward()
"""
LOG = (
    "../aten/src/ATen/native/cuda/Indexing.cu:1308: indexSelectLargeIndex: block: [0,0,0], "
    "thread: [0,0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n"
    "RuntimeError: CUDA error: device-side assert triggered\n"
)
IDS = torch.tensor([[1, 2, 3], [4, 17, 6]])  # for a table of 10 rows
OPTIONS = {
    "code": ["nets.py"],
    "state": "weights.pt",
    "log": "error.log",
    "device": "cpu",
    "axis": ["rows=inputs:0"],
    "budget": 60,
    "expect": "fixed",
    "redact": True,
}
FACTORY = {"model": "nets:build", "model_kwargs": {"words": 10}}


def write_inputs():
    for name, text in (("nets.py", NETS), ("train.py", TRAIN), ("error.log", LOG)):
        Path(name).write_text(text)
    table = nn.Embedding(10, 4)
    torch.save(IDS, "ids.pt")
    torch.save(table, "table.pt")
    torch.save(table.state_dict(), "weights.pt")
    torch.save({"model": "nets:build", "inputs": IDS}, "factory.pt")


def command(*words, status=0, stdin=""):
    done = subprocess.run([*BADBATCH, *words], input=stdin, capture_output=True, text=True)
    assert done.returncode == status, (words, done.returncode, done.stdout, done.stderr)
    return done


def check_report(fields):
    for name, kind in REPORT_FIELDS.items():
        assert isinstance(fields[name], kind), (name, fields[name])
    assert (fields["version"], fields["outcome"], fields["evidence"]) == (1, "shrunk", "observed")
    assert "17" in fields["cause"] and fields["test_verified"] and fields["device"] == "cpu"
    assert fields["failure"].keys() >= {"kind", "op", "module", "line", "message"}
    assert fields["offenders"].keys() >= {"count", "rows", "cells"}
    assert fields["shapes"][0].keys() >= {"path", "before", "after"}
    assert fields["axes"][0].keys() >= {"name", "dims", "size", "kept"}
    assert fields["elements"]["after"] < fields["elements"]["before"]


def check_folder(out):
    assert {path.name for path in Path(out).iterdir()} >= RESULT_FILES
    fields = json.loads(Path(out, "report.json").read_text())
    check_report(fields)
    return fields


def check_options_took_effect(out):
    fields = check_folder(out)
    assert [(axis["name"], axis["kept"]) for axis in fields["axes"]] == [("rows", [[1, 2]])]
    assert fields["matches_log"] is True


def use_guard():
    model = nn.ModuleDict({"words": nn.Embedding(10, 4)})
    with pytest.raises(badbatch.Violation) as caught, badbatch.guard():
        model["words"](IDS)
    violation = caught.value
    assert isinstance(violation, RuntimeError) and isinstance(violation, IndexError)
    assert (violation.kind, violation.op) == ("index_out_of_range", "aten.embedding")
    assert (violation.argument, violation.value, violation.count) == ("indices", 17, 1)
    assert (tuple(violation.coordinates), tuple(violation.valid)) == ((1, 1), (0, 9))
    assert isinstance(violation.module, str) and Path(__file__).name in violation.line
    assert "srcIndex" in violation.cuda_text

    too_many_rows = torch.zeros(65536, 1, 3, 3)
    with warnings.catch_warnings(record=True) as issued, badbatch.guard():
        warnings.simplefilter("always")
        nn.functional.fractional_max_pool2d(too_many_rows, 2, output_size=1)
    assert [each.category for each in issued] == [badbatch.LimitWarning]
    with pytest.raises(badbatch.Violation) as caught, badbatch.guard(strict=True):
        nn.functional.fractional_max_pool2d(too_many_rows, 2, output_size=1)
    assert caught.value.kind.endswith("_limit")


def use_capture():
    model = nn.Embedding(10, 4)
    with pytest.raises(IndexError), badbatch.capture(model, out="captured") as capture:
        model(IDS)
    assert capture.path.samefile("captured/bundle.pt")

    @badbatch.capture(model)
    def step(model, batch):
        return model(batch)

    assert step(model, IDS[:1]).shape == (1, 3, 4)
    with pytest.raises(IndexError):
        step(model, IDS)
    assert Path("badbatch-out/bundle.pt").is_file()


def use_save():
    model = nn.Embedding(10, 4)
    keys = {
        "state_dict": model.state_dict(),
        "targets": torch.zeros(2, 3, 4),
        "loss_fn": nn.MSELoss(),
        "method": "forward",
        "backward": True,
        "rng_state": torch.get_rng_state(),
        "cuda_rng_state": torch.zeros(16, dtype=torch.uint8),
        "autocast": "bfloat16",
    }
    badbatch.save("saved.pt", model, (IDS,), notes=["A note of mine."], **keys)
    assert torch.load("saved.pt", weights_only=False).keys() >= {"model", "inputs", *keys}
    with zipfile.ZipFile("saved.pt") as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/badbatch.json"))
        record = json.loads(archive.read(name))
    assert record.keys() >= {"format", "sources", "script", "versions", "notes", "has_bytecode"}

    badbatch.save({"model": model, "inputs": IDS, "step": torch.nn.Embedding.forward}, "step.pt")
    assert torch.equal(torch.load("step.pt", weights_only=False)["inputs"], IDS)
    with pytest.raises(badbatch.BadInput) as caught:
        badbatch.save("refused.pt", model, IDS, labels=IDS)
    error = caught.value
    assert isinstance(error, badbatch.BadbatchError)
    assert all(isinstance(text, str) for text in (error.code, error.message, error.remedy))


def use_shrink_on_live_objects():
    sys.path.insert(0, os.getcwd())
    import nets

    report = badbatch.shrink(
        nets.look_up_rows,
        nets.Rows([1, 2, 17, 3]),  # only its adapter can cut it
        targets=None,
        backward=False,
        notes=["A note of mine."],
        code="nets.py",
        out="live",
        quiet=True,
    )
    assert isinstance(report, badbatch.Report) and report.elements.after == 1
    assert "A note of mine." in report.notes
    assert "17" in str(report) and "17" in report._repr_html_()
    check_folder("live")
    stored = badbatch.Report.model_validate_json(Path("live/report.json").read_text())
    assert stored.cause == report.cause


def use_local_commands():
    assert badbatch.__version__ in command("--version").stdout
    assert "shrink" in command("--help").stdout
    flags = "--code nets.py --model nets:build --state weights.pt --log error.log --device cpu"
    flags += " --axis rows=inputs:0 --budget 60 --expect fixed --redact --json --out flags"
    printed = command("shrink", "ids.pt", "--model-kwargs", '{"words": 10}', *flags.split()).stdout
    check_report(json.loads(printed))
    check_options_took_effect("flags")
    assert len(command("shrink", "ids.pt", "--budget", "0", status=2).stderr.splitlines()) == 2

    assert "embedding" in command("explain", "error.log").stdout.lower()
    assert "embedding" in command("explain", "-", stdin=LOG).stdout.lower()

    assert "17" in command("run", "-o", "run", "train.py", "--last", "17", status=1).stdout
    assert Path("run/bundle.pt").is_file()
    check_folder("run")
    command("run", "--out", "healthy", "-m", "train", "--last", "9")


@contextlib.contextmanager
def serving():
    """Yields the service's URL. BADBATCH_TOKEN is then the token of the user `ada`."""
    token = command("token", "create", "ada", "--data", "data").stdout.strip()
    flags = "--host 127.0.0.1 --port 0 --data data --workers 1 --device cpu"
    serve = [*BADBATCH, "serve", *flags.split()]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            os.environ["BADBATCH_TOKEN"] = token
            yield re.search(r"serving at (\S+),", server.stdout.readline())[1]
        finally:
            server.terminate()
    assert server.returncode == 0


def refusal(answer):
    error = answer.json()["error"]
    assert error.keys() >= {"code", "message", "remedy"}
    return answer.status_code, error["code"]


def use_open_routes(url):
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        for path in ("/", "/docs", "/healthz"):
            assert http.get(path).status_code == 200
        assert "/v1/jobs" in http.get("/openapi.json").json()["paths"]
        assert "badbatch_jobs" in http.get("/metrics").text
        assert refusal(http.get("/v1/jobs")) == (401, "unauthorized")


def use_job_routes(http):
    """Returns the id of a job that is done."""
    files = {"bundle": "ids.pt", "code": "nets.py", "state": "weights.pt", "log": "error.log"}
    texts = {"model": "nets:build", "model_kwargs": '{"words": 10}', "device": "cpu"}
    texts |= {"axis": "rows=inputs:0", "budget": "60", "expect": "fixed", "redact": "true"}
    form = {
        "files": {part: (name, Path(name).read_bytes()) for part, name in files.items()},
        "data": texts,
        "headers": {"Idempotency-Key": "once"},
    }
    answer = http.post("/v1/jobs", **form)
    assert answer.status_code == 202, answer.text
    job = http.get(answer.headers["Location"], params={"wait": 600}).json()
    assert http.post("/v1/jobs", **form).json()["id"] == job["id"]

    assert (job["name"], job["status"], job["attempts"]) == ("ids.pt", "done", 1)
    assert (job["waiting"], job["error"], job["cancel_requested"]) == (None, None, False)
    assert job["progress"].keys() >= {"phase", "trials", "elements"}
    for moment in ("created_at", "started_at", "ended_at"):
        assert datetime.fromisoformat(job[moment].replace("Z", "+00:00")).tzinfo
    check_report(job["report"])
    assert job["files"].keys() >= {*RESULT_FILES, "reproducer.zip"}
    contents = {name: http.get(f"/v1/jobs/{job['id']}/files/{name}") for name in job["files"]}
    archive = zipfile.ZipFile(io.BytesIO(contents["reproducer.zip"].content))
    assert all(archive.read(name) == contents[name].content for name in RESULT_FILES)
    return job["id"]


def use_routes_of_a_queued_job(http):
    bundle = {"bundle": ("ids.pt", Path("ids.pt").read_bytes())}
    texts = {"device": "cuda:0", "log": LOG}  # no worker has a GPU, so the job stays queued
    job = http.post("/v1/jobs", files=bundle, data=texts).json()
    path = f"/v1/jobs/{job['id']}"
    assert job["status"] == "queued" and job["waiting"]
    assert refusal(http.get(f"{path}/files/report.json")) == (409, "not_ready")

    page = http.get("/v1/jobs", params={"limit": 1}).json()
    assert [each["id"] for each in page["jobs"]] == [job["id"]]
    assert http.get(page["next"]).json()["next"] is None

    assert http.post(f"{path}/cancel").json()["status"] == "cancelled"
    assert http.delete(path).status_code == 204
    assert refusal(http.get(path)) == (404, "no_such_job")
    assert refusal(http.post("/v1/jobs", files=bundle, data={"budget": "0"})) == (422, "bad_option")
    assert refusal(http.post("/v1/jobs", files=bundle, data={"code": "x"})) == (422, "bad_part")
    assert refusal(http.post("/v1/jobs", json={})) == (415, "not_a_form")


def use_client(url, done_id):
    client = badbatch.Client(url, token=os.environ["BADBATCH_TOKEN"], quiet=True)
    done = client.wait(done_id)
    assert done.ended and done.error is None and done.files.keys() >= RESULT_FILES
    assert (done.progress.phase, done.progress.elements) == ("done", done.report.elements.after)
    assert done.progress.trials == done.report.trials
    assert isinstance(client.download(done_id, out="downloaded"), badbatch.Report)
    check_options_took_effect("downloaded")

    queued = client.submit("ids.pt", **OPTIONS | FACTORY | {"device": "cuda"})
    assert client.job(queued.id).waiting and not client.wait(queued.id, timeout=0).ended
    assert client.cancel(queued.id).status == "cancelled"
    with pytest.raises(badbatch.BadbatchError) as caught:
        client.download(queued.id)
    assert caught.value.code == "stopped"


def use_client_on_a_bad_bundle(url, http):
    client = badbatch.Client(url)
    with pytest.raises(badbatch.BadInput) as caught:
        client.shrink("error.log", out="failed", budget=60)
    raised, job = caught.value, client.job(http.get("/v1/jobs").json()["jobs"][0]["id"])
    assert (job.status, job.error.code) == ("failed", raised.code)
    assert (job.error.message, job.error.remedy) == (raised.message, raised.remedy)


def use_shrink_on_a_service(url):
    kwargs = FACTORY["model_kwargs"]
    badbatch.shrink("factory.pt", model_kwargs=kwargs, server=url, out="remote", **OPTIONS)
    check_options_took_effect("remote")
    printed = command("shrink", "ids.pt", "--model", "table.pt", "--server", url, "-o", "o").stdout
    assert "17" in printed
    check_folder("o")


def use_service_commands(url):
    token = command("token", "create", "box", "--worker", "--data", "data").stdout.strip()
    listed = command("token", "list", "--data", "data").stdout.splitlines()
    assert [line.split()[:2] for line in listed] == [["ada", "user"], ["box", "worker"]]
    # A worker of its own needs Redis. Without it, the command gets as far as saying so.
    os.environ["BADBATCH_WORKER_TOKEN"] = token
    said = command("worker", "--server", url, "--device", "cpu", status=2).stderr
    assert "BADBATCH_BROKER_URL" in said
    command("token", "revoke", "ada", "--data", "data")
    command("shrink", "ids.pt", "--server", url, status=2)


def main():
    write_inputs()
    use_guard()
    use_capture()
    use_save()
    use_shrink_on_live_objects()
    use_local_commands()
    with serving() as url:
        use_open_routes(url)
        headers = {"Authorization": f"Bearer {os.environ['BADBATCH_TOKEN']}"}
        with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=620) as http:
            done_id = use_job_routes(http)
            use_routes_of_a_queued_job(http)
            use_client(url, done_id)
            use_client_on_a_bad_bundle(url, http)
        use_shrink_on_a_service(url)
        use_service_commands(url)


if __name__ == "__main__":
    main()
