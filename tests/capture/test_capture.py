import gc
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from training import CLASSES, WORDS, Net, batches, notes_of, opened, reported, shrunk, train

import badbatch
from inprocess import reduced


def captured(model, out, action, error=Exception):
    with pytest.raises(error), badbatch.capture(model, out) as capture:
        action()
    return capture.path


def test_a_loop_leaves_the_failing_batch_and_its_step(tmp_path):
    model = Net()
    path = captured(model, tmp_path, lambda: train(model, batches(word=WORDS)), IndexError)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["bundle.pt", "failures.jsonl"]
    assert "step 3. The model's class is Net" in notes_of(path)
    assert shrunk(path).cause.startswith("inputs[0][2, 1] is 50")


@pytest.mark.parametrize("loss", [F.cross_entropy, nn.CrossEntropyLoss(torch.ones(CLASSES))])
def test_labels_stay_linked_to_their_rows(tmp_path, loss):
    model = Net()
    result = shrunk(captured(model, tmp_path, lambda: train(model, batches(label=7), loss)))
    assert result.targets.tolist() == [7]
    assert frozenset({"inputs[0]:0", "targets:0"}) in result.groups


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, labels: F.cross_entropy(output / 2, labels),
        lambda output, labels: output.gather(1, labels[:, None]).sum(),
    ],
)
def test_a_call_outside_the_model_is_replayed_with_it(tmp_path, loss):
    model = Net()
    path = captured(model, tmp_path, lambda: train(model, batches(label=7), loss))
    assert "`loss(model(ids), labels).backward()`" in notes_of(path)
    report = reported(path)
    assert report.cause.startswith("inputs['labels'][2] is 7")
    assert report.failure.line == f"test_capture.py:{loss.__code__.co_firstlineno}"


def halved_step(model, batch):
    F.cross_entropy(model(batch[0]) / 2, batch[1]).backward()


def test_a_step_function_keeps_the_whole_batch(tmp_path):
    model = Net()
    step = badbatch.capture(model, tmp_path)(halved_step)
    with pytest.raises(IndexError):
        for batch in batches(label=7):
            step(model, batch)
    assert "step 3" in notes_of(tmp_path / "bundle.pt")
    assert shrunk(tmp_path / "bundle.pt").cause.startswith("inputs[1][2] is 7")


class Overwrites(Net):
    def forward(self, ids):
        return super().forward(ids).sigmoid().mul_(2)


def test_a_failure_in_backward(tmp_path):
    model = Overwrites()
    path = captured(model, tmp_path, lambda: train(model, batches()), RuntimeError)
    result = reduced(**opened(path).stored)
    assert ("inplace" in result.failure.message, result.elements.after) == (True, 2)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.seen, self.cursor = nn.BatchNorm1d(2), [], 0

    def forward(self, x, *, error=None):
        self.norm(x.add_(torch.rand(2)))
        self.seen.append(self.cursor)
        self.cursor += 1
        if error:
            raise ValueError(error)


def test_everything_is_as_it_was_before_the_step(tmp_path):
    model = Stateful()
    with pytest.raises(ValueError, match="^mine$"), badbatch.capture(model, tmp_path) as capture:
        model(torch.ones(3, 2))
        rng_state = torch.get_rng_state()
        try:
            with torch.autocast("cpu"):
                model(torch.ones(3, 2), error="mine")
        finally:
            model.eval()
    bundle = opened(capture.path)
    saved, stored = bundle.model, bundle.stored
    assert (saved.cursor, saved.seen, saved.norm.num_batches_tracked) == (1, [0], 1)
    assert saved.training and stored["autocast"] == "bfloat16"
    assert stored["rng_state"].equal(rng_state) and stored["inputs"]["x"].eq(1).all()
    assert (model.cursor, model.training) == (2, False)


def test_a_healthy_run_is_unchanged(tmp_path):
    def weights_after(block):
        torch.manual_seed(0)
        with block(model := Net()):
            train(model, batches())
            assert b"badbatch" not in pickle.dumps(model)
        return model.words.weight

    call = nn.Module.__call__
    alone = weights_after(lambda _: torch.enable_grad())
    assert weights_after(lambda model: badbatch.capture(model, tmp_path)).equal(alone)
    assert nn.Module.__call__ is call and not list(tmp_path.iterdir())


