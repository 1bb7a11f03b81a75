"""Compiles a layer by itself whenever it is called outside a graph, so that fusion does not depend on outer frames.

That is every call under `compile_scope="moe_layers"`. Otherwise it follows a graph break or a recompile limit.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import math
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.nn import MoE
from moe_compile.passes.graph.token_order import TokenOrder
from moe_compile.passes.loops.api import lifting_lock, unwrap_model
from moe_compile.report import Declined
from moe_compile.runtime import enforcement, layer_candidates, layer_status, recomputation
from moe_compile.runtime.call_context import CallContext, active
from moe_compile.runtime.enforcement import CallInputs
from moe_compile.runtime.layer_detection import get_forward_source
from moe_compile.runtime.layer_entry import Forward, LayerCompiler, get_forward, install_entry
from moe_compile.runtime.loop_cache import LoopCache
from moe_compile.runtime.region import run_region
from moe_compile.torch_compat import module_calls
from moe_compile.utils import offloading
from moe_compile.utils.modules import get_module_paths, has_path_overlap

_NO_CONTEXT = contextlib.nullcontext()


@dataclasses.dataclass(eq=False)
class LayerRegion:
    """A layer, or the experts of a layer that runs eagerly around them. It references the module weakly."""

    path: str  # of the layer
    class_name: str
    loops: LoopCache
    is_layer: bool
    has_entry: bool | None = None  # None until one is needed, and False if none can be installed
    # These three are set in a call, once the module's own hooks have loaded its weights.
    is_traceable: bool | None = None
    hook_tables: Sequence[Any] = ()  # of its submodules
    has_expert_regions: bool | None = None
    reported_reason: str | None = None
    token_orders: dict[Hashable, TokenOrder] = dataclasses.field(default_factory=dict)  # by `get_order_key`


def get_order_key(call: CallContext) -> Hashable:
    """Return a key of the calls that reorder their tokens alike, or None if the order does not affect `call`."""
    tokens = call.tokens
    if not (tokens.masks or tokens.boundaries) or not (call.capacity or call.wrapper.options.collect_routing_stats):
        return None
    return tokens.guard_key, tokens.input_grid and tokens.input_grid[0] == 1, call.capacity and call.capacity.training


class LayerRegions:
    """The regions of one compiled model's candidate layers."""

    def __init__(self, compile_layer: LayerCompiler | None, lifted_paths: set[str], call_code: types.CodeType) -> None:
        """Without `compile_layer` there are none. `call_code` is the code of the frame that calls the model."""
        self._compile_layer, self._lifted_paths = compile_layer, lifted_paths
        self._call_codes = call_code, recomputation.run_recomputation.__code__
        self.regions: weakref.WeakKeyDictionary[nn.Module, LayerRegion] = weakref.WeakKeyDictionary()
        # For each model, its submodule tables and copies of them.
        self._structures: weakref.WeakKeyDictionary[nn.Module, tuple[Any, Any]] = weakref.WeakKeyDictionary()
        self.tracked_keys: set[Hashable] = set()  # the order keys of the calls whose token orders are known
        self.prefers_dynamic_sizes = self.has_hit_limit = False

    def update_regions(self, model: nn.Module) -> bool:
        """Find the layers of `model`, unless no submodule has changed. Return whether any has."""
        tables, copies = self._structures.get(model, (None, ()))
        if tables == copies or self._compile_layer is None:
            return False
        with lifting_lock:
            paths = get_module_paths(model)
            for module in paths:
                self.regions.pop(module, None)
            for layer in layer_candidates.find_candidate_layers(unwrap_model(model)):
                self.add_region(layer, paths[layer])
            tables = list(self._find_child_tables(model))
            self._structures[model] = tables, list(map(dict, tables))
        return True

    def install_entries(self, excluded: nn.Module | None = None) -> None:
        """Install the layers' entries. Until Dynamo leaves some code uncompiled, the model needs no such change."""
        with lifting_lock:
            for module, region in list(self.regions.items()):
                if region.has_entry is None and module is not excluded:
                    region.has_entry = install_entry(module)

    def _find_child_tables(self, module: nn.Module) -> Iterator[dict[str, Any]]:
        """Yield the submodule tables from `module` down to the layers'."""
        yield torch_compat.get_child_table(module)
        for child in () if module in self.regions else module.children():
            yield from self._find_child_tables(child)

    def add_region(self, module: nn.Module, path: str, is_layer: bool = True) -> None:
        loops = LoopCache(module, module, False, path, self._lifted_paths)
        self.regions.setdefault(module, LayerRegion(path, type(module).__name__, loops, is_layer))

    def add_undetected_layer(self, model: nn.Module | None, path: str) -> bool:
        """Give the layer of `model` at `path` a region, unless it overlaps one. Return whether it was added."""
        paths = [region.path for region in self.regions.values()]
        overlaps = any(has_path_overlap(path, other) for other in paths)
        if model is None or overlaps or self._compile_layer is None:
            return False
        layers = [module for module, module_path in get_module_paths(model).items() if module_path == path]
        if layers:
            self.add_region(layers[-1], path)
            self.install_entries()
        return bool(layers)

    def find_runner(self, module: nn.Module, call: CallContext) -> Callable[..., Any] | None:
        """Return the function that runs this call of `module`, or None if it needs no region."""
        region, is_in_compiled_layer = self.regions.get(module), call.layer is not None and call.loops is not None
        if region is None or is_in_compiled_layer:
            return None
        return functools.partial(self._run_layer, module, region, call)

    @torch_compat.skip_frames
    def _run_layer(
        self, module: nn.Module, region: LayerRegion, outer: CallContext, forward: Forward, inputs: CallInputs
    ) -> Any:
        args, kwargs = inputs
        x = next((item for item in (*args, *kwargs.values()) if isinstance(item, Tensor)), None)
        if x is not None and x.numel() == 0:
            return forward(module, *args, **kwargs)
        call = outer.create_layer_call(region)
        assert call.fused_ops is not None
        first_op, reason = len(call.fused_ops), self._find_uncompiled_reason()
        previous, active.call = active.call, call
        try:
            if reason is None and x is not None:
                self._locate_tokens(region, call, x)
            result = forward(module, *args, **kwargs) if reason else self._run_forward(module, call, forward, inputs)
        finally:
            active.call = previous
        if call.token_tracker is not None and x is not None:
            call.token_tracker.record_layer(x, result)
        if not region.is_layer:
            outer.has_decline |= call.has_decline
        elif not (len(call.fused_ops) > first_op or call.has_decline or module_calls.is_unchanged_tensor(result, x)):
            self._report_unfused(module, call, inputs, reason or self._explain_unfused(module))
        return result

    def _find_uncompiled_reason(self) -> str | None:
        if torch_compat.is_transform_active():
            return layer_status.IN_TRANSFORM
        return layer_status.DISABLED if torch_compat.is_disabled_by_user(self._call_codes) else None

    def _locate_tokens(self, region: LayerRegion, call: CallContext, x: Tensor) -> None:
        """Set `call.token_order`, and raise if the capacity needs sequences that `x` does not show."""
        if (key := get_order_key(call)) is not None:
            if call.token_tracker is not None:
                region.token_orders[key] = call.token_tracker.find_order(x)
            elif key not in region.token_orders:  # the tracked call skipped this layer
                self.tracked_keys.discard(key)
            call.token_order = region.token_orders.get(key, TokenOrder.UNCHANGED)
        grid, is_per_sequence = call.tokens.input_grid, call.capacity is not None and call.capacity.scope == "sequence"
        if is_per_sequence and x.dim() == 2 and grid and grid[0] > 1 and len(x) != math.prod(grid):
            raise MoECompileError(
                f'under scope="sequence", the {len(x)} flattened tokens of {region.path or region.class_name} do not '
                f"match the call's input of shape {grid}, so their sequences are unknown: pass it [batch, length, H]"
            )

    def _run_forward(self, module: nn.Module, call: CallContext, forward: Forward, inputs: CallInputs) -> Any:
        region, compile_layer, is_checkpointed = call.layer, self._compile_layer, recomputation.bind_call(call)
        assert region is not None and compile_layer is not None
        if self._runs_eagerly(module, region, is_checkpointed):
            return forward(module, *inputs[0], **inputs[1])
        torch_compat.continue_cuda_graph_step()
        # A recomputation must select the graph of its first pass, so no static graph may overlap a dynamic one.
        is_dynamic = call.has_dynamic_tokens = self.prefers_dynamic_sizes or is_checkpointed

        def run_compiled(*args: Any, **kwargs: Any) -> Any:  # a lift may have replaced `forward`
            return compile_layer(type(module), get_forward(module, forward), is_dynamic)(module, *args, **kwargs)

        with (
            _NO_CONTEXT if region.is_layer else _evaluate_parametrizations(module),
            _NO_CONTEXT if call.token_tracker is None else call.token_tracker.pause_recording(),
        ):
            result = run_region(run_compiled, region.loops, call, inputs)
        if call.loops and call.loops.has_same_inputs and (offloading.has_device_hook(module) or not region.is_layer):
            gc.collect()  # a dry run's reference cycles would keep the weights that a hook has loaded
        return result

    def _runs_eagerly(self, module: nn.Module, region: LayerRegion, is_checkpointed: bool) -> bool:
        """Return whether only the experts of `module` are compiled, and if so give them regions."""
        if region.is_traceable is None:
            region.is_traceable = layer_candidates.is_traceable(module)
            submodules = list(module.modules())[1:]
            region.hook_tables = [table for item in submodules for table in torch_compat.get_hook_tables(item)]
        # A hook that records outputs would need a graph for each layer. The built-in layer records its losses and loads
        # once, and detects a recomputation only when it is uncompiled.
        if region.is_traceable and not any(region.hook_tables) and not (is_checkpointed and isinstance(module, MoE)):
            return False
        if region.has_expert_regions is None:
            expert_modules = list(layer_candidates.find_expert_modules(module))
            for experts in expert_modules:
                self.add_region(experts, region.path, is_layer=False)
            self.install_entries()
            region.has_expert_regions = bool(expert_modules)
        return region.has_expert_regions or (not region.is_traceable and offloading.has_offloaded_weights(module))

    def _explain_unfused(self, module: nn.Module) -> str:
        if offloading.has_offloaded_weights(module):
            return offloading.OFFLOAD_REASON
        if (stance := torch_compat.get_stance()) != "default":
            return f"{layer_status.NOT_COMPILED} under the stance {stance!r}"
        if torch_compat.has_mode_that_disables_dynamo():
            return layer_status.IN_DISPATCH_MODE
        return layer_status.LAYER_LIMIT if self.has_hit_limit else layer_status.NOT_IN_ONE_GRAPH

    def _report_unfused(self, module: nn.Module, call: CallContext, inputs: CallInputs, reason: str) -> None:
        """Report a layer that ran no fused op, unless a dry run shows that this call routes no token."""
        region = self.regions[module]
        if reason == region.reported_reason:
            return
        region.is_traceable = None  # hooks may have been added
        # A dry run needs the weights' shapes, and plain tensors.
        if reason == layer_status.IN_TRANSFORM or any(map(offloading.is_released, module.parameters())):
            source: str | None = get_forward_source(module)
        else:
            source = enforcement.detect_layer(module, inputs)
        if source is not None:
            call.wrapper.report_decline(Declined(region.path, reason, source, region.class_name))
            region.reported_reason = reason


@contextlib.contextmanager
def _evaluate_parametrizations(module: nn.Module) -> Iterator[None]:
    """Give `module` its original class, and its parametrized tensors as parameters, so that its guards are stable."""
    if not parametrize.is_parametrized(module):
        yield
        return
    state, parametrized_class = vars(module), type(module)
    tables = {name: state[name] for name in ("_parameters", "_modules")}
    values = {name: getattr(module, name) for name in module.parametrizations}  # type: ignore[union-attr]
    module.__class__ = parametrize.type_before_parametrizations(module)
    state["_parameters"] = dict(sorted((tables["_parameters"] | values).items()))
    state["_modules"] = {name: child for name, child in tables["_modules"].items() if name != "parametrizations"}
    try:
        yield
    finally:
        state.update(tables)
        module.__class__ = parametrized_class
