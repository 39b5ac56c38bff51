import pytest


@pytest.fixture
def contexts(tmp_path, monkeypatch):
    """Gives the processes that a test starts two GPUs. Call it to learn which ones they used."""
    log = tmp_path / "cuda.log"
    monkeypatch.setenv("CUDA_FAKE_GPUS", "2")
    monkeypatch.setenv("CUDA_FAKE_LOG", str(log))

    def used():
        events = map(str.split, log.read_text().splitlines())
        return {int(amount) for _, event, amount in events if event == "context"}

    return used
