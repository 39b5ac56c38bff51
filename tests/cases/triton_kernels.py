"""The kernels of `custom_kernels`, for real hardware."""

import triton
import triton.language as tl


@triton.jit(debug=True, do_not_specialize=["count"])  # without `debug`, Triton drops the asserts
def check_bins(bins, count):
    places = tl.arange(0, 64)
    values = tl.load(bins + places, places < count, 0)
    tl.device_assert(tl.max(values) < 256, "bin < size")
    tl.device_assert((tl.min(values) >= 0) | (tl.max(values) >= 256), "bin >= 0")


@triton.jit
def store_at(offsets):
    offset = tl.load(offsets + tl.program_id(0))
    tl.store(offsets + offset, offset, offset > 1 << 40)


@triton.jit
def idle(rows):
    tl.load(rows)
