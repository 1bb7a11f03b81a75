"""Loops that reach state indirectly, or whose operators a calling context changes."""

import enum
import types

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
    create_tokens,
    lift_model,
)
from torch import nn


class CounterInDict(BaseLoop):
    def __init__(self):
        super().__init__()
        self.register_buffer("load", torch.zeros(E))
        self.statistics = {"load": self.load}

    def select_tokens(self, topk_ids, index):
        token, choice = torch.where(topk_ids == index)
        self.statistics["load"][index] += len(token)
        return token, choice


def test_counter_replaced_in_dict_is_guarded():
    assert_guard_fails(CounterInDict(), lambda model: model.statistics.update(load=torch.zeros(E)))


class UnpacksParameters(BaseLoop):
    def __init__(self):
        super().__init__()
        for expert in self.experts:
            expert[2].bias = None

    def run_expert(self, index, rows, topk_weights):
        up, activation, down = self.experts[index]
        return F.linear(activation(up(rows)), *down.parameters()) * topk_weights[:, None]


def test_parameter_added_to_iterated_module_is_guarded():
    assert_guard_fails(
        UnpacksParameters(), lambda model: setattr(model.experts[1][2], "bias", nn.Parameter(torch.ones(H)))
    )


class CastsToRouterDtype(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.router(x.to(self.router.weight.dtype)).float().softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            result = expert(x[token]) * topk_weights[token, choice, None]
            y = y.to(self.router.weight.dtype).index_add(0, token, result.to(self.router.weight.dtype))
        return y


def test_dtype_of_parameter_outside_experts_is_guarded():
    assert_guard_fails(CastsToRouterDtype(), lambda model: model.router.double())


class Phase(enum.Enum):
    WARMUP = 0


class EnumAttributeScale(BaseLoop):
    def run_expert(self, index, rows, topk_weights):
        return self.experts[index](rows) * topk_weights[:, None] * self.phase.settings["scale"]


def test_attribute_of_enum_member_is_guarded():
    Phase.WARMUP.settings = {"scale": 1.0}
    assert_guard_fails(EnumAttributeScale(phase=Phase.WARMUP), lambda model: model.phase.settings.update(scale=2.0))


class ScaledLoop(BaseLoop):
    def run_expert(self, index, rows, topk_weights):
        return self.experts[index](rows) * topk_weights[:, None] * self.scale


class DelegatesToSettings(ScaledLoop):
    def __getattr__(self, name):
        return self.settings.scale if name == "scale" else super().__getattr__(name)

    def set_scale(self, scale):
        self.settings.scale = scale


class ScalingParent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, scale):
        self.layer.set_scale(scale)
        return self.layer(x)


def test_traced_write_behind_getattr_matches_eager():
    comparison = EagerComparison(ScalingParent(DelegatesToSettings(settings=types.SimpleNamespace(scale=1.0))))
    comparison.assert_same(create_tokens(9), 1.0)
    assert comparison.fused
    comparison.assert_same(create_tokens(9), 2.0)


class WritesIdsThroughData(BaseLoop):
    def route_tokens(self, x):
        topk_weights, topk_ids = self.router(x).softmax(-1).topk(2)
        if self.forces_expert:
            topk_ids.data[:, 1] = 0
        return topk_weights.detach(), topk_ids

    def forward(self, x):
        with torch.no_grad():
            topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        return y


def test_ids_written_through_data_attribute_match_eager():
    compare_after_update(WritesIdsThroughData(forces_expert=False), lambda model: setattr(model, "forces_expert", True))


