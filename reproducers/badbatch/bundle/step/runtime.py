"""The functions that a step's source calls.

The pytest file carries a copy of those that it needs, so they may use nothing of badbatch.
"""

import collections
import functools
import logging
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch


def seed_everything(seed: int, rng_state: Any = None) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    if rng_state is not None:
        torch.set_rng_state(rng_state)


def compile_anew(model: Any, compiled: dict[str, Any]) -> None:
    """Forgets earlier shapes, which would change the code that is generated for this one."""
    torch.compiler.reset()
    for path, options in compiled.items():
        if path.partition(".")[0] == "model":
            model.get_submodule(path.partition(".")[2]).compile(**options)


def loss_in(result: Any) -> Any:
    """Returns the result's `loss` field, or else the sum of all of it that has a gradient."""
    if isinstance(result, torch.Tensor):
        return result.sum() if result.requires_grad else 0
    if hasattr(result, "keys"):
        result = [result["loss"]] if result.get("loss") is not None else list(result.values())
    elif hasattr(result, "__dataclass_fields__"):
        return loss_in(vars(result))
    return sum(map(loss_in, result)) if isinstance(result, list | tuple) else 0


def backward_from(result: Any) -> None:
    if torch.is_tensor(loss := loss_in(result)):
        loss.backward()


def finite_backward_from(result: Any, model: Any) -> None:
    """Runs backward, and raises if the loss or a gradient holds NaN or infinity."""
    if not torch.is_tensor(loss := loss_in(result)):
        return
    if not loss.isfinite():
        raise FloatingPointError("the loss is not finite")
    weights = [each for each in model.parameters() if each.requires_grad]
    for weight in weights:
        weight.grad = None
    loss.backward()
    if not all(x.grad is None or x.grad.to_dense().isfinite().all() for x in weights):
        raise FloatingPointError("a gradient is not finite")


def reachable(root: Any) -> Iterator[Any]:
    """Yields each object that `root` holds, however indirectly, once."""
    stateless = (type, types.ModuleType, logging.Logger, str, bytes, int, float, type(None))
    pending, seen = [root], {}
    while pending:
        value = pending.pop()
        if isinstance(value, stateless) or id(value) in seen:
            continue
        seen[id(value)] = value  # holding it keeps its id from being used again
        yield value
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple | set | collections.deque):
            pending += value
        elif isinstance(value, types.MethodType):
            pending.append(value.__self__)
        elif isinstance(value, functools.partial):
            pending += (value.func, value.args, value.keywords)
        elif isinstance(value, types.FunctionType):
            cells = value.__closure__ or ()
            pending += (cell.cell_contents for cell in cells if cell != types.CellType())
        elif isinstance(slots := getattr(type(value), "__slots__", None), list | tuple):
            pending += (getattr(value, name, None) for name in slots)
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            pending.append(attributes)


def move_to(device: str, value: Any, staying: Iterable[Any] = ()) -> Any:
    """Moves each tensor that `value` holds, in place. `Module.to` would miss plain attributes."""
    parts = list(reachable(value))
    packed = (each for each in parts if isinstance(each, torch.nn.utils.rnn.PackedSequence))
    left = {id(each) for each in (*staying, *(each.batch_sizes for each in packed))}
    for part in parts:
        if isinstance(part, torch.Tensor) and not (part.is_meta or id(part) in left):
            part.data = part.data.to(device)
    for part in parts:
        if isinstance(part, torch.nn.Module):
            part.to(device)  # copies nothing by now, but some modules keep a note of their device
    return value


class NewTensorsOnGpu(torch.overrides.TorchFunctionMode):
    """Runs code that was written for a CPU on the GPU, by moving each tensor that it creates.

    A tensor is still created on the host first, so random ones have the values that they had there.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not (isinstance(result, torch.Tensor) and result.is_cpu):
            return result
        given = [*args, *kwargs.values()]
        items = [item for each in given if isinstance(each, list | tuple) for item in each]
        if func is torch.tensor or not any(map(torch.is_tensor, given + items)):
            return result.detach().cuda().requires_grad_(result.requires_grad)
        # `x.to(self.device)` means "where the model is", while `x.cpu()` means the host.
        return result.cuda() if func is torch.Tensor.to and args[0].is_cuda else result
