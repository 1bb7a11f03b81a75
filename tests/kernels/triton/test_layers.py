"""The kernels against the reference, across the layouts and options that a description supports."""

import dataclasses
import random

import pytest
import torch
from factories import CLAMPED, GELU, SWIGLU

from moe_compile.description import Activation, ExpertWeight, Projection

GPT_OSS = {"packing": "interleaved", "transposed": True, "bias": True}
LAYERS = {
    "default": {},
    "gpt-oss": {"activation": CLAMPED, **GPT_OSS},
    "score first, per expert": {"score_first": True, "per_expert": True, "packing": "separate", "bias": True},
    "ungated, different output size": {"activation": GELU, "out": 17, "per_expert": True, "bias": True},
}


@pytest.mark.sanitized
@pytest.mark.parametrize("name", LAYERS)
def test_training_matches_reference(assert_correct, make_call, name):
    assert_correct(*make_call(11, **LAYERS[name]))


@pytest.mark.parametrize("name", LAYERS)
def test_decoding_matches_reference(assert_correct, make_call, name):
    assert_correct(*make_call(3, **LAYERS[name]), backward=False)


@pytest.mark.sanitized
@pytest.mark.parametrize(("T", "k"), [(1, 3), (2, 2)])
@pytest.mark.parametrize("name", LAYERS)
def test_gemv_matches_reference(assert_correct, make_call, name, T, k):
    x, topk_ids, topk_weights, params, experts = make_call(T, E=8, k=k, H=22, I=13, **LAYERS[name])
    topk_ids[0, 1], topk_weights[0, 1] = 8, torch.nan
    topk_ids[-1, -1] = topk_ids[0, 0]
    assert_correct(x, topk_ids, topk_weights, params, experts, backward=False)


@pytest.mark.parametrize(
    ("dtype", "T", "options"),
    [
        (torch.bfloat16, 40, {"H": 72, "I": 136}),
        (torch.float16, 140, {"H": 72, "I": 136, **GPT_OSS}),
        (torch.float16, 140, {"H": 264, "I": 24, "transposed": True, "score_first": True}),
        (torch.float16, 40, {"H": 36, "I": 21}),  # row strides that are not a multiple of 16 bytes
    ],
)
def test_large_partial_tiles_match_reference(assert_correct, make_call, dtype, T, options):
    assert_correct(*make_call(T, E=2, k=1, dtype=dtype, **options))


def test_up_stored_before_gate_matches_reference(assert_correct, make_call):
    *call, experts = make_call(9, **GPT_OSS)
    assert_correct(*call, dataclasses.replace(experts, ups=experts.ups[::-1]))


def test_strided_views_of_one_tensor_match_reference(assert_correct, make_call, device):
    x, topk_ids, topk_weights, _, experts = make_call(40, E=2, k=1, H=16, I=8, dtype=torch.float16)
    pool = torch.randn(2, 700, device=device, dtype=x.dtype) / 4
    gate = Projection(ExpertWeight(0, (8, 16), (33, 2), 3, 700), ExpertWeight(0, (8,), (3,), 270, 700))
    up, down = (
        Projection(ExpertWeight(0, (8, 16), (1, 9), 300, 700)),
        Projection(ExpertWeight(0, (16, 8), (8, 1), 500, 700)),
    )
    assert_correct(x, topk_ids, topk_weights, [pool], dataclasses.replace(experts, ups=(gate, up), down=down))


def test_identity_activation_matches_reference(assert_correct, make_call):
    assert_correct(*make_call(5, activation=Activation(1, ())))


@pytest.mark.parametrize("seed", range(8))
def test_random_layers_match_reference(assert_correct, make_call, seed):
    rng = random.Random(seed)
    E, T = rng.randint(1, 4), rng.choice([1, 2, 7, 30, 70])
    x, topk_ids, topk_weights, params, experts = make_call(
        T, E, rng.randint(1, E), rng.randint(2, 70), rng.randint(2, 70),
        activation=rng.choice([SWIGLU, GELU]), out=rng.randint(2, 70),
        packing=rng.choice(["halves", "interleaved", "separate"]),
        dtype=rng.choice([torch.float32, torch.float16, torch.bfloat16]),
        **{flag: rng.random() < 0.5 for flag in ("transposed", "bias", "per_expert", "score_first")},
    )  # fmt: skip
    topk_ids = torch.randint(-1, E + 1, topk_ids.shape).to(x.device, rng.choice([torch.int32, torch.int64]))
    topk_ids[0, 0] = 0
    max_load = max(int((topk_ids == expert).sum()) for expert in range(E))
    call = (x, topk_ids, topk_weights.to(rng.choice([torch.float32, x.dtype])), params, experts)
    assert_correct(*call, capacity=rng.choice([None, max_load, max_load + 5]), backward=seed % 4 > 0)
