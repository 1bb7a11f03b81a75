"""Loops that are not equivalent to the fused operator are declined, with a source line and a reason."""

import collections
import inspect
import random
import re

import numpy
import pytest
import torch
import torch.nn.functional as F
from graph_models import MLP, E, H, I, PerExpert
from torch import nn

import moe_compile
from moe_compile.passes.loops.api import lift_layers
from moe_compile.passes.loops.layer_discovery import LayerFinder

LOG, RECENT, TOTALS, ARRAY = [], collections.deque(), torch.zeros(E), numpy.zeros(E)


class FusableLoop(PerExpert):
    """A fusable layer. Each subclass overrides a method so that it must be declined."""

    def select_tokens(self, topk_ids, topk_weights, index):
        return torch.where(topk_ids == index)

    def run_expert(self, index, rows):
        return self.experts[index](rows)

    def forward(self, x):
        x_flat = x.view(-1, H)
        topk_ids, topk_weights = self.route(x_flat)
        y = torch.zeros_like(x_flat)
        for index in range(E):
            token, choice = self.select_tokens(topk_ids, topk_weights, index)
            if len(token):
                y.index_add_(0, token, self.run_expert(index, x_flat[token]) * topk_weights[token, choice, None])
        return y.view_as(x)


class SkipsSmallWeights(FusableLoop):
    def select_tokens(self, topk_ids, topk_weights, index):
        return torch.where((topk_ids == index) & (topk_weights > 1e-9))


class KeepsLargestWeights(FusableLoop):
    def select_tokens(self, topk_ids, topk_weights, index):
        token, choice = torch.where(topk_ids == index)
        top_indices = topk_weights[token, choice].argsort(descending=True)[:300]
        return token[top_indices], choice[top_indices]


class KeepsLastTokens(FusableLoop):
    def select_tokens(self, topk_ids, topk_weights, index):
        return [indices[-300:] for indices in torch.where(topk_ids == index)]


class MasksRowsAboveSmallInteger(FusableLoop):
    def select_tokens(self, topk_ids, topk_weights, index):
        mask = topk_ids == index
        return torch.where(mask & mask.any(-1, keepdim=True).cumsum(0).le(230))


class ScalesAtSmallInteger(FusableLoop):
    def run_expert(self, index, rows):
        """With a docstring in co_consts, Python 3.14 stores none of this function's integers there."""
        return self.experts[index](rows) * (2 if len(rows) == 23 else 1)


class CapacityFromProduct(FusableLoop):
    block_count, block_size = 15, 20

    def select_tokens(self, topk_ids, topk_weights, index):
        token, choice = torch.where(topk_ids == index)
        kept_count = min(len(token), self.block_count * self.block_size)
        return token[:kept_count], choice[:kept_count]


class CapacityFromNumpyArray(FusableLoop):
    def __init__(self):
        super().__init__()
        self.capacities = numpy.full(E, 300)

    def select_tokens(self, topk_ids, topk_weights, index):
        return [indices[: self.capacities[index]] for indices in torch.where(topk_ids == index)]


class SkipsAtExactLoad(FusableLoop):
    def select_tokens(self, topk_ids, topk_weights, index):
        return torch.where((topk_ids == index) & ((topk_ids == index).sum() != 137))


class SkipsSingleTokenExperts(FusableLoop):
    def select_tokens(self, topk_ids, topk_weights, index):
        return torch.where((topk_ids == index) & ((topk_ids == index).sum() > 1))


class SkipsRareExperts(FusableLoop):
    def select_tokens(self, topk_ids, topk_weights, index):
        return torch.where((topk_ids == index) & ((topk_ids == index).sum() >= 0.01 * len(topk_ids)))


class KeepsLastTokensWithHashRouter(KeepsLastTokens):
    """No router scores can send all tokens to one expert."""

    def route(self, x):
        topk_ids, topk_weights = super().route(x)
        return (topk_ids + torch.arange(len(topk_ids))[:, None]) % E, topk_weights


class MixesTokens(FusableLoop):
    def run_expert(self, index, rows):
        return self.experts[index](rows - rows.mean(0))


class ClampsRarely(FusableLoop):
    def run_expert(self, index, rows):
        return self.experts[index](rows).clamp(-1e6, 1e6)


class DetachesInput(FusableLoop):
    def run_expert(self, index, rows):
        return self.experts[index](rows.detach())


class DisablesGrad(FusableLoop):
    def run_expert(self, index, rows):
        with torch.no_grad():
            return self.experts[index](rows)


