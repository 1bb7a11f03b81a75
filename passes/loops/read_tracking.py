"""Records what monitored code reads from objects that outlive the call, as guards on the real objects."""

from __future__ import annotations

import collections
import enum
import functools
import inspect
import numbers
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.passes.loops.fake_module import FakeModule, get_unsharded_class, is_replaced
from moe_compile.passes.loops.isolation import PRIMITIVE_TYPES, discard_output, is_user_module
from moe_compile.passes.loops.layer_discovery import CONTAINERS, join_path
from moe_compile.python_compat import LazyGlobals, get_cell_contents
from moe_compile.utils import offloading

MISSING = object()  # the value of an attribute that does not exist
INDIRECT = object()  # the detail of a read inside a `__getattr__` or a descriptor, which only traced writes check
_MAX_DEPTH = 16  # of a path
_FUNCTION_TYPES = (types.FunctionType, staticmethod, classmethod, types.MethodDescriptorType)
_FULLY_RECORDED_TYPES = (nn.Module, Mapping, Sequence, functools.partial, numpy.ndarray, numpy.generic, numbers.Number)


class IdentityKey:
    """An object that compares by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdentityKey) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class AccessKind(enum.Enum):
    OWNER = enum.auto()  # the module whose method is lifted
    CONSTANT = enum.auto()
    SUBMODULE = enum.auto()
    PARAMETER = enum.auto()
    STATE = enum.auto()  # an entry of a module's `__dict__`
    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()


class AccessPath(NamedTuple):
    """How to evaluate a value again, from the owner or from a constant."""

    parent: AccessPath | None
    access: AccessKind
    key: Any = None
    depth: int = 0

    def extend(self, access: AccessKind, key: Any) -> AccessPath:
        return AccessPath(self, access, key, self.depth + 1)

    def get_submodule_name(self) -> str:
        """Return the dotted name of the submodule at this path, or "" if it is not the path of a submodule."""
        if self.parent is None or self.access is not AccessKind.SUBMODULE:
            return ""
        return join_path(self.parent.get_submodule_name(), self.key)


OWNER = AccessPath(None, AccessKind.OWNER)


def create_constant_path(value: Any) -> AccessPath:
    return AccessPath(None, AccessKind.CONSTANT, IdentityKey(value))


class GuardKind(enum.Enum):
    VALUE = enum.auto()  # equal to a primitive, and of its type
    IDENTITY = enum.auto()
    ALIAS = enum.auto()  # the object at another path
    TYPE = enum.auto()
    KEYS = enum.auto()
    LENGTH = enum.auto()
    EQUAL = enum.auto()  # to a set or an object without attributes
    ARRAY = enum.auto()
    TENSOR = enum.auto()
    SUBMODULES = enum.auto()  # their names
    NO_HOOKS = enum.auto()
    METHOD = enum.auto()  # the instance does not override its class's attribute
    CALL = enum.auto()  # the result for constant arguments


type Reads = dict[tuple[AccessPath, GuardKind, Any], Any]  # the key's last field distinguishes guards of one kind


def find_class_attribute(module_class: type, name: str) -> Any:
    for base in module_class.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def _is_guarded_by_equality(value: Any) -> bool:
    return isinstance(value, set | frozenset) or type(value).__name__ in ("object", "sentinel", "slice", "ellipsis")


def _get_slot_names(value_type: type) -> list[str]:
    members = vars(value_type) if "__slots__" in vars(value_type) else {}
    return [name for name, member in members.items() if isinstance(member, types.MemberDescriptorType)]


def _has_library_methods(value_type: type) -> bool:
    """Return True if `value_type` has a library base class whose special methods may read an instance's state."""
    return any(
        base is not object and base.__module__ not in ("abc", "typing") and not is_user_module(base.__module__)
        for base in value_type.__mro__
    )


