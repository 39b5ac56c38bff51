"""The one way to start a child: its messages, its output, the bounds on it, and its end."""

import functools
import os
import sys
import time

import psutil
import pytest

from badbatch.processes.calls import call_in_child
from badbatch.processes.channel import Channel
from badbatch.processes.child import Child, how_it_ended, running

START = """
import os, subprocess, sys, time
from badbatch.processes.channel import Channel
parent = Channel.to_parent()
"""


def child(code, **options):
    return Child(running([sys.executable, "-c", START + code], **options))


def test_what_a_child_prints_is_its_output_and_never_a_message():
    with child("print('noise', flush=True); parent.send(parent.receive() * 2)") as echo:
        echo.send("x" * 300_000)
        assert echo.receive() == "x" * 600_000
        assert (echo.wait(), echo.output()) == (0, "noise\n")


@pytest.mark.parametrize(
    "code",
    [
        "parent.send(float('nan'))",
        "parent.send('x' * (17 << 20))",
        "parent.outgoing.write(b'{}' * 8)",
        "parent.outgoing.write(bytes(7) + b'\\x09[1'); os.abort()",
    ],
    ids=["NaN", "too long", "no message", "half a message"],
)
def test_nonsense_ends_the_line_for_good(code):
    with child(f"parent.send(1); {code}; time.sleep(60)") as talker:
        assert talker.receive() == 1
        for _ in range(2):
            with pytest.raises(EOFError):
                talker.receive(30)


def test_a_death_is_seen_though_a_fork_lives_on_and_closing_ends_that_too():
    code = "parent.send(os.fork() or time.sleep(60)); os.abort()"
    with child(code, start_new_session=True) as leader:
        fork = psutil.Process(leader.receive())
        with pytest.raises(EOFError):
            leader.receive(30)
        assert how_it_ended(leader.wait()) == "SIGABRT" and fork.is_running()
    psutil.wait_procs([fork], 0.5)
    assert not fork.is_running() or fork.status() == psutil.STATUS_ZOMBIE


def test_a_wait_ends_at_its_limit_or_when_told_to():
    with call_in_child(lambda _: time.sleep(60)) as silent:
        with pytest.raises(TimeoutError):
            silent.receive(0.01)
        with pytest.raises(ZeroDivisionError):
            silent.receive(meanwhile=lambda: 1 / 0)
    assert how_it_ended(silent.wait()) == "SIGKILL"


@pytest.mark.parametrize("fork", [True, False])
def test_a_function_answers_alike_from_a_fork_and_from_a_new_interpreter(fork):
    with call_in_child(functools.partial(Channel.send, message={1j}), fork) as called:
        assert called.receive() == {1j} and called.pid != os.getpid()
