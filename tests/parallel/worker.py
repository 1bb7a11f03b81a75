"""`worker.py OUTPUT_DIRECTORY '{"WORLD_SIZE": [CHECK, ...]}'` forks the ranks, and writes each one's outcomes."""

import contextlib
import copy
import datetime
import functools
import gc
import importlib
import inspect
import io
import json
import math
import os
import runpy
import sys
import time
import traceback
import types
from pathlib import Path
from unittest import mock

import graph_models
import hf_models
import library_patches
import loop_models
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from assertions import fuse_without_inductor
from graph_models import H
from match_cache import match_layer_shared
from torch import nn
from torch._inductor import config as inductor_config
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad_norm_ as torch_clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import moe_compile
from moe_compile.bench import layers as bench_layers
from moe_compile.bench.inputs import LayerWeights
from moe_compile.bench.shapes import BenchmarkShape
from moe_compile.kernels.cpu import target as cpu_target
from moe_compile.ops import all_to_all
from moe_compile.parallel import clip_grad_norm_, parameter_groups
from moe_compile.passes.graph import fusion

ROOT = Path(__file__).parents[2]
CHECKS = {}
CAPACITY = {"capacity_factor": 0.75}
# Inductor partitions and schedules the graph, but calls ATen's kernels. Only `check_compiled_model` generates C++.
without_cpp = inductor_config.patch(fallback_by_default=True)


def without_inductor(backend="eager"):
    """Return a patch that compiles the fused graphs with the Dynamo backend `backend` instead of Inductor."""
    return mock.patch(
        "moe_compile.torch_compat.compile_with_inductor",
        lambda module, inputs, *_: torch._dynamo.lookup_backend(backend)(module, inputs),
    )


def register_check(function):
    CHECKS[function.__name__] = function
    return function


def create_inputs(*lengths):
    """Return one input per rank, with sequence lengths that cycle through `lengths`."""
    return [torch.randn(1, lengths[rank % len(lengths)], H) for rank in range(dist.get_world_size())]


def compute_loss(y):
    y = getattr(y, "logits", y).float()
    return (y * torch.arange(y.numel()).view(y.shape).cos()).sum()


def get_full_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_close(actual, expected, description, tolerance=1e-4):
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{description}: {text}"
    )


def sum_gradients(model):
    """Sum the gradients over all ranks. A gradient stays None if it is None on every rank."""
    rank_gradients = [None] * dist.get_world_size()
    dist.all_gather_object(rank_gradients, [parameter.grad for parameter in model.parameters()])
    for parameter, *gradients in zip(model.parameters(), *rank_gradients, strict=True):
        terms = [gradient for gradient in gradients if gradient is not None]
        parameter.grad = sum(terms) if terms else None


def compare_results(model, run, baseline, inputs, run_baseline=None, is_reduced=False, tolerance=1e-4):
    """Compare outputs and gradients with those of the unsharded `baseline` on the mean of the ranks' losses.

    Unless `is_reduced`, the dense gradients are all-reduced here.
    """
    rank, world_size = dist.get_rank(), dist.get_world_size()
    for module in (model, baseline):
        module.zero_grad()
    x, baseline_x = (inputs[rank].clone().requires_grad_(inputs[rank].is_floating_point()) for _ in range(2))
    expected = (run_baseline or baseline)(baseline_x) if x.numel() else baseline_x
    (compute_loss(expected) / world_size).backward()
    sum_gradients(baseline)
    y = run(x)
    compute_loss(y).backward()

    experts, gradients = moe_compile.expert_parameters(model), {}
    for name, parameter in model.named_parameters():
        if (parameter in experts and parameter.grad is not None) or baseline.get_parameter(name).grad is not None:
            gradients[name] = get_full_tensor(parameter.grad).clone()
            if parameter not in experts and not is_reduced:
                dist.all_reduce(gradients[name].div_(world_size))
    assert_close(getattr(y, "logits", y), getattr(expected, "logits", expected), "y", tolerance)
    if x.requires_grad:
        assert_close(x.grad / world_size, baseline_x.grad, "the gradient of x", tolerance)
    for name, gradient in gradients.items():
        expected_grad = baseline.get_parameter(name).grad
        assert_close(gradient, torch.zeros_like(gradient) if expected_grad is None else expected_grad, name, tolerance)


