"""Private state of `nn.Module`: hooks, compiled calls and FSDP2 settings."""

from __future__ import annotations

import types
from typing import Any

import torch

REPLICATE_METHOD = "_replicate_for_data_parallel"  # the method that copies a module for `nn.DataParallel`
COMPILED_CALL = "_compiled_call_impl"  # if set, `Module.__call__` calls it and runs no hook itself
CALL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def get_state_without_hooks(module: torch.nn.Module) -> dict[str, Any]:
    """Return the `__dict__` of `module`, without its hooks and the compiled call that `Module.compile` sets."""
    state: dict[str, Any] = {
        key: {} if "_hooks" in key and isinstance(item, dict) else item for key, item in list(vars(module).items())
    }
    state.pop(COMPILED_CALL, None)
    return state


def get_uncompiled_function(function: Any) -> Any:
    """Return the callable inside the wrappers of `torch.compile` and `torch.compiler.disable`."""
    while isinstance(function, types.FunctionType) and hasattr(function, "_torchdynamo_orig_callable"):
        inner = getattr(function, "__wrapped__", function._torchdynamo_orig_callable)
        is_attribute_inherited = getattr(inner, "_torchdynamo_orig_callable", None) is not None and not (
            function.__globals__.get("__name__", "").startswith(("torch._dynamo", "moe_compile"))
        )
        if is_attribute_inherited:  # `functools.wraps` copied it to another decorator's wrapper
            break
        function = inner
    return function


def is_compiled_function(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not hasattr(function, "_torchdynamo_disable")


def get_child_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules if isinstance(module._modules, dict) else {}  # a TorchScript module's cannot change


def get_hook_tables(module: torch.nn.Module) -> list[Any]:
    return [vars(module)[name] for name in CALL_HOOKS]


def has_global_hooks() -> bool:
    return any(getattr(torch.nn.modules.module, f"_global{name}") for name in CALL_HOOKS)


def get_fsdp_param_dtype(model: torch.nn.Module) -> torch.dtype | None:
    """Return the dtype that FSDP2's mixed precision gives a model's parameters and inputs."""
    sharded = next((module for module in model.modules() if hasattr(module, "_get_fsdp_state")), None)
    return None if sharded is None else sharded._get_fsdp_state()._mp_policy.param_dtype  # type: ignore[operator]
