"""Generates the guards of lifted code: every value that the replaced code read must be unchanged.

The checks are generated as straight-line Python, which is quick to run. Dynamo calls them as guards.
"""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.passes.loops.fake_module import get_unsharded_class, is_distributed, is_replaced
from moe_compile.passes.loops.read_tracking import (
    INDIRECT,
    MISSING,
    OWNER,
    AccessKind,
    AccessPath,
    GuardKind,
    Reads,
    find_class_attribute,
)

_MODULE_TABLES = ("_modules", "_parameters", *torch_compat.CALL_HOOKS)
_MODULE_ACCESSES = (AccessKind.OWNER, AccessKind.SUBMODULE)


def compile_function(text: str, name: str, namespace: dict[str, Any]) -> Any:
    exec(compile(text, f"<moe-compile {name}>", "exec"), namespace)
    return namespace[name]


@dataclass(frozen=True, eq=False)
class ReadGuards:
    """The guards of one lifted method. Tracing `predicate` would take seconds per layer, so a Dynamo guard calls it."""

    predicate: Callable[[nn.Module], bool]
    reads: Reads
    grad: bool | None  # the required grad mode, if any

    def check_untraced(self, module: nn.Module) -> bool:
        try:
            return bool(self.predicate(module))
        except Exception:  # a path leads to an object of another kind
            return False

    def check(self, module: nn.Module) -> bool:
        return self.grad in (None, torch.is_grad_enabled()) and self.check_untraced(module)

    def check_in_trace(self, module: nn.Module) -> bool:
        """Like `check`, but install a Dynamo guard, and include the writes that are traced but not yet applied."""
        if self.grad not in (None, torch.is_grad_enabled()):
            return False
        if torch_compat.is_new_in_trace((id(module), self)):
            torch_compat.guard_on_module(
                module, self.check_untraced, "every value that the lifted loop read is unchanged"
            )
        return self.check_untraced(module) and not self._has_pending_write(module)

    def _has_pending_write(self, module: nn.Module) -> bool:
        if not (writes := torch_compat.get_pending_writes()):
            return False

        @functools.cache
        def evaluate(path: AccessPath) -> Any:
            if path.parent is None:
                return module if path == OWNER else path.key.value
            parent = evaluate(path.parent)
            try:
                return parent[path.key] if path.access is AccessKind.ITEM else getattr(parent, path.key)
            except (AttributeError, LookupError, TypeError):
                return MISSING

        paths = {path for path, _, _ in self.reads}
        objects = [evaluate(path) for path in paths]
        objects += [evaluate(path.parent) for path in paths if path.parent is not None]
        states = [vars(item) for item in objects if isinstance(item, nn.Module)]
        objects += [*states, *(state[name] for state in states for name in _MODULE_TABLES)]
        object_ids = set(map(id, objects))
        # A write to any attribute of these objects may change a guarded value.
        opaque_ids = {id(evaluate(path.parent)) for path in paths if path.key in ("__dict__", "__contains__")}
        for target, name, get_value in writes:
            if id(target) in opaque_ids and not isinstance(target, type):
                return True
            if name is None:
                arrays = [
                    item for item in objects if isinstance(item, numpy.ndarray) and isinstance(target, numpy.ndarray)
                ]
                if id(target) in object_ids or any(numpy.may_share_memory(target, array) for array in arrays):
                    return True
                continue
            is_namespace = target is None or isinstance(target, type | types.ModuleType)
            has_custom_lookup = not isinstance(target, nn.Module) and any(
                isinstance(find_class_attribute(type(target), method), types.FunctionType)
                for method in ("__getattr__", "__getattribute__")
            )
            if id(target) in object_ids and (has_custom_lookup or name == "__class__"):
                return True
            for (path, check, detail), expected in self.reads.items():
                if check is GuardKind.METHOD and detail == name and (is_namespace or evaluate(path) is target):
                    return True
                is_read = path.parent and path.key == name and (is_namespace or evaluate(path.parent) is target)
                if is_read and (check, type(get_value()), get_value()) != (GuardKind.VALUE, type(expected), expected):
                    return True
        return False


