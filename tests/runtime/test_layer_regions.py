"""Layers stay fused when the code around them is not compiled, and a layer that does not is reported."""

import copy
import itertools
import pickle
import types
import warnings

import graph_models
import loop_models
import pytest
import torch
from capacity_models import CAPPED, ResidualModel, assert_near, make_padded_mask, make_skewed_input
from graph_models import E, Gather, H, I
from hf_models import FAMILIES, create_input_ids, create_tiny_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import moe_compile
from moe_compile import MoECompileError
from moe_compile.nn import MoE
from moe_compile.runtime.layer_candidates import find_candidate_layers

pytestmark = [pytest.mark.usefixtures("cached_matches"), pytest.mark.filterwarnings("error:moe-compile")]

LAYERS_ONLY = {"compile_scope": "moe_layers"}


def find_layer_classes(module):
    base = (graph_models.Routed, loop_models.SortInRouter)
    classes = (item for item in vars(module).values() if isinstance(item, type) and issubclass(item, base))
    return [item for item in classes if item.__module__ == module.__name__ and item.forward is not nn.Module.forward]


@pytest.mark.parametrize("layer_class", find_layer_classes(graph_models) + find_layer_classes(loop_models))
def test_each_idiom_is_a_candidate(layer_class):
    model = nn.Sequential(nn.Linear(H, H), ResidualModel(layer_class()), graph_models.MLP())
    assert find_candidate_layers(model) == [model[1].moe]


@pytest.mark.parametrize("family", FAMILIES)
def test_candidates_of_model_family_are_its_layers(family):
    model = create_tiny_model(family)
    assert find_candidate_layers(model) == [module for module in model.modules() if hasattr(module, "experts")]


@pytest.mark.parametrize("layer_class", [Gather, loop_models.WhereLoop])
@torch.no_grad()
def test_identical_layers_share_one_graph_for_all_lengths(layer_class, no_inductor, kernel_calls):
    model = nn.Sequential(layer_class(), nn.LayerNorm(H), layer_class())
    compiled = torch.compile(model, backend="moe", options=LAYERS_ONLY)
    for shape in [(3, 3), (2, 9), (5, H)]:
        assert_near(compiled(x := torch.randn(*shape, H)), model(x))
    assert len(no_inductor) == 1 and "layer_norm" not in no_inductor[0].code
    assert kernel_calls["forward"] == 6


@pytest.mark.parametrize("is_root", [False, True])
@torch.no_grad()
def test_capacity_and_padding_apply_after_recompile_limit(is_root, no_inductor):
    model = ResidualModel()
    compiled = torch.compile(model.moe if is_root else model, backend="moe", dynamic=False, options=CAPPED)
    with torch._dynamo.config.patch(recompile_limit=1):
        for length in (10, 11, 12, 10):
            x, mask = make_skewed_input(3, length), None if is_root else make_padded_mask(3, length)
            actual = x + compiled(x) if is_root else compiled(x, mask)
            assert_near(actual, model.compute_reference(x, mask, **CAPPED))
            assert torch._dynamo.config.recompile_limit == 1
    assert len(no_inductor) == 2


@torch.no_grad()
def test_earlier_graph_stays_in_use_after_recompile_limit():
    model, x, graph_calls = ResidualModel(), make_skewed_input(), []
    compiled = torch.compile(model, backend="moe", dynamic=False, options={"strict": True})
    with torch._dynamo.config.patch(recompile_limit=1), pytest.MonkeyPatch.context() as patch:
        compile_graph = lambda module, *_: lambda *inputs: graph_calls.append(module) or module(*inputs)  # noqa: E731
        patch.setattr("moe_compile.torch_compat.compile_with_inductor", compile_graph)
        compiled(x)
        assert "forward" not in vars(model.moe)
        compiled(make_skewed_input(2, 7)), compiled(x)
    assert graph_calls[0] is graph_calls[2] is not graph_calls[1]


@torch.no_grad()
def test_layers_stay_fused_when_another_model_has_reached_the_limit(no_inductor, kernel_calls):
    layers = [torch.compile(Gather(), backend="moe", dynamic=False) for _ in range(2)]
    models = [torch.compile(ResidualModel(), backend="moe", dynamic=False) for _ in range(2)]
    with torch._dynamo.config.patch(recompile_limit=1):
        for length, run in itertools.product((5, 6, 7), layers + models):
            run(make_skewed_input(2, length))
    assert kernel_calls["forward"] == 12


