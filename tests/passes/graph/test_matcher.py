"""Layers that Dynamo captures in one graph are fused, and layers that only resemble them still match eager."""

import graph_models
import pytest
import torch
import torch.nn.functional as F
from assertions import assert_same_as_eager, fuse_without_inductor
from graph_models import MLP, E, H, I, K
from torch import nn

import moe_compile


@pytest.mark.parametrize("layer", graph_models.FUSED)
def test_every_idiom_is_fused_with_dynamic_shapes(layer):
    model = layer()
    compiled, fused, declined = fuse_without_inductor(model, dynamic=True)
    imbalanced = torch.randn(H) + 0.05 * torch.randn(3, 70, H)
    for x in (torch.randn(2, 9, H), torch.randn(5, 31, H), imbalanced):
        assert_same_as_eager(compiled, model, x, tolerance=1e-4)
    assert (len(fused), declined) == (3, [])


@pytest.mark.parametrize("layer", [c for c in graph_models.FUSED if "ExpertChoice" not in c.__name__])
def test_every_idiom_is_fused_for_one_token(layer):
    model = layer()
    compiled, fused, declined = fuse_without_inductor(model)
    with torch.no_grad():
        for _ in range(8):
            assert_same_as_eager(compiled, model, torch.randn(1, 1, H))
    assert (len(fused), declined) == (8, [])


@pytest.mark.parametrize("tokens", [H, I, E, K, 2 * H])
@pytest.mark.parametrize("layer", [graph_models.Gather, graph_models.DenseBatched])
def test_token_count_may_equal_any_other_size(layer, tokens):
    model = layer()
    compiled, fused, _ = fuse_without_inductor(model)
    assert_same_as_eager(compiled, model, torch.randn(1, tokens, H))
    assert fused


@pytest.mark.parametrize("axes", ["hei", "hie"])
def test_expert_axis_need_not_be_first(axes):
    class Layer(graph_models.Routed):
        def __init__(self):
            super().__init__()
            size = [{"h": H, "e": E, "i": I}[axis] for axis in axes]
            self.w_in, self.w_out = (
                graph_models.create_weight(*size, fan_in=H),
                graph_models.create_weight(*size, fan_in=I),
            )

        def forward(self, x):
            hidden = torch.einsum(f"bsh,{axes}->bsei", x, self.w_in).relu()
            return (torch.einsum(f"bsei,{axes}->bseh", hidden, self.w_out) * self.get_routing_matrix(x)[..., None]).sum(
                2
            )

    model = Layer()
    compiled, fused, _ = fuse_without_inductor(model)
    assert_same_as_eager(compiled, model, torch.randn(2, 9, H))
    assert fused


def test_grouped_matmul_is_fused():
    model = graph_models.Grouped().bfloat16()
    compiled, fused, _ = fuse_without_inductor(model)
    assert_same_as_eager(compiled, model, torch.randn(2, 9, H).bfloat16(), tolerance=3e-2)
    assert fused


