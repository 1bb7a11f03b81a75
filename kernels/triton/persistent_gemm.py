"""Persistent versions of the `grouped_gemm` kernels with TMA stores, for 16-bit layers on GPUs with TMA.

One program per SM loops over the tiles, so a tile's first loads overlap the previous tile's epilogue.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from moe_compile.kernels.integer_math import divide_up
from moe_compile.kernels.triton.dispatch import DispatchTables, load_block
from moe_compile.kernels.triton.grouped_gemm import multiply_tile
from moe_compile.kernels.triton.helpers import (
    accumulate_dot,
    is_in_bounds,
    round_preactivation,
    round_to,
    wait_for_previous_launch,
)
from moe_compile.kernels.triton.heuristics import STORE_N, Tile
from moe_compile.kernels.triton.operands import (
    LayerCall,
    Operand,
    RowMatrix,
    TmaView,
    add_bias,
    describe_tiles,
    flatten_pair,
)

MAX_ROWS = tl.constexpr(2**30)  # of a ragged view
_STORE_N = tl.constexpr(STORE_N)


def _get_ragged_view(matrix: RowMatrix) -> TmaView:
    """Return a view of `matrix` whose end row is chosen at each access, as in `triton.tools.ragged_tma`.

    The hardware clips an access at the end of the row axis. The two outer axes, whose offsets wrap around at 2⁶⁴, align
    that end with the expert's end slot.
    """
    shape = [2**31 - 2**16, 2**31 - 2**16, MAX_ROWS.value, matrix.column_count]
    return TmaView(matrix.buffer, shape, [2**34 - matrix.stride, matrix.stride, matrix.stride, 1])


@triton.jit
def _get_ragged_coordinates(first_slot: tl.tensor, end_slot: tl.tensor, n_start: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the coordinates in a ragged view of the box at (first_slot, n_start), clipped at row `end_slot`."""
    row_count = tl.cast(MAX_ROWS, tl.int32)
    return row_count, end_slot, row_count - (end_slot - first_slot), tl.cast(n_start, tl.int32)


