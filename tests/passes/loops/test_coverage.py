"""Loops whose result or side effects differ only at some sizes or routings."""

import logging
import math

import pytest
import torch
import torch.nn.functional as F
from loop_comparison import (
    BaseLoop,
    E,
    H,
    assert_declined,
    compare_calls,
    create_tokens,
    lift_model,
)
from torch import nn

logger = logging.getLogger(__name__)


# Coverage of sizes and routings


class MinimumLoadFraction(BaseLoop):
    def select_tokens(self, topk_ids, index):
        token, choice = torch.where(topk_ids == index)
        if len(token) / len(topk_ids) < 0.01:
            return token[:0], choice[:0]
        return token, choice


def test_minimum_load_fraction_is_declined():
    assert_declined(MinimumLoadFraction(), "at some counts|no trace")


class PerExpertCapacityFraction(BaseLoop):
    def select_tokens(self, topk_ids, index):
        token, choice = torch.where(topk_ids == index)
        capacity = math.ceil(self.fractions[index] * len(topk_ids))
        return token[:capacity], choice[:capacity]


def test_capacity_fraction_of_last_expert_is_declined():
    assert_declined(PerExpertCapacityFraction(fractions=[1.0, 1.0, 1.0, 0.9]), "at some counts|no trace")


class BatchAndLengthCondition(BaseLoop):
    def forward(self, x):
        rows = x.view(-1, H)
        topk_weights, topk_ids = self.route_tokens(rows)
        y = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            outputs = expert(rows[token]) * topk_weights[token, choice, None]
            if all(size > 4 for size in x.shape[:2]):
                outputs = outputs * 0.5
            y[token] += outputs
        return y.view_as(x)


def test_conjunction_of_batch_size_and_length_is_declined():
    assert_declined(BatchAndLengthCondition(), "at some counts|no trace", torch.randn(2, 4, H))


class SplitWithKeyword(BaseLoop):
    def select_tokens(self, topk_ids, index):
        return [
            indices.split(split_size=30)[0] if len(indices) else indices for indices in torch.where(topk_ids == index)
        ]


def test_capacity_as_keyword_of_split_is_declined():
    assert_declined(SplitWithKeyword(), "at some counts")


class SymbolicMinimum(BaseLoop):
    def select_tokens(self, topk_ids, index):
        token, choice = torch.where(topk_ids == index)
        kept_count = torch.sym_min(len(token), 30)
        return token[:kept_count], choice[:kept_count]


def test_capacity_through_sym_min_is_declined():
    assert_declined(SymbolicMinimum(), "at some counts|no trace")


class RoundedCapacity(BaseLoop):
    def select_tokens(self, topk_ids, index):
        token, choice = torch.where(topk_ids == index)
        capacity = round(len(topk_ids), -2) or len(topk_ids)
        return token[:capacity], choice[:capacity]


def test_round_of_integer_size_is_declined():
    assert_declined(RoundedCapacity(), "no trace")


class Uint8Count(BaseLoop):
    def select_tokens(self, topk_ids, index):
        token, choice = torch.where(topk_ids == index)
        load = int((topk_ids == index).sum(dtype=torch.uint8))
        return token[:load], choice[:load]


def test_load_that_overflows_uint8_is_declined():
    assert_declined(Uint8Count(), "at some counts|no trace")


class MixtralWithCapacity(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        masks = F.one_hot(topk_ids, E).permute(2, 1, 0)
        for index, expert in enumerate(self.experts):
            choice, token = torch.where(masks[index])
            choice, token = choice[: self.capacity], token[: self.capacity]
            y.index_add_(0, token, expert(x[token]) * topk_weights[token, choice, None])
        return y


def test_column_major_capacity_is_fused():
    compare_calls(MixtralWithCapacity(capacity=16), create_tokens(60))


class CapacityBeforePadding(BaseLoop):
    def forward(self, x, mask):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            token, choice = token[: self.capacity], choice[: self.capacity]
            is_valid = mask[token]
            token, choice = token[is_valid], choice[is_valid]
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        return y


def test_capacity_applied_before_padding_mask_is_declined():
    assert_declined(CapacityBeforePadding(capacity=16), "at some counts", create_tokens(9), torch.arange(9) % 7 != 6)


class ContextLengthScale(BaseLoop):
    def forward(self, x, context):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]) * topk_weights[token, choice, None] * (len(x) / len(context))
        return y


