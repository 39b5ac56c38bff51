"""What can be checked of the container files without a Docker engine."""

import argparse
import re
from pathlib import Path

import pytest
import yaml

from badbatch.cli.service import add_commands

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
OURS = [name for name, service in SERVICES.items() if "build" in service]


@pytest.mark.parametrize("name", OURS)
def test_the_command_is_one_that_badbatch_takes(name):
    parser = argparse.ArgumentParser()
    add_commands(parser.add_subparsers())
    assert parser.parse_args(SERVICES[name]["command"]).handler


@pytest.mark.parametrize("name", OURS)
def test_what_the_image_copies_is_in_the_build_context(name):
    dockerfile = (ROOT / SERVICES[name]["build"]["dockerfile"]).read_text()
    copied = {
        word for line in re.findall(r"^COPY (.+) ", dockerfile, re.M) for word in line.split()
    }
    assert copied == set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / source).exists() for source in copied)


def test_whatever_is_waited_for_has_a_health_check():
    awaited = {name for service in SERVICES.values() for name in service.get("depends_on", ())}
    assert awaited == {name for name, service in SERVICES.items() if "healthcheck" in service}


def test_only_the_api_is_published_and_only_it_has_the_users_token():
    assert [name for name, service in SERVICES.items() if "ports" in service] == ["api"]
    assert [name for name in OURS if "BADBATCH_TOKEN" in SERVICES[name]["environment"]] == ["api"]
