"""A scan of a script that uses the trackers and file formats which the docs name."""

from safety.project import contents, scan, write_script

LOGS_AND_SAVES = """
import h5py, mlflow, wandb
from ignite.engine import Events, create_supervised_trainer
from ignite.handlers import ModelCheckpoint

mlflow.set_tracking_uri("sqlite:///runs.db")
run = wandb.init(project="mine", mode="online")
trainer = create_supervised_trainer(model, opt, nn.functional.cross_entropy)
saver = ModelCheckpoint("checkpoints", require_empty=False)
trainer.add_event_handler(Events.EPOCH_COMPLETED, saver, {"model": model})
with mlflow.start_run():
    loss = trainer.run(DataLoader(data(bad=21), 4), max_epochs=2).output
    mlflow.log_metric("loss", loss)
    run.log({"loss": loss})
with h5py.File("scores.h5", "w") as file:
    file["loss"] = [loss]
with h5py.File("scores.h5") as file:
    assert file["loss"][0] == loss
assert run.disabled and os.listdir("checkpoints")
"""


def test_ignite_wandb_mlflow_and_h5py_run_to_the_end_and_leave_nothing(tmp_path):
    write_script(tmp_path, LOGS_AND_SAVES)
    before = contents(tmp_path)
    # Should a tracker start after all, it finds nobody to talk to.
    offline = {"WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_ERROR_REPORTING": "false"}
    status, result, found = scan(tmp_path, MLFLOW_DISABLE_TELEMETRY="true", **offline)
    assert (status, found, result["unchecked"]) == (1, [21], [])
    assert contents(tmp_path) == before
