"""Lifts one layer: chooses the method to rewrite, finds and verifies a boundary, and checks the rewritten method."""

from __future__ import annotations

import contextlib
import dis
import logging
import types
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_compile import torch_compat
from moe_compile.passes.analysis.op_table import get_selection_scores
from moe_compile.passes.errors import DeclineError, Stage, get_furthest_error
from moe_compile.passes.fx_utils import get_fake_value
from moe_compile.passes.loops.ast_utils import MethodSource, substitute_function
from moe_compile.passes.loops.call_monitoring import monitor_calls
from moe_compile.passes.loops.codegen import MethodRewriter
from moe_compile.passes.loops.coverage import CoverageVerifier
from moe_compile.passes.loops.instrumentation import instrument_statements
from moe_compile.passes.loops.isolation import is_user_namespace
from moe_compile.passes.loops.layer_discovery import DiscoveredLayer
from moe_compile.passes.loops.layer_tracer import (
    AFTER,
    ENTRY,
    LayerRun,
    LayerTrace,
    LoopLocator,
    MethodRef,
    TensorOverride,
    TraceFailure,
    Workload,
    use_default_device,
)
from moe_compile.passes.loops.method_patching import LiftedMethod, is_readable
from moe_compile.passes.loops.program_slicing import MethodSlicer, assign_step_ids, insert_marks
from moe_compile.passes.loops.state_comparison import is_same_state
from moe_compile.passes.loops.trace_analysis import TraceGraph
from moe_compile.passes.loops.variable_search import LoopBoundary, VariableSearch

log = logging.getLogger(__name__)

_MAX_INLINED_CALLS = 4


def lift_layer(layer: DiscoveredLayer, key: tuple[Any, ...], grad: bool) -> LiftedMethod:
    """Return the lifted method, or raise DeclineError. One made with `grad` usually also supports no-grad calls."""
    search_errors: list[DeclineError] = []
    method_errors: list[DeclineError] = []
    try:
        with (
            torch.inference_mode(False),
            use_default_device(torch.device("cpu")),
            torch_compat.disable_autocast(),
            monitor_calls(),  # each new subscription would instrument all running code again
        ):
            workloads, methods, codes = _locate_loop(layer, grad)
            for method in methods:
                try:
                    return _MethodLifter(layer, method, workloads, codes, grad, search_errors).lift_method(key)
                except DeclineError as error:
                    method_errors.append(error)
        late_errors = (error for error in search_errors if error.stage >= Stage.INDEX_DATAFLOW)
        furthest = get_furthest_error(late_errors, default=method_errors[0])
    except DeclineError as error:
        furthest = error
    except Exception as error:
        log.debug("lifting failed", exc_info=True)
        furthest = DeclineError(f"the layer could not be analyzed ({type(error).__name__}: {error})")
    source = furthest.source or (furthest.node and furthest.node.meta.get("line")) or layer.source
    raise DeclineError(furthest.reason, source=source)


