"""`badbatch shrink`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from badbatch.cli.parser import Commands, add_command
from badbatch.request import DEFAULT_BUDGET, DEFAULT_OUT, Request, StrPath, parse_model_kwargs
from badbatch.supervisor import EngineProcess

if TYPE_CHECKING:
    from badbatch.emit.display import Report

_PASSED_ON = (
    "out",
    "code",
    "model",
    "state",
    "log",
    "device",
    "axis",
    "budget",
    "expect",
    "redact",
)

_EXAMPLES = """\
examples:
  badbatch shrink bundle.pt --code model.py
  badbatch shrink batch.pt --model my.nets:build --state weights.pt --log error.log
  badbatch shrink bundle.pt --axis 'batch=inputs[0]:0,targets:0' --budget 60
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
    add("-o", "--out", default=DEFAULT_OUT, metavar="DIR", help="default: %(default)s")
    add("--code", action="append", default=[], metavar="PATH", help="a .py file, folder or zip")
    add("--model", metavar="FILE|MODULE:FACTORY", help="the model, if the bundle has none")
    add("--model-kwargs", default="{}", metavar="JSON", help="arguments for the factory")
    add("--state", metavar="FILE", help="weights to load into the model")
    add("--log", metavar="FILE", help="the error that you saw on the GPU")
    add("--device", default="auto", metavar="auto|cpu|cuda[:N]", help="auto takes a GPU if any")
    add("--axis", action="append", default=[], metavar="NAME=PATH:DIM,...", help="cut only these")
    add("--budget", type=float, default=DEFAULT_BUDGET, metavar="SECONDS", help="default: 600")
    add("--expect", choices=("failure", "fixed"), default="failure", help="when the test passes")
    add("--redact", action="store_true", help="zero the values in minimal.pt that do not matter")
    add("--server", metavar="URL", help="run on a service, with the token in BADBATCH_TOKEN")
    add("--json", action="store_true", help="print only the report, as JSON")


def shrink_here(bundle: StrPath, out: StrPath, quiet: bool = False, **options: Any) -> "Report":
    request = Request.of(bundle, out=out, **options)
    with EngineProcess() as engine:
        from badbatch.library import attend  # only now, while the engine imports torch

        return attend(engine, request, Path(out), quiet)


def _shrink(arguments: argparse.Namespace) -> int:
    options = {name: getattr(arguments, name) for name in _PASSED_ON}
    options["model_kwargs"] = parse_model_kwargs(arguments.model_kwargs)
    if arguments.server is None:
        report = shrink_here(arguments.bundle, quiet=arguments.json, **options)
    else:
        from badbatch.remote.client import Client

        report = Client(arguments.server, quiet=arguments.json).shrink(arguments.bundle, **options)
    print(report.model_dump_json(indent=2) if arguments.json else report)
    return 0 if report.outcome == "shrunk" else 1
