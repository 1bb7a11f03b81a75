"""Reports the module calls that CPython executes, which excludes those that Dynamo has inlined into a graph.

Unlike a module hook, `sys.monitoring` changes no module, and is invisible to Dynamo's traces and guards.
"""

from __future__ import annotations

import inspect
import sys
import threading
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo.convert_frame import register_bytecode_hook
from torch._dynamo.utils import orig_code_map

from moe_compile.errors import MoECompileError
from moe_compile.torch_compat.frames import has_graph_break, skip_frames

_CALL_CODE = torch.nn.Module._call_impl.__code__
_EVENTS = sys.monitoring.events
_TOOL_IDS = (sys.monitoring.OPTIMIZER_ID, 4, 3, sys.monitoring.PROFILER_ID)


class ModuleCallMonitor:
    """A reference-counted subscription for all threads. In a callback, `sys._getframe(1)` is the call's frame."""

    def __init__(self, on_start: Callable[..., None], on_return: Callable[..., None]) -> None:
        self._callbacks = {_EVENTS.PY_START: on_start, _EVENTS.PY_RETURN: on_return}
        self._lock = threading.RLock()  # a finalizer may release while the lock is held
        self._reference_count = self._tool_id = 0
        # Both are keyed by id, since equal code objects are instrumented separately.
        self._codes: weakref.WeakValueDictionary[int, types.CodeType] = weakref.WeakValueDictionary()
        self._default_codes = weakref.WeakValueDictionary({id(_CALL_CODE): _CALL_CODE})
        register_bytecode_hook(self._add_rewritten_code)

    def acquire(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                self._tool_id = acquire_tool_id(self._callbacks)
            self._reference_count += 1
            if self._reference_count == 1:
                for code in list(self._default_codes.values()):
                    self.add_code(code)

    def release(self) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                for code in list(self._codes.values()):
                    sys.monitoring.set_local_events(self._tool_id, code, _EVENTS.NO_EVENTS)
                self._codes.clear()
                sys.monitoring.free_tool_id(self._tool_id)

    def add_code(self, code: types.CodeType) -> None:
        """Also report the calls of `code`, a `forward`, until the last `release`."""
        with self._lock:
            if self._reference_count and id(code) not in self._codes:
                self._codes[id(code)] = code
                sys.monitoring.set_local_events(self._tool_id, code, _EVENTS.PY_START | _EVENTS.PY_RETURN)

    def _add_rewritten_code(self, code: types.CodeType, new_code: types.CodeType) -> None:
        """Monitor Dynamo's rewrite of a `forward` if it has a graph break, since no single graph contains that call."""
        if has_graph_break(new_code) and code.co_name == "forward" and _takes_self(code):
            with self._lock:
                self._default_codes[id(new_code)] = new_code
                self.add_code(new_code)


def acquire_tool_id(callbacks: Mapping[int, Callable[..., object]]) -> int:
    """Return a free `sys.monitoring` tool id, which now has `callbacks` by event. The caller must free it."""
    for tool_id in _TOOL_IDS:
        try:
            sys.monitoring.use_tool_id(tool_id, "moe-compile")
        except ValueError:  # another tool has it
            continue
        for event, callback in callbacks.items():
            sys.monitoring.register_callback(tool_id, event, skip_frames(callback))
        return tool_id
    raise MoECompileError(
        f"a capacity, strict=True and loop layers need one of the sys.monitoring tool ids {_TOOL_IDS}"
    )


def get_forward_code(module_class: type) -> types.CodeType | None:
    """Return the code object of `module_class.forward`, without its decorators."""
    code = getattr(inspect.unwrap(module_class.forward), "__code__", None)  # type: ignore[attr-defined]
    return code if code is not None and _takes_self(code) else None


def _takes_self(code: types.CodeType) -> bool:
    return code.co_argcount > 0 and code.co_varnames[0] == "self"


def get_called_module(frame: types.FrameType) -> Any:
    """Return the module that `frame` calls, or None if the frame is only the `forward` of a base class."""
    module = frame.f_locals["self"]
    if frame.f_code is _CALL_CODE:
        return module
    code = orig_code_map.get(frame.f_code, frame.f_code)
    return module if isinstance(module, torch.nn.Module) and code is get_forward_code(type(module)) else None


def get_call_inputs(frame: types.FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments after `self`. Valid only at the start of the call."""
    if frame.f_code is _CALL_CODE:  # `getargvalues` takes microseconds
        local_values = frame.f_locals
        return local_values["args"], local_values["kwargs"]
    names, varargs_name, keywords_name, values = inspect.getargvalues(frame)
    positional_count = frame.f_code.co_argcount
    args = (*(values[name] for name in names[1:positional_count]), *(values[varargs_name] if varargs_name else ()))
    kwargs = {name: values[name] for name in names[positional_count:]}
    return args, kwargs | (values[keywords_name] if keywords_name else {})


def is_being_traced() -> bool:
    """Return whether this thread is in a compiler, whose module calls compute no result for the user."""
    return torch._guards.TracingContext.try_get() is not None


def is_unchanged_tensor(result: Any, argument: Any) -> bool:
    """Return whether `result` is the tensor `argument`, and has certainly never been updated in place."""
    return result is argument and isinstance(result, torch.Tensor) and not result.is_inference() and not result._version
