"""Enforces that every call of an MoE layer runs a fused op, however the model is entered.

A layer that Dynamo inlines is in a graph, where the backend fuses or declines it. Every other call of a layer is
executed by CPython, and is reported here:

- during a compiled call, a `FusionChecker` verifies that a fused op ran between the layer's start and its return;
- outside one, the call is an error if one of the model's own methods makes it and so bypasses the compiled call.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from moe_compile.errors import MoECompileError
from moe_compile.options import Options
from moe_compile.report import Declined
from moe_compile.runtime import call_context
from moe_compile.runtime.layer_detection import (
    find_layer_source,
    find_wide_layer_source,
    may_be_layer,
    may_contain_experts,
)
from moe_compile.runtime.layer_status import NOT_IN_ONE_GRAPH, FusedOps
from moe_compile.torch_compat import COMPILED_CALL, is_transform_active, module_calls
from moe_compile.utils.modules import get_module_paths

_ON_ANOTHER_THREAD = "it ran on another thread during the call, where torch.compile has no effect"

CallInputs = tuple[tuple[Any, ...], dict[str, Any]]


class _CheckerState(threading.local):
    checker: FusionChecker | None = None
    is_suspended = False


_state = _CheckerState()
_active_checkers: set[FusionChecker] = set()  # of all threads


class FusionChecker:
    """A context manager that collects the layers which one call runs without a fused op."""

    def __init__(
        self, models: Sequence[nn.Module], fused_ops: FusedOps, forward_codes: Collection[types.CodeType]
    ) -> None:
        """The running graphs append to `fused_ops`. `forward_codes` is the result of `find_forward_codes`."""
        self._models, self._fused_ops, self._forward_codes = models, fused_ops, forward_codes
        self._open_calls: dict[int, tuple[nn.Module, CallInputs, int]] = {}  # frame id -> `_check_call` arguments
        self._submodule_names: dict[nn.Module, str] | None = None
        self._other_thread_calls: dict[nn.Module, CallInputs] = {}
        self.unfused: list[Declined] = []

    def __enter__(self) -> FusionChecker:
        _monitor.acquire()
        for code in self._forward_codes:
            _monitor.add_code(code)
        self._outer, _state.checker = _state.checker, self
        _active_checkers.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active_checkers.discard(self)
        _state.checker = self._outer
        _monitor.release()
        self._open_calls.clear()
        while self._other_thread_calls:
            module, inputs = self._other_thread_calls.popitem()
            if source := detect_layer(module, inputs):
                self._record_unfused(module, source, _ON_ANOTHER_THREAD)

    def _open_call(self, module: nn.Module, frame: types.FrameType) -> None:
        if may_be_layer(module):
            self._open_calls[id(frame)] = module, module_calls.get_call_inputs(frame), len(self._fused_ops)
        else:
            self._open_calls.pop(id(frame), None)  # of a call that raised

    def _check_call(self, module: nn.Module, inputs: CallInputs, fused_count: int, result: Any) -> None:
        """Record `module` if it ran unfused. `fused_count` is `len(fused_ops)` at the start of its call."""
        if fused_count < len(self._fused_ops):
            get_fused_ids = functools.partial(self._get_fused_ids, fused_count)
            source = _run_detection(find_wide_layer_source, module, *inputs, get_fused_ids)
        elif inputs[0] and module_calls.is_unchanged_tensor(result, inputs[0][0]):
            return  # the layer skipped itself
        else:
            source = detect_layer(module, inputs)
        if source:
            self._record_unfused(module, source, NOT_IN_ONE_GRAPH)

    def _get_fused_ids(self, start: int) -> set[int]:
        return {id(reference()) for references in self._fused_ops[start:] for reference in references}

    def _record_other_thread_call(self, module: nn.Module, frame: types.FrameType) -> None:
        if module in self._get_submodule_names() and self._is_caused_by_this_call(module, frame):
            self._other_thread_calls[module] = module_calls.get_call_inputs(frame)

    def _is_caused_by_this_call(self, module: nn.Module, frame: types.FrameType) -> bool:
        """Return False for a thread that is inside a separate call of the model, or of any compiled model."""
        if module in self._models or call_context.active.call is not None:
            return False
        methods = (method for model in self._models for method in _find_method_frames(model, frame))
        return not any(method.f_code.co_name == "forward" for method in methods)

    def _get_submodule_names(self) -> dict[nn.Module, str]:
        if self._submodule_names is None:
            self._submodule_names = dict(item for model in self._models for item in get_module_paths(model).items())
        return self._submodule_names

    def _record_unfused(self, module: nn.Module, source: str, reason: str) -> None:
        name = self._get_submodule_names().get(module, "")
        self.unfused.append(Declined(name, reason, source, type(module).__name__))


class UndetectedLayerFinder(FusionChecker):
    """A cheaper checker for a first call, which examines one of the modules that have the same class and shapes."""

    def __init__(self, models: Sequence[nn.Module], fused_ops: FusedOps) -> None:
        super().__init__(models, fused_ops, ())
        self._dense_signatures: set[Hashable] = set()

    def _check_call(self, module: nn.Module, inputs: CallInputs, fused_count: int, result: Any) -> None:
        signature, unfused_count = (type(module), *(item.shape for item in module.parameters())), len(self.unfused)
        if signature not in self._dense_signatures and len(self._fused_ops) == fused_count:
            super()._check_call(module, inputs, fused_count, result)
            if len(self.unfused) == unfused_count:
                self._dense_signatures.add(signature)

    def _record_other_thread_call(self, module: nn.Module, frame: types.FrameType) -> None:
        """Ignore it: another thread may call the layers uncompiled."""


class UncompiledMethodChecker(FusionChecker):
    """Raises if an MoE layer runs in a method that `torch.compile(model)` forwards to the uncompiled model."""

    def __init__(self, model: nn.Module, method_name: str) -> None:
        super().__init__([model], (), find_forward_codes([model]))
        self._earlier_threads: Collection[threading.Thread] = threading.enumerate()
        self._message = (
            f"torch.compile(model).{method_name} runs the uncompiled model, which would ignore the capacity: "
            f'call model.compile(backend="moe", options=...) and then model.{method_name}'
        )

    def _open_call(self, module: nn.Module, frame: types.FrameType) -> None:
        if module in self._models:  # another backend may inline its layers
            raise MoECompileError(self._message)
        super()._open_call(module, frame)

    def _is_caused_by_this_call(self, module: nn.Module, frame: types.FrameType) -> bool:
        return threading.current_thread() not in self._earlier_threads

    def _record_unfused(self, module: nn.Module, source: str, reason: str) -> None:
        raise MoECompileError(self._message)


@dataclass(frozen=True)
class _CapacityBinding:
    """Associates a model with the compiled callable that applies its capacity."""

    model: weakref.ref[nn.Module]
    compiled: weakref.ref[Callable[..., Any]]
    options: Options

    def check_call(self, module: nn.Module, frame: types.FrameType) -> None:
        """Raise if a method of the model calls `module` without the compiled callable."""
        model, compiled = self.model(), self.compiled()
        if model is None or compiled is None or self.options.get_capacity(model.training) is None:
            return
        attributes = vars(model)
        if attributes.get(COMPILED_CALL) is compiled or attributes.get("forward") is compiled:
            methods = [] if module is model else list(_find_method_frames(model, frame))
            if methods and detect_layer(module, module_calls.get_call_inputs(frame)):
                raise MoECompileError(
                    f"{type(model).__name__}.{methods[-1].f_code.co_name} runs {type(module).__name__} outside the "
                    "compiled call, which would ignore the capacity: call the model itself, or compile the submodule "
                    "that this method calls"
                )
        elif module is model and any(item is compiled for item in attributes.values()):
            for method in _find_method_frames(model, frame):
                if any(item is compiled for item in method.f_locals.values()):
                    raise MoECompileError(
                        f"{type(model).__name__}.{method.f_code.co_name} compiles only some of its calls, as generate "
                        "does with compile_config, and the others would ignore the capacity: call "
                        'model.compile(backend="moe", options=...) instead'
                    )


_bindings: weakref.WeakKeyDictionary[nn.Module, list[_CapacityBinding]] = weakref.WeakKeyDictionary()


def bind_capacity(model: nn.Module, compiled: Callable[..., Any], options: Options) -> None:
    """Forbid the methods of `model` to bypass `compiled`, while that is alive and an attribute of `model`.

    Requires `keep_monitoring(compiled)`.
    """
    for code in find_forward_codes([model]):
        _monitor.add_code(code)
    binding = _CapacityBinding(weakref.ref(model), weakref.ref(compiled), options)
    for module in (model, *filter(may_be_layer, model.modules())):
        others = [other for other in _bindings.get(module, ()) if other is not binding and other.compiled() is not None]
        _bindings[module] = [*others, binding]


def find_forward_codes(models: Iterable[nn.Module]) -> list[types.CodeType]:
    """Return the `forward` code of each candidate layer. It is monitored too, since it may be called directly."""
    classes = {type(module) for model in models for module in model.modules() if may_contain_experts(module)}
    return list(filter(None, map(module_calls.get_forward_code, classes)))


def keep_monitoring(owner: object) -> None:
    """Keep the `sys.monitoring` subscription until `owner` is collected, so that each call need not renew it."""
    _monitor.acquire()
    weakref.finalize(owner, _monitor.release).atexit = False  # type: ignore[misc]


@contextlib.contextmanager
def suspend_checks() -> Iterator[None]:
    """Disable the checks on this thread, for a dry run."""
    previous, _state.is_suspended = _state.is_suspended, True
    try:
        yield
    finally:
        _state.is_suspended = previous


def _on_start(*_: object) -> None:
    if _state.is_suspended:
        return
    frame = sys._getframe(1)
    module = module_calls.get_called_module(frame)
    if module is None or type(module).__hash__ is None:
        return
    if (checker := _state.checker) is not None:
        checker._open_call(module, frame)
        return
    for binding in _bindings.get(module, ()):
        binding.check_call(module, frame)
    if _active_checkers and may_be_layer(module):
        for checker in list(_active_checkers):
            checker._record_other_thread_call(module, frame)


def _on_return(code: types.CodeType, offset: int, result: Any) -> None:
    checker = _state.checker
    if checker and not _state.is_suspended and (call := checker._open_calls.pop(id(sys._getframe(1)), None)):
        checker._check_call(*call, result)


_monitor = module_calls.ModuleCallMonitor(_on_start, _on_return)


def detect_layer(module: nn.Module, inputs: CallInputs) -> str | None:
    """Return the "file:line" where this call of `module` routes tokens to experts, or None if it does not."""
    return _run_detection(find_layer_source, module, *inputs)


def _run_detection(find_source: Callable[..., str | None], *args: Any) -> str | None:
    """Call `find_source`, a dry run, with checks suspended. Return None while tracing or in a transform."""
    if module_calls.is_being_traced() or is_transform_active():
        return None
    with suspend_checks():
        return find_source(*args)


def _find_method_frames(model: nn.Module, frame: types.FrameType | None) -> Iterator[types.FrameType]:
    """Yield the stack frames of `model`'s methods, from `frame` outward."""
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and frame.f_locals.get("self") is model:
            yield frame
        frame = frame.f_back
