"""Checks every operator that is applied to a layer's data.

Numerical verification covers only its own random inputs. That identifies sums and products, but not a clamp that is
rarely active or a change to the gradient, so outside the activation only those and data movement are allowed.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch.fx import Node

from moe_compile.passes.analysis.expert_matmuls import ExpertMatmuls
from moe_compile.passes.analysis.op_table import get_data_inputs, is_random, is_rational
from moe_compile.passes.errors import DeclineError, Stage
from moe_compile.passes.fx_utils import find_descendants, get_fake_value, get_op_name, is_float


def get_compute_dtype(mlps: Sequence[ExpertMatmuls]) -> torch.dtype:
    matmuls = [matmul.node for mlp in mlps for matmul in (*mlp.ups, mlp.down)]
    for node in matmuls:
        if get_fake_value(node).dtype != get_fake_value(matmuls[0]).dtype or not is_float(node):
            reason = "the experts' matmuls do not all run in one floating-point dtype"
            raise DeclineError(reason, node, Stage.EXPERT_DATAFLOW)
    return get_fake_value(matmuls[0]).dtype


def check_dataflow(nodes: Sequence[Node], data: Collection[Node], mlps: Sequence[ExpertMatmuls], y: Node) -> None:
    """Raise DeclineError unless all `nodes`, which are in graph order, are supported.

    `nodes` are computed from the ids and from the leaves `data`: x, the routing weights and the expert weights.
    """
    activation = {node for mlp in mlps for node in mlp.activation_nodes}
    results = find_descendants(mlp.down.node for mlp in mlps)
    dtype, data_nodes = get_compute_dtype(mlps), set(data)

    def find_decline_reason(node: Node) -> str | None:
        if "opaque" in node.meta:
            return f"the layer contains {node.meta['opaque']}"
        if is_random(node):
            return "the layer draws random numbers after its router, as dropout does"
        if data_nodes.isdisjoint(node.all_input_nodes):
            return None
        data_nodes.add(node)
        if node not in activation and get_data_inputs(node) is None and not is_rational(node):
            return f"`{get_op_name(node)}` acts on the layer's data outside the experts' activation"
        if node.meta["grad"] != y.meta["grad"]:
            return "part of the layer runs in another grad mode"
        node_dtype = get_fake_value(node).dtype if is_float(node) else dtype
        if node_dtype != dtype and node_dtype.itemsize <= dtype.itemsize:
            input_dtypes = {get_fake_value(source).dtype for source in node.all_input_nodes if is_float(source)}
            if input_dtypes - {node_dtype} and not (node in results and node_dtype == get_fake_value(y).dtype):
                return f"the layer rounds its data to {node_dtype}"
        return None

    for node in nodes:
        if reason := find_decline_reason(node):
            is_in_experts = node in find_descendants(up.node for mlp in mlps for up in mlp.ups)
            raise DeclineError(reason, node, Stage.EXPERT_DATAFLOW if is_in_experts else Stage.ROUTER_DATAFLOW)
