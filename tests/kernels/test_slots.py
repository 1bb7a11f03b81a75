import itertools
import math
import random

import capacity_reference
import pytest
import torch
from factories import make_experts, make_routing
from torch.testing import assert_close

from moe_compile import MoECompileError
from moe_compile.kernels import reference
from moe_compile.kernels.slots import PRIORITIES, Capacity, assign_slots
from moe_compile.ops import fused_experts

POLICIES = [
    {"priority": priority, "overflow": overflow, "scope": scope}
    for priority, overflow, scope in itertools.product(PRIORITIES, ("drop", "reroute"), ("batch", "sequence"))
]
every_policy = pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: "-".join(policy.values()))


def make_random_case(seed, policy):
    """Return skewed routing, randomly with ties, padding, masked experts, and repeated or out-of-range ids."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    E, L = rng.choice([1, 2, 5, 8, 13]), rng.choice([1, 2, 7, 12])
    T, k = L * rng.choice([1, 2, 3]), rng.randint(1, min(E, 4))
    router_scores = torch.randn(T, E) + torch.randn(E)
    if rng.random() < 0.5:
        router_scores = router_scores.round()
    topk_weights, topk_ids = router_scores.sigmoid().topk(k)
    permutation = torch.rand(T, k).argsort(1)
    topk_weights, topk_ids = topk_weights.gather(1, permutation), topk_ids.gather(1, permutation)
    if rng.random() < 0.3:
        topk_ids = torch.randint(-1, E + 2, (T, k), dtype=torch.int32)
    if rng.random() < 0.3:
        router_scores = router_scores.masked_fill(torch.rand(T, E) < 0.3, -math.inf)
    padding = torch.rand(T) < 0.3 if rng.random() < 0.5 else None
    options = {**policy, "renormalize": rng.random() < 0.5}
    if rng.random() < 0.3:
        options["expert_capacity"] = rng.choice([1, 3, 50])
    else:
        options["capacity_factor"] = rng.choice([0.3, 0.5, 1, 1.1, 1.25, 2.0])
        options.update(rounding=rng.choice(["floor", "ceil"]), min_capacity=rng.choice([0, 1, 1, 3]))
    return topk_ids, topk_weights, E, L, router_scores, padding, options


def assert_slots_are_valid(result, E):
    kept_mask = result.topk_ids < E
    pairs = list(zip(result.topk_ids[kept_mask].tolist(), result.slots[kept_mask].tolist(), strict=True))
    assert len(set(pairs)) == len(pairs)
    assert all(expert >= 0 and 0 <= slot < result.max_expert_load for expert, slot in pairs)


@pytest.mark.parametrize(
    ("options", "T", "L", "k", "E", "C"),
    [
        ({"capacity_factor": 1.25}, 2048, 2048, 1, 8, 320),
        ({"capacity_factor": 1.25}, 2048, 512, 2, 8, 640),
        ({"capacity_factor": 1.25, "scope": "sequence"}, 2048, 512, 2, 8, 160),
        ({"capacity_factor": 1.1, "rounding": "ceil"}, 100, 100, 1, 2, 55),
        ({"capacity_factor": 0.29}, 200, 200, 1, 2, 29),
        ({"capacity_factor": 1.0, "rounding": "ceil"}, 9, 9, 1, 8, 2),
        ({"capacity_factor": 1.0}, 3, 3, 1, 8, 1),
        ({"capacity_factor": 1.0, "min_capacity": 4}, 9, 9, 1, 8, 4),
        ({"capacity_factor": 1.0, "min_capacity": 4}, 3, 3, 1, 8, 3),
        ({"capacity_factor": 100.0}, 16, 16, 2, 8, 16),
        ({"capacity_factor": 1.0}, 16, 1, 1, 8, 16),
        ({"capacity_factor": 1.0, "scope": "sequence"}, 16, 1, 1, 8, 1),
        ({"expert_capacity": 3}, 16, 1, 1, 8, 3),
    ],
)
def test_capacity_formula(options, T, L, k, E, C):
    assert Capacity(**options).compute_capacity(T, L, k, E) == C


@pytest.mark.parametrize("rounding", ["floor", "ceil"])
def test_capacity_is_exact_for_long_decimals(rounding):
    rng = random.Random(0)
    for factor in [4 / 3, 2 / 3, 0.1 + 0.2, 1e-30, 1 - 1e-16, *(rng.uniform(0, 3) for _ in range(50))]:
        options = {"capacity_factor": factor, "rounding": rounding, "min_capacity": 0}
        for T in [6, 60, 3 * 2**29, *(rng.randrange(2, 2**31) for _ in range(20))]:
            assert Capacity(**options).compute_capacity(T, T, 2, 8) == capacity_reference.compute_capacity(
                T, T, 2, 8, **options
            )


@pytest.mark.parametrize(
    ("priority", "expected"),
    [
        ("position", [[0, 1], [3, 3], [2, 3]]),
        ("choice", [[0, 3], [1, 3], [2, 3]]),
        ("score", [[0, 3], [3, 3], [2, 1]]),
        ("token", [[3, 3], [3, 0], [2, 1]]),
    ],
)
def test_priorities_match_worked_example(priority, expected):
    topk_ids = torch.tensor([[0, 1], [1, 0], [2, 1]])
    topk_weights = torch.tensor([[0.3, 0.1], [0.4, 0.2], [0.6, 0.5]])
    if priority == "token":
        topk_weights = torch.tensor([[0.3, 0.1], [0.2, 0.4], [0.5, 0.6]])
    assert (
        assign_slots(topk_ids, topk_weights, 3, Capacity(expert_capacity=1, priority=priority), 3).topk_ids.tolist()
        == expected
    )


def test_rerouting_has_two_rounds():
    router_scores = torch.tensor([[5.0, 4, 3, 2, 1]]).repeat(4, 1)
    topk_weights, topk_ids = router_scores.topk(1)
    result = assign_slots(topk_ids, topk_weights, 5, Capacity(expert_capacity=1, overflow="reroute"), 4, router_scores)
    assert (result.topk_ids.flatten().tolist(), result.topk_weights.flatten().tolist()) == ([0, 1, 2, 5], [5, 5, 5, 0])
    assert result.dropped_count == 1


@every_policy
def test_documents_are_assigned_as_separate_sequences(policy):
    for seed in range(20):
        topk_ids, topk_weights, E, L, router_scores, _, options = make_random_case(
            seed, {**policy, "scope": "sequence"}
        )
        documents = (torch.rand(len(topk_ids)) < 0.2).index_fill(0, torch.arange(0, len(topk_ids), L), True).cumsum(
            0
        ) - 1
        result = assign_slots(topk_ids, topk_weights, E, Capacity(**options), L, router_scores, documents=documents)
        for rows in documents == documents.unique()[:, None]:
            expected = capacity_reference.assign_slots(
                topk_ids[rows], topk_weights[rows], E, int(rows.sum()), router_scores=router_scores[rows], **options
            )
            assert_close((result.topk_ids[rows], result.topk_weights[rows]), expected[:2], msg=f"seed {seed}")
        assert_slots_are_valid(result, E)


@every_policy
def test_assignment_matches_reference(policy):
    dropped_count = 0
    for seed in range(60):
        topk_ids, topk_weights, E, L, router_scores, padding, options = make_random_case(seed, policy)
        result = assign_slots(topk_ids, topk_weights, E, Capacity(**options), L, router_scores, padding)
        expected = capacity_reference.assign_slots(
            topk_ids, topk_weights, E, L, router_scores=router_scores, padding=padding, **options
        )
        assert_close((result.topk_ids, result.topk_weights, int(result.dropped_count)), expected, msg=f"seed {seed}")
        sequence_count = len(topk_ids) // L if policy["scope"] == "sequence" else 1
        assert result.max_expert_load == min(
            sequence_count * capacity_reference.compute_capacity(len(topk_ids), L, topk_ids.shape[1], E, **options),
            topk_ids.numel(),
        )
        assert_slots_are_valid(result, E)
        dropped_count += expected[2]
    assert dropped_count > 100


@every_policy
@pytest.mark.parametrize("kernels", ["torch", "cpu", "triton"])
def test_outputs_and_gradients_match_reference(policy, kernels):
    if kernels == "triton":
        pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() and kernels != "cpu" else "cpu"
    first_seed = 100 + 10 * POLICIES.index(policy)
    for seed in range(first_seed, first_seed + (1 if kernels == "triton" else 6)):
        topk_ids, topk_weights, E, L, router_scores, padding, options = make_random_case(seed, policy)
        experts, params = make_experts(E, 16, 16)
        x, topk_weights, *params = leaves = [
            t.requires_grad_() for t in (torch.randn(len(topk_ids), 16), topk_weights, *params)
        ]
        optional_args = [None if tensor is None else tensor.to(device) for tensor in (router_scores, padding)]
        result = assign_slots(topk_ids.to(device), topk_weights.to(device), E, Capacity(**options), L, *optional_args)
        device_params = [param.to(device) for param in params]
        y = fused_experts.layer(
            x.to(device),
            result.topk_ids,
            result.topk_weights,
            device_params,
            experts.encode(),
            result.max_expert_load,
            kernels,
        ).cpu()
        expected_ids, expected_weights, _ = capacity_reference.assign_slots(
            topk_ids, topk_weights, E, L, router_scores=router_scores, padding=padding, **options
        )
        expected = reference.compute_layer(x, expected_ids, expected_weights, params, experts)
        grad = torch.randn_like(y)
        actual_results, expected_results = (
            (out, torch.autograd.grad(out, leaves, grad, materialize_grads=True)) for out in (y, expected)
        )
        assert_close(actual_results, expected_results, atol=1e-4, rtol=1e-4)


@every_policy
def test_nan_respects_capacity_and_affects_no_other_token(policy):
    router_scores = torch.randn(24, 5).softmax(-1)
    topk_weights, topk_ids = router_scores.topk(2)
    router_scores[::3], topk_weights[::3] = math.nan, math.nan
    result = assign_slots(topk_ids, topk_weights, 5, Capacity(0.75, renormalize=True, **policy), 12, router_scores)
    assert_slots_are_valid(result, 5)
    assert torch.equal(
        result.topk_ids,
        capacity_reference.assign_slots(
            topk_ids, topk_weights, 5, 12, router_scores=router_scores, capacity_factor=0.75, **policy
        )[0],
    )
    assert not result.topk_weights[(torch.arange(24) % 3 != 0)].isnan().any()


@every_policy
@pytest.mark.parametrize("L", [0, 4])
def test_empty_input_gives_empty_assignment(policy, L):
    result = assign_slots(*make_routing(0, 4, 2), 4, Capacity(1.0, renormalize=True, **policy), L, torch.zeros(0, 4))
    assert (result.topk_ids.shape, result.max_expert_load, result.dropped_count) == ((0, 2), 0, 0)


def test_rerouting_needs_scores():
    with pytest.raises(MoECompileError, match="reroute"):
        assign_slots(*make_routing(8, 4, 2), 4, Capacity(1.0, overflow="reroute"), 8)


class SlotAssigner(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.capacity = Capacity(**options)

    def forward(self, router_scores, topk_ids, topk_weights, padding):
        flat = [tensor.flatten(0, 1) for tensor in (topk_ids, topk_weights, router_scores, padding)]
        result = assign_slots(*flat[:2], router_scores.shape[2], self.capacity, router_scores.shape[1], *flat[2:])
        return result.topk_ids, result.topk_weights, result.slots, result.dropped_count


def make_tied_inputs(B, L):
    router_scores = (torch.randn(B, L, 11) + torch.randn(11)).round().sigmoid()
    topk_weights, topk_ids = router_scores.topk(3)
    return router_scores, topk_ids, topk_weights, torch.rand(B, L) < 0.2


def test_new_lengths_do_not_recompile():
    module = SlotAssigner(
        capacity_factor=2 / 3, priority="token", overflow="reroute", renormalize=True, scope="sequence"
    )
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    compiled(*make_tied_inputs(2, 9))
    with torch.compiler.set_stance("fail_on_recompile"):
        for B, L in [(2, 2), (5, 11), (4, 4), (2, 1100)]:
            inputs = make_tied_inputs(B, L)
            assert_close(compiled(*inputs), module(*inputs))


def test_assignment_exports_to_standard_onnx_with_static_shapes():
    runtime = pytest.importorskip("onnxruntime")

    class AllAssigners(torch.nn.Module):
        def forward(self, *inputs):
            return [output for module in modules for output in module(*inputs)]

    modules = [
        SlotAssigner(capacity_factor=1.0),
        SlotAssigner(expert_capacity=3, priority="choice", scope="sequence"),
        SlotAssigner(capacity_factor=0.8, priority="score", overflow="reroute", renormalize=True),
        SlotAssigner(capacity_factor=0.5, priority="token", scope="sequence"),
    ]
    model = torch.onnx.export(AllAssigners().eval(), make_tied_inputs(2, 20), verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    values = [*model.graph.value_info, *model.graph.output]
    assert all(size.HasField("dim_value") for value in values for size in value.type.tensor_type.shape.dim)
    session = runtime.InferenceSession(model.SerializeToString())
    inputs = make_tied_inputs(2, 20)
    outputs = session.run(None, {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)})
    assert_close([torch.from_numpy(output) for output in outputs], AllAssigners()(*inputs))
