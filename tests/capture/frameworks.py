"""The job of `skips` in the hands of a framework. Run as a script, it has ranks."""

import os
import sys

import pytest
import torch
from skips import ROWS, Net, assert_same, samples
from torch.nn import functional as F
from torch.utils.data import DataLoader

RANKS = int(os.environ.get("WORLD_SIZE", "1"))


def by_the_trainer(data, folder, every):
    transformers = pytest.importorskip("transformers")

    class WithLoss(Net):
        def forward(self, ids, x, labels):
            return {"loss": F.cross_entropy(super().forward(ids, x), labels)}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return range(len(data))

    torch.manual_seed(0)
    options = {"per_device_train_batch_size": ROWS, "gradient_accumulation_steps": every}
    options |= {"max_steps": len(data) // ROWS // RANKS // every, "lr_scheduler_type": "constant"}
    options |= {"use_cpu": True, "ddp_backend": "gloo"} if RANKS > 1 else {}
    arguments = transformers.TrainingArguments(folder, save_strategy="no", report_to=[], **options)
    InOrder(model := WithLoss(), arguments, train_dataset=data).train()
    return model.state_dict()


def by_lightning(data, folder, every):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch["ids"], batch["x"]), batch["label"])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    torch.manual_seed(0)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    ranks = {"accelerator": "cpu", "devices": RANKS, "use_distributed_sampler": False}
    trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=every, **ranks, **quiet)
    share = range(trainer.global_rank, len(data), RANKS)
    trainer.fit(task := Task(), DataLoader(data, ROWS, sampler=share))
    return task.state_dict()


def main():
    """Takes the name of one of those functions."""
    fit, data = globals()[sys.argv[1]], samples({17: "label", 26: "nan"}, count=48)
    for every in (1, 2):
        assert_same(fit(data, "kept", every), fit(data[:16] + data[32:], "kept", every))


if __name__ == "__main__":
    main()
