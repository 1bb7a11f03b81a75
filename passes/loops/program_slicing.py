"""Program slicing of a method: the steps that lead to its loop, and those that the fused operator replaces."""

from __future__ import annotations

import ast
import builtins
import functools
import gc
import types
from collections.abc import (
    Collection,
    Hashable,
    Iterable,
    Iterator,
    MutableMapping,
    MutableSequence,
    MutableSet,
    Sequence,
)
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy
from torch import Tensor, nn
from torch.fx import Node

from moe_compile import torch_compat
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.fx_utils import find_ancestors, get_op_name
from moe_compile.passes.loops.ast_utils import (
    MethodSource,
    edit_statements,
    find_names,
    get_root_name,
    is_branchless,
    iterate_blocks,
    parse_statements,
)
from moe_compile.passes.loops.branch_analysis import is_pure
from moe_compile.passes.loops.isolation import PRIMITIVE_TYPES, is_user_module
from moe_compile.passes.loops.layer_tracer import AFTER, ENTRY, LayerTrace, StepSnapshot
from moe_compile.passes.loops.op_recorder import RANDOM_REASON, TensorEntry
from moe_compile.passes.loops.source_lookup import iterate_code_objects
from moe_compile.passes.loops.trace_analysis import TraceGraph
from moe_compile.python_compat import LazyGlobals

_CODE_ATTRIBUTES = {types.FunctionType: "__code__", types.GeneratorType: "gi_code"}
_MUTABLE_TYPES = (Tensor, numpy.ndarray, MutableSequence, MutableMapping, MutableSet, types.SimpleNamespace)
_get_names = functools.lru_cache(maxsize=1024)(find_names)


class VariableRef(NamedTuple):
    """A variable's value at the start of the step at `position`."""

    position: int
    name: str


def assign_step_ids(source: MethodSource) -> dict[ast.stmt, int]:
    return {
        step: step_id for step_id, step in enumerate(step for block in iterate_blocks(source.body) for step in block)
    }


def insert_marks(source: MethodSource) -> list[ast.stmt]:
    """Return a body that calls `_moe_mark` before each step."""
    step_ids, free_variables = assign_step_ids(source), {*source.function.__code__.co_freevars, *source.cells}

    def insert_mark(old: ast.stmt, new: ast.stmt) -> list[ast.stmt]:
        head = old.test if isinstance(old, ast.If) else old
        read_names = "".join(f"{name}, " for name in sorted(find_names(head) & free_variables))
        return [*parse_statements(f"_moe_mark({step_ids[old]}, locals(), lambda: ({read_names}))", old), new]

    guarded: Any = parse_statements(f"try: pass\nfinally: _moe_mark({AFTER}, locals())", source.definition)[0]
    callees = ", ".join(ast.unparse(callee) for callee, _ in source.inlined)
    guarded.body = parse_statements(f"_moe_mark({ENTRY}, locals())\n_moe_inlined({callees})", source.definition)
    guarded.body += edit_statements(source.body, insert_mark)
    return [guarded]


@dataclass(frozen=True)
class MethodStep:
    statement: ast.stmt
    code: tuple[ast.AST, ...]  # all of it, or only the head of an `if` or `with` whose body has steps of its own
    skipped: tuple[ast.stmt, ...] = ()  # the other branch of such an `if`, unless guards rule that out
    end: int | None = None  # of a head: the position after its body
    captured: frozenset[str] = frozenset()  # the variables that the closures which it uses read

    def get_names(self, context: type = ast.Load) -> set[str]:
        direct_names = set().union(*(_get_names(tree, context) for tree in self.code))
        return direct_names | self.captured if context is ast.Load else direct_names

    def get_assigned_names(self) -> set[str]:
        """Return the variables that it binds on every path."""
        statement = self.statement
        if isinstance(statement, ast.AnnAssign) and statement.value:
            return find_names(statement.target, ast.Store)
        targets = statement.targets if isinstance(statement, ast.Assign) else ()
        return set().union(*(find_names(target, ast.Store) for target in targets))

    def get_cell_names(self) -> set[str]:
        """Return the variables that are read by the closures which it creates or uses."""
        nodes = (node for tree in self.code for node in ast.walk(tree))
        closures = (node for node in nodes if isinstance(node, ast.Lambda | ast.FunctionDef | ast.GeneratorExp))
        return set(self.captured).union(*map(find_names, closures))

    def get_passed_names(self) -> set[str]:
        """Return the variables that it passes to a function other than a builtin or torch's, which may modify them."""
        calls = [node for tree in self.code for node in ast.walk(tree) if isinstance(node, ast.Call)]
        return {
            argument.id
            for call in calls
            if get_root_name(call.func) not in ("torch", "F") and not hasattr(builtins, ast.unparse(call.func))
            for argument in (*call.args, *(keyword.value for keyword in call.keywords))
            if isinstance(argument, ast.Name)
        }


