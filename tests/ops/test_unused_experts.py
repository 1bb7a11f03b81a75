"""An expert without assignments gets the gradient that the layer's own code gives it: None or zeros."""

import copy

import loop_models
import pytest
import torch
from assertions import fuse_without_inductor
from graph_models import E, H, PerExpert
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_compile

pytestmark = pytest.mark.usefixtures("cached_matches")

STRICT = {"strict": True}


def assert_same_gradients(model, original, tolerance=1e-4):
    for (name, actual), expected in zip(model.named_parameters(), original.parameters(), strict=True):
        assert (actual.grad is None) == (expected.grad is None), name
        assert_close(actual.grad, expected.grad, atol=tolerance, rtol=tolerance)


def count_missing_gradients(model):
    return sum(param.grad is None for param in model.parameters())


def create_pair(create_model=loop_models.SkipByCounts):
    model = create_model()
    return model, copy.deepcopy(model)


class DiscardsEmptyOutput(PerExpert):
    def forward(self, x):
        tokens = x.view(-1, H)
        topk_ids, topk_weights = self.route(tokens)
        y = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            output = topk_weights[token, choice, None] * expert(tokens[token])
            if len(token):
                y[token] += output
        return y.view_as(x)


LOOPS = [
    loop_models.WhereLoop,
    loop_models.OneHotMasks,
    loop_models.SkipWithMatrix,
    loop_models.SkipWithElse,
    loop_models.SkipOnMatrixAlone,
    loop_models.ActiveExpertsStacked,
    loop_models.ActiveExpertsTop1,
    loop_models.PerTokenLoop,
    loop_models.RepeatInterleaveLoop,
    loop_models.SortAndConcatenate,
    DiscardsEmptyOutput,
]


@pytest.mark.parametrize("create_model", LOOPS)
def test_gradient_is_none_where_eager_leaves_none(create_model):
    (model, original), x = create_pair(create_model), torch.randn(1, 2, H)
    run, fused, _ = fuse_without_inductor(model)
    for function in (run, original):
        function(x).square().sum().backward()
    assert fused
    assert_same_gradients(model, original)


def test_adamw_steps_match_eager(aot_only):
    model, original = create_pair()
    compiled = torch.compile(model, backend="moe", fullgraph=True, options=STRICT)
    optimizers = [
        torch.optim.AdamW(module.parameters(), 1e-2, eps=1e-3, weight_decay=1) for module in (model, original)
    ]
    for microbatches in torch.randn(4, 2, 1, 1, H):
        for run, optimizer in zip((compiled, original), optimizers, strict=True):
            optimizer.zero_grad()
            for x in microbatches:
                run(x).square().sum().backward()
            optimizer.step()
        assert count_missing_gradients(original)
        assert_same_gradients(model, original)
    assert_close(model.state_dict(), original.state_dict(), atol=1e-4, rtol=1e-4)


class CalledTwice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = loop_models.SkipByCounts()

    def forward(self, x):
        return self.layer(x) + checkpoint(self.layer, -x, use_reentrant=False)


class Checkpointed(CalledTwice):
    def forward(self, x):
        return checkpoint(self.layer, x, use_reentrant=False)


class Regularized(CalledTwice):
    """The penalty's gradient starts with -0.0."""

    def forward(self, x):
        slopes = torch.arange(H) * -1.0
        return self.layer(x) + sum((expert.down.bias * slopes).sum() for expert in self.layer.experts)


@pytest.mark.parametrize("create_model", [CalledTwice, Checkpointed, Regularized])
def test_other_uses_of_parameters_contribute_gradients(create_model, aot_only):
    (model, original), x = create_pair(create_model), torch.randn(1, 1, H)
    for run in (torch.compile(model, backend="moe", fullgraph=True, options=STRICT), original):
        run(x).sum().backward()
    assert count_missing_gradients(original)
    assert_same_gradients(model, original)


@pytest.mark.parametrize("kernels", ["torch", "cpu", "triton"])
@pytest.mark.parametrize("scale", [0.0, -0.0])
def test_used_expert_keeps_gradient_of_zero(kernels, scale):
    if kernels == "triton":
        pytest.importorskip("triton")
    device = "cuda" if kernels == "triton" and torch.cuda.is_available() else "cpu"
    (model, original), x = (
        create_pair(lambda: loop_models.SkipByCounts().to(device)),
        torch.randn(1, 1, H, device=device),
    )
    for run in (fuse_without_inductor(model, {"kernels": kernels})[0], original):
        (scale * run(x)).sum().backward()
    assert count_missing_gradients(model) == 4 * (E - 2)
    assert_same_gradients(model, original)


def test_gradients_match_eager_with_autocast_frozen_experts_and_hooks(aot_only):
    (model, original), x = create_pair(), torch.randn(1, 1, H)
    for module, run in ((model, torch.compile(model, backend="moe", options=STRICT)), (original, original)):
        module.experts[0].requires_grad_(False)
        for param in module.experts[1:].parameters():
            param.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
        with torch.autocast("cpu"):
            y = run(x)
        y.sum().backward()
    assert_same_gradients(model, original, tolerance=5e-2)


def test_capacity_follows_reference():
    (model, original), x = create_pair(), torch.randn(1, 1, H).repeat(1, 8, 1)
    options = {"capacity_factor": 1.0}
    for run in (fuse_without_inductor(model, options)[0], moe_compile.reference(original, options)):
        run(x).sum().backward()
    assert count_missing_gradients(model) == 4 * (E - 2)
    assert_same_gradients(model, original)
