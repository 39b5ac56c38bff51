"""Makes a thumbnail of the image that holds an offending value, for the web page to draw."""

import base64

import numpy as np

from badbatch.batch.array import Array
from badbatch.contract.report import Offenders, Picture
from badbatch.engine.diagnosis.facts import Facts

MAX_SIDE = 64
LEAST_SIDE = 8
_CHANNELS = (1, 3, 4)


def picture(facts: Facts, offenders: Offenders | None) -> Picture | None:
    if not (offenders and offenders.cells):
        return None
    path, at = offenders.cells[0]
    values = facts.values(path)
    # Floats of three dimensions are more often sequences of features than pictures.
    if not (values.ndim == 4 or (values.ndim == 3 and values.dtype.kind in "iub")):
        return None
    image = values[at[0]].astype(np.float64)
    listed = [x[1:] for each, x in offenders.cells if each == path and x[0] == at[0]]
    value, marked = image[tuple(at[1:])], np.zeros(image.shape, bool)
    marked[tuple(zip(*listed, strict=True))] = True
    if len(offenders.cells) < offenders.count:  # the list is cut short
        marked |= (image == value) | (np.isnan(image) & np.isnan(value))
    image, marked = _channels_last(image), _channels_last(marked)
    if min(image.shape[:2]) < LEAST_SIDE or image.shape[2] not in _CHANNELS:
        return None
    pixels = _thumbnail(image, np.asarray(marked.any(2)))
    encoded = base64.b64encode(pixels.tobytes()).decode()
    size = image.shape[0], image.shape[1]
    return Picture(label=f"{path}[{at[0]}]", size=size, width=pixels.shape[1], pixels=encoded)


def _channels_last(image: Array) -> Array:
    if image.ndim == 2:
        return image[..., None]
    return image.transpose(1, 2, 0) if image.shape[0] in _CHANNELS else image


def _thumbnail(image: Array, marked: Array) -> Array:
    """A pixel is marked if any of those that it stands for is."""
    step = -(-max(marked.shape) // MAX_SIDE)
    rows, columns = (np.arange(0, size, step) for size in marked.shape)
    marks = np.logical_or.reduceat(np.logical_or.reduceat(marked, rows), columns, axis=1)
    healthy = image[~marked & np.isfinite(image).all(2)]
    low, high = (healthy.min(), healthy.max()) if healthy.size else (0, 1)
    shades = np.nan_to_num((image[::step, ::step, :3] - low) / (high - low or 1)).clip(0, 1)
    colours = np.broadcast_to(shades, (*marks.shape, 3))
    return np.asarray(255 * np.dstack([colours, marks]), np.uint8)