def build_guards(module: nn.Module, reads: Reads, weight_paths: Collection[str], grad: bool | None) -> ReadGuards:
    """Return the guards for `reads`. `weight_paths` name the tensors that generated code reads from `module`.

    `grad` is the required grad mode, if any.
    """
    tensors = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    weights = {id(operator.attrgetter(path)(module)): path for path in weight_paths}
    writer = _GuardWriter(weights)
    for (path, check, detail), expected in reads.items():
        if detail is not INDIRECT:
            writer.add_guard(path, check, detail, expected)
    for name, tensor in tensors.items():
        # The operator reads each weight by one path, so the others must still lead to it.
        if weights.get(id(tensor), name) != name:
            writer.add_condition(f"{format_attribute(name)} is {format_attribute(weights[id(tensor)])}")
    if any(check is GuardKind.NO_HOOKS for _, check, _ in reads):
        writer.add_condition(f"not {writer.name_constant(torch_compat.has_global_hooks)}()")
    default_dtype = writer.name_constant(torch.get_default_dtype())
    writer.add_condition(f"{writer.name_constant(torch.get_default_dtype)}() is {default_dtype}")
    return ReadGuards(writer.compile("check_guards", ["module"]), reads, grad)


def format_attribute(path: str, module: str = "module") -> str:
    """Return the expression for the attribute at the dotted `path` of the variable `module`."""
    return functools.reduce(lambda owner, name: f"getattr({owner}, {name!r})", path.split("."), module)


class PredicateWriter:
    """Generates a function of straight-line code, which returns True unless one of its conditions fails."""

    def __init__(self, **namespace: Any) -> None:
        self._lines, self._namespace, self._constants = list[str](), namespace, dict[int, str]()

    def add_condition(self, *tests: str) -> None:
        self._lines += [f"if not ({test}): return False" for test in tests]

    def name_constant(self, value: object) -> str:
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self._namespace[name] = value
        return name

    def compile(self, name: str, parameters: Iterable[str]) -> Callable[..., bool]:
        text = "\n    ".join([f"def {name}({', '.join(parameters)}):", *self._lines, "return True"])
        return compile_function(text, name, self._namespace)


