"""Private and version-dependent APIs of FX graphs and their fake values."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.source import AttrSource, ChainedSource
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves


def has_tensors(tree: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(tree))


def get_storage_key(tensor: Tensor) -> Hashable:
    """Return a key that is equal for tensors that share memory, whether real or fake."""
    return tensor.untyped_storage()._cdata if has_plain_memory(tensor) else id(tensor)


def is_plain_tensor(tensor: Tensor) -> bool:
    """Return False for a subclass, such as a quantized or sharded tensor, unless tracing created it."""
    return type(tensor) in (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def has_plain_memory(tensor: Tensor) -> bool:
    """Return False for a subclass, for a sparse tensor, and inside `torch.vmap`."""
    return is_plain_tensor(tensor) and tensor.layout == torch.strided and torch._C._has_storage(tensor)


def is_parameter(node: Node, fake: object) -> bool:
    """Return True if `node` is a parameter, buffer or constant of the traced module."""
    if not isinstance(fake, Tensor) or node.op not in ("placeholder", "get_attr"):
        return False
    static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return node.op == "get_attr" or isinstance(fake, torch.nn.Parameter) or bool(static)


def copy_graph(graph: Graph) -> Graph:
    """Return a copy that keeps the sources of Dynamo's placeholders, which AOTAutograd requires."""
    duplicate, copies = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        copies[node] = duplicate.node_copy(node, copies.__getitem__)
        if hasattr(node, "_dynamo_source"):
            copies[node]._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
    return duplicate


def append_graph_input(graph: Graph, name: str, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Node:
    """Append a placeholder to a backend's copy of Dynamo's graph. Its fake value serves as the example input."""
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        node = graph.placeholder(name)
    with torch._guards.TracingContext.get().fake_mode:  # type: ignore[union-attr]
        node.meta["example_value"] = torch.empty(shape, dtype=dtype, device=device)
    node._dynamo_source = None  # type: ignore[attr-defined]
    return node


def is_mutated_attribute(node: Node) -> bool:
    """Return True if the placeholder `node` of Dynamo's graph is an object's attribute that the graph mutates."""
    fake, source = node.meta.get("example_value"), getattr(node, "_dynamo_source", None)
    while isinstance(source, ChainedSource) and not isinstance(source, AttrSource):
        source = source.base
    return isinstance(source, AttrSource) and isinstance(fake, Tensor) and not fake.is_inference() and fake._version > 0


def mark_static_input(node: Node) -> None:
    """Make CUDA graphs use the input `node` without a copy, and record again if its address changes."""
    node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded", **node.meta.get("tensor_dict", {})}


def is_plain_call(node: Node) -> bool:
    """Return True if `node` calls an operator or a torch function, neither of which can hide a custom backward."""
    if isinstance(node.target, torch._ops.HigherOrderOperator) or node.op == "call_module":
        return False
    if node.op == "call_method" or isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return True
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return package in ("torch", "_operator", "operator", "builtins", "math", "einops")


# For each higher-order op, the argument index of its body and of its first operand.
_BODY_ARG_INDICES = {
    "dynamo_bypassing_wrapper": (1, 2),
    "tag_activation_checkpoint": (0, 1),
    "wrap": (0, 1),
    "wrap_activation_checkpoint": (0, 1),
    "wrap_with_autocast": (4, 5),
    "wrap_with_set_grad_enabled": (1, 2),
}
_CONTROL_FLOW = ("cond", "map_impl", "scan", "switch", "while_loop")


def is_control_flow(node: Node) -> bool:
    """Return True if `node` calls a higher-order op that may run a subgraph any number of times."""
    return isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() in _CONTROL_FLOW


def get_body(node: Node) -> tuple[GraphModule, dict[Node, Any]] | None:
    """Return the subgraph that `node` runs once, such as a checkpointed block, and its operands by placeholder."""
    if not isinstance(node.target, torch._ops.HigherOrderOperator) or node.target.name() not in _BODY_ARG_INDICES:
        return None
    body_index, operand_index = _BODY_ARG_INDICES[node.target.name()]
    body = getattr(node.graph.owning_module, node.args[body_index].target)  # type: ignore[union-attr, arg-type]
    return body, dict(zip(body.graph.find_nodes(op="placeholder"), node.args[operand_index:], strict=True))
