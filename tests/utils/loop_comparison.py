"""A base class for loop layers, and helpers that compare outputs, gradients and state with eager mode."""

import copy
import re

import torch
from assertions import fuse_without_inductor
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from moe_compile.passes.loops.api import lift_layers
from moe_compile.passes.loops.layer_discovery import LayerFinder

E, H, I = 4, 8, 12
COMPILE_OPTIONS = {"kernels": "torch"}  # the generated CPU kernels would need a Numba compile


def create_tokens(token_count, topk_ids=None):
    """Return x [token_count, H]. `BaseLoop` routes it to `topk_ids` ([2] or [token_count, 2]), if provided."""
    x = torch.randn(token_count, H)
    if topk_ids is not None:
        x[:, :E] *= 0.1
        index = torch.as_tensor(topk_ids).expand(token_count, 2)
        x.scatter_(1, index, torch.tensor([3.0, 2.0]).expand(token_count, 2))
    return x


def collect_results(function, model, args):
    """Return the outputs, gradients, buffers and RNG state of one call."""

    def copy_input(value):
        return value.clone().requires_grad_(value.is_floating_point()) if isinstance(value, torch.Tensor) else value

    args = tree_map(copy_input, args)
    model.zero_grad()
    torch.manual_seed(1)
    outputs = tree_leaves(function(*args))
    results = {f"output {index}": value for index, value in enumerate(outputs)}
    results["RNG state"] = torch.get_rng_state()
    if outputs[0].requires_grad:
        outputs[0].backward(torch.randn(outputs[0].shape).to(outputs[0]))
    leaves = {f"argument {index}": value for index, value in enumerate(args) if isinstance(value, torch.Tensor)}
    for name, leaf in (leaves | dict(model.named_parameters())).items():
        results[f"gradient of {name}"] = leaf.grad
    return results | {f"buffer {name}": buffer.clone() for name, buffer in model.named_buffers()}


class EagerComparison:
    """Runs a compiled model and an uncompiled deep copy of it on the same sequence of calls."""

    def __init__(self, model, tolerance=1e-4):
        self.model, self.eager_model = model, copy.deepcopy(model)
        self.compiled, self.fused, self.declined = fuse_without_inductor(model, COMPILE_OPTIONS)
        self.tolerance, self.call_count = tolerance, 0

    def update_models(self, update):
        for model in (self.model, self.eager_model):
            torch.manual_seed(2)
            update(model)

    def assert_same(self, *args):
        self.call_count += 1
        expected = collect_results(self.eager_model, self.eager_model, args)
        actual = collect_results(self.compiled, self.model, args)
        for name, value in expected.items():
            prefix = f"call {self.call_count}, {name}"
            if isinstance(value, torch.Tensor) and isinstance(actual[name], torch.Tensor):
                torch.testing.assert_close(
                    actual[name], value, rtol=self.tolerance, atol=self.tolerance, equal_nan=True,
                    msg=lambda message, prefix=prefix: f"{prefix}: {' '.join(message.split())}",
                )  # fmt: skip
            else:
                assert type(actual[name]) is type(value) and actual[name] == value, f"{prefix}: expected {value!r:.60}"


def compare_calls(model, *calls, **options):
    """Compare `model` with eager on `calls`, each x or a tuple of arguments. The first call must be fused."""
    comparison = EagerComparison(model, **options)
    for args in calls:
        comparison.assert_same(*(args if isinstance(args, tuple) else (args,)))
        assert comparison.fused, comparison.declined


def lift_model(model, *args):
    """Lift the only layer of `model` without Dynamo. `args` defaults to one x."""
    layers = LayerFinder(model, only_loops=True).discover_layers((args or (create_tokens(9),), {}))
    (outcome,) = lift_layers(layers, grad=True)
    return outcome


def assert_declined(model, reason_pattern, *args):
    outcome = lift_model(model, *args)
    assert outcome.lifted_method is None
    assert re.search(reason_pattern, outcome.error.reason), outcome.error.reason


def assert_guard_fails(model, update):
    """Assert that `model` is lifted, and that its guards reject it after `update(model)`."""
    outcome = lift_model(model)
    assert outcome.lifted_method is not None, outcome.error.reason
    update(model)
    assert not outcome.lifted_method.guards.check(model)


def compare_after_update(model, update):
    comparison = EagerComparison(model)
    comparison.assert_same(create_tokens(9))
    assert comparison.fused, comparison.declined
    comparison.update_models(update)
    comparison.assert_same(create_tokens(9))


class BaseLoop(nn.Module):
    def __init__(self, num_experts=E, **attributes):
        super().__init__()
        self.router = nn.Linear(H, num_experts, bias=False)
        nn.init.eye_(self.router.weight)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(H, I), nn.Tanh(), nn.Linear(I, H)) for _ in range(num_experts)
        )
        for name, value in attributes.items():
            setattr(self, name, value)

    def route_tokens(self, x):
        return self.router(x).softmax(-1).topk(2)

    def select_tokens(self, topk_ids, index):
        return torch.where(topk_ids == index)

    def run_expert(self, index, rows, topk_weights):
        return self.experts[index](rows) * topk_weights[:, None]

    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index in range(len(self.experts)):
            token, choice = self.select_tokens(topk_ids, index)
            y[token] += self.run_expert(index, x[token], topk_weights[token, choice])
        return y