class ReadRecorder:
    def __init__(self, fake_module: FakeModule, owner: nn.Module, reject: Callable[[str], None]) -> None:
        """`owner` is a module of the fake module. `reject` takes the reason why a read cannot be guarded."""
        self.reads: Reads = {}  # the caller replaces it at each step
        self.assigned_names: set[str] = set()  # the attributes that the monitored method has assigned
        self._fake_module, self._reject = fake_module, reject
        self._paths: dict[int, tuple[AccessPath, Any]] = {id(owner): (OWNER, owner)}
        pending = collections.deque([(OWNER, owner)])
        while pending:
            path, module = pending.popleft()
            for name, child in vars(module)["_modules"].items():
                if child is not None and id(child) not in self._paths:
                    self._paths[id(child)] = entry = path.extend(AccessKind.SUBMODULE, name), child
                    pending.append(entry)
        self._modules = dict(self._paths.values())

    def add_guard(self, path: AccessPath, check: GuardKind, expected: Any, detail: Any = None) -> bool:
        """Return False if this step has recorded the guard already."""
        is_new = (path, check, detail) not in self.reads
        self.reads[path, check, detail] = expected
        return is_new

    def get_path(self, value: Any) -> AccessPath | None:
        """Return None for an object that this call has created."""
        if (entry := self._paths.get(id(value))) is not None:
            if entry[0] in self._modules:
                self._record_module(*entry)
            return entry[0]
        if isinstance(value, types.ModuleType | enum.Enum) or (
            isinstance(value, type | types.FunctionType) and self._fake_module.is_external(value)
        ):
            return create_constant_path(self._fake_module.get_original(value))
        if isinstance(value, nn.Module) and self._fake_module.is_external(value):
            self._reject("the loop uses a module or a weight that lies outside its own module")
        return None

    def get_name(self, value: Any) -> str:
        """Return the attribute or global that `value` was read from, for a message."""
        return str(self._paths[id(value)][0].key) if id(value) in self._paths else type(value).__name__

    def get_tensor_path(self, tensor: Tensor) -> AccessPath | None:
        """Return the path of a parameter of the owner or its submodules."""
        for path, module in self._modules.items():
            for name, parameter in vars(module)["_parameters"].items():
                if parameter is tensor:
                    return path.extend(AccessKind.PARAMETER, name)
        return None

    def record_attribute(self, instance: Any, path: AccessPath, name: str, get_value: Callable[[], Any]) -> Any:
        """Return `get_value()`, which evaluates the attribute."""
        access = AccessKind.ATTRIBUTE
        if isinstance(instance, nn.Module):
            state = vars(instance)
            tables = {
                AccessKind.STATE: state,
                AccessKind.PARAMETER: state["_parameters"],
                AccessKind.SUBMODULE: state["_modules"],
            }
            if find_class_attribute(type(instance), name) is MISSING:
                access = next((access for access, table in tables.items() if name in table), access)
        try:
            value = get_value()
        except AttributeError:
            self.add_guard(path.extend(AccessKind.ATTRIBUTE, name), GuardKind.IDENTITY, IdentityKey(MISSING))
            raise
        state = getattr(instance, "__dict__", {})
        is_stored = state.get(name) is value or (isinstance(instance, nn.Module) and name in state["_buffers"])
        is_copied = self._fake_module.get_original(instance) is not instance
        if is_stored and is_copied and not (isinstance(value, PRIMITIVE_TYPES) or self._fake_module.is_external(value)):
            if not (isinstance(value, Tensor) and name in self.assigned_names):  # the slice includes that assignment
                self._reject(f"the loop reads `{name}`, which the same call has assigned")
        else:
            self.record_value(path.extend(access, name), value)
        return value

    def record_class_attribute(self, instance: Any, path: AccessPath, name: str) -> bool:
        """Record a method or a property whose code is monitored. Return False for any other attribute."""
        if isinstance(instance, type | types.ModuleType):
            return False
        member = find_class_attribute(type(instance), name)
        is_property = isinstance(member, property) and self._fake_module.get_original(member.fget) is not member.fget
        if not (is_property or (isinstance(member, _FUNCTION_TYPES) and name not in getattr(instance, "__dict__", ()))):
            return False
        self.record_method(instance, path, name)
        return True

    def record_method(self, instance: Any, path: AccessPath, name: str) -> None:
        member = self._fake_module.get_original(find_class_attribute(type(instance), name))
        self.add_guard(path, GuardKind.METHOD, IdentityKey(member), name)

    def record_module_call(self, module: nn.Module, path: AccessPath) -> None:
        original = self._fake_module.get_original(module)
        if self.add_guard(path, GuardKind.NO_HOOKS, None):
            self.record_method(module, path, "forward")
            name = path.get_submodule_name()
            if any(vars(original)[hooks] for hooks in torch_compat.CALL_HOOKS):
                self._reject(f"`{name}` has a hook, which the fused layer would not call")
            if is_replaced(original, "forward"):
                is_offloaded = offloading.has_offloaded_weights(original)
                self._reject(offloading.OFFLOAD_REASON if is_offloaded else f"`{name}` has had its forward replaced")

    def record_code(self, original: types.FunctionType) -> bool:
        path = create_constant_path(original).extend(AccessKind.ATTRIBUTE, "__code__")
        return self.add_guard(path, GuardKind.IDENTITY, IdentityKey(original.__code__))

    def record_function(self, function: types.FunctionType) -> None:
        """Record the code, the defaults and the closure of a copied function that runs."""
        original = self._fake_module.get_original(function)
        path = create_constant_path(original)
        if not self.record_code(original):
            return
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self.record_value(path.extend(AccessKind.ATTRIBUTE, name), getattr(function, name))
        self.record_cells(function)
        for owner_class in self._fake_module.classes:
            # `super()` and operators reach a method without an attribute read.
            for name in {function.__name__, "__call__"} & vars(owner_class).keys():
                member = vars(owner_class)[name]
                if inspect.unwrap(getattr(member, "__func__", getattr(member, "fget", member))) is function:
                    members = create_constant_path(self._fake_module.get_original(owner_class))
                    members = members.extend(AccessKind.ATTRIBUTE, "__dict__")
                    self.add_guard(
                        members.extend(AccessKind.ITEM, name),
                        GuardKind.IDENTITY,
                        IdentityKey(self._fake_module.get_original(member)),
                    )

    def record_cells(self, function: types.FunctionType) -> None:
        for cell in (cell for cell in function.__closure__ or () if self._fake_module.is_external(cell)):
            path = create_constant_path(self._fake_module.get_original(cell)).extend(
                AccessKind.ATTRIBUTE, "cell_contents"
            )
            for contents in get_cell_contents(cell):
                self.record_value(path, contents)

    def record_global(self, namespace: LazyGlobals, name: str, value: Any) -> None:
        self.record_value(create_constant_path(namespace.original).extend(AccessKind.ITEM, name), value)

    def record_value(self, path: AccessPath, value: Any) -> None:
        """Record that `path` evaluates to `value`. A container is recorded with all its items."""
        if isinstance(value, PRIMITIVE_TYPES) and not isinstance(value, numpy.generic):
            self.add_guard(path, GuardKind.VALUE, value)
        elif isinstance(value, numpy.ndarray | numpy.generic | numbers.Number):
            self._paths.setdefault(id(value), (path, value))
            self.add_guard(path, GuardKind.ARRAY, IdentityKey(numpy.array(value)))
        elif isinstance(value, Tensor):
            self.add_guard(path, GuardKind.TENSOR, IdentityKey(self._fake_module.get_original(value)))
        elif isinstance(value, types.MethodType) and not isinstance(value.__self__, numpy.random.Generator):
            self.record_value(path.extend(AccessKind.ATTRIBUTE, "__func__"), value.__func__)
            self.record_value(path.extend(AccessKind.ATTRIBUTE, "__self__"), value.__self__)
        elif value is discard_output or isinstance(value, LazyGlobals):
            return
        elif isinstance(value, types.BuiltinMethodType) and self._fake_module.is_external(value):
            self.add_guard(path, GuardKind.EQUAL, IdentityKey(self._fake_module.get_original(value)))
            if not isinstance(value.__self__, types.ModuleType | type | None):
                self.record_value(path.extend(AccessKind.ATTRIBUTE, "__self__"), value.__self__)
        elif isinstance(value, type | types.ModuleType) or inspect.isroutine(value):
            is_bound = isinstance(value, types.BuiltinMethodType)
            self.add_guard(
                path,
                GuardKind.EQUAL if is_bound else GuardKind.IDENTITY,
                IdentityKey(self._fake_module.get_original(value)),
            )
        elif isinstance(value, Iterator):
            self._reject(f"the loop reads the iterator `{path.key}`, whose state cannot be checked")
        elif path.depth > _MAX_DEPTH:
            self._reject("the loop reads settings that are nested too deeply to be checked")
        elif isinstance(value, nn.Module):
            if (first_path := self.get_path(value)) not in (path, None):
                self.add_guard(path, GuardKind.ALIAS, first_path)
        elif (first_path := self._paths.setdefault(id(value), (path, value))[0]) != path and not isinstance(
            value, tuple
        ):
            self.add_guard(path, GuardKind.ALIAS, first_path)
            self._record_object(first_path, value)
        else:
            self._record_object(path, value)

    def record_identity(self, value: Any) -> None:
        """Record that the path of `value`, if it has one, leads to the same object."""
        if id(value) in self._paths and not isinstance(value, nn.Module):
            original = self._fake_module.get_original(value)
            self.add_guard(self._paths[id(value)][0], GuardKind.IDENTITY, IdentityKey(original))

    def record_method_result(self, instance: Any, name: str, args: tuple[Any, ...], result: Any) -> Any:
        """Record that the side-effect-free method `name` of `instance` returns `result` for `args`, and return it."""
        if (path := self.get_path(instance)) is None:
            self._reject(f"the loop calls `{name}`, whose result or effect cannot be checked")
        else:
            self.add_guard(path.extend(AccessKind.ATTRIBUTE, name), GuardKind.CALL, result, args)
        return result

    def has_unmonitored_state(self, value: Any) -> bool:
        """Return True if `value` is an external object of a library class, for which `record_value` guards the type."""
        return (
            id(value) in self._paths
            and not isinstance(value, _FULLY_RECORDED_TYPES)
            and not _is_guarded_by_equality(value)
            and _has_library_methods(type(value))
        )

    def record_operands(self, values: Iterable[Any]) -> None:
        """Record the state of the library objects in `values` and its containers, which unmonitored code receives."""
        pending, seen = list(values), set()
        while pending:
            if isinstance(value := pending.pop(), int | float | str | Tensor) or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, list | tuple | dict):
                pending += dict.values(value) if isinstance(value, dict) else value
            elif self.has_unmonitored_state(value):
                self.record_state(value)

    def record_state(self, value: Any) -> None:
        """Record all attributes of `value`, if it has a path, or its identity if the fake module shares it."""
        if id(value) not in self._paths or isinstance(value, nn.Module):
            return
        path, attributes = self._paths[id(value)][0], {}
        slot_names = [name for base in type(value).__mro__ for name in _get_slot_names(base)]
        if self._fake_module.get_original(value) is value:
            self.record_identity(value)
        elif hasattr(value, "__dict__"):
            if self.add_guard(path.extend(AccessKind.ATTRIBUTE, "__dict__"), GuardKind.KEYS, list(vars(value))):
                attributes = {name: getattr(value, name, MISSING) for name in (*vars(value), *slot_names)}
        elif not slot_names:
            self._reject(f"the loop uses `{path.key}`, whose state cannot be checked")
        elif self.add_guard(path, GuardKind.TYPE, IdentityKey(self._fake_module.get_original(type(value))), "slots"):
            attributes = {name: getattr(value, name, MISSING) for name in slot_names}
        for name, item in attributes.items():
            self.record_value(path.extend(AccessKind.ATTRIBUTE, name), item)
        self.record_operands(attributes.values())

    def _record_module(self, path: AccessPath, module: nn.Module) -> None:
        if path.parent is None or not self.add_guard(
            path, GuardKind.TYPE, IdentityKey(get_unsharded_class(self._fake_module.get_original(module)))
        ):
            return
        if isinstance(module, nn.ParameterDict | nn.ParameterList):
            is_dict = isinstance(module, nn.ParameterDict)
            self.add_guard(path, *((GuardKind.KEYS, list(module)) if is_dict else (GuardKind.LENGTH, len(module))))
            for key in module if is_dict else map(str, range(len(module))):
                access = AccessKind.PARAMETER if key in vars(module)["_parameters"] else AccessKind.ATTRIBUTE
                self.record_value(path.extend(access, key), getattr(module, key))
        elif isinstance(module, (*CONTAINERS, nn.Sequential)):
            self.record_submodules(module, path)

    def record_submodules(self, module: nn.Module, path: AccessPath) -> None:
        self.add_guard(path, GuardKind.SUBMODULES, list(vars(module)["_modules"]))
        for name, child in vars(module)["_modules"].items():
            self.record_value(path.extend(AccessKind.SUBMODULE, name), child)

    def record_parameters(self, module: nn.Module, path: AccessPath) -> None:
        parameters = vars(module)["_parameters"]
        self.add_guard(path.extend(AccessKind.STATE, "_parameters"), GuardKind.KEYS, list(parameters))
        for name, parameter in parameters.items():
            self.record_value(path.extend(AccessKind.PARAMETER, name), parameter)

    def _record_object(self, path: AccessPath, value: Any) -> None:
        if not self.add_guard(path, GuardKind.TYPE, IdentityKey(self._fake_module.get_original(type(value)))):
            return
        if _is_guarded_by_equality(value):
            original = self._fake_module.get_original(value)
            self.add_guard(path, GuardKind.EQUAL, IdentityKey(original.copy() if isinstance(value, set) else original))
        elif isinstance(value, Mapping):
            keys = list(value)
            self.add_guard(path, GuardKind.KEYS, [self._fake_module.get_original(key) for key in keys])
            for key in keys:
                self.record_value(path.extend(AccessKind.ITEM, self._fake_module.get_original(key)), value[key])
        elif isinstance(value, Sequence):
            self.add_guard(path, GuardKind.LENGTH, len(value))
            for index, item in enumerate(value):
                self.record_value(path.extend(AccessKind.ITEM, index), item)
        elif isinstance(value, functools.partial):
            for name in ("func", "args", "keywords"):
                self.record_value(path.extend(AccessKind.ATTRIBUTE, name), getattr(value, name))
