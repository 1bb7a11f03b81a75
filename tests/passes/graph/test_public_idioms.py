"""Layers in the styles of public libraries, size thresholds, and dense models that resemble routed ones."""

import math

import graph_models
import hf_models
import pytest
import torch
import torch.nn.functional as F
from assertions import assert_same_as_eager, fuse_without_inductor
from graph_models import MLP, E, H, I, K, create_weight
from torch import nn

import moe_compile
from moe_compile.passes.graph.fusion import FusionResult, fuse_layers


def sum_weighted(outputs, weights):
    return (outputs * weights[..., None]).sum(1)


class ScatteredOntoShared(graph_models.Stacked):
    """Scores as [E, T], applied before the experts, whose results are scattered onto a shared expert's."""

    def __init__(self):
        super().__init__()
        self.shared = MLP()

    def forward(self, x):
        flat = x.view(-1, H)
        logits = self.router(flat)
        top_logits, ids = logits.topk(1)
        scores = torch.full_like(logits, -math.inf).scatter_(1, ids, top_logits).T.sigmoid()
        index = torch.arange(len(flat)).repeat(E)[:, None].expand(-1, H)
        rows = flat.gather(0, index) * scores.reshape(-1, 1)
        return self.shared(flat).scatter_add_(0, index, self.apply_all_experts(rows.view(E, -1, H)).view(-1, H))


class OneHotModules(graph_models.PerExpert):
    """The dispatch mask is derived from the combine tensor, and each module gets a strided slice of the slots."""

    def forward(self, x):
        gates = self.router(x).softmax(-1)
        chosen = torch.zeros_like(gates, dtype=torch.bool).scatter_(-1, gates.topk(K).indices, 1)
        positions = chosen.cumsum(1) - 1
        kept = chosen & (positions < 4)
        combine = (gates * kept)[..., None] * F.one_hot(positions * kept, 4)
        rows = torch.einsum("bsec,bsh->bech", combine.bool().type_as(x), x).contiguous()
        outputs = [expert(expert_rows) for expert, expert_rows in zip(self.experts, rows.unbind(1), strict=True)]
        return torch.einsum("bsec,bech->bsh", combine, torch.stack(outputs, 1))


class AdditiveMask(graph_models.DenseBatched):
    def get_routing_matrix(self, x):
        logits = self.router(x)
        chosen = torch.zeros_like(logits).scatter(1, logits.topk(K).indices, 1.0)
        return (logits + (1 - chosen) * -1e9).softmax(-1)


class DispatchSkipsPadding(graph_models.Stacked):
    """A float dispatch tensor that depends on the input as well as on the ids."""

    def forward(self, x):
        flat = x.view(-1, H)
        gates = self.router(flat).softmax(-1)
        chosen = F.one_hot(gates.argmax(-1), E) * (flat[:, :1] > -1)
        dispatch = ((chosen.cumsum(0) * chosen)[..., None] == torch.arange(1, 5)).to(x.dtype)
        outputs = self.apply_all_experts(torch.einsum("tec,th->ech", dispatch, flat))
        return torch.einsum("tec,ech->th", dispatch * gates[..., None], outputs)


@pytest.mark.parametrize("layer", [ScatteredOntoShared, OneHotModules, AdditiveMask, DispatchSkipsPadding])
def test_idiom_is_fused(layer):
    model = layer()
    compiled, fused, declined = fuse_without_inductor(model)
    for x in (torch.randn(2, 9, H), torch.randn(H) + 0.05 * torch.randn(2, 9, H)):
        assert_same_as_eager(compiled, model, x, tolerance=1e-4)
    assert (len(fused), declined) == (2, [])


def test_slot_count_equal_to_token_count_is_fused_under_autocast():
    model = graph_models.OneHot()
    compiled, fused, declined = fuse_without_inductor(model)
    with torch.autocast("cpu"), torch.no_grad():
        assert_same_as_eager(compiled, model, torch.randn(1, E * model.capacity, H), tolerance=3e-2)
    assert (len(fused), declined) == (1, [])


class CapacityLayer(graph_models.Stacked):
    factor = 4.0

    def is_kept(self, positions):
        return positions <= int(self.factor * positions.numel() / E)

    def forward(self, x):
        flat = x.view(-1, H)
        ids, weights = self.route(flat)
        chosen = F.one_hot(ids.flatten(), E)
        positions = (chosen.cumsum(0) * chosen).sum(-1).view(-1, K)
        return sum_weighted(self.apply_selected_experts(flat, ids) * self.is_kept(positions)[..., None], weights)