class _GuardWriter(PredicateWriter):
    def __init__(self, weights: dict[int, str]) -> None:
        """`weights` maps the id of each weight of the operator to its path."""
        super().__init__(MISSING=MISSING)
        self._weights = weights
        self._types: dict[AccessPath, type] = {}
        self._checked_members: set[tuple[type, str]] = set()
        self._variables: dict[Any, str] = {OWNER: "module"}

    def _assign_variable(self, key: Any, get_expression: Callable[[], str]) -> str:
        if key not in self._variables:
            expression = get_expression()
            self._variables[key] = f"v{len(self._variables)}"
            self._lines.append(f"{self._variables[key]} = {expression}")
        return self._variables[key]

    def _evaluate(self, path: AccessPath) -> str:
        """Return a variable that contains the value at `path`."""
        if path.access is AccessKind.CONSTANT:
            return self.name_constant(path.key.value)
        return self._assign_variable(path, lambda: self._get_expression(path))

    def _get_expression(self, path: AccessPath) -> str:
        assert path.parent is not None
        tables = {AccessKind.STATE: "", AccessKind.PARAMETER: "['_parameters']", AccessKind.SUBMODULE: "['_modules']"}
        if path.access in tables:
            return f"{self._get_state(path.parent)}{tables[path.access]}[{path.key!r}]"
        if path.access is AccessKind.ITEM:
            key = repr(path.key) if type(path.key) in (int, str) else self.name_constant(path.key)
            return f"{self._evaluate(path.parent)}[{key}]"
        return f"getattr({self._evaluate(path.parent)}, {path.key!r}, MISSING)"

    def _get_state(self, path: AccessPath) -> str:
        """Return a variable that contains a module's `__dict__`: `Module.__getattr__` slows down every lookup."""
        return self._assign_variable((path, "state"), lambda: f"{self._evaluate(path)}.__dict__")

    def add_guard(self, path: AccessPath, check: GuardKind, detail: Any, expected: Any) -> None:
        if check is GuardKind.TENSOR:
            self._write_tensor(path, expected.value)
        elif check is GuardKind.METHOD:
            self._write_method(path, detail, expected.value)
        elif check is GuardKind.NO_HOOKS:
            state = self._get_state(path)
            self.add_condition(f"not ({' or '.join(f'{state}[{name!r}]' for name in torch_compat.CALL_HOOKS)})")
        elif check is GuardKind.SUBMODULES:
            self.add_condition(f"[*{self._get_state(path)}['_modules']] == {self.name_constant(expected)}")
        elif check is GuardKind.VALUE and (expected is None or isinstance(expected, bool)):
            self.add_condition(f"{self._get_expression(path)} is {expected}")
        else:
            self.add_condition(self._get_test(path, self._evaluate(path), check, detail, expected))

    def _get_test(self, path: AccessPath, value: str, check: GuardKind, detail: Any, expected: Any) -> str:
        name_constant = self.name_constant
        match check:
            case GuardKind.VALUE:
                constant = name_constant(expected)
                return f"{value} is {constant} or (type({value}) is type({constant}) and {value} == {constant})"
            case GuardKind.IDENTITY:
                return f"{value} is {name_constant(expected.value)}"
            case GuardKind.ALIAS:
                return f"{value} is {self._evaluate(expected)}"
            case GuardKind.TYPE:
                self._types[path] = expected.value
                value_type = name_constant(expected.value)
                return f"type({value}) is {value_type} or {name_constant(get_unsharded_class)}({value}) is {value_type}"
            case GuardKind.KEYS:
                return f"[*{value}] == {name_constant(expected)}"
            case GuardKind.LENGTH:
                return f"len({value}) == {expected}"
            case GuardKind.EQUAL:
                return f"{value} == {name_constant(expected.value)}"
            case GuardKind.ARRAY:
                return f"{name_constant(numpy.array_equal)}({value}, {name_constant(expected.value)})"
            case _:
                return f"{value}(*{name_constant(detail)}) == {name_constant(expected)}"

    def _write_tensor(self, path: AccessPath, tensor: Tensor) -> None:
        weight_path = self._weights.get(id(tensor))
        if weight_path is None or not isinstance(tensor, nn.Parameter):  # `LiftedMethod` checks the weights
            value = self._evaluate(path)
            self.add_condition(f"isinstance({value}, {self.name_constant(Tensor)})")
            self.add_condition(f"{value}.shape == {self.name_constant(torch.Size(tensor.shape))}")
            if not is_distributed(tensor):  # FSDP casts it during a call
                self.add_condition(f"{value}.dtype is {self.name_constant(tensor.dtype)}")
        is_direct = path.access is AccessKind.PARAMETER and path.parent and path.parent.access in _MODULE_ACCESSES
        if weight_path is not None and not is_direct:
            self.add_condition(f"{self._evaluate(path)} is {format_attribute(weight_path)}")

    def _write_method(self, path: AccessPath, name: str, member: Any) -> None:
        value, instance_class = self._evaluate(path), self._types.get(path)
        if path == OWNER or path.access is AccessKind.SUBMODULE:
            replaced = f"{self.name_constant(is_replaced)}({value}, {name!r}, {path == OWNER})"
            self.add_condition(f"{name!r} not in {self._get_state(path)} or not {replaced}")
        else:
            self.add_condition(f"{name!r} not in getattr({value}, '__dict__', ())")
        if instance_class is None or (instance_class, name) not in self._checked_members:
            owner = (
                self.name_constant(instance_class)
                if instance_class
                else f"{self.name_constant(get_unsharded_class)}({value})"
            )
            self.add_condition(
                f"{self.name_constant(find_class_attribute)}({owner}, {name!r}) is {self.name_constant(member)}"
            )
            self._checked_members |= {(instance_class, name)} if instance_class else set()
