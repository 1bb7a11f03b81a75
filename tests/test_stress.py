"""Memory leaks, noncontiguous tensors, quantized experts, and caches shared between processes."""

import gc
import os
import random
import shutil
import subprocess
import sys
import tracemalloc
import weakref
from pathlib import Path

import graph_models
import loop_models
import pytest
import torch
from assertions import assert_same_as_eager, fuse_without_inductor
from graph_models import H
from torch import nn

import moe_compile


def get_live_tensors():
    gc.collect()
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    return [item for item in gc.get_objects() if type(item) is torch.Tensor]


@torch.no_grad()
@pytest.mark.parametrize(
    ("layer", "options"), [(graph_models.Gather, {"capacity_factor": 1.25}), (loop_models.LIFTABLE_LAYERS[0], {})]
)
def test_many_sequence_lengths_leak_no_memory(layer, options, no_inductor):
    _earlier = get_live_tensors()  # keeps other tests' tensors alive, so that the count is stable
    model = layer()
    compiled = torch.compile(model, backend="moe", options=options)
    hidden_size = next(model.parameters()).shape[-1]
    lengths = random.Random(0).sample(range(2, 1200), 1100)

    def run_lengths(lengths):
        for length in lengths:
            assert compiled(torch.randn(1, length, hidden_size)).shape == (1, length, hidden_size)

    run_lengths(lengths[:20])
    tracemalloc.start()
    try:
        run_lengths(lengths[20:100])  # fills the kernels' per-shape cache
        tensor_count, traced_bytes = len(get_live_tensors()), tracemalloc.get_traced_memory()[0]
        run_lengths(lengths[100:])
        assert len(get_live_tensors()) == tensor_count
        assert tracemalloc.get_traced_memory()[0] - traced_bytes < 20_000
    finally:
        tracemalloc.stop()
    assert len(no_inductor) == 2


@pytest.mark.parametrize("layer", [graph_models.ModulesStacked, loop_models.LIFTABLE_LAYERS[0]])
def test_compiled_model_can_be_garbage_collected(layer, no_inductor):
    model = layer()
    x = torch.randn(2, 9, next(model.parameters()).shape[-1])
    moe_compile.explain(model, (x,))
    torch.compile(model, backend="moe", options={"capacity_factor": 1.25})(x).sum().backward()
    weights = [weakref.ref(parameter) for parameter in model.parameters()]
    no_inductor.clear()
    del model
    gc.collect()
    assert not any(weight() is not None for weight in weights)


def test_reference_collected_during_compile_defers_cache_reset(monkeypatch):
    model, x, cleared = graph_models.Gather(), torch.randn(2, 9, H), []
    references = [moe_compile.reference(model)]
    references[0](x)
    monkeypatch.setattr(torch._dynamo, "reset_code", cleared.append)
    monkeypatch.setattr(
        "moe_compile.torch_compat.compile_with_inductor",
        lambda module, *_: (references.clear(), gc.collect()) and module,
    )
    compiled = torch.compile(model, backend="moe")
    cleared.clear()
    compiled(x)
    assert not references and not cleared
    torch.compile(model, backend="moe")
    assert cleared


@pytest.mark.parametrize("kernels", ["torch", "cpu", "triton"])
def test_noncontiguous_inputs_and_gradients_match_eager(kernels):
    if kernels == "triton":
        pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() and kernels != "cpu" else "cpu"
    model = graph_models.GatherInterleaved().to(device)
    model.w_out = nn.Parameter(model.w_out.detach().mT.contiguous().mT)
    run, fused, _ = fuse_without_inductor(model, {"kernels": kernels})
    x, grad = (torch.randn(2 * H, 9, 2, device=device)[::2].permute(2, 1, 0) for _ in range(2))
    leaves = [x.requires_grad_(), *model.parameters()]
    for grad_output in (grad, grad[:1, :1].expand_as(grad)):
        actual, expected = (torch.autograd.grad(call(x), leaves, grad_output) for call in (run, model))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert fused


class Int8Linear(nn.Module):
    """Quantizes its input too, so a matmul with dequantized weights would give a different result."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("weight", (linear.weight.detach() * 100).round().to(torch.int8))

    def forward(self, x):
        return (x * 20).round() @ self.weight.T.float() / 2000


def test_quantized_experts_are_declined():
    model = graph_models.ModulesStacked()
    for expert in model.experts:
        expert.gate, expert.up, expert.down = map(Int8Linear, (expert.gate, expert.up, expert.down))
    run, fused, declined = fuse_without_inductor(model)
    assert_same_as_eager(run, model, torch.randn(2, 9, H))
    assert [layer.reason for layer in declined] == ["its experts are quantized"] and not fused


# Imports torch once, and forks before each compile. Only torch loads the backend, through its entry point.
CACHE_PROGRAM = """
import gc; gc.disable()
import os, sys, torch, torch._inductor.compile_fx, graph_models

torch.set_grad_enabled(False)
for action in sys.argv[1:]:
    assert "moe_compile.backend" not in sys.modules
    if action == "edit":  # an edit in kernels/cpu would also recompile the CPU kernels
        with open("moe_compile/kernels/torch/target.py", "a") as file:
            print("#", os.urandom(8).hex(), file=file)
    elif os.fork():
        assert os.wait()[1] == 0
    else:
        torch.compile(graph_models.ModulesStacked(), backend="moe")(torch.randn(2, 5, graph_models.H))
        counters = torch._dynamo.utils.counters
        print(counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"], flush=True)
        os._exit(0)
"""


def test_backend_loads_without_import_logs_and_hits_inductor_cache_until_package_changes(tmp_path):
    package = tmp_path / "moe_compile"
    shutil.copytree(Path(moe_compile.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])}

    def run_actions(*actions, **variables):
        """Return the hit counts of AOTAutograd's and Inductor's caches for each compile, and the log."""
        command = [sys.executable, "-c", CACHE_PROGRAM, *actions]
        result = subprocess.run(command, env=environment | variables, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines(), result.stderr

    hit_counts, log = run_actions("edit", "compile", TORCH_LOGS="+moe_compile")
    assert hit_counts == ["0 0"]
    assert "fused the model: 6 experts, top-2" in log and "cpu kernels run 10 tokens" in log
    # A new interpreter, so that a cache key that depends on addresses or on the hash seed would miss.
    assert run_actions("compile", "edit", "compile")[0] == ["1 1", "0 0"]
