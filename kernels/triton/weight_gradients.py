"""The gradients of the experts' weights and biases: reductions over each expert's slots, zero for an empty expert."""

from __future__ import annotations

import torch

import triton
import triton.language as tl
from moe_compile.kernels.integer_math import divide_up
from moe_compile.kernels.triton.dispatch import DispatchTables
from moe_compile.kernels.triton.helpers import accumulate_dot, is_in_bounds, store_rounded, wait_for_previous_launch
from moe_compile.kernels.triton.heuristics import Tile, choose_splits
from moe_compile.kernels.triton.operands import LayerCall, MatrixLayout, Operand, RowMatrix


@triton.jit
def _weight_gradient_kernel(
    slot_rows: tl.tensor, token_rows: tl.tensor, out: tl.tensor, expert_ranges: tl.tensor, slot_tokens: tl.tensor,
    slot_weights: tl.tensor, SLOT_STRIDE: tl.constexpr, OUT_LAYOUT: tl.constexpr, TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (E · tiles, split_count), and `out` has one matrix for each expert and split."""
    BLOCK_M: tl.constexpr = TILE.block_m
    BLOCK_N: tl.constexpr = TILE.block_n
    ROW_TILES: tl.constexpr = (OUT_LAYOUT.out_features + BLOCK_M - 1) // BLOCK_M
    COLUMN_TILES: tl.constexpr = (OUT_LAYOUT.in_features + BLOCK_N - 1) // BLOCK_N
    expert, tile = tl.program_id(0) // (ROW_TILES * COLUMN_TILES), tl.program_id(0) % (ROW_TILES * COLUMN_TILES)
    split, split_count = tl.program_id(1), tl.num_programs(1)
    rows = tile // COLUMN_TILES * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tile % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)
    row_mask = is_in_bounds(rows, OUT_LAYOUT.out_features, BLOCK_M)
    column_mask = is_in_bounds(columns, OUT_LAYOUT.in_features, BLOCK_N)

    wait_for_previous_launch()
    first_slot, end_slot = tl.load(expert_ranges + 2 * expert), tl.load(expert_ranges + 2 * expert + 1)
    chunk_size = tl.cdiv(end_slot - first_slot, split_count * TILE.block_k) * TILE.block_k
    first_slot += split * chunk_size
    end_slot = first_slot + tl.minimum(chunk_size, end_slot - first_slot)

    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(first_slot, end_slot, TILE.block_k):
        slots = start + tl.arange(0, TILE.block_k)
        slot_mask = slots < end_slot
        tokens = tl.load(slot_tokens + slots, mask=slot_mask, other=0)
        left_pointers = slot_rows + slots.to(tl.int64)[None, :] * SLOT_STRIDE + rows[:, None]
        left = tl.load(left_pointers, mask=slot_mask[None, :] & row_mask[:, None], other=0.0)
        right_pointers = token_rows + tokens.to(tl.int64)[:, None] * OUT_LAYOUT.in_features + columns[None, :]
        right = tl.load(right_pointers, mask=slot_mask[:, None] & column_mask[None, :], other=0.0)
        if slot_weights is not None:
            scale = tl.load(slot_weights + slots, mask=slot_mask, other=0.0)
            if left.dtype == tl.float16:  # the original code's order, which keeps the products in range
                right = (right.to(tl.float32) * scale[:, None]).to(right.dtype)
            else:  # the MMA instruction reads only this operand from registers
                left = (left.to(tl.float32) * scale[None, :]).to(left.dtype)
        accumulator = accumulate_dot(left, right, accumulator, PRECISION)

    out += (expert.to(tl.int64) * split_count + split) * OUT_LAYOUT.expert_stride
    out += rows.to(tl.int64)[:, None] * OUT_LAYOUT.out_stride + columns.to(tl.int64)[None, :] * OUT_LAYOUT.in_stride
    store_rounded(out, accumulator, row_mask[:, None] & column_mask[None, :])


@triton.jit(do_not_specialize=["split_count"])
def _sum_splits_kernel(
    partials: tl.tensor, out: tl.tensor, split_count: tl.tensor, OUT_LAYOUT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The grid is (blocks of a matrix, E), and `partials` is contiguous."""
    SIZE: tl.constexpr = OUT_LAYOUT.out_features * OUT_LAYOUT.in_features
    wait_for_previous_launch()
    expert, indices = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    accumulator = tl.zeros((BLOCK,), tl.float32)
    for split in range(split_count):
        accumulator += tl.load(partials + (expert * split_count + split) * SIZE + indices, mask=indices < SIZE)
    rows, columns = (indices // OUT_LAYOUT.in_features).to(tl.int64), (indices % OUT_LAYOUT.in_features).to(tl.int64)
    pointers = out + expert * OUT_LAYOUT.expert_stride + rows * OUT_LAYOUT.out_stride + columns * OUT_LAYOUT.in_stride
    store_rounded(pointers, accumulator, indices < SIZE)


def plan_weight_gradient(
    call: LayerCall, dispatch: DispatchTables, slot_rows: RowMatrix, token_rows: RowMatrix,
    out: Operand, weighted: bool, tile: Tile,
) -> None:  # fmt: skip
    """Compute out[e] = Σ slot_rows[slot] ⊗ token_rows[token] over e's slots, times `slot_weights` if `weighted`."""
    launches, E, M, N = call.launches, call.spec.experts.num_experts, slot_rows.column_count, token_rows.column_count
    program_count = E * divide_up(M, tile.block_m) * divide_up(N, tile.block_n)
    split_count = choose_splits(launches.gpu, program_count, call.slot_count // E, tile.block_k)
    partials = out
    if split_count > 1:
        layout = MatrixLayout(M, N, N, 1, 0, M * N)
        partials = Operand(launches.allocate(torch.float32, E, split_count, M, N), layout)
    # Triton divides the stages between the load of the token ids and the dependent load of their rows.
    stages = tile.stages if launches.gpu.arch == "gfx942" else 2 * tile.stages - 1
    launches.add(
        _weight_gradient_kernel, (program_count, split_count), slot_rows.buffer, token_rows.buffer, partials.source,
        dispatch.expert_ranges, dispatch.slot_tokens, dispatch.slot_weights if weighted else None, slot_rows.stride,
        partials.layout, tile, call.precision, warps=tile.warps, stages=stages,
    )  # fmt: skip
    if split_count > 1:
        grid = (divide_up(M * N, 1024), E)
        launches.add(_sum_splits_kernel, grid, partials.source, out.source, split_count, out.layout, 1024)
        launches.release(partials.source)


@triton.jit
def _bias_gradient_kernel(
    source: tl.tensor, out: tl.tensor, expert_ranges: tl.tensor, slot_tokens: tl.tensor, slot_weights: tl.tensor,
    ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr, OUT_LAYOUT: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_launch()
    expert = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    column_mask = is_in_bounds(columns, OUT_LAYOUT.out_features, BLOCK_N)
    end_slot = tl.load(expert_ranges + 2 * expert + 1)
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(tl.load(expert_ranges + 2 * expert), end_slot, BLOCK_M):
        slots = start + tl.arange(0, BLOCK_M)
        slot_mask = slots < end_slot
        rows = slots if slot_tokens is None else tl.load(slot_tokens + slots, mask=slot_mask, other=0)
        pointers = source + rows.to(tl.int64)[:, None] * ROW_STRIDE + columns[None, :] * COLUMN_STRIDE
        values = tl.load(pointers, mask=slot_mask[:, None] & column_mask[None, :], other=0.0).to(tl.float32)
        if slot_weights is not None:
            values *= tl.load(slot_weights + slots, mask=slot_mask, other=0.0)[:, None]
        accumulator += values
    out += expert.to(tl.int64) * OUT_LAYOUT.expert_stride + columns.to(tl.int64) * OUT_LAYOUT.out_stride
    store_rounded(out, tl.sum(accumulator, 0), column_mask)


def plan_bias_gradient(
    call: LayerCall, dispatch: DispatchTables, source: RowMatrix, column_stride: int, out: Operand,
    by_token: bool, weighted: bool,
) -> None:  # fmt: skip
    """Compute out[e] = Σ source[row, ::column_stride] over e's slots, times `slot_weights` if `weighted`.

    `row` is the slot's token if `by_token`, and otherwise the slot.
    """
    block_m = block_n = 64
    call.launches.add(
        _bias_gradient_kernel, (call.spec.experts.num_experts, divide_up(out.layout.out_features, block_n)),
        source.buffer, out.source, dispatch.expert_ranges, dispatch.slot_tokens if by_token else None,
        dispatch.slot_weights if weighted else None, source.stride, column_stride, out.layout, block_m, block_n,
    )  # fmt: skip
