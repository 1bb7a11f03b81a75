"""The rewritten method keeps the precision, names, evaluation order and strides of the original."""

import torch
import torch.nn.functional as F
from loop_comparison import BaseLoop, EagerComparison, H, assert_declined, compare_calls, create_tokens
from torch import nn

from moe_compile.passes.loops.codegen import MethodRewriter

temperature = 1.0


# Intermediate precision


def assert_large_outputs_match(model):
    """Each expert returns 40,000, so the float16 sum of two overflows."""
    for expert in model.experts:
        nn.init.constant_(expert[2].bias, 40_000)
    model, x = model.half(), create_tokens(9, [0, 1]).half()
    comparison = EagerComparison(model)
    torch.testing.assert_close(comparison.compiled(x), model(x), rtol=0.01, atol=0)
    assert comparison.fused


class SigmoidRouter(BaseLoop):
    def route_tokens(self, x):
        return self.router(x).sigmoid().topk(2)


class ScalesEachExpert(SigmoidRouter):
    def run_expert(self, index, rows, topk_weights):
        return super().run_expert(index, rows, topk_weights) * 0.25


def test_constant_scale_before_fp16_sum_matches_eager():
    assert_large_outputs_match(ScalesEachExpert())


class AccumulatesInFloat32(SigmoidRouter):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x, dtype=torch.float32)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]).float() * topk_weights[token, choice, None].float()
        return y


def test_fp32_accumulator_with_fp16_experts_matches_eager():
    assert_large_outputs_match(AccumulatesInFloat32())


# The source transformation


class PrivateAttribute(BaseLoop):
    __loss = 0.0

    def get_loss(self):
        return self.__loss

    def forward(self, x, compute_loss=False):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        if compute_loss:
            self.__loss = topk_weights.square().mean()
        return y, self.get_loss()


def test_private_name_in_untaken_branch_matches_eager():
    compare_calls(PrivateAttribute(), create_tokens(9), (create_tokens(9), True))


class InlinedRouter(BaseLoop):
    def compute_gates(self, x):
        router_scores = (self.router(x) / temperature).softmax(-1)
        topk_weights, topk_ids = router_scores.topk(2)
        return torch.zeros_like(router_scores).scatter(1, topk_ids, topk_weights)

    def forward(self, x, temperature=1.0):
        gates = self.compute_gates(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            mask = gates[:, index] > 0
            y[mask] += expert(x[mask]) * gates[mask, index, None]
        return y / temperature


def test_inlined_global_captured_by_local_matches_eager():
    compare_calls(InlinedRouter(), create_tokens(9), (create_tokens(9), 2.0))


class ReturnsStepRange(BaseLoop):
    def advance_step(self):
        self.step += 1
        return self.step

    def forward(self, x, return_steps=False):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        if return_steps:
            return y, self.step, self.advance_step()
        return y


def test_evaluation_order_in_untaken_branch_matches_eager():
    compare_calls(ReturnsStepRange(step=0), create_tokens(9), (create_tokens(9), True))


class ReadsBeforeItWrites(BaseLoop):
    def advance_level(self):
        self.level += 1
        return self.level

    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        return y * (self.level / self.advance_level())


def test_evaluation_order_after_loop_matches_eager():
    compare_calls(ReadsBeforeItWrites(level=1.0), create_tokens(9))


class OutOfPlaceLoop(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            batch_index, position, choice = torch.where(topk_ids == index)
            outputs = expert(x[batch_index, position]) * topk_weights[batch_index, position, choice, None]
            y = y.index_put((batch_index, position), outputs, accumulate=True)
        return y


class SequenceFirstModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = OutOfPlaceLoop()

    def forward(self, x):
        return self.layer(x.transpose(0, 1)).transpose(0, 1).view(-1, H)


def test_output_strides_for_transposed_input_matches_eager():
    EagerComparison(SequenceFirstModel()).assert_same(torch.randn(5, 2, H))


def run_layer_with_local_import(layer, x):
    import torch.nn.functional as F

    topk_weights, topk_ids = F.softmax(layer.router(x), -1).topk(2)
    y = torch.zeros_like(x)
    for index, expert in enumerate(layer.experts):
        token, choice = torch.where(topk_ids == index)
        y.index_add_(0, token, expert(x[token]) * topk_weights[token, choice, None])
    return y


class CallsHelperWithImport(BaseLoop):
    def forward(self, x):
        if self.normalizes:
            x = F.normalize(x)
        return run_layer_with_local_import(self, x)


def run_routed_experts(layer, x):
    topk_weights, topk_ids = layer.route_tokens(x)
    y = torch.zeros_like(x)
    for index, expert in enumerate(layer.experts):
        token, choice = torch.where(topk_ids == index)
        y.index_add_(0, token, expert(x[token]) * topk_weights[token, choice, None])
    return y


def run_first_expert(layer, x):
    return layer.experts[0](x)


def test_local_import_in_inlined_helper_does_not_shadow_global():
    compare_calls(CallsHelperWithImport(normalizes=True), create_tokens(9))


class ImplementationArgument(BaseLoop):
    def forward(self, x, run_routed_experts=run_routed_experts):
        return run_routed_experts(self, x)


def test_callee_that_is_argument_is_not_inlined():
    comparison = EagerComparison(ImplementationArgument())
    comparison.assert_same(create_tokens(9))
    comparison.assert_same(create_tokens(9), run_first_expert)


class SequenceFirst(BaseLoop):
    def forward(self, x):
        x = x.transpose(0, 1)
        topk_weights, topk_ids = self.route_tokens(x)
        y = x
        for index, expert in enumerate(self.experts):
            row, column, choice = torch.where(topk_ids == index)
            output = expert(x[row, column]) * topk_weights[row, column, choice, None]
            y = y.index_put((row, column), output, accumulate=True)
        return y.transpose(0, 1).view(-1, H)


def test_output_keeps_its_memory_order():
    compare_calls(SequenceFirst(), torch.randn(3, 5, H))


def test_rewritten_method_with_another_result_is_declined(monkeypatch):
    monkeypatch.setattr(MethodRewriter, "build_method", lambda *_: lambda self, x: x)
    assert_declined(type("Unlifted", (BaseLoop,), {})(), "does more than compute")
