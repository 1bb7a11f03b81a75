import pytest
import torch

from moe_compile.description import Activation, ExpertsSpec, ExpertWeight, Projection, Ref, Step
from moe_compile.ops.expert_shards import find_expert_dimension, shard_experts

E, H, I = 6, 4, 5
RELU = Activation(1, (Step("relu.default", (Ref(0),)),))


def describe_view(view, param_index):
    """Return the ExpertWeight of a view [E, out, in] of a contiguous tensor."""
    return ExpertWeight(param_index, tuple(view.shape[1:]), view.stride()[1:], view.storage_offset(), view.stride(0))


@pytest.mark.parametrize(
    ("shape", "get_view", "dim"),
    [
        ((E, 2 * I, H), lambda w: w[:, 1::2], 0),
        ((E * I, H), lambda w: w.view(E, I, H), 0),
        ((H, E, I), lambda w: w.permute(1, 2, 0), 1),
        ((2, E, I, H), lambda w: w[1], 1),
        ((H, E * I), lambda w: w.view(H, E, I).permute(1, 2, 0), 1),
    ],
)
def test_sharded_spec_reads_local_experts(shape, get_view, dim):
    up, downs = torch.randn(shape), list(torch.randn(E, H, I))
    weight = describe_view(get_view(up), 0)
    experts = ExpertsSpec(E, (Projection(weight),), RELU, Projection(ExpertWeight(1, (H, I), (I, 1))))
    assert find_expert_dimension(weight, E, up.shape, up.stride()) == dim
    for rank in range(3):
        shard, params = shard_experts(experts, [up.chunk(3, dim)[rank].contiguous(), *downs], rank, 3)
        assert torch.equal(shard.ups[0].weight.stack(params, shard.num_experts), get_view(up).chunk(3)[rank])
        assert torch.equal(shard.down.weight.stack(params, shard.num_experts), torch.stack(downs).chunk(3)[rank])


def test_partly_used_stack_has_no_expert_dimension():
    stack = torch.randn(2 * E, I, H)
    assert find_expert_dimension(describe_view(stack[:E], 0), E, stack.shape, stack.stride()) is None
