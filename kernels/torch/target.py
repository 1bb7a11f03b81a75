"""The target on plain PyTorch operators. It runs one segment of the slots at a time, from gather to combine."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_compile import torch_compat
from moe_compile.description import ExpertsSpec, ExpertWeight, Projection
from moe_compile.kernels.gate_up_layout import find_gate_up_layout
from moe_compile.kernels.interface import Gradients, KernelArgs
from moe_compile.kernels.torch.grouped_gemm import Segment, split_into_segments


def find_unsupported_reason(device: torch.device, experts: ExpertsSpec | None) -> None:
    """Return None: this target supports every layer."""


def _get_activation_dtype(matmul_dtype: torch.dtype) -> torch.dtype:
    """Upcast float16: a description omits the casts and scaling that may keep the user's activation in its range."""
    return torch.float32 if matmul_dtype == torch.float16 else matmul_dtype


def forward(args: KernelArgs, saved: Tensor | None) -> Tensor:
    y = args.x.new_zeros(len(args.x), args.experts.out_features, dtype=torch.promote_types(args.x.dtype, torch.float32))
    with torch_compat.disable_autocast():
        for segment in split_into_segments(args):
            segment.scatter_add(_run_segment(segment, None if saved is None else saved[segment.slots]), y)
    return y.to(args.x.dtype)


def _run_segment(segment: Segment, saved: Tensor | None) -> Tensor:
    """Return the weighted output of each slot, and write the pre-activations to `saved` unless it is None."""
    experts, rows = segment.args.experts, segment.gather_rows(segment.args.x)
    ups, activation_dtype = find_gate_up_layout(experts), _get_activation_dtype(rows.dtype)
    # Without a bias the routing weight may scale the matmul's input or its output, whichever has fewer features.
    prefers_hidden = experts.down.bias is None and experts.intermediate_size < experts.out_features
    prefers_hidden = prefers_hidden and not experts.requires_scaled_output(rows.dtype)
    scales_hidden = prefers_hidden or experts.requires_scaled_hidden(rows.dtype)
    if experts.score_first:
        rows *= segment.row_weights
    products = ups.split_results([segment.apply_linear(rows, matrix, saved is None) for matrix in ups.matrices])
    pre_activations = list(map(segment.add_bias, products, experts.ups))
    if saved is not None:
        for saved_values, values in zip(saved.chunk(len(pre_activations), 1), pre_activations, strict=True):
            saved_values.copy_(values[: segment.size])
    hidden = experts.activation(*(values.to(activation_dtype) for values in pre_activations)).to(activation_dtype)
    if scales_hidden and not experts.score_first:
        hidden *= segment.row_weights
    out = segment.add_bias(segment.apply_linear(hidden.to(rows.dtype), experts.down.weight), experts.down)
    return out if scales_hidden or experts.score_first else out.mul_(segment.row_weights)


def backward(args: KernelArgs, saved: Tensor, grad_y: Tensor, gradients: Gradients) -> None:
    acc_dtype = torch.promote_types(args.x.dtype, torch.float32)
    grad_x = None if gradients.x is None else torch.zeros_like(gradients.x, dtype=acc_dtype)
    if gradients.topk_weights is not None:
        gradients.topk_weights.zero_()
    unused_experts = set(range(args.experts.num_experts))
    with torch_compat.disable_autocast():
        for segment in split_into_segments(args):
            _run_segment_backward(segment, saved[segment.slots], grad_y, gradients, grad_x)
            unused_experts.difference_update(segment.expert_ids)
    for expert in unused_experts:
        for buffer in gradients.expert_weights.values():
            buffer[expert].zero_()
    if gradients.x is not None and grad_x is not None:
        gradients.x.copy_(grad_x)


