"""Finds the side-effect-free expressions of a method, and those that may be a capacity, by their syntax."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

_PURE_FUNCTIONS = frozenset({
    "isinstance", "hasattr", "getattr", "callable", "len", "type", "bool", "int", "min", "max", "round", "range",
})  # fmt: skip
_ARITHMETIC = (
    ast.Name, ast.Attribute, ast.Constant, ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Subscript, ast.IfExp, ast.Compare,
)  # fmt: skip
_TRUNCATING_FUNCTIONS = ("min", "max", "clamp", "clamp_max", "split", "chunk", "narrow", "topk", "range", "islice")


def find_limit_expressions(code: Iterable[ast.AST]) -> Iterator[ast.expr]:
    """Yield the side-effect-free expressions at which `code` could truncate a list of tokens."""
    for node in (node for tree in code for node in ast.walk(tree)):
        operands: list[ast.expr] = []
        if isinstance(node, ast.Subscript):
            operands = get_slice_bounds(node)
        elif isinstance(node, ast.Compare):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod | ast.Sub):
            operands = [node.left, node.right]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _TRUNCATING_FUNCTIONS:
            along_features = any(item.arg == "dim" and ast.unparse(item.value) != "0" for item in node.keywords)
            operands = [] if along_features else [*node.args, *(item.value for item in node.keywords)]
        yield from filter(is_pure, operands)


def get_slice_bounds(subscript: ast.Subscript) -> list[ast.expr]:
    """Return the bounds of a slice of the first dimension."""
    first = subscript.slice.elts[0] if isinstance(subscript.slice, ast.Tuple) else subscript.slice
    return [end for end in (first.upper, first.lower) if end and is_pure(end)] if isinstance(first, ast.Slice) else []


def is_pure(expression: ast.expr) -> bool:
    def is_safe(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            callee = ast.unparse(node.func)
            return callee in _PURE_FUNCTIONS or callee.startswith("math.") or callee.endswith((".size", ".numel"))
        return isinstance(node, _ARITHMETIC) or not isinstance(node, ast.expr)

    return all(map(is_safe, ast.walk(expression)))
