"""`badbatch shrink`: shrinks a saved bundle, on this machine or on a service."""

import argparse
import posixpath
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from badbatch.cli.parser import Commands, add_command
from badbatch.cli.urls import add_out_flag, local_inputs, local_out
from badbatch.cli.verbose import add_verbose_flag, logging_to_stderr
from badbatch.client import local_job
from badbatch.contract.options import BOOLEAN, OPTIONS, Options, describe
from badbatch.contract.request import Request, StrPath
from badbatch.output.results.files import CAPTURE_FILES, RESULT_FILES
from badbatch.output.results.folder import claim

if TYPE_CHECKING:
    from badbatch.output.display import Report

_EXAMPLES = """\
examples:
  badbatch shrink bundle.pt --code model.py
  badbatch shrink batch.pt --model my.nets:build --state weights.pt --log error.log
  badbatch shrink bundle.pt --axis 'batch=inputs[0]:0,targets:0' --budget 60
  badbatch shrink s3://runs/42/bundle.pt -o s3://runs/42
  badbatch shrink bundle.pt --code src --server http://gpu-box:8000

Ctrl-C ends the search, and keeps the best result so far.
exit status: 0 if it shrank, 1 for any other outcome, 2 on bad input
"""


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "shrink",
        help="find the smallest batch that fails, and write a test for it",
        description="Replay a bundle, shrink its batch, name the cause and write a pytest file.",
        examples=_EXAMPLES,
    )
    parser.set_defaults(handler=_shrink)
    add = parser.add_argument
    add("bundle", help="a saved dict with `model` and `inputs`; or the inputs alone, with --model")
    add_out_flag(parser)
    add("--code", action="append", default=[], metavar="PATH", help="a .py file, folder or zip")
    add("--model", metavar="PATH|MODULE:FACTORY", help="the model, if the bundle has none")
    add("--state", action="append", metavar="PATH", help="weights, shards or an adapter to load")
    add("--log", metavar="FILE", help="the error that you saw on the GPU")
    add_option_flags(parser, OPTIONS)
    add("--server", metavar="URL", help="run on a service, with the token in BADBATCH_TOKEN")
    add("--json", action="store_true", help="print only the report, as JSON")
    add_verbose_flag(parser)


def shrink_locally(bundle: StrPath, out: StrPath, quiet: bool = False, **keywords: Any) -> "Report":
    """Runs a job on this machine. `keywords` are those of `Request.of`."""
    request = Request.of(bundle, out=out, **keywords)
    with claim(Path(out), RESULT_FILES) as own, local_job.prepared(own, quiet) as run:
        return run(request)


def add_option_flags(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Adds a flag for each option. Each collects texts, which `Options.from_texts` parses."""
    for name in names:
        option = OPTIONS[name]
        flag, help = f"--{name.replace('_', '-')}", describe(name).replace("%", "%%")
        if option.format is BOOLEAN:
            parser.add_argument(flag, action="append_const", const="true", help=help)
        else:
            choices, metavar = option.choices or None, option.metavar
            parser.add_argument(flag, action="append", choices=choices, metavar=metavar, help=help)


def _shrink(arguments: argparse.Namespace) -> int:
    # As in a local folder, what a run has captured stays if it is what is searched.
    is_its_own = posixpath.dirname(arguments.bundle) == arguments.out.rstrip("/")
    with (
        local_out(arguments, "run", RESULT_FILES + (() if is_its_own else CAPTURE_FILES)),
        local_inputs(arguments, ("bundle", "model", "state", "log")),
    ):
        return _shrink_files(arguments)


def _shrink_files(arguments: argparse.Namespace) -> int:
    given = vars(arguments)
    paths = {name: given[name] for name in ("bundle", "out", "code", "model", "state", "log")}
    keywords = paths | vars(Options.from_texts(given))
    if arguments.server is None:
        with logging_to_stderr(arguments.verbose):
            report = shrink_locally(quiet=arguments.json, **keywords)
    else:
        from badbatch.client.remote.client import Client

        report = Client(arguments.server, quiet=arguments.json).shrink(**keywords)
    print(report.model_dump_json(indent=2) if arguments.json else report)
    return 0 if report.outcome == "shrunk" else 1
