"""Private and version-dependent APIs of symbolic sizes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.fake_impl import allocate_size
from torch._subclasses.fake_tensor import maybe_get_fake_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.singleton_int import SingletonInt


def is_symbolic(scalar: object) -> bool:
    return isinstance(scalar, torch.SymInt | torch.SymFloat | torch.SymBool)


def get_free_symbols(scalar: Any) -> list[Any]:
    return sorted(scalar.node.expr.free_symbols, key=str) if is_symbolic(scalar) else []


def get_fake_mode(fake: Tensor) -> Any:
    """Return the mode of `fake`, which has no `fake_mode` attribute if it is implemented in C++."""
    return maybe_get_fake_mode(fake)


_UNBACKED_HINT = 8


def get_hint(scalar: Any, sizes: Mapping[Any, int] | None = None) -> Any:
    """Return `scalar` on the example inputs, or with the symbols in `sizes` overridden, without adding a guard."""
    if not is_symbolic(scalar):
        return scalar
    hints, sizes = scalar.node.shape_env.backed_var_to_val, sizes or {}
    values = {symbol: sizes.get(symbol, hints.get(symbol, _UNBACKED_HINT)) for symbol in get_free_symbols(scalar)}
    # The hint of a nested tensor's ragged size is not an integer.
    values = {symbol: _UNBACKED_HINT if isinstance(value, SingletonInt) else value for symbol, value in values.items()}
    return scalar.node.pytype(scalar.node.expr.subs(values))


def make_shape_evaluator(shape: Sequence[Any], placeholders: Sequence[Any]) -> Callable[..., list[int]] | None:
    """Return a function from a Dynamo graph's inputs to the concrete `shape`, or None if that is data-dependent.

    `placeholders` contains the fake value of each input. Dynamo passes every symbol in their shapes as an input too.
    """
    input_indices = {fake.node.expr: index for index, fake in enumerate(placeholders) if isinstance(fake, torch.SymInt)}
    free_symbols = [symbol for size in shape for symbol in get_free_symbols(size)]
    if not all(symbol in input_indices for symbol in free_symbols):
        return None
    indices = [input_indices[symbol] for symbol in free_symbols]
    expressions = [size.node.expr if is_symbolic(size) else size for size in shape]

    @functools.lru_cache(maxsize=1024)
    def evaluate_shape(*values: int) -> list[int]:
        bindings = dict(zip(free_symbols, values, strict=True))
        return [size if isinstance(size, int) else int(size.subs(bindings)) for size in expressions]

    return lambda inputs: evaluate_shape(*(inputs[index] for index in indices))


def get_hint_and_max(fake: Any, symbol: Any) -> tuple[int, int]:
    """Return the hint of `symbol` in the shape of `fake`, and the maximum that the guards allow."""
    shape_env = get_fake_mode(fake).shape_env
    upper = shape_env.var_to_range[symbol].upper
    return int(shape_env.backed_var_to_val.get(symbol, _UNBACKED_HINT)), int(min(upper, sys.maxsize))


def get_shape_guards(size: Any) -> list[Any]:
    """Return all guards of the shape environment of `size`, as SymPy expressions."""
    return [guard.expr for guard in size.node.shape_env.guards]


def is_always_true(condition: Any) -> bool:
    """Return True if `condition` is true for every call of the graph, without adding a guard."""
    return statically_known_true(condition)


def create_unbacked_size(fake: Any) -> torch.SymInt:
    """Return a data-dependent size in a fake kernel, whether or not Dynamo is configured to capture such sizes."""
    return allocate_size(get_fake_mode(fake).shape_env)


def assume_true(condition: Any) -> None:
    """Let tracing assume `condition`. On concrete sizes, check it."""
    torch._check(condition)


def is_always_equal(first: Any, second: Any) -> bool:
    return is_always_true(first == second)


def sym_min(first: int, second: int) -> int:
    """Return `torch.sym_min`, which Dynamo in torch 2.11 cannot trace on ints. Dynamo's `min` adds no guard either."""
    return min(first, second) if torch.compiler.is_dynamo_compiling() else torch.sym_min(first, second)  # type: ignore[return-value]


def sym_max(first: int, second: int) -> int:
    """Return `torch.sym_max`, with the same workaround as the minimum."""
    return max(first, second) if torch.compiler.is_dynamo_compiling() else torch.sym_max(first, second)  # type: ignore[return-value]
