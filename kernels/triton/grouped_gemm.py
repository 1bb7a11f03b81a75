"""The grouped GEMM main loop, and three kernels that add an epilogue. A program computes one tile of one block."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from moe_compile.kernels.integer_math import divide_up
from moe_compile.kernels.triton.dispatch import DispatchTables, load_block
from moe_compile.kernels.triton.helpers import (
    accumulate_dot,
    is_in_bounds,
    round_preactivation,
    store_rounded,
    wait_for_previous_launch,
)
from moe_compile.kernels.triton.heuristics import Tile, choose_subtile_n
from moe_compile.kernels.triton.operands import (
    LayerCall,
    Operand,
    RowMatrix,
    add_bias,
    flatten_pair,
    load_weight_tile,
    select_expert,
)


class HiddenGradients(NamedTuple):
    """The per-slot outputs of the activation's backward. An output that is None is not computed."""

    preactivations: RowMatrix | None  # their gradient, with columns in the order of the up weights' rows
    # The down projection's input, times the routing weight unless `score_first` or `requires_scaled_output`.
    hidden: RowMatrix | None
    partials: RowMatrix | None  # the routing weight's gradient without its bias term, summed per column tile

    def get_buffers(self) -> list[object]:
        return [matrix and matrix.buffer for matrix in self]


