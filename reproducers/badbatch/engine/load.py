"""Stage 1: reads the request's files, and chooses the device."""

import functools
import logging
import math
import pkgutil
from dataclasses import dataclass, field
from pathlib import Path

from badbatch.batch.dims import stated_axes
from badbatch.batch.layout import Layout
from badbatch.bundle import load as bundles
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.input_files import InputFiles
from badbatch.bundle.masking import secrets_of
from badbatch.bundle.record import Capture
from badbatch.bundle.step.placement import reachable_tensors
from badbatch.bundle.user_code.install import make_importable
from badbatch.bundle.user_code.sources import imported_sources
from badbatch.contract.errors import BadInput
from badbatch.contract.report import Sample
from badbatch.contract.request import Request
from badbatch.cuda.log import Log, read_log
from badbatch.guards.registering import register_rule
from badbatch.hooks import internals
from badbatch.hooks.redirect import Redirect
from badbatch.replay import device as devices
from badbatch.replay import work_limit
from badbatch.replay.device import Device
from badbatch.secrets.literals import secrets_in_source
from badbatch.secrets.patterns import environment_secrets

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A request whose files have been read. All of its tensors are on the host."""

    request: Request
    bundle: Bundle
    layout: Layout  # of the whole batch, with no axis yet
    log: Log | None
    device: Device
    secrets: frozenset[str] = frozenset()  # no result may show these
    files: InputFiles = field(default_factory=InputFiles)

    @property
    def capture(self) -> Capture:
        """What was known of the run when the bundle was written."""
        return self.bundle.record.capture if self.bundle.record else Capture()

    @functools.cached_property
    def weight_bytes(self) -> int:
        tensors = filter(internals.has_values, reachable_tensors(self.bundle.step.model))
        return sum({x.untyped_storage().data_ptr(): x.nbytes for x in tensors}.values())

    @property
    def weights_that_fit(self) -> float:
        """How many bytes of them a replay may read; infinite unless the model is too large."""
        memory = work_limit.memory_bytes()
        return memory / 2 if self.device.type == "cpu" and self.weight_bytes > memory else math.inf

    def shown_samples(self, named: list[Sample]) -> list[Sample]:
        """Returns the samples as a result may show them: with `redact`, only their indices."""
        if not self.request.options.redact:
            return named
        hidden: dict[str, object] = {"keys": {}, "text": None, "source": None}
        return [each.model_copy(update=hidden) for each in named]


def register_saved_rules(bundle: Bundle) -> None:
    for target, check in bundle.record.rules if bundle.record else ():
        try:
            register_rule(target, pkgutil.resolve_name(check))
        except (BadInput, ImportError, AttributeError) as error:  # the step may not need it
            logger.debug("the rule %s for %s is left out: %s", check, target, error)


def load(request: Request, scratch: Path) -> Job:
    """Raises `BadInput` for anything that is wrong with the files or the options."""
    device = devices.choose(request.options.device)
    device.hide_others()
    log = read_log(request.log) if request.log else None
    make_importable(request.code, scratch)
    files = InputFiles.of(request)
    with files.being_read():
        bundle = bundles.load(request, Redirect(device.local_name, keep_on_host=True))
    register_saved_rules(bundle)
    layout = Layout.of(bundle.step.batch_tree())
    stated_axes(layout, request.options.axis, ())  # a typing error should not wait for a replay
    return Job(request, bundle, layout, log, device, _secrets(bundle, request), files)


def _secrets(bundle: Bundle, request: Request) -> frozenset[str]:
    """Returns those of the bundle, the environment and the code, even code that never runs here."""
    texts = [each.text for each in imported_sources() if each.is_code]
    given = (Path(each) for each in request.code if each.endswith(".py"))
    texts += (each.read_text("utf-8", "replace") for each in given if each.is_file())
    in_code = map(secrets_in_source, texts)
    return frozenset(environment_secrets().union(secrets_of(bundle), *in_code))
