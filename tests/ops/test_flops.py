"""`FlopCounterMode` on the operators, and backward passes that request only some gradients."""

import pytest
import torch
from factories import GELU, SWIGLU, make_experts, make_routing
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.flop_counter import FlopCounterMode

from moe_compile.kernels import reference
from moe_compile.nn import MoE
from moe_compile.ops import fused_experts
from moe_compile.ops.linear import linears

T, H, I, E, K = 16, 8, 12, 4, 2
MATMUL_FLOPS = 2 * T * K * H * I


def count_flops(function, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        result = function(*args, **kwargs)
    return counter.get_total_flops(), result


@pytest.mark.parametrize(
    "layout",
    [
        {"activation": SWIGLU},
        {"activation": GELU, "out": 6, "bias": True},
        {"packing": "separate", "per_expert": True},
        {"score_first": True},
    ],
)
def test_flops_and_partial_gradients_match_reference(layout):
    experts, params = make_experts(E, H, I, **layout)
    topk_ids, topk_weights = make_routing(T, E, K)
    x, topk_weights, *params = (tensor.requires_grad_() for tensor in (torch.randn(T, H), topk_weights, *params))
    arguments = x, topk_ids, topk_weights, params
    actual_flops, actual = count_flops(fused_experts.layer, *arguments, experts.encode(), None, "torch")
    expected_flops, expected = count_flops(reference.compute_layer, *arguments, experts)
    assert actual_flops == expected_flops > 0
    with torch.inference_mode():
        assert count_flops(fused_experts.layer, *arguments, experts.encode(), None, "torch")[0] == expected_flops

    up, down = ([params[i] for i in item.weight.get_param_indices(E)] for item in (experts.ups[0], experts.down))
    for inputs in ([x, topk_weights, *params], [x], params, up, down):
        actual_flops, actual_grads = count_flops(torch.autograd.grad, actual.sum(), inputs, retain_graph=True)
        expected_flops, expected_grads = count_flops(torch.autograd.grad, expected.sum(), inputs, retain_graph=True)
        assert actual_flops == expected_flops
        torch.testing.assert_close(actual_grads, expected_grads)
        torch.testing.assert_close(torch.autograd.grad(actual.sum(), inputs, create_graph=True), expected_grads)


def test_capacity_limits_flops():
    experts, params = make_experts(E, H, I)
    topk_ids = torch.arange(T * K).view(T, K)  # only the first E assignments have an expert
    arguments = torch.randn(T, H), topk_ids, torch.ones(T, K), params, experts.encode()
    assert count_flops(fused_experts.layer, *arguments, 2, "torch")[0] == 6 * E * 2 * H * I


def test_linears_flops():
    x, *weights = (torch.empty(rows, H, device="meta") for rows in (T, 3, 5))
    assert count_flops(linears, x, weights, [None, None])[0] == 2 * T * H * (3 + 5)


def test_split_backward_computes_each_gradient_once():
    layer = MoE(H, I, E, K).double()  # float64 needs no generated kernels
    x, grad_y = torch.randn(T, H, dtype=torch.float64, requires_grad=True), torch.randn(T, H, dtype=torch.float64)
    leaves, router_flops = [x, *layer.parameters()], 2 * T * H * E
    expected, y = torch.autograd.grad(layer(x), leaves, grad_y), layer(x).clone()

    flops, (_, groups) = count_flops(stage_backward_input, [y], [grad_y], [x], layer.parameters())
    assert flops == 3 * MATMUL_FLOPS + router_flops
    flops, _ = count_flops(stage_backward_weight, layer.parameters(), groups)
    assert flops == (3 + 1) * MATMUL_FLOPS + router_flops  # the gradient of `hidden` is not saved between the passes
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(expected))
