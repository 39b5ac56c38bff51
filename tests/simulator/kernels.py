"""Computes each CUDA operator with its CPU kernel, on the same memory.

Where the CPU kernel refuses a value, the CUDA one asserts: the call returns zeros, and the context
dies at the next wait. This file is installed inside torch, so that a traceback through it looks
like one through torch's own kernels.
"""

import contextlib
import ctypes
import os
import re
import warnings

import torch
from torch import _C

ILLEGAL_ACCESS, ASSERT = 700, 710
CPU, META = torch.device("cpu"), torch.device("meta")

_gpu = ctypes.CDLL("libsimulated_gpu.so")
_gpu.is_dead.restype = _gpu.has_failed.restype = ctypes.c_bool
_library = torch.library.Library("aten", "IMPL")

# These launch no kernel, so PyTorch's own CUDA code for them works as it is.
NO_KERNEL = re.compile(
    r"empty|resize_|set_|_local_scalar_dense|record_stream|is_set_to|view|as_strided$|unfold$"
    r"|_reshape_alias|_pin_memory|is_pinned|_resize_output|_fused_sdp_choice|_efficientzerotensor"
    r"|_nested|_sparse"
)
TAKES_HOST_TENSORS = re.compile(
    r"copy_|_foreach_|index\.|_index_put_impl_|_ctc_loss|(masked_|index_)?fill"
)
# A dimension, and the k of `topk`, are checked on the host.
BAD_VALUE = re.compile(
    r"(?<!Dimension )(?<!index k )out of (range|bounds|DATA)|between 0 and 1|probability tensor"
    r"|invalid multinomial|valid range|elements of source|invalid max index|nonzero value"
    r"|idx < num_embeddings|p_in >="
)
# The condition that each operator's kernel prints. The first pattern that matches its name counts.
CONDITIONS = {
    "index_select": "srcIndex < srcSelectDimSize",
    "nll_loss": "t >= 0 && t < n_classes",
    "binary_cross_entropy": "input_val >= zero && input_val <= one",
    "multinomial": "probability tensor contains either `inf`, `nan` or element < 0",
    "masked_scatter": "totalElements <= srcSize",
    "index_add|index_reduce": "dstIndex < dstAddDimSize",
    "index_copy": 'idx >= 0 && idx < self_dim_size && "index_copy_(): index out of bounds"',
    r"scatter_?\.value": 'idx_dim >= 0 && idx_dim < index_size && "index out of bounds"',
    "gather|scatter": (
        'idx_dim >= 0 && idx_dim < index_size && "scatter gather kernel index out of bounds"'
    ),
    "": '-sizes[i] <= index && index < sizes[i] && "index out of bounds"',
}


def register():
    """Takes over every CUDA operator that has a CPU kernel. torch calls this as it is imported."""
    os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"  # or torch would give some calls to Triton
    if os.environ.get("CUDA_FAKE_DRY") == "1":
        return
    frames = _C._dynamo.eval_frame  # `torch.compile` must not trace these kernels
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(_Kernel.__call__.__code__, skip)
    with _silenced():  # each replaced kernel gives a warning
        for name in ["aten::copy_", *_C._dispatch_get_registrations_for_dispatch_key("CUDA")]:
            if _is_simulated(name):
                _library.m.impl(name, "CUDA", _Kernel(name.removeprefix("aten::")), False)
    # These libraries are the real ones, and would find no device.
    _C._set_cudnn_enabled(False)
    _C._set_sdp_use_flash(False)
    _C._set_sdp_use_mem_efficient(False)
    _C._set_sdp_use_cudnn(False)


def fail(device, error, condition=None):
    """Ends a kernel with `error`. It raises at once only if launches block."""
    lines = (
        f"simulated.cu:1: kernel: block: [0,0,0], thread: [{thread},0,0] "
        f"Assertion `{condition}` failed.\n"
        for thread in range(2 if error == ASSERT else 0)
    )
    _gpu.fail_kernel(device.index, error, "".join(lines).encode())
    raise_if_dead(device)


def raise_if_dead(device):
    if _gpu.is_dead(device.index):
        wait_for(device)


def wait_for(device):
    """The error comes from PyTorch's own check, with its type and its wording."""
    with torch.cuda.device(device):
        _C._cuda_synchronize()


def on_host(tensor):
    """A CPU tensor over the memory of a CUDA tensor."""
    view, storage = torch.empty(0, dtype=tensor.dtype, device=CPU), tensor.untyped_storage()
    if tensor.numel() and not storage.nbytes():  # as FSDP leaves a weight between steps
        fail(tensor.device, ILLEGAL_ACCESS)
    if not (tensor.numel() and storage.nbytes()):
        return view.new_zeros(tensor.shape)
    memory = _C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


