import lightning
import pytest
import torch
import transformers
from torch.nn import functional as F
from training import CLASSES, WORDS, Net, batches, notes_of, shrunk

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
