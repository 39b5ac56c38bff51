"""pandas: splits a DataFrame or a Series into columns, and rebuilds it."""

import sys
from typing import Any

import numpy as np

from badbatch.integrations.offers import Adapter, Recipe, is_instance

Array = np.ndarray[Any, Any]


def is_frame(value: Any) -> bool:
    """Whether this is a DataFrame whose columns each have a name of their own."""
    has_columns = is_instance(value, "pandas", "DataFrame") and len(value.columns) > 0
    return has_columns and value.columns.is_unique


def _is_series(value: Any) -> bool:
    return is_instance(value, "pandas", "Series")


def _take_rows(value: Any, rows: list[int]) -> Any:
    """Returns some rows of a DataFrame or a Series. They keep their index labels."""
    return value.iloc[rows]


def _split_frame(frame: Any) -> dict[Any, Array]:
    return {name: _values(column) for name, column in frame.items()}


def _join_frame(frame: Any, columns: dict[Any, Array]) -> Any:
    """Returns a copy of `frame` with new values in its numeric columns, and the same dtypes."""
    joined = frame.copy()
    for number, (dtype, values) in enumerate(zip(frame.dtypes, columns.values(), strict=True)):
        if values.dtype != object:
            joined.isetitem(number, _typed(values, dtype))
    return joined


def _split_series(series: Any) -> dict[str, Array]:
    return {"values": _values(series)}


def _join_series(series: Any, fields: dict[str, Array]) -> Any:
    values = fields["values"]
    if values.dtype == object:
        return series.copy()
    return type(series)(_typed(values, series.dtype), index=series.index, name=series.name)


def is_indexed_by_position(value: Any) -> bool:
    """Whether the index is 0, 1, 2, ..., so that `column[n]` is the same as `column.iloc[n]`."""
    return bool(value.index.equals(sys.modules["pandas"].RangeIndex(len(value))))


def _values(column: Any) -> Array:
    """Returns a column as numbers, or as objects if it holds text, dates or categories."""
    values: Array = column.to_numpy() if column.dtype.kind in "biuf" else column.to_numpy(object)
    # Missing values turn a nullable integer column into floats, which can round its values.
    return values if values.dtype.kind == column.dtype.kind else column.to_numpy(object)


def _typed(values: Array, dtype: Any) -> Any:
    return values if isinstance(dtype, np.dtype) else sys.modules["pandas"].array(values, dtype)


ADAPTERS = [
    Adapter(is_frame, _split_frame, _join_frame, take_rows=_take_rows),
    Adapter(_is_series, _split_series, _join_series, ".{}", _take_rows),
]


def _recipe(value: Any) -> Recipe | None:
    if not is_frame(value):
        return None
    return Recipe(type(value), (value.to_dict("list"), value.index.tolist()))


RECIPES = [_recipe]
