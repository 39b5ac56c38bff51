"""Lets Python write the step before a compiled CPU kernel aborts the process.

Inductor checks an index inside an OpenMP loop, where the exception cannot be caught. It may do so
in any thread, while the script's thread holds the GIL and waits for that one. So only a handler in
C can pass the signal on, and a compiler for it is there wherever Inductor has built such a kernel.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

_SOURCE = b"""
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static pthread_t script;
static struct sigaction before;
static void (*rescue)(void);

static void on_abort(int number) {
    if (!pthread_equal(pthread_self(), script)) {
        pthread_kill(script, number);
        for (;;) pause();
    }
    signal(SIGALRM, SIG_DFL);
    alarm(600);  /* the interrupted code may hold a lock that the rescue needs */
    rescue();
    sigaction(number, &before, 0);
    raise(number);
}

void arm(void (*function)(void)) {
    struct sigaction ours = {.sa_handler = on_abort};
    script = pthread_self();
    rescue = function;
    sigaction(SIGABRT, &ours, &before);
}

void disarm(void) { sigaction(SIGABRT, &before, 0); }
"""


@contextlib.contextmanager
def rescued_by(rescue: Callable[[], None]) -> Iterator[None]:
    """Calls `rescue` in this thread if the block aborts. The process then ends as it would have."""
    if (library := _library()) is None:
        yield
        return
    library.arm(callback := ctypes.CFUNCTYPE(None)(rescue))
    try:
        yield
    finally:
        library.disarm()
        del callback


@functools.cache
def _library() -> Any:
    with (
        contextlib.suppress(OSError, subprocess.SubprocessError),
        tempfile.TemporaryDirectory() as at,
    ):
        file = os.path.join(at, "aborts.so")
        command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-xc", "-", "-o", file]
        subprocess.run(command, input=_SOURCE, capture_output=True, check=True)
        return ctypes.CDLL(file)
    return None