def compare_step(model, baseline):
    """Compare clipping and a foreach optimizer step, the default on a GPU. The gradients must already be reduced."""
    assert_close(*(torch_clip_grad_norm_(module.parameters(), 1e9, 3) for module in (model, baseline)), "the 3-norm")
    norm, expected = clip_grad_norm_(model, 0.01), torch_clip_grad_norm_(baseline.parameters(), 0.01)
    assert expected > 0.02
    assert_close(norm, expected, "the norm of the gradients")
    for parameters in (parameter_groups(model), baseline.parameters()):
        torch.optim.SGD(parameters, lr=50.0, foreach=True).step()
    for name, parameter in model.named_parameters():
        assert_close(get_full_tensor(parameter), baseline.get_parameter(name), f"{name} after a step")


def shard_model(model, mesh, example=None):
    """Return `model` after `parallelize`, and an unsharded copy."""
    baseline = copy.deepcopy(model)
    assert moe_compile.parallelize(model, mesh, (torch.randn(2, 5, H) if example is None else example,)) is model
    expert_names = {name for name, p in model.named_parameters() if p in moe_compile.expert_parameters(model)}
    dense_names = {name for name, _ in model.named_parameters()} - expert_names
    global_numel = sum(p.numel() for name, p in baseline.named_parameters() if name not in dense_names)
    local_numel = sum(
        (p.to_local() if isinstance(p, DTensor) else p).numel() for p in moe_compile.expert_parameters(model)
    )
    assert 0 < local_numel == global_numel / mesh.size()
    return model, baseline


def create_weights():
    return LayerWeights.create_random(BenchmarkShape("", H, 24, 8, 2), torch.float32, torch.device("cpu"))


def create_moe(**settings):
    return moe_compile.nn.MoE(H, 24, 8, 2, shared_experts=1, **settings)


class Block(nn.Module):
    def __init__(self, layer, checkpointed=False):
        super().__init__()
        self.mix, self.layer, self.checkpointed = nn.Linear(H, H), layer, checkpointed

    def forward(self, x):
        mixed = self.mix(x)
        return x + (checkpoint(self.layer, mixed, use_reentrant=False) if self.checkpointed else self.layer(mixed))


@register_check
def check_compiled_model(mesh):
    model, baseline = shard_model(Block(bench_layers.WeightGatherLayer(create_weights())), mesh)
    run = torch.compile(model, backend="moe", fullgraph=True, dynamic=True)
    compare_results(model, run, baseline, create_inputs(7, 12, 3))
    compare_results(model, run, baseline, create_inputs(9, 0))
    inputs = create_inputs(6, 5)
    inputs[0][:] = inputs[0][0, 0]  # identical tokens, so rank 0 sends nothing to some ranks
    compare_results(model, run if dist.get_rank() else model, baseline, inputs)


@register_check
@without_inductor("aot_eager_decomp_partition")
def check_capacity_under_fsdp(mesh):
    model, baseline = shard_model(nn.Sequential(Block(create_moe()), Block(create_moe())), mesh)
    for block in model:
        block.compile(backend="moe", options=CAPACITY)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, ignored_params=moe_compile.expert_parameters(model))
    inputs, capped = create_inputs(24, 13), moe_compile.reference(baseline, CAPACITY)
    x = inputs[0].clone().requires_grad_()
    assert dist.get_rank() or not torch.allclose(capped(x), baseline(x))
    compare_results(model, model, baseline, inputs, capped, is_reduced=True)
    compare_results(model, model, baseline, [inputs[0], *create_inputs(0)[1:]], capped, is_reduced=True)


def wait_until(condition, description, timeout=600):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.01)


