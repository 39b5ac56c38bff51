"""Frames, sets, key-major jagged tensors and tables with a row column, from discovery to result."""

import importlib
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

from badbatch.batch.cell_text import cell_text
from badbatch.batch.cut import Plan, count_elements
from badbatch.batch.left_whole import left_whole
from badbatch.batch.rows import row_of
from badbatch.batch.tree import parse
from batch.discovered import discovered, embed, ids, names


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "axes", "cell", "row", "text"),
    [
        ("data_frame", ["batch"], ("inputs[0]['shop']", (77,)), 77, "inputs[0]['shop'][77]"),
        (
            "keyed_jagged",
            ["batch", "items"],
            ("inputs[0].values", (1506,)),
            26,
            "inputs[0].values[1506] (item 0 of row 26 of feature 'f6')",
        ),
        (
            "grid_cell",
            ["batch", "height", "items", "width"],
            ("inputs[1]", (23, 2)),
            5,
            "inputs[1][23, 2] (item 2 of row 5)",
        ),
        (
            "square_batch",
            ["batch", "length"],
            ("inputs['labels']", (11, 4)),
            11,
            "inputs['labels'][11, 4]",
        ),
        ("one_row", ["length"], ("inputs", (0, 300)), 0, "inputs[0, 300]"),
        (
            "stop_ids",
            ["batch", "items"],
            ("inputs[1][19].stop_ids", (1,)),
            19,
            "sorted(inputs[1][19].stop_ids)[1]",
        ),
    ],
)
def test_a_case_is_understood(name, axes, cell, row, text):
    case = importlib.import_module(name)
    result, layout = discovered(**case.build())
    smallest = {key: x for key, x in case.smallest().items() if key in ("inputs", "targets")}
    least = count_elements(parse(smallest, type(smallest["inputs"]) is tuple), Plan())
    assert result.elements.after == least
    assert (names(layout), row_of(layout, cell), cell_text(layout, cell)) == (axes, row, text)
    assert left_whole(layout, ()) == []
    kept = {index for axis in result.axes for span in axis.kept for index in range(*span)}
    assert kept >= set(case.KEEPS)


def test_a_frame_of_many_dtypes_is_cut_with_its_series_of_targets():
    frame = pd.DataFrame(
        {
            "city": [f"city {n}" for n in range(30)],
            "day": pd.date_range("2020-01-01", periods=30),
            "size": pd.Categorical(["small", "large"] * 15),
            "visits": pd.array([None, 3] * 15, "Int64"),
            "item": pd.array(ids(30, bad=21).numpy(), "Int32"),
        },
        index=range(500, 470, -1),
    )
    result, layout = discovered(
        lambda rows: embed(torch.tensor(rows["item"].tolist())).sum(1),
        frame,
        targets=pd.Series(np.arange(30.0)),
        loss_fn=lambda scores, wanted: scores - torch.tensor(wanted.tolist()),
    )
    pd.testing.assert_frame_equal(result.inputs, frame.iloc[[21]])
    assert result.targets.tolist() == [21.0]
    assert cell_text(layout, ("inputs['item']", (21,))) == "inputs['item'].iloc[21]"
    assert cell_text(layout, ("targets.values", (21,))) == "targets.values[21]"


