"""A job with bad batches, which can also leave them out by hand. Run as a script, it has ranks."""

import contextlib
import copy
import json
import sys

import torch
from torch import distributed, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

ROWS = 4
FAULTS = {"id": ("ids", 20), "label": ("label", 3), "nan": ("x", torch.nan), "zero": ("x", 0)}


class Net(nn.Module):
    def __init__(self, counts=True):
        """A count has `torch.compile` compile each call anew."""
        super().__init__()
        self.counts = counts
        self.words, self.scale, self.calls = nn.Embedding(20, 4), nn.Linear(4, 4, bias=False), 0
        self.head = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 3))

    def forward(self, ids, x):
        if self.counts:
            self.calls += 1
        length = self.scale(x).square().sum(1, keepdim=True).sqrt()  # of zeros, it has no gradient
        return self.head(self.words(ids).mean(1) * length)


def samples(faults, count=40):
    generator = torch.Generator().manual_seed(0)
    ids, x = (
        torch.randint(20, (count, 3), generator=generator),
        torch.rand(count, 4, generator=generator),
    )
    columns = {"ids": ids, "x": x, "label": torch.arange(count) % 3}
    for index, fault in faults.items():
        columns[FAULTS[fault][0]][index] = FAULTS[fault][1]
    return [{name: each[n] for name, each in columns.items()} for n in range(count)]


def train(data, without=(), every=1, scales=False, wrap=lambda x: x, device="cpu", **loading):
    """Returns all of the job's state. `without` holds the numbers of the batches to leave out."""
    torch.manual_seed(0)
    model = wrap(net := Net().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    each_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    each_epoch = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    scaler, has_batch = torch.GradScaler(device, enabled=scales), False
    for _ in range(2):
        for number, batch in enumerate(DataLoader(data, ROWS, **loading)):
            ids, x, labels = (each.to(device) for each in batch.values())
            is_last = (number + 1) % every == 0
            with (
                contextlib.nullcontext()
                if is_last
                else getattr(model, "no_sync", contextlib.nullcontext)()
            ):
                if number not in without:
                    scaler.scale(F.cross_entropy(model(ids, x), labels)).backward()
                    has_batch = True
            if is_last and has_batch:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer), scaler.update(), each_step.step(), optimizer.zero_grad()
                has_batch = False
        each_epoch.step()
    state = net.state_dict(), optimizer.state_dict()["state"], each_step.get_last_lr()
    return copy.deepcopy((*state, [*scaler.state_dict().values()], net.calls))


def assert_same(ours, by_hand):
    torch.testing.assert_close(ours, by_hand, rtol=0, atol=0)


def main():
    """Takes the faults in JSON, and the batches that hold them."""
    from torch.distributed import fsdp

    distributed.init_process_group("gloo")
    faults, without = (
        {int(k): x for k, x in json.loads(sys.argv[1]).items()},
        json.loads(sys.argv[2]),
    )
    mesh, data = distributed.init_device_mesh("cpu", (2,)), samples(faults)
    share = {"sampler": range(distributed.get_rank(), len(data), 2)}
    for wrap in (nn.parallel.DistributedDataParallel, lambda x: fsdp.fully_shard(x, mesh=mesh)):
        assert_same(train(data, wrap=wrap, **share), train(data, without, wrap=wrap, **share))
    # By hand, a batch whose backward pass shares the gradients cannot be left out.
    both = {"wrap": nn.parallel.DistributedDataParallel, "every": 5, **share}
    assert_same(train(samples({9: "label"}), **both), train(data := samples({}), [1], **both))
    distributed.barrier()


if __name__ == "__main__":
    main()
