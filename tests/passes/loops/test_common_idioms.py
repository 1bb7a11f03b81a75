"""Idioms of public loop layers are fused, and a fallback reports its cause."""

import pytest
import torch
from loop_comparison import BaseLoop, E, EagerComparison, H, compare_calls, create_tokens

import moe_compile


class LogsEntropy(BaseLoop):
    """`item` breaks the graph between the top-k and a loop that requires distinct ids."""

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        topk_weights, topk_ids = scores.topk(2)
        if self.repeats_ids:
            topk_ids = topk_ids // 2
        self.entropy = -(scores * scores.log()).sum(-1).mean().item()
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        return y


def test_graph_break_after_top_k_is_fused_only_for_distinct_ids():
    comparison = EagerComparison(LogsEntropy(repeats_ids=False))
    comparison.assert_same(create_tokens(9))
    assert comparison.fused, comparison.declined
    assert comparison.model.entropy == pytest.approx(comparison.eager_model.entropy)
    comparison.update_models(lambda model: setattr(model, "repeats_ids", True))
    comparison.assert_same(create_tokens(9, [0, 1]))


class BreaksGraphInRouter(BaseLoop):
    def route_tokens(self, x):
        topk_weights, topk_ids = super().route_tokens(x)
        torch._dynamo.graph_break()
        return topk_weights, topk_ids


def test_failed_proof_of_distinct_ids_is_reported():
    report = moe_compile.explain(BreaksGraphInRouter(), (create_tokens(9),))
    assert ["index_add_" in layer.reason for layer in report.declined] == [True]


class DenseMask(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            mask = topk_ids == index
            if mask.any():
                y += expert(x) * (topk_weights * mask).sum(-1, keepdim=True)
        return y


def test_transposed_input_with_augmented_assignment_is_fused():
    compare_calls(DenseMask(), torch.randn(5, 2, H).transpose(0, 1))


class CastsToLoopDtype(BaseLoop):
    """Like DeepSeek V2, it ends in a cast that reads a variable of the loop, and is a no-op in float32."""

    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        return self.run_inference(x, topk_ids, topk_weights)

    @torch.no_grad()
    def run_inference(self, x, topk_ids, topk_weights):
        loads = topk_ids.new_zeros((topk_ids.shape[0], E)).scatter_(1, topk_ids, 1).sum(dim=0).cpu().numpy()
        order = topk_ids.view(-1).argsort()
        sorted_tokens, outputs, start = x[order // topk_ids.shape[1]], [], 0
        for index, load in enumerate(loads):
            if load == 0:
                continue
            outputs.append(self.experts[index](sorted_tokens[start : start + load]))
            start += load
        results = torch.cat(outputs, dim=0) if len(outputs) else sorted_tokens.new_empty(0)
        unsorted = torch.empty_like(results)
        unsorted[order] = results
        terms = unsorted.view(*topk_ids.shape, -1).type(topk_weights.dtype).mul_(topk_weights.unsqueeze(-1))
        return terms.sum(1).type(unsorted.dtype)


def test_final_cast_to_dtype_of_loop_variable_is_fused():
    compare_calls(CastsToLoopDtype().eval(), create_tokens(9))
