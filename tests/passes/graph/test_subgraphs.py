"""Layers inside the subgraphs of higher-order operators."""

import pytest
import torch
from assertions import assert_same_as_eager
from graph_models import MLP, Gather, H
from torch import nn
from torch.compiler import nested_compile_region
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_compile
from moe_compile import MoECompileError


class LayerRegion(Gather):
    @nested_compile_region
    def forward(self, x):
        return Gather.forward(self, x)


class ExpertsRegion(Gather):
    """The router and the combine are outside the region."""

    @nested_compile_region
    def apply_selected_experts(self, x, ids):
        return Gather.apply_selected_experts(self, x, ids)


class CheckpointInRegion(Gather):
    @nested_compile_region
    def forward(self, x):
        return checkpoint(Gather.forward, self, x, use_reentrant=False)


class RegionInCheckpoint(LayerRegion):
    def forward(self, x):
        return checkpoint(LayerRegion.forward, self, x, use_reentrant=False)


class RegionInRegion(ExpertsRegion):
    @nested_compile_region
    def forward(self, x):
        return Gather.forward(self, x)


class DenseRegion(MLP):
    @nested_compile_region
    def forward(self, x):
        return MLP.forward(self, x)


class MaskedSequential(nn.Sequential):
    def forward(self, x, attention_mask=None):
        return super().forward(x)


REGION_CLASSES = [LayerRegion, ExpertsRegion, CheckpointInRegion, RegionInCheckpoint, RegionInRegion]


@pytest.mark.parametrize("layer_class", REGION_CLASSES)
def test_each_region_call_is_fused_separately(layer_class, aot_only):
    model, x = nn.Sequential(layer_class(), layer_class()), torch.randn(2, 5, H)
    report = moe_compile.explain(model, (x,))
    assert ([layer.name for layer in report.fused], report.declined) == (["0", "1"], [])
    assert_same_as_eager(torch.compile(model, backend="moe", fullgraph=True, options={"strict": True}), model, x)


@pytest.mark.parametrize("layer_class", [LayerRegion, CheckpointInRegion])
def test_region_gets_capacity_and_padding(layer_class, aot_only):
    model, plain_model = MaskedSequential(layer_class(), layer_class()), MaskedSequential(Gather(), Gather())
    plain_model.load_state_dict(model.state_dict())
    x, mask, options = torch.randn(2, 5, H), torch.tensor([[0, 0, 1, 1, 1], [1] * 5]), {"expert_capacity": 2}
    actual = torch.compile(model, backend="moe", dynamic=True, options=options)(x, mask)
    assert_close(actual, moe_compile.reference(plain_model, options)(x, mask), atol=1e-4, rtol=1e-4)


def test_region_without_layer_stays_shared(aot_only):
    model = nn.Sequential(DenseRegion(), LayerRegion(), DenseRegion(), LayerRegion())
    assert_same_as_eager(torch.compile(model, backend="moe", options={"strict": True}), model, torch.randn(2, 5, H))
    (module,) = aot_only
    assert len(module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph)) == 2


class Conditional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Gather(), Gather()

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.second(x).clone(), torch.sin, (self.first(x),))


@torch.no_grad()
def test_layer_inside_cond_is_declined(no_inductor):
    model, x = Conditional(), torch.rand(2, 5, H)
    report = moe_compile.explain(model, (x,))
    assert [layer.name for layer in report.fused] == ["first"]
    assert [(layer.name, "`cond`" in layer.reason) for layer in report.declined] == [("second", True)]
    with pytest.warns(UserWarning, match="`cond`"):
        assert_close(torch.compile(model, backend="moe")(x), model(x), atol=1e-4, rtol=1e-4)
    with pytest.raises(MoECompileError, match="`cond`"):
        torch.compile(model, backend="moe", options={"expert_capacity": 1})(x)
