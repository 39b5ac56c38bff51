"""Edits and zeroing on every kind of leaf, and properties of cutting frames, sets and tables."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, seed
from hypothesis import strategies as st

from badbatch.batch.axis import Axis, Dim
from badbatch.batch.cut import Plan, count_elements, cut
from badbatch.batch.dependent_fields import DependentField
from badbatch.batch.layout import Layout
from badbatch.batch.tree import parse
from badbatch.search.kept import Kept


def applied(value, plan):
    return cut(parse({"inputs": value}), plan).value["inputs"]


@pytest.mark.parametrize(
    ("before", "value", "after"),
    [
        (7, 3.0, 3),
        (7, math.nan, 7),
        (7, math.inf, 7),
        (0.5, 2, 2.0),
        (True, -4, False),
        (np.int8(3), 1000, np.int8(127)),
    ],
)
def test_a_scalar_is_edited_and_keeps_its_type(before, value, after):
    edited = applied(before, Plan(edits={("inputs", ()): value}))
    assert (edited, type(edited)) == (after, type(after))


@pytest.mark.parametrize("module", [torch, np])
@pytest.mark.parametrize(
    ("dtype", "value", "after"),
    [
        ("uint8", -100, 0),
        ("uint8", 300, 255),
        ("int64", 1e30, 2**63 - 1),
        ("int32", -math.inf, -(2**31)),
        ("int32", math.nan, 1),
        ("int16", 2.7, 3),
        ("float16", 1e9, 65504),
        ("float32", math.inf, math.inf),
        ("bool", -1, False),
    ],
)
def test_a_value_that_does_not_fit_becomes_the_nearest_that_does(module, dtype, value, after):
    whole = module.ones(2, dtype=getattr(module, dtype))
    edited = applied(whole, Plan(edits={("inputs", (1,)): value}))
    assert (edited.tolist(), edited.dtype, whole.tolist()) == ([1, after], whole.dtype, [1, 1])


@pytest.mark.parametrize("kind", [list, tuple, set, frozenset])
def test_plain_collections_are_cut_zeroed_and_edited(kind):
    plan = Plan({("inputs", 0): Kept.of([0, 2, 3])}, (), {"inputs": ((2,),)}, {("inputs", (3,)): 1})
    small = cut(parse({"inputs": kind([5, 6, 70, 800])}), plan).children["inputs"]
    assert (small.value, type(small.value)) == (kind([0, 70, 1]), kind)
    assert small.numbers().tolist() == [0, 70, 1]


@pytest.mark.parametrize(("field", "at"), [(6, ()), ([6, 2], (0,)), (torch.tensor([6, 2]), (0,))])
def test_an_edit_wins_over_a_rewritten_length(field, at):
    dependent = DependentField("lengths", "inputs['n']", ("inputs['x']", 0))
    plan = Plan({dependent.target: Kept.first(3)}, ((dependent, 6),))
    batch = {"x": torch.ones(6), "n": field}
    assert np.asarray(applied(batch, plan)["n"])[at] == 3
    edited = applied(batch, replace(plan, edits={(dependent.path, at): 9}))
    assert np.asarray(edited["n"])[at] == 9


def test_a_frame_is_zeroed_and_edited_by_position():
    frame = pd.DataFrame({"a": np.int8([1, 2, 3]), "b": [0.5, 1.5, 2.5]}, index=[2, 1, 0])
    plan = Plan(zeroed={"inputs['b']": ((2,),)}, edits={("inputs['a']", (0,)): 500})
    edited = applied(frame, plan)
    assert edited.to_dict("list") == {"a": [127, 2, 3], "b": [0, 0, 2.5]}
    assert (edited.dtypes.tolist(), frame["a"].tolist()) == (frame.dtypes.tolist(), [1, 2, 3])


def subsets(size, least=1):
    return st.sets(st.integers(0, size - 1), min_size=least).map(Kept.of)


@seed(0)
@given(st.data(), st.sets(st.integers(-50, 50), min_size=1))
def test_a_frame_and_a_set_keep_exactly_the_kept_entries(data, members):
    numbers, kept = sorted(members), data.draw(subsets(len(members)))
    frame = pd.DataFrame({"n": numbers, "text": map(str, numbers)}, index=numbers[::-1])
    root = parse({"inputs": {"frame": frame, "set": members}})
    plan = Plan({(leaf.path, 0): kept for leaf in root.leaves()})
    small = cut(root, plan).value["inputs"]
    pd.testing.assert_frame_equal(small["frame"], frame.iloc[list(kept)])
    assert small["set"] == {numbers[index] for index in kept}
    assert count_elements(root, plan) == 3 * len(kept)


def cut_by_rows(data, inputs, flat, rows):
    """Draws a cut of both axes, and returns the kept items and rows with the batch that results."""
    layout = Layout.of(parse({"inputs": inputs})).plus(flat, rows)
    items, kept = data.draw(subsets(flat.size, least=0)), data.draw(subsets(rows.size))
    plan = layout.plan(layout.settle((items, kept)))
    return items, kept, cut(layout.root, plan).value["inputs"]


def leading(name, size, **more):
    return (Dim(f"inputs[{name!r}]", (f"inputs[{name!r}]",), 0, size, **more),)


@seed(0)
@given(st.data(), st.integers(2, 4), st.integers(1, 5))
def test_each_key_major_id_stays_in_its_key_and_row(data, keys, rows):
    runs = keys * rows
    lengths = torch.tensor(data.draw(st.lists(st.integers(0, 3), min_size=runs, max_size=runs)))
    lengths[-1] += 1
    total, run_of = int(lengths.sum()), torch.repeat_interleave(lengths).tolist()
    counts = DependentField("counts", "inputs['n']", ("inputs['v']", 0))
    items, kept, small = cut_by_rows(
        data,
        {"v": torch.arange(total), "n": lengths},
        Axis(leading("v", total), (counts,)),
        Axis(leading("n", runs, blocks=keys)),
    )
    wanted = [
        [item for item in items if run_of[item] == key * rows + row]
        for key in range(keys)
        for row in kept
    ]
    assert [bag.tolist() for bag in small["v"].split(small["n"].tolist())] == wanted


@seed(0)
@given(st.data(), st.lists(st.integers(0, 4), min_size=1, max_size=12), st.integers(0, 1))
def test_each_box_stays_with_its_image(data, owners, column):
    table = torch.arange(float(len(owners)))[:, None].repeat(1, 2)
    table[:, column] = torch.tensor(owners)
    numbers = DependentField("rows", "inputs['boxes']", ("inputs['images']", 0), column)
    items, kept, small = cut_by_rows(
        data,
        {"boxes": table, "images": torch.arange(5)},
        Axis(leading("boxes", len(owners))),
        Axis(leading("images", 5), (numbers,)),
    )
    boxes = small["boxes"].long().tolist()
    pairs = [(box[1 - column], int(small["images"][box[column]])) for box in boxes]
    assert pairs == [(item, owners[item]) for item in items if owners[item] in kept]
