"""`parallelize`, which shards a model's experts over a device mesh, and `expert_parameters`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from moe_compile.errors import MoECompileError
from moe_compile.ops import all_to_all
from moe_compile.parallel.sharded_modules import get_param_infos, replace_parameter, wrap_layer
from moe_compile.parallel.sharding_plan import ShardingPlan, create_sharding_plan
from moe_compile.parallel.training import register_for_clipping
from moe_compile.utils.ddp import install_ddp_hook
from moe_compile.utils.modules import check_and_unwrap_module, is_sharded


def parallelize[Model: nn.Module](
    model: Model, mesh: DeviceMesh, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
) -> Model:
    """Shard the experts over a one-dimensional `mesh`, in place. Call it on every rank, with the same weights.

    Each rank then calls the model with its local tokens. The experts get the gradients of the mean of the ranks'
    losses. The other parameters are left to DDP or FSDP2, which are applied after this call.
    """
    root = check_and_unwrap_module(model)
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise MoECompileError(f'the mesh has {mesh.ndim} dimensions: pass the one for the experts, as in mesh["ep"]')
    if is_sharded(root) or any(isinstance(parameter, DTensor) for parameter in root.parameters()):
        raise MoECompileError("the model is sharded already: call parallelize once, and before fully_shard")
    if mesh.mesh.tolist() != dist.get_process_group_ranks(mesh.get_group()):
        # DTensor orders shards by the group in its collectives, and by the mesh in its checkpoints.
        mesh = DeviceMesh.from_group(mesh.get_group(), mesh.device_type, mesh_dim_names=mesh.mesh_dim_names)
    group_key = all_to_all.register_group(mesh.get_group())
    plan = _create_common_plan(root, args, kwargs, all_to_all.get_group(group_key))

    local_params: dict[nn.Parameter, nn.Parameter | None] = {}
    for path, parameter in list(root.named_parameters(remove_duplicate=False)):
        if path in plan.shard_dims:
            local_params[parameter] = _shard_parameter(parameter, mesh, plan.shard_dims[path])
        elif path in plan.owner_ranks:
            local_params[parameter] = parameter if plan.owner_ranks[path] == mesh.get_local_rank() else None
    expert_keys = {root.get_parameter(path): expert_key for path, expert_key in plan.expert_keys.items()}
    for module in root.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in local_params:
                replace_parameter(module, name, local_params[parameter], group_key, expert_keys.get(parameter))
    for path in dict.fromkeys(layer.module_path for layer in plan.layers):
        layers = [layer for layer in plan.layers if layer.module_path == path]
        wrap_layer(root.get_submodule(path), layers, group_key)
    install_ddp_hook()
    register_for_clipping(root)
    return model


def expert_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Return this rank's expert parameters after `parallelize`, for the `ignored_params` of `fully_shard`."""
    params = (getattr(module, name) for module in model.modules() for name in get_param_infos(module))
    return {param for param in params if param is not None}


def _create_common_plan(
    model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None, group: all_to_all.ExpertParallelGroup
) -> ShardingPlan:
    """Return the sharding plan, after checking that all ranks have the same. An error on one rank is raised on all."""
    outcomes: list[Any] = [None] * group.size
    cause = None
    try:
        outcome: ShardingPlan | str = create_sharding_plan(model, args, kwargs, group.size)
    except Exception as error:
        context = "" if isinstance(error, MoECompileError) else f"the dry run failed: {type(error).__name__}: "
        cause, outcome = error, f"{context}{error}"
    dist.all_gather_object(outcomes, outcome, group.host_group)
    for rank, result in zip(group.ranks_by_host, outcomes, strict=True):
        if isinstance(result, str):
            raise MoECompileError(result if result == outcome else f"on rank {rank} of the mesh, {result}") from cause
    if not any(plan.layers for plan in outcomes):
        raise MoECompileError(f"no MoE layer of {type(model).__name__} ran on the example inputs")
    if any(plan != outcome for plan in outcomes):
        raise MoECompileError("the ranks' models or examples reach different MoE layers")
    return outcomes[0]


def _shard_parameter(parameter: nn.Parameter, mesh: DeviceMesh, dim: int) -> nn.Parameter:
    shard = parameter.detach().chunk(mesh.size(), dim)[mesh.get_local_rank()].clone(memory_format=torch.preserve_format)
    dtensor = DTensor.from_local(shard, mesh, [Shard(dim)], shape=parameter.shape, stride=parameter.stride())
    return nn.Parameter(dtensor, parameter.requires_grad)
