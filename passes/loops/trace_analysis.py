"""Analyzes the operators of one trace between a candidate x and y."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from moe_compile.passes.analysis import sparsity
from moe_compile.passes.analysis.dataflow_check import check_dataflow
from moe_compile.passes.analysis.expert_matmuls import ExpertMatmuls, NodeRoles, match_expert_matmuls
from moe_compile.passes.analysis.op_table import (
    Op,
    get_data_descendants,
    get_data_inputs,
    get_data_sources,
    has_category,
    is_multiplication,
    is_random,
)
from moe_compile.passes.analysis.reduced_interpreter import ReducedInterpreter
from moe_compile.passes.analysis.verification import create_reduced_interpreter
from moe_compile.passes.analysis.weight_layout import ExtractedExperts, extract_experts
from moe_compile.passes.errors import DeclineError, Stage
from moe_compile.passes.fx_utils import (
    find_ancestors,
    find_ancestors_through,
    find_descendants,
    find_reachable_nodes,
    get_fake_value,
    get_op_name,
    get_shape,
    is_float,
)
from moe_compile.passes.loops.layer_tracer import LayerTrace
from moe_compile.passes.loops.op_recorder import RANDOM_REASON

_MIXES_REASON = "the layer mixes other tensors into its experts' results"


class TraceGraph:
    """The graph of a trace, with the matmuls of its experts."""

    def __init__(self, trace: LayerTrace) -> None:
        self.trace, self.paths = trace, trace.op_recorder.parameters
        self.nodes = list(trace.op_recorder.graph.nodes)
        self.roles = NodeRoles(self.nodes, self.paths)
        candidates = [self.roles.match_matmul(node) for node in self.nodes]
        matmuls = [matmul for matmul in candidates if matmul and self._is_expert_weight(matmul.weight)]
        for matmul in matmuls:
            if not get_data_sources(matmul.weight) <= self.paths.keys():
                raise DeclineError("the experts' weights are recomputed in each call", matmul.node)
        downstream = find_descendants(user for matmul in matmuls for user in matmul.node.users)
        self.mlps: list[ExpertMatmuls] = []
        for matmul in matmuls:
            if matmul.node in downstream and (mlp := match_expert_matmuls(matmul, self.roles)):
                self.mlps.append(mlp)
        self.ups = {up.node: up for mlp in self.mlps for up in mlp.ups}
        downs = {mlp.down.node for mlp in self.mlps}
        for matmul in matmuls:
            if (matmul.node in self.ups) == (matmul.node in downs):
                raise DeclineError(
                    "its experts are not two matmuls with a pointwise function between them", matmul.node
                )
        self.expert_nodes = find_descendants(self.ups)

    def _is_expert_weight(self, operand: Node) -> bool:
        sources = find_ancestors(get_data_sources(operand))
        return any(self.paths.get(node) in self.trace.layer.weight_paths for node in sources)

    @functools.cached_property
    def activations(self) -> dict[frozenset[str], ExpertMatmuls]:
        """One expert for each distinct set of operators between the matmuls."""

        def get_operator_keys(mlp: ExpertMatmuls) -> frozenset[str]:
            computing = (
                node
                for node in mlp.activation_nodes
                if get_data_inputs(node) is None or get_op_name(node) in ("where", "_to_copy")
            )
            return frozenset(
                str((n.target, [a for a in n.args if not isinstance(a, Node)], n.kwargs)) for n in computing
            )

        return {get_operator_keys(mlp): mlp for mlp in self.mlps}


@dataclass(frozen=True)
class SubgraphEndpoints:
    x: Node
    weights: Node | None
    base: Node | None
    y: Node


class BoundarySubgraph:
    """The subgraph that computes y. Raise DeclineError unless its float inputs are `endpoints` and parameters."""

    def __init__(self, graph: TraceGraph, endpoints: SubgraphEndpoints) -> None:
        self.graph, self.endpoints = graph, endpoints
        input_nodes = {node for node in (endpoints.x, endpoints.weights, endpoints.base) if node is not None}
        floats = find_reachable_nodes(
            [endpoints.y], lambda node: () if node in input_nodes else filter(is_float, node.all_input_nodes)
        )
        if endpoints.weights is not None and endpoints.weights not in floats and graph.mlps:
            raise DeclineError("the layer's output does not depend on the routing weights", endpoints.y, Stage.BOUNDARY)
        self.sources = [node for node in graph.nodes if node in floats and node in graph.paths]
        self.data = {*input_nodes, *self.sources}
        for node in graph.nodes:
            if node in floats and not self.data.isdisjoint(node.all_input_nodes):
                self.data.add(node)
        for node in floats - self.data:
            if "opaque" in node.meta:
                raise DeclineError(node.meta["opaque"], node)
            if get_op_name(node) == "opaque" or (get_op_name(node) == "getitem" and node in graph.roles.input_derived):
                raise DeclineError(_MIXES_REASON, endpoints.y, Stage.BOUNDARY)
        for node in (node for node in self.sources if graph.paths[node] not in graph.trace.layer.weight_paths):
            if any(has_category(user, Op.MATMUL) for moved in get_data_descendants(node) for user in moved.users):
                raise DeclineError(_MIXES_REASON, endpoints.y, Stage.BOUNDARY)
        self.input_nodes = input_nodes
        needed = input_nodes | find_ancestors_through(
            [endpoints.y], lambda node: node not in input_nodes and (node in self.data or _may_span_features(node))
        )
        self.nodes = [node for node in graph.nodes if node in needed]
        self.constants = {node for node in needed - self.data if not _may_span_features(node)}
        self.computed = [node for node in self.nodes if node in self.data - input_nodes and node not in graph.paths]
        if graph.mlps:
            check_dataflow(self.computed, {*input_nodes, *self.sources}, graph.mlps, endpoints.y)
        self._results: dict[bool, dict[Node, Tensor]] = {}

    def check_index_dataflow(self, steps: Collection[int], routing: Collection[Node]) -> tuple[set[Node], set[str]]:
        """Return all nodes that y depends on, including index computations, and their tests of the routing weights.

        Host reads during `steps` count too. Raise DeclineError if an index depends on other data than `routing`.
        """
        reads = [(node, line) for step, node, line in self.graph.trace.host_reads if step in steps]
        stop = {*self.input_nodes, *routing}
        subgraph = find_ancestors([self.endpoints.y, *(node for node, _ in reads)], stop)
        floats, tests = set(self.input_nodes - set(routing)), set()
        for node in (node for node in self.graph.nodes if node in subgraph and node not in stop):
            if is_random(node):
                raise DeclineError(RANDOM_REASON, node)
            if get_op_name(node) == "opaque" and node not in self.sources:
                raise DeclineError(
                    node.meta.get("opaque", "the loop reads other tensors than the routing"), node, Stage.BOUNDARY
                )
            if node in self.sources or (is_float(node) and not floats.isdisjoint(node.all_input_nodes)):
                floats.add(node)
            elif not floats.isdisjoint(node.all_input_nodes):
                if (test := self._classify_zero_test(node)) is None:
                    raise DeclineError(
                        f"`{get_op_name(node)}` makes the choice of tokens depend on the layer's data", node
                    )
                tests.add(test)
        for node, line in reads:
            if node in floats and not any(get_op_name(user) == "nonzero" for user in node.users):
                raise DeclineError("the loop turns the layer's data into Python numbers", source=line)
        return subgraph, tests

    def _classify_zero_test(self, node: Node) -> str | None:
        """Return `node` as a `LoopRoutingFormat.weight_test`, or None if it does not compare weights with 0."""
        weights, op_name = self.endpoints.weights, get_op_name(node)
        compares = op_name in ("ne", "eq", "gt", "le") and not isinstance(node.args[1], Node) and node.args[1] == 0
        casts = op_name == "_to_copy" and get_fake_value(node).dtype == torch.bool
        if weights is None or not (compares or casts or op_name in ("nonzero", "any", "count_nonzero")):
            return None

        def get_inputs(source: Node) -> Iterable[Node]:
            if source is weights:
                return ()
            return source.all_input_nodes[:1] if get_op_name(source) == "sum" else get_data_inputs(source) or ()

        upstream = find_reachable_nodes(node.all_input_nodes[:1], get_inputs)
        if not all(get_inputs(source) or source is weights for source in upstream):
            return None
        prefix = "sum " if any(get_op_name(source) == "sum" for source in upstream - {weights}) else ""
        return prefix + {"gt": "positive", "le": "not_nonpositive"}.get(op_name, "nonzero")

    @functools.cached_property
    def interpreter(self) -> ReducedInterpreter:
        return create_reduced_interpreter(
            self.nodes, {*self.input_nodes, *self.sources, *self.constants}, self.graph.mlps
        )

    def run_reduced(
        self, parameters: dict[str, Tensor], support: Tensor | None, generator: torch.Generator
    ) -> dict[Node, Tensor]:
        """Run at reduced sizes on random data, with zero weights outside `support`. Add missing `parameters`.

        The selections stay as recorded, so a weight that was zero gets a random value too, which checks its gradient.
        """
        sparse = support is not None
        if sparse not in self._results:
            interpreter, endpoints = self.interpreter, self.endpoints
            for node in (endpoints.x, endpoints.y):
                if (node, -1) not in interpreter.feature_sizes:
                    raise DeclineError(
                        "the features are not the last dimension of the layer's input and output", node, Stage.BOUNDARY
                    )
            leaves = {node: get_recorded_value(node) for node in self.constants}
            draw = functools.partial(torch.randn, dtype=torch.float64, generator=generator)
            for node in self.nodes:
                if node in self.input_nodes:
                    leaves[node] = draw(interpreter.get_reduced_shape(node))
            for node in self.sources:
                sample = draw(interpreter.get_reduced_shape(node))
                leaves[node] = parameters.setdefault(self.graph.paths[node], sample)
            if support is not None and endpoints.weights is not None:
                leaves[endpoints.weights] = leaves[endpoints.weights] * support.view_as(leaves[endpoints.weights])
            try:
                self._results[sparse] = interpreter.run(leaves)
            except (RuntimeError, IndexError) as error:
                raise DeclineError(f"the layer does not treat all features alike ({error})", endpoints.y) from error
        return self._results[sparse]

    def describe_experts(self, env: dict[Node, Tensor]) -> ExtractedExperts:
        """Return the description of the experts that ran."""
        graph, weights = self.graph, self.endpoints.weights
        order = {path: index for index, path in enumerate(graph.trace.fake_module.tensors)}
        mlp_by_expert: dict[float, ExpertMatmuls] = {}
        for mlp in graph.mlps:
            mlp_by_expert.setdefault(float(env[mlp.down.weight].max()), mlp)

        def get_parameter_index(mlp: ExpertMatmuls) -> int:
            return min(order.get(graph.paths.get(node, ""), 0) for node in get_data_sources(mlp.down.weight))

        upstream = find_ancestors((up.data for up in graph.ups.values()), self.input_nodes) & self.data
        score_first = weights in upstream and any(map(is_multiplication, upstream - self.input_nodes))
        extracted = extract_experts(
            sorted(mlp_by_expert.values(), key=get_parameter_index), graph.roles, self.interpreter, env, score_first
        )
        if computed := [source for source in extracted.sources if source not in graph.paths]:
            raise DeclineError("the experts' biases are recomputed in each call", computed[0])
        return extracted


def prove_sparse(graph: TraceGraph, matrix: Node, ids: Node, expert_dim: int) -> set[Node]:
    """Return the nodes that compute `matrix` from `ids`. Raise DeclineError unless it is zero for other experts."""
    downstream = find_descendants([ids])
    dependents = find_ancestors_through([matrix], lambda node: node in downstream and node is not ids)
    leaves = {ids} | {
        node
        for node in dependents - downstream
        if node in graph.roles.input_derived or node in graph.roles.weight_derived
    }
    upstream = find_ancestors([matrix], leaves)
    leaves |= {node for node in upstream if get_op_name(node) == "lift_fresh"}
    if matrix in downstream and not any("opaque" in node.meta for node in upstream):
        interpreter = ReducedInterpreter([node for node in graph.nodes if node in upstream], leaves, [])
        env = interpreter.run({node: get_recorded_value(node) for node in leaves})
        known = {node: env[node] for node in leaves if node is ids or get_op_name(node) == "lift_fresh"}
        possible = sparsity.may_be_nonzero(matrix, known, interpreter, env).movedim(expert_dim, -1)
        rows = possible.reshape(-1, possible.shape[-1])
        if not rows.scatter(
            1, get_recorded_value(ids).reshape(len(rows), -1).long().clamp(0, rows.shape[1] - 1), False
        ).any():
            return upstream
    raise DeclineError("the routing weights are not certain to be zero for experts that were not chosen", matrix)


def get_recorded_value(node: Node) -> Tensor:
    tensor = get_fake_value(node).cpu()
    return tensor.double() if tensor.is_floating_point() else tensor


def get_row_count(node: Node) -> int:
    return math.prod(get_shape(node)[:-1])


def _may_span_features(node: Node) -> bool:
    """Return True if a constant may span the features, so that it must be recomputed at reduced sizes."""
    shaping = get_op_name(node) in ("view", "expand", "clone", "_to_copy", "permute", "full")
    if get_op_name(node) == "_to_copy" and not is_float(node) and is_float(node.all_input_nodes[0]):
        return False  # a test of the weights
    return shaping or (is_float(node) and get_data_inputs(node) is not None)
