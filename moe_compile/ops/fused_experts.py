"""The `moe_compile::` operators.

Front ends emit `layer`. It is composite, so tracing decomposes it into the opaque operators that run the kernels.
The implementations use the schemas' argument names: `ids` and `weights` are the router's top-k ids and weights.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from moe_compile import torch_compat
from moe_compile.description import ExpertsSpec, cast_parameters, decode_spec
from moe_compile.kernels import reference
from moe_compile.kernels.huge_pages import prefer_huge_pages
from moe_compile.kernels.interface import Gradients, KernelArgs
from moe_compile.kernels.registry import AUTO, TARGETS, choose_target
from moe_compile.ops.unused_experts import mark_unused_gradients

log = logging.getLogger(__name__)

_library = torch.library.Library("moe_compile", "FRAGMENT")
_ARGS = "Tensor x, Tensor ids, Tensor weights, Tensor[] params, str experts"
_library.define(f'layer({_ARGS}, SymInt? capacity=None, str kernels="{AUTO}", ScalarType? dtype=None) -> Tensor')
for _schema in (
    f"experts({_ARGS}, SymInt? capacity, str target) -> Tensor",
    f"experts_forward({_ARGS}, SymInt? capacity, str target) -> (Tensor, Tensor)",
    f"experts_backward({_ARGS}, SymInt? capacity, str target, Tensor saved, Tensor grad_y, int[] keys) -> Tensor[]",
):
    _library.define(_schema, tags=(torch.Tag.needs_exact_strides,))  # `params` must stay contiguous

layer = torch.ops.moe_compile.layer.default

_X_KEY, _WEIGHTS_KEY = -2, -1  # the `keys` of these two gradients. That of a weight is its `param_index`


def get_compute_dtype(x: Tensor, params: Sequence[Tensor]) -> torch.dtype:
    """Return the dtype that `F.linear` would run the experts in."""
    device_type, dtype = x.device.type, params[0].dtype
    is_castable = dtype != torch.float64 and torch.amp.is_autocast_available(device_type)
    return torch.get_autocast_dtype(device_type) if is_castable and torch.is_autocast_enabled(device_type) else dtype


@torch.library.impl(_library, "layer", "CompositeImplicitAutograd")
def _run_layer(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    params: list[Tensor],
    experts: str,
    capacity: int | None = None,
    kernels: str = AUTO,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return y [T, out_features] for x [T, H] and `ids`, `weights` [T, k], in `dtype` or else `get_compute_dtype`.

    `capacity` drops nothing: the caller guarantees that no expert's load exceeds it.
    """
    if capacity is not None and torch_compat.is_always_true(capacity > x.shape[0]):
        capacity = None  # E·C slots would be mostly empty, and the dropless layout has T·k
    dtype = dtype or get_compute_dtype(x, params)
    target = choose_target(kernels, x.device, dtype, decode_spec(experts))
    arguments = x.to(dtype), ids, weights, cast_parameters(params, dtype), experts
    if torch_compat.is_forward_mode_or_transformed(x):
        return run_plain_operators(*arguments)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, weights, *params)):
        return torch.ops.moe_compile.experts_forward.default(*arguments, capacity, target)[0]
    return torch.ops.moe_compile.experts.default(*arguments, capacity, target)


def run_plain_operators(x: Tensor, ids: Tensor, weights: Tensor, params: list[Tensor], experts: str) -> Tensor:
    """Run the layer in ATen operators, for derivatives other than the kernels' first-order reverse mode."""
    needs_static_shapes = torch_compat.is_vmap_active() or torch_compat.is_traced(x)
    with torch_compat.disable_autocast():
        compute_layer = reference.compute_dense_layer if needs_static_shapes else reference.compute_layer
        return compute_layer(x, ids, weights, params, decode_spec(experts))


