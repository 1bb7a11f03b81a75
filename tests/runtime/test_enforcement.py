"""However a model is entered, its capacity is applied or the call raises."""

import concurrent.futures
import copy
import gc
import subprocess
import sys
import threading

import loop_models
import pytest
import torch
import transformers
from graph_models import E, Gather, H, I, Routed
from hf_models import create_input_ids, create_tiny_model
from torch import nn
from torch.testing import assert_close

import moe_compile
from moe_compile import MoECompileError
from moe_compile.nn import MoE

pytestmark = pytest.mark.usefixtures("cached_matches")

CAPPED = {"expert_capacity": 1}
TOLERANCE = {"atol": 1e-3, "rtol": 1e-3}


@pytest.fixture(autouse=True)
def without_gradients(no_inductor):
    with torch.no_grad():
        yield


@pytest.fixture
def x():
    return torch.randn(2, 5, H)


class Disabled(Gather):
    forward = torch.compiler.disable(Gather.forward)


class DisabledExperts(Gather):
    apply_selected_experts = torch.compiler.disable(Gather.apply_selected_experts)


class DisabledBuiltIn(MoE):
    forward = torch.compiler.disable(MoE.forward)

    def __init__(self):
        super().__init__(H, I, E, 2)


class Wide(Routed):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(H, E * I, bias=False), nn.Linear(E * I, H, bias=False)

    def forward(self, x):
        gates = self.get_routing_matrix(x)
        torch._dynamo.graph_break()
        return self.down((self.up(x).relu().unflatten(-1, (E, I)) * gates[..., None]).flatten(-2))


class HashedExperts(Gather):
    @torch.compiler.disable
    def forward(self, rows, ids):
        return self.apply_selected_experts(rows, ids).sum(1)


class DisabledHashed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = HashedExperts()

    def forward(self, x):
        rows = x.flatten(0, 1)
        return self.experts(rows, torch.arange(len(rows))[:, None] % E).view_as(x)


class LayerDrop(nn.Module):
    """The second layer runs only while `is_kept`, which Dynamo does not see."""

    def __init__(self, layer):
        super().__init__()
        self.first, self.second, self.is_kept = Gather(), layer, False

    @torch.compiler.disable
    def draw(self):
        return self.is_kept

    def forward(self, x):
        x = self.first(x)
        return self.run_second(x) if self.draw() else x

    def run_second(self, x):
        return self.second(x)


@pytest.mark.parametrize("layer_class", [Disabled, DisabledExperts, DisabledBuiltIn, DisabledHashed, Wide])
def test_unfused_layer_raises_in_first_call_that_runs_it(layer_class, x):
    model = LayerDrop(layer_class())
    compiled = torch.compile(model, backend="moe", options=CAPPED)
    expected = moe_compile.reference(model.first, CAPPED)(x)
    for model.is_kept in (False, True, False, True):
        if model.is_kept:
            with pytest.raises(MoECompileError, match="declined: second"):
                compiled(x)
        else:
            assert_close(compiled(x), expected, **TOLERANCE)


class DisabledWide(Wide):
    forward = torch.compiler.disable(Wide.forward)


@pytest.mark.parametrize("layer_class", [Disabled, DisabledExperts, Wide, DisabledWide])
def test_direct_call_of_unfused_forward_raises(layer_class, x):
    class Direct(LayerDrop):
        @torch.compiler.disable
        def draw(self):
            return torch.rand(()).item() < self.is_kept  # a dry run cannot predict a random draw

        def run_second(self, x):
            return self.second.forward(x)

    model = Direct(layer_class())
    compiled = torch.compile(model, backend="moe", options=CAPPED)
    compiled(x)
    model.is_kept = True
    with pytest.raises(MoECompileError, match="declined: second"):
        compiled(x)


def test_unfused_layer_around_fused_layer_raises(x):
    class Nested(Wide):
        def __init__(self):
            super().__init__()
            self.inner = Gather()

        def forward(self, x):
            return super().forward(self.inner(x))

    with pytest.raises(MoECompileError, match="declined: Nested"):
        torch.compile(Nested(), backend="moe", options=CAPPED)(x)


def test_compiling_again_with_other_backend_keeps_capacity(x):
    model = Gather()
    expected = moe_compile.reference(model, CAPPED)(x)
    for function in (model, model.forward):
        capped = torch.compile(function, backend="moe", options=CAPPED)
        assert_close(torch.compile(capped, backend="eager")(x), expected, **TOLERANCE)


