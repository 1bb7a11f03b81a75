"""The operator against the reference: the behavior of every target on a CPU, and the paths of `kernels="torch"`."""

import itertools
import random

import pytest
import torch
from factories import CLAMPED, GELU, SWIGLU, assert_matches_reference, make_experts, make_routing

from moe_compile.kernels import reference, registry
from moe_compile.kernels.interface import KernelArgs
from moe_compile.kernels.torch import blas, grouped_gemm
from moe_compile.ops import fused_experts

every_target = pytest.mark.parametrize("kernels", ["torch", "cpu"])


def make_random_args(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    E, H, I, T = rng.choice([1, 3, 7, 60]), rng.randint(2, 20), rng.randint(2, 20), rng.choice([0, 1, 2, 9, 300])
    dtype = rng.choice([torch.float64, torch.float32, torch.float32, torch.float16, torch.bfloat16])
    is_low_precision = dtype.itemsize == 2  # rounding would move values across a clamp's bound
    experts, params = make_experts(
        E, H, I, rng.choice([SWIGLU, GELU] if is_low_precision else [SWIGLU, GELU, CLAMPED]), out=rng.choice([None, 5]),
        packing=rng.choice(["halves", "interleaved", "separate"]), dtype=dtype,
        **{flag: rng.random() < 0.4 for flag in ("transposed", "bias", "per_expert", "score_first")},
    )  # fmt: skip
    topk_ids = torch.randint(-1, E + 2, (T, rng.randint(1, 6)), dtype=rng.choice([torch.int32, torch.int64]))
    return torch.randn(T, H).to(dtype), topk_ids, torch.rand(topk_ids.shape).to(dtype), params, experts


@pytest.mark.parametrize("seed", range(40))
def test_random_layers_match_reference(seed, monkeypatch):
    monkeypatch.setattr(grouped_gemm, "_MAX_SEGMENT_ELEMENTS", [1, 2000, 1 << 19][seed % 3])
    x, topk_ids, topk_weights, params, experts = make_random_args(seed)
    loads = [int((topk_ids == expert).sum()) for expert in range(experts.num_experts)]
    capacity = max(loads) + 1 if seed % 2 else None
    assert_matches_reference(x, topk_ids, topk_weights, params, experts, capacity=capacity, kernels="torch")


@pytest.mark.parametrize("seed", range(12))
def test_reference_target_matches_reference(seed):
    assert_matches_reference(*make_random_args(seed), kernels=registry.REFERENCE)


def test_registered_target_runs_with_its_own_saved_shape(monkeypatch):
    experts, params = make_experts(3, 6, 5)
    x, saved_shapes = torch.randn(7, 6), []
    target = registry.Target(
        "reference", dtypes=(x.dtype,), default_device_type="cpu", get_saved_shape=lambda *_: (2, 9)
    )
    monkeypatch.delitem(registry.TARGETS, "cpu")
    monkeypatch.setitem(registry.TARGETS, "custom", target)
    targets = [registry.choose_target("auto", x.device, dtype, experts) for dtype in (x.dtype, torch.float16)]
    assert targets == ["custom", "torch"]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_shapes.append(tensor.shape) or tensor, lambda tensor: tensor
    ):
        assert_matches_reference(x, *make_routing(7, 3, 2), params, experts)
    assert (2, 9) in saved_shapes


class NonCpuTensor(torch.Tensor):
    is_cpu = False


def test_combine_of_other_devices_sums_repeated_tokens():
    experts, params = make_experts(3, 6, 5)
    x, topk_ids = torch.randn(7, 6), torch.randint(3, (7, 5))
    (segment,) = grouped_gemm.split_into_segments(KernelArgs(x, topk_ids, torch.rand(7, 5), params, experts, None))
    y = torch.zeros_like(x)
    segment.scatter_add(segment.gather_rows(x), y.as_subclass(NonCpuTensor))
    torch.testing.assert_close(y, 5 * x)


