"""Recognizes a loop that also counts each expert's assignments in a tensor of the layer."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch

from moe_compile.kernels import slots
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.fx_utils import find_ancestors, find_descendants, get_op_name, is_float
from moe_compile.passes.loops.layer_tracer import TensorOverride
from moe_compile.passes.loops.trace_analysis import TraceGraph, get_recorded_value
from moe_compile.passes.loops.variable_search import LoopBoundary, VariableSearch

_MOVES = ("select", "select_scatter", "slice", "slice_scatter", "view", "expand", "clone", "_to_copy")
_NOT_A_COUNTER = "the loop writes to a tensor that outlives the call, and not just each expert's load"


class LoadCounter(NamedTuple):
    """A candidate for a step that adds the loads to one of the trace's `vectors`, or assigns them to it."""

    position: int
    key: str

    def create_nonzero_override(self, search: VariableSearch) -> TensorOverride:
        """Return an override with nonzero counts, which distinguish addition from assignment."""
        return TensorOverride(
            search.steps.get_step_id(self.position), self.key, "scrambled", lambda old: torch.arange(len(old)) + 3
        )

    def is_accumulating(self, search: VariableSearch, boundary: LoopBoundary, graphs: Sequence[TraceGraph]) -> bool:
        """Return True for addition and False for assignment. Raise DeclineError unless one matches every trace."""
        modes = {False, True}
        for graph in graphs:
            before, after = (
                get_snapshot(graph.trace, self.position)
                for get_snapshot in (search.steps.get_state_before, search.steps.get_state_after)
            )
            if before is None or after is None:
                raise DeclineError(_NOT_A_COUNTER)
            (first, old), (last, new) = before.vectors[self.key], after.vectors[self.key]
            ids = search.get_node(graph, boundary.ids)
            upstream, downstream = find_ancestors([last], [first, ids]) - {first, ids}, find_descendants([first])
            for node in upstream:  # a trace would miss a clamp that is rarely active
                is_unrelated = get_op_name(node) == "opaque" or (is_float(node) and node in graph.expert_nodes)
                if is_unrelated or (node in downstream and get_op_name(node) not in ("add", *_MOVES)):
                    raise DeclineError(_NOT_A_COUNTER, node)
            loads = slots.count_loads(get_recorded_value(ids), len(old))
            modes -= {
                accumulates for accumulates in modes if not torch.equal(new, (old * accumulates + loads).to(new.dtype))
            }
            if not modes:
                raise DeclineError(_NOT_A_COUNTER, last)
        return max(modes)


def find_load_counters(
    search: VariableSearch, boundary: LoopBoundary, positions: Collection[int]
) -> Iterator[LoadCounter]:
    """Yield the vectors that the steps at `positions` write, if the ids alone determine the assignments."""
    tests_floats = any(not is_float(node) and any(map(is_float, node.all_input_nodes)) for node in boundary.subgraph)
    if (
        boundary.routing_format.layout == "tokens"
        or boundary.routing_format.one_hot
        or boundary.is_sparse
        or boundary.valid_mask
        or tests_floats
    ):
        return
    for key, tensor in search.trace.vectors.items():
        steps = {
            search.steps.positions.get(step)
            for step, entry in search.trace.op_recorder.writes
            if entry.tensor is tensor
        }
        yield from (LoadCounter(position, key) for position in positions if position in steps)