class EventRecorder:
    """Logs this rank's collectives, the waits for them, and its expert kernels, in order."""

    def __init__(self):
        self.events, self.sent_bytes = [], []

    @contextlib.contextmanager
    def record_events(self):
        with (
            mock.patch.object(all_to_all, "dist", mock.Mock(spec=["all_gather", "all_to_all_single"])) as collectives,
            mock.patch.object(cpu_target, "forward", self._wrap_kernel(cpu_target.forward)),
            mock.patch.object(cpu_target, "backward", self._wrap_kernel(cpu_target.backward)),
        ):
            collectives.all_gather = self._wrap_collective("sizes", dist.all_gather)
            collectives.all_to_all_single = self._wrap_collective("rows", dist.all_to_all_single)
            yield self

    def _wrap_kernel(self, kernel):
        return lambda *args: self.events.append("experts") or kernel(*args)

    def _wrap_collective(self, name, collective):
        def start_collective(output, sent, *args, async_op=False):
            assert async_op, f"the collective for the {name} blocks"
            self.events.append(f"start {name}")
            self.sent_bytes += [sent.nbytes] if name == "rows" else []
            work = collective(output, sent, *args, async_op=True)
            return types.SimpleNamespace(wait=lambda: self.events.append(f"wait {name}") or work.wait())

        return start_collective


FORWARD_EVENTS = [
    "start sizes",
    "start rows",
    "experts",
    "wait sizes",
    "wait rows",
    "experts",
    "start rows",
    "wait rows",
]
BACKWARD_EVENTS = ["start rows", "experts", "wait rows", "experts", "start rows", "wait rows"]


def clear_size_history(mesh):
    all_to_all.get_group(all_to_all.register_group(mesh.get_group())).size_history.clear()


@functools.cache
def shard_capped_layer(mesh, layer):
    model, baseline = shard_model(layer or graph_models.Gather(), mesh)
    run = fuse_without_inductor(model, CAPACITY, dynamic=True)[0]
    return model, run, baseline, moe_compile.reference(baseline, CAPACITY)


def get_capped_layer(mesh, layer=None):
    """Return a sharded layer, its call under CAPACITY without Inductor, an unsharded copy, and the copy's reference.

    The checks share the default layer and its traces, so they must not modify its weights.
    """
    clear_size_history(mesh)
    return shard_capped_layer(mesh, layer)


@register_check
@without_cpp
def check_collective_schedule(mesh):
    """The local experts run before any wait, and a call with known sizes has two all-to-alls in each direction."""
    model, uncompiled, baseline, run_baseline = get_capped_layer(mesh)
    compiled = torch.compile(model, backend="moe", options=CAPACITY, fullgraph=True)
    inputs = create_inputs(24, 17)
    x = inputs[dist.get_rank()].clone().requires_grad_()
    for run in (uncompiled, compiled):
        compare_results(model, run, baseline, inputs, run_baseline)
        with EventRecorder().record_events() as recorder:
            run(x).sum().backward()
        assert recorder.events == FORWARD_EVENTS + BACKWARD_EVENTS
        with torch.profiler.profile() as profile:
            run(x).sum().backward()
        events = [event for event in profile.events() if event.name.startswith("moe_compile::experts")]
        outermost_names = [event.name for event in events if not has_ancestor(event, events)]
        assert outermost_names == ["moe_compile::experts_parallel", "moe_compile::experts_parallel_backward"]
    with EventRecorder().record_events() as recorder, torch.inference_mode():
        assert_close(compiled(inputs[dist.get_rank()]), run_baseline(inputs[dist.get_rank()]), "y in inference mode")
    assert recorder.events == FORWARD_EVENTS

    clear_size_history(mesh)
    with EventRecorder().record_events() as recorder:
        model(x).sum().backward()
    dropless_events = ["start sizes", "wait sizes", "start rows", "experts", *FORWARD_EVENTS[4:]]
    assert recorder.events == dropless_events + BACKWARD_EVENTS


def has_ancestor(event, candidates):
    return (parent := event.cpu_parent) is not None and (parent in candidates or has_ancestor(parent, candidates))


@register_check
def check_local_experts_do_not_wait(mesh):
    """Rank 1 starts each pass only after rank 0 has run its local experts, so an earlier wait of rank 0 times out."""
    _, run, _, run_baseline = get_capped_layer(mesh)

    def run_staggered(step, kernel_name, function):
        marker, kernel = OUTPUT_DIRECTORY / f"local-{step}-{kernel_name}", getattr(cpu_target, kernel_name)
        if dist.get_rank() == 1:
            wait_until(marker.exists, f"rank 0's local {kernel_name}")
            return function()
        with mock.patch.object(cpu_target, kernel_name, lambda *args: marker.touch() or kernel(*args)):
            return function()

    for step, lengths in enumerate([(12, 9), (12, 9), (30, 20), (6, 0)]):  # unknown, equal, larger and smaller sizes
        x = create_inputs(*lengths)[dist.get_rank()].requires_grad_()
        y = run_staggered(step, "forward", functools.partial(run, x))
        run_staggered(step, "backward", y.sum().backward)
        assert_close(y, run_baseline(x) if x.numel() else x, "y")


