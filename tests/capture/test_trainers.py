import accelerate
import lightning
import pytest
import torch
import transformers
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader as FastaiLoader
from fastai.learner import Learner
from ignite.engine import create_supervised_trainer
from torch.nn import functional as F
from training import CLASSES, WORDS, Net, batches, notes_of, opened, reported, shrunk

import badbatch


@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainer_of_hugging_face(tmp_path, bf16):
    config = transformers.DistilBertConfig(
        vocab_size=WORDS, n_layers=1, n_heads=1, dim=8, hidden_dim=8, num_labels=CLASSES
    )
    model = transformers.DistilBertForSequenceClassification(config)
    rows = [
        {"input_ids": ids, "labels": label}
        for batch in batches(label=9)
        for ids, label in zip(*batch, strict=True)
    ]
    settings = transformers.TrainingArguments(
        tmp_path, use_cpu=True, bf16=bf16, report_to=[], save_strategy="no"
    )
    with pytest.raises(IndexError), badbatch.capture(model, tmp_path) as capture:
        transformers.Trainer(model, settings, train_dataset=rows).train()
    assert shrunk(capture.path).inputs["labels"].tolist() == [9]


@pytest.mark.parametrize("words_on", ["cpu", "disk"])
@pytest.mark.parametrize("how", ["capture", "save"])
def test_a_device_map_hides_neither_the_layer_nor_its_weights(tmp_path, words_on, how):
    model, ids, path = Net(), torch.tensor([[1, WORDS]]), tmp_path / "bundle.pt"
    table, places = model.words.weight.detach().clone(), {"words": words_on, "head": "cpu"}
    accelerate.dispatch_model(model, places, "cpu", offload_dir=tmp_path / "off", force_hooks=True)
    if how == "save":
        badbatch.save(path, model, ids)
    else:
        with pytest.raises(IndexError), badbatch.capture(model, tmp_path):
            model(ids)
    failure = reported(path).failure
    assert failure.module == "words" and failure.line.startswith("training.py")
    assert torch.equal(opened(path).model.words.weight, table)


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, ids):
        return self.net(ids)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_lightning(tmp_path):
    model = Lit()
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    with pytest.raises(IndexError), badbatch.capture(model, tmp_path) as capture:
        trainer.fit(model, batches(label=9))
    assert "step 3" in notes_of(capture.path)
    assert shrunk(capture.path).targets.tolist() == [9]


def test_ignite(tmp_path):
    model = Net()
    trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters()), F.cross_entropy)
    with pytest.raises(IndexError), badbatch.capture(model, tmp_path) as capture:
        trainer.run(list(batches(label=9)))
    assert "step 3 (at `iteration` 3)" in notes_of(capture.path)


@pytest.mark.parametrize("workers", [0, 2])
def test_fastai_names_the_sample_of_its_own_loader(tmp_path, workers):
    rows = [row for batch in batches(label=9) for row in zip(*batch, strict=True)]
    loader = FastaiLoader(rows, bs=6, shuffle=True, num_workers=workers)
    learner = Learner(DataLoaders(loader, loader), Net(), loss_func=F.cross_entropy)
    with pytest.raises(IndexError), badbatch.capture(out=tmp_path) as capture:
        learner.fit(1)
    assert [sample.index for sample in reported(capture.path).samples] == [14]