def test_large_weights_are_upcast_tile_by_tile(monkeypatch):
    monkeypatch.setattr(blas, "_TILE_ELEMENTS", 1)
    for transposed, token_count in itertools.product([False, True], [5, 500]):
        experts, params = make_experts(2, 300, 270, transposed=transposed, dtype=torch.float16)
        x = torch.randn(token_count, 300).half()
        assert_matches_reference(x, *make_routing(token_count, 2, 1), params, experts, kernels="torch")


@pytest.mark.parametrize(("transposed", "dtype"), [*itertools.product([False, True], [torch.float32, torch.half])])
def test_weight_split_across_threads_matches_reference(transposed, dtype):
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        experts, params = make_experts(3, 128, 256, transposed=transposed, bias=True, dtype=dtype)
        for backward in (False, True):
            x = torch.randn(20, 128).to(dtype)
            assert_matches_reference(x, *make_routing(20, 3, 2), params, experts, kernels="torch", backward=backward)
    finally:
        torch.set_num_threads(thread_count)


@every_target
def test_nan_is_confined_to_its_token_and_output_is_deterministic(kernels):
    experts, params = make_experts(5, 12, 8, bias=True)
    topk_ids, topk_weights = make_routing(30, 5, 2)
    x = torch.randn(30, 12)
    x[3] = torch.nan
    topk_ids[4, 1], topk_weights[4, 1] = 5, torch.nan  # the weight of an out-of-range id is ignored
    y, repeated_y = (
        fused_experts.layer(x, topk_ids, topk_weights, params, experts.encode(), None, kernels) for _ in range(2)
    )
    assert y.isnan().any(1).nonzero().flatten().tolist() == [3]
    assert torch.equal(y.nan_to_num(), repeated_y.nan_to_num())


@every_target
def test_gradients_of_frozen_tied_and_unused_experts_match_reference(kernels):
    experts, params = make_experts(4, 6, 5, per_expert=True)
    params[1] = params[0]
    trained = [param.requires_grad_() for param in (params[0], params[3], params[6])]
    x, topk_ids, topk_weights = torch.randn(9, 6), torch.randint(0, 3, (9, 2)), torch.rand(9, 2)
    actual = torch.autograd.grad(
        fused_experts.layer(x, topk_ids, topk_weights, params, experts.encode(), None, kernels).sum(), trained
    )
    expected = torch.autograd.grad(reference.compute_layer(x, topk_ids, topk_weights, params, experts).sum(), trained)
    torch.testing.assert_close(actual, expected)
    assert not actual[1].any()


def test_forward_saves_only_x_and_pre_activations():
    T, H, I, k = 256, 64, 32, 4
    experts, params = make_experts(8, H, I, dtype=torch.bfloat16)
    x, saved = torch.randn(T, H).bfloat16().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        fused_experts.layer(x, *make_routing(T, 8, k), params, experts.encode())
    saved_bytes = sum(tensor.nbytes for tensor in saved if not any(tensor is param for param in params))
    assert 1 <= saved_bytes / (2 * T * H + 4 * T * k * I) <= 1.1


@every_target
def test_load_above_capacity_raises(kernels):
    experts, params = make_experts(2, 4, 4)
    x, topk_ids, topk_weights = torch.randn(5, 4), torch.zeros(5, 1, dtype=torch.long), torch.ones(5, 1)
    with pytest.raises(ValueError, match="load of 5 exceeds the capacity of 3"):
        fused_experts.layer(x, topk_ids, topk_weights, params, experts.encode(), 3, kernels)


@pytest.mark.parametrize("per_expert", [False, True])
def test_opcheck(per_expert):
    experts, params = make_experts(3, 6, 5, CLAMPED, bias=True, per_expert=per_expert)
    x, (topk_ids, topk_weights) = torch.randn(7, 6, requires_grad=True), make_routing(7, 3, 2)
    results = torch.library.opcheck(
        fused_experts.layer, (x, topk_ids, topk_weights, [param.requires_grad_() for param in params], experts.encode())
    )
    assert set(results.values()) == {"SUCCESS"}