@register_check
def check_changing_sizes(mesh):
    """Messages are shorter than predicted or longer. Results do not depend on the prediction."""
    model, run, baseline, run_baseline = get_capped_layer(mesh, create_moe())
    inputs = create_inputs(11, 20, 7)
    first_y = run(inputs[dist.get_rank()].requires_grad_())
    for lengths in ((40, 3, 12), (5, 31, 0), (0, 9, 50), (0,)):
        compare_results(model, run, baseline, create_inputs(*lengths), run_baseline)
    assert torch.equal(run(inputs[dist.get_rank()]), first_y)


@register_check
@torch.no_grad()
def check_changing_dtype_and_capacity(mesh):
    """Messages have another dtype than predicted, and then rank 0 is dropless while rank 1 has a capacity."""
    model, run, baseline, run_baseline = get_capped_layer(mesh)
    first_x = create_inputs(11, 20)[dist.get_rank()]
    first_y = run(first_x)
    for lengths in ((64, 0), (64, 5)):
        with torch.autocast("cpu", torch.bfloat16):
            x = create_inputs(*lengths)[dist.get_rank()]
            assert_close(run(x).float(), run_baseline(x).float() if x.numel() else x, "y under autocast", 0.05)
    assert torch.equal(run(first_x), first_y)
    calls = (run, run_baseline) if dist.get_rank() else (model, baseline)
    assert_close(*(call(first_x) for call in calls), "y with mixed capacities")


@register_check
def check_static_sizes(mesh):
    """Under a capacity, the bytes that a rank sends depend on its token count and not on its routing."""
    _, run, _, _ = get_capped_layer(mesh)

    def get_sent_bytes(x):
        with EventRecorder().record_events() as recorder, torch.no_grad():
            run(x)
        return recorder.sent_bytes

    short_bytes = get_sent_bytes(torch.randn(1, 8, H))
    assert get_sent_bytes(torch.randn(1, 1, H).repeat(1, 8, 1)) == short_bytes
    long_bytes = [get_sent_bytes(torch.randn(1, 64, H)) for _ in range(2)]
    assert long_bytes[0] == [short_bytes[0], long_bytes[1][0] - short_bytes[0], long_bytes[1][1]]
    later_bytes = [get_sent_bytes(torch.randn(1, 8, H)) for _ in range(5)]
    assert later_bytes == [[long_bytes[1][0], short_bytes[1]]] * 4 + [short_bytes]


@register_check
@without_cpp
def check_compiled_checkpointing(mesh):
    """The recomputation repeats the all-to-all, with predicted sizes that differ from the forward's."""
    model, _, baseline, run_baseline = get_capped_layer(mesh, Block(graph_models.Gather(), checkpointed=True))
    compiled = torch.compile(model, backend="moe", options=CAPACITY, fullgraph=True, dynamic=True)
    for lengths in ((9, 14), (21, 6)):
        compare_results(model, compiled, baseline, create_inputs(*lengths), run_baseline)


@register_check
def check_triton_kernels(mesh):
    """The Triton kernels, in Triton's interpreter, handle messages with padding rows."""
    model, _, baseline, run_baseline = get_capped_layer(mesh)
    compare_results(
        model,
        fuse_without_inductor(model, CAPACITY | {"kernels": "triton"})[0],
        baseline,
        create_inputs(9, 6),
        run_baseline,
    )


