"""Gives the recomputation of a checkpoint that Dynamo did not trace the context of the call that it repeats.

The backward runs outside the compiled call, but its layers must run the same graphs, capacity and padding.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moe_compile import torch_compat
from moe_compile.runtime.call_context import CallContext, active

_CALL_ATTRIBUTE = "moe_compile_call"  # of a reentrant checkpoint's `ctx`


def find_call() -> CallContext | None:
    """Return the running compiled call, or the one that the running backward repeats."""
    return active.call or getattr(torch_compat.get_running_node(), _CALL_ATTRIBUTE, None)


def bind_call(call: CallContext) -> bool:
    """Attach `call` to the checkpoints that have started within it. Return whether the caller is checkpointed."""
    all_frames, is_in_function = torch_compat.find_checkpoint_frames(), torch_compat.is_inside_function_forward()
    if not (all_frames or is_in_function):
        return call.is_recomputed
    settings = call.wrapper, call.capacity, call.tokens.copy_tensors(), call.inductor_options
    recomputed = CallContext(*settings, is_recomputed=True)
    for frame in (frame for frame in all_frames if frame not in call.outer_checkpoints):
        torch_compat.wrap_recomputation(frame, run_recomputation, recomputed)
    context = torch_compat.find_function_context(call.wrapper.run.__code__) if is_in_function else None
    if context is not None and not hasattr(context, _CALL_ATTRIBUTE):
        setattr(context, _CALL_ATTRIBUTE, recomputed)
    return bool(all_frames) or context is not None or call.is_recomputed


def run_recomputation(call: CallContext, function: Callable[..., Any], *args: Any) -> Any:
    outer, active.call = active.call, call
    try:
        return function(*args)
    finally:
        active.call = outer