class MethodSlicer:
    """A method's steps. An `if` statement is one step, unless a branch contains all the experts' matmuls."""

    def __init__(self, source: MethodSource, graph: TraceGraph) -> None:
        self.source, self._step_ids, self._monitor = source, assign_step_ids(source), graph.trace.monitor
        self._expert_step_ids = {
            node.meta["step"] for chain in graph.mlps for node in (chain.down.node, chain.ups[0].node)
        }
        self._host_read_step_ids = {step for step, _, _ in graph.trace.host_reads}
        self.steps: list[MethodStep] = []
        self.positions: dict[int, int] = {}  # by a statement's number
        self._collect_steps(source.body)
        for position, step in enumerate(self.steps):
            snapshots = filter(None, (self.get_state_before(graph.trace, position), graph.trace.snapshots.get(AFTER)))
            values = [snapshot.values.get(name) for snapshot in snapshots for name in step.get_names()]
            closures = [item for item in _walk_objects(values, graph.trace) if type(item) in _CODE_ATTRIBUTES]
            captured = {name for item in closures for name in getattr(item, _CODE_ATTRIBUTES[type(item)]).co_freevars}
            self.steps[position] = replace(step, captured=frozenset(captured & source.variables))

    def _get_nested_ids(self, body: list[ast.stmt]) -> set[int]:
        return {self._step_ids[statement] for block in iterate_blocks(body) for statement in block}

    def _collect_steps(self, body: list[ast.stmt]) -> None:
        for statement in body:
            position = len(self.steps)
            self.positions |= dict.fromkeys(self._get_nested_ids([statement]), position)
            self.steps.append(MethodStep(statement, (statement,)))
            if isinstance(statement, ast.With):
                self._collect_steps(statement.body)
                self.steps[position] = MethodStep(statement, tuple(statement.items), (), len(self.steps))
            elif isinstance(statement, ast.If) and self._step_ids[statement] not in self._host_read_step_ids:
                for taken, other in ((statement.body, statement.orelse), (statement.orelse, statement.body)):
                    if self._expert_step_ids <= self._get_nested_ids(taken):
                        self._collect_steps(taken)
                        skipped = () if self._is_guarded(statement) else (*other, ast.Pass())
                        self.steps[position] = MethodStep(statement, (statement.test,), skipped, len(self.steps))

    def _is_guarded(self, branch: ast.If) -> bool:
        """Return True if the test of `branch` reads only stored settings, so that guards determine its outcome."""
        names = find_names(branch.test) | {
            node.attr for node in ast.walk(branch.test) if isinstance(node, ast.Attribute)
        }
        calls_code = any(path.key == "__code__" for path, _, _ in self._monitor.records[self._step_ids[branch]].reads)
        is_stored = names.isdisjoint(self.source.variables | self._monitor.recorder.assigned_names)
        return is_pure(branch.test) and is_stored and not calls_code

    def get_position(self, node: Node) -> int | None:
        return self.positions.get(node.meta["step"])

    def get_step_ids(self, positions: Collection[int]) -> set[int]:
        return {step_id for step_id, position in self.positions.items() if position in positions}

    def get_step_id(self, position: int) -> int:
        return self._step_ids[self.steps[position].statement] if position < len(self.steps) else AFTER

    def get_state_before(self, trace: LayerTrace, position: int) -> StepSnapshot | None:
        return trace.snapshots.get(self.get_step_id(position))

    def get_state_after(self, trace: LayerTrace, position: int) -> StepSnapshot | None:
        if self.get_state_before(trace, position) is None:
            return None
        order = list(trace.snapshots)
        later = order[order.index(self.get_step_id(position)) :]
        return next(trace.snapshots[step_id] for step_id in later if self.positions.get(step_id) != position)

    def get_value(self, trace: LayerTrace, variable: VariableRef, after: bool = False) -> Any:
        """Return the value of `variable` before or `after` its step, which must have run."""
        snapshot: Any = (self.get_state_after if after else self.get_state_before)(trace, variable.position)
        return snapshot.values[variable.name]

    def get_root(self, trace: LayerTrace, variable: VariableRef, after: bool = False) -> TensorEntry:
        return trace.op_recorder.get_entry(self.get_value(trace, variable, after)).root

    def iterate_variables(self, trace: LayerTrace) -> Iterator[tuple[Node, VariableRef]]:
        for position in range(len(self.steps)):
            if snapshot := self.get_state_before(trace, position):
                yield from ((node, VariableRef(position, name)) for name, node in snapshot.nodes.items())

    def get_written_variables(self, trace: LayerTrace, position: int) -> set[str]:
        """Return the variables that the step at `position` assigns, or whose objects it may mutate."""
        step, before, after = (
            self.steps[position],
            self.get_state_before(trace, position),
            self.get_state_after(trace, position),
        )
        written_names: set[Any] = step.get_names(ast.Store)
        for node in (node for tree in step.code for node in ast.walk(tree)):
            if isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
                written_names.add(get_root_name(node))
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                written_names.add(get_root_name(node.value))
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", "").endswith("_"):
                written_names.add(get_root_name(node))
        if before and after and step.end is None:
            written_names |= {name for name, node in before.nodes.items() if after.nodes.get(name) is not node}
            written_names |= self._get_mutated_variables(trace, position).keys()
        return written_names & self.source.variables

    def _get_mutated_variables(self, trace: LayerTrace, position: int) -> dict[str, list[Any]]:
        """Return the objects and tensors that the step mutated, by each variable that reached them before the step."""
        step_ids, before = self.get_step_ids([position]), self.get_state_before(trace, position)
        mutated = {key for record in trace.get_records(step_ids).values() for key in record.mutated}
        roots = {entry for step_id, entry in trace.op_recorder.writes if step_id in step_ids}
        read_values = map(before.values.get, self.steps[position].get_names()) if before else ()
        mutated |= {id(item) for item in _walk_objects(read_values, trace) if isinstance(item, Iterator)}
        reached = {
            name: [
                item
                for item in _walk_objects([variable], trace)
                if id(item) in mutated or (isinstance(item, Tensor) and trace.op_recorder.find_root(item) in roots)
            ]
            for name, variable in (before.values.items() if before and (mutated or roots) else ())
        }
        return {name: items for name, items in reached.items() if items}

    def has_writes(self, trace: LayerTrace, position: int) -> bool:
        return any(record.writes for record in trace.get_records(self.get_step_ids([position])).values())

    def _get_callee_codes(self, trace: LayerTrace, positions: Collection[int]) -> list[types.CodeType]:
        """Return the code of the user's functions that the steps at `positions` called."""
        records = trace.get_records(self.get_step_ids(positions))
        return [
            expected.value
            for step_id in records.keys() - {ENTRY}
            for (path, _, _), expected in records[step_id].reads.items()
            if path.key == "__code__"
        ]

    def _has_single_path(self, trace: LayerTrace, position: int) -> bool:
        """Return True if the step has no branch and calls no user code, so that it acts as traced without guards."""
        return is_branchless(self.steps[position].statement) and not self._get_callee_codes(trace, [position])

    def _get_written_keys(self, trace: LayerTrace, positions: Collection[int]) -> set[str]:
        records = trace.get_records(self.get_step_ids(positions)).values()
        return {key for record in records for key in record.written_keys}

    def _writes_state_for(self, trace: LayerTrace, position: int, readers: Collection[int]) -> bool:
        """Return True if the step writes an attribute or a global whose name occurs in the code of `readers`."""
        if not (keys := self._get_written_keys(trace, [position])):
            return False
        codes = (code for callee in self._get_callee_codes(trace, readers) for code in iterate_code_objects(callee))
        names = [name for code in codes for name in (*code.co_names, *code.co_consts)]
        nodes = (node for reader in readers for tree in self.steps[reader].code for node in ast.walk(tree))
        names += [getattr(node, field, None) for node in nodes for field in ("attr", "id", "value")]
        return any(isinstance(name, str) and name in keys for name in names)

    def _can_reach(self, trace: LayerTrace, position: int, root: TensorEntry) -> bool:
        """Return True if a variable that the step reads reaches the memory of `root`."""
        snapshot = self.get_state_before(trace, position)
        return snapshot is not None and _reaches_root(
            map(snapshot.values.get, self.steps[position].get_names()), root, trace
        )

    def find_earliest_position(self, trace: LayerTrace, variable: VariableRef) -> int:
        """Return the first position from which no step ahead of `variable` can rebind it or write to its tensor."""
        position, name = variable
        state: Any = self.get_state_before(trace, position)
        root = self.get_root(trace, variable)
        keys = self._get_written_keys(trace, range(position))
        modules = trace.fake_module.module.modules() if keys else ()
        tables = [table for module in modules for table in (vars(module), vars(module)["_buffers"])]
        if _reaches_root((table.get(key) for table in tables for key in keys), root, trace):
            return position
        while position and (before := self.get_state_before(trace, position - 1)):
            is_rebound = name in self.steps[position - 1].get_names(ast.Store)
            may_write = self._can_reach(trace, position - 1, root) and not self._has_single_path(trace, position - 1)
            if is_rebound or may_write or before.nodes.get(name) is not state.nodes[name]:
                break
            position -= 1
        return position

    def compute_slice(
        self,
        trace: LayerTrace,
        subgraph: set[Node],
        variables: Collection[VariableRef],
        last: int,
        extra_positions: Collection[int],
    ) -> tuple[set[int], set[str]]:
        """Return the steps that affect `subgraph` or can reach its tensors, and the arguments that they depend on.

        The slice ends at `variables`. If it also reads one's tensor by another name, it includes the steps that make
        the two names aliases, since the operator reads only one. The same applies to a name for a tensor of the module.
        """
        computed = (node for node in subgraph if node.all_input_nodes and "is_recomputed" not in node.meta)
        sliced = {
            position for position in (*map(self.get_position, computed), *extra_positions) if position is not None
        }
        needed: set[str] = set()
        aliases: set[str] = set()  # the names by which the slice or the operator reads the tensors of `variables`
        used = subgraph | trace.op_recorder.elided
        states: list[Any] = [(self.get_state_before(trace, start), start, name) for start, name in variables]
        inputs = [(start, state.nodes[name]) for state, start, name in states]
        input_ids = {id(state.values[name]) for state, _, name in states}
        for position in range(last, -1, -1):
            step = self.steps[position]
            encloses = step.end is not None and not sliced.isdisjoint(range(position, step.end))
            snapshot = self.get_state_before(trace, position)
            passed = [snapshot.values.get(name) for name in step.get_passed_names() & needed] if snapshot else []
            if snapshot and _get_mutable_keys(snapshot, step.get_names(), trace) & _get_mutable_keys(
                snapshot, needed, trace
            ):
                sliced.add(position)
                if self.has_writes(trace, position):  # it may have stored the tensor in an attribute
                    sliced.update(range(position, last))
            if self._writes_state_for(trace, position, {later for later in sliced if later > position}):
                sliced.update(range(position, last))
            written = self.get_written_variables(trace, position)
            if after := written & aliases and self.get_state_after(trace, position):
                aliases -= {name for name in written if not _has_alias(after, name, needed | aliases, trace)}
            passes_mutable = not all(isinstance(item, (*PRIMITIVE_TYPES, Tensor, tuple)) for item in passed)
            if position in sliced or position == last or encloses or passes_mutable or written & (needed | aliases):
                sliced.add(position)
                needed -= step.get_assigned_names()
                aliases -= step.get_assigned_names()
                needed |= step.get_names()
            if snapshot:
                needed |= {name for start, name in variables if start == position}
                earlier_inputs = {node for start, node in inputs if start < position}
                input_nodes = {node for start, node in inputs if start >= position} - earlier_inputs
                for name in needed & snapshot.nodes.keys():
                    node = snapshot.nodes[name]
                    is_used = (
                        node in used or node in earlier_inputs or trace.fake_module.is_external(snapshot.values[name])
                    )
                    if node in input_nodes or not is_used:
                        needed.remove(name)
                        if node in input_nodes or id(snapshot.values[name]) in input_ids:
                            aliases.add(name)
        entry = trace.snapshots[ENTRY]
        # A factor of zero matters only for its gradient, which an input of the operator gives it too.
        factors = trace.op_recorder.elided & find_ancestors(node for _, node in inputs)
        factors = {node for node in factors - trace.op_recorder.parameters.keys() if get_op_name(node) != "full"}
        needed -= {name for name, node in entry.nodes.items() if node in factors}
        needed |= {name for name in aliases if _has_alias(entry, name, aliases, trace)}
        return sliced, needed & set(self.source.arguments[1:])

    def find_removable_steps(
        self,
        traces: Sequence[LayerTrace],
        verified: set[int],
        start: int,
        required: set[int],
        y: VariableRef,
        in_place: bool,
        reads: dict[int, set[str]],
        counters: Collection[tuple[int, str]],
    ) -> set[int]:
        """Return the `verified` steps from `start` on that are dead once generated code computes y.

        That code reads `reads` at each step. It also writes the `counters`: each is a position and the key of one of
        the trace's vectors.
        """
        # A closure that may have been stored can read its variables at any later time.
        escaping_cells = [
            (position, names)
            for position, step in enumerate(self.steps[: y.position])
            if (names := step.get_cell_names() - {y.name})
            and (position not in verified or any(self.has_writes(trace, position) for trace in traces))
        ]
        live: set[str] = set()
        removed: set[int] = set()
        for position in range(len(self.steps) - 1, -1, -1):
            step = self.steps[position]
            if position == y.position:
                live = live | {y.name} if in_place else live - {y.name}
            if position in verified and position >= start and step.end is None:
                bound: set[str] = set()
                for trace in traces:
                    outputs = self._get_output_names(trace, position, y) if in_place and position in required else set()
                    bound |= self.get_written_variables(trace, position) - outputs
                reasons = (
                    self.find_side_effect(trace, position, y, counters)
                    or self._find_escaping_write(trace, position, verified, y if in_place else None)
                    for trace in traces
                )
                reason = next(filter(None, reasons), None)
                cells = (names for creation_position, names in escaping_cells if creation_position < position)
                if reason is None and (used := sorted(bound & live.union(*cells))):
                    reason = f"`{used[0]}`, which the loop sets, is used outside it".replace("`_moe_", "`")
                if reason is None:
                    removed.add(position)
                    live |= reads.get(position, set())
                    continue
                if position in required:
                    raise DeclineError(reason, source=self.source.get_location(step.statement))
            live -= step.get_assigned_names()
            live |= step.get_names() | reads.get(position, set())
            if step.skipped:
                later = (later.statement for later in self.steps[step.end :])
                live = live.union(*map(find_names, (*step.skipped, *later)))
        return removed

    def _get_output_names(self, trace: LayerTrace, position: int, y: VariableRef) -> set[str]:
        """Return the variables after the step at `position` that contain no other elements than those of y."""
        after, output = self.get_state_after(trace, position), self.get_value(trace, y, after=True)
        root = self.get_root(trace, y, after=True)
        is_whole = root.tensor.numel() == output.numel()
        return {
            name
            for name, item in (after.values.items() if after else ())
            if item is output or (is_whole and _reaches_root([item], root, trace) and isinstance(item, Tensor))
        } - (self.steps[position].get_names(ast.Store) - {y.name})

    def find_side_effect(
        self, trace: LayerTrace, position: int, y: VariableRef, counters: Collection[tuple[int, str]]
    ) -> str | None:
        """Describe a side effect of the step in `trace`, other than assigning variables, y and `counters`."""
        vectors = [trace.vectors[key] for counter_position, key in counters if counter_position == position]
        if any(isinstance(node, ast.Return) for node in _walk_scope(self.steps[position].statement)):
            return "the loop returns early"
        for record in trace.get_records(self.get_step_ids([position])).values():
            if record.writes:
                return record.writes[0].reason
        output_root = self.get_root(trace, y, after=True)
        for step_id, entry in trace.op_recorder.writes:
            outlives = entry is not output_root and entry.step not in self.positions
            if (
                outlives
                and self.positions.get(step_id) == position
                and not any(entry.tensor is vector for vector in vectors)
            ):
                return "the loop writes to a tensor that outlives the call"
        if not trace.random_steps.isdisjoint(self.get_step_ids([position])):
            return RANDOM_REASON
        for variable, items in self._get_mutated_variables(trace, position).items():
            if all(isinstance(item, Tensor) and trace.op_recorder.find_root(item) is output_root for item in items):
                continue
            entry_values = trace.snapshots[ENTRY].values.values()
            is_argument = not {id(item) for item in items}.isdisjoint(map(id, _walk_objects(entry_values, trace)))
            uses = [
                earlier
                for earlier, step in enumerate(self.steps[:position])
                if variable in step.get_names() | step.get_names(ast.Store)
            ]
            if is_argument or any(self.has_writes(trace, earlier) for earlier in uses):
                return f"the loop writes to `{variable}`, which outlives the call"
        return None

    def _find_escaping_write(
        self, trace: LayerTrace, position: int, verified: set[int], in_place_output: VariableRef | None
    ) -> str | None:
        """Describe a write of the step to a tensor that a step outside `verified` could have stored."""
        roots = {entry for step_id, entry in trace.op_recorder.writes if self.positions.get(step_id) == position}
        for root in roots - {in_place_output and self.get_root(trace, in_place_output, after=True)}:
            creation_position = self.positions.get(root.step, position)
            for earlier in set(range(creation_position, position)) - verified:
                can_reach = earlier == creation_position or self._can_reach(trace, earlier, root)
                if can_reach and (self.has_writes(trace, earlier) or not self._has_single_path(trace, earlier)):
                    return "the loop writes to a tensor that earlier code may have stored"
        return None


