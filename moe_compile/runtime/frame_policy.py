"""Configures Dynamo for each frame of a compiled call, and installs the layers' entries when it leaves code out."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator

from torch import nn

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.report import Declined
from moe_compile.runtime import layer_candidates
from moe_compile.runtime.call_context import CallContext
from moe_compile.runtime.layer_regions import LayerRegions
from moe_compile.runtime.layer_status import LayerStatus
from moe_compile.utils.progress import show_progress

_MIN_LAYER_RECOMPILE_LIMIT = 32  # a layer has a graph for each size of 1, grad mode, mask and capacity


class RestartError(MoECompileError):
    """Ends a call before any of its code has run, so that it can start again through the model's new entry."""


class FramePolicy:
    def __init__(self, model: nn.Module | None, layers: LayerRegions, is_layer_scope: bool) -> None:
        self._model, self._layers, self._is_layer_scope = model, layers, is_layer_scope
        self._frames_version = -1  # of `incomplete_frames`, when the entries were last considered
        self.graph_layers: dict[str, Declined] = {}  # those in the model's own graphs, with their reports for the limit
        layers.prefers_dynamic_sizes = is_layer_scope

    def may_need_entries(self) -> bool:
        """Return whether Dynamo's state has changed since `install_needed_entries`. It runs in every call."""
        return self._frames_version != torch_compat.incomplete_frames.version or torch_compat.is_dynamo_suspended()

    def install_needed_entries(self) -> None:
        """Install entries if a layer may run outside the graphs. A model that is itself a layer rarely needs one."""
        frames, model = torch_compat.incomplete_frames, self._model
        self._frames_version = frames.version
        is_needed = self._is_layer_scope or torch_compat.is_dynamo_suspended()
        if model is not None and model in self._layers.regions and not is_needed:
            code = getattr(inspect.unwrap(model.forward), "__code__", None)
            is_needed = frames.is_at_limit(code) or not layer_candidates.is_traceable(model)
        if is_needed or frames:
            self._layers.install_entries(excluded=None if is_needed else model)

    @contextlib.contextmanager
    def compile_frame(self, call: CallContext, frame: torch_compat.CompiledFrame) -> Iterator[None]:
        """The context in which Dynamo compiles a frame of `call`."""
        with contextlib.ExitStack() as stack:
            subject = frame.code.co_qualname if call.layer is None else call.layer.class_name
            stack.enter_context(show_progress(f"tracing {subject}"))
            if call.layer is not None:
                stack.enter_context(torch_compat.patch_layer_config(_MIN_LAYER_RECOMPILE_LIMIT))
            if call.has_dynamic_tokens:
                stack.enter_context(frame.mark_tokens_dynamic())
            if call.fused_ops is None and self._model is not None:  # the fast path has not looked for new layers
                call.wrapper.update_regions([self._model])
            if frame.is_at_limit() and frame.can_run_eagerly():
                self._layers.prefers_dynamic_sizes = True
                self._layers.has_hit_limit |= call.layer is not None
                if call.layer is None:
                    self._handle_recompile_limit(call)
            stack.callback(self.install_needed_entries)  # before the frame runs
            yield

    def _handle_recompile_limit(self, call: CallContext) -> None:
        """Dynamo will compile nothing below a frame: give each layer an entry, or report it if it is that frame."""
        root = None if self._model is None else self._layers.regions.get(self._model)
        lacked_entry = root is not None and root.has_entry is None
        self._layers.install_entries()
        is_first_frame = lacked_entry and torch_compat.is_tracing_first_frame(call.wrapper.call.__code__)
        if is_first_frame and root is not None and root.has_entry:
            raise RestartError
        for layer in list(self.graph_layers.values()):
            if layer.name:
                self._layers.add_undetected_layer(self._model, layer.name)
            elif root is not None or not self._layers.regions:
                call.wrapper.report_statuses([(layer, LayerStatus.DECLINED)])
