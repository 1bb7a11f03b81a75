"""Calls of a model with lifted loops: eager behavior is unchanged, and later changes to the model take effect."""

import concurrent.futures
import copy
import gc
import pickle
import random
import sys
import threading
import weakref

import graph_models
import loop_models
import pytest
import torch
from assertions import assert_same_as_eager, fuse_without_inductor
from graph_models import E, H, I
from torch import nn

import moe_compile
from moe_compile import options
from moe_compile.passes.loops import api, method_patching
from moe_compile.passes.loops.layer_discovery import LayerFinder
from moe_compile.runtime import loop_cache
from moe_compile.runtime.wrapper import CompiledModelWrapper


@pytest.fixture
def x():
    return torch.randn(2, 7, H)


def count_traced_layers(model, x):
    """Return the number of `moe_compile.layer` ops in the graphs that another backend receives."""
    graphs = []
    torch.compiler.reset()
    torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph)(x)
    return sum(code.count("moe_compile.layer") for code in graphs)


class Noisy(loop_models.ActiveExpertsStacked):
    def __init__(self):
        super().__init__()
        self.register_buffer("load", torch.zeros(E))
        self.history, self.lock = [], threading.Lock()

    def route(self, x):
        weights, ids = (self.router(x) + torch.randn(len(x), E)).softmax(-1).topk(self.top_k)
        self.load += torch.zeros(E).index_add(0, ids.flatten(), torch.ones(ids.numel()))
        self.history.append(ids)
        return ids, weights


def test_lifting_has_no_side_effects(x):
    model, hook_calls = Noisy(), []
    model.router.register_forward_hook(lambda *_: hook_calls.append(1))
    before, rng_states = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    moe_compile.prepare(model, (x,))
    torch.testing.assert_close(model.state_dict(), before)
    assert (hook_calls, model.history, model.training) == ([], [], True)
    assert torch.equal(torch.get_rng_state(), rng_states[0]) and random.getstate() == rng_states[1]


def test_router_noise_and_side_effects_are_preserved(x):
    model = Noisy()
    run, fused, _ = fuse_without_inductor(model)
    results = []
    for call in (run, model):
        torch.manual_seed(1)
        model.load.zero_()
        results.append((call(x), model.load.clone()))
    torch.testing.assert_close(*results)
    assert len(fused) == 1 and len(model.history) == 2


def test_only_prepare_affects_other_backends(x):
    model = loop_models.ActiveExpertsStacked()
    moe_compile.reference(model)(x)
    assert count_traced_layers(model, x) == 0
    assert count_traced_layers(moe_compile.prepare(model, (x,)), x) == 1
    assert count_traced_layers(model.eval(), x) == 1


def test_copies_of_lifted_model_are_independent(x):
    model = moe_compile.prepare(loop_models.ActiveExpertsStacked(), (x,))
    expected = model(x)
    copied, loaded = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    with torch.no_grad():
        model.w2.zero_()
    for other in (copied, loaded):
        torch.testing.assert_close(other(x), expected)
        run, fused, _ = fuse_without_inductor(other)
        torch.testing.assert_close(run(x), expected)
        assert fused


