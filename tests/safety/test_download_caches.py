"""Runs and ranks share the download caches, also on a host that has none yet."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from badbatch.processes.child import Child
from badbatch.processes.download_caches import download_caches
from badbatch.processes.shelter import for_replay


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in [x for x in os.environ if x.startswith(("HF_", "HUGGINGFACE_", "TORCH_HOME"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_run_can_download_after_the_one_that_made_the_cache_has_ended(home, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    download = home / "torch/hub/checkpoints"
    with contextlib.ExitStack() as first:
        first.enter_context(download_caches())
        with for_replay(["mkdir", str(download)], scratch, os.environ) as start:
            first.close()
            with Child(start) as child:
                assert child.wait() == 0, child.output()
    assert [*download.parent.iterdir()] == [download]


def test_runs_that_come_and_go_each_have_every_cache(home):
    def count(_=None):
        with download_caches() as caches:
            return sum(each.is_dir() for each in caches)

    alone = count()
    assert alone and not home.exists()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(count, range(400))) == {alone}
    assert not any(each.is_file() for each in home.rglob("*"))


def test_a_link_to_a_disk_that_is_gone_is_no_cache(home, tmp_path):
    home.symlink_to(tmp_path / "unmounted")
    with download_caches() as caches:
        assert caches == []
