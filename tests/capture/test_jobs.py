"""`badbatch run` in front of launchers, shells, servers and sharded models."""

import json
import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from training import opened, reported

from badbatch.contract.report import Report
from jobs import badbatch, run_pytest

TORCHRUN = [Path(sys.executable).with_name("torchrun"), "--standalone", "--nproc-per-node", 2]

TRAINS = """\
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, Subset

data = [{"id": f"r{n}", "x": torch.ones(4) * n, "y": 3 if n == 13 else n % 3} for n in range(32)]

def train(loader, model=None):
    model = model or torch.nn.Linear(4, 3)
    for batch in loader:
        torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
"""
SPAWNS = """
def rank_of(rank, ranks):
    train({loader})

if __name__ == "__main__":
    torch.multiprocessing.start_processes(rank_of, (2,), nprocs=2, start_method={method!r})
"""
SAMPLED = "DataLoader(data, 4, sampler=DistributedSampler(data, ranks, rank))"


def script(folder, *parts):
    (folder / "train.py").write_text("".join(map(textwrap.dedent, parts)))


def run(folder, *command, **options):
    return badbatch("run", "-o", "out", *command, cwd=folder, **options)


def failures(folder):
    return [*map(json.loads, (folder / "out/failures.jsonl").read_text().splitlines())]


def the_report(folder):
    (file,) = (folder / "out").rglob("report.json")
    return Report.model_validate_json(file.read_text())