class RoundsInput(FusableLoop):
    def run_expert(self, index, rows):
        return self.experts[index](rows.half().float())


class BranchesOnLoad(FusableLoop):
    def run_expert(self, index, rows):
        if len(rows) * len(rows) == 10 * 1000 * 1000 * 1000:
            rows = rows * 2
        return self.experts[index](rows)


class BranchesOnData(FusableLoop):
    def run_expert(self, index, rows):
        return self.experts[index](rows) * (2 if rows.max().item() > 50 else 1)


class ScalesOneExpert(FusableLoop):
    def run_expert(self, index, rows):
        return self.experts[index](rows) * (1.01 if index == 4 else 1)


class SwapsExperts(FusableLoop):
    def run_expert(self, index, rows):
        return self.experts[E - 1 - index](rows)


class AppliesDropout(FusableLoop):
    def run_expert(self, index, rows):
        return F.dropout(self.experts[index](rows), 1e-9, self.training)


class UsesPythonRandom(FusableLoop):
    def run_expert(self, index, rows):
        return self.experts[index](rows) * (random.random() > 1e-9)


class SaturatingLoadCounter(FusableLoop):
    def __init__(self):
        super().__init__()
        self.register_buffer("load", torch.zeros(E))

    def run_expert(self, index, rows):
        self.load[index] = (self.load[index] + len(rows)).clamp(max=1e9)
        return self.experts[index](rows)


class SetsLoadOfActiveExperts(FusableLoop):
    def __init__(self):
        super().__init__()
        self.register_buffer("load", torch.zeros(E, dtype=torch.long))

    def run_expert(self, index, rows):
        self.load[index] = len(rows)
        return self.experts[index](rows)


class CountsOverflows(FusableLoop):
    def __init__(self):
        super().__init__()
        self.register_buffer("overflow_count", torch.zeros(()))

    def run_expert(self, index, rows):
        if len(rows) > 50:
            self.overflow_count.add_(1)
        return self.experts[index](rows)


class SetsAttribute(FusableLoop):
    def run_expert(self, index, rows):
        self.last = index
        return self.experts[index](rows)


class AppendsToGlobal(FusableLoop):
    def run_expert(self, index, rows):
        LOG.append(index)
        return self.experts[index](rows)


class AppendsToDeque(FusableLoop):
    def __init__(self):
        super().__init__()
        self.recent = collections.deque(maxlen=100)

    def run_expert(self, index, rows):
        self.recent.append(index)
        return self.experts[index](rows)


class CountsInArray(FusableLoop):
    def __init__(self):
        super().__init__()
        self.load = numpy.zeros(E)

    def run_expert(self, index, rows):
        self.load[index] += len(rows)
        return self.experts[index](rows)


class CountsInGlobals(FusableLoop):
    def run_expert(self, index, rows):
        TOTALS[index] += len(rows)
        ARRAY[index] += len(rows)
        RECENT.append(index)
        return self.experts[index](rows)


class DoubleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class CustomBackward(FusableLoop):
    def run_expert(self, index, rows):
        return self.experts[index](DoubleGradient.apply(rows))


class UsesLoopVariableLater(PerExpert):
    def forward(self, x):
        topk_ids, topk_weights = self.route(x)
        y, busiest = torch.zeros_like(x), 0
        for index, expert in enumerate(self.experts):
            mask = (topk_ids == index).any(-1)
            y[mask] += expert(x[mask]) * topk_weights[topk_ids == index][:, None]
            busiest = max(busiest, int(mask.sum()))
        return y * busiest


