import os
import subprocess
import sys

from training import opened

from jobs import BADBATCH

RANK = """\
import sys, torch, badbatch
rank = int(sys.argv[1])
store = torch.distributed.FileStore("store", 2)
torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(5, 2))
with badbatch.capture(model):
    for word in (0, 1, 5 + rank):
        model(torch.tensor([word])).sum().backward()
"""


def test_each_rank_writes_its_own_file(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([sys.executable, "rank.py", x], cwd=tmp_path, env=env) for x in "01"]
    try:
        assert all(rank.wait(200) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    for rank in (0, 1):
        bundle = opened(tmp_path / "badbatch-out" / f"bundle-rank{rank}.pt")
        assert type(bundle.model).__name__ == "Embedding"
        assert bundle.stored["inputs"][0].tolist() == [5 + rank]


def test_a_rank_that_lost_its_peer_outlives_the_diagnosis(tmp_path):
    script = RANK.replace("with badbatch.capture(model)", "if True").replace("5 + rank", "4 + rank")
    (tmp_path / "rank.py").write_text(script)
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([*BADBATCH, "run", "rank.py", x], cwd=tmp_path, env=env) for x in "01"
    ]
    try:
        assert ranks[0].wait(200) == 1
        reports = [each.parent.name for each in tmp_path.glob("badbatch-out/**/report.json")]
    finally:
        for rank in ranks:
            rank.kill()
    assert reports == ["rank1"]
