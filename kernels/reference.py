"""The plain-PyTorch definition of a layer, which every other target is tested against."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_compile import torch_compat
from moe_compile.description import ExpertsSpec, ExpertWeight
from moe_compile.kernels.interface import Gradients, KernelArgs


def compute_layer(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, params: Sequence[Tensor], experts: ExpertsSpec
) -> Tensor:
    """Return y [T, out_features] for x [T, H] and `topk_ids`, `topk_weights` [T, k]. It is differentiable."""
    views = _get_expert_views(params, experts)
    outputs = x.new_zeros(*topk_ids.shape, experts.out_features)  # [T, k, H]
    # With no assignment at all, the experts run on no rows, so that y still depends on every input.
    skips_unused = experts.skips_unused and bool(((topk_ids >= 0) & (topk_ids < experts.num_experts)).any())
    for expert in range(experts.num_experts):
        token, choice = (topk_ids == expert).nonzero(as_tuple=True)
        if not skips_unused or len(token):
            outputs[token, choice] = _run_expert(x[token], topk_weights[token, choice, None], views[expert], experts)
    return outputs.sum(1).to(x.dtype)


def compute_dense_layer(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, params: Sequence[Tensor], experts: ExpertsSpec
) -> Tensor:
    """Compute the layer in static shapes, for `vmap` and tracers. Every expert runs on every token, under a mask."""
    if experts.score_first:  # the expert is not linear in the routing weight, so each assignment needs its own row
        x, topk_ids, topk_weights = x[:, None], topk_ids[..., None], topk_weights[..., None]
    y = x.new_zeros((), dtype=torch.promote_types(x.dtype, torch.float32))
    for expert, views in enumerate(_get_expert_views(params, experts)):
        is_assigned = topk_ids == expert
        row_mask = is_assigned.any(-1, keepdim=True)
        row_weights = topk_weights.where(is_assigned, 0).sum(-1, keepdim=True)
        y = y + _run_expert(x.where(row_mask, 0), row_weights, views, experts, row_mask).where(row_mask, 0)
    return (y.sum(1) if experts.score_first else y).to(x.dtype)


def find_unsupported_reason(device: torch.device, experts: ExpertsSpec | None) -> None:
    """Return None: the reference supports every layer."""


def forward(args: KernelArgs, saved: Tensor | None) -> Tensor:
    with torch_compat.disable_autocast():
        return compute_layer(args.x, args.topk_ids, args.topk_weights, args.params, args.experts)


def backward(args: KernelArgs, saved: Tensor, grad_y: Tensor, gradients: Gradients) -> None:
    """Recompute the layer, and differentiate it with autograd."""
    with torch_compat.enable_autograd_in_op(), torch_compat.disable_autocast():
        x, topk_weights, *params = (
            tensor.detach().requires_grad_() for tensor in (args.x, args.topk_weights, *args.params)
        )
        y = compute_layer(x, args.topk_ids, topk_weights, params, args.experts)
        grads = torch.autograd.grad(y, (x, topk_weights, *params), grad_y, materialize_grads=True)
    for buffer, grad in zip((gradients.x, gradients.topk_weights), grads[:2], strict=True):
        if buffer is not None:
            buffer.copy_(grad)
    grad_params = [grad.contiguous() for grad in grads[2:]]
    for weight, view in gradients.expert_weights.items():
        view.copy_(weight.stack(grad_params, args.experts.num_experts))


def _get_expert_views(params: Sequence[Tensor], experts: ExpertsSpec) -> list[dict[ExpertWeight | None, Tensor]]:
    """Return each expert's matrices and biases."""
    views = {weight: weight.unbind(params, experts.num_experts) for weight in experts.get_weights()}
    return [{weight: tensors[expert] for weight, tensors in views.items()} for expert in range(experts.num_experts)]


def _run_expert(
    rows: Tensor, row_weights: Tensor, views: dict[ExpertWeight | None, Tensor], experts: ExpertsSpec,
    row_mask: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Return one expert's weighted output. Outside `row_mask`, the activation's derivative reaches no gradient."""
    dtype = rows.dtype
    if experts.score_first:
        rows = (rows * row_weights).to(dtype)
    pre_activations = [F.linear(rows, views[up.weight], views.get(up.bias)) for up in experts.ups]
    if row_mask is not None:
        pre_activations = [values.where(row_mask, 0) for values in pre_activations]
    scales_hidden = experts.requires_scaled_hidden(dtype)
    if scales_hidden:
        hidden = (experts.activation(*(values.float() for values in pre_activations)) * row_weights).to(dtype)
    else:
        hidden = experts.activation(*pre_activations).to(dtype)
    if row_mask is not None:
        hidden = hidden.where(row_mask, 0)
    output = F.linear(hidden, views[experts.down.weight], views.get(experts.down.bias))
    return (output if experts.score_first or scales_hidden else output * row_weights).to(dtype)