def test_dropped_layer_is_capped_when_it_runs(x):
    model = LayerDrop(Gather())
    compiled, reference = torch.compile(model, backend="moe", options=CAPPED), moe_compile.reference(model, CAPPED)
    assert_close(compiled(x), reference(x), **TOLERANCE)
    model.is_kept = True
    expected = moe_compile.reference(nn.Sequential(model.first, model.second), CAPPED)(x)
    assert_close(compiled(x), expected, **TOLERANCE)


def test_explain_declines_wide_layer_with_graph_break(x):
    report = moe_compile.explain(nn.Sequential(Gather(), Wide()), (x,))
    assert ([layer.name for layer in report.fused], [layer.name for layer in report.declined]) == (["0"], ["1"])


def test_dense_module_with_graph_break_does_not_raise(x):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down, self.head = nn.Linear(H, 4 * H), nn.Linear(4 * H, H), nn.Linear(H, 4)

        def forward(self, x):
            self.prediction = self.head(x).argmax(-1)
            torch._dynamo.graph_break()
            return self.down(self.up(x).relu())

    model = nn.Sequential(Gather(), Classifier())
    expected = model[1](moe_compile.reference(model[0], CAPPED)(x))
    assert_close(torch.compile(model, backend="moe", options=CAPPED)(x), expected, **TOLERANCE)


@pytest.mark.parametrize("layer_class", [Gather, loop_models.WhereLoop, Disabled])
def test_layer_added_later_is_capped_or_raises(layer_class, x):
    model = nn.Sequential(Gather())
    model.compile(backend="moe", options=CAPPED)
    model(x)
    model.append(layer_class())
    if layer_class is Disabled:
        with pytest.raises(MoECompileError, match=r"declined: 1 "):
            model(x)
    else:
        assert_close(model(x), moe_compile.reference(model, CAPPED)(x), **TOLERANCE)


def test_layer_on_worker_thread_raises(x):
    class Threaded(LayerDrop):
        @torch.compiler.disable
        def run_second(self, x):
            return pool.submit(super().run_second, x).result()

    model = Threaded(Gather())
    compiled = torch.compile(model, backend="moe", options=CAPPED)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        compiled(x)
        model.is_kept = True
        with pytest.raises(MoECompileError, match="declined: second"):
            compiled(x)


def test_worker_thread_that_reruns_fused_layer_raises(x):
    class Rerun(LayerDrop):
        @torch.compiler.disable
        def run_second(self, x):
            return pool.submit(self.first, x).result()

    model = Rerun(nn.Identity())
    compiled = torch.compile(model, backend="moe", options=CAPPED)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        compiled(x)
        model.is_kept = True
        with pytest.raises(MoECompileError, match=r"declined: first.*another thread"):
            compiled(x)


def test_uncompiled_call_of_other_thread_is_independent(x):
    outputs = []

    class Interleaved(LayerDrop):
        @torch.compiler.disable
        def draw(self):
            if threading.current_thread() is not threading.main_thread():
                return True
            thread = threading.Thread(target=lambda: outputs.append(self(x)))
            thread.start()
            thread.join()
            return False

    model = Interleaved(Gather())
    compiled = torch.compile(model, backend="moe", options=CAPPED)
    assert_close(compiled(x), moe_compile.reference(model.first, CAPPED)(x), **TOLERANCE)
    assert_close(outputs[-1], model.second(model.first(x)))


