"""A dry run changes nothing that the user's code or another thread can see."""

import concurrent.futures
import functools
import itertools
import random
import sys
import warnings

import loop_models
import numpy
import pytest
import torch
from graph_models import H
from torch import nn

import moe_compile
from moe_compile.export.model_conversion import create_exportable_model
from moe_compile.parallel.sharding_plan import create_sharding_plan
from moe_compile.passes.loops import lifting
from moe_compile.passes.loops.api import lift_layers
from moe_compile.passes.loops.layer_discovery import LayerFinder
from moe_compile.runtime import dry_run

CALL_COUNT, HISTORY, COUNTER, TOTAL = 0, {"calls": []}, itertools.count(), torch.zeros(())


@functools.cache
def get_cached_ones(size):
    return torch.ones(size)


def create_counter():
    count = 0

    def increment(step=1, steps=[]):  # noqa: B006
        nonlocal count
        count += step
        steps.append(step)
        return count, len(steps)

    return increment


increment = create_counter()


class Stateful(loop_models.ActiveExpertsStacked):
    class_count = 0

    def route(self, x):
        global CALL_COUNT
        CALL_COUNT += 1
        type(self).class_count += 1
        HISTORY["calls"].append(increment())
        TOTAL.add_(next(COUNTER) + random.random() + numpy.random.rand() + torch.rand(()))
        print("routing")
        return super().route(x * get_cached_ones(H))


def test_prepare_writes_to_no_state_that_user_code_reaches(capsys):
    model, x = Stateful(), torch.randn(2, 7, H)
    states = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    moe_compile.prepare(model, (x,))
    assert "run_experts" in vars(model)
    assert (CALL_COUNT, Stateful.class_count, HISTORY, float(TOTAL)) == (0, 0, {"calls": []}, 0)
    assert (increment(), next(COUNTER), get_cached_ones.cache_info().currsize) == ((1, 1), 0, 0)
    assert states == (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert capsys.readouterr().out == ""


def call_in_other_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_other_thread_sees_no_change_during_dry_run(monkeypatch, request):
    model, hooked, seen = loop_models.ActiveExpertsStacked(), [], []
    compiled = torch.compile(lambda x: x + torch.compiler.is_dynamo_compiling(), backend="eager")
    request.addfinalizer(nn.modules.module.register_module_forward_hook(lambda m, *_: hooked.append(m)).remove)
    monkeypatch.setitem(HISTORY, "calls", [])

    def observe_state():
        HISTORY["calls"].append(1)
        nn.Identity()(torch.zeros(1))
        return compiled(torch.zeros(1)).item(), sys.stdout, warnings.filters, model.training

    def on_host_read(finder, tensor):
        seen.append(call_in_other_thread(observe_state))

    expected = observe_state()
    monkeypatch.setattr(LayerFinder, "record_host_read", on_host_read)
    moe_compile.prepare(model, (torch.randn(2, 7, H),))
    assert seen and all(state == expected for state in seen)
    assert len(HISTORY["calls"]) == len(hooked) == len(seen) + 1


def test_reference_leaves_model_compiled_and_forwards_its_assignments():
    model, x = loop_models.OneHotMasks(), torch.randn(2, 7, H)
    model.compile(backend="eager")
    compiled_call, seen = model._compiled_call_impl, []
    model.router.register_forward_hook(torch.compiler.disable(lambda *_: seen.append(model._compiled_call_impl)))
    y = moe_compile.reference(model, {"strict": True})(x)
    assert seen == [compiled_call] and model.logits.shape[0] == 14
    torch.testing.assert_close(y, model.forward(x))


@pytest.mark.parametrize("max_copied_bytes", [0, 1 << 20])
def test_explain_does_not_write_to_parameters(max_copied_bytes, monkeypatch):
    monkeypatch.setattr(dry_run, "_MAX_COPIED_BYTES", max_copied_bytes)
    model = nn.Sequential(nn.Embedding(9, H, max_norm=1.0), moe_compile.nn.MoE(H, 24, 5, 2)).eval()
    expected = model[0].weight.clone()
    assert len(moe_compile.explain(model, (torch.arange(8)[None],)).fused) == 1
    assert torch.equal(model[0].weight, expected)


def test_assert_matches_eager_does_not_write_to_parameters(no_inductor):
    model = nn.Sequential(nn.Embedding(9, H, max_norm=1.0), moe_compile.nn.MoE(H, 24, 5, 2)).eval()
    expected = model[0].weight.clone()
    with torch.no_grad():
        moe_compile.testing.assert_matches_eager(model, (torch.arange(8)[None],))
    assert torch.equal(model[0].weight, expected)


def test_sharding_plan_and_exported_copy_do_not_write_to_parameters():
    model, ids = nn.Sequential(nn.Embedding(9, H, max_norm=1.0), moe_compile.nn.MoE(H, 24, 4, 2)), torch.arange(8)[None]
    expected = model[0].weight.clone()
    assert create_sharding_plan(model, (ids,), None, 2).shard_dims == {"1.experts.up": 0, "1.experts.down": 0}
    create_exportable_model(model)(ids)
    assert torch.equal(model[0].weight, expected)


class WideLoop(loop_models.WhereLoop):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(H, 4096), nn.GELU(), nn.Linear(4096, H)) for _ in range(6))


def test_layer_traces_do_not_store_activations(monkeypatch):
    graphs, create_graph = [], lifting.TraceGraph
    monkeypatch.setattr(lifting, "TraceGraph", lambda trace: graphs.append(create_graph(trace)) or graphs[-1])
    with torch.device("meta"):
        model, x = WideLoop(), torch.empty(2, 7, H)
    assert lift_layers(LayerFinder(model, only_loops=True).discover_layers(((x,), {})), grad=False)[0].lifted_method
    values = [node.meta["val"] for graph in graphs for node in graph.nodes]
    rows = [value for value in values if isinstance(value, torch.Tensor) and value.dim() > 1 and not value.is_meta]
    assert max(value.untyped_storage().nbytes() for value in rows if value.shape[-1] == 4096) <= 4
