import atexit
import gc
import os
from pathlib import Path

import library_patches
import pytest
import torch
from match_cache import match_layer_cached

gc.set_threshold(1_000_000, 50, 1000)  # tracing allocates many objects, and `fresh_compiler` collects before each test
atexit.register(gc.unfreeze)  # nanobind reports frozen objects as leaks
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Subprocesses import the modules in tests/utils too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).with_name("utils"))])
)
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for subprocesses
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool of compile workers would import torch again
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # for xdist's workers and subprocesses, which share the cores


def pytest_collection_finish():
    torch._dynamo.config.run_gc_after_compile = False
    library_patches.disable_compile_diagnostics()
    library_patches.cache_export_tables()
    library_patches.cache_interpreter_builtins()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.set_default_device(None)  # an example sets the default device
    torch.manual_seed(0)
    library_patches.reset_compiler()
    gc.collect()
    gc.freeze()  # a collection then scans only this test's objects, not those of torch and of earlier tests


@pytest.fixture
def cached_matches(monkeypatch):
    """Reuse the graph front end's matches of earlier tests. Not for tests of the front end itself."""
    monkeypatch.setattr("moe_compile.passes.graph.fusion.match_layer", match_layer_cached)


@pytest.fixture
def no_inductor(monkeypatch):
    """Run the backend's graphs eagerly instead of with Inductor, and return the list of those graphs."""
    graphs = []
    for name in ("compile_with_inductor", "compile_to_aten"):
        monkeypatch.setattr(
            f"moe_compile.torch_compat.{name}", lambda module, *_: graphs.append(module) or module.forward
        )
    return graphs


@pytest.fixture
def no_cpp():
    """Run Inductor's passes, partitioner and scheduler, but call ATen's kernels instead of compiling C++."""
    from torch._inductor import config

    with config.patch(fallback_by_default=True):
        yield


@pytest.fixture
def aot_only(monkeypatch):
    """Trace forward and backward with AOTAutograd, but generate no code. Return the list of graphs."""
    graphs, compiler = [], torch._dynamo.lookup_backend("aot_eager_decomp_partition")
    monkeypatch.setattr(
        "moe_compile.torch_compat.compile_with_inductor",
        lambda module, inputs, *_: graphs.append(module) or compiler(module, inputs),
    )
    return graphs