ACTIVATIONS = {
    "gelu": lambda gate, up: F.gelu(gate) * up,
    "mish": lambda gate, up: F.mish(gate) + up,
    "where": lambda gate, up: torch.where(gate > 0, gate, 0.1 * gate) * up,
    "mask": lambda gate, up: (gate > 0.2).to(up.dtype) * up * gate.sigmoid(),
    "tensor constant": lambda gate, up: torch.maximum(gate, torch.tensor(0.3)) * F.softplus(up),
    "upcast": lambda gate, up: (F.logsigmoid(gate.double()) * up).float(),
    "in place": lambda gate, up: gate.clone().clamp_(max=0.5).mul_(2) * F.elu(up),
    "glu": lambda gate, up: F.glu(torch.cat([up, gate], -1)),
    "rare clamp": lambda gate, up: F.silu(gate) * up.clamp(max=40),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_pointwise_activation_is_fused(activation):
    class Layer(graph_models.Gather):
        act = staticmethod(ACTIVATIONS[activation])

    model = Layer()
    compiled, fused, _ = fuse_without_inductor(model)
    for scale in (1, 100):
        assert_same_as_eager(compiled, model, scale * torch.randn(2, 9, H), tolerance=1e-4)
    assert len(fused) == 2


class HalveGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def copy_without_grad(x):
    with torch.no_grad():
        return x * 1


def override_combine(combine):
    return type("Layer", (graph_models.Gather,), {"combine": staticmethod(combine)})


def override_act(act):
    return type("Layer", (graph_models.Gather,), {"act": staticmethod(act)})


def sum_weighted(outputs, weights):
    return (outputs * weights[..., None]).sum(1)


class OneExpertDiffers(graph_models.ModulesStacked):
    def __init__(self):
        super().__init__()

        class Clamped(MLP):
            def forward(self, x):
                return self.down((F.silu(self.gate(x)) * self.up(x)).clamp(max=30))

        self.experts[4] = Clamped()


class OneExpertHooked(graph_models.ModulesStacked):
    def __init__(self):
        super().__init__()
        self.experts[2].up.register_forward_hook(lambda module, inputs, output: output * 1.5)


class OneExpertAdapted(graph_models.ModulesStacked):
    def __init__(self):
        super().__init__()
        self.adapter = nn.Sequential(nn.Linear(I, 2), nn.Linear(2, H))
        self.experts[1].down.register_forward_hook(lambda module, inputs, output: output + self.adapter(inputs[0]))


class OneStackedExpertDiffers(graph_models.Gather):
    def apply_selected_experts(self, x, ids):
        gate, up = (torch.einsum("th,tkih->tki", x, w[ids]) for w in (self.w1, self.w3))
        hidden = self.act(gate, up)
        return torch.einsum(
            "tki,tkhi->tkh", torch.where(ids[..., None] == 3, hidden.clamp(max=30), hidden), self.w2[ids]
        )


class OneExpertDoubled(graph_models.Gather):
    def apply_selected_experts(self, x, ids):
        return super().apply_selected_experts(x, ids) * (1 + (ids == E - 1))[..., None]


class InputClamped(graph_models.Gather):
    def apply_selected_experts(self, x, ids):
        return super().apply_selected_experts(x.clamp(-50, 50), ids)


class ShiftedTokens(graph_models.Gather):
    def apply_selected_experts(self, x, ids):
        return super().apply_selected_experts(x, ids).roll(1, 0)


class LateTokensDropped(graph_models.Gather):
    def apply_selected_experts(self, x, ids):
        return super().apply_selected_experts(x, ids) * (torch.arange(len(x)) < 150)[:, None, None]


class ThresholdRouter(graph_models.DenseBatched):
    """Keeps more than k experts where the scores tie or are high."""

    def get_routing_matrix(self, x):
        scores = self.router(x).sigmoid()
        return super().get_routing_matrix(x) + scores * (scores > 0.999)


class StraightThrough(graph_models.DenseBatched):
    def get_routing_matrix(self, x):
        scores = self.router(x).softmax(-1)
        return super().get_routing_matrix(x) + scores - scores.detach()


class KeepsExpertOutputs(graph_models.Gather):
    def combine(self, outputs, weights):
        return sum_weighted(outputs, weights) + outputs.square().mean()


class ScoreInsideActivation(graph_models.Gather):
    def forward(self, x):
        flat = x.view(-1, H)
        ids, weights = self.route(flat)
        gate, up = (torch.einsum("th,tkih->tki", flat, w[ids]) for w in (self.w1, self.w3))
        return torch.einsum("tki,tkhi->th", (gate * weights[..., None]).clamp(max=30) * up, self.w2[ids]).view_as(x)


NEAR_MISSES = {
    "clamp on outputs": override_combine(lambda out, w: sum_weighted(out.clamp(-300, 300), w)),
    "detached outputs": override_combine(lambda out, w: sum_weighted(out.detach(), w)),
    "data attribute": override_combine(lambda out, w: sum_weighted(out.data, w)),
    "no_grad": override_combine(lambda out, w: sum_weighted(copy_without_grad(out), w)),
    "detached weights": override_combine(lambda out, w: sum_weighted(out, w.detach())),
    "custom backward": override_combine(lambda out, w: sum_weighted(HalveGradient.apply(out), w)),
    "maximum": override_combine(lambda out, w: (out * w[..., None]).amax(1)),
    "mean": override_combine(lambda out, w: (out * w[..., None]).mean(1)),
    "swapped weights": override_combine(lambda out, w: sum_weighted(out, w.flip(1))),
    "small weights skipped": override_combine(lambda out, w: sum_weighted(out * (w > 1e-3)[..., None], w)),
    "downcast": override_combine(lambda out, w: sum_weighted(out.bfloat16().float(), w)),
    "norm after": override_combine(lambda out, w: sum_weighted(F.normalize(out, dim=-1), w)),
    "features rolled": override_combine(lambda out, w: sum_weighted(out.roll(12, -1), w)),
    "last feature masked": override_combine(lambda out, w: sum_weighted(out * (torch.arange(H) < H - 1), w)),
    "detached gate": override_act(lambda gate, up: F.silu(gate).detach() * up),
    "custom activation backward": override_act(lambda gate, up: HalveGradient.apply(gate) * up),
    "norm between": override_act(lambda gate, up: F.layer_norm(gate, (I,)) * up),
    "features flipped": override_act(lambda gate, up: F.silu(gate).flip(-1) * up),
    "halves swapped": override_act(lambda gate, up: torch.cat([gate[..., I // 2 :], gate[..., : I // 2]], -1) * up),
    "downcast activation": override_act(lambda gate, up: (F.silu(gate).half() * up.half()).float()),
    **{
        layer.__name__: layer
        for layer in (
            OneExpertDiffers, OneExpertHooked, OneExpertAdapted, OneStackedExpertDiffers, OneExpertDoubled,
            InputClamped, ShiftedTokens, LateTokensDropped, ThresholdRouter, StraightThrough, KeepsExpertOutputs,
            ScoreInsideActivation,
        )
    },
}  # fmt: skip


@pytest.mark.parametrize("change", NEAR_MISSES)
def test_near_miss_matches_eager(change):
    model = NEAR_MISSES[change]()
    compiled, fused, declined = fuse_without_inductor(model, dynamic=change == "LateTokensDropped")
    for x in (torch.randn(2, 9, H), 8 * torch.randn(2, 9, H), 60 * torch.randn(2, 9, H)):
        assert_same_as_eager(compiled, model, x, tolerance=1e-4)
    if change == "LateTokensDropped":
        assert_same_as_eager(compiled, model, torch.randn(2, 99, H))
    assert bool(fused) != bool(declined)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("clamp on outputs", "`clamp` acts on the layer's data"),
        ("detached outputs", "a detach"),
        ("custom backward", "a custom backward"),
        ("downcast", "rounds its data to torch.bfloat16"),
        ("norm between", "layer_norm"),
        ("OneExpertDiffers", "do not all compute the same function"),
        ("ThresholdRouter", "not certain to be zero"),
    ],
)
def test_declined_layer_reports_reason_and_source(change, reason):
    (declined,) = moe_compile.explain(NEAR_MISSES[change](), (torch.randn(2, 9, H),)).declined
    assert reason in declined.reason
    assert declined.source.rpartition(":")[0].endswith(("test_matcher.py", "graph_models.py"))


THRESHOLDS = {
    "quotient": lambda position: position // 16 < 20,
    "shift": lambda position: position >> 4 < 20,
    "fraction": lambda position: position * 0.0625 < 20,
    "differences": lambda position: position - 80 - 80 - 80 < 80,
    "product": lambda position: position < torch.tensor(16) * 20,
    "logarithm": lambda position: (position + 1).log2() < 8.3,
}


@pytest.mark.parametrize("threshold", THRESHOLDS)
def test_threshold_above_first_input_matches_eager(threshold):
    model = override_combine(
        lambda out, w: sum_weighted(out * THRESHOLDS[threshold](torch.arange(len(w)))[:, None, None], w)
    )()
    compiled, _, _ = fuse_without_inductor(model, dynamic=True)
    for length in (9, 400):
        assert_same_as_eager(compiled, model, torch.randn(2, length, H))


def test_batch_threshold_equal_to_num_experts_matches_eager():
    class Layer(graph_models.DenseEinsum):
        def forward(self, x):
            hidden = (
                torch.einsum("bsh,ehi->bsei", x, self.w_in).relu() * (torch.arange(len(x)) < E)[:, None, None, None]
            )
            return torch.einsum("bsei,eio->bso", hidden * self.get_routing_matrix(x)[..., None], self.w_out)

    model = Layer().requires_grad_(False)
    compiled, _, _ = fuse_without_inductor(model, dynamic=True)
    with torch.no_grad():
        for size in [(2, 6000), (9, 5)]:
            assert_same_as_eager(compiled, model, torch.randn(*size, H))


class ExternalRouting(graph_models.Stacked):
    def forward(self, x, ids, weights):
        outputs = self.apply_selected_experts(x, ids.clamp(max=E - 1))
        return sum_weighted(outputs, weights.masked_fill(ids >= E, 0))


def test_external_routing_with_invalid_and_repeated_ids_is_fused():
    model = ExternalRouting()
    compiled, fused, _ = fuse_without_inductor(model)
    inputs = torch.randn(50, H), torch.randint(-2, E + 1, (50, 3)), torch.randn(50, 3)
    torch.testing.assert_close(compiled(*inputs), model(*inputs))
    assert fused


class OverwritesInputs(graph_models.Gather):
    def forward(self, x):
        flat = x.view(-1, H) * 1
        ids, weights = self.route(flat)
        outputs = self.apply_selected_experts(flat, ids)
        flat.zero_()
        ids.zero_()
        return (self.combine(outputs, weights) + flat + ids.sum()).view_as(x)


def test_inputs_are_read_before_they_are_overwritten():
    model = OverwritesInputs()
    compiled, fused, _ = fuse_without_inductor(model)
    with torch.no_grad():
        assert_same_as_eager(compiled, model, torch.randn(2, 9, H))
    assert fused


class TwoLayersInOneForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = graph_models.Gather(), graph_models.DenseBatched()

    def forward(self, x):
        x = x + self.first.forward(x)
        return x + self.second.forward(x)


def test_two_layers_in_one_forward_are_fused():
    model = TwoLayersInOneForward()
    compiled, fused, declined = fuse_without_inductor(model)
    assert_same_as_eager(compiled, model, torch.randn(2, 9, H))
    assert (fused, declined) == (["first", "second"], [])


class EmbeddingRowExperts(graph_models.Routed):
    def __init__(self):
        super().__init__()
        self.w_in, self.w_out = nn.Embedding(E, I * H), nn.Embedding(E, H * I)

    def forward(self, x):
        ids, weights = self.route(x)
        hidden = torch.einsum("bsh,bskih->bski", x, self.w_in(ids).unflatten(-1, (I, H))).relu()
        return torch.einsum("bski,bskhi,bsk->bsh", hidden, self.w_out(ids).unflatten(-1, (H, I)), weights)


class SingleNeuronExperts(nn.Module):
    """E² experts with an intermediate size of 1, selected by product keys."""

    def __init__(self):
        super().__init__()
        self.keys, self.w_in, self.w_out = nn.Linear(H, 2 * E), nn.Embedding(E * E, H), nn.Embedding(E * E, H)

    def forward(self, x):
        (first, rows), (second, columns) = (half.topk(K) for half in self.keys(x).chunk(2, -1))
        ids = rows * E + columns
        hidden = (self.w_in(ids) @ x[..., None]).relu().mT * (first + second).softmax(-1)[..., None, :]
        return (hidden @ self.w_out(ids)).squeeze(-2)


class SingleLinearExperts(graph_models.Routed):
    def __init__(self):
        super().__init__()
        self.experts = nn.Linear(H, E * H)

    def forward(self, x):
        return (self.experts(x).unflatten(-1, (E, H)) * self.get_routing_matrix(x)[..., None]).sum(-2)


@pytest.mark.parametrize("layer", [EmbeddingRowExperts, SingleNeuronExperts, SingleLinearExperts])
def test_unsupported_sparse_layer_raises_with_capacity(layer):
    model, x = nn.Sequential(graph_models.Gather(), layer()), torch.randn(2, 9, H)
    with pytest.raises(moe_compile.MoECompileError, match="declined: 1 "):
        moe_compile.reference(model, {"capacity_factor": 1})(x)


class Quantizer(nn.Module):
    """Two codebooks, and a confidence that scales features whose size is a multiple of the codebook size."""

    def __init__(self):
        super().__init__()
        self.head, self.first, self.second = nn.Linear(H, 4), nn.Embedding(4, H), nn.Embedding(4, H)
        self.features, self.mlp = nn.Linear(H, H), MLP()

    def forward(self, x):
        confidence, codes = self.head(x).max(-1)
        features = self.features(x)
        return self.mlp(features + self.first(codes) + self.second(codes) + features * confidence[..., None])


class SoftMoE(graph_models.Stacked):
    def forward(self, x):
        flat = x.view(-1, H)
        return (self.apply_all_experts(flat.expand(E, -1, -1)) * self.router(flat).softmax(-1).T[..., None]).sum(0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(*(MLP() for _ in range(4))), nn.Linear(H, 2)

    def forward(self, x):
        kept = x.norm(dim=-1).topk(2).indices
        logits = self.head(self.blocks(x.gather(1, kept[..., None].expand(-1, -1, H))))
        return logits, logits.argmax(-1)


@pytest.mark.parametrize("model", [SoftMoE, Classifier, Quantizer])
def test_dense_model_is_neither_fused_nor_declined(model):
    report = moe_compile.explain(model(), (torch.randn(2, 9, H),))
    assert (report.fused, report.declined) == ([], [])


@pytest.mark.parametrize(
    "layer", [graph_models.GatherInterleaved, graph_models.DenseBatched, graph_models.ModulesAccumulated]
)
def test_layer_is_fused_under_autocast(layer):
    model = layer()
    compiled, fused, declined = fuse_without_inductor(model)
    with torch.autocast("cpu"), torch.no_grad():
        assert_same_as_eager(compiled, model, torch.randn(2, 9, H), tolerance=2e-2)
    assert (len(fused), declined) == (1, [])


def test_changed_attribute_updates_fused_layer():
    model = graph_models.GatherInterleaved()
    compiled, fused, _ = fuse_without_inductor(model, dynamic=True)
    for model.alpha in (1.702, 0.5, 3.0):
        assert_same_as_eager(compiled, model, torch.randn(2, 9, H))
    assert len(fused) == 3


def test_matching_reads_no_weight_values():
    with torch.device("meta"):
        model = graph_models.Gather()
        model.w1, model.w3, model.w2 = (
            nn.Parameter(torch.empty(E, *s)) for s in [(10**7 + 1, H)] * 2 + [(H, 10**7 + 1)]
        )
        assert len(moe_compile.explain(model, (torch.empty(4, 500, H),)).fused) == 1
