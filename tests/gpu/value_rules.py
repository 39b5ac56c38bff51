"""Makes calls on the GPU, with the guard and without, and says what came of each.

Run it, and write the name of a call on each line. It answers each with a line of JSON. Every bad
value kills a context, so each gets a fork of this process, which itself never starts CUDA.
"""

import ctypes
import json
import os
import sys
import tempfile
import traceback

import torch

import badbatch
from badbatch.guards.select import cuda_texts_of, rules_of
from badbatch.guards.table import EMPTY_ASSERT
from guards.test_values import CALLS


def verdicts(name):
    call, good, bad = CALLS[name]
    return {
        "good": _in_a_fork(_try, call, good),
        "bad": [_in_a_fork(_try, call, [value]) for value in bad],
    }


def _try(call, values):
    """Tries the values with the guard, and then without it."""
    torch.set_default_device("cuda")
    verdict = {"values": repr(values), "guard": None, "error": None}
    try:
        with badbatch.guard():
            _call_each(call, values)
    except badbatch.Violation as violation:
        verdict["guard"] = {"texts": _texts(violation), "doubtful": violation.doubtful}
    except (IndexError, RuntimeError) as error:  # the context may be dead by now
        return verdict | {"error": str(error)}
    try:
        _call_each(call, values)
    except (IndexError, RuntimeError) as error:
        verdict["error"] = str(error)
    return verdict


def _texts(violation):
    """Returns what the kernel may print: nothing, if the rule says that CUDA checks nothing."""
    is_checked = violation.cuda_text or rules_of(violation)
    return [text or EMPTY_ASSERT for text in cuda_texts_of(violation)] if is_checked else []


def _call_each(call, values):
    for value in values:
        call(value)
        torch.cuda.synchronize()


def _in_a_fork(function, *arguments):
    """Returns the function's dict, and under "printed" what the process and its kernels printed."""
    with tempfile.TemporaryFile("w+") as answer, tempfile.TemporaryFile("w+") as printed:
        if not (pid := os.fork()):
            try:
                os.dup2(printed.fileno(), 1)
                os.dup2(printed.fileno(), 2)
                json.dump(function(*arguments), answer)
                answer.flush()
            except BaseException:
                traceback.print_exc()
            finally:
                ctypes.CDLL(None).fflush(None)  # a kernel's `printf` waits in C's buffer
                os._exit(0)
        _, status = os.waitpid(pid, 0)
        answer.seek(0), printed.seek(0)
        returned = json.loads(answer.read() or "{}")
        return returned | {"status": status, "printed": printed.read(2000)}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(verdicts(line.strip())), flush=True)
