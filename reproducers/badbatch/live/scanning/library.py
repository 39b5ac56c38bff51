"""`badbatch.scan`: scans a loader in this process, with a model that is at hand."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from badbatch.batch.nested import map_tensors
from badbatch.contract.errors import BadInput
from badbatch.contract.request import StrPath
from badbatch.contract.urls import refuse_url
from badbatch.hooks.finite import all_finite
from badbatch.live.host_copies import device_is_dead, same_draws_afterwards
from badbatch.live.monitor import Mode, Monitor
from badbatch.live.scanning import faults
from badbatch.live.scanning.feed import Feed
from badbatch.live.scanning.ledger import Ledger
from badbatch.live.scanning.progress import Progress
from badbatch.live.scanning.result import ScanResult, result_of
from badbatch.live.scanning.sampling import new_loop
from badbatch.live.scanning.scanner import Scanner, can_come_from_a_sample
from badbatch.live.scanning.throttle import Throttle
from badbatch.output.progress import ProgressLine
from badbatch.output.results.files import SCAN_FILES
from badbatch.output.results.folder import claim

StepFunction = Callable[[nn.Module, Any], Any]

_CONTROL_FAILED = "A batch of samples that had passed has failed, which ended the scan."
_ONLY_THE_FIRST_PART = "Only the first part of each batch was checked. Give `loss_fn` or `step`."


def scan(
    model: nn.Module,
    loader: DataLoader[Any],
    step: StepFunction | None = None,
    *,
    loss_fn: Callable[..., Any] | None = None,
    samples: Iterable[int] | None = None,
    quick: bool = False,
    out: StrPath | None = None,
    quiet: bool = False,
) -> ScanResult:
    """Lists each sample of `loader` that breaks a rule, cannot be loaded or makes the loss NaN.

    `step(model, batch)` runs one batch and returns its loss. Without it, a dict is the model's
    keywords, and a list is its inputs and then the targets of `loss_fn`. `samples` are the only
    indices to load. With `quick`, only the batches outside the limits that the first steps show get
    a step. With `out`, it writes `scan.json` there. Ctrl-C keeps what was found.
    """
    if not (isinstance(model, nn.Module) and isinstance(loader, DataLoader)):
        given = f"a {type(model).__name__} and a {type(loader).__name__}"
        remedy = "Call `badbatch.scan(model, DataLoader(dataset, batch_size=32))`."
        raise BadInput("bad_option", f"scan takes a module and a DataLoader, not {given}.", remedy)
    refuse_url(out)
    wanted = None if samples is None else dict.fromkeys(map(int, samples), "")
    ledger, was_stopped = Ledger(wanted, quick and wanted is None, may_fill=False), False
    loop = new_loop((type(loader.dataset).__name__, None, 0), loader)
    ledger.loops[None, True, loop.dataset] = loop
    step = step or _usual_step(loss_fn, ledger)
    with ProgressLine.on_stderr(quiet) as line, same_draws_afterwards(), _same_gradients(model):
        progress = Progress()
        scanner = Scanner(ledger, Throttle(lambda now: line.say("scanning", *progress.of([now]))))
        scanner.keep_buffers(model)
        try:
            with Monitor([scanner], Mode.REHEARSE, ranges=scanner.learner).active():
                _run(scanner, Feed(scanner, loop, loader), lambda batch: step(model, batch))
        except KeyboardInterrupt:
            was_stopped = True
        finally:
            if scanner.learner:
                scanner.learner.close()
            if not device_is_dead():
                scanner.restore_buffers()
    result = result_of(ledger, was_stopped, "train" if model.training else "validation")
    if out is not None:
        with claim(Path(out), SCAN_FILES, kind="scan") as own:
            own.retire(SCAN_FILES)
            result.save(own.folder)
    return result


def _run(scanner: Scanner, feed: Feed, step: Callable[[Any], Any]) -> None:
    for batch in feed.batches():
        scanner.begin(())
        try:
            loss = step(batch.value)
            if torch.is_tensor(loss) and loss.numel() == 1 and not all_finite([loss]):
                scanner.fail(faults.of_non_finite("the loss is"))
        except Exception as error:
            if device_is_dead() or not can_come_from_a_sample(error):
                raise
            scanner.charge(error, is_fatal=False)
        if scanner.control_batch_failed:
            scanner.ledger.gaps[_CONTROL_FAILED] = None
            return


def _usual_step(loss_fn: Callable[..., Any] | None, ledger: Ledger) -> StepFunction:
    def step(model: nn.Module, batch: Any) -> Any:
        device = next((each.device for each in model.parameters()), None)
        if hasattr(batch, "to"):
            batch = batch.to(device)
        else:
            batch = map_tensors(lambda tensor: tensor.to(device), batch)
        if isinstance(batch, Mapping):
            output = model(**batch)
            return output.get("loss") if isinstance(output, Mapping) else None
        parts = batch if isinstance(batch, list | tuple) else [batch]
        if loss_fn:
            return loss_fn(model(*parts[:-1]), parts[-1])
        if parts[1:]:
            ledger.gaps[_ONLY_THE_FIRST_PART] = None
        model(parts[0])
        return None

    def with_backward(model: nn.Module, batch: Any) -> Any:
        with torch.set_grad_enabled(model.training and torch.is_grad_enabled()):
            loss = step(model, batch)
        if torch.is_tensor(loss) and loss.numel() == 1 and loss.requires_grad:
            loss.backward()
        return loss

    return with_backward


@contextlib.contextmanager
def _same_gradients(model: nn.Module) -> Iterator[None]:
    gradients = [(weight, weight.grad) for weight in model.parameters()]
    model.zero_grad(set_to_none=True)
    try:
        yield
    finally:
        for weight, gradient in gradients:
            weight.grad = gradient
