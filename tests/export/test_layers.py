"""Exported layers of every idiom and model family, run in onnxruntime on inputs other than the example."""

import graph_models
import hf_models
import loop_models
import onnx
import pytest
import torch
from graph_models import H
from onnx_utils import assert_close, assert_static, create_counting_reference, load_onnx, run_openvino
from torch import nn

import moe_compile
from moe_compile.export.onnx import expert_lowering

pytestmark = pytest.mark.usefixtures("cached_matches")

LOOPS = [
    loop_models.WhereLoop,
    loop_models.SkipByCounts,
    loop_models.ActiveExpertsStacked,
    loop_models.RepeatInterleaveLoop,
    loop_models.SortAndSplit,
]


class ParallelLayers(nn.ModuleList):
    """Applies each layer to the same input, so that many layers share the fixed cost of one export."""

    def forward(self, x):
        return [layer(x) for layer in self]


class MaskedLayers(ParallelLayers):
    def forward(self, x, attention_mask):
        return super().forward(x)


def create_inputs(*shape):
    """Return a random input, and one of identical tokens, which are all routed to the same experts."""
    return [torch.randn(*shape, H), torch.randn(H).repeat(*shape, 1)]


@pytest.mark.parametrize("layer_classes", [graph_models.FUSED, LOOPS], ids=["graphs", "loops"])
def test_capped_idioms_match_reference(layer_classes, tmp_path):
    model, path = ParallelLayers(layer_class() for layer_class in layer_classes).eval(), tmp_path / "model.onnx"
    summary = moe_compile.export_onnx(model, (torch.randn(2, 7, H),), path, capacity_factor=1.0)
    assert [layer.name for layer in summary.layers] == [str(index) for index in range(len(layer_classes))]
    assert_static(path)
    run, reference = load_onnx(path), create_counting_reference(model, {"capacity_factor": 1.0})
    for x, has_ties in zip(create_inputs(2, 7), (False, True), strict=True):
        (*actual, dropped), (expected, drop_counts) = run(x), reference(x)
        assert dropped.dtype == torch.int64 and sum(drop_counts) > 0
        for index, layer_class in enumerate(layer_classes):
            if not (has_ties and "ExpertChoice" in layer_class.__name__):  # its top-k may take any of the equal tokens
                assert_close(actual[index], expected[index])
                assert dropped[index] == drop_counts[index]


@pytest.mark.parametrize(("length", "matmuls_per_expert"), [(3, 2), (20, 3)], ids=["light load", "heavy load"])
def test_dropless_export_matches_eager_at_any_size(length, matmuls_per_expert, tmp_path):
    layer_classes = [
        graph_models.GatherInterleaved,
        graph_models.DenseScoreFirst,
        graph_models.OneHotPerSequence,
        loop_models.SkipByCounts,
    ]
    if length != 3:
        layer_classes[2:] = [loop_models.ProportionalCapacityLoop]  # its capacity depends on len(x)
    model, path = ParallelLayers(layer_class() for layer_class in layer_classes).eval(), tmp_path / "model.onnx"
    sizes = {"x": {0: "batch", 1: torch.export.Dim("length")}}
    moe_compile.export_onnx(model, (torch.randn(2, length, H),), path, dynamic_shapes=sizes)
    graph = onnx.load(path).graph
    assert (
        sum(node.op_type == "Gemm" and node.name.startswith("0/") for node in graph.node)
        == matmuls_per_expert * graph_models.E
    )
    assert [dim.dim_param for dim in graph.input[0].type.tensor_type.shape.dim] == ["batch", "length", ""]
    assert [output.name for output in graph.output] == [f"output.{index}" for index in range(len(layer_classes))]
    run = load_onnx(path)
    for x in (*create_inputs(1, 1), *create_inputs(3, 50)):
        assert_close(run(x), model(x))
    assert_close(run_openvino(path, x), model(x))


