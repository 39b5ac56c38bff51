"""The OpenAPI description is complete, and agrees with the server and the manual."""

import re
from pathlib import Path

import pytest

from badbatch_api.http.errors import ErrorBody
from badbatch_api.http.parts import EXAMPLES, FILES, TEXTS
from badbatch_api.http.piece_routes import Digests
from badbatch_api.http.views import JobPage, JobView, Share, SharedView
from service.harness import BUNDLE, refusal

MANUAL = Path(__file__).parents[2] / "docs/reference/http-api.md"
OF_NO_ROUTE = {(404, "not_found"), (405, "method_not_allowed")}


@pytest.fixture(scope="module")
def document(site):
    return site.client().get("/openapi.json").json()


@pytest.fixture(scope="module")
def operations(document):
    return {op["operationId"]: op for path in document["paths"].values() for op in path.values()}


def refusals(operation):
    return {
        (int(status), code)
        for status, answer in operation["responses"].items()
        if int(status) >= 400 and operation["operationId"] != "health"
        for code in answer["content"]["application/json"]["examples"]
    }


def test_every_part_and_parameter_has_a_meaning_and_an_example(operations):
    form = operations["submit_job"]["requestBody"]["content"]["multipart/form-data"]["schema"]
    assert form["properties"].keys() == (FILES | TEXTS).keys()
    assert all(part["description"] and part["examples"] for part in form["properties"].values())
    for operation in operations.values():
        assert operation["description"]
        for parameter in operation.get("parameters", []):
            assert parameter["description"] and parameter["schema"]["examples"]


def test_the_server_takes_the_example_form(site):
    files = [(name, text[1:], b"data") for name, text in EXAMPLES.items() if text[0] == "@"]
    texts = {name: text for name, text in EXAMPLES.items() if text[0] != "@"}
    texts["from_job"] = site.submit(BUNDLE)
    assert site.post(*files, **texts).status_code == 202


def test_every_answer_has_examples_that_fit_its_schema(document, operations):
    models = {
        model.__name__: model for model in (JobView, JobPage, ErrorBody, Share, SharedView, Digests)
    }
    assert models.keys() <= document["components"]["schemas"].keys()
    for operation in operations.values():
        for status, answer in operation["responses"].items():
            assert answer["description"] and ("content" in answer or status == "204")
            for media in answer.get("content", {}).values():
                assert media["examples"]
                if reference := media["schema"].get("$ref"):
                    for example in media["examples"].values():
                        models[reference.rpartition("/")[2]].model_validate(example["value"])


def test_the_errors_are_those_of_the_manual(operations):
    rows = re.findall(r"^\| (\d{3}) \| (.+?) \|", MANUAL.read_text(), re.MULTILINE)
    manual = {(int(status), code) for status, codes in rows for code in re.findall(r"\w+", codes)}
    assert set().union(*map(refusals, operations.values())) == manual - OF_NO_ROUTE


def test_real_refusals_are_described_on_their_routes(site, operations):
    job = site.submit(BUNDLE)
    for name, answer in [
        ("submit_job", site.user.post("/v1/jobs", json={})),
        ("submit_job", site.post(budget="1")),
        ("submit_job", site.post(BUNDLE, budget="soon")),
        ("list_jobs", site.client().get("/v1/jobs")),
        ("list_jobs", site.user.get("/v1/jobs?limit=0")),
        ("get_job", site.user.get(f"/v1/jobs/{job}?wait=-1")),
        ("download_file", site.file(job, "report.md")),
        ("download_file", site.file(job, "other")),
        ("cancel_job", site.user.post("/v1/jobs/0/cancel")),
        ("delete_job", site.user.delete("/v1/jobs/0")),
    ]:
        assert refusal(answer) in refusals(operations[name])