def _run_segment_backward(
    segment: Segment, pre_activations: Tensor, grad_y: Tensor, gradients: Gradients, grad_x: Tensor | None
) -> None:
    args, size, dtype = segment.args, segment.size, segment.matmuls.dtype
    row_weights = segment.row_weights[:size]
    experts, score_first = args.experts, args.experts.score_first

    def write_bias_gradient(projection: Projection, terms: Tensor, scale: Tensor | None = None) -> None:
        if projection.bias in gradients.expert_weights:
            terms = terms if scale is None else terms * scale
            for expert, expert_terms in zip(segment.expert_ids, terms.split(segment.loads), strict=True):
                gradients.expert_weights[projection.bias][expert] = expert_terms.sum(0, dtype=row_weights.dtype)

    def write_matrix_gradient(matrix: ExpertWeight, grads: Tensor, rows: Tensor) -> None:
        for weight, buffer in gradients.expert_weights.items():
            # A joined matrix has the offset of one of its two weights.
            if (weight.param_index, weight.offset) == (matrix.param_index, matrix.offset):
                stacked = buffer.as_strided((experts.num_experts, *matrix.shape), (buffer.stride(0), *matrix.strides))
                operands = grads[:size].split(segment.loads), rows.split(segment.loads)
                for expert, expert_grads, expert_rows in zip(segment.expert_ids, *operands, strict=True):
                    segment.matmuls.write_weight_gradient(expert_grads, expert_rows, stacked[expert])

    scales_output, activation_dtype = experts.requires_scaled_output(dtype), _get_activation_dtype(dtype)
    grad_out = segment.gather_rows(grad_y)
    grad_down = (grad_out * segment.row_weights).to(dtype) if scales_output else grad_out
    grad_hidden = segment.compute_input_gradient(grad_down, experts.down.weight).contiguous().to(activation_dtype)
    grad_out, scales_hidden = grad_out[:size], not (score_first or scales_output)
    with torch_compat.enable_autograd_in_op():
        inputs = [
            values.to(activation_dtype, copy=values.is_inference()).detach().requires_grad_()
            for values in pre_activations.chunk(len(experts.ups), 1)
        ]
        hidden = experts.activation(*inputs).to(activation_dtype)
        scaled = (grad_hidden * row_weights).to(activation_dtype) if scales_hidden else grad_hidden
        grad_inputs = torch.autograd.grad(hidden, inputs, scaled) if hidden.requires_grad else [x * 0 for x in inputs]
    hidden = hidden.detach()
    write_matrix_gradient(experts.down.weight, grad_down, (hidden * row_weights if scales_hidden else hidden).to(dtype))
    write_bias_gradient(experts.down, grad_out, None if score_first else row_weights)

    ups, rows = find_gate_up_layout(experts), segment.gather_rows(args.x)[:size]
    grads = [rows.new_zeros(len(segment.tokens), matrix.shape[0]) for matrix in ups.matrices]
    for up, view, grad in zip(experts.ups, ups.split_results(grads), grad_inputs, strict=True):
        view[:size] = grad
        write_bias_gradient(up, grad)
    for matrix, grad in zip(ups.matrices, grads, strict=True):
        write_matrix_gradient(matrix, grad, (rows * row_weights).to(dtype) if score_first else rows)
    if grad_x is not None or (score_first and gradients.topk_weights is not None):
        terms = list(map(segment.compute_input_gradient, grads, ups.matrices))
        grad_rows = sum(terms[1:], terms[0])
        if grad_x is not None:
            segment.scatter_add(grad_rows * row_weights if score_first else grad_rows, grad_x)

    if gradients.topk_weights is not None:
        # The routing weight's gradient is computed from `hidden`, so the experts' outputs need not be saved.
        factors = (grad_rows, rows) if score_first else (grad_hidden, hidden)
        if scales_output:  # `grad_hidden` includes the routing weight, which may be zero
            padded = F.pad(hidden.to(dtype), (0, 0, 0, len(segment.tokens) - size))
            factors = (segment.apply_linear(padded, experts.down.weight)[:size], grad_out)
        grad_weights = (factors[0].to(activation_dtype) * factors[1]).sum(1, dtype=row_weights.dtype)
        if experts.down.bias is not None and not score_first:
            biases = segment.add_bias(torch.zeros_like(grad_out), experts.down)
            grad_weights += (grad_out * biases).sum(1, dtype=row_weights.dtype)
        gradients.topk_weights.view(-1)[segment.assignments] = grad_weights.to(gradients.topk_weights.dtype)