class OverwritesOutput(PerExpert):
    def forward(self, x):
        topk_ids, topk_weights = self.route(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            mask = (topk_ids == index).any(-1)
            y[mask] = expert(x[mask]) * topk_weights[topk_ids == index][:, None]
        return y


class AlmostSparse(PerExpert):
    """The routing weights of unselected experts are zero only by underflow."""

    def forward(self, x):
        logits = self.router(x)
        topk_logits, topk_ids = logits.topk(2)
        gates, y = torch.full_like(logits, -200).scatter(-1, topk_ids, topk_logits).softmax(-1), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            mask = gates[..., index] > 0
            y[mask] += expert(x[mask]) * gates[..., index][mask][:, None]
        return y


class LoRALinear(nn.Linear):
    def __init__(self):
        super().__init__(H, I)
        self.lora_a, self.lora_b = nn.Parameter(torch.randn(2, H)), nn.Parameter(torch.zeros(I, 2))

    def forward(self, x):
        return super().forward(x) + x @ self.lora_a.T @ self.lora_b.T


class TensorSubclass(torch.Tensor):
    pass


def create_mutated_factory(mutate_experts):
    def create_model():
        model = FusableLoop()
        mutate_experts(model.experts)
        return model

    return create_model


def create_model_without_source():
    namespace = dict(globals())
    exec(inspect.getsource(FusableLoop), namespace)
    return namespace["FusableLoop"]()


def set_subclass_weight(experts):
    experts[1].up.weight = nn.Parameter(experts[1].up.weight.detach().as_subclass(TensorSubclass))


def set_mixed_activations(experts):
    for index in range(E):
        experts[index] = nn.Sequential(nn.Linear(H, I), nn.ReLU6() if index == 3 else nn.ReLU(), nn.Linear(I, H))


NEAR_MISSES = {
    SkipsSmallWeights: "depend on the layer's data",
    KeepsLargestWeights: "depend on the layer's data",
    KeepsLastTokens: "at some counts",
    MasksRowsAboveSmallInteger: "at some counts",
    ScalesAtSmallInteger: "at some counts|weighted sum",
    CapacityFromProduct: "at some counts",
    CapacityFromNumpyArray: "at some counts",
    SkipsAtExactLoad: "at some counts",
    SkipsSingleTokenExperts: "weighted sum|at some counts",
    SkipsRareExperts: "at some counts",
    KeepsLastTokensWithHashRouter: "at some counts",
    MixesTokens: "tokens as they are",
    ClampsRarely: "`clamp`",
    DetachesInput: "tokens as they are",
    DisablesGrad: "grad mode",
    RoundsInput: "rounds",
    BranchesOnLoad: "branch",
    BranchesOnData: "Python numbers",
    ScalesOneExpert: "weighted sum",
    SwapsExperts: "weighted sum",
    AppliesDropout: "random",
    UsesPythonRandom: "random",
    SaturatingLoadCounter: "outlives",
    SetsLoadOfActiveExperts: "outlives",
    CountsOverflows: "outlives",
    SetsAttribute: "`last`",
    AppendsToGlobal: "writes to `LOG`",
    AppendsToDeque: "writes to `recent`",
    CountsInArray: "writes to `self.load`",
    CountsInGlobals: "writes to `ARRAY`",
    CustomBackward: "grad mode|custom backward",
    UsesLoopVariableLater: "`busiest`",
    OverwritesOutput: "weighted sum",
    AlmostSparse: "certain to be zero",
    create_model_without_source: "source",
    create_mutated_factory(
        lambda experts: experts[2].up.register_forward_hook(lambda *_: None)
    ): "`experts.2.up` has a hook",
    create_mutated_factory(lambda experts: setattr(experts[2], "up", LoRALinear())): "two matmuls",
    create_mutated_factory(
        lambda experts: nn.utils.parametrizations.weight_norm(experts[0].gate)
    ): "weights|two matmuls",
    create_mutated_factory(set_subclass_weight): "not a plain tensor",
    create_mutated_factory(set_mixed_activations): "same function",
}


def test_base_layer_is_fused():
    assert len(moe_compile.explain(FusableLoop(), (torch.randn(2, 7, H),)).fused) == 1


@pytest.mark.parametrize(("create_model", "reason_pattern"), NEAR_MISSES.items())
def test_near_miss_is_declined(create_model, reason_pattern):
    (outcome,) = lift_layers(
        LayerFinder(create_model(), only_loops=True).discover_layers(((torch.randn(2, 7, H),), {})), grad=True
    )
    assert outcome.lifted_method is None and re.search(reason_pattern, outcome.error.reason)
    assert not (LOG or RECENT or TOTALS.any() or ARRAY.any())


def test_prepare_warns_about_declined_layer():
    with pytest.warns(UserWarning, match="MixesTokens is not fused"):
        moe_compile.prepare(MixesTokens(), (torch.randn(2, 7, H),))


def test_declined_layer_is_reported_once_with_source_line():
    model, x = nn.Sequential(MLP(), ClampsRarely(), FusableLoop()), torch.randn(2, 7, H)
    report = moe_compile.explain(model, (x,))
    line_number = inspect.getsourcelines(ClampsRarely)[1] + 2
    assert [(layer.name, layer.source) for layer in report.declined] == [("1", f"{__file__}:{line_number}")]
    assert [layer.name for layer in report.fused] == ["2"]
    with pytest.raises(moe_compile.MoECompileError, match="`clamp`"):
        moe_compile.reference(model, {"capacity_factor": 1.0})(x)
