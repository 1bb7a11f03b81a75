"""Layers stay fused under PEFT, transformers' Trainer, accelerate's offloading and ZeRO-3's hooks."""

import copy
import weakref

import accelerate
import loop_models
import peft
import pytest
import torch
import transformers
from capacity_models import ResidualModel, assert_near, make_skewed_input
from hf_models import create_input_ids, create_tiny_model

import moe_compile
from moe_compile.kernels.cpu import target

pytestmark = [pytest.mark.usefixtures("cached_matches"), pytest.mark.filterwarnings("error:moe-compile")]

EXPERTS, ROUTER = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], ["mlp.gate.weight"]
LORA_TARGETS = {
    "experts": {"target_modules": [], "target_parameters": EXPERTS},
    "one projection": {"target_modules": ["q_proj"], "target_parameters": EXPERTS[:1]},
    "router": {"target_modules": ["q_proj"], "target_parameters": ROUTER},
    "all-linear": {"target_modules": "all-linear"},
}


def get_gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("targets", "use_reentrant", "scope", "implementation"),
    [
        ("experts", None, "moe_layers", "eager"),
        ("one projection", True, "moe_layers", None),
        ("router", None, "model", None),
        ("all-linear", False, "model", None),
    ],
)
def test_lora_steps_are_fused_without_recompiles(targets, use_reentrant, scope, implementation, aot_only, kernel_calls):
    base = create_tiny_model("qwen3_moe", implementation, num_hidden_layers=1, use_cache=False).train()
    if use_reentrant is not None:
        base.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, **LORA_TARGETS[targets]))
    eager, frame_counts = copy.deepcopy(model), []
    model.compile(backend="moe", options={"compile_scope": scope})
    for _ in range(4):
        input_ids = create_input_ids()
        kernel_calls.clear()
        for run in (model, eager):
            run.zero_grad()
            run(input_ids=input_ids, labels=input_ids).loss.backward()
        assert kernel_calls == {"forward": 1 if use_reentrant is None else 2, "backward": 1}
        assert_near(get_gradients(model), get_gradients(eager))
        frame_counts.append(torch._dynamo.utils.counters["frames"]["total"])
    assert frame_counts[1:] == frame_counts[1:2] * 3


