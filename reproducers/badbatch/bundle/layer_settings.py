"""Recognises the settings of a library's layers, such as `eps`, which redaction does not try.

A model has hundreds of them, and most are needed, so trying them would take hundreds of trials.
"""

import functools
import inspect
import sys
from typing import Any

from badbatch.bundle.object_graph import CONSTANTS, NUMBERS
from badbatch.hooks.sites import is_users

MAX_NUMBERS = 8  # in one setting, such as a kernel size or a padding


def is_library_setting(owner: Any, name: str, value: Any) -> bool:
    """Returns whether an installed library's own code declares this attribute, and it is plain.

    Text counts only in torch, where it names a mode. Elsewhere it may be a path or a label.
    """
    return any(
        name in _declared_names(kind) and _is_plain(value, _package_of(kind) == "torch")
        for kind in type(owner).__mro__
    )


def _is_plain(value: Any, allows_text: bool) -> bool:
    if isinstance(value, list | tuple | set):
        is_short = len(value) <= MAX_NUMBERS or not any(isinstance(x, NUMBERS) for x in value)
        return is_short and all(_is_plain(item, allows_text) for item in value)
    return isinstance(value, (*NUMBERS, *CONSTANTS)) or (allows_text and isinstance(value, str))


@functools.cache
def _declared_names(kind: type) -> frozenset[str]:
    """Returns the names that a library's class mentions. Other classes have none."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if not file or is_users(file) or _package_of(kind) in sys.stdlib_module_names:
        return frozenset()
    methods = (inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each))
    used = (name for each in methods if inspect.isfunction(each) for name in each.__code__.co_names)
    return frozenset([*used, *vars(kind), *inspect.get_annotations(kind)])


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]
