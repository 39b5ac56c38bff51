"""Names the samples of the data set whose rows hold the offending values."""

from badbatch.axes.layout import Layout
from badbatch.bundle.record import Samples
from badbatch.report import Offenders, Sample


def samples(captured: Samples | None, found: Offenders | None, layout: Layout) -> list[Sample]:
    """Returns none unless the offending leaves are those that the loader made, row for row."""
    if not (captured and found and captured.places):
        return []
    paths = {path for path, _ in found.cells} or set(captured.places)
    if not paths <= set(captured.places):
        return []
    axes = {layout.axis_at(captured.places[path]) for path in paths}
    if len(captured.rows) == 1:
        rows = [0]
    elif layout.batch_axis is not None and layout.batch_axis in axes:
        rows = found.rows
    else:
        return []
    named = ((row, captured.rows[row]) for row in rows)
    return [Sample(index=each.index, row=row, keys=dict(each.keys)) for row, each in named if each]


def led_by(cause: str, named: list[Sample], found: Offenders | None, is_stream: bool) -> str:
    """Puts the sample before the cause, or their number if several are at fault."""
    if not named:
        return cause
    first = named[0]
    text = f"sample {first.index} of the stream" if is_stream else f"dataset[{first.index}]"
    if first.keys:
        name, value = next(iter(first.keys.items()))
        text += f" ({name} {value})" if isinstance(value, int) else f" ({value[:60]})"
    assert found
    if (others := len(found.rows) - 1) > 0:
        text += f" and {others} more"
    return f"{text}: {cause}"
