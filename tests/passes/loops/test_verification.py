"""A lifted loop matches eager for the sizes, settings, modes and values that its first call did not have."""

import importlib
import math
import sys
import types

import pytest
import torch
from assertions import assert_same_as_eager, fuse_without_inductor
from torch import nn

import moe_compile
from moe_compile.passes.loops.api import lift_layers
from moe_compile.passes.loops.layer_discovery import LayerFinder

E, H, I = 3, 8, 40


class CallbackLoop(nn.Module):
    """`select(layer, index, token)` returns the rows that an expert keeps; `scale(layer, outputs)` returns a factor."""

    def __init__(self, select=None, scale=None):
        super().__init__()
        self.router, self.select, self.scale = nn.Linear(H, E), select, scale
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(H, I), nn.Tanh(), nn.Linear(I, H)) for _ in range(E))

    def route_tokens(self, x):
        return self.router(x).softmax(-1).topk(2)

    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            if self.select is not None:
                kept_rows = self.select(self, index, token)
                token, choice = token[kept_rows], choice[kept_rows]
            outputs = expert(x[token]) * topk_weights[token, choice, None]
            y[token] += outputs if self.scale is None else outputs * self.scale(self, outputs)
        return y


def get_decline_reason(model):
    (outcome,) = lift_layers(LayerFinder(model, only_loops=True).discover_layers(((torch.randn(9, H),), {})), grad=True)
    return outcome.error and outcome.error.reason


def skip_on_overflow(layer, index, token):
    try:
        assert len(token) < 70
    except AssertionError:
        return slice(0)
    return slice(None)


