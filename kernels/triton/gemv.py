"""GEMV kernels for decoding, in two launches: gate and up with the activation, then down with the combine.

There is no sort. Each assignment streams its expert's weights through matrix-vector products. Assignments that share an
expert run concurrently, so all but the first read from L2.
"""

from __future__ import annotations

import triton
import triton.language as tl
from moe_compile.kernels.integer_math import divide_up
from moe_compile.kernels.triton.dispatch import load_expert_ids
from moe_compile.kernels.triton.helpers import is_in_bounds, store_rounded, wait_for_previous_launch
from moe_compile.kernels.triton.heuristics import LayerTiles
from moe_compile.kernels.triton.launch import BufferRef
from moe_compile.kernels.triton.operands import (
    LayerCall,
    add_bias,
    flatten_pair,
    load_bias,
    load_weight_tile,
    select_expert,
)


@triton.jit(do_not_specialize=["assignment_count"])
def _gemv_up_kernel(
    x: tl.tensor, topk_ids: tl.tensor, preactivation_scales: tl.tensor, hidden_scales: tl.tensor,
    hidden: tl.tensor, assignment_count: tl.tensor,
    weight: tl.tensor, LAYOUT: tl.constexpr, second_weight: tl.tensor, SECOND_LAYOUT: tl.constexpr,
    bias_a: tl.tensor, BIAS_A: tl.constexpr, bias_b: tl.tensor, BIAS_B: tl.constexpr, ACTIVATION: tl.constexpr,
    E: tl.constexpr, TOP_K: tl.constexpr, I: tl.constexpr, ARITY: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = x.dtype.element_ty
    H: tl.constexpr = LAYOUT.in_features
    BLOCK_N: tl.constexpr = TILE.block_n // ARITY
    BLOCK_K: tl.constexpr = TILE.block_k
    INTERLEAVE: tl.constexpr = LAYOUT.out_features // I  # 2 where gate and up are interleaved
    assignment, n_start = tl.program_id(0) % assignment_count, tl.program_id(0) // assignment_count * BLOCK_N
    wait_for_previous_launch()
    expert = load_expert_ids(topk_ids, assignment, True, E)
    if expert >= 0:
        base = select_expert(weight, LAYOUT, expert, DTYPE)
        if SECOND_LAYOUT is not None:
            second_base = select_expert(second_weight, SECOND_LAYOUT, expert, DTYPE)
        accumulator = tl.zeros((BLOCK_K, INTERLEAVE * BLOCK_N), tl.float32)
        second_accumulator = accumulator
        for k_start in tl.range(0, H, BLOCK_K, num_stages=1, loop_unroll_factor=TILE.stages):
            k_indices = k_start + tl.arange(0, BLOCK_K)[:, None]
            k_mask = is_in_bounds(k_indices, H, BLOCK_K)
            x_tile = tl.load(x + assignment // TOP_K * H + k_indices, mask=k_mask, other=0.0)
            tile = load_weight_tile(base, LAYOUT, expert, k_start, INTERLEAVE * n_start, BLOCK_K, INTERLEAVE * BLOCK_N)
            if SECOND_LAYOUT is not None:
                second_tile = load_weight_tile(second_base, SECOND_LAYOUT, expert, k_start, n_start, BLOCK_K, BLOCK_N)
                second_accumulator += x_tile.to(tl.float32) * second_tile.to(tl.float32)
            accumulator += x_tile.to(tl.float32) * tile.to(tl.float32)
        if INTERLEAVE == 2:
            a, b = tl.split(tl.sum(accumulator, 0).reshape(BLOCK_N, 2))
        else:
            a, b = tl.split(tl.sum(tl.join(accumulator, second_accumulator), 0))
        if preactivation_scales is not None:
            scale = tl.load(preactivation_scales + assignment).to(tl.float32)
            a, b = a * scale, b * scale
        columns = n_start + tl.arange(0, BLOCK_N)
        a, b = add_bias(a, bias_a, BIAS_A, expert, columns, DTYPE), add_bias(b, bias_b, BIAS_B, expert, columns, DTYPE)
        values = ACTIVATION(a, b)
        if hidden_scales is not None:
            values *= tl.load(hidden_scales + assignment).to(tl.float32)
        store_rounded(hidden + assignment * I + columns, values, is_in_bounds(columns, I, BLOCK_N))


@triton.jit(do_not_specialize=["token_count"])
def _gemv_down_kernel(
    hidden: tl.tensor, topk_ids: tl.tensor, topk_weights: tl.tensor, y: tl.tensor, token_count: tl.tensor,
    weight: tl.tensor, LAYOUT: tl.constexpr, bias: tl.tensor, BIAS: tl.constexpr,
    E: tl.constexpr, TOP_K: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Sum BLOCK_N columns of one token's output over all of its experts, BLOCK_TOP_K experts at a time."""
    DTYPE: tl.constexpr = y.dtype.element_ty
    I: tl.constexpr = LAYOUT.in_features
    N: tl.constexpr = LAYOUT.out_features
    BLOCK_TOP_K: tl.constexpr = TILE.block_m
    BLOCK_N: tl.constexpr = TILE.block_n
    BLOCK_K: tl.constexpr = TILE.block_k
    token, n_start = tl.program_id(0) % token_count, tl.program_id(0) // token_count * BLOCK_N
    columns = n_start + tl.arange(0, BLOCK_N)
    accumulator, bias_sum = tl.zeros((BLOCK_TOP_K, BLOCK_K, BLOCK_N), tl.float32), tl.zeros((BLOCK_N,), tl.float32)
    for topk_start in range(0, TOP_K, BLOCK_TOP_K):
        # `_gemv_up_kernel` waited for the routing before this kernel could start. Only `hidden` is not ready.
        topk_indices = topk_start + tl.arange(0, BLOCK_TOP_K)
        assignments = token * TOP_K + topk_indices
        experts = load_expert_ids(topk_ids, assignments, is_in_bounds(topk_indices, TOP_K, BLOCK_TOP_K), E)
        valid_mask, experts = experts >= 0, tl.maximum(experts, 0)
        scales = tl.full((BLOCK_TOP_K,), 1.0, tl.float32)
        if topk_weights is not None:
            scales = tl.load(topk_weights + assignments, mask=valid_mask, other=0.0).to(tl.float32)
        bases, expert_mask = select_expert(weight, LAYOUT, experts, DTYPE)[:, None, None], valid_mask[:, None, None]
        wait_for_previous_launch()
        for k_start in tl.range(0, I, BLOCK_K, num_stages=1, loop_unroll_factor=TILE.stages):
            k_indices = k_start + tl.arange(0, BLOCK_K)[None, :, None]
            pointers = hidden + assignments[:, None, None] * I + k_indices
            mask = expert_mask & is_in_bounds(k_indices, I, BLOCK_K)
            hidden_tile = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
            # Loaded last, so that Triton keeps the weights' register layout and converts that of `hidden_tile`.
            tiles = load_weight_tile(bases, LAYOUT, experts, k_start, n_start, BLOCK_K, BLOCK_N, expert_mask)
            accumulator += tiles.to(tl.float32) * (hidden_tile * scales[:, None, None])
        if BIAS is not None:
            values = load_bias(select_expert(bias, BIAS, experts, DTYPE)[:, None], BIAS, columns[None, :])
            bias_sum += tl.sum(tl.where(valid_mask[:, None], values * scales[:, None], 0.0), 0)
    result = tl.sum(accumulator.reshape(BLOCK_TOP_K * BLOCK_K, BLOCK_N), 0) + bias_sum
    store_rounded(y + token * N + columns, result, is_in_bounds(columns, N, BLOCK_N))


def plan_gemv(call: LayerCall, y: BufferRef, tiles: LayerTiles) -> None:
    spec, experts, up, down = call.spec, call.spec.experts, tiles.up, tiles.down
    I, arity, assignment_count = experts.intermediate_size, len(experts.ups), call.assignment_count
    hidden = call.allocate_rows(assignment_count, I).buffer
    call.launches.add(
        _gemv_up_kernel, (assignment_count * divide_up(I, up.block_n // arity),), call.x.buffer, call.topk_ids,
        *call.get_up_scales(call.topk_weights), hidden, assignment_count,
        *flatten_pair([call.get_operand(view) for view in spec.up_weights]),
        *flatten_pair([call.get_operand(projection.bias) for projection in experts.ups]), spec.activation.forward,
        experts.num_experts, call.top_k, I, arity, up, warps=up.warps,
    )  # fmt: skip
    call.launches.add(
        _gemv_down_kernel, (call.token_count * divide_up(experts.out_features, down.block_n),), hidden, call.topk_ids,
        call.topk_weights if call.scales_output else None, y, call.token_count, *call.get_operand(experts.down.weight),
        *call.get_operand(experts.down.bias), experts.num_experts, call.top_k, down, warps=down.warps,
    )  # fmt: skip