@register_check
def check_gradient_modes(mesh):
    """With only the experts trainable, the backward returns no rows. A frozen model's output needs no gradient."""
    model, baseline = shard_model(graph_models.Gather().double(), mesh, torch.randn(2, 5, H).double())
    for module in (model, baseline):
        module.router.requires_grad_(False)
    for lengths in ((7, 10), (0, 10)):
        model.zero_grad(), baseline.zero_grad()
        inputs = [x.double() for x in create_inputs(*lengths)]
        (sum(compute_loss(baseline(x)) for x in inputs) / mesh.size()).backward()
        loss = compute_loss(model(inputs[dist.get_rank()]))
        with EventRecorder().record_events() as recorder:
            loss.backward()
        assert [event for event in recorder.events if event != "experts"] == ["start rows", "wait rows"]
        assert_close(get_full_tensor(model.w1.grad), baseline.w1.grad, "w1")
    assert not model.requires_grad_(False)(inputs[dist.get_rank()]).requires_grad


@register_check
def check_weight_layouts(mesh):
    for layer_class in (
        graph_models.DenseScoreFirst,
        graph_models.DenseFlatWeights,
        graph_models.ModulesOntoShared,
        graph_models.OneHot,
    ):
        model, baseline = shard_model(layer_class(), mesh)
        compare_results(model, model, baseline, create_inputs(9, 14))
        if layer_class is not graph_models.OneHot:  # its forward fails on zero tokens
            compare_results(model, model, baseline, create_inputs(0, 14))


@register_check
def check_transformers_model(mesh):
    model, baseline = shard_model(
        hf_models.create_tiny_model("gpt_oss", num_hidden_layers=1), mesh, hf_models.create_input_ids()
    )
    assert model.state_dict().keys() == baseline.state_dict().keys()
    compare_results(model, model, baseline, [hf_models.create_input_ids(1, 4 + rank) for rank in range(mesh.size())])


@register_check
def check_training_features(mesh):
    model, baseline = shard_model(Block(graph_models.Gather(), checkpointed=True), mesh)
    compare_results(model, moe_compile.reference(model), baseline, create_inputs(20, 11))
    model, baseline = shard_model(graph_models.ModulesOntoShared(), mesh)
    compare_results(model, moe_compile.reference(model), baseline, create_inputs(6, 11))
    model, baseline = shard_model(Block(create_moe(router="gshard", threshold=0.0), checkpointed=True), mesh)
    for lengths in ((20, 11), (20, 0)):
        compare_results(model, model, baseline, create_inputs(*lengths))
    model, baseline = shard_model(create_moe(), mesh)
    with torch.autocast("cpu", torch.bfloat16):
        compare_results(model, model, baseline, create_inputs(8), tolerance=0.05)
    for module in (model, baseline):
        module.experts.requires_grad_(False)
    compare_results(model, model, baseline, create_inputs(8, 0))
    with torch.no_grad():
        x = create_inputs(0, 5)[dist.get_rank()]
        assert_close(model(x), baseline(x), "y without gradients")


def shard_mixed_model(mesh):
    """Shard a model that has stacked experts and a Python loop over expert modules."""
    return shard_model(nn.Sequential(create_moe(), bench_layers.ModuleListLayer(create_weights())), mesh)


@register_check
def check_ddp_and_save(mesh):
    model, baseline = shard_mixed_model(mesh)
    wrapped = nn.parallel.DistributedDataParallel(nn.Sequential(model))  # any wrapper, such as torch.compile's
    for lengths in ((1, 9), (0, 9)):
        with torch._dynamo.config.patch(assume_static_by_default=False):
            compare_results(model, wrapped, baseline, create_inputs(*lengths), is_reduced=True)
    compare_step(model, baseline)
    root, root_baseline = shard_model(graph_models.Gather(), mesh)
    compare_results(
        root, nn.parallel.DistributedDataParallel(root), root_baseline, create_inputs(4, 7), is_reduced=True
    )
    dcp.save(model.state_dict(), checkpoint_id=OUTPUT_DIRECTORY / "checkpoint")
    if dist.get_rank() == 0:
        torch.save(baseline.state_dict(), OUTPUT_DIRECTORY / "baseline.pt")
    with pytest.raises(moe_compile.MoECompileError, match="ignored_params"):
        fully_shard(model[1], mesh=mesh)


@register_check
def check_2d_mesh(mesh):
    """Experts are sharded over one mesh dimension, and again by FSDP over the other."""
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    with pytest.raises(moe_compile.MoECompileError, match="2 dimensions"):
        moe_compile.parallelize(create_moe(), grid, (torch.randn(4, H),))
    model, baseline = shard_model(Block(create_moe()), grid["ep"])
    fully_shard(model.layer.experts, mesh=grid["dp"])
    fully_shard(model, mesh=mesh)
    compare_results(model, model, baseline, create_inputs(6, 9, 4), is_reduced=True)
    compare_step(model, baseline)


