"""Healthy code computes the same bits on a GPU, whichever of our hooks is on."""

import pytest

from healthy.programs import PROGRAMS
from healthy.table import WAYS, assert_runs_as_alone

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("healthy")]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", PROGRAMS["cuda"])
def test_it_runs_as_it_does_alone(name, way):
    assert_runs_as_alone(name, way, "cuda")
