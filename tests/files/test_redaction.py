"""Redaction: a marker is planted wherever data can sit, and only what the failure needs leaves."""

import base64
import functools
import types
import zlib
from pathlib import Path

import pytest
import torch
from torch import nn

import planted_markers
from badbatch.bundle import redaction
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.load import assemble, load
from badbatch.bundle.packing import pack, unpack
from badbatch.bundle.redaction import redacted, redacted_batch
from badbatch.bundle.saving import write
from badbatch.bundle.step import source
from badbatch.bundle.storages import hides_values
from badbatch.bundle.user_code.inline_values import (
    inline_values,
    read_by_definitions,
    with_inline_values,
)
from badbatch.bundle.user_code.install import make_importable
from badbatch.contract.request import Request
from badbatch.search.search import Stopped
from files.forks import in_fork, replayed, run_script
from planted_markers import MARKERS, NEEDED, markers_in, number_for, unzipped

IDS = torch.tensor([10])
SECRET = "a secret"


class Trials:
    """Runs a step, and tells whether it still indexes past a table."""

    def __init__(self, stop_after=None, packed=False):
        self.count, self.stop_after, self.packed = 0, stop_after, packed

    def fails(self, stored, batch):
        if self.count == self.stop_after:
            raise Stopped
        self.count += 1
        try:
            step = assemble({**(unpack(pack(stored)) if self.packed else stored), **batch})
            source.execute(source.calling(step, "cpu"), step)
        except Exception as error:
            return planted_markers.ERROR in str(error)
        return False


def redact(bundle, trials):
    return redacted(bundle, lambda stored: trials.fails(stored, bundle.step.batch))


def bundle_of(model, inputs=IDS, **keys):
    return Bundle(assemble({"model": model, "inputs": inputs, **keys}), {}, (), None, None, False)


def decoded(value):
    return zlib.decompress(base64.b85decode(pack(value)))


def named(result):
    """What was kept, but for the weights, settings and source that always are."""
    return [each for each in result.kept if "`" in each]


def redacted_file(path, out, trials):
    """Writes the redacted bundle to `out`, in a fork since loading takes over `__main__`."""

    def run():
        bundle = load(Request(str(path), out=str(out.parent)))
        before = decoded(bundle.step.stored)
        result = redact(bundle, trials)
        new = result.bundle
        rest = new.step.without_batch()
        batch = redacted_batch(new.step.batch, lambda each: trials.fails(rest, each))
        stored = {**new.unused, **rest, **batch.batch}
        write(stored, out, new.record)
        return types.SimpleNamespace(
            kept=named(result) + named(batch),
            confirmed=result.confirmed and batch.confirmed,
            # What the pytest file and the report are written from.
            embedded=decoded(stored) + repr([new.script, new.notes, result.kept]).encode(),
            is_original_intact=decoded(bundle.step.stored) == before,
        )

    return in_fork(run)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return planted_markers.build(tmp_path_factory.mktemp("planted"))


def test_every_marker_is_in_the_original_but_a_gradient_which_no_pickle_holds(planted):
    assert markers_in(unzipped(planted)) == MARKERS.keys() - {"grad"}


@pytest.mark.parametrize("packed", [False, True])
def test_only_what_the_failure_needs_leaves(planted, tmp_path, packed):
    result = redacted_file(planted, out := tmp_path / "minimal.pt", Trials(packed=packed))
    assert markers_in(unzipped(out) + result.embedded) == set()
    assert markers_in(unzipped(out), NEEDED) == NEEDED.keys()
    assert set(result.kept) == {
        "keys of the script's global `SETTINGS`",
        "the script's global `SETTINGS['shift']`",
        "the script's global `SETTINGS['mode']`",
        "the script's global `config.name`",
        "the script's global `ROWS['width']`",
    }
    assert result.confirmed
    assert result.is_original_intact
    assert b"badbatch" not in result.embedded
    again, original = replayed(out), replayed(planted)
    assert (again.error, again.line) == ("IndexError", original.line)


@pytest.mark.parametrize("stop_after", [0, 1, 7])
def test_a_stop_removes_all_that_was_not_shown_to_be_needed(planted, tmp_path, stop_after):
    result = redacted_file(planted, out := tmp_path / "minimal.pt", Trials(stop_after))
    assert markers_in(unzipped(out) + result.embedded) == set()
    assert not result.confirmed


FACTORY = """\
import badbatch, torch

PATH, WORDS = "a secret", 10

def build(width, source=None):
    model = torch.nn.Embedding(WORDS, width)
    model.register_buffer("memory", torch.zeros(8, dtype=torch.uint8))
    return model if width else PATH

state = build(3).state_dict() | {"memory": torch.tensor(list(b"a secret"), dtype=torch.uint8)}
badbatch.save(
    "bundle.pt", "__main__:build", torch.tensor([10]),
    model_kwargs={"width": 3, "source": "a secret"}, state_dict=state,
)
"""


