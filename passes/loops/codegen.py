"""Generates the method in which the fused operator replaces the loop, and the guards for using it."""

from __future__ import annotations

import ast
import itertools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from moe_compile import torch_compat
from moe_compile.description import ExpertsSpec
from moe_compile.ops import loop_runtime
from moe_compile.passes.analysis.dataflow_check import get_compute_dtype
from moe_compile.passes.analysis.op_table import get_data_sources
from moe_compile.passes.analysis.weight_layout import get_memory_order
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.fx_utils import get_fake_value, get_shape
from moe_compile.passes.loops import method_patching, routing_trace
from moe_compile.passes.loops.ast_utils import edit_statements, find_names, parse_statements
from moe_compile.passes.loops.edge_cases import get_top_k
from moe_compile.passes.loops.guards import ReadGuards, build_guards, compile_function, format_attribute
from moe_compile.passes.loops.layer_discovery import join_path
from moe_compile.passes.loops.layer_tracer import ENTRY, LayerTrace, MethodRef
from moe_compile.passes.loops.load_counters import find_load_counters
from moe_compile.passes.loops.monitor import StepRecord
from moe_compile.passes.loops.program_slicing import VariableRef, assign_step_ids
from moe_compile.passes.loops.read_tracking import GuardKind, Reads
from moe_compile.passes.loops.routing_trace import Precondition
from moe_compile.passes.loops.signature import InputSignature
from moe_compile.passes.loops.skipped_experts import record_unused_experts
from moe_compile.passes.loops.trace_analysis import TraceGraph
from moe_compile.passes.loops.variable_search import LoopBoundary, VariableSearch

_SIGNATURE_REASON = "the type, dtype, shape, strides or value of an input of its loop differs from the verified one"
_ALIASING_REASON = "its loop writes to a tensor that shares memory with another of the loop's inputs"
_INTERCEPTED_REASON = "a torch function mode or a tensor subclass may override the operators of its loop"
_IDS_REASON = (
    "its loop matches the fused layer only for distinct, in-range expert ids, and they do not come directly from a "
    "top-k: accumulate with `index_add_`, or compute the top-k just before the loop"
)


