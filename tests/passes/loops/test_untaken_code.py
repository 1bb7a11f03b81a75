"""Methods with a branch that no trace takes, which a later call does."""

import itertools

import torch
import torch.nn.functional as F
from loop_comparison import (
    BaseLoop,
    E,
    EagerComparison,
    H,
    assert_declined,
    assert_guard_fails,
    compare_after_update,
    compare_calls,
    create_tokens,
)


class OptionalMaskBranch(BaseLoop):
    def forward(self, x, mask=None):
        topk_weights, topk_ids = self.route_tokens(x)
        outputs = x.new_zeros(len(x), 2, H)
        if mask is None:
            for index, expert in enumerate(self.experts):
                token, choice = torch.where(topk_ids == index)
                outputs[token, choice] = expert(x[token])
        else:
            for index, expert in enumerate(self.experts):
                token, choice = torch.where((topk_ids == index) & mask[:, None])
                outputs[token, choice] = expert(x[token])
        return (outputs * topk_weights[..., None]).sum(1)


def test_other_branch_ahead_of_weighted_sum_matches_eager():
    comparison = EagerComparison(OptionalMaskBranch())
    comparison.assert_same(create_tokens(9))
    assert comparison.fused
    comparison.assert_same(create_tokens(9), torch.arange(9) < 6)


class CompileBranchAfterMask(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        mask = F.one_hot(topk_ids, E).permute(2, 1, 0)
        if torch.compiler.is_compiling():
            gates = (mask * topk_weights.T).sum(1).T
            y = (torch.stack([expert(x) for expert in self.experts], 1) * gates[..., None]).sum(1)
        else:
            y = torch.zeros_like(x)
            for index, expert in enumerate(self.experts):
                choice, token = torch.where(mask[index])
                y.index_add_(0, token, expert(x[token]) * topk_weights[token, choice, None])
        return y


def test_is_compiling_branch_can_read_variables_of_loop():
    compare_calls(CompileBranchAfterMask(), create_tokens(9))


class SumOutsideAutocastBlock(BaseLoop):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            topk_weights, topk_ids = self.route_tokens(x)
            outputs = x.new_zeros(len(x), 2, H)
            for index, expert in enumerate(self.experts):
                token, choice = torch.where(topk_ids == index)
                outputs[token, choice] = expert(x[token])
        return torch.bmm(topk_weights[:, None], outputs).squeeze(1)


def test_weighted_sum_outside_autocast_block_matches_eager():
    comparison = EagerComparison(SumOutsideAutocastBlock(), tolerance=3e-2)
    comparison.assert_same(create_tokens(9))
    assert comparison.fused
    with torch.autocast("cpu", torch.bfloat16):
        comparison.assert_same(create_tokens(9, [0, 1]))


class PopsSharedExpert(BaseLoop):
    def forward(self, x):
        experts = list(self.experts)
        shared_expert = experts.pop() if self.has_shared_expert else None
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(experts):
            token, choice = torch.where(topk_ids == index)
            y.index_add_(0, token, expert(x[token]) * topk_weights[token, choice, None])
        return y if shared_expert is None else y + shared_expert(x)


def test_untaken_mutation_of_list_that_loop_reads_is_guarded():
    model = PopsSharedExpert(has_shared_expert=False)
    assert_guard_fails(model, lambda model: setattr(model, "has_shared_expert", True))


class AccumulatorsInOneTensor(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        accumulators = x.new_zeros(2, len(x), H)
        y, unweighted_sum = accumulators[0], accumulators[1]
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            output = expert(x[token])
            accumulators[0].index_add_(0, token, output * topk_weights[token, choice, None])
            accumulators[1].index_add_(0, token, output)
        return (y + 0, unweighted_sum + 0) if self.returns_features else y + 0


def test_second_accumulator_in_storage_of_output_matches_eager():
    compare_after_update(
        AccumulatorsInOneTensor(returns_features=False), lambda model: setattr(model, "returns_features", True)
    )


class LimitInVariable(BaseLoop):
    def forward(self, x):
        is_large = len(x) > self.max_loop_tokens
        if is_large:
            return x
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            kept = torch.tensor(list(itertools.islice(iter(range(len(token))), 20)), dtype=torch.long)
            token, choice = token[kept], choice[kept]
            y.index_add_(0, token, expert(x[token]) * topk_weights[token, choice, None])
        return y


def test_inputs_longer_than_those_that_reached_loop_match_eager():
    comparison = EagerComparison(LimitInVariable(max_loop_tokens=16))
    comparison.assert_same(create_tokens(16))
    assert comparison.fused
    comparison.update_models(lambda model: setattr(model, "max_loop_tokens", 100))
    comparison.assert_same(create_tokens(60))


class CompileProperty(BaseLoop):
    @property
    def uses_dense_path(self):
        return torch.compiler.is_compiling()

    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        mask = F.one_hot(topk_ids, E).permute(2, 1, 0)
        if self.uses_dense_path:
            y = (
                torch.stack([expert(x) for expert in self.experts], 1) * (mask * topk_weights.T).sum(1).T[..., None]
            ).sum(1)
        else:
            y = torch.zeros_like(x)
            for index, expert in enumerate(self.experts):
                choice, token = torch.where(mask[index])
                y.index_add_(0, token, expert(x[token]) * topk_weights[token, choice, None])
        return y


def test_branch_on_property_can_read_variables_of_loop():
    compare_calls(CompileProperty(), create_tokens(9))


class CapacityByMode(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            if self.training:
                token, choice = token[: self.train_capacity], choice[: self.train_capacity]
            else:
                token, choice = token[: self.eval_capacity], choice[: self.eval_capacity]
            y.index_add_(0, token, expert(x[token]) * topk_weights[token, choice, None])
        return y


def test_capacity_of_other_mode_is_not_used():
    model = CapacityByMode(train_capacity=6, eval_capacity=6).eval()
    compare_after_update(model, lambda model: setattr(model, "train_capacity", 2))


class SizeDependentAccumulatorDtype(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x, dtype=torch.float64 if len(x) > 16 else x.dtype)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y = y.index_add(0, token, (expert(x[token]) * topk_weights[token, choice, None]).to(y.dtype))
        return y


def test_output_dtype_that_depends_on_token_count_is_declined():
    assert_declined(SizeDependentAccumulatorDtype(), "dtype", create_tokens(20))
