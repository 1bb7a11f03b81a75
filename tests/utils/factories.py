"""Factories of descriptions with random parameters, for tests of the operator and its kernels."""

import torch

from moe_compile.description import Activation, ExpertsSpec, ExpertWeight, Projection, Ref, Step
from moe_compile.kernels import reference
from moe_compile.ops import fused_experts

SWIGLU = Activation(2, (Step("silu.default", (Ref(0),)), Step("mul.Tensor", (Ref(2), Ref(1)))))
GELU = Activation(1, (Step("gelu.default", (Ref(0),), (("approximate", "tanh"),)),))
CLAMPED = Activation(
    2,
    (
        Step("clamp.default", (Ref(0), None, 0.7)),
        Step("clamp.default", (Ref(1), -0.7, 0.7)),
        Step("mul.Tensor", (Ref(2), 1.702)),
        Step("sigmoid.default", (Ref(4),)),
        Step("mul.Tensor", (Ref(2), Ref(5))),
        Step("add.Tensor", (Ref(3), 1)),
        Step("mul.Tensor", (Ref(7), Ref(6))),
    ),
)


def make_experts(
    E, H, I, activation=SWIGLU, *, out=None, packing="halves", transposed=False, bias=False, per_expert=False,
    score_first=False, dtype=torch.float32, device="cpu",
):  # fmt: skip
    """Return (experts, params). `packing` of gate and up is "halves", "interleaved" or "separate"."""
    params = []

    def add_parameter(*shape, scale):
        param_index = len(params)
        values = (torch.randn(E, *shape) * scale).to(device, dtype)
        params.extend([value.clone() for value in values] if per_expert else [values])
        return param_index, None if per_expert else values[0].numel()

    def make_projections(matrix_count, rows, columns):
        total_rows = matrix_count * rows
        weight_index, weight_stride = add_parameter(
            *((columns, total_rows) if transposed else (total_rows, columns)), scale=columns**-0.5
        )
        row_stride, column_stride = (1, total_rows) if transposed else (columns, 1)
        bias_index, bias_stride = add_parameter(total_rows, scale=0.5) if bias else (None, None)
        step, spacing = (matrix_count, 1) if packing == "interleaved" else (1, rows)
        strides, offset = (step * row_stride, column_stride), spacing * row_stride
        return [
            Projection(
                ExpertWeight(weight_index, (rows, columns), strides, index * offset, weight_stride),
                ExpertWeight(bias_index, (rows,), (step,), index * spacing, bias_stride) if bias else None,
            )
            for index in range(matrix_count)
        ]

    groups = [1] * activation.arity if packing == "separate" else [activation.arity]
    ups = tuple(up for matrix_count in groups for up in make_projections(matrix_count, I, H))
    return ExpertsSpec(E, ups, activation, *make_projections(1, out or H, I), score_first), params


def make_routing(T, E, k, device="cpu"):
    topk_weights, topk_ids = torch.randn(T, E).softmax(-1).topk(k)
    return topk_ids.to(device), topk_weights.to(device)


def compute_relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-30))


TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_matches_reference(
    x, topk_ids, topk_weights, params, experts, *, capacity=None, kernels="auto", backward=True, tolerance_factor=1
):
    """Compare the operator's output and every gradient with the reference in fp64."""
    leaves = [tensor.detach().requires_grad_(backward) for tensor in (x, topk_weights, *params)]
    exact_leaves = [tensor.detach().double().requires_grad_(backward) for tensor in leaves]
    y = fused_experts.layer(leaves[0], topk_ids, leaves[1], leaves[2:], experts.encode(), capacity, kernels)
    expected = reference.compute_layer(exact_leaves[0], topk_ids, exact_leaves[1], exact_leaves[2:], experts)
    assert (y.dtype, y.shape) == (x.dtype, expected.shape)
    pairs = [("y", y, expected)]
    if backward:
        grad = torch.randn_like(y)
        names = ["grad x", "grad weights", *(f"grad params[{index}]" for index in range(len(params)))]
        grads = torch.autograd.grad(expected, exact_leaves, grad.double(), materialize_grads=True)
        pairs += zip(names, torch.autograd.grad(y, leaves, grad), grads, strict=True)
    for name, actual, exact in pairs:
        error = compute_relative_error(actual.detach(), exact.detach())
        assert error <= tolerance_factor * TOLERANCE[x.dtype], f"{name} has a relative error of {error:.2g}"
