"""`pathlib` sees a replay's own files, also on Python 3.10, where it binds `os` as it loads."""

import os
import sys

from badbatch.processes import shelter
from badbatch.processes.child import Child

SCRIPT = """
from pathlib import Path
from badbatch.processes import channel, guest
parent = channel.Channel.to_parent()
guest.settle_in()
Path("runs/1").mkdir(parents=True)
Path("runs/1/draft").write_text("best")
Path("runs/1/draft").rename("runs/1/model")
Path("old").unlink()
print(*Path("runs").glob("*/*"), Path("runs/1/model").read_text(), Path("old").exists())
"""


def test_what_pathlib_writes_is_read_back_and_never_reaches_the_project(tmp_path, monkeypatch):
    project, scratch = tmp_path / "project", tmp_path / "scratch"
    project.mkdir(), scratch.mkdir(), (project / "old").touch()
    monkeypatch.chdir(project)
    command = [sys.executable, "-c", SCRIPT]
    with shelter.for_replay(command, scratch, os.environ) as start, Child(start) as child:
        assert child.wait() == 0 and child.output() == "runs/1/model best False\n"
    assert os.listdir(project) == ["old"]
