"""A dispatch mode that shows every operator of a replay to Python."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from badbatch.hooks import internals, operators
from badbatch.hooks.operators import Call

# TorchScript calls these on its constants. A mode is given those as numbers, which they refuse.
_READ_CONSTANTS = frozenset(
    {torch.ops.aten.equal.default, torch.ops.aten._local_scalar_dense.default}
)


class Observer(TorchDispatchMode):
    """Has `observe` run every operator, higher-order ones too."""

    supports_higher_order_operators = True

    def __init__(self, lets_compile: bool = False) -> None:
        """Without `lets_compile`, `torch.compile` runs its function eagerly under this mode."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._lets_compile = lets_compile
        internals.hide_from_compiler(Observer.__torch_dispatch__)
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
            _register_with_higher_order_operators(type(self))
        if not hasattr(TorchDispatchMode, "ignore_compile_internals"):
            _let_cond_branch_in_python()

    def observe(self, call: Call) -> Any:
        raise NotImplementedError

    def ignore_compile_internals(self) -> bool:  # type: ignore[override]
        return self._lets_compile

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Has torch hide this mode from the compiler only where we cannot. Its way is slow."""
        return not internals.can_hide_from_compiler()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READ_CONSTANTS and not all(map(torch.is_tensor, args)):
            return func(*(x if torch.is_tensor(x) else torch.from_numpy(np.array(x)) for x in args))
        if not (torch.is_inference_mode_enabled() and _is_composite(func, args)):
            return self.observe(Call(func, args, kwargs))
        # Autograd, which takes a composite apart, is off. Run whole from here, `cross_entropy_loss`
        # would hide its `nll_loss_forward` from us and from the guard.
        with self, operators.intercepting_again():
            return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def unobserved() -> AbstractContextManager[Any]:
    """Hides our own tensor operations from every `Observer`."""
    return torch._C._DisableTorchDispatch()


def _register_with_higher_order_operators(kind: type[Observer]) -> None:
    """Registers the mode with each such operator. In older releases, they refuse any other."""

    def dispatch(operator: Any, mode: Observer, /, *args: Any, **kwargs: Any) -> Any:
        return mode.__torch_dispatch__(operator, (), args, kwargs)

    for operator in torch._ops._higher_order_ops.values():
        operator.python_key_table[kind] = functools.partial(dispatch, operator)


@functools.cache
def _let_cond_branch_in_python() -> None:
    """Makes `cond` a plain `if`. Under a mode, older releases give it a wrong backward."""
    kind: Any = type(torch._ops._higher_order_ops["cond"])
    own = kind.__call__

    def call(operator: Any, pred: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
        if any(isinstance(mode, Observer) for mode in _get_current_dispatch_mode_stack()):
            return (if_true if pred else if_false)(*operands)
        return own(operator, pred, if_true, if_false, operands)

    kind.__call__ = call


def _is_composite(operator: Any, args: tuple[Any, ...]) -> bool:
    """Returns whether this call does nothing but call other operators."""
    name = operator.name()
    if not (isinstance(operator, internals.Operator) and torch._C._dispatch_has_kernel(name)):
        return False
    keys = ("CompositeImplicitAutograd", "CPU", "CUDA")
    has_kernel = [torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys]
    tensors = (each for each in args if isinstance(each, torch.Tensor))
    return has_kernel == [True, False, False] and all(map(internals.has_values, tensors))
