"""Finds the models that a compiled function may call."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

from torch import Tensor, nn

from moe_compile.python_compat import READ_ONLY_MAPPINGS, get_cell_contents, resolve_globals


def find_reachable_models(function: Any, depth: int = 2) -> list[nn.Module]:
    """Return the modules that `function` references through its closure, its globals, `self` and its callees."""
    function, values = inspect.unwrap(function), []
    if isinstance(function, functools.partial):
        values, function = [*function.args, *function.keywords.values()], inspect.unwrap(function.func)
    if not isinstance(function, types.FunctionType | types.MethodType):
        function = getattr(function, "__call__", None)  # noqa: B004
    if isinstance(function, types.MethodType):
        values, function = [*values, function.__self__], function.__func__
    if isinstance(function, types.FunctionType):
        names = function.__code__.co_names
        values += [item for cell in function.__closure__ or () for item in get_cell_contents(cell)]
        values += resolve_globals(function.__globals__, names).values()
        for item in [item for item in values if not isinstance(item, nn.Module | types.ModuleType | Tensor)]:
            if isinstance(item, types.FunctionType):
                values += find_reachable_models(item, depth - 1) if depth else []
            elif isinstance(item, (dict, *READ_ONLY_MAPPINGS)):
                values += item.values()
            elif isinstance(item, list | tuple):
                values += item
            else:
                values += [vars(item)[name] for name in names if name in getattr(item, "__dict__", ())]
    return [item for item in values if isinstance(item, nn.Module)]
