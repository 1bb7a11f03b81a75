"""Patches the modules that own sharded experts, and the MoE layers that contain them, through dynamic subclasses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_compile import torch_compat
from moe_compile.description import decode_spec
from moe_compile.errors import MoECompileError
from moe_compile.ops import all_to_all, expert_parallel
from moe_compile.ops.unused_experts import filter_gradients
from moe_compile.options import Options
from moe_compile.parallel.sharding_plan import ShardedLayerSpec, find_first_tensor
from moe_compile.passes.analysis.weight_layout import get_memory_order
from moe_compile.passes.graph import shard_placeholders
from moe_compile.runtime import call_context
from moe_compile.runtime.interpreter import intercept_layers
from moe_compile.runtime.layer_entry import uninstall_entry


@dataclass
class _ExpertParamInfo:
    """Metadata of one sharded expert parameter of a module."""

    group_key: str
    layout: str
    global_shape: tuple[int, ...]
    is_stacked: bool
    expert_key: tuple[str, int] | None  # (layer path, expert index); None if `is_stacked`
    use_dummy: bool = False  # set during a forward on zero tokens, which reads a dummy tensor of `global_shape`


def replace_parameter(
    module: nn.Module, name: str, local_param: nn.Parameter | None, group_key: str, expert_key: tuple[str, int] | None
) -> None:
    """Replace the parameter `name` by `local_param`, which is None if another rank owns it."""
    global_param = vars(module)["_parameters"][name]
    if local_param is None:  # an empty buffer tracks the module's dtype and device, and serves as a graph input
        module.register_buffer(get_placeholder_name(name), global_param.new_empty(0), persistent=False)
    module.register_parameter(name, local_param)
    layout, is_stacked = shard_placeholders.encode_layout(global_param), isinstance(local_param, DTensor)
    info = _ExpertParamInfo(group_key, layout, tuple(global_param.shape), is_stacked, expert_key)
    vars(module).setdefault("_expert_param_infos", {})[name] = info
    _apply_subclass(module)


def wrap_layer(module: nn.Module, layers: Sequence[ShardedLayerSpec], group_key: str) -> None:
    """Make the layer `module` join the all-to-all even when it is not compiled or has no tokens."""
    uninstall_entry(module)
    vars(module).update(_expert_layers=(tuple(layers), group_key), _original_forward=module.forward)
    vars(module).pop("forward", None)
    _apply_subclass(module)


def get_placeholder_name(name: str) -> str:
    return f"_absent_{name}"


def get_param_infos(module: nn.Module) -> dict[str, _ExpertParamInfo]:
    """Return the metadata of the module's direct expert parameters by name, including those on other ranks."""
    return vars(module).get("_expert_param_infos", {})


def _apply_subclass(module: nn.Module) -> None:
    base = vars(type(module)).get("unsharded_class", type(module))
    module.__class__ = _create_subclass(base, tuple(get_param_infos(module)), "_expert_layers" in vars(module))


@functools.cache
def _create_subclass(base: Any, names: tuple[str, ...], is_layer: bool) -> Any:
    members: dict[str, Any] = {name: _create_property(name) for name in names}
    members |= {"unsharded_class": base, "__module__": base.__module__}
    if names:
        members |= {"__setattr__": _set_attribute, "get_rank_local_names": _get_rank_local_names}
    if is_layer:
        members["forward"] = functools.wraps(base.forward)(lambda *args, **kwargs: _run_layer(*args, **kwargs))
    return type(base.__name__, (base,), members)


def _create_property(name: str) -> property:
    def get_parameter(module: Any) -> Tensor | None:
        info = module._expert_param_infos[name]
        if torch.compiler.is_dynamo_compiling():
            local_tensor = _get_local_tensor(module, name)
            return shard_placeholders.create_shard_placeholder(local_tensor, info.layout, info.group_key)
        return _create_dummy_tensor(module, name) if info.use_dummy else module._parameters[name]

    return property(get_parameter)


def _get_local_tensor(module: Any, name: str) -> Tensor:
    parameter = module._parameters[name]
    return module._buffers[get_placeholder_name(name)] if parameter is None else parameter


def _get_rank_local_names(module: nn.Module) -> list[str]:
    return [*get_param_infos(module), *map(get_placeholder_name, get_param_infos(module))]


