"""A bundle with a distinct marker in every place where the user's data can sit.

`build(folder)` runs a training script that saves the bundle. The failure needs only the markers in
`NEEDED`: an id is shifted past the end of its table. `markers_in(content)` finds a marker whether
it was saved as text, as a tensor's values or as a number.
"""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

ERROR = "index out of range"

PLACES = """
    unknown_key checkpoint_extra note unread_global unread_global_tensor beside_needed_global
    global_dict_key needed_global_storage literal literal_number inline_pickle beside_early_read
    cached_batch data_set tokenizer_key hparams optimizer_state grad buffer attribute_number
    foreign_attribute array slots named_tuple weight_attribute weight_storage hook_closure
    loss_closure loss_default lambda_global local_class step_partial step_partial_keyword
    batch_text batch_text_list batch_object batch_dict_key batch_number batch_storage
    batch_tensor_attribute
""".split()  # noqa: SIM905
MARKERS = {place: f"MARK{number:02}ED" for number, place in enumerate(PLACES)}
NEEDED = {"needed_text": "NEEDED00", "needed_early": "NEEDED01"}

SCRIPT = """\
import collections, dataclasses, functools, pathlib, types, zipfile

import torch
from torch import nn

import badbatch
from badbatch.bundle.record import record_in
from badbatch.bundle.saving import write
from planted_markers import MARKERS, NEEDED, number_for


def tensor(place, count=1):
    return torch.tensor([number_for(MARKERS[place])] * count)


def floats(place, count=1):
    return tensor(place, count).view(torch.float32)


Sample = collections.namedtuple("Sample", "name")


@dataclasses.dataclass(slots=True)
class Owner:
    name: str


LITERAL = MARKERS["literal"]
NUMBER = number_for(MARKERS["literal_number"])
ROWS = {"first": MARKERS["inline_pickle"], "width": 4}
config = types.SimpleNamespace(
    width=4, name=NEEDED["needed_early"], path=MARKERS["beside_early_read"]
)
corpus = {"text": MARKERS["unread_global"]}
embeddings = tensor("unread_global_tensor")
in_lambda = {"text": MARKERS["lambda_global"]}
SETTINGS = {
    "shift": torch.cat([torch.tensor([5]), tensor("needed_global_storage")])[:1],
    "mode": NEEDED["needed_text"],
    "owner": MARKERS["beside_needed_global"],
    MARKERS["global_dict_key"]: True,
}


class Net(nn.Module):
    name = config.name

    def __init__(self, width=ROWS["width"]):
        super().__init__()
        self.table, self.head = nn.Embedding(10, width), nn.Linear(width, 2)

    def forward(self, batch):
        shift = SETTINGS["shift"] if SETTINGS["mode"].startswith("NEED") else 0
        return self.head(self.table(batch["ids"] + shift))

    def describe(self):
        return LITERAL, NUMBER, corpus, embeddings


def make_loss(names, default):
    def loss(output, targets, label=default):
        return output.sum() if output is not None else names

    return loss


def make_hook(names):
    return lambda module, args: None if args else names


def make_logger(name):
    class Logger:
        run = name

        def __call__(self, module, args):
            return None

    return Logger()


def train_step(source, model, batch, sink=None):
    return model(batch)


model = Net()
flat = torch.cat([torch.ones(8), floats("weight_storage")])
model.head.weight = nn.Parameter(flat[:8].view(2, 4))
model.head.weight.source = MARKERS["weight_attribute"]
model.head.bias.grad = floats("grad")
model.head.patient = number_for(MARKERS["foreign_attribute"])
model.last_batch = {"ids": tensor("cached_batch")}
model.data_set = torch.utils.data.TensorDataset(tensor("data_set", 3))
model.tokenizer = types.SimpleNamespace(vocabulary={MARKERS["tokenizer_key"]: 1})
model.hparams = {"data": MARKERS["hparams"]}
model.optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
model.optimizer.state[model.head.bias]["momentum_buffer"] = floats("optimizer_state")
model.register_buffer("memory", tensor("buffer"))
model.account = number_for(MARKERS["attribute_number"])
model.statistics = tensor("array").numpy()
model.owner, model.sample = Owner(MARKERS["slots"]), Sample(MARKERS["named_tuple"])
model.register_forward_pre_hook(make_hook([MARKERS["hook_closure"]]))
model.register_forward_pre_hook(make_logger(MARKERS["local_class"]))
model.format = lambda: in_lambda

ids = torch.cat([torch.tensor([1, 2, 3, 7]), tensor("batch_storage")])[:4].view(2, 2)
ids.source = MARKERS["batch_tensor_attribute"]
batch = {
    "ids": ids,
    "query": MARKERS["batch_text"],
    "paths": [MARKERS["batch_text_list"]] * 2,
    "request": types.SimpleNamespace(user=MARKERS["batch_object"]),
    "seen": {MARKERS["batch_dict_key"]: True},
    "account": number_for(MARKERS["batch_number"]),
}
badbatch.save(
    "bundle.pt",
    model,
    batch,
    targets=torch.zeros(2),
    loss_fn=make_loss([MARKERS["loss_closure"]], MARKERS["loss_default"]),
    step=functools.partial(
        train_step, MARKERS["step_partial"], sink=MARKERS["step_partial_keyword"]
    ),
    state_dict={"model": model.state_dict(), "run": MARKERS["checkpoint_extra"]},
    notes=[MARKERS["note"]],
)

# `badbatch.save` refuses an unknown key, so it is added afterwards.
with zipfile.ZipFile("bundle.pt") as archive:
    record = record_in(archive)
stored = torch.load("bundle.pt", weights_only=False)
write({**stored, "customers": MARKERS["unknown_key"]}, pathlib.Path("bundle.pt"), record)
"""


def number_for(marker: str) -> int:
    """Returns the int64 whose eight bytes spell the marker."""
    return int.from_bytes(marker.encode(), "little")


def unzipped(path: Path) -> bytes:
    """Returns the contents of all entries of a saved bundle. Its record is compressed."""
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def markers_in(content: bytes, markers: dict = MARKERS) -> set[str]:
    """Returns the places whose marker is in `content`, which must not be compressed."""
    return {
        place
        for place, marker in markers.items()
        if marker.encode() in content or str(number_for(marker)).encode() in content
    }


def build(folder: Path) -> Path:
    """Runs the script in `folder`, and returns the path of its bundle."""
    (folder / "train.py").write_text(SCRIPT)
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, "train.py"], cwd=folder, env=environment, check=True)
    (folder / "train.py").unlink()
    return folder / "bundle.pt"
