"""End-to-end tests of `torch.compile(backend="moe")`."""

import copy
import inspect
import io
import sys
import threading
import warnings

import graph_models
import pytest
import torch
from assertions import assert_same_as_eager, fuse_without_inductor
from functorch.compile import make_boxed_func
from graph_models import H
from hf_models import FAMILIES, create_input_ids, create_tiny_model
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import moe_compile
from moe_compile import MoECompileError, torch_compat
from moe_compile.testing import assert_matches_eager


def get_call_targets(graphs):
    return [getattr(node.target, "__name__", node.target) for graph in graphs for node in graph.graph.nodes]


class Clamped(graph_models.Gather):
    def combine(self, outputs, weights):
        return super().combine(outputs.clamp(max=9), weights)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_model_families_compile_to_one_graph_and_match_eager(family, dynamic, no_inductor):
    layer_count = 1 if dynamic and family != "mixtral" else 2  # a second layer reuses the match of the first
    model = create_tiny_model(family, num_hidden_layers=layer_count)
    compiled = torch.compile(model, backend="moe", fullgraph=True, dynamic=dynamic, options={"strict": True})
    for size in [(2, 7), (3, 41)] if dynamic else [(2, 7)]:
        assert_same_as_eager(compiled, model, create_input_ids(*size), tolerance=2e-4)
    assert len(no_inductor) == 1
    assert get_call_targets(no_inductor).count("run_fused_layer") == layer_count
    assert not {"grouped_mm_fallback", "_grouped_mm", "histc", "bmm"} & set(get_call_targets(no_inductor))


@pytest.mark.parametrize(("implementation", "dtype"), [("batched_mm", torch.float32), ("grouped_mm", torch.bfloat16)])
def test_transformers_experts_implementations_are_fused(implementation, dtype):
    model = create_tiny_model("gpt_oss", implementation, num_hidden_layers=1).to(dtype)
    run, fused, declined = fuse_without_inductor(model)
    assert_same_as_eager(run, model, create_input_ids(), tolerance=2e-4 if dtype == torch.float32 else 6e-2)
    assert (fused, declined) == (["model.layers.0.mlp"], [])


def test_generate_under_inductor_does_not_recompile_for_third_length(monkeypatch):
    compile_with_inductor, dynamic_graphs = torch_compat.compile_with_inductor, []

    def compile_if_dynamic(module, inputs, *args):
        """Skip Inductor for the static graphs of the first calls, which no later length uses."""
        if not any(isinstance(item, torch.SymInt) for item in inputs):
            return module.forward
        dynamic_graphs.append(module)
        return compile_with_inductor(module, inputs, *args)

    monkeypatch.setattr(torch_compat, "compile_with_inductor", compile_if_dynamic)
    model = create_tiny_model("granitemoe", num_hidden_layers=1)
    prompts = [create_input_ids(1, length) for length in (5, 9, 23)]
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    expected = [model.generate(prompt, **settings) for prompt in prompts]
    # torch 2.11's Inductor writes invalid C++ for the bounds check in transformers' attention mask.
    model.compile(backend="moe", options={"strict": True, "assert_indirect_indexing": False})
    actual = [model.generate(prompt, **settings) for prompt in prompts[:2]]
    with torch.compiler.set_stance("fail_on_recompile"):
        actual.append(model.generate(prompts[2], **settings))
    assert [text.tolist() for text in actual] == [text.tolist() for text in expected]
    assert len(dynamic_graphs) >= 2  # the prompt and the decoding step


@pytest.mark.parametrize("kernels", ["torch", "cpu", "triton"])
def test_training_under_inductor_matches_eager(kernels, cached_matches):
    if kernels == "triton":
        pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() and kernels != "cpu" else "cpu"
    model, x = graph_models.GatherInterleaved().to(device), torch.randn(2, 9, H, device=device, requires_grad=True)
    assert_matches_eager(model, (x,), options={"kernels": kernels})


def test_one_token_under_inductor_copies_no_weights():
    model = graph_models.Gather()
    model.w1, model.w3, model.w2 = (
        graph_models.create_weight(graph_models.E, *s, fan_in=64) for s in [(4096, H), (4096, H), (H, 4096)]
    )
    compiled, x = torch.compile(model, backend="moe"), torch.randn(1, 1, H)
    with torch.no_grad():
        actual, code = torch._inductor.utils.run_and_get_code(compiled, x)
        torch.testing.assert_close(actual, model(x), atol=1e-4, rtol=1e-4)
    assert "moe_compile.experts" in code[0]
    assert not [line for line in code[0].splitlines() if "empty_strided" in line and f"4096, {H})," in line]