PLAIN = """\
import cloudpickle, pathlib, torch

TOKEN = "a secret"

class Net(torch.nn.Embedding):
    def upload(self):
        return TOKEN

bundle = {"model": Net(10, 2), "inputs": torch.tensor([10])}
torch.save(bundle, "by_name.pt")
pathlib.Path("by_value.pt").write_bytes(cloudpickle.dumps(bundle))
"""


@pytest.mark.parametrize("file", ["by_name.pt", "by_value.pt"])
def test_a_scripts_constant_goes_from_a_bundle_that_badbatch_did_not_save(tmp_path, file):
    (script := tmp_path / "train.py").write_text(PLAIN)
    run_script(script)

    def contents_before_and_after():
        make_importable([str(script)], tmp_path)
        bundle = load(Request(str(tmp_path / file), out=str(tmp_path), code=(str(script),)))
        result = redact(bundle, Trials()).bundle
        assert Trials().fails(result.step.stored, {})
        return [decoded(x.step.stored) + repr(x.script).encode() for x in (bundle, result)]

    assert [SECRET.encode() in each for each in in_fork(contents_before_and_after)] == [True, False]


def test_a_factory_keeps_the_arguments_and_globals_that_build_the_model(tmp_path):
    (tmp_path / "train.py").write_text(FACTORY)
    run_script(tmp_path / "train.py")
    result = redacted_file(tmp_path / "bundle.pt", out := tmp_path / "minimal.pt", Trials())
    assert unzipped(tmp_path / "bundle.pt").count(SECRET.encode()) == 3
    assert SECRET.encode() not in unzipped(out) + result.embedded
    assert {"`model_kwargs['width']`", "the script's global `WORDS`"} <= set(result.kept)
    assert replayed(out).error == "IndexError"


class Shifted(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.table, self.shift = nn.Embedding(10, 2), shift

    def forward(self, ids):
        return self.table(ids + self.shift(self))


def test_one_trial_is_enough_where_nothing_is_needed_and_weights_are_shared():
    layers = [
        nn.LSTM(2, 2),
        nn.BatchNorm1d(2),
        nn.Conv2d(1, 1, 3),
        nn.TransformerEncoderLayer(2, 1),
    ]
    model = nn.Sequential(nn.Embedding(10, 2), *layers)
    model.cache = SECRET
    result = redact(bundle_of(model), trials := Trials())
    assert (trials.count, named(result), result.bundle.step.model.cache) == (1, [], None)
    pairs = zip(result.bundle.step.model.parameters(), model.parameters(), strict=True)
    assert all(new is old for new, old in pairs)
    assert model.cache == SECRET


def test_a_value_of_which_only_the_size_matters_is_blanked():
    model = Shifted(lambda self: len(self.words) + len(self.rows) + len(self.text) - 25)
    model.words = {f"{SECRET} {number}": number for number in range(20)}
    model.rows, model.text = torch.tensor([7, 8]), SECRET
    result = redact(bundle_of(model, torch.tensor([5])), Trials())
    assert SECRET.encode() not in decoded(result.bundle.step.stored)
    new = result.bundle.step.model
    assert (len(new.words), new.rows.tolist(), new.text) == (20, [0, 0], "x xxxxxx")
    assert named(result) == []


def test_one_needed_entry_is_found_in_a_large_dict():
    model = Shifted(lambda self: self.words["w700"])
    model.words = {f"w{number}": number for number in range(1000)}
    result = redact(bundle_of(model, torch.tensor([0])), trials := Trials())
    assert result.bundle.step.model.words == {"w700": 700}
    assert named(result) == ["keys of `model.words`", "`model.words[*]`"]
    assert trials.count < 30


def test_what_the_trials_did_not_reach_is_named(monkeypatch):
    monkeypatch.setattr(redaction, "MAX_TRIALS", 1)
    model = Shifted(lambda self: self.by)
    model.by, model.cache = 10, SECRET
    result = redact(bundle_of(model, torch.tensor([0])), Trials())
    assert named(result) == ["`model.by` (not tried)", "`model.cache` (not tried)"]
    assert Trials().fails(result.bundle.step.stored, {})


def test_a_needed_object_that_cannot_be_taken_apart_is_named():
    model = Shifted(lambda self: len(self.path.name))
    model.path = Path("data/0123456789")
    assert named(redact(bundle_of(model, torch.tensor([0])), Trials())) == ["`model.path`"]


def test_numbers_and_tensors_that_a_callable_is_bound_to_go():
    def step(account, model, ids):
        return model(ids)

    marker = MARKERS["step_partial"]
    model = nn.Embedding(10, 2)
    model.count = types.MethodType(len, torch.tensor([number_for(marker)]))
    bundle = bundle_of(model, step=functools.partial(step, number_for(marker)))
    assert decoded(bundle.step.stored).count(marker.encode()) == 2
    assert not markers_in(decoded(redact(bundle, Trials()).bundle.step.stored))


def test_the_buffers_of_a_factorys_state_dict_cost_no_more_trials():
    state = normalised().state_dict()
    result = redact(bundle_of(f"{__name__}:normalised", state_dict=state), trials := Trials())
    assert (trials.count, named(result)) == (1, [])
    assert not result.bundle.step.stored["state_dict"]["1.running_var"].any()
    assert state["1.running_var"].all()


def normalised():
    return nn.Sequential(nn.Embedding(10, 2), *(nn.BatchNorm1d(2) for _ in range(20)))


def test_the_list_of_gpu_tensors_follows_the_edits():
    model = Shifted(lambda self: len(self.rows))
    model.rows, model.cache = torch.ones(10), torch.ones(3)
    on_gpu = {"model": [model.table.weight, model.rows, model.cache]}
    step = redact(bundle_of(model, torch.tensor([0]), on_gpu=on_gpu), Trials()).bundle.step
    expected = {id(model.table.weight), id(step.model.rows)}
    assert set(map(id, step.stored["on_gpu"]["model"])) == expected
    assert set(map(id, step.placement.model)) == expected


def test_a_lightning_modules_hyperparameters_go():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, data):
            super().__init__()
            self.save_hyperparameters()
            self.table = nn.Embedding(10, 2)

        def forward(self, ids):
            return self.table(ids)

    bundle = bundle_of(Module(SECRET))
    assert SECRET.encode() in decoded(bundle.step.stored)
    result = redact(bundle, Trials())
    assert SECRET.encode() not in decoded(result.bundle.step.stored)
    assert Trials().fails(result.bundle.step.stored, {})