class AdvancesIterator(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        numbers = iter(range(E + 1))
        for expert in self.experts:
            token, choice = torch.where(topk_ids == next(numbers))
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        if self.reports_count:
            return y, next(numbers)
        return y


def test_iterator_that_loop_advances_is_declined_if_read_later():
    assert_declined(AdvancesIterator(reports_count=False), "`numbers`")


class ReadsLocals(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y[token] += expert(x[token]) * topk_weights[token, choice, None]
        if self.is_verbose:
            return y, locals().get("index", -1)
        return y


def test_method_that_calls_locals_is_declined():
    assert_declined(ReadsLocals(is_verbose=False), "any of its variables")


class ClampsLinearInputs(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear and args[1].shape[0] != E:
            args = (args[0].clamp(-0.5, 0.5), *args[1:])
        return func(*args, **(kwargs or {}))


class ClampedInputTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            args = (args[0].clamp(-0.5, 0.5), *args[1:])
        return super().__torch_function__(func, types, args, kwargs or {})


def test_function_mode_and_tensor_subclass_match_eager():
    comparison, x = EagerComparison(BaseLoop()), create_tokens(9)
    comparison.assert_same(x)
    assert comparison.fused
    with torch.no_grad():
        actual, expected = (
            run(x.as_subclass(ClampedInputTensor)) for run in (comparison.compiled, comparison.eager_model)
        )
        torch.testing.assert_close(actual.as_subclass(torch.Tensor), expected.as_subclass(torch.Tensor))
    with ClampsLinearInputs():
        comparison.assert_same(x)


class SetsGradModeInLoop(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            with torch.set_grad_enabled(self.training):
                y = y.index_add(0, token, expert(x[token]) * topk_weights[token, choice, None])
        return y


def test_loop_that_enables_gradients_requires_its_grad_mode():
    model = SetsGradModeInLoop()
    guards = lift_model(model).lifted_method.guards
    with torch.no_grad():
        assert not guards.check(model)


class LegacyConstructor(BaseLoop):
    def run_expert(self, index, rows, topk_weights):
        return self.experts[index](rows) * topk_weights[:, None] * torch.Tensor([self.scale])


def test_buffer_read_by_legacy_constructor_is_declined():
    assert_declined(LegacyConstructor(scale=nn.Buffer(torch.tensor(1.0))), "`Tensor`")


class AssignedCounter(BaseLoop):
    def __init__(self):
        super().__init__()
        self.register_buffer("load", torch.zeros(E, dtype=torch.long))

    def run_expert(self, index, rows, topk_weights):
        self.load[index] = len(rows)
        return super().run_expert(index, rows, topk_weights)


def test_shape_of_counter_is_guarded():
    assert_guard_fails(AssignedCounter(), lambda model: setattr(model, "load", torch.full((E + 1,), 7)))


class TokensInAttribute(BaseLoop):
    def run_experts(self, x, topk_ids, topk_weights):
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            y.index_add_(0, token, expert(self.hidden[token]) * topk_weights[token, choice, None])
        return y

    def forward(self, x):
        self.hidden = self.dropout(x)
        topk_weights, topk_ids = self.route_tokens(x)
        return self.run_experts(x, topk_ids, topk_weights)


def test_tokens_passed_through_attribute_are_guarded():
    assert_guard_fails(TokensInAttribute(dropout=nn.Dropout(0.5)).eval(), lambda model: model.train())


class OptionalExpertScales(BaseLoop):
    def run_expert(self, index, rows, topk_weights):
        output = super().run_expert(index, rows, topk_weights)
        return output if self.scales[index] is None else output * self.scales[index]


def test_none_in_parameter_list_is_guarded():
    model = OptionalExpertScales(scales=nn.ParameterList([None] * E))
    assert_guard_fails(model, lambda model: model.scales.__setitem__(1, nn.Parameter(torch.ones(H))))


class ExplicitBaseDropout(nn.Dropout):
    def forward(self, x):
        return nn.Dropout.forward(self, x)


def test_settings_of_unbound_library_forward_are_guarded():
    model = BaseLoop()
    for expert in model.experts:
        expert.insert(2, ExplicitBaseDropout(0.5))
    assert_guard_fails(model.eval(), lambda model: model.train())


class ReadsEnvironment(BaseLoop):
    def run_expert(self, index, rows, topk_weights):
        from os import environ

        output = super().run_expert(index, rows, topk_weights)
        return output * 0.5 if environ.get("HALVE_EXPERTS") else output


def test_library_state_from_local_import_is_declined():
    assert_declined(ReadsEnvironment(), "imports `environ`")


class CapacityInBuffer(BaseLoop):
    def __init__(self):
        super().__init__()
        self.register_buffer("first_token", torch.tensor([0]))

    def select_tokens(self, topk_ids, index):
        token, choice = torch.where(topk_ids == index)
        return token.tensor_split(self.first_token)[1], choice.tensor_split(self.first_token)[1]


def test_buffer_read_by_tensor_split_is_declined():
    assert_declined(CapacityInBuffer(), "other tensors")


class BiasDecayBeforeSum(BaseLoop):
    def forward(self, x):
        topk_weights, topk_ids = self.route_tokens(x)
        outputs = x.new_zeros(len(x), 2, H)
        for index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == index)
            outputs[token, choice] = expert(x[token])
        with torch.no_grad():
            for module in self.experts:
                module[2].bias.mul_(0.5)
        return (outputs * topk_weights[..., None]).sum(1)


def test_weight_update_ahead_of_weighted_sum_is_declined():
    assert_declined(BiasDecayBeforeSum(), "changes during a call")
