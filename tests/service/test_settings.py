"""The API, the worker and the sandbox read their variables in one way."""

import os
import re
from pathlib import Path

import pytest

from badbatch.contract.errors import BadInput
from badbatch_api.environment import variable
from badbatch_api.limits import Limits
from badbatch_api.settings import MonitoringSettings, ServeSettings
from badbatch_worker.sandbox.limits import JobLimits

CLASSES = (Limits, JobLimits, ServeSettings, MonitoringSettings)
DOCS = Path(__file__).parents[2] / "docs"


def test_the_variables_are_those_of_the_manual():
    manual = (DOCS / "how-to/service.md").read_text()
    documented = set(re.findall(r"^\| `(BADBATCH_\w+)`", manual, re.MULTILINE))
    assert {variable(name) for each in CLASSES for name in each.model_fields} == documented


@pytest.mark.parametrize(
    ("settings", "blank"), [*((each, "") for each in CLASSES), (Limits, " "), (JobLimits, " ")]
)
def test_an_empty_variable_is_unset(settings, blank, monkeypatch):
    for name in settings.model_fields:
        monkeypatch.setenv(variable(name), blank)
    assert settings().model_dump() == settings.model_construct().model_dump()


@pytest.mark.parametrize(("text", "allowed"), [("1", True), ("0", False), ("true", False)])
def test_only_1_lifts_the_need_for_a_sandbox(text, allowed, monkeypatch):
    monkeypatch.setenv("BADBATCH_ALLOW_UNSANDBOXED", text)
    assert ServeSettings().allow_unsandboxed is allowed


def test_paths_are_separated_as_in_path(tmp_path, monkeypatch):
    monkeypatch.setenv("BADBATCH_JOB_READABLE", f"{tmp_path}{os.pathsep}{DOCS}")
    assert JobLimits().job_readable == (str(tmp_path), str(DOCS))


@pytest.mark.parametrize(
    ("name", "good"),
    [
        ("token", "hunter2"),
        ("worker_token", "hunter2"),
        ("broker_url", "redis://:hunter2@queue"),
        ("database_url", "postgres://ada:hunter2@db/jobs"),
    ],
)
def test_a_secret_is_never_shown(name, good, monkeypatch):
    monkeypatch.setenv(variable(name), good)
    settings = ServeSettings()
    assert "hunter2" in getattr(settings, name) and "hunter2" not in repr(settings)
    monkeypatch.setenv(variable(name), f"not {good}")
    with pytest.raises(BadInput, match=variable(name)) as caught:
        ServeSettings()
    assert "hunter2" not in str(caught.value)


def test_only_names_of_modules_are_preloaded(monkeypatch):
    monkeypatch.setenv("BADBATCH_PRELOAD", "timm, torch.nn")
    assert JobLimits().preload == ("timm", "torch.nn")
    monkeypatch.setenv("BADBATCH_PRELOAD", "timm;ls")
    with pytest.raises(BadInput, match="BADBATCH_PRELOAD"):
        JobLimits()
