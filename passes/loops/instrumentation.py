"""Rewrites user code so that each read, write, call, comparison and branch passes through a `Monitor`.

A syntax node outside the allow list becomes a call of `Monitor.record_violation`, so new syntax declines a layer.
"""

from __future__ import annotations

import ast
import copy
import functools
import types
from typing import Any

from moe_compile.passes.loops.isolation import is_user_module
from moe_compile.passes.loops.source_lookup import find_definition, get_future_flags, iterate_code_objects

MONITOR_NAME = "_moe_monitor"  # a builtin of the instrumented code

_ALLOWED_NODES = (
    ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Delete, ast.Expr, ast.Pass, ast.Return, ast.Raise, ast.Assert,
    ast.For, ast.While, ast.If, ast.Break, ast.Continue, ast.With, ast.Try, ast.Match, ast.FunctionDef,
    ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal,
    ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Starred, ast.Call, ast.Lambda, ast.NamedExpr,
    ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.JoinedStr, ast.FormattedValue,
    ast.List, ast.Tuple, ast.Set, ast.Dict, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp,
    ast.Yield, ast.YieldFrom,
)  # fmt: skip


def instrument_statements(body: list[ast.stmt]) -> list[ast.stmt]:
    """Return an instrumented copy of `body`."""
    return _Instrumenter().visit(ast.Module(copy.deepcopy(body), [])).body


def instrument_code(code: types.CodeType) -> types.CodeType:
    """Return the instrumented version of `code`, with the same free variables, or raise DeclineError."""
    return _instrument_code(code, code.co_filename)


@functools.lru_cache(maxsize=512)
def _instrument_code(code: types.CodeType, filename: str) -> types.CodeType:
    definition: Any = copy.deepcopy(find_definition(code))
    definition.decorator_list, definition.type_params = [], []
    definition.args.defaults, definition.args.kw_defaults = [], [None] * len(definition.args.kwonlyargs)
    definition = _Instrumenter().visit(definition)
    if isinstance(definition, ast.FunctionDef):
        definition.name = "_moe_function"  # a recursive call must find the name where it did before
    outer: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass").body[0]
    outer.body = [definition if isinstance(definition, ast.stmt) else ast.Expr(definition)]
    tree = ast.fix_missing_locations(ast.Module([outer], []))
    module_code = compile(tree, filename, "exec", get_future_flags(code), dont_inherit=True)
    compiled = next(item for item in iterate_code_objects(module_code) if item.co_name in ("_moe_function", "<lambda>"))
    return compiled.replace(co_name=code.co_name)


def is_instrumented(code: types.CodeType) -> bool:
    return MONITOR_NAME in code.co_names


def _call_monitor(method: str, template: ast.AST, *args: Any) -> Any:
    function = ast.Attribute(ast.Name(MONITOR_NAME, ast.Load()), method, ast.Load())
    call = ast.Call(function, [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args], [])
    for node in ast.walk(call):
        if not hasattr(node, "lineno"):
            ast.copy_location(node, template)
    return call


def _create_statement(method: str, template: ast.AST, *args: Any) -> ast.stmt:
    return ast.copy_location(ast.Expr(_call_monitor(method, template, *args)), template)


def _only_raises(body: list[ast.stmt]) -> bool:
    return isinstance(body[-1], ast.Raise) and all(
        isinstance(statement, ast.Assign | ast.Expr) for statement in body[:-1]
    )


