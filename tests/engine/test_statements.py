"""Plants faults in generated models, and checks each statement of the report in plain PyTorch."""

from dataclasses import replace

import pytest
from benchmarks.accuracy.draw import draw
from benchmarks.accuracy.faults import PLANTERS
from benchmarks.accuracy.judge import judge
from benchmarks.accuracy.result import shrink

from badbatch.contract.report import Offenders

KINDS = [kind for kind in PLANTERS if kind != "edge"]  # edges need PyG


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", KINDS)
def test_the_report_finds_the_planted_fault_and_says_nothing_false(kind, seed):
    drawn = draw(seed * len(KINDS) + KINDS.index(kind), "torch", kind)
    verdict = judge(drawn, shrink(drawn))
    assert verdict.statements
    assert not verdict.complaints, drawn.truth


@pytest.fixture(scope="module")
def bad_id():
    """A draw of several rows with an id past its table, and its true result."""
    draws = (draw(seed, "torch", "id") for seed in range(100))
    drawn = next(
        each
        for each in draws
        if len(each.fault.batch["targets"]) > 1
        and each.fault.batch["inputs['tokens']"].max() > each.fault.valid[1]
    )
    return drawn, shrink(drawn)


LIES = [
    ("cause", "inputs['tokens']{at} is 0"),
    ("cause", "inputs['tokens']{elsewhere} is {healthy}"),
    ("cause", "embed (Embedding) takes 0 to {rows}"),
    ("cause", "positions (Embedding) takes 0 to {last}"),
    ("cause", "row {row} has 3 positions"),
    ("cause", "softmax in pool (Pool) makes the first NaN"),
    ("cause", "from a random draw"),
    ("control", "inputs['tokens']{at} fails as {value}, and passes as {rows}"),
    ("likely_fix", "If ids were added without resizing embed, give it at least {value} rows."),
    ("likely_fix", "If {value} marks a gap, pass `ignore_index={value}` to the loss."),
    ("likely_fix", "Unmask one position."),
]


def verdict_with(bad_id, **fields):
    drawn, result = bad_id
    return judge(drawn, replace(result, report=result.report.model_copy(update=fields)))


@pytest.mark.parametrize(("field", "lie"), LIES)
def test_the_judge_finds_a_false_sentence(bad_id, field, lie):
    fault = bad_id[0].fault
    ids, planted = fault.batch["inputs['tokens']"], fault.planted["inputs['tokens']"]
    text = lie.format(
        at=planted.nonzero()[0].tolist(),
        value=int(ids[planted]),
        elsewhere=(~planted).nonzero()[0].tolist(),
        healthy=int(ids[~planted][0]),
        last=fault.valid[1],
        rows=fault.valid[1] + 1,
        row=bad_id[0].rows[0],
    )
    assert [each.field for each in verdict_with(bad_id, **{field: text}).false] == [field]


def test_the_judge_finds_an_innocent_row_and_a_wrong_count(bad_id):
    verdict = verdict_with(bad_id, offenders=Offenders(count=2, rows=[0, 1]))
    assert [x.text for x in verdict.false if x.field == "offenders"] == ["rows [0, 1]", "count 2"]
    assert list(verdict.missed) == ["row"]


def test_the_judge_finds_a_batch_that_is_not_minimal(bad_id):
    drawn, result = bad_id
    verdict = judge(drawn, replace(result, smallest=drawn.fault.batch))
    assert "minimal" in [each.field for each in verdict.false]
    assert "size" in verdict.missed


def test_a_clause_of_no_known_form_is_unjudged(bad_id):
    verdict = verdict_with(bad_id, cause=bad_id[1].report.cause + "; the tokenizer is old")
    assert [each.text for each in verdict.unjudged] == ["the tokenizer is old"]