@register_check
def check_load_under_fsdp(mesh):
    baseline = nn.Sequential(create_moe(), bench_layers.ModuleListLayer(create_weights()))
    model = copy.deepcopy(baseline).to("meta")
    moe_compile.parallelize(model, mesh, (torch.empty(2, 5, H, device="meta"),)).to_empty(device="cpu")
    state = model.state_dict()
    dcp.load(state, checkpoint_id=OUTPUT_DIRECTORY / "checkpoint")
    model.load_state_dict(state)
    baseline.load_state_dict(torch.load(OUTPUT_DIRECTORY / "baseline.pt"))
    fully_shard(model, mesh=mesh, ignored_params=moe_compile.expert_parameters(model))
    compare_results(model, model, baseline, create_inputs(6, 9, 0), is_reduced=True)
    compare_step(model, baseline)


def run_script(path, *arguments):
    """Run a script in the existing process group, without Inductor, and return its stdout."""
    with (
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        without_inductor(),
        mock.patch("torch.cuda.device_count", lambda: 0),
        mock.patch("sys.argv", [path, *arguments]),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        torch.enable_grad(),
    ):
        runpy.run_path(str(ROOT / path), run_name="__main__")
    return stdout.getvalue()


@register_check
def check_scripts(mesh):
    losses = [float(line.split()[-1]) for line in run_script("examples/expert_parallel.py").splitlines()]
    table = run_script("scripts/slowest_rank.py", "--layer", "16,8,4,2", "--tokens", "32", "--rounds", "1")
    assert dist.get_rank() or (losses[-1] < losses[0] and "| dropless" in table)


class WeightPenalty(graph_models.Gather):
    def forward(self, x):
        return super().forward(x) + self.w1.square().mean()


class MaxCombine(graph_models.Gather):
    def combine(self, outputs, topk_weights):
        return (outputs * topk_weights[..., None]).amax(1)


@register_check
def check_errors(mesh):
    x, error = torch.randn(2, 5, H), moe_compile.MoECompileError
    with pytest.raises(error, match="2 ranks does not divide the 5 experts"):
        moe_compile.parallelize(moe_compile.nn.MoE(H, 8, 5, 2), mesh, (x,))
    with pytest.raises(error, match="no MoE layer"):
        moe_compile.parallelize(nn.Linear(H, H), mesh, (x,))
    with pytest.raises(error, match="declined"):
        moe_compile.parallelize(MaxCombine(), mesh, (x,))
    with pytest.raises(error, match="dry run failed"):
        moe_compile.parallelize(create_moe(), mesh, (x[..., :3] if dist.get_rank() else x,))
    with pytest.raises(error, match="only by a layer that is fused"):
        moe_compile.parallelize(WeightPenalty(), mesh, (x,))(x)
    model, _ = shard_model(graph_models.Gather(), mesh, x[:, : 5 * dist.get_rank()])
    with pytest.raises(error, match="sharded already"):
        moe_compile.parallelize(model, mesh, (x,))
    with pytest.raises(error, match='backend="moe"'):
        torch.compile(model, backend="eager")(x)
    with pytest.raises(error, match="second-order"):
        torch.autograd.grad(model(x).sum(), model.router.weight, create_graph=True)
    mismatch, run = "differ in their dtype or in what needs a gradient", fuse_without_inductor(model, CAPACITY)[0]
    expected = run(x)
    with pytest.raises(error, match=mismatch), torch.autocast("cpu", enabled=dist.get_rank() == 0):
        run(x)
    for router_is_trained, length in ((True, 5), (False, 5), (True, 0)):
        model.router.requires_grad_(router_is_trained)
        with pytest.raises(error, match=mismatch), torch.set_grad_enabled(dist.get_rank() == 0):
            model(x[:, :length] if dist.get_rank() else x)
    assert torch.equal(run(x), expected)  # the errors left no collective unmatched


