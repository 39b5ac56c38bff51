"""A checkpoint that is overwritten during its job gets that message, and no wrong result."""

import os

import pytest
import torch

from badbatch.bundle.mapping import LEAST_BYTES
from badbatch.contract.errors import BadInput
from badbatch.processes.supervisor import EngineProcess
from jobs import request_for
from misbehaving import WaitsForAFile


def rewrite(file):
    with file.open("r+b") as stream:
        stream.seek(LEAST_BYTES // 2)
        stream.write(b"newer weights")


def truncate(file):
    os.truncate(file, 0)


def rename_over(file):
    file.with_name("new.pt").write_bytes(b"newer weights")
    file.with_name("new.pt").replace(file)


def shrink_during(overwrite, folder):
    model = WaitsForAFile(overwritten := folder / "overwritten", LEAST_BYTES // 32)
    request = request_for({"model": model, "inputs": torch.tensor([1, 12])}, folder)

    def on_progress(progress):
        if progress.phase != "loading" and not overwritten.exists():
            overwrite(folder / "bundle.pt")
            overwritten.touch()

    with EngineProcess() as engine:
        return engine.run(request, on_progress)


@pytest.mark.parametrize("overwrite", [rewrite, truncate])
def test_a_mapped_file_that_changes_ends_the_job_with_that_message(overwrite, tmp_path):
    with pytest.raises(BadInput, match=r"bundle\.pt was overwritten") as raised:
        shrink_during(overwrite, tmp_path)
    assert raised.value.code == "changed_file" and not list((tmp_path / "out").glob("*.*"))


def test_a_file_that_is_replaced_by_a_rename_still_gives_its_own_result(tmp_path):
    report = shrink_during(rename_over, tmp_path)
    assert report.cause.startswith("inputs[1] is 12") and report.test_verified
