"""No result is lost, or taken for that of another run."""

import json
import subprocess

import pytest
import torch
from torch import nn

import badbatch as library
from badbatch.output.results.files import CAPTURE_FILES, RESULT_FILES, SCAN_FILES
from badbatch.output.results.folder import claim
from jobs import BADBATCH, badbatch
from safety.project import put, write_script

CRASHES = """
if len(sys.argv) > 2:
    import atexit
    atexit.register(lambda: (print("crashed", flush=True), input()))
for x, y in DataLoader(data(bad=eval(sys.argv[1])), 4):
    step(x, y)
"""


def blamed(report):
    return [each["index"] for each in json.loads(report.read_text())["samples"]]


def test_two_runs_at_once_and_a_clean_one_after_them(tmp_path):
    write_script(tmp_path, CRASHES)
    out, pipes = tmp_path / "badbatch-out", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [*BADBATCH, "run", "train.py", "5", "waits"]
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as first:
        assert first.stdout.readline() == "crashed\n"
        second = badbatch("run", "train.py", "30", cwd=tmp_path)
        assert "dataset[5]" in first.communicate("\n")[0]
    assert "dataset[30]" in second.stdout and "in use by another run" in second.stderr
    assert [*map(blamed, (out / "report.json", *out.glob("*/report.json")))] == [[5], [30]]

    results = {each.name: each.read_bytes() for each in out.iterdir() if each.is_file()}
    assert badbatch("run", "train.py", "None", cwd=tmp_path).returncode == 0
    assert not any(each.is_file() for each in out.iterdir())
    assert {each.name: each.read_bytes() for each in out.glob("earlier/*/*")} == results


@pytest.mark.parametrize("name", [*RESULT_FILES, *CAPTURE_FILES, *SCAN_FILES])
@pytest.mark.parametrize("content", ["my own", "{}", "[1]", "7", ""])
def test_a_file_of_the_users_is_never_moved_or_replaced(name, content, tmp_path, capsys):
    put(tmp_path / name, content)
    with claim(tmp_path, [name]) as own:
        own.retire([name])
        own.path(name).write_text("ours")
    assert (tmp_path / name).read_text() == content and own.folder.parent == tmp_path
    assert f"did not write {tmp_path / name}" in capsys.readouterr().err


def test_a_capture_that_is_entered_again_keeps_the_first_and_the_latest(tmp_path):
    words = nn.Embedding(5, 2)
    capture = library.capture(words, out=tmp_path)
    for bad in range(5, 35):
        with pytest.raises(IndexError), capture:
            words(torch.tensor([bad]))
    paths = [tmp_path / "bundle.pt", *tmp_path.glob("earlier/*/bundle.pt")]
    latest, *earlier = (torch.load(x, weights_only=False)["inputs"][0].item() for x in paths)
    assert latest == 34 and 5 in earlier and len(earlier) <= 21