def _walk_objects(values: Iterable[Any], trace: LayerTrace) -> Iterator[Any]:
    """Yield `values` and all that they reference, except through modules, classes, tensors and globals."""
    pending, seen = list(values), set()
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, (*PRIMITIVE_TYPES, nn.Module, type, types.ModuleType, LazyGlobals)):
            continue
        seen.add(id(item))
        yield item
        if isinstance(item, types.FunctionType):
            pending += [item.__closure__, item.__defaults__]
        elif isinstance(item, numpy.ndarray):
            pending.append(item.base)
        elif not isinstance(item, Tensor | types.GeneratorType) and (
            isinstance(item, list | tuple | dict) or not trace.fake_module.is_external(item)
        ):
            pending += gc.get_referents(item)


def _reaches_root(values: Iterable[Any], root: TensorEntry, trace: LayerTrace) -> bool:
    items = _walk_objects(values, trace)
    return any(isinstance(item, Tensor) and trace.op_recorder.find_root(item) is root for item in items)


def _has_alias(snapshot: StepSnapshot, name: str, variables: set[str], trace: LayerTrace) -> bool:
    """Return True if another of `variables` reaches the tensor of `name`, or has the same node."""
    others = variables - {name}
    return name in snapshot.nodes and (
        snapshot.nodes[name] in map(snapshot.nodes.get, others)
        or any(item is snapshot.values[name] for item in _walk_objects(map(snapshot.values.get, others), trace))
    )


def _get_mutable_keys(snapshot: StepSnapshot, variables: Collection[str], trace: LayerTrace) -> set[Hashable]:
    """Return a key for each storage and each mutable object that these variables reach."""
    return {
        torch_compat.get_storage_key(item) if isinstance(item, Tensor) else id(item)
        for item in _walk_objects(map(snapshot.values.get, variables), trace)
        if isinstance(item, _MUTABLE_TYPES) or is_user_module(type(item).__module__)
    }


def _walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but without the bodies of nested functions."""
    yield node
    for child in () if isinstance(node, ast.FunctionDef) else ast.iter_child_nodes(node):
        yield from _walk_scope(child)
