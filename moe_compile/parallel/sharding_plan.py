"""Determines, in a dry run, which parameters belong to which experts and how to shard them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.nn import MoE
from moe_compile.ops.expert_shards import find_expert_dimension
from moe_compile.ops.layer_call import MoECall
from moe_compile.options import Options
from moe_compile.passes.loops.api import prepare
from moe_compile.report import Declined
from moe_compile.runtime.dry_run import dry_run
from moe_compile.runtime.interpreter import intercept_layers
from moe_compile.utils.model_copy import check_inputs


@dataclass(frozen=True)
class ShardedLayerSpec:
    module_path: str  # the path of the module whose forward contains the layer
    description: str
    param_paths: tuple[str, ...]  # relative to `module_path`


@dataclass
class ShardingPlan:
    """The sharding of each parameter, keyed by its path in the model. Picklable, so that ranks can compare plans."""

    layers: list[ShardedLayerSpec] = field(default_factory=list)
    shard_dims: dict[str, int] = field(default_factory=dict)  # of stacked parameters
    owner_ranks: dict[str, int] = field(default_factory=dict)  # of per-expert parameters
    expert_keys: dict[str, tuple[str, int]] = field(default_factory=dict)  # of those: (layer path, expert index)


def create_sharding_plan(
    model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None, world_size: int
) -> ShardingPlan:
    """Return the plan that shards `model` over `world_size` ranks. This also lifts the model's loops."""
    check_inputs(args, kwargs)
    plan, kwargs = ShardingPlan(), dict(kwargs or {})
    if (tokens := find_first_tensor(args, kwargs)) is not None and tokens.numel() == 0:
        args, kwargs = torch_compat.tree_map(_make_nonempty, (args, kwargs))
    _add_layers(plan, prepare(model, args, kwargs), "", args, kwargs, world_size)
    for path, module in model.named_modules():  # add the built-in layers that the example did not reach
        if isinstance(module, MoE) and f"{path}.experts.up".removeprefix(".") not in plan.shard_dims:
            _add_layers(plan, model, path, (module.experts.up.new_zeros(2, module.hidden),), {}, world_size)
    return plan


def find_first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return the first tensor argument, which is assumed to contain the tokens."""
    for item in (*args, *kwargs.values()):
        if isinstance(item, Tensor):
            return item
    return None


def _make_nonempty(leaf: Any) -> Any:
    """Replace an empty tensor by a nonempty one, since a dry run on zero tokens finds no layer."""
    is_empty = isinstance(leaf, Tensor) and leaf.numel() == 0
    return leaf.new_ones([size or 4 for size in leaf.shape]) if is_empty else leaf


def _add_layers(plan: ShardingPlan, model: nn.Module, root_path: str, args: Any, kwargs: Any, world_size: int) -> None:
    """Add to `plan` the layers that run in a call of the submodule at `root_path`."""
    module, model_paths = model.get_submodule(root_path), {param: path for path, param in model.named_parameters()}

    def record_layer(name: str, layer: MoECall) -> Tensor:
        name = f"{root_path}.{name}".strip(".")
        label, num_experts = name or "the model", layer.experts.num_experts
        if num_experts % world_size:
            raise MoECompileError(f"a mesh of {world_size} ranks does not divide the {num_experts} experts of {label}")
        param_paths = [paths.get(_get_view_key(param), "") for param in layer.params]
        if not all(param_paths):
            raise MoECompileError(f"the experts of {label} are not entire parameters, which sharding requires")
        _assign_shards(plan, model, name, layer, param_paths, world_size)
        while type(model.get_submodule(name)).forward is nn.Module.forward and name:  # a container is never called
            name = name.rpartition(".")[0]
        relative_paths = tuple(path.removeprefix(name).removeprefix(".") for path in param_paths)
        if (spec := ShardedLayerSpec(name, layer.description, relative_paths)) not in plan.layers:
            plan.layers.append(spec)
        return layer.x.new_zeros(len(layer.x), layer.experts.out_features, dtype=layer.dtype)

    def raise_declined(declined: Declined) -> None:
        raise MoECompileError(f"parallelize needs every MoE layer fused, but this one is declined: {declined}")

    with torch.no_grad(), dry_run(module, args, kwargs) as (replica, args, kwargs):
        pairs = zip(replica.parameters(), module.parameters(), strict=True)
        paths = {_get_view_key(duplicate): model_paths[original] for duplicate, original in pairs}
        with intercept_layers(replica, Options(), record_layer, raise_declined) as run:
            run(*args, **kwargs)


def _get_view_key(tensor: Tensor) -> tuple[Any, ...]:
    """Return a key that is equal for a tensor and its permuted views."""
    return torch_compat.get_storage_key(tensor), tensor.storage_offset(), tuple(sorted(tensor.shape))


def _assign_shards(
    plan: ShardingPlan, model: nn.Module, name: str, layer: MoECall, param_paths: list[str], world_size: int
) -> None:
    num_experts = layer.experts.num_experts
    for view in layer.experts.get_weights():
        for expert, index in enumerate(view.get_param_indices(num_experts)):
            path, parameter = param_paths[index], model.get_parameter(param_paths[index])
            if view.is_stacked:
                placements = plan.shard_dims
                placement = find_expert_dimension(view, num_experts, parameter.shape, parameter.stride())
            else:
                placements, placement = plan.owner_ranks, expert * world_size // num_experts
                plan.expert_keys.setdefault(path, (name, expert))
            if placement is None or placements.setdefault(path, placement) != placement:
                raise MoECompileError(f"{path} cannot be split evenly among {num_experts} experts")
