"""One call of a region, the code under one `torch.compile`: the model, or a layer that Dynamo did not inline."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.passes.loops import method_patching
from moe_compile.runtime import layer_status
from moe_compile.runtime.call_context import CallContext, Compiled
from moe_compile.runtime.enforcement import CallInputs
from moe_compile.runtime.layer_status import FusedOps, LayerStatus
from moe_compile.runtime.loop_cache import LoopCache, LoopCall

_NO_CONTEXT = contextlib.nullcontext()
_RETRY = object()  # sentinel result of an attempt that found a stale lift


def run_region(
    compiled: Compiled, cache: LoopCache, call: CallContext, inputs: CallInputs, is_retry: bool = False
) -> Any:
    """Lift the loops, run `compiled` under the Dynamo config that the options need, and check the layers."""
    assert call.fused_ops is not None
    wrapper, first_op = call.wrapper, len(call.fused_ops)
    requires_fusion = wrapper.requirement is not None
    caller = None if is_retry else run_region.__code__
    loops = call.loops = LoopCall(cache, *cache.get_discovery(inputs), requires_fusion, caller)
    allows_side_effects = torch.is_grad_enabled() or wrapper.checks_layers
    graph_count = torch_compat.count_compiled_graphs() if requires_fusion else 0
    outer, method_patching.call_context.call = method_patching.call_context.call, loops
    try:
        with (
            torch_compat.patch_dynamo_config(raise_errors=True) if requires_fusion else _NO_CONTEXT,
            torch_compat.allow_checkpoint_side_effects() if allows_side_effects else _NO_CONTEXT,
            torch_compat.defer_ddp_splits() if is_distributed() else _NO_CONTEXT,
        ):
            result = compiled(*inputs[0], **inputs[1])
    except Exception as error:
        if not loops.should_retry:
            _translate_error(error, call, loops)
            raise
        result = _RETRY
    finally:
        method_patching.call_context.call = outer
    if result is _RETRY:
        return run_region(compiled, cache, call, inputs, is_retry=True)
    if requires_fusion and torch_compat.count_compiled_graphs() != graph_count:
        loops.discovery.checked_calls.clear()
    _check_layers(call, loops, inputs, call.fused_ops[first_op:] if _has_tokens(inputs) else None)
    return result


def _translate_error(error: Exception, call: CallContext, loops: LoopCall) -> None:
    """Raise a MoECompileError if this package knows the cause of `error`."""
    if loops.error_message is not None:
        raise MoECompileError(loops.error_message) from None
    raise_backend_error(error)
    if not isinstance(error, MoECompileError):
        call.wrapper.report_statuses(layer_status.compute_statuses(loops.discovery, None, loops.has_same_inputs))


def _check_layers(call: CallContext, loops: LoopCall, inputs: CallInputs, fused_ops: FusedOps | None) -> None:
    """Compare a call with a dry run, which also reveals layers that Dynamo inlined and no graph pass found.

    If fusion is required, each new `call_key` is compared, with a separate dry run where needed.
    """
    wrapper, cache, discovery, has_same_inputs = call.wrapper, loops.cache, loops.discovery, loops.has_same_inputs
    call_key: Any = None
    if wrapper.requirement and fused_ops is not None:
        values = (*inputs[0], *inputs[1].values())  # flags and types are likely to select a path through the model
        call_key = len(fused_ops), *inputs[1], *(item if isinstance(item, bool) else type(item) for item in values)
    if call_key not in discovery.checked_calls:
        can_repeat = call_key and not has_same_inputs and not discovery.is_random and cache.model is not None
        if can_repeat and (
            not discovery.is_complete or layer_status.find_unfused_layers(discovery, fused_ops or ())[1]
        ):
            discovery, has_same_inputs = cache.discover_layers(cache.models, inputs, set()), True
        wrapper.report_statuses(layer_status.compute_statuses(discovery, fused_ops, has_same_inputs))
        if fused_ops is not None:
            loops.discovery.checked_calls.add(call_key)
    if loops.untraced_module_ids and fused_ops is not None:
        untraced = (layer for layer in loops.discovery.layers if layer.lifted_module_id in loops.untraced_module_ids)
        wrapper.report_statuses((layer.report, LayerStatus.DECLINED) for layer in untraced)


def _has_tokens(inputs: CallInputs) -> bool:
    return all(item.numel() for item in (*inputs[0], *inputs[1].values()) if isinstance(item, torch.Tensor))


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def raise_backend_error(error: Exception) -> None:
    """Raise the backend's MoECompileError if Dynamo wrapped one in `error`."""
    if isinstance(inner := torch_compat.get_backend_error(error), MoECompileError):
        raise inner from None