def create_skipping_layer():
    """Return a loop that skips unused experts, and one token per rank. Only rank r uses expert r, none the last."""
    layer = loop_models.SkipByCounts()
    layer.router.weight.data = torch.eye(graph_models.E, H)
    inputs = [0.1 * x for x in create_inputs(1)]
    for rank, x in enumerate(inputs):
        x[..., [rank, 3]] += 2
    return layer, inputs


@register_check
def check_unused_experts_data_parallel(mesh):
    """An expert's gradient is None only if no rank used it, also under a DDP that waits for every gradient."""
    bucket_views = {"gradient_as_bucket_view": True}
    for ddp_options in (None, {"find_unused_parameters": True}, {}, {"static_graph": True}, bucket_views):
        model, inputs = create_skipping_layer()
        baseline = copy.deepcopy(model)
        with without_inductor():
            model.compile(backend="moe", options={"strict": True})
            if ddp_options is None:
                run = fully_shard(nn.Sequential(model), mesh=mesh)
            else:
                run = nn.parallel.DistributedDataParallel(model, **ddp_options)
            for step_inputs in (inputs, [x.roll(1, -1) for x in inputs]):
                compare_results(model, run, baseline, step_inputs, is_reduced=True)
                assert get_names_without_gradient(baseline)
                assert get_names_without_gradient(model) == get_names_without_gradient(baseline)


class CheckpointedLayer(nn.Module):
    """The gradient of `scale` is computed last, so DDP's all-reduce ends after the checkpoint's backward."""

    def __init__(self, layer, use_reentrant):
        super().__init__()
        self.layer, self.use_reentrant, self.scale = layer, use_reentrant, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return checkpoint(self.layer, self.scale * x, use_reentrant=self.use_reentrant)


@register_check
def check_unused_experts_ddp_accumulation(mesh):
    """Two microbatches use different experts, and only the second is reduced."""
    for use_reentrant in (False, True):
        layer, inputs = create_skipping_layer()
        model, microbatches = CheckpointedLayer(layer, use_reentrant), (inputs, [x.roll(1, -1) for x in inputs])
        baseline, run = copy.deepcopy(model), nn.parallel.DistributedDataParallel(model)
        with without_inductor():
            layer.compile(backend="moe", options={"strict": True})
            for context, step_inputs in zip((run.no_sync, contextlib.nullcontext), microbatches, strict=True):
                with context():
                    compute_loss(run(step_inputs[dist.get_rank()])).backward()
                (sum(compute_loss(baseline(x)) for x in step_inputs) / mesh.size()).backward()
        assert get_names_without_gradient(baseline)
        assert_close(*([param.grad for param in module.parameters()] for module in (model, baseline)), "the gradients")


def get_names_without_gradient(model):
    return [name for name, parameter in model.named_parameters() if parameter.grad is None]


