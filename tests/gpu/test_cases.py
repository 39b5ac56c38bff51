"""Failures of real projects, each shrunk on a GPU."""

import importlib

import pytest

from engine.test_cases import assert_smallest, assert_words
from gpu.checks import CASES
from jobs import run_pytest, shrink_case

pytestmark = pytest.mark.gpu

MAKE_TENSORS_ON_THE_HOST = ("tag_lookup", "scatter_offsets")


@pytest.mark.parametrize("name", [*CASES, "class_label"])
def test_it_shrinks_as_on_a_cpu(name, tmp_path, record_property):
    case, result = importlib.import_module(name), shrink_case(name, tmp_path)
    report = result.report
    record_property("report", report.model_dump(mode="json"))
    assert (report.device, report.restarts) == ("cuda:0", 0)  # a rule never costs the context
    assert_smallest(case, report)
    assert_words(case, report)
    if name in MAKE_TENSORS_ON_THE_HOST:
        assert "The replay moved them to the GPU." in report.notes[0]
    assert report.test_verified or not case.ERROR, report.notes
    # A case with no error of its own comes from a log, and today's kernels accept its call.
    done = run_pytest(result.out)
    assert done.returncode == 0, done.stdout
    assert (" passed" if case.ERROR else "2 skipped") in done.stdout
