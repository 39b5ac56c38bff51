"""Each sentence of a report is true of the batch as given, and not only of the cut one."""

import pytest
import torch
from benchmarks.accuracy.scenario_judge import judge_scenario
from benchmarks.accuracy.scenarios import SCENARIOS, scenario
from torch import nn
from torch.nn import functional as F

import dice_void
import graph_edges
import two_tables
from badbatch.output import summary
from badbatch.replay import trial
from inprocess import reduced


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", SCENARIOS)
def test_a_fault_that_is_no_single_value_gets_its_cause_its_rows_and_its_fix(kind, seed):
    verdict, found = judge_scenario(scenario(seed, kind))
    assert not verdict.complaints, found.cause


def test_a_fix_that_leaves_a_second_fault_says_so():
    result = reduced(**two_tables.build())
    assert (result.fix_kind, result.fix_tested) == ("larger_table", False)
    assert "weekdays" in result.fix_falls_short
    assert "then passes" not in summary.likely_fix(result)
    assert [each.module for each in result.other_failures] == ["weekdays"]


def test_repairing_exactly_the_listed_values_cures_the_batch():
    bundle = dice_void.build()
    result = reduced(**bundle)
    assert result.control.startswith("targets[5, 70:73, 41:44] fails as 255")
    assert (result.offenders.count, result.offenders.complete) == (9, True)
    for _, at in result.offenders.cells:
        bundle["targets"][tuple(at)] = 5
    bundle["loss_fn"](bundle["model"](bundle["inputs"]), bundle["targets"])


def test_a_graph_whose_bad_edge_lands_in_the_next_one_is_named_too():
    assert reduced(**graph_edges.build()).offenders.rows == [6, 31]


def test_a_computed_fault_in_two_rows_names_both():
    table, counts = nn.Embedding(20, 2), torch.randint(0, 2, (12, 10))
    counts[[3, 9]] = 3
    result = reduced(lambda counts: table(counts.sum(1)), counts)
    assert result.offenders.rows == [3, 9]


def test_the_longest_that_fits_in_memory_is_that_of_the_whole_batch():
    def model(x):
        if x.shape[0] * x.shape[1] ** 2 > 10_000:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    result = reduced(model, torch.ones(4, 200))
    assert (result.claim.source, result.claim.passes_at, result.fix_tested) == ("length", 50, True)
    assert result.failure.line.startswith("test_audit.py")
    assert result.trials + result.checks <= 300


def test_a_batch_too_large_to_run_to_its_end_is_not_said_to_pass(monkeypatch):
    monkeypatch.setattr(trial, "whole_run_elements", lambda: 1000)
    ids = torch.randint(0, 50, (12, 9))
    ids[3, 4] = 50
    result = reduced(nn.Sequential(nn.Embedding(50, 20), nn.Linear(20, 2)), ids)
    assert (result.fix_kind, result.fix_tested) == ("larger_table", False)
    assert "too large" in result.fix_falls_short


def test_a_bare_operator_keeps_the_users_value_and_limit():
    result = reduced(F.embedding, (torch.tensor([3, 100, 0, 7]), torch.randn(100, 2)))
    assert (result.inputs[0].tolist(), len(result.inputs[1])) == ([100], 100)


def test_rows_are_called_a_guess_unless_the_batch_shows_its_axis():
    ids = torch.randint(0, 50, (12, 9))
    ids[3, 4] = 50
    model, loss = nn.Embedding(50, 3), lambda x, y: F.cross_entropy(x.mean(1), y)
    assert reduced(model, ids).offenders.guessed_rows == "dimension 0 of inputs"
    labelled = reduced(model, ids, targets=torch.zeros(12).long(), loss_fn=loss)
    assert labelled.offenders.guessed_rows is None


LOOKUPS = "def model(a, b):\n    x = table[a]\n    return x + table[b]\n"


def test_a_fingerprint_tells_two_lines_apart_and_survives_a_move():
    def fingerprint(a, b, moved=0):
        exec(compile("\n" * moved + LOOKUPS, "net.py", "exec"), scope := {"table": torch.ones(5)})
        return reduced(scope["model"], (torch.tensor([a]), torch.tensor([b]))).fingerprint

    assert fingerprint(9, 0) == fingerprint(7, 1, moved=3) != fingerprint(0, 9)
