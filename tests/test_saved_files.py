"""Files that earlier releases saved still load, and give the same results. tests/data has one directory per release."""

from pathlib import Path

import pytest
import torch

import moe_compile
from moe_compile.cli.main import main

DATA_DIRECTORY = Path(__file__).with_name("data")


def get_test_id(path):
    return str(path.relative_to(DATA_DIRECTORY))


@pytest.mark.parametrize("path", sorted(DATA_DIRECTORY.glob("*/*.pt")), ids=get_test_id)
def test_pickled_model_gives_saved_output(path, no_inductor):
    saved = torch.load(path, weights_only=False)
    torch.testing.assert_close(saved["model"](saved["x"]), saved["y"])


@pytest.mark.parametrize("path", sorted(DATA_DIRECTORY.glob("*/shared_experts.pt")), ids=get_test_id)
def test_state_dict_loads_into_new_layer(path):
    saved, layer = torch.load(path, weights_only=False), moe_compile.nn.MoE(4, 6, 4, 2, shared_experts=1).eval()
    layer.load_state_dict(saved["state_dict"])
    torch.testing.assert_close(layer(saved["x"]), saved["y"])


@pytest.mark.parametrize("path", sorted(DATA_DIRECTORY.glob("*/program.pt2")), ids=get_test_id)
def test_exported_program_gives_saved_output(path):
    saved = torch.load(DATA_DIRECTORY / "0.2" / "prepared.pt", weights_only=False)
    torch._dynamo.lookup_backend("moe")  # registers `moe_compile::layer`
    torch.testing.assert_close(torch.export.load(path).module()(saved["x"]), saved["y"])


def test_benchmark_results_print_as_table(capsys):
    assert main(["bench", str(DATA_DIRECTORY / "0.2" / "results.jsonl")]) == 0
    assert "geometric mean 0.15×" in capsys.readouterr().out
