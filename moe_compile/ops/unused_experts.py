"""Leaves the gradient of an unused expert at None, where the layer's own code skips that expert.

A compiled backward returns a tensor for every input, so this takes two steps. Inside the graph, the backward operator
marks an unused expert's zero gradient by a first element of -0.0. That is the identity of floating-point addition, so
the mark survives casts, scaling and sums over calls or ranks, and any other contribution to the gradient removes it.
Outside the graph, an autograd node on the parameters replaces each marked, all-zero gradient by None.

DDP without `find_unused_parameters` waits for every gradient. There the marked gradients go through its all-reduce and
are replaced in `.grad` afterwards, when all ranks have the same values and so replace the same ones.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from moe_compile import torch_compat
from moe_compile.description import ExpertsSpec
from moe_compile.kernels.slots import count_loads
from moe_compile.utils.devices import can_synchronize

_META_KEY = "moe_skips_unused"

_ddp_needing_gradients: weakref.WeakSet[Any] = weakref.WeakSet()
_fsdp_meshes = WeakIdKeyDictionary()  # by parameter; None for one that FSDP2 does not manage


def mark_unused_gradients(experts: ExpertsSpec, topk_ids: Tensor, grads: Mapping[int, Tensor]) -> None:
    """Mark the gradients of unused experts. `grads` has a contiguous [E, ...] gradient for each `param_index`."""
    if not experts.skips_unused:
        return
    is_unused = count_loads(topk_ids, experts.num_experts) == 0
    for param_index in {weight.param_index for weight in experts.get_weights() if not weight.is_stacked} & grads.keys():
        first_elements = grads[param_index].view(experts.num_experts, -1)[:, 0]
        first_elements.add_(0.0).masked_fill_(is_unused, -0.0)  # the addition turns a computed -0.0 into 0.0


def mark_skipped_parameters(sites: Iterable[Any]) -> None:
    """Tag the outermost graph's inputs that are the per-expert parameters of `sites`, for `wrap_graph`."""
    for site in (site for site in sites if site.experts.skips_unused):
        nodes = list(site.node.args[3])
        for caller in (*reversed(site.callers), None):
            while any(node.all_input_nodes for node in nodes):  # through permutations and placeholders
                nodes = [(node.all_input_nodes or [node])[0] for node in nodes]
            if caller is not None:
                _, outer_nodes = torch_compat.get_body(caller)  # type: ignore[misc]
                nodes = [outer_nodes[node] for node in nodes if node in outer_nodes]
        for node in nodes:
            node.meta[_META_KEY] = True