def _set_attribute(module: Any, name: str, value: Any) -> None:
    """Reject FSDP sharding across expert ranks, which would treat their different experts as replicas and mix them."""
    info = module._expert_param_infos.get(name)
    if info is not None and not info.is_stacked and isinstance(value, DTensor):
        ranks = dist.get_process_group_ranks(all_to_all.get_group(info.group_key).device_group)
        if len(set(ranks).intersection(value.device_mesh.mesh.flatten().tolist())) > 1:
            raise MoECompileError(
                "these ranks own different experts, which cannot be sharded among them again: "
                "pass ignored_params=moe_compile.expert_parameters(model) to fully_shard"
            )
    module.unsharded_class.__setattr__(module, name, value)


def _run_layer(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    x = find_first_tensor(args, kwargs)
    if x is not None and x.numel() == 0:
        return _run_without_tokens(layer, x, args, kwargs)
    if torch.compiler.is_dynamo_compiling():
        return layer._original_forward(*args, **kwargs)
    return _run_uncompiled(layer, args, kwargs)


class _OriginalForward(nn.Module):
    def forward(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return layer._original_forward(*args, **kwargs)


@functools.cache
def _get_interpreter() -> Callable[..., Any]:
    return intercept_layers(_OriginalForward(), Options(), lambda _, layer: layer.run_fused())


@torch.compiler.disable
def _run_uncompiled(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `layer` with its experts fused but without Inductor. Dynamo only traces it to find the experts."""
    if (call := call_context.active.call) is not None and call.capacity is not None:
        raise MoECompileError(f"{type(layer).__name__} was left uncompiled, where it would ignore the capacity")
    return _get_interpreter()(layer, args, kwargs)


@torch.compiler.disable
def _run_without_tokens(layer: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the original forward on an empty `x`, and link its output in autograd to the work done for other ranks."""
    infos = [info for module in layer.modules() for info in get_param_infos(module).values()]
    try:
        for info in infos:
            info.use_dummy = True
        result = layer._original_forward(*args, **kwargs)
    finally:
        for info in infos:
            info.use_dummy = False

    specs, group_key = layer._expert_layers
    dense_params = [
        p for m in layer.modules() for name, p in m.named_parameters(recurse=False) if name not in get_param_infos(m)
    ]
    zero = sum(parameter.flatten()[:0].sum() for parameter in dense_params)  # DDP and FSDP await these gradients
    for spec in specs:
        zero = _run_local_experts(layer, spec, group_key, x, zero)

    def link_output(leaf: Any) -> Any:
        is_empty_output = isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel() == 0
        return leaf + zero if is_empty_output else leaf

    return torch_compat.tree_map(link_output, result)


def _run_local_experts(layer: nn.Module, spec: ShardedLayerSpec, group_key: str, x: Tensor, zero: Any) -> Tensor:
    """Run the local experts on other ranks' tokens. Return a zero that depends on `x` and `zero` in autograd."""
    experts, tensors = decode_spec(spec.description), [_resolve_local_tensor(layer, path) for path in spec.param_paths]
    tensors = filter_gradients(tensors) if experts.skips_unused else tensors
    local_shards = (shard_placeholders.get_local_shard(tensor, group_key) for tensor in tensors)
    params = [shard.permute(get_memory_order(shard)) for shard in local_shards]
    rows = x.reshape(0, experts.in_features).to(params[0].dtype) + zero
    return expert_parallel.run_without_tokens(rows, params, experts, group_key).sum() + zero


def _resolve_local_tensor(layer: nn.Module, path: str) -> Tensor:
    owner, _, name = path.rpartition(".")
    return _get_local_tensor(layer.get_submodule(owner), name)


def _create_dummy_tensor(module: Any, name: str) -> Tensor:
    """Return a dummy tensor of the parameter's global shape, as an expanded view where possible to save memory."""
    tensor, shape = _get_local_tensor(module, name).detach(), module._expert_param_infos[name].global_shape
    if isinstance(tensor, DTensor):
        local_shard, dim = tensor.to_local(), tensor.placements[-1].dim  # type: ignore[attr-defined]
        return local_shard.narrow(dim, 0, 1).expand(shape) if len(shape) > 2 else local_shard.new_zeros(shape)
    return tensor if tensor.shape == shape else tensor.new_zeros(()).expand(shape)
