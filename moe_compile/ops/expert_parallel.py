"""The operators of an expert-parallel layer.

The forward and the backward are one opaque operator each, which contains both the collectives and the experts' kernels.
A compiler therefore cannot move a wait ahead of the work that is meant to overlap it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_compile import torch_compat
from moe_compile.description import ExpertsSpec, cast_parameters, decode_spec
from moe_compile.errors import MoECompileError
from moe_compile.kernels.registry import AUTO, choose_target
from moe_compile.ops import all_to_all, fused_experts
from moe_compile.ops.all_to_all import ExchangeLayout, GradientMode, RowBatch
from moe_compile.ops.expert_shards import shard_experts

_library = torch.library.Library("moe_compile", "FRAGMENT")
_SHARD_SCHEMA = "Tensor[] params, str description, str kernels, str key"
_library.define(
    f"experts_parallel(Tensor x, Tensor ids, Tensor weights, {_SHARD_SCHEMA}, SymInt? bound, bool has_tokens, "
    "int gradient_mode) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides),
)
_library.define(
    f"experts_parallel_backward(Tensor grad_y, Tensor[] saved, {_SHARD_SCHEMA}, int[] gradient_keys) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides),
)


class _ParallelSettings(NamedTuple):
    """The arguments of `experts_parallel` that follow its tensors."""

    description: str  # of this rank's experts
    kernels: str
    group_key: str
    max_expert_load: int | None
    has_tokens: bool
    gradient_mode: int


def run_layer(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    params: Sequence[Tensor],
    experts: ExpertsSpec,
    max_expert_load: int | None,
    kernels: str,
    group_key: str,
    has_tokens: bool = True,
) -> Tensor:
    """Return y for this rank's tokens, computed in x's dtype. `params` are this rank's shards of all `experts`."""
    group = all_to_all.get_group(group_key)
    local_experts, params = shard_experts(experts, params, group.rank, group.size)
    if has_tokens:
        params = cast_parameters(params, x.dtype)
    gradient_mode = GradientMode.NONE
    if torch.is_grad_enabled() and (x.requires_grad or topk_weights.requires_grad):
        gradient_mode = GradientMode.ALL
    elif torch.is_grad_enabled() and any(param.requires_grad for param in params):
        gradient_mode = GradientMode.PARAMETERS
    description = local_experts.encode()
    settings = _ParallelSettings(description, kernels, group_key, max_expert_load, has_tokens, int(gradient_mode))
    return _ParallelLayer.apply(settings, x, topk_ids, topk_weights.to(all_to_all.get_weight_dtype(x.dtype)), *params)


def run_without_tokens(x: Tensor, params: Sequence[Tensor], experts: ExpertsSpec, group_key: str) -> Tensor:
    """Run the layer for x [0, H] on a rank that has not run its router. The other ranks set the dtype and gradients."""
    topk_ids, topk_weights = x.new_zeros(0, 1, dtype=torch.int64), x.new_zeros(0, 1).requires_grad_()
    return run_layer(x, topk_ids, topk_weights, params, experts, None, AUTO, group_key, has_tokens=False)


class _ParallelLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: _ParallelSettings, x: Tensor, ids: Tensor, weights: Tensor, *params: Tensor
    ) -> Tensor:
        y, *saved = torch.ops.moe_compile.experts_parallel.default(x, ids, weights, list(params), *settings)
        if not saved:
            ctx.mark_non_differentiable(y)
            return y
        if not settings.has_tokens:
            layout, _, _ = all_to_all.split_saved(saved)
            settings = settings._replace(gradient_mode=all_to_all.get_gradient_mode(layout.table))
        ctx.settings, ctx.saved_count = settings, len(saved)
        ctx.save_for_backward(*saved, *params)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise MoECompileError("an expert-parallel layer has no second-order derivative: pass create_graph=False")
        settings, tensors = ctx.settings, list(ctx.saved_tensors)
        saved, params = tensors[: ctx.saved_count], tensors[ctx.saved_count :]
        arguments = grad_y, saved, params, settings.description, settings.kernels, settings.group_key
        run_operator = functools.partial(torch.ops.moe_compile.experts_parallel_backward.default, *arguments)
        # The gradients of x and `weights` are exchanged, so a rank cannot omit them even if its backward ignores them.
        needs_inputs = settings.gradient_mode == GradientMode.ALL
        trainable_mask, is_requested = ctx.needs_input_grad[4:], torch_compat.get_gradient_predicate(ctx)

        def needs_param(index: int) -> bool:
            return trainable_mask[index] and is_requested(3 + index)

        grad_x, grad_weights, *grad_params = fused_experts.compute_gradients(
            run_operator, decode_spec(settings.description), needs_inputs, needs_inputs, trainable_mask, needs_param
        )
        return None, grad_x, None, grad_weights, *grad_params


