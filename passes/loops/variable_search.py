"""Proposes variables of a method as x, ids, weights and y, and verifies each candidate on every trace."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from moe_compile.kernels import reference
from moe_compile.ops import loop_runtime
from moe_compile.ops.loop_runtime import LoopRoutingFormat
from moe_compile.passes.analysis.op_table import (
    Op,
    get_data_inputs,
    get_selection_scores,
    has_category,
    is_multiplication,
)
from moe_compile.passes.analysis.verification import create_mismatch_error, find_mismatched_rows, find_source_selection
from moe_compile.passes.analysis.weight_layout import ExtractedExperts
from moe_compile.passes.errors import DeclineError, Stage
from moe_compile.passes.fx_utils import (
    find_ancestors,
    find_descendants,
    find_reachable_nodes,
    get_fake_value,
    get_numel,
    get_op_name,
    get_shape,
    is_float,
    is_index,
)
from moe_compile.passes.loops.ast_utils import find_names
from moe_compile.passes.loops.branch_analysis import find_limit_expressions
from moe_compile.passes.loops.program_slicing import MethodSlicer, VariableRef
from moe_compile.passes.loops.trace_analysis import (
    BoundarySubgraph,
    SubgraphEndpoints,
    TraceGraph,
    get_recorded_value,
    get_row_count,
    prove_sparse,
)

_MAX_SUBGRAPHS = 16
_NO_ROUTING_VARIABLE = "no variable contains each token's experts and their weights"
_OTHER_PATH = "the layer takes another path on some routings"


@dataclass(frozen=True)
class LoopBoundary:
    """The variables for which y = base + layer(x, ids, weights). y is read after its step, the others before theirs."""

    x: VariableRef
    ids: VariableRef
    weights: VariableRef | None
    valid_mask: VariableRef | None
    base: VariableRef | None
    y: VariableRef
    routing_format: LoopRoutingFormat
    is_sparse: bool  # the weights are a matrix whose zeros matter
    capacity: ast.expr | None
    extracted: ExtractedExperts
    paths: tuple[str, ...]  # of the operator's `params` in the layer
    parameters: dict[str, Tensor]  # at reduced sizes
    subgraph: set[Node]  # in the first trace
    verified_steps: set[int]  # the steps on whose behavior the boundary depends
    arguments: set[str]  # those that `verified_steps` read
    weight_tests: set[str]  # the kinds of test that the loop applies to the weights

    @property
    def depends_on_weights(self) -> bool:
        """Whether the boundary's validity may depend on how the routing weights are computed."""
        return self.is_sparse or bool(self.weight_tests)

    @property
    def variables(self) -> dict[str, VariableRef]:
        fields = {key: getattr(self, key) for key in ("x", "ids", "weights", "valid_mask", "base")}
        return {key: variable for key, variable in fields.items() if variable is not None}


