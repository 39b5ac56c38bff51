"""What the errors of a device mean."""

import pytest

from badbatch.cuda import error_texts


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("CUDA error: device-side assert triggered", "device_assert"),
        ("CUDA error: an illegal memory access was encountered", "illegal_memory_access"),
        ("CUDA error: invalid argument", "launch_limit"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`", "out_of_memory"),
        ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", "cuda_error"),
        ("index out of range in self", None),
    ],
)
def test_error_kinds(message, kind):
    assert error_texts.kind_of(message) == kind


@pytest.mark.parametrize(
    "message",
    [
        "Expected all tensors to be on the same device, but got index is on cpu, different from",
        "Input type (torch.FloatTensor) and weight type (torch.cuda.HalfTensor) should be the same",
        "indices should be either on cpu or on the same device as the indexed tensor (cpu)",
        "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy the tensor",
        "Expected a 'cuda' device type for generator but found 'cpu'",
        "Input and parameter tensors are not at the same device, found input tensor at cpu and",
        "Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)",
    ],
)
def test_a_tensor_on_the_wrong_device_is_known_by_its_message(message):
    assert error_texts.mixes_devices(message) and not error_texts.kind_of(message)
