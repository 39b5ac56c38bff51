"""All is said to be well only if it is, and no innocent sample is blamed."""

import pytest

from jobs import badbatch, run_pytest
from safety.project import put, scan, write_script

READS_ROWS = """
lines = [line.strip().split(",") for line in open("rows.csv")]
rows = [{"id": name, "x": torch.ones(4), "y": int(y)} for name, y in lines]
for batch in DataLoader(rows, 4):
    step(batch["x"], batch["y"])
"""


def test_the_regression_test_follows_its_record(tmp_path):
    rows = [f"r{i},{9 if i == 39 else i % 3}\n" for i in range(40)]
    write_script(tmp_path, READS_ROWS)
    put(tmp_path / "rows.csv", "".join(rows))
    badbatch("run", "train.py", cwd=tmp_path)
    edits = {
        "moved": (rows[::-1], 1),
        "renamed and moved": (["other,9\n", *rows[:39]], 1),
        "mended": ([*rows[:39], "r39,0\n"], 0),
    }
    for name, (edited, status) in edits.items():
        put(tmp_path / "rows.csv", "".join(edited))
        assert run_pytest(tmp_path, "badbatch-out/test_regression.py").returncode == status, name


RESUMES = """
loader, n = DataLoader(data(bad=21), 4, shuffle=True), 0
for epoch in range(3):
    for x, y in loader:
        if (n := n + 1) > 9:
            step(x, y)
"""
EVALUATES_NOW_AND_THEN = """
import time
train, validation, n = DataLoader(data(), 4), data(bad=5, n=12), 0
for epoch in range(20):
    for x, y in train:
        step(x, y), time.sleep(0.05)
        if (n := n + 1) % 25 == 0:
            for x, y in DataLoader(validation, 4):
                nn.functional.cross_entropy(model(x), y * 2 // 3)  # so its row is not known
"""
LAST_BATCH_OF_ONE = """
model = nn.Sequential(nn.BatchNorm1d(4), model)
for x, y in DataLoader(data(n=41), 4):
    step(x, y)
"""
DIES_BETWEEN_LOADERS = """
for x, y in DataLoader(data(), 4):
    step(x, y)
open("no_such_vocabulary.txt")
for x, y in DataLoader(data(bad=5, n=12), 4):
    step(x, y)
"""
COUNTS_ON_THE_LENGTH = """
loader = DataLoader(data(bad=30), 4)
rates = [0.1] * len(loader)
for n, (x, y) in enumerate(loader):
    step(x * rates[n], y + 0)
"""
HAS_A_COUNTER = """
table, calls = nn.Embedding(6, 4), torch.zeros((), dtype=torch.long)
for x, y in DataLoader(data(n=400), 4):
    step(x + table(calls), y)
    calls += 1
"""
NAN_IN_VALIDATION = """
rows = data()
rows.tensors[0][13, 0] = torch.nan
with torch.no_grad():
    for x, y in DataLoader(rows, 4):
        nn.functional.cross_entropy(model(x), y)
"""
DROPS_WHAT_IT_READ_AHEAD = """
class Masked(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x * mask)
model = Masked(4, 3)
def masked(rows):
    return DataLoader([(x, torch.ones(4), y) for x, y in rows], 4)
batches = iter(masked(data(bad=5, n=8)))
first, second = next(batches), next(batches)
nn.functional.cross_entropy(model(*first[:2]), first[2])
for x, mask, y in masked(data()):
    nn.functional.cross_entropy(model(x, mask), y)
"""
HEALTHY = """
for epoch in range(20):
    for x, y in DataLoader(data(), 4):
        step(x, y)
"""


@pytest.mark.parametrize(
    ("script", "status", "samples", "said"),
    [
        pytest.param(RESUMES, 1, [21], "", id="resumes"),
        pytest.param(EVALUATES_NOW_AND_THEN, 1, [5], "", id="evaluates_now_and_then"),
        pytest.param(LAST_BATCH_OF_ONE, 1, [], "more than 1 value", id="last_batch_of_one"),
        pytest.param(DIES_BETWEEN_LOADERS, 2, [], "no_such_vocabulary", id="dies_between_loaders"),
        pytest.param(COUNTS_ON_THE_LENGTH, 1, [30], "", id="counts_on_the_length"),
        pytest.param(HAS_A_COUNTER, 1, [], "Step 7 fails whatever its batch", id="has_a_counter"),
        pytest.param(NAN_IN_VALIDATION, 1, [13], "", id="nan_in_validation"),
        pytest.param(DROPS_WHAT_IT_READ_AHEAD, 1, [5], "", id="reads_ahead"),
        pytest.param(HEALTHY, 0, [], "", id="healthy"),
    ],
)
def test_the_verdict_of_a_scan(script, status, samples, said, tmp_path):
    write_script(tmp_path, script)
    own_status, result, found = scan(tmp_path)
    assert (own_status, found) == (status, samples), result["notes"]
    assert said in " ".join(result["notes"])
