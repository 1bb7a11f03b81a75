"""Runs a fake module's code, and reports each operator and host read to an observer. It affects only this thread."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moe_compile import torch_compat
from moe_compile.passes.loops.call_monitoring import monitor_calls
from moe_compile.passes.loops.fake_module import get_boolean_indices, has_tag, iterate_tensors

_UNDISPATCHED_READS = ("tolist", "numpy", "__array__", "__repr__")  # these reach no operator
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")  # nor do their reads of the tensors in a list


class SandboxObserver:
    """Receives the operators and host reads of a run."""

    def run_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Compute `op`. It is called in place of each operator."""
        raise NotImplementedError

    def record_host_read(self, tensor: Tensor) -> None:
        """Record that the values of `tensor` are about to determine a Python value or a shape."""

    def record_grad_enabled(self) -> None:
        """Record that code enables gradients although they are enabled, as it would under `no_grad` too."""


class Sandbox(TorchFunctionMode):
    def __init__(self, observer: SandboxObserver) -> None:
        super().__init__()
        self._observer, self._is_range_check, self._in_operator = observer, False, False
        self._mode = torch_compat.intercept_aten(self._dispatch_operator)

    @contextlib.contextmanager
    def activate(self, grad: bool, on_call: Callable[[types.FrameType], None] | None = None) -> Iterator[None]:
        """Activate the sandbox. `on_call` receives each frame of user code that starts outside an operator."""

        def report_call(frame: types.FrameType) -> None:
            if not self._in_operator:
                on_call(frame)  # type: ignore[misc]

        with (
            torch_compat.disable_dispatch_modes(),
            torch.inference_mode(False),
            torch.set_grad_enabled(grad),
            self._mode,
            self,
            monitor_calls(report_call) if on_call else contextlib.nullcontext(),
        ):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function_name = getattr(func, "__name__", "")
        if function_name in _UNDISPATCHED_READS:
            self._observer.record_host_read(args[0])
            with torch_compat.outside_tracing():
                return func(*args, **kwargs or {})
        if function_name == "_set_grad_enabled" and args[0] and torch.is_grad_enabled():
            self._observer.record_grad_enabled()
        if function_name in _CONSTRUCTORS:
            sequences = [arg for arg in (*args, *(kwargs or {}).values()) if isinstance(arg, list | tuple)]
            for item in iterate_tensors(sequences):
                self._observer.record_host_read(item)
        if function_name == "tensor_split":  # it reads a tensor of indices without an operator
            for indices in iterate_tensors((*args[1:], *(kwargs or {}).values())):
                self._observer.record_host_read(indices)
        # `one_hot` reads its input's range, only to check it.
        outer, self._is_range_check = self._is_range_check, function_name == "one_hot"
        try:
            return func(*args, **kwargs or {})
        finally:
            self._is_range_check = outer

    def _dispatch_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        outer, self._in_operator = self._in_operator, True
        try:
            if torch_compat.is_composite(op):  # in inference mode, torch has not decomposed it yet
                with self._mode:
                    return op.decompose(*args, **kwargs)
            for tensor in () if self._is_range_check else _get_host_reads(op, args):
                self._observer.record_host_read(tensor)
            return self._observer.run_operator(op, args, kwargs)
        finally:
            self._in_operator = outer


def _get_host_reads(op: Any, args: Any) -> list[Tensor]:
    if op is torch.ops.aten.index.Tensor:
        return get_boolean_indices(op, args)
    if has_tag(op, "dynamic_output_shape") or has_tag(op, "data_dependent_output"):
        return [arg for arg in args if isinstance(arg, Tensor)]
    return []
