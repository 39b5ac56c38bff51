"""`badbatch shrink`."""

import argparse
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from badbatch.request import DEFAULT_BUDGET, FACTORY, Options, Request, parse_model_kwargs
from badbatch.supervisor import Engine

if TYPE_CHECKING:
    from badbatch.report import Report

INTERRUPT_GRACE_SECONDS = 30

_EXAMPLES = """\
examples:
  badbatch shrink bundle.pt --code model.py
  badbatch shrink batch.pt --model my.nets:build --state weights.pt --log error.log
  badbatch shrink bundle.pt --axis 'batch=inputs[0]:0,targets:0' --budget 60

exit status: 0 if it shrank, 1 for any other outcome, 2 on bad input
"""


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "shrink",
        help="find the smallest batch that fails, and write a test for it",
        description="Replay a bundle, shrink its batch, name the cause and write a pytest file.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(handler=_shrink)
    add = parser.add_argument
    add("bundle", help="a saved dict with `model` and `inputs`; or the inputs alone, with --model")
    add("-o", "--out", default="badbatch-out", metavar="DIR", help="default: %(default)s")
    add("--code", action="append", default=[], metavar="PATH", help="a .py file, folder or zip")
    add("--model", metavar="FILE|MODULE:FACTORY", help="the model, if the bundle has none")
    add("--model-kwargs", default="{}", metavar="JSON", help="arguments for the factory")
    add("--state", metavar="FILE", help="weights to load into the model")
    add("--log", metavar="FILE", help="the error that you saw on the GPU")
    add("--device", default="auto", metavar="auto|cpu|cuda[:N]")
    add("--axis", action="append", default=[], metavar="NAME=PATH:DIM,...", help="cut only these")
    add("--budget", type=float, default=DEFAULT_BUDGET, metavar="SECONDS", help="default: 600")
    add("--expect", choices=("failure", "fixed"), default="failure", help="when the test passes")
    add("--redact", action="store_true", help="zero the values in minimal.pt that do not matter")
    add("--json", action="store_true", help="print only the report, as JSON")


def shrink_and_show(request: Request, out: Path, as_json: bool = False) -> "Report":
    """The first Ctrl-C ends the search and keeps the best so far. The second ends everything."""
    with Engine() as engine:
        # Imported only now, while the engine imports torch.
        from badbatch.emit.terminal import ProgressLine, ending

        def interrupt(*_: object) -> None:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            engine.stop(INTERRUPT_GRACE_SECONDS)

        line, before = ProgressLine(sys.stderr), signal.signal(signal.SIGINT, interrupt)
        try:
            report = engine.run(request, (lambda _: None) if as_json else line.show)
        finally:
            signal.signal(signal.SIGINT, before)
            line.clear()
    print(report.model_dump_json(indent=2) if as_json else ending(report, out))
    return report


def _shrink(arguments: argparse.Namespace) -> int:
    def absolute(path: str | None) -> str | None:
        return path and os.path.abspath(path)

    model = arguments.model
    request = Request(
        bundle=os.path.abspath(arguments.bundle),
        out=os.path.abspath(arguments.out),
        code=tuple(map(os.path.abspath, arguments.code)),
        model=model if model and FACTORY.fullmatch(model) else absolute(model),
        state=absolute(arguments.state),
        log=absolute(arguments.log),
        options=Options(
            model_kwargs=parse_model_kwargs(arguments.model_kwargs),
            device=arguments.device,
            axis=arguments.axis,
            budget=arguments.budget,
            expect=arguments.expect,
            redact=arguments.redact,
        ),
    )
    report = shrink_and_show(request, Path(arguments.out), arguments.json)
    return 0 if report.outcome == "shrunk" else 1
