"""Makes this kernel's Landlock answer as an older one does. The kernel still enforces the rules.

A ruleset that leaves a newer right out gets the old behaviour: with ABI 1's, for one, every rename
across folders is refused.
"""

import ctypes
import errno

from py_landlock import abi, landlock_sys

CREATE_RULESET, ASKS_VERSION = 444, 1


def pretend(version, lacks_scopes=0, error=errno.ENOSYS):
    """At version 0, Landlock's calls fail with `error`."""
    real = landlock_sys.get_syscall()

    def fail(number):
        ctypes.set_errno(number)
        return -1

    def syscall(number, *arguments):
        if not version:
            return fail(error)
        if number != CREATE_RULESET:
            return real(number, *arguments)
        if arguments[2].value == ASKS_VERSION:
            return version
        asked = arguments[0]._obj
        unknown = (
            asked.handled_access_fs & ~int(abi.get_supported_fs(version)),
            asked.handled_access_net & ~int(abi.get_supported_net(version)),
            asked.scoped & (~int(abi.get_supported_scope(version)) | lacks_scopes),
        )
        return fail(errno.EINVAL) if any(unknown) else real(number, *arguments)

    landlock_sys.get_syscall = lambda: syscall
