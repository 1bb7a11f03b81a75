"""Copies user code together with the state that it can reach, so that a dry run writes to nothing of the user's.

A copied function has copied globals, closure cells and defaults. A copied object is an instance of a copied class.
Globals are copied on first use. Library code and the objects that own an external resource are shared.
"""

from __future__ import annotations

import abc
import ast
import builtins
import collections
import contextlib
import copy
import enum
import functools
import itertools
import logging
import pickle
import random
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.python_compat import READ_ONLY_MAPPINGS, LazyGlobals, copy_function, get_cell_contents

PRIMITIVE_TYPES = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, enum.Enum, range)
LIBRARIES = frozenset({"torch", "numpy", "einops", *sys.stdlib_module_names})
HOST_GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator)

_MODEL_MODULES = ("moe_compile.nn.", "moe_compile.bench.layers.")  # define layers, so they count as user code
_STATEFUL_MODULES = ("random", "numpy", "numpy.random", "warnings", "torch")  # libraries that get a `ModuleCopy`
_SHARED_PACKAGES = ("torch", "logging", "threading", "multiprocessing", "typing", "_pytest", "os", "contextvars")
_SKIPPED_MEMBERS = ("__dict__", "__weakref__", "__init_subclass__", "__del__", "__abstractmethods__", "_abc_impl")
_CONTAINER_TYPES = (collections.OrderedDict, dict, list, set, collections.deque)
_CACHED_FUNCTION: Any = type(functools.cache(abs))
_HEAP_TYPE_FLAG, _IMMUTABLE_TYPE_FLAG = 1 << 9, 1 << 8


@functools.cache
def is_user_module(module_name: str | None) -> bool:
    package = (module_name or "").partition(".")[0]
    return package not in LIBRARIES and (package != "moe_compile" or f"{module_name}.".startswith(_MODEL_MODULES))


def is_user_namespace(namespace: dict[str, Any]) -> bool:
    """Return True if `namespace` is the globals of user code, whose behavior has to be checked."""
    return is_user_module(dict.get(namespace, "__name__"))  # a `LazyGlobals` would report the read


def discard_output(*args: Any, **kwargs: Any) -> None:
    """Do nothing. It replaces `print` and `warnings.warn` in copied code."""


class ModuleCopy(types.ModuleType):
    """A Python module whose attributes are those of a `LazyGlobals`."""

    def __init__(self, original: types.ModuleType, namespace: LazyGlobals) -> None:
        super().__init__(original.__name__)
        vars(self)["_moe_state"] = original, namespace

    def __getattr__(self, name: str) -> Any:
        original, namespace = self._moe_state
        return namespace[name] if name in namespace else namespace.copy_value(getattr(original, name))

    def __setattr__(self, name: str, value: Any) -> None:
        self._moe_state[1][name] = value


