"""Fused layers in training: autocast, checkpointing, LoRA, DDP and FSDP2."""

import copy

import graph_models
import pytest
import torch
import torch.distributed as dist
from assertions import assert_same_as_eager, fuse_without_inductor, run_forward_backward
from factories import compute_relative_error
from graph_models import H
from hf_models import SIZES, create_input_ids, create_tiny_model
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import moe_compile
from moe_compile.testing import assert_matches_eager

STRICT = {"strict": True}


@pytest.mark.parametrize("layer", graph_models.FUSED)
def test_every_layer_pattern_trains_with_triton_kernels(layer):
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x = layer().to(device), torch.randn(2, 7, H, device=device)
    run, fused, _ = fuse_without_inductor(model, {"kernels": "triton"})
    assert_same_as_eager(run, model, x, tolerance=1e-4)
    assert fused


def test_results_are_bitwise_deterministic(aot_only):
    model, x = graph_models.GatherInterleaved(), torch.randn(3, 50, H)
    compiled = torch.compile(model, backend="moe", options=STRICT)
    first, second = (run_forward_backward(compiled, model, x) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_autocast_keeps_fp32_master_weights(aot_only):
    model, x = graph_models.ModulesAccumulated(), torch.randn(2, 9, H)
    compiled = torch.compile(model, backend="moe", options=STRICT)
    with torch.autocast("cpu"):
        assert_same_as_eager(compiled, model, x, tolerance=4e-2)


class Checkpointed(graph_models.Gather):
    def __init__(self, includes_router):
        super().__init__()
        self.includes_router = includes_router

    def run_experts(self, x, ids, weights):
        return self.combine(self.apply_selected_experts(x, ids), weights)

    def forward(self, x):
        if self.includes_router:
            return checkpoint(graph_models.Gather.forward, self, x, use_reentrant=False)
        flat = x.view(-1, H)
        return checkpoint(self.run_experts, flat, *self.route(flat), use_reentrant=False).view_as(x)


@pytest.mark.parametrize("includes_router", [True, False])
def test_checkpointed_layer_matches_eager(includes_router, aot_only):
    model = Checkpointed(includes_router)
    assert_same_as_eager(
        torch.compile(model, backend="moe", fullgraph=True, options=STRICT), model, torch.randn(2, 9, H)
    )


@pytest.mark.parametrize("options", [STRICT, {"capacity_factor": 0.8}])
def test_transformers_checkpointing_matches_with_aux_loss_and_padding(options, aot_only):
    model = create_tiny_model("mixtral", router_aux_loss_coef=1.0).train()
    eager_model = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    x = create_input_ids(2, 9)
    inputs = {"input_ids": x, "labels": x, "attention_mask": (torch.arange(9) < torch.tensor([[9], [5]])).long()}
    inputs |= {"output_router_logits": True, "use_cache": False}
    actual = torch.compile(model, backend="moe", options=options)(**inputs)
    expected = (eager_model if options is STRICT else moe_compile.reference(eager_model, options))(**inputs)
    torch.testing.assert_close((actual.loss, actual.aux_loss), (expected.loss, expected.aux_loss))
    for result in (actual, expected):
        result.loss.backward()
    for parameter, eager_parameter in zip(model.parameters(), eager_model.parameters(), strict=True):
        assert compute_relative_error(parameter.grad, eager_parameter.grad) < 1e-4


def test_gradients_accumulate_with_frozen_tied_and_empty_experts(aot_only):
    model = graph_models.ModulesStacked()
    model.experts[1] = model.experts[0]
    model.experts[2].requires_grad_(False)
    eager_model = copy.deepcopy(model)
    compiled = torch.compile(model, backend="moe", options=STRICT)
    for x in torch.randn(3, 1, 2, H):
        for run in (compiled, eager_model):
            run(x).transpose(0, 2).square().sum().backward()
    for parameter, eager_parameter in zip(model.parameters(), eager_model.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, eager_parameter.grad)


def test_lora_on_stacked_experts_is_never_bypassed(aot_only):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
    # Only the MoE block: PEFT breaks the graph, and Dynamo would trace again from each enclosing module.
    block = create_tiny_model("mixtral", num_hidden_layers=1).model.layers[0].mlp
    model, x = peft.get_peft_model(block, config), torch.randn(2, 7, SIZES["hidden_size"])
    assert_same_as_eager(torch.compile(model, backend="moe"), model, x, tolerance=2e-4)


def test_lora_on_expert_modules_is_declined():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False)
    model = peft.get_peft_model(graph_models.ModulesStacked(), config)
    run, fused, declined = fuse_without_inductor(model)
    assert_same_as_eager(run, model, torch.randn(2, 9, H))
    assert (fused, len(declined)) == ([], 1)


def test_weights_computed_from_parameters_are_fused():
    model = graph_models.Gather()
    torch.nn.utils.parametrizations.weight_norm(model, "w1")
    run, fused, _ = fuse_without_inductor(model)
    assert_same_as_eager(run, model, torch.randn(2, 9, H))
    assert fused


def test_full_model_under_inductor_matches_eager(no_cpp):
    x = create_input_ids()
    assert_matches_eager(
        create_tiny_model("qwen2_moe", num_hidden_layers=1).train(), (x,), {"labels": x, "use_cache": False}
    )


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_data_parallel_gradients_match_eager(wrapper, aot_only, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = torch.nn.Sequential(graph_models.Gather(), graph_models.ModulesStacked(), graph_models.Gather())
        for layer in model[::2]:  # each matrix fills one of DDP's buckets
            shapes = [(graph_models.E, 3000, H), (graph_models.E, 3000, H), (graph_models.E, H, 3000)]
            layer.w1, layer.w3, layer.w2 = (graph_models.create_weight(*shape, fan_in=shape[-1]) for shape in shapes)
        eager_model = copy.deepcopy(model)
        if wrapper == "ddp":
            wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        else:
            for module in (*model, model):
                wrapped = fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
        compiled = torch.compile(wrapped, backend="moe", options=STRICT)
        for x in torch.randn(2, 1, 2, H):  # most experts get no token
            for run in (compiled, eager_model):
                run(x).square().sum().backward()
        for parameter, eager_parameter in zip(model.parameters(), eager_model.parameters(), strict=True):
            torch.testing.assert_close(
                parameter.grad.full_tensor() if wrapper == "fsdp2" else parameter.grad, eager_parameter.grad
            )
        assert len(aot_only) > 1  # DDP needs several graphs to overlap all-reduce with the backward
    finally:
        dist.destroy_process_group()


def test_dual_level_inside_function_compiled_with_eager_backend(monkeypatch):
    monkeypatch.setattr("moe_compile.torch_compat.derivatives._has_traced_dual_level", False)
    layer = moe_compile.nn.MoE(H, 8, 4, 2).eval().requires_grad_(False)
    x, direction = torch.randn(2, 9, H)

    def compute_tangent(x, direction):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, direction)
            weights, ids = x[:, :4].softmax(1).topk(2)
            return forward_ad.unpack_dual(dual + layer.experts(dual, ids, weights, None)).tangent

    actual = torch.compile(compute_tangent, backend="eager", fullgraph=True)(x, direction)
    torch.testing.assert_close(actual, compute_tangent(x, direction), atol=2e-4, rtol=2e-4)
    assert not moe_compile.torch_compat.is_forward_mode_or_transformed(x)
