"""`get_last_routing_stats` returns what `routing_stats` computes for the same call."""

import loop_models
import pytest
import torch
from capacity_models import CAPPED, ResidualModel, assert_near, make_padded_mask, make_skewed_input
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_compile
from moe_compile import MoECompileError, get_last_routing_stats

pytestmark = pytest.mark.usefixtures("cached_matches")

COLLECT = {"collect_routing_stats": True}


class TwoLayers(nn.Module):
    def __init__(self, second_layer=None):
        super().__init__()
        self.first, self.second = ResidualModel(), ResidualModel(second_layer)

    def forward(self, x, attention_mask=None, position_ids=None):
        return checkpoint(self.second, self.first(x), use_reentrant=False)


@pytest.mark.parametrize(
    "options",
    [{}, CAPPED | {"overflow": "reroute", "compile_scope": "moe_layers"}, CAPPED | {"scope": "sequence"}],
    ids=str,
)
def test_statistics_match_dry_run_of_latest_call(options, aot_only):
    model = TwoLayers()
    compiled = torch.compile(model, backend="moe", options=options | COLLECT)
    for _ in range(2):
        batch = make_skewed_input(), make_padded_mask(), torch.arange(10).expand(3, 10) % 6
        y = compiled(*batch)
        y.sum().backward()
        actual = get_last_routing_stats(compiled)
    assert actual == moe_compile.routing_stats(model, [batch], options) == get_last_routing_stats(model)
    assert [(layer.name, sum(layer.load)) for layer in actual.layers] == [("first.moe", 42), ("second.moe", 42)]
    assert (actual.drop_rate > 0) == bool(options)
    assert_near(y, moe_compile.reference(model, options)(*batch))


@torch.no_grad()
def test_layers_that_are_compiled_separately_are_listed_by_path(no_inductor):
    model, x = TwoLayers(loop_models.FixedCapacityLoop()), make_skewed_input()
    expected = moe_compile.routing_stats(model, [x])
    for block in model.children():
        block.compile(backend="moe", options=COLLECT)
    model(x)
    assert get_last_routing_stats(model) == expected and expected.own_capacity


@torch.no_grad()
def test_compiled_function_has_statistics(no_inductor):
    model, x = ResidualModel(), make_skewed_input()
    compiled = torch.compile(lambda x: model(x), backend="moe", options=COLLECT)
    compiled(x)
    assert get_last_routing_stats(compiled).layers[0].load == moe_compile.routing_stats(model, [x]).layers[0].load


def test_model_without_recorded_call_raises():
    with pytest.raises(MoECompileError, match="collect_routing_stats"):
        get_last_routing_stats(torch.compile(ResidualModel(), backend="moe"))
