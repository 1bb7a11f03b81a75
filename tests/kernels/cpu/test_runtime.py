"""Threads, fork, and the disk cache."""

import ctypes
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from factories import make_experts, make_routing

from moe_compile.kernels.cpu import instruction_set, jit
from moe_compile.ops import fused_experts

SETUP = """
import gc; gc.disable()
import os, signal, sys, torch
from factories import assert_matches_reference, make_experts, make_routing
from moe_compile.ops import fused_experts

torch.set_num_threads(2)
experts, params = make_experts(4, 64, 64)
args = torch.randn(50, 64), *make_routing(50, 4, 2), params, experts.encode(), None, "cpu"
"""


def run_script(body):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", SETUP + textwrap.dedent(body)], env=environment, check=True, timeout=300)


def test_concurrent_threads_get_their_own_results():
    torch.set_num_threads(2)
    experts, params = make_experts(4, 96, 80)
    calls = [
        (torch.randn(T, 96), *make_routing(T, 4, 2), params, experts.encode(), None, "cpu") for T in (1, 30, 30, 99)
    ]
    expected = [fused_experts.layer(*args) for args in calls]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda args: fused_experts.layer(*args), calls * 25))
    torch.testing.assert_close(actual, expected * 25)


def test_forked_child_runs_after_parent_used_threads():
    run_script("""
        expected = fused_experts.layer(*args)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(0 if (fused_experts.layer(*args).numpy() == expected.numpy()).all() else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert torch.equal(fused_experts.layer(*args), expected)
    """)


def test_cached_kernels_run_without_importing_numba(tmp_path, monkeypatch):
    monkeypatch.setenv(jit.CACHE_DIRECTORY_VARIABLE, str(tmp_path))
    for is_compiling in (True, False):
        run_script(f"""
            assert_matches_reference(*args[:4], experts, kernels="cpu", backward=False)
            assert ("numba" in sys.modules) == {is_compiling}
        """)


@pytest.fixture
def load_constant(tmp_path, monkeypatch):
    """Return a function that loads `get_constant` as a new process would, and returns whether it was compiled."""
    monkeypatch.setenv(jit.CACHE_DIRECTORY_VARIABLE, str(tmp_path / "cache"))

    def load_function(constant):
        compiles = []

        def generate_source():
            compiles.append(constant)
            return f"define i64 @get_constant() {{ ret i64 {constant} }}"

        monkeypatch.setattr(jit, "_engines", {})
        address = jit.load_functions(constant, ("get_constant",), generate_source)["get_constant"]
        assert ctypes.CFUNCTYPE(ctypes.c_int64)(address)() == constant
        return bool(compiles)

    yield load_function
    jit._compute_environment_digest.cache_clear()


def test_cache_key_covers_variant_and_processor(load_constant, monkeypatch):
    assert [load_constant(constant) for constant in (1, 1, 2, 1)] == [True, False, True, False]
    other_processor = instruction_set.get_host_processor()._replace(name="generic")
    monkeypatch.setattr(jit, "get_host_processor", lambda: other_processor)
    jit._compute_environment_digest.cache_clear()
    assert load_constant(1)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + data[:98:-1]])
def test_damaged_cache_entry_is_replaced(load_constant, damage):
    load_constant(1)
    (entry,) = jit.get_cache_directory().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [load_constant(1), load_constant(1)] == [True, False]


def test_unwritable_cache_costs_only_compile(load_constant):
    jit.get_cache_directory().write_text("a file in place of the directory")
    assert [load_constant(1), load_constant(1)] == [True, True]
