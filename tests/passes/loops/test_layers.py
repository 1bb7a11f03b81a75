"""Loop layers are fused in one graph, and match eager at token counts far from the first call's."""

import copy

import graph_models
import hf_models
import loop_models
import pytest
import torch
import transformers
from assertions import assert_same_as_eager, fuse_without_inductor
from graph_models import E, H, K

import moe_compile


def assert_fused(model, inputs, expected_names):
    compiled, fused, declined = fuse_without_inductor(model, dynamic=True)
    for x in inputs:
        fused.clear()
        assert_same_as_eager(compiled, model, x)
        assert (fused, declined) == (expected_names, [])


@pytest.mark.parametrize("layer_class", loop_models.LIFTABLE_LAYERS)
def test_loop_matches_eager_without_graph_breaks(layer_class):
    torch._dynamo.utils.counters.clear()
    assert_fused(layer_class(), [torch.randn(2, 7, H), torch.randn(3, 45, H)], [""])
    assert not torch._dynamo.utils.counters["graph_break"]


def test_training_and_evaluation_loops_are_lifted_separately():
    model, x = loop_models.RepeatOrSort(), torch.randn(2, 7, H)
    compiled, fused, declined = fuse_without_inductor(model)
    for training in (False, True, False):
        assert_same_as_eager(compiled, model.train(training), x)
        assert compiled(x).requires_grad == training
    assert (len(fused), declined) == (6, [])


class LoadCountingLoop(graph_models.PerExpert):
    def __init__(self):
        super().__init__()
        self.register_buffer("total_load", torch.zeros(E))
        self.last_load = torch.zeros(E, dtype=torch.long)

    def forward(self, x):
        topk_ids, topk_weights = self.route(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            mask = (topk_ids == index).any(-1)
            self.last_load[index] = mask.sum()
            if mask.any():
                y[mask] += expert(x[mask]) * topk_weights[topk_ids == index][:, None]
                if self.training:
                    self.total_load[index] += mask.sum().item()
        return y


def test_lifted_loop_updates_load_counters():
    model = LoadCountingLoop()
    eager_model = copy.deepcopy(model)
    compiled, fused, declined = fuse_without_inductor(model, dynamic=True)
    for seq_len, training in ((9, True), (2, True), (5, False)):
        x = torch.randn(2, seq_len, H)
        model.train(training), eager_model.train(training)
        torch.testing.assert_close(
            (compiled(x), model.total_load, model.last_load),
            (eager_model(x), eager_model.total_load, eager_model.last_load),
        )
    assert (len(fused), declined) == (3, [])


def create_dbrx_layer():
    config = transformers.DbrxConfig(
        vocab_size=96, d_model=32, n_heads=2, n_layers=1,
        attn_config={"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        ffn_config={"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2, "hidden_size": 32},
    )  # fmt: skip
    return transformers.DbrxModel(config).blocks[0].ffn


def create_jetmoe_layer():
    config = transformers.JetMoeConfig(vocab_size=96, hidden_size=32, intermediate_size=48, num_hidden_layers=1)
    return transformers.JetMoeModel(config).layers[0].mlp


def create_switch_layer():
    config = transformers.SwitchTransformersConfig(
        vocab_size=96, d_model=32, d_ff=48, num_layers=1, num_sparse_encoder_layers=1, num_experts=4, expert_capacity=3
    )
    return transformers.models.switch_transformers.modeling_switch_transformers.SwitchTransformersSparseMLP(config)


def create_layer_factory(family):
    return lambda: hf_models.create_tiny_model(family, "eager", num_hidden_layers=1).model.layers[0].mlp


@pytest.mark.parametrize(
    "create_layer",
    [
        create_dbrx_layer,
        create_jetmoe_layer,
        create_switch_layer,
        create_layer_factory("deepseek_v3"),
        create_layer_factory("gpt_oss"),
    ],
    ids=["dbrx", "jetmoe", "switch", "deepseek_v3", "gpt_oss"],
)
def test_transformers_loop_is_fused(create_layer):
    assert_fused(
        hf_models.reinitialize_parameters(create_layer()).eval(), [torch.randn(2, 3, 32), torch.randn(3, 40, 32)], [""]
    )


def test_fused_layers_are_named_by_module_path():
    model = hf_models.create_tiny_model("mixtral", "eager")
    assert_fused(model, [hf_models.create_input_ids()], [f"model.layers.{index}.mlp" for index in range(2)])


def test_explain_reports_loop_capacity():
    report = moe_compile.explain(loop_models.FixedCapacityLoop(), (torch.randn(2, 40, H),))
    assert [(layer.num_experts, layer.top_k, layer.capacity) for layer in report.fused] == [(E, K, 20)]


def test_capacity_on_loop_matches_capacity_on_graph_layer():
    loop, gather, x = loop_models.ActiveExpertsStacked(), graph_models.Gather(), torch.randn(2, 9, H)
    gather.load_state_dict(loop.state_dict())
    options = {"capacity_factor": 0.7, "overflow": "reroute", "scope": "sequence"}
    capped = moe_compile.reference(loop, options)(x)
    torch.testing.assert_close(capped, moe_compile.reference(gather, options)(x))
    assert not torch.allclose(capped, loop(x), atol=1e-3)


def test_backend_compiles_loop_with_fullgraph_on_first_call():
    model, x = loop_models.SkipByCounts().eval(), torch.randn(2, 7, H)
    compiled = torch.compile(model, backend="moe", fullgraph=True, options={"strict": True})
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))


def test_prepared_loop_exports():
    model, x = loop_models.SortAndConcatenate().eval(), torch.randn(2, 7, H)
    program = torch.export.export(moe_compile.prepare(model, (x,)), (x,), strict=False)
    assert "moe_compile.layer" in program.graph_module.code
    new_x = torch.randn_like(x)
    torch.testing.assert_close(program.module()(new_x), model(new_x))
