"""Thread-local state of the running compiled call, read by the backend and by its graphs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from moe_compile import torch_compat
from moe_compile.kernels.slots import Capacity
from moe_compile.passes.graph.token_order import TokenOrder
from moe_compile.runtime.layer_status import FusedOp
from moe_compile.runtime.token_arguments import TokenArguments

if TYPE_CHECKING:
    from moe_compile.runtime.layer_regions import LayerRegion
    from moe_compile.runtime.loop_cache import LoopCall
    from moe_compile.runtime.routing_records import RoutingRecord
    from moe_compile.runtime.token_tracking import TokenTracker
    from moe_compile.runtime.wrapper import CompiledModelWrapper

Compiled = Callable[..., Any]


@dataclass(slots=True)
class CallContext:
    wrapper: CompiledModelWrapper
    capacity: Capacity | None
    tokens: TokenArguments
    inductor_options: Mapping[str, Any]  # the model's, which override those of an enclosing compiled region
    fused_ops: list[FusedOp] | None = None  # None if nothing checks them
    routings: list[RoutingRecord] | None = None  # under `collect_routing_stats`
    loops: LoopCall | None = None  # of the innermost region
    layer: LayerRegion | None = None  # the running layer, if it is outside the model's graphs
    has_dynamic_tokens: bool = False  # that layer is compiled for any token count from the start
    has_decline: bool = False  # a graph that has run contains a declined layer
    is_recomputed: bool = False  # by a checkpoint, in the backward
    outer_checkpoints: Sequence[Any] = ()  # those that had started before the call
    token_tracker: TokenTracker | None = None  # set if this call records the order of its tokens
    token_order: TokenOrder = TokenOrder.UNCHANGED  # at the input of `layer`

    def create_layer_call(self, layer: LayerRegion) -> CallContext:
        settings = self.wrapper, self.capacity, self.tokens, self.inductor_options
        call = CallContext(*settings, [] if self.fused_ops is None else self.fused_ops, self.routings, layer=layer)
        call.is_recomputed, call.outer_checkpoints = self.is_recomputed, self.outer_checkpoints
        call.token_tracker = self.token_tracker
        return call


class _ActiveCall(threading.local):
    call: CallContext | None = None


active = _ActiveCall()


def get_graph_variant() -> Hashable:
    """Return the guard key of a graph with a capacity: the state it depends on that Dynamo does not guard."""
    call = active.call
    return call and (call.capacity, call.tokens.guard_key)


def get_inductor_options() -> Mapping[str, Any] | None:
    return active.call.inductor_options if active.call else None


def _get_frame_context(frame: torch_compat.CompiledFrame) -> AbstractContextManager[Any]:
    call = active.call
    return contextlib.nullcontext() if call is None else call.wrapper.frames.compile_frame(call, frame)


torch_compat.wrap_frame_compiles(_get_frame_context)
