"""Loops in a helper method, whose tensor arguments the caller may choose differently in a later call."""

import torch
from loop_comparison import (
    BaseLoop,
    E,
    H,
    I,
    assert_declined,
    assert_guard_fails,
    compare_calls,
    create_tokens,
    lift_model,
)
from torch import nn


class WeightArguments(BaseLoop):
    def __init__(self, **attributes):
        super().__init__(**attributes)
        del self.experts
        self.up, self.down = nn.Parameter(torch.randn(E, H, I)), nn.Parameter(torch.randn(E, I, H))

    def run_experts(self, x, topk_ids, topk_weights, up, down):
        y = torch.zeros_like(x)
        for index in range(E):
            token, choice = torch.where(topk_ids == index)
            y.index_add_(0, token, (x[token] @ up[index]).tanh() @ down[index] * topk_weights[token, choice, None])
        return y


class FrozenWeightArgument(WeightArguments):
    def forward(self, x):
        up = self.up.detach() if self.is_frozen else self.up
        topk_weights, topk_ids = self.route_tokens(x)
        return self.run_experts(x, topk_ids, topk_weights, up, self.down)


def test_choice_of_weight_argument_is_guarded():
    assert_guard_fails(FrozenWeightArgument(is_frozen=False), lambda model: setattr(model, "is_frozen", True))


class ResidualArgument(BaseLoop):
    def run_experts(self, hidden, residual, topk_ids, topk_weights):
        y = residual
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y = y.index_add(0, token, expert(hidden[token]) * topk_weights[token, choice, None])
        return y

    def forward(self, x, residual=None):
        residual = x if residual is None else residual
        topk_weights, topk_ids = self.route_tokens(x)
        return self.run_experts(x, residual, topk_ids, topk_weights)


def test_residual_argument_that_defaults_to_tokens_matches_eager():
    compare_calls(ResidualArgument(), create_tokens(9), (create_tokens(9), create_tokens(9)))


class ZeroScalarArgument(BaseLoop):
    def run_experts(self, x, topk_ids, topk_weights, offset):
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y.index_add_(0, token, (expert(x[token]) + offset) * topk_weights[token, choice, None])
        return y

    def forward(self, x):
        offset = x.new_full((), self.offset)
        topk_weights, topk_ids = self.route_tokens(x)
        return self.run_experts(x, topk_ids, topk_weights, offset)


def test_scalar_tensor_argument_that_is_zero_is_guarded():
    assert_guard_fails(ZeroScalarArgument(offset=0.0), lambda model: setattr(model, "offset", 0.5))


class CounterArgument(BaseLoop):
    def __init__(self):
        super().__init__(is_text=True)
        self.register_buffer("text_load", torch.zeros(E))
        self.register_buffer("image_load", torch.zeros(E))

    def run_experts(self, x, topk_ids, topk_weights, load):
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            load[index] += len(token)
            y.index_add_(0, token, expert(x[token]) * topk_weights[token, choice, None])
        return y

    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        return self.run_experts(x, topk_ids, topk_weights, self.text_load if self.is_text else self.image_load)


def test_choice_of_counter_argument_is_guarded():
    assert_guard_fails(CounterArgument(), lambda model: setattr(model, "is_text", False))


class ComparesArgumentIdentity(BaseLoop):
    def forward(self, x, context):
        topk_weights, topk_ids = self.route_tokens(context)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            scale = 1.0 if context is x else 0.5
            y[token] += expert(x[token]) * topk_weights[token, choice, None] * scale
        return y


def test_identity_comparison_of_tensors_is_declined():
    x = create_tokens(9)
    assert_declined(ComparesArgumentIdentity(), "by identity", x, x)


class ZeroTimesInput(BaseLoop):
    def forward(self, x):
        y = x * 0
        tokens, y = x.view(-1, H), y.view(-1, H)
        topk_weights, topk_ids = self.route_tokens(tokens)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y.index_add_(0, token, expert(tokens[token]) * topk_weights[token, choice, None])
        return y.view_as(x)


def test_argument_that_is_multiplied_by_zero_is_lifted():
    assert lift_model(ZeroTimesInput(), torch.randn(2, 5, H)).lifted_method is not None
