"""The functions that run a replica, on models that FSDP2 has sharded and on keyword inputs in any mapping."""

import collections
import copy

import graph_models
import loop_models
import pytest
import torch
import torch.distributed as dist
from graph_models import H, K
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import moe_compile
from moe_compile.utils.model_copy import create_replica, gather_fsdp_parameters


@pytest.fixture
def mesh(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def shard_model(model, mesh, dtype):
    for module in (*model[:-1], model):  # the root owns the last module's parameters
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
    return model


@pytest.mark.parametrize(
    ("layer_class", "dtype", "has_run"),
    [(graph_models.Gather, None, False), (loop_models.WhereLoop, torch.bfloat16, True)],
)
def test_dry_runs_leave_fsdp_model_unchanged(layer_class, dtype, has_run, mesh, no_inductor, cached_matches):
    unsharded = nn.Sequential(layer_class(), nn.Linear(H, H))
    model, baseline = (shard_model(copy.deepcopy(unsharded), mesh, dtype) for _ in range(2))
    x, options = torch.randn(2, 9, H), {"kernels": "torch"}
    if has_run:  # the root's parameters stay gathered until the backward
        outputs = [model(x), baseline(x)]
    parameter_ids = list(map(id, model.parameters()))

    assert [layer.name for layer in moe_compile.explain(model, (x,), options=options).fused] == ["0"]
    expected_ids, _ = unsharded[0].to(dtype).route(x.to(dtype).view(-1, H))
    (stats,) = moe_compile.routing_stats(model, [x], options).layers
    assert list(stats.load) == expected_ids.flatten().bincount(minlength=graph_models.E).tolist()
    moe_compile.testing.assert_matches_eager(model, (x,), options=options)

    assert list(map(id, model.parameters())) == parameter_ids
    assert model._get_fsdp_state()._is_root is (True if has_run else None)
    for output in outputs if has_run else (model(x), baseline(x)):
        output.square().sum().backward()
    for actual, expected in zip(model.parameters(), baseline.parameters(), strict=True):
        assert torch.equal(actual.grad.full_tensor(), expected.grad.full_tensor())


def test_replica_gathers_one_fsdp_unit_at_a_time(mesh):
    model = shard_model(nn.Sequential(*(nn.Linear(H, H) for _ in range(3))), mesh, torch.bfloat16)
    replica, weights, sizes, x = create_replica(model), [], [], torch.randn(2, H)

    def record_sizes(module, _):
        weights.append(module.weight)
        sizes.append([weight.untyped_storage().nbytes() for weight in weights])

    for module in replica[:2]:
        module.register_forward_pre_hook(record_sizes)
    assert torch.equal(replica(x), model(x))
    assert sizes == [[2 * H * H], [0, 2 * H * H]]
    assert torch.equal(copy.deepcopy(gather_fsdp_parameters(model))(x), model(x))


def test_replica_replaces_group_and_state_dict_hooks(mesh):
    model, x = nn.Sequential(*(nn.Linear(H, H) for _ in range(3))), torch.randn(2, H)
    fully_shard([model[0], model[1]], mesh=mesh)
    expected = fully_shard(model, mesh=mesh)(x)
    gathered_weight, replica = model[2].weight, create_replica(model)
    assert torch.equal(replica(x), expected)
    replica.state_dict()
    assert model[2].weight is gathered_weight


def test_kwargs_may_be_any_mapping(no_inductor):
    layer, kwargs = loop_models.WhereLoop(), collections.UserDict(x=torch.randn(2, 9, H))
    assert moe_compile.prepare(layer, (), kwargs) is layer
    assert [fused.top_k for fused in moe_compile.explain(layer, (), kwargs).fused] == [K]