@torch.library.impl(_library, "experts_parallel", "CompositeExplicitAutograd")
def _run_forward(x: Tensor, ids: Tensor, weights: Tensor, params: list[Tensor], *fields: Any) -> list[Tensor]:
    """Return the results of `all_to_all.run_forward`, or only y if there is no backward."""
    settings = _ParallelSettings(*fields)
    y, *saved = all_to_all.run_forward(
        x, ids, weights, functools.partial(_run_batch, params, settings), all_to_all.get_group(settings.group_key),
        experts_per_rank=decode_spec(settings.description).num_experts, max_expert_load=settings.max_expert_load,
        has_tokens=settings.has_tokens, gradient_mode=settings.gradient_mode,
    )  # fmt: skip
    layout, _, _ = all_to_all.split_saved(saved)
    return [y] if all_to_all.get_gradient_mode(layout.table) == GradientMode.NONE else [y, *saved]


@torch.library.register_fake("moe_compile::experts_parallel", lib=_library)
def _(x: Tensor, ids: Tensor, weights: Tensor, params: list[Tensor], *fields: Any) -> list[Tensor]:
    settings = _ParallelSettings(*fields)
    y = x.new_empty(x.shape[0], decode_spec(settings.description).out_features)
    if settings.gradient_mode == GradientMode.NONE:
        return [y]
    indices = ids.new_empty(0, dtype=torch.int64)
    table = all_to_all.create_table(all_to_all.get_group(settings.group_key))
    token_indices = indices.new_empty(torch_compat.create_unbacked_size(x))
    saved = [*ExchangeLayout(indices.new_empty(ids.shape), token_indices, table)]
    for size in (torch_compat.create_unbacked_size(x), torch_compat.create_unbacked_size(x)):
        batch = RowBatch(x.new_empty(size, x.shape[1]), indices.new_empty(size, 1), weights.new_empty(size, 1))
        saved += _run_batch(params, settings, batch)[1:]
    return [y, *saved]


@torch.library.impl(_library, "experts_parallel_backward", "CompositeExplicitAutograd")
def _run_backward(
    grad_y: Tensor, saved: list[Tensor], params: list[Tensor], description: str, kernels: str, key: str,
    gradient_keys: list[int],
) -> list[Tensor]:  # fmt: skip
    """Return one gradient for each of `gradient_keys`, which are the `keys` of `moe_compile::experts_backward`."""
    params = cast_parameters(params, grad_y.dtype)
    run_experts = functools.partial(_run_batch_backward, params, description, kernels, gradient_keys)
    return all_to_all.run_backward(grad_y, saved, run_experts, all_to_all.get_group(key))


@torch.library.register_fake("moe_compile::experts_parallel_backward", lib=_library)
def _(grad_y: Tensor, saved: list[Tensor], params: list[Tensor], *settings: Any) -> list[Tensor]:
    """Return gradients with the shapes of those of an unsharded layer over this rank's tokens."""
    description, kernels, _, gradient_keys = settings
    layout, (x, _, weights, batch_saved), _ = all_to_all.split_saved(saved)
    tokens = x.new_empty(grad_y.shape[0], x.shape[1]), layout.slots, weights.new_empty(layout.slots.shape)
    return _run_batch_backward(params, description, kernels, gradient_keys, grad_y, *tokens, batch_saved)


def _run_batch(params: list[Tensor], settings: _ParallelSettings, batch: RowBatch) -> list[Tensor]:
    """Return y. If there is a backward, also return the batch's fields and the target's saved tensor."""
    target = choose_target(settings.kernels, batch.x.device, batch.x.dtype, decode_spec(settings.description))
    params = params if settings.has_tokens else cast_parameters(params, batch.x.dtype)
    if settings.gradient_mode == GradientMode.NONE:
        return [torch.ops.moe_compile.experts.default(*batch, params, settings.description, None, target)]
    y, saved = torch.ops.moe_compile.experts_forward.default(*batch, params, settings.description, None, target)
    return [y, *batch, saved]


def _run_batch_backward(
    params: list[Tensor], description: str, kernels: str, gradient_keys: list[int], grad_y: Tensor,
    x: Tensor, ids: Tensor, weights: Tensor, saved: Tensor,
) -> list[Tensor]:  # fmt: skip
    if not gradient_keys:
        return []
    target = choose_target(kernels, x.device, x.dtype, decode_spec(description))
    arguments = x, ids, weights, params, description, None, target
    return torch.ops.moe_compile.experts_backward.default(*arguments, saved, grad_y, gradient_keys)
