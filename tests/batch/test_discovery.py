"""Each test is one kind of batch, with no hint from the user."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import badbatch
from inprocess import reduced

TABLE = torch.randn(100, 8)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ids(*shape, bad=None):
    values = torch.randint(1, 100, shape)
    if bad is not None:
        values[bad] = 100
    return values


def embed(indices):
    return F.embedding(indices, TABLE)


def test_source_and_target_of_one_length_are_two_axes():
    def model(source, source_mask, target):
        return embed(target) @ (embed(source) * source_mask[..., None]).transpose(1, 2)

    result = reduced(model, (ids(9, 9, bad=(2, 7)), torch.ones(9, 9), ids(9, 9)))
    assert result.groups == {
        frozenset({"inputs[0]:0", "inputs[1]:0", "inputs[2]:0"}),
        frozenset({"inputs[0]:1", "inputs[1]:1"}),
        frozenset({"inputs[2]:1"}),
    }


def test_pair_targets_have_one_axis_twice():
    def model(x):
        return embed(x) @ embed(x).transpose(1, 2)

    result = reduced(
        model, ids(4, 12, bad=(1, 5)), targets=torch.rand(4, 12, 12), loss_fn=lambda a, b: a - b
    )
    assert frozenset({"inputs:1", "targets:1", "targets:2"}) in result.groups
    assert result.targets.shape == (1, 1, 1)


def test_features_stay_though_a_cut_would_broadcast_and_the_failure_comes_first():
    result = reduced(
        lambda x, extra: embed(x) + extra, (ids(8, 8, bad=(3, 4)), torch.randn(8, 8, 8))
    )
    assert result.inputs[1].shape == (1, 1, 8)


def test_what_nothing_reads_stays_with_its_row():
    inputs = {
        "x": ids(20, 6, bad=(13, 2)),
        "sample": torch.arange(20),
        "files": [f"{n}.txt" for n in range(20)],
    }
    result = reduced(lambda x, sample, files: embed(x), inputs)
    assert (result.inputs["sample"].tolist(), result.inputs["files"]) == ([13], ["13.txt"])


def test_options_are_left_alone():
    def model(x, pooling, scales, top):
        pooled = embed(x).mean(1) if pooling == "mean" else embed(x).sum(1)
        return [pooled * scale for scale in scales][:top]

    result = reduced(
        model, {"x": ids(4, 6, bad=(2, 2)), "pooling": "mean", "scales": [1, 2, 4], "top": 6}
    )
    assert {**result.inputs, "x": None} == {
        "x": None,
        "pooling": "mean",
        "scales": [1, 2, 4],
        "top": 6,
    }


def test_a_size_given_as_a_number_follows_its_axis():
    result = reduced(lambda x, steps: embed(x).view(-1, steps, 8), (ids(4, 11, bad=(1, 9)), 11))
    assert (result.inputs[0].shape, result.inputs[1]) == ((1, 1), 1)


@pytest.mark.parametrize("container", [torch.tensor, list])
def test_lengths_follow_though_no_row_is_full(container):
    def model(x, sizes):
        return [embed(x)[row, int(size) - 1] for row, size in enumerate(sizes)]

    result = reduced(model, (ids(4, 30, bad=(2, 3)), container([21, 17, 25, 9])))
    assert (result.inputs[0].tolist(), list(result.inputs[1])) == ([[100]], [1])


@pytest.mark.parametrize("container", [torch.tensor, list])
def test_counts_over_a_flat_tensor(container):
    def model(flat, counts, dense):
        return (
            torch.stack([part.sum(0) for part in embed(flat).split([int(n) for n in counts])])
            + dense
        )

    result = reduced(model, (ids(22, bad=13), container([4, 0, 7, 5, 6]), torch.randn(5, 8)))
    assert (result.inputs[0].tolist(), list(result.inputs[1])) == ([100], [1])
    assert [(axis.size, axis.kept) for axis in result.axes] == [(5, [(2, 3)]), (5, [(3, 4)])]
    assert result.offenders.rows == [3]


def test_offsets_without_a_closing_one():
    def model(flat, starts, dense):
        return torch.cat([F.embedding_bag(flat, TABLE, starts), dense], dim=1)[:, 10]

    result = reduced(
        model, (ids(20, bad=18), torch.tensor([0, 3, 3, 9, 12, 16]), torch.randn(6, 3))
    )
    assert [part.shape for part in result.inputs] == [(1,), (1,), (1, 3)]
    assert result.inputs[1].tolist() == [0]


def test_a_position_past_the_end_stays_past_it_and_healthy_ones_stay_healthy():
    answers = torch.randint(0, 50, (16, 2))
    answers[11, 1] = 53
    result = reduced(lambda x, at: x.exp().gather(1, at).log(), (torch.randn(16, 50), answers))
    assert (result.inputs[0].shape, result.inputs[1].tolist()) == ((1, 1), [[4]])
    assert result.cause == "inputs[1][11, 1] is 53; gather takes 0 to 49"


def test_a_length_that_is_a_multiple_of_the_rows_is_an_axis_of_its_own():
    def model(words, mask):
        return embed(words) * mask[..., None] + TABLE[:13][: words.shape[1]]

    result = reduced(model, (ids(3, 18), torch.ones(3, 18)))
    assert result.inputs[0].shape == (1, 14)


def test_graphs_batched_by_hand():
    def model(kinds, edges, graph):
        x = embed(kinds)
        x = x.index_add(0, edges[1], x[edges[0]])
        return x.new_zeros(int(graph.max()) + 1, 8).index_add(0, graph, x)

    graph = torch.repeat_interleave(torch.tensor([9, 14, 7, 11]))
    inputs = ids(41, bad=25), torch.randint(0, 41, (2, 90)), graph
    result = reduced(model, inputs, targets=torch.tensor([0, 1, 2, 3]), loss_fn=F.cross_entropy)
    assert [part.tolist() for part in result.inputs] == [[100], [[], []], [0]]
    assert result.targets.tolist() == [2]


def test_a_loaders_list_and_a_collated_tuple_of_samples():
    def model(images, notes):
        return [
            embed(note["labels"]).sum() + image.mean()
            for image, note in zip(images, notes, strict=True)
        ]

    images = tuple(torch.rand(side, side + 1) for side in (5, 9, 7))
    notes = ({"labels": ids(2)}, {"labels": ids(6, bad=4)}, {"labels": ids(3)})
    result = reduced(model, [images, notes])
    assert (type(result.inputs), type(result.inputs[1])) == (list, tuple)
    assert [note["labels"].tolist() for note in result.inputs[1]] == [[100]]


def test_a_list_of_texts_shrinks_to_one_character():
    def model(texts):
        return [embed(torch.tensor([ord(char) - 32 for char in text])) for text in texts]

    assert reduced(model, ["plain words", "more of them", "a café in town", "the end"]).inputs == [
        "é"
    ]


def test_a_list_over_time_whose_steps_share_the_batch():
    steps = [ids(10) for _ in range(7)]
    steps[4][6] = 100
    result = reduced(
        lambda xs: sum(map(embed, xs)), steps, targets=ids(10) % 8, loss_fn=F.cross_entropy
    )
    assert [step.tolist() for step in result.inputs] == [[100]]


def test_an_axis_with_a_stride_and_a_longest_length():
    positions = nn.Parameter(torch.randn(16, 48))

    def model(x):
        return embed(x).view(len(x), -1, 48) + positions[: x.shape[1] // 6]

    assert reduced(model, ids(3, 96, bad=(1, 70))).inputs.shape == (1, 6)


def test_a_registered_adapter():
    class Sealed:
        def __init__(self, values):
            self.open = lambda: values

    badbatch.register_adapter(Sealed, lambda x: {"values": x.open()}, lambda _, x: Sealed(**x))
    result = reduced(lambda sealed: embed(sealed.open()), Sealed(ids(9, bad=4)))
    assert result.inputs.open().tolist() == [100]
    assert result.cause.startswith("inputs.values[4] is 100")


def test_stated_axes_are_the_only_ones_cut():
    inputs = {"x": ids(6, 9, bad=(4, 2)), "mask": torch.ones(6, 9)}
    result = reduced(
        lambda x, mask: embed(x)[..., 0] * mask, inputs, axis=["rows=inputs[x]:0,inputs.mask:-2"]
    )
    assert [(axis.name, axis.kept) for axis in result.axes] == [("rows", [(4, 5)])]
    assert result.inputs["mask"].shape == (1, 9)


def test_coordinates_stay_though_as_many_as_the_samples_and_another_fault_hides_the_end():
    def model(samples):
        boxes = torch.cat([sample["boxes"] for sample in samples])
        scores = embed(torch.cat([sample["labels"] for sample in samples]))
        assert (boxes[:, 2:] > boxes[:, :2]).all()
        return scores[:, :4] - boxes

    samples = [
        {"boxes": torch.tensor([[0.0, 0, 1, 1]] * n), "labels": ids(n)} for n in (2, 5, 3, 6)
    ]
    samples[0]["boxes"][1, 2], samples[3]["labels"][2] = -1, 100
    assert [sample["boxes"].shape for sample in reduced(model, samples).inputs] == [(1, 4)]


def test_graphs_that_state_their_number_of_nodes():
    from torch_geometric.data import Batch, Data

    def model(graphs):
        x = embed(graphs.kinds)[graphs.edge_index[0]].sum() + embed(graphs.kinds)
        return torch.zeros(graphs.num_graphs, 8).index_add(0, graphs.batch, x)

    graphs = [
        Data(kinds=ids(n), edge_index=torch.randint(0, n, (2, 3 * n)), num_nodes=n)
        for n in (9, 12, 10)
    ]
    graphs[1].kinds[7] = 100
    smallest = reduced(model, Batch.from_data_list(graphs)).inputs
    assert (smallest.kinds.tolist(), smallest.num_nodes, smallest.num_edges) == ([100], 1, 0)


def test_a_graph_of_several_kinds_of_node():
    from torch_geometric.data import HeteroData

    graph = HeteroData(user={"id": ids(20)}, item={"id": ids(30, bad=17)})
    graph["user", "buys", "item"].edge_index = torch.randint(0, 20, (2, 50))

    def model(graph):
        users, items = graph["user", "buys", "item"].edge_index
        return embed(graph["user"].id)[users] * embed(graph["item"].id)[items]

    smallest = reduced(model, graph).inputs
    assert (smallest["item"].id.tolist(), len(smallest["user"].id)) == ([100], 1)
    assert smallest["user", "buys", "item"].edge_index.tolist() == [[], []]
    assert len(graph["item"].id) == 30


@pytest.mark.parametrize("shape", [(5, 8), (5, 1, 8)])
def test_a_mask_that_the_model_would_truncate_is_cut_with_its_ids(shape):
    def model(x, mask, features):
        length = x.shape[1]
        return mask[:, 0, :length, :length].float() @ embed(x) + features.view(len(x), 1, 8)

    mask = torch.ones(5, 1, 8, 8, dtype=torch.bool).tril()
    result = reduced(model, (ids(5, 8, bad=(3, 6)), mask, torch.randn(shape)))
    assert frozenset({"inputs[0]:1", "inputs[1]:2", "inputs[1]:3"}) in result.groups
