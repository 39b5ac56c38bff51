"""A script with no loader, which cuts random windows from a file."""

import json

import numpy as np
import pytest

from jobs import badbatch

WINDOWS = """\
import numpy as np, torch

model = torch.nn.Sequential(torch.nn.Embedding(65, 4), torch.nn.Linear(4, 65))
positions = torch.nn.Embedding({positions}, 4)
for step in range(30):
    data = np.memmap("tokens.bin", np.uint16, "r")
    starts = torch.randint(len(data) - 9, (2,)).tolist()
    rows = torch.tensor(np.stack([data[at : at + 9] for at in starts]).astype(np.int64))
    rows[rows == 9999] = 0  # it deals with its own marker
    logits = model(rows[:, :-1]) + positions(torch.arange(8)).sum()
    torch.nn.functional.cross_entropy(logits.mT, rows[:, 1:]).backward()
"""
MANY = {1000 * n: 70 + n for n in range(1, 12)}  # more than a window holds


@pytest.mark.parametrize(("planted", "positions", "status"), [(MANY, 8, 1), ({}, 8, 0), ({}, 7, 1)])
def test_each_refused_value_is_listed_and_no_other(tmp_path, planted, positions, status):
    tokens = np.random.default_rng(0).integers(65, size=200_000).astype(np.uint16)
    tokens[[77, *planted]] = [9999, *planted.values()]
    tokens.tofile(tmp_path / "tokens.bin")
    (tmp_path / "train.py").write_text(WINDOWS.format(positions=positions))
    done = badbatch("scan", "--json", "train.py", cwd=tmp_path)
    result = json.loads(done.stdout)
    assert [each["source"] for each in result["samples"]] == [
        {"file": "tokens.bin", "offset": offset} for offset in planted
    ]
    assert (done.returncode, result["checked"], result["complete"]) == (status, 200_000, True)
    assert len(result["faults"]) == (positions < 8)


RESHAPED = """\
import numpy as np, torch

model = torch.nn.Embedding(300, 4)
data = {data}
for at in range(0, len(data), 8):
    ids = torch.tensor(data[at : at + 8].astype(np.int64))
    model(ids.view(8, *data.shape[1:])).sum().backward()
"""


@pytest.mark.parametrize(
    ("data", "at"),
    [
        ('np.memmap("tokens.bin", np.uint16, "r").reshape(-1, 10)', 700),
        ('np.memmap("tokens.bin", np.uint8, "r").view(np.uint16)', 20),
    ],
)
def test_a_file_that_is_read_in_another_shape_or_type_keeps_its_own_values(tmp_path, data, at):
    tokens = np.random.default_rng(0).integers(300, size=800).astype(np.uint16)
    tokens[at] = 999
    tokens.tofile(tmp_path / "tokens.bin")
    (tmp_path / "train.py").write_text(RESHAPED.format(data=data))
    done = badbatch("scan", "train.py", cwd=tmp_path)
    assert done.returncode == 1 and "is 999" in done.stdout, done.stdout
