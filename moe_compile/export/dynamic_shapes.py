"""Dynamic shapes: names and ranges of sizes, and runtime checks that reject sizes for which the trace is invalid."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.export.onnx.builder import GraphBuilder
from moe_compile.export.signature import ExportSignature
from moe_compile.passes import fx_utils

_UNBOUNDED_SIZE = 1 << 30
_LARGE_OFFSET = 1021  # prime, so that adding it to a size also violates divisibility guards
# ONNX operators by SymPy class name.
_ONNX_OPERATORS = {
    **{name: name for name in ("Add", "Mul", "Mod", "Min", "Max", "Pow", "And", "Or")},
    "PythonMod": "Mod",
    "CleanDiv": "Div",
    "Equality": "Equal",
    "Unequality": "Equal",
    "LessThan": "LessOrEqual",
    "StrictLessThan": "Less",
    "GreaterThan": "GreaterOrEqual",
    "StrictGreaterThan": "Greater",
}


def get_input_shapes(program: ExportedProgram) -> list[torch.Size]:
    """Return the traced shapes of the user inputs, with SymInts for dynamic sizes."""
    placeholders, user_inputs = program.graph.find_nodes(op="placeholder"), program.graph_signature.user_inputs
    return [fx_utils.get_fake_value(node).shape for node in placeholders if node.name in user_inputs]


def get_size_label(size: Any) -> str | None:
    """Return the name of a dynamic size that is declared as a string or a named Dim, else None."""
    return size if isinstance(size, str) else getattr(size, "__name__", None)


def to_dim_hint(size: Any) -> Any:
    """Convert a named size to `Dim.DYNAMIC`. A named Dim rejects guards irrelevant to ONNX, like `n != 1`."""
    if get_size_label(size) is None:
        return size
    low, high = get_declared_range(size)
    return torch.export.Dim.DYNAMIC(min=low, max=high if high < _UNBOUNDED_SIZE else None)


def get_declared_range(size: Any) -> tuple[int, int]:
    return int(getattr(size, "min", 0)), int(min(getattr(size, "max", _UNBOUNDED_SIZE), _UNBOUNDED_SIZE))


def format_expression(expression: object, labels: Mapping[str, str]) -> str:
    """Format `expression` with its symbols replaced by the user's names in `labels`."""
    text = str(expression)
    return labels.get(text) or re.sub(r"\w+", lambda symbol: labels.get(symbol[0], symbol[0]), text)


def shift_sizes(program: ExportedProgram, offset: int) -> dict[Any, int]:
    """Map each symbol to its size in the example plus `offset`, clamped so that all symbols stay in range.

    All symbols get the same offset, since the model may rely on relations between them that the trace does not record.
    """
    example_sizes = {
        symbol: torch_compat.get_hint(size)
        for shape in get_input_shapes(program)
        for size in shape
        for symbol in torch_compat.get_free_symbols(size)
    }
    for symbol, size in example_sizes.items():
        bounds = program.range_constraints[symbol]
        offset = int(min(max(offset, min(max(1, bounds.lower) - size, 0)), bounds.upper - size))
    return {symbol: size + offset for symbol, size in example_sizes.items()}


def add_constraint_checks(op: GraphBuilder, program: ExportedProgram, signature: ExportSignature) -> list[str]:
    """Add a runtime check for each size constraint, and return their texts, which also appear in a run's error."""
    labels: dict[str, str] = {}
    symbol_sources: dict[Any, tuple[ir.Value, int]] = {}
    inputs = dict(zip(signature.example, op.graph.inputs, strict=True))
    for name, dim, declared, traced in _iterate_dynamic_sizes(program, signature):
        labels.setdefault(str(traced), get_size_label(declared) or f"{name}.shape[{dim}]")
        if list(map(str, symbols := torch_compat.get_free_symbols(traced))) == [str(traced)]:
            symbol_sources.setdefault(symbols[0], (inputs[name], dim))

    def emit_term(term: Any) -> ir.Value:
        if term in symbol_sources:
            value, dim = symbol_sources[term]
            return op("Shape", value, start=dim, end=dim + 1)
        if term.is_Integer:
            return op.add_constant([int(term)])
        op_name = type(term).__name__
        if op_name == "FloorDiv":  # ONNX's Div truncates toward zero, while its Mod matches Python's
            dividend, divisor = map(emit_term, term.args)
            return op("Div", op("Sub", dividend, op("Mod", dividend, divisor)), divisor)
        result = functools.reduce(functools.partial(op, _ONNX_OPERATORS[op_name]), map(emit_term, term.args))
        return op("Not", result) if op_name == "Unequality" else result

    texts = []
    for guard in dict.fromkeys(find_constraints(program, signature)):
        text = format_expression(f"{guard.lhs} {guard.rel_op} {guard.rhs}" if guard.is_Relational else guard, labels)
        op.insert_before, op.prefix = None, f"needs {text}"
        try:
            is_violated = op("Cast", op("Not", emit_term(guard)), to=ir.DataType.INT64)
        except KeyError:
            raise MoECompileError(
                f"the trace is valid only for {text}, which ONNX cannot check: remove those sizes from dynamic_shapes"
            ) from None
        # ONNX has no assertion, but an index out of range is an error.
        output, zero = op.graph.outputs[0], op("Gather", [0], is_violated)
        checked = op("Reshape", output, op("Add", op("Shape", output), zero), allowzero=1)
        checked.type, checked.shape = output.type, output.shape
        op.graph.outputs[0] = checked
        texts.append(text)
    return texts


def find_constraints(program: ExportedProgram, signature: ExportSignature) -> Iterator[Any]:
    """Yield the trace's constraints beyond the declared ranges. Its other guards only distinguish memory layouts."""
    conditions = []
    for _, _, declared, traced in _iterate_dynamic_sizes(program, signature):
        for symbol in torch_compat.get_free_symbols(traced):
            conditions = torch_compat.get_shape_guards(traced)
            bounds, (low, high) = program.range_constraints[symbol], get_declared_range(declared)
            if bounds.upper < high:
                yield symbol <= bounds.upper
            if bounds.lower > max(low, 2):
                yield symbol >= bounds.lower
    # Ranges do not capture guards on several sizes, such as one on the token count.
    large_sizes = shift_sizes(program, _LARGE_OFFSET)
    small_sizes = {symbol: max(program.range_constraints[symbol].lower, 2) for symbol in large_sizes}
    for condition in (condition for condition in conditions if condition.free_symbols <= large_sizes.keys()):
        if not condition.subs(large_sizes) or (_is_constant_bound(condition) and not condition.subs(small_sizes)):
            yield condition


def _iterate_dynamic_sizes(program: ExportedProgram, signature: ExportSignature) -> Iterator[tuple[str, int, Any, Any]]:
    """Yield the input's name, the dimension, the user's name or Dim, and the traced size."""
    for name, shape in zip(signature.example, get_input_shapes(program), strict=True):
        for dim, declared in signature.dynamic_sizes.get(name, {}).items():
            yield name, dim, declared, shape[dim]


def _is_constant_bound(condition: Any) -> bool:
    """Return whether `condition` is an inequality against a constant, rather than a relation between sizes."""
    if getattr(condition, "rel_op", "==") in ("==", "!="):
        return False
    terms = (condition.lhs - condition.rhs).as_ordered_terms()
    return len({term.could_extract_minus_sign() for term in terms if term.free_symbols}) == 1
