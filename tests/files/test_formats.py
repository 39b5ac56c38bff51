"""However a model and its batch were saved, the same bundle is loaded."""

import bz2
import gzip
import lzma
import pickle
from functools import partial

import cloudpickle
import dill
import joblib
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from badbatch.bundle.user_code import zips
from files.forks import refusal, replayed
from files.tagger import IDS, trained

FACTORY = "files.tagger:Tagger"
WRITERS = {
    "torch": torch.save,
    "legacy": partial(torch.save, _use_new_zipfile_serialization=False),
    "torch with dill": partial(torch.save, pickle_module=dill),
    "pickle": lambda value, path: path.write_bytes(pickle.dumps(value)),
    "cloudpickle": lambda value, path: path.write_bytes(cloudpickle.dumps(value)),
    "dill": lambda value, path: path.write_bytes(dill.dumps(value)),
}


def written(value, path, writer="torch"):
    WRITERS[writer](value, path)
    return path


def assert_clean(file, **request):
    def contents(bundle):
        inputs = bundle.stored["inputs"]
        ids = inputs["ids"] if bundle.calling == "kwargs" else inputs
        ids = ids[0] if bundle.calling == "args" else ids
        weights = {name: each.tolist() for name, each in bundle.model.state_dict().items()}
        return type(bundle.model), type(ids), ids.tolist(), weights

    model, result = trained(), replayed(file, look=contents, **request)
    weights = {name: each.tolist() for name, each in model.state_dict().items()}
    assert result.seen == (type(model), torch.Tensor, IDS.tolist(), weights)
    assert result.error == "IndexError"


@pytest.fixture
def ids(tmp_path):
    return written(IDS, tmp_path / "ids")


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_each_writer_is_known_by_content(tmp_path, writer, zipped):
    path = written({"model": trained(), "inputs": IDS}, tmp_path / "bundle.npz", writer)
    if zipped:
        path.write_bytes(gzip.compress(path.read_bytes()))
    assert_clean(path)


@pytest.mark.parametrize("writer", ["torch", "legacy", "pickle", "dill"])
def test_tensors_from_another_gpu_open_on_the_host(tmp_path, monkeypatch, writer):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        path = written({"model": trained(), "inputs": IDS}, tmp_path / "bundle", writer)
    assert b"cuda:3" in path.read_bytes()
    assert_clean(path)
    assert replayed(path, look=lambda step: step.placement.batch[0] is step.batch["inputs"]).seen


@pytest.mark.parametrize(
    "write",
    [
        lambda stream: torch.save(IDS, stream),
        lambda stream: torch.save({"ids": IDS}, stream),
        lambda stream: stream.write(safetensors.torch.save({"ids": IDS})),
        lambda stream: np.save(stream, IDS.numpy()),
        lambda stream: np.save(stream, np.asfortranarray(IDS.numpy().astype(">i8"))),
        lambda stream: np.save(stream, {"ids": IDS.numpy()}),
        lambda stream: np.savez(stream, IDS.numpy()),
        lambda stream: np.savez_compressed(stream, ids=IDS.numpy()),
    ],
)
def test_inputs_alone_take_a_model_file_or_a_factory(tmp_path, write):
    with (tmp_path / "inputs").open("wb") as stream:
        write(stream)
    assert_clean(tmp_path / "inputs", model=written(trained(), tmp_path / "model"))
    state = written(trained().state_dict(), tmp_path / "state")
    assert_clean(tmp_path / "inputs", model=FACTORY, state=state)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "model"])
def test_a_checkpoint_serves_as_the_state_or_as_the_bundle(tmp_path, ids, key, prefix):
    checkpoint = {
        key: {prefix + name: each for name, each in trained().state_dict().items()},
        "optimizer": {"state": {0: {"step": torch.ones(())}}, "param_groups": []},
        "epoch": 3,
    }
    assert_clean(ids, model=FACTORY, state=written(checkpoint, tmp_path / "state"))
    assert_clean(written({**checkpoint, "inputs": IDS}, tmp_path / "both"), model=FACTORY)
    nested = {"model": FACTORY, "inputs": IDS, "state_dict": checkpoint}
    assert_clean(written(nested, tmp_path / "nested"))