class _Kernel:
    def __init__(self, name):
        self.name = name  # "index_select.out"

    def __call__(self, *args, **kwargs):
        base, _, overload = self.name.partition(".")
        operator = getattr(getattr(torch.ops.aten, base), overload or "default")
        with below_every_other_key():
            device = self._device_of([*args, *kwargs.values()])
            raise_if_dead(device)
            if self.name == "copy_":
                return _copy(*args, **kwargs)
            if torch.Tag.dynamic_output_shape in operator.tags and base != "index":
                wait_for(device)  # the host must learn the size of the result
            try:
                with _drawing(device, operator, kwargs.get("generator")):
                    return _run(operator, args, kwargs, device, CPU)
            except (IndexError, RuntimeError) as error:
                if not BAD_VALUE.search(str(error)):
                    raise
            pattern = next(pattern for pattern in CONDITIONS if re.match(pattern, self.name))
            fail(device, ASSERT, CONDITIONS[pattern])
            try:
                return _run(operator, args, kwargs, device, META)
            except (IndexError, RuntimeError):  # the shape of the result cannot be told
                return wait_for(device)

    def _device_of(self, arguments):
        devices = []
        for value in _flat(arguments):
            if isinstance(value, torch.device) and value.type == "cuda":
                index = torch.cuda.current_device() if value.index is None else value.index
                devices.append(torch.device("cuda", index))
            elif isinstance(value, torch.Tensor) and (value.is_cuda or value.ndim):
                devices.append(value.device)
        gpu = next(device for device in devices if device != CPU)
        stray = next((device for device in devices if device != gpu), None)
        if stray and not TAKES_HOST_TENSORS.match(self.name):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{gpu} and {stray}!"
            )
        return gpu


def _copy(target, source, non_blocking=False):
    if source.is_cuda and not target.is_cuda:
        if not non_blocking:
            wait_for(source.device)
        if _gpu.has_failed(source.device.index):  # nothing runs after a kernel that has failed
            return target
    (on_host(target) if target.is_cuda else target).copy_(
        on_host(source) if source.is_cuda else source
    )
    return target


def _run(operator, args, kwargs, device, where):
    """Runs `operator` on the CPU, or on the meta device for results that are only zeros."""
    originals = {}  # of the tensors that the operator is given, since it may return them

    def given(value):
        if isinstance(value, torch.device):
            return where
        if isinstance(value, _C.Generator):
            return None
        if not isinstance(value, torch.Tensor):
            return value
        stand_in = on_host(value) if value.is_cuda else value
        stand_in = stand_in if where == CPU else torch.empty_like(stand_in, device=META)
        originals[id(stand_in)] = stand_in, value
        return stand_in

    def returned(value):
        if not isinstance(value, torch.Tensor):
            return value
        known = originals.get(id(value))
        if known and known[0] is value:
            return known[1]
        return _filled(torch.empty_like(value, device=device), value)

    names = (each.name for each in operator._schema.arguments if each.is_out)
    outs = {name: kwargs[name] for name in names if torch.is_tensor(kwargs.get(name))}
    args, kwargs = _mapped(given, args), {k: _mapped(given, v) for k, v in kwargs.items()}
    for name, out in outs.items():  # the operator may resize these, which a view cannot follow
        kwargs[name] = kwargs[name].clone()
        originals[id(kwargs[name])] = kwargs[name], out
    if operator.overloadpacket.__name__ in ("_softmax", "_log_softmax") and args[-1]:
        args = (args[0].float(), args[1], False)  # only CUDA has `half_to_float`
    pairs = zip(operator._schema.arguments, args, strict=False)
    if any(str(each.type) == "Tensor" and not torch.is_tensor(value) for each, value in pairs):
        operator = operator.overloadpacket  # `x % 4` arrives with a number in a tensor's place
    result = operator(*args, **kwargs)
    for name, out in outs.items():
        _filled(out.resize_(kwargs[name].shape), kwargs[name])
    return _mapped(returned, result)


def _filled(tensor, values):
    view = on_host(tensor)
    view.zero_() if values.is_meta else view.copy_(values)
    return tensor


@contextlib.contextmanager
def _drawing(device, operator, generator):
    """Makes a random operator's draws follow the CUDA generator, and not the CPU's."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        yield
        return
    generator = generator or torch.cuda.default_generators[device.index]
    seed, offset, host_state = (
        generator.initial_seed(),
        generator.get_offset(),
        torch.get_rng_state(),
    )
    generator.set_offset(offset + 4)
    torch.default_generator.manual_seed(hash((seed, offset)) % 2**31)
    try:
        yield
    finally:
        torch.set_rng_state(host_state)


_ABOVE = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU).add(_C.DispatchKey.AutocastCUDA)
for _key in ("TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"):  # badbatch listens there
    _ABOVE = _ABOVE.add(_C._parse_dispatch_key(_key))


@contextlib.contextmanager
def below_every_other_key():
    """A real kernel calls no operator, so no mode or hook may see the ones that stand for it."""
    with (
        _C.DisableTorchFunction(),
        _C._DisableTorchDispatch(),
        _C._DisableFuncTorch(),
        _C._AutoDispatchBelowADInplaceOrView(),
        _C._ExcludeDispatchKeyGuard(_ABOVE),
    ):
        yield


def _is_simulated(name):
    namespace, _, operator = name.partition("::")
    is_generic = operator == "copy_" or operator.startswith("_foreach_")
    has_cpu_kernel = is_generic or _C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
    return namespace == "aten" and has_cpu_kernel and not NO_KERNEL.match(operator)


def _flat(values):
    for value in values:
        yield from _flat(value) if isinstance(value, list | tuple) else [value]


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return type(value)(_mapped(change, each) for each in value)
    return change(value)


@contextlib.contextmanager
def _silenced():
    standard_error = os.dup(2)
    with open(os.devnull, "w") as nowhere, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