def test_size_of_second_argument_is_guarded():
    compare_calls(ContextLengthScale(), (create_tokens(9), create_tokens(9)), (create_tokens(9), create_tokens(18)))


class ValidatesIds(BaseLoop):
    def forward(self, x, padding):
        topk_weights, topk_ids = self.route_tokens(x)
        topk_ids = topk_ids.masked_fill(padding[:, None], -1)
        y = torch.zeros_like(x)
        for index in topk_ids.unique().tolist():
            if index < 0:
                raise ValueError("ids must be nonnegative")
            token, choice = torch.where(topk_ids == index)
            y[token] += self.experts[index](x[token]) * topk_weights[token, choice, None]
        return y


def test_validation_error_in_loop_is_declined():
    assert_declined(ValidatesIds(), "raises ValueError", create_tokens(9), torch.zeros(9, dtype=torch.bool))


class SkipsOneExpertAtOneLength(BaseLoop):
    def select_tokens(self, topk_ids, index):
        token, choice = torch.where(topk_ids == index)
        return (token[:0], choice[:0]) if index == 3 and len(topk_ids) == self.token_count else (token, choice)


@pytest.mark.parametrize("token_count", [1, 37])
def test_condition_on_expert_and_token_count_is_declined(token_count):
    assert_declined(SkipsOneExpertAtOneLength(token_count=token_count), "weighted sum|at some counts")


# Side effects


def record_overflow(statistics, load):
    if load > 30:
        statistics["overflow_count"] += 1


class OverflowStatistics(BaseLoop):
    def forward(self, x):
        statistics = {"overflow_count": 0}
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            record_overflow(statistics, len(token))
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        return y, statistics


def test_conditional_write_to_local_dict_in_helper_is_declined():
    assert_declined(OverflowStatistics(), "`statistics`")


class ClampedLoadCounter(BaseLoop):
    def select_tokens(self, topk_ids, index):
        self.load[index] += (topk_ids == index).sum().clamp(max=30)
        return torch.where(topk_ids == index)


def test_clamped_increment_of_load_counter_is_declined():
    assert_declined(ClampedLoadCounter(load=nn.Buffer(torch.zeros(E, dtype=torch.long))), "outlives")


class LogsRandomSample(BaseLoop):
    def select_tokens(self, topk_ids, index):
        token, choice = torch.where(topk_ids == index)
        if len(token) > 30:
            logger.debug("expert %d is overloaded, sample: %s", index, token[torch.randperm(len(token))[:3]])
        return token, choice


def test_conditional_rng_consumption_is_declined():
    assert_declined(LogsRandomSample(), "random")