def test_a_shell_script_is_followed_and_keeps_the_users_sitecustomize(tmp_path):
    script(tmp_path, TRAINS, "train(DataLoader(data, 4))")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import builtins; builtins.MINE = 'kept'")
    loaded = "[x for x in sys.modules if x.startswith(('badbatch', 'torch'))]"
    (tmp_path / "job.sh").write_text(
        f'"$1" -c "import sys; print(MINE, {loaded})"\n"$1" train.py\necho "ended with $?"\nexit 5'
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    done = run(tmp_path, "sh", "job.sh", sys.executable, env=environment)
    assert done.returncode == 5
    assert done.stdout.startswith("kept []\n") and done.stdout.endswith("ended with 1\n")
    assert "badbatch/" not in done.stderr  # the traceback is the script's own
    assert [(x.index, x.keys) for x in the_report(tmp_path).samples] == [(13, {"id": "r13"})]

    scanned = badbatch("scan", "--json", "sh", "job.sh", sys.executable, cwd=tmp_path)
    assert [each["index"] for each in json.loads(scanned.stdout)["samples"]] == [13]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_child_of_the_script_is_followed(tmp_path, method):
    script(tmp_path, TRAINS, SPAWNS.format(loader=SAMPLED, method=method))
    assert run(tmp_path, "--no-shrink", "train.py").returncode == 1
    (line,) = failures(tmp_path)
    assert (line["action"], line["samples"]) == ("raised", [{"index": 13, "keys": {"id": "r13"}}])
    assert (tmp_path / "out" / line["bundle"]).is_file()


@pytest.mark.parametrize(
    ("loader", "status"), [(SAMPLED, 1), ("DataLoader(data[rank::ranks], 4)", 2)]
)
def test_a_scan_of_one_rank_never_clears_the_data_of_another(tmp_path, loader, status):
    script(tmp_path, TRAINS, SPAWNS.format(loader=loader, method="spawn"))
    assert badbatch("scan", "train.py", cwd=tmp_path).returncode == status


SHARDED = """
    from torch.distributed import fsdp
    from torch.distributed.tensor import Replicate, parallel

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    data = [(torch.tensor([1, 9 + (n == 13)]), n % 3) for n in range(32)]
    model = torch.nn.Sequential(torch.nn.Embedding(10, 4), torch.nn.Linear(4, 3))
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), "whole.pt")
    {sharding}
    for ids, labels in DataLoader(data, 4, sampler=DistributedSampler(data)):
        torch.nn.functional.cross_entropy(model(ids)[:, 0], labels).backward()
"""
SHARDINGS = {
    "fsdp1": "model = fsdp.FullyShardedDataParallel(model, device_id=torch.device('cpu'))",
    "fsdp2": "[fsdp.fully_shard(part, mesh=mesh) for part in (model[1], model)]",
    "tensors": "parallel.parallelize_module("
    "model, mesh, {'0': parallel.ColwiseParallel(output_layouts=Replicate())})",
}


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_sharded_model_is_shrunk_in_one_process(tmp_path, sharding):
    script(tmp_path, TRAINS, SHARDED.format(sharding=SHARDINGS[sharding]))
    assert run(tmp_path, "--no-shrink", *TORCHRUN, "train.py").returncode == 1
    (line,) = failures(tmp_path)
    bundle = tmp_path / "out" / line["bundle"]
    assert [x["index"] for x in line["samples"]] == [x.index for x in reported(bundle).samples]
    assert line["samples"][0]["index"] == 13
    saved, whole = opened(bundle).model.state_dict(), torch.load(tmp_path / "whole.pt")
    assert saved.keys() == whole.keys() and any(each.any() for each in saved.values())
    assert all(((x == whole[name]) | (x == 0)).all() for name, x in saved.items())


def test_ranks_that_fail_together_print_one_summary(tmp_path):
    script(tmp_path, TRAINS, "dist.init_process_group('gloo'); train(DataLoader(data, 4))")
    done = run(tmp_path, "--no-shrink", *TORCHRUN, "train.py")
    assert done.returncode == 1 and done.stdout.count("badbatch shrink") == 1
    assert sorted(each["rank"] for each in failures(tmp_path)) == [0, 1]


def test_a_server_answers_the_next_request_and_each_bad_one_is_on_record(tmp_path):
    serves = """
        from concurrent.futures import ThreadPoolExecutor
        import torch

        model = torch.nn.Embedding(10, 2)
        with ThreadPoolExecutor(1) as pool:
            replies = [pool.submit(model, torch.tensor([1, n])) for n in (2, 11, 3, 12, 4)]
        print([reply.exception() is None for reply in replies], flush=True)
        __import__("signal").raise_signal(15)  # as uvicorn ends
    """
    script(tmp_path, serves)
    done = run(tmp_path, "--no-shrink", "train.py")
    assert done.stdout.startswith("[True, False, True, False, True]")
    assert done.returncode == -signal.SIGTERM and "badbatch shrink" in done.stdout
    first, second = failures(tmp_path)
    assert first["fingerprint"] == second["fingerprint"] and "is 12" in second["cause"]
    assert (first["bundle"], second["bundle"]) == ("bundle.pt", None)


def test_a_model_that_cannot_be_saved_does_not_cost_the_answer(tmp_path):
    locked = """
        model = torch.nn.Linear(4, 3)
        model.lock = __import__("threading").Lock()
        train(DataLoader(data, 4), model)
    """
    script(tmp_path, TRAINS, locked)
    done = run(tmp_path, "train.py")
    (line,) = failures(tmp_path)
    assert (line["step"], line["bundle"], line["samples"][0]["index"]) == (4, None, 13)
    assert done.returncode == 1 and f"dataset[13] (r13): {line['cause']}" in done.stderr


def test_an_update_by_hand_is_checked_and_diagnosed_when_the_scheduler_ends_the_job(tmp_path):
    by_hand = """
        import os, signal, time

        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        for batch in DataLoader(data[::-1], 4):
            loss = model(batch["x"].log()).mean()
            loss.backward()
            with torch.no_grad():
                model.weight -= 0.1 * model.weight.grad
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)
    """
    script(tmp_path, TRAINS, by_hand)
    assert run(tmp_path, "train.py").returncode == -signal.SIGTERM
    assert [(x["step"], x["action"]) for x in failures(tmp_path)] == [(8, "went_on")]
    assert [each.keys for each in the_report(tmp_path).samples] == [{"id": "r0"}]


def test_a_library_that_calls_a_method_of_the_model_has_its_own_statements_as_the_step(tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    learner = """
        import torch

        class Policy(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.value = torch.nn.Linear(4, 1)

            def evaluate(self, seen):
                return self.value(seen).flatten()

        def learn(policy, rollouts):
            optimizer = torch.optim.SGD(policy.parameters(), 0.1)
            for seen, returns in rollouts:
                loss = (policy.evaluate(seen) - returns).square().mean()
                loss.backward()
                optimizer.step()
    """
    (library / "learner.py").write_text(textwrap.dedent(learner))
    learns = """
        import learner, torch

        returns = torch.ones(3, 6)
        returns[1, 4] = torch.nan
        policy = learner.Policy()
        learner.learn(policy, zip(torch.ones(3, 6, 4), returns))
    """
    script(tmp_path, learns)
    run(tmp_path, "train.py", env={**os.environ, "PYTHONPATH": str(library)})
    assert "inputs['returns'][4] is NaN" in the_report(tmp_path).cause


def test_a_scan_follows_the_processes_that_share_a_model(tmp_path):
    hogwild = """
        model, loader = torch.nn.Linear(4, 3).share_memory(), DataLoader(data, 4)
        children = [torch.multiprocessing.Process(target=train, args=(loader, model)) for _ in "ab"]
        [each.start() for each in children], [each.join() for each in children]
        assert [each.exitcode for each in children] == [0, 0]
    """
    script(tmp_path, TRAINS, hogwild)
    result = json.loads(badbatch("scan", "--json", "train.py", cwd=tmp_path).stdout)
    assert [each["index"] for each in result["samples"]] == [13] and result["ran_whole"]


def test_a_record_of_a_list_gets_a_scan_and_a_test_that_follows_its_fix(tmp_path):
    own_batches = """
        import json, torch

        records, model = json.load(open("records.json")), torch.nn.Embedding(50, 2)
        for start in [*range(0, 40, 8)] * 2:
            model(torch.tensor([each["ids"] for each in records[start : start + 8]]))
    """
    script(tmp_path, own_batches)
    ids = torch.randint(50, (40, 9), generator=torch.Generator().manual_seed(0))
    ids[[11, 30], 4] = 50

    def store():
        (tmp_path / "records.json").write_text(json.dumps([{"ids": x} for x in ids.tolist()]))

    store()
    first, origin = run(tmp_path, "train.py").stderr.split("badbatch: ")[1:3]
    assert "is 50" in first and "records[11]['ids'][4]" in origin  # the search costs no answer
    result = json.loads(badbatch("scan", "--json", "train.py", cwd=tmp_path).stdout)
    assert [each["source"]["row"] for each in result["samples"]] == [11, 30]
    assert result["unchecked"] and not (result["complete"] or result["faults"])
    assert run_pytest(tmp_path, "out/test_regression.py").returncode == 1
    ids.clamp_(max=49), store()
    assert run_pytest(tmp_path, "out/test_regression.py").returncode == 0


def test_a_sharded_models_first_bad_step_is_the_bundle_of_the_rank_whose_batch_it_was(tmp_path):
    spoiled = """
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        data[13] |= {"y": 0, "x": torch.tensor([1, torch.nan, 1, 1])}
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 3))
        torch.distributed.fsdp.fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.SGD(model.parameters())
        for batch in DataLoader(data, 4, sampler=DistributedSampler(data)):
            train([batch], model)
            optimizer.step()
    """
    script(tmp_path, TRAINS, "import torch.distributed.fsdp", spoiled)
    assert run(tmp_path, "--no-shrink", *TORCHRUN, "train.py").returncode == 0
    (bundle,) = (tmp_path / "out").glob("*.pt")
    assert [each.index for each in reported(bundle).samples] == [13]
