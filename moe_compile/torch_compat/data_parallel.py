"""The internals of DDP, FSDP2 and gradient clipping."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def get_active_ddp() -> Any:
    """Return the `DistributedDataParallel` whose forward is running, or None."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


def ddp_supports_unused_parameters(ddp: Any) -> bool:
    return ddp.find_unused_parameters and not ddp.static_graph and not getattr(ddp, "_use_python_reducer", False)


def get_fsdp_meshes() -> dict[int, Any]:
    """Map the id of each parameter that FSDP2 has gathered to the mesh over which its gradient is reduced."""
    return {
        id(parameter._unsharded_param): parameter.mesh_info.mesh
        for parameters in _get_fsdp_parameters().values()
        for parameter in parameters
        if hasattr(parameter, "_unsharded_param")
    }


def _get_fsdp_parameters() -> dict[Any, list[Any]]:
    """Map the `FSDPState` of each `fully_shard` call, in call order, to its `FSDPParam`s."""
    module = sys.modules.get("torch.distributed._composable_state")
    parameters = {}
    for reference in list(module._module_state_mapping.values()) if module else ():
        if hasattr(state := reference(), "_mp_policy"):
            groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
            parameters[state] = [parameter for group in groups for parameter in group.fsdp_params]
    return parameters


def get_class_without_fsdp(module: nn.Module) -> type:
    """Return the class that `module` had before `fully_shard`."""
    return next(base for base in type(module).__mro__ if issubclass(base, nn.Module) and not _is_fsdp_class(base))


def _is_fsdp_class(module_class: type) -> bool:
    return hasattr(module_class, "_get_fsdp_state")


def share_fsdp_state(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that a shallow copy of `module` needs, since FSDP2 looks up its state by the object."""
    return {"_get_fsdp_state": module._get_fsdp_state} if _is_fsdp_class(type(module)) else {}


def wrap_clip_grad_norm(decorator: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Apply `decorator` to `torch.nn.utils.clip_grad_norm_`, also for code that has imported that name already."""
    (cell,) = torch.nn.utils.clip_grad_norm_.__closure__  # type: ignore[misc]  # of torch's no_grad wrapper
    cell.cell_contents = decorator(cell.cell_contents)
