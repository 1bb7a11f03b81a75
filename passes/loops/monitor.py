"""Receives the reads, writes, calls and comparisons of instrumented code, and records them for each step."""

from __future__ import annotations

import ast
import collections
import enum
import functools
import gc
import inspect
import itertools
import numbers
import operator
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.loops import allowed_callees as callees
from moe_compile.passes.loops.allowed_callees import CalleeCategory
from moe_compile.passes.loops.comparisons import ComparisonKind, Observations, get_offset
from moe_compile.passes.loops.fake_module import FakeModule, iterate_tensors
from moe_compile.passes.loops.instrumentation import instrument_code, is_instrumented
from moe_compile.passes.loops.isolation import PRIMITIVE_TYPES, is_user_module, is_user_namespace
from moe_compile.passes.loops.layer_discovery import get_user_location
from moe_compile.passes.loops.read_tracking import (
    INDIRECT,
    OWNER,
    AccessKind,
    GuardKind,
    IdentityKey,
    ReadRecorder,
    Reads,
    create_constant_path,
)
from moe_compile.python_compat import LazyGlobals

_OPERATOR_NAMES = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and",
    ast.BitOr: "or", ast.BitXor: "xor", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt",
    ast.GtE: "ge",
}  # fmt: skip
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    **{node.__name__: getattr(operator, f"__{name}__") for node, name in _OPERATOR_NAMES.items()},
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "In": lambda item, container: item in container,
    "NotIn": lambda item, container: item not in container,
}
_IN_PLACE_OPERATORS = {node.__name__: getattr(operator, f"__i{name}__", None) for node, name in _OPERATOR_NAMES.items()}
_MAX_COMPARED_ITEMS = 256  # of a container that a number is looked up in
_STATE_INDEPENDENT_CATEGORIES = (CalleeCategory.ATTRIBUTE, CalleeCategory.OUTPUT, CalleeCategory.MUTATOR)


@dataclass
class StepRecord:
    reads: Reads = field(default_factory=dict)
    observations: Observations = field(default_factory=Observations)
    violations: list[DeclineError] = field(default_factory=list)  # what cannot be verified
    writes: list[DeclineError] = field(default_factory=list)  # side effects, which are lost if the step is removed
    written_keys: set[str] = field(default_factory=set)  # the attributes, globals and containers of `writes`
    mutated: dict[int, Any] = field(default_factory=dict)  # by id: objects that this call created and the step changed
    reads_grad_mode: bool = False
    reads_device: bool = False


