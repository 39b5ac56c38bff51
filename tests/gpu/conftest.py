import pytest

from gpu.checks import add_line


def pytest_addoption(parser):
    parser.addoption("--results", metavar="FILE", help="add a line of JSON for each test to FILE")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if (file := item.config.getoption("results")) and (report.when == "call" or not report.passed):
        found = dict(report.user_properties)
        if not report.passed:
            found |= {"why": report.longreprtext, "output": report.capstdout + report.capstderr}
        seconds = round(report.duration, 1)
        add_line(file, test=report.nodeid, outcome=report.outcome, seconds=seconds, **found)
    report.user_properties = []  # xdist cannot send a number such as NaN cast to int64
    return report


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