@register_check
def check_unused_sharded_experts(mesh):
    """Unused experts get no gradient. torch's clipping spans all ranks' experts, unless it receives a single expert."""
    layer, inputs = create_skipping_layer()
    model, baseline = shard_model(layer, mesh)
    only_first_rank = [x.roll(-1, -1) for x in (inputs[1], inputs[1])]  # experts 0 and 2
    for step_inputs, norm_type in ((inputs, 2), ([inputs[0], *create_inputs(0)[1:]], 1), (only_first_rank, math.inf)):
        compare_results(model, model, baseline, step_inputs)
        local_names = dict(model.named_parameters())
        assert get_names_without_gradient(model) == [
            n for n in get_names_without_gradient(baseline) if n in local_names
        ]
        for name, parameter in model.named_parameters():  # as DDP would leave the dense gradients
            parameter.grad = copy.deepcopy(baseline.get_parameter(name).grad)
        for index in (0, 3):
            norms = [torch_clip_grad_norm_(module.experts[index].parameters(), 1e9) for module in (model, baseline)]
            assert_close(norms[0], norms[1] * (index // 3 == dist.get_rank()), "one expert's norm")
        trained = [[p for p in module.parameters() if p.grad is not None] for module in (model, baseline)]
        assert_close(*(torch_clip_grad_norm_(parameters, 0.1, norm_type) for parameters in trained), "the norm")
        for name, parameter in model.named_parameters():
            assert_close(parameter.grad, baseline.get_parameter(name).grad, f"{name} after clipping", 1e-6)


@register_check
def check_bias_data_parallel(mesh):
    """DDP broadcasts rank 0's buffers before each forward, and FSDP casts them."""
    precision = MixedPrecision(buffer_dtype=torch.bfloat16)
    for wrap in (
        lambda layer: nn.parallel.DistributedDataParallel(nn.Sequential(layer)),
        lambda layer: FullyShardedDataParallel(layer, device_id=torch.device("cpu"), mixed_precision=precision),
    ):
        layer = create_moe(bias_rate=0.001)
        layer.router.bias.normal_(1, 0.01)
        baseline, run = copy.deepcopy(layer), wrap(layer)
        for _ in range(3):
            inputs = create_inputs(20)
            run(inputs[dist.get_rank()]).sum().backward()
            baseline(torch.cat(inputs))
        layer.update_bias(dist.group.WORLD), baseline.update_bias()
        assert torch.equal(layer.router.bias, baseline.router.bias)


@register_check
def check_unsorted_ranks(mesh):
    ranks = [2, 0, 3, 1]  # not its own inverse
    meshes = [DeviceMesh("cpu", ranks)]
    if "sort_ranks" in inspect.signature(dist.new_group).parameters:
        meshes.append(DeviceMesh.from_group(dist.new_group(ranks, sort_ranks=False), "cpu"))
    for index, unsorted_mesh in enumerate(meshes):
        model, baseline = shard_model(create_moe(capacity_factor=1.0), unsorted_mesh)
        for _ in range(2):
            compare_results(model, model, baseline, create_inputs(9, 14, 0, 5))
        dcp.save(model.state_dict(), checkpoint_id=OUTPUT_DIRECTORY / f"unsorted-{index}")
        state = {name: torch.empty_like(tensor) for name, tensor in baseline.state_dict().items()}
        dcp.load(state, checkpoint_id=OUTPUT_DIRECTORY / f"unsorted-{index}")
        assert_close(state, baseline.state_dict(), "the checkpoint")


def run_rank(rank, world_size, check_names):
    os.environ["LOCAL_WORLD_SIZE"] = str(world_size)
    store = f"file://{OUTPUT_DIRECTORY}/store-{world_size}"
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=600), world_size, rank)
    world = init_device_mesh("cpu", (world_size,))
    outcomes = {}
    for name in check_names:
        torch.manual_seed(0)
        outcomes[name] = "passed"
        try:
            CHECKS[name](world)
        except BaseException:
            outcomes[name] = traceback.format_exc()
            raise  # the other ranks may be waiting for this one: the parent terminates them
        finally:
            (OUTPUT_DIRECTORY / f"{world_size}-{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


@without_cpp
def warm_up_caches():
    """Do once what each rank would repeat: lazy imports, Inductor's pattern tables, and lifting a loop on meta."""
    # Autograd's first backward starts a thread for each device, which a fork would lose. Fake tensors add a device.
    torch.ones(1, requires_grad=True).backward()
    importlib.import_module("moe_compile.parallel.api")
    hf_models.create_tiny_model("gpt_oss", num_hidden_layers=1)
    x = torch.randn(2, 5, H)
    torch.compile(graph_models.Gather(), backend="moe")(x).sum().backward()
    moe_compile.prepare(bench_layers.ModuleListLayer(create_weights()).to("meta"), (x.to("meta"),))
    torch.compiler.reset()


def main():
    gc.disable()
    torch._dynamo.config.run_gc_after_compile = False
    # A trace with symbolic sizes costs several static ones, so only the checks that request dynamic sizes get them.
    torch._dynamo.config.automatic_dynamic_shapes = False
    library_patches.disable_compile_diagnostics()
    library_patches.cache_interpreter_builtins()
    # Every rank traces each layer in dry runs, uncompiled, compiled and as reference.
    fusion.match_layer = functools.partial(match_layer_shared, OUTPUT_DIRECTORY / "matches")
    warm_up_caches()
    for world_size, check_names in json.loads(sys.argv[2]).items():
        arguments = (int(world_size), check_names)
        torch.multiprocessing.start_processes(run_rank, arguments, int(world_size), start_method="fork")


if __name__ == "__main__":
    OUTPUT_DIRECTORY = Path(sys.argv[1])
    main()
