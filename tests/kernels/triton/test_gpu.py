"""Tests that require a GPU."""

import pytest
import torch
import torch.nn.functional as F
from factories import assert_matches_reference, compute_relative_error, make_routing

from moe_compile.kernels import reference
from moe_compile.ops import fused_experts

pytestmark = pytest.mark.gpu

GRANITE = {"E": 32, "k": 8, "H": 1024, "I": 512, "dtype": torch.bfloat16}
GPT_OSS_LAYOUT = {"packing": "interleaved", "transposed": True, "bias": True}


def run_step(x, topk_ids, topk_weights, params, experts, capacity=None, kernels="auto"):
    """Run inference, then a forward and a backward. Return the inference output and the gradients."""
    call = (x, topk_ids, topk_weights, params, experts.encode(), capacity, kernels)
    with torch.no_grad():
        y = fused_experts.layer(*call)
    return y, *torch.autograd.grad(fused_experts.layer(*call), [x, topk_weights, *params], y)


def require_grads(x, topk_ids, topk_weights, params, experts):
    for tensor in (x, topk_weights, *params):
        tensor.requires_grad_()
    return x, topk_ids, topk_weights, params, experts


@pytest.mark.parametrize("T", [1, 16, 30, 200, 4100])
@pytest.mark.parametrize("options", [{}, GPT_OSS_LAYOUT, {"per_expert": True, "score_first": True}], ids=str)
def test_granite_shape_matches_reference(assert_correct, make_call, T, options):
    call = make_call(T, **GRANITE, **options)
    assert_correct(*call, backward=False)
    assert_correct(*call)


def test_fp32_does_not_use_tf32(assert_correct, make_call):
    assert_correct(*make_call(1000, **{**GRANITE, "dtype": torch.float32}))


@pytest.mark.parametrize("T", [8, 200])
def test_torch_kernels_are_bitwise_deterministic(make_call, T):
    """Use float32, so that no final rounding hides the order of a token's sum."""
    x, topk_ids, topk_weights, params, experts = make_call(T, **{**GRANITE, "dtype": torch.float32})
    topk_ids[:, 1] = topk_ids[:, 0]
    call = require_grads(x, topk_ids, topk_weights, params, experts)
    assert_matches_reference(*call, kernels="torch")
    expected = run_step(*call, kernels="torch")
    for _ in range(10):
        assert all(map(torch.equal, run_step(*call, kernels="torch"), expected))


@pytest.mark.parametrize("capacity", [None, 200])
@pytest.mark.parametrize("per_expert", [False, True])
def test_step_makes_no_host_sync(make_call, per_expert, capacity):
    call = require_grads(*make_call(200, **GRANITE, per_expert=per_expert))
    run_step(*call, capacity)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_step(*call, capacity)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("T", [1, 4100])
@pytest.mark.parametrize("per_expert", [False, True])
def test_cuda_graph_replay_uses_new_routing(make_call, per_expert, T):
    call = require_grads(*make_call(T, **GRANITE, per_expert=per_expert))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step(*call)
    with torch.cuda.graph(graph, stream=stream):
        captured = run_step(*call)
    for _ in range(2):
        call[1].copy_(make_routing(T, 32, 8, "cuda")[0])
        graph.replay()
        assert all(map(torch.equal, captured, run_step(*call)))


def test_kernels_launch_on_input_device(make_call):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, topk_ids, topk_weights, params, experts = make_call(200, **GRANITE)
    y = fused_experts.layer(
        x.cuda(1), topk_ids.cuda(1), topk_weights.cuda(1), [param.cuda(1) for param in params], experts.encode()
    )
    assert compute_relative_error(y.cuda(0), reference.compute_layer(x, topk_ids, topk_weights, params, experts)) < 3e-2


class GatherLayer(torch.nn.Module):
    def __init__(self, E, k, H, I, dtype):
        super().__init__()
        self.k = k
        self.router = torch.nn.Parameter(torch.randn(E, H) * H**-0.5)
        self.gate_up = torch.nn.Parameter((torch.randn(E, 2 * I, H) * H**-0.5).to(dtype))
        self.down = torch.nn.Parameter((torch.randn(E, H, I) * I**-0.5).to(dtype))

    def forward(self, x):
        topk_logits, topk_ids = F.linear(x.float(), self.router).topk(self.k)
        gate, up = torch.einsum("th,tkih->tki", x, self.gate_up[topk_ids]).chunk(2, -1)
        out = torch.einsum("tki,tkhi->tkh", F.silu(gate) * up, self.down[topk_ids])
        return (out * topk_logits.softmax(-1).to(x.dtype)[..., None]).sum(1)


@pytest.mark.parametrize("T", [1, 64])
def test_reduce_overhead_replays_kernels(monkeypatch, T):
    from moe_compile.kernels.triton import target

    calls, forward = [], target.forward
    monkeypatch.setattr(target, "forward", lambda *args: calls.append(None) or forward(*args))
    layer = GatherLayer(**GRANITE).cuda()
    compiled = torch.compile(layer, backend="moe", mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for _ in range(6):
            x = torch.randn(T, 1024, device="cuda", dtype=torch.bfloat16)
            assert compute_relative_error(compiled(x), layer(x)) < 3e-2
    assert 0 < len(calls) < 6  # a replay runs no Python
