"""What a layout tells a report: rows, names, padding, and the parts that it did not understand."""

import logging
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence

from badbatch.batch.cell_text import cell_text
from badbatch.batch.layout import Layout
from badbatch.batch.left_whole import left_whole
from badbatch.batch.rows import row_of
from badbatch.batch.tree import parse
from badbatch.search.kept import Kept
from batch.discovered import discovered, embed, ids, lengths_along, names

LENGTHS = [9, 4, 12, 7, 3]
REAL = torch.arange(12) < torch.tensor(LENGTHS)[:, None]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_one_row_with_flat_targets_and_a_table_beside_it():
    _, layout = discovered(
        lambda x, table: embed(x)[0] * table.sum(),
        (ids(1, 30, bad=(0, 17)), torch.rand(11)),
        targets=ids(30) % 8,
        loss_fn=F.cross_entropy,
    )
    assert layout.batch_axis is None
    cells = [("inputs[0]", (0, 17)), ("targets", (17,)), ("inputs[1]", (4,))]
    assert [row_of(layout, cell) for cell in cells] == [0, 0, None]


def test_position_ids_of_one_row_do_not_make_a_batch_of_one():
    _, layout = discovered(
        lambda at, x: embed(x) + embed(at), (torch.arange(9)[None], ids(6, 9, bad=(4, 2)))
    )
    assert row_of(layout, ("inputs[1]", (4, 2))) == 4
    assert row_of(layout, ("inputs[0]", (0, 2))) is None


def test_a_causal_mask_and_positions_do_not_make_the_length_the_batch():
    def model(causal, at, x):
        return causal.float() @ (embed(x) + embed(at))

    inputs = torch.ones(9, 9).tril().bool(), torch.arange(9), ids(6, 9, bad=(4, 2))
    _, layout = discovered(model, inputs)
    assert row_of(layout, ("inputs[2]", (4, 2))) == 4


def test_the_boxes_of_a_single_image_are_not_rows():
    _, layout = discovered(
        lambda classes, image: embed(classes) * image.mean(),
        (ids(7, bad=5), torch.rand(1, 3, 8, 8)),
    )
    assert row_of(layout, ("inputs[0]", (5,))) in (0, None)
    assert "batch" not in names(layout)


SEQUENCE_FIRST = {
    "labels": (lambda x, y: F.cross_entropy(embed(x).mean(0), y), torch.tensor([3, 0, 5, 1, 2])),
    "lengths": (lambda x, n: embed(x)[n - 1, torch.arange(x.shape[1])], torch.tensor(LENGTHS)),
    "mask": (lambda x, mask: embed(x)[..., 0] * mask.T, torch.zeros(5, 12, dtype=torch.bool)),
    "second text": (lambda x, y: embed(x).mean(0) * embed(y), torch.randint(2, 100, (7, 5))),
}


@pytest.mark.parametrize("evidence", SEQUENCE_FIRST)
def test_sequence_first_is_told_from_another_field(evidence):
    model, other = SEQUENCE_FIRST[evidence]
    _, layout = discovered(model, (ids(12, 5, bad=(1, 3)), other))
    assert row_of(layout, ("inputs[0]", (1, 3))) == 3


def test_sequence_first_is_told_from_padding():
    _, layout = discovered(embed, ids(12, 5, bad=(1, 3)) * REAL.T)
    assert row_of(layout, ("inputs", (1, 3))) == 3
    assert lengths_along(layout, "length") == LENGTHS


def test_a_schedule_has_no_rows():
    steps = torch.tensor([33, 2, 40, 7, 50, 11])
    _, layout = discovered(lambda table, steps: table[steps], (torch.rand(50), steps))
    assert row_of(layout, ("inputs[0]", (7,))) is None
    assert row_of(layout, ("inputs[1]", (4,))) in (4, None)


def test_two_unrelated_vectors_name_no_row():
    _, layout = discovered(lambda a, b: embed(a).sum() + embed(b).sum(), (ids(9, bad=2), ids(14)))
    assert (layout.batch_axis, row_of(layout, ("inputs[0]", (2,)))) == (None, None)


