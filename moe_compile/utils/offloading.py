"""Modules whose weights are in memory only during their calls: under accelerate's hooks, or ZeRO-3's."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from moe_compile.utils.modules import get_rank

_WRAPPED_FORWARD, _HOOK = "_old_forward", "_hf_hook"  # the attributes that accelerate adds to a module

OFFLOAD_REASON = (
    "hooks load its experts' weights one module at a time: load the layer as a unit, with accelerate's "
    "preload_module_classes or DeepSpeed's set_z3_leaf_modules"
)


def has_device_hook(module: nn.Module) -> bool:
    """Return whether accelerate has wrapped the `forward` of `module`."""
    state = vars(module)
    return _WRAPPED_FORWARD in state and _HOOK in state and isinstance(state.get("forward"), functools.partial)


def get_method_attribute(module: nn.Module, name: str) -> str:
    """Return the instance attribute that overrides the method `name` inside any device hook."""
    return _WRAPPED_FORWARD if name == "forward" and has_device_hook(module) else name


def get_state_without_device_hook(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Return `state`, the attributes of `module`, as they were before accelerate added its hook."""
    if not has_device_hook(module):
        return state
    others = {name: value for name, value in state.items() if name not in (_WRAPPED_FORWARD, _HOOK)}
    return others | {"forward": state[_WRAPPED_FORWARD]}


def has_input_only_device_hook(module: nn.Module) -> bool:
    """Return whether accelerate's hook on `module` only moves inputs to the device of its weights."""
    hook = vars(module).get(_HOOK)
    is_align_hook = type(hook).__name__ == "AlignDevicesHook" and has_device_hook(module)
    return is_align_hook and not (hook.offload or hook.no_grad or hook.io_same_device)  # type: ignore[union-attr]


def is_released(parameter: Tensor) -> bool:
    """Return whether `parameter` has lost its shape, as ZeRO-3 leaves it between calls."""
    return get_rank(parameter) == 1 and parameter.numel() == 0


def has_offloaded_weights(module: nn.Module) -> bool:
    """Return whether a submodule's hook has yet to load a parameter."""
    has_hook = any(map(has_device_hook, module.modules()))
    return any(is_released(parameter) or (has_hook and parameter.is_meta) for parameter in module.parameters())