def test_memory_does_not_grow(tmp_path):
    def tensors_after(steps):
        train(model, batches(count=steps))
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    with badbatch.capture(model := Net(), tmp_path):
        assert tensors_after(5) >= tensors_after(50)


def test_a_step_leaves_the_collector_little_to_do(tmp_path):
    """Objects that outlive a step end in a collection of the whole heap, which stalls each rank."""

    def left_by_a_step(layers):
        blocks = ((nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU()) for _ in range(layers))
        model, x = nn.Sequential(*(nn.Sequential(*each) for each in blocks)), torch.ones(2, 2, 1)
        with badbatch.capture(model, tmp_path), torch.no_grad():
            model(x), gc.collect()
            before = len(gc.get_objects())
            model(x), gc.collect()
            return len(gc.get_objects()) - before

    few, many = left_by_a_step(10), left_by_a_step(60)
    assert (many - few) / 50 < 5  # one for each of a layer's three buffers, and their table


def test_an_unrelated_error_writes_nothing(tmp_path):
    model = Net()
    assert captured(model, tmp_path, lambda: [train(model, batches()), {}[0]], KeyError) is None


def test_the_error_survives_a_bundle_that_cannot_be_written(tmp_path, capsys):
    (tmp_path / "file").touch()
    model = Net()
    assert not captured(model, tmp_path / "file", lambda: train(model, batches(WORDS)), IndexError)
    assert "could not write a bundle" in capsys.readouterr().err


@pytest.mark.parametrize("guard_first", [True, False])
def test_with_the_guard_on_either_side(tmp_path, guard_first):
    model = Net()
    capture = badbatch.capture(model, tmp_path)
    outer, inner = (badbatch.guard(), capture) if guard_first else (capture, badbatch.guard())
    with pytest.raises(badbatch.Violation), outer, inner:
        train(model, batches(label=7))
    assert opened(capture.path).stored["targets"][2] == 7


def test_the_modes_and_flags_of_the_step_hold_in_its_replay(tmp_path):
    with (
        torch.no_grad(),
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False),
    ):
        path = captured(None, tmp_path, lambda: Picky()(torch.ones(3)), ValueError)
    report = badbatch.shrink(path, out=tmp_path, quiet=True)
    assert (report.failure.message, report.test_verified) == ("all as it was", True)


class Picky(nn.Module):
    def forward(self, x):
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        if cudnn.benchmark and not (
            cudnn.allow_tf32 or cuda.flash_sdp_enabled() or torch.is_grad_enabled()
        ):
            raise ValueError("all as it was")


class Uncopyable(torch.Tensor):
    def detach(self):
        raise RuntimeError("no copies")


@pytest.mark.parametrize("action", ["always", "error"])
def test_a_step_that_cannot_be_recorded_gives_one_warning_and_runs(tmp_path, action):
    with warnings.catch_warnings(record=True) as caught, badbatch.capture(out=tmp_path):
        warnings.simplefilter(action)
        results = [nn.ReLU()(torch.ones(1).as_subclass(Uncopyable)).item() for _ in range(3)]
    assert results == [1, 1, 1]
    assert ["no copies" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda x: torch.compile(x, backend="eager")])
def test_wrappers_are_left_out(tmp_path, wrap):
    model = wrap(Net())
    path = captured(model, tmp_path, lambda: train(model, batches(word=WORDS)))
    assert type(opened(path).model).__name__ == "Net" and "step 3" in notes_of(path)


def test_a_function_in_place_of_the_model_is_refused():
    with pytest.raises(TypeError, match="@badbatch.capture"):
        badbatch.capture(halved_step)


def test_captures_that_overlap_in_two_threads_leave_torch_as_it_was(tmp_path):
    def hooked():
        iterator = torch.utils.data.dataloader._BaseDataLoaderIter
        return nn.Module.__call__, torch.autograd.backward, torch.compile, iterator.__next__

    before, model = hooked(), nn.Embedding(5, 2)
    first, second = (badbatch.capture(model, out=tmp_path / name) for name in "ab")

    def fail():
        with pytest.raises(IndexError) as caught:
            model(torch.tensor([7]))
        second.__exit__(caught.type, caught.value, caught.tb)

    with ThreadPoolExecutor(1) as thread:
        with first:
            thread.submit(second.__enter__).result()
        thread.submit(fail).result()
    assert hooked() == before and second.path.exists()
