"""Copies and inlines the subgraphs that higher-order operators call."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from moe_compile import torch_compat
from moe_compile.ops import fused_experts
from moe_compile.passes.analysis.op_table import get_selection_scores, is_hash
from moe_compile.passes.fx_utils import get_fake_value, get_graph_modules, get_op_name, is_index
from moe_compile.passes.graph.module_scopes import find_static_nodes


def copy_graph_module(module: GraphModule) -> GraphModule:
    """Return a copy whose graph and subgraphs can be rewritten without changing `module`."""
    duplicate = GraphModule(module, torch_compat.copy_graph(module.graph))
    for attribute, child in list(duplicate.named_children()):
        if isinstance(child, GraphModule):
            setattr(duplicate, attribute, copy_graph_module(child))
    return duplicate


def get_subgraphs(module: GraphModule, call: Node) -> Iterator[GraphModule]:
    """Yield the graph modules among the arguments of `call`, a node of `module`."""
    for node in call.all_input_nodes:
        if node.op == "get_attr" and isinstance(attribute := getattr(module, str(node.target), None), GraphModule):
            yield attribute


def inline_compile_regions(module: GraphModule, parameters: Collection[Node]) -> None:
    """Inline each call of a `nested_compile_region` that may contain a layer, or a part of one.

    The calls of a region share one subgraph, whereas each layer has its own name and padding.
    """
    while True:
        calls = [node for node in module.graph.nodes if get_op_name(node) == "invoke_subgraph"]
        static = find_static_nodes(module.graph.nodes, parameters) if calls else set()
        calls = [call for call in calls if _may_contain_layer(module, call, static)]
        if not calls:
            return
        for call in calls:
            _inline_call(module, call)


def _may_contain_layer(module: GraphModule, call: Node, static: Collection[Node]) -> bool:
    """Return True if the region routes tokens itself, or receives what may be ids or stacked weights."""
    operands = [node for node in call.all_input_nodes if isinstance(get_fake_value(node), Tensor)]
    (body,) = get_subgraphs(module, call)
    nodes = (node for submodule in get_graph_modules(body) for node in submodule.graph.nodes)
    return any(is_index(node) or (node in static and get_fake_value(node).dim() > 2) for node in operands) or any(
        node.target is fused_experts.layer or get_selection_scores(node) or is_hash(node) for node in nodes
    )


def _inline_call(module: GraphModule, call: Node) -> None:
    graph, body_node = module.graph, call.all_input_nodes[0]
    body = copy_graph_module(next(get_subgraphs(module, call)))
    copies: dict[Node, Node] = dict(zip(body.graph.find_nodes(op="placeholder"), call.args[2:], strict=True))  # type: ignore[arg-type]
    with graph.inserting_before(call):
        for node in body.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            if node.op == "get_attr":
                attribute, node.target = getattr(body, node.target), f"{call.name}_{node.target}"
                setattr(module, node.target, attribute)
            copies[node] = graph.node_copy(node, copies.__getitem__)
            # The subgraph records the module calls of the region's first call. A suffix makes them scopes of this one.
            inner_stack = {f"{key}@{call.name}": entry for key, entry in node.meta.get("nn_module_stack", {}).items()}
            copies[node].meta["nn_module_stack"] = {**call.meta.get("nn_module_stack", {}), **inner_stack}
    outputs = map_arg(body.graph.output_node().args[0], copies.__getitem__)
    for getitem in list(call.users):
        getitem.replace_all_uses_with(outputs[getitem.args[1]])  # type: ignore[arg-type, call-overload, index]
        graph.erase_node(getitem)
    graph.erase_node(call)
    if not body_node.users:
        graph.erase_node(body_node)
    if all(node.target != body_node.target for node in graph.find_nodes(op="get_attr")):
        delattr(module, str(body_node.target))
