"""Dispatch: a stable counting sort that maps assignments to slots, and splits each expert's slots into blocks.

A block has up to `block_m` slots of one expert. Dropless and padded calls differ only in each expert's first slot.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

import triton
import triton.language as tl
from moe_compile.errors import MoECompileError
from moe_compile.kernels.integer_math import divide_up, round_up
from moe_compile.kernels.triton.helpers import wait_for_previous_launch
from moe_compile.kernels.triton.heuristics import Tile, next_power_of_two
from moe_compile.kernels.triton.launch import BufferRef
from moe_compile.kernels.triton.operands import LayerCall

_RANK_STEP = tl.constexpr(128)  # assignments that a program ranks at a time
_HISTOGRAM_STEP = tl.constexpr(1024)
_MAX_PROGRAMS = 256
_MAX_SINGLE_LAUNCH_SIZE = 4096  # up to this many assignments, each program computes all histograms itself
_MAX_SLOTS = 2**31 - 2**20  # slot and assignment indices are int32, and loops overshoot by one step


class DispatchTables(NamedTuple):
    block_count: int  # an upper bound
    blocks: BufferRef  # [block_count, 3]: expert, first slot, end slot
    active_block_count: BufferRef  # [1], the number of non-empty blocks, which come first
    slot_weights: BufferRef  # [slots], the routing weight in each slot
    slot_tokens: BufferRef  # [slots], the token in each slot
    topk_slots: BufferRef  # [T, k], each assignment's slot or -1
    expert_ranges: BufferRef  # [E, 2], each expert's first and end slot


def plan_sort(call: LayerCall, tile: Tile) -> DispatchTables:
    launches, E = call.launches, call.spec.experts.num_experts
    assignment_count, slot_count = call.assignment_count, call.slot_count
    if max(assignment_count, slot_count) > _MAX_SLOTS:
        raise MoECompileError(f"the Triton kernels take at most {_MAX_SLOTS} assignments or slots in a call")
    block_count = min(assignment_count, (assignment_count + E * (tile.block_m - 1)) // tile.block_m)
    if call.capacity is not None:
        block_count = min(block_count, E * divide_up(call.capacity, tile.block_m))
    block_count = round_up(block_count, tile.group)

    def allocate_int32(*shape: int) -> BufferRef:
        return launches.allocate(torch.int32, *shape)

    bin_count = max(128, next_power_of_two(E))
    chunk_size = divide_up(assignment_count, _MAX_PROGRAMS * _RANK_STEP.value) * _RANK_STEP.value
    program_count = divide_up(assignment_count, chunk_size)
    histograms = None
    if assignment_count > _MAX_SINGLE_LAUNCH_SIZE:
        histograms = allocate_int32(program_count, bin_count)
        launches.add(
            _histogram_kernel, (program_count,), call.topk_ids, histograms, assignment_count, chunk_size, E, bin_count
        )
    tables = DispatchTables(
        block_count,
        slot_weights=launches.allocate(torch.float32, slot_count),
        blocks=allocate_int32(block_count, 3),
        active_block_count=allocate_int32(1),
        slot_tokens=allocate_int32(slot_count),
        topk_slots=allocate_int32(assignment_count),
        expert_ranges=allocate_int32(E, 2),
    )
    # Add programs if one for each chunk cannot write all entries of `blocks` in one iteration.
    program_count = max(program_count, min(divide_up(block_count * bin_count, 4096), 32) * (histograms is None))
    launches.add(
        _assign_slots_kernel, (program_count,), call.topk_ids, call.topk_weights, histograms, *tables[1:],
        assignment_count, chunk_size, block_count, call.capacity, E, call.top_k, bin_count, tile.block_m,
        _RANK_STEP.value if assignment_count <= _RANK_STEP.value else _HISTOGRAM_STEP.value,
    )  # fmt: skip
    return tables


@triton.jit
def load_expert_ids(topk_ids: tl.tensor, assignments: tl.tensor, mask: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Load the expert ids of `assignments` as int32. Masked and out-of-range ids become -1."""
    experts = tl.load(topk_ids + assignments, mask=mask, other=-1)
    return tl.where((experts >= 0) & (experts < E), experts, -1).to(tl.int32)


@triton.jit
def _count_experts(experts: tl.tensor, BIN_COUNT: tl.constexpr) -> tl.tensor:
    return tl.histogram(tl.maximum(experts, 0), BIN_COUNT, mask=experts >= 0)


