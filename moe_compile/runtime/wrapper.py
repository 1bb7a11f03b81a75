"""The wrapper around each call of a compiled model.

A backend sees one graph at a time. The wrapper does the per-call work: it reads the padding and the training mode,
runs the model's region, and reports each layer that was not fused.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.options import Options
from moe_compile.passes.loops.api import unwrap_model
from moe_compile.report import Declined
from moe_compile.runtime import enforcement, layer_status, routing_records
from moe_compile.runtime.call_context import CallContext, Compiled, active
from moe_compile.runtime.enforcement import CallInputs
from moe_compile.runtime.frame_policy import FramePolicy, RestartError
from moe_compile.runtime.layer_entry import LayerCompiler
from moe_compile.runtime.layer_paths import PathIndex
from moe_compile.runtime.layer_regions import LayerRegions, get_order_key
from moe_compile.runtime.layer_status import LayerStatus, Statuses
from moe_compile.runtime.loop_cache import LoopCache
from moe_compile.runtime.region import is_distributed, raise_backend_error, run_region
from moe_compile.runtime.routing_records import RoutingRecord
from moe_compile.runtime.token_arguments import ArgumentReader, TokenArguments
from moe_compile.runtime.token_tracking import TokenTracker
from moe_compile.utils.modules import is_sharded

log = logging.getLogger(__name__)


class CompiledModelWrapper:
    """The state of one compiled model, and the entry point of its calls."""

    def __init__(
        self,
        function: Any,
        options: Options,
        compile_layer: LayerCompiler | None = None,
        on_decline: Callable[[Declined], None] | None = None,
        parent: CompiledModelWrapper | None = None,
    ) -> None:
        """`function` is a module, a method of one, or any callable. With `on_decline`, no decline raises.

        Without `compile_layer`, no layer gets a region. If `generate` calls the module instead of a `parent` model,
        either may contain all of the layers.
        """
        owner = torch_compat.unwrap_module(getattr(inspect.unwrap(function), "__self__", inspect.unwrap(function)))
        self.model = owner if isinstance(owner, nn.Module) else None
        self.options, self.on_decline = options, on_decline
        self.requirement = options.fusion_requirement if on_decline is None else None
        self.checks_layers = options.requires_fusion or on_decline is not None
        self.has_fused_layer = False
        self._parent, self._may_lack_layers = parent, parent is not None
        self._calls_model = calls_model = getattr(function, "__name__", "__call__").endswith(("_call_impl", "__call__"))
        forward = unwrap_model(self.model).forward if self.model is not None and calls_model else function
        self.arguments = ArgumentReader(forward, options.attention_mask_argument, options.batch_first)
        submodules = () if self.model is None else self.model.named_modules()
        submodule_names = {path.rpartition(".")[2] for path, _ in submodules}
        self.has_decoder = self.arguments.has_decoder or {"encoder", "decoder"} <= submodule_names
        self._function, self._is_sharded = function, self.model is not None and is_sharded(self.model)
        self._is_layer_scope = options.compile_scope == "moe_layers" and compile_layer is not None
        self._has_foreign_region = self._is_layer_scope and self.model is not None and _has_foreign_region(self.model)
        self._loops = LoopCache(function, self.model, self.checks_layers or self._has_foreign_region)
        self.layers = LayerRegions(compile_layer, self._loops.lifted_paths, self.run.__code__)
        self.frames = FramePolicy(self.model, self.layers, self._is_layer_scope)
        self._paths = PathIndex(self.model, self._loops.lifted_paths)
        self._forward_codes: Sequence[types.CodeType] = ()
        self._reported: tuple[Declined, ...] = ()
        self._fast_calls: dict[bool, CallContext] = {}  # by training mode: one context for all calls without gradients

    def call(
        self,
        compiled: Compiled,
        compile_method: Callable[[Any], Compiled],
        enclosing_options: Mapping[str, Any] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Call `run`, or take a fast path. `compile_method` recompiles a method that was bound before it was lifted.

        `enclosing_options` are the Inductor options of the compiled region that makes the call, if there is one.
        """
        inductor_options = self.options.inductor
        if enclosing_options is not None:
            if not enclosing_options and active.call is not None:
                enclosing_options = active.call.inductor_options
            if torch_compat.uses_cuda_graphs(enclosing_options):
                torch_compat.continue_cuda_graph_step()
            inductor_options = {**enclosing_options, **inductor_options}
        inference_model = None if torch.is_grad_enabled() or is_distributed() else self.model
        call = None if inference_model is None else self._fast_calls.get(inference_model.training)
        if call is not None and call.inductor_options == inductor_options and not self.frames.may_need_entries():
            outer, active.call = active.call, call
            try:
                return compiled(*args, **kwargs)
            except RestartError:
                pass
            except Exception as error:
                raise_backend_error(error)
                raise
            finally:
                active.call = outer

        def run_compiled(*args: Any, **kwargs: Any) -> Any:
            method = self._loops.get_installed_method()
            return (compiled if method is None else compile_method(method))(*args, **kwargs)

        def run_uncompiled(*args: Any, **kwargs: Any) -> Any:
            return (self._loops.get_installed_method() or self._function)(*args, **kwargs)

        run = functools.partial(self.run, run_compiled, run_uncompiled, (args, kwargs), inductor_options)
        try:
            result = run()
        except RestartError:
            result = run()
        needs_checks = self.checks_layers or self._loops.has_declined_loop or self._loops.lifted_paths
        calls_compiled = not (self._is_layer_scope or self._loops.get_installed_method())
        if inference_model is not None and calls_compiled and not (needs_checks or self.options.collect_routing_stats):
            self._fast_calls[inference_model.training] = CallContext(self, None, TokenArguments(), inductor_options)
        return result

    def run(
        self,
        compiled: Compiled,
        uncompiled: Compiled,
        inputs: CallInputs,
        inductor_options: Mapping[str, Any] | None = None,
    ) -> Any:
        """Call `compiled`, or under `compile_scope="moe_layers"` the same code as `uncompiled`."""
        args, kwargs = inputs
        element_counts = {item.numel() for item in (*args, *kwargs.values()) if isinstance(item, Tensor)}
        if self._is_sharded and element_counts == {0}:
            return self._function(*args, **kwargs)  # Inductor would drop other ranks' tokens as dead code
        training = torch.is_grad_enabled() if self.model is None else self.model.training
        capacity, tokens = self.options.get_capacity(training), TokenArguments()
        if capacity is not None or self.options.collect_routing_stats or self.on_decline is not None:
            tokens = self.arguments.read(args, kwargs, capacity is not None and capacity.scope == "sequence")
        if capacity is not None and tokens.is_packed_decoding:
            capacity = capacity.as_decoding_step()
        outer = active.call
        shares_ops = outer is not None and outer.fused_ops is not None and outer.capacity == capacity
        fused_ops: Any = outer.fused_ops if outer is not None and shares_ops else []
        first_op, routings = len(fused_ops), list[RoutingRecord]() if self.options.collect_routing_stats else None
        call = CallContext(self, capacity, tokens, inductor_options or self.options.inductor, fused_ops, routings)
        call.outer_checkpoints, active.call = torch_compat.find_checkpoint_frames(), call
        try:
            result = self._run_model(compiled, uncompiled, call, inputs)
        finally:
            active.call = outer
        if routings:
            routing_records.store_records(self if self.model is None else self.model, routings)
            if outer is not None and outer.routings is not None:
                path = outer.wrapper._paths.module_paths.get(self.model, "")
                outer.routings += routing_records.add_prefix(path, routings)
        if len(fused_ops) > first_op:
            self.has_fused_layer = True
            if self._parent is not None:
                self._parent._may_lack_layers = True
        elif self.requirement and 0 not in element_counts and (self.has_fused_layer or not self._may_lack_layers):
            subject = "this function" if self.model is None else type(self.model).__name__
            raise MoECompileError(f"no MoE layer of {subject} was fused, so {self.requirement} would have no effect")
        return result

    def _run_model(self, compiled: Compiled, uncompiled: Compiled, call: CallContext, inputs: CallInputs) -> Any:
        assert call.fused_ops is not None
        models = self._loops.get_models(inputs)
        is_new = self.update_regions(models)
        runs_eagerly = self._is_layer_scope and self._reaches_layers_through_entries()
        checker = None
        if self.checks_layers:
            checker = enforcement.FusionChecker(self._loops.models, call.fused_ops, self._forward_codes)
        elif runs_eagerly and is_new:
            checker = enforcement.UndetectedLayerFinder(models, call.fused_ops)
        with checker or contextlib.nullcontext():
            if not runs_eagerly:
                result = run_region(compiled, self._loops, call, inputs)
            elif self._has_foreign_region:  # another backend inlines its layers, which only a dry run reveals
                result = run_region(functools.partial(self._run_eagerly, uncompiled, call), self._loops, call, inputs)
            else:
                result = self._run_eagerly(uncompiled, call, *inputs[0], **inputs[1])
        if checker is not None and checker.unfused:
            self.report_statuses(
                (self._add_region_for_layer(declined), LayerStatus.DECLINED) for declined in checker.unfused
            )
        return result

    def update_regions(self, models: Sequence[nn.Module]) -> bool:
        """Find the layers of `models`, and install the entries that they need. Return whether a submodule is new."""
        changes = [self.layers.update_regions(model) for model in models]
        if is_new := any(changes):
            self._paths, self._fast_calls = PathIndex(self.model, self._loops.lifted_paths), {}
            self._forward_codes = enforcement.find_forward_codes(self._loops.models if self.checks_layers else ())
            self._loops.clear()
        if is_new or self.frames.may_need_entries():
            self.frames.install_needed_entries()
        return is_new

    def _reaches_layers_through_entries(self) -> bool:
        """Return False if the compiled function may itself be a layer, which only compiling it can fuse."""
        if self.model is None:
            return bool(self.layers.regions)
        root = self.layers.regions.get(self.model)
        return root is None or (
            bool(root.has_entry) and (self._calls_model or bool(self._loops.get_installed_method()))
        )

    def _run_eagerly(self, uncompiled: Compiled, call: CallContext, /, *args: Any, **kwargs: Any) -> Any:
        torch_compat.start_cuda_graph_step()
        if (key := get_order_key(call)) is None or key in self.layers.tracked_keys:
            return uncompiled(*args, **kwargs)
        call.token_tracker = TokenTracker()
        with call.token_tracker.observe_operators():
            result = uncompiled(*args, **kwargs)
        self.layers.tracked_keys.add(key)
        return result

    def _add_region_for_layer(self, declined: Declined) -> Declined:
        """Give a layer that ran outside the graphs a region if it has none, and return its report."""
        is_added = self._is_layer_scope and self.layers.add_undetected_layer(self.model, declined.name)
        if any(region.path == declined.name and region.has_entry is False for region in self.layers.regions.values()):
            return replace(declined, reason=layer_status.REPLACED_FORWARD) if self._is_layer_scope else declined
        return replace(declined, reason=layer_status.NOT_RECOGNIZED) if is_added else declined

    def report_decline(self, declined: Declined) -> None:
        """Report a layer that a graph pass declined, or whose region ran no fused op."""
        if (call := active.call) is not None and call.wrapper is self and call.loops is not None:
            declined = layer_status.prefer_loop_report(call.loops.discovery, declined)
        self.report_statuses([(declined, LayerStatus.DECLINED)])

    def report_statuses(self, statuses: Statuses) -> None:
        diagnostics = layer_status.create_diagnostics(statuses, self.requirement, self._reported)
        for declined, diagnostic in diagnostics.items():
            log.info("declined %s", declined)
            if isinstance(diagnostic, MoECompileError):
                for loops in (self._loops, *(region.loops for region in self.layers.regions.values())):
                    loops.clear()  # the user may fix the layer, and call again
                raise diagnostic
            if self.on_decline is not None:
                self.on_decline(declined)
            elif diagnostic is not None:
                warnings.warn(diagnostic, stacklevel=2)
            self._reported += (declined,)

    def find_layer_path(self, tensors: Sequence[Any]) -> str:
        """Return the path of the layer that has the parameters `tensors`."""
        if (call := active.call) is not None and call.wrapper is self and call.layer is not None:
            return call.layer.path  # hooks or parametrizations may have created the tensors
        return self._paths.find_layer_path(tensors)


def _has_foreign_region(model: nn.Module) -> bool:
    """Return whether another backend compiles a submodule of `model`."""
    functions = (
        vars(module).get(name) for module in model.modules() for name in ("forward", torch_compat.COMPILED_CALL)
    )
    return any(torch_compat.is_compiled_function(item) and not hasattr(item, "get_moe_wrapper") for item in functions)
