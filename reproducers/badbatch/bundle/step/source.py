"""Writes a step as lines of Python. Trials execute these lines, and the pytest file holds them.

That is the one definition of how a step runs, so the two cannot drift apart. The lines read the
names `bundle`, `model`, `inputs` and `targets`, and call the functions of `step.runtime`.
"""

import functools
import keyword
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

from badbatch.bundle.step import runtime
from badbatch.bundle.step.backends import FLAGS
from badbatch.bundle.step.step import STATEFUL_KEYS, Step
from badbatch.hooks.sites import STEP_FILE


def moving_model(step: Step) -> Iterator[str]:
    """Yields the line that puts the model's tensors on the GPU."""
    if step.placement.model is None:
        parts = ["model", *(f'bundle["{key}"]' for key in STATEFUL_KEYS if step.has(key))]
        moved = f"[{', '.join(parts)}]" if parts[1:] else "model"
        yield f'move_to("cuda", {moved})'
    elif step.placement.model:
        yield 'move_to("cuda", bundle["on_gpu"]["model"])'


def setting_flags(step: Step, device_type: str) -> Iterator[str]:
    if step.backends.get("deterministic") and device_type == "cuda":
        # Without it, older releases refuse every matrix product in deterministic mode.
        yield 'os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")'
    yield from (FLAGS[name].statement.format(repr(x)) for name, x in step.backends.items())


def preparing(step: Step, device_type: str, seed: int | None) -> Iterator[str]:
    """Yields the lines that set the flags and the generators. `seed` overrides the saved states."""
    yield from setting_flags(step, device_type)
    if seed is None and step.has("rng_state"):
        yield 'seed_everything(0, bundle["rng_state"])'
    else:
        yield f"seed_everything({seed or 0})"
    if seed is None and step.has("cuda_rng_state") and device_type == "cuda":
        yield 'torch.cuda.set_rng_state(bundle["cuda_rng_state"][-16:].clone())'


def calling(step: Step, device_type: str, written_for_cpu: bool = False) -> Iterator[str]:
    """Yields the lines that call the model, its loss and backward, each in the mode that it had."""
    if step.runs_compiled:
        yield 'compile_anew(model, bundle["compiled"])'
    calls = [_model_call(step)]
    if step.has("loss_fn"):
        calls.append('bundle["loss_fn"](result, targets)')
    lines = [f"result = {call}" for call in calls]
    if not step.backward:
        lines[-1] = calls[-1]
    modes = ["NewTensorsOnGpu()"] if written_for_cpu else []
    if "code" in (step.stored.get("compiled") or ()) and not step.runs_compiled:
        modes.append('torch.compiler.set_stance("force_eager")')
    modes += [f"torch.{step.grad_mode}()"] if step.grad_mode else []
    modes += [f'torch.autocast("{device_type}", {step.autocast})'] if step.autocast else []
    if modes:
        yield f"with {', '.join(modes)}:"
    yield from (f"    {line}" if modes else line for line in lines)
    if step.backward:
        checked = step.stored.get("check_finite")
        yield "finite_backward_from(result, model)" if checked else "backward_from(result)"


def execute(lines: Iterable[str], step: Step, batch: Mapping[str, Any] | None = None) -> None:
    """Runs lines of this module in this process, with `batch` in place of the step's own."""
    vars(sys.modules["__main__"]).update(step.stored.get("globals") or {})
    names = {"bundle": step.stored, "model": step.model, **(batch or step.batch)}
    exec(_compiled("\n".join(lines)), {**vars(runtime), "os": os}, names)


@functools.lru_cache(maxsize=16)
def _compiled(text: str) -> CodeType:
    return compile(text, STEP_FILE, "exec")


def _model_call(step: Step) -> str:
    if step.runs_compiled and step.has("step") and "step" in step.stored["compiled"]:
        return 'torch.compile(bundle["step"], **bundle["compiled"]["step"])(model, inputs)'
    if step.has("step"):
        return 'bundle["step"](model, inputs)'
    if step.method is None:
        entry = "model"
    elif step.method.isidentifier() and not keyword.iskeyword(step.method):
        entry = f"model.{step.method}"
    else:
        entry = f"getattr(model, {step.method!r})"
    stars = {"args": "*", "kwargs": "**", "one": ""}[step.calling]
    return f"{entry}({stars}inputs)"
