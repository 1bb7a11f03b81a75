"""A lifted layer matches eager when the aliasing or the binding of its variables differs from that in the traces."""

import torch
import torch.nn.functional as F
from loop_comparison import BaseLoop, E, EagerComparison, H, compare_after_update, create_tokens
from torch import nn

from moe_compile.passes.loops.method_patching import get_lifted_methods


def create_setter(name, value):
    return lambda model: setattr(model, name, value)


def assert_fused(comparison, *args):
    comparison.fused.clear()
    comparison.assert_same(*args)
    assert comparison.fused, comparison.declined


def assert_fused_after_update(model, update, x=None):
    comparison, x = EagerComparison(model), create_tokens(9) if x is None else x
    assert_fused(comparison, x)
    comparison.update_models(update)
    assert_fused(comparison, x)


class InputTransform(BaseLoop):
    def forward(self, x):
        hidden = self.transform(x)
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += (expert(hidden[token]) * topk_weights[token, choice, None]).to(x.dtype)
        return y


def test_input_dropout_enabled_after_evaluation_is_fused():
    assert_fused_after_update(InputTransform(transform=nn.Dropout(0.5)).eval(), lambda model: model.train())


class OptionalNorm(InputTransform):
    def transform(self, x):
        return F.layer_norm(x, (H,)) if self.has_norm else x


def test_layers_with_and_without_norm_are_both_fused():
    comparison = EagerComparison(nn.Sequential(OptionalNorm(has_norm=False), OptionalNorm(has_norm=True)))
    comparison.assert_same(create_tokens(9))
    assert comparison.fused == ["0", "1"]


class OptionalDetach(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        gates = topk_weights.detach() if self.freezes_router else topk_weights
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]).to(topk_weights.dtype) * gates[token, choice, None]
        return y


def test_optional_detach_of_routing_weights_is_fused():
    assert_fused_after_update(OptionalDetach(freezes_router=False), create_setter("freezes_router", True))


class WeightsInAttribute(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        self.gates = topk_weights / topk_weights.sum(-1, keepdim=True) if self.normalizes else topk_weights
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]) * self.gates[token, choice, None]
        return y


def test_routing_weights_read_through_attribute_match_eager():
    compare_after_update(WeightsInAttribute(normalizes=False), create_setter("normalizes", True))


class ResidualAccumulator(BaseLoop):
    def forward(self, x):
        x = F.layer_norm(x, (H,)) + 0.5
        y = self.dropout(x)
        topk_weights, topk_ids = self.route_tokens(x.clone())
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        return y


def test_accumulator_that_aliases_tokens_in_evaluation_matches_eager():
    compare_after_update(ResidualAccumulator(dropout=nn.Dropout(0.1)), lambda model: model.eval())


class RecordsOutput(BaseLoop):
    def forward(self, x):
        y = self.shared(x)
        if self.records:
            self.features = y.detach()
        topk_weights, topk_ids = self.route_tokens(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y += torch.zeros_like(x).index_add(0, token, expert(x[token]) * topk_weights[token, choice, None])
        return y


def test_augmented_assignment_updates_stored_alias():
    model = RecordsOutput(shared=nn.Linear(H, H), records=False)
    model.register_buffer("features", torch.zeros(9, H))
    assert_fused_after_update(model, create_setter("records", True))


class RecordsIds(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        if self.records:
            self.served_ids = topk_ids
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            topk_ids[token[4:], choice[4:]] = -1
            token, choice = token[:4], choice[:4]
            y = y.index_add(0, token, expert(x[token]) * topk_weights.clone()[token, choice, None])
        return y


def test_write_to_optionally_stored_ids_matches_eager():
    model = RecordsIds(records=False)
    model.register_buffer("served_ids", torch.zeros(9, 2, dtype=torch.long))
    comparison = EagerComparison(model)
    with torch.no_grad():
        comparison.assert_same(create_tokens(9))
        comparison.update_models(create_setter("records", True))
        comparison.assert_same(create_tokens(9))


class OptionalMask(BaseLoop):
    def forward(self, x, mask=None):
        if mask is not None:
            keep = mask.bool()
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            selected = topk_ids == index
            if mask is not None:
                selected = selected & keep[:, None]
            token, choice = torch.where(selected)
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        return y


def test_variable_that_is_unbound_without_mask_is_fused():
    comparison = EagerComparison(OptionalMask())
    mask = (torch.arange(9) < 7).long()
    assert_fused(comparison, create_tokens(9), mask)
    assert_fused(comparison, create_tokens(9))
    lifted_methods = get_lifted_methods(comparison.model, "forward")
    assert_fused(comparison, create_tokens(9), mask)
    assert get_lifted_methods(comparison.model, "forward") == lifted_methods


class LastTokensOnly(BaseLoop):
    def forward(self, x, last_count=None):
        if last_count is not None:
            x = x[-last_count:]
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y = y.index_add(0, token, expert(x[token]) * topk_weights[token, choice, None])
        return y


def test_output_shape_follows_optional_slice():
    comparison = EagerComparison(LastTokensOnly())
    assert_fused(comparison, create_tokens(9))
    assert_fused(comparison, create_tokens(9), 4)


class OptionalTranspose(BaseLoop):
    def forward(self, x):
        if not self.batch_first:
            x = x.transpose(0, 1).contiguous()
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            row, column, choice = torch.where(topk_ids == index)
            y = y.index_put(
                (row, column), expert(x[row, column]) * topk_weights[row, column, choice, None], accumulate=True
            )
        return y


def test_output_shape_follows_optional_transpose():
    assert_fused_after_update(
        OptionalTranspose(batch_first=True), create_setter("batch_first", False), torch.randn(3, 5, H)
    )


class MatrixGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(H, E)

    def __call__(self, x):
        return super().__call__(F.normalize(x, dim=-1))

    def forward(self, x):
        scores = self.linear(x).softmax(-1)
        topk_weights, topk_ids = scores.topk(2)
        return torch.zeros_like(scores).scatter(1, topk_ids, topk_weights)


class MatrixLoop(BaseLoop):
    def forward(self, x):
        gates = self.gate(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token = torch.where(gates[:, index] > 0)[0]
            y[token] += expert(x[token]) * gates[token, index, None]
        return y


def test_gate_that_overrides_call_is_not_inlined():
    EagerComparison(MatrixLoop(gate=MatrixGate())).assert_same(create_tokens(9))


class DeferredStatistic(BaseLoop):
    def forward(self, x):
        max_load = 0
        self.get_max_load = lambda: max_load
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            max_load = max(max_load, len(token))
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        return y


def test_stored_closure_reads_final_value_of_loop_variable():
    comparison = EagerComparison(DeferredStatistic())
    comparison.assert_same(create_tokens(9, [0, 1]))
    assert comparison.model.get_max_load() == 9
