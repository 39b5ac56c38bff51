from collections import OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import MutableMapping
from dataclasses import InitVar, dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from badbatch.batch.cut import Plan, count_elements, cut
from badbatch.batch.dependent_fields import likely_dependents, rewrite
from badbatch.batch.nested import map_batch
from badbatch.batch.tree import parse
from badbatch.contract.errors import BadInput
from badbatch.search.kept import Kept

Pair = namedtuple("Pair", "ids mode")


@dataclass(frozen=True, slots=True)
class Frozen:
    ids: torch.Tensor
    mode: str
    count: int = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "count", len(self.ids))


class Plain:
    def __init__(self, ids, mode):
        self.ids, self.mode = ids, mode


@dataclass
class Padded:
    ids: torch.Tensor
    pad: InitVar[int]


@dataclass
class PaddedWithMode(Padded):
    mode: str


class Wrapper(MutableMapping):
    def __init__(self, **fields):
        self._fields = fields

    def __getitem__(self, key):
        return self._fields[key]

    def __setitem__(self, key, value):
        self._fields[key] = value

    def __delitem__(self, key):
        del self._fields[key]

    def __iter__(self):
        return iter(self._fields)

    def __len__(self):
        return len(self._fields)


class AttrDict(dict):
    def __init__(self, **fields):
        super().__init__(**fields)
        self.__dict__ = self


def cut_to(inputs, path, *indices):
    plan = Plan({(path, 0): Kept.of(indices)})
    return cut(parse({"inputs": inputs}), plan).value["inputs"]


@pytest.mark.parametrize("kind", [Pair, Frozen, Plain])
def test_a_record_keeps_its_type_and_its_options(kind):
    whole = kind(torch.arange(5), "mean")
    small = cut_to(whole, "inputs.ids", 1, 3)
    assert (type(small), small.ids.tolist(), small.mode) == (kind, [1, 3], "mean")
    assert whole.ids.tolist() == [0, 1, 2, 3, 4]
    assert getattr(small, "count", 2) == 2 or kind is Pair


def test_a_dataclass_may_inherit_an_init_var():
    small = cut_to(PaddedWithMode(torch.arange(5), 0, "mean"), "inputs.ids", 1, 3)
    assert (type(small), small.ids.tolist(), small.mode) == (PaddedWithMode, [1, 3], "mean")


@pytest.mark.parametrize("make", [dict, OrderedDict, lambda **x: defaultdict(list, x), Wrapper])
def test_a_mapping_keeps_its_type(make):
    whole = make(ids=torch.arange(5), scale=2)
    small = cut_to(whole, "inputs['ids']", 4)
    assert (type(small), small["ids"].tolist(), small["scale"]) == (type(whole), [4], 2)
    assert len(whole["ids"]) == 5


@pytest.mark.parametrize("holder", [dict, UserDict, Wrapper])
def test_a_copy_of_a_live_batch_leaves_its_tensors_in_place(holder):
    ids, batch = torch.arange(5), Wrapper()
    batch._fields = holder(ids=ids)
    assert map_batch(torch.clone, batch)["ids"] is not ids
    assert batch["ids"] is ids


def test_a_mapping_may_keep_its_items_in_any_object():
    class Indirect(Wrapper):
        _fields = property(lambda self: self.store.fields)

        def __init__(self, **fields):
            self.store = SimpleNamespace(fields=fields)

    batch = Indirect(ids=(ids := torch.arange(5)))
    assert cut_to(batch, "inputs['ids']", 4)["ids"].tolist() == [4]
    assert map_batch(torch.clone, batch)["ids"] is not ids
    assert batch["ids"] is ids


def test_items_that_are_attributes_too_are_cut_as_both():
    whole = AttrDict(ids=torch.arange(5))
    small = cut_to(whole, "inputs['ids']", 4)
    assert (small["ids"].tolist(), small.ids.tolist(), len(whole.ids)) == ([4], [4], 5)


def test_lengths_describe_the_field_whose_name_theirs_begins_with():
    ids, lengths = torch.arange(24).view(4, 6), torch.tensor([6, 2, 3, 5])
    batch = namedtuple("Batch", "src src_len tgt tgt_len")(ids, lengths, ids, lengths)
    found = {x.path: x.target[0] for x in likely_dependents(parse({"inputs": batch}), ())}
    assert found == {"inputs.src_len": "inputs.src", "inputs.tgt_len": "inputs.tgt"}


def test_a_batch_encoding_does_not_share_its_data_with_the_cut():
    from transformers import BatchEncoding

    whole = BatchEncoding({"input_ids": torch.arange(5)})
    small = cut_to(whole, "inputs['input_ids']", 2)
    assert (type(small), len(small.input_ids), len(whole.input_ids)) == (BatchEncoding, 1, 5)


@pytest.mark.parametrize(
    ("whole", "small"),
    [("abcd", "bd"), (b"abcd", b"bd"), ([5, 6, 7, 8], [6, 8]), ((0.5, 1, 2, None), (1, None))],
)
def test_plain_sequences(whole, small):
    assert cut_to(whole, "inputs", 1, 3) == small


def test_arrays_keep_their_dtype_and_tensors_their_gradient_flag():
    array = cut_to(np.arange(4, dtype=np.int16), "inputs", 0, 2)
    assert (array.dtype, array.tolist()) == (np.int16, [0, 2])
    tensor = cut_to(torch.ones(4, requires_grad=True), "inputs", 0)
    assert tensor.requires_grad
    assert tensor.is_leaf


def test_a_packed_sequence_is_cut_by_its_rows_in_their_first_order():
    rows = [torch.arange(n) for n in (2, 5, 3)]
    small = cut_to(pack_sequence(rows, enforce_sorted=False), "inputs", 0, 2)
    assert [row.tolist() for row in unpack_sequence(small)] == [[0, 1], [0, 1, 2]]


def test_counts_tensor_elements_characters_and_list_items():
    batch = {"inputs": (torch.zeros(2, 3), "text", ["a", "bcd"], [1, 2], 7), "targets": np.ones(5)}
    assert count_elements(parse(batch, spread=True), Plan()) == 6 + 4 + 2 + 2 + 5


def test_a_batch_that_holds_itself_is_refused():
    loop = {"ids": torch.zeros(2)}
    loop["self"] = loop
    with pytest.raises(BadInput, match="nested more than"):
        parse({"inputs": loop})


kept_sets = st.sets(st.integers(0, 19), min_size=1).map(Kept.of)


@given(kept_sets, st.lists(st.integers(-30, 40), min_size=1))
def test_a_cut_neither_cures_a_position_nor_spoils_one(kept, values):
    after = rewrite("positions", np.array(values), kept, 20).tolist()
    for old, new in zip(values, after, strict=True):
        if old < 0:
            assert new == old
        elif old >= 20:
            assert new - len(kept) == old - 20
        else:
            assert 0 <= new < len(kept)
            assert old not in kept or kept[new] == old


@given(kept_sets, st.lists(st.integers(0, 20), min_size=1))
def test_a_length_counts_the_kept_steps_before_it(kept, lengths):
    after = rewrite("lengths", np.array(lengths), kept, 20).tolist()
    assert after == [sum(step < length for step in kept) for length in lengths]


@given(kept_sets, st.lists(st.integers(0, 20), max_size=6))
def test_counts_divide_the_kept_items_as_they_did_the_whole(kept, marks):
    counts = np.diff([0, *sorted(marks), 20])
    owners = np.repeat(np.arange(len(counts)), counts)[list(kept)]
    expected = np.bincount(owners, minlength=len(counts))
    assert rewrite("counts", counts, kept, 20).tolist() == expected.tolist()
