import math
import random
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from badbatch.search.passes import follow, minimise
from badbatch.search.search import Extent, Search, Stopped, Verdict


def search_for(fails, *sizes, valid=lambda *_: True, floor=1, **options):
    def trial(candidate):
        if not valid(*candidate):
            return Verdict.INVALID
        return Verdict.FAILS if fails(*candidate) else Verdict.PASSES

    search = Search(trial, lambda candidate: math.prod(map(len, candidate)), **options)
    search.add_axes(Extent(size, floor) for size in sizes)
    return search


def minimised(fails, *sizes, **options):
    search = search_for(fails, *sizes, **options)
    minimise(search)
    return search


def lengths(search):
    return [len(kept) for kept in search.best]


@pytest.mark.parametrize("bad", [0, 1, 1023, 1024, 1500, 2047])
def test_finds_one_index_in_two_trials_per_halving(bad):
    search = minimised(lambda rows: bad in rows, 2048)
    assert list(search.best[0]) == [bad]
    assert search.trials <= 2 * 11 + 1


def test_finds_one_cell_of_a_batch():
    search = minimised(lambda rows, steps: 171 in rows and 37 in steps, 256, 128)
    assert [list(kept) for kept in search.best] == [[171], [37]]
    assert search.trials <= 32


@pytest.mark.parametrize("pair", [(9, 70), (0, 2047), (1023, 1024), (300, 1800)])
def test_finds_two_indices_that_fail_only_together(pair):
    search = minimised(lambda rows: all(index in rows for index in pair), 2048)
    assert tuple(search.best[0]) == pair
    assert search.trials <= 80


def test_bisects_a_length_where_only_the_size_matters():
    search = minimised(lambda steps: len(steps) > 512, 2048, only_sizes_matter=True)
    assert lengths(search) == [513]
    assert search.trials <= 80


def test_still_sweeps_if_values_matter_after_all():
    real = set(range(0, 200, 2))
    search = minimised(lambda steps: len(real & set(steps)) >= 40, 200, only_sizes_matter=True)
    assert lengths(search) == [40]


@pytest.mark.parametrize(("size", "stride"), [(128, 4), (224, 32), (96, 32), (1000, 25), (42, 14)])
def test_finds_the_least_multiple(size, stride):
    bad = size - stride - 2
    search = minimised(lambda xs: bad in xs, size, valid=lambda xs: len(xs) % stride == 0)
    assert lengths(search) == [stride]
    assert bad in search.best[0]


@pytest.mark.parametrize(("header", "record"), [(5, 96), (3, 1000), (13, 50)])
def test_finds_one_record_behind_a_header(header, record):
    def valid(xs):
        return len(xs) % record == header

    search = minimised(lambda xs: len(xs) > header, header + 64 * record, valid=valid)
    assert lengths(search) == [header + record]


def test_finds_a_failure_that_comes_and_goes():
    search = minimised(lambda steps: len(steps) in (100, 37, 11), 100)
    assert lengths(search) == [11]


@pytest.mark.parametrize(("sizes", "least"), [((64, 1200), 65536), ((40, 40), 50), ((9, 30), 91)])
def test_trades_one_axis_against_another(sizes, least):
    search = minimised(lambda a, b: len(a) * len(b) >= least, *sizes, only_sizes_matter=True)
    assert math.prod(lengths(search)) == least


def test_a_ragged_axis_may_become_empty():
    assert lengths(minimised(lambda ids: True, 9, floor=0)) == [0]


def test_an_exact_hint_needs_one_trial():
    search = search_for(lambda rows, steps, _: 21 in rows and 37 in steps, 64, 80, 72)
    follow(search, {0: 21, 1: 37}, exact=True)
    minimise(search)
    assert (lengths(search), search.trials) == ([1, 1, 1], 1)


def test_a_wrong_hint_does_no_harm():
    search = search_for(lambda rows: 5 in rows, 64)
    follow(search, {0: 40}, exact=True)
    minimise(search)
    assert list(search.best[0]) == [5]


def arbitrary(seed, sizes, odds):
    def fails(*candidate):
        whole = [len(kept) for kept in candidate] == sizes
        return whole or random.Random(f"{seed}{candidate}").random() < odds

    return fails


shapes = st.lists(st.integers(1, 14), min_size=1, max_size=3)


@given(st.integers(), shapes, st.sampled_from([0, 0.05, 0.3, 0.8]))
def test_the_result_fails_and_no_single_index_can_go(seed, sizes, odds):
    fails = arbitrary(seed, sizes, odds)
    best = minimised(fails, *sizes).best
    assert fails(*best)
    for axis, kept in enumerate(best):
        for position in range(len(kept) if len(kept) > 1 else 0):
            assert not fails(*best[:axis], kept.without(position, position + 1), *best[axis + 1 :])


@given(st.integers(), shapes)
def test_no_candidate_is_tried_twice(seed, sizes):
    fails, tried = arbitrary(seed, sizes, 0.1), []
    minimised(lambda *candidate: tried.append(candidate) or fails(*candidate), *sizes)
    assert len(tried) == len(set(tried))


@given(st.integers(), st.integers(0, 12))
def test_the_best_so_far_fails_whenever_the_budget_ends(seed, budget):
    fails = arbitrary(seed, [60, 50], 0.05)
    search = search_for(lambda a, b: len(a) > 20 and fails(a, b), 60, 50)
    search.stopped = lambda: search.trials >= budget
    with pytest.raises(Stopped):
        minimise(search)
    assert fails(*search.best)
    assert search.trials == budget


def test_knows_nothing_of_torch():
    code = "import sys, badbatch.search.passes; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