THRESHOLDS = {
    "capacity equal to the intermediate size": lambda layer, index, token: torch.ones_like(token).cumsum(0) <= I,
    "capacity read from a shape": lambda layer, index, token: slice(layer.experts[0][0].weight.shape[0]),
    "one expert at one load": lambda layer, index, token: slice(0 if index == 2 and len(token) == 37 else None),
    "quotient": lambda layer, index, token: slice(len(token) // 50 * (index == 2), None),
    "unreachable load": lambda layer, index, token: slice(0 if len(token) * len(token) == 10**7 else None),
    "logarithm": lambda layer, index, token: slice(int(math.log10(len(token) + 1) / 4), None),
    "string": lambda layer, index, token: slice(0 if str(len(token)) == "137" else None),
    "first chunk": lambda layer, index, token: torch.arange(len(token)).split(60)[0],
    "exception": skip_on_overflow,
}


@pytest.mark.parametrize("name", THRESHOLDS)
def test_threshold_in_helper_is_declined(name):
    reason = get_decline_reason(CallbackLoop(select=THRESHOLDS[name]))
    assert reason and any(fragment in reason for fragment in ("counts", "weighted sum", "no trace", "catches", "bound"))


def test_branch_with_equal_outcomes_is_fused():
    assert (
        get_decline_reason(CallbackLoop(select=lambda _, __, token: slice(len(token) if len(token) > 30 else None)))
        is None
    )


def test_branch_on_requires_grad_is_declined():
    assert "`requires_grad`" in get_decline_reason(
        CallbackLoop(scale=lambda _, outputs: 2 if outputs.requires_grad else 1)
    )


def test_unknown_library_call_is_declined():
    assert "`getrecursionlimit`" in get_decline_reason(CallbackLoop(scale=lambda *_: sys.getrecursionlimit()))


class BaseConfig:
    scale = None


class DerivedConfig(BaseConfig):
    pass


def test_settings_that_were_missing_or_inherited_are_guarded(monkeypatch):
    model = CallbackLoop(scale=lambda layer, _: getattr(layer.config, "scale", 1.0) * (DerivedConfig.scale or 1.0))
    model.config, x = types.SimpleNamespace(), torch.randn(9, H)
    compiled, fused, _ = fuse_without_inductor(model)
    initial_output = compiled(x)
    model.config.scale = 2.0
    torch.testing.assert_close(compiled(x), 2 * initial_output)
    monkeypatch.setattr(BaseConfig, "scale", 3.0)
    torch.testing.assert_close(compiled(x), 6 * initial_output)
    assert len(fused) == 3


class GateMatrixLoop(CallbackLoop):
    is_dense = False

    def forward(self, x):
        router_scores = self.router(x).softmax(-1)
        topk_weights, topk_ids = router_scores.topk(2)
        gates = (
            router_scores
            if self.is_dense or self.training
            else torch.zeros_like(router_scores).scatter(1, topk_ids, topk_weights - 0.3)
        )
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            mask = gates[:, index] > 0
            y[mask] += expert(x[mask]) * gates[mask, index, None]
        return y


def test_gated_loop_skips_nan_and_negative_weights_and_follows_its_mode():
    model, x = GateMatrixLoop().eval(), torch.randn(9, H)
    compiled, fused, declined = fuse_without_inductor(model)
    x[0] = math.nan
    torch.testing.assert_close(compiled(x), model(x))
    assert (fused, declined) == ([""], [])
    assert_same_as_eager(compiled, model.train(), torch.randn(9, H))
    assert len(fused) == 1 and declined


def test_routing_that_changes_after_prepare_is_verified_again():
    x = torch.randn(9, H)
    model = moe_compile.prepare(GateMatrixLoop().eval(), (x,))
    model.is_dense = True
    assert_same_as_eager(fuse_without_inductor(model)[0], model, x)


class RepeatsIds(CallbackLoop):
    repeats = False

    def route_tokens(self, x):
        topk_weights, topk_ids = super().route_tokens(x)
        return topk_weights, topk_ids[:, :1].repeat(1, 2) if self.repeats else topk_ids


def test_ids_that_start_to_repeat_are_verified_again():
    model, x = nn.Sequential(RepeatsIds(), RepeatsIds()), torch.randn(9, H)
    model[1].repeats = True
    compiled, fused, _ = fuse_without_inductor(model)
    assert_same_as_eager(compiled, model, x)
    assert fused == ["0"]
    model[0].repeats = True
    assert_same_as_eager(compiled, model, x)


def test_edited_source_is_declined(tmp_path, monkeypatch, request):
    source = "from test_base import CallbackLoop\nclass Model(CallbackLoop):\n    def forward(self, x):\n"
    source += "        weights, ids = self.route_tokens(x + 1)\n        y = 0 * x\n        for index in range(3):\n"
    source += "            token, choice = (ids == index).nonzero().T\n"
    source += "            y[token] += self.experts[index](x[token]) * weights[token, choice, None]\n        return y\n"
    path = tmp_path / "edited_model.py"
    path.write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "test_base", types.SimpleNamespace(CallbackLoop=CallbackLoop))
    request.addfinalizer(lambda: sys.modules.pop("edited_model"))
    model = importlib.import_module("edited_model").Model()
    path.write_text(source.replace("x + 1", "x - 1"))
    assert "no longer holds" in get_decline_reason(model)


class WritesThroughAlias(CallbackLoop):
    offset = 0

    def add_offset(self, tensors):
        if self.offset:
            tensors["y"].add_(self.offset)

    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y, repeats = torch.zeros_like(x), torch.ones(self.scale)
        tensors = {"y": y.view(-1)}
        self.add_offset(tensors)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]) * topk_weights[token, choice, None] * len(repeats)
        return y


@pytest.mark.parametrize("setting", ["scale", "offset"])
def test_setting_that_reaches_loop_through_tensor_is_guarded(setting):
    model, x = WritesThroughAlias(scale=1), torch.randn(9, H)
    compiled, fused, _ = fuse_without_inductor(model)
    compiled(x)
    assert fused
    setattr(model, setting, 2)
    torch.testing.assert_close(compiled(x), model(x))
