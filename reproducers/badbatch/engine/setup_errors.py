"""Tells an error of the bundle's set-up, or of badbatch, from the user's bug, which is shrunk."""

import re

from badbatch.bundle.bundle import Bundle
from badbatch.bundle.step.step import Step, misfit, natural_calling
from badbatch.bundle.user_code.pickling import MAIN
from badbatch.contract.errors import BadbatchError, BadInput
from badbatch.contract.failure import Kind
from badbatch.cuda import error_texts
from badbatch.replay.kernel_launches import CannotInterpret
from badbatch.replay.outcome import Outcome, TracedFailure


def setup_error(bundle: Bundle, outcome: Outcome) -> BadbatchError | None:
    """Returns the error to show, if the first failure of this run of the whole batch is one."""
    step, failure = bundle.step, outcome.failures[0]
    if outcome.raised and not outcome.violations and (error := _own_error(bundle, outcome.raised)):
        return error
    if failure.kind in ("ModuleNotFoundError", "ImportError"):
        message = f"The model cannot run here: {failure.message}."
        remedy = "Add your own modules with `--code`, and install packages where the replay runs."
        return BadInput("missing_module", message, remedy)
    if failure.kind == CannotInterpret.__name__ or error_texts.needs_gpu(failure.message):
        said = failure.message.partition(". ")[0][:300]
        what = (
            "Triton's interpreter cannot run" if "Interpret" in failure.kind else "It needs a GPU:"
        )
        remedy = "Replay it on a GPU, with `--device cuda` or on a service that has one."
        return BadInput("needs_gpu", f"The step cannot run on a CPU. {what} {said}.", remedy)
    if re.search(r"No working C\+\+ compiler|Failed to find C compiler", failure.message):
        message = "The step has to be compiled, and there is no compiler where the replay runs."
        return BadInput("no_compiler", message, "Install gcc and g++ there.")
    if failure.kind == "NameError" and (bundle.script or _is_from_script(step)):
        message = f"The model needs a global of the script that saved it: {failure.message}."
        remedy = "Add that script with `--code`, or save the bundle with `badbatch.save`."
        return BadInput("missing_global", message, remedy)
    if outcome.raised and outcome.raised.by_system and not outcome.violations:
        at = f" at {failure.line}" if failure.line else ""
        return BadInput(
            "missing_resource",
            f"The model cannot open something that it needs{at}: {failure.kind}: {failure.message}",
            "Read it before the step and keep it in the model, or run `badbatch shrink` where it "
            "can be opened. A service's job has no network, and reads only the paths in "
            "BADBATCH_JOB_READABLE.",
        )
    if failure.kind == Kind.INVALID_BATCH:
        message = f"The batch cannot be taken apart and put together again: {failure.message}"
        remedy = "Register an adapter for its type with `badbatch.register_adapter`."
        return BadInput("bad_container", message, remedy)
    inputs = step.batch["inputs"]
    was_guessed = step.calling != natural_calling(inputs) and not step.has("step")
    is_misuse = failure.kind in ("TypeError", "AttributeError", "KeyError")
    if is_misuse and not outcome.read and (was_guessed or "argument" in failure.message):
        return misfit(inputs, f"the call raised {failure.kind}: {failure.message}")
    return None


def _own_error(bundle: Bundle, raised: TracedFailure) -> BadbatchError | None:
    """Returns the error to show if badbatch's code, or its edit of the user's, may be at fault."""
    said = f"{raised.type}: {raised.failure.message}"
    if raised.own_place:
        message = f"badbatch itself failed at {raised.own_place}, as it replayed the step: {said}"
        return BadbatchError("internal", message, "Please report this. It is no bug of your model.")
    if raised.refusal:
        message = f"The step tries to {raised.refusal}, which a replay may not do: {said}"
        return BadInput("write_refused", message, "Take that out of the step, and try again.")
    if error_texts.kind_of(raised.failure.message):
        return None
    doubt = (
        f"The replay raised {said.rstrip('.')}. That may be no bug of yours: the code there reads"
    )
    if name := raised.masked_read:
        message = f"{doubt} `{name}`, a secret that was masked when it was saved or sent."
        remedy = "Have the code read it from the environment, and set it where the replay runs."
        return BadInput("needs_secret", message, remedy)
    if names := sorted(raised.globals_read & bundle.gaps.keys()):
        message = f"{doubt} `{names[0]}`, and {bundle.gaps[names[0]]}."
        remedy = "Save the bundle with `badbatch.save`, which keeps what the script has computed."
        return BadInput("missing_global", message, remedy)
    return None


def _is_from_script(step: Step) -> bool:
    parts = (*step.stateful, *getattr(step.model, "modules", tuple)())
    return any(getattr(part, "__module__", None) in MAIN for part in parts)
