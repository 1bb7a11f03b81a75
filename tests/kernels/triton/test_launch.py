"""Launch plans and the address table."""

import gc
import weakref

import pytest
import torch
from factories import compute_relative_error

from moe_compile.kernels import reference
from moe_compile.ops import fused_experts

pytest.importorskip("triton.language")
from moe_compile.kernels.triton import address_table, device_properties, target
from moe_compile.kernels.triton.launch import LaunchPlan


def run_layer(x, topk_ids, topk_weights, params, experts):
    return fused_experts.layer(x, topk_ids, topk_weights, params, experts.encode(), None, "triton")


def copy_misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


def test_layers_of_equal_shape_share_launch_plan(assert_correct, make_call):
    for _ in range(3):
        assert_correct(*make_call(3), backward=False)
    assert target._plan_launches.cache_info().misses == 1


def test_launch_plan_is_keyed_by_dtype_and_alignment(assert_correct, make_call):
    x, topk_ids, topk_weights, params, experts = make_call(3, H=32, I=32, dtype=torch.float16)
    calls = [
        (x, topk_ids, topk_weights, params),
        (x, topk_ids.int(), topk_weights, params),
        (x, topk_ids, topk_weights.half(), params),
        (copy_misaligned(x), topk_ids, topk_weights, params),
        (x, topk_ids, topk_weights, [params[0], copy_misaligned(params[1])]),
    ]
    for call in calls:
        assert_correct(*call, experts, backward=False)
    assert target._plan_launches.cache_info().misses == len(calls)


def test_launch_plan_keeps_no_tensor_alive(make_call):
    x, topk_ids, topk_weights, params, experts = make_call(80, H=32, I=32, dtype=torch.float16)
    run_layer(x, topk_ids, topk_weights, params, experts)
    references = [weakref.ref(tensor.untyped_storage()) for tensor in (x, *params)]
    del x, params
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_released_workspace_is_reused(device):
    launches = LaunchPlan(device_properties.get_device_properties(torch.empty(0, device=device).device))
    retained, released = launches.allocate(torch.int32, 3), launches.allocate(torch.float16, 1000)
    launches.release(released)
    assert launches.allocate(torch.float32, 5).offset == released.offset >= retained.offset + 12
    assert released.is_aligned


@pytest.mark.parametrize(("offsets", "is_aligned"), [((768, 256, 16), True), ((2, 256), False)])
def test_address_table_contains_each_address(device, offsets, is_aligned):
    pool = torch.empty(4096, dtype=torch.uint8, device=device)
    table = address_table.get_address_table([pool[offset:] for offset in offsets])
    assert tuple((table.entries[: len(offsets)] - pool.data_ptr()).tolist()) == offsets
    assert table.is_aligned == is_aligned


@pytest.mark.gpu
def test_address_table_is_rewritten_only_when_address_changes(make_call, monkeypatch):
    writes, write_table = [], address_table._write_table
    monkeypatch.setattr(address_table, "_tables", {})
    monkeypatch.setattr(address_table, "_write_table", lambda *args: writes.append(None) or write_table(*args))
    call = make_call(3, per_expert=True)
    for write_count in (1, 2):
        for _ in range(3):
            assert compute_relative_error(run_layer(*call), reference.compute_layer(*call)) < 1e-4
        assert len(writes) == write_count
        call[3][1] = -call[3][1]


@pytest.mark.gpu
def test_captured_address_table_survives_eviction(make_call, monkeypatch):
    call, stream, graph = make_call(3, per_expert=True), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_layer(*call)
        with torch.cuda.graph(graph, stream=stream):
            y = run_layer(*call)
        address_table._tables.clear()
        other_calls = [make_call(3, per_expert=True) for _ in range(4)]
        for other_call in other_calls:
            run_layer(*other_call)
        graph.replay()
        assert compute_relative_error(y, reference.compute_layer(*call)) < 1e-4
