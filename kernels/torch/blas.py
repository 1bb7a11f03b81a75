"""One expert's matmuls through the BLAS library."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

_TILE_ELEMENTS = 1 << 20  # the elements of a weight that are upcast at a time, to stay in the cache
_MAX_TRANSPOSED_ROWS = 192  # up to this load, transposing a result costs less than repacking a weight
ROW_STEP = 8  # BLAS is much slower on the rows that are left over from its register tiles
_MIN_CHUNK_FEATURES = 64  # output features in a thread's chunk of a weight
_NATIVE_CAPABILITIES = {torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"), torch.float16: ("amx_fp16",)}


@functools.cache
def get_matmul_dtype(dtype: torch.dtype, device_type: str) -> torch.dtype:
    """Return the dtype to multiply in. A CPU without instructions for a 16-bit dtype is much faster in fp32."""
    if device_type != "cpu" or dtype not in _NATIVE_CAPABILITIES:
        return dtype
    is_native = any(torch.cpu.get_capabilities().get(name) for name in _NATIVE_CAPABILITIES[dtype])
    return dtype if is_native else torch.float32


class BlasMatmuls:
    """Multiplies in `dtype`, and converts operands and results of another dtype tile by tile."""

    def __init__(self, x: Tensor) -> None:
        self.dtype = get_matmul_dtype(x.dtype, x.device.type)
        self._scratch = x.new_empty(0, dtype=self.dtype)

    def apply_linear(
        self, rows: Tensor, row_ranges: Sequence[slice], weights: Sequence[Tensor], allows_transposed: bool = False
    ) -> Tensor:
        """Multiply each range of `rows` [n, in] by its weight [out, in], transposed. In an overlap, the last wins.

        `allows_transposed` means that a column-major result costs the caller little.
        """
        (out_features, in_features), mean_load = weights[0].shape, len(rows) // len(row_ranges)
        # Each thread of BLAS repacks its second operand. Passing the weight first avoids that, but transposes.
        has_few_rows = mean_load <= (in_features if allows_transposed else min(_MAX_TRANSPOSED_ROWS, in_features // 4))
        is_transposed = has_few_rows and weights[0].stride(1) == 1 and torch.get_num_threads() > 1
        result = rows.new_empty(out_features, len(rows)).T if is_transposed else rows.new_empty(len(rows), out_features)
        multiply = _multiply_weight_first if is_transposed else _multiply_rows_first
        for row_range, weight in zip(row_ranges, weights, strict=True):
            if weight.dtype == self.dtype:
                multiply(rows[row_range], weight, result[row_range])
                continue
            for tile in _split_into_tiles(weight):
                upcast_weight = self._get_scratch_like(weight[tile]).copy_(weight[tile])
                multiply(rows[row_range], upcast_weight, result[row_range, tile])
        return result

    def write_weight_gradient(self, grads: Tensor, rows: Tensor, out: Tensor) -> None:
        """Write a weight's gradient to `out`: the transpose of `grads` [n, out] times `rows` [n, in]."""
        if out.stride(1) != 1:
            grads, rows, out = rows, grads, out.T
        if out.dtype == self.dtype:
            torch.mm(grads.T, rows, out=out)
            return
        for tile in _split_into_tiles(out):
            out[tile] = torch.mm(grads.T[tile], rows, out=self._get_scratch_like(out[tile]))

    def _get_scratch_like(self, matrix: Tensor) -> Tensor:
        """Return scratch memory with the shape and the dimension order of `matrix`."""
        if len(self._scratch) < matrix.numel():
            self._scratch = self._scratch.new_empty(matrix.numel())
        row_count, column_count = matrix.shape
        return self._scratch.as_strided(matrix.shape, (column_count, 1) if matrix.stride(1) == 1 else (1, row_count))


def _multiply_weight_first(rows: Tensor, weight: Tensor, out: Tensor) -> None:
    torch.mm(weight, rows.T, out=out.T)


def _multiply_rows_first(rows: Tensor, weight: Tensor, out: Tensor) -> None:
    block_count, remainder = divmod(len(weight), _MIN_CHUNK_FEATURES)
    chunk_count = 1 if remainder else math.gcd(torch.get_num_threads(), block_count)
    if chunk_count > 1 and weight.stride(1) != 1 and weight.is_cpu and weight.dtype == torch.float32:
        # As a batch, each thread repacks only its own chunk of the weight.
        products = torch.bmm(rows.expand(chunk_count, -1, -1), weight.unflatten(0, (chunk_count, -1)).mT)
        out.unflatten(1, (chunk_count, -1)).copy_(products.transpose(0, 1))
    else:
        torch.mm(rows, weight.T, out=out)


def _split_into_tiles(matrix: Tensor) -> list[slice]:
    tile_rows = max(_TILE_ELEMENTS // matrix.shape[1], 256)
    return [slice(start, start + tile_rows) for start in range(0, len(matrix), tile_rows)]
