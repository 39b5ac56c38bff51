"""Calls functions of the C library that Python's `os` does not offer."""

import ctypes
import os


def call(name: str, *arguments: int | bytes) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    words = (each if isinstance(each, bytes) else ctypes.c_ulong(each) for each in arguments)
    if (result := function(*words)) == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return int(result)
