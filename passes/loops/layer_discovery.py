"""Finds a model's MoE layers, and their inputs, in one dry run."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import itertools
import logging
import types
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.ops.loop_runtime import get_autocast_dtype
from moe_compile.passes.analysis.op_table import Op, get_op_names
from moe_compile.passes.loops.fake_module import FakeModule, has_tag, iterate_tensors
from moe_compile.passes.loops.isolation import is_user_module, is_user_namespace
from moe_compile.passes.loops.sandbox import Sandbox, SandboxObserver
from moe_compile.python_compat import resolve_globals
from moe_compile.utils.modules import get_rank, is_sharded

log = logging.getLogger(__name__)

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_HOST_SYNC_NAMES = get_op_names(Op.HOST_SYNC) | {"any", "where", "argsort", "index_add_"}
_SELECTIONS = get_op_names(Op.SELECTION)
_LOOP_OPCODES = ("FOR_ITER", "JUMP_BACKWARD")
_MIN_REPEATED_WIDTH = 32
MAX_ROUTER_DISTANCE = 3  # how many modules a router may lie above its experts


@dataclass(frozen=True)
class DiscoveredLayer:
    """A module that selects among experts, with the inputs of one call."""

    path: str
    module: nn.Module
    num_experts: int
    weight_paths: frozenset[str]  # the experts' parameters, by their paths in `module`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None
    source: str  # where the routing first reaches Python, or else where the experts are chosen
    has_loop: bool
    has_router: bool  # False if the ids are among its inputs
    top_ks: tuple[int, ...]  # the k of each of its top-k selections
    routing_ops: frozenset[Hashable]  # the operators from its first selection to its first host read or expert
    is_reached: bool  # False if its inputs are synthetic
    dtype: torch.dtype | None  # that sharded weights are gathered in, if that is known
    default_device: torch.device = field(default_factory=torch.get_default_device)


@dataclass(frozen=True, eq=False)
class _ExpertGroup:
    """Parameters that may be experts. `num_experts` is 0 for a flat matrix, whose split only a run shows."""

    owner: str
    num_experts: int
    weights: tuple[str, ...]

    is_exact: bool = True  # False for a guess that the container also has shared experts, or lacks trivial ones

    def matches_count(self, count: int) -> bool:
        return count > 1 and self.num_experts in (0, count)


def join_path(*parts: str) -> str:
    return ".".join(filter(None, parts))


def get_ancestor_paths(path: str) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def _find_expert_groups(modules: dict[str, nn.Module], matrices: dict[str, Tensor]) -> Iterator[_ExpertGroup]:
    descendants = collections.defaultdict(list)
    for path in matrices:
        for owner in get_ancestor_paths(path):
            descendants[owner].append(path)
    for path, module in modules.items():
        if isinstance(module, CONTAINERS):
            if len(module) > 1 and descendants[path]:
                yield _ExpertGroup(path, len(module), tuple(descendants[path]))
                weights_by_child = [descendants[join_path(path, name)] for name, _ in module.named_children()]
                for count in (len(module) + offset for offset in (-2, -1, 1, 2) if len(weights_by_child) > 2):
                    if any(weights_by_child[:count]):
                        yield _ExpertGroup(
                            path,
                            count,
                            tuple(name for child_weights in weights_by_child[:count] for name in child_weights),
                            is_exact=False,
                        )
        elif len(descendants[path]) and any(is_user_module(base.__module__) for base in type(module).__mro__):
            direct_paths = [name for name in descendants[path] if name.rpartition(".")[0] == path]
            for count in {matrices[name].shape[0] for name in direct_paths if matrices[name].dim() == 3}:
                yield _ExpertGroup(path, count, tuple(name for name in direct_paths if matrices[name].dim() == 3))
            if len(flat_paths := [name for name in direct_paths if matrices[name].dim() == 2]) > 1:
                yield _ExpertGroup(path, 0, tuple(flat_paths))
            siblings = collections.defaultdict(list)
            for name, child in module.named_children():
                if len(child_paths := descendants[join_path(path, name)]) > 1 and not isinstance(child, CONTAINERS):
                    siblings[type(child), tuple(matrices[name].shape for name in child_paths)].append(child_paths)
            for members in (members for members in siblings.values() if len(members) > 1):
                yield _ExpertGroup(path, len(members), tuple(name for child_paths in members for name in child_paths))


def get_referenced_names(module_class: type) -> tuple[frozenset[str], bool]:
    """Return the names in the code that the class's forward may run, and whether that code has a loop."""
    names: set[str] = {"forward"}
    pending, has_loop = [inspect.unwrap(module_class.forward)], False  # type: ignore[attr-defined]
    seen = set(pending)
    while pending:
        function = pending.pop()
        if not isinstance(function, types.FunctionType) or not is_user_namespace(function.__globals__):
            continue
        codes = [function.__code__]
        for code in codes:
            codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
            names.update(code.co_names)
            has_loop = has_loop or any(
                instruction.opname in _LOOP_OPCODES for instruction in dis.get_instructions(code)
            )
            global_values = resolve_globals(function.__globals__, code.co_names)
            for name in code.co_names:
                for member in (global_values.get(name), *(vars(base).get(name) for base in module_class.__mro__)):
                    if isinstance(member, types.FunctionType | staticmethod) and inspect.unwrap(member) not in seen:
                        seen.add(inspect.unwrap(member))
                        pending.append(inspect.unwrap(member))
    return frozenset(names), has_loop


