"""Introspection of user code whose details depend on the Python version."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    _SIGNATURE_OPTIONS: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    _SIGNATURE_OPTIONS = {}

# Neither is a subclass of dict. frozendict and lazy imports exist from Python 3.15 on.
READ_ONLY_MAPPINGS = (types.MappingProxyType, getattr(builtins, "frozendict", types.MappingProxyType))
_LAZY_IMPORT_TYPE: Any = getattr(types, "LazyImportType", ())


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return `inspect.signature(function)`, with a ForwardRef for each annotation that has an undefined name."""
    return inspect.signature(function, **_SIGNATURE_OPTIONS)


def resolve_globals(namespace: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return the entries of a module's `namespace` for `names`, with lazy imports resolved as on their first use.

    Undefined names and failed imports are omitted. Code that uses such a name raises the error itself.
    """
    values = {}
    for name in names:
        if isinstance(value := namespace.get(name), _LAZY_IMPORT_TYPE):
            with contextlib.suppress(Exception):
                values[name] = namespace[name] = value.resolve()
        elif name in namespace:
            values[name] = value
    return values


def get_cell_contents(cell: types.CellType) -> list[Any]:
    """Return a list of the cell's value, which is empty if its variable is unbound."""
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


class LazyGlobals(dict[str, Any]):
    """Globals for copied functions. The first read of a name stores `copy_value` of its value in `original`."""

    def __init__(
        self,
        original: dict[str, Any],
        copy_value: Callable[[Any], Any],
        builtin_values: dict[str, Any],
        on_read: Callable[[LazyGlobals, str, Any], None] | None = None,
    ) -> None:
        # The interpreter reads these entries without calling `__getitem__`.
        module_names = ("__name__", "__package__", "__spec__", "__file__")
        super().__init__({name: original[name] for name in module_names if name in original})
        self["__builtins__"] = builtin_values
        self.original, self.copy_value, self._on_read = original, copy_value, on_read

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if self._on_read is not None:
            self._on_read(self, name, value)
        return value

    def __missing__(self, name: str) -> Any:
        if name not in self.original:
            raise KeyError(name)
        value = self[name] = self.copy_value(resolve_globals(self.original, [name]).get(name, self.original[name]))
        return value

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.original

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default


def copy_function(
    function: types.FunctionType,
    code: types.CodeType,
    namespace: dict[str, Any],
    copy_value: Callable[[Any], Any],
    register: Callable[[Any, Any], Any],
) -> types.FunctionType:
    """Return `function` with other code and globals, and with `copy_value` of its cells, defaults and attributes.

    `register(function, copy)` is called before the defaults and attributes are copied, since they may refer to it.
    """
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(copy_value(cells[name]) for name in code.co_freevars)
    duplicate = types.FunctionType(code, namespace, function.__name__, None, closure)
    register(function, duplicate)
    duplicate.__qualname__, duplicate.__module__ = function.__qualname__, function.__module__
    duplicate.__defaults__ = copy_value(function.__defaults__)
    duplicate.__kwdefaults__ = copy_value(function.__kwdefaults__)
    vars(duplicate).update({name: copy_value(item) for name, item in vars(function).items()})
    return duplicate