def test_steps_in_a_list_over_time_are_not_rows():
    steps = [ids(10, bad=6 if step == 4 else None) for step in range(7)]
    _, layout = discovered(
        lambda xs: sum(map(embed, xs)), steps, targets=ids(10) % 8, loss_fn=F.cross_entropy
    )
    assert row_of(layout, ("inputs[4]", (6,))) == 6


def test_an_option_of_a_sample_has_its_row():
    samples = [{"ids": ids(n, bad=1 if n == 5 else None), "heat": 0.5} for n in (3, 6, 5, 4)]
    _, layout = discovered(lambda xs: [embed(x["ids"]) / x["heat"] for x in xs], samples)
    cell = "inputs[2]['heat']", ()
    assert (row_of(layout, cell), cell_text(layout, cell)) == (2, "inputs[2]['heat']")


def test_a_packed_cell_is_written_as_an_index_into_its_data():
    packed = pack_sequence([ids(3), ids(6), ids(5, bad=4)], enforce_sorted=False)
    _, layout = discovered(lambda x: embed(x.data), packed)
    at = packed.data.tolist().index(100)
    assert cell_text(layout, ("inputs[2]", (4,))) == f"inputs.data[{at}] (step 4 of row 2)"


def message_passing(kinds, links, graph=None):
    x = embed(kinds)
    x = x.index_add(0, links[1], x[links[0]])
    return x if graph is None else x.new_zeros(int(graph.max()) + 1, 8).index_add(0, graph, x)


def test_the_nodes_of_one_graph_are_not_rows():
    _, layout = discovered(message_passing, (ids(41, bad=25), torch.randint(0, 41, (2, 90))))
    assert names(layout) == ["edges", "nodes"]
    assert row_of(layout, ("inputs[0]", (25,))) is None


@pytest.mark.parametrize("seed", range(12))
def test_a_graph_with_as_many_edges_as_nodes(seed):
    torch.manual_seed(seed)
    size = 6 + seed % 3
    links = torch.randint(0, size, (2, size))
    if seed % 2:
        links[:, :3] %= 3  # the first edges stay valid by luck when the first nodes are kept
    result, layout = discovered(message_passing, (ids(size, bad=seed % size), links))
    assert names(layout) == ["edges", "nodes"]
    assert [part.tolist() for part in result.inputs] == [[100], [[], []]]


def test_a_node_and_an_edge_belong_to_their_graph():
    graph, links = torch.arange(4).repeat_interleave(10), torch.randint(0, 10, (2, 60))
    links += torch.arange(4).repeat_interleave(15) * 10
    _, layout = discovered(
        message_passing,
        (ids(40, bad=25), links, graph),
        targets=torch.tensor([3, 1, 2, 0]),
        loss_fn=F.cross_entropy,
    )
    assert names(layout) == ["batch", "edges", "nodes"]
    assert [row_of(layout, cell) for cell in [("inputs[0]", (25,)), ("inputs[1]", (1, 50))]] == [
        2,
        3,
    ]


def test_two_lengths_are_named_for_their_fields():
    _, layout = discovered(
        lambda source, target: embed(target) @ embed(source).transpose(1, 2),
        {"source": ids(4, 9, bad=(2, 7)), "target": ids(4, 9)},
    )
    assert names(layout) == ["batch", "source length", "target length"]


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [
        ((6, 3, 9, 11), {"channels": 3, "height": 9, "width": 11}),
        ((6, 9, 11, 3), {"channels": 3, "height": 9, "width": 11}),
        ((6, 1, 7, 9, 11), {"depth": 7, "height": 9, "width": 11}),
        ((6, 7, 3, 9, 11), {"length": 7, "channels": 3, "height": 9, "width": 11}),
    ],
)
def test_the_axes_of_images_are_named(shape, wanted):
    _, layout = discovered(
        lambda x, y: x.flatten(1).mean(1) * embed(y).sum(1), (torch.rand(shape), ids(6, bad=1))
    )
    assert {axis.name: axis.size for axis in layout.axes} == {"batch": 6, **wanted}