class LayerFinder(SandboxObserver):
    def __init__(
        self, model: nn.Module, only_loops: bool, dtype: torch.dtype | None = None, extra_groups: Iterable[Any] = ()
    ) -> None:
        """Inspect the model's structure and code only. If `expert_groups` is empty, it has no MoE layer.

        `dtype` is that of the layers' tokens, if an earlier call has shown it.
        """
        self._dtype = dtype or torch_compat.get_fsdp_param_dtype(model)
        self._model, self._modules = model, dict(model.named_modules())
        self._matrices: dict[str, Tensor] = {
            path: tensor for path, tensor in model.named_parameters() if get_rank(tensor) > 1
        }
        self._routers = collections.defaultdict(list)
        for path, tensor in [*self._matrices.items(), *model.named_buffers()]:
            for size in set(tensor.shape) if get_rank(tensor) == 2 else ():
                self._routers[size].append(path)
        self._get_referenced_names: Any = functools.cache(get_referenced_names)
        # `parallelize` lifts first.
        groups = () if is_sharded(model) else _find_expert_groups(self._modules, self._matrices)
        self.expert_groups = [group for group in groups if self._is_plausible(group, only_loops)]
        self.expert_groups += itertools.starmap(_ExpertGroup, extra_groups)
        self._groups_by_weight = collections.defaultdict(list)
        for group in self.expert_groups:
            for path in group.weights:
                self._groups_by_weight[path].append(group)
        self._stack: list[_CallRecord] = []
        self._reached: set[_ExpertGroup] = set()
        self._layers: dict[str, DiscoveredLayer] = {}
        self._selection_count = self._random_draw_count = 0
        self.is_random = False  # whether the last run drew single random numbers, as LayerDrop does
        self.is_certain = False  # whether it shows which layers its inputs reach
        self.is_complete = False  # whether they reach every candidate
        # By a tensor's memory: the last selection that it depends on.
        self._selection_by_storage: dict[Hashable, int] = {}

    def _is_plausible(self, group: _ExpertGroup, only_loops: bool) -> bool:
        ancestors = get_ancestor_paths(group.owner)[: MAX_ROUTER_DISTANCE + 1]
        code = [self._get_referenced_names(type(self._modules[path])) for path in ancestors]
        if only_loops and not any(has_loop for _, has_loop in code):
            return False
        weight_paths = set(group.weights)
        routers = (path for count, paths in self._routers.items() if group.matches_count(count) for path in paths)
        if any(path not in weight_paths and path.startswith(ancestors[-1]) for path in routers):
            return True
        return group.is_exact and any(
            has_loop and len(names) < 64 and names & _HOST_SYNC_NAMES for names, has_loop in code[:2]
        )

    @functools.cached_property
    def _fake_module(self) -> FakeModule:
        fake_module = FakeModule(self._model, gathered_dtype=self._dtype)
        fake_module.override_matmul = _repeat_rows
        for path in {path for group in self.expert_groups for path in get_ancestor_paths(group.owner)}:
            module = fake_module.module.get_submodule(path)
            vars(module)["forward"] = functools.partial(self._call_forward, path, module.forward)
        return fake_module

    @torch.inference_mode(False)
    def discover_layers(
        self, inputs: tuple[Any, Any] | None, method: str = "forward", model_copy: nn.Module | None = None
    ) -> list[DiscoveredLayer]:
        """Return the layers that `inputs` reach. Each other candidate is called alone, on synthetic tokens.

        `model_copy` is a copy of the model in other modes, which takes the model's place in later runs.
        """
        if model_copy is not None:
            self._modules = dict(model_copy.named_modules())
        self._uses_example_inputs, self._layers, self._reached = True, {}, set()
        fake_submodules = dict(self._fake_module.module.named_modules())
        for path, submodule in fake_submodules.items():
            vars(submodule)["training"] = self._modules[path].training
        if gathered_dtype := torch_compat.get_fsdp_param_dtype(self._model):
            inputs = torch_compat.tree_map(lambda leaf: leaf.to(gathered_dtype) if _is_float(leaf) else leaf, inputs)
        self._random_draw_count = 0
        has_succeeded = inputs is not None and self._try_dry_run(
            getattr(self._fake_module.module, method), *self._fake_module.copy(inputs)
        )
        reached, self._uses_example_inputs = set(self._reached) if has_succeeded else set(), False
        self.is_random = self._random_draw_count > 0
        self.is_certain, self.is_complete = has_succeeded and not self.is_random, reached.issuperset(self.expert_groups)
        for group in (group for group in self.expert_groups if group not in reached):
            first_weight = self._fake_module.tensors[group.weights[0]]
            widths = sorted({size for name in group.weights[:3] for size in self._matrices[name].shape[-2:]})
            callers = [
                path
                for path in get_ancestor_paths(group.owner)[: MAX_ROUTER_DISTANCE + 1]
                if not isinstance(fake_submodules[path], CONTAINERS)
            ]
            for path, width, leading_shape in itertools.product(callers, widths, ((2, 4), (8,))):
                if not any(owner in self._layers for owner in get_ancestor_paths(group.owner)):
                    self._try_dry_run(
                        fake_submodules[path], (first_weight.new_ones(*leading_shape, width, dtype=self._dtype),), {}
                    )
        return list(self._layers.values())

    def _try_dry_run(self, function: Any, args: Any, kwargs: Any) -> bool:
        try:
            with Sandbox(self).activate(grad=False):
                function(*args, **kwargs)
            self._random_draw_count += self._fake_module.has_new_host_draws()
        except Exception:
            log.debug("a dry run failed", exc_info=True)
            return False
        return True

    def _call_forward(self, path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensors = [leaf for leaf in (*args, *kwargs.values()) if isinstance(leaf, Tensor)]
        autocast = get_autocast_dtype(tensors[0].device.type if tensors else "cpu")
        call, previous_selection = _CallRecord(), self._selection_count
        self._stack.append(call)
        try:
            result = forward(*args, **kwargs)
        finally:
            self._stack.pop()
        matches = [
            (group, count, use)
            for (group, count), use in call.usages.items()
            if use.selection_source and (group.is_exact or use.host_read_source)
        ]
        # A prediction or a balance loss beside the weights is a selection too, but the output does not depend on it.
        outputs = [leaf for leaf in torch_compat.tree_leaves(result) if _is_float(leaf) and leaf.dim() > 1]
        if outputs and not call.host_read_source and self._get_last_selection(outputs) <= previous_selection:
            matches = []
        if not matches and len(tensors) > 1 and _may_be_ids(tensors):
            matches = [
                (group, count, use)
                for (group, count), use in call.usages.items()
                if use.host_read_source and group.is_exact
            ]
            matches *= not any(
                self._layers.get(owner) for group, *_ in matches for owner in get_ancestor_paths(group.owner)
            )
        if matches and any(tensor.is_floating_point() and tensor.dim() > 1 for tensor in tensors):
            _, count, use = max(matches, key=lambda entry: (bool(entry[2].host_read_source), entry[0].is_exact))
            weights = {name for group, size, _ in matches if size == count for name in group.weights}
            nested_paths = list(
                self._layers.keys() & {owner for group, *_ in matches for owner in get_ancestor_paths(group.owner)}
            )
            if len(nested_paths) < 2 and not any(self._layers[name].has_router for name in nested_paths):
                for name in nested_paths:
                    del self._layers[name]
                relative = frozenset(name.removeprefix(path).lstrip(".") for name in weights)
                fields = (
                    args,
                    kwargs,
                    autocast,
                    use.host_read_source or use.selection_source,
                    bool(use.host_read_source),
                    bool(use.selection_source),
                    tuple(call.top_ks),
                    frozenset(call.routing_ops),
                    self._uses_example_inputs,
                    self._dtype,
                )
                self._layers[path] = DiscoveredLayer(path, self._modules[path], count, relative, *fields)
        if path in self._layers and self._layers[path].has_router:
            for outer in self._stack:
                outer.selection_sources.clear()
                outer.usages.clear()
                outer.routing_ops, outer.has_run_expert = set(), False
                outer.host_read_source = ""
        return result

    def run_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = self._fake_module.run_operator(op, args, kwargs)
        if op.is_view:  # its memory, and so its last selection, is that of its input
            return result
        selection_index = self._get_last_selection(iterate_tensors((*args, *kwargs.values())))
        if has_tag(op, "nondeterministic_seeded") and isinstance(result, Tensor):
            self._random_draw_count += result.numel() == 1
        if (weight := self._fake_module.get_matmul_weight(op, args)) is not None:
            path = str(self._fake_module.get_weight_path(weight))
            self._reached.update(self._groups_by_weight[path])
            for call in self._stack:
                call.feature_sizes.update(weight.shape[-2:])
                for group in self._groups_by_weight[path]:
                    count = group.num_experts or self._matrices[path].numel() // max(weight.numel(), 1)
                    if count > 1:
                        use = call.usages.setdefault((group, count), _GroupUsage())
                        use.selection_source, use.host_read_source = (
                            call.selection_sources.get(count, ""),
                            call.host_read_source,
                        )
                        call.has_run_expert |= bool(use.selection_source)
        elif op.overloadpacket.__name__ in _SELECTIONS and args[0].is_floating_point():
            returns_indices = not isinstance(result, Tensor) or not result.is_floating_point()
            if returns_indices:
                selection_index = self._selection_count = self._selection_count + 1
            for call in self._stack if returns_indices else ():
                call.top_ks += [args[1]] if op.overloadpacket.__name__ == "topk" and not call.host_read_source else []
                columns = args[0].untyped_storage().nbytes() // max(args[0].nbytes, 1)
                if columns in call.feature_sizes:  # each expert chooses its tokens by its own column of the scores
                    call.host_read_source = call.host_read_source or call.selection_sources.setdefault(
                        columns, get_user_location()
                    )
                for size in call.feature_sizes.intersection(args[0].shape):
                    call.host_read_source *= bool(call.selection_sources)
                    call.selection_sources.setdefault(size, get_user_location())
        for call in (
            call
            for call in self._stack
            if call.selection_sources and not (call.has_run_expert or call.host_read_source)
        ):
            call.routing_ops.add((op, get_user_location(), _get_scalar_signs(args)))
        for tensor in iterate_tensors([result]):
            self._selection_by_storage[torch_compat.get_storage_key(tensor)] = selection_index
        return result

    def _get_last_selection(self, tensors: Iterable[Tensor]) -> int:
        return max(
            (self._selection_by_storage.get(torch_compat.get_storage_key(tensor), 0) for tensor in tensors), default=0
        )

    def record_host_read(self, tensor: Tensor) -> None:
        for call in self._stack:
            call.host_read_source = call.host_read_source or get_user_location()


def _repeat_rows(result: Tensor) -> Tensor:
    """Return a wide matmul result with two distinct rows, so that a loop over many experts runs only a few."""
    if result.dim() < 2 or result.shape[-1] < _MIN_REPEATED_WIDTH or not result.numel():
        return result
    rows = result.view(-1, result.shape[-1])
    return rows[torch.arange(len(rows), device=rows.device) % 2].view(result.shape)


def _get_scalar_signs(args: Any) -> tuple[int, ...]:
    return tuple((arg > 0) - (arg < 0) for arg in args if isinstance(arg, int | float))


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


def _may_be_ids(tensors: list[Tensor]) -> bool:
    return any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors) and tensors[0].is_floating_point()


@dataclass
class _GroupUsage:
    selection_source: str = ""
    host_read_source: str = ""


@dataclass
class _CallRecord:
    """The events so far in one call of a module. The strings are source locations."""

    feature_sizes: set[int] = field(default_factory=set)  # of the matrices that were used
    selection_sources: dict[int, str] = field(default_factory=dict)  # the first selection by its number of options
    top_ks: list[int] = field(default_factory=list)
    routing_ops: set[Hashable] = field(default_factory=set)
    has_run_expert: bool = False
    host_read_source: str = ""
    usages: dict[tuple[_ExpertGroup, int], _GroupUsage] = field(default_factory=dict)


def iterate_user_frames() -> Iterator[types.FrameType]:
    """Yield the frames of the user's code on the stack, innermost first."""
    frame: types.FrameType | None = inspect.currentframe()
    while frame is not None:
        if is_user_namespace(frame.f_globals):
            yield frame
        frame = frame.f_back


def find_user_frame() -> types.FrameType | None:
    return next(iterate_user_frames(), None)


def get_user_location() -> str:
    frame = find_user_frame()
    return "unknown" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
