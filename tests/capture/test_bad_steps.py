"""`--bad-steps stop` and `skip`, against leaving the bad batches out by hand."""

import json
import random
from collections import OrderedDict
from pathlib import Path

import frameworks
import pytest
import skips
import torch
from frameworks import by_lightning, by_the_trainer
from skips import FAULTS, ROWS, Net, assert_same, samples, train
from test_jobs import TORCHRUN, failures, run
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from training import reported

import badbatch
from badbatch.hooks.internals import can_hide_from_compiler

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def skipping(folder, **options):
    return badbatch.capture(out=folder / "out", bad_steps="skip", **options)


def named(folder):
    return [[each["index"] for each in line["samples"]] for line in failures(folder)]


@pytest.mark.parametrize("seed", range(6))
def test_the_job_ends_as_one_that_leaves_those_batches_out(tmp_path, seed):
    draw = random.Random(seed)
    options = {"every": (1, 2, 1)[seed % 3], "scales": seed % 3 == 2}
    kinds = [*FAULTS][: 4 if seed % 3 == 0 else 3]
    batches = (
        [[0, 5, 9], [2, 3, 6], [1, 4, 9]][seed % 3] if seed < 3 else draw.sample(range(1, 9, 2), 3)
    )
    faults = {ROWS * x + draw.randrange(ROWS): draw.choice(kinds) for x in sorted(batches)}
    with skipping(tmp_path):
        ours = train(samples(faults), **options)
    assert_same(ours, train(samples(faults), batches, **options))
    assert [each["action"] for each in failures(tmp_path)] == ["skipped"] * 6
    for line, (index, fault) in zip(failures(tmp_path), [*faults.items()] * 2, strict=True):
        if fault == "zero":  # only a replay can tell which sample spoils the gradients
            assert index in line["candidates"] and not line["samples"]
        else:
            assert [each["index"] for each in line["samples"]] == [index]


def test_the_first_of_each_fingerprint_is_saved_with_the_weights_of_its_step(tmp_path):
    with skipping(tmp_path):
        train(samples({5: "label", 13: "zero", 22: "label"}))
    first, second, *later = failures(tmp_path)
    assert [each["bundle"] for each in later] == [None] * 4
    reports = [reported(tmp_path / "out" / each["bundle"]) for each in (first, second)]
    assert [[each.index for each in report.samples] for report in reports] == [[5], [13]]
    saved = torch.load(tmp_path / "out" / first["bundle"], weights_only=False)["model"]
    assert saved.calls == saved.head[0].num_batches_tracked == 1


def test_a_model_that_the_host_has_no_room_for_is_saved_without_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("badbatch.processes.host_memory.free", lambda: 0)
    monkeypatch.delattr("badbatch.live.capturing.writing.saved_in_memory")
    with skipping(tmp_path):
        train(samples({5: "label"}))
    assert (tmp_path / "out" / failures(tmp_path)[0]["bundle"]).exists()


def test_gradients_that_are_mixed_with_others_cost_the_whole_update(tmp_path):
    with skipping(tmp_path):
        ours = train(data := samples({13: "zero"}), every=2)
    assert_same(ours, train(data, [2, 3], every=2))
    assert "2 batches" in failures(tmp_path)[0]["cause"]


def test_skips_with_a_good_batch_between_them_are_not_in_a_row(tmp_path):
    with skipping(tmp_path):
        ours = train(data := samples({1: "id", 9: "nan", 13: "label"}), every=5)
    assert_same(ours, train(data, [0, 2, 3], every=5))


@pytest.mark.parametrize(("fault", "scales"), [("nan", False), ("nan", True), ("zero", False)])
def test_stop_raises_before_the_weights_are_spoiled(tmp_path, fault, scales):
    models = []
    with (
        pytest.raises(FloatingPointError),
        badbatch.capture(out=tmp_path / "out", bad_steps="stop") as run,
    ):
        train(samples({9: fault}), scales=scales, wrap=lambda x: models.append(x) or x)
    assert all(each.isfinite().all() for each in models[0].parameters())
    assert [(each["action"], each["step"]) for each in failures(tmp_path)] == [("raised", 3)]
    assert [each.index for each in reported(run.path).samples] == [9]


def test_after_the_most_skips_it_stops(tmp_path):
    with pytest.raises(FloatingPointError), skipping(tmp_path, max_skips=2):
        train(samples({1: "id", 9: "nan", 17: "nan"}))
    assert [each["action"] for each in failures(tmp_path)] == ["skipped", "skipped", "raised"]


class Queued(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(1 << 19))

    def forward(self, ids, x):
        self.queue.data += 1
        return super().forward(ids, x)


def loop(model, faults, update):
    for batch in DataLoader(samples(faults), ROWS):
        F.cross_entropy(model(batch["ids"], batch["x"]), batch["label"]).backward()
        update()


def test_a_large_buffer_is_put_back_once_it_is_known_to_change(tmp_path, capsys):
    model = Queued()
    with skipping(tmp_path):
        loop(model, {9: "id"}, torch.optim.SGD(model.parameters()).step)
    assert model.queue[0] == 9
    with pytest.raises(badbatch.Violation), skipping(tmp_path):
        loop(model := Queued(), {1: "id"}, torch.optim.SGD(model.parameters()).step)
    assert "`queue`" in capsys.readouterr().err


def with_ordered_buffers(norm):
    norm._buffers = OrderedDict(norm._buffers)  # as an older release has pickled it
    return norm


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "made", [torch.jit.script, lambda x: torch.jit.trace(x, torch.ones(2, 4)), with_ordered_buffers]
)
def test_buffers_are_put_back_however_their_module_holds_them(tmp_path, made):
    def wrap(net):
        net.head[0] = made(net.head[0])
        return net

    data = samples({5: "id", 18: "label", 30: "nan"})
    with skipping(tmp_path):
        ours = train(data, wrap=wrap)
    assert_same(ours, train(data, [1, 4, 7], wrap=wrap))