@pytest.mark.parametrize("layer", [graph_models.OneHot, graph_models.OneHotPerSequence])
def test_one_hot_layer_does_not_materialize_dispatch_tensor(layer, monkeypatch):
    sizes = []

    def record_sizes(module, inputs):
        values = [node.meta.get("val") for node in module.graph.nodes]
        sizes.extend(value.numel() for value in values if isinstance(value, torch.Tensor))
        return make_boxed_func(module)

    monkeypatch.setattr(
        "moe_compile.torch_compat.compile_with_inductor",
        lambda *args: aot_autograd(fw_compiler=record_sizes)(*args[:2]),
    )
    model, x = layer(), torch.randn(1, 400, H)
    model.capacity = capacity = 400 * graph_models.K // graph_models.E + 1
    assert_same_as_eager(torch.compile(model, backend="moe"), model, x, tolerance=1e-4)
    assert 0 < max(sizes) < 400 * graph_models.E * capacity


def test_compile_leaves_model_unchanged_and_serializable(no_inductor, cached_matches):
    model, x = graph_models.ModulesStacked(), torch.randn(2, 5, H)
    before, attributes = copy.deepcopy(model.state_dict()), set(vars(model))
    compiled = torch.compile(model, backend="moe", options={"expert_capacity": 1})
    capped = compiled(x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert set(vars(model)) - {"_is_torch_compile"} == attributes  # set by torch
    assert not torch.allclose(model(x), capped)

    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(x), model(x))
    assert torch.equal(copy.deepcopy(compiled)(x), capped)
    model.double().load_state_dict(graph_models.ModulesStacked().state_dict())
    torch.testing.assert_close(compiled(x.double()), moe_compile.reference(model, {"expert_capacity": 1})(x.double()))


def test_declined_layer_class_warns_once(no_inductor, cached_matches):
    model, x = nn.Sequential(Clamped(), graph_models.Gather(), Clamped()), torch.randn(2, 5, H)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_as_eager(torch.compile(model, backend="moe"), model, x)
    (message,) = [str(warning.message) for warning in caught if "moe-compile" in str(warning.message)]
    assert "Clamped" in message and "`clamp`" in message
    assert get_call_targets(no_inductor).count("run_fused_layer") == 1


@pytest.mark.parametrize("options", [{"strict": True}, {"capacity_factor": 1.5}])
def test_declined_layer_raises_with_strict_or_capacity(options, no_inductor, cached_matches):
    x = torch.randn(2, 5, H)
    with pytest.raises(MoECompileError, match=r"declined: 1 \(.*test_backend.py:\d+\): `clamp`"):
        torch.compile(nn.Sequential(graph_models.Gather(), Clamped()), backend="moe", options=options)(x)
    with pytest.raises(MoECompileError, match="no MoE layer of MLP was fused"):
        torch.compile(graph_models.MLP(), backend="moe", options=options)(x)


class WithGraphBreak(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.sparse = graph_models.MLP(), graph_models.Gather()

    def forward(self, x):
        x = self.dense(x)
        torch._dynamo.graph_break()
        return self.sparse(x)


def test_strict_allows_graph_fragment_without_layer(no_inductor, cached_matches):
    for model in (WithGraphBreak(), WithGraphBreak()):  # the second model hits Dynamo's cache
        assert_same_as_eager(torch.compile(model, backend="moe", options={"strict": True}), model, torch.randn(2, 5, H))
    assert len(no_inductor) == 2


@pytest.mark.parametrize("options", [{}, {"capacity_factor": 1.0}])
def test_empty_input_gives_empty_output(options, no_inductor):
    compiled = torch.compile(graph_models.ModulesStacked(), backend="moe", options=options)
    assert compiled(torch.randn(2, 0, H)).shape == (2, 0, H)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity_facter": 1}, "'capacity_facter'; the nearest is 'capacity_factor'"),
        ({"max_autotun": True}, "the nearest is 'max_autotune'"),
        ({"kernels": "trition"}, "kernels='trition'.*the nearest is 'triton'"),
        ({"mode": "reduce_overhead"}, "the nearest is 'reduce-overhead'"),
        ({"capacity_factor": 0}, "capacity_factor=0"),
        ({"capacity_factor": float("nan")}, "capacity_factor=nan"),
        ({"capacity_factor": "1.25"}, "capacity_factor='1.25'"),
        ({"expert_capacity": 2.5}, "expert_capacity=2.5"),
        ({"expert_capacity": 4, "capacity_factor": 1}, "not both"),
        ({"strict": "yes"}, "strict='yes'"),
        ({"freezing": "yes"}, "freezing='yes'"),
    ],
)
def test_invalid_option_error_names_option(options, message):
    with pytest.raises(ValueError, match=message):
        torch.compile(graph_models.Gather(), backend="moe", options=options)(torch.randn(2, 5, H))


