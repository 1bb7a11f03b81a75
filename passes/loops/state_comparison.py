"""Compares the results and the final state of two runs on fake modules."""

from __future__ import annotations

import collections
import types
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from moe_compile.passes.loops.isolation import PRIMITIVE_TYPES
from moe_compile.python_compat import READ_ONLY_MAPPINGS


def is_same_state(first: Any, second: Any, seen: dict[int, Any] | None = None) -> bool:
    seen = {} if seen is None else seen
    if type(first).__qualname__ != type(second).__qualname__:
        # Each fake module has its own copies of the user's classes.
        return False
    if isinstance(first, type | types.ModuleType | types.FunctionType | types.MethodType):
        return first.__name__ == second.__name__
    if first is second or id(first) in seen or (isinstance(first, nn.Parameter) and first.dim() > 1):
        return True
    if isinstance(first, Tensor):
        has_same_type = (first.shape, first.dtype) == (second.shape, second.dtype)
        return has_same_type and torch.allclose(first, second, rtol=1e-5, atol=1e-6, equal_nan=True)
    if isinstance(first, PRIMITIVE_TYPES):
        return first == second or first != first
    if isinstance(first, set | frozenset):
        return len(first) == len(second) and all(item in second for item in first if isinstance(item, PRIMITIVE_TYPES))
    seen[id(first)] = first
    if isinstance(first, numpy.ndarray | numpy.generic):
        return is_same_state(first.tolist(), second.tolist(), seen)
    if isinstance(first, list | tuple | collections.deque):
        return len(first) == len(second) and all(is_same_state(a, b, seen) for a, b in zip(first, second, strict=True))
    if isinstance(first, (dict, *READ_ONLY_MAPPINGS)):
        return is_same_state(list(first.items()), list(second.items()), seen)
    return is_same_state(_get_state(first), _get_state(second), seen)


def _get_state(item: Any) -> Any:
    if hasattr(item, "__dict__"):
        return vars(item)
    try:
        return item.__reduce_ex__(4)[1:3]
    except TypeError:  # it cannot be copied either
        return None
