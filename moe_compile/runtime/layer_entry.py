"""The `forward` that is installed on a candidate layer, which sends a call that Dynamo did not trace to its region.

Outside a compiled call and its recomputation, and for every tracer, it only calls the layer's own `forward`.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from moe_compile import torch_compat
from moe_compile.passes.loops import method_patching
from moe_compile.passes.loops.fake_module import is_installed, is_replaced
from moe_compile.python_compat import get_signature
from moe_compile.runtime import recomputation
from moe_compile.runtime.call_context import Compiled, active

Forward = Callable[..., Any]  # takes the module first
LayerCompiler = Callable[[type, Forward, bool], Compiled]  # takes a class, its `forward`, and whether sizes are dynamic


def install_entry(module: nn.Module) -> bool:
    """Return False if the user has replaced `forward` on the instance."""
    if is_replaced(module, "forward", inside_hook=True):
        return False
    if not hasattr(function := method_patching.get_installed_function(module, "forward"), "moe_inner"):
        module_class: Any = type(module)
        method_patching.install_function(module, "forward", _create_entry(module_class, function))
    return True


def uninstall_entry(module: nn.Module) -> None:
    if hasattr(function := method_patching.get_installed_function(module, "forward"), "moe_inner"):
        method_patching.install_function(module, "forward", function.moe_inner)


def _runs_class_forward(module: nn.Module) -> bool:
    forward = module.__dict__.get("forward")
    return forward is None or (
        is_installed(forward) and getattr(forward, "moe_inner", forward) is None and forward.__self__ is module
    )


def _get_forward_check(module: Any) -> Callable[[nn.Module], bool] | None:
    """Keep a graph that inlines a candidate layer valid when the layer later gets an entry."""
    call = active.call
    is_candidate = call is not None and isinstance(module, nn.Module) and module in call.wrapper.layers.regions
    return _runs_class_forward if is_candidate else None


torch_compat.relax_forward_guards(_get_forward_check)


def get_forward(module: nn.Module, default: Forward) -> Forward:
    """Return what the entry of `module` calls now, or `default` if another function has replaced the entry."""
    entry = method_patching.get_installed_function(module, "forward")
    return (entry.moe_inner or _call_forward) if hasattr(entry, "moe_inner") else default


def _call_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


torch_compat.skip_frames(_call_forward, with_callees=False)


@torch_compat.skip_frames
def _find_runner(module: nn.Module) -> Callable[..., Any] | None:
    call = recomputation.find_call()
    return None if call is None else call.wrapper.layers.find_runner(module, call)


@functools.lru_cache(maxsize=256)
def _create_entry(module_class: Any, dispatcher: Forward | None) -> Any:
    """`dispatcher` selects among the lifted versions of `forward`, if it has any."""
    inner = dispatcher or _call_forward

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (run := _find_runner(self)) is None:
            return inner(self, *args, **kwargs)
        return run(inner, (args, kwargs))

    entry: Any = torch_compat.skip_frames(forward, with_callees=False)
    entry.__signature__, entry.__doc__ = get_signature(module_class.forward), module_class.forward.__doc__
    vars(entry).update(
        moe_lifted_methods=getattr(dispatcher, "moe_lifted_methods", ()),
        moe_everywhere=getattr(dispatcher, "moe_everywhere", False),
        moe_inner=dispatcher,
        moe_wrap=functools.partial(_create_entry, module_class),
    )
    return entry


def create_layer_compiler(compile_function: Callable[[Forward], Compiled], suffix: str = "") -> LayerCompiler:
    """Return a LayerCompiler. Those with the same `suffix` share Dynamo's caches."""

    @functools.lru_cache(maxsize=64)
    def compile_layer(module_class: type, forward: Forward, is_dynamic: bool) -> Compiled:
        return compile_function(_create_region_function(module_class, forward, suffix + "_dynamic" * is_dynamic))

    return compile_layer


@functools.lru_cache(maxsize=256)
def _create_region_function(module_class: type, forward: Forward, suffix: str) -> Forward:
    def run_layer(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return forward(module, *args, **kwargs)

    # Dynamo keeps its graphs by code object, and its record of dynamic sizes by name.
    code = run_layer.__code__.replace(co_name=f"run_{module_class.__name__}{suffix}")
    return types.FunctionType(code, globals(), closure=run_layer.__closure__)
