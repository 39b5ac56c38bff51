"""Takes over the launches of Triton kernels, for the length of a block."""

import contextlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from badbatch.hooks.redirect import replaced


@dataclass(frozen=True)
class Launch:
    function: Callable[..., Any]  # the kernel, without `triton.jit`
    arguments: dict[str, Any]  # by name
    grid: tuple[int, ...]
    run_as_given: Callable[[], Any]

    @property
    def name(self) -> str:
        return self.function.__name__


def is_possible() -> bool:
    """Returns whether any code has imported Triton."""
    return sys.modules.get("triton") is not None


@contextlib.contextmanager
def handled_by(handler: Callable[[Launch], Any], on_host: bool) -> Iterator[None]:
    """Has `handler` make each launch. With `on_host`, nothing around a launch needs a GPU."""
    if not is_possible():
        yield
        return
    from triton.runtime import autotuner, interpreter, jit

    # Before Triton 3.6, what `TRITON_INTERPRET=1` makes of a kernel has no such method.
    kinds = [x for x in (jit.JITFunction, interpreter.InterpretedFunction) if "run" in vars(x)]
    stand_ins: list[Any] = [(kind, "run", _launching(kind.run, handler)) for kind in kinds]
    if on_host:
        stand_ins.append((autotuner.Autotuner, "run", _tuning_untimed(autotuner.Autotuner.run)))
        stand_ins.append((torch.Tensor, "is_cuda", property(_seems_on_gpu)))
    with replaced(stand_ins):
        yield


def _launching(original: Callable[..., Any], handler: Callable[[Launch], Any]) -> Any:
    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        def run_as_given() -> Any:
            return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)

        if warmup:
            return run_as_given()
        signature = inspect.signature(kernel.fn)
        bound = signature.bind(*args, **{k: kwargs[k] for k in signature.parameters if k in kwargs})
        bound.apply_defaults()
        sizes = grid(dict(bound.arguments)) if callable(grid) else grid
        return handler(Launch(kernel.fn, bound.arguments, tuple(map(int, sizes)), run_as_given))

    return run


def _tuning_untimed(original: Callable[..., Any]) -> Any:
    """Returns an `Autotuner.run` that times nothing.

    A GPU runs every config as it tunes. The smallest and the largest blocks stand for all.
    """

    def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        prune = tuner.prune_configs

        def extremes(given: Any) -> list[Any]:
            configs = sorted(prune(given), key=_block_size)
            return [configs[0], *configs[1:][-1:]]

        def run_once(kernel: Callable[[], None], **_: Any) -> list[float]:
            kernel()
            return [1.0, 1.0, 1.0]

        own = {"cache": {}, "cache_results": False, "do_bench": run_once, "prune_configs": extremes}
        with replaced((tuner, name, value) for name, value in own.items()):
            return original(tuner, *args, **kwargs)

    return run


def _block_size(config: Any) -> int:
    return math.prod(each for each in config.kwargs.values() if type(each) is int)


def _seems_on_gpu(tensor: torch.Tensor) -> bool:
    """Stands in for `is_cuda`, which is true in a module that has imported Triton.

    The code around a kernel asserts `is_cuda`, or else takes a path without the kernel.
    """
    caller = sys._getframe(1).f_globals
    is_wrapper = "triton" in caller and not str(caller.get("__name__")).startswith("torch.")
    return is_wrapper or bool(torch._C.TensorBase.is_cuda.__get__(tensor))  # type: ignore[attr-defined]