def wrap_graph(module: GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Return `compiled`, a function of `module`'s inputs, with `filter_gradients` applied to the tagged ones."""
    indices = [index for index, node in enumerate(module.graph.find_nodes(op="placeholder")) if _META_KEY in node.meta]
    if not indices:
        return compiled

    def run_graph(*inputs: Any) -> Any:
        aliases = dict(zip(indices, filter_gradients([inputs[index] for index in indices]), strict=True))
        return compiled(*(aliases.get(index, value) for index, value in enumerate(inputs)))

    return run_graph


def filter_gradients(params: Sequence[Tensor]) -> list[Tensor]:
    """Return aliases of `params` whose backward replaces an unused expert's gradient by None."""
    aliases = list(params)
    if not torch.is_grad_enabled() or torch_compat.is_transform_active():
        return aliases
    trainable = [index for index, param in enumerate(params) if param.requires_grad]
    meshes, is_deferred = _get_fsdp_meshes(params), _ddp_needs_gradients()
    for (_, mesh), group in itertools.groupby(trainable, lambda index: (params[index].device, meshes[index])):
        indices = list(group)
        inputs = [params[index] for index in indices]
        if is_deferred and torch_compat.get_running_node() is not None:
            _defer_filter(inputs)  # a reentrant checkpoint's inner backward ends before DDP's all-reduce does
            continue
        for index, alias in zip(indices, _GradientFilter.apply(mesh, is_deferred, *inputs), strict=True):
            aliases[index] = alias
    return aliases


def _defer_filter(params: Sequence[Tensor]) -> None:
    """During a backward, schedule `_clear_unused_gradients` after DDP's final callback, which may not be queued yet."""
    callback = functools.partial(_clear_unused_gradients, params)
    torch_compat.call_after_backward(functools.partial(torch_compat.call_after_backward, callback))


def _clear_unused_gradients(params: Sequence[Tensor]) -> None:
    leaves, device = [param for param in params if param.is_leaf], params[0].device
    if leaves and can_synchronize(device):
        used_flags = _find_used_gradients([param.grad for param in leaves], device).tolist()
        for param, is_used in zip(leaves, used_flags, strict=True):
            if not is_used:
                param.grad = None


def record_active_ddp() -> None:
    """Record the DDP whose forward is running, if it needs a gradient for every parameter."""
    if (ddp := torch_compat.get_active_ddp()) is not None and not torch_compat.ddp_supports_unused_parameters(ddp):
        _ddp_needing_gradients.add(ddp)


def _ddp_needs_gradients() -> bool:
    record_active_ddp()
    if (ddp := torch_compat.get_active_ddp()) is not None:
        return ddp in _ddp_needing_gradients
    # A checkpoint's recomputation runs in the backward, outside DDP's forward.
    return bool(_ddp_needing_gradients) and torch_compat.get_running_node() is not None


def _get_fsdp_meshes(params: Sequence[Tensor]) -> list[Any]:
    if not (dist.is_available() and dist.is_initialized()):
        return [None] * len(params)
    if any(param not in _fsdp_meshes for param in params):
        meshes = torch_compat.get_fsdp_meshes()
        _fsdp_meshes.update((param, meshes.get(id(param))) for param in params)
    return [_fsdp_meshes[param] for param in params]


class _GradientFilter(torch.autograd.Function):
    """FSDP2 reduces the gradients that are not None, so all ranks of its `mesh` must omit the same ones."""

    @staticmethod
    def forward(ctx: Any, mesh: Any, is_deferred: bool, *params: Tensor) -> tuple[Tensor, ...]:
        ctx.mesh, ctx.is_deferred, ctx.params = mesh, is_deferred, params
        ctx.set_materialize_grads(False)
        return tuple(param.detach() for param in params)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        device = ctx.params[0].device
        if ctx.is_deferred:
            _defer_filter(ctx.params)
        if ctx.is_deferred or not can_synchronize(device):
            return None, None, *grads
        is_used = _find_used_gradients(grads, device)
        for group in ctx.mesh.get_all_groups() if ctx.mesh is not None else ():
            dist.all_reduce(is_used, dist.ReduceOp.MAX, group)
        filtered: list[Tensor | None] = []
        for param, grad, has_gradient in zip(ctx.params, grads, is_used.tolist(), strict=True):
            if has_gradient:
                filtered.append(torch.zeros_like(param) if grad is None else grad)
            else:
                torch_compat.skip_hooks_without_gradient(param)
                filtered.append(None)
        return None, None, *filtered

    @staticmethod
    def jvp(ctx: Any, _mesh: None, _is_deferred: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return tangents


@torch.no_grad()
def _find_used_gradients(grads: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """Return an int32 for each gradient: 0 if it is None, or marked and zero throughout. There is no host sync."""
    mark = torch.full((), -0.0, device=device)
    tensors = [mark if grad is None else grad for grad in grads]
    first_elements = torch.stack([tensor.as_strided((), ()) for tensor in tensors])
    is_used = (first_elements != 0) | ~first_elements.signbit()
    # A nonzero gradient can start with -0.0 too, after an underflow.
    if device.type != "cpu":
        is_used |= torch_compat.compute_l1_norms(tensors) != 0
    elif candidates := (~is_used).nonzero().flatten().tolist():
        is_used[candidates] = torch_compat.compute_l1_norms([tensors[index] for index in candidates]) != 0
    return is_used.int()
