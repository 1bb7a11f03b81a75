"""Loops whose inputs, settings or routing change after the first call."""

import math

import torch
import torch.nn.functional as F
from loop_comparison import (
    COMPILE_OPTIONS,
    BaseLoop,
    E,
    EagerComparison,
    H,
    I,
    assert_declined,
    compare_after_update,
    compare_calls,
    create_tokens,
)
from torch import nn

# Guards and the program slice


class LateBoundClosure(BaseLoop):
    def forward(self, x):
        def run_scaled(index, rows):
            return self.experts[index](rows) * scale

        scale = self.scale
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index in range(E):
            token, choice = torch.where(topk_ids == index)
            y[token] += run_scaled(index, x[token]) * topk_weights[token, choice, None]
        return y


def test_late_bound_closure_variable_matches_eager():
    compare_after_update(LateBoundClosure(scale=1.0), lambda model: setattr(model, "scale", 2.0))


def add_residual_(y, residual):
    if residual is not None:
        y.add_(residual)


class OptionalResidual(BaseLoop):
    def forward(self, x, residual=None):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        add_residual_(y, residual)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        return y


def test_optional_residual_added_in_helper_matches_eager():
    compare_calls(OptionalResidual(), create_tokens(9), (create_tokens(9), create_tokens(9)))


class AssignsSettingBeforeLoop(BaseLoop):
    def forward(self, x, scale):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        masks = F.one_hot(topk_ids, E).permute(2, 0, 1)
        self.scale = scale
        for index in range(E):
            token, choice = torch.where(masks[index])
            y[token] += self.run_expert(index, x[token], topk_weights[token, choice]) * self.scale
        return y


def test_setting_assigned_between_removed_statements_is_declined():
    assert_declined(AssignsSettingBeforeLoop(scale=1), "`scale`", create_tokens(9), 1)


class AblatesExperts(BaseLoop):
    def run_expert(self, index, rows, topk_weights):
        return super().run_expert(index, rows, topk_weights) * (0.0 if index in self.disabled else 1.0)


class AblationModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = AblatesExperts(disabled=set())

    def forward(self, x, ablated_index=None):
        if ablated_index is not None:
            self.layer.disabled.add(ablated_index)
        y = self.layer(x)
        self.layer.disabled.clear()
        return y


def test_set_mutated_by_traced_caller_matches_eager():
    compare_calls(AblationModel(), create_tokens(9), (create_tokens(9), 1))


class ScaleConfig:
    def __init__(self):
        self.scale = 1


class ConfiguredExpert(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.up, self.down = config, nn.Linear(H, I), nn.Linear(I, H)

    def forward(self, rows):
        return self.down(self.up(rows).tanh()) * self.config.scale


def create_configured_layer(config):
    return BaseLoop(experts=nn.ModuleList(ConfiguredExpert(config) for _ in range(E)))


class SharedConfigModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = ScaleConfig()
        self.layer = create_configured_layer(self.config)

    def forward(self, x, scale):
        self.config.scale = scale
        return self.layer(x)


def test_expert_config_mutated_by_traced_caller_matches_eager():
    compare_calls(SharedConfigModel(), (create_tokens(9), 1), (create_tokens(9), 2))


class ScaleArgument(BaseLoop):
    def forward(self, x, scale):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]) * topk_weights[token, choice, None] * scale
        return y


def test_float_argument_replaced_by_learnable_tensor_matches_eager():
    compare_calls(ScaleArgument(), (create_tokens(9), 1.0), (create_tokens(9), torch.tensor(1.0)))


class MultipliesByMask(BaseLoop):
    def forward(self, x, mask):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]) * topk_weights[token, choice, None] * mask[token, None]
        return y


def test_bool_mask_replaced_by_float_mask_matches_eager():
    compare_calls(MultipliesByMask(), (create_tokens(9), torch.arange(9) < 7), (create_tokens(9), torch.rand(9)))


class AccumulatesInResidualDtype(BaseLoop):
    def forward(self, x, residual):
        topk_weights, topk_ids = self.route_tokens(x)
        y = residual
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y = y.index_add(0, token, (expert(x[token]) * topk_weights[token, choice, None]).to(y.dtype))
        return y


def test_residual_dtype_change_matches_eager():
    x, residual = create_tokens(9).bfloat16(), create_tokens(9)
    compare_calls(AccumulatesInResidualDtype().bfloat16(), (x, residual.bfloat16()), (x, residual), tolerance=0.1)


