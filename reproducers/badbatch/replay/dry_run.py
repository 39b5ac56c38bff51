"""The process of `needed_files`: sends each file that a job's code opens as it runs."""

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
from badbatch.contract.request import Request
from badbatch.hooks.redirect import Redirect
from badbatch.processes import guest
from badbatch.processes.channel import Channel


def main() -> None:
    """Takes REQUEST SCRATCH, and the folders of the saving process's `sys.path`."""
    request, scratch, search_path = Request.from_json(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    del sys.argv[1:]
    parent = Channel.to_parent()
    guest.settle_in()
    # As a text, since the channel would not let a file's surrogates through.
    opened_files.watch(lambda opened: parent.send(json.dumps(asdict(opened))))
    if search_path:
        keep_at_home(search_path)
    else:
        make_importable(request.code, scratch)
    step = load(request).step
    with Redirect("cpu").active():
        constructors_of(step)
        with contextlib.suppress(Exception):  # it is expected to fail
            source.execute(source.calling(step, "cpu"), step)
