"""The CPU target: validates a call, adds its addresses to the layout's template, and runs the compiled loops."""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from moe_compile import torch_compat
from moe_compile.description import ExpertsSpec
from moe_compile.kernels.activation_trace import find_untraceable_reason
from moe_compile.kernels.cpu import heuristics, instruction_set, thread_pool, validation, workspace
from moe_compile.kernels.cpu.call_layout import CallLayout, LayoutKey, build_layout, build_linear_layout
from moe_compile.kernels.cpu.structs import KernelCall
from moe_compile.kernels.integer_math import divide_up, round_up
from moe_compile.kernels.interface import Gradients, KernelArgs, get_pre_activation_shape
from moe_compile.kernels.torch import target as torch_target

_DTYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}


def find_unsupported_reason(device: torch.device, experts: ExpertsSpec | None) -> str | None:
    if device.type != "cpu":
        return f"the tensors are on {device}"
    if instruction_set.get_host_instruction_set() is None:
        return "the CPU kernels need a POSIX system on Arm64, or on x86-64 with AVX2, FMA and F16C"
    if thread_pool.find_parallel_for() is None:
        return "this build of torch does not export torch_parallel_for"
    return None if experts is None else _find_unsupported_experts_reason(experts)


@functools.lru_cache(maxsize=256)
def _find_unsupported_experts_reason(experts: ExpertsSpec) -> str | None:
    if 0 in (experts.num_experts, experts.in_features, experts.intermediate_size, experts.out_features):
        return "the CPU kernels do not support empty weights"
    return find_untraceable_reason(experts)


def forward(args: KernelArgs, saved: Tensor | None) -> Tensor:
    topk_weights, key = _prepare_args(args)
    if _prefers_matrix_unit(key):
        return torch_target.forward(args, saved)
    layout = build_layout(key)
    y = torch_compat.allocate_matrix(args.x, key.token_count, layout.template.out_features, args.x.dtype)
    call = KernelCall.from_buffer_copy(layout.template)
    call.result, call.saved = y.data_ptr(), 0 if saved is None else saved.data_ptr()
    _run_call(layout, call, args, topk_weights, ())
    return y


def backward(args: KernelArgs, saved: Tensor, grad_y: Tensor, gradients: Gradients) -> None:
    topk_weights, key = _prepare_args(args)
    saved_shape = get_pre_activation_shape(args.experts, args.topk_ids.numel(), args.max_expert_load)
    validation.check_tensor("saved", saved, saved_shape, args.x.dtype)
    validation.check_tensor("grad_y", grad_y, (key.token_count, args.experts.out_features), args.x.dtype)
    if _prefers_matrix_unit(key):
        torch_target.backward(args, saved, grad_y, gradients)
        return
    grad_weights = None if gradients.topk_weights is None else torch.empty_like(topk_weights, dtype=torch.float32)
    key = key._replace(is_backward=True, gradients=gradients.get_expert_strides(), has_result=gradients.x is not None)
    while True:  # a wave contains whole experts, so a load above `wave_rows` needs a second layout
        layout = build_layout(key)
        call = KernelCall.from_buffer_copy(layout.template)
        call.saved, call.grad_y = saved.data_ptr(), grad_y.data_ptr()
        call.result = 0 if gradients.x is None else gradients.x.data_ptr()
        call.grad_weights = 0 if grad_weights is None else grad_weights.data_ptr()
        max_load = _run_call(layout, call, args, topk_weights, gradients.expert_weights.values())
        if max_load <= call.wave_rows:
            break
        key = key._replace(min_wave_rows=round_up(max_load, heuristics.BLOCK_ROWS))
    if gradients.topk_weights is not None and grad_weights is not None:
        gradients.topk_weights.copy_(grad_weights)


def apply_linears(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
    """Return `F.linear` of a contiguous x with each weight and bias. Each block of rows is one parallel region."""
    validation.check_linears(x, weights, biases)
    (row_count, depth), widths, itemsize = x.shape, [weight.shape[0] for weight in weights], x.itemsize
    results = [torch_compat.allocate_matrix(x, row_count, width, x.dtype) for width in widths]
    host, thread_count = instruction_set.get_host_instruction_set(), torch.get_num_threads()
    first_row = 0
    for remaining_blocks in range(divide_up(row_count, heuristics.BLOCK_ROWS), 0, -1):
        block_rows = divide_up(row_count - first_row, remaining_blocks)
        layout = build_linear_layout(host, _DTYPE_NAMES[x.dtype], block_rows, depth, sum(widths), thread_count)
        linears = array.array("q")  # of LinearArgs
        for weight, bias, result, width in zip(weights, biases, results, widths, strict=True):
            result_address = result.data_ptr() + first_row * width * itemsize
            linears.extend((weight.data_ptr(), 0 if bias is None else bias.data_ptr(), result_address, width))
        call, memory = KernelCall.from_buffer_copy(layout.template), workspace.get_workspace(layout.workspace_size)
        call.x, call.workspace = x.data_ptr() + first_row * depth * itemsize, memory.address
        call.matrices, call.linear_count = linears.buffer_info()[0], len(widths)
        thread_pool.run_parallel_program(layout.run_call, ctypes.addressof(call), call.thread_count)
        first_row += block_rows
    return results


def _prepare_args(args: KernelArgs) -> tuple[Tensor, LayoutKey]:
    """Check the tensors. Return the routing weights in a dtype that the kernels read, and the key of a forward."""
    validation.check_args(args)
    host, (token_count, top_k) = instruction_set.get_host_instruction_set(), args.topk_ids.shape
    assert host is not None
    topk_weights, dtype = args.topk_weights, _DTYPE_NAMES[args.x.dtype]
    routing_dtype = dtype
    if topk_weights.dtype != args.x.dtype:
        topk_weights, routing_dtype = topk_weights.float(), "float32"
    id_size, thread_count = args.topk_ids.itemsize, torch.get_num_threads()
    return topk_weights, LayoutKey(args.experts, host, dtype, routing_dtype, id_size, token_count, top_k, thread_count)


def _prefers_matrix_unit(key: LayoutKey) -> bool:
    """Return whether to use the torch target. It depends only on shapes, so a forward and its backward agree."""
    if key.dtype not in key.instruction_set.matrix_unit_dtypes:
        return False
    return key.token_count * key.top_k >= heuristics.MATRIX_UNIT_MIN_LOAD * key.experts.num_experts


def _run_call(
    layout: CallLayout, call: KernelCall, args: KernelArgs, topk_weights: Tensor, gradient_views: Iterable[Tensor]
) -> int:
    """Return the largest load."""
    addresses = array.array("q", map(Tensor.data_ptr, (*gradient_views, *args.params)))
    call.tensors = addresses.buffer_info()[0]
    call.x, call.topk_ids, call.topk_weights = args.x.data_ptr(), args.topk_ids.data_ptr(), topk_weights.data_ptr()
    if 0 in addresses or not (call.x and call.topk_ids and call.topk_weights):
        raise ValueError("a tensor of the layer has no memory: its storage was freed or never allocated")
    call.capacity = (
        args.topk_ids.numel() if args.max_expert_load is None else min(args.max_expert_load, args.topk_ids.numel())
    )
    memory = workspace.get_workspace(layout.workspace_size)
    call.workspace = memory.address
    max_load = thread_pool.run_parallel_program(layout.run_call, ctypes.addressof(call), call.thread_count)
    args.check_max_load(max_load)
    return max_load
