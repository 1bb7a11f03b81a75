"""Verifies a proposed layer boundary: the subgraph inside it must equal the reference on every routing case."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from moe_compile.kernels import reference
from moe_compile.ops.routing import RoutingFormat, create_assignments
from moe_compile.passes.analysis import sparsity
from moe_compile.passes.analysis.expert_matmuls import ExpertMatmuls, NodeRoles
from moe_compile.passes.analysis.op_table import Op, get_selection_dim, get_selection_scores, has_category, is_positive
from moe_compile.passes.analysis.reduced_interpreter import ReducedInterpreter
from moe_compile.passes.analysis.weight_layout import ExtractedExperts, create_reduced_interpreter, extract_experts
from moe_compile.passes.errors import DeclineError, Stage
from moe_compile.passes.fx_utils import (
    find_ancestors,
    find_users_where,
    get_fake_value,
    get_numel,
    get_op_name,
    get_shape,
    is_float,
)

_LARGE_NUMEL, _MAX_NUMEL = 1 << 22, 1 << 27  # of a tensor in the reduced interpreter


@dataclass(frozen=True)
class LayerBoundary:
    """The nodes for which y = base + layer(x, topk_ids, topk_weights) is to be verified."""

    x: Node
    topk_ids: tuple[Node, ...]
    topk_weights: Node | None
    y: Node
    layout: str
    expert_dim: int = -1
    has_derived_weights: bool = False  # the weights are not random inputs: the user's code computes them from the ids
    base: Node | None = None
    valid_mask: Node | None = None  # computed from the ids: False for dropped assignments


@dataclass(frozen=True)
class VerificationResult:
    extracted: ExtractedExperts
    routing_format: RoutingFormat
    top_k: int
    capacity: int | None  # the capacity that the user's code applies
    nodes: list[Node]  # all nodes that the verification computed
    resized_nodes: set[Node]  # those whose arguments contain a feature size


@dataclass(frozen=True)
class RoutingCases:
    """The ids [token_count, top_k] on which a layer is compared with the reference."""

    token_count: int
    top_k: int
    num_experts: int

    def create_random(self) -> Tensor:
        """Give each token `top_k` distinct experts."""
        return torch.rand(self.token_count, self.num_experts).topk(self.top_k).indices

    def create_balanced(self, first_expert: int = 0) -> Tensor:
        """Assign the experts round-robin, so that their loads differ by at most 1."""
        return (torch.arange(self.token_count * self.top_k).view(-1, self.top_k) + first_expert) % self.num_experts

    def create_max_imbalance(self, first_expert: int = 0) -> Tensor:
        """Give every token the same `top_k` consecutive experts."""
        return (torch.arange(self.top_k) + first_expert).repeat(self.token_count, 1)

    def create_rotated_imbalance(self, first_expert: int, shifts_last: bool) -> Tensor:
        """Also rotate each token's choices, so that priority by token and by column differ.

        With `shifts_last`, the last token uses the `top_k` experts before `first_expert`.
        """
        ids = (self.create_max_imbalance() + torch.arange(self.token_count)[:, None]) % self.top_k + first_expert
        ids[-1] -= self.top_k * shifts_last
        return ids % self.num_experts

    def create_repeated(self) -> Tensor:
        """Give each token one expert `top_k` times."""
        return (torch.arange(self.token_count)[:, None] % self.num_experts).repeat(1, self.top_k)

    def create_out_of_range(self, invalid_id: int) -> Tensor:
        """Give each token with an even index `invalid_id` as its first choice."""
        ids = self.create_random()
        ids[::2, 0] = invalid_id
        return ids


def find_mismatched_rows(actual: Tensor, expected: Tensor) -> Tensor:
    """Compare two fp64 tensors [T, H] relative to each row's largest element, and return a mask [T]."""
    scale = expected.abs().nan_to_num(0, 0).amax(1, keepdim=True)
    close = ((actual - expected).abs() <= 1e-9 * scale + 1e-12) | (~expected.isfinite() & ~actual.isfinite())
    return ~close.all(1)