@pytest.mark.parametrize(
    ("real", "other", "filler"),
    [
        (REAL, REAL.long(), None),
        (REAL, ~REAL, None),
        (REAL, torch.zeros(5, 12).masked_fill(~REAL, -torch.inf), None),
        (REAL, torch.tensor(LENGTHS), None),
        (REAL, None, 1),
        (REAL.flip(1), None, 0),
        (REAL.flip(1), REAL.flip(1), 0),
        (F.pad(REAL, (0, 3)), ~F.pad(REAL, (0, 3)), 0),
    ],
    ids=["mask", "inverse", "additive", "lengths", "filler", "left", "left mask", "no row full"],
)
def test_real_lengths(real, other, filler):
    x = ids(*real.shape, bad=(2, 5))
    x = x if filler is None else x.masked_fill(~real, filler)
    _, layout = discovered(lambda x, other: embed(x), (x, other))
    assert lengths_along(layout, "length") == LENGTHS
    assert lengths_along(layout, "batch") is None


def test_an_end_token_is_no_padding():
    x = ids(5, 12, bad=(2, 5))
    x[:, -1] = 1
    _, layout = discovered(lambda x, mask: embed(x), (x, torch.ones_like(x)))
    assert lengths_along(layout, "length") is None


@pytest.mark.parametrize(
    ("extra", "is_data"),
    [
        (lambda: torch.eye(4).to_sparse(), True),
        (lambda: torch.nested.as_nested_tensor(torch.ones(2, 3), layout=torch.jagged), True),
        (lambda: deque([torch.ones(3)]), True),
        (lambda: SimpleNamespace(inner=SimpleNamespace(x=torch.ones(3))), True),
        (lambda: SimpleNamespace(words=list("many items here")), True),
        (lambda: np.array([[1, 2], [3]], dtype=object), True),
        (lambda: SimpleNamespace(mode="mean", scales=(1, 2)), False),
        (lambda: torch.nn.Linear(20, 20), False),
        (lambda: torch.float16, False),
    ],
)
def test_what_was_not_understood_is_listed_and_fixed_features_are_not(extra, is_data):
    _, layout = discovered(
        lambda x, features, extra: embed(x) + features, (ids(6, bad=2), torch.rand(6, 8), extra())
    )
    assert left_whole(layout, ()) == (["inputs[2]"] if is_data else [])


def test_only_the_samples_that_stay_count_as_left_whole():
    samples = [{"x": ids(2, bad=0 if n == 3 else None), "y": deque(range(20))} for n in range(5)]
    _, layout = discovered(lambda xs: [embed(x["x"]) for x in xs], samples)
    assert left_whole(layout, (Kept.of([3]),)) == ["inputs[3]['y']"]


def test_without_any_axis_every_long_leaf_is_left_whole():
    inputs = {"x": ids(3, 4), "one": ids(1, 1), "mode": "mean"}
    assert left_whole(Layout.of(parse({"inputs": inputs})), ()) == ["inputs['x']"]
    assert left_whole(Layout.of(parse({"inputs": ids(1, 1)})), ()) == []


def test_the_log_explains_each_decision(caplog):
    def model(source, target, style, last):
        ends = embed(source)[torch.arange(len(last)), last] + style
        return embed(target) * ends[:, None]

    inputs = {"source": ids(32, 20), "target": ids(32, 20, bad=(9, 9)), "style": torch.rand(32, 8)}
    with caplog.at_level(logging.DEBUG, "badbatch.batch"):
        discovered(model, {**inputs, "last": torch.randint(8, 20, (32,))})
    text = caplog.text.replace("inputs", "").replace("'", "")
    assert "probed [source]:1, [target]:1 at size 5: the cut causes another failure" in text
    assert "[last] holds indices into [source]:1, and is rewritten" in text
    assert "[source]:1 and [target]:1 are separate axes" in text
    assert "[style]:1 stays whole" in text
