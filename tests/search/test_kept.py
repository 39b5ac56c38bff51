from hypothesis import given
from hypothesis import strategies as st

from badbatch.search.kept import Kept

indices = st.sets(st.integers(0, 39))
positions = st.integers(0, 45)


@given(indices, positions, positions)
def test_behaves_as_a_sorted_list(chosen, first, count):
    kept, listed = Kept.of(chosen), sorted(chosen)
    assert list(kept) == listed
    assert [kept[position] for position in range(len(kept))] == listed
    assert list(kept.between(first, first + count)) == listed[first : first + count]
    assert list(kept.without(first, first + count)) == listed[:first] + listed[first + count :]
    assert kept.rank(first) == sum(index < first for index in chosen)
    assert (first in kept) == (first in chosen)


@given(indices, indices)
def test_intersects_as_a_set(these, those):
    assert Kept.of(these) & Kept.of(those) == Kept.of(these & those)


@given(indices, positions)
def test_restores_the_lowest_dropped_indices(chosen, more):
    dropped = sorted(set(range(40)) - chosen)
    assert Kept.of(chosen).restored(len(chosen) + more, 40) == Kept.of([*chosen, *dropped[:more]])
