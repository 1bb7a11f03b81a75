"""The decomposition of a router's `topk`."""

import pytest
import torch
from hf_models import create_input_ids, create_tiny_model
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode

from moe_compile.passes.graph.top_k import _decompose_top_k, select_top_k


def draw_tied_scores(row_count, row_length, dtype, device):
    scores = torch.randn(row_count, row_length, device=device).mul(2).round() + 0.0  # no negative zero
    special = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf], device=device)
    scores[::3, 1:5] = special[torch.randint(4, (len(scores[::3]), 4), device=device)]
    scores[1] = -torch.inf
    return scores.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("row_length", "k"), [(5, 5), (8, 1), (60, 6), (1024, 16)])
def test_lowest_index_wins_ties_and_nan_is_largest(dtype, row_length, k):
    scores = draw_tied_scores(50, row_length, dtype, "cpu")
    expected = scores.sort(dim=-1, descending=True, stable=True)
    values, indices = select_top_k(scores, k)
    assert torch.equal(indices, expected.indices[:, :k])
    torch.testing.assert_close(values, expected.values[:, :k], rtol=0, atol=0, equal_nan=True)


def test_decomposition_declines_unsupported_arguments():
    with FakeTensorMode():
        scores = torch.empty(40, 2000, device="cuda")
        short_rows = scores.new_empty(40, 30)
        assert [tensor.shape for tensor in _decompose_top_k(short_rows, 3, 1)] == [(40, 3), (40, 3)]
        for arguments in [
            (scores, 3),
            (short_rows, 17),
            (short_rows, 0),
            (short_rows, 3, 0),
            (short_rows, 3, -1, False),
            (short_rows.double(), 3),
            (torch.empty(40, 30), 3),
        ]:
            assert _decompose_top_k(*arguments) is NotImplemented


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("row_count", "row_length", "k", "dtype"), [(3, 8, 2, torch.bfloat16), (5000, 512, 10, torch.float32)]
)
def test_compiled_choice_equals_aten_with_ties(row_count, row_length, k, dtype):
    scores = draw_tied_scores(row_count, row_length, dtype, "cuda")
    actual = torch.compile(select_top_k)(scores, k)[1]
    assert torch.equal(actual.sort().values, scores.topk(k).indices.sort().values)


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_compiled_router_calls_no_aten_topk(family):
    model, ids = create_tiny_model(family, num_hidden_layers=1).cuda(), create_input_ids().cuda()
    output, (code,) = run_and_get_code(torch.compile(model, backend="moe"), ids, use_cache=False)
    torch.testing.assert_close(output.logits, model(ids, use_cache=False).logits, atol=1e-3, rtol=1e-3)
    assert "moe_compile.experts" in code
    assert "aten.topk.default(" not in code
