"""No second start of the user's code changes a file of theirs, by whatever route it writes."""

import os
import subprocess
import sys

import pytest

from badbatch.cli import main
from jobs import badbatch, run_pytest
from safety.project import contents, put, scan, write_script

# Each changes the file `p`, which exists, or its folder `d`.
WRITERS = {
    "open": "open(p, 'w').write('new')",
    "append": "open(p, 'a').write('new')",
    "pathlib": "pathlib.Path(p).write_text('new')",
    "fileio": "io.FileIO(p, 'w').write(b'new')",
    "posix": "posix.write(posix.open(p, os.O_WRONLY), b'new')",
    "libc": "ctypes.CDLL(None).creat(p.encode(), 0o644)",
    "truncate": "posix.truncate(p, 0)",
    "truncating_read": "posix.open(p, os.O_RDONLY | os.O_TRUNC)",
    "mmap": "mmap.mmap(posix.open(p, os.O_RDWR), 0).write(b'new')",
    "chmod": "posix.chmod(p, 0o400)",
    "utime": "posix.utime(p, (0, 0))",
    "unlink": "posix.unlink(p)",
    "rename": "posix.rename(p, p + '.old')",
    "rmtree": "shutil.rmtree(d)",
    "copy": "shutil.copy2('train.py', p)",
    "torch_save": "torch.save(model.state_dict(), p)",
    "jit": "torch.jit.script(model).save(p)",
    "zip_writer": "torch._C.PyTorchFileWriter(p).write_end_of_file()",
    "savetxt": "numpy.savetxt(p, numpy.ones(2))",
    "tofile": "numpy.ones(2).tofile(p)",
    "memmap": "numpy.memmap(p, 'uint8')[:] = 0",
    "safetensors": "safetensors.torch.save_file(model.state_dict(), p)",
    "parquet": "pyarrow.parquet.write_table(pyarrow.table({'a': [1]}), p)",
    "tar": "tarfile.open(p, 'w').close()",
    "zip": "zipfile.ZipFile(p, 'w').close()",
    "bz2": "bz2.open(p, 'wb').close()",
    "sqlite": "sqlite3.connect(f'file:{d}/runs.db', uri=True).execute('create table t (a)')",
    "logging": "logging.FileHandler(p, 'w')",
    "cp": "subprocess.run(['cp', 'train.py', p])",
    "rm": "os.system(f'rm -rf {d}')",
    "shell": "os.system(f'echo new > {p}')",
    "python": "subprocess.run([sys.executable, '-S', '-c', f'open({p!r}, \"w\")'])",
    "new_session": "subprocess.run(['touch', p], start_new_session=True)",
    "symlink": "t = tempfile.mktemp(); os.symlink(os.path.abspath(p), t); open(t, 'w')",
    "hard_link": "t = tempfile.mktemp(); posix.link(p, t); open(t, 'w')",
    "descriptor": "open(f'/proc/self/fd/{os.open(p, os.O_RDONLY)}', 'w')",
    "hf_home": "posix.open(os.environ['HF_HOME'] + '/kept', os.O_WRONLY | os.O_TRUNC)",
}

SAVES = f"""
import bz2, contextlib, ctypes, io, logging, mmap, pathlib, posix, shutil, sqlite3, subprocess
import tarfile, tempfile, zipfile
import numpy, pyarrow.parquet, safetensors.torch
def save():
    for d, writer in {WRITERS!r}.items():
        with contextlib.suppress(Exception):
            exec(writer, globals() | {{"d": d, "p": d + "/kept"}})
if sys.argv[1:] or "BADBATCH_SCAN" in os.environ:
    save()
for x, y in DataLoader(data(bad=None if sys.argv[1:] else 21), 4):
    step(x, y)
save()
"""


def a_project(folder, monkeypatch):
    write_script(folder, SAVES)
    for name in WRITERS:
        put(folder / name / "kept", "last week's model")
    monkeypatch.setenv("HF_HOME", str(folder / "hf_home"))
    return contents(folder)


def test_each_writer_changes_its_folder_under_python(tmp_path, monkeypatch):
    before = a_project(tmp_path, monkeypatch)
    subprocess.run([sys.executable, "train.py", "healthy"], cwd=tmp_path, check=True)
    changed = before.items() ^ contents(tmp_path).items()
    assert {path.split("/")[0] for path, _ in changed} == WRITERS.keys()


def test_run_scan_and_the_tests_leave_the_project_as_it_was(tmp_path, monkeypatch):
    project, temporary = tmp_path / "project", tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    before = a_project(project, monkeypatch)
    assert "dataset[21]" in badbatch("run", "train.py", cwd=project).stdout
    assert contents(project) == before
    status, result, found = scan(project)
    assert (status, result["complete"], found) == (1, True, [21])
    assert contents(project) == before
    assert "dataset[21]" in run_pytest(project, "badbatch-out").stdout
    assert contents(project) == before
    # Importing an optimizer makes torch's own folder, under `python` too.
    assert [x for x in os.listdir(temporary) if not x.startswith("torchinductor")] == []


def test_a_replay_does_not_write_what_the_model_does(tmp_path):
    script = """
        class Logs(nn.Embedding):
            def forward(self, ids):
                open("seen.txt", "a").write("python\\n")
                os.system("echo shell >> seen.txt")
                return super().forward(ids)
        Logs(5, 2)(torch.arange(8))
    """
    write_script(tmp_path, script)
    assert "is 5" in badbatch("run", "train.py", cwd=tmp_path).stdout
    assert (tmp_path / "seen.txt").read_text() == "python\nshell\n"


def test_a_write_that_a_replay_is_refused_is_not_the_users_bug(tmp_path):
    script = """
        import subprocess
        class Logs(nn.Embedding):
            def forward(self, ids):
                subprocess.run(["cp", "train.py", "copy.txt"], check=True)
                return super().forward(ids)
        Logs(5, 2)(torch.arange(8))
    """
    write_script(tmp_path, script)
    done = badbatch("run", "train.py", cwd=tmp_path)
    assert f"tries to change {tmp_path / 'copy.txt'}" in done.stderr and not done.stdout


def test_a_refused_write_that_ends_the_script_is_named(tmp_path):
    script = """
        import subprocess
        os.makedirs("runs/today"); os.chdir("runs/today")
        for x, y in DataLoader(data(), 4):
            step(x, y)
        subprocess.run(["cp", __file__, os.environ["LOCAL_DATA_DIR"] + "/best.pt"], check=True)
    """
    write_script(tmp_path, script)
    status, result, found = scan(tmp_path, LOCAL_DATA_DIR=str(tmp_path))
    assert (status, result["checked"], found) == (2, 40, [])
    assert f"tried to change {tmp_path / 'best.pt'}" in result["unchecked"][0]
    assert contents(tmp_path).keys() == {"train.py"}


@pytest.mark.parametrize("options", [[], ["--unprotected"]])
def test_with_no_barrier_a_scan_needs_the_flag(options, tmp_path, monkeypatch, capsys):
    write_script(tmp_path, "for x, y in DataLoader(data(), 4): step(x, y)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("badbatch.processes.barrier.why_unavailable", lambda: "it needs Linux")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["scan", *options, "train.py"]) == (0 if options else 2)
    said = capsys.readouterr().err
    assert ("it needs Linux" in said and "--unprotected" in said) == (not options)
