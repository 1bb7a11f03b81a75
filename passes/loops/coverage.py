"""Verifies a boundary on a series of traces, until they cover every path that sizes or the routing can select."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

from torch.fx import Node

from moe_compile.passes.analysis.op_table import get_data_inputs
from moe_compile.passes.analysis.verification import find_source_selection
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.fx_utils import find_ancestors, get_op_name, get_shape, is_float
from moe_compile.passes.loops import edge_cases
from moe_compile.passes.loops.comparisons import Observations, Threshold, TraceSummary, check_coverage, find_sites
from moe_compile.passes.loops.layer_tracer import LayerTrace, TensorOverride, TraceFailure, Workload, get_tokens
from moe_compile.passes.loops.load_counters import LoadCounter
from moe_compile.passes.loops.routing_trace import Precondition
from moe_compile.passes.loops.trace_analysis import TraceGraph, get_row_count
from moe_compile.passes.loops.variable_search import LoopBoundary, VariableSearch

_MAX_ROUNDS = 3  # of traces at thresholds, each of which may reveal further ones
_MAX_EXACT_COUNTS = 16  # in one round
_MAX_TOKENS = 1 << 16
_MAX_EXPERT_CALLS = 1 << 11  # in a trace of a loop over single tokens
_MAX_OPTIONAL_ELEMENTS = 1 << 28  # tokens · H · E of a trace that no threshold requires


class CoverageVerifier:
    def __init__(
        self,
        search: VariableSearch,
        boundary: LoopBoundary,
        run_trace: Callable[[Workload, Sequence[TensorOverride]], TraceGraph | TraceFailure],
    ) -> None:
        """Raise DeclineError if the boundary is invalid on the first trace."""
        self.graphs: list[TraceGraph] = []
        self.max_token_count: int | None = None  # set if code ahead of the loop keeps longer inputs from reaching it
        self._search, self._boundary, self._run_trace = search, boundary, run_trace
        self._summaries: list[TraceSummary] = []
        self._num_experts = boundary.extracted.experts.num_experts
        mlps = search.graph.mlps
        is_by_token = len(mlps) > search.token_count // 2 and all(1 in get_shape(mlp.down.node)[-2:] for mlp in mlps)
        self._max_tokens = _MAX_EXPERT_CALLS * search.token_count // len(mlps) if is_by_token else _MAX_TOKENS
        max_affordable_tokens = _MAX_OPTIONAL_ELEMENTS // (boundary.extracted.experts.in_features * self._num_experts)
        self._max_optional_tokens = min(max_affordable_tokens, self._max_tokens // (8 if is_by_token else 1))
        self._is_batched = get_tokens(search.trace.layer).dim() > 2
        self._verify_graph(search.graph, is_regular=True)

    def verify_coverage(self, counters: Sequence[LoadCounter]) -> Precondition:
        """Return the preconditions on the ids. Raise DeclineError unless the boundary is then always valid."""
        search, boundary = self._search, self._boundary
        self._check_workload(Workload(3, 2, "random"))
        self._check_workload(Workload(1, 1, "random"))
        imbalance = edge_cases.imbalance_ids(search, boundary)
        self._check_workload(Workload(3, 4, "imbalanced"), imbalance)
        for factors in edge_cases.WEIGHT_FACTORS if boundary.weight_tests else ():
            self._check_workload(
                Workload(3, 4, "imbalanced"), imbalance + edge_cases.scale_weights(search, boundary, factors), False
            )
        if overrides := edge_cases.mix_weight_signs(search, boundary):
            self._check_workload(Workload(3, 4, "imbalanced"), imbalance + overrides, is_regular=False)
        for counter in counters:
            if not self._check_workload(
                Workload(3, 4, "imbalanced"), [*imbalance, counter.create_nonzero_override(search)], is_regular=False
            ):
                raise DeclineError("the layer fails in a trace that changes its counters")
        max_count = max(self._num_experts, search.token_count)
        self._check_above(max_count, is_per_expert=False)
        tokens = get_tokens(search.trace.layer)
        if search.trace.layer.is_reached and 0 < tokens.numel() // tokens.shape[-1] <= self._max_optional_tokens:
            self._check_workload(Workload(0, 0, "random"))

        verified: set[Threshold] = set()
        for _ in range(_MAX_ROUNDS):
            sites = find_sites(self._summaries)
            thresholds = {
                threshold for site in sites for threshold in site.get_thresholds(self._num_experts)
            } - verified
            if not thresholds:
                break
            self._check_thresholds(thresholds, max_count)
            verified |= thresholds
            max_count = max(max_count, *(threshold.count for threshold in thresholds))
        else:
            sites = find_sites(self._summaries)
        top_k = max(edge_cases.get_top_k(search, boundary), 1)
        if any(site.is_size_branch or site.has_expert_bounds for site in sites):
            for first_expert in range(top_k, self._num_experts, top_k):
                self._check_workload(
                    Workload(2, max_count + 1, "imbalanced"),
                    edge_cases.imbalance_ids(search, boundary, first_expert, True),
                )
        if sum(site.is_size_branch for site in sites) > 1:  # each expert gets all tokens in each range of counts
            counts = {1, 2 * (max_count + 1), *(threshold.count + 1 for threshold in verified if threshold.is_branch)}
            for count, first_expert in itertools.product(sorted(counts), range(0, self._num_experts, top_k)):
                self._check_workload(
                    Workload(1, count, "imbalanced"), edge_cases.imbalance_ids(search, boundary, first_expert)
                )
        if any(site.needs_equal_loads for site in sites):
            self._check_balanced(top_k)
        if any(site.needs_empty_masks for site in sites) and (overrides := edge_cases.clear_masks(search, boundary)):
            self._check_workload(Workload(3, 2, "random"), overrides, is_regular=False)
        # A branch on the token count may apply to one expert, so each must have tokens at that count.
        for count in sorted({threshold.count for threshold in verified if threshold.is_branch}):
            for first_expert in range(0, self._num_experts, count * top_k):
                self._check_workload(
                    Workload(1, count, "round_robin"), edge_cases.balance_ids(search, boundary, first_expert)
                )
        self._check_branches_with_drops()
        preconditions = self._find_preconditions()
        check_coverage(find_sites(self._summaries), self._num_experts, boundary.capacity is not None)
        return preconditions

    def _check_branches_with_drops(self) -> None:
        """If a size selects code, repeat the longest trace of each outcome with masked and zero-weight assignments."""
        search, boundary, sites = self._search, self._boundary, find_sites(self._summaries)
        variants = [edge_cases.invalidate_assignments(search, boundary)]
        variants += [edge_cases.scale_weights(search, boundary, factors) for factors in edge_cases.WEIGHT_FACTORS[:2]]
        if not (any(variants) and any(site.is_size_test for site in sites)):
            return
        longest: dict[Hashable, LayerTrace] = {}
        for summary, graph in sorted(
            zip(self._summaries, self.graphs, strict=True), key=lambda pair: pair[0].token_count
        ):
            for site in (site for site in sites if site.is_two_way_test and site.key in summary.observations):
                for outcome in summary.observations[site.key].outcomes if summary.is_regular else ():
                    longest[site.key, outcome] = graph.trace
        for trace, overrides in itertools.product(dict.fromkeys(longest.values()), filter(None, variants)):
            self._check_workload(trace.workload, [*trace.overrides, *overrides], is_regular=False)

    def _find_preconditions(self) -> Precondition:
        """Test ids that a top-k cannot produce. Return a precondition for each case in which the operator differs."""
        search, boundary, num_experts = self._search, self._boundary, self._num_experts
        if boundary.routing_format.layout == "tokens":
            return Precondition.DISTINCT
        workload, preconditions = Workload(2, 2, "imbalanced"), Precondition(0)
        cases = {Precondition.DISTINCT: [edge_cases.repeat_ids(search, boundary)]}
        if edge_cases.get_top_k(search, boundary) == 1:
            cases.clear()
        if not boundary.routing_format.one_hot:
            out_of_range_ids = ((-1, num_experts, -num_experts - 1, 2 * num_experts + 1), (-1,), (num_experts,))
            cases[Precondition.IN_RANGE] = [edge_cases.insert_ids(search, boundary, ids) for ids in out_of_range_ids]
        elif all(_is_one_hot(search.get_node(graph, boundary.ids)) for graph in self.graphs):
            preconditions |= Precondition.BINARY  # the operator reads one expert from each row
        else:
            raise DeclineError("the routing mask does not come from `one_hot`, so a row may select several experts")
        for precondition, variants in cases.items():
            try:
                for overrides in variants:  # each later one is a part of the first
                    if self._check_workload(workload, overrides, is_regular=False) and overrides is variants[0]:
                        break
            except DeclineError:
                ids = [search.get_node(graph, boundary.ids) for graph in self.graphs]
                if not boundary.routing_format.one_hot and not all(_is_selected(node, precondition) for node in ids):
                    raise
                preconditions |= precondition
        return preconditions

    def _check_thresholds(self, thresholds: set[Threshold], max_count: int) -> None:
        """Verify loads at and above `thresholds`. `max_count` is the greatest count that a trace has exceeded."""
        highest = max(thresholds, key=lambda threshold: threshold.count)
        scale = self._num_experts if self._boundary.routing_format.layout == "tokens" else 1
        if highest.count * scale > self._max_tokens:
            reason = (
                f"the loop has a bound at {highest.count}, but verification is limited to {self._max_tokens} tokens"
            )
            raise DeclineError(reason, source=highest.line)
        exact = [threshold for threshold in thresholds if threshold.is_exact]
        if len(counts := sorted({threshold.count for threshold in exact})) > _MAX_EXACT_COUNTS:
            raise DeclineError(f"the loop has a bound at more than {_MAX_EXACT_COUNTS} counts", source=highest.line)
        for count in counts:
            self._check_workload(
                Workload(1, count, "imbalanced"), edge_cases.imbalance_ids(self._search, self._boundary)
            )
            if any(threshold.is_per_expert and threshold.count == count for threshold in exact):
                self._check_balanced(count)
        if highest.count * scale > max_count:
            self._check_above(highest.count * scale, any(threshold.is_per_expert for threshold in thresholds))
        elif per_expert := [threshold.count for threshold in thresholds if threshold.is_per_expert]:
            self._check_balanced(max(per_expert) + 1)

    def _check_above(self, count: int, is_per_expert: bool) -> None:
        """Exceed `count` with the length, the batch size and some loads, or with every load if `is_per_expert`."""
        search, boundary, graph_count = self._search, self._boundary, len(self.graphs)
        if not self._check_workload(
            Workload(2, count + 1, "imbalanced"), edge_cases.imbalance_ids(search, boundary, shifts_last=True)
        ):
            raise DeclineError("the layer fails in a trace with maximally imbalanced routing")
        is_reached = len(self.graphs) > graph_count
        # A capacity must count the same assignments. The last token's experts have only invalid ones.
        if invalidation := edge_cases.invalidate_assignments(search, boundary):
            self._check_workload(
                Workload(2, count + 1, "imbalanced"),
                edge_cases.imbalance_ids(search, boundary, shifts_last=True) + invalidation,
                is_regular=False,
            )
        for overrides in edge_cases.isolate_weights(search, boundary):
            self._check_workload(Workload(2, count + 1, "imbalanced"), overrides, is_regular=False)
        if self._is_batched and 2 * (count + 1) <= self._max_optional_tokens:
            is_reached |= self._reaches_loop(Workload(2 * (count + 1), 1, "imbalanced"))
        if not is_reached:
            self._find_max_token_count(2 * (count + 1))
        for length_dim in range(1, get_tokens(search.trace.layer).dim() - 2):
            self._check_workload(
                Workload(2, count + 1, "imbalanced", length_dim), edge_cases.imbalance_ids(search, boundary)
            )
        if is_per_expert:
            self._check_balanced(count + 1)

    def _reaches_loop(self, workload: Workload) -> bool:
        """Verify `workload` with maximally imbalanced ids, and return whether its trace ran the loop."""
        graph_count = len(self.graphs)
        self._check_workload(workload, edge_cases.imbalance_ids(self._search, self._boundary))
        return len(self.graphs) > graph_count

    def _find_max_token_count(self, upper_bound: int) -> None:
        """Bisect for the longest input below `upper_bound` that reaches the loop, and verify it."""
        counts = range(max(summary.token_count for summary in self._summaries) + 1, upper_bound)
        bisect.bisect_left(counts, True, key=lambda count: not self._reaches_loop(Workload(1, count, "imbalanced")))
        self.max_token_count = max(summary.token_count for summary in self._summaries)

    def _check_balanced(self, load: int) -> None:
        """Give every expert `load` tokens, since a threshold may apply to one expert only."""
        if overrides := edge_cases.balance_ids(self._search, self._boundary):
            token_count = math.ceil(load * self._num_experts / edge_cases.get_top_k(self._search, self._boundary))
            if token_count <= self._max_optional_tokens:
                self._check_workload(Workload(1, token_count, "round_robin"), overrides)

    def _check_workload(
        self, workload: Workload, overrides: Sequence[TensorOverride] = (), is_regular: bool = True
    ) -> bool:
        """Verify one trace. Return False if the user's code raises on `workload`, also as one sequence.

        An edge case of the routing that does not reach the loop is repeated at the size of the first trace.
        """
        steps, first = self._search.steps, self._search.trace.workload
        candidates = [workload, Workload(1, workload.batch_size * workload.length, workload.routing)]
        candidates += [] if is_regular else [Workload(first.batch_size, first.length, workload.routing)]
        for candidate in dict.fromkeys(candidates):
            if isinstance(result := self._run_trace(candidate, overrides), TraceGraph):
                if steps.get_state_before(result.trace, self._boundary.y.position):
                    self._verify_graph(result, is_regular)
                    return True
                if is_regular:
                    return True
        if isinstance(result, TraceGraph):
            raise DeclineError("the layer returns before its loop for some routings")
        if result.is_explicit and steps.positions.get(result.step, -1) in self._boundary.verified_steps:
            raise DeclineError(
                f"the loop raises {result.error_name} for some routings, which the fused layer would not"
            )
        return False

    def _verify_graph(self, graph: TraceGraph, is_regular: bool) -> None:
        search, boundary = self._search, self._boundary
        records = graph.trace.get_records(search.steps.get_step_ids(boundary.verified_steps))
        nodes, inputs = search.verify_boundary(boundary, graph)
        for record in records.values():
            if record.violations:
                raise record.violations[0]
        observations = Observations(
            ((step, key), observation) for step in records for key, observation in records[step].observations.items()
        )
        for position in boundary.verified_steps:  # the increments of counters
            before, after = (
                search.steps.get_state_before(graph.trace, position),
                search.steps.get_state_after(graph.trace, position),
            )
            for key, (old, _) in before.vectors.items() if before and after else ():
                stop = [old, search.get_node(graph, boundary.ids), *inputs]
                increments = find_ancestors([after.vectors[key][0]], stop) - {*stop, *nodes}  # type: ignore[union-attr]
                nodes += [node for node in graph.nodes if node in increments] if increments else []
        data: set[Node] = set(inputs)
        for node in nodes:
            if is_float(node) and not data.isdisjoint(node.all_input_nodes):
                data.add(node)
        observations.record_nodes(nodes, data)
        self.graphs.append(graph)
        capacity = (
            search.evaluate_capacity(boundary.capacity, graph, boundary.y.position) if boundary.capacity else None
        )
        token_count = get_row_count(search.get_node(graph, boundary.x))
        self._summaries.append(TraceSummary(observations, token_count, is_regular, capacity))


def _is_one_hot(mask: Node) -> bool:
    """Return True if a trace's `mask` may be a masked result of `one_hot`, which is recorded as a scatter or `==`."""
    while get_op_name(mask) != "scatter" and mask.all_input_nodes:
        if get_op_name(mask) not in ("mul", "bitwise_and", "_to_copy") and get_data_inputs(mask) is None:
            return get_op_name(mask) == "eq" and not any(map(is_float, mask.all_input_nodes))
        mask = mask.all_input_nodes[0]
    return get_op_name(mask) == "scatter"


def _is_selected(ids: Node, precondition: Precondition) -> bool:
    """Return True if a trace's `ids` come from a selection, so that the traced graph may prove `precondition`."""
    while get_op_name(ids) == "masked_fill" and precondition is Precondition.DISTINCT:
        ids = ids.all_input_nodes[0]
    return find_source_selection(ids) is not None
