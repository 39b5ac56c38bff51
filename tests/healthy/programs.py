"""Healthy programs that use the parts of PyTorch which our hooks are most likely to disturb.

`python programs.py WAY DEVICE` runs each of them, and prints what it computed as JSON.
"""

import contextlib
import hashlib
import json
import os
import queue
import sys
import tempfile
import traceback
import warnings

import torch
from torch import distributed, nn
from torch.nn import functional as F

PROGRAMS = {"cpu": {}, "cuda": {}}


def program(*devices):
    def register(function):
        for device in devices or PROGRAMS:
            PROGRAMS[device][function.__name__] = function

    return register


class Tagger(nn.Module):
    """`middle` stands between an embedding and a linear layer."""

    def __init__(self, middle=torch.tanh):
        super().__init__()
        self.words, self.middle, self.head = nn.Embedding(10, 16), middle, nn.Linear(16, 4)

    def forward(self, ids):
        return self.head(self.middle(self.words(ids)))


def trained(model, ids, steps=2):
    """Returns the loss of each step, which depends on every gradient before it."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(ids).flatten(0, 1), ids.flatten() % 4))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses)


@program()
def cond(ids):
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    return trained(Tagger(branch).to(ids.device), ids)


@program()
def while_loop(ids):
    start = (ids.new_zeros(()), ids.float())
    return torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x.sin()), start)[1]


@program()
def flex_attention(ids):
    from torch.nn.attention.flex_attention import flex_attention

    bias = torch.randn(8, device=ids.device)

    def attend(x):
        x = x[:, None]
        return flex_attention(x, x, x, lambda score, b, h, q, k: score + bias[k])[:, 0]

    with torch.no_grad():
        return Tagger(attend).to(ids.device)(ids)


@program("cpu")  # the simulated GPU runs no Triton kernel
def inductor(ids):
    with torch.no_grad():
        return torch.compile(Tagger())(ids)


@program()
def compiled_training(ids):
    return trained(torch.compile(Tagger().to(ids.device), backend="aot_eager"), ids)


@program()
def graph_break(ids):
    def counted(ids):
        return F.one_hot(ids.flatten().bincount(), 4).float().repeat_interleave(ids[0, 2:6], 1)

    return torch.compile(counted, backend="eager")(ids)


@program()
def checkpointing(ids):
    from torch.utils.checkpoint import checkpoint

    block = nn.Sequential(nn.Dropout(0.3), nn.Linear(16, 16)).to(ids.device)
    models = (
        Tagger(lambda x, how=reentrant: checkpoint(block, x, use_reentrant=how)).to(ids.device)
        for reentrant in (False, True)
    )
    return torch.cat([trained(model, ids) for model in models])


@program("cuda")
def cuda_graph(ids):
    model, graph, side = Tagger().cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(side):  # the warm-up that real hardware needs
        model(ids)
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.graph(graph):
        loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten() % 4)
    graph.replay()
    return loss


@contextlib.contextmanager
def process_group():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        distributed.destroy_process_group()


@program()
def ddp(ids):
    with process_group():
        return trained(nn.parallel.DistributedDataParallel(Tagger().to(ids.device)), ids)


@contextlib.contextmanager
def two_ranks():
    """One rank of two, whose collectives move nothing. With a single rank, FSDP frees no weight."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        yield
    finally:
        distributed.destroy_process_group()


@program("cuda")
def fsdp1(ids):
    from torch.distributed.fsdp import FullyShardedDataParallel

    with two_ranks():
        losses = trained(FullyShardedDataParallel(Tagger().cuda()), ids, steps=3)
    return torch.tensor(losses.shape)  # the other rank's weights are whatever memory held


@program("cuda", *["cpu"] * hasattr(torch.cpu.Stream, "record_event"))  # older releases need CUDA
def fsdp2(ids):
    from torch.distributed.fsdp import fully_shard

    with two_ranks():
        mesh = distributed.init_device_mesh(ids.device.type, (2,))
        losses = trained(fully_shard(Tagger().to(ids.device), mesh=mesh), ids, steps=3)
    return torch.tensor(losses.shape)


class Tagged(torch.Tensor):
    """A subclass that dispatches through `__torch_function__`."""


class Wrapper(torch.Tensor):
    """A subclass that has no storage, and dispatches through `__torch_dispatch__`."""

    def __new__(cls, inner):
        how = {"dtype": inner.dtype, "device": inner.device, "strides": inner.stride()}
        return cls._make_wrapper_subclass(cls, inner.shape, **how)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*(x.inner if isinstance(x, cls) else x for x in args), **(kwargs or {}))

    __torch_function__ = torch._C._disabled_torch_function_impl


@program()
def tensor_subclasses(ids):
    model = Tagger().to(ids.device)
    rows = torch.nested.nested_tensor([ids[0], ids[1, :3]], layout=torch.jagged)
    outputs = model(ids.as_subclass(Tagged)), model(Wrapper(ids)), model(rows).values()
    return torch.cat([each.as_subclass(torch.Tensor).flatten() for each in outputs])


@program()
def torch_func(ids):
    model = Tagger().to(ids.device)

    def loss(weights, row):
        return F.cross_entropy(torch.func.functional_call(model, weights, row), row % 4)

    weights = dict(model.named_parameters())
    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, ids)
    _, slope = torch.func.jvp(lambda weights: loss(weights, ids[0]), (weights,), (weights,))
    return per_sample["words.weight"] + slope


@torch.library.custom_op("healthy::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    return x.index_select(-1, torch.arange(x.shape[-1] - 1, -1, -1, device=x.device))


reverse.register_autograd(lambda _, gradient: reverse(gradient))


@program()
def custom_operator(ids):
    return trained(Tagger(reverse).to(ids.device), ids)


@program()
def lazy_module(ids):
    return trained(
        Tagger(nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(16))).to(ids.device), ids
    )


def in_a_trial(function, ids):
    from badbatch.bundle.load import assemble
    from badbatch.guards.select import rules_for
    from badbatch.hooks.redirect import Redirect
    from badbatch.replay.requests import Conditions, Trial
    from badbatch.replay.trial import LoadedStep

    results = queue.SimpleQueue()  # a list would be put back as it was, after the trial
    step = assemble({"model": lambda ids: results.put(function(ids)), "inputs": ids.cpu()})
    outcome = LoadedStep(step, Redirect(ids.device), rules_for(None, None)).run(
        Trial(conditions=Conditions(trace_nan=True))
    )
    assert outcome.finished and not outcome.failures, outcome.failures
    return results.get()


def run(way, function, ids):
    if way == "replay":
        return in_a_trial(function, ids)
    if way == "eager":
        with torch.compiler.set_stance("force_eager"):
            return function(ids)
    if way not in ("guard", "capture"):  # alone, or under `badbatch run`
        return function(ids)
    import badbatch

    with (
        tempfile.TemporaryDirectory() as out,
        badbatch.guard() if way == "guard" else badbatch.capture(out=out),
    ):
        return function(ids)


def digest(way, function, device):
    ids = (torch.arange(16).view(2, 8) % 10).to(device)
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        try:
            result = run(way, function, ids).detach().cpu()
        except Exception:
            return traceback.format_exc()
    ours = [str(each.message) for each in caught if "badbatch" in str(each.message)]
    return ours or {"sha1": hashlib.sha1(result.numpy().tobytes()).hexdigest()}


if __name__ == "__main__":
    way, device, *names = sys.argv[1:]
    programs = PROGRAMS[device]
    print(json.dumps({name: digest(way, programs[name], device) for name in names or programs}))
