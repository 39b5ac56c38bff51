"""Hugging Face Datasets, whose data sets are Arrow tables."""

import importlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from badbatch.integrations.offers import is_instance

DOWNLOADER = "datasets:load_dataset"


def is_table(value: Any) -> bool:
    return is_instance(value, "datasets.arrow_dataset", "Dataset")


def fingerprint(value: Any) -> str | None:
    """Returns what a table is known by, since a `Trainer` makes it anew for each evaluation."""
    return vars(value).get("_fingerprint") if is_table(value) else None


def content(table: Any, columns: Iterable[str]) -> str:
    """Tells a table from others by these columns, whichever further ones it has."""
    rows = (_stored_row(table, index) for index in (0, len(table) // 2, len(table) - 1))
    return repr((len(table), [[row[name] for name in sorted(columns)] for row in rows]))


def is_view_of(value: Any, dataset: Any) -> bool:
    """Returns whether it is that data set, or the same table in another format."""
    if not (is_table(value) and is_table(dataset) and len(value) and len(dataset)):
        return value is dataset
    columns = value.column_names
    return columns == dataset.column_names and content(value, columns) == content(dataset, columns)


def all_columns(table: Any, index: int, others: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yields a row, with the columns that `set_format` hides, or that only `others` still have."""
    own = _stored_row(table, index)
    for each in (table, *others):
        row = _stored_row(each, index) if len(each) == len(table) else {}
        if own.keys() <= row.keys() and all(row[name] == own[name] for name in own):
            for name, value in row.items():  # an image or a sound is stored with its path
                yield name, value.get("path") if isinstance(value, dict) else value


def _stored_row(table: Any, index: int) -> dict[str, Any]:
    """Returns a row as it is stored, with no transform and nothing decoded."""
    return dict(table.with_format("arrow")[index].to_pylist()[0])


def rows_holding(table: Any, value: int | str) -> list[int]:
    """Returns the rows in which a list of integers has this number, or a text has this word."""
    arrow, rows = sys.modules["pyarrow"], set[int]()
    compute = importlib.import_module("pyarrow.compute")
    for column in table.with_format("arrow")[:].columns:
        is_list = arrow.types.is_list(column.type) or arrow.types.is_large_list(column.type)
        is_text = arrow.types.is_string(column.type) or arrow.types.is_large_string(column.type)
        if isinstance(value, str):
            found = compute.match_substring(column, value).to_pylist() if is_text else ()
            rows.update(row for row, has_it in enumerate(found) if has_it)
        elif is_list and arrow.types.is_integer(column.type.value_type):
            is_it = compute.equal(compute.list_flatten(column), value)
            rows.update(compute.list_parent_indices(column).filter(is_it).to_pylist())
    return sorted(rows)