def test_lowered_capacity_factor_matches_eager():
    model = CapacityLayer()
    compiled, _, _ = fuse_without_inductor(model, dynamic=True)
    for model.factor in (4.0, 0.5):
        assert_same_as_eager(compiled, model, torch.randn(2, 9, H), tolerance=1e-4)


@pytest.mark.parametrize("kept", [lambda positions: positions <= 150.0, lambda positions: positions * 0.01 < 1.5])
def test_float_threshold_above_first_input_matches_eager(kept):
    model = type("Layer", (CapacityLayer,), {"is_kept": staticmethod(kept)})()
    compiled, _, _ = fuse_without_inductor(model, dynamic=True)
    for x in (torch.randn(2, 9, H), torch.randn(H) + 0.05 * torch.randn(3, 70, H)):
        assert_same_as_eager(compiled, model, x, tolerance=1e-4)


def find_model_layers(model, *args, dynamic=None) -> FusionResult:
    results = []

    def backend(module, inputs):
        results.append(fuse_layers(module))
        return module

    torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)(*args)
    return results[0]


def test_many_experts_are_fused_on_dynamic_long_sequences():
    config = {"num_hidden_layers": 1, "num_experts": 128}
    with torch.device("meta"), torch.no_grad():
        layer = hf_models.create_tiny_model("qwen3_moe", **config).bfloat16().model.layers[0].mlp
        result = find_model_layers(layer, torch.empty(2, 2048, 32, dtype=torch.bfloat16), dynamic=True)
    assert (len(result.sites), result.declined) == (1, [])


def test_scalar_from_item_is_declined():
    class Layer(graph_models.Gather):
        def __init__(self):
            super().__init__()
            self.slope = nn.Buffer(torch.tensor(1.3))

        def act(self, gate, up):
            return F.silu(gate * self.slope.item()) * up

    result = find_model_layers(Layer(), torch.randn(2, 9, H))
    assert not result.sites
    assert "reads from a tensor" in result.declined[0].reason


def test_experts_used_twice_in_one_forward_are_fused_twice():
    class Layer(graph_models.Gather):
        def forward(self, x):
            return super().forward(super().forward(x))

    result = find_model_layers(Layer(), torch.randn(2, 9, H))
    assert (len(result.sites), result.declined) == (2, [])


class ThreeHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.heads = nn.Linear(H, 3), nn.ModuleList(MLP() for _ in range(3))

    def forward(self, x):
        return self.classes(x).argmax(-1), [head(x) for head in self.heads]


class KeepOrDrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.keep, self.blocks = nn.Linear(H, 2), nn.Sequential(MLP(), MLP())

    def forward(self, x):
        return self.blocks(x * self.keep(x).argmax(-1, keepdim=True))


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Embedding(I, H)
        self.decoder = nn.Sequential(*(nn.utils.parametrizations.weight_norm(nn.Conv1d(n, I, 3)) for n in (H, I)))

    def forward(self, x):
        return self.decoder(self.codes((x @ self.codes.weight.T).argmax(-1)).mT)


class Prompts(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shift, self.mlp = create_weight(5, 9, H, fan_in=1), create_weight(5, 9, H, fan_in=1), MLP()

    def forward(self, x, task):
        return self.mlp(x * self.scale[task] + self.shift[task])


class SoftWithBalanceLoss(graph_models.PerExpert):
    def forward(self, x):
        scores = self.router(x).softmax(-1)
        loss = (F.one_hot(scores.argmax(-1), E).float().mean((0, 1)) * scores.mean((0, 1))).sum()
        return sum(scores[..., index, None] * expert(x) for index, expert in enumerate(self.experts)), loss


@pytest.mark.parametrize("model", [ThreeHeads, KeepOrDrop, Codec, SoftWithBalanceLoss])
def test_selection_in_dense_model_is_not_reported(model):
    report = moe_compile.explain(model(), (torch.randn(2, 9, H),))
    assert (report.fused, report.declined) == ([], [])


def test_tables_indexed_by_input_are_not_reported():
    result = find_model_layers(Prompts(), torch.randn(2, 9, H), torch.tensor([1, 3]))
    assert (result.sites, result.declined) == ([], [])


def test_selection_on_nested_tensor_is_not_reported():
    model = nn.Linear(H, 4)
    x = torch.nested.nested_tensor([torch.randn(3, H), torch.randn(4, H)], layout=torch.jagged)
    result = find_model_layers(lambda x: model(x).max(-1)[1], x)
    assert (result.sites, result.declined) == ([], [])