def _locate_loop(
    layer: DiscoveredLayer, grad: bool
) -> tuple[list[Workload | None], list[MethodRef], set[types.CodeType]]:
    """Return the workloads for the first trace, the methods that contain the loop, and the user code that ran."""
    length = max(layer.num_experts // 2 + 1, 5)
    workloads = [
        Workload(2, length, "round_robin"),
        Workload(1, 2 * length, "round_robin"),
        Workload(2, 8 * length, "round_robin"),
        None,
    ]
    reason = "its experts are chosen inside the loop, or the loop is not inside one call of a module's method"
    for index, workload in enumerate(workloads):
        locator = LoopLocator(layer, workload, grad)
        try:
            locator.call_layer()
        except Exception as error:
            log.debug("a dry run failed", exc_info=True)
            reason = f"the layer fails in a dry run ({type(error).__name__}: {error})"
            continue
        if locator.has_host_read and (methods := locator.get_loop_methods()):
            return workloads[index:], methods, locator.codes
    raise DeclineError(reason)


class _MethodLifter:
    def __init__(
        self,
        layer: DiscoveredLayer,
        method: MethodRef,
        workloads: list[Workload | None],
        codes: set[types.CodeType],
        grad: bool,
        errors: list[DeclineError],
    ) -> None:
        self._instrumented_codes = codes - {method.function.__code__}
        self.layer, self.method, self.workloads, self.grad, self.errors = layer, method, workloads, grad, errors
        self.source = MethodSource(method.function)
        self.owner = layer.module.get_submodule(method.path)

    def lift_method(self, key: tuple[Any, ...]) -> LiftedMethod:
        for _ in range(_MAX_INLINED_CALLS + 1):
            self._instrumented_method = self.source.build_function(instrument_statements(insert_marks(self.source)))
            self._graphs: dict[Hashable, TraceGraph | TraceFailure] = {}  # the boundaries share their traces
            first = self._get_first_graph()
            search = VariableSearch(MethodSlicer(self.source, first), first)
            has_boundary = False
            try:
                for boundary in search.find_boundaries():
                    has_boundary = True
                    try:
                        return self._verify_and_build(search, boundary, key)
                    except DeclineError as error:
                        if error.stage > Stage.BOUNDARY:  # the boundary has passed the earlier stages once
                            error.stage = max(error.stage, Stage.EDGE_CASES)
                        search.errors.append(error)
            except DeclineError as error:
                search.record_error(error, Stage.ROUTER_DATAFLOW)
            self.errors += search.errors
            if not self._inline_call(search, has_boundary):
                break
        default = DeclineError("the experts' results are not summed into one row for each token")
        raise get_furthest_error(search.errors, default)

    def _get_first_graph(self) -> TraceGraph:
        """Return the graph of a trace in which every expert runs."""
        for workload in self.workloads:
            graph = self._get_graph(workload)
            if not isinstance(graph, TraceFailure) and self._count_experts(graph) >= self.layer.num_experts:
                return graph
        raise DeclineError(f"not all of its {self.layer.num_experts} experts are two matmuls, or could be made to run")

    def _count_experts(self, graph: TraceGraph) -> int:
        def get_expert_key(node: Any) -> Hashable:
            if not node.all_input_nodes:
                return node
            index = [
                get_fake_value(operand).tolist()
                for operand in node.all_input_nodes[1:]
                if not get_fake_value(operand).is_floating_point()
            ]
            return get_expert_key(node.all_input_nodes[0]), str(index or node.args[1:])

        return len({get_expert_key(mlp.down.weight) for mlp in graph.mlps})

    def _inline_call(self, search: VariableSearch, has_boundary: bool) -> bool:
        """Inline the call that contains the router's selection, unless `has_boundary`, or else that of the experts."""
        graph, statements = search.graph, list(assign_step_ids(self.source))
        selections = [
            node for node in reversed(graph.nodes) if get_selection_scores(node) and node not in graph.expert_nodes
        ]
        return any(
            self.source.inline_call(statements[node.meta["step"]], self.owner)
            for node in (*(() if has_boundary else selections), graph.mlps[0].down.node)
            if node.meta["step"] >= 0
        )

    def _install_method(self, run: LayerRun, function: Any) -> None:
        run.install_method(self.method, self._redecorate(function))

    def _redecorate(self, function: Any) -> Any:
        original = getattr(type(self.owner), self.method.name)
        if (method := substitute_function(original, self.method.function, function)) is original:
            raise DeclineError(f"`{self.method.name}` has a decorator that cannot be rebuilt")
        return method

    def _get_graph(
        self, workload: Workload | None, overrides: Sequence[TensorOverride] = ()
    ) -> TraceGraph | TraceFailure:
        if (key := (workload, *overrides)) not in self._graphs:
            self._graphs[key] = self._run_trace(workload, overrides)
        return self._graphs[key]

    def _run_trace(self, workload: Workload | None, overrides: Sequence[TensorOverride]) -> TraceGraph | TraceFailure:
        inlined_functions = [function for _, function in self.source.inlined]
        trace = LayerTrace(
            self.layer, workload, self.grad, self.method, self._instrumented_codes, inlined_functions, overrides
        )
        self._install_method(trace, self._instrumented_method)
        try:
            trace.call_layer()
        except Exception as error:
            log.debug("a dry run failed", exc_info=True)
            last: Any = error.__traceback__
            while last.tb_next is not None:
                last = last.tb_next
            is_raise = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
            step = next((step for step in reversed(trace.snapshots) if step != AFTER), AFTER)
            return TraceFailure(type(error).__name__, step, is_raise and is_user_namespace(last.tb_frame.f_globals))
        if not trace.monitor.uninstrumented_codes <= self._instrumented_codes:
            self._instrumented_codes |= trace.monitor.uninstrumented_codes
            return self._run_trace(workload, overrides)
        if trace.has_repeated_step:
            raise DeclineError(f"`{self.method.name}` runs more than once in a call of the layer")
        return TraceGraph(trace)

    def _verify_and_build(self, search: VariableSearch, boundary: LoopBoundary, key: tuple[Any, ...]) -> LiftedMethod:
        verifier = CoverageVerifier(search, boundary, self._get_graph)
        rewriter, graphs = MethodRewriter(search, boundary, self.method), verifier.graphs
        rewriter.preconditions = verifier.verify_coverage(rewriter.counters)
        rewriter.max_token_count = verifier.max_token_count
        rewriter.check_effects(graphs)
        self._verify_effects(rewriter, graphs)

        weights = {
            path: search.trace.fake_module.originals[full_path]
            for path, full_path in zip(rewriter.paths, boundary.paths, strict=True)
        }
        for path, weight in weights.items():
            if not is_readable(weight, sharded=True):
                raise DeclineError(f"`{path}` is a {type(weight).__name__}, not a plain tensor")
        if torch_compat.has_global_hooks():
            raise DeclineError("a hook is registered for all modules, which the fused layer would not call")
        guards = rewriter.build_guards(graphs)
        method = self._redecorate(rewriter.build_method(graphs, guards))
        layouts = {
            path: (weights[path].shape, weights[path].stride(), search.trace.fake_module.tensors[full_path].dtype)
            for path, full_path in zip(rewriter.paths, boundary.paths, strict=True)
        }
        none_arguments = frozenset(name for name, item in search.trace.snapshots[ENTRY].values.items() if item is None)
        return LiftedMethod(
            key, self.owner.training, self.method.path, self.method.name, method, guards, layouts, none_arguments
        )

    def _verify_effects(self, rewriter: MethodRewriter, graphs: Sequence[TraceGraph]) -> None:
        """Check that, given the loop's y, the new method has the old one's results and state in two calls."""
        steps, y = rewriter.steps, rewriter.boundary.y
        workloads = [graph.trace.workload for graph in graphs]
        workload = next((workload for workload in workloads if workload.routing == "random"), workloads[0])
        old_run, new_run = LayerRun(self.layer, workload, self.grad), LayerRun(self.layer, workload, self.grad)
        ys: list[Tensor] = []
        is_in_loop = False

        def on_step(step: int, values: dict[str, Any]) -> None:
            nonlocal is_in_loop
            if is_in_loop and steps.positions.get(step) != y.position:
                ys.append(values[y.name].clone())
            is_in_loop = steps.positions.get(step) == y.position

        old_run.on_step = on_step
        self._install_method(old_run, self.source.build_function(insert_marks(self.source)))
        self._install_method(new_run, rewriter.build_method(graphs, None, lambda *_: ys.pop(0)))
        old_run.call_layer(2)
        expected, actual = self._run_and_get_state(LayerRun(self.layer, workload, self.grad)), None
        with contextlib.suppress(Exception):
            actual = self._run_and_get_state(new_run)
        if ys or not is_same_state(actual, expected):
            raise DeclineError("the loop does more than compute the layer's output")

    def _run_and_get_state(self, run: LayerRun) -> tuple[Any, ...]:
        results = run.call_layer(2)
        vars(run.fake_module.module.get_submodule(self.method.path)).pop(self.method.name, None)
        return results, run.fake_module.module