@torch.library.register_vmap("moe_compile::layer", lib=_library)
@torch.compiler.disable  # if Dynamo has skipped the calling frame, it would compile this one
def _(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
    """Run samples that share their parameters as one call. `capacity` applies to each sample."""
    x, ids, weights, params, experts, capacity, *settings = (*args, None) if len(args) == 5 else args
    sample_count = info.batch_size

    def get_samples(tensor: Tensor, dim: int | None) -> Tensor:
        return tensor.expand(sample_count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    tokens = list(map(get_samples, (x, ids, weights), in_dims))
    if any(dim is not None for dim in in_dims[3]):
        samples = zip(*tokens, *map(get_samples, params, in_dims[3]), strict=True)
        return torch.stack([layer(*sample[:3], sample[3:], experts, capacity, *settings) for sample in samples]), 0
    capacity = None if capacity is None else capacity * sample_count
    y = layer(*(tensor.flatten(0, 1) for tensor in tokens), params, experts, capacity, *settings)
    return y.unflatten(0, tokens[0].shape[:2]), 0


def _allocate_y(x: Tensor, ids: Tensor, weights: Tensor, params: list[Tensor], experts: str, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], decode_spec(experts).out_features)


def _allocate_saved(
    x: Tensor, ids: Tensor, weights: Tensor, params: list[Tensor], experts: str, capacity: int | None, target: str
) -> Tensor:
    return x.new_empty(TARGETS[target].get_saved_shape(decode_spec(experts), ids.numel(), capacity))


def _allocate_gradients(
    x: Tensor, weights: Tensor, params: Sequence[Tensor], experts: ExpertsSpec, keys: list[int]
) -> dict[int, Tensor]:
    inputs, expert_weights = {_X_KEY: x, _WEIGHTS_KEY: weights}, experts.get_weights_by_param_index()
    return {
        key: expert_weights[key].allocate_gradient(params, experts.num_experts)
        if key >= 0
        else inputs[key].new_empty(inputs[key].shape)
        for key in keys
    }


def _run_experts(
    x: Tensor, ids: Tensor, weights: Tensor, params: list[Tensor], experts: str, capacity: int | None, target: str,
    saved: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Run the target's forward. `layer` has made `params` contiguous, which costs a compiled call nothing."""
    if ids.numel() == 0:
        return _allocate_y(x, ids, weights, params, experts).zero_()
    if log.isEnabledFor(logging.DEBUG):
        log.debug("%s kernels run %d tokens, capacity %s", target, len(x), capacity)
    args = KernelArgs(x.contiguous(), ids.contiguous(), weights.contiguous(), params, decode_spec(experts), capacity)
    return TARGETS[target].module.forward(args, saved)


_library.impl("experts", _run_experts, "CompositeExplicitAutograd")
torch.library.register_fake("moe_compile::experts", _allocate_y, lib=_library)
torch_compat.bypass_dispatcher(torch.ops.moe_compile.experts.default, _run_experts)


@torch.library.impl(_library, "experts_forward", "CompositeExplicitAutograd")
def _run_experts_forward(*args: Any) -> tuple[Tensor, Tensor]:
    saved = _allocate_saved(*args)
    prefer_huge_pages(saved)
    return _run_experts(*args, saved=saved), saved  # type: ignore[misc]


@torch.library.register_fake("moe_compile::experts_forward", lib=_library)
def _(*args: Any) -> tuple[Tensor, Tensor]:
    return _allocate_y(*args), _allocate_saved(*args)


@torch.library.impl(_library, "experts_backward", "CompositeExplicitAutograd")
def _run_experts_backward(
    x: Tensor, ids: Tensor, weights: Tensor, params: list[Tensor], experts: str, capacity: int | None, target: str,
    saved: Tensor, grad_y: Tensor, keys: list[int],
) -> list[Tensor]:  # fmt: skip
    args = KernelArgs(x.contiguous(), ids.contiguous(), weights.contiguous(), params, decode_spec(experts), capacity)
    buffers, num_experts = _allocate_gradients(x, weights, params, args.experts, keys), args.experts.num_experts
    expert_weights = [weight for weight in args.experts.get_weights() if weight.param_index in buffers]
    for key, buffer in buffers.items():
        prefer_huge_pages(buffer)
        written_size = num_experts * sum(math.prod(view.shape) for view in expert_weights if view.param_index == key)
        if ids.numel() == 0 or 0 < written_size < buffer.numel():  # part of a parameter may belong to no expert
            buffer.zero_()
    if ids.numel() > 0:
        views = {
            weight: weight.view_gradient(buffers[weight.param_index], params, num_experts) for weight in expert_weights
        }
        gradients = Gradients(buffers.get(_X_KEY), buffers.get(_WEIGHTS_KEY), views)
        TARGETS[target].module.backward(args, saved.contiguous(), grad_y.contiguous(), gradients)
    mark_unused_gradients(args.experts, args.topk_ids, buffers)
    return list(buffers.values())


@torch.library.register_fake("moe_compile::experts_backward", lib=_library)
def _(x: Tensor, ids: Tensor, weights: Tensor, params: list[Tensor], experts: str, *other_args: Any) -> list[Tensor]:
    return list(_allocate_gradients(x, weights, params, decode_spec(experts), keys=other_args[-1]).values())


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, ids, weights, params, ctx.description, ctx.capacity, ctx.target = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, ids, weights, output[1], *params)


def _backward(ctx: Any, grad_y: Tensor | None, _: None) -> tuple[Any, ...]:
    x, ids, weights, saved, *params = ctx.saved_tensors
    needs_x, _, needs_weights, needs_params = ctx.needs_input_grad[:4]
    is_requested = torch_compat.get_gradient_predicate(ctx)
    needs_x, needs_weights = needs_x and is_requested(0), needs_weights and is_requested(2)

    def needs_param(index: int) -> bool:
        return needs_params[index] and is_requested(3 + index)

    if grad_y is None:
        return None, None, None, [None] * len(params), None, None, None
    if torch.is_grad_enabled():  # create_graph=True
        # As aliases, no input depends on another, and a tied parameter is not counted twice.
        inputs = x, weights, *params = [tensor.view_as(tensor) for tensor in (x, weights, *params)]
        y = run_plain_operators(x, ids, weights, params, ctx.description)
        grad_mask = needs_x, needs_weights, *map(needs_param, range(len(params)))
        needed = list(itertools.compress(inputs, grad_mask))
        computed = iter(torch.autograd.grad(y, needed, grad_y, create_graph=True, allow_unused=True) if needed else ())
        grad_x, grad_weights, *grad_params = (next(computed) if is_needed else None for is_needed in grad_mask)
    else:
        arguments = x, ids, weights, params, ctx.description, ctx.capacity, ctx.target, saved, grad_y
        run_operator = functools.partial(torch.ops.moe_compile.experts_backward.default, *arguments)
        grad_x, grad_weights, *grad_params = compute_gradients(
            run_operator, decode_spec(ctx.description), needs_x, needs_weights, needs_params, needs_param
        )
    return grad_x, None, grad_weights, grad_params, None, None, None


def compute_gradients(
    run_operator: Callable[[list[int]], list[Tensor]], experts: ExpertsSpec, needs_x: bool, needs_weights: bool,
    trainable_mask: Sequence[bool], needs_param: Callable[[int], bool],
) -> list[Tensor | None]:  # fmt: skip
    """Return the gradients of x, `weights` and each parameter, or None for one that is not needed.

    `run_operator` maps the `keys` of `experts_backward` to its results. `trainable_mask` has each parameter's
    `requires_grad`. `needs_param(index)` is whether this backward uses that parameter's gradient, and may be slow.
    """
    expert_weights = {
        key: weight
        for key, weight in experts.get_weights_by_param_index().items()
        if any(map(needs_param, weight.get_param_indices(experts.num_experts)))
    }
    keys = [_X_KEY] * needs_x + [_WEIGHTS_KEY] * needs_weights + list(expert_weights)
    buffers = dict(zip(keys, run_operator(keys), strict=True))
    grad_params: list[Tensor | None] = [None] * len(trainable_mask)
    for key, weight in expert_weights.items():
        indices = weight.get_param_indices(experts.num_experts)
        for index, grad in zip(indices, weight.split_gradient(buffers[key]), strict=True):
            grad_params[index] = grad if trainable_mask[index] else None
    return [buffers.get(_X_KEY), buffers.get(_WEIGHTS_KEY), *grad_params]


torch.library.register_autograd("moe_compile::experts_forward", _backward, setup_context=_setup_context, lib=_library)


def _count_flops(
    experts: ExpertsSpec, ids_shape: Sequence[int], capacity: int | None, keys: Sequence[int] | None = None
) -> int:
    """Return the matmul FLOPs of a forward, or of a backward that computes the gradients `keys`.

    Like torch's formulas, it reads only shapes: every assignment counts, up to the E·C slots of a capacity.
    """
    row_count: Any = math.prod(ids_shape)
    if capacity is not None:
        row_count = torch.sym_min(row_count, experts.num_experts * capacity)
    matmuls = [*experts.ups, experts.down]
    if keys is not None:
        matmuls = [projection for projection in matmuls if projection.weight.param_index in keys]
        up_keys = {weight.param_index for up in experts.ups for weight in (up.weight, up.bias) if weight is not None}
        if not up_keys.union((_X_KEY, _WEIGHTS_KEY)).isdisjoint(keys):  # these need the gradient of `hidden`
            matmuls.append(experts.down)
        if _X_KEY in keys or (experts.score_first and _WEIGHTS_KEY in keys):
            matmuls += experts.ups
    return 2 * row_count * sum(math.prod(projection.weight.shape) for projection in matmuls)


@register_flop_formula([torch.ops.moe_compile.experts, torch.ops.moe_compile.experts_forward])
def _(
    x: Any, ids: torch.Size, weights: Any, params: Any, experts: str, capacity: int | None, *_: Any, **__: Any
) -> int:
    return _count_flops(decode_spec(experts), ids, capacity)


@register_flop_formula(torch.ops.moe_compile.experts_backward)
def _(
    x: Any, ids: torch.Size, weights: Any, params: Any, experts: str, capacity: int | None, *other_args: Any, **_: Any
) -> int:
    return _count_flops(decode_spec(experts), ids, capacity, keys=other_args[-1])