@pytest.mark.parametrize(
    "settings",
    [
        {"capacity_factor": 0.9, "priority": "score", "overflow": "reroute", "renormalize": True},
        {"capacity_factor": 9.0, "eval_capacity_factor": 0.7, "priority": "choice", "rounding": "ceil"},
        {"capacity_factor": 0.1, "min_capacity": 2, "priority": "token", "scope": "sequence"},
        {"expert_capacity": 3, "scope": "sequence", "overflow": "reroute"},
    ],
    ids=str,
)
def test_capacity_options_and_padding_match_reference_in_both_runtimes(settings, tmp_path):
    model, path = MaskedLayers([graph_models.Gather()]).eval(), tmp_path / "model.onnx"
    moe_compile.export_onnx(model, (torch.randn(3, 9, H), torch.ones(3, 9, dtype=torch.long)), path, options=settings)
    assert_static(path)
    inputs = (torch.randn(3, 9, H) + torch.randn(H), (torch.arange(9) >= torch.tensor([[0], [3], [9]])).long())
    (expected,), drop_counts = create_counting_reference(model, settings)(*inputs)
    assert drop_counts[0] > 0
    assert_close(load_onnx(path)(*inputs), [expected, torch.tensor(drop_counts)])
    assert_close(run_openvino(path, *inputs), [expected, torch.tensor(drop_counts)])


@pytest.mark.parametrize("block_count", [1, 3])
def test_few_tokens_read_only_selected_experts(block_count, tmp_path, monkeypatch):
    monkeypatch.setattr(expert_lowering, "_MAX_GATHER_BYTES", 4 * H * graph_models.I // block_count + 1)
    model, path = (
        ParallelLayers([graph_models.GatherInterleaved(), graph_models.DenseScoreFirst()]).eval(),
        tmp_path / "model.onnx",
    )
    moe_compile.export_onnx(model, (torch.randn(2, 1, H),), path, options={"expert_capacity": 1})
    assert_static(path)
    graph = onnx.load(path).graph
    gathered = {node.output[0] for node in graph.node if node.op_type == "Gather"}
    matmuls = [node for node in graph.node if node.op_type == "Gemm" and node.input[1] in gathered]
    assert len(matmuls) == 2 * 3 * (2 * graph_models.K) * block_count  # layers · matrices · assignments · blocks
    run, reference = load_onnx(path), create_counting_reference(model, {"expert_capacity": 1})
    for x in create_inputs(2, 1):
        expected, drop_counts = reference(x)
        assert_close(run(x), [*expected, torch.tensor(drop_counts)])
    assert drop_counts == [graph_models.K] * 2
    assert_close(run_openvino(path, x), [*expected, torch.tensor(drop_counts)])


@pytest.mark.parametrize("settings", [{"capacity_factor": 0.5}, {}], ids=["capped", "dropless"])
def test_nan_does_not_spread_to_other_tokens(settings, tmp_path):
    model, path = moe_compile.nn.MoE(H, 8, 6, 2).eval(), tmp_path / "model.onnx"
    moe_compile.export_onnx(model, (torch.randn(12, H),), path, options=settings)
    x = torch.randn(12, H)
    x[0] = torch.nan  # the row that empty slots repeat
    assert load_onnx(path)(x)[0][1:].isfinite().all()


@pytest.mark.parametrize("family", hf_models.FAMILIES)
def test_capped_model_family_matches_reference(family, tmp_path):
    model, path = hf_models.create_tiny_model(family, num_hidden_layers=1), tmp_path / "model.onnx"
    mask = torch.ones(2, 7, dtype=torch.long)
    moe_compile.export_onnx(
        model, (hf_models.create_input_ids(),), path, kwargs={"attention_mask": mask}, capacity_factor=1.0
    )
    assert [output.name for output in onnx.load(path).graph.output] == ["logits", "moe_dropped"]
    assert_static(path)
    mask[0, :2] = 0
    run, reference = load_onnx(path), create_counting_reference(model, {"capacity_factor": 1.0})
    for tokens in (hf_models.create_input_ids(), torch.full((2, 7), 5)):
        expected, drop_counts = reference(tokens, attention_mask=mask, use_cache=False)
        assert_close(run(tokens, mask), [expected.logits, torch.tensor(drop_counts)])
    assert drop_counts[0] > 0
