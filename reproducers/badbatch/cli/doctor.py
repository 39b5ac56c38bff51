"""`badbatch doctor`: prints whether jobs and the sandbox work on this machine."""

import argparse
import json
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from badbatch.cli.parser import Commands, add_command
from badbatch.cli.service import try_sandbox

if TYPE_CHECKING:
    from badbatch.client.doctor import Checkup, DeviceCheck, SandboxCheck

_WIDTH, _LABEL_WIDTH = 80, 10
_EXAMPLES = """\
examples:
  badbatch doctor
  badbatch doctor --json > doctor.json

The output names no user, private folder or token, so it can go into a bug report.
exit status: 0 if a job can run on some device, 1 if on none
"""


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "doctor",
        help="check that badbatch works on this machine",
        description="Show the versions, the driver, the devices and the sandbox's layers, and run "
        "one tiny job on each device. On a GPU, that job sets off a real device-side assert in a "
        "child process. It takes under a minute.",
        examples=_EXAMPLES,
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.set_defaults(handler=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    from badbatch.client.doctor import examine

    if sys.stderr.isatty():
        print("Running a tiny job on each device, for up to a minute.\n", file=sys.stderr)
    checkup = examine(try_sandbox)
    print(json.dumps(asdict(checkup), indent=2) if arguments.json else "\n".join(_lines(checkup)))
    return 0 if checkup.works else 1


def _lines(checkup: "Checkup") -> Iterator[str]:
    build = checkup.torch
    built_for = f"ROCm {build.rocm}" if build.rocm else build.cuda and f"CUDA {build.cuda}"
    yield from _row("badbatch", checkup.badbatch)
    yield from _row("Python", checkup.python)
    yield from _row("torch", f"{build.version}, built for {built_for or 'the CPU only'}")
    yield from _row("platform", checkup.platform + (", as root" if checkup.root else ""))
    yield from _row("driver", _driver(checkup))
    if checkup.visible_devices is not None:
        yield from _row("visible", f"CUDA_VISIBLE_DEVICES={checkup.visible_devices!r}")
    yield from _row("sandbox", *_sandbox(checkup.sandbox))
    yield ""
    for device in checkup.devices:
        yield from _row(device.device, device.name, _job(device))
    if checkup.cuda_problem:
        yield from _row("cuda", f"FAILED: {checkup.cuda_problem}")
    yield ""
    yield from textwrap.wrap(_verdict(checkup), _WIDTH)


def _row(label: str, *paragraphs: str) -> Iterator[str]:
    for paragraph in paragraphs:
        for line in textwrap.wrap(
            paragraph, _WIDTH - _LABEL_WIDTH, break_long_words=False, break_on_hyphens=False
        ):
            yield label.ljust(_LABEL_WIDTH) + line
            label = ""


def _driver(checkup: "Checkup") -> str:
    if not checkup.torch.cuda:
        return "not looked for, since this build of torch cannot use an NVIDIA GPU"
    supports = checkup.driver_cuda and f"supports CUDA up to {checkup.driver_cuda}"
    return ", ".join(filter(None, (checkup.driver, supports))) or "no NVIDIA driver was found"


def _sandbox(sandbox: "SandboxCheck") -> Iterator[str]:
    if not (sandbox.holding or sandbox.missing):
        yield "could not be tested; only `serve` and `worker` need it"
        yield str(sandbox.problem)
        return
    yield f"the service's jobs are {'sandboxed' if sandbox.confined else 'NOT sandboxed'}"
    yield f"layers that hold: {', '.join(sandbox.holding) or 'none'}"
    if sandbox.missing:
        yield f"missing: {', '.join(sandbox.missing)}"
    if sandbox.problem:
        yield sandbox.problem


def _job(device: "DeviceCheck") -> str:
    if not device.works:
        return f"FAILED: {device.problem}"
    failure = "an IndexError" if device.device == "cpu" else "a device-side assert"
    return f"ok in {device.seconds:.0f} s: shrank a batch and reproduced {failure}"


def _verdict(checkup: "Checkup") -> str:
    working = [each.device for each in checkup.devices if each.works]
    if not working:
        return "No job can run on this machine."
    verdict = f"Jobs can run on {', '.join(working)}."
    if working == ["cpu"]:
        return f"{verdict} With no GPU to use, what only CUDA rejects is predicted."
    if "cuda" in checkup.sandbox.missing:
        return f"{verdict} The service cannot use a GPU, for the reason given under `sandbox`."
    return verdict
