"""A float16 layer stays finite and accurate wherever the user's order of operations does."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from factories import compute_relative_error, make_experts
from torch import nn

import moe_compile
from moe_compile.ops import fused_experts

E, K, H, I = 4, 2, 32, 16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The position of the routing weight, its value, and the magnitudes of gate and up's results and of down's gain.
CASES = {
    "unscaled output overflows": ("hidden", 0.02, 20, 200),
    "unscaled hidden overflows": ("gate", 0.002, 300, 1),
    "unscaled hidden overflows, float32 activation": ("float32 hidden", 0.002, 300, 1),
    "scaled hidden overflows": ("output", 40, 40, 0.002),
    "scaled hidden underflows": ("output", 0.001, 0.02, 2000),
}


class DenseExperts(nn.Module):
    def __init__(self, position, weight_scale, magnitude, gain):
        super().__init__()
        self.position, self.score, self.router = position, weight_scale, nn.Linear(H, E)
        self.gate, self.up = (nn.Parameter(torch.randn(E, H, I) * magnitude / H**0.5) for _ in range(2))
        self.down = nn.Parameter(torch.randn(E, I, H) * gain / I**0.5)

    def route_tokens(self, x):
        logits, topk_ids = self.router(x).topk(K)
        return topk_ids, logits.softmax(-1) * self.score

    def run_expert(self, rows, row_weights, index):
        gate, up, down = rows @ self.gate[index], rows @ self.up[index], self.down[index]
        if self.position == "output":
            return (F.silu(gate) * up) @ down * row_weights
        if self.position == "hidden":
            return (F.silu(gate) * up * row_weights) @ down
        if self.position == "gate":
            return (F.silu(gate) * row_weights * up) @ down
        return (F.silu(gate.float()) * up.float() * row_weights).to(rows.dtype) @ down

    def forward(self, x):
        topk_ids, topk_weights = self.route_tokens(x)
        dense_weights = topk_weights.new_zeros(len(x), E).scatter(1, topk_ids, topk_weights)
        return self.run_expert(x, dense_weights.T[..., None], slice(None)).sum(0)


class LoopExperts(DenseExperts):
    def forward(self, x):
        (topk_ids, topk_weights), y = self.route_tokens(x), torch.zeros_like(x)
        for index in range(E):
            token, choice = torch.where(topk_ids == index)
            y.index_add_(0, token, self.run_expert(x[token], topk_weights[token, choice, None], index))
        return y


def compute_results(model, forward, x, grad_y):
    """Return y for one token and for all tokens, and the gradients of x and the parameters."""
    with torch.no_grad():
        decoded = forward(x[:1])
    y = forward(x := x.detach().requires_grad_())
    return decoded, y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], grad_y)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kernels", ["cpu", "torch", "triton"])
def test_kernels_keep_eager_range(case, kernels, monkeypatch):
    if kernels == "triton":
        pytest.importorskip("triton.language")
    monkeypatch.setattr("moe_compile.kernels.torch.blas.get_matmul_dtype", lambda dtype, _: dtype)  # as on a GPU
    device = "cpu" if kernels == "cpu" else DEVICE
    model, x = LoopExperts(*CASES[case]).half().to(device), torch.randn(12, H).half().to(device)
    experts, _ = make_experts(E, H, I, packing="separate", transposed=True)
    description = dataclasses.replace(experts, score_hidden=model.position != "output").encode()

    def run_fused(x):
        return fused_experts.layer(
            x, *model.route_tokens(x), [model.gate, model.up, model.down], description, None, kernels
        )

    grad_y, exact_model = torch.randn_like(x) / (1 if "underflows" in case else 64), copy.deepcopy(model).double()
    fused, eager = (compute_results(model, forward, x, grad_y) for forward in (run_fused, model))
    exact = compute_results(exact_model, exact_model, x.double(), grad_y.double())
    for actual, baseline, expected in zip(fused, eager, exact, strict=True):
        assert baseline.isfinite().all()
        assert compute_relative_error(actual, expected) < max(3 * compute_relative_error(baseline, expected), 3e-3)


@pytest.mark.parametrize("layer_class", [DenseExperts, LoopExperts])
@pytest.mark.parametrize("case", list(CASES)[1:4])
def test_front_ends_record_position_of_routing_weight(layer_class, case):
    model, x = layer_class(*CASES[case]).half(), torch.randn(12, H).half()
    with torch.no_grad():
        assert compute_relative_error(moe_compile.reference(model, {"strict": True})(x), model(x)) < 5e-3


@pytest.mark.parametrize(("token_count", "capacity_factor"), [(1, 4.0), (12, 4.0), (3, None), (12, None)])
def test_exported_layer_scales_hidden(token_count, capacity_factor, tmp_path):
    load_onnx = pytest.importorskip("onnx_utils").load_onnx
    model, x = DenseExperts(*CASES["unscaled hidden overflows"]).half().eval(), torch.randn(token_count, H).half()
    moe_compile.export_onnx(model, (x,), tmp_path / "model.onnx", capacity_factor=capacity_factor)
    assert compute_relative_error(load_onnx(tmp_path / "model.onnx")(x)[0], model(x).detach()) < 5e-3