@pytest.mark.parametrize("scope", ["model", "moe_layers"])
@torch.no_grad()
def test_generate_stays_fused_under_strict(scope, no_inductor, kernel_calls):
    model = create_tiny_model("qwen3_moe", num_hidden_layers=1)
    eager = copy.deepcopy(model)
    model.compile(backend="moe", options={"compile_scope": scope, "strict": True})
    with torch._dynamo.config.patch(recompile_limit=1):
        for batch, length, cache in [(2, 5, "dynamic"), (3, 9, "static"), (2, 4, None)]:
            inputs = {"input_ids": create_input_ids(batch, length), "attention_mask": make_padded_mask(batch, length)}
            settings = {"cache_implementation": cache, "max_new_tokens": 3, "min_new_tokens": 3}
            kernel_calls.clear()
            assert torch.equal(model.generate(**inputs, **settings), eager.generate(**inputs, **settings))
            assert kernel_calls["forward"] == 3


class Checkpointed(ResidualModel):
    def __init__(self, layer, use_reentrant):
        super().__init__(layer)
        self.use_reentrant = use_reentrant

    def run_block(self, x):
        torch._dynamo.graph_break()
        return x + self.moe(x)

    def forward(self, x, attention_mask=None):
        return checkpoint(self.run_block, x, use_reentrant=self.use_reentrant)


@pytest.mark.parametrize("scope", ["model", "moe_layers"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_each_recomputation_gets_the_padding_of_its_call(scope, use_reentrant, aot_only, kernel_calls):
    model = Checkpointed(Gather(), use_reentrant)
    compiled = torch.compile(model, backend="moe", options={"compile_scope": scope, **CAPPED})
    batches = [(make_skewed_input(3, 10), make_padded_mask(3, 10)), (make_skewed_input(2, 7), make_padded_mask(2, 7))]
    uncompiled_input = make_skewed_input().requires_grad_()

    def compute_gradients(run):
        model.zero_grad()
        outputs = [run(x.requires_grad_(), mask) for x, mask in batches] + [model(uncompiled_input)]
        sum(y.square().sum() for y in outputs).backward()
        return [parameter.grad for parameter in model.parameters()]

    expected = compute_gradients(lambda x, mask: model.compute_reference(x, mask, **CAPPED))
    torch.testing.assert_close(compute_gradients(compiled), expected, atol=1e-3, rtol=1e-3)
    assert kernel_calls == {"forward": 4, "backward": 2}


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_built_in_layer_trains_its_loss_and_counts_once(use_reentrant, aot_only):
    model = Checkpointed(MoE(H, I, 16, 2, router="deepseek_v3", balance_loss=0.5), use_reentrant)
    eager, x = copy.deepcopy(model), make_skewed_input().requires_grad_()
    for run, layer in ((torch.compile(model, backend="moe", options=LAYERS_ONLY), model.moe), (eager, eager.moe)):
        (run(x).square().sum() + layer.aux_loss).backward()
    assert_near(model.moe.router.weight.grad, eager.moe.router.weight.grad)
    assert torch.equal(model.moe.router.pending_load, eager.moe.router.pending_load)


@torch.no_grad()
def test_layer_added_later_is_compiled_under_layer_scope(no_inductor, kernel_calls):
    model, x = nn.Sequential(Gather()), make_skewed_input()
    model.compile(backend="moe", options=LAYERS_ONLY)
    model(x)
    model.insert(0, Gather())
    model(x)
    assert kernel_calls["forward"] == 3


@torch.no_grad()
def test_model_is_uncompiled_outside_compiled_calls(no_inductor, kernel_calls):
    model, x = ResidualModel(), make_skewed_input()
    expected = model(x)
    torch.compile(model, backend="moe", options=LAYERS_ONLY | CAPPED)(x)
    kernel_calls.clear()
    exported = torch.export.export(model.moe, (x,), strict=True).module()
    for run in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), lambda x: x + exported(x)):
        assert_near(run(x), expected)
    assert not kernel_calls


class Switchable(ResidualModel):
    is_disabled = False

    def forward(self, x):
        return self.run_disabled(x) if self.is_disabled else self.moe(x)

    @torch.compiler.disable
    def run_disabled(self, x):
        return self.moe(x)


@pytest.mark.parametrize("scope", ["model", "moe_layers"])
@torch.no_grad()
def test_layer_that_stops_being_fused_is_reported_once(scope, no_inductor):
    model, x = nn.Sequential(Switchable(), Switchable()), make_skewed_input()
    default, strict = (
        torch.compile(model, backend="moe", options={"compile_scope": scope, "strict": value})
        for value in (False, True)
    )
    default(x)
    model[0].is_disabled = model[1].is_disabled = True
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert_near(default(x), model(x))
    (message,) = [str(item.message) for item in caught if "moe-compile" in str(item.message)]
    assert "Gather is not fused" in message and "graph_models.py" in message and "torch.compiler.disable" in message
    with pytest.raises(MoECompileError, match=r"0\.moe .*torch\.compiler\.disable"):
        strict(x)