class BatchedMask(BaseLoop):
    def forward(self, x, mask):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            batch_index, position, choice = torch.where((topk_ids == index) & mask[..., None])
            y[batch_index, position] += (
                expert(x[batch_index, position]) * topk_weights[batch_index, position, choice, None]
            )
        return y


def test_mask_broadcast_over_batch_matches_eager():
    x, mask = torch.randn(2, 7, H), (torch.arange(7) < 6).repeat(2, 1)
    compare_calls(BatchedMask(), (x, mask), (x, mask[:1]))


class ZeroSkipConnection(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        skip_scale = self.skip_scale * topk_weights.mean()
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            rows = x[token]
            y[token] += (expert(rows) + skip_scale * rows) * topk_weights[token, choice, None]
        return y


def test_initially_zero_coefficient_is_guarded():
    compare_after_update(ZeroSkipConnection(skip_scale=0.0), lambda model: setattr(model, "skip_scale", 0.5))


# Gradients of the routing weights, and conditions on them


class DetachesInPlace(BaseLoop):
    def run_expert(self, index, rows, topk_weights):
        topk_weights.detach_()
        return super().run_expert(index, rows, topk_weights)


def test_in_place_detach_of_weights_is_declined():
    assert_declined(DetachesInPlace(), "detach")


class SkipsAllZeroWeights(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        topk_weights = topk_weights * self.choice_scale
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            expert_weights = topk_weights[token, choice]
            if expert_weights.any():
                y[token] += expert(x[token]) * expert_weights[:, None]
        return y


def test_gradient_of_zero_weight_under_any_matches_eager():
    compare_calls(SkipsAllZeroWeights(choice_scale=nn.Parameter(torch.tensor([1.0, 0.0]))), create_tokens(20))


class SkipsByWeightSum(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        topk_weights = topk_weights * self.gain
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            expert_weights = topk_weights[token, choice]
            if expert_weights.sum() > 0:
                y[token] += expert(x[token]) * expert_weights[:, None]
        return y


def test_weight_sign_change_under_sum_test_matches_eager():
    comparison, x = EagerComparison(SkipsByWeightSum(gain=2)), create_tokens(9)
    comparison.assert_same(x)
    comparison.update_models(lambda model: setattr(model, "gain", -2))
    torch.testing.assert_close(comparison.compiled(x), comparison.eager_model(x))
    assert len(comparison.fused) == 2


def test_nan_weight_under_sum_test_matches_eager():
    x = create_tokens(9)
    x[0] = math.nan
    compare_calls(SkipsByWeightSum(gain=2), x)


# Assumptions about the router


class VirtualExperts(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids % E == index)
            y.index_add_(0, token, expert(x[token]) * topk_weights[token, choice, None])
        return y


def test_router_replaced_by_wider_router_matches_eager():
    compare_after_update(VirtualExperts(), lambda model: setattr(model, "router", nn.Linear(H, 2 * E)))


class RouterWithGraphBreak(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        topk_ids = topk_ids[:, :1].repeat(1, 2) if self.is_greedy else topk_ids
        torch._dynamo.graph_break()
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        return y


def test_router_change_across_graph_break_matches_eager():
    comparison = EagerComparison(RouterWithGraphBreak(is_greedy=False))
    comparison.assert_same(create_tokens(9))
    comparison.update_models(lambda model: setattr(model, "is_greedy", True))
    comparison.assert_same(create_tokens(9))


def test_distinct_ids_are_proved_in_inference_mode():
    comparison, x = EagerComparison(BaseLoop()), create_tokens(9)
    with torch.inference_mode():
        torch.testing.assert_close(comparison.compiled(x), comparison.eager_model(x))
    assert comparison.fused


class GreedyForLongInputs(BaseLoop):
    def route_tokens(self, x):
        topk_weights, topk_ids = super().route_tokens(x)
        return topk_weights, topk_ids[:, :1].repeat(1, 2) if len(x) > 32 else topk_ids


def test_baseline_trace_of_compiled_function_matches_eager(no_inductor):
    model = GreedyForLongInputs()
    comparison = EagerComparison(model)
    comparison.compiled = torch.compile(lambda x: model(x), backend="moe", options=COMPILE_OPTIONS)
    comparison.assert_same(create_tokens(40))
