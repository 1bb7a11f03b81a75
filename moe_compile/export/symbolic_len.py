"""A `len` that returns symbolic sizes. The builtin converts its result to an int, which fixes a dynamic size."""

from __future__ import annotations

import builtins
import contextlib
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch

from moe_compile import torch_compat

_builtin_len = len


@contextlib.contextmanager
def patch_len() -> Iterator[None]:
    """Replace `builtins.len`, as torch.export replaces `max` and `min`, so that it applies to all traced code.

    The replacement equals the builtin on objects without a symbolic size, so other threads get the same results.
    Dynamo recognizes the builtin by its identity, so it is restored while Dynamo compiles, as it does for `torch.cond`.
    """

    def install_patch(*_: Any) -> None:
        builtins.len = _get_length

    def restore_builtin(*_: Any) -> None:
        builtins.len = _builtin_len

    try:
        with torch_compat.call_around_compiles(restore_builtin, install_patch):
            install_patch()
            yield
    finally:
        restore_builtin()


def _get_length(sized: Any, /) -> Any:
    method = getattr(type(sized), "__len__", None)
    if not isinstance(method, types.FunctionType):
        return _builtin_len(sized)
    length = method(sized)
    return length if isinstance(length, torch.SymInt) else operator.index(length)