def create_mismatch_error(y: Node) -> DeclineError:
    return DeclineError("the layer is not a weighted sum of each token's experts", y, Stage.WEIGHTED_SUM)


def verify_numerics(
    boundary: LayerBoundary, nodes: Sequence[Node], leaves: set[Node], mlps: Sequence[ExpertMatmuls], roles: NodeRoles
) -> VerificationResult:
    """Raise DeclineError unless `nodes` equal the reference. They are in graph order, and include `leaves`."""
    interpreter = create_reduced_interpreter(nodes, leaves, mlps)
    for node in nodes:
        if isinstance(get_fake_value(node), Tensor) and math.prod(interpreter.get_reduced_shape(node)) > _MAX_NUMEL:
            reason = f"the layer's routing builds a tensor of shape {get_shape(node)}, too large to verify"
            raise DeclineError(reason, node)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return _BoundaryVerifier(boundary, interpreter, mlps, roles).verify()


def find_source_selection(ids: Node) -> Node | None:
    """Return the selection that produces `ids`, through views and copies only, or None."""
    while has_category(ids, Op.VIEW | Op.COPY):
        ids = ids.all_input_nodes[0]
    return ids if get_selection_scores(ids) else None


class _BoundaryVerifier:
    def __init__(
        self, boundary: LayerBoundary, interpreter: ReducedInterpreter, mlps: Sequence[ExpertMatmuls], roles: NodeRoles
    ) -> None:
        self.boundary, self.interpreter, self.roles = boundary, interpreter, roles
        for node in (boundary.x, boundary.y):
            if (node, -1) not in interpreter.feature_sizes:
                reason = "the features are not the last dimension of the layer's input and output"
                raise DeclineError(reason, node, Stage.EDGE_CASES)
        self._proved_sparse = False
        self.token_count = math.prod(get_shape(boundary.x)[:-1])
        self.weights = {node: self._create_random(node) for node in interpreter.leaves if node in roles.weight_derived}

        selections = [find_source_selection(node) for node in boundary.topk_ids]
        id_ranges = [get_shape(node.all_input_nodes[0])[get_selection_dim(node)] for node in selections if node]
        self.id_range = max(id_ranges) if all(selections) else None  # the number of possible ids, if known
        only_selection = selections[0] if len(selections) == 1 else None
        self.is_distinct = only_selection is not None and get_op_name(only_selection) != "multinomial"
        self.choice_counts = [get_numel(node) // self.token_count for node in boundary.topk_ids]
        self.top_k = sum(self.choice_counts)

        zeros = {node: torch.zeros(get_shape(node), dtype=get_fake_value(node).dtype) for node in boundary.topk_ids}
        upstream = find_ancestors([up.data for mlp in mlps for up in mlp.ups], [boundary.x, *boundary.topk_ids])
        score_first = boundary.topk_weights in upstream and _scales_input(boundary.topk_weights, upstream)
        first_ids = RoutingCases(self.token_count, self.top_k, self.top_k).create_max_imbalance()
        env = self._run_subgraph(zeros if boundary.layout == "tokens" else self._split_ids(first_ids))
        self.extracted = extract_experts(mlps, roles, interpreter, env, score_first)
        self.num_experts = self.extracted.experts.num_experts
        self.routing_format = RoutingFormat(boundary.layout, self.num_experts, boundary.expert_dim)
        self.cases = RoutingCases(self.token_count, self.top_k, self.num_experts)
        self.params = self.extracted.arrange_params([self.weights[source] for source in self.extracted.sources])

    def verify(self) -> VerificationResult:
        is_expert_choice = self.boundary.layout == "tokens"
        capacity = self._check_expert_choice() if is_expert_choice else self._check_token_choice()
        if not is_expert_choice:
            self._check_out_of_range_ids()
        nodes = [node for node in self.interpreter.nodes if node not in self.interpreter.leaves]
        top_k = self.num_experts if is_expert_choice else self.top_k
        resized_nodes = self.interpreter.resized_nodes
        return VerificationResult(self.extracted, self.routing_format, top_k, capacity, nodes, resized_nodes)

    def _check_expert_choice(self) -> int:
        (ids,), dim = self.boundary.topk_ids, self.boundary.expert_dim
        *groups, _, _ = sizes = list(get_shape(ids))
        selects_tokens = self.is_distinct and (self.id_range or 0) * math.prod(groups) == self.token_count
        if sizes[dim] != self.num_experts or not selects_tokens:
            raise create_mismatch_error(self.boundary.y)
        slot_dim = -3 - dim
        sizes[slot_dim] = self.id_range or 0
        for noise in (torch.rand(sizes), torch.rand(sizes), torch.zeros(sizes)):
            ranking = noise.argsort(dim=slot_dim, stable=True)
            self._check_routing({ids: ranking.narrow(slot_dim, 0, get_shape(ids)[slot_dim])})
        return get_numel(ids) // self.num_experts

    def _check_token_choice(self) -> int | None:
        boundary, token_count, top_k, num_experts = self.boundary, self.token_count, self.top_k, self.num_experts
        matrix = boundary.topk_weights if boundary.layout == "matrix" else None
        if top_k > num_experts or (matrix and get_shape(matrix)[boundary.expert_dim] != num_experts):
            raise create_mismatch_error(boundary.y)
        may_repeat = not self.is_distinct and top_k > 1
        self._update_format(repeats=bool(matrix) and boundary.has_derived_weights and may_repeat)
        self._check_routing(self._split_ids(self.cases.create_random()))
        loads = []
        # Checked early, since most wrong boundaries of a layer with a capacity fail here.
        for first_id in (0, num_experts - top_k):
            try:
                ids, weights = self._check_routing(self._split_ids(self.cases.create_max_imbalance(first_id)))
            except DeclineError as error:
                reason = "the layer drops tokens when an expert is overloaded, without zeroing their routing weights"
                raise DeclineError(reason, error.node, Stage.EDGE_CASES) from None
            loads += [int(((ids == expert) & (weights != 0)).sum()) for expert in range(first_id, first_id + top_k)]
        for start in range(0, num_experts, token_count * top_k):  # covers every expert
            self._check_routing(self._split_ids(self.cases.create_balanced(start)), magnitude=1e4 if start == 0 else 1)
        if may_repeat:
            self._check_routing(self._split_ids(self.cases.create_repeated()), may_raise=True)
        if min(loads) == token_count:
            return None
        self._update_format(drops=boundary.valid_mask is None)
        return max(loads)

    def _check_out_of_range_ids(self) -> None:
        """Record in `self.routing_format` how the user's code treats ids outside [0, E), if any can occur."""
        if self.id_range is not None and self.id_range <= self.num_experts:
            return
        sides: dict[str, tuple[list[int], tuple[str, ...]]] = {}
        sides["above"] = ([self.num_experts, (self.id_range or self.num_experts + 2) - 1], ("none", "clamp"))
        if self.id_range is None:
            sides["below"] = ([-1], ("none", "wrap", "clamp"))
        for side, (invalid_ids, policies) in sides.items():
            cases = list(map(self.cases.create_out_of_range, invalid_ids))
            for policy in policies:
                self._update_format(**{side: policy})
                row_masks = (self._find_mismatches(self._split_ids(ids), 1, True)[0] for ids in cases)
                if not (mismatches := [rows for rows in row_masks if rows.any()]):
                    break
            else:
                # If an out-of-range id also corrupts other tokens, the user's code does not support such ids.
                is_corrupted = any(rows[1::2].any() for rows in mismatches) if self.token_count > 1 else side == "below"
                if not is_corrupted:
                    reason = "the layer treats ids outside the range of its experts in an unsupported way"
                    raise DeclineError(reason, self.boundary.y, Stage.EDGE_CASES)
                self._update_format(**{side: "none"})

    def _update_format(self, **changes: Any) -> None:
        self.routing_format = self.routing_format._replace(**changes)

    def _split_ids(self, ids: Tensor) -> dict[Node, Tensor]:
        pairs = zip(self.boundary.topk_ids, ids.split(self.choice_counts, 1), strict=True)
        return {node: ids.reshape(get_shape(node)).to(get_fake_value(node).dtype).contiguous() for node, ids in pairs}

    def _create_random(self, node: Node) -> Tensor:
        size = self.interpreter.get_reduced_shape(node)
        if not is_float(node):
            return (torch.rand(size) < 0.8).to(get_fake_value(node).dtype)
        if self.boundary.has_derived_weights and is_positive(node):
            return torch.rand(size, dtype=torch.float64) * 0.9 + 0.05
        return torch.randn(size, dtype=torch.float64)

    def _run_subgraph(self, ids: dict[Node, Tensor], magnitude: float = 1) -> dict[Node, Any]:
        leaves = {node: self._create_random(node) for node in self.interpreter.nodes if node in self.interpreter.leaves}
        leaves[self.boundary.x] *= magnitude
        try:
            return self.interpreter.run(leaves | self.weights | ids)
        except (RuntimeError, IndexError) as error:
            reason = f"the layer fails on a valid routing: {error}"
            raise DeclineError(reason, self.boundary.y, Stage.WEIGHTED_SUM) from error

    def _check_routing(
        self, ids: dict[Node, Tensor], magnitude: float = 1, may_raise: bool = False
    ) -> tuple[Tensor, Tensor]:
        mismatches, routing = self._find_mismatches(ids, magnitude, may_raise)
        if mismatches.any():
            raise create_mismatch_error(self.boundary.y)
        return routing

    def _find_mismatches(self, ids: dict[Node, Tensor], magnitude: float, may_raise: bool) -> tuple[Tensor, Any]:
        """Return a mask of the tokens that differ from the reference, and the routing that the operator would get."""
        boundary = self.boundary
        try:
            env = self._run_subgraph(ids, magnitude)
        except DeclineError:
            if not may_raise:
                raise
            return torch.zeros(self.token_count, dtype=torch.bool), None
        x, id_tensors = env[boundary.x].reshape(self.token_count, -1), [ids[node] for node in boundary.topk_ids]
        weights, valid_mask = (env[node] if node else None for node in (boundary.topk_weights, boundary.valid_mask))
        routing = create_assignments(id_tensors, weights, x, *self.routing_format, kept=valid_mask)
        is_derived_matrix = boundary.has_derived_weights and boundary.layout == "matrix"
        if is_derived_matrix and boundary.topk_weights and not self._proved_sparse:
            # One routing of that many tokens covers every case.
            self._proved_sparse = get_numel(boundary.topk_weights) > _LARGE_NUMEL
            nonzero = sparsity.may_be_nonzero(boundary.topk_weights, ids, self.interpreter, env).double()
            _, selected = create_assignments(id_tensors, nonzero, x, *self.routing_format._replace(drops=False))
            if selected.sum() < nonzero.sum():
                reason = "the routing weights are not certain to be zero for experts that were not chosen"
                raise DeclineError(reason, boundary.topk_weights, Stage.EDGE_CASES)
        expected = reference.compute_layer(x, *routing, self.params, self.extracted.reduced_experts)
        actual = env[boundary.y].reshape(self.token_count, -1)
        if actual.shape != expected.shape:
            raise create_mismatch_error(boundary.y)
        if boundary.base:
            expected = expected + env[boundary.base].reshape(expected.shape)
        return find_mismatched_rows(actual, expected), routing


def _scales_input(weights: Node, upstream: set[Node]) -> bool:
    """Return True if `weights` multiply the experts' input as floats, rather than only as a mask."""
    downstream = find_users_where([weights], lambda user: user in upstream and is_float(user))
    return is_float(weights) and any(get_op_name(node) in ("mul", "mm", "bmm") for node in downstream - {weights})
