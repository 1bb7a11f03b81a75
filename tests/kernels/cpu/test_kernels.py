"""The CPU target against the reference."""

import dataclasses
import itertools
import random

import pytest
import torch
from factories import (
    CLAMPED,
    GELU,
    SWIGLU,
    assert_matches_reference,
    compute_relative_error,
    make_experts,
    make_routing,
)

from moe_compile import nn
from moe_compile.description import Activation, ExpertsSpec, ExpertWeight, Projection, Ref, Step
from moe_compile.errors import MoECompileError
from moe_compile.kernels import reference, registry
from moe_compile.kernels.cpu import instruction_set, target
from moe_compile.ops import fused_experts

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def make_random_args(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    E, T, dtype = rng.choice([1, 3, 7, 20]), rng.choice([1, 2, 5, 17, 90]), rng.choice(DTYPES)
    multiple = rng.choice([1, 2, 2, 64])
    H, I, out = (-(-rng.randint(2, 170) // multiple) * multiple for _ in range(3))
    activations = [SWIGLU, GELU] if dtype.itemsize == 2 else [SWIGLU, GELU, CLAMPED]  # rounding crosses a clamp
    experts, params = make_experts(
        E, H, I, rng.choice(activations), out=rng.choice([None, out]), dtype=dtype,
        packing=rng.choice(["halves", "interleaved", "separate"]),
        **{flag: rng.random() < 0.4 for flag in ("transposed", "bias", "per_expert", "score_first")},
    )  # fmt: skip
    if rng.random() < 0.3:
        experts = dataclasses.replace(experts, ups=experts.ups[::-1])
    topk_ids = torch.randint(-1, E + 1, (T, rng.randint(2, 5)), dtype=rng.choice([torch.int32, torch.int64]))
    topk_ids[:, 0] = 0
    topk_weights = torch.rand(topk_ids.shape).to(rng.choice([dtype, dtype, torch.float32, torch.float64]))
    topk_weights[(topk_ids < 0) | (topk_ids >= E)] = torch.nan
    return torch.randn(T, H).to(dtype), topk_ids, topk_weights, params, experts


def compute_output_and_gradients(x, topk_ids, topk_weights, params, experts, kernels="cpu"):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, topk_weights, *params)]
    y = fused_experts.layer(leaves[0], topk_ids, leaves[1], leaves[2:], experts.encode(), None, kernels)
    return [y.detach(), *torch.autograd.grad(y, leaves, torch.ones_like(y))]


@pytest.mark.parametrize("first_seed", range(0, 60, 10))
def test_random_layers_match_reference(first_seed, tile_set, shrink_blocks):
    for seed in range(first_seed, first_seed + 10):
        if seed == first_seed + 3:
            shrink_blocks()
        torch.set_num_threads([1, 2, 3, 9][seed % 4])
        x, topk_ids, topk_weights, params, experts = make_random_args(
            seed + 100 * tile_set.lanes + 1000 * tile_set.has_bf16_dot
        )
        capacity = (
            max(int((topk_ids == expert).sum()) for expert in range(experts.num_experts)) if seed % 3 == 0 else None
        )
        # With few tokens, the gradient of the weights is a few dot products, whose terms may nearly cancel.
        settings = {"capacity": capacity, "kernels": "cpu", "tolerance_factor": 5 if len(x) < 5 else 1}
        for backward in (False, True):
            assert_matches_reference(x, topk_ids, topk_weights, params, experts, backward=backward, **settings)


@pytest.mark.parametrize(("dtype", "transposed"), [*itertools.product(DTYPES[:2], [False, True])])
def test_layer_larger_than_default_blocks(dtype, transposed):
    torch.set_num_threads(2)
    experts, params = make_experts(4, 1100, 530, transposed=transposed, dtype=dtype)
    topk_ids = torch.tensor([0] * 700 + [1] * 40 + [2] * 5 + [3])[torch.randperm(746), None]
    assert_matches_reference(
        torch.randn(746, 1100).to(dtype), topk_ids, torch.rand(746, 1), params, experts, kernels="cpu"
    )


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_few_tokens_stream_whole_rows_of_transposed_weights(tile_set, dtype, monkeypatch):
    monkeypatch.setattr("moe_compile.kernels.cpu.heuristics.MIN_PRODUCTS_PER_THREAD", 1)
    experts, params = make_experts(7, 134, 128, transposed=True, bias=True, dtype=dtype)
    for token_count, thread_count, step in itertools.product([1, 9], [1, 3, 9], [1, -1]):
        torch.set_num_threads(thread_count)
        x, topk_ids = torch.randn(token_count, 134).to(dtype), torch.randint(7, (token_count, 4))  # with repeated ids
        ordered, backward = dataclasses.replace(experts, ups=experts.ups[::step]), token_count > 1
        assert_matches_reference(
            x, topk_ids, torch.rand(topk_ids.shape), params, ordered, kernels="cpu", backward=backward
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("token_count", [1, 70])
def test_weights_without_contiguous_axis(tile_set, dtype, token_count):
    E, H, I = 3, 38, 22  # the expert is the innermost axis, and every other row is unused
    up, down = ExpertWeight(0, (I, H), (2 * H * E, E), 0, 1), ExpertWeight(1, (H, I), (E, H * E), 0, 1)
    experts = ExpertsSpec(E, (Projection(up),), GELU, Projection(down, ExpertWeight(2, (H,), (E,), 0, 1)))
    params = [(torch.randn(shape) / 5).to(dtype) for shape in ((2 * I, H, E), (I, H, E), (H, E))]
    x = torch.randn(token_count, H).to(dtype)
    assert_matches_reference(x, *make_routing(token_count, E, 2), params, experts, kernels="cpu")


@pytest.mark.parametrize("score_first", [False, True])
def test_each_gradient_alone_equals_full_backward(score_first):
    experts, params = make_experts(4, 32, 24, bias=True, packing="separate", score_first=score_first)
    x, (topk_ids, topk_weights) = torch.randn(11, 32), make_routing(11, 4, 2)
    _, *expected = compute_output_and_gradients(x, topk_ids, topk_weights, params, experts)
    for index, gradient in enumerate(expected):
        leaves = [tensor.detach().requires_grad_(n == index) for n, tensor in enumerate((x, topk_weights, *params))]
        fused_experts.layer(leaves[0], topk_ids, leaves[1], leaves[2:], experts.encode(), None, "cpu").sum().backward()
        assert torch.equal(leaves[index].grad, gradient)


@pytest.mark.parametrize("seed", range(6))
def test_results_are_bitwise_deterministic(seed, shrink_blocks):
    shrink_blocks()
    torch.set_num_threads(4)
    args = make_random_args(seed)
    expected = compute_output_and_gradients(*args)
    for other_seed in range(4):
        compute_output_and_gradients(*make_random_args(50 + other_seed))  # overwrites the workspace
        assert all(map(torch.equal, compute_output_and_gradients(*args), expected))


@pytest.mark.parametrize(("dtype", "transposed"), [*itertools.product(DTYPES, [False, True])])
def test_nan_stays_in_its_token_and_expert(tile_set, dtype, transposed, shrink_blocks):
    shrink_blocks()
    experts, params = make_experts(5, 70, 38, transposed=transposed, dtype=dtype)
    for token_count in (6, 60):
        x, (topk_ids, topk_weights) = torch.randn(token_count, 70).to(dtype), make_routing(token_count, 5, 2)
        x[3, -1], topk_weights[5, 0] = torch.nan, torch.nan
        y, grad_x, _, grad_up, _ = compute_output_and_gradients(x, topk_ids, topk_weights, params, experts)
        assert y.isnan().any(1).nonzero().flatten().tolist() == [3, 5]
        assert grad_x.isnan().any(1).nonzero().flatten().tolist() == [3, 5]
        assert set(grad_up.isnan().flatten(1).any(1).nonzero().flatten().tolist()) == {
            *topk_ids[3].tolist(),
            int(topk_ids[5, 0]),
        }


def test_ids_far_out_of_range_select_no_expert():
    experts, params = make_experts(3, 16, 16, bias=True)
    topk_ids = torch.tensor([[2**32, -(2**63)], [2**32 + 1, 2**63 - 1], [3, -1]])
    results = compute_output_and_gradients(torch.randn(3, 16), topk_ids, torch.full((3, 2), torch.nan), params, experts)
    assert not any(result.any() for result in results)


def test_auto_falls_back_and_explicit_target_raises(monkeypatch):
    cpu, experts = torch.device("cpu"), make_experts(2, 4, 4, GELU)[0]
    assert registry.choose_target("auto", cpu, torch.float32, experts) == "cpu"
    lgamma = dataclasses.replace(experts, activation=Activation(1, (Step("lgamma.default", (Ref(0),)),)))
    for arguments, reason in [
        ((cpu, torch.float64, experts), "do not support torch.float64"),
        ((cpu, torch.float32, lgamma), "activation.*lgamma"),
        ((torch.device("meta"), torch.float32, experts), "tensors are on meta"),
    ]:
        assert registry.choose_target("auto", *arguments) == "torch"
        with pytest.raises(MoECompileError, match=f'kernels="cpu" cannot be used: .*{reason}'):
            registry.choose_target("cpu", *arguments)
    monkeypatch.setattr(instruction_set, "get_host_instruction_set", lambda: None)
    assert registry.choose_target("auto", cpu, torch.float32, experts) == "torch"


@pytest.mark.parametrize(("token_count", "expected_calls"), [(3, []), (64, ["forward", "backward"])])
def test_heavy_loads_use_matrix_unit(token_count, expected_calls, monkeypatch):
    amx, calls = instruction_set.AVX512_BF16._replace(matrix_unit_dtypes=("bfloat16",)), []
    monkeypatch.setattr(instruction_set, "get_host_instruction_set", lambda: amx)
    for name in ("forward", "backward"):
        run = getattr(target.torch_target, name)
        monkeypatch.setattr(target.torch_target, name, lambda *args, n=name, run=run: calls.append(n) or run(*args))
    experts, params = make_experts(4, 32, 32, dtype=torch.bfloat16)
    x = torch.randn(token_count, 32).bfloat16()
    assert_matches_reference(x, *make_routing(token_count, 4, 2), params, experts, kernels="cpu")
    assert calls == expected_calls


@pytest.mark.parametrize("token_count", [1, 9])
def test_profiler_shows_one_event_per_pass(token_count, aot_only):
    compiled, x = torch.compile(nn.MoE(16, 16, 4, 2), backend="moe"), torch.randn(1, token_count, 16)

    def list_events(run):
        run()
        with torch.profiler.profile() as profile:
            run()
        return [event.name for event in profile.events() if event.name.startswith("moe_compile::experts")]

    with torch.no_grad():
        assert list_events(lambda: compiled(x)) == ["moe_compile::experts"]
    events = list_events(lambda: compiled(x).sum().backward())
    assert events == ["moe_compile::experts_forward", "moe_compile::experts_backward"]


def test_default_device_and_dtype_do_not_affect_call():
    experts, params = make_experts(3, 16, 16)
    x, (topk_ids, topk_weights) = torch.randn(5, 16), make_routing(5, 3, 2)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            y, *_ = compute_output_and_gradients(x, topk_ids, topk_weights, params, experts)
    finally:
        torch.set_default_dtype(torch.float32)
    assert compute_relative_error(y, reference.compute_layer(x, topk_ids, topk_weights, params, experts)) < 1e-5