@triton.jit
def _swizzle_tile(
    tile: tl.tensor, row_tile_count: tl.tensor, COLUMN_TILES: tl.constexpr, GROUP_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the row and column index of `tile`. GROUP_M rows traverse the columns together, for L2 reuse."""
    group_start, index_in_group = tile // (GROUP_M * COLUMN_TILES) * GROUP_M, tile % (GROUP_M * COLUMN_TILES)
    group_size = tl.minimum(row_tile_count - group_start, GROUP_M)
    return group_start + index_in_group % group_size, index_in_group // group_size


@triton.jit
def _locate_tile(
    blocks: tl.tensor, block_count: tl.tensor, tile: tl.tensor,
    N: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return (expert, first_slot, end_slot, n_start) for `tile`."""
    block, column_tile = _swizzle_tile(tile, block_count, (N + BLOCK_N - 1) // BLOCK_N, GROUP_M)
    expert, first_slot, end_slot = load_block(blocks, block)
    return expert, first_slot, end_slot, column_tile * BLOCK_N


@triton.jit
def _slice_columns(values: tl.tensor, INDEX: tl.constexpr, SUBTILE_N: tl.constexpr) -> tl.tensor:
    """Return columns INDEX · SUBTILE_N to (INDEX + 1) · SUBTILE_N of `values`, without moving registers."""
    HALF: tl.constexpr = values.shape[1].value // 2
    if HALF < SUBTILE_N:
        result = values
    else:
        halves = tl.split(values.reshape(values.shape[0], 2, HALF).permute(0, 2, 1))
        result = _slice_columns(halves[INDEX * SUBTILE_N // HALF], tl.constexpr(INDEX) % (HALF // SUBTILE_N), SUBTILE_N)
    return result


@triton.jit
def _store_rows(
    out: tl.tensor, first_slot: tl.tensor, end_slot: tl.tensor, n_start: tl.tensor, values: tl.tensor
) -> None:
    box = round_to(values, out.dtype).reshape(1, 1, values.shape[0], values.shape[1])
    out.store(_get_ragged_coordinates(first_slot, end_slot, n_start), box)


@triton.jit
def _persistent_up_kernel(
    x: tl.tensor, hidden: tl.tensor, saved_a: tl.tensor, saved_b: tl.tensor,
    blocks: tl.tensor, active_block_count: tl.tensor, slot_tokens: tl.tensor,
    preactivation_scales: tl.tensor, hidden_scales: tl.tensor,
    weight: tl.tensor, LAYOUT: tl.constexpr, second_weight: tl.tensor, SECOND_LAYOUT: tl.constexpr,
    bias_a: tl.tensor, BIAS_A: tl.constexpr, bias_b: tl.tensor, BIAS_B: tl.constexpr,
    ACTIVATION: tl.constexpr, SPANS_THRESHOLD: tl.constexpr, I: tl.constexpr, ARITY: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = x.dtype.element_ty
    BLOCK_M: tl.constexpr = TILE.block_m
    BLOCK_N: tl.constexpr = TILE.block_n // ARITY
    INTERLEAVE: tl.constexpr = LAYOUT.out_features // I  # 2 where gate and up are interleaved
    OPERAND_N: tl.constexpr = TILE.block_n if SECOND_LAYOUT is None else BLOCK_N
    wait_for_previous_launch()
    block_count = tl.load(active_block_count)
    tile_count = block_count * ((I + BLOCK_N - 1) // BLOCK_N)
    for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
        expert, first_slot, end_slot, n_start = _locate_tile(blocks, block_count, tile, I, BLOCK_N, TILE.group)
        slots = tl.minimum(first_slot + tl.arange(0, BLOCK_M), end_slot - 1)  # padding repeats the last row: no mask
        accumulator, second_accumulator = multiply_tile(
            tl.zeros((BLOCK_M, OPERAND_N), tl.float32), x, LAYOUT.in_features, first_slot, tl.load(slot_tokens + slots),
            tl.full((BLOCK_M,), True, tl.int1), weight, LAYOUT, second_weight, SECOND_LAYOUT, expert,
            INTERLEAVE * n_start, TILE.block_k, DTYPE, "ieee",
        )  # fmt: skip
        for subtile in tl.static_range(BLOCK_N // _STORE_N):
            a, b = _slice_columns(accumulator, subtile, _STORE_N), _slice_columns(second_accumulator, subtile, _STORE_N)
            if INTERLEAVE == 2:
                a, b = tl.split(_slice_columns(accumulator, subtile, 2 * _STORE_N).reshape(BLOCK_M, _STORE_N, 2))
            elif LAYOUT.is_paired:
                b = _slice_columns(accumulator, subtile + BLOCK_N // _STORE_N, _STORE_N)
            if preactivation_scales is not None:
                scale = tl.load(preactivation_scales + slots)[:, None]
                a, b = a * scale, b * scale
            start = n_start + subtile * _STORE_N
            columns = start + tl.arange(0, _STORE_N)[None, :]
            a = add_bias(a, bias_a, BIAS_A, expert, columns, DTYPE)
            b = add_bias(b, bias_b, BIAS_B, expert, columns, DTYPE)
            if saved_a is not None:
                _store_rows(saved_a, first_slot, end_slot, start, round_preactivation(a, DTYPE, SPANS_THRESHOLD))
            if saved_b is not None:
                _store_rows(saved_b, first_slot, end_slot, start, round_preactivation(b, DTYPE, SPANS_THRESHOLD))
            values = ACTIVATION(a, b)
            if hidden_scales is not None:
                values *= tl.load(hidden_scales + slots)[:, None]
            _store_rows(hidden, first_slot, end_slot, start, values)


def plan_up(call: LayerCall, dispatch: DispatchTables, hidden: RowMatrix, saved: RowMatrix | None, tile: Tile) -> None:
    spec, experts = call.spec, call.spec.experts
    I, arity = experts.intermediate_size, len(experts.ups)
    operands = [call.get_operand(view) for view in spec.up_weights]
    weights = [call.use_tma(weight, tile.block_n // len(operands), tile.block_k) for weight in operands]
    if len(spec.merged_up_weights) < len(operands) and weights[0].layout.tma and weights[0].layout.in_stride == 1:
        weights = [_describe_gate_up_pair(call, operands[0], tile)]
    saved_descriptors = [_describe_rows(matrix, tile.block_m) for matrix in saved.split_columns(arity)] if saved else []
    _add_persistent_launch(
        call, _persistent_up_kernel, dispatch.block_count * divide_up(I, tile.block_n // arity), tile.stages, tile,
        call.x.buffer, _describe_rows(hidden, tile.block_m), *[*saved_descriptors, None, None][:2], dispatch.blocks,
        dispatch.active_block_count, dispatch.slot_tokens, *call.get_up_scales(dispatch.slot_weights),
        *flatten_pair(weights), *flatten_pair([call.get_operand(up.bias) for up in experts.ups]),
        spec.activation.forward, spec.activation.spans_threshold, I, arity,
    )  # fmt: skip


def _describe_gate_up_pair(call: LayerCall, gate: Operand, tile: Tile) -> Operand:
    """Return one descriptor for `gate` and the matrix that follows it, so that one MMA multiplies by both."""
    view = call.find_tma_view(gate)
    assert view is not None
    (E, I, H), (expert_stride, row_stride, _) = view.shape, view.strides
    strides, block_shape = [expert_stride, I * row_stride, row_stride, 1], [1, 2, tile.block_n // 2, tile.block_k]
    descriptor = describe_tiles(view.buffer, [E, 2, I, H], strides, block_shape)
    return Operand(descriptor, gate.layout._replace(tma=True, is_paired=True))


@triton.jit
def _persistent_down_kernel(
    inputs: tl.tensor, out: tl.tensor, blocks: tl.tensor, active_block_count: tl.tensor,
    weight: tl.tensor, LAYOUT: tl.constexpr, bias: tl.tensor, BIAS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK_M: tl.constexpr = TILE.block_m
    BLOCK_N: tl.constexpr = TILE.block_n
    wait_for_previous_launch()
    block_count = tl.load(active_block_count)
    tile_count = block_count * ((LAYOUT.out_features + BLOCK_N - 1) // BLOCK_N)
    for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
        expert, first_slot, end_slot, n_start = _locate_tile(
            blocks, block_count, tile, LAYOUT.out_features, BLOCK_N, TILE.group
        )
        accumulator = multiply_tile(
            tl.zeros((BLOCK_M, BLOCK_N), tl.float32), inputs, None, first_slot, None, None,
            weight, LAYOUT, None, None, expert, n_start, TILE.block_k, out.dtype, "ieee",
        )[0]  # fmt: skip
        for subtile in tl.static_range(BLOCK_N // _STORE_N):
            values, start = _slice_columns(accumulator, subtile, _STORE_N), n_start + subtile * _STORE_N
            values = add_bias(values, bias, BIAS, expert, start + tl.arange(0, _STORE_N)[None, :], out.dtype)
            _store_rows(out, first_slot, end_slot, start, values)


def plan_down(
    call: LayerCall, dispatch: DispatchTables, inputs: RowMatrix, weights: list[Operand], bias: Operand,
    out: RowMatrix, tile: Tile,
) -> None:  # fmt: skip
    (weight,), source = weights, inputs.describe_tiles(tile)
    _add_persistent_launch(
        call, _persistent_down_kernel, dispatch.block_count * divide_up(out.column_count, tile.block_n), tile.stages,
        tile, source, _describe_rows(out, tile.block_m), dispatch.blocks, dispatch.active_block_count,
        *call.use_tma(weight, tile.block_n, tile.block_k), *bias,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tile_count"])
def _persistent_weight_gradient_kernel(
    slot_rows: tl.tensor, token_rows: tl.tensor, out: tl.tensor, expert_ranges: tl.tensor, slot_tokens: tl.tensor,
    tile_count: tl.tensor, M: tl.constexpr, N: tl.constexpr, SLOTS_LEFT: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """`out` is [E, M, N]. `slot_rows` has M columns if SLOTS_LEFT, and otherwise N."""
    BLOCK_M: tl.constexpr = TILE.block_m
    BLOCK_N: tl.constexpr = TILE.block_n
    ROW_TILES: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
    COLUMN_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    TOKEN_FEATURES: tl.constexpr = N if SLOTS_LEFT else M
    GATHER_BLOCK: tl.constexpr = BLOCK_N if SLOTS_LEFT else BLOCK_M
    wait_for_previous_launch()
    for tile in range(tl.program_id(0), tile_count, tl.num_programs(0)):
        expert = tile // (ROW_TILES * COLUMN_TILES)
        row_tile, column_tile = _swizzle_tile(tile % (ROW_TILES * COLUMN_TILES), ROW_TILES, COLUMN_TILES, TILE.group)
        m_start, n_start = row_tile * BLOCK_M, column_tile * BLOCK_N
        first_slot, end_slot = tl.load(expert_ranges + 2 * expert), tl.load(expert_ranges + 2 * expert + 1)
        columns = (n_start if SLOTS_LEFT else m_start) + tl.arange(0, GATHER_BLOCK)[None, :]
        accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(first_slot, end_slot, TILE.block_k):
            slots = start + tl.arange(0, TILE.block_k)
            tokens = tl.load(slot_tokens + slots, mask=slots < end_slot, other=0).to(tl.int64)[:, None]
            mask = (slots < end_slot)[:, None] & is_in_bounds(columns, TOKEN_FEATURES, GATHER_BLOCK)
            gathered = tl.load(token_rows + tokens * TOKEN_FEATURES + columns, mask=mask, other=0.0)
            box = slot_rows.load(_get_ragged_coordinates(start, end_slot, m_start if SLOTS_LEFT else n_start))
            box = box.reshape(box.shape[2], box.shape[3])
            if SLOTS_LEFT:
                accumulator = accumulate_dot(box.T, gathered, accumulator, "ieee")
            else:
                accumulator = accumulate_dot(gathered.T, box, accumulator, "ieee")
        for subtile in tl.static_range(BLOCK_N // _STORE_N):
            values = round_to(_slice_columns(accumulator, subtile, _STORE_N), out.dtype)
            out.store([expert, m_start, n_start + subtile * _STORE_N], values.reshape(1, BLOCK_M, _STORE_N))


def plan_weight_gradient(
    call: LayerCall, dispatch: DispatchTables, slot_rows: RowMatrix, token_rows: RowMatrix,
    out: TmaView, slots_left: bool, tile: Tile,
) -> None:  # fmt: skip
    """Compute out[e] = Σ slot_rows[slot] ⊗ token_rows[token] over e's slots, transposed unless `slots_left`."""
    E, M, N = out.shape
    tile_count = E * divide_up(M, tile.block_m) * divide_up(N, tile.block_n)
    # Triton divides the stages between the load of the token ids and the dependent load of their rows.
    _add_persistent_launch(
        call, _persistent_weight_gradient_kernel, tile_count, 2 * tile.stages - 1, tile,
        _describe_rows(slot_rows, tile.block_k, tile.block_m if slots_left else tile.block_n), token_rows.buffer,
        describe_tiles(*out, [1, tile.block_m, STORE_N]), dispatch.expert_ranges, dispatch.slot_tokens, tile_count,
        M, N, slots_left,
    )  # fmt: skip


def _describe_rows(matrix: RowMatrix, box_rows: int, box_columns: int = STORE_N) -> Any:
    return describe_tiles(*_get_ragged_view(matrix), [1, 1, box_rows, box_columns])


def _add_persistent_launch(
    call: LayerCall, kernel: Any, tile_count: int, stages: int, tile: Tile, *arguments: Any
) -> None:
    """Add a launch with at most one program per SM. `tile_count` is an upper bound."""
    grid = (min(tile_count, call.launches.gpu.num_sms),)
    call.launches.add(kernel, grid, *arguments, tile, warps=tile.warps, stages=stages)
