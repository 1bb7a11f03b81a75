"""Replaces each `moe_compile::layer` node with a call that also has the scores, padding and documents of a capacity."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.kernels.slots import Capacity
from moe_compile.ops.layer_call import encode_capacity
from moe_compile.passes.fx_utils import emit_call, get_argument, get_fake_value, get_graph_modules, get_source_location
from moe_compile.passes.graph.fusion import FusedCallSite
from moe_compile.passes.graph.shard_placeholders import substitute_shards


def lower_call_site(
    site: FusedCallSite,
    layer_function: Callable[..., Any],
    capacity: Capacity | None,
    kernels: str,
    get_padding: Callable[[Node], Node] | None = None,
    extra_args: tuple[Any, ...] = (),
    with_scores: bool = False,
    get_documents: Callable[[Node], Node] | None = None,
) -> Node:
    """Replace `site` with `layer_function(*extra_args, *fields)`, and return the new node.

    `get_padding` maps a node of the outermost graph with one row per token to a mask that is True at pad tokens.
    `get_documents` maps it to each token's document index. The caller must recompile the graph modules.
    """
    original, graph = site.node, site.node.graph
    x, topk_ids, topk_weights, params, description = original.args[:5]
    batch, scores = site.find_batch(), None
    rerouting = capacity is not None and capacity.overflow == "reroute"
    if (rerouting or with_scores) and (selection := site.find_selection()):
        with graph.inserting_before(selection):  # copy the scores before any later mutation
            scores = emit_call(graph, torch.clone, selection.all_input_nodes[0])
    if rerouting and scores is None:
        raise MoECompileError(
            f'overflow="reroute" needs the scores that the router\'s top-k read, and the layer at '
            f'{get_source_location(original)} has none: use overflow="drop"'
        )
    mask, documents = (get_input and _pass_token_input(site, get_input) for get_input in (get_padding, get_documents))
    capacity_config = encode_capacity(capacity)
    kernels = get_argument(original, 6, "kernels", "auto") if kernels == "auto" else kernels
    with graph.inserting_before(original):
        params, group = substitute_shards(params)  # type: ignore[arg-type, assignment]
        layer_fields = (x, topk_ids, topk_weights, params, description, get_argument(original, 5, "capacity"))
        call_fields = (get_fake_value(original).dtype, batch, scores, mask, capacity_config, kernels, group, documents)
        lowered = graph.call_function(layer_function, (*extra_args, *layer_fields, *call_fields))
    lowered.meta.update(original.meta)
    original.replace_all_uses_with(lowered)
    graph.erase_node(original)
    return lowered


def export_extra_results(lowered: Node, callers: Sequence[Node], result_count: int) -> None:
    """`lowered` returns y and `result_count` more tensors: append those to the outputs of the outermost graph."""
    y, *results = _emit_items(lowered, range(1 + result_count))
    y.meta.update(lowered.meta)
    lowered.replace_all_uses_with(y, lambda user: user not in (y, *results))
    graph = lowered.graph
    for caller in (*reversed(callers), None):
        (output,) = graph.find_nodes(op="output")
        outputs: Any = output.args[0]
        output.args = ((*outputs, *results),)
        if caller is not None:
            graph, results = caller.graph, _emit_items(caller, range(len(outputs), len(outputs) + result_count))


def _emit_items(node: Node, indices: Iterable[int]) -> list[Node]:
    with node.graph.inserting_before(node.next):
        return [node.graph.call_function(operator.getitem, (node, index)) for index in indices]


def _pass_token_input(site: FusedCallSite, get_input: Callable[[Node], Node]) -> Node:
    """Pass the per-token input from `get_input` down from the outermost graph, and return its node at `site`."""
    batch = site.find_outer_batch()
    if batch is None:
        raise MoECompileError(
            f"no input of the checkpointed block at {get_source_location(site.node)} has one row for each token of "
            "its MoE layer, so its padding and documents are unknown: pass attention_mask_argument=None and no "
            "position_ids"
        )
    node = get_input(batch)
    for caller in site.callers:
        body: GraphModule = torch_compat.get_body(caller)[0]  # type: ignore[index]
        caller.args = (*caller.args, node)
        with body.graph.inserting_after(body.graph.find_nodes(op="placeholder")[-1]):
            placeholder = body.graph.placeholder(f"token_input_{len(caller.args)}")
        placeholder.meta.update(node.meta)
        node = placeholder
    return node


def recompile_graphs(module: GraphModule) -> None:
    for submodule in get_graph_modules(module):
        submodule.recompile()
