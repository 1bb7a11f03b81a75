"""Flattens a function's syntax tree into simple statements (steps), and compiles edited statements to a function."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import itertools
import textwrap
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from moe_compile.passes.errors import DeclineError
from moe_compile.passes.loops.source_lookup import find_definition, get_future_flags
from moe_compile.python_compat import get_signature, resolve_globals

_SIMPLE_STATEMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)
_LAZY = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.JoinedStr)
_SCOPES = (ast.Lambda, ast.FunctionDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def parse_definition(code: types.CodeType) -> ast.FunctionDef:
    """Return the definition of `code`, with the line numbers of its file. The caller must not modify it."""
    definition = find_definition(code)
    if not isinstance(definition, ast.FunctionDef):
        location = f"{code.co_filename}:{code.co_firstlineno}"
        raise DeclineError(f"the source of `{code.co_name}` is not a plain function", source=location)
    return definition


def find_names(tree: ast.AST, context: type = ast.Load) -> set[str]:
    """Return the names that `tree` reads, or with `context=ast.Store` those that it binds."""
    direct_names = set()
    if isinstance(tree, ast.Name) and isinstance(tree.ctx, (context, ast.Del)):
        direct_names.add(tree.id)
    if isinstance(tree, ast.AugAssign) and isinstance(tree.target, ast.Name):
        direct_names.add(tree.target.id)
    if context is ast.Store and (name := _get_declared_name(tree)):
        direct_names.add(name)
    child_names = set().union(*(find_names(child, context) for child in ast.iter_child_nodes(tree)))
    if not isinstance(tree, _SCOPES):
        return direct_names | child_names
    generators = getattr(tree, "generators", [])
    if context is ast.Store:
        targets = (node.target.id for node in ast.walk(tree) if generators and isinstance(node, ast.NamedExpr))
        return direct_names.union(targets)
    if isinstance(tree, ast.Lambda | ast.FunctionDef):
        parameters = {node.arg for node in ast.iter_child_nodes(tree.args) if isinstance(node, ast.arg)}
        return (child_names - parameters).union(*map(find_names, (tree.args, *getattr(tree, "decorator_list", ()))))
    return child_names.difference(*(find_names(loop.target, ast.Store) for loop in generators)) | find_names(
        generators[0].iter
    )


def _get_declared_name(node: ast.AST) -> str | None:
    """Return the name that a definition, an import, a handler or a pattern binds without an `ast.Name`."""
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return getattr(node, "name", None) or getattr(node, "rest", None)


def is_branchless(statement: ast.stmt) -> bool:
    """Return True for a simple statement that evaluates all its subexpressions."""
    return isinstance(statement, _SIMPLE_STATEMENTS) and not any(
        isinstance(node, _LAZY[:-1]) for node in ast.walk(statement)
    )


def get_root_name(expression: ast.AST) -> str | None:
    """Return the name at the start of `name.a[b].c(d)`."""
    while isinstance(expression, ast.Attribute | ast.Subscript | ast.Call):
        expression = expression.func if isinstance(expression, ast.Call) else expression.value
    return expression.id if isinstance(expression, ast.Name) else None


def parse_statements(text: str, template: ast.AST) -> list[ast.stmt]:
    """Parse `text` into statements that have the source location of `template`."""
    body = ast.parse(textwrap.dedent(text)).body
    for node in (node for statement in body for node in ast.walk(statement)):
        ast.copy_location(node, template)
    return body


@dataclass
class MethodSource:
    """A method, rewritten so that each intermediate result outside its loops has a name."""

    function: types.FunctionType
    body: list[ast.stmt] = field(init=False)
    cells: dict[str, Any] = field(default_factory=dict)  # names that the rewritten code needs besides the user's
    inlined: list[tuple[ast.expr, types.FunctionType]] = field(default_factory=list)  # each callee, and its function
    # For each step of a statement that was split: all its steps, and its original form unless a step was inlined.
    splits: dict[ast.stmt, tuple[list[ast.stmt], ast.stmt | None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        code = self.function.__code__
        self.definition, self._name_ids = parse_definition(code), itertools.count()
        self.file, self.owner = code.co_filename, code.co_varnames[0]
        location = f"{self.file}:{code.co_firstlineno}"
        if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
            raise DeclineError(f"`{code.co_name}` is a generator", source=location)
        calls = {ast.unparse(node) for node in ast.walk(self.definition) if isinstance(node, ast.Call)}
        if calls & {"locals()", "vars()"} or find_names(self.definition) & {"eval", "exec"}:
            raise DeclineError(f"`{code.co_name}` can read any of its variables by name", source=location)
        self.body = self._flatten_statements(copy.deepcopy(self.definition.body))

    @property
    def arguments(self) -> list[str]:
        return [node.arg for node in ast.walk(self.definition.args) if isinstance(node, ast.arg)]

    @functools.cached_property
    def variables(self) -> set[str]:
        """The method's local names, except for `self`."""
        return set(self.arguments).union(*(find_names(step, ast.Store) for step in self.body)) - {self.owner}

    def get_location(self, node: ast.AST) -> str:
        return f"{self.file}:{getattr(node, 'lineno', self.definition.lineno)}"

    def build_function(self, body: list[ast.stmt], cells: Mapping[str, Any] | None = None) -> types.FunctionType:
        """Return a copy of the function with another `body`, and with the same globals and closure."""
        function, definition = self.function, copy.copy(self.definition)
        closure = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        closure |= {key: types.CellType(item) for key, item in {**self.cells, **(cells or {})}.items()}
        definition.body, definition.decorator_list, definition.name = body, [], f"{definition.name}_lifted"
        definition.type_params = []  # those that the body reads are in the closure
        outer: Any = parse_statements(f"def outer({', '.join(closure)}): pass", definition)[0]
        outer.body = [definition]
        flags = get_future_flags(function.__code__)
        code = compile(ast.fix_missing_locations(ast.Module([outer], [])), self.file, "exec", flags, dont_inherit=True)
        for name in ("outer", definition.name):
            code = next(const for const in code.co_consts if getattr(const, "co_name", None) == name)
        cells_in_order = tuple(closure[name] for name in code.co_freevars)
        built = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells_in_order)
        built.__kwdefaults__ = function.__kwdefaults__
        return built

    def evaluate_expression(self, expression: ast.expr, local_values: Mapping[str, Any]) -> Any:
        closure = zip(self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True)
        scope = {**self.function.__globals__, **{key: cell.cell_contents for key, cell in closure}, **self.cells}
        return eval(ast.unparse(expression), scope | dict(local_values))

    def _flatten_statements(self, body: Iterable[ast.stmt]) -> list[ast.stmt]:
        flat: list[ast.stmt] = []
        for statement in body:
            if isinstance(statement, ast.If | ast.With):
                statement.body = self._flatten_statements(statement.body)
                if isinstance(statement, ast.If):
                    statement.orelse = self._flatten_statements(statement.orelse)
            elif isinstance(statement, _SIMPLE_STATEMENTS) and not any(
                isinstance(n, ast.NamedExpr) for n in ast.walk(statement)
            ):
                is_named = isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name | ast.Tuple)
                original, steps = copy.deepcopy(statement), list[ast.stmt]()
                statement.value = self._hoist_subexpressions(
                    statement.value, steps, is_named or isinstance(statement, ast.Expr)
                )
                if steps:
                    flat += steps
                    self.splits |= dict.fromkeys([*steps, statement], ([*steps, statement], original))
            flat.append(statement)
        return flat

    def _hoist_subexpressions(self, node: Any, flat: list[ast.stmt], keeps_root: bool = False) -> Any:
        if not isinstance(node, ast.expr | ast.keyword) or _is_super(node):
            return node
        is_lazy = isinstance(node, _LAZY) or (isinstance(node, ast.Compare) and len(node.ops) > 1)
        for key, child in () if is_lazy else ast.iter_fields(node):
            hoisted = [self._hoist_subexpressions(item, flat) for item in child] if isinstance(child, list) else None
            setattr(node, key, self._hoist_subexpressions(child, flat) if hoisted is None else hoisted)
        if keeps_root or not isinstance(node, (ast.Call, ast.BinOp, ast.Subscript, ast.Compare, *_LAZY[1:4])):
            return node
        assignment: Any = parse_statements(f"_moe_{next(self._name_ids)} = 0", node)[0]
        assignment.value = node
        flat.append(assignment)
        return ast.copy_location(ast.Name(assignment.targets[0].id, ast.Load()), node)

    def inline_call(self, statement: ast.stmt, module: nn.Module) -> bool:
        """Replace `targets = callee(...)` by the callee's statements. Return False if the callee is unsupported."""
        call = getattr(statement, "value", None)
        if not isinstance(statement, ast.Assign) or not isinstance(call, ast.Call):
            return False
        try:
            function, owner = self._resolve_callee(call.func, module)
            definition = copy.deepcopy(parse_definition(function.__code__))
            call_args = [*owner, *call.args]
            bound = get_signature(function).bind(*call_args, **{str(item.arg): item.value for item in call.keywords})
        except (DeclineError, AttributeError, NameError, TypeError):
            return False
        *steps, last = definition.body
        body_nodes = [node for step in steps for node in ast.walk(step)]
        if (
            not isinstance(last, ast.Return)
            or definition.decorator_list
            or definition.args.vararg
            or definition.args.kwarg
            or function.__closure__
            or any(isinstance(node, ast.Return | ast.Global) or not _can_rename(node) for node in body_nodes)
            or any(isinstance(argument, ast.Starred) for argument in call_args)
        ):
            return False

        prefix = f"_moe_{next(self._name_ids)}_"
        local_names = {*function.__code__.co_varnames, *(n.id for n in ast.walk(definition) if _is_bound(n))}  # type: ignore[attr-defined]
        renamed = {key: prefix + key for key in local_names}
        outer_names = find_names(ast.Module(definition.body, [])) - local_names
        shadowed = {self.owner, *self.variables, *self.function.__code__.co_freevars}
        if function.__globals__ is not self.function.__globals__:
            shadowed |= {*function.__globals__, *self.function.__globals__}
        if not (outer_names & shadowed) <= function.__globals__.keys():  # the caller shadows a builtin
            return False
        if global_names := resolve_globals(function.__globals__, outer_names & shadowed):
            self.cells[prefix] = function.__globals__
            renamed |= {key: f"{prefix}[{key!r}]" for key in global_names}
        prologue = []
        for index, (key, parameter) in enumerate(bound.signature.parameters.items()):
            if owner and index == 0:
                renamed[key] = ast.unparse(owner[0])
            elif key in bound.arguments:
                prologue += parse_statements(f"{prefix}{key} = {ast.unparse(bound.arguments[key])}", statement)
            else:
                self.cells[f"{prefix}{index}"] = parameter.default
                prologue += parse_statements(f"{prefix}{key} = {prefix}{index}", statement)
        body = [_NameRenamer(renamed).visit(step) for step in definition.body]
        body[-1] = ast.copy_location(ast.Assign(statement.targets, body[-1].value), last)
        for block in iterate_blocks(self.body):
            if statement in block:
                block[block.index(statement) : block.index(statement) + 1] = prologue + self._flatten_statements(body)
                break
        if statement in self.splits:
            split_steps = self.splits[statement][0]
            self.splits |= dict.fromkeys(split_steps, (split_steps, None))
        vars(self).pop("variables", None)
        self.inlined.append((call.func, function))
        return True

    def _resolve_callee(self, callee: ast.expr, module: nn.Module) -> tuple[types.FunctionType, list[ast.expr]]:
        """Return the function that `callee` evaluates to, and the expression of its `self` if it has one."""
        if isinstance(callee, ast.Attribute) and _is_super(callee.value):
            target = getattr(super(self.evaluate_expression(ast.Name("__class__"), {}), module), callee.attr)
            return target.__func__, [ast.Name(self.owner, ast.Load())]
        if not all(isinstance(node, ast.Attribute | ast.Name | ast.Load) for node in ast.walk(callee)):
            raise TypeError
        if get_root_name(callee) in self.variables:  # it may differ in each call
            raise TypeError
        target = self.evaluate_expression(callee, {self.owner: module})
        if isinstance(target, nn.Module):
            if "forward" in vars(target) or type(target).__call__ is not nn.Module.__call__:
                raise TypeError
            return type(target).forward, [callee]  # type: ignore[return-value]
        if isinstance(target, types.MethodType) and isinstance(callee, ast.Attribute):
            for receiver in (callee.value, ast.Attribute(callee.value, "__class__", ast.Load())):
                if self.evaluate_expression(receiver, {self.owner: module}) is target.__self__:
                    return target.__func__, [receiver]  # type: ignore[return-value]
        if not isinstance(target, types.FunctionType):
            raise TypeError
        return target, []


