"""The names that a statement reads and binds."""

import ast

import pytest

from moe_compile.passes.loops.ast_utils import find_names


@pytest.mark.parametrize(
    ("source", "reads", "bindings"),
    [
        ("import a.b, c.d as e", "", "a e"),
        ("from a import b as c", "", "c"),
        ("f = lambda a, b=b: a + b + c", "b c", "f"),
        ("f = lambda: (lambda a: a)(a)", "a", "f"),
        ("@d\ndef f(a=a, *, b=c): return b", "a c d", "f"),
        ("[(b := a) for a in a]", "a", "b"),
        ("match a:\n case (b, *c): pass\n case {**d}: pass", "a", "b c d"),
        ("try: pass\nexcept a as b: pass", "a", "b"),
        ("class A(b): pass", "b", "A"),
    ],
)
def test_names_include_defaults_imports_and_patterns(source, reads, bindings):
    (statement,) = ast.parse(source).body
    assert find_names(statement) == set(reads.split())
    assert find_names(statement, ast.Store) == set(bindings.split())
