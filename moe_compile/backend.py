"""The `torch.compile` backend: replaces the MoE layers of each FX graph with fused operators, then runs Inductor."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from moe_compile import entry, torch_compat
from moe_compile.description import compute_source_digest
from moe_compile.kernels.registry import AUTO, LINEAR_TARGET
from moe_compile.ops import layer_call
from moe_compile.ops.routing import compute_range_scale, create_assignments
from moe_compile.options import parse_options
from moe_compile.passes.fx_utils import get_fake_value
from moe_compile.passes.graph import top_k
from moe_compile.passes.graph.dense_layers import replace_dense_layers
from moe_compile.passes.graph.replacement import restore_output_layout
from moe_compile.passes.graph.shard_placeholders import get_local_shard
from moe_compile.runtime import call_context, cuda_graphs, differentiation
from moe_compile.runtime.call_context import Compiled
from moe_compile.runtime.rewritten_graph import RewrittenGraph
from moe_compile.runtime.token_arguments import TokenArguments
from moe_compile.runtime.wrapper import CompiledModelWrapper
from moe_compile.utils.progress import show_progress

# The Python functions that the passes put into graphs. Inductor caches a graph only if it knows all of its callees.
_EMITTED_FUNCTIONS: list[Compiled] = [
    layer_call.run_fused_layer,
    layer_call.run_recorded_layer,
    create_assignments,
    compute_range_scale,
    restore_output_layout,
    get_local_shard,
]


def moe(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Compiled:
    """Compile one Dynamo graph. `mode`, `options` and `name` are the arguments of `torch.compile`."""
    is_wrapped = call_context.active.call is not None
    if call := call_context.active.call:
        description = "the Inductor options, which an enclosing region can change"
        torch_compat.guard_on_state(call_context.get_inductor_options, description)
    else:
        settings = dataclasses.replace(parse_options(options, mode), collect_routing_stats=False)
        wrapper = CompiledModelWrapper(module.forward, settings)
        call = call_context.CallContext(wrapper, settings.eval_capacity, TokenArguments(), settings.inductor)
    with show_progress("fusing the MoE layers"):
        graph = RewrittenGraph(module, inputs, call, layer_call.run_fused_layer)
    graph.report_declines(inputs, call)
    if graph.layers.sites and call.wrapper.options.kernels in (AUTO, LINEAR_TARGET):
        replace_dense_layers(module)
    cacheable_functions = _EMITTED_FUNCTIONS if graph.layers.sites else []
    inductor_options = dict(call.inductor_options)
    if torch_compat.uses_cuda_graphs(inductor_options):
        inductor_options["triton.cudagraphs"] = cuda_graphs.prepare_recording(module, graph.has_host_sync)
    if any(not weight.is_stacked for site in graph.layers.sites for weight in site.experts.get_weights()):
        inductor_options.setdefault("size_asserts", False)  # Dynamo's guards already check each expert's parameters
    decompositions = top_k.get_decompositions() if graph.is_on_gpu else {}

    needs_inductor = _needs_inductor(module, call)
    get_context = functools.partial(show_progress, "generating code with Inductor")

    def compile_subgraph(subgraph: GraphModule, operands: Sequence[Any]) -> Compiled:
        arguments = subgraph, operands, inductor_options, cacheable_functions, compute_source_digest(), name
        run_inductor = functools.partial(torch_compat.compile_with_inductor, *arguments, decompositions, get_context)
        run_tracer = functools.partial(torch_compat.compile_to_aten, subgraph, operands)
        return differentiation.compile_graph(subgraph, run_inductor if needs_inductor else run_tracer)

    compiled = torch_compat.split_for_ddp(compile_subgraph, module, [*inputs, *graph.token_inputs.get_example_inputs()])
    return graph.wrap_compiled(compiled) if is_wrapped else compiled


def _needs_inductor(module: GraphModule, call: call_context.CallContext) -> bool:
    """Return False for a dropless layer of an otherwise eager model on a CPU.

    Inductor would only fuse its router, and the C++ compiler takes longer than all other stages together.
    """
    is_layer_scope = call.layer is not None and call.wrapper.options.compile_scope == "moe_layers"
    is_on_cpu = all(fake.is_cpu for fake in map(get_fake_value, module.graph.nodes) if isinstance(fake, Tensor))
    return not (is_layer_scope and is_on_cpu and call.capacity is None and not call.inductor_options)


moe.reset = torch_compat.reset_cuda_graphs  # type: ignore[attr-defined]
entry.install_hooks(moe)
