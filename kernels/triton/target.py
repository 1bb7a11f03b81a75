"""The Triton target: the sequence of launches in a forward and a backward, planned once for each shape."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from moe_compile import torch_compat
from moe_compile.description import ExpertsSpec, ExpertWeight
from moe_compile.kernels.activation_trace import find_untraceable_reason
from moe_compile.kernels.integer_math import divide_up
from moe_compile.kernels.interface import Gradients, KernelArgs
from moe_compile.kernels.triton import device_properties, gemv, grouped_gemm, persistent_gemm, weight_gradients
from moe_compile.kernels.triton.address_table import get_address_table
from moe_compile.kernels.triton.combine import plan_combine, plan_topk_weights_gradient
from moe_compile.kernels.triton.dispatch import DispatchTables, plan_sort
from moe_compile.kernels.triton.heuristics import DeviceProperties, LayerTiles, Tile, choose_tier, choose_tiles
from moe_compile.kernels.triton.kernel_spec import make_kernel_spec
from moe_compile.kernels.triton.launch import BufferRef, LaunchPlan
from moe_compile.kernels.triton.operands import LayerCall, Operand, RowMatrix

_get_dtype, _get_misalignment = operator.attrgetter("dtype"), (15).__and__  # address % 16, with no Python frame


class _GradientLayout(NamedTuple):
    """The gradients that a backward computes."""

    x: bool
    topk_weights: bool
    views: tuple[tuple[ExpertWeight, int], ...]  # with the expert stride of each gradient


def find_unsupported_reason(device: torch.device, experts: ExpertsSpec | None) -> str | None:
    reason = device_properties.find_unsupported_device_reason(device)
    return reason if reason or experts is None else find_untraceable_reason(experts)


def forward(args: KernelArgs, saved: Tensor | None, gpu: DeviceProperties | None = None) -> Tensor:
    """Return the layer's output. `gpu` overrides the properties of the tensors' device, to try another tile table."""
    x = args.x
    if _is_on_other_device(x):
        with torch.cuda.device(x.device):
            return forward(args, saved, gpu)
    y = torch_compat.allocate_matrix(x, x.shape[0], args.experts.down.weight.shape[0], x.dtype)
    _run_launches(args, gpu, _plan_forward, saved is not None, (y,) if saved is None else (y, saved))
    return y


def backward(
    args: KernelArgs, saved: Tensor, grad_y: Tensor, gradients: Gradients, gpu: DeviceProperties | None = None
) -> None:
    if _is_on_other_device(args.x):
        with torch.cuda.device(args.x.device):
            return backward(args, saved, grad_y, gradients, gpu)
    outputs = [tensor for tensor in (gradients.x, gradients.topk_weights) if tensor is not None]
    layout = _GradientLayout(
        gradients.x is not None, gradients.topk_weights is not None, gradients.get_expert_strides()
    )
    operands = saved, grad_y, *outputs, *gradients.expert_weights.values()
    return _run_launches(args, gpu, _plan_backward, layout, operands)


def _is_on_other_device(tensor: Tensor) -> bool:
    """Return whether `tensor` is on another GPU than the current one, on which Triton launches."""
    return tensor.is_cuda and tensor.get_device() != torch_compat.get_cuda_device_index()


def _run_launches(
    args: KernelArgs, gpu: DeviceProperties | None, add_launches: Callable[..., None],
    plan_argument: bool | _GradientLayout, operands: tuple[Tensor, ...],
) -> None:  # fmt: skip
    x, params = args.x, args.params
    spec = make_kernel_spec(args.experts)
    tensors = [x, args.topk_ids, args.topk_weights, *[params[index] for index in spec.stacked_params]]
    is_table_aligned = False
    if spec.needs_address_table:
        entries, is_table_aligned = get_address_table(params)
        tensors.append(entries)
    tensors += operands
    addresses = list(map(Tensor.data_ptr, tensors))
    dtypes, misalignments = tuple(map(_get_dtype, tensors)), tuple(map(_get_misalignment, addresses))
    launches = _plan_launches(
        add_launches, plan_argument, gpu or device_properties.get_device_properties(x.device), args.experts,
        args.topk_ids.shape, args.max_expert_load, device_properties.get_dot_precision(x.dtype), is_table_aligned,
        dtypes, misalignments,
    )  # fmt: skip
    if not device_properties.INTERPRETED:
        return launches.run(tensors, addresses)
    with numpy.errstate(all="ignore"):  # the interpreter's numpy would warn of values that a mask discards
        return launches.run(tensors, addresses)


@functools.lru_cache(maxsize=2048)
def _plan_launches(
    add_launches: Callable[..., None], plan_argument: bool | _GradientLayout, gpu: DeviceProperties,
    experts: ExpertsSpec, ids_shape: tuple[int, ...], capacity: int | None, precision: str, is_table_aligned: bool,
    dtypes: tuple[torch.dtype, ...], misalignments: tuple[int, ...],
) -> LaunchPlan:  # fmt: skip
    """Build a launch plan, which depends only on these arguments. `misalignments` are the addresses modulo 16."""
    spec, (token_count, top_k), H = make_kernel_spec(experts), ids_shape, experts.in_features
    tensor_infos = zip(dtypes, misalignments, strict=True)
    buffers = (BufferRef(index, dtype, 0, misalignment) for index, (dtype, misalignment) in enumerate(tensor_infos))
    x, topk_ids, topk_weights = RowMatrix(next(buffers), token_count, H, H), next(buffers), next(buffers)
    call = LayerCall(
        LaunchPlan(gpu), spec, token_count, top_k, capacity, precision, x, topk_ids, topk_weights,
        stacked_params={index: next(buffers) for index in spec.stacked_params},
        address_table=next(buffers) if spec.needs_address_table else None, is_table_aligned=is_table_aligned,
    )  # fmt: skip
    add_launches(call, plan_argument, buffers)
    return call.launches


def _plan_forward(call: LayerCall, training: bool, buffers: Iterator[BufferRef]) -> None:
    experts, y = call.spec.experts, next(buffers)
    saved = _get_saved_rows(call, next(buffers)) if training else None
    tier, tiles = _choose_call_tiles(call, training, [saved] if saved else [])
    if tier == "gemv":
        gemv.plan_gemv(call, y, tiles)
        return
    dispatch = plan_sort(call, tiles.up)
    hidden = call.allocate_rows(call.slot_count, experts.intermediate_size)
    out = call.allocate_rows(call.slot_count, experts.out_features)
    _select_gemm(tiles.up).plan_up(call, dispatch, hidden, saved, tiles.up)
    weight, bias = call.get_operand(experts.down.weight), call.get_operand(experts.down.bias)
    _select_gemm(tiles.down).plan_down(call, dispatch, hidden, [weight], bias, out, tiles.down)
    plan_combine(call, dispatch, out, y, weighted=call.scales_output)


def _plan_backward(call: LayerCall, layout: _GradientLayout, buffers: Iterator[BufferRef]) -> None:
    spec, experts, slot_count = call.spec, call.spec.experts, call.slot_count
    I, down = experts.intermediate_size, experts.down
    saved = _get_saved_rows(call, next(buffers))
    grad_y = RowMatrix(next(buffers), call.token_count, experts.out_features, experts.out_features)
    grad_x, grad_topk_weights = (next(buffers) if is_needed else None for is_needed in layout[:2])
    grad_buffers = {view: (next(buffers), expert_stride) for view, expert_stride in layout.views}

    def get_grad_operand(view: ExpertWeight, layout_view: ExpertWeight) -> Operand:
        """Return the gradient buffer of `view` as an operand with the shape and strides of `layout_view`."""
        buffer, expert_stride = grad_buffers[view]
        matrix_layout = call.get_operand(layout_view).layout
        return Operand(buffer, matrix_layout._replace(offset=0, expert_stride=expert_stride, table_index=-1))

    _, tiles = _choose_call_tiles(call, True, [saved, grad_y])
    score_first, score_last = experts.score_first, not experts.score_first
    # If the routing weight scales the expert's input, its gradient is x · the gradient of that input.
    needs_grad_inputs = grad_x is not None or (score_first and grad_topk_weights is not None)
    needs_grads = needs_grad_inputs or any(up.weight in grad_buffers or up.bias in grad_buffers for up in experts.ups)
    needs_partials = score_last and grad_topk_weights is not None

    dispatch = plan_sort(call, tiles.up)  # stable, so these are the forward's slots
    if down.bias is not None and down.bias in grad_buffers:
        out = get_grad_operand(down.bias, down.bias)
        weight_gradients.plan_bias_gradient(call, dispatch, grad_y, 1, out, by_token=True, weighted=score_last)
    if not (needs_grads or down.weight in grad_buffers or needs_partials):
        return
    tile_count = divide_up(I, tiles.hidden.block_n)
    partials_buffer = call.launches.allocate(torch.float32, slot_count, tile_count)
    partials = RowMatrix(partials_buffer, slot_count, tile_count, tile_count)
    grads = call.allocate_rows(slot_count, saved.column_count) if needs_grads else None
    hidden = call.allocate_rows(slot_count, I) if down.weight in grad_buffers else None
    outputs = grouped_gemm.HiddenGradients(grads, hidden, partials if needs_partials else None)
    grouped_gemm.plan_hidden_gradient(call, dispatch, saved, grad_y, outputs, tiles.hidden)
    if hidden is not None:
        out = get_grad_operand(down.weight, down.weight).transpose()
        weighted = experts.requires_scaled_output(grad_y.buffer.dtype)
        _plan_weight_gradient(call, dispatch, hidden, grad_y, out, weighted, tiles.weight)
        call.launches.release(hidden.buffer)
    if score_last and grad_topk_weights is not None:
        token_rows = None if down.bias is None else grad_y
        bias = call.get_operand(down.bias)
        plan_topk_weights_gradient(call, dispatch, grad_topk_weights, partials, token_rows, None, bias)
    if grads is None:
        return

    weights = spec.merged_up_weights
    for up, weight, grad_slice in zip(experts.ups, weights, grads.split_columns(len(weights)), strict=False):
        if up.weight in grad_buffers:
            out = get_grad_operand(up.weight, weight)
            _plan_weight_gradient(call, dispatch, grad_slice, call.x, out, score_first, tiles.weight)
    for index, up in enumerate(experts.ups):
        if up.bias is not None and up.bias in grad_buffers:
            start, step = (index, 2) if spec.is_interleaved else (index * I, 1)
            source, out = grads._replace(buffer=grads.buffer.advance(start)), get_grad_operand(up.bias, up.bias)
            weight_gradients.plan_bias_gradient(call, dispatch, source, step, out, by_token=False, weighted=False)

    if needs_grad_inputs:
        operands = [call.get_operand(weight).transpose() for weight in weights]
        grad_inputs = call.allocate_rows(slot_count, experts.in_features)
        gemm = _select_gemm(tiles.down) if len(operands) == 1 else grouped_gemm
        gemm.plan_down(call, dispatch, grads, operands, Operand(), grad_inputs, tiles.down)
        if grad_x is not None:
            plan_combine(call, dispatch, grad_inputs, grad_x, weighted=score_first)
        if score_first and grad_topk_weights is not None:
            plan_topk_weights_gradient(call, dispatch, grad_topk_weights, None, call.x, grad_inputs, Operand())


def _select_gemm(tile: Tile) -> ModuleType:
    return persistent_gemm if tile.persistent else grouped_gemm


def _plan_weight_gradient(
    call: LayerCall, dispatch: DispatchTables, slot_rows: RowMatrix, token_rows: RowMatrix,
    out: Operand, weighted: bool, tile: Tile,
) -> None:  # fmt: skip
    if tile.persistent and not weighted and (view := call.find_tma_view(out)):
        slots_left = out.layout.in_stride == 1
        persistent_gemm.plan_weight_gradient(call, dispatch, slot_rows, token_rows, view, slots_left, tile)
    else:
        weight_gradients.plan_weight_gradient(call, dispatch, slot_rows, token_rows, out, weighted, tile)


def _get_saved_rows(call: LayerCall, buffer: BufferRef) -> RowMatrix:
    column_count = len(call.spec.experts.ups) * call.spec.experts.intermediate_size
    return RowMatrix(buffer, call.slot_count, column_count, column_count)


def _choose_call_tiles(call: LayerCall, training: bool, extra_matrices: list[RowMatrix]) -> tuple[str, LayerTiles]:
    """Return the tier and the tiles of `call`. `extra_matrices` are its activations besides x and the workspace."""
    spec, experts, itemsize = call.spec, call.spec.experts, call.x.buffer.dtype.itemsize
    feature_sizes = (experts.in_features, experts.intermediate_size, experts.out_features)
    operands = [call.get_operand(view) for view in (*spec.up_weights, *spec.merged_up_weights, experts.down.weight)]
    tma_addressable = (
        not any(size * itemsize % 16 for size in feature_sizes)
        and 0 < call.slot_count <= persistent_gemm.MAX_ROWS.value
        and all(matrix.is_tma_addressable for matrix in (call.x, *extra_matrices))
        and all(map(call.find_tma_view, operands))
    )
    shape = spec.create_shape(itemsize, call.precision, call.top_k, tma_addressable)
    row_count = min(call.assignment_count, call.slot_count)
    tier = choose_tier(call.assignment_count, call.slot_count, experts.num_experts, training)
    return tier, choose_tiles(call.launches.gpu, shape, tier, call.assignment_count if tier == "gemv" else row_count)
