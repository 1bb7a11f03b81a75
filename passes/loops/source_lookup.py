"""Finds the syntax tree of a code object, and verifies that it compiles to the running bytecode."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import itertools
import linecache
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

from moe_compile.passes.errors import DeclineError

type Definition = ast.FunctionDef | ast.Lambda

# These depend on the compilation unit: a notebook compiles a function apart from the imports that it uses.
_IGNORED_OPCODES = ("PUSH_NULL", "EXTENDED_ARG", "NOP", "NOT_TAKEN")
_JUMP_OPCODES = frozenset({*dis.hasjrel, *dis.hasjabs})


def get_future_flags(code: types.CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def iterate_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code` and every code object nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from iterate_code_objects(constant)


def find_definition(code: types.CodeType) -> Definition:
    """Return the definition that `code` was compiled from. The caller must not modify it. Raises DeclineError."""
    return _find_definition(code, code.co_filename)  # code objects compare equal whatever their file


@functools.lru_cache(maxsize=512)
def _find_definition(code: types.CodeType, filename: str) -> Definition:
    location = f"{filename}:{code.co_firstlineno}"
    for _ in range(2):
        text = "".join(linecache.getlines(filename) or _get_loader_lines(filename))
        for definition, compiled in _compile_file(text, filename, get_future_flags(code)).get(code.co_firstlineno, ()):
            if compiled.co_name == code.co_name and _is_same_code(code, compiled, definition):
                return _mangle_private_names(definition, code.co_qualname)
        linecache.checkcache(filename)  # the module may have been reloaded since the lines were cached
    if not text:
        raise DeclineError(f"the source of `{code.co_name}` is not available", source=location)
    raise DeclineError(f"the source file no longer holds the code that `{code.co_name}` runs", source=location)


def _mangle_private_names(definition: Definition, qualified_name: str) -> Definition:
    """Return a copy of `definition` with each `__name` spelled as the compiler does inside its class."""
    scopes = qualified_name.split(".")
    classes = [name for name, inner in itertools.pairwise(scopes) if "<locals>" not in (name, inner)]
    if not classes or not (class_name := classes[-1].lstrip("_")):
        return definition
    definition = copy.deepcopy(definition)
    fields = {ast.Attribute: "attr", ast.Name: "id", ast.arg: "arg", ast.FunctionDef: "name"}
    for node in (node for node in ast.walk(definition) if type(node) in fields):
        identifier = getattr(node, fields[type(node)])
        if identifier.startswith("__") and not identifier.endswith("__"):
            setattr(node, fields[type(node)], f"_{class_name}{identifier}")
    return definition


def _get_loader_lines(filename: str) -> list[str]:
    """Return the lines of a module that is not a regular file, such as a member of a zip archive."""
    namespaces = (vars(module) for module in list(sys.modules.values()) if type(module) is types.ModuleType)
    namespace = next((namespace for namespace in namespaces if namespace.get("__file__") == filename), None)
    return linecache.getlines(filename, namespace)


@functools.lru_cache(maxsize=16)
def _compile_file(text: str, filename: str, flags: int) -> dict[int, list[tuple[Definition, types.CodeType]]]:
    """Return each function definition in `text` with its code object, keyed by `co_firstlineno`."""
    try:
        tree = ast.parse(text)
        module_code = compile(tree, filename, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError:
        return {}
    definitions: dict[tuple[int, str], list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            definitions.setdefault((first_line, node.name), []).append(node)
        elif isinstance(node, ast.Lambda):
            definitions.setdefault((node.lineno, "<lambda>"), []).append(node)
    functions: dict[int, list[tuple[Definition, types.CodeType]]] = {}
    for code in iterate_code_objects(module_code):
        candidates = [
            node for node in definitions.get((code.co_firstlineno, code.co_name), ()) if _contains_code(node, code)
        ]
        if candidates:  # of nested lambdas, `ast.walk` yields the innermost last
            functions.setdefault(code.co_firstlineno, []).append((candidates[-1], code))
    return functions


def _contains_code(definition: Definition, code: types.CodeType) -> bool:
    """Return True if the instructions of `code` lie in the definition's body. One line may hold several lambdas."""
    if isinstance(definition, ast.FunctionDef):
        return True
    body = definition.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return all(
        start <= (line, column) and (end_line or 0, end_column) <= end
        for line, end_line, column, end_column in code.co_positions()
        if line and column is not None and end_column
    )


def _is_same_code(running: types.CodeType, compiled: types.CodeType, definition: Definition) -> bool:
    if _get_parameters(running) != _get_parameters(compiled):
        return False
    if not any("@pytest_ar" in code.co_names for code in iterate_code_objects(running)):
        return _normalize_instructions(running) == _normalize_instructions(compiled)
    # pytest rewrites assert statements on import, which also changes the order of the basic blocks.
    asserts = [node for node in ast.walk(definition) if isinstance(node, ast.Assert)]
    lines = {line for node in asserts for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)}
    return _locate_instructions(running, lines) == _locate_instructions(compiled, lines)


def _get_parameters(code: types.CodeType) -> tuple[Any, ...]:
    count = code.co_argcount + code.co_kwonlyargcount
    return code.co_argcount, code.co_varnames[:count], code.co_freevars


def _normalize_instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    """Return each opcode with its operand. A jump's operand is the index of its target in that list."""
    instructions: list[dis.Instruction] = []
    indices = {}
    for instruction in dis.get_instructions(code):
        indices[instruction.offset] = len(instructions)
        if instruction.opname not in _IGNORED_OPCODES:
            instructions.append(instruction)

    def normalize_operand(instruction: dis.Instruction) -> Any:
        if isinstance(instruction.argval, types.CodeType):
            return _get_parameters(instruction.argval), _normalize_instructions(instruction.argval)
        return (
            indices[instruction.argval]
            if instruction.opcode in _JUMP_OPCODES
            else _get_constant_key(instruction.argval)
        )

    return [(_get_opcode_family(instruction), normalize_operand(instruction)) for instruction in instructions]


def _locate_instructions(code: types.CodeType, excluded_lines: Collection[int]) -> set[tuple[Any, ...]]:
    """Return the source position, opcode and operand of the instructions that are independent of the block order."""
    return {
        (instruction.positions, _get_opcode_family(instruction), _get_constant_key(instruction.argval))
        for nested in iterate_code_objects(code)
        for instruction in dis.get_instructions(nested)
        if instruction.positions and instruction.positions.lineno not in excluded_lines
        if instruction.opname.startswith(("LOAD_", "STORE_", "BINARY_", "UNARY_", "COMPARE_", "CALL", "CONTAINS_"))
        if not isinstance(instruction.argval, types.CodeType | None)
    }


def _get_opcode_family(instruction: dis.Instruction) -> str:
    return instruction.opname.replace("_BORROW", "").replace("_CHECK", "")


def _get_constant_key(constant: Any) -> Any:
    """Return a key that distinguishes 1 from 1.0 and True, and that is equal for two NaNs."""
    return frozenset(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)
