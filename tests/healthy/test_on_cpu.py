"""Healthy code computes the same bits under `guard`, `capture`, `run` and a replay as alone."""

import pytest

from healthy.programs import PROGRAMS
from healthy.table import WAYS, assert_runs_as_alone


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", PROGRAMS["cpu"])
def test_it_runs_as_it_does_alone(name, way):
    assert_runs_as_alone(name, way, "cpu")
