"""The counting sort against a stable reference."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton.language")
from moe_compile.kernels.triton import device_properties, dispatch
from moe_compile.kernels.triton.heuristics import Tile
from moe_compile.kernels.triton.launch import BufferRef, LaunchPlan
from moe_compile.kernels.triton.operands import LayerCall


def run_sort(topk_ids, topk_weights, E, capacity):
    """Return the `DispatchTables` with tensors for buffers. Those that are not sliced extend to the workspace's end."""
    launches, spec = (
        LaunchPlan(device_properties.get_device_properties(topk_ids.device)),
        SimpleNamespace(experts=SimpleNamespace(num_experts=E)),
    )
    call = LayerCall(
        launches,
        spec,
        *topk_ids.shape,
        capacity,
        "ieee",
        None,
        BufferRef(0, topk_ids.dtype),
        BufferRef(1, topk_weights.dtype),
        {},
    )
    tables, tensors = dispatch.plan_sort(call, Tile(16, 16, 16, 4, 2, 4)), [topk_ids, topk_weights]
    launches.run(tensors, [])
    tables = dispatch.DispatchTables(tables.block_count, *(buffer.resolve(tensors) for buffer in tables[1:]))
    blocks, expert_ranges = (
        tables.blocks[: 3 * tables.block_count].view(-1, 3),
        tables.expert_ranges[: 2 * E].view(E, 2),
    )
    return tables._replace(blocks=blocks, expert_ranges=expert_ranges, topk_slots=tables.topk_slots[: topk_ids.numel()])


@pytest.mark.parametrize(
    ("T", "k", "E", "capacity", "max_programs"),
    [
        (1, 1, 1, None, 256),
        (12, 10, 512, None, 256),  # more programs than chunks of assignments
        (100, 6, 60, None, 256),
        (100, 3, 5, 100, 2),
        (100, 3, 5, 20, 2),  # loads above the capacity
        (430, 10, 1024, None, 6),
        pytest.param(500_000, 8, 1024, None, 256, marks=pytest.mark.gpu),
    ],
)
def test_sort_matches_stable_reference(device, poisoned_buffers, monkeypatch, T, k, E, capacity, max_programs):
    monkeypatch.setattr(dispatch, "_MAX_PROGRAMS", max_programs)
    topk_ids = (torch.rand(T, k, device=device) ** 2 * (E + 2)).long() - 1
    topk_weights = torch.rand(T, k, device=device)
    tables = run_sort(topk_ids, topk_weights, E, capacity)

    slots, expert_ranges, blocks, start = torch.full((T * k,), -1, device=device), [], [], 0
    for expert in range(E):
        assignments = (topk_ids.flatten() == expert).nonzero()[:capacity, 0]
        start = start if capacity is None else expert * capacity
        end = start + len(assignments)
        slots[assignments] = torch.arange(start, end, device=device)
        assert torch.equal(tables.slot_tokens[start:end].long(), assignments // k)
        assert torch.equal(tables.slot_weights[start:end], topk_weights.flatten()[assignments])
        expert_ranges.append([start, end])
        blocks += [[expert, first, end] for first in range(start, end, 16)]
        start = end
    assert torch.equal(tables.topk_slots.flatten().long(), slots)
    assert tables.expert_ranges.tolist() == expert_ranges
    assert tables.active_block_count[0] == len(blocks)
    assert tables.blocks[: len(blocks)].tolist() == blocks
    assert all(first >= end for _, first, end in tables.blocks[len(blocks) :].tolist())