def test_what_cannot_be_undone_raises(tmp_path, capsys):
    model = Net()
    with pytest.raises(badbatch.Violation), skipping(tmp_path):
        loop(model, {9: "id"}, torch.no_grad()(lambda: model.words.weight.mul_(0.9)))
    assert "cannot be skipped" in capsys.readouterr().err
    model.words.max_norm = 1.0
    with pytest.raises(badbatch.Violation), skipping(tmp_path):
        loop(model, {9: "label"}, torch.optim.SGD(model.parameters()).step)
    assert "writes to its weights" in capsys.readouterr().err
    with pytest.raises(IndexError), skipping(tmp_path):  # the caller would get a wrong answer
        model.eval()(torch.tensor([[20]]), torch.ones(1, 4))


def test_an_update_outside_the_decorated_step_is_refused(tmp_path):
    model = Net()
    optimizer, step = torch.optim.Adam(model.parameters()), skipping(tmp_path)(loop)
    with pytest.raises(RuntimeError, match="within `badbatch.capture`"):
        step(model, {1: "id"}, lambda: None)
    assert not optimizer.state


class Flaky(nn.Linear):
    faults = iter([1, 1, torch.nan])

    def forward(self, x):
        return super().forward(x) * next(Flaky.faults, 1)


def test_a_step_that_passes_when_it_is_replayed_may_be_the_hardwares_fault(tmp_path):
    model = Flaky(4, 3)
    optimizer = torch.optim.SGD(model.parameters())
    with skipping(tmp_path):
        for batch in DataLoader(samples({}), ROWS):
            F.cross_entropy(model(batch["x"]), batch["label"]).backward()
            optimizer.step()
    (line,) = failures(tmp_path)
    assert line["host"] in line["note"] and line["bundle"] is None


def test_sharded_models_skip_with_and_without_accumulation(tmp_path):
    done = run(
        tmp_path,
        "--bad-steps",
        "skip",
        *TORCHRUN,
        Path(skips.__file__).with_name("sharded_skips.py"),
    )
    assert done.returncode == 0, done.stderr
    assert named(tmp_path) == [[1], [18], [27]] * 16


def test_no_rank_hangs_and_each_fault_is_diagnosed_at_the_end(tmp_path):
    faults = json.dumps({3: "id", 18: "nan", 33: "zero"})
    script = Path(skips.__file__)
    done = run(tmp_path, "--bad-steps", "skip", *TORCHRUN, script, faults, "[0, 2, 4]")
    assert done.returncode == 0, done.stderr
    assert named(tmp_path) == [[3], [18], []] * 4 + [[9]] * 2
    reports = [json.loads(each.read_text()) for each in tmp_path.rglob("report.json")]
    assert len(reports) == len([*tmp_path.rglob("bundle-rank*.pt")]), done.stderr
    assert {each["index"] for report in reports for each in report["samples"]} == {3, 18, 9}

    (tmp_path / "healthy.py").touch()
    run(tmp_path, "healthy.py")
    assert [each.name for each in (tmp_path / "out").iterdir()] == ["earlier"]


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("fit", [by_the_trainer, by_lightning])
def test_a_framework_ends_as_on_data_without_those_batches(tmp_path, fit, every):
    data = samples({9: "label", 14: "nan"})
    with skipping(tmp_path):
        ours = fit(data, tmp_path, every)
    assert_same(ours, fit(data[:8] + data[16:], tmp_path, every))
    assert named(tmp_path) == [[9], [14]]


@pytest.mark.parametrize(
    ("fit", "library"), [("by_the_trainer", "transformers"), ("by_lightning", "lightning")]
)
def test_a_framework_skips_on_two_ranks(tmp_path, fit, library):
    pytest.importorskip(library)
    done = run(tmp_path, "--bad-steps", "skip", *TORCHRUN, frameworks.__file__, fit)
    assert done.returncode == 0, done.stderr
    assert [each["samples"] for each in failures(tmp_path)] == [
        [{"index": 17}],
        [{"index": 26}],
    ] * 2
    assert "in module" not in failures(tmp_path)[0]["cause"]
    reports = [json.loads(each.read_text()) for each in tmp_path.rglob("report.json")]
    assert sorted(each["index"] for report in reports for each in report["samples"]) == [17, 26]


def with_compiled(part, data, without=()):
    def compiled(name, function):
        return torch.compile(function, backend="aot_eager") if name == part else function

    torch.compiler.reset()
    torch.manual_seed(0)
    model = compiled("model", net := Net(counts=False))
    optimizer = torch.optim.AdamW(net.parameters(), torch.tensor(0.01))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loss = compiled("loss", lambda ids, x, labels: F.cross_entropy(model(ids, x), labels))
    update = compiled("update", lambda: (optimizer.step(), schedule.step(), optimizer.zero_grad()))

    def step(model, batch):
        loss(*batch.values()).backward()
        update()

    step = compiled("step", step)
    for number, batch in enumerate(DataLoader(data, ROWS)):
        if number not in without:
            step(model, batch)
    return net.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("part", ["model", "loss", "update", "step"])
def test_compiled_code_skips_too(tmp_path, part):
    if part in ("update", "step") and not can_hide_from_compiler():
        pytest.skip("this release hides a compiled optimizer")
    data = samples({5: "id", 13: "label", 22: "nan", 30: "zero"})
    with skipping(tmp_path):
        ours = with_compiled(part, data)
    assert_same(ours, with_compiled(part, data, [1, 3, 5, 7]))
    assert [each["action"] for each in failures(tmp_path)] == ["skipped"] * 4