class SkipsUnusedExpertsInDecoding(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            if len(x) < 4 and len(token) == 0:
                continue
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        return y


def test_size_dependent_gradient_of_unused_expert_is_declined():
    assert_declined(SkipsUnusedExpertsInDecoding(), "gradient of None")


# Common idioms that must be fused


class ChunksEachExpert(BaseLoop):
    def run_expert(self, index, rows, topk_weights):
        outputs = [self.experts[index](chunk) for chunk in rows.split(16)]
        return torch.cat(outputs) * topk_weights[:, None]


class ChunksByRange(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            tokens, choices = torch.where(topk_ids == index)
            for start in range(0, len(tokens), 16):
                token, choice = tokens[start : start + 16], choices[start : start + 16]
                y.index_add_(0, token, expert(x[token]) * topk_weights[token, choice, None])
        return y


@pytest.mark.parametrize("layer_class", [ChunksEachExpert, ChunksByRange])
def test_chunked_loop_is_fused(layer_class):
    compare_calls(layer_class(), create_tokens(50))


class OptionalRepeat(BaseLoop):
    def route_tokens(self, x):
        topk_weights, topk_ids = self.router(x).softmax(-1).topk(2)
        return topk_weights, torch.where(topk_weights < self.threshold, topk_ids[:, :1], topk_ids)


class EarlyReturn(OptionalRepeat):
    def forward(self, x):
        if len(x) <= 4:
            return x * 2
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        return y


def test_repeated_ids_are_verified_behind_early_return():
    assert_declined(EarlyReturn(threshold=0.0), "at some counts")


class ComparesImageSides(BaseLoop):
    def forward(self, image):
        x = image.reshape(-1, H)
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            scale = 0.5 if image.shape[1] > image.shape[2] else 1.0
            y[token] += expert(x[token]) * topk_weights[token, choice, None] * scale
        return y.view(image.shape)


def test_comparison_of_height_and_width_is_declined():
    assert_declined(ComparesImageSides(), "at some counts", torch.randn(1, 3, 3, H))


class LooksUpScaleByLoad(BaseLoop):
    def run_expert(self, index, rows, topk_weights):
        scales = list(self.scales)
        return self.experts[index](rows) * topk_weights[:, None] * scales[min(len(rows), 63)]


def test_local_list_indexed_by_load_is_declined():
    assert_declined(LooksUpScaleByLoad(scales=[1.0] * 40 + [0.5] * 8 + [1.0] * 16), "no trace")


class CapacityFromStackedMinimum(BaseLoop):
    def select_tokens(self, topk_ids, index):
        token, choice = torch.where(topk_ids == index)
        load = (topk_ids == index).sum()
        count = torch.stack([load, torch.full_like(load, 64)]).min()
        return token[:count], choice[:count]


class BucketFromSearchsorted(BaseLoop):
    def run_expert(self, index, rows, topk_weights):
        bucket = torch.searchsorted(torch.full((1,), 64), torch.full((1,), len(rows)))
        return self.experts[index](rows) * topk_weights[:, None] / (1 + bucket)


class CapacityFromListSort(BaseLoop):
    def select_tokens(self, topk_ids, index):
        token, choice = torch.where(topk_ids == index)
        bounds = [len(token), 64]
        bounds.sort()
        return token[: bounds[0]], choice[: bounds[0]]


@pytest.mark.parametrize("layer_class", [CapacityFromStackedMinimum, BucketFromSearchsorted, CapacityFromListSort])
def test_constant_in_ordering_operation_is_threshold(layer_class):
    assert_declined(layer_class(), "at some counts")


class PairSlice(BaseLoop):
    def select_tokens(self, topk_ids, index):
        pairs = (topk_ids == index).nonzero()
        return pairs[: self.capacity, 0], pairs[: self.capacity, 1]


class NumpySlice(BaseLoop):
    def select_tokens(self, topk_ids, index):
        pairs = (topk_ids == index).nonzero().numpy()
        return pairs[: self.capacity, 0].tolist(), pairs[: self.capacity, 1].tolist()


class SliceAssignment(BaseLoop):
    def run_expert(self, index, rows, topk_weights):
        output = torch.zeros_like(rows)
        output[: self.capacity, :] = self.experts[index](rows[: self.capacity, :])
        return output * topk_weights[:, None]


@pytest.mark.parametrize("layer_class", [PairSlice, NumpySlice, SliceAssignment])
def test_bound_in_tuple_index_is_threshold(layer_class):
    assert_declined(layer_class(capacity=32), "at some counts")


class DropsUnderSizeBranch(BaseLoop):
    def forward(self, x, mask):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index in range(len(self.experts)):
            is_assigned = topk_ids == index
            if not self.skips_mask(len(x)):
                is_assigned = is_assigned & mask[:, None]
            token, choice = torch.where(is_assigned)
            if self.is_capped(len(token), len(x)):
                token, choice = token[: self.capacity], choice[: self.capacity]
            y[token] += self.run_expert(index, x[token], topk_weights[token, choice])
        return y


@pytest.mark.parametrize(
    ("skips_mask", "is_capped", "reason"),
    [
        (lambda count: False, lambda load, count: load > 3, None),
        (lambda count: False, lambda load, count: load * 5 > count, "capacity and another branch"),
        (lambda count: count % 17 == 0, lambda load, count: False, "at some counts|not a weighted sum"),
    ],
)
def test_size_branch_does_not_bypass_capacity_or_mask(skips_mask, is_capped, reason):
    model = DropsUnderSizeBranch(capacity=3, skips_mask=skips_mask, is_capped=is_capped)
    args = create_tokens(9), torch.ones(9, dtype=torch.bool)
    if reason is None:
        assert lift_model(model, *args).error is None
    else:
        assert_declined(model, reason, *args)
