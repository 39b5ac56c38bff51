"""Checkpoints as trainers write them give the same model, here and after an upload."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed import checkpoint
from transformers import GPT2Config, GPT2LMHeadModel

from badbatch.client.remote.upload import parts_of
from badbatch.contract.pieces import Cutter
from badbatch.contract.request import Request
from files.forks import refusal, replayed
from files.tagger import IDS, trained

HEALTHY = IDS.clamp(max=9)
FACTORY = "files.test_checkpoints:untrained"


def untrained():
    config = GPT2Config(vocab_size=10, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    return GPT2LMHeadModel(config).eval()


def logits(model):
    return model(input_ids=HEALTHY).logits.detach().numpy()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Returns a folder, and the logits of its base model and of that with its adapter."""
    folder, model = tmp_path_factory.mktemp("saved"), untrained()
    torch.save({"input_ids": IDS}, folder / "batch.pt")
    model.save_pretrained(folder / "whole")
    (folder / "whole/optimizer.pt").write_text("never read")
    model.save_pretrained(folder / "sharded", max_shard_size="2KB")
    weights = list(model.state_dict().items())
    for name, half in (("a.pt", weights[:9]), ("b.pt", weights[9:])):
        torch.save(dict(half), folder / name)
    checkpoint.save({"app": {"model": model.state_dict()}}, checkpoint_id=folder / "distributed")
    shutil.make_archive(folder / "zipped", "zip", folder, "sharded")
    expected = {"base": logits(model)}
    model = GPT2LMHeadModel.from_pretrained(folder / "whole")
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    model.save_pretrained(folder / "adapter")
    return folder, expected | {"adapted": logits(model.eval())}


def uploaded(request, folder):
    """Returns the files that a worker would get."""
    given = {"model": request.model, "state": ()}
    for part in parts_of(request, print):
        if part.filename and part.name in given:
            given[part.name] = folder / part.name
            with given[part.name].open("wb") as file:
                cutter = Cutter(file.write)
                part.write_to(cutter)
                cutter.close()
    return given


@pytest.mark.parametrize("is_uploaded", [False, True])
@pytest.mark.parametrize(
    ("model", "state", "which"),
    [
        ("whole", [], "base"),
        ("sharded", [], "base"),
        ("zipped.zip", [], "base"),
        (FACTORY, ["sharded"], "base"),
        (FACTORY, ["sharded/*.index.json"], "base"),
        (FACTORY, ["sharded/*00002-of*"], "base"),
        (FACTORY, ["sharded/*.safetensors"], "base"),
        (FACTORY, ["a.pt", "b.pt"], "base"),
        (FACTORY, ["distributed"], "base"),
        ("adapter", [], "adapted"),
        (FACTORY, ["whole", "adapter"], "adapted"),
    ],
)
def test_it_is_the_model_that_was_saved(saved, tmp_path, model, state, which, is_uploaded):
    folder, expected = saved
    given = {
        "model": model if model == FACTORY else folder / model,
        "state": [path for pattern in state for path in folder.glob(pattern)],
    }
    if is_uploaded:
        given = uploaded(Request.of(folder / "batch.pt", **given), tmp_path)
    result = replayed(folder / "batch.pt", look=lambda step: logits(step.model), **given)
    assert result.error == "IndexError"
    assert result.seen == pytest.approx(expected[which], abs=1e-6)


def test_what_is_missing_or_given_twice_is_named(saved, tmp_path):
    folder, _ = saved
    batch, partial = folder / "batch.pt", shutil.copytree(folder / "sharded", tmp_path / "partial")
    next(partial.glob("*00002-of*")).unlink()
    assert " shards of model are there" in refusal(batch, model=partial)
    assert "no config.json" in refusal(batch, model=tmp_path)
    twice = [folder / "a.pt", folder / "whole"]
    assert "an earlier file holds too" in refusal(batch, model=FACTORY, state=twice)


def test_the_model_is_taken_out_of_a_lightning_checkpoint(tmp_path):
    weights = trained().state_dict()
    batch, checkpoint = tmp_path / "batch.pt", tmp_path / "last.ckpt"
    torch.save(IDS, batch)
    given = {"model": "files.tagger:Tagger", "state": checkpoint}
    state = {f"net.{name}": each for name, each in weights.items()} | {"loss.weight": torch.ones(2)}
    torch.save({"epoch": 3, "state_dict": state}, checkpoint)
    assert replayed(batch, look=lambda step: step.model.head.bias[0].item(), **given).seen == 7
    torch.save(state | {f"ema.{name}": each for name, each in weights.items()}, checkpoint)
    assert "more than once, under: net., ema." in refusal(batch, **given)
