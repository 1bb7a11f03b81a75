"""Copies of a model and of its inputs, for runs that must change neither."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moe_compile import torch_compat

_COPIED_TYPES = (nn.Module, dict, list, set, tuple, types.MethodType, functools.partial)


def create_replica(model: nn.Module) -> nn.Module:
    """Return a copy of `model` that shares its parameters' storage, and has separate buffers and attributes.

    If FSDP2 has sharded `model`, the copy gathers each unit's parameters for its forward, so all ranks must call it.
    """
    model = torch_compat.unwrap_module(model)
    memo: dict[int, Any] = {id(parameter): _alias_parameter(parameter) for parameter in model.parameters()}
    for module in model.modules():
        for leaf in torch_compat.tree_leaves([vars(module)[key] for key in vars(module) if key != "_modules"]):
            if isinstance(leaf, Tensor):
                memo.setdefault(id(leaf), leaf if leaf.is_leaf and leaf.requires_grad else _copy_tensor(leaf))
            elif not isinstance(leaf, _COPIED_TYPES):
                memo[id(leaf)] = leaf  # a config, a lock, a process group
    units = torch_compat.create_fsdp_unit_replicas(model)
    for unit in units:
        unit.add_substitutes(memo)
    # The classes that FSDP2 creates reject `deepcopy`. Submodules are completed first, as `deepcopy` would.
    classes = {module: torch_compat.get_class_without_fsdp(module) for module in model.modules()}
    fsdp_modules = [module for module in reversed(classes) if classes[module] is not type(module)]
    memo.update((id(module), object.__new__(classes[module])) for module in fsdp_modules)
    for module in fsdp_modules:
        memo[id(module)].__setstate__(copy.deepcopy(module.__getstate__(), memo))
    replica = copy.deepcopy(model, memo)
    for unit in units:
        unit.attach_to_replica(replica, memo)
    return replica


def gather_fsdp_parameters(model: nn.Module) -> nn.Module:
    """Return a replica with all parameters gathered, whose calls do not communicate, or `model` if it has no FSDP2."""
    if not torch_compat.create_fsdp_unit_replicas(model):
        return model
    replica = create_replica(model)
    for unit in torch_compat.get_fsdp_unit_replicas(replica):
        unit.gather_permanently()
    return replica


def copy_module_tree(model: nn.Module) -> nn.Module:
    """Return new module objects that share the model's parameters, buffers, hooks and attribute values."""
    copies = {module: object.__new__(type(module)) for module in model.modules()}
    for module, duplicate in copies.items():
        vars(duplicate).update(rebind_state(module, copies))
    return copies[model]


def rebind_state(module: nn.Module, copies: Mapping[nn.Module, nn.Module]) -> dict[str, Any]:
    """Return the module's `__dict__`, in which submodules and bound methods refer to their `copies`."""

    def rebind_method(value: Any) -> Any:
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, copies.get(value.__self__, value.__self__))
        return value

    state = {name: rebind_method(value) for name, value in list(vars(module).items())}
    state["_modules"] = {name: copies.get(child, child) for name, child in state["_modules"].items()}
    return state | torch_compat.share_fsdp_state(module)


def _alias_parameter(parameter: Tensor) -> Tensor:
    """Return a new parameter on the same storage, since `self.router.to(dtype)` in a forward mutates the object."""
    if type(parameter) is not nn.Parameter:
        return parameter
    alias = nn.Parameter(parameter.detach(), parameter.requires_grad)
    vars(alias).update(vars(parameter))
    return alias


def check_inputs(args: Any, kwargs: Any) -> None:
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple of the model's positional inputs, not {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(
            f"kwargs must be a dict or another mapping of the model's keyword inputs, not {type(kwargs).__name__}"
        )


def copy_inputs(args: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Validate and copy example inputs, since a model may mutate them, as it does a KV cache."""
    check_inputs(args, kwargs)
    inputs = (args, {} if kwargs is None else dict(kwargs))
    memo = {id(leaf): _copy_tensor(leaf) for leaf in torch_compat.tree_leaves(inputs) if isinstance(leaf, Tensor)}
    return copy.deepcopy(inputs, memo)


def _copy_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def preserve_rng_state() -> contextlib.AbstractContextManager[None]:
    """Restore the CPU and CUDA RNG states on exit."""
    return torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else [])
