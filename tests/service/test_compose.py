"""What can be checked of the container files without a Docker engine."""

import argparse
import contextlib
import io
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
import torch
import yaml

from badbatch.cli.service import add_commands
from service.harness import Command, bearer, environment, eventually, free_port, need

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
    plugin = ["docker", "compose"]
    works = shutil.which("docker") and not subprocess.run([*plugin, "version"]).returncode
    program = plugin if works else [need("docker-compose")]
    command = [*program, "--env-file", "/dev/null", *flags, "config", "--quiet"]
    return subprocess.run(
        command, cwd=ROOT, env=environment(**settings), capture_output=True, text=True
    )


def test_the_files_are_valid():
    files = ["-f", "docker-compose.yml", "-f", "docker-compose.remote.yml", "--profile", "gpu"]
    done = config(*files, **SECRETS, BADBATCH_PUBLISH="127.0.0.1")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    assert missing in config(**SECRETS | {missing: ""}).stderr


def test_the_services_run_a_job_as_the_file_starts_them(tmp_path, postgres):
    port, redis_port = free_port(), free_port()
    here = {
        r"\$\{(\w+):\?[^}]*\}": lambda match: SECRETS[match[1]],
        r"\$\{\w+:-([^}]*)\}": r"\1",
        r"\$\$": "$",
        "^/(data|tmp)": str(tmp_path) + r"/\1",
        "^0.0.0.0$": "127.0.0.1",
        "api:8000": f"127.0.0.1:{port}",
        "redis:6379": f"127.0.0.1:{redis_port}",
        "^postgresql://.*": postgres.new_database(),
    }
    (tmp_path / "tmp").mkdir()

    def local(text):
        for pattern, replacement in here.items():
            text = re.sub(pattern, replacement, text)
        return text

    def settings(name):
        return {key: local(value) for key, value in SERVICES[name]["environment"].items()}

    def started(name, *more):
        return Command(tmp_path, *map(local, SERVICES[name]["command"]), *more, **settings(name))

    def is_healthy(name):
        check = local(SERVICES[name]["healthcheck"]["test"][1])
        check = check.replace("redis-cli", f"redis-cli -p {redis_port}")
        return not subprocess.run(check, shell=True, env=environment(**settings(name))).returncode

    need("redis-server")
    bundle = io.BytesIO()
    torch.save({"model": torch.nn.Embedding(4, 2), "inputs": torch.tensor([1, 4])}, bundle)
    with contextlib.ExitStack() as stack:
        redis = [
            *map(local, SERVICES["redis"]["command"]),
            "--bind",
            "127.0.0.1",
            "--port",
            str(redis_port),
        ]
        stack.callback(stack.enter_context(subprocess.Popen(redis, cwd=tmp_path)).kill)
        eventually(lambda: is_healthy("redis"))
        stack.enter_context(started("api", "--port", port)).expect("serving at")
        stack.enter_context(started("worker"))
        eventually(lambda: is_healthy("worker"))
        headers = bearer(SECRETS["BADBATCH_TOKEN"])
        client = httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120, trust_env=False
        )
        route = client.post("/v1/jobs", files={"bundle": bundle.getvalue()}).headers["Location"]
        job = client.get(route, params={"wait": 100}).json()
    assert job["report"]["cause"] == "inputs[1] is 4; embedding takes 0 to 3"