def test_a_batch_without_a_frame_does_not_import_pandas():
    program = (
        "import sys, badbatch.batch.discover, badbatch.batch.tree as tree;"
        "tree.parse({'inputs': [object(), {1}]}); print('pandas' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "False", done.stderr


def test_a_frozenset_is_cut_to_its_bad_member():
    result, layout = discovered(
        lambda x, banned: embed(x).sum() + embed(torch.tensor(sorted(banned))).sum(),
        (ids(6, 4), frozenset({3, 9, 27, 40, 81, 100})),
    )
    assert (type(result.inputs[1]), result.inputs[1]) == (frozenset, {100})
    assert row_of(layout, ("inputs[1]", (5,))) is None


def jagged(sizes, rows, most, bad):
    """Returns key-major lengths and values, and where the first id of `(key, row)` is."""
    lengths = torch.randint(1, most + 1, (len(sizes), rows))
    parts = [torch.randint(0, n, (int(x.sum()),)) for n, x in zip(sizes, lengths, strict=True)]
    values, at = torch.cat(parts), int(lengths.flatten()[: bad[0] * rows + bad[1]].sum())
    values[at] = sizes[bad[0]]
    return lengths.flatten(), values, at


def pooled(sizes, lengths, values):
    lengths = lengths.view(len(sizes), -1)
    parts = zip(sizes, lengths, values.split(lengths.sum(1).tolist()), strict=True)
    bags = [F.embedding_bag(x, torch.ones(size, 2), n.cumsum(0) - n) for size, n, x in parts]
    return torch.cat(bags, 1)


@pytest.mark.parametrize(("rows", "most"), [(9, 4), (3, 4), (2, 4), (10, 1)])
@pytest.mark.parametrize("divider", ["n", "cu", "both"])
def test_a_key_major_layout_is_cut_by_rows(rows, most, divider):
    sizes = [50, 6, 900]
    lengths, values, at = jagged(sizes, rows, most, bad=(1, rows - 1))
    fields = {"n": lengths, "cu": F.pad(lengths.cumsum(0), (1, 0))}
    features = SimpleNamespace(
        **(fields if divider == "both" else {divider: fields[divider]}),
        flat=values,
        weights=torch.rand(len(values)),
        order=("user", "tag", "item"),
        stride=rows,
    )

    def model(x):
        lengths = x.n if divider == "n" else x.cu.diff()
        return pooled(sizes, lengths.view(len(x.order), x.stride), x.flat)

    result, layout = discovered(model, features)
    assert (result.inputs.flat.tolist(), result.inputs.stride) == ([6], 1)
    assert (result.inputs.order, len(result.inputs.weights)) == (features.order, 1)
    wanted = f"inputs.flat[{at}] (item 0 of row {rows - 1} of feature 'tag')"
    assert cell_text(layout, ("inputs.flat", (at,))) == wanted


def test_a_key_major_layout_without_keys_is_told_by_probes():
    sizes = [900, 5, 40, 7]
    lengths, values, at = jagged(sizes, 10, 3, bad=(2, 6))

    class Model(torch.nn.ModuleList):
        def forward(self, values, lengths, dense):
            lengths = lengths.view(len(self), -1)
            parts = zip(self, lengths, values.split(lengths.sum(1).tolist()), strict=True)
            return torch.cat([dense, *(table(x, n.cumsum(0) - n) for table, n, x in parts)], 1)

    model = Model(torch.nn.EmbeddingBag(size, 2) for size in sizes)
    result, layout = discovered(model, (values, lengths, torch.rand(10, 1)))
    assert [part.tolist() for part in result.inputs[:2]] == [[40], [0, 0, 1, 0]]
    assert row_of(layout, ("inputs[0]", (at,))) == 6


def test_counts_that_run_in_either_order_name_no_row():
    lengths, values, at = jagged([100] * 4, 10, 3, bad=(2, 6))
    _, layout = discovered(
        lambda values, lengths, dense: torch.cat([pooled([100] * 4, lengths, values), dense], 1),
        (values, lengths, torch.rand(10, 1)),
    )
    assert row_of(layout, ("inputs[0]", (at,))) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("column", [0, 2])
@pytest.mark.parametrize(
    "owners",
    [
        [0, 0, 1, 3, 3, 3, 4, 4, 5, 5, 5],
        [1, 1, 2, 2, 3, 3, 4, 4, 4],
        [2, 0, 1, 5, 3, 0, 4, 4, 1, 5, 2],
    ],
    ids=["sorted", "ends without boxes", "shuffled"],
)
def test_boxes_go_with_their_image_and_are_renumbered(owners, column, dtype):
    boxes = torch.stack([ids(len(owners)) for _ in range(3)], 1).to(dtype)
    boxes[:, column], boxes[7, 1] = torch.tensor(owners), 100
    images = torch.arange(6.0).view(6, 1, 1, 1).repeat(1, 1, 4, 8)

    def model(boxes, images):
        boxes = boxes.view(-1, 3).long()
        return images[boxes[:, column]].mean((1, 2, 3))[:, None] * embed(boxes[:, 1])

    result, layout = discovered(model, {"boxes": boxes, "images": images})
    wanted = boxes[7:8].clone()
    wanted[0, column] = 0
    assert torch.equal(result.inputs["boxes"], wanted)
    assert result.inputs["images"].tolist() == [[[[4.0]]]]
    assert row_of(layout, ("inputs['boxes']", (7, 1))) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_image_numbers_in_a_vector_of_their_own_though_stale_ones_raise_nothing(dtype):
    def model(images, owner, classes):
        return [image.sum() * embed(classes[owner == n]) for n, image in enumerate(images)]

    owner = torch.tensor([1, 1, 2, 3, 3, 3, 4], dtype=dtype)
    result, layout = discovered(model, (torch.rand(6, 3, 4, 4), owner, ids(7, bad=4)))
    assert [part.tolist() for part in result.inputs[1:]] == [[0], [100]]
    assert cell_text(layout, ("inputs[2]", (4,))) == "inputs[2][4] (item 1 of row 3)"


def test_a_table_with_one_box_for_each_image_is_renumbered():
    boxes = torch.stack([torch.arange(7), ids(7, bad=5)], 1).float()
    result, layout = discovered(
        lambda images, boxes: images[boxes[:, 0].long()].mean() * embed(boxes[:, 1].long()),
        (torch.rand(7, 3, 4, 4), boxes),
    )
    assert result.inputs[1].tolist() == [[0, 100]]
    assert row_of(layout, ("inputs[1]", (5, 1))) == 5


def test_a_column_of_ids_into_a_lookup_table_is_no_row_number():
    rows = torch.stack([torch.randint(0, 12, (20,)), ids(20, bad=15)], 1).float()
    _, layout = discovered(
        lambda rows, table: table[rows[:, 0].long()] + embed(rows[:, 1].long()),
        (rows, torch.rand(12, 8)),
    )
    assert row_of(layout, ("inputs[0]", (15, 1))) in (15, None)
    assert row_of(layout, ("inputs[1]", (3, 1))) is None