def test_inductor_options_are_forwarded(monkeypatch, cached_matches):
    received = []
    monkeypatch.setattr(
        "moe_compile.torch_compat.compile_with_inductor",
        lambda module, _, options, *rest: received.append(options) or module,
    )
    x = torch.randn(2, 5, H)
    torch.compile(graph_models.Gather(), backend="moe", mode="reduce-overhead")(x)
    torch.compile(graph_models.Gather(), backend="moe", options={"mode": "reduce-overhead", "freezing": True})(x)
    assert received == [{"triton.cudagraphs": True}, {"triton.cudagraphs": True, "freezing": True}]


@pytest.mark.skipif("name" not in inspect.signature(torch.compile).parameters, reason="torch.compile takes no name")
@torch.no_grad()
def test_region_name_reaches_inductor(monkeypatch, cached_matches):
    names = []

    def record_name(module, inputs, inner_compile, config_patches, compile_region_name):
        names.append(compile_region_name)
        return module.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", record_name)
    model, x = graph_models.Gather(), torch.randn(2, 5, H)
    torch.testing.assert_close(torch.compile(model, backend="moe", name="block")(x), model(x))
    assert names == ["block"]


def test_compiled_function_has_attributes_of_other_backends():
    def double(x):
        """Doubles x."""
        return 2 * x

    compiled, expected = (torch.compile(double, backend=backend) for backend in ("moe", "eager"))
    assert set(vars(expected)) - set(vars(compiled)) == {"_torchdynamo_inline"}  # inlining would bypass the backend
    assert (compiled.__name__, compiled.__doc__, inspect.unwrap(compiled)) == ("double", "Doubles x.", double)


def test_staticmethod_is_compiled_with_capacity(no_inductor, cached_matches):
    model, x, options = graph_models.Gather(), torch.randn(2, 5, H), {"expert_capacity": 1}

    class Namespace:
        @torch.compile(backend="moe", options=options)
        @staticmethod
        def run_model(x):
            return model(x)

    torch.testing.assert_close(Namespace.run_model(x), moe_compile.reference(model, options)(x))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="aot_compile cannot serialize this backend's result")
@torch._dynamo.config.patch(enable_aot_compile=True)
@torch.no_grad()
def test_aot_compile_fuses_and_rejects_capacity():
    model, x = graph_models.ModulesStacked(), torch.randn(2, 5, H)

    def run_model(model, x):
        return model(x)

    compiled = torch.compile(run_model, backend="moe", fullgraph=True).aot_compile(((model, x), {}))
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(compiled(model, x), model(x))
    assert "moe_compile::experts" in {event.name for event in profile.events()}
    capped = torch.compile(run_model, backend="moe", fullgraph=True, options={"expert_capacity": 1})
    with pytest.raises(MoECompileError, match="aot_compile"):
        capped.aot_compile(((model, x), {}))


