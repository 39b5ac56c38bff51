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
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from badbatch.live.policy import Policy, StepCall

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


@dataclass
class RescueFromAborts(Policy):
    """Calls `rescue` in this thread if a step aborts. The process then ends as it would have."""

    rescue: Callable[[], None]
    _has_compiled: bool = False

    def on_compile(self) -> None:
        self._has_compiled = True

    def on_step(self, call: StepCall, run: Callable[[], Any]) -> Any:
        may_abort = self._has_compiled and not torch.cuda.is_initialized()
        if not (may_abort and (library := _library())):
            return run()
        library.arm(callback := ctypes.CFUNCTYPE(None)(self.rescue))
        try:
            return run()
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
