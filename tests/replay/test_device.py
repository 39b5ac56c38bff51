"""What is decided about a GPU before one is touched, and what its errors mean."""

import os
from dataclasses import replace

import pytest
import torch
from torch import nn

from badbatch import internals
from badbatch.axes.cut import Plan, cut
from badbatch.axes.tree import parse
from badbatch.bundle.load import assemble
from badbatch.emit import harness
from badbatch.emit.reproducer import Expectation, Reproducer
from badbatch.errors import BadInput
from badbatch.replay import device, trial
from badbatch.replay.outcome import Trial
from badbatch.replay.placement import host_leaves
from badbatch.search.kept import Kept


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("that spoils fork"))


def test_a_device_is_chosen_without_asking_the_runtime(two_gpus):
    assert [str(device.choose(x)) for x in ("auto", "cuda:1", "cpu")] == ["cuda:0", "cuda:1", "cpu"]
    with pytest.raises(BadInput, match="sees 2 CUDA devices"):
        device.choose("cuda:2")


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("CUDA error: device-side assert triggered", "device_assert"),
        ("CUDA error: an illegal memory access was encountered", "illegal_memory_access"),
        ("CUDA error: invalid argument", "launch_limit"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`", "out_of_memory"),
        ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", "cuda_error"),
        ("index out of range in self", None),
    ],
)
def test_error_kinds(message, kind):
    assert device.error_kind(message) == kind


def test_an_error_that_shows_only_on_waiting_for_the_device_spoils_the_process(monkeypatch):
    late = RuntimeError("CUDA error: device-side assert triggered")

    def wait(_):
        try:
            raise late
        except RuntimeError as error:
            return error

    monkeypatch.setattr(trial, "lasting_error", wait)
    bundle = assemble({"model": nn.Identity(), "inputs": torch.ones(1)})
    outcome = trial.Subject(bundle, torch.device("cpu"), ()).run(Trial())
    assert (outcome.raised.failure.kind, outcome.spoiled) == ("device_assert", True)


def test_what_was_left_on_the_host_stays_there_in_the_pytest_file():
    items = [{"ids": torch.ones(2), "length": torch.tensor(2)} for _ in range(3)]
    model = nn.Identity()
    model.table = torch.ones(2)
    on_gpu = [model.table, *(item["ids"] for item in items)]
    bundle = replace(
        assemble({"model": model, "inputs": items}),
        gpu_storages=frozenset(x.untyped_storage().data_ptr() for x in on_gpu),
    )
    root = parse(bundle.batch)
    assert host_leaves(bundle, root) == {f"inputs[{n}]['length']" for n in range(3)}

    batch = cut(root, Plan({("inputs", 0): Kept(((2, 3),))}))
    expectation = Expectation({"message": ""}, "meta", isolate=True, repeats=1, timeout=1)
    scope, seen = {"__name__": "reproducer"}, []
    exec(Reproducer("", expectation, bundle, batch, None, 0, (), None).render(), scope)
    model.register_forward_pre_hook(lambda _, args: seen.extend(args[0]))
    scope["load_minimal"] = lambda: {"model": model, **batch.value}
    scope["run_model"]()
    assert (seen[0]["ids"].is_meta, seen[0]["length"].is_cpu, model.table.is_meta) == (True,) * 3


def test_the_pytest_file_waits_for_an_error_that_comes_after_the_step(monkeypatch):
    def synchronize():
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert "device-side assert" in harness.failure_of(lambda: None, 1)["message"]


def test_a_fork_that_cannot_start_cuda_still_serves_a_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    assert (internals.may_fork(for_cuda=True), internals.may_fork(for_cuda=False)) == (False, True)