class StateCopier:
    def __init__(
        self, replace_code: Callable[[types.CodeType], types.CodeType], extra_builtins: Mapping[str, Any]
    ) -> None:
        """`replace_code` gives the code of each copied function, which may use `extra_builtins`."""
        self.generator = torch.Generator().manual_seed(0)  # replaces the default generator of the CPU
        self.functions: dict[types.CodeType, list[types.FunctionType]] = {}  # the copies, by their code
        self.classes: list[type] = []
        self.on_global_read: Callable[[LazyGlobals, str, Any], None] | None = None
        self.is_copying = False
        self._replace_code = replace_code
        self._copies: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        self._host_states: dict[Any, bytes] = {}
        self.builtins = vars(builtins) | {"print": discard_output, "__import__": self._import_module, **extra_builtins}

    def copy(self, value: Any) -> Any:
        if isinstance(value, PRIMITIVE_TYPES):
            return value
        if id(value) not in self._copies:
            self._register(value, self._copy(value))
        return self._copies[id(value)]

    def get_original(self, value: Any) -> Any:
        """Return the object that `value` is a copy of, or else `value`."""
        return self._originals.get(id(value), value)

    def is_external(self, value: Any) -> bool:
        """Return True if `value` is, or is a copy of, an object that existed before the dry run."""
        return id(value) in self._originals

    def has_new_host_draws(self) -> bool:
        """Return True if a generator of `random` or NumPy has advanced since the last call."""
        previous = self._host_states
        self._host_states = {generator: pickle.dumps(generator) for generator in previous}
        return previous != self._host_states

    def _register(self, original: Any, duplicate: Any) -> Any:
        self._copies[id(original)] = duplicate
        self._originals.setdefault(id(duplicate), original)
        self._originals[-id(original)] = original  # keeps its id from being reused
        return duplicate

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def _copy_module(self, module: nn.Module) -> nn.Module:
        raise NotImplementedError

    def _copy(self, value: Any) -> Any:
        value_type = type(value)
        if isinstance(value, Tensor):
            return self._copy_tensor(value)
        if isinstance(value, nn.Module):
            return self._copy_module(value)
        if isinstance(value, type):
            return self._copy_class(value)
        if isinstance(value, types.ModuleType):
            is_copied = value.__name__ in _STATEFUL_MODULES or is_user_module(value.__name__)
            return ModuleCopy(value, self.copy_globals(vars(value))) if is_copied else value
        if value_type is dict and "__builtins__" in value:
            return self.copy_globals(value)
        if value_type in (list, dict, set):
            return self._copy_items(value, self._register(value, value_type()))
        if value_type in (tuple, frozenset):
            return value_type(map(self.copy, value))
        if value_type in READ_ONLY_MAPPINGS:
            return value_type({self.copy(key): self.copy(item) for key, item in list(value.items())})
        if value_type is types.CellType:
            cell = self._register(value, types.CellType())
            for contents in get_cell_contents(value):
                cell.cell_contents = self.copy(contents)
            return cell
        if value_type is itertools.count:  # only its `repr` shows its state
            return itertools.count(*ast.literal_eval(f"[{repr(value).partition('(')[2][:-1]}]"))
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, HOST_GENERATORS) and not isinstance(value, random.SystemRandom):
            generator = copy.deepcopy(value)
            self._host_states[generator] = pickle.dumps(generator)
            return generator
        if isinstance(value, logging.Logger):
            logger = logging.Logger(value.name)
            logger.disabled = True
            return logger
        return self._copy_callable(value) or self._copy_instance(value)

    def _copy_callable(self, value: Any) -> Any:
        """Return None unless `value` is a function, or a wrapper of one."""
        if value is warnings.warn:
            return discard_output
        if value is torch.manual_seed:
            return self.generator.manual_seed
        if isinstance(value, types.FunctionType):
            return self._copy_function(value)
        if isinstance(owner := getattr(value, "__self__", None) if _is_method(value) else None, HOST_GENERATORS):
            return getattr(self.copy(owner), value.__name__)
        if isinstance(value, types.MethodType):
            return types.MethodType(self.copy(value.__func__), self.copy(owner))
        if isinstance(value, types.BuiltinMethodType):
            is_bound = isinstance(owner, list | dict | set | collections.deque | Tensor)
            return getattr(self.copy(owner), value.__name__) if is_bound else value
        if isinstance(value, functools.partial):
            return functools.partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if type(value) in (staticmethod, classmethod):
            return type(value)(self.copy(value.__func__))
        if type(value) is property:
            return property(*map(self.copy, (value.fget, value.fset, value.fdel)))
        if isinstance(value, _CACHED_FUNCTION):
            function = self.copy(value.__wrapped__)
            return value if function is value.__wrapped__ else functools.lru_cache(**value.cache_parameters())(function)
        return None

    def _copy_function(self, function: types.FunctionType) -> Any:
        if (uncompiled := torch_compat.get_uncompiled_function(function)) is not function:
            inner = self.copy(uncompiled)  # a wrapper of its own gives each copy one original
            return functools.wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs))
        if is_user_namespace(function.__globals__):
            code, namespace = self._replace_code(function.__code__), self.copy_globals(function.__globals__)
        elif wraps_user_code(function):
            code, namespace = function.__code__, function.__globals__
        else:
            return function
        duplicate = copy_function(function, code, namespace, self.copy, self._register)
        self.functions.setdefault(code, []).append(duplicate)
        return duplicate

    def copy_globals(self, namespace: dict[str, Any]) -> Any:
        if id(namespace) not in self._copies:
            copy_value = self._copy_global if is_user_namespace(namespace) else self._copy_library_global
            self._register(namespace, LazyGlobals(namespace, copy_value, self.builtins, self._report_global_read))
        return self._copies[id(namespace)]

    def _report_global_read(self, namespace: LazyGlobals, name: str, value: Any) -> None:
        if self.on_global_read is not None:
            self.on_global_read(namespace, name, value)

    def _copy_global(self, value: Any) -> Any:
        with self._hide_from_observers():
            return self.copy(value)

    def _copy_library_global(self, value: Any) -> Any:
        is_stateful = value is warnings.warn or value is torch.manual_seed or isinstance(value, types.ModuleType)
        is_random = _is_method(value) and isinstance(value.__self__, HOST_GENERATORS)
        return self._copy_global(value) if is_stateful or is_random else value

    def _import_module(self, *args: Any, **kwargs: Any) -> Any:
        with self._hide_from_observers():
            return self.copy(builtins.__import__(*args, **kwargs))

    @contextlib.contextmanager
    def _hide_from_observers(self) -> Iterator[None]:
        """Hide a copy that is made during a dry run from the run's observers."""
        previous, self.is_copying = self.is_copying, True
        try:
            with torch_compat.outside_tracing():
                yield
        finally:
            self.is_copying = previous

    def _copy_class(self, original: type) -> type:
        is_python_class = original.__flags__ & (_HEAP_TYPE_FLAG | _IMMUTABLE_TYPE_FLAG) == _HEAP_TYPE_FLAG
        if (
            not is_python_class
            or type(original) not in (type, abc.ABCMeta)
            or issubclass(original, BaseException)
            or not any(is_user_module(base.__module__) for base in original.__mro__)
        ):
            return original
        bases, members = tuple(map(self.copy, original.__bases__)), dict(vars(original))
        if id(original) in self._copies:  # a member of a base class refers to it
            return self._copies[id(original)]
        header = {name: members.pop(name) for name in ("__module__", "__slots__", "__orig_bases__") if name in members}
        metaclass: Any = type(original)
        try:
            duplicate = metaclass(original.__name__, bases, header | {"__qualname__": original.__qualname__})
        except TypeError:  # a library's `__init_subclass__` needs the arguments of the class statement
            return original
        self.classes.append(self._register(original, duplicate))
        for name, member in members.items():
            if name not in _SKIPPED_MEMBERS and not isinstance(member, types.MemberDescriptorType):
                is_metadata = name.startswith("__") and name.endswith("__") and not hasattr(type(member), "__get__")
                setattr(duplicate, name, member if is_metadata else self.copy(member))
        return duplicate

    def _copy_instance(self, value: Any) -> Any:
        value_type, copied_type = type(value), self.copy(type(value))
        if copied_type is value_type and (
            value_type is object
            or value_type.__module__.partition(".")[0] in (*_SHARED_PACKAGES, "moe_compile")
            or hasattr(value_type, "__del__")  # the copy would release the original's resource
        ):
            return value
        if isinstance(value, tuple) and copied_type is not value_type:
            return tuple.__new__(copied_type, map(self.copy, value))
        try:
            duplicate = copy.copy(value)
        except Exception:  # a lock, a generator
            return value
        if duplicate is value:
            return value
        with contextlib.suppress(TypeError):  # a class that derives from an extension type
            object.__setattr__(duplicate, "__class__", copied_type)
        self._register(value, duplicate)
        if isinstance(value, list | dict | set | collections.deque):
            self._copy_items(value, duplicate)
        if isinstance(state := getattr(duplicate, "__dict__", None), dict) and state is not vars(value):
            state.update({name: self.copy(item) for name, item in state.items()})
        for base in type(duplicate).__mro__ if copied_type is not value_type else ():
            for slot in (slot for slot in vars(base).values() if isinstance(slot, types.MemberDescriptorType)):
                with contextlib.suppress(AttributeError):  # an empty or read-only slot
                    slot.__set__(duplicate, self.copy(slot.__get__(duplicate)))
        return duplicate

    def _copy_items(self, original: Any, duplicate: Any) -> Any:
        """Fill `duplicate` through the methods of its built-in base class, from a snapshot of `original`."""
        base: Any = type(original)
        if base not in _CONTAINER_TYPES:
            base = next(base for base in _CONTAINER_TYPES if isinstance(original, base))
        items = list(base.items(original) if isinstance(original, dict) else base.__iter__(original))
        base.clear(duplicate)
        if isinstance(original, dict):
            for key, item in items:
                base.__setitem__(duplicate, self.copy(key), self.copy(item))
        else:
            (base.update if base is set else base.extend)(duplicate, map(self.copy, items))
        return duplicate


def _is_method(value: object) -> bool:
    return isinstance(value, types.MethodType | types.BuiltinMethodType)


def wraps_user_code(function: types.FunctionType, depth: int = 4) -> bool:
    """Return True for the wrapper that a library's decorator puts around a user's function."""
    contents = (item for cell in function.__closure__ or () for item in get_cell_contents(cell))
    wrapped = (item.__func__ if isinstance(item, types.MethodType) else item for item in contents)
    return any(
        is_user_namespace(item.__globals__) or (depth > 0 and wraps_user_code(item, depth - 1))
        for item in wrapped
        if isinstance(item, types.FunctionType)
    )
