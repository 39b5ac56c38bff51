"""Starting and stopping `badbatch serve` and `badbatch worker`."""

import signal
import subprocess
import sys

import pytest

from service.harness import BADBATCH, TOKENS, Server, alive, environment, eventually, free_port


def refused(folder, *words, **settings):
    done = subprocess.run(
        [BADBATCH, *map(str, words)],
        cwd=folder,
        env=environment(**settings),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize(("how", "workers"), [(signal.SIGINT, 1), (signal.SIGKILL, 2)])
def test_no_process_outlives_serve(tmp_path, how, workers):
    with Server(tmp_path, "--workers", workers) as server:
        server.expect("(?s)" + "takes jobs.*" * workers)
        family = server.descendants()
        assert len(family) >= 2 * workers  # each worker, and its engine
        server.process.send_signal(how)
        status = server.process.wait()
        assert eventually(lambda: not alive(family))
    assert status == (-how if how == signal.SIGKILL else 0)


def test_a_worker_stops_for_a_signal_that_comes_inside_a_finalizer():
    done = python(
        "import signal, time, weakref\n"
        "from badbatch_worker import shutdown\n"
        "shutdown.raise_on_signals()\n"
        "weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)\n"
        "time.sleep(30)\n"
        "print('still running')"
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_serve_makes_a_token_and_prints_it(tmp_path):
    with Server(tmp_path, "--workers", 0, "--data", "my data", BADBATCH_TOKEN="") as server:
        token = server.expect(r"BADBATCH_TOKEN=(\w+)\n")[1]
        assert server.client(token).get("/v1/jobs").json()["owner"] == "default"
    assert (tmp_path / "my data" / "broker.db").exists()


def test_a_busy_port(api, tmp_path):
    assert "--port" in refused(tmp_path, "serve", "--port", api.port)
    assert not (tmp_path / "badbatch-data").exists()


def test_a_data_folder_that_is_a_file(tmp_path):
    (tmp_path / "taken").touch()
    assert "--data" in refused(tmp_path, "serve", "--port", 0, "--data", "taken")


def test_a_redis_that_refuses_us(tmp_path, redis):
    url = redis.url.replace("//", "//nobody:hunter2@")
    said = refused(tmp_path, "serve", "--port", 0, BADBATCH_BROKER_URL=url)
    assert "BADBATCH_BROKER_URL" in said and "hunter2" not in said


@pytest.mark.parametrize(
    ("flags", "settings", "says"),
    [
        (["--workers", 0], {}, "no worker could ever"),
        (["--device", "tpu"], {}, "cuda:N"),
        (["--device", "cuda:99"], {}, "There is no cuda:99 here"),
        ([], {"BADBATCH_TOKEN": "two words"}, "no spaces"),
        ([], {"BADBATCH_TOKEN": "a", "BADBATCH_WORKER_TOKEN": "a"}, "are the same"),
        ([], {"BADBATCH_BROKER_URL": "localhost"}, "not a Redis URL"),
        ([], {"BADBATCH_DATABASE_URL": "mysql://db"}, "not a PostgreSQL URL"),
    ],
)
def test_serve_with_a_bad_setting(tmp_path, flags, settings, says):
    assert says in refused(tmp_path, "serve", "--port", 0, *flags, **settings)


def test_a_worker_says_what_it_lacks(api, tmp_path, redis):
    def said(url, **settings):
        return refused(tmp_path, "worker", "--server", url, **settings)

    broker = {"BADBATCH_BROKER_URL": redis.url}
    assert "embedded broker" in said(api.url, **TOKENS)
    assert "BADBATCH_WORKER_TOKEN is not set" in said(api.url, **broker)
    assert "refused this worker's token" in said(api.url, **broker, BADBATCH_WORKER_TOKEN="wrong")
    assert "Cannot reach" in said(f"http://127.0.0.1:{free_port()}", **broker, **TOKENS)


def test_without_the_extra_serve_says_what_to_install():
    hide = "import sys; sys.modules['uvicorn'] = None"
    done = python(f"{hide}; from badbatch.cli import main; sys.exit(main(['serve']))")
    assert done.returncode == 2 and "[server]" in done.stderr


def test_neither_api_nor_worker_imports_torch():
    load = "import sys, badbatch_api.serve, badbatch_worker.worker"
    assert python(f"{load}; print('torch' in sys.modules)").stdout == "False\n"