class VariableSearch:
    def __init__(self, steps: MethodSlicer, graph: TraceGraph) -> None:
        self.steps, self.graph, self.trace = steps, graph, graph.trace
        self.errors: list[DeclineError] = []
        self.variables: dict[Node, list[VariableRef]] = {}
        for node, variable in steps.iterate_variables(self.trace):
            self.variables.setdefault(node, []).append(variable)
        self._subgraphs: dict[tuple[TraceGraph, SubgraphEndpoints], BoundarySubgraph] = {}
        self._extracted: dict[BoundarySubgraph, ExtractedExperts] = {}
        self._parameters: dict[str, Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)
        self._named_nodes = [
            node for node in reversed(graph.nodes) if node in self.variables and node not in graph.expert_nodes
        ]
        self._named_nodes = [node for node in self._named_nodes if graph.roles.is_data(node)]

    def record_error(self, error: DeclineError, max_stage: Stage) -> None:
        """Append `error` to `errors`, with its stage limited to that of the check which raised it."""
        error.stage = min(error.stage, max_stage)
        self.errors.append(error)

    def find_boundaries(self) -> Iterator[LoopBoundary]:
        """Yield the boundaries that are valid on the first trace."""
        x = self._find_x()
        self.token_count, candidate_count = get_row_count(x), 0
        outputs = self._find_outputs()
        for has_weights, (y, variable) in itertools.product((True, False), outputs):
            for weights, base in itertools.product(
                self._find_weights(x, y) if has_weights else [None], self._find_bases(x, y)
            ):
                try:
                    subgraph = self._get_subgraph(self.graph, SubgraphEndpoints(x, weights, base, y))
                    candidate_count += 1
                    yield from self._find_routings(subgraph, variable)
                except DeclineError as error:
                    is_in_experts = error.node in self.graph.expert_nodes
                    self.record_error(error, Stage.EXPERT_DATAFLOW if is_in_experts else Stage.ROUTER_DATAFLOW)
                if candidate_count > _MAX_SUBGRAPHS:
                    return

    def _find_x(self) -> Node:
        """Return the latest variable with the fewest rows from which every up projection gathers its input."""
        graph = self.graph

        def get_inputs(node: Node) -> list[Node]:
            is_dispatch = is_multiplication(node) and not graph.roles.match_matmul(node) and node not in self.variables
            return (
                node.all_input_nodes
                if is_dispatch or (get_op_name(node) == "mul" and node in routed)
                else get_data_inputs(node) or []
            )

        routed = find_descendants(node for node in graph.nodes if get_selection_scores(node))
        common = set.intersection(*(find_reachable_nodes([up.data], get_inputs) for up in graph.ups.values()))
        in_features = next(iter(graph.ups.values())).in_features
        candidates = [
            node
            for node in self._named_nodes
            if node in common and is_float(node) and get_shape(node)[-1:] == (in_features,)
        ]
        if not candidates:
            raise DeclineError("the experts do not all read the layer's tokens as they are", next(iter(graph.ups)))
        return min(candidates, key=lambda node: (node in routed, get_row_count(node)))

    def _find_outputs(self) -> list[tuple[Node, VariableRef]]:
        down = self.graph.mlps[0].down
        size = self.token_count * get_shape(down.weight)[down.out_dim]
        downs = {mlp.down.node for mlp in self.graph.mlps}
        outputs: dict[Node, VariableRef] = {}
        last_bindings: dict[Node, VariableRef] = {}  # such as a no-op cast, which may read a variable of the loop
        for position, step in enumerate(self.steps.steps):
            after = self.steps.get_state_after(self.trace, position)
            for variable, node in after.nodes.items() if after and step.end is None else ():
                is_candidate = node in self.graph.expert_nodes and is_float(node) and get_numel(node) == size
                if is_candidate and node not in outputs and downs <= find_ancestors([node]):
                    outputs[node] = VariableRef(position, variable)
                elif node in outputs and outputs[node].position < position and variable in step.get_names(ast.Store):
                    last_bindings[node] = VariableRef(position, variable)
        return [*outputs.items()][:5] + [*last_bindings.items()][:1]

    def _find_weights(self, x: Node, y: Node) -> list[Node]:
        def get_inputs(node: Node) -> list[Node]:
            is_leaf = node is x or (self.graph.roles.match_matmul(node) and node not in self.graph.expert_nodes)
            return [] if is_leaf else [source for source in node.all_input_nodes if is_float(source)]

        upstream, max_numel = (
            find_reachable_nodes([y], get_inputs) - {x},
            self.token_count * self.trace.layer.num_experts,
        )
        candidates = [node for node in self._named_nodes if node in upstream and get_numel(node) <= max_numel]
        return [node for node in candidates if self._has_token_rows(node) or self._may_be_expert_choice(node)][:6]

    def _has_token_rows(self, node: Node) -> bool:
        return get_numel(node) % self.token_count == 0

    def _may_be_expert_choice(self, node: Node) -> bool:
        return len(get_shape(node)) > 1 and self.trace.layer.num_experts in get_shape(node)[-2:]

    def _find_bases(self, x: Node, y: Node) -> list[Node | None]:
        def get_inputs(node: Node) -> list[Node]:
            if node not in self.graph.expert_nodes:
                return [] if node in self.variables else get_data_inputs(node) or []
            if has_category(node, Op.ACCUMULATE):
                return node.all_input_nodes[:1]
            return node.all_input_nodes if get_op_name(node) == "add" else get_data_inputs(node) or []

        upstream = find_reachable_nodes([y], get_inputs)
        bases = (node for node in self._named_nodes if node in upstream and get_numel(node) == get_numel(y))
        return [next(bases, None)]

    def _get_subgraph(self, graph: TraceGraph, endpoints: SubgraphEndpoints) -> BoundarySubgraph:
        if (graph, endpoints) not in self._subgraphs:
            self._subgraphs[graph, endpoints] = BoundarySubgraph(graph, endpoints)
        return self._subgraphs[graph, endpoints]

    def _find_routings(self, subgraph: BoundarySubgraph, y: VariableRef) -> Iterator[LoopBoundary]:
        endpoints, num_experts, token_count = subgraph.endpoints, self.trace.layer.num_experts, self.token_count
        reads = [
            node for step, node, _ in self.trace.host_reads if 0 <= self.steps.positions.get(step, -1) <= y.position
        ]
        upstream = find_ancestors([endpoints.y, *reads], [endpoints.x])
        named_nodes = [node for node in self._named_nodes if node in upstream and node not in subgraph.data]
        sized = [node for node in named_nodes if self._has_token_rows(node) and get_numel(node)]
        index_nodes = [node for node in sized if is_index(node) and get_numel(node) <= token_count * num_experts]
        index_nodes.sort(key=lambda node: find_source_selection(node) is None)
        size = get_numel(endpoints.weights) if endpoints.weights else None
        candidates: list[tuple[Node, LoopRoutingFormat]] = []
        for ids in index_nodes[:6]:
            if size in (None, get_numel(ids)):
                candidates.append((ids, LoopRoutingFormat("choices")))
            if (
                size == token_count * num_experts
                and endpoints.weights
                and get_shape(endpoints.weights)[-1] == num_experts
            ):
                candidates.append((ids, LoopRoutingFormat("matrix")))
        masks = [
            node
            for node in sized
            if get_shape(node)[-1] == num_experts and get_numel(node) == num_experts * (size or 0)
        ]
        candidates += [(mask, LoopRoutingFormat("choices", one_hot=True)) for mask in masks]
        for ids in (
            node
            for node in named_nodes
            if is_index(node) and find_source_selection(node) and self._may_be_expert_choice(node)
        ):
            dims = [dim for dim in (-2, -1) if get_shape(ids)[dim] == num_experts and size in (None, get_numel(ids))]
            candidates += [(ids, LoopRoutingFormat("tokens", dim)) for dim in dims]
        if not candidates:
            self.errors.insert(0, DeclineError(_NO_ROUTING_VARIABLE, endpoints.y, Stage.BOUNDARY))
        for ids, routing_format in candidates:
            valid_masks = [node for node in sized if get_fake_value(node).dtype == torch.bool and node is not ids]
            valid_masks = [node for node in valid_masks if get_numel(node) in (token_count, get_numel(ids))][:3]
            for valid_mask, sparse in itertools.product(
                [None, *valid_masks], [False, True][: 1 + (routing_format.layout == "matrix")]
            ):
                try:
                    yield from self._complete_boundaries(subgraph, y, ids, valid_mask, routing_format, sparse)
                except DeclineError as error:
                    self.record_error(error, Stage.INDEX_DATAFLOW)

    def _complete_boundaries(
        self,
        subgraph: BoundarySubgraph,
        y: VariableRef,
        ids: Node,
        valid_mask: Node | None,
        routing_format: LoopRoutingFormat,
        sparse: bool,
    ) -> Iterator[LoopBoundary]:
        endpoints, steps = subgraph.endpoints, self.steps
        leaves = {
            "x": endpoints.x,
            "ids": ids,
            "weights": endpoints.weights,
            "valid_mask": valid_mask,
            "base": endpoints.base,
        }
        verified_steps = {position for node in subgraph.computed if (position := steps.get_position(node)) is not None}
        while True:  # a step may read tensors from Python, which adds more steps to the slice
            nodes, tests = subgraph.check_index_dataflow(
                steps.get_step_ids(verified_steps), [ids, *filter(None, [valid_mask])]
            )
            if sparse and endpoints.weights:
                nodes |= prove_sparse(self.graph, endpoints.weights, ids, routing_format.expert_dim)
            inner = {node for node in nodes if node not in leaves.values() and node not in self.graph.paths}
            inner -= {node for node in inner if sparse and not nodes.issuperset(node.all_input_nodes)}
            if any(
                steps.get_position(node) is None
                for node in inner
                if node not in self.graph.roles.input_derived or not sparse
            ):
                raise DeclineError("the loop reads other tensors than the routing", endpoints.y, Stage.BOUNDARY)
            users = inner | ({endpoints.weights} if sparse and endpoints.weights else set())
            early_keys = ("x", "weights") if sparse or tests else ("x",)
            variables = self._select_variables(
                {key: node for key, node in leaves.items() if node}, users, y.position, early_keys
            )
            sliced, arguments = steps.compute_slice(self.trace, users, variables.values(), y.position, verified_steps)
            # The checks precede the first statement that is removed, so all later ones must be verified.
            first = max(variables[key].position for key in ("x", "ids"))
            sliced |= set(
                range(min((position for position in sliced if position >= first), default=y.position), y.position)
            )
            if sliced <= verified_steps:
                break
            verified_steps |= sliced
        if tests and routing_format.layout == "matrix" and not sparse:
            return
        if subgraph not in self._extracted:
            self._extracted[subgraph] = subgraph.describe_experts(
                subgraph.run_reduced(self._parameters, None, self._generator)
            )
        extracted = self._extracted[subgraph]
        paths = tuple(self.graph.paths[source] for source in extracted.sources)
        fields = [variables.get(key) for key in leaves]
        analysis = extracted, paths, self._parameters, users, verified_steps, arguments, tests
        boundary = LoopBoundary(*fields, y, routing_format, sparse, None, *analysis)  # type: ignore[arg-type, call-arg]
        variants: list[tuple[ast.expr | None, str]] = [
            (None, ""),
            *itertools.product(self._find_capacities(boundary), ("tokens", "columns")),
        ]
        variants = variants if routing_format.layout != "tokens" else variants[:1]
        for weight_test, (limit, queue) in itertools.product(_get_weight_tests(tests), variants):
            variant = dataclasses.replace(
                boundary, capacity=limit, routing_format=routing_format._replace(queue=queue, weight_test=weight_test)
            )
            actual, expected, _ = self._compute_outputs(variant, self.graph)
            scale = float(f"{float((actual * expected).sum() / expected.square().sum()):.12g}")
            if math.isfinite(scale) and not find_mismatched_rows(actual, expected * scale).any():
                yield dataclasses.replace(variant, routing_format=variant.routing_format._replace(scale=scale))
        raise create_mismatch_error(endpoints.y)

    def _select_variables(
        self, leaves: dict[str, Node], users: set[Node], last: int, early_keys: Collection[str]
    ) -> dict[str, VariableRef]:
        """Return each leaf's variable at its first use. For `early_keys`, take the earliest from the ids' on."""
        selected: dict[str, VariableRef] = {}
        for key, leaf in sorted(leaves.items(), key=lambda item: item[0] in early_keys):
            uses = [self.steps.get_position(user) for user in leaf.users if user in users]
            uses += [self.steps.positions.get(step) for step, node, _ in self.trace.host_reads if node is leaf]
            first = min((use for use in uses if use is not None), default=last)
            variables = [variable for variable in self.variables[leaf] if variable.position <= first]
            if is_float(leaf):  # a copy that is made in another grad mode would be detached
                variables = [
                    variable
                    for variable in variables
                    if self.is_grad_enabled(variable.position) == self.is_grad_enabled(last)
                ]
            if not variables:
                raise DeclineError(_NO_ROUTING_VARIABLE, leaf, Stage.BOUNDARY)
            max_position = max(selected["ids"].position, variables[0].position) if key in early_keys else first
            variables = [variable for variable in variables if variable.position <= max_position]
            read_names = self.steps.steps[first].get_names()
            selected[key] = max(variables, key=lambda variable: (variable.position, variable.name in read_names))
        return selected

    def is_grad_enabled(self, position: int) -> bool:
        return self.steps.get_state_before(self.trace, position).grad  # type: ignore[union-attr]

    def _find_capacities(self, boundary: LoopBoundary) -> list[ast.expr]:
        """Return the expressions that may be the loop's own capacity."""
        steps = self.steps.steps
        loop = {self.steps.get_position(node) for node in boundary.subgraph & self.graph.expert_nodes} - {None}
        loop_variables = set().union(*(steps[position].get_names(ast.Store) for position in loop))  # type: ignore[index]
        code = [tree for position in sorted(boundary.verified_steps) for tree in steps[position].code]
        candidates = {
            ast.unparse(limit): limit
            for limit in find_limit_expressions(code)
            if not find_names(limit) & loop_variables and self._is_guarded(limit, boundary)
        }
        return [
            limit
            for limit in candidates.values()
            if self.evaluate_capacity(limit, self.graph, boundary.y.position) is not None
        ]

    def _is_guarded(self, expression: ast.expr, boundary: LoopBoundary) -> bool:
        """Return True if the first trace read each setting in `expression`, which generated code may then read too."""
        records = self.trace.get_records(self.steps.get_step_ids(boundary.verified_steps)).values()
        attributes = {node.attr for node in ast.walk(expression) if isinstance(node, ast.Attribute)}
        source = self.steps.source
        global_names = (find_names(expression) - source.variables) & source.function.__globals__.keys()
        settings = global_names | {name for name in attributes if not hasattr(Tensor, name)}
        return settings <= {path.key for record in records for path, _, _ in record.reads}

    def evaluate_capacity(self, expression: ast.expr, graph: TraceGraph, position: int) -> int | None:
        try:
            values = self.steps.get_state_before(graph.trace, position).values  # type: ignore[union-attr]
            result = self.steps.source.evaluate_expression(expression, values)
        except Exception:
            return None
        return result if type(result) is int and result >= 0 else None

    def get_node(self, graph: TraceGraph, variable: VariableRef | None, after: bool = False) -> Any:
        if variable is None:
            return None
        snapshot = (self.steps.get_state_after if after else self.steps.get_state_before)(
            graph.trace, variable.position
        )
        if snapshot is None or variable.name not in snapshot.nodes:
            raise DeclineError(_OTHER_PATH, None, Stage.WEIGHTED_SUM)
        return snapshot.nodes[variable.name]

    def verify_boundary(self, boundary: LoopBoundary, graph: TraceGraph) -> tuple[list[Node], set[Node]]:
        """Return the subgraph's nodes and float inputs in `graph`. Raise DeclineError if `boundary` is invalid."""
        if others := graph.activations.keys() - list(self.graph.activations)[:1]:
            raise DeclineError(
                "the experts do not all compute the same function", graph.activations[others.pop()].down.node
            )
        actual, expected, nodes = self._compute_outputs(boundary, graph)
        if find_mismatched_rows(actual, expected).any():
            y = self.get_node(graph, boundary.y, True)
            if graph.trace.workload.routing == "imbalanced":
                raise DeclineError(
                    "the loop drops tokens, or differs from the reference, at some counts", y, Stage.EDGE_CASES
                )
            raise create_mismatch_error(y)
        inputs = {
            self.get_node(graph, variable) for variable in (boundary.x, boundary.weights, boundary.base) if variable
        } | graph.paths.keys()
        return [node for node in graph.nodes if node in nodes], inputs

    def _compute_outputs(self, boundary: LoopBoundary, graph: TraceGraph) -> tuple[Tensor, Tensor, set[Node]]:
        """Return what the user's code adds to the base, what the operator would add, and the former's nodes."""
        x, ids, weights, valid_mask, base = (
            self.get_node(graph, variable_ref)
            for variable_ref in (boundary.x, boundary.ids, boundary.weights, boundary.valid_mask, boundary.base)
        )
        y, experts = self.get_node(graph, boundary.y, True), boundary.extracted.reduced_experts
        subgraph = self._get_subgraph(graph, SubgraphEndpoints(x, weights, base, y))
        nodes, tests = subgraph.check_index_dataflow(
            self.steps.get_step_ids(boundary.verified_steps), [ids, *filter(None, [valid_mask])]
        )
        if not tests <= boundary.weight_tests:
            raise DeclineError(_OTHER_PATH, y, Stage.WEIGHTED_SUM)
        nodes -= {*subgraph.input_nodes, ids, valid_mask}
        for node in nodes:
            if (
                node.all_input_nodes
                and "is_recomputed" not in node.meta
                and self.steps.get_position(node) not in boundary.verified_steps
            ):
                raise DeclineError(_OTHER_PATH, node, Stage.WEIGHTED_SUM)
        if boundary.is_sparse and graph is not self.graph:
            prove_sparse(graph, weights, ids, boundary.routing_format.expert_dim)
        if graph.mlps:
            support = None
            if boundary.is_sparse:
                topk_ids = (
                    get_recorded_value(ids).reshape(get_row_count(x), -1).long().clamp(0, experts.num_experts - 1)
                )
                support = torch.zeros(get_row_count(x), experts.num_experts).scatter(1, topk_ids, 1)
            env = subgraph.run_reduced(boundary.parameters, support, self._generator)
        elif base is y or not (subgraph.data - subgraph.input_nodes or get_recorded_value(y).any()):
            # No expert ran, and none should have.
            env = {
                x: torch.ones(get_row_count(x), experts.in_features).double(),
                y: torch.zeros(get_row_count(x), experts.out_features),
            }
            env |= {weights: torch.ones_like(get_recorded_value(weights))} if weights else {}
            base = None
        else:
            raise create_mismatch_error(y)
        limit = self.evaluate_capacity(boundary.capacity, graph, boundary.y.position) if boundary.capacity else None
        tokens = env[x].reshape(get_row_count(x), -1)
        assign = functools.partial(
            loop_runtime.create_assignments,
            boundary.routing_format,
            experts.num_experts,
            tokens,
            get_recorded_value(ids),
        )
        params = boundary.extracted.arrange_params([boundary.parameters[path] for path in boundary.paths])
        try:
            topk_ids, topk_weights = assign(
                weights and env[weights], valid_mask and get_recorded_value(valid_mask), limit
            )
            if boundary.routing_format.weight_test:
                topk_ids, _ = assign(get_recorded_value(weights), valid_mask and get_recorded_value(valid_mask), limit)
            expected = reference.compute_layer(tokens, topk_ids, topk_weights, params, experts)
            actual = env[y].reshape(expected.shape) - (env[base].reshape(expected.shape) if base else 0)
        except (RuntimeError, IndexError):
            raise create_mismatch_error(y) from None
        if boundary.routing_format.one_hot and ((get_recorded_value(ids) != 0).sum(-1) > 1).any():
            raise create_mismatch_error(y)
        return actual, expected * boundary.routing_format.scale, nodes


def _get_weight_tests(tests: set[str]) -> list[str]:
    """Return the values of `LoopRoutingFormat.weight_test` that may reproduce the loop's `tests` of the weights."""
    per_expert = [test if test.startswith("sum ") else f"any {test}" for test in tests]
    per_assignment = [test.removeprefix("sum ") for test in tests]
    per_token = [test.replace("sum ", "row ") for test in tests]
    early = ([f"early {test}" if " " in test else test for test in variant] for variant in (tests, per_expert))
    variants = (tests, per_expert, per_assignment, per_token, *early, ())
    return list(dict.fromkeys(",".join(sorted(variant)) for variant in variants))
