"""Writes the stored files of the badbatch that Python imports: write_fixtures.py FOLDER

Each folder of `fixtures` was written by the commit of its name, with that commit's three source
roots on PYTHONPATH. Fixtures are frozen, since they stand for the files that users have kept. To
pin another release, run this with its code and a new folder.
"""

import contextlib
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import httpx

import badbatch

BADBATCH = [sys.executable, "-c", "from badbatch.cli import main; raise SystemExit(main())"]

MODEL = """\
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 4), nn.Linear(4, 3)

    def forward(self, ids):
        return self.head(self.words(ids).mean(1))
"""

# The bundle holds a module, a function of the script, and a global that the function reads.
SAVE = """\
import torch
from classifier import Classifier

import badbatch

SMOOTHING = 0.1


def loss(scores, labels):
    return torch.nn.functional.cross_entropy(scores, labels, label_smoothing=SMOOTHING)


torch.manual_seed(0)
ids, labels = torch.randint(20, (8, 6)), torch.randint(3, (8,))
ids[5, 2] = 23
badbatch.save(
    "saved.pt", Classifier(), (ids,), targets=labels, loss_fn=loss, notes=["From the nightly run."]
)
"""

# The loss fails outside the model, so capture has to store that call as the bundle's `loss_fn`.
TRAIN = """\
import torch
from classifier import Classifier

import badbatch

torch.manual_seed(0)
model = Classifier()
ids, labels = torch.randint(20, (3, 8, 6)), torch.randint(3, (3, 8))
labels[2, 6] = 7
try:
    with badbatch.capture(model, out="capture"):
        for step in range(3):
            torch.nn.functional.cross_entropy(model(ids[step]), labels[step]).backward()
except IndexError:
    pass
"""

# Sample 13 has a label past the classes, or with "nan" a weight that spoils the gradients.
LOADS = """\
import sys

import torch
from classifier import Classifier

torch.manual_seed(0)
rows = [
    {"path": f"{n}.txt", "ids": torch.randint(20, (6,)), "label": n % 3, "weight": 1.0}
    for n in range(24)
]
rows[13] |= {"weight": torch.nan} if "nan" in sys.argv else {"label": 7}
model = Classifier()
optimizer = torch.optim.SGD(model.parameters())
for batch in torch.utils.data.DataLoader(rows, 8):
    scores = model(batch["ids"]) * batch["weight"][:, None]
    torch.nn.functional.cross_entropy(scores, batch["label"]).backward()
    optimizer.step()
"""


def run(*command, status=0):
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    assert done.returncode == status, done
    return done.stdout


def write_bundles(fixtures):
    for name, text in (("classifier.py", MODEL), ("save.py", SAVE), ("train.py", TRAIN)):
        Path(name).write_text(text)
    run(sys.executable, "save.py")
    run(sys.executable, "train.py")
    shutil.copy("saved.pt", fixtures)
    shutil.copy("capture/bundle.pt", fixtures / "captured.pt")


def write_result(fixtures):
    run(*BADBATCH, "shrink", "saved.pt", "--device", "cpu", "-o", "result")
    shutil.copytree("result", fixtures / "result")


def write_runs(fixtures):
    Path("loads.py").write_text(LOADS)
    run(*BADBATCH, "run", "-o", "run", "loads.py", status=1)
    run(*BADBATCH, "scan", "-o", "run", "loads.py", status=1)
    run(*BADBATCH, "run", "-o", "nan", "--no-shrink", "loads.py", "nan")
    shutil.copytree("run", fixtures / "run")
    for file in ("classifier.py", "loads.py", "nan/first-bad-step.pt"):
        shutil.copy(file, fixtures)


def write_service_data(fixtures):
    token = run(*BADBATCH, "token", "create", "ada", "--data", "data").strip()
    serve = [*BADBATCH, "serve", "--port", "0", "--data", "data", "--device", "cpu"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"serving at (\S+),", server.stdout.readline())[1]
            client = badbatch.Client(url, token)
            Path("long.log").write_text("training\n" * (1 << 17))  # large enough to be stored once
            for redact in (True, False):
                job = client.wait(client.submit("saved.pt", log="long.log", redact=redact).id)
            signed_in = {"Authorization": f"Bearer {token}"}
            link = httpx.post(f"{url}/v1/jobs/{job.id}/share", headers=signed_in, trust_env=False)
            (fixtures / "link.txt").write_text(f"{link.json()['url']}\n")
        finally:
            server.terminate()
    for path in Path("data").glob("*.db"):
        # Closing a database moves its write-ahead log into the one file.
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("VACUUM")
    Path("data/reserve").unlink()  # 16 MB of noise, which each start makes anew
    with tarfile.open(fixtures / "data.tar.gz", "w:gz") as archive:  # Git keeps no hard links
        archive.add("data")
    (fixtures / "token.txt").write_text(f"{token}\n")


if __name__ == "__main__":
    fixtures = Path(sys.argv[1]).resolve()
    fixtures.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_bundles(fixtures)
        write_result(fixtures)
        write_runs(fixtures)
        write_service_data(fixtures)
