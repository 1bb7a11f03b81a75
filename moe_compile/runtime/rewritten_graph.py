"""A Dynamo graph in which each MoE layer is replaced by a call of `layer_function`."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from moe_compile import torch_compat
from moe_compile.kernels.registry import TARGETS, choose_target
from moe_compile.ops import layer_call, unused_experts
from moe_compile.passes.fx_utils import get_argument, get_fake_value, get_source_location
from moe_compile.passes.graph.fusion import FusionResult, fuse_layers
from moe_compile.passes.graph.lowering import export_extra_results, lower_call_site, recompile_graphs
from moe_compile.passes.graph.shard_placeholders import remove_shard_placeholders
from moe_compile.report import Declined
from moe_compile.runtime import recomputation
from moe_compile.runtime.call_context import CallContext, Compiled, active, get_graph_variant
from moe_compile.runtime.layer_status import FRAME_LIMIT
from moe_compile.runtime.routing_records import RoutingRecord
from moe_compile.runtime.token_inputs import TokenInputs

log = logging.getLogger(__name__)


class RewrittenGraph:
    def __init__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        call: CallContext,
        layer_function: Callable[..., Any],
        is_inspected: bool = False,
    ) -> None:
        """With `is_inspected`, `layer_function` takes the site index first, and always gets router scores."""
        options = call.wrapper.options
        if call.tokens.guard_key:  # placeholders may be added, and Dynamo generates its call from the original's
            module.graph = torch_compat.copy_graph(module.graph)
        self.layers: FusionResult = fuse_layers(module)
        unused_experts.mark_skipped_parameters(self.layers.sites)
        self._input_indices = {node: i for i, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._param_indices = [self._get_input_indices(site.identifying_params) for site in self.layers.sites]
        self.token_inputs = TokenInputs(module.graph, self.layers.sites, self._param_indices, call)
        self.has_host_sync = False
        self.is_on_gpu = any(get_fake_value(site.node).is_cuda for site in self.layers.sites)
        self.model_capacities = [site.node.meta.get("own_capacity") for site in self.layers.sites]
        if self.layers.sites and (options.has_capacity or options.collect_routing_stats or is_inspected):
            description = "the capacity of this mode, and which masks and position_ids are given"
            torch_compat.guard_on_state(get_graph_variant, description)
        self._recorded_layers: list[tuple[int, bool, int]] = []  # E, `has_own_capacity`, and the output count
        records_routing = options.collect_routing_stats and not is_inspected
        layer_function = layer_call.run_recorded_layer if records_routing else layer_function
        for index, (site, name) in enumerate(zip(self.layers.sites, self.find_layer_paths(inputs, call), strict=True)):
            y, experts = get_fake_value(site.node), site.experts
            target_name = choose_target(options.kernels, y.device, y.dtype, experts)
            self.has_host_sync |= TARGETS[target_name].synchronizes and y.is_cuda
            label = name or "the model"
            log.info("fused %s: %d experts, top-%d, %s kernels", label, experts.num_experts, site.top_k, target_name)
            padding, documents = self.token_inputs.make_getters(index, name)
            capacity = self.token_inputs.get_capacity(index)
            extra_args = (index,) if is_inspected else ()
            if call.layer is None:
                report = Declined(name, FRAME_LIMIT, get_source_location(site.node), _get_layer_class(name, call))
                call.wrapper.frames.graph_layers.setdefault(name, report)
            has_own_capacity = get_argument(site.node, 5, "capacity") is not None
            lowered = lower_call_site(
                site, layer_function, capacity, options.kernels, padding, extra_args, is_inspected, documents
            )
            if records_routing:
                output_count = 3 if has_own_capacity or capacity else 1  # see `MoECall.record_routing`
                export_extra_results(lowered, site.callers, output_count)
                self._recorded_layers.append((experts.num_experts, has_own_capacity, output_count))
        remove_shard_placeholders(module, [decline.reason for decline in self.layers.declined])
        recompile_graphs(module)

    def _get_input_indices(self, nodes: Sequence[Node]) -> list[int]:
        return [self._input_indices[node] for node in nodes if node in self._input_indices]

    def find_layer_paths(self, inputs: Sequence[Any], call: CallContext) -> list[str]:
        """Return each site's module path. Layers of one class may share a graph, so it depends on the call."""
        return [call.wrapper.find_layer_path([inputs[index] for index in indices]) for indices in self._param_indices]

    def report_declines(self, inputs: Sequence[Any], call: CallContext) -> None:
        for decline in self.layers.declined:
            indices = self._get_input_indices(decline.identifying_params)
            name = call.wrapper.find_layer_path([inputs[index] for index in indices])
            layer_class = decline.layer_class or _get_layer_class(name, call)
            call.wrapper.report_decline(Declined(name, decline.reason, decline.source, layer_class))

    def wrap_compiled(self, compiled: Compiled) -> Compiled:
        """Wrap `compiled` to record what ran, and to append `token_inputs` to Dynamo's inputs."""
        if not (self.layers.sites or self.layers.declined):
            return compiled
        param_indices, has_decline = self._param_indices, bool(self.layers.declined)

        def run_graph(*inputs: Any) -> Any:
            call = active.call
            if call is None or call.fused_ops is None:  # the fast path, whose graphs have no extra inputs or outputs
                return compiled(*inputs)
            call.fused_ops += [[weakref.ref(inputs[index]) for index in indices] for indices in param_indices]
            call.has_decline |= has_decline
            if call.layer is None and torch_compat.is_inside_function_forward():
                recomputation.bind_call(call)  # a custom checkpoint, whose backward Dynamo will not compile
            outputs = compiled(*inputs, *self.token_inputs.compute_inputs(call, inputs))
            return self._extract_routings(outputs, inputs, call) if self._recorded_layers else outputs

        return run_graph

    def _extract_routings(self, outputs: Sequence[Any], inputs: Sequence[Any], call: CallContext) -> Sequence[Any]:
        """Move the routing tensors from the end of `outputs` to `call.routings`, and return Dynamo's outputs."""
        start = first_routing = len(outputs) - sum(count for _, _, count in self._recorded_layers)
        if call.routings is not None:
            names = self.find_layer_paths(inputs, call)
            for name, (num_experts, has_own_capacity, count) in zip(names, self._recorded_layers, strict=True):
                call.routings.append(
                    RoutingRecord(name, num_experts, has_own_capacity, *outputs[start : start + count])
                )
                start += count
        return outputs[:first_routing]


def _get_layer_class(name: str, call: CallContext) -> str:
    """Return the class of the layer at the path `name` if it is the root of the running region, and otherwise ""."""
    if call.layer is not None:
        return call.layer.class_name
    return "" if name or call.wrapper.model is None else type(call.wrapper.model).__name__