class _Instrumenter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._is_validation = False  # in a test that only decides whether to raise, and so needs no second outcome
        self._outer_names: set[str] = set()  # declared global or nonlocal

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.stmt | ast.expr) and not isinstance(node, _ALLOWED_NODES):
            reason = f"the loop contains unsupported syntax ({type(node).__name__})"
            if isinstance(node, ast.stmt):
                return [_create_statement("record_violation", node, reason), node]
            return ast.BoolOp(ast.Or(), [_call_monitor("record_violation", node, reason), node])
        result = super().visit(node)
        if isinstance(node, ast.stmt) and not isinstance(node, ast.FunctionDef) and self._outer_names:
            header_nodes = [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.stmt)]
            stored = {n.id for child in header_nodes for n in ast.walk(child) if _is_stored_name(n)}  # type: ignore[attr-defined]
            if written := sorted(stored & self._outer_names):
                return [_create_statement("record_variable_write", node, written[0]), *_as_list(result)]
        return result

    def _visit_test(self, test: ast.expr) -> ast.expr:
        if isinstance(test, ast.BoolOp):
            test.values = [self._visit_test(operand) for operand in test.values]
            return test
        is_variable = isinstance(test, ast.Name | ast.BinOp | ast.Subscript)
        return (
            self.visit(test)
            if self._is_validation
            else _call_monitor("record_test", test, self.visit(test), is_variable)
        )

    def _visit_validation(self, test: ast.expr) -> ast.expr:
        previous, self._is_validation = self._is_validation, True
        test, self._is_validation = self.visit(test), previous
        return test

    def _visit_branch(self, node: Any) -> Any:
        is_validation = isinstance(node, ast.If) and _only_raises(node.body)
        test, node.test = node.test, ast.Constant(None)
        self.generic_visit(node)
        node.test = self._visit_validation(test) if is_validation else self._visit_test(test)
        return node

    visit_If = visit_While = visit_IfExp = _visit_branch

    def visit_Assert(self, node: ast.Assert) -> Any:
        node.test = self._visit_validation(node.test)
        return node

    def visit_Global(self, node: Any) -> Any:
        self._outer_names.update(node.names)
        return node

    visit_Nonlocal = visit_Global

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        node.returns = None
        self.generic_visit(node)
        node.body.insert(0, _create_statement("enter_function", node))
        return node

    def visit_Lambda(self, node: ast.Lambda) -> Any:
        self.generic_visit(node)
        node.body = ast.BoolOp(ast.Or(), [_call_monitor("enter_function", node), node.body])
        return node

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        self.generic_visit(node)
        node.elt = ast.BoolOp(ast.Or(), [_call_monitor("enter_function", node), node.elt])
        return node

    def visit_arg(self, node: ast.arg) -> Any:
        node.annotation = None
        return node

    def visit_comprehension(self, node: ast.comprehension) -> Any:
        node.target, node.iter = self.visit(node.target), self.visit(node.iter)
        node.ifs = [self._visit_test(test) for test in node.ifs]
        return node

    def visit_withitem(self, node: ast.withitem) -> Any:
        self.generic_visit(node)
        node.context_expr = _call_monitor("record_context_manager", node.context_expr, node.context_expr)
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> Any:
        self.generic_visit(node)
        node.body.insert(0, _create_statement("check_caught_exception", node))
        return node

    def visit_Match(self, node: ast.Match) -> Any:
        node.subject = _call_monitor("check_match_subject", node, self.visit(node.subject))
        for case in node.cases:
            case.guard = case.guard and self._visit_test(case.guard)
            case.body = self.visit(ast.Module(case.body, [])).body
        values = [item.value for case in node.cases for item in ast.walk(case) if isinstance(item, ast.MatchValue)]
        return [*(ast.copy_location(ast.Expr(self.visit(copy.deepcopy(value))), node) for value in values), node]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        if not node.level and not is_user_module(node.module):
            imports = ((alias.name, ast.Name(alias.asname or alias.name, ast.Load())) for alias in node.names)
            return [node, *(_create_statement("record_import", node, node.module, *entry) for entry in imports)]
        return [_create_statement("record_violation", node, f"the loop imports from `{node.module}`"), node]

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if isinstance(node.ctx, ast.Load):
            return _call_monitor("get_attribute", node, self.visit(node.value), node.attr)
        node.value = _call_monitor("record_write", node, self.visit(node.value), node.attr)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        name = ast.unparse(node.value) if not isinstance(node.ctx, ast.Load) else ""
        self.generic_visit(node)
        index = ast.Attribute(ast.Name(MONITOR_NAME, ast.Load()), "index", ast.Load())
        key = ast.copy_location(ast.Subscript(index, node.slice, ast.Load()), node)
        if isinstance(node.ctx, ast.Load):
            return _call_monitor("get_item", node, node.value, key)
        node.value = _call_monitor("record_subscript_target", node, node.value, name)
        node.slice = _call_monitor("check_stored_key", node, key)
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        is_frame_dependent = isinstance(node.func, ast.Name) and node.func.id in ("super", "locals")
        self.generic_visit(node)
        is_generated = isinstance(node.func, ast.Name) and node.func.id in ("_moe_mark", "_moe_inlined")
        if not is_frame_dependent and not is_generated:
            node.func = _call_monitor("wrap_callee", node, node.func)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return _call_monitor(
            "apply_operator", node, type(node.op).__name__, self.visit(node.left), self.visit(node.right)
        )

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        operator_name = type(node.op).__name__
        if isinstance(node.target, ast.Name):
            left = ast.Name(node.target.id, ast.Load())
            result = _call_monitor("apply_operator", node, operator_name, left, self.visit(node.value), True)
            return ast.copy_location(ast.Assign([node.target], result), node)
        self.generic_visit(node)
        node.value = _call_monitor("check_augmented_operand", node, operator_name, node.value)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        node.operand = self._visit_test(node.operand) if isinstance(node.op, ast.Not) else self.visit(node.operand)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        node.values = [*map(self._visit_test, node.values[:-1]), self.visit(node.values[-1])]
        return node

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        no_parameters = ast.arguments([], [], None, [], [], None, [])
        later = [
            ast.Lambda(no_parameters, ast.BoolOp(ast.Or(), [_call_monitor("enter_function", node), operand]))
            for operand in node.comparators[1:]
        ]
        operators = tuple(type(operator).__name__ for operator in node.ops)
        return _call_monitor("apply_comparison", node, operators, node.left, node.comparators[0], *later)


def _is_stored_name(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)


def _as_list(statements: Any) -> list[ast.stmt]:
    return statements if isinstance(statements, list) else [statements]
