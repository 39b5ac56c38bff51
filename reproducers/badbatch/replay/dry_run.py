"""The process of `needed_files`: prints each file that a job's code opens as it runs."""

import contextlib
import json
import sys
from dataclasses import asdict
from pathlib import Path

from badbatch.bundle.load import load
from badbatch.bundle.step import source
from badbatch.bundle.step.constructors import constructors_of
from badbatch.bundle.user_code import opened_files
from badbatch.bundle.user_code.install import keep_at_home, make_importable
from badbatch.bundle.user_code.needed_files import MARK
from badbatch.contract.request import Request
from badbatch.hooks.redirect import Redirect
from badbatch.processes import guest


def main() -> None:
    """Takes REQUEST SCRATCH, and the folders of the saving process's `sys.path`."""
    request, scratch, search_path = Request.from_json(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    del sys.argv[1:]
    guest.settle_in()
    out = sys.stdout  # which the code may replace
    opened_files.watch(lambda x: print(f"\n{MARK}{json.dumps(asdict(x))}", file=out, flush=True))
    if search_path:
        keep_at_home(search_path)
    else:
        make_importable(request.code, scratch)
    step = load(request).step
    with Redirect("cpu").active():
        constructors_of(step)
        with contextlib.suppress(Exception):  # it is expected to fail
            source.execute(source.calling(step, "cpu"), step)
