"""The persistent kernels, which a tile table selects."""

import dataclasses

import pytest
import torch
from factories import GELU

from moe_compile.kernels.triton.heuristics import TIERS, LayerTiles, Tile
from moe_compile.ops import fused_experts

pytest.importorskip("triton.language")
from moe_compile.kernels.triton import device_properties

LAYERS = {
    "adjacent": {"bias": True},
    "interleaved": {"packing": "interleaved", "transposed": True, "bias": True, "dtype": torch.bfloat16},
    "separate": {"packing": "separate", "transposed": True},
    "ungated": {"activation": GELU, "out": 200, "score_first": True},
}


@pytest.fixture
def persistent_table(device, monkeypatch):
    gpu = device_properties.get_device_properties(torch.empty(0, device=device).device)
    if not gpu.has_tma:
        pytest.skip("needs TMA")
    table = dict.fromkeys(TIERS, LayerTiles(*[Tile(64, 128, 64, 4, 3, 2, tma=True, persistent=True)] * 4))
    gpu = dataclasses.replace(gpu, num_sms=2, table=table)
    monkeypatch.setattr(device_properties, "get_device_properties", lambda _: gpu)


@pytest.mark.sanitized
@pytest.mark.parametrize("name", LAYERS)
def test_ragged_layers_match_reference(assert_correct, make_call, planned_kernels, persistent_table, name):
    x, topk_ids, topk_weights, params, experts = make_call(
        90, E=4, H=136, I=152, **{"dtype": torch.float16, **LAYERS[name]}
    )
    topk_ids[topk_ids == 2] = 0  # expert 2 is empty, and expert 0 has two blocks
    topk_ids[0] = 4
    assert_correct(x, topk_ids, topk_weights, params, experts)
    assert planned_kernels >= {"_persistent_up_kernel", "_persistent_down_kernel", "_persistent_weight_gradient_kernel"}


def test_results_are_bitwise_deterministic_and_nan_is_isolated(make_call, poisoned_buffers, persistent_table):
    x, topk_ids, topk_weights, params, experts = make_call(30, k=1, H=128, I=128, dtype=torch.float16)
    topk_ids[:, 0], x[1] = torch.arange(30) % 3, torch.nan

    def run_step():
        leaves = [tensor.detach().requires_grad_() for tensor in (x, topk_weights, *params)]
        y = fused_experts.layer(leaves[0], topk_ids, leaves[1], leaves[2:], experts.encode(), None, "triton")
        return y.detach(), *torch.autograd.grad(y, leaves, torch.ones_like(y))

    results = run_step()
    torch.testing.assert_close(run_step(), results, rtol=0, atol=0, equal_nan=True)
    for result in results:
        assert result.isnan().flatten(1).any(1).nonzero().tolist() == [[1]]