class Monitor:
    """`instrumentation.py` generates the calls of the methods from `record_violation` on."""

    index = numpy.s_  # turns a subscript into its key

    def __init__(self) -> None:
        """Until a step starts, the monitor only evaluates its arguments."""
        self.records: dict[int, StepRecord] = collections.defaultdict(StepRecord)
        self.uninstrumented_codes: set[types.CodeType] = set()
        self.operator_count = 0  # the trace increments it
        self._record, self._is_in_step = StepRecord(), False
        self._library_methods: dict[Any, types.FunctionType] = {}
        self._subscript_targets: list[Any] = []
        # A boolean tensor, and how a test of it counts.
        self._last_result: tuple[Any, ComparisonKind | None] = (None, None)

    def attach_module(self, fake_module: FakeModule, owner: nn.Module) -> None:
        """`owner` is the module of `fake_module` whose method is monitored."""
        self._fake_module, self._owner = fake_module, owner
        self.recorder = ReadRecorder(fake_module, owner, self.record_violation)
        fake_module.on_global_read, fake_module.call_module = self._read_global, self.call_module

    @property
    def _is_active(self) -> bool:
        return self._is_in_step and not self._fake_module.is_copying

    def start_step(self, step: int, free_variables: types.FunctionType | None) -> None:
        """A negative `step` is outside the monitored method. The step reads the closure of `free_variables`."""
        self._record, self._is_in_step = self.records[step], step >= 0
        self.recorder.reads = self._record.reads
        if free_variables is not None:
            self.recorder.record_cells(free_variables)

    def record_entry(
        self, name: str, method: types.FunctionType, inlined_functions: Sequence[types.FunctionType], *callees: Any
    ) -> None:
        """Record the code that the rewritten method is built from. `callees` are the targets of inlined calls."""
        self.recorder.record_method(self._owner, OWNER, name)
        self.recorder.record_code(method)
        for key in ("__defaults__", "__kwdefaults__"):
            path = create_constant_path(method).extend(AccessKind.ATTRIBUTE, key)
            self.recorder.add_guard(path, GuardKind.IDENTITY, IdentityKey(getattr(method, key)))
        for function in inlined_functions:
            self.recorder.record_function(self._fake_module.copy(function))
        for module in (callee for callee in callees if isinstance(callee, nn.Module)):
            self._record_module_call(module)

    def trace_call(self, frame: types.FrameType) -> None:
        """Check that each frame of user code in a step is instrumented."""
        code = frame.f_code
        if not self._is_active or code.co_name == "__getattribute__":  # a guard evaluates each attribute again
            return
        if code.co_name == "apply" and frame.f_globals.get("__name__") == "torch.autograd.function":
            self.record_violation("the layer has a custom backward")
        elif not is_user_namespace(frame.f_globals) or is_instrumented(code) or _is_asynchronous(frame):
            return
        elif _is_generated_method(code):
            for argument in _get_arguments(frame) if code.co_name not in ("__init__", "<lambda>") else ():
                self.recorder.record_state(argument)
        else:
            self.uninstrumented_codes.add(code)
            try:
                instrument_code(code)
                self.record_violation(f"the loop calls `{code.co_qualname}`, which cannot be monitored")
            except DeclineError as error:
                self._record.violations.append(error)

    def record_grad_mode_read(self) -> None:
        self._record.reads_grad_mode |= self._is_active

    def record_violation(self, reason: str) -> None:
        if self._is_active:
            self._record.violations.append(DeclineError(reason, source=get_user_location()))

    # Reads

    def enter_function(self) -> None:
        for function in self._fake_module.functions.get(sys._getframe(1).f_code, ()) if self._is_active else ():
            self.recorder.record_function(function)

    def _read_global(self, namespace: LazyGlobals, name: str, value: Any) -> None:
        if self._is_active:
            self.recorder.record_global(namespace, name, value)

    def get_attribute(self, instance: Any, name: str) -> Any:
        if not self._is_active:
            return getattr(instance, name)
        if isinstance(instance, Tensor):
            return self._get_tensor_attribute(instance, name)
        self._record.reads_device |= isinstance(instance, torch.device)
        is_value = isinstance(instance, (*PRIMITIVE_TYPES, numpy.ndarray, numpy.generic))
        path = None if is_value and not isinstance(instance, enum.Enum) else self.recorder.get_path(instance)
        if path is None or self.recorder.record_class_attribute(instance, path, name):
            return getattr(instance, name)
        return self.recorder.record_attribute(instance, path, name, lambda: self._compute_attribute(instance, name))

    def _compute_attribute(self, instance: Any, name: str) -> Any:
        """A guard runs a `__getattr__` or a descriptor again, so record only the values that it reads."""
        record, scratch = self._record, StepRecord()
        self._record, self.recorder.reads = scratch, scratch.reads
        try:
            return getattr(instance, name)
        finally:
            self._record, self.recorder.reads = record, record.reads
            record.reads |= {(path, check, INDIRECT): value for (path, check, _), value in scratch.reads.items()}

    def _get_tensor_attribute(self, tensor: Tensor, name: str) -> Any:
        is_external = self._fake_module.is_external(tensor)
        if name == "requires_grad" and is_external and (weight_path := self.recorder.get_tensor_path(tensor)):
            requires_grad = self._fake_module.get_original(tensor).requires_grad
            self.recorder.record_value(weight_path.extend(AccessKind.ATTRIBUTE, name), requires_grad)
            return requires_grad
        if name in callees.DEVICE_ATTRIBUTES:
            self._record.reads_device = True
        elif name in ("requires_grad", "grad_fn") and not torch.is_grad_enabled() and not is_external:
            self._record.reads_grad_mode = True
        elif not (
            name in callees.TENSOR_ATTRIBUTES
            or callable(getattr(Tensor, name, None))
            or (name == "data" and not (tensor.is_floating_point() and torch.is_grad_enabled()))
        ):
            self.record_violation(f"the loop reads a tensor's `{name}`, which a dry run cannot reproduce")
        return getattr(tensor, name)

    def get_item(self, container: Any, key: Any) -> Any:
        self._observe_slices(container, key)
        if self._is_active and not isinstance(container, Tensor):
            if isinstance(container, nn.Module):
                self.recorder.get_path(container)
            elif isinstance(key, slice) and isinstance(container, Collection):
                for index, bound in enumerate((key.start, key.stop, key.step)):
                    if _is_number(bound):
                        self._record_observation(
                            ComparisonKind.COMPARISON, len(container), abs(bound), len(container) > abs(bound), index
                        )
            elif isinstance(container, Mapping):
                self.recorder.record_operands([key])
                self._observe_lookup(key, container)
            elif self.recorder.has_unmonitored_state(container):
                self.recorder.record_state(container)
            elif _is_number(key) and isinstance(container, list | tuple):
                self._record_observation(ComparisonKind.INDEX, key, len(container), False)
        return container[key]

    def record_context_manager(self, manager: Any) -> Any:
        if self._is_active:
            self.recorder.record_operands([manager])
        return manager

    def record_import(self, module_name: str, name: str, value: Any) -> None:
        if not (callable(value) or isinstance(value, (*PRIMITIVE_TYPES, types.ModuleType))):
            self.record_violation(f"the loop imports `{name}`, whose state cannot be checked")
        elif self._is_active:
            path = create_constant_path(sys.modules[module_name]).extend(AccessKind.ATTRIBUTE, name)
            self.recorder.record_value(path, value)

    def check_match_subject(self, subject: Any) -> Any:
        if not isinstance(subject, str | bool | enum.Enum | None):
            self.record_violation(f"the loop matches on a {type(subject).__name__}")
        return subject

    def check_caught_exception(self) -> None:
        if not isinstance(error := sys.exception(), AttributeError | KeyError | ImportError | StopIteration):
            self.record_violation(f"the loop catches a {type(error).__name__}")

    # Writes

    def record_variable_write(self, name: str) -> None:
        if self._is_active:
            self._record.writes.append(DeclineError(f"the loop writes to `{name}`", source=get_user_location()))
            self._record.written_keys.add(name)
            self.recorder.assigned_names.add(name)

    def record_write(self, instance: Any, name: str) -> Any:
        if self._is_active and (self._fake_module.is_external(instance) or isinstance(instance, Tensor | type)):
            self.record_variable_write(name)
            if not isinstance(instance, nn.Module):
                self._record.written_keys.add(self.recorder.get_name(instance))
        elif self._is_active:
            self._record.mutated[id(instance)] = instance
        return instance

    def record_item_write(self, container: Any, name: str) -> Any:
        if not isinstance(container, Tensor):  # `OpRecorder` records a write to a tensor
            is_view = isinstance(container, numpy.ndarray) and container.base is not None
            self.record_write(container.base if is_view else container, name)
        return container

    # Comparisons

    def _record_observation(
        self, kind: ComparisonKind, left: Any, right: Any, outcome: Any, detail: Any = None
    ) -> None:
        frame = sys._getframe(1)
        while frame.f_globals is globals() and frame.f_back is not None:
            frame = frame.f_back
        key, observations = (frame.f_code, frame.f_lasti, detail), self._record.observations
        line = "" if (key, kind) in observations else get_user_location()
        observations.record(key, kind, line, float(left), float(right), outcome)

    def _observe_pairs(self, kind: ComparisonKind, left: Any, right: Any, compare: Callable[[Any, Any], Any]) -> None:
        """Record numbers, NumPy arrays and the corresponding items of sequences. `OpRecorder` records tensors."""
        if _is_number(left) and _is_number(right):
            self._record_observation(kind, left, right, compare(left, right))
        elif isinstance(left, Tensor) or isinstance(right, Tensor):
            return
        elif isinstance(left, numpy.ndarray) or isinstance(right, numpy.ndarray):
            for first, second in numpy.broadcast(left, right):
                self._observe_pairs(kind, first, second, compare)
        elif isinstance(left, list | tuple) and isinstance(right, list | tuple):
            for index, (first, second) in enumerate(zip(left, right, strict=False)):
                if _is_number(first) and _is_number(second):
                    self._record_observation(kind, first, second, compare(first, second), index)
        elif isinstance(left, Set | Mapping) and isinstance(right, Set | Mapping):  # their items may encode a routing
            self._record_observation(ComparisonKind.IRREGULAR, _hash_items(left), _hash_items(right), False)

    def _observe_lookup(self, key: Any, container: Any) -> None:
        if isinstance(key, str | tuple) and not isinstance(container, LazyGlobals):  # it may encode or contain a count
            self._record_observation(ComparisonKind.IRREGULAR, hash(str(key)), 0, False)
        if not _is_number(key) or isinstance(container, Tensor | LazyGlobals):
            return
        if isinstance(container, range) and container.step == 1:
            for index, bound in enumerate((container.start, container.stop)):
                self._record_observation(ComparisonKind.COMPARISON, key, bound, key < bound, index)
        elif not isinstance(container, Collection) or len(container) > _MAX_COMPARED_ITEMS:
            self._record_observation(ComparisonKind.IRREGULAR, key, 0, False)
        else:
            for item in filter(_is_number, container):
                self._record_observation(ComparisonKind.COMPARISON, key, item, key == item, ("item", item))

    def apply_comparison(
        self, operator_names: tuple[str, ...], left: Any, right: Any, *later_operands: Callable[[], Any]
    ) -> Any:
        for index, name in enumerate(operator_names):
            if index:
                left, right = right, later_operands[index - 1]()
            result = _OPERATORS[name](left, right)
            if self._is_active:
                self._record_compared_objects(name, left, right)
                self._observe_comparison(name, left, right, index, ComparisonKind.CONDITION)
                self._last_result = result, None
            if index < len(later_operands) and not result:
                break
        return result

    def _record_compared_objects(self, operator_name: str, left: Any, right: Any) -> None:
        if operator_name in ("In", "NotIn") and isinstance(left, PRIMITIVE_TYPES):
            if self.recorder.has_unmonitored_state(right):
                self.recorder.record_method_result(right, "__contains__", (left,), left in right)
        elif operator_name in ("Is", "IsNot") or (
            operator_name in ("Eq", "NotEq") and type(left).__eq__ is type(right).__eq__ is object.__eq__
        ):
            if isinstance(left, Tensor) and isinstance(right, Tensor):
                self.record_violation("the loop compares tensors by identity")
            elif left is not right and type(left) is type(right):  # the ALIAS and TYPE guards cover the other cases
                self.recorder.record_identity(left)
                self.recorder.record_identity(right)
        else:
            self.recorder.record_operands((left, right))

    def _observe_comparison(self, operator_name: str, left: Any, right: Any, index: int, kind: ComparisonKind) -> None:
        self._record.reads_device |= isinstance(left, torch.device) and left is not right
        if isinstance(left, str):  # it may encode a count
            self._record_observation(
                ComparisonKind.IRREGULAR, hash(left), hash(right) if isinstance(right, str) else 0, False, index
            )
        elif operator_name in ("In", "NotIn"):
            self._observe_lookup(left, right)
        elif index and _is_number(left) and _is_number(right):
            self._record_observation(kind, left, right, _OPERATORS[operator_name](left, right), ("chain", index))
        else:
            self._observe_pairs(kind, left, right, _OPERATORS[operator_name])

    def record_test(self, value: Any, is_variable: bool = False) -> Any:
        if not self._is_active:
            return value
        if isinstance(value, Tensor):
            last_result, kind = self._last_result
            with torch_compat.outside_tracing():
                scalar = value.item() if value.numel() == 1 else 0
            if value.dtype != torch.bool:
                self._record_observation(ComparisonKind.COMPARISON, scalar, 0, scalar != 0)
            elif value is not last_result or kind is not None:  # `OpRecorder` records a comparison of tensors
                self._record_observation(kind if value is last_result and kind else ComparisonKind.BRANCH, 0, 0, scalar)
        elif isinstance(value, bool | numpy.bool_):
            if is_variable:
                self._record_observation(ComparisonKind.FLAG, 0, 0, value)
        elif _is_number(value):
            self._record_observation(ComparisonKind.COMPARISON, value, 0, value != 0)
        elif isinstance(value, list | tuple | dict | set | range):
            self._record_observation(ComparisonKind.COMPARISON, len(value), 0, len(value) != 0)
        elif hasattr(type(value), "__bool__") or isinstance(value, Sized):
            self.recorder.record_operands([value])
        return value

    def apply_operator(self, operator_name: str, left: Any, right: Any, is_in_place: bool = False) -> Any:
        if self._is_active and not isinstance(left, Tensor) and not isinstance(right, Tensor):
            if is_in_place and not isinstance(left, (*PRIMITIVE_TYPES, tuple, numbers.Number)):
                self.record_item_write(left, self.recorder.get_name(left))
            self.recorder.record_operands(item for item in (left, right) if not isinstance(item, list | tuple))
            self._observe_arithmetic(operator_name, left, right)
        return (_IN_PLACE_OPERATORS if is_in_place else _OPERATORS)[operator_name](left, right)  # type: ignore[misc]

    def _observe_arithmetic(self, operator_name: str, left: Any, right: Any) -> None:
        if isinstance(left, numpy.ndarray) or isinstance(right, numpy.ndarray):
            for pair in numpy.broadcast(left, right):
                self._observe_arithmetic(operator_name, *pair)
        elif isinstance(left, list | tuple) and _is_number(right):
            self._record_observation(ComparisonKind.LENGTH, 0, right, False)
        elif not (_is_number(left) and _is_number(right)):
            return
        elif operator_name in ("FloorDiv", "Mod", "RShift"):
            divisor = 2**right if operator_name == "RShift" else right
            kind = ComparisonKind.REMAINDER if operator_name == "Mod" else ComparisonKind.QUOTIENT
            self._record_observation(kind, left, divisor, abs(left) >= abs(divisor))
        elif operator_name in ("Add", "Sub", "Mult", "Div"):
            for index, (first, second) in enumerate(((left, right), (right, left))):
                self._record_observation(
                    ComparisonKind.OFFSET, first, get_offset(operator_name in ("Mult", "Div"), second), False, index
                )
        elif not (isinstance(left, bool) and isinstance(right, bool)):
            self._record_observation(ComparisonKind.IRREGULAR, left, right, False)

    def check_augmented_operand(self, operator_name: str, operand: Any) -> Any:
        """For `a[i] op= operand` and `a.b op= operand`, whose left operand is not monitored."""
        if operator_name not in ("Add", "Sub", "Mult", "Div") and not isinstance(operand, Tensor):
            self.record_violation("the loop has an augmented assignment that cannot be monitored")
        elif self._is_active and _is_number(operand):
            self._record_observation(
                ComparisonKind.LENGTH, 0, get_offset(operator_name in ("Mult", "Div"), operand), False
            )
        return operand

    def _observe_slices(self, container: Any, key: Any) -> None:
        """Record the bounds in a tuple index of a tensor or an array. One that truncates nothing runs no operator."""
        if not (self._is_active and isinstance(key, tuple) and isinstance(container, Tensor | numpy.ndarray)):
            return
        ranks = [
            item.ndim if str(getattr(item, "dtype", "")).endswith("bool") else item is not None and item is not ...
            for item in key
        ]
        dim = 0
        for index, (item, rank) in enumerate(zip(key, ranks, strict=True)):
            for end, bound in enumerate((item.start, item.stop)) if isinstance(item, slice) else ():
                if _is_number(bound):
                    size = container.shape[dim]
                    self._record_observation(
                        ComparisonKind.COMPARISON, size, abs(bound), size > abs(bound), (index, end)
                    )
            dim += container.ndim - sum(ranks) if item is ... else rank

    def record_subscript_target(self, container: Any, name: str) -> Any:
        self._subscript_targets.append(container)
        return self.record_item_write(container, name)

    def check_stored_key(self, key: Any) -> Any:
        """For `a[key] = b` and `del a[key]`, after `record_subscript_target(a)`. A slice has an implicit bound."""
        self._observe_slices(self._subscript_targets.pop(), key)
        for index, bound in enumerate((key.start, key.stop)) if self._is_active and isinstance(key, slice) else ():
            if _is_number(bound):
                self._record_observation(ComparisonKind.LENGTH, 0, abs(bound), False, index)
        return key

    # Calls

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_active:
            self._record_module_call(module)
        return self.wrap_callee(module.forward)(*args, **kwargs)

    def _record_module_call(self, module: nn.Module) -> None:
        if (path := self.recorder.get_path(module)) is not None:
            self.recorder.record_module_call(module, path)

    def wrap_callee(self, callee: Any) -> Any:
        """Return a callable that behaves as `callee`, and whose call is monitored."""
        if not self._is_active or isinstance(callee, nn.Module):
            return callee
        if isinstance(callee, functools.partial):
            return functools.partial(self.wrap_callee(callee.func), *callee.args, **callee.keywords)
        function = getattr(callee, "__func__", callee)
        if isinstance(function, types.FunctionType):
            if is_user_namespace(function.__globals__) or self._fake_module.get_original(function) is not function:
                return callee  # `trace_call` checks it
            if isinstance(getattr(callee, "__self__", None), nn.Module) and function.__name__.endswith("forward"):
                return types.MethodType(self._instrument_library_method(function), callee.__self__)
            if callee is function and function.__qualname__.endswith("forward") and "." in function.__qualname__:
                return self._instrument_library_method(function)
        elif is_user_module((callee if isinstance(callee, type) else type(callee)).__module__):
            return callee
        if hasattr(function, "cache_info") and self._fake_module.get_original(function) is not function:
            return callee  # its cache is empty, so the monitor sees the function run
        category = callees.classify_callee(callee)
        return (
            callee if callee is len or callee is isinstance else functools.partial(self._call_library, category, callee)
        )

    def _instrument_library_method(self, function: types.FunctionType) -> types.FunctionType:
        """Return the instrumented forward of a module such as `nn.Linear`, which reads the module's settings."""
        if function not in self._library_methods:
            try:
                code = instrument_code(function.__code__)
            except DeclineError as error:
                self._record.violations.append(error)
                return function
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            namespace, closure = (
                self._fake_module.copy_globals(function.__globals__),
                tuple(map(cells.get, code.co_freevars)),
            )
            instrumented = types.FunctionType(code, namespace, None, function.__defaults__, closure)  # type: ignore[arg-type]
            instrumented.__kwdefaults__ = function.__kwdefaults__
            self._library_methods[function] = instrumented
        return self._library_methods[function]

    def _call_library(self, category: CalleeCategory, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        name, owner = callees.get_callee_name(callee), getattr(callee, "__self__", None)
        operands = [item for item in (*args, *kwargs.values()) if _is_number(item)]
        if category not in _STATE_INDEPENDENT_CATEGORIES and callee is not type:
            self.recorder.record_operands((callee, *args, *kwargs.values()))
        if category is not CalleeCategory.TORCH:
            if kwargs.get("out") is not None:
                self.record_item_write(kwargs["out"], "out")
            if kwargs.get("key") is not None:
                kwargs["key"] = self.wrap_callee(kwargs["key"])
        match category:
            case CalleeCategory.TORCH:
                return self._call_torch(callee, args, kwargs)
            case CalleeCategory.ATTRIBUTE:
                return self._call_getattr(name == "hasattr", *args)
            case CalleeCategory.HIGHER_ORDER:
                self._observe_lengths(args)
                args = tuple(self.wrap_callee(arg) if callable(arg) else arg for arg in args)
            case CalleeCategory.LOG_LEVEL:  # the fake module's loggers are disabled
                result = getattr(self._fake_module.get_original(owner), name)(*args, **kwargs)
                return self.recorder.record_method_result(owner, name, (*args, *kwargs.values()), result)
            case CalleeCategory.TRUNCATION:
                self._observe_lengths((*args, *kwargs.values()))
                self._observe_truncation((*args, kwargs.get("maxlen"), kwargs.get("n")))
            case CalleeCategory.MUTATOR:
                self.record_item_write(owner, self.recorder.get_name(owner))
                self._observe_lengths([owner] if name == "sort" else [])
            case CalleeCategory.LOOKUP:
                self._observe_lookup(args[0], owner)
            case CalleeCategory.SUBMODULES if isinstance(owner, nn.Module):
                for module in owner.modules() if "children" not in name else [owner]:
                    if path := self.recorder.get_path(module):
                        self.recorder.record_submodules(module, path)
                        if "parameters" in name:
                            self.recorder.record_parameters(module, path)
            case CalleeCategory.EXTREMUM if len(args) == 1 and name != "abs":
                args = (list(args[0]),)
                if len(args[0]) == 2:
                    self._observe_pairs(ComparisonKind.COMPARISON, args[0][0], args[0][1], operator.gt)
                else:
                    self._observe_lengths(args)
            case CalleeCategory.EXTREMUM:
                values = (*args, 0) if name == "abs" else args
                for index, (first, second) in enumerate(itertools.pairwise(values)):
                    self._observe_comparison("Gt", first, second, index, ComparisonKind.COMPARISON)
                if len(args) > 2:
                    self._observe_lengths(args)
            case CalleeCategory.ROUNDING if name == "round" and len(operands) > 1:
                self._record_observation(ComparisonKind.IRREGULAR, operands[0], operands[1], False)
            case CalleeCategory.ROUNDING if operands and (
                name == "divmod" or not isinstance(operands[0], numbers.Integral)
            ):
                divisor = operands[1] if name == "divmod" else 1
                self._record_observation(ComparisonKind.QUOTIENT, operands[0], divisor, abs(operands[0]) >= divisor)
            case CalleeCategory.LENGTH:
                self._observe_lengths((*args, *kwargs.values()))
                dtype = kwargs.get("dtype", args[0] if name == "astype" else None)
                if dtype is not None and numpy.dtype(dtype).itemsize <= 2 and numpy.dtype(dtype).kind != "b":
                    self.record_violation(
                        f"the loop computes in NumPy's {numpy.dtype(dtype)}, which a load can overflow"
                    )
            case CalleeCategory.REDUCTION:
                return self.record_test(callee(*args, **kwargs), is_variable=True)
            case CalleeCategory.IRREGULAR:
                for index, operand in enumerate([hash(owner)] if isinstance(owner, str) else operands):
                    self._record_observation(ComparisonKind.IRREGULAR, operand, 0, False, index)
            case CalleeCategory.RANDOM:
                self.record_violation("the loop draws random numbers")
            case CalleeCategory.UNKNOWN:
                self.record_violation(f"the loop calls `{name}`, whose result or effect cannot be checked")
            case CalleeCategory.PURE if callee is bool and args:
                self.record_test(args[0])
            case CalleeCategory.PURE if callee is type and len(args) == 1 and (path := self.recorder.get_path(args[0])):
                self.recorder.record_value(path.extend(AccessKind.ATTRIBUTE, "__class__"), type(args[0]))
        return callee(*args, **kwargs)

    def _observe_lengths(self, arguments: Sequence[Any]) -> None:
        """Record each number in `arguments`, and the length and the items of each sequence, as a possible bound."""
        for index, argument in enumerate(arguments):
            is_sequence = isinstance(argument, list | tuple | range) or getattr(argument, "ndim", 0) == 1
            items = [argument]
            if is_sequence and not isinstance(argument, Tensor):
                is_listed = not isinstance(argument, range) and len(argument) <= _MAX_COMPARED_ITEMS
                items = [len(argument), *(argument if is_listed else ())]
            for item_index, item in enumerate(items):
                if _is_number(item):
                    self._record_observation(ComparisonKind.LENGTH, 0, abs(float(item)), False, (index, item_index))

    def _observe_truncation(self, arguments: Sequence[Any]) -> None:
        """Record the comparisons among the numbers and the lengths of the iterables in `arguments`."""
        sizes = [
            argument if _is_number(argument) else len(argument)
            for argument in arguments
            if _is_number(argument) or (isinstance(argument, Sized) and getattr(argument, "ndim", 1) > 0)
        ]
        for index, (first, second) in enumerate(itertools.combinations(sizes, 2)):
            self._record_observation(ComparisonKind.COMPARISON, first, second, first > second, index)
        if any(isinstance(item, Iterator) and not isinstance(item, itertools.count) for item in arguments):
            for index, bound in enumerate(arguments):  # the length that it is compared with is unknown
                if _is_number(bound) or isinstance(bound, range):
                    size = len(bound) if isinstance(bound, range) else bound
                    self._record_observation(ComparisonKind.IRREGULAR, size, 0, False, index)

    def _call_getattr(self, is_hasattr: bool, instance: Any, name: str, *default: Any) -> Any:
        try:
            value = self.get_attribute(instance, name)
        except AttributeError:
            if is_hasattr or default:
                return False if is_hasattr else default[0]
            raise
        return True if is_hasattr else value

    def _call_torch(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, owner = callees.get_callee_name(callee), getattr(callee, "__self__", None)
        operands = (owner, *args) if isinstance(owner, Tensor) else args
        arguments, operator_count = (*operands, *kwargs.values()), self.operator_count
        result = callee(*args, **kwargs)
        is_unrecorded_write = name.endswith("_") and not name.endswith("__") and self.operator_count == operator_count
        # A legacy constructor such as `torch.Tensor([scale])` reads its list without an operator.
        if is_unrecorded_write or (name.endswith("Tensor") and any(True for _ in iterate_tensors(arguments))):
            self.record_violation(f"the loop calls `{name}`, whose result or effect cannot be checked")
        tensor = next((item for item in arguments if isinstance(item, Tensor)), None)
        if name == "split" and tensor is not None:
            size_argument = operands[1] if len(operands) > 1 else kwargs.get("split_size")
            chunk_size: Any = kwargs.get("split_size_or_sections", size_argument)
            if _is_number(chunk_size):
                size = tensor.shape[operands[2] if len(operands) > 2 else kwargs.get("dim", 0)]
                self._record_observation(ComparisonKind.COMPARISON, size, chunk_size, size > chunk_size)
        is_elementwise = tensor is not None and isinstance(result, Tensor) and result.shape == tensor.shape
        if (
            not is_elementwise
            and name not in callees.TORCH_METADATA_FUNCTIONS
            and name not in callees.TORCH_SHAPE_FUNCTIONS
        ):
            self._observe_lengths([item for item in arguments if not isinstance(item, float)])
        if isinstance(result, Tensor):
            if result.dtype == torch.bool and name in ("any", "eq", "ne", "lt", "le", "gt", "ge"):
                self._last_result = result, ComparisonKind.CONJUNCTION if name == "any" else None
        elif isinstance(result, tuple | list) and all(isinstance(item, Tensor) for item in result):
            return result
        elif isinstance(result, bool) and name in ("item", "equal"):
            if name == "item":
                self.record_test(operands[0])
            else:
                self._record_observation(ComparisonKind.BRANCH, 0, 0, result)
        elif name in ("is_grad_enabled", "enable_grad", "set_grad_enabled"):
            self.record_grad_mode_read()
        elif name not in callees.TORCH_METADATA_FUNCTIONS and not isinstance(result, nn.Module):
            is_repeatable = all(isinstance(item, PRIMITIVE_TYPES) for item in (result, *operands)) and not kwargs
            if is_repeatable and result is not None and name != "is_inference_mode_enabled":
                self.recorder.add_guard(create_constant_path(callee), GuardKind.CALL, result, args)
                for index, operand in enumerate(filter(_is_number, args)):
                    self._record_observation(ComparisonKind.IRREGULAR, operand, 0, False, index)
            else:
                self.record_violation(f"the loop calls `{name}`, whose result or effect cannot be checked")
        return result


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | numpy.bool_)


def _hash_items(container: Set[Any] | Mapping[Any, Any]) -> int:
    values = container.values() if isinstance(container, Mapping) else ()
    return hash(
        (frozenset(item for item in container if isinstance(item, PRIMITIVE_TYPES)), *filter(_is_number, values))
    )


def _get_arguments(frame: types.FrameType) -> list[Any]:
    """Return the values of the named parameters of `frame`, followed by its `*args`."""
    names, varargs_name, _, variables = inspect.getargvalues(frame)
    varargs = variables.get(varargs_name or "")
    return [*map(variables.get, names), *(varargs if isinstance(varargs, tuple) else ())]


def _is_asynchronous(frame: types.FrameType) -> bool:
    """Return True if `frame` runs in a signal handler or a callback of the collector, which interrupts copied code.

    The loop cannot create what identifies them: it may not obtain a frame or a weakref, and copies have no `__del__`.
    """
    callback_codes = [getattr(callback, "__code__", None) for callback in gc.callbacks]
    while not isinstance(frame.f_globals, LazyGlobals) and frame.f_back is not None:
        if (
            frame.f_code.co_name == "__del__"
            or frame.f_code in callback_codes
            or any(
                argument is frame.f_back or (type(argument) is weakref.ref and argument() is None)
                for argument in _get_arguments(frame)
            )
        ):
            return True
        frame = frame.f_back
    return False


def _is_generated_method(code: types.CodeType) -> bool:
    """Return True for a generated method of a dataclass or a named tuple, which only stores or reads its fields."""
    is_named_tuple = code.co_name == "<lambda>" and code.co_names == ("_tuple_new",)
    return code.co_filename == "<string>" and (is_named_tuple or code.co_qualname.startswith("__create_fn__"))
