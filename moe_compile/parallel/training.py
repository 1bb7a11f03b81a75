"""Optimizer groups and gradient clipping for a model with sharded experts."""

from __future__ import annotations

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_compile import torch_compat
from moe_compile.ops import all_to_all
from moe_compile.parallel.sharded_modules import get_param_infos

_sharded_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Return one optimizer group per device mesh. Foreach and fused kernels mix neither meshes nor tensor types."""
    groups = defaultdict(list)
    for parameter in model.parameters():
        groups[_get_mesh(parameter)].append(parameter)
    return [{"params": parameters} for parameters in groups.values()]


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Clip the gradients of `model` by their 2-norm, including all ranks' experts. Every rank must call it."""
    return _clip_across_ranks([model], list(model.parameters()), max_norm)


def register_for_clipping(model: nn.Module) -> None:
    """Make `torch.nn.utils.clip_grad_norm_` include the other ranks' experts when it receives `model`'s parameters."""
    _install_clipping()
    _sharded_models.add(model)


@functools.cache
def _install_clipping() -> None:
    def wrap_clip(clip_locally: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def clip_gradients(parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Tensor:
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            models = [model for model in _sharded_models if _spans_ranks(model, set(parameters))]
            is_one_mesh = len(set(map(_get_mesh, parameters))) == 1 and not any(map(_get_per_expert_params, models))
            if not models or is_one_mesh:
                return clip_locally(parameters, *args, **kwargs)
            return _clip_across_ranks(models, parameters, *args, **kwargs)

        return clip_gradients

    torch_compat.wrap_clip_grad_norm(wrap_clip)


def _get_per_expert_params(model: nn.Module) -> dict[Tensor | None, Any]:
    """Return the parameters that belong to one expert, and so to one rank. A stacked DTensor spans all ranks."""
    infos = ((module, name, info) for module in model.modules() for name, info in get_param_infos(module).items())
    return {getattr(module, name): info for module, name, info in infos if not info.is_stacked}


def _spans_ranks(model: nn.Module, parameters: set[Tensor]) -> bool:
    """Return whether all ranks pass corresponding `parameters`. Those of a single expert exist on one rank only."""
    infos = _get_per_expert_params(model)
    selected = parameters.intersection(model.parameters())
    experts = {infos[parameter].expert_key if parameter in infos else None for parameter in selected}
    local_experts = {info.expert_key for parameter, info in infos.items() if parameter is not None}
    return len(experts) > 1 or None in experts or (bool(experts) and experts == local_experts)


@torch.no_grad()
def _clip_across_ranks(
    models: list[nn.Module],
    parameters: list[Any],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    norm_type, device = float(norm_type), parameters[0].device
    infos = [item for model in models for item in _get_per_expert_params(model).items()]
    group_keys = {parameter: info.group_key for parameter, info in infos}
    groups: dict[tuple[str | None, Any], list[Any]] = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            groups[group_keys.get(parameter), _get_mesh(parameter)].append(parameter)

    dtype = functools.reduce(torch.promote_types, (parameter.dtype for parameter in parameters), torch.float32)
    identity = torch.full((), math.inf if norm_type < 0 else 0, dtype=dtype, device=device)
    norms = {key: [identity] for key in (None, *sorted({info.group_key for _, info in infos}))}
    for (key, _), group in groups.items():
        norm = nn.utils.get_total_norm([parameter.grad for parameter in group], norm_type, foreach=foreach)
        norms[key].append((norm.full_tensor() if isinstance(norm, DTensor) else norm).to(identity))

    def combine_norms(values: list[Tensor]) -> Tensor:
        return torch.stack(values).sum() if norm_type == 0 else torch.linalg.vector_norm(torch.stack(values), norm_type)

    for key in filter(None, norms):
        expert_group = all_to_all.get_group(key)
        rank_norms = [torch.empty_like(identity) for _ in range(expert_group.size)]
        dist.all_gather(rank_norms, combine_norms(norms[key]), expert_group.device_group)
        norms[None] += rank_norms
    total_norm = combine_norms(norms[None])
    if error_if_nonfinite and not total_norm.isfinite():
        raise RuntimeError(f"the total norm of order {norm_type} of the gradients is non-finite: {total_norm.item()}")
    for group in groups.values():
        nn.utils.clip_grads_with_norm_(group, max_norm, total_norm, foreach)
    return total_norm


def _get_mesh(parameter: Tensor) -> Any:
    return parameter.device_mesh if isinstance(parameter, DTensor) else None
