"""Layers whose dtypes or autograd history differ from the operator's, though their values agree in float64."""

import graph_models
import pytest
import torch
from assertions import assert_same_as_eager, fuse_without_inductor
from graph_models import E, H, I
from torch import nn

from moe_compile.ops.routing import compute_range_scale


class Float32Sum(graph_models.Gather):
    def combine(self, outputs, weights):
        return (outputs.float() * weights[..., None]).sum(1)

    def route(self, x):
        ids, weights = super().route(x)
        return ids, weights.float() * 30_000


def test_float32_sum_of_float16_experts_keeps_range():
    model, x = Float32Sum().half(), 3 * torch.randn(2, 9, H).half()
    compiled, fused, _ = fuse_without_inductor(model)
    with torch.no_grad():
        assert model(x).abs().max() > torch.finfo(torch.float16).max
        assert_same_as_eager(compiled, model, x, tolerance=5e-3)
    assert fused


def test_float32_sum_gradients_match_eager_under_float16_autocast():
    class TwoLayers(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = ScaledRouter(), ScaledRouter()

        def forward(self, x):
            return self.second.forward(x + self.first.forward(x))

    class ScaledRouter(Float32Sum):
        def route(self, x):
            ids, weights = graph_models.Routed.route(self, x)
            return ids, weights.float() * 2.5

    torch.manual_seed(0)
    model = TwoLayers()
    compiled, fused, declined = fuse_without_inductor(model, dynamic=True)
    with torch.autocast("cpu", torch.float16):
        assert_same_as_eager(compiled, model, torch.randn(2, 9, H), tolerance=1e-2)
    assert (fused, declined) == (["first", "second"], [])


def test_float32_sum_of_float16_experts_with_weighted_inputs_is_declined():
    class WeightedInputs(graph_models.Stacked):
        def forward(self, x):
            return self.apply_all_experts(x * self.get_routing_matrix(x).T[..., None]).float().sum(0)

    model = WeightedInputs().half()
    compiled, fused, declined = fuse_without_inductor(model)
    assert_same_as_eager(compiled, model, torch.randn(9, H).half())
    assert not fused and "in a wider dtype" in declined[0].reason


def detach_in_no_grad(outputs):
    with torch.no_grad():
        outputs.detach_()
    return outputs


def alias_in_no_grad(outputs):
    with torch.no_grad():
        return outputs.data


HISTORY_CHANGES = {
    "detach_": torch.Tensor.detach_,
    "detach_ in no_grad": detach_in_no_grad,
    "data in no_grad": alias_in_no_grad,
    "new_tensor": lambda outputs: outputs.new_tensor(outputs),
    "view as dtype": lambda outputs: outputs.view(torch.int32).view(torch.float32),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("change", HISTORY_CHANGES)
def test_outputs_without_autograd_history_pass_no_gradient_to_experts(change):
    class Layer(graph_models.Gather):
        def apply_selected_experts(self, x, ids):
            return HISTORY_CHANGES[change](super().apply_selected_experts(x, ids).clone())

    model = Layer()
    compiled, fused, _ = fuse_without_inductor(model)
    assert_same_as_eager(compiled, model, torch.randn(2, 9, H))
    assert not fused


def test_bitcast_weights_match_eager():
    class Layer(graph_models.Routed):
        def __init__(self):
            super().__init__()
            self.bfloat16()
            self.register_buffer("w_in", (torch.randn(E, H, I) / 4).bfloat16().view(torch.float16))
            self.register_buffer("w_out", (torch.randn(E, I, H) / 4).bfloat16().view(torch.float16))

        def forward(self, x):
            outputs = (x @ self.w_in.view(x.dtype)).relu() @ self.w_out.view(x.dtype)
            return (outputs * self.get_routing_matrix(x).T[..., None]).sum(0)

    model = Layer()
    compiled, _, _ = fuse_without_inductor(model)
    with torch.no_grad():
        assert_same_as_eager(compiled, model, torch.randn(9, H).bfloat16(), tolerance=3e-2)


def test_sign_test_of_negated_scores_matches_eager():
    class Layer(graph_models.Stacked):
        def forward(self, x):
            scores = self.router(x).softmax(-1)
            is_chosen = torch.zeros_like(scores).scatter(1, scores.topk(2).indices, 1)
            matrix = scores * -1 * is_chosen
            outputs = self.apply_all_experts(x.expand(E, -1, -1))
            return (outputs * (matrix * 1).T[..., None] * (matrix > 0).T[..., None]).sum(0)

    model = Layer()
    compiled, _, _ = fuse_without_inductor(model)
    x = torch.randn(9, H)
    torch.testing.assert_close(compiled(x), model(x))


def test_weights_on_other_device_than_tokens_are_declined():
    class Offloaded(graph_models.Routed):
        def __init__(self):
            super().__init__()
            self.to("meta")
            self.w_in, self.w_out = (
                graph_models.create_weight(E, H, I, fan_in=H),
                graph_models.create_weight(E, I, H, fan_in=I),
            )

        def forward(self, x):
            outputs = (x @ self.w_in.to(x.device)).relu() @ self.w_out.to(x.device)
            return (outputs * self.get_routing_matrix(x).T[..., None]).sum(0)

    compiled, fused, declined = fuse_without_inductor(Offloaded())
    assert compiled(torch.empty(9, H, device="meta")).shape == (9, H)
    assert not fused and "one device" in declined[0].reason


def test_range_scale_of_normalized_weights_ignores_rounding():
    topk_weights = torch.randn(500, 4).softmax(-1)
    assert topk_weights.sum(1).max() > 1
    assert compute_range_scale(topk_weights, score_hidden=False).item() == 1
    assert compute_range_scale(3 * topk_weights, score_hidden=False).item() == 4