def test_a_transformers_config_loses_its_path_and_labels():
    import transformers

    sizes = {"vocab_size": 10, "n_embd": 4, "n_layer": 2, "n_head": 1}
    config = transformers.GPT2Config(**sizes, name_or_path=SECRET, id2label={0: SECRET})
    bundle = bundle_of(transformers.GPT2Model(config), IDS[None])
    assert SECRET.encode() in decoded(bundle.step.stored)
    result = redact(bundle, trials := Trials())
    assert SECRET.encode() not in decoded(result.bundle.step.stored)
    assert Trials().fails(result.bundle.step.stored, {})
    assert trials.count < 40


def test_a_batch_keeps_its_numbers_and_the_text_that_is_read():
    def step(model, batch):
        return model(batch["ids"] * (batch["task"] == "tag"))

    rows = nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    inputs = {"ids": IDS, "rows": rows, "counts": [3, 4], "task": "tag", "text": [SECRET]}
    fails = functools.partial(Trials().fails, {"model": nn.Embedding(10, 2), "step": step})
    result = redacted_batch({"inputs": inputs}, fails)
    assert result.batch["inputs"] == {**inputs, "text": ["x xxxxxx"]}
    assert named(result) == ["`inputs['task']`"]
    assert inputs["text"] == [SECRET]


def test_inputs_that_are_never_read_are_still_there_to_be_loaded():
    result = redacted_batch({"inputs": {"text": SECRET}}, lambda batch: True)
    assert result.batch == {"inputs": {"text": "x xxxxxx"}}


def test_a_graph_batch_loses_its_text_and_can_still_be_split():
    from torch_geometric.data import Batch, Data

    graphs = Batch.from_data_list([Data(x=IDS, name=SECRET), Data(x=IDS - 1, name=SECRET)])
    stored = {"model": nn.Embedding(10, 2), "step": lambda model, batch: model(batch.x)}
    result = redacted_batch({"inputs": graphs}, functools.partial(Trials().fails, stored))
    assert SECRET.encode() not in decoded(result.batch)
    assert [each.x.item() for each in result.batch["inputs"].to_data_list()] == [10, 9]
    assert graphs.name == [SECRET, SECRET]


def test_a_storage_is_hidden_unless_its_views_show_all_of_it():
    flat = torch.arange(12)
    whole = [flat, flat.view(3, 4).T, flat.expand(2, 12)]
    partial = [flat[1:], flat[::2], flat[:2].expand(50, 2), flat[:0], flat.view(3, 4)[:, :3]]
    assert not any(hides_values([view]) for view in whole)
    assert all(hides_values([view]) for view in partial)
    assert not hides_values([flat[5:], flat[:5]])
    assert hides_values([flat[:7], flat[1:8]])


def test_a_scripts_values_are_replaced_on_their_own_lines():
    text = "A = 'é'; B = [\n  1,  # one\n]\nC = f(A)\nD = 1\nD = 2\n"
    assert inline_values(text) == {"A": "é", "B": [1]}
    changed = with_inline_values(text, {"A": None, "B": {"k": 0}})
    assert inline_values(changed) == {"A": None, "B": {"k": 0}}
    assert changed.splitlines()[3:] == text.splitlines()[3:]


def test_a_function_that_the_script_calls_reads_its_globals_early():
    text = "def early(): return A.b\ndef late(x=B['k']): return C\nD = early()\nE['a'].pop()"
    assert read_by_definitions(text) == {"A.b", "B['k']", "early", "E", "E['a'].pop"}