class WithMethods(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm = nn.Sequential(Gather()), nn.LayerNorm(H)

    def forward(self, x):
        return self.norm(self.body(x))

    def encode(self, x):
        return self.body(x)

    def sample(self, x):
        return self.forward(x)

    def stream(self, x):
        yield self.normalize(x)
        yield self(x)

    def serve(self, x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(self, x).result()

    def normalize(self, x):
        return self.norm(x)


def test_methods_of_wrapper_raise_if_they_run_layer(x):
    model = WithMethods()
    wrapper = torch.compile(model, backend="moe", options=CAPPED)
    for name in ("encode", "sample", "serve"):
        with pytest.raises(MoECompileError, match=rf"model\.compile.*model\.{name}"):
            getattr(wrapper, name)(x)
    stream = wrapper.stream(x)
    assert_close((next(stream), wrapper.normalize(x)), (model.norm(x), model.norm(x)))
    assert_close(model.sample(x), model.norm(model.encode(x)))  # the model itself stays uncompiled
    with pytest.raises(MoECompileError, match=r"model\.stream"):
        next(stream)


def test_methods_of_model_compiled_in_place_are_capped_or_raise(x):
    model = WithMethods()
    dropless, expected = model.encode(x), moe_compile.reference(model, CAPPED)(x)
    model.compile(backend="moe", options=CAPPED)
    for name in ("encode", "sample"):
        with pytest.raises(MoECompileError, match=rf"WithMethods\.{name} runs Gather outside"):
            getattr(model, name)(x)
    assert_close((model.serve(x), list(model.stream(x))[1]), (expected, expected), **TOLERANCE)
    assert_close((model.body(x), copy.deepcopy(model).encode(x)), (dropless, dropless))  # as documented
    model.compile(backend="eager")
    assert_close(model.encode(x), dropless)


def generate_logits(model, ids, **settings):
    output = model.generate(
        input_ids=ids, max_new_tokens=2, eos_token_id=None, output_logits=True, return_dict_in_generate=True, **settings
    )
    return torch.stack(output.logits)


def make_static_cache_settings(**compile_settings):
    compile_config = transformers.CompileConfig(mode=None, **compile_settings)
    compile_config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": compile_config}


def test_capacity_in_compile_config_raises():
    model, ids = create_tiny_model("mixtral", num_hidden_layers=1), create_input_ids(2, 4)
    dropless = generate_logits(model, ids)
    for _ in range(2):  # the second time, transformers has cached the compiled call
        with pytest.raises(MoECompileError, match="compile_config"):
            generate_logits(model, ids, **make_static_cache_settings(backend="moe", options=CAPPED))
    assert_close(generate_logits(model, ids), dropless)


def test_peft_generate_applies_capacity():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    model, ids = (
        peft.get_peft_model(create_tiny_model("mixtral", num_hidden_layers=1), config).eval(),
        create_input_ids(6, 3),
    )
    dropless = generate_logits(model, ids)
    model.compile(backend="moe", options=CAPPED)
    actual = generate_logits(model, ids)
    assert_close(actual[0], model(input_ids=ids).logits[:, -1], **TOLERANCE)
    assert not torch.allclose(actual[0], dropless[0], atol=1e-2)
    # transformers compiles the inner model's decoding step with another backend.
    assert_close(generate_logits(model, ids, **make_static_cache_settings(backend="eager")), actual, **TOLERANCE)


@pytest.mark.parametrize("backend", ["eager", "moe"])
def test_graph_of_uncapped_model_is_not_reused_for_capped_submodule(backend, x):
    model = WithMethods()
    uncapped, expected = copy.deepcopy(model), moe_compile.reference(model, CAPPED)(x)
    model.body[0].compile(backend="moe", options=CAPPED)
    dropless = torch.compile(uncapped, backend=backend)(x)
    assert_close(torch.compile(model, backend=backend)(x), expected, **TOLERANCE)
    assert_close(torch.compile(uncapped, backend=backend)(x), dropless)
    assert not torch.allclose(dropless, expected, atol=1e-2)


def test_graph_compiled_before_backend_was_loaded_is_not_reused():
    program = """
import gc; gc.disable()
import torch, graph_models
torch.set_grad_enabled(False)
layer, x = graph_models.Gather(), torch.randn(2, 5, graph_models.H)
parent = torch.compile(lambda x: layer(x), backend="eager")
assert parent(x).any(-1).all()
import moe_compile.torch_compat
moe_compile.torch_compat.compile_with_inductor = lambda module, *_: module.forward
layer.compile(backend="moe", options={"expert_capacity": 1, "kernels": "torch"})
assert parent(x).any(-1).sum() <= graph_models.E
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_monitoring_ends_with_last_capped_model(x):
    def count_references():
        gc.collect()
        return moe_compile.runtime.enforcement._monitor._reference_count

    moe_compile.explain(Gather(), (x,))
    before = count_references()
    compiled = torch.compile(Gather(), backend="moe", options=CAPPED)
    compiled(x)
    assert count_references() == before + 1
    del compiled
    torch.compiler.reset()
    assert count_references() == before
