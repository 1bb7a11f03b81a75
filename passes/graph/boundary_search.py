"""Searches for a layer's boundary: proposes its inputs and output, then checks the dataflow and the numerics."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from moe_compile.passes.analysis.dataflow_check import check_dataflow
from moe_compile.passes.analysis.expert_matmuls import ExpertMatmuls, NodeRoles, find_routing_roots
from moe_compile.passes.analysis.op_table import (
    Op,
    get_data_descendants,
    get_data_inputs,
    get_data_sources,
    get_selection_scores,
    has_category,
    is_multiplication,
)
from moe_compile.passes.analysis.verification import LayerBoundary, VerificationResult, verify_numerics
from moe_compile.passes.errors import DeclineError, Stage, get_furthest_error
from moe_compile.passes.fx_utils import (
    find_ancestors,
    find_ancestors_through,
    find_descendants,
    find_reachable_nodes,
    get_fake_value,
    get_numel,
    get_op_name,
    get_shape,
    is_float,
    is_index,
)
from moe_compile.passes.graph.aten_trace import AtenTrace

_MAX_VERIFICATIONS = 48  # for each y: if E·C equals T, the experts' uncombined results are a candidate too
_MAX_OUTPUTS, _MAX_IDS, _MAX_MASKS = 4, 8, 3  # the candidates for y, `topk_ids` and `valid_mask`


def find_boundary(
    trace: AtenTrace, mlps: Sequence[ExpertMatmuls], roles: NodeRoles
) -> tuple[LayerBoundary, VerificationResult]:
    """Return the first boundary that passes verification, or raise the error of the one that got furthest."""
    search = _BoundarySearch(trace, mlps, roles)
    errors: list[DeclineError] = []
    attempts: Counter[Node] = Counter()
    for proposal in search.propose_boundaries():
        if attempts[proposal.y] == _MAX_VERIFICATIONS:
            continue
        try:
            boundary, nodes, leaves = search.check_subgraph(proposal)
            attempts[boundary.y] += 1
            return boundary, verify_numerics(boundary, nodes, leaves, mlps, roles)
        except DeclineError as error:
            errors.append(error)
    default = DeclineError("the experts' results are not summed into one row for each token", mlps[0].down.node)
    raise get_furthest_error(errors, default)


class _BoundarySearch:
    def __init__(self, trace: AtenTrace, mlps: Sequence[ExpertMatmuls], roles: NodeRoles) -> None:
        self.trace, self.mlps, self.roles = trace, mlps, roles
        self.nodes = trace.nodes
        self.scope_tensors = [node for node in self.nodes if node in trace.versions]
        self.ups = [up for mlp in mlps for up in mlp.ups]
        self.after_ups = find_descendants(up.node for up in self.ups)
        roots = find_routing_roots([node for node in self.nodes if node not in self.after_ups])
        self.selections, self.routed = list(filter(get_selection_scores, roots)), find_descendants(roots)
        self.x = self._find_x()
        self.token_count = math.prod(get_shape(self.x)[:-1])

    def _find_x(self) -> Node:
        """Return the tensor with the fewest rows, and the latest such, that supplies every up projection's input."""
        feature_size, routed = self.ups[0].in_features, self.routed

        def get_inputs(node: Node) -> list[Node]:
            is_product = is_multiplication(node) and not self.roles.match_matmul(node)
            is_sum = has_category(node, Op.ACCUMULATE) or get_op_name(node) in ("add", "sum")
            if node in routed and (is_product or is_sum):
                return node.all_input_nodes
            return get_data_inputs(node) or []

        common = set.intersection(*(find_reachable_nodes([up.data], get_inputs) for up in self.ups))
        candidates = self._filter_rows(common & self.roles.input_derived, feature_size)
        # If an earlier selection, such as that of sparse attention, feeds the layer, all its nodes count as routed.
        unrouted = [node for node in candidates if node not in routed]
        candidates = unrouted or [node for node in candidates if node in find_ancestors(self.selections[-1:])]
        if not candidates:
            raise DeclineError("the experts do not all read the layer's tokens as they are", self.ups[0].node)
        fakes = {node: get_fake_value(node) for node in reversed(candidates)}
        return min(fakes, key=lambda node: (fakes[node].numel(), -fakes[node].itemsize))

    def _filter_rows(self, nodes: set[Node], size: int) -> list[Node]:
        """Return the `nodes` that are float tensors [..., size] in the scope, in graph order."""
        return [node for node in self._sort_tensors(nodes) if is_float(node) and get_shape(node)[-1:] == (size,)]

    def _sort_tensors(self, nodes: set[Node]) -> list[Node]:
        """Return the `nodes` that are tensors in the scope, in graph order."""
        return [node for node in self.scope_tensors if node in nodes]

    def propose_boundaries(self) -> Iterator[LayerBoundary]:
        outputs = self._find_outputs()
        upstream = find_ancestors(outputs[-1:]) - self.after_ups
        id_candidates = self._find_ids(upstream)
        data_nodes = list(filter(self.roles.is_data, self._sort_tensors(upstream - {self.x})))
        # Verifying a one-hot layer is slow, so try its combine tensor first: that is nearly always the weights.
        after_cumsum = find_descendants(node for node in upstream if get_op_name(node) == "cumsum")
        combines = [node for node in data_nodes if node in after_cumsum and self._may_be_combine(node)]
        for derived, candidates in ((True, combines), (False, data_nodes), (True, data_nodes)):
            for y, ids in itertools.product(outputs, id_candidates[: 1 if candidates is combines else None]):
                after_ids = find_descendants(ids)
                for weights in candidates:
                    if weights in after_ids if derived else is_float(weights):
                        for layout, dim in self._propose_layouts(ids, weights):
                            yield LayerBoundary(self.x, ids, weights, y, layout, dim, derived)
        for y, ids in itertools.product(outputs, id_candidates):
            after_ids = find_descendants(ids) & find_ancestors([y])
            id_count = sum(get_numel(node) for node in ids)
            same_size = [node for node in data_nodes if get_numel(node) == id_count]
            masks = [node for node in same_size if node in after_ids and get_fake_value(node).dtype == torch.bool]
            for valid_mask, weights in itertools.product(masks[:_MAX_MASKS], filter(is_float, same_size)):
                yield LayerBoundary(self.x, ids, weights, y, "choices", valid_mask=valid_mask)
        for y, ids in itertools.product(outputs, id_candidates):
            for layout, dim in self._propose_layouts(ids, ids[0]):
                if layout != "matrix":
                    yield LayerBoundary(self.x, ids, None, y, layout, dim)

    def _may_be_combine(self, node: Node) -> bool:
        """Return True if `node` may be router scores [T, E, C] that a matmul applies to the experts' results."""
        users = {user for source in get_data_descendants(node) for user in source.users} & self.after_ups
        has_matmul_user = any(has_category(user, Op.MATMUL) for user in users)
        return _contains_scores(node) and len(get_shape(node)) > 2 and has_matmul_user

    def _find_outputs(self) -> list[Node]:
        """Return the first tensors with one row per token that depend on every expert."""
        down = self.mlps[0].down
        feature_size = get_shape(down.weight)[down.out_dim]
        downstream = set.intersection(*(find_descendants([mlp.down.node]) for mlp in self.mlps))
        outputs = self._filter_rows(downstream, feature_size)
        outputs = [node for node in outputs if get_numel(node) == self.token_count * feature_size]
        # A reshaped or cast copy of a candidate is not a new candidate.
        copies = {node for node in outputs if has_category(node, Op.RESHAPE | Op.COPY) and node.args[0] in outputs}
        return [node for node in outputs if node not in copies][:_MAX_OUTPUTS]

    def _find_ids(self, upstream: set[Node]) -> list[tuple[Node, ...]]:
        ids = list(filter(is_index, self._sort_tensors(upstream & self.routed)))
        ids = [node for node in ids if not (get_op_name(node) == "view" and node.all_input_nodes[0] in ids)]
        direct = [node for node in ids if any(map(get_selection_scores, [node, *node.all_input_nodes[:1]]))]
        top1_ids = [node for node in direct if get_numel(node) == self.token_count]
        # The full result of a sort ranks every expert, so try its slices first.
        rankings = {node for node in direct if "sort" in (get_op_name(node), get_op_name(node.all_input_nodes[0]))}
        ids.sort(key=rankings.__contains__)
        return [(node,) for node in ids[:_MAX_IDS]] + ([tuple(top1_ids)] if len(top1_ids) > 1 else [])

    def _propose_layouts(self, ids: tuple[Node, ...], weights: Node) -> Iterator[tuple[str, int]]:
        id_count, sizes = sum(get_numel(node) for node in ids), get_shape(weights)
        if math.prod(sizes) == id_count and len(ids) == 1 and self._may_select_tokens(ids[0]):
            yield from (("tokens", dim) for dim in (-1, -2))
        if id_count % self.token_count:
            return
        if math.prod(sizes) == id_count:
            yield "choices", -1
        token_ranks = (rank for rank in range(len(sizes)) if math.prod(sizes[:rank]) == self.token_count)
        token_rank = next(token_ranks, len(sizes))
        for dim in range(token_rank - len(sizes), 0):
            if sizes[dim] > id_count // self.token_count:
                yield "matrix", dim
        if sizes and sizes[0] > id_count // self.token_count and math.prod(sizes[1:]) == self.token_count:
            yield "matrix", 0

    def _may_select_tokens(self, ids: Node) -> bool:
        is_top_k = get_op_name(ids) == "getitem" and get_op_name(ids.all_input_nodes[0]) == "topk"
        return is_top_k and len(get_shape(ids)) > 1

    def check_subgraph(self, boundary: LayerBoundary) -> tuple[LayerBoundary, list[Node], set[Node]]:
        """Check the dataflow in `boundary`. Return it with its base, the nodes to verify, and their leaves."""
        bases = self._find_bases(boundary.y)
        data = {boundary.x, *filter(None, [boundary.topk_weights]), *self._find_weight_sources(boundary.y), *bases}
        router, random_inputs = self._find_router_nodes(boundary) if boundary.has_derived_weights else (set(), set())
        inputs = {*data, *boundary.topk_ids, *router}
        region = find_ancestors([boundary.y], inputs)
        if any(node is not None and node not in region for node in (boundary.topk_weights, boundary.valid_mask)):
            raise DeclineError("the layer's output does not depend on the routing weights", boundary.y, Stage.BOUNDARY)
        computed = [node for node in self.nodes if node in region and node not in inputs]
        # The router's masks and counts may index the tokens, but its scores may act only through the weights.
        scores = [node for node in (region & router) - data if _contains_scores(node)]
        reads_other_input = any(get_op_name(node) == "opaque" and not node.all_input_nodes for node in computed)
        if scores or len(bases) > 1 or reads_other_input:
            raise DeclineError("the layer mixes other tensors into its experts' results", boundary.y, Stage.BOUNDARY)
        check_dataflow(computed, data, self.mlps, boundary.y)

        leaves = (region & data - router) | random_inputs | {boundary.x, *boundary.topk_ids}
        required = find_ancestors([boundary.y], leaves) | leaves
        nodes = [node for node in self.nodes if node in required]
        return dataclasses.replace(boundary, base=next(iter(bases), None)), nodes, leaves

    def _find_router_nodes(self, boundary: LayerBoundary) -> tuple[set[Node], set[Node]]:
        """Return the nodes from the ids to the weights, which are not replaced, and their inputs to randomize."""
        weights, after_ids = [*filter(None, [boundary.topk_weights])], find_descendants(boundary.topk_ids)
        upstream = find_ancestors_through(weights, lambda node: node in after_ids and node not in boundary.topk_ids)
        random_inputs = {node for node in upstream - after_ids if _reads_inputs(node)}
        router = find_ancestors(weights, {*random_inputs, *boundary.topk_ids})
        opaque_nodes = (node for node in router - random_inputs - set(boundary.topk_ids) if "opaque" in node.meta)
        if any(opaque_nodes) or not all(isinstance(get_fake_value(node), Tensor) for node in random_inputs):
            reason = "the routing weights pass through code that cannot be analyzed"
            raise DeclineError(reason, boundary.topk_weights, Stage.BOUNDARY)
        return router | {user for node in router for user in node.users if _is_zero_test(user)}, random_inputs

    def _find_weight_sources(self, y: Node) -> set[Node]:
        """Return the sources of the weights and biases that are used between the up projections and `y`."""
        path = find_ancestors([y]) & self.after_ups
        operands = {source for node in path for source in node.all_input_nodes if source not in path}
        return {source for operand in operands if self.roles.is_weight(operand) for source in get_data_sources(operand)}

    def _find_bases(self, y: Node) -> set[Node]:
        """Return the tensors that the experts' results are accumulated onto."""

        def get_inputs(node: Node) -> list[Node]:
            if node not in self.after_ups:
                return node.all_input_nodes if node not in self.trace.versions and get_op_name(node) == "view" else []
            if has_category(node, Op.ACCUMULATE):
                return node.all_input_nodes[:1]
            is_sum_or_copy = get_op_name(node) == "add" or has_category(node, Op.RESHAPE | Op.COPY)
            return node.all_input_nodes if is_sum_or_copy else []

        return {
            node
            for node in find_reachable_nodes([y], get_inputs) - self.after_ups
            if node in self.trace.versions and self.roles.is_data(node)
            if get_numel(node) == get_numel(y)
        }


def _reads_inputs(node: Node) -> bool:
    return any(get_op_name(source) == "opaque" for source in find_ancestors([node]))


def _contains_scores(node: Node) -> bool:
    """Return True if `node` depends on the scope's float inputs other than through a mask or an index."""
    upstream = find_ancestors_through(
        [node], lambda source: is_float(source) or not isinstance(get_fake_value(source), Tensor)
    )
    return is_float(node) and any(get_op_name(source) == "opaque" and is_float(source) for source in upstream)


def _is_zero_test(node: Node) -> bool:
    """Return True if `node` compares with zero, as `combine.bool()` does to find the assignments that were kept."""
    if get_op_name(node) == "_to_copy":
        return get_fake_value(node).dtype == torch.bool
    return get_op_name(node) in ("ne", "gt") and bool(node.args[1] == 0)
