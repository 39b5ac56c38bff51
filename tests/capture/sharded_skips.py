"""The job of `skips` on two ranks under FSDP 1 and 2, with and without accumulation."""

import contextlib
from functools import partial

import torch
from skips import assert_same, samples, train
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy


@contextlib.contextmanager
def no_sync(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def in_two_parts(net):
    mesh = distributed.init_device_mesh("cpu", (2,))
    fsdp.fully_shard(net.head, mesh=mesh)
    return fsdp.fully_shard(net, mesh=mesh)


def without_sync(net):
    type(in_two_parts(net)).no_sync = no_sync
    return net


def main():
    distributed.init_process_group("gloo")
    data, good = samples({1: "id", 18: "nan", 27: "label"}), samples({})
    flat = partial(fsdp.FullyShardedDataParallel, device_id=torch.device("cpu"))
    nested = partial(flat, auto_wrap_policy=ModuleWrapPolicy({nn.Linear}), use_orig_params=True)
    for wrap in (flat, nested, in_two_parts, without_sync):
        for every in (1, 5):
            job = {"wrap": wrap, "every": every, "sampler": range(distributed.get_rank(), 40, 2)}
            assert_same(train(data, **job), train(good, [0, 2, 3], **job))
    distributed.barrier()


if __name__ == "__main__":
    main()