class MethodRewriter:
    def __init__(self, search: VariableSearch, boundary: LoopBoundary, method: MethodRef) -> None:
        """Raise DeclineError if the loop cannot be removed."""
        self.search, self.boundary, self.method, self.steps = search, boundary, method, search.steps
        self.source, trace, steps = search.steps.source, search.trace, search.steps
        self.owner = trace.layer.module.get_submodule(method.path)
        self.paths = [self._get_relative_path(path) for path in boundary.paths]
        self.start = max(variable.position for variable in (boundary.x, *self._get_routing_variables().values()))
        expert_positions = {
            steps.get_position(node)
            for node in boundary.subgraph & search.graph.expert_nodes
            if "is_recomputed" not in node.meta
        }
        required: set[Any] = expert_positions - {None} | {boundary.y.position}
        self._required, y = required, search.get_node(search.graph, boundary.y, True)
        self.in_place = self._is_in_place(trace)
        if not self.in_place:
            self._check_output_is_local(y)
        if y.meta["grad"] != search.is_grad_enabled(boundary.y.position):
            raise DeclineError("part of the layer runs in another grad mode", y)
        if not required <= boundary.verified_steps or min(required) < self.start:
            raise DeclineError("the experts run before the routing is known", y)
        self.counters = list(find_load_counters(search, boundary, required))
        self.removed = self._find_removable_steps([trace])
        self.preconditions = Precondition(0)
        self.max_token_count: int | None = None  # if no longer input could be verified

    def _check_output_is_local(self, node: Node | None = None) -> None:
        if self.steps.get_root(self.search.trace, self.boundary.y, after=True).step not in self.steps.positions:
            raise DeclineError("the loop writes to a tensor that outlives the call", node)

    def _is_in_place(self, trace: LayerTrace) -> bool:
        """Return True if y is one tensor before and after its step, and no step of the experts creates it."""
        position, name = self.boundary.y
        y = self.steps.get_value(trace, self.boundary.y, after=True)
        creation_position = self.steps.positions.get(trace.op_recorder.get_entry(y).step)
        before = self.steps.get_state_before(trace, position)
        return before is not None and before.values.get(name) is y and creation_position not in self._required

    def _find_removable_steps(self, traces: Sequence[LayerTrace]) -> set[int]:
        boundary = self.boundary
        reads = {boundary.y.position: find_names(boundary.capacity) if boundary.capacity else set()}
        for variable in boundary.variables.values():
            reads.setdefault(variable.position, set()).add(variable.name)
        return self.steps.find_removable_steps(
            traces, boundary.verified_steps, self.start, self._required, boundary.y, self.in_place, reads, self.counters
        )

    def _get_values(self, graphs: Sequence[TraceGraph], variable: VariableRef) -> list[Any]:
        return [self.steps.get_value(graph.trace, variable) for graph in graphs]

    def _get_relative_path(self, path: str) -> str:
        if path == "?" or not f"{path}.".startswith(join_path(self.method.path, "_")[:-1]):
            raise DeclineError("the loop uses a module or a weight that lies outside its own module")
        return path.removeprefix(self.method.path).lstrip(".")

    def _get_routing_variables(self) -> dict[str, VariableRef]:
        """Return the routing variables on whose computation the verification may depend."""
        keys = ("ids", "weights") if self.boundary.depends_on_weights else ("ids",)
        return {key: self.boundary.variables[key] for key in keys}

    def _get_records(self, graphs: Sequence[TraceGraph], positions: set[int]) -> list[StepRecord]:
        steps = self.steps.get_step_ids(positions)
        return [record for graph in graphs for record in graph.trace.get_records(steps).values()]

    def build_guards(self, graphs: Sequence[TraceGraph]) -> ReadGuards:
        """Return the guards that everything which the verified code read is unchanged."""
        records, grad = self._get_records(graphs, self.boundary.verified_steps), self.search.trace.grad
        requires_grad_mode = not grad or any(record.reads_grad_mode for record in records)
        paths = [*self.paths, *(self._get_relative_path(counter.key[1:]) for counter in self.counters)]
        return build_guards(self.owner, _merge_reads(records), paths, grad if requires_grad_mode else None)

    def check_effects(self, graphs: Sequence[TraceGraph]) -> None:
        """Retain the steps that had a side effect in any trace. Raise DeclineError if the loop is among them."""
        traces = [graph.trace for graph in graphs]
        if self.in_place and not all(map(self._is_in_place, traces)):
            self._check_output_is_local()
            self.in_place = False
        self.removed = self._find_removable_steps(traces)
        read_keys = {path.key for record in self._get_records(graphs, self.removed) for path, _, _ in record.reads}
        unchecked = set(range(min(self.removed), max(self.removed))) - self.removed
        for trace in traces:
            for step_id, entry in trace.op_recorder.writes:
                path = trace.fake_module.get_weight_path(entry.tensor)
                if self.steps.positions.get(step_id) in unchecked and path in self.boundary.paths:
                    raise DeclineError(f"the loop reads `{path}`, which the layer changes during a call")
        for record in self._get_records(graphs, unchecked):
            if keys := sorted(record.written_keys & read_keys):
                raise DeclineError(
                    f"the loop reads `{keys[0]}`, which the layer changes during a call", source=record.writes[0].source
                )

    def _describe_experts(self, graphs: Sequence[TraceGraph]) -> ExpertsSpec:
        """Return the description. Raise DeclineError unless the same parameters get a gradient as in the loop."""
        runs = []
        for graph in graphs:
            trace, boundary = graph.trace, self.boundary
            inputs = [self.steps.get_value(trace, variable) for variable in boundary.variables.values()]
            dependencies = trace.dependencies.get_paths(self.steps.get_value(trace, boundary.y, after=True))
            if trace.grad and (
                extra_paths := dependencies.difference(boundary.paths, *map(trace.dependencies.get_paths, inputs))
            ):
                raise DeclineError(f"the loop gives a gradient to `{min(extra_paths)}`, which no expert uses")
            applied = {graph.paths[node] for mlp in graph.mlps for node in get_data_sources(mlp.down.weight)}
            runs.append((applied, dependencies))
        return record_unused_experts(self.boundary.extracted.experts, self.boundary.paths, runs, self.search.trace.grad)

    def _build_signature(self, graphs: Sequence[TraceGraph]) -> tuple[list[VariableRef], Callable[..., bool]]:
        """Return the variables that the verified steps read, and `check(x, *their values)`."""
        search, boundary, steps = self.search, self.boundary, self.steps
        reads_device = any(record.reads_device for record in self._get_records(graphs, boundary.verified_steps))
        tokens = self._get_values(graphs, boundary.x)
        output_shape = None if self.in_place else get_shape(search.get_node(search.graph, boundary.y, True))
        signature = InputSignature(
            tokens, self._get_autocast_dtype(), reads_device, output_shape, self._get_output_order(graphs)
        )
        if self.max_token_count is not None:
            signature.add_condition(f"v0.numel() <= {self.max_token_count} * v0.shape[-1]")
        if tensor_arguments := sorted(boundary.arguments & search.trace.snapshots[ENTRY].nodes.keys()):
            raise DeclineError(f"the loop depends on the argument `{tensor_arguments[0]}`")  # the caller may be lifted
        variables: dict[tuple[str, int], VariableRef] = {}
        for position in sorted(boundary.verified_steps):
            position_checked = min(position, *self.removed)
            snapshots = [steps.get_state_before(graph.trace, position_checked) for graph in graphs]
            for name in sorted(steps.steps[position].get_names() & self.source.variables):
                if not all(snapshot and name in snapshot.values for snapshot in snapshots):
                    continue
                values = [snapshot.values[name] for snapshot in snapshots]  # type: ignore[union-attr]
                if (name, id(values[0])) in variables:
                    continue
                if signature.add_parameter(values):
                    variables[name, id(values[0])] = VariableRef(position_checked, name)
                elif name in boundary.arguments and values[0] is search.trace.snapshots[ENTRY].values[name]:
                    raise DeclineError(f"the loop depends on the argument `{name}`")
        return list(variables.values()), signature.compile("matches", signature.parameters)

    def _find_disjoint_pairs(
        self, graphs: Sequence[TraceGraph], variables: Sequence[VariableRef]
    ) -> list[tuple[int, int]]:
        """Return the index pairs of tensor `variables` that never shared a storage, if the loop writes the first."""
        step_ids, values = self.steps.get_step_ids(self.removed), [self._get_values(graphs, item) for item in variables]
        recorders = [graph.trace.op_recorder for graph in graphs]
        roots = {entry for recorder in recorders for step_id, entry in recorder.writes if step_id in step_ids}
        storages = [set(map(torch_compat.get_storage_key, tensors)) for tensors in values]
        written_indices = [
            index
            for index, tensors in enumerate(values)
            if any(recorder.find_root(tensor) in roots for recorder, tensor in zip(recorders, tensors, strict=True))
        ]
        pairs = itertools.product(written_indices, range(len(variables)))
        return [(first, second) for first, second in pairs if storages[first].isdisjoint(storages[second])]

    def _add_trace_checks(
        self,
        graphs: Sequence[TraceGraph],
        variables: Sequence[VariableRef],
        added: dict[int, list[str]],
        cells: dict[str, Any],
    ) -> dict[str, str]:
        """Return the tests of Dynamo's graph by their failure reasons, and extend `added` and `cells` for them."""
        boundary, owner = self.boundary, self.source.owner
        cells["_moe_is_unintercepted"] = routing_trace.is_unintercepted
        tensors = {
            f"_moe_input_{index}": variable
            for index, variable in enumerate(variables)
            if isinstance(self._get_values(graphs, variable)[0], Tensor)
        }
        tests = {_INTERCEPTED_REASON: f"_moe_is_unintercepted({owner}, {', '.join(('_moe_x', *tensors))})"}
        if pairs := self._find_disjoint_pairs(graphs, list(tensors.values())):
            cells["_moe_are_disjoint"] = routing_trace.create_disjointness_check(pairs)
            tests[_ALIASING_REASON] = f"_moe_are_disjoint({owner}, {', '.join(tensors)})"
        if self.preconditions:
            num_experts, top_k = boundary.extracted.experts.num_experts, get_top_k(self.search, boundary)
            cells["_moe_check_ids"] = routing_trace.create_ids_check(
                self.preconditions, boundary.routing_format, num_experts, top_k
            )
            tests[_IDS_REASON] = f"_moe_check_ids({owner}, _moe_ids)"
            # A graph break hides the top-k from the later graph, so the proof also runs where the ids are bound.
            position = self.steps.find_earliest_position(self.search.trace, boundary.ids)
            if position < boundary.ids.position:
                cells["_moe_has_crossed"] = routing_trace.has_crossed_graph_break
                added.setdefault(position, []).append(f"_moe_is_proved = _moe_check_ids({owner}, {boundary.ids.name})")
                tests[_IDS_REASON] += f" or (_moe_is_proved and _moe_has_crossed({owner}, _moe_ids))"
        return tests

    def _find_unbound_names(self, variables: Iterable[VariableRef]) -> set[str]:
        """Return the names of the `variables` that only a conditional statement binds."""
        return {
            name
            for position, name in variables
            if name not in self.source.arguments
            and not any(name in step.get_assigned_names() for step in self.steps.steps[:position])
        }

    def build_method(
        self,
        graphs: Sequence[TraceGraph],
        guards: ReadGuards | None,
        layer: Callable[..., Tensor] = loop_runtime.run_layer,
    ) -> types.FunctionType:
        """Return the rewritten method. For a fake module, `guards` is None and `layer` replaces the operator."""
        boundary, search, source = self.boundary, self.search, self.source
        y, experts = search.get_node(search.graph, boundary.y, True), self._describe_experts(graphs)
        dtype = get_compute_dtype([mlp for graph in graphs for mlp in graph.mlps])
        if len({self.steps.get_value(graph.trace, boundary.y, after=True).dtype for graph in graphs if graph.mlps}) > 1:
            raise DeclineError("the dtype of the layer's output depends on sizes or on the routing", y)
        # The loop's float16 terms may have a sum that is finite only in the dtype of y, or only once it is scaled.
        upcasts_sum = dtype == torch.float16 and (
            get_fake_value(y).dtype != dtype or abs(boundary.routing_format.scale) < 1
        )
        if upcasts_sum and experts.score_first and get_top_k(search, boundary) > 1:
            raise DeclineError("the sum of the experts' float16 results could overflow where the loop's does not", y)
        constants = tuple(boundary.routing_format), (experts.num_experts, experts.in_features), experts.encode(), dtype
        guarded_variables, matches_signature = self._build_signature(graphs)
        cells: dict[str, Any] = {
            "_moe_layer": layer,
            "_moe_matches_signature": matches_signature,
            "_moe_update_counter": loop_runtime.update_load_counter,
            "_moe_report_mismatch": method_patching.report_input_mismatch,
            "_moe_constants": (*constants, upcasts_sum and not experts.score_first),
            "_moe_params": self._create_params_getter(),
            "_moe_dtype": get_fake_value(y).dtype,
        }
        inputs = [
            f"_moe_{key}" if key in boundary.variables else "None"
            for key in ("x", "ids", "weights", "valid_mask", "base")
        ]
        limit = ast.unparse(boundary.capacity) if boundary.capacity else "None"
        call = f"_moe_layer(*_moe_constants, _moe_params({source.owner}), {', '.join(inputs)}, {limit})"
        added: dict[int, list[str]] = {}
        for key, (position, name) in boundary.variables.items():
            condition = "if _moe_ok: " if position > min(self.removed) else ""
            added.setdefault(position, []).append(f"{condition}_moe_{key} = _moe_copy({name})")
        cells["_moe_copy"] = _copy_tensor
        for index, (position, name) in enumerate(guarded_variables):
            added.setdefault(position, []).append(f"_moe_input_{index} = {name}")
        arguments = "".join(f", _moe_input_{index}" for index in range(len(guarded_variables)))
        tests = {_SIGNATURE_REASON: f"_moe_matches_signature(_moe_x{arguments})"}
        if guards is not None:
            cells["_moe_check_guards"] = torch_compat.evaluate_at_trace_time(guards.check_in_trace)
            tests[method_patching.STALE_REASON] = f"_moe_check_guards({source.owner})"
            tests |= self._add_trace_checks(graphs, guarded_variables, added, cells)
        head_lines = ["_moe_ok = False"]
        if any(
            isinstance(step.statement, ast.With) and min(self.removed) < (step.end or 0) <= boundary.y.position
            for step in self.steps.steps
        ):
            # The signature sees only the autocast state inside that block.
            device_type, autocast = get_fake_value(y).device.type, search.trace.snapshots[ENTRY].autocast
            cells |= {"_moe_get_autocast": loop_runtime.get_autocast_dtype, "_moe_autocast": autocast}
            head_lines.append(f"_moe_is_same_autocast = _moe_get_autocast({device_type!r}) == _moe_autocast")
            tests[_SIGNATURE_REASON] += " and _moe_is_same_autocast"
        added.setdefault(min(self.removed), []).append("_moe_ok = True")
        added[min(self.removed)].extend(
            f"if _moe_ok and not ({test}): _moe_ok = _moe_report_mismatch({source.owner}, _moe_x, {reason!r})"
            for reason, test in tests.items()
        )
        for counter in self.counters:
            counter_source, accumulates = (
                format_attribute(self._get_relative_path(counter.key[1:]), source.owner),
                counter.is_accumulating(search, boundary, graphs),
            )
            added.setdefault(counter.position, []).append(
                f"if _moe_ok: _moe_update_counter({counter_source}, _moe_ids, {accumulates})"
            )
        if self.in_place:
            result = f"{boundary.y.name}.copy_({call}.reshape({boundary.y.name}.shape))"
        else:
            size, shape_variable = self._format_output_shape(graphs, [boundary.x, *guarded_variables])
            result = f"{boundary.y.name} = {call}.to(_moe_dtype).reshape({size})"
            if (order := self._get_output_order(graphs)) != sorted(order):
                result += f".permute({order}).contiguous().permute({sorted(order, key=order.__getitem__)})"
            if shape_variable:
                added.setdefault(shape_variable.position, []).append(f"_moe_shape_source = {shape_variable.name}")
        # The signature rejects the Ellipsis that stands for an unbound variable.
        unbound_names = sorted(self._find_unbound_names([*boundary.variables.values(), *guarded_variables]))
        head_lines += [f"{name} = ..." for name in unbound_names]
        head = parse_statements("\n".join(head_lines), source.definition)
        return source.build_function([*head, *self._edit_body(graphs, added, result)], cells)

    def _edit_body(self, graphs: Sequence[TraceGraph], added: dict[int, list[str]], result: str) -> list[ast.stmt]:
        """Return the body with the `added` lines ahead of their positions, and with `result` in place of the loop."""
        positions = {step.statement: position for position, step in enumerate(self.steps.steps)}
        step_ids = assign_step_ids(self.source)

        def edit(old: ast.stmt, new: ast.stmt) -> list[ast.stmt]:
            position, (split_steps, original) = positions.get(old, -1), self.source.splits.get(old, ([], None))
            split_positions = [positions.get(split_step, -1) for split_step in split_steps]
            if original and self.removed.isdisjoint(split_positions) and added.keys().isdisjoint(split_positions[1:]):
                lines = parse_statements("\n".join(added.get(position, [])), old)
                return [*lines, original] if old is split_steps[0] else []
            if split_steps and old is not split_steps[-1]:
                # Splitting has moved it ahead of the statement's attribute reads.
                for record in (graph.trace.monitor.records.get(step_ids[old]) for graph in graphs):
                    reads = (node.attr for node in ast.walk(split_steps[-1]) if isinstance(node, ast.Attribute))
                    if record and not record.written_keys.isdisjoint({*reads, *find_names(split_steps[-1])}):
                        raise record.writes[0]
            if isinstance(new, ast.If) and position >= 0 and self.steps.steps[position].end is not None:
                other = new.orelse if self.steps.steps[position + 1].statement is old.body[0] else new.body  # type: ignore[attr-defined]
                other[:0] = parse_statements("_moe_ok = False", old)  # no trace has verified that branch
            if position in self.removed:
                branch: Any = parse_statements(
                    f"if _moe_ok: {result if position == self.boundary.y.position else 'pass'}", old
                )[0]
                branch.orelse, new = [new], branch
            return [*parse_statements("\n".join(added.get(position, [])), old), new]

        return edit_statements(self.source.body, edit)

    def _get_output_order(self, graphs: Sequence[TraceGraph]) -> list[int]:
        """Return the dimensions of y from the outermost in memory, in the trace where the fewest have size 1."""
        outputs = (self.steps.get_value(graph.trace, self.boundary.y, after=True) for graph in graphs)
        y = min(outputs, key=lambda output: output.shape.count(1))
        return get_memory_order(y)

    def _get_autocast_dtype(self) -> torch.dtype | None:
        return self.steps.get_state_before(self.search.trace, self.start).autocast  # type: ignore[union-attr]

    def _create_params_getter(self) -> Callable[[nn.Module], list[Tensor]]:
        def format_param(path: str, source: Any) -> str:
            expression, order = format_attribute(path), get_memory_order(get_fake_value(source))
            return expression if order == sorted(order) else f"{expression}.permute({order})"

        reads = ", ".join(map(format_param, self.paths, self.boundary.extracted.sources))
        return compile_function(f"def get_params(module): return [{reads}]", "get_params", {})

    def _format_output_shape(
        self, graphs: Sequence[TraceGraph], variables: Sequence[VariableRef]
    ) -> tuple[str, VariableRef | None]:
        """Return the expression of y's shape, and the one of the guarded `variables` whose leading sizes it needs."""
        search, boundary = self.search, self.boundary
        shapes = [get_shape(search.get_node(graph, boundary.y, True)) for graph in graphs]
        varying = [len(set(sizes)) > 1 for sizes in zip(*shapes, strict=False)]
        for variable in variables:
            leading_shapes = [
                item.shape[:-1] for item in self._get_values(graphs, variable) if isinstance(item, Tensor)
            ]
            if leading_shapes == [size[:-1] for size in shapes]:
                return f"*_moe_shape_source.shape[:-1], {shapes[0][-1]}", variable
        if sum(varying) != 1 or len(set(map(len, shapes))) > 1:
            raise DeclineError(
                "the shape of the layer's output cannot be inferred", search.get_node(search.graph, boundary.y, True)
            )
        return ", ".join("-1" if varies else str(size) for size, varies in zip(shapes[0], varying, strict=True)), None


def _copy_tensor(item: Any) -> Any:
    """Return `item` itself if it is not a tensor, which the signature check rejects later."""
    return item.clone() if isinstance(item, Tensor) else item


def _merge_reads(records: Iterable[StepRecord]) -> Reads:
    reads: Reads = {}
    for record in records:
        for key, expected in record.reads.items():
            if reads.setdefault(key, expected) != expected and key[1] is GuardKind.VALUE:
                raise DeclineError(f"the loop reads `{key[0].key}`, which the layer changes during a call")
    return reads
