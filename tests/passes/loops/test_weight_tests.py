"""Loops that select assignments or skip experts by the values of the routing weights."""

import torch
from loop_comparison import BaseLoop, E, assert_declined, compare_calls, create_tokens


class SelectsByFirstWeight(BaseLoop):
    def is_valid(self, topk_weights):
        return topk_weights[:, :1] > 0

    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        topk_weights = topk_weights - self.offset
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where((topk_ids == index) & self.is_valid(topk_weights))
            y.index_add_(0, token, expert(x[token]) * topk_weights[token, choice, None])
        return y


def test_selection_by_first_weight_is_declined():
    assert_declined(SelectsByFirstWeight(offset=0.0), "at some counts")


class SkipsPaddingByWeightSum(BaseLoop):
    def forward(self, x, gains):
        topk_weights, topk_ids = self.route_tokens(x)
        topk_weights = topk_weights * gains
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where((topk_ids == index) & (topk_weights.sum(1, keepdim=True) > 0))
            y.index_add_(0, token, expert(x[token]) * topk_weights[token, choice, None])
        return y


def test_selection_by_sum_of_token_weights_matches_eager():
    compare_calls(SkipsPaddingByWeightSum(), *((create_tokens(9), torch.tensor([1.0, gain])) for gain in (1, 0, -2)))


class MaskedSumTest(BaseLoop):
    def forward(self, x, mask):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where((topk_ids == index) & mask[:, None])
            weights = topk_weights[token, choice]
            if weights.sum() > 0:
                y.index_add_(0, token, expert(x[token]) * weights[:, None])
        return y


def test_sum_of_expert_weights_excludes_nan_padding():
    mask = torch.arange(9) < 6
    compare_calls(MaskedSumTest(), (create_tokens(9).masked_fill(~mask[:, None], torch.nan), mask))


class SumTestAfterCapacity(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.router(x).topk(2)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            token, choice = token[:16], choice[:16]
            weights = topk_weights[token, choice]
            if weights.sum() > 0:
                y.index_add_(0, token, expert(x[token]) * weights[:, None])
        return y


def test_sum_of_expert_weights_excludes_assignments_over_capacity():
    x = create_tokens(24, [0, 1])
    x[16:, :E] -= 20
    compare_calls(SumTestAfterCapacity(), x)
