"""The kernels use raw addresses. Here every buffer touches an inaccessible page, so an overrun ends the process."""

import ctypes
import dataclasses
import itertools
import math
import mmap

import pytest
import torch
from factories import GELU, TOLERANCE, assert_matches_reference, compute_relative_error, make_experts, make_routing
from guard_pages import allocate_guarded, copy_guarded

from moe_compile.description import ExpertsSpec, ExpertWeight, Projection
from moe_compile.kernels import reference
from moe_compile.kernels.cpu import call_layout, library, target, workspace
from moe_compile.kernels.cpu.element_format import ElementFormat
from moe_compile.kernels.cpu.structs import OUTER_TILE_ROWS
from moe_compile.kernels.interface import Gradients, KernelArgs
from moe_compile.ops import fused_experts

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture
def guarded_workspace(monkeypatch):
    """Put a guard page after the workspace, and check the gaps between its buffers and a worker's for writes."""
    gaps, allocate = {}, call_layout._Allocator.allocate

    def allocate_with_gap(self, size):
        gaps.setdefault(self, []).append(allocate(self, 256))
        return allocate(self, size)

    def allocate_worker_or_workspace(self, size):
        return allocate_with_gap(self, size) if self.size else allocate(self, size)  # a Worker is at offset 0

    def run_and_check(layout, call, *args):
        memory = allocate_guarded(layout.workspace_size, True)
        allocation = workspace.Workspace(memory.data_ptr(), len(memory), memory)
        monkeypatch.setattr(workspace, "get_workspace", lambda size: allocation)
        offsets_by_size = {allocator.size: offsets for allocator, offsets in gaps.items()}
        offsets = list(offsets_by_size[layout.workspace_size])
        for thread in range(call.thread_count):
            offsets += [call.workers + thread * call.worker_size + gap for gap in offsets_by_size[call.worker_size]]
        max_load = run_call(layout, call, *args)
        assert (memory[torch.tensor(offsets)[:, None] + torch.arange(256)] == 255).all()
        gaps.clear()
        call_layout.build_layout.cache_clear()
        return max_load

    run_call = target._run_call
    monkeypatch.setattr(call_layout._Allocator, "allocate", allocate_worker_or_workspace)
    monkeypatch.setattr(target, "_run_call", run_and_check)


def assert_guarded_call_matches_reference(x, topk_ids, topk_weights, params, experts, at_end, monkeypatch):
    grad_y = torch.randn(len(x), experts.out_features).to(x.dtype)
    leaves = [tensor.double().requires_grad_() for tensor in (x, topk_weights, *params)]
    expected_y = reference.compute_layer(leaves[0], topk_ids, leaves[1], leaves[2:], experts)
    expected = [expected_y.detach(), *torch.autograd.grad(expected_y, leaves, grad_y.double())]

    saved = x.new_zeros(topk_ids.numel(), len(experts.ups) * experts.intermediate_size)
    tensors = [copy_guarded(tensor, at_end) for tensor in (x, topk_ids, topk_weights, saved, grad_y, *params)]
    x, topk_ids, topk_weights, saved, grad_y, *params = tensors
    grads = [copy_guarded(torch.full_like(tensor, torch.nan), at_end) for tensor in (x, topk_weights, *params)]
    args = KernelArgs(x, topk_ids, topk_weights, params, experts, None)
    with monkeypatch.context() as patch:
        patch.setattr("moe_compile.torch_compat.allocate_matrix", lambda *_: copy_guarded(grad_y, at_end))
        y = target.forward(args, saved)
    views = {weight: weight.stack(grads[2:], experts.num_experts) for weight in experts.get_weights()}
    target.backward(args, saved, grad_y, Gradients(*grads[:2], views))
    for actual, exact in zip([y, *grads], expected, strict=True):
        assert compute_relative_error(actual, exact) <= TOLERANCE[x.dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_every_tile_stays_inside_its_buffers(
    tile_set, dtype, transposed, guarded_workspace, shrink_blocks, monkeypatch
):
    shrink_blocks()
    widths = [(3, 5, 7), (67, 35, 81), (66, 130, 34), (64, 128, 64)]
    # The first and the last expert touch the guard pages. Their loads give every row count of every tile.
    loads = [*range(1, OUTER_TILE_ROWS + 1), 8, 23]
    for index, ((H, I, out), load) in enumerate(itertools.product(widths, loads)):
        torch.set_num_threads(1 + index % 2)
        experts, params = make_experts(
            2, H, I, out=out, transposed=transposed, bias=True, dtype=dtype, score_first=index % 3 == 0,
            packing=["halves", "interleaved", "separate"][index // 2 % 3],
        )  # fmt: skip
        topk_ids = torch.tensor([[0, 2, 1, -1]] * load)
        args = torch.randn(load, H).to(dtype), topk_ids, torch.rand(topk_ids.shape).to(dtype), params, experts
        for at_end in (False, True):
            assert_guarded_call_matches_reference(*args, at_end, monkeypatch)


@pytest.mark.parametrize("dtype", DTYPES)
def test_unaligned_tensors(tile_set, dtype):
    def misalign_tensor(tensor):
        memory = bytearray(tensor.nbytes + 1)
        unaligned = torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)
        ctypes.memmove(unaligned.data_ptr(), tensor.data_ptr(), tensor.nbytes)
        return unaligned

    for transposed, token_count in itertools.product([False, True], [2, 300]):
        experts, params = make_experts(2, 70, 66, transposed=transposed, dtype=dtype)
        x, routing = torch.randn(token_count, 70).to(dtype), make_routing(token_count, 2, 2)
        actual = fused_experts.layer(
            misalign_tensor(x), *routing, list(map(misalign_tensor, params)), experts.encode(), None, "cpu"
        )
        assert torch.equal(actual, fused_experts.layer(x, *routing, params, experts.encode(), None, "cpu"))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("token_count", [1, 40])
def test_offsets_past_32_bits(transposed, token_count):
    """Rows lie 2²⁶ elements apart and experts 2³² apart, in a mapping of which few pages are ever touched."""
    width, row_stride, expert_stride = 48, 2**26, 2**32
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_NORESERVE if hasattr(mmap, "MAP_NORESERVE") else None
    if flags is None:
        pytest.skip("needs MAP_NORESERVE")
    memory = torch.frombuffer(mmap.mmap(-1, 4 * expert_stride, flags), dtype=torch.bfloat16)
    strides = (1, row_stride) if transposed else (row_stride, 1)
    up, down = (ExpertWeight(0, (width, width), strides, offset, expert_stride) for offset in (0, width))
    experts = ExpertsSpec(2, (Projection(up),), GELU, Projection(down))
    dense_experts, dense_params = make_experts(2, width, width, GELU, dtype=torch.bfloat16)
    for weight, param in zip((up, down), dense_params, strict=True):
        weight.stack([memory], 2).copy_(param)
    x, routing = torch.randn(token_count, width).bfloat16().requires_grad_(), make_routing(token_count, 2, 2)
    actual = fused_experts.layer(x, *routing, [memory], experts.encode(), None, "cpu")
    expected = reference.compute_layer(x, *routing, dense_params, dense_experts)
    assert compute_relative_error(actual.detach(), expected.detach()) < TOLERANCE[torch.bfloat16]
    grads = [torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)]
    assert compute_relative_error(*grads) < TOLERANCE[torch.bfloat16]


