"""The moves of the search, and the order in which they run.

A pass is a plain function that proposes candidates. Only `minimise` loops to a fixpoint.
"""

import random
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, permutations

from badbatch.search.kept import Kept
from badbatch.search.search import Search, Verdict

SCAN_ALL_BELOW = 128  # an axis this short is tried at every length
MAX_WINDOWS = 16  # places tried for one length, when nothing says where the fault lies
MAX_RECORD = 4096  # indices that can only go together, behind a header
MAX_SPLITS = 64  # lengths tried for one axis when it trades off against another
MAX_PAIRS = 20  # ragged batches have many axes, and pairs grow with their square
SWEEP_ALWAYS_BELOW = 32  # evidence that only the length matters would save little here


def minimise(search: Search) -> None:
    """Returns once no single kept index can go. Raises `Stopped` if the budget ends first."""
    # Cheapest first. Any gain starts over, so the costly passes only see small batches.
    cheap = map(_on_each_axis, (halve, trim, thin, scan_lengths))
    tiers = [*cheap, trade_off, _on_each_axis(sweep)]
    tier = 0
    while tier < len(tiers):
        before = search.best
        tiers[tier](search)
        tier = tier + 1 if search.best == before else 0


def _on_each_axis(move: Callable[[Search, int], None]) -> Callable[[Search], None]:
    def run(search: Search) -> None:
        for axis in range(len(search.best)):
            move(search, axis)

    return run


def follow(search: Search, indices: Mapping[int, int], exact: bool) -> bool:
    """Cuts axes straight to the indices where the fault was seen. Says whether that helped.

    A guess is tested with the other axes whole, since cutting those could fake the failure at
    a healthy index. An `exact` place is the offending value itself, which needs no such care.
    """
    indices = {axis: index for axis, index in indices.items() if index in search.best[axis]}
    search.anchors = {**indices, **search.anchors}
    cuts = {axis: Kept.of([index]) for axis, index in indices.items()}
    floors = {
        axis: kept.between(0, search.extents[axis].floor) for axis, kept in enumerate(search.best)
    }
    if cuts and ((exact and search.accepts(floors | cuts)) or search.accepts(cuts)):
        return True
    return any([search.accepts({axis: kept}) for axis, kept in cuts.items()])  # noqa: C419


def halve(search: Search, axis: int) -> None:
    """Keeps one half for as long as that fails. Finds a single bad index in 2 log n trials."""
    floor = search.extents[axis].floor
    if search.accepts({axis: window(search, axis, floor)}):
        return
    while (count := len(search.best[axis])) > 1:
        kept, half = search.best[axis], (count + 1) // 2
        halves = [kept.between(0, half), kept.between(count - half, count)]
        if _anchor(search, axis) >= half:
            halves.reverse()
        if not any(search.accepts({axis: part}) for part in halves):
            return


