"""Runs a step that is about to be saved once more, to see that it holds the failure.

The script may go on afterwards, so the rerun shares the model's weights and changes nothing.
"""

import logging

import torch
from torch import nn

from badbatch.batch.nested import map_batch
from badbatch.bundle.load import assemble
from badbatch.bundle.step import source
from badbatch.guards.block import guard
from badbatch.guards.violation import Violation
from badbatch.hooks import internals, updates
from badbatch.hooks.redirect import Redirect
from badbatch.integrations import sharding
from badbatch.live import host_copies, monitor
from badbatch.live.capturing import ranks
from badbatch.live.capturing.blames import Blame, ModelCall, OwnStatements
from badbatch.live.capturing.draft import Draft
from badbatch.live.capturing.generated import scratch_folder

log = logging.getLogger(__name__)


class CannotRerun(Exception):
    """The step could not be run again, so it is not known whether it fails."""


def error_of(blame: ModelCall | OwnStatements) -> Exception | None:
    """Returns what the step raises, on the device that it ran on."""
    recorded = blame.step
    if not can_run_alone(recorded.state.model):
        return CannotRerun()
    with monitor.paused(), scratch_folder() as folder, host_copies.same_draws_afterwards():
        try:
            step = assemble(blame.keys(Draft(recorded, folder, _stand_in)))
        except Exception as error:
            log.debug("a step cannot be put together: %r", error)
            return CannotRerun()
        recorded.rewind_generators()
        lines = source.calling(step, "cuda" if recorded.cuda_rng_states else "cpu")
        try:
            with torch.set_grad_enabled(step.backward), ranks.alone(), updates.withheld(), guard():
                source.execute(lines, step)
        except Exception as error:
            return error
    return None


def breaks_a_rule_on_the_host(blame: Blame) -> bool:
    """Tries the step's forward pass, where the device that it ran on may be dead."""
    try:
        with monitor.paused(), scratch_folder() as folder, host_copies.same_draws_afterwards():
            keys = blame.keys(Draft(blame.step, folder)) | {"backward": False}
            with torch.no_grad(), Redirect("cpu").active(), guard():
                step = assemble(keys)
                batch = map_batch(host_copies.copied, step.batch)
                source.execute(source.calling(step, "cpu"), step, batch)
    except Exception as error:
        return isinstance(error, Violation)
    return False


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy on the device that it came from; of a weight, an alias with no gradient."""
    if type(tensor) is nn.Parameter:
        return nn.Parameter(tensor.detach(), tensor.requires_grad)
    if isinstance(tensor, nn.Parameter):
        return tensor
    gpu = host_copies.gpu_of(tensor)  # a small buffer was kept on the host
    return tensor.detach().to(tensor.device if gpu is None else f"cuda:{gpu}", copy=True)


def can_run_alone(model: nn.Module) -> bool:
    has_weights = all(map(internals.has_values, model.parameters()))
    return has_weights and not sharding.needs_other_ranks(model)
