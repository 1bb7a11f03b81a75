"""Loops with a branch, a bound, a write or a gradient that only rare sizes or routings reveal."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from loop_comparison import BaseLoop, E, assert_declined, compare_calls, create_tokens
from torch import nn

# Properties of the routing and the experts


class TopOneMask(BaseLoop):
    def forward(self, x):
        scores = self.router(x).softmax(-1)
        weights = scores.max(-1).values
        mask = scores == weights[:, None] if self.allows_ties else F.one_hot(scores.argmax(-1), E).bool()
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token = torch.where(mask[:, index])[0]
            y[token] += expert(x[token]) * weights[token, None]
        return y


def test_mask_with_ties_is_declined():
    assert_declined(TopOneMask(allows_ties=True), "one_hot")


def test_boolean_one_hot_mask_is_fused():
    compare_calls(TopOneMask(allows_ties=False), create_tokens(9))


class SkipsBeforeMask(BaseLoop):
    def forward(self, x, mask):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index in topk_ids.unique().tolist():
            token, choice = torch.where((topk_ids == index) & mask[:, None])
            y[token] += self.run_expert(index, x[token], topk_weights[token, choice])
        return y


def test_zero_gradient_of_expert_with_only_padding_is_declined():
    assert_declined(SkipsBeforeMask(), "gradient of None", create_tokens(9), torch.arange(9) < 7)


class UsesOneWeightOfUnusedExpert(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            if len(token) == 0:
                y += 0 * expert[0].weight.sum()
                continue
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        return y


def test_zero_gradient_for_part_of_unused_expert_is_declined():
    assert_declined(UsesOneWeightOfUnusedExpert(), "gradient of None")


class DisabledOffset(BaseLoop):
    def run_expert(self, index, rows, topk_weights):
        return super().run_expert(index, rows, topk_weights) + self.coefficient * self.offset


def test_zero_gradient_of_scalar_parameter_is_declined():
    assert_declined(DisabledOffset(coefficient=0.0, offset=nn.Parameter(torch.ones(()))), "gradient to `offset`")


# Outcomes that the standard traces lack


class IteratorCapacity(BaseLoop):
    def select_tokens(self, topk_ids, index):
        pairs = list(itertools.islice((topk_ids == index).nonzero().tolist(), 16 + int(0.75 * len(topk_ids))))
        return torch.tensor(pairs, dtype=torch.long).view(-1, 2).T


def test_variable_bound_of_islice_is_declined():
    assert_declined(IteratorCapacity(), "at some counts|no trace")


class ConditionalScale(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            outputs = expert(x[token]) * topk_weights[token, choice, None]
            y[token] += outputs * 2 if self.condition(topk_ids, len(token)) else outputs
        return y


def has_equal_loads(topk_ids, load):
    loads = torch.bincount(topk_ids.flatten(), minlength=E).tolist()
    return max(loads) == min(loads)


def has_load_in_narrow_range(topk_ids, load):
    is_above, is_below = load > 30, load < 33
    return is_above and is_below


CONDITIONS = {
    "equal loads": has_equal_loads,
    "subset": lambda topk_ids, load: set(topk_ids.flatten().tolist()) <= {0, 3},
    "two bounds of one load": has_load_in_narrow_range,
    "load and token count": lambda topk_ids, load: (load == 5) & (len(topk_ids) > 40),
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_rare_condition_is_declined(name):
    assert_declined(ConditionalScale(condition=CONDITIONS[name]), "at some counts|no trace|weighted sum")


class EmptyBatchCounter(BaseLoop):
    def forward(self, x, mask):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if not mask.any():
                self.empty_count.add_(1)
            token, choice = torch.where((topk_ids == index) & mask[:, None])
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        return y


def test_write_for_empty_mask_is_declined():
    model = EmptyBatchCounter(empty_count=nn.Buffer(torch.zeros(())))
    assert_declined(model, "outlives", create_tokens(9), torch.ones(9, dtype=torch.bool))


class OverflowHistogram(BaseLoop):
    def select_tokens(self, topk_ids, index):
        token, choice = torch.where(topk_ids == index)
        self.overflow_counts.index_add_(0, choice[64:], torch.ones_like(choice[64:]))
        return token, choice


def test_write_that_is_empty_in_all_traces_is_declined():
    assert_declined(OverflowHistogram(overflow_counts=nn.Buffer(torch.zeros(2, dtype=torch.long))), "outlives")


class CapacityFactor(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        capacity = math.ceil(len(x) * 2 / E * 1.95)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            token, choice = token[:capacity], choice[:capacity]
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        return y


def test_capacity_just_below_token_count_is_fused():
    compare_calls(CapacityFactor(), create_tokens(9), create_tokens(90, [0, 1]))


class TwoSizeBranches(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            rows = x if len(token) == len(x) else x[token]
            outputs = torch.cat([expert(chunk) for chunk in rows.split(16)]) if len(token) > 16 else expert(rows)
            y[token] += outputs * topk_weights[token, choice, None]
        return y


def test_size_branches_with_equal_results_are_fused():
    compare_calls(TwoSizeBranches(), create_tokens(50))
