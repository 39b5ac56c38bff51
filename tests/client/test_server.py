"""The client and `shrink --server`, against a real service."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import badbatch
import misbehaving
from badbatch.output.results.files import RESULT_FILES
from files.test_checkpoints import untrained
from files.test_data_files import FILES
from jobs import BADBATCH, leave_an_earlier_result
from jobs import badbatch as command
from service.harness import PATIENCE, TOKEN, Server, environment, eventually, free_port

CODE = misbehaving.__file__
CAUSE = "inputs[1, 1] is 10; table (Embedding) takes 0 to 9"
SIGNED_IN = environment(BADBATCH_TOKEN=TOKEN)
SCRIPT = """\
import torch
model = torch.nn.Embedding(13, 2)
for ids in torch.utils.data.DataLoader(torch.arange(14), 4):
    model(ids)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("service")) as running:
        yield running


def test_a_remote_run_ends_as_a_local_one_does(server, bundle, tmp_path):
    (tmp_path / "project").mkdir()
    shutil.copy(CODE, tmp_path / "project")
    words = ("shrink", bundle, "--code", "project", "--axis", "rows=inputs:0", "--budget", 90)

    def run(*flags):
        done = command(*words, *flags, cwd=tmp_path, env=SIGNED_IN)
        assert done.returncode == 0, done.stderr
        out = (tmp_path / "badbatch-out").rename(tmp_path / f"out{len(flags)}")
        assert {path.name for path in out.iterdir()} == set(RESULT_FILES)
        kept = torch.load(out / "minimal.pt", weights_only=False)["inputs"].tolist()
        return kept, [line for line in done.stdout.splitlines() if not line.startswith("Cost")]

    kept, ending = run("--server", server.url)
    assert kept == [[4, 10, 6]] and CAUSE in ending[0]
    assert (kept, ending) == run()


@pytest.mark.parametrize("code", ["project/net.py", "project"])
def test_a_file_that_the_code_opens_is_sent_and_a_secret_is_not(code, server, tmp_path):
    (tmp_path / "project").mkdir()
    for name, text in FILES.items():
        (tmp_path / "project" / name).write_text(text)
    torch.save(torch.arange(3), tmp_path / "batch.pt")
    words = ("batch.pt", f"--code={code}", "--model=net:Net", "--server", server.url)
    done = command("shrink", *words, cwd=tmp_path, env=SIGNED_IN)
    assert "inputs[2] is 2" in done.stdout and "passes while" in done.stdout, done.stderr
    assert "travel with it: vocab.json." in done.stdout
    assert "keys.txt, which is not sent" in done.stderr


def test_a_sharded_save_pretrained_folder_is_the_model(server, tmp_path):
    untrained().save_pretrained(tmp_path / "checkpoint", max_shard_size="2KB")
    torch.save({"input_ids": torch.tensor([[1, 2], [3, 10]])}, tmp_path / "batch.pt")
    words = ("batch.pt", "--model=checkpoint", "--server", server.url)
    done = command("shrink", *words, cwd=tmp_path, env=SIGNED_IN)
    assert "[1, 1] is 10; transformer.wte" in done.stdout, done.stderr