@torch.no_grad()
def test_recompile_limit_of_layer_is_reported(no_inductor, monkeypatch):
    monkeypatch.setattr("moe_compile.runtime.frame_policy._MIN_LAYER_RECOMPILE_LIMIT", 1)
    compiled = torch.compile(ResidualModel(), backend="moe", options=LAYERS_ONLY)
    with torch._dynamo.config.patch(recompile_limit=1):
        compiled(make_skewed_input())
        with pytest.warns(UserWarning, match="moe-compile: Gather is not fused.*recompile limit"):
            compiled(make_skewed_input(1, 1))


def apply_layer(x, router, up, down):
    weights, ids = (x @ router).softmax(-1).topk(2)
    hidden = torch.einsum("th,tkhi->tki", x, up[ids]).relu()
    return torch.einsum("tki,tkih,tk->th", hidden, down[ids], weights)


@torch.no_grad()
def test_recompile_limit_of_function_is_reported(no_inductor):
    weights = torch.randn(H, E), torch.randn(E, H, I), torch.randn(E, I, H)
    strict = torch.compile(apply_layer, backend="moe", dynamic=False, options={"strict": True})
    default = torch.compile(apply_layer, backend="moe", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        strict(torch.randn(5, H), *weights), default(torch.randn(5, H), *weights)
        with pytest.raises(MoECompileError, match="recompile limit"):
            strict(torch.randn(7, H), *weights), strict(torch.randn(9, H), *weights)
        with pytest.warns(UserWarning, match="moe-compile.*recompile limit"):
            default(torch.randn(7, H), *weights), default(torch.randn(9, H), *weights)


def test_invalid_scope_names_the_choices():
    with pytest.raises(ValueError, match="nearest is 'moe_layers'"):
        moe_compile.explain(Gather(), (make_skewed_input(),), options={"compile_scope": "layers"})


@torch.no_grad()
def test_hook_on_one_of_identical_layers_runs(no_inductor, kernel_calls):
    model, x = nn.Sequential(Gather(), Gather()), make_skewed_input()
    compiled = torch.compile(model, backend="moe", options=LAYERS_ONLY)
    compiled(x)
    model[1].router.register_forward_hook(lambda module, args, logits: -logits)
    assert_near(compiled(x), model(x))
    assert kernel_calls["forward"] == 4


@torch.no_grad()
def test_router_logits_need_no_graph_for_each_layer(no_inductor, kernel_calls):
    model, input_ids = create_tiny_model("mixtral", num_hidden_layers=3), create_input_ids()
    compiled = torch.compile(model, backend="moe", options=LAYERS_ONLY)
    compiled(input_ids)
    actual, expected = (run(input_ids, output_router_logits=True).router_logits for run in (compiled, model))
    assert_near(actual, expected)
    assert len(actual) == 3 and len(no_inductor) == 2 and kernel_calls["forward"] == 6


class Reordered(ResidualModel):
    def __init__(self, reorder):
        super().__init__()
        self.reorder = reorder

    def forward(self, x, attention_mask=None):
        return self.moe(self.reorder(x))


@pytest.mark.parametrize(
    ("reorder", "options", "message"),
    [
        (lambda x: x.transpose(0, 1).contiguous(), {}, "transposed"),
        (lambda x: x.flip(1) + 1, {}, "reordered"),
        (lambda x: torch.cat([x[:, :1], x], 1).view(-1, H), {"scope": "sequence"}, "sequences are unknown"),
    ],
)
@torch.no_grad()
def test_tokens_that_eager_code_reorders_raise(reorder, options, message, no_inductor):
    compiled = torch.compile(Reordered(reorder), backend="moe", options=LAYERS_ONLY | CAPPED | options)
    for _ in range(2):
        with pytest.raises(MoECompileError, match=message):
            compiled(make_skewed_input(4, 4), make_padded_mask(4, 4))


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
@torch.inference_mode()
def test_capacity_and_padding_are_equal_under_both_scopes(family, no_inductor):
    model, inputs = create_tiny_model(family), (create_input_ids(4, 4), make_padded_mask(4, 4))
    compiled = torch.compile(model, backend="moe", options=LAYERS_ONLY | CAPPED)
    expected = moe_compile.reference(model, CAPPED)(*inputs).logits
    for _ in range(2):
        assert_near(compiled(*inputs).logits, expected)


@torch.no_grad()
def test_layer_inlined_by_another_backend_raises_with_capacity(no_inductor):
    model = nn.Sequential(ResidualModel(), ResidualModel())
    model[1].compile(backend="eager")
    with pytest.raises(MoECompileError, match=r"declined: 1\.moe"):
        torch.compile(model, backend="moe", options=LAYERS_ONLY | CAPPED)(make_skewed_input())


class CustomCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(grad)
        return None, ctx.x.grad


def compute_router_gradient(model, y):
    model.zero_grad()
    y.square().sum().backward()
    return model.moe.router.weight.grad


def test_custom_checkpoint_recomputes_with_capacity_and_original_mask(aot_only):
    model, x, mask = ResidualModel(), make_skewed_input().requires_grad_(), make_padded_mask()
    expected = compute_router_gradient(model, model.compute_reference(x, mask, **CAPPED))
    y = torch.compile(lambda x, attention_mask: CustomCheckpoint.apply(model, x), backend="moe", options=CAPPED)(
        x, mask
    )
    mask.fill_(1)
    torch.testing.assert_close(compute_router_gradient(model, y), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_around_compiled_call_leaves_uncompiled_call_uncapped(use_reentrant, no_inductor):
    model, x = ResidualModel(), make_skewed_input().requires_grad_()
    expected = compute_router_gradient(model, model.compute_reference(x, **CAPPED) * model(x))
    compiled = torch.compile(model, backend="moe", options=LAYERS_ONLY | CAPPED)
    y = checkpoint(lambda x: compiled(x) * model(x), x, use_reentrant=use_reentrant)
    torch.testing.assert_close(compute_router_gradient(model, y), expected, atol=1e-2, rtol=1e-3)


def test_unfused_recomputation_raises_with_capacity(no_inductor):
    compiled = torch.compile(Checkpointed(Gather(), True), backend="moe", options=LAYERS_ONLY | CAPPED)
    y = compiled(make_skewed_input().requires_grad_())
    with torch.compiler.set_stance("force_eager"), pytest.raises(MoECompileError, match="force_eager"):
        y.sum().backward()


@torch.no_grad()
def test_forward_that_is_replaced_on_the_instance(no_inductor, kernel_calls):
    model, x = nn.Sequential(Gather(), Gather()), make_skewed_input()
    model[1].forward = types.MethodType(lambda self, x: Gather.forward(self, x), model[1])
    compiled = torch.compile(model, backend="moe", options=LAYERS_ONLY)
    with pytest.warns(UserWarning, match="moe-compile: Gather is not fused.*replaced on the instance"):
        compiled(x)
    entry = model[0].forward
    model[0].forward = lambda x: 2 * entry(x)
    assert_near(compiled(x), model(x))
    assert kernel_calls["forward"] == 2


@torch.no_grad()
def test_function_that_is_a_layer_is_compiled_under_layer_scope(no_inductor, kernel_calls):
    layer, norm, x = Gather(), nn.LayerNorm(H), torch.randn(5, H)
    weights = torch.randn(H, E), torch.randn(E, H, I), torch.randn(E, I, H)
    torch.compile(lambda x: apply_layer(norm(x), *weights), backend="moe", options=LAYERS_ONLY)(x)
    layer.forward = torch.compile(layer.forward, backend="moe", options=LAYERS_ONLY)
    layer(x)
    assert kernel_calls["forward"] == 2


def test_transform_and_dispatch_mode_are_the_reported_reasons(no_inductor):
    model, x = ResidualModel(), make_skewed_input()
    compute_gradient = torch.func.grad(lambda x: model(x).sum())
    compiled = torch.compile(model, backend="moe", options=LAYERS_ONLY)
    with pytest.warns(UserWarning, match="moe-compile.*torch.func"):
        assert_near(torch.func.grad(lambda x: compiled(x).sum())(x), compute_gradient(x))
    with FlopCounterMode(display=False), pytest.warns(UserWarning, match="moe-compile.*dispatch mode"):
        compiled(x)


@pytest.mark.parametrize("scope", ["model", "moe_layers"])
@torch.no_grad()
def test_model_with_lazy_module_is_fused(scope, no_inductor, kernel_calls):
    model, x = nn.Sequential(nn.LazyLinear(H), Gather()), make_skewed_input()
    assert_near(torch.compile(model, backend="moe", options={"compile_scope": scope})(x), model(x))
    assert kernel_calls["forward"] == 1