def test_tensors_that_contradict_description_raise():
    experts, params = make_experts(3, 8, 6)
    x, (topk_ids, topk_weights) = torch.randn(4, 8), make_routing(4, 3, 2)
    valid = {
        "x": x,
        "topk_ids": topk_ids,
        "topk_weights": topk_weights,
        "params": params,
        "experts": experts,
        "max_expert_load": None,
    }
    freed = params[1].clone()
    freed.untyped_storage().resize_(0)
    narrow_down = Projection(dataclasses.replace(experts.down.weight, shape=(8, 5)))
    for change, message in [
        ({"x": x[:, :7].contiguous()}, r"x must be a CPU tensor of shape \[4, 8\]"),
        ({"x": x[:3]}, r"x must be a CPU tensor of shape \[4, 8\]"),
        ({"topk_ids": topk_ids.short()}, "ids must be .* int32 or int64"),
        ({"topk_weights": topk_weights[:3]}, r"weights must be a CPU tensor of shape \[4, 2\]"),
        ({"params": params[:1]}, "reads 2 parameters, got 1"),
        ({"params": [params[0], params[1][:2]]}, r"params\[1\] has 96 elements, but needs 144"),
        ({"params": [params[0], params[1].half()]}, "x's dtype"),
        ({"params": [params[0], params[1][:1].expand(3, -1, -1)]}, "contiguous"),
        ({"params": [params[0], freed]}, "has no memory"),
        ({"experts": dataclasses.replace(experts, down=narrow_down)}, "expected a projection of shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            target.forward(KernelArgs(**valid | change), None)
    with pytest.raises(ValueError, match="grad_y must be"):
        target.backward(KernelArgs(**valid), torch.zeros(8, 12), x[:2], Gradients(torch.empty_like(x), None, {}))
    assert_matches_reference(x, topk_ids, topk_weights, params, experts, kernels="cpu")


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_row_conversions_round_as_torch_does(tile_set, dtype):
    kernels = library.load_kernels(tile_set, ElementFormat(str(dtype).removeprefix("torch.")))
    store_row = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4, ctypes.c_float)(kernels.store_row)
    special = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 3.4e38, 65520.0, 1e-7, 1 + 2**-8, 1 + 2**-11])
    values = torch.cat(
        [special, torch.randint(-(2**31), 2**31, (5001,), dtype=torch.int32).view(torch.float32), special]
    )
    actual = copy_guarded(torch.zeros_like(values, dtype=dtype), True)
    store_row(actual.data_ptr(), 2, len(values), values.data_ptr(), 1.0)
    torch.testing.assert_close(actual, values.to(dtype), rtol=0, atol=0, equal_nan=True)
