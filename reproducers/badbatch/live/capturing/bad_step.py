"""Defines `BadStep`, a training step that is known to be bad although nothing has raised."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from badbatch.batch.array import Array
from badbatch.contract.failure import Failure, Kind
from badbatch.guards.watch import Breach
from badbatch.hooks import internals
from badbatch.live.capturing import choosing
from badbatch.live.capturing.blames import Blame, ModelCall, OperatorCall
from badbatch.live.capturing.findings import Action, Finding
from badbatch.live.capturing.passes import BackwardPass
from badbatch.live.capturing.recorder import RecordedStep, Recorder

LOSS_IS_NOT_FINITE = "the loss is not finite"
GRADIENTS_ARE_NOT_FINITE = "the gradients are not finite"


@dataclass
class BadStep:
    step: RecordedStep
    passes: Sequence[BackwardPass]  # that may be at fault, the likeliest first
    breach: Breach | None = None
    cause: str = ""  # where no rule is broken
    bad_rows: Array | None = field(init=False)  # of the model's output, if that is still there
    _choice: choosing.Choice | None = None

    def __post_init__(self) -> None:
        self.bad_rows = None if self.breach else _rows_not_finite(self.step)

    def finding(self, action: Action) -> Finding:
        if self.breach:
            return Finding.of_breach(self.breach, self.step, action)
        return Finding.of(self.step, Failure(Kind.NOT_FINITE), self.cause, action)

    def error(self) -> Exception:
        if self.breach:
            return self.breach.violation
        return FloatingPointError(
            f"badbatch stops the job, since in {self.step.name} {self.cause}."
        )

    def choice(self, recorder: Recorder) -> choosing.Choice:
        """Returns the step that fails in the same way. The first call reruns steps to find it."""
        if self._choice:
            return self._choice
        violation = self.breach.violation if self.breach else None
        for backward in self.passes:
            self._choice = choosing.for_backward_pass(recorder, backward, violation)
            if self._choice.blame:
                break
        return self._choice or choosing.Choice()

    def blame(self, recorder: Recorder) -> Blame | None:
        """Returns what to save. For a broken rule that no rerun shows, it is the recorded call."""
        if (chosen := self.choice(recorder).blame) or not self.breach:
            return chosen
        loss = self.step.loss
        if loss is None or loss.line != self.breach.violation.line:
            return ModelCall(self.step)
        return ModelCall(self.step, loss) if loss.link else OperatorCall(self.step, loss)

    def may_be_the_hardwares(self, recorder: Recorder) -> bool:
        """Returns whether it passes again. Gradients do not count: other ranks add to those."""
        is_its_own = self.breach or self.cause == LOSS_IS_NOT_FINITE
        is_its_own = is_its_own or (len(self.passes) == 1 and not self.passes[0].is_finite)
        return bool(is_its_own) and self.choice(recorder).passes_again


def _rows_not_finite(step: RecordedStep) -> Array | None:
    for output in (reference() for reference in step.outputs.values()):
        if output is not None and internals.has_values(output) and output.ndim and output.numel():
            with torch.no_grad():
                return output.isnan().reshape(len(output), -1).any(1).cpu().numpy()
    return None
