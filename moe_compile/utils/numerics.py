"""Relative error and tolerances, shared by `testing`, the benchmarks and export verification."""

from __future__ import annotations

import math

import torch
from torch import Tensor

# The maximum relative error of a tensor that is attributed to rounding.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 8e-3, torch.bfloat16: 5e-2}
# The same for a full model in onnxruntime, where every operator rounds differently from torch's.
ONNX_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2}


def compute_relative_error(
    actual: Tensor, expected: Tensor, *, min_rms: float = 0, equal_nonfinite: bool = False
) -> float:
    """Return |actual - expected| / |expected|, or for a dtype that is not floating-point the fraction that differs.

    `min_rms` is a lower bound on the root mean square of `expected`. The error is infinite if the shapes differ, or if
    an element is not finite; with `equal_nonfinite`, an element that is finite in neither tensor is ignored.
    """
    if actual.shape != expected.shape:
        return math.inf
    is_finite = expected.isfinite()
    if (actual.isfinite() != is_finite).any() or not (equal_nonfinite or is_finite.all()):
        return math.inf
    if not expected.is_floating_point():
        return int((actual != expected).sum()) / max(expected.numel(), 1)
    expected = to_finite_float64(expected)
    scale = max(float(expected.norm()), min_rms * expected.numel() ** 0.5, 1e-300)
    return float(to_finite_float64(actual).sub_(expected).norm()) / scale


def compute_row_errors(actual: Tensor, expected: Tensor, min_rms: float = 0) -> Tensor:
    """Return the relative error of each row of a matrix, ignoring elements that are not finite.

    A row much smaller than the median nonzero row is measured against half that median.
    """
    actual, expected = to_finite_float64(actual), to_finite_float64(expected)
    norms = expected.norm(dim=1)
    if not norms.any():
        return norms
    min_norm = max(0.5 * float(norms[norms > 0].median()), min_rms * expected.shape[1] ** 0.5)
    return (actual - expected).norm(dim=1) / norms.clamp(min=min_norm)


def to_finite_float64(tensor: Tensor) -> Tensor:
    """Return a copy in float64, with zeros in place of NaN and infinity. It stays on a CUDA device."""
    tensor = tensor.detach() if tensor.is_cuda else tensor.detach().cpu()
    return tensor.to(torch.float64, copy=True).nan_to_num_(0, 0, 0)