CHANGES = {
    "top_k": lambda model: setattr(model, "top_k", 3),
    "scale": lambda model: setattr(model, "scale", 0.5),
    "dtype": lambda model: model.double(),
    "expert": lambda model: model.experts.__setitem__(2, graph_models.MLP()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_layer_is_fused_in_next_call(change, x):
    model = loop_models.RepeatScaled()
    run, fused, declined = fuse_without_inductor(model)
    run(x)
    CHANGES[change](model)
    assert_same_as_eager(run, model, x.to(model.router.weight.dtype))
    assert (len(fused), declined) == (2, [])


def test_hook_added_after_lifting_runs_or_raises_with_capacity(x):
    model = loop_models.WhereLoop()
    (run, fused, declined), capped = fuse_without_inductor(model), moe_compile.reference(model, {"expert_capacity": 2})
    run(x), capped(x)
    handle = model.experts[1].down.register_forward_hook(lambda module, args, y: 2 * y)
    torch.testing.assert_close(run(x), model(x))
    assert len(fused) == 1 and ["hook" in layer.reason for layer in declined] == [True]
    for _ in range(2):
        with pytest.raises(moe_compile.MoECompileError, match="hook"):
            capped(x)
    handle.remove()
    run(x)
    assert len(fused) == 2


class WithGraphBreak(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        torch._dynamo.graph_break()
        return self.layer(x + 1)


def test_stale_lift_after_graph_break_raises_with_capacity(x):
    model = WithGraphBreak(loop_models.RepeatScaled())
    capped = moe_compile.reference(model, {"expert_capacity": 2})
    first = capped(x)
    model.layer.scale *= 2
    with pytest.raises(moe_compile.MoECompileError, match="changed"):
        capped(x)
    torch.testing.assert_close(capped(x), 2 * first)


def test_lifted_layer_is_fused_under_autocast(x):
    model = loop_models.WhereLoop()
    run, fused, _ = fuse_without_inductor(model)
    run(x)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(run(x), model(x), rtol=0.03, atol=0.03)
    assert len(fused) == 2


class Disabled(graph_models.Gather):
    @torch.compiler.disable
    def apply_selected_experts(self, x, ids):
        return super().apply_selected_experts(x, ids)


def test_layer_in_disabled_code_is_declined(x):
    model = nn.Sequential(graph_models.Gather(), Disabled())
    report = moe_compile.explain(model, (x,))
    assert ([layer.name for layer in report.fused], [layer.name for layer in report.declined]) == (["0"], ["1"])
    with pytest.raises(moe_compile.MoECompileError, match="declined: 1 "):
        moe_compile.reference(model, {"capacity_factor": 1.0})(x)


class SparseAttention(nn.Module):
    """Not an MoE layer, although its top-k is over as many keys as it has blocks, and is read on the host."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(H, H) for _ in range(4))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(H, I), nn.ReLU(), nn.Linear(I, H)) for _ in range(4))
        self.head = nn.Linear(H, 4)

    def forward(self, x):
        top, keys = (self.q(x) @ self.k(x).mT).topk(2)
        x = self.o(top.softmax(-1)[..., :1] * self.v(x).gather(1, keys[..., :1].expand_as(x)))
        for block in self.blocks:
            if keys.any():
                x = x + block(x)
        return self.head(x).argmax(-1)


def test_top_k_without_experts_is_not_reported():
    report = moe_compile.explain(SparseAttention(), (torch.randn(2, 4, H),))
    assert (report.fused, report.declined) == ([], [])


def test_dense_model_needs_no_dry_run():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(H, 2, I, batch_first=True), 3)
    assert not LayerFinder(model, only_loops=False).expert_groups


def test_identical_layers_are_lifted_once_and_without_their_weights(monkeypatch):
    lifted, lift = [], api.lift_layer
    monkeypatch.setattr(api, "lift_layer", lambda *args: lifted.append(1) or lift(*args))
    unseen = type("Unseen", (loop_models.RepeatScaled,), {})
    with torch.device("meta"):
        model, x = nn.Sequential(*(unseen() for _ in range(4))), torch.randn(2, 7, H)
    model[2].scale = 3.0
    moe_compile.prepare(model, (x,))
    assert len(lifted) == 2
    assert count_traced_layers(model, x) == 4


def test_separately_compiled_layers_share_graph(x):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for _ in range(3):
        layer = moe_compile.prepare(loop_models.ActiveExpertsStacked(), (x,))
        torch.testing.assert_close(torch.compile(layer, backend=backend)(x), layer(x))
    assert len(graphs) == 1


def test_compiled_method_containing_loop_is_lifted(x, no_inductor):
    model = loop_models.RepeatScaled()
    compiled = torch.compile(model.forward, backend="moe", fullgraph=True, options={"strict": True})
    for model.scale in (2.5, 2.5, 1.5):
        torch.testing.assert_close(compiled(x), model(x))
    assert len(no_inductor) == 2


def test_lifted_layer_is_fused_in_inference_mode(x):
    model = loop_models.RepeatOrSort().eval()
    run, fused, _ = fuse_without_inductor(model)
    with torch.inference_mode():
        torch.testing.assert_close(run(x + 1), model(x + 1))
    assert fused


MODEL = None


@pytest.mark.parametrize("source", ["argument", "closure", "global"])
def test_model_called_by_function_is_lifted(source, x, monkeypatch):
    model = nn.Sequential(nn.LayerNorm(H), loop_models.ActiveExpertsStacked())
    monkeypatch.setitem(globals(), "MODEL", model if source == "global" else None)
    function = {
        "argument": lambda x, model_argument: model_argument(x),
        "closure": lambda x: model(x),
        "global": lambda x: MODEL(x),
    }[source]
    graphs = []
    compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    y = CompiledModelWrapper(function, options.parse_options(None)).run(
        compiled, function, ((x, model)[: 1 + (source == "argument")], {})
    )
    torch.testing.assert_close(y, model(x))
    assert "moe_compile.layer" in graphs[0]


class WithOptionalLayer(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.first, self.extra = graph_models.Gather(), extra

    def forward(self, x, both=False):
        return self.extra(self.first(x)) if both else self.first(x)


class DisabledStatefulLoop(loop_models.WhereLoop):
    """The lifter declines this loop, and it never reaches the graph passes."""

    @torch.compiler.disable
    def forward(self, x):
        ids, weights = self.route(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            self.last = mask = (ids == index).any(-1)
            y[mask] += expert(x[mask]) * weights[ids == index][:, None]
        return y


@pytest.mark.parametrize("extra", [Disabled, DisabledStatefulLoop])
def test_unfused_layer_reached_by_later_call_raises_with_capacity(extra, x):
    capped = moe_compile.reference(WithOptionalLayer(extra()), {"expert_capacity": 2})
    capped(x)
    for _ in range(2):
        with pytest.raises(moe_compile.MoECompileError, match="declined: extra "):
            capped(x, both=True)
    capped(x)


def test_layer_skipped_by_later_call_does_not_raise(x):
    capped = moe_compile.reference(WithOptionalLayer(loop_models.WhereLoop()), {"expert_capacity": 2})
    for both in (True, False, True):
        capped(x, both=both)


class CallsLayerTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = loop_models.WhereLoop()

    def forward(self, x):
        return torch.compiler.disable(self.layer.forward)(self.layer(x))


def test_untraced_call_of_lifted_loop_raises_with_capacity(x):
    with pytest.raises(moe_compile.MoECompileError, match="declined: layer "):
        moe_compile.reference(CallsLayerTwice(), {"expert_capacity": 2})(x)


def test_declined_layer_is_fused_after_hook_is_removed(x):
    model = loop_models.WhereLoop()
    hook, capped = (
        model.experts[0].register_forward_hook(lambda *_: None),
        moe_compile.reference(model, {"strict": True}),
    )
    with pytest.raises(moe_compile.MoECompileError, match="hook"):
        capped(x)
    hook.remove()
    torch.testing.assert_close(capped(x), model(x))


def test_layer_is_declined_at_lift_limit(x, monkeypatch):
    monkeypatch.setattr(loop_cache, "_MAX_LIFTS", 1)
    model = loop_models.RepeatScaled()
    run, fused, declined = fuse_without_inductor(model)
    for model.scale in (1.5, 1.25, 1.125):
        torch.testing.assert_close(run(x), model(x))
    assert len(fused) == 2 and "keeps changing" in declined[-1].reason


def test_model_arguments_are_not_kept_alive(x):
    wrapper = CompiledModelWrapper(lambda model: None, options.parse_options(None), lambda *_: None)
    wrapper.run(lambda model: None, None, ((model := loop_models.ActiveExpertsStacked(),), {}))
    assert method_patching.get_lifted_methods(model, "run_experts")
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


def test_concurrent_first_calls_all_see_lifted_loop(x):
    model, stdout = nn.Sequential(type("New", (loop_models.WhereLoop,), {})()), sys.stdout
    wrapper = CompiledModelWrapper(model, options.parse_options(None))

    def call(_):
        return wrapper.run(lambda x: method_patching.get_lifted_methods(model[0], "forward"), None, ((x,), {}))

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert all(pool.map(call, range(3)))
    assert sys.stdout is stdout


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_layers_are_discovered_with_nested_tensor_inputs(layout):
    x = torch.nested.nested_tensor([torch.randn(2, H), torch.randn(3, H)], layout=layout)
    assert [
        layer.path for layer in LayerFinder(nn.Sequential(loop_models.WhereLoop()), True).discover_layers(((x,), {}))
    ] == ["0"]
