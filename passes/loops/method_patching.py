"""Installs lifted methods on a module, where they run only while it is being traced."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.ops import loop_runtime
from moe_compile.passes.loops.fake_module import get_unsharded_class, is_distributed, is_installed
from moe_compile.passes.loops.guards import ReadGuards, compile_function
from moe_compile.python_compat import get_signature
from moe_compile.utils.modules import is_sharded
from moe_compile.utils.offloading import get_method_attribute

_MAX_LIFTED_METHODS = 8  # of one method
STALE_REASON = "a value that its loop reads has changed since the loop was verified"


class FallbackListener(Protocol):
    """Receives the fallbacks to original code during a call under the moe_compile backend."""

    untraced_module_ids: set[int]  # the ids of the modules whose lifted methods ran untraced

    def record_fallback(self, module: nn.Module, name: str | None, reason: str, *dtypes: torch.dtype | None) -> None:
        """Record that no lifted version of the method `name` matches the module, or for None, its inputs."""


class _ListenerState(threading.local):
    call: FallbackListener | None = None


call_context = _ListenerState()


@dataclass(frozen=True, eq=False)
class LiftedMethod:
    """A lifted method, for the module at `path` in any layer that meets its conditions."""

    key: tuple[Any, ...]  # the kind of layer and of call that it was made for
    training: bool  # the mode of the module that it is for
    path: str
    name: str
    method: Callable[..., Any]
    guards: ReadGuards
    layouts: dict[str, tuple[Any, ...]]  # the shape, strides and dtype of each weight, by path
    none_arguments: frozenset[str]  # the method's arguments that were None in the traces

    def supports_weights(self, module: nn.Module, sharded: bool = False) -> bool:
        """Check the weights' layouts, which Dynamo guards by itself, since the weights are inputs of its graph."""
        if is_sharded(module):  # `parallelize` lifted it first, and its placeholders keep the layouts
            return not torch_compat.has_global_hooks()
        try:
            weights: list[Any] = [functools.reduce(getattr, path.split("."), module) for path in self.layouts]
        except AttributeError:
            return False
        are_readable = all(isinstance(weight, Tensor) and is_readable(weight, sharded) for weight in weights)
        if not are_readable or torch_compat.has_global_hooks():
            return False
        for weight, (*sizes, dtype) in zip(weights, self.layouts.values(), strict=True):
            if [weight.shape, weight.stride()] != sizes or (
                weight.dtype != dtype and torch_compat.is_plain_tensor(weight)
            ):
                return False
        return True


def is_readable(weight: Tensor, sharded: bool) -> bool:
    """Return True for a base tensor, and with `sharded` for a DTensor, which is gathered before the layer runs."""
    return torch_compat.is_plain_tensor(weight) or (sharded and is_distributed(weight))


def get_installed_function(module: nn.Module, name: str) -> Any:
    """Return the function that overrides the method `name` of `module`, if it is one of this package, or None."""
    method = vars(module).get(get_method_attribute(module, name))
    return method.__func__ if is_installed(method) else None  # type: ignore[union-attr]


def install_function(module: nn.Module, name: str, function: Any) -> None:
    """Override the method `name` on the instance, inside any device hook. With None, restore the class's method."""
    attribute = get_method_attribute(module, name)
    if function is None and attribute == name:
        del vars(module)[name]
        return
    vars(module)[attribute] = types.MethodType(function or getattr(type(module), name), module)
    for method_name, method in (("__getstate__", _get_state), (torch_compat.REPLICATE_METHOD, _create_replica)):
        vars(module).setdefault(method_name, types.MethodType(method, module))


def get_lifted_methods(module: nn.Module, name: str) -> tuple[LiftedMethod, ...]:
    return getattr(get_installed_function(module, name), "moe_lifted_methods", ())


def install_method(module: nn.Module, lifted: LiftedMethod, everywhere: bool) -> None:
    """Add `lifted` to the module's methods. With `everywhere`, other backends and torch.export use it too."""
    installed = get_lifted_methods(module, lifted.name)
    others = (
        other
        for other in installed
        if (other.key, other.training) != (lifted.key, lifted.training) or not other.guards.check(module)
    )
    _set_lifted_methods(module, lifted.name, installed if lifted in installed else (lifted, *others), everywhere)


def uninstall_method(module: nn.Module, lifted: LiftedMethod) -> None:
    others = tuple(other for other in get_lifted_methods(module, lifted.name) if other is not lifted)
    _set_lifted_methods(module, lifted.name, others, everywhere=False)


def _set_lifted_methods(module: nn.Module, name: str, methods: tuple[LiftedMethod, ...], everywhere: bool) -> None:
    """Install their dispatcher. If the installed function has `moe_wrap`, it stays around the new dispatcher."""
    current = get_installed_function(module, name)
    was_everywhere = getattr(current, "moe_everywhere", False)
    if methods != get_lifted_methods(module, name) or everywhere > was_everywhere:
        arguments = get_unsharded_class(module), methods[:_MAX_LIFTED_METHODS], everywhere or was_everywhere
        dispatcher = _create_dispatcher(*arguments) if methods else None
        install_function(module, name, current.moe_wrap(dispatcher) if hasattr(current, "moe_wrap") else dispatcher)