@pytest.mark.skipif(not hasattr(torch._dynamo.config, "use_cpp_fake_tensor"), reason="needs C++ fake tensors")
@pytest.mark.parametrize("dynamic", [False, True])
def test_cpp_fake_tensors_with_capacity_and_padding(dynamic, aot_only):
    model, options = create_tiny_model("mixtral", num_hidden_layers=1), {"capacity_factor": 0.75}
    inputs = {
        "input_ids": create_input_ids(),
        "attention_mask": (torch.arange(7) > 1).expand(2, 7).long(),
        "use_cache": False,
    }
    expected = moe_compile.reference(model, options)(**inputs).logits
    with torch._dynamo.config.patch(use_cpp_fake_tensor=True):
        actual = torch.compile(model, backend="moe", dynamic=dynamic, options=options)(**inputs).logits
    torch.testing.assert_close(actual[:, 2:], expected[:, 2:], atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14 on")
def test_mask_is_read_from_forward_with_undefined_annotation(no_inductor):
    class Annotated(graph_models.Gather):
        def forward(self, x: UndefinedType, attention_mask: UndefinedType):  # noqa: F821
            return super().forward(x)

    x, mask = torch.randn(1, 4, H), torch.tensor([[0, 1, 1, 0]])
    y = torch.compile(Annotated(), backend="moe", options={"expert_capacity": 4})(x, mask)
    assert y.any(-1).tolist() == mask.bool().tolist()


def test_function_without_module_is_fused(no_inductor):
    def run_layer(x, router, w_in, w_out):
        weights, ids = (x @ router).softmax(-1).topk(2)
        hidden = torch.einsum("th,tkhi->tki", x, w_in[ids]).relu()
        return torch.einsum("tki,tkih,tk->th", hidden, w_out[ids], weights)

    inputs = torch.randn(9, 8), torch.randn(8, 5), torch.randn(5, 8, 12), torch.randn(5, 12, 8)
    compiled = torch.compile(run_layer, backend="moe", dynamic=True, options={"strict": True})
    torch.testing.assert_close(compiled(*inputs), run_layer(*inputs), atol=1e-4, rtol=1e-4)


def test_concurrent_calls_keep_separate_options(no_inductor, cached_matches):
    model, x = graph_models.Gather().requires_grad_(False), torch.randn(2, 20, H)
    settings = [{}, {"expert_capacity": 2}, {"expert_capacity": 5}]
    expected = [moe_compile.reference(model, options)(x) for options in settings]
    compiled = [torch.compile(model, backend="moe", options=options) for options in settings]
    matches = [torch.allclose(run(x), output, atol=1e-5) for run, output in zip(compiled, expected, strict=True)]

    def run_worker(index):
        matches.extend(torch.allclose(compiled[index](x), expected[index], atol=1e-5) for _ in range(30))

    threads = [threading.Thread(target=run_worker, args=(index % 3,)) for index in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert matches == [True] * 183
    assert not torch._dynamo.config.fail_on_recompile_limit_hit


def test_explain_has_no_side_effects_and_consumes_no_recompiles(no_inductor):
    class Noisy(graph_models.Gather):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def route(self, x):
            self.calls += 1
            return super().route(x + torch.randn_like(x))

    model, x = nn.Sequential(Noisy(), WithGraphBreak()), torch.randn(4, 30, H)
    state = torch.get_rng_state()
    for _ in range(3):
        report = moe_compile.explain(model, (x,), options={"capacity_factor": 1.25})
    assert [(f.name, f.num_experts, f.top_k, f.capacity, f.kernel) for f in report.fused] == [
        ("0", 6, 2, 50, "cpu"),
        ("1.sparse", 6, 2, 50, "cpu"),
    ]
    assert "| 1.sparse | 6 " in str(report)
    assert model[0].calls == 0 and torch.equal(torch.get_rng_state(), state)
    with torch._dynamo.config.patch(recompile_limit=2):
        torch.compile(model, backend="moe", options={"strict": True})(x)
    assert get_call_targets(no_inductor).count("run_fused_layer") == 2


def test_explain_keeps_dtype_of_parameters_cast_in_forward():
    class Casts(graph_models.Gather):
        def route(self, x):
            ids, weights = self.router.float()(x.float()).softmax(-1).topk(2)[::-1]
            return ids, weights.to(x.dtype)

    model = Casts().bfloat16()
    assert moe_compile.explain(model, (torch.randn(2, 5, H).bfloat16(),)).fused
    assert model.router.weight.dtype == torch.bfloat16


def test_explain_unwraps_compiled_modules(cached_matches):
    model = nn.Sequential(torch.compile(graph_models.Gather(), backend="moe"), graph_models.Gather())
    model[1].compile(backend="moe")
    report = moe_compile.explain(torch.compile(model, backend="moe"), (torch.randn(2, 5, H),))
    assert [layer.name for layer in report.fused] == ["0", "1"]


def test_assert_matches_eager_fails_on_wrong_kernel_or_no_fused_layer(no_inductor, monkeypatch, cached_matches):
    x = torch.randn(2, 9, H)
    with pytest.raises(AssertionError, match=r"no MoE layer was fused.*`clamp`"):
        assert_matches_eager(Clamped(), (x,))
    assert_matches_eager(graph_models.Gather().bfloat16(), (x.bfloat16(),))
    monkeypatch.setattr(
        "moe_compile.kernels.torch.blas.BlasMatmuls.write_weight_gradient", lambda self, grads, rows, out: out.zero_()
    )
    with pytest.raises(AssertionError, match="gradient"):
        assert_matches_eager(graph_models.Gather(), (x,), options={"kernels": "torch"})


def test_assert_matches_eager_tolerates_router_near_ties(no_inductor):
    model = create_tiny_model(
        "olmoe", num_experts=32, num_experts_per_tok=1, norm_topk_prob=True, num_hidden_layers=3
    ).bfloat16()
    assert_matches_eager(model, (create_input_ids(4, 64),))
