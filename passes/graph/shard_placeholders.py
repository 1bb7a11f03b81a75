"""Represents sharded expert parameters in a graph.

While Dynamo traces, the user's code reads a placeholder with the parameter's global shape, so that the layer matches
as if it were not sharded. Lowering replaces it with this rank's shard. A placeholder has no values, and never runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from moe_compile.errors import MoECompileError
from moe_compile.ops import all_to_all
from moe_compile.passes.fx_utils import get_graph_modules, get_op_name, get_source_location

_UNFUSED_MESSAGE = (
    "the experts are sharded by `parallelize`, so their weights can be read only by a layer that is fused: "
    'compile with backend="moe", or not at all'
)


@torch.library.custom_op("moe_compile::stand_in", mutates_args=())
def _create_placeholder(local_param: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    raise MoECompileError(_UNFUSED_MESSAGE)


_create_placeholder.register_fake(lambda local_param, shape, strides: local_param.new_empty_strided(shape, strides))


@torch.compiler.allow_in_graph
def create_shard_placeholder(local_param: Tensor, layout: str, key: str) -> Tensor:
    """Return a placeholder for `local_param`. `layout` is a string, so that Dynamo keeps it constant."""
    values = list(map(int, layout.split()))
    return _create_placeholder(_to_local(local_param), values[: len(values) // 2], values[len(values) // 2 :])


def encode_layout(parameter: Tensor) -> str:
    return " ".join(map(str, (*parameter.shape, *parameter.stride())))


def get_local_shard(local_param: Tensor, key: str) -> Tensor:
    """Return `local_param` as a plain tensor. Its gradient sums the rows of all ranks, so it is scaled to a mean."""
    return _ScaleGradient.apply(_to_local(local_param), 1 / all_to_all.get_group(key).size)


def _to_local(local_param: Any) -> Tensor:
    return local_param.to_local() if hasattr(local_param, "to_local") else local_param


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.scale, None


def merge_shard_placeholders(graph: Graph) -> None:
    """Keep one placeholder for each parameter, however often the user's code read it."""
    first_reads: dict[Any, Node] = {}
    for node in graph.find_nodes(op="call_function", target=create_shard_placeholder):
        if first_reads.setdefault(node.args[0], node) is not node:
            node.replace_all_uses_with(first_reads[node.args[0]])
            graph.erase_node(node)


def substitute_shards(params: Sequence[Node]) -> tuple[list[Node], str | None]:
    """Return `params` with shards, emitted at the insertion point, in place of placeholders, and their group's key."""
    keys: list[Any] = []

    def substitute_shard(node: Node) -> Node:
        if node.target is create_shard_placeholder:
            keys.append(node.args[2])
            return node.graph.call_function(get_local_shard, (node.args[0], node.args[2]))
        if node.target is torch.permute and node.all_input_nodes[0].target is create_shard_placeholder:
            return node.graph.call_function(torch.permute, (substitute_shard(node.all_input_nodes[0]), node.args[1]))
        return node

    local_params = list(map(substitute_shard, params))
    if keys and len(keys) < len(params):
        location = get_source_location(params[0])
        raise MoECompileError(f"the weights of the layer at {location} changed after `parallelize`")
    return local_params, keys[0] if keys else None


def remove_shard_placeholders(module: GraphModule, decline_reasons: Sequence[str]) -> None:
    """Remove the placeholders after lowering, or raise an error with `decline_reasons` if one is still used."""

    def erase_with_users(node: Node) -> None:
        for user in list(node.users):
            if user.op == "output" or len(user.all_input_nodes) > 1 or get_op_name(user).endswith("_"):
                message = f"at {get_source_location(user)}: {_UNFUSED_MESSAGE}"
                raise MoECompileError("; ".join([message, *decline_reasons]))
            erase_with_users(user)
        node.graph.erase_node(node)

    for submodule in get_graph_modules(module):
        for node in submodule.graph.find_nodes(op="call_function", target=create_shard_placeholder):
            erase_with_users(node)
