"""`badbatch.guard`: checks the operators that a block of the user's own code calls."""

import contextlib
import warnings
from collections.abc import Iterator

from badbatch.batch.nested import tensors_in
from badbatch.cuda.error_texts import ILLEGAL_ACCESS, MISALIGNED
from badbatch.guards.select import rules_for
from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.guards.watch import Watch
from badbatch.hooks.operators import Call
from badbatch.hooks.sites import is_users, stack


class LimitWarning(RuntimeWarning):
    """A call is too large for its CUDA kernel, or breaks a rule that is in doubt. It goes ahead."""


@contextlib.contextmanager
def guard(*, strict: bool = False) -> Iterator[None]:
    """Raises `Violation` before an operator runs on a value that its CUDA kernel refuses.

    A launch or size limit only warns, and the device has the last word: a CPU has no such limit,
    and CUDA survives its refusal. A rule that is in doubt only warns too. With `strict`, all raise.
    """

    def handle(violation: Violation, found: BadArgument, call: Call) -> bool:
        is_bad_value = not (violation.kind.is_limit or violation.doubtful)
        if strict or is_bad_value or must_stop(violation, call):
            raise violation
        files = [frame.f_code.co_filename for frame, _ in list(stack())]
        level = next((n for n, file in enumerate(files, 1) if is_users(file)), 1)
        warnings.warn(str(violation), LimitWarning, stacklevel=level)
        return False

    with Watch(rules_for(None, None), handle).active():
        yield


def must_stop(violation: Violation, call: Call) -> bool:
    """Returns whether the call runs on CUDA and is certain to fail there beyond recovery.

    That holds for a value that CUDA asserts on, and for a size or an address that causes an illegal
    access. CUDA survives its refusal of any other size.
    """
    if violation.doubtful or not any(tensor.is_cuda for tensor in tensors_in(call.args)):
        return False
    if violation.kind.is_limit:
        return violation.cuda_text in (ILLEGAL_ACCESS, MISALIGNED)
    return bool(violation.cuda_text)
