"""`--bad-steps stop` and `skip`, against leaving the bad batches out by hand."""

import json
import random
from pathlib import Path

import pytest
import skips
import torch
from skips import FAULTS, ROWS, Net, assert_same, samples, train
from test_jobs import TORCHRUN, failures, run
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from training import reported

import badbatch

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


def test_gradients_that_are_mixed_with_others_cost_the_whole_update(tmp_path):
    with skipping(tmp_path):
        ours = train(data := samples({13: "zero"}), every=2)
    assert_same(ours, train(data, [2, 3], every=2))
    assert "2 batches" in failures(tmp_path)[0]["cause"]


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


def test_no_rank_hangs_and_each_fault_is_diagnosed_at_the_end(tmp_path):
    faults = json.dumps({3: "id", 18: "nan", 33: "zero"})
    script = Path(skips.__file__)
    done = run(tmp_path, "--bad-steps", "skip", *TORCHRUN, script, faults, "[0, 2, 4]")
    assert done.returncode == 0, done.stderr
    assert named(tmp_path) == [[3], [18], []] * 4 + [[9]] * 2
    reports = [json.loads(each.read_text()) for each in tmp_path.rglob("report.json")]
    assert {each["index"] for report in reports for each in report["samples"]} == {3, 18, 9}

    (tmp_path / "healthy.py").touch()
    run(tmp_path, "healthy.py")
    assert [each.name for each in (tmp_path / "out").iterdir()] == ["earlier"]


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
    options |= {"max_steps": len(data) // ROWS // every, "lr_scheduler_type": "constant"}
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
    trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=every, **quiet)
    trainer.fit(task := Task(), DataLoader(data, ROWS))
    return task.state_dict()


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("fit", [by_the_trainer, by_lightning])
def test_a_framework_ends_as_on_data_without_those_batches(tmp_path, fit, every):
    data = samples({9: "label", 14: "nan"})
    with skipping(tmp_path):
        ours = fit(data, tmp_path, every)
    assert_same(ours, fit(data[:8] + data[16:], tmp_path, every))
    assert named(tmp_path) == [[9], [14]]
