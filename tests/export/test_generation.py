"""Exports of language models with a KV cache, run by the generation loop of examples/onnx_generate.py."""

import runpy
from pathlib import Path

import graph_models
import hf_models
import numpy as np
import onnx
import pytest
import torch
from onnx_utils import assert_static

import moe_compile
from moe_compile.cli.main import main

Generator = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "onnx_generate.py"))["OnnxGenerator"]
PROMPTS = [[11, 12, 13, 14, 15, 16], [21, 22, 23]]


def generate_greedy(model, prompts, length, step_count):
    """Generate without a cache, so that the expected tokens do not depend on the export's cache handling."""
    tokens = torch.tensor([[0] * (length - len(prompt)) + prompt for prompt in prompts])
    mask = (tokens != 0).long()
    for _ in range(step_count):
        logits = model(tokens, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
        tokens, mask = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1), torch.cat([mask, mask[:, -1:]], 1)
    return tokens[:, length:].T.tolist()


def test_dropless_export_matches_eager_and_stores_weights_once(tmp_path):
    model = hf_models.create_tiny_model(
        "granitemoe", num_hidden_layers=1, tie_word_embeddings=True, embedding_multiplier=0.1
    )
    model.save_pretrained(tmp_path / "model")
    assert main(["export", str(tmp_path / "model"), str(tmp_path / "onnx")]) == 0
    generate = Generator(tmp_path / "onnx")
    for prompts in (PROMPTS, [[7]]):
        assert np.array(list(generate(prompts, 12))).tolist() == generate_greedy(model, prompts, len(prompts[0]), 12)
    assert_stored_once(model, tmp_path / "onnx")
    graph = onnx.load(tmp_path / "onnx" / "decoder_with_past_model.onnx").graph
    inputs = ["input_ids", "attention_mask", "position_ids", "past_key_values.0.key", "past_key_values.0.value"]
    assert [info.name for info in graph.input] == inputs
    assert [output.name for output in graph.output] == ["logits", "present.0.key", "present.0.value"]


def test_static_cache_with_sliding_window_matches_eager(tmp_path):
    model = hf_models.create_tiny_model("mixtral", num_hidden_layers=1, sliding_window=4)
    sizes = {"batch_size": 2, "prompt_length": 8, "max_length": 16}
    summary = moe_compile.export_onnx_generation(model, tmp_path, capacity_factor=3.0, **sizes)  # C = T: no drops
    for graph in summary.files[1:]:
        assert_static(graph)
    assert_stored_once(model, tmp_path)
    assert np.array(list(Generator(tmp_path)(PROMPTS, 100))).tolist() == generate_greedy(model, PROMPTS, 8, 9)


def assert_stored_once(model, directory):
    graphs = [onnx.load(path, load_external_data=False).graph for path in directory.glob("*.onnx")]
    assert len(graphs) == 2 and len(list(directory.iterdir())) == 3
    assert max(len(tensor.raw_data) for graph in graphs for tensor in graph.initializer) <= 1024
    assert (directory / "weights.data").stat().st_size <= sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize(
    ("create_model", "sizes", "message"),
    [
        (graph_models.Gather, (1, 4, 8), "not a transformers"),
        (lambda: hf_models.create_tiny_model("mixtral").model, (1, 4, 8), "no logits"),
        (graph_models.Gather, (0, 4, 8), "batch_size=0"),
        (graph_models.Gather, (1, 4.0, 8), "prompt_length=4.0"),
        (graph_models.Gather, (1, 8, 8), "greater than prompt_length"),
    ],
)
def test_invalid_arguments_write_nothing(create_model, sizes, message, tmp_path):
    sizes = dict(zip(("batch_size", "prompt_length", "max_length"), sizes, strict=True))
    with pytest.raises(moe_compile.MoECompileError, match=message):
        moe_compile.export_onnx_generation(create_model(), tmp_path / "new", **sizes)
    assert not list(tmp_path.iterdir())
