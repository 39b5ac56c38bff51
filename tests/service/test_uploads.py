import os

import pytest

from badbatch.contract.options import Options
from service.harness import BUNDLE, FORM, OPENING, TOKEN, WORKER_TOKEN, eventually


def received(api, job_id):
    claim, parts = api.received(job_id)
    return claim.submission, parts


def test_every_part_reaches_the_worker_intact(api):
    weights = os.urandom(17 << 20) + b"\r\n--"
    job_id = api.submit(
        BUNDLE,
        ("code", "modèle.py", b"x = 1"),
        ("code", "my package.zip", b"PK"),
        ("state", "w.safetensors", weights),
        ("axis", None, "batch=inputs[0]:0,targets:0"),
        ("axis", None, "time=inputs[0]:1"),
        model="nets.text:build",
        model_kwargs='{"clip": Infinity}',
        log="CUDA error\n" * 20_000,
        device="cuda:1",
        budget="2.5",
        expect="fixed",
        redact="true",
    )
    submission, parts = received(api, job_id)
    assert parts == {
        "bundle.pt": BUNDLE[2],
        "code/modèle.py": b"x = 1",
        "code/2.zip": b"PK",
        "state.safetensors": weights,
        "log": b"CUDA error\n" * 20_000,
    }
    assert submission.factory == "nets.text:build"
    axes = ("batch=inputs[0]:0,targets:0", "time=inputs[0]:1")
    assert submission.options == Options({"clip": float("inf")}, "cuda:1", axes, 2.5, "fixed", True)


def test_a_file_name_is_shown_but_never_becomes_a_path(api):
    job_id = api.submit(("bundle", "../../<b>.x", b"data"), ("model", "/srv/net.pt", b"net"))
    assert api.job(job_id)["name"] == "../../<b>.x"
    assert received(api, job_id)[1] == {"bundle": b"data", "model.pt": b"net"}


def test_fields_that_a_browser_leaves_blank_are_ignored(api):
    submission, parts = received(api, api.submit(BUNDLE, code="", model="", log="", budget=""))
    assert (list(parts), submission.factory, submission.options) == (["bundle.pt"], None, Options())


@pytest.mark.parametrize(
    ("parts", "says"),
    [
        ([("device", None, "cpu")], "no `bundle`"),
        ([("bundle", "b.pt", b"")], "is empty"),
        ([("bundle", None, "b.pt")], "bundle=@FILE"),
        ([BUNDLE, BUNDLE], "too many `bundle`"),
        ([BUNDLE, ("state", "w.pt", b"")], "is empty"),
        ([BUNDLE, ("batch", "b.pt", b"x")], "No part is called 'batch'"),
        ([BUNDLE, ("code", ".hidden.py", b"")], "cannot be called"),
        ([BUNDLE, ("code", "../model.py", b"")], "cannot be called"),
        ([BUNDLE, ("code", "m" * 300 + ".py", b"")], "cannot be called"),
        ([BUNDLE, ("code", "model.so", b"")], "cannot be called"),
        ([BUNDLE, ("bundle", "other.pt", b"x")], "'bundle.pt' and 'other.pt'"),
        ([BUNDLE, ("code", "a.py", b""), ("code", "a.py", b"")], "Two `code` parts"),
        ([BUNDLE, ("model", None, "/srv/model.pt")], "package.module:factory"),
        ([BUNDLE, ("model_kwargs", None, "[1]")], "a JSON object"),
        ([BUNDLE, ("model_kwargs", None, " " * 70_000)], "bytes of text"),
        ([BUNDLE, ("device", None, "tpu")], "cuda:N"),
        ([BUNDLE, ("axis", None, "batch")], "NAME=PATH:DIM"),
        ([BUNDLE, ("budget", None, "soon")], "seconds above 0"),
        ([BUNDLE, ("budget", None, "nan")], "seconds above 0"),
        ([BUNDLE, ("role", None, "0:none")], "`from_job`"),
        ([BUNDLE, ("redact", None, "maybe")], "true or false"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_is_refused_and_leaves_nothing(api, parts, says):
    before = api.stored()
    answer = api.post(*parts)
    error = answer.json()["error"]
    assert answer.status_code == 422
    assert says in f"{error['message']} {error['remedy']}"
    assert api.stored() == before


@pytest.mark.parametrize(
    ("kind", "body", "status", "code"),
    [
        ("application/octet-stream", b"data", 415, "not_a_form"),
        ("multipart/form-data", b"data", 415, "not_a_form"),
        (FORM, b"--B\r\nnot a header\r\n\r\n", 400, "bad_form"),
        (FORM, OPENING, 400, "cut_off"),
        (FORM, b"", 400, "cut_off"),
    ],
)
def test_a_broken_body_is_refused(api, kind, body, status, code):
    before = api.stored()
    answer = api.user.post("/v1/jobs", content=body, headers={"Content-Type": kind})
    assert (answer.status_code, answer.json()["error"]["code"]) == (status, code)
    assert api.stored() == before


def test_a_dropped_upload_leaves_nothing(api):
    before = api.stored()
    with api.begin("POST", "/v1/jobs", TOKEN, 1 << 30, OPENING + os.urandom(10 << 20)):
        eventually(lambda: api.stored() != before)
    assert eventually(lambda: api.stored() == before)


@pytest.mark.parametrize(
    ("path", "token"),
    [("/v1/jobs", "wrong"), ("/v1/jobs", WORKER_TOKEN), ("/internal/jobs/1/end", TOKEN)],
)
def test_the_token_is_checked_before_the_body_is_read(api, path, token):
    with api.begin("POST", path, token, 1 << 30) as connection:
        assert connection.recv(12) == b"HTTP/1.1 401"
