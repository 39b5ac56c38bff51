"""Code written for a GPU runs on a CPU, and other code is left as it is."""

import copyreg
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import written_for_gpu
from badbatch.bundle.load import assemble, load
from badbatch.contract.errors import BadInput
from badbatch.hooks.redirect import Redirect
from badbatch.replay.requests import Trial
from badbatch.replay.trial import LoadedStep
from jobs import request_for, run_pytest, shrink


def on_a_stream(x):
    stream, done = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(1), torch.cuda.stream(stream):
        done.record()
    torch.cuda.current_stream().wait_stream(stream)
    return x


def with_housekeeping(x):
    torch.cuda.set_device(1)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return x


def from_a_checkpoint(x):
    torch.save(x, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), map_location="cuda:0")


def in_a_device_block(x):
    with torch.device("cuda"):
        return torch.ones(2)


ASKING = {
    "cuda": lambda x: x.cuda(1, non_blocking=True),
    "to a name": lambda x: x.to("cuda", torch.float64),
    "to a number": lambda x: x.to(0),
    "to a device": lambda x: x.to(device=torch.device("cuda", 3)),
    "to a numbered device": lambda x: x.to(torch.device(0)),
    "to the current device": lambda x: x.to(torch.cuda.current_device()),
    "factory": lambda x: torch.arange(3, device="cuda:0"),
    "literal": lambda x: torch.tensor([1], device="cuda"),
    "like": lambda x: x.new_zeros(2, device="cuda"),
    "module": lambda x: nn.Linear(2, 2).cuda()(x),
    "module to": lambda x: nn.Linear(2, 2).to("cuda")(x),
    "module to a number": lambda x: nn.Linear(2, 2).to(0)(x),
    "generator": lambda x: torch.rand(2, generator=torch.Generator("cuda").manual_seed(1)),
    "pinned": lambda x: x.pin_memory(),
    "made pinned": lambda x: torch.empty(2, pin_memory=True),
    "tensor type": lambda x: torch.cuda.LongTensor([1, 2]),
    "cast to a type": lambda x: x.type(torch.cuda.FloatTensor),
    "cast to a type's name": lambda x: x.type("torch.cuda.LongTensor"),
    "stream": on_a_stream,
    "housekeeping": with_housekeeping,
    "checkpoint": from_a_checkpoint,
    "device block": in_a_device_block,
}


def outcome_of(model, **more):
    bundle = assemble({"model": model, "inputs": torch.ones(2), **more})
    return LoadedStep(bundle, Redirect("cpu"), ()).run(Trial())


@pytest.mark.parametrize("model", ASKING.values(), ids=ASKING)
def test_a_trial_gives_the_cpu_to_code_that_asks_for_cuda(model):
    outcome = outcome_of(model)
    assert outcome.raised is None
    assert outcome.redirected


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("autocast", [lambda: torch.autocast("cuda"), torch.cuda.amp.autocast])
def test_cuda_autocast_overflows_as_float16_does(autocast):
    large = torch.full((1, 1), 300.0)
    with Redirect("cpu").active(), autocast():
        product = large @ large
    assert product.dtype is torch.float16
    assert product.isinf()


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="an older torch")
def test_code_that_runs_in_backward_is_redirected():
    def block(x):
        return (x * torch.ones(2, device="cuda")).sin()

    x = torch.zeros(2, requires_grad=True)
    with Redirect("cpu").active():
        checkpoint(block, x, use_reentrant=False).sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_code_that_never_mentions_cuda_keeps_its_fast_paths():
    def model(x):
        assert not torch.overrides.has_torch_function((x,))
        assert isinstance(torch.default_generator, torch.Generator)
        return torch.rand(2, generator=torch.Generator()).to("cpu")

    outcome = outcome_of(model)
    assert outcome.finished
    assert not outcome.redirected


def test_torch_is_put_back_as_it_was():
    owners = (torch, torch.cuda, torch.Tensor, torch.autocast, torch.serialization)
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(KeyError), Redirect("cpu").active():
        raise KeyError
    assert [dict(vars(owner)) for owner in owners] == before


def test_on_a_gpu_only_another_gpu_counts_as_redirected():
    redirect = Redirect("cuda:0")
    assert [str(redirect.device(x)) for x in ("cuda", 0, "cpu")] == ["cuda:0", "cuda:0", "cpu"]
    assert not redirect.used
    assert redirect.device("cuda:3") == torch.device("cuda:0")
    assert redirect.used


def test_a_use_while_loading_counts(tmp_path):
    stored = {"model": "written_for_gpu:build", "inputs": torch.tensor([1])}
    bundle = load(request_for(stored, tmp_path, code=[]))
    outcome = LoadedStep(bundle.step, Redirect("cpu"), ()).run(Trial())
    assert outcome.finished
    assert bundle.redirected


def test_a_pickled_cuda_generator_loads_with_its_seed(tmp_path, monkeypatch):
    kind, state = type(torch.default_generator), (7, 0, torch.zeros(16, dtype=torch.uint8))
    as_on_a_gpu = lambda _: (kind, (torch.device("cuda"),), state)  # noqa: E731
    with monkeypatch.context() as patch:
        patch.setitem(copyreg.dispatch_table, kind, as_on_a_gpu)
        request = request_for({"model": nn.Identity(), "inputs": torch.Generator()}, tmp_path)
    generator = load(request).step.stored["inputs"]
    assert generator.initial_seed() == 7
    assert type(pickle.loads(pickle.dumps(generator))) is kind


def test_a_bad_cuda_rng_state_is_refused(tmp_path):
    stored = {"model": nn.Identity(), "inputs": 1, "cuda_rng_state": torch.get_rng_state()}
    with pytest.raises(BadInput, match="cuda_rng_state"):
        load(request_for(stored, tmp_path))


def test_the_result_names_the_users_line_and_its_file_passes_on_a_cpu(tmp_path):
    ids = torch.tensor([1, 2, 9, 3])
    result = shrink({"model": written_for_gpu.Tagger(), "inputs": ids}, tmp_path)
    failure = result.report.failure
    assert (failure.module, failure.line) == ("words", "written_for_gpu.py:18")
    assert result.minimal["inputs"].tolist() == [9]
    assert result.minimal["model"].device == torch.device("cuda:3")
    assert result.report.test_verified
    assert "written_for_gpu.py:" in result.test_file
    assert "2 passed" in run_pytest(result.out).stdout
