"""The process of `bundle.needed_files`: prints each file that a bundle's code opens as it runs."""

import contextlib
import json
import sys
from dataclasses import asdict

from badbatch.bundle.load import load
from badbatch.bundle.needed_files import MARK
from badbatch.hooks.redirect import Redirect
from badbatch.processes import guest
from badbatch.request import Request
from badbatch.step import source
from badbatch.step.constructors import constructors_of
from badbatch.user_code import opened_files
from badbatch.user_code.install import keep_at_home


def main() -> None:
    """Takes BUNDLE, and the folders that its code is imported from."""
    bundle, roots, out = sys.argv[1], sys.argv[2:], sys.stdout
    del sys.argv[1:]
    guest.settle_in()
    keep_at_home(roots)
    opened_files.watch(lambda x: print(f"\n{MARK}{json.dumps(asdict(x))}", file=out, flush=True))
    step = load(Request.of(bundle)).step
    with Redirect("cpu").active():
        constructors_of(step)
        with contextlib.suppress(Exception):  # it is expected to fail
            source.execute(source.calling(step, "cpu"), step)