@triton.jit
def _count_experts_in_range(
    topk_ids: tl.tensor, first: tl.tensor, end: tl.tensor, E: tl.constexpr, BIN_COUNT: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    loads = tl.zeros((BIN_COUNT,), tl.int32)
    for start in range(first, end, STEP):
        assignments = start + tl.arange(0, STEP)
        loads += _count_experts(load_expert_ids(topk_ids, assignments, assignments < end, E), BIN_COUNT)
    return loads


@triton.jit
def _get_program_range(assignment_count: tl.tensor, chunk_size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = tl.minimum(tl.program_id(0) * chunk_size, assignment_count)
    return first, first + tl.minimum(chunk_size, assignment_count - first)


@triton.jit(do_not_specialize=["assignment_count", "chunk_size"])
def _histogram_kernel(
    topk_ids: tl.tensor, histograms: tl.tensor, assignment_count: tl.tensor, chunk_size: tl.tensor,
    E: tl.constexpr, BIN_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_launch()
    first, end = _get_program_range(assignment_count, chunk_size)
    pointers = histograms + tl.program_id(0) * BIN_COUNT + tl.arange(0, BIN_COUNT)
    tl.store(pointers, _count_experts_in_range(topk_ids, first, end, E, BIN_COUNT, _HISTOGRAM_STEP))


@triton.jit(do_not_specialize=["assignment_count", "chunk_size", "block_count", "capacity"])
def _assign_slots_kernel(
    topk_ids: tl.tensor, topk_weights: tl.tensor, histograms: tl.tensor,
    blocks: tl.tensor, active_block_count: tl.tensor, slot_weights: tl.tensor, slot_tokens: tl.tensor,
    topk_slots: tl.tensor, expert_ranges: tl.tensor,
    assignment_count: tl.tensor, chunk_size: tl.tensor, block_count: tl.tensor, capacity: tl.tensor,
    E: tl.constexpr, TOP_K: tl.constexpr, BIN_COUNT: tl.constexpr, BLOCK_M: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Assign slots to this program's chunk of the assignments, and write its entries of `blocks`."""
    BATCH: tl.constexpr = (4096 + BIN_COUNT - 1) // BIN_COUNT  # rows of a [BATCH, BIN_COUNT] tile
    wait_for_previous_launch()
    program_id, program_count = tl.program_id(0), tl.num_programs(0)
    first, end = _get_program_range(assignment_count, chunk_size)
    bins = tl.arange(0, BIN_COUNT)

    # Each expert's load: in total, and in the chunks before this program's.
    if histograms is None:
        prefix_loads = _count_experts_in_range(topk_ids, 0, first, E, BIN_COUNT, STEP)
        loads = prefix_loads + _count_experts_in_range(topk_ids, first, assignment_count, E, BIN_COUNT, STEP)
    else:
        prefix_loads, loads = tl.zeros((BIN_COUNT,), tl.int32), tl.zeros((BIN_COUNT,), tl.int32)
        for start in range(0, program_count, BATCH):
            program_ids = start + tl.arange(0, BATCH)[:, None]
            chunk_loads = tl.load(
                histograms + program_ids * BIN_COUNT + bins[None, :], mask=program_ids < program_count, other=0
            )
            prefix_loads += tl.sum(tl.where(program_ids < program_id, chunk_loads, 0), 0)
            loads += tl.sum(chunk_loads, 0)
    if capacity is None:
        starts = tl.cumsum(loads, 0) - loads
    else:
        starts = tl.minimum(bins, E) * capacity
        loads = tl.minimum(loads, capacity)  # excess assignments are dropped, not written to the next expert's slots
    ends = starts + loads
    block_counts = (loads + BLOCK_M - 1) // BLOCK_M
    if program_id == 0:
        tl.store(active_block_count, tl.sum(block_counts, 0))
        tl.store(expert_ranges + 2 * bins, starts, mask=bins < E)
        tl.store(expert_ranges + 2 * bins + 1, ends, mask=bins < E)

    cursors = starts + prefix_loads
    lanes = tl.arange(0, _RANK_STEP)
    for start in range(first, end, _RANK_STEP):
        assignments = start + lanes
        experts = load_expert_ids(topk_ids, assignments, assignments < end, E)
        precedes = (experts[:, None] == experts[None, :]) & (lanes[:, None] < lanes[None, :])
        slots = tl.gather(cursors, tl.maximum(experts, 0), 0) + tl.sum(precedes.to(tl.int32), 0)
        valid_mask = (experts >= 0) & (slots < tl.gather(ends, tl.maximum(experts, 0), 0))
        tl.store(topk_slots + assignments, tl.where(valid_mask, slots, -1), mask=assignments < end)
        tl.store(slot_tokens + slots, assignments // TOP_K, mask=valid_mask)
        tl.store(
            slot_weights + slots, tl.load(topk_weights + assignments, mask=valid_mask).to(tl.float32), mask=valid_mask
        )
        cursors += _count_experts(experts, BIN_COUNT)

    # An inactive block maps to the last expert, and starts at or after that expert's end slot.
    block_ends = tl.cumsum(block_counts, 0)
    for start in range(program_id * BATCH, block_count, program_count * BATCH):
        block = start + tl.arange(0, BATCH)
        expert = tl.minimum(tl.sum((block_ends[None, :] <= block[:, None]).to(tl.int32), 1), E - 1)
        position = block - tl.gather(block_ends - block_counts, expert, 0)
        tl.store(blocks + 3 * block, expert, mask=block < block_count)
        tl.store(blocks + 3 * block + 1, tl.gather(starts, expert, 0) + position * BLOCK_M, mask=block < block_count)
        tl.store(blocks + 3 * block + 2, tl.gather(ends, expert, 0), mask=block < block_count)


@triton.jit
def load_block(blocks: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the block's expert and first slot, and the expert's end slot. An inactive block has first ≥ end."""
    return tl.load(blocks + 3 * block), tl.load(blocks + 3 * block + 1), tl.load(blocks + 3 * block + 2)
