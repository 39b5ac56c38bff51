"""What can be checked of the container files without an engine. tests/containers runs them."""

import argparse
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from badbatch.cli.service import add_commands
from service.harness import compose_command, environment

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
OURS = [name for name, service in SERVICES.items() if "build" in service]


@pytest.mark.parametrize("name", OURS)
def test_the_command_is_one_that_badbatch_takes(name):
    parser = argparse.ArgumentParser()
    add_commands(parser.add_subparsers())
    assert parser.parse_args(SERVICES[name]["command"]).handler


@pytest.mark.parametrize("name", SERVICES)
def test_every_service_has_a_health_check_and_is_not_root(name):
    service = SERVICES[name]
    assert service["healthcheck"]["test"]
    if name in OURS:
        assert "\nUSER badbatch\n" in (ROOT / service["build"]["dockerfile"]).read_text()
    else:
        assert service["user"] not in ("root", "0")


def test_only_the_api_is_published_and_only_it_has_the_users_token():
    assert [name for name, service in SERVICES.items() if "ports" in service] == ["api"]
    assert [name for name in OURS if "BADBATCH_TOKEN" in SERVICES[name]["environment"]] == ["api"]


def test_the_api_gets_the_operators_choice_of_unsandboxed_workers():
    passed_on = SERVICES["api"]["environment"]["BADBATCH_ALLOW_UNSANDBOXED"]
    assert passed_on == "${BADBATCH_ALLOW_UNSANDBOXED:-0}"


def test_a_gpu_worker_is_not_restarted_for_ever():
    assert re.fullmatch(r"on-failure:\d+", SERVICES["gpu-worker"]["restart"])


SECRETS = {
    f"BADBATCH_{name}": name.lower()
    for name in ("TOKEN", "WORKER_TOKEN", "REDIS_PASSWORD", "POSTGRES_PASSWORD")
}


def config(*flags, **settings):
    command = [*compose_command(), "--env-file", "/dev/null", *flags, "config", "--quiet"]
    return subprocess.run(
        command, cwd=ROOT, env=environment(**settings), capture_output=True, text=True
    )


def test_the_files_are_valid():
    files = ["-f", "docker-compose.yml", "-f", "docker-compose.remote.yml", "--profile", "*"]
    done = config(*files, **SECRETS, BADBATCH_PUBLISH="127.0.0.1")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    assert missing in config(**SECRETS | {missing: ""}).stderr