@triton.jit
def _locate_program(
    blocks: tl.tensor, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return (is_active, expert, first_slot, slots [BLOCK_M], row_mask, n_start) for this program.

    GROUP_M blocks traverse the column tiles together.
    """
    GROUP_PROGRAMS: tl.constexpr = GROUP_M * ((N + BLOCK_N - 1) // BLOCK_N)
    group, index_in_group = tl.program_id(0) // GROUP_PROGRAMS, tl.program_id(0) % GROUP_PROGRAMS
    wait_for_previous_launch()
    expert, first_slot, end_slot = load_block(blocks, group * GROUP_M + index_in_group % GROUP_M)
    rows = tl.arange(0, BLOCK_M)
    is_active, slots, row_mask = first_slot < end_slot, first_slot + rows, rows < end_slot - first_slot
    return is_active, expert, first_slot, slots, row_mask, index_in_group // GROUP_M * BLOCK_N


@triton.jit
def multiply_tile(
    accumulator: tl.tensor, inputs: tl.tensor, STRIDE: tl.constexpr, first_slot: tl.tensor, rows: tl.tensor,
    row_mask: tl.tensor, weight: tl.tensor, LAYOUT: tl.constexpr, second_weight: tl.tensor, SECOND_LAYOUT: tl.constexpr,
    expert: tl.tensor, n_start: tl.tensor, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return accumulator + inputs[rows] · weight[expert], and the same for `second_weight`, with shared input loads.

    If STRIDE is None, `inputs` is a TMA descriptor, which is read from row `first_slot`. Rows outside `row_mask` then
    contain undefined values, which affect no other row.
    """
    BLOCK_N: tl.constexpr = accumulator.shape[1]
    base = select_expert(weight, LAYOUT, expert, DTYPE)
    second_accumulator = accumulator
    if SECOND_LAYOUT is not None:
        second_base = select_expert(second_weight, SECOND_LAYOUT, expert, DTYPE)
    for k_start in range(0, LAYOUT.in_features, BLOCK_K):
        if STRIDE is None:
            input_tile = inputs.load([first_slot, k_start])
        else:
            k_offsets = tl.arange(0, BLOCK_K)[None, :]
            pointers = inputs + rows.to(tl.int64)[:, None] * STRIDE + k_offsets + k_start
            mask = row_mask[:, None] & is_in_bounds(k_start + k_offsets, LAYOUT.in_features, BLOCK_K)
            input_tile = tl.load(pointers, mask=mask, other=0.0)
        weight_tile = load_weight_tile(base, LAYOUT, expert, k_start, n_start, BLOCK_K, BLOCK_N)
        if SECOND_LAYOUT is not None:
            second_tile = load_weight_tile(second_base, SECOND_LAYOUT, expert, k_start, n_start, BLOCK_K, BLOCK_N)
        accumulator = accumulate_dot(input_tile, weight_tile, accumulator, PRECISION)
        if SECOND_LAYOUT is not None:
            second_accumulator = accumulate_dot(input_tile, second_tile, second_accumulator, PRECISION)
    return accumulator, second_accumulator


@triton.jit
def _select_subtile(tile: tl.tensor, index: tl.tensor, SUBTILE_N: tl.constexpr) -> tl.tensor:
    """Return columns index · SUBTILE_N to (index + 1) · SUBTILE_N of `tile`, for a run-time `index`.

    An activation over the entire tile would spill registers. So would an unrolled loop, whose iterations ptxas
    interleaves.
    """
    HALF: tl.constexpr = tile.shape[1].value // 2
    if HALF < SUBTILE_N:
        subtile = tile
    else:
        left, right = tl.split(tile.reshape(tile.shape[0], 2, HALF).permute(0, 2, 1))
        is_left = index & (HALF // SUBTILE_N) == 0
        subtile = tl.where(is_left, _select_subtile(left, index, SUBTILE_N), _select_subtile(right, index, SUBTILE_N))
    return subtile


@triton.jit
def _up_kernel(
    x: tl.tensor, hidden: tl.tensor, saved: tl.tensor, blocks: tl.tensor, slot_tokens: tl.tensor,
    preactivation_scales: tl.tensor, hidden_scales: tl.tensor,
    weight: tl.tensor, LAYOUT: tl.constexpr, second_weight: tl.tensor, SECOND_LAYOUT: tl.constexpr,
    bias_a: tl.tensor, BIAS_A: tl.constexpr, bias_b: tl.tensor, BIAS_B: tl.constexpr,
    ACTIVATION: tl.constexpr, SPANS_THRESHOLD: tl.constexpr, I: tl.constexpr, ARITY: tl.constexpr,
    TILE: tl.constexpr, SUBTILE_N: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = x.dtype.element_ty
    BLOCK_M: tl.constexpr = TILE.block_m
    BLOCK_N: tl.constexpr = TILE.block_n // ARITY
    INTERLEAVE: tl.constexpr = LAYOUT.out_features // I  # 2 where gate and up are interleaved
    is_active, expert, first_slot, slots, row_mask, n_start = _locate_program(blocks, I, BLOCK_M, BLOCK_N, TILE.group)
    if is_active:
        accumulator, second_accumulator = multiply_tile(
            tl.zeros((BLOCK_M, INTERLEAVE * BLOCK_N), tl.float32), x, LAYOUT.in_features, first_slot,
            tl.load(slot_tokens + slots, mask=row_mask, other=0), row_mask,
            weight, LAYOUT, second_weight, SECOND_LAYOUT, expert, INTERLEAVE * n_start, TILE.block_k, DTYPE, PRECISION,
        )  # fmt: skip
        rows = slots.to(tl.int64)[:, None]
        if preactivation_scales is not None:
            scale = tl.load(preactivation_scales + slots, mask=row_mask, other=0.0).to(tl.float32)[:, None]
        for index in range(BLOCK_N // SUBTILE_N):
            if INTERLEAVE == 2:
                a, b = tl.split(_select_subtile(accumulator, index, 2 * SUBTILE_N).reshape(BLOCK_M, SUBTILE_N, 2))
            else:
                a = _select_subtile(accumulator, index, SUBTILE_N)
                b = _select_subtile(second_accumulator, index, SUBTILE_N)
            columns = n_start + index * SUBTILE_N + tl.arange(0, SUBTILE_N)[None, :]
            mask = row_mask[:, None] & is_in_bounds(columns, I, BLOCK_N)
            if preactivation_scales is not None:
                a, b = a * scale, b * scale
            a = add_bias(a, bias_a, BIAS_A, expert, columns, DTYPE)
            b = add_bias(b, bias_b, BIAS_B, expert, columns, DTYPE)
            if saved is not None:
                tl.store(saved + rows * (ARITY * I) + columns, round_preactivation(a, DTYPE, SPANS_THRESHOLD), mask)
                if ARITY == 2:
                    tl.store(
                        saved + rows * (ARITY * I) + I + columns, round_preactivation(b, DTYPE, SPANS_THRESHOLD), mask
                    )
            values = ACTIVATION(a, b)
            if hidden_scales is not None:
                values *= tl.load(hidden_scales + slots, mask=row_mask, other=0.0)[:, None]
            store_rounded(hidden + rows * I + columns, values, mask)


def plan_up(call: LayerCall, dispatch: DispatchTables, hidden: RowMatrix, saved: RowMatrix | None, tile: Tile) -> None:
    """Gather each slot's token, and write the activation of its up projections to `hidden`."""
    spec, experts = call.spec, call.spec.experts
    I, arity = experts.intermediate_size, len(experts.ups)
    weights = [call.get_operand(view) for view in spec.up_weights]
    has_simple_epilogue = not (spec.activation.is_long or experts.score_first or any(up.bias for up in experts.ups))
    subtile_n = choose_subtile_n(tile, tile.block_n // arity, 32 if has_simple_epilogue else 16)
    call.launches.add(
        _up_kernel, _get_grid(dispatch, I, tile.block_n // arity), call.x.buffer, hidden.buffer, saved and saved.buffer,
        dispatch.blocks, dispatch.slot_tokens, *call.get_up_scales(dispatch.slot_weights),
        *flatten_pair(_use_tma_if_enabled(call, weights, tile, tile.block_n // len(weights))),
        *flatten_pair([call.get_operand(up.bias) for up in experts.ups]),
        spec.activation.forward, spec.activation.spans_threshold, I, arity, tile, subtile_n, call.precision,
        warps=tile.warps, stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _down_kernel(
    inputs: tl.tensor, second_inputs: tl.tensor, STRIDE: tl.constexpr, out: tl.tensor, blocks: tl.tensor,
    weight: tl.tensor, LAYOUT: tl.constexpr, second_weight: tl.tensor, SECOND_LAYOUT: tl.constexpr,
    bias: tl.tensor, BIAS: tl.constexpr, TILE: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = out.dtype.element_ty
    BLOCK_M: tl.constexpr = TILE.block_m
    BLOCK_N: tl.constexpr = TILE.block_n
    is_active, expert, first_slot, slots, row_mask, n_start = _locate_program(
        blocks, LAYOUT.out_features, BLOCK_M, BLOCK_N, TILE.group
    )
    if is_active:
        accumulator = multiply_tile(
            tl.zeros((BLOCK_M, BLOCK_N), tl.float32), inputs, STRIDE, first_slot, slots, row_mask,
            weight, LAYOUT, None, None, expert, n_start, TILE.block_k, DTYPE, PRECISION,
        )[0]  # fmt: skip
        if SECOND_LAYOUT is not None:
            accumulator = multiply_tile(
                accumulator, second_inputs, STRIDE, first_slot, slots, row_mask,
                second_weight, SECOND_LAYOUT, None, None, expert, n_start, TILE.block_k, DTYPE, PRECISION,
            )[0]  # fmt: skip
        columns = n_start + tl.arange(0, BLOCK_N)[None, :]
        accumulator = add_bias(accumulator, bias, BIAS, expert, columns, DTYPE)
        mask = row_mask[:, None] & is_in_bounds(columns, LAYOUT.out_features, BLOCK_N)
        store_rounded(out + slots.to(tl.int64)[:, None] * LAYOUT.out_features + columns, accumulator, mask)


def plan_down(
    call: LayerCall, dispatch: DispatchTables, inputs: RowMatrix, weights: list[Operand],
    bias: Operand, out: RowMatrix, tile: Tile,
) -> None:  # fmt: skip
    """Compute out = inputs · weight + bias for each slot. Two `weights` each take half of the columns of `inputs`."""
    slices = inputs.split_columns(len(weights))
    use_tma = tile.tma and all(matrix.is_tma_addressable for matrix in slices)
    sources = [matrix.describe_tiles(tile) if use_tma else matrix.buffer for matrix in slices]
    call.launches.add(
        _down_kernel, _get_grid(dispatch, out.column_count, tile.block_n), *(*sources, None)[:2],
        None if use_tma else inputs.stride, out.buffer, dispatch.blocks,
        *flatten_pair(_use_tma_if_enabled(call, weights, tile, tile.block_n)), *bias, tile, call.precision,
        warps=tile.warps, stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _load_saved(
    saved: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, n_start: tl.tensor,
    I: tl.constexpr, ARITY: tl.constexpr, SUBTILE_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    columns = n_start + tl.arange(0, SUBTILE_N)[None, :]
    pointers, mask = saved + rows * (ARITY * I) + columns, row_mask[:, None] & (columns < I)
    a = tl.load(pointers, mask=mask, other=0.0)
    return a, tl.load(pointers + I, mask=mask, other=0.0) if ARITY == 2 else a


@triton.jit
def _hidden_gradient_kernel(
    grad_y: tl.tensor, saved: tl.tensor, grads: tl.tensor, hidden: tl.tensor, partials: tl.tensor,
    blocks: tl.tensor, slot_tokens: tl.tensor, slot_weights: tl.tensor, weight: tl.tensor, LAYOUT: tl.constexpr,
    ACTIVATION_BACKWARD: tl.constexpr, ARITY: tl.constexpr, INTERLEAVED: tl.constexpr, SCALE_HIDDEN: tl.constexpr,
    TILE: tl.constexpr, SUBTILE_N: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    I: tl.constexpr = LAYOUT.out_features
    BLOCK_M: tl.constexpr = TILE.block_m
    BLOCK_N: tl.constexpr = TILE.block_n
    is_active, expert, first_slot, slots, row_mask, n_start = _locate_program(blocks, I, BLOCK_M, BLOCK_N, TILE.group)
    if is_active:
        accumulator = multiply_tile(
            tl.zeros((BLOCK_M, BLOCK_N), tl.float32), grad_y, LAYOUT.in_features, first_slot,
            tl.load(slot_tokens + slots, mask=row_mask, other=0), row_mask,
            weight, LAYOUT, None, None, expert, n_start, TILE.block_k, grad_y.dtype.element_ty, PRECISION,
        )[0]  # fmt: skip
        scale = 1.0 if slot_weights is None else tl.load(slot_weights + slots, mask=row_mask, other=0.0)[:, None]
        grad_scale = tl.zeros((BLOCK_M,), tl.float32)
        rows = slots.to(tl.int64)[:, None]
        next_a, next_b = _load_saved(saved, rows, row_mask, n_start, I, ARITY, SUBTILE_N)
        for index in range(BLOCK_N // SUBTILE_N):
            subtile_start = n_start + index * SUBTILE_N
            a, b = next_a.to(tl.float32), next_b.to(tl.float32)
            next_mask = row_mask & (index + 1 < BLOCK_N // SUBTILE_N)
            next_a, next_b = _load_saved(saved, rows, next_mask, subtile_start + SUBTILE_N, I, ARITY, SUBTILE_N)
            columns = subtile_start + tl.arange(0, SUBTILE_N)[None, :]
            mask = row_mask[:, None] & is_in_bounds(columns, I, BLOCK_N)
            grad_hidden = _select_subtile(accumulator, index, SUBTILE_N)
            activated, grad_a, grad_b = ACTIVATION_BACKWARD(a, b, grad_hidden * scale)
            if partials is not None:
                grad_scale += tl.sum(tl.where(mask, activated * grad_hidden, 0.0), 1)
            if hidden is not None:
                store_rounded(hidden + rows * I + columns, activated * scale if SCALE_HIDDEN else activated, mask)
            if grads is not None and INTERLEAVED:
                pair_columns = 2 * subtile_start + tl.arange(0, 2 * SUBTILE_N)[None, :]
                pair_mask = row_mask[:, None] & is_in_bounds(pair_columns, 2 * I, 2 * BLOCK_N)
                pointers = grads + rows * (2 * I) + pair_columns
                store_rounded(pointers, tl.join(grad_a, grad_b).reshape(BLOCK_M, 2 * SUBTILE_N), pair_mask)
            elif grads is not None:
                store_rounded(grads + rows * (ARITY * I) + columns, grad_a, mask)
                if ARITY == 2:
                    store_rounded(grads + rows * (2 * I) + I + columns, grad_b, mask)
        if partials is not None:
            COLUMN_TILES: tl.constexpr = (I + BLOCK_N - 1) // BLOCK_N
            tl.store(partials + slots.to(tl.int64) * COLUMN_TILES + n_start // BLOCK_N, grad_scale, mask=row_mask)


def plan_hidden_gradient(
    call: LayerCall, dispatch: DispatchTables, saved: RowMatrix, grad_y: RowMatrix, out: HiddenGradients, tile: Tile
) -> None:
    """Backpropagate `grad_y` through the down projection and the activation."""
    spec, experts = call.spec, call.spec.experts
    (weight,) = _use_tma_if_enabled(call, [call.get_operand(experts.down.weight).transpose()], tile, tile.block_n)
    call.launches.add(
        _hidden_gradient_kernel, _get_grid(dispatch, experts.intermediate_size, tile.block_n), grad_y.buffer,
        saved.buffer, *out.get_buffers(), dispatch.blocks, dispatch.slot_tokens,
        None if experts.score_first else dispatch.slot_weights, *weight, spec.activation.backward, len(experts.ups),
        spec.is_interleaved, not experts.requires_scaled_output(grad_y.buffer.dtype), tile,
        choose_subtile_n(tile, tile.block_n, 16), call.precision, warps=tile.warps, stages=tile.stages,
    )  # fmt: skip


def _get_grid(dispatch: DispatchTables, N: int, block_n: int) -> tuple[int]:
    return (dispatch.block_count * divide_up(N, block_n),)


def _use_tma_if_enabled(call: LayerCall, weights: list[Operand], tile: Tile, block_n: int) -> list[Operand]:
    return [call.use_tma(weight, block_n, tile.block_k) for weight in weights] if tile.tma else weights
