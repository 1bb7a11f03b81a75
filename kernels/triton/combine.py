"""Reductions from slots to tokens. One program computes each sum in a fixed order, so results are deterministic."""

from __future__ import annotations

import triton
import triton.language as tl
from moe_compile.kernels.integer_math import divide_up
from moe_compile.kernels.triton.dispatch import DispatchTables, load_expert_ids
from moe_compile.kernels.triton.helpers import is_in_bounds, store_rounded, wait_for_previous_launch
from moe_compile.kernels.triton.heuristics import next_power_of_two
from moe_compile.kernels.triton.launch import BufferRef
from moe_compile.kernels.triton.operands import LayerCall, Operand, RowMatrix, load_bias, select_expert


@triton.jit
def _combine_kernel(
    slot_rows: tl.tensor, out: tl.tensor, topk_slots: tl.tensor, topk_weights: tl.tensor,
    TOP_K: tl.constexpr, N: tl.constexpr, BLOCK_TOP_K: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_launch()
    COLUMN_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    token = (tl.program_id(0) // COLUMN_TILES).to(tl.int64)
    columns = tl.program_id(0) % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)
    accumulator = tl.zeros((BLOCK_N,), tl.float32)
    for start in range(0, TOP_K, BLOCK_TOP_K):
        topk_indices = start + tl.arange(0, BLOCK_TOP_K)
        assignments = token * TOP_K + topk_indices
        slots = tl.load(topk_slots + assignments, mask=topk_indices < TOP_K, other=-1).to(tl.int64)
        mask = (slots >= 0)[:, None] & is_in_bounds(columns, N, BLOCK_N)[None, :]
        values = tl.load(slot_rows + slots[:, None] * N + columns[None, :], mask=mask, other=0.0).to(tl.float32)
        if topk_weights is not None:
            values *= tl.load(topk_weights + assignments, mask=slots >= 0, other=0.0).to(tl.float32)[:, None]
        accumulator += tl.sum(values, 0)
    store_rounded(out + token * N + columns, accumulator, is_in_bounds(columns, N, BLOCK_N))


def plan_combine(
    call: LayerCall, dispatch: DispatchTables, slot_rows: RowMatrix, out: BufferRef, weighted: bool
) -> None:
    """Sum each token's `slot_rows` [slots, N] into `out` [T, N], scaled by `topk_weights` if `weighted`."""
    block_n = min(next_power_of_two(slot_rows.column_count), 1024)
    call.launches.add(
        _combine_kernel, (call.token_count * divide_up(slot_rows.column_count, block_n),), slot_rows.buffer, out,
        dispatch.topk_slots, call.topk_weights if weighted else None, call.top_k, slot_rows.column_count,
        min(next_power_of_two(call.top_k), 8), block_n, warps=max(1, block_n // 256),
    )  # fmt: skip


@triton.jit(do_not_specialize=["assignment_count"])
def _topk_weights_gradient_kernel(
    out: tl.tensor, topk_ids: tl.tensor, topk_slots: tl.tensor, assignment_count: tl.tensor, partials: tl.tensor,
    PARTIAL_COUNT: tl.constexpr, token_rows: tl.tensor, slot_rows: tl.tensor, bias: tl.tensor, BIAS: tl.constexpr,
    E: tl.constexpr, TOP_K: tl.constexpr, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_launch()
    assignments = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    slots = tl.load(topk_slots + assignments, mask=assignments < assignment_count, other=-1).to(tl.int64)[:, None]
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, PARTIAL_COUNT, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)[None, :]
        if partials is not None:
            accumulator += tl.load(
                partials + slots * PARTIAL_COUNT + columns, mask=(slots >= 0) & (columns < PARTIAL_COUNT), other=0.0
            )
    if token_rows is not None:
        tokens = (assignments // TOP_K).to(tl.int64)[:, None]
        if BIAS is not None:
            experts = tl.maximum(load_expert_ids(topk_ids, assignments, assignments < assignment_count, E), 0)
            biases = select_expert(bias, BIAS, experts, token_rows.dtype.element_ty)[:, None]
        for start in range(0, N, BLOCK_N):
            columns = start + tl.arange(0, BLOCK_N)[None, :]
            mask = (slots >= 0) & is_in_bounds(columns, N, BLOCK_N)
            if BIAS is None:
                values = tl.load(slot_rows + slots * N + columns, mask=mask, other=0.0).to(tl.float32)
            else:
                values = tl.where(mask, load_bias(biases, BIAS, columns), 0.0)
            accumulator += values * tl.load(token_rows + tokens * N + columns, mask=mask, other=0.0).to(tl.float32)
    store_rounded(out + assignments, tl.sum(accumulator, 1), assignments < assignment_count)


def plan_topk_weights_gradient(
    call: LayerCall, dispatch: DispatchTables, out: BufferRef, partials: RowMatrix | None,
    token_rows: RowMatrix | None, slot_rows: RowMatrix | None, bias: Operand,
) -> None:  # fmt: skip
    """Compute the gradient of `topk_weights` into `out` [T, k].

    Each element is the sum of its slot's `partials`, plus the dot product of its row of `token_rows` with its expert's
    `bias` or, without a bias, with its row of `slot_rows`.
    """
    assignment_count = call.assignment_count
    partial_count = 0 if partials is None else partials.column_count
    N = 0 if token_rows is None else token_rows.column_count
    block_n = min(next_power_of_two(max(partial_count, N)), 256)
    block_m = min(2048 // block_n, 256)
    call.launches.add(
        _topk_weights_gradient_kernel, (divide_up(assignment_count, block_m),), out, call.topk_ids, dispatch.topk_slots,
        assignment_count, partials and partials.buffer, partial_count, token_rows and token_rows.buffer,
        slot_rows and slot_rows.buffer, *bias, call.spec.experts.num_experts, call.top_k, N, block_m, block_n,
    )  # fmt: skip
