"""Runs the search, and keeps the layout that discovery found."""

from unittest import mock

import torch
from torch.nn import functional as F

from badbatch.batch import discover
from badbatch.batch.layout import Layout
from badbatch.batch.lengths import real_lengths
from badbatch.batch.names import named
from badbatch.batch.tree import parse
from inprocess import reduced

TABLE = torch.randn(100, 8)


def ids(*shape, bad=None):
    values = torch.randint(2, 100, shape)
    if bad is not None:
        values[bad] = 100
    return values


def embed(indices):
    return F.embedding(indices, TABLE)


def discovered(model, inputs, **keys):
    """Returns the result of the search, and the layout of the batch as given."""
    layouts = [Layout.of(parse({"inputs": inputs}, spread=type(inputs) is tuple))]

    def recording(layout):
        layouts.append(named(layout))
        return layouts[-1]

    with mock.patch.object(discover, "named", recording):
        result = reduced(model, inputs, **keys)
    return result, layouts[-1]


def names(layout):
    return sorted(axis.name for axis in layout.axes)


def lengths_along(layout, name):
    return real_lengths(layout, [axis.name for axis in layout.axes].index(name))