def thin(search: Search, axis: int) -> None:
    """Deletes quarters for as long as one can go. Finds a few bad indices that lie far apart."""
    if search.is_monotone and axis not in search.by_length:
        search.by_length[axis] = _only_length_matters(search, axis, at_any_length=True)
    if search.by_length.get(axis) or _is_counted(search, axis):
        return
    while (count := len(search.best[axis])) > 3 and _delete_chunks(search, axis, (count + 3) // 4):
        pass


def trim(search: Search, axis: int) -> None:
    """Bisects for the shortest failing prefix, then for the shortest suffix of that."""
    _bisect(search, axis, lambda kept, count: kept.between(0, count))
    _bisect(search, axis, lambda kept, count: kept.between(len(kept) - count, len(kept)))


def scan_lengths(search: Search, axis: int) -> None:
    """Tries lengths one by one, for inputs that need a multiple and failures that come and go."""
    if _is_counted(search, axis):
        return
    kept, passing = search.best[axis], list[int]()
    for count in _lengths_below(len(kept)):
        for part in islice(_windows(search, axis, count), MAX_WINDOWS):
            verdict = search.attempt({axis: part})
            if verdict is Verdict.FAILS:
                return
            if verdict is Verdict.PASSES:
                passing.append(count)
            # Elsewhere is only worth a look if this length is valid where one less is not.
            shorter = search.varied({axis: part.between(0, count - 1)})
            if verdict is Verdict.INVALID or search.judge(shorter) is not Verdict.INVALID:
                break
    if passing and len(kept) > SCAN_ALL_BELOW:
        _keep_one_record(search, axis, header=passing[-1])


def sweep(search: Search, axis: int) -> None:
    """Deletes ever smaller chunks, down to single indices, which shows the axis minimal."""
    if (
        _is_counted(search, axis)
        or search.by_length.get(axis)
        or _only_length_matters(search, axis)
    ):
        return
    chunk = len(search.best[axis])
    while chunk:
        _delete_chunks(search, axis, chunk)
        chunk = 1 << (chunk - 1).bit_length() >> 1  # the next power of two below


def trade_off(search: Search) -> None:
    """Lengthens one axis to shorten another, where their product or sum must pass a threshold."""
    pairs = (
        (longer, shorter)
        for longer, shorter in permutations(range(len(search.best)), 2)
        if len(search.best[shorter]) > 1 and not _is_counted(search, shorter)
    )
    for longer, shorter in islice(pairs, MAX_PAIRS):
        size, kept = search.extents[longer].size, search.best[longer]
        grown = ({longer: kept.restored(count, size)} for count in _spread(len(kept) + 1, size))
        # The most of the other axis that is still a gain: if that passes, less would too.
        splits = [(_longest_gain(search, each, shorter), each) for each in grown]
        if search.is_monotone:  # the boldest first, and one for each length of the other axis
            splits = [*dict(splits).items()][::-1]
        for most, each in splits:
            if most and search.accepts(each | {shorter: window(search, shorter, most)}):
                trim(search, shorter)  # or the gain would go straight back to the longer axis
                return


def _keep_one_record(search: Search, axis: int, header: int) -> None:
    """Tries the lengths of a header and one record, for each size of record that fits the rest."""
    kept = search.best[axis]
    rest = len(kept) - header
    for size in range(2, min(rest, MAX_RECORD + 1)):
        if rest % size == 0 and search.accepts({axis: kept.between(0, header + size)}):
            return


def _delete_chunks(search: Search, axis: int, chunk: int) -> bool:
    before, start = search.best, 0
    while start < len(search.best[axis]):
        if not search.accepts({axis: search.best[axis].without(start, start + chunk)}):
            start += chunk
    return search.best != before


def _bisect(search: Search, axis: int, part: Callable[[Kept, int], Kept]) -> None:
    kept = search.best[axis]
    too_few, enough = search.extents[axis].floor - 1, len(kept)
    # Usually the axis is already as short as it gets, which one trial shows.
    count = enough - 1
    while too_few < count < enough:
        if search.accepts({axis: part(kept, count)}):
            enough = count
        else:
            too_few = count
        count = (too_few + enough) // 2


def _anchor(search: Search, axis: int) -> int:
    return search.best[axis].rank(search.anchors.get(axis, 0))


def window(search: Search, axis: int, count: int) -> Kept:
    """Returns `count` neighbours that hold the anchor, starting at a multiple of `count`."""
    kept = search.best[axis]
    start = max(0, min(_anchor(search, axis) // max(count, 1) * count, len(kept) - count))
    return kept.between(start, start + count)


def _windows(search: Search, axis: int, count: int) -> Iterator[Kept]:
    kept = search.best[axis]
    yield window(search, axis, count)
    for start in range(0, len(kept), count):
        start = min(start, len(kept) - count)
        yield kept.between(start, start + count)


def _lengths_below(count: int) -> list[int]:
    if count <= SCAN_ALL_BELOW:
        return list(range(2, count))
    strides = [stride for stride in range(1, SCAN_ALL_BELOW + 1) if count % stride == 0]
    lengths = {*range(2, 17), *range(count - 16, count), *strides}
    lengths |= {count // stride for stride in strides} | {count - stride for stride in strides}
    return sorted(lengths - {1, count})


def _spread(first: int, last: int) -> list[int]:
    """Lengths from `first` to `last`: all of them, or the nearest and an even sample."""
    near = range(first, min(last, first + MAX_SPLITS // 2) + 1)
    far = range(last, first, -max(1, (last - first) // (MAX_SPLITS // 2)))
    return sorted({*near, *far})


def _longest_gain(search: Search, grown: dict[int, Kept], axis: int) -> int:
    """Returns the most indices of `axis` that, beside `grown`, are smaller than the best."""
    gain, loss, elements = 0, len(search.best[axis]), search.elements(search.best)
    while loss - gain > 1:
        count = (gain + loss) // 2
        if search.elements(search.varied(grown | {axis: window(search, axis, count)})) < elements:
            gain = count
        else:
            loss = count
    return gain


def _is_counted(search: Search, axis: int) -> bool:
    """Whether each kept index adds one to the offending value, so that none can go.

    The trace shows the count. Dropping a few indices, one at a time, bears it out.
    """
    kept = search.best[axis]
    if len(kept) < SWEEP_ALWAYS_BELOW or search.count_reached() != len(kept):
        return False
    places = (0, len(kept) - 1, *random.Random(0).sample(range(len(kept)), 3))
    cuts = (search.varied({axis: kept.without(at, at + 1)}) for at in places)
    return all(search.judge(each) is Verdict.PASSES for each in cuts)


def _only_length_matters(search: Search, axis: int, at_any_length: bool = False) -> bool:
    """Whether random indices fail at this length and pass at one less, three times over."""
    count, size = len(search.best[axis]), search.extents[axis].size
    if not search.only_sizes_matter or count < (2 if at_any_length else SWEEP_ALWAYS_BELOW):
        return False
    chance = random.Random(0)

    def fails(length: int) -> bool:
        kept = Kept.of(chance.sample(range(size), length))
        return search.judge(search.varied({axis: kept})) is Verdict.FAILS

    return all(fails(count) and not fails(count - 1) for _ in range(3))