def test_run_hands_its_bundle_to_the_server(server, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = command("run", "--server", server.url, "train.py", cwd=tmp_path, env=SIGNED_IN)
    assert done.returncode == 1 and "dataset[13]: inputs[0][1] is 13" in done.stdout, done.stderr
    assert done.stdout.endswith("pytest badbatch-out/test_regression.py\n")


def test_a_job_that_fails_on_its_input_is_exit_2(server, bundle, tmp_path):
    done = command("shrink", bundle, "--server", server.url, "--json", cwd=tmp_path, env=SIGNED_IN)
    assert (done.returncode, done.stdout) == (2, "")
    assert "--code misbehaving.py" in done.stderr and len(done.stderr.splitlines()) == 2


def test_live_objects_go_to_a_server_and_stale_files_move_aside(server, tmp_path, monkeypatch):
    monkeypatch.setenv("BADBATCH_TOKEN", TOKEN)
    leave_an_earlier_result(tmp_path)
    healthy = torch.tensor([1, 2])
    report = badbatch.shrink(misbehaving.Lookup(), healthy, server=server.url, out=tmp_path)
    assert report.outcome == "not_reproduced"
    assert {path.name for path in tmp_path.iterdir()} == {"report.json", "report.md", "earlier"}


def test_ctrl_c_cancels_and_downloads_the_best_so_far(server, tmp_path):
    values = torch.zeros(4000, dtype=torch.long)
    values[:2000], values[-1] = 1, 3  # each trial of the first half hangs
    torch.save({"model": misbehaving.FailsThreeWays(), "inputs": values}, tmp_path / "bundle.pt")
    words = [*BADBATCH, "shrink", "bundle.pt", "--code", CODE, "--server", server.url]
    with subprocess.Popen(
        words, cwd=tmp_path, env=SIGNED_IN, stderr=subprocess.PIPE, text=True
    ) as process:
        assert any(line.startswith(("finding axes", "shrinking")) for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 0
    assert not json.loads((tmp_path / "badbatch-out/report.json").read_text())["minimal"]
    assert server.user.get("/v1/jobs").json()["jobs"][0]["status"] == "cancelled"


@pytest.mark.parametrize(
    ("url", "token", "flags", "words"),
    [
        ("{url}", "wrong", [], "refused the token"),
        ("{url}", "", [], "needs a token"),
        ("{url}", "caf\N{LATIN SMALL LETTER E WITH ACUTE}", [], "no token has"),
        ("{url}/elsewhere", TOKEN, [], "does not answer as a badbatch service"),
        ("http://127.0.0.1:{closed}", TOKEN, [], "Cannot reach"),
        ("127.0.0.1:{closed}", TOKEN, [], "not an http or https URL"),
        ("{url}", TOKEN, ["--state", "none.pt"], "There is no file"),
        ("{url}", TOKEN, ["-o", "bundle.pt"], "cannot be written"),
    ],
)
def test_a_wrong_call_gets_two_lines_and_sends_nothing(server, bundle, url, token, flags, words):
    url, before = url.format(url=server.url, closed=free_port()), server.stored()
    env = environment(BADBATCH_TOKEN=token)
    done = command("shrink", bundle, "--server", url, *flags, cwd=bundle.parent, env=env)
    assert (done.returncode, done.stdout, server.stored()) == (2, "", before)
    assert words in done.stderr and len(done.stderr.splitlines()) == 2


def test_it_says_why_a_job_waits_and_waits_through_a_restart(bundle, tmp_path, capsys):
    said = []

    def hears(words):
        said.append(capsys.readouterr().err)
        return words in "".join(said)

    with ThreadPoolExecutor() as pool:
        with Server(tmp_path, "--workers", 0) as first:
            client = badbatch.Client(first.url, TOKEN)
            job = client.submit(bundle, code=CODE)
            assert client.wait(job.id, timeout=0).status == "queued"
            waited = pool.submit(client.wait, job.id, PATIENCE)
            eventually(lambda: hears("queued: No worker is alive"))
        eventually(lambda: hears("waiting for the service"))
        with Server(tmp_path, "--workers", 0, "--port", first.port):
            client.cancel(job.id)
            assert waited.result().status == "cancelled"
            with pytest.raises(badbatch.BadbatchError, match="Stopped before"):
                client.download(job.id, tmp_path / "out")


def test_sending_a_file_needs_no_torch(server, bundle):
    script = (
        "import sys, badbatch\n"
        "client = badbatch.Client(sys.argv[1])\n"
        "client.cancel(client.submit(sys.argv[2], device='cuda').id)\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script, server.url, bundle], env=SIGNED_IN)
    assert done.returncode == 0