def test_safetensors_leaves_out_a_tied_weight(tmp_path, ids):
    safetensors.torch.save_model(trained(), tmp_path / "state")
    assert len(safetensors.torch.load_file(tmp_path / "state")) == 2
    assert_clean(ids, model=FACTORY, state=tmp_path / "state")


@pytest.mark.parametrize("wrap", [nn.DataParallel, partial(torch.compile, backend="eager")])
def test_a_wrapped_model_is_unwrapped(tmp_path, wrap):
    assert_clean(written({"model": wrap(trained()), "inputs": IDS}, tmp_path / "bundle"))


def test_weights_that_do_not_fit_are_named(tmp_path, ids):
    state = {"table.weight": torch.ones(11, 4), "extra.bias": torch.ones(1)}
    message = refusal(ids, model=FACTORY, state=written(state, tmp_path / "state"))
    assert "Missing: head.bias." in message
    assert "Not in the model: extra.bias." in message
    assert "table.weight is [11, 4] for [10, 4]" in message


def test_what_is_ambiguous_gets_the_keys_and_the_call(tmp_path, ids):
    weights, path = trained().state_dict(), tmp_path / "file"
    message = refusal(ids, model=FACTORY, state=written({"ema": weights, "net": weights}, path))
    assert "keys are: ema, net." in message
    assert "torch.save(checkpoint['ema']" in message
    message = refusal(written({"model": trained(), "epoch": 3, "batch": IDS}, path))
    assert "keys are: model, epoch, batch." in message
    assert """"inputs": saved['batch']""" in message
    assert "--model package.module:factory" in refusal(
        written({"model": weights, "inputs": IDS}, path)
    )
    assert "--state file" in refusal(ids, model=written(weights, path))
    assert "--code /src/nets.py --model nets:build" in refusal(ids, model="/src/nets.py:build")


def test_a_key_that_is_not_used_is_noted(tmp_path):
    path = written({"model": trained(), "inputs": IDS, "labels": IDS}, tmp_path / "bundle")
    assert replayed(path).notes == ("The replay does not use these keys of the bundle: labels.",)


def test_torchscript_is_refused_with_a_remedy(tmp_path, ids):
    torch.jit.trace(trained(), IDS % 10).save(tmp_path / "model")
    assert "TorchScript" in refusal(ids, model=tmp_path / "model")


def test_compressed_files_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(zips, "MAX_UNPACKED_BYTES", 1000)
    (tmp_path / "zeros.gz").write_bytes(gzip.compress(bytes(2000)))
    np.savez_compressed(tmp_path / "zeros.npz", np.zeros(2000))
    for name in ("zeros.gz", "zeros.npz"):
        assert "more than 1,000 bytes" in refusal(tmp_path / name)


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress])
def test_other_compressions(tmp_path, compress):
    path = written({"model": trained(), "inputs": IDS}, tmp_path / "bundle")
    path.write_bytes(compress(path.read_bytes()))
    assert_clean(path)
    path.write_bytes(path.read_bytes()[:-20])
    assert "cut off" in refusal(path)


@pytest.mark.parametrize("compress", [0, 3, "xz", "lzma"])
def test_joblib(tmp_path, compress):
    bundle = {"mean": np.ones(3), "model": trained(), "inputs": IDS}
    joblib.dump(bundle, tmp_path / "bundle", compress)
    assert_clean(tmp_path / "bundle")


def test_a_gzip_that_is_cut_off_says_so(tmp_path):
    (tmp_path / "bundle").write_bytes(gzip.compress(pickle.dumps(IDS))[:-20])
    assert "cut off" in refusal(tmp_path / "bundle")


def test_a_backend_flag_that_torch_does_not_have_is_refused(tmp_path):
    stored = {"model": nn.Linear(2, 2), "inputs": torch.ones(1, 2), "backends": {"os.system": "ls"}}
    assert "backends" in refusal(written(stored, tmp_path / "bundle.pt"))