def test_trainer_matches_eager(aot_only, kernel_calls, tmp_path):
    model = create_tiny_model("mixtral", num_hidden_layers=1)
    eager, rows = copy.deepcopy(model), [{"input_ids": row, "labels": row} for row in create_input_ids(6)]
    model.compile(backend="moe", options={"compile_scope": "moe_layers", "strict": True})
    settings = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_checkpointing": True, "optim": "sgd"}
    for run in (model, eager):
        arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.1, use_cpu=True, **settings)
        transformers.Trainer(run, arguments, train_dataset=rows).train()
    assert kernel_calls == {"forward": 6, "backward": 3}
    assert_near(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("implementation", [None, "eager"])
@torch.no_grad()
def test_device_map_with_disk_offload_is_fused(implementation, no_inductor, kernel_calls, tmp_path):
    model, input_ids = create_tiny_model("mixtral", implementation), create_input_ids()
    expected = model(input_ids).logits
    names = ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.0"]
    accelerate.dispatch_model(model, dict.fromkeys(names, "cpu") | {"model.layers.1": "disk"}, offload_dir=tmp_path)
    model.compile(backend="moe", options={"compile_scope": "moe_layers", "strict": True})
    for _ in range(2):
        assert_near(model(input_ids).logits, expected)
    assert kernel_calls["forward"] == 4


@pytest.mark.parametrize("scope", ["model", "moe_layers"])
@torch.no_grad()
def test_offloaded_loop_layer_is_fused_if_it_is_loaded_as_a_unit(scope, no_inductor, kernel_calls):
    model, x = ResidualModel(loop_models.WhereLoop()), make_skewed_input()
    expected, by_module = model(x), accelerate.cpu_offload(copy.deepcopy(model), "cpu")
    accelerate.cpu_offload(model, "cpu", preload_module_classes=["WhereLoop"])
    assert_near(torch.compile(model, backend="moe", options={"compile_scope": scope})(x), expected)
    assert kernel_calls["forward"] == 1
    with pytest.warns(UserWarning, match="moe-compile: WhereLoop is not fused.*preload_module_classes"):
        assert_near(torch.compile(by_module, backend="moe", options={"compile_scope": scope})(x), expected)


@torch.no_grad()
def test_loop_layer_with_device_hooks_on_its_experts_is_fused(no_inductor, kernel_calls):
    model, x = ResidualModel(loop_models.WhereLoop()), make_skewed_input()
    expected = model(x)
    accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    assert hasattr(model.moe.experts[0], "_hf_hook")
    assert_near(torch.compile(model, backend="moe")(x), expected)
    assert kernel_calls["forward"] == 1


def release_between_calls(module, recurse):
    """Imitate ZeRO-3: the parameters are empty, except from the start of a call to the end of its backward."""
    values = {parameter: parameter.data for parameter in module.parameters(recurse)}

    @torch.compiler.disable
    def gather_parameters(*_):
        for parameter, value in values.items():
            parameter.data = value

    def release_parameters():
        for parameter in values:
            parameter.data = torch.empty(0)

    module.register_forward_pre_hook(gather_parameters)
    return release_parameters


@pytest.mark.parametrize("scope", ["model", "moe_layers"])
@pytest.mark.parametrize("is_leaf", [True, False], ids=["loop layer as a leaf", "stacked experts"])
def test_gathered_parameters_are_fused(is_leaf, scope, aot_only, kernel_calls):
    layer = loop_models.WhereLoop() if is_leaf else create_tiny_model("mixtral", hidden_size=16).model.layers[0].mlp
    model, x = ResidualModel(layer), make_skewed_input()
    eager = copy.deepcopy(model)
    releases = [release_between_calls(module, is_leaf) for module in ([layer] if is_leaf else layer.children())]
    compiled = torch.compile(model, backend="moe", options={"compile_scope": scope})
    for _ in range(2):
        for release in releases:
            release()
        for run in (compiled, eager):
            run(x).square().mean().backward()
    assert kernel_calls == {"forward": 2, "backward": 2}
    assert_near(get_gradients(model), get_gradients(eager))


@pytest.mark.parametrize("setup", ["offload", "lora"])
def test_temporary_weights_are_freed_after_each_layer(setup, aot_only, monkeypatch, tmp_path):
    model, weights = create_tiny_model("qwen3_moe", num_hidden_layers=3, use_cache=False), []
    if setup == "offload":
        accelerate.disk_offload(model, tmp_path, "cpu")
    else:
        model.train().gradient_checkpointing_enable()
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, **LORA_TARGETS["experts"]))
    forward = target.forward
    monkeypatch.setattr(
        target,
        "forward",
        lambda args, saved: weights.append(weakref.ref(args.params[0].untyped_storage())) or forward(args, saved),
    )
    model.compile(backend="moe", options={"compile_scope": "moe_layers", "strict": True})
    alive_counts = []
    model.get_output_embeddings().register_forward_hook(
        lambda *_: alive_counts.append(sum(item() is not None for item in weights))
    )
    with torch.set_grad_enabled(setup == "lora"):
        for _ in range(2):
            model(input_ids=create_input_ids())
    assert len(weights) == 6 and max(alive_counts) <= 1


@torch.no_grad()
def test_peft_wrapper_and_its_generate_report_full_paths(no_inductor):
    model = peft.get_peft_model(
        create_tiny_model("mixtral"), peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    )
    model.compile(backend="moe", options={"compile_scope": "moe_layers", "collect_routing_stats": True})
    expected = [f"base_model.model.model.layers.{index}.mlp" for index in range(2)]
    for call in (lambda ids: model.generate(ids, max_new_tokens=1), model):
        call(create_input_ids())
        assert [layer.name for layer in moe_compile.get_last_routing_stats(model).layers] == expected
