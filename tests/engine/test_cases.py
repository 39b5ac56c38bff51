"""Each case's result is as small as the smallest known, and blames the same place."""

import importlib
import re

import pytest
import torch

from badbatch.batch.cut import Plan, count_elements
from badbatch.batch.tree import parse
from guards.test_kernel_choice import violation_of
from inprocess import reduced
from jobs import run_pytest, shrink_case

KINDS = [
    *("backward_fill", "bag_offsets", "blind_query", "cache_cursor", "ctc_label", "dice_void"),
    *("expert_capacity", "feature_columns", "flaky_race", "frame_labels", "graph_edges"),
    *("image_tokens", "inverted_box", "nan_weight", "packed_words", "position_table"),
    *("ragged_boxes", "rollout_actions", "scatter_offsets", "tag_lookup", "topk_nan"),
    *("cubic_timestep", "depth_rotary", "nan_router", "overlong_row", "qwen_grid", "table_input"),
    *("data_frame", "grid_cell", "keyed_jagged", "one_row", "square_batch", "stop_ids"),
    *("crf_padding", "empty_cloud", "hub_degree", "packed_patches", "top_k_off"),
]


def assert_smallest(case, report):
    smallest = case.smallest()
    batch = {key: smallest[key] for key in ("inputs", "targets") if key in smallest}
    least = count_elements(parse(batch, type(batch["inputs"]) is tuple), Plan())
    assert (
        least * getattr(case, "LEAST", 1)
        <= report.elements.after
        <= least * getattr(case, "SLACK", 1)
    )
    assert report.evidence == ("observed" if case.ERROR else "predicted")
    assert case.BLAME in (None, report.failure.module)
    assert report.minimal
    kept = {index for axis in report.axes for span in axis.kept for index in range(*span)}
    for wanted in getattr(case, "KEEPS", ()):
        assert kept & set(wanted if isinstance(wanted, tuple) else [wanted])


def assert_words(case, report):
    for pattern in getattr(case, "SAYS", ()):
        assert re.search(pattern, report.cause)
    for pattern in getattr(case, "NEVER", ()):
        assert not re.search(pattern, f"{report.cause} | {report.likely_fix} | {report.control}")
    if hasattr(case, "ROWS"):
        assert (report.offenders.rows if report.offenders else []) == case.ROWS
    assert not hasattr(case, "COUNT") or report.offenders.count == case.COUNT


@pytest.mark.parametrize("name", KINDS)
def test_shrinks_to_the_smallest_known(name):
    case = importlib.import_module(name)
    result = reduced(**case.build())
    assert_smallest(case, result)
    assert_words(case, result)


@pytest.mark.parametrize("name", ["bag_offsets", "backward_fill", "graph_edges", "packed_words"])
def test_the_pytest_file_rebuilds_each_container_alone(name, tmp_path):
    result = shrink_case(name, tmp_path)
    assert result.report.test_verified
    assert "def test_operator" in result.test_file


def test_the_operators_of_a_misaligned_view_make_that_view(tmp_path):
    case, report = importlib.import_module("odd_offset"), shrink_case("odd_offset", tmp_path).report
    assert_smallest(case, report)
    assert_words(case, report)
    scope = {"torch": torch, "F": torch.nn.functional}
    found = violation_of(lambda: exec("\n".join(report.operators), scope), "2.11.0")
    assert (found.kind, found.value) == ("alignment_limit", 20)


@pytest.mark.parametrize("name", ["reflection_pad", "empty_chunk"])
def test_a_log_brings_back_the_limits_of_its_release(name, tmp_path):
    result = shrink_case(name, tmp_path)
    assert_smallest(importlib.import_module(name), result.report)
    assert_words(importlib.import_module(name), result.report)
    assert "2 skipped" in run_pytest(result.out).stdout