# A shallow copy would share the installed methods, and so run with the original's weights.


class _ModuleState(dict[str, Any]):
    """A module's state for `copy` and `pickle`. Only a deep copy, which rebinds them, gets the `methods`."""

    methods: dict[str, Any]

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(self | self.methods, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def _get_overrides(module: nn.Module) -> dict[str, Any]:
    return {name: item for name, item in vars(module).items() if is_installed(item) and hasattr(type(module), name)}


def _get_state(module: nn.Module) -> Any:
    full_state = type(module).__getstate__(module)
    if not isinstance(full_state, dict):
        return full_state
    methods = _get_overrides(module)
    state = _ModuleState({name: item for name, item in full_state.items() if name not in methods})
    state.methods = methods
    return state


def _create_replica(module: nn.Module) -> nn.Module:
    replica = getattr(type(module), torch_compat.REPLICATE_METHOD)(module)
    for name in _get_overrides(replica):
        del vars(replica)[name]
    return replica


_get_state.moe_lifted_methods = _create_replica.moe_lifted_methods = ()  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=64)
def _create_dispatcher(module_class: type, lifted_methods: tuple[LiftedMethod, ...], everywhere: bool) -> Any:
    """Generate the method that selects a lifted one. Dynamo needs a distinct code object to cache by, and no loop."""
    name = lifted_methods[0].name
    namespace = {
        "is_compiling": torch.compiler.is_compiling,
        "report_fallback": _report_fallback,
        "context": call_context,
    }
    namespace["is_active"] = torch.compiler.assume_constant_result(lambda: everywhere or call_context.call is not None)
    lines = [f"def {name}(self, *args, **kwargs):", "if not is_compiling():"]
    lines += ["    if context.call is not None: context.call.untraced_module_ids.add(id(self))", "elif is_active():"]
    original, preferred_calls, calls = getattr(module_class, name), [], []
    for index, lifted in enumerate(lifted_methods):
        guard = torch_compat.evaluate_at_trace_time(_create_trace_guard(lifted))
        namespace |= {f"guard{index}": guard, f"method{index}": lifted.method}
        call = f"self.training == {lifted.training} and guard{index}(self): return method{index}(self, *args, **kwargs)"
        calls.append(f"    if {call}")
        if tests := _format_argument_tests(get_signature(original), lifted, lifted_methods):
            preferred_calls.append(f"    if {' and '.join(tests)} and {call}")
    lines += preferred_calls + calls
    lines += [f"    report_fallback(self, {name!r}, {STALE_REASON!r}, None, None)", "cls = type(self)"]
    lines += [f"return getattr(cls, 'unsharded_class', cls).{name}(self, *args, **kwargs)"]
    dispatcher = compile_function("\n    ".join(lines), name, namespace)
    dispatcher.__signature__, dispatcher.__doc__ = get_signature(original), original.__doc__
    dispatcher.moe_lifted_methods, dispatcher.moe_everywhere = lifted_methods, everywhere
    return dispatcher


def _format_argument_tests(
    signature: inspect.Signature, lifted: LiftedMethod, lifted_methods: tuple[LiftedMethod, ...]
) -> list[str]:
    """Return the tests of optional arguments that select `lifted`, so that alternating calls need no new lift."""
    tests = []
    for index, (name, parameter) in enumerate(list(signature.parameters.items())[1:]):
        if len({name in other.none_arguments for other in lifted_methods}) > 1:
            value = f"kwargs.get({name!r}, {None if parameter.default is None else True})"
            if parameter.kind is not parameter.KEYWORD_ONLY:
                value = f"(args[{index}] if len(args) > {index} else {value})"
            tests.append(f"{value} {'is' if name in lifted.none_arguments else 'is not'} None")
    return tests


def _create_trace_guard(lifted: LiftedMethod) -> Callable[[nn.Module], bool]:
    def check_module(module: nn.Module) -> bool:
        return lifted.guards.check_in_trace(module) and lifted.supports_weights(module)

    return check_module


@torch_compat.evaluate_at_trace_time
def _report_fallback(
    module: nn.Module, name: str | None, reason: str, dtype: torch.dtype | None, autocast: torch.dtype | None
) -> bool:
    """Notify the current call's listener while Dynamo traces."""
    if call_context.call is not None:
        call_context.call.record_fallback(module, name, reason, dtype, autocast)
    return True


def report_input_mismatch(module: nn.Module, x: object, reason: str) -> bool:
    """Report that a lifted method received inputs that it was not verified for, and return False."""
    if not isinstance(x, Tensor):
        _report_fallback(module, None, reason, None, None)
    elif x.numel() > 0:
        _report_fallback(module, None, reason, x.dtype, loop_runtime.get_autocast_dtype(x.device.type))
    return False