def _is_bound(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


def _can_rename(node: ast.AST) -> bool:
    """Return False if `node` binds a name in a way that `_NameRenamer` does not support."""
    if isinstance(node, ast.alias):
        return bool(node.asname) or "." not in node.name
    return not (_get_declared_name(node) or isinstance(node, ast.Lambda))


def _is_super(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "super"


class _NameRenamer(ast.NodeTransformer):
    def __init__(self, renamed: Mapping[str, str]) -> None:
        self.renamed = renamed

    def visit_alias(self, node: ast.alias) -> ast.alias:
        node.asname = self.renamed[node.asname or node.name]
        return node

    def visit_Name(self, node: ast.Name) -> Any:
        if node.id not in self.renamed:
            return node
        new = parse_statements(self.renamed[node.id], node)[0].value  # type: ignore[attr-defined]
        new.ctx = node.ctx
        return new


def iterate_blocks(body: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """Yield `body`, and the statement lists nested in its `if` and `with` statements."""
    yield body
    for statement in body:
        if isinstance(statement, ast.If | ast.With):
            yield from iterate_blocks(statement.body)
            yield from iterate_blocks(getattr(statement, "orelse", []))


def edit_statements(body: list[ast.stmt], edit: Any) -> list[ast.stmt]:
    """Return a copy of `body` in which `edit(statement, edited_copy)` replaces each statement."""
    result = []
    for statement in body:
        new = statement
        if isinstance(statement, ast.If | ast.With):
            new = copy.copy(statement)
            new.body = edit_statements(statement.body, edit)
            if isinstance(new, ast.If):
                new.orelse = edit_statements(new.orelse, edit)
        result += edit(statement, new)
    return result


def substitute_function(method: Any, old: types.FunctionType, new: types.FunctionType) -> Any:
    """Return `method` with `new` in place of `old` beneath its decorators, or `method` itself if `old` is absent."""
    if method is old:
        return new
    if not isinstance(method, types.FunctionType) or not hasattr(method, "__wrapped__"):
        return method
    cells = list(method.__closure__ or ())
    for index, cell in enumerate(cells):
        if cell.cell_contents is method.__wrapped__:
            cells[index] = types.CellType(substitute_function(cell.cell_contents, old, new))
    if all(
        cell.cell_contents is old_cell.cell_contents
        for cell, old_cell in zip(cells, method.__closure__ or (), strict=True)
    ):
        return method
    rebuilt = types.FunctionType(method.__code__, method.__globals__, None, method.__defaults__, tuple(cells))
    rebuilt.__kwdefaults__ = method.__kwdefaults__
    return rebuilt
