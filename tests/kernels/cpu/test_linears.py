"""Dense layers: the kernel, and the pass that chooses it."""

import random

import graph_models
import pytest
import torch
import torch.nn.functional as F
from factories import TOLERANCE, compute_relative_error
from guard_pages import copy_guarded
from torch import nn

from moe_compile.ops.linear import linears
from moe_compile.passes.graph import dense_layers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_linears_match_reference(tile_set, dtype):
    rng = random.Random(0)
    for index in range(24):
        torch.set_num_threads(1 + index % 3)
        depth, widths = rng.choice([1, 6, 33, 200, 1100]), rng.sample([9, 64, 131, 700], 1 + index % 3)
        x = copy_guarded(torch.randn(rng.choice([1, 2, 7, 16, 30, 601]), depth).to(dtype), index % 2)
        weights = [copy_guarded(torch.randn(width, depth).to(dtype), index % 2) for width in widths]
        biases = [rng.choice([None, copy_guarded(torch.randn(width).to(dtype), True)]) for width in widths]
        for actual, weight, bias in zip(linears(x, weights, biases), weights, biases, strict=True):
            expected = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
            assert actual.dtype == dtype and compute_relative_error(actual, expected) <= TOLERANCE[dtype]


def test_invalid_linears_raise():
    x, weight = torch.randn(2, 8), torch.randn(5, 8)
    for weights, biases, message in [
        ([weight[:, :7].contiguous()], [None], r"weight must be a CPU tensor of shape \[5, 8\]"),
        ([weight.half()], [None], "dtype torch.float32"),
        ([weight], [torch.randn(4)], r"bias must be a CPU tensor of shape \[5\]"),
        ([weight[:1].expand(5, 8)], [None], "contiguous"),
    ]:
        with pytest.raises(ValueError, match=message):
            linears(x, weights, biases)


class MoEWithDenseLayers(nn.Module):
    def __init__(self, mutates_input=False):
        super().__init__()
        self.moe, self.mutates_input = graph_models.Gather(), mutates_input
        self.query, self.key = nn.Linear(graph_models.H, 600), nn.Linear(graph_models.H, 600, bias=False)
        self.out = nn.Linear(600, 50)

    def forward(self, x):
        x = self.moe(x)
        query = self.query(x).transpose(0, 1)
        if self.mutates_input:
            x *= 2
        return self.out(query * self.key(x).transpose(0, 1))


@pytest.fixture
def low_threshold(monkeypatch):
    monkeypatch.setattr(dense_layers, "MIN_WEIGHT_BYTES", 4 * 600 * graph_models.H)  # more than the router has


def list_group_sizes(graph):
    return [len(node.args[1]) for node in graph.graph.nodes if node.target is linears]


@pytest.mark.parametrize(("mutates_input", "expected_sizes"), [(False, [2, 1]), (True, [1, 1, 1])])
def test_layers_with_one_input_share_call(mutates_input, expected_sizes, no_inductor, low_threshold):
    model, x = MoEWithDenseLayers(mutates_input), torch.randn(2, 3, graph_models.H)
    with torch.no_grad():
        assert compute_relative_error(torch.compile(model, backend="moe")(x), model(x)) < 1e-5
    assert list_group_sizes(*no_inductor) == expected_sizes


def test_replaced_layers_run_under_inductor(low_threshold):
    model, x = MoEWithDenseLayers(), torch.randn(1, 1, graph_models.H)
    with torch.no_grad():
        actual, code = torch._inductor.utils.run_and_get_code(torch.compile(model, backend="moe"), x)
        assert compute_relative_error(actual, model(x)) < 1e-5
    assert "moe_compile.linears" in code[0]


@pytest.mark.parametrize("is_emulated", [False, True])
def test_emulated_dtype_is_replaced_at_any_length(is_emulated, aot_only, low_threshold, monkeypatch):
    monkeypatch.setattr(dense_layers, "get_matmul_dtype", lambda dtype, _: torch.float32 if is_emulated else dtype)
    model = MoEWithDenseLayers().half()
    compiled = torch.compile(model, backend="moe", dynamic=True)
    with torch.no_grad():
        for x in (torch.randn(2, length, graph_models.H).half() for length in (9, 150)):
            assert compute_relative_error(compiled(x), model(x)) < TOLERANCE[torch.float16]
    assert list_group_sizes(*aot_only) == ([2, 1] if is_emulated else [])


@pytest.mark.parametrize("case", ["gradients", "many rows", "autocast", "torch kernels", "float64", "dynamic"])
def test_other_calls_keep_stock_layers(case, no_inductor, low_threshold):
    dtype = torch.float64 if case == "float64" else torch.float32
    model, x = (
        MoEWithDenseLayers().to(dtype),
        torch.randn(2, 9 if case == "many rows" else 3, graph_models.H, dtype=dtype),
    )
    options = {"kernels": "torch" if case == "torch kernels" else "auto"}
    with torch.set_grad_enabled(case == "gradients"), torch.autocast("cpu", enabled=case == "autocast"):
        torch.compile(model, backend="moe", options=options, dynamic=case == "dynamic")(x)
    assert list_group_sizes(*no_inductor) == []
