"""Device functions that all kernels share.

Triton's interpreter stores bf16 as integers, so products and stores convert it explicitly there.
"""

import triton
import triton.language as tl
from moe_compile.kernels.triton import device_properties
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(device_properties.INTERPRETED)


@triton.jit
def wait_for_previous_launch() -> None:
    """Wait for the previous kernel's results, then let the next one start early (programmatic dependent launch)."""
    if not INTERPRETED:  # noqa: SIM102  The interpreter has no target.
        if tl.target_info.cuda_capability_geq(9):
            gdc_wait()
            gdc_launch_dependents()


@triton.jit
def accumulate_dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, accumulator, input_precision=PRECISION)


@triton.jit
def round_to(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round fp32 `values` to the nearest value of DTYPE."""
    if INTERPRETED and tl.bfloat16 == DTYPE and values.dtype != DTYPE:  # the interpreter's cast truncates
        bits = values.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)).to(tl.float32, bitcast=True)
        values = tl.where(values == values, rounded, values)
    return values.to(DTYPE)


@triton.jit
def round_preactivation(values: tl.tensor, DTYPE: tl.constexpr, SPANS_THRESHOLD: tl.constexpr) -> tl.tensor:
    """Round fp32 pre-activations to the nearest value of DTYPE on the same side of every threshold.

    A saved value that rounding moved onto or across a clamp's limit would give the wrong gradient mask.
    """
    rounded = round_to(values, DTYPE)
    if SPANS_THRESHOLD is not None and DTYPE.primitive_bitwidth == 16:
        ULP: tl.constexpr = 1 << (23 - DTYPE.fp_mantissa_width)  # one ulp of DTYPE, in fp32's bit pattern
        nearest = rounded.to(tl.float32)
        bits = nearest.to(tl.int32, bitcast=True) + tl.where(tl.abs(values) > tl.abs(nearest), ULP, -ULP)
        needs_adjustment = SPANS_THRESHOLD(values, nearest) & (values != nearest)
        rounded = tl.where(needs_adjustment, bits.to(tl.float32, bitcast=True), nearest).to(DTYPE)
    return rounded


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, round_to(values, pointers.dtype.element_ty), mask=mask)


@triton.jit
def is_in_bounds(indices: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return the mask `indices < SIZE`, which the compiler removes if BLOCK divides SIZE."""
    return (indices < SIZE) | (tl.constexpr(SIZE) % BLOCK == 0)


# Generated activations call the functions below. They avoid libdevice, which Triton's interpreter lacks.
@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Compute the sigmoid within a few ulp, without the range checks that `tl.exp` and a division compile to."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def silu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Reuse the forward's sigmoid. torch's decomposition computes a second one, with a division."""
    sigmoid_x = sigmoid(x)
    return grad * sigmoid_x * (1 + x * (1 - sigmoid_x))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return tl.where(tl.abs(x) < 0.25, series, tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    x_plus_one = 1 + x
    corrected = tl.where(x_plus_one == 1, x, tl.log(x_plus_one) * (x / (x_plus_one - 1)))
    return tl.where(x == float("inf"), x, corrected)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    decay = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, decay, -decay) / (decay + 2)


@triton.jit
def trunc(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@triton.jit
def is_odd(x: tl.tensor) -> tl.tensor:
    return x - 2 * tl.floor(x / 2) == 1


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    floor = tl.floor(x)
    return tl.where((x - floor > 0.5) | ((x - floor == 0.5) & is_odd(floor)), floor + 1, floor)


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    magnitude = tl.exp2(y * tl.log2(tl.abs(x)))
    signed = tl.where((x < 0) & is_odd(y), -magnitude, magnitude)
    result = tl.where((x < 0) & (x > float("-inf")) & (tl.floor(y) != y), float("nan"), signed)
    return tl.where((y == 0) | (x == 1), 1.0, result)
