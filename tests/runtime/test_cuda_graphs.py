"""Fused layers inside CUDA graphs: replay tests on a GPU, and tests of the recording decisions on any device."""

import copy
import importlib
import types

import pytest
import torch
import transformers
from graph_models import Gather, H
from hf_models import create_input_ids, create_tiny_model
from torch import nn
from torch._dynamo.utils import counters
from torch.testing import assert_close

import moe_compile
from moe_compile import MoECompileError, torch_compat

pytestmark = pytest.mark.usefixtures("cached_matches")

REDUCE_OVERHEAD = {"mode": "reduce-overhead"}
CAPPED = {"expert_capacity": 1}
WARMUP_CALL_COUNT = 2  # CUDA graph trees run a graph once without recording, then record it
TOLERANCE = {"atol": 1e-3, "rtol": 1e-3}


def make_model(device, experts_implementation=None):
    """Return an fp32 model, so that rounding changes neither a token's experts nor the generated text."""
    return create_tiny_model("qwen3_moe", experts_implementation, num_hidden_layers=1).to(device)


def make_left_padded_mask(pad_counts, length, device):
    return (torch.arange(length) >= torch.tensor(pad_counts)[:, None]).long().to(device)


def generate(model, ids, mask, **settings):
    """Return the generated ids, and each step's logits."""
    output = model.generate(
        ids, attention_mask=mask, max_new_tokens=6, do_sample=False, eos_token_id=None, output_logits=True,
        return_dict_in_generate=True, **settings,
    )  # fmt: skip
    return output.sequences, torch.stack(output.logits)


@pytest.fixture
def launches(monkeypatch):
    """Record each Python call of the Triton target, which a replay skips, as (direction, is_capturing)."""
    target, records = importlib.import_module("moe_compile.kernels.triton.target"), []

    def record_calls(direction):
        original = getattr(target, direction)

        def call(*args, **kwargs):
            records.append((direction, torch.cuda.is_current_stream_capturing()))
            return original(*args, **kwargs)

        monkeypatch.setattr(target, direction, call)

    record_calls("forward")
    record_calls("backward")
    counters.clear()
    yield records
    assert counters["inductor"]["cudagraph_skips"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("setup", ["default", "reduce-overhead", "compile_config"])
def test_generate_replays_decoding_steps_with_static_cache(setup, launches):
    model, settings = make_model("cuda"), {"cache_implementation": "static"}
    prompts = [
        (create_input_ids(2, 7).cuda(), make_left_padded_mask([0, pad_count], 7, "cuda")) for pad_count in (2, 4)
    ]
    expected = [generate(model, *prompt) for prompt in prompts]
    if setup == "compile_config":
        settings["compile_config"] = transformers.CompileConfig(backend="moe")
    else:
        model.compile(backend="moe", mode=setup)

    assert_close(generate(model, *prompts[0], **settings), expected[0], **TOLERANCE)
    prompt_launches = [] if setup == "compile_config" else [("forward", False)]
    assert launches == [*prompt_launches, ("forward", False), ("forward", True)]  # for five decoding steps

    launches.clear()
    assert_close(generate(model, *prompts[1], **settings), expected[1], **TOLERANCE)
    # The graph is recorded again if the new cache has another address.
    assert launches in (prompt_launches, [*prompt_launches, ("forward", True)])


@pytest.mark.gpu
def test_training_step_replays_forward_and_backward(launches):
    model = make_model("cuda").train()
    eager_model = copy.deepcopy(model)
    model.compile(backend="moe", **REDUCE_OVERHEAD)

    def compute_gradients(model, ids):
        model.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    for _ in range(WARMUP_CALL_COUNT + 2):
        ids = create_input_ids().cuda()
        assert_close(compute_gradients(model, ids), compute_gradients(eager_model, ids), **TOLERANCE)
    assert launches == [("forward", False), ("backward", False), ("forward", True), ("backward", True)]


@pytest.mark.gpu
@torch.no_grad()
def test_loop_layer_is_replayed(launches):
    model = make_model("cuda", "eager")
    eager_model = copy.deepcopy(model)
    model.compile(backend="moe", **REDUCE_OVERHEAD)
    for _ in range(WARMUP_CALL_COUNT + 2):
        ids = create_input_ids().cuda()
        assert_close(model(ids, use_cache=False).logits, eager_model(ids, use_cache=False).logits, **TOLERANCE)
    assert launches == [("forward", False), ("forward", True)]


@pytest.mark.gpu
@torch.no_grad()
def test_capped_replay_reads_current_mask(launches):
    model, ids, options = make_model("cuda"), create_input_ids(2, 7).cuda(), {"capacity_factor": 0.75}
    masks = [make_left_padded_mask(pad_counts, 7, "cuda") for pad_counts in ([0, 0], [1, 2], [5, 0], [3, 4])]
    with moe_compile.reference(model, options) as reference:
        expected = [reference(ids, mask, use_cache=False).logits for mask in masks]
    model.compile(backend="moe", options={**options, **REDUCE_OVERHEAD})
    for mask, logits in zip(masks, expected, strict=True):
        assert_close(model(ids, mask, use_cache=False).logits[mask.bool()], logits[mask.bool()], **TOLERANCE)
    assert launches == [("forward", False), ("forward", True)]


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Run the backend's graphs without Inductor. Record each one's module and whether it may be a CUDA graph."""
    records = []

    def record_graph(module, inputs, options, *_):
        records.append(types.SimpleNamespace(module=module, is_recordable=bool(options.get("triton.cudagraphs"))))
        return module.forward

    monkeypatch.setattr(torch_compat, "compile_with_inductor", record_graph)
    return records


def make_static_cache_settings(**compile_settings):
    """Make `generate` compile its decoding step on a CPU as it does on a GPU."""
    compile_config = transformers.CompileConfig(**compile_settings)
    compile_config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": compile_config}


def count_fused_layers(module):
    return sum(getattr(node.target, "__name__", "") == "run_fused_layer" for node in module.graph.nodes)


def get_static_state_names(module):
    return [
        node.name
        for node in module.graph.find_nodes(op="placeholder")
        if torch_compat.is_parameter(node, node.meta["example_value"]) and "self" not in node.name
    ]


@pytest.mark.parametrize(
    ("options", "compile_settings", "is_recordable"),
    [
        ({}, {}, True),
        (REDUCE_OVERHEAD, {}, True),
        ({}, {"fullgraph": True}, True),
        ({}, {"backend": "moe"}, True),
        ({}, {"mode": "default"}, False),
        ({"triton.cudagraphs": False}, {}, False),
    ],
)
def test_generate_records_decoding_step_and_not_prompt(options, compile_settings, is_recordable, compiled_graphs):
    model, ids, mask = make_model("cpu"), create_input_ids(2, 7), make_left_padded_mask([0, 3], 7, "cpu")
    expected = generate(model, ids, mask)
    model.compile(backend="moe", options={"strict": True, **options})
    assert_close(generate(model, ids, mask, **make_static_cache_settings(**compile_settings)), expected, **TOLERANCE)
    prompt, step = compiled_graphs
    assert (prompt.is_recordable, step.is_recordable) == (False, is_recordable)
    assert count_fused_layers(prompt.module) == count_fused_layers(step.module) == 1
    if is_recordable:
        assert {name.rpartition("_")[2] for name in get_static_state_names(step.module)} >= {"keys", "values"}


@pytest.mark.parametrize("compile_target", ["model", "forward", "submodule"])
def test_generate_with_static_cache_keeps_capacity(compile_target, compiled_graphs):
    model, ids, mask = make_model("cpu"), create_input_ids(4, 7), make_left_padded_mask([0, 3, 1, 0], 7, "cpu")
    dropless = generate(model, ids, mask)
    if compile_target == "forward":
        model.forward = torch.compile(model.forward, backend="moe", options=CAPPED)
    else:
        (model if compile_target == "model" else model.model).compile(backend="moe", options=CAPPED)
    expected = generate(model, ids, mask)
    assert not torch.allclose(expected[1], dropless[1], atol=1e-2)
    assert_close(generate(model, ids, mask, **make_static_cache_settings(backend="eager")), expected, **TOLERANCE)


def test_compile_after_generate_replaces_cached_decoding_step(compiled_graphs):
    model, ids, mask = make_model("cpu"), create_input_ids(4, 7), make_left_padded_mask([0, 3, 1, 0], 7, "cpu")
    settings = make_static_cache_settings(backend="eager")
    generate(model, ids, mask, **settings)
    model.compile(backend="moe", options=CAPPED)
    assert_close(generate(model, ids, mask, **settings), generate(model, ids, mask), **TOLERANCE)


@torch.no_grad()
def test_same_shapes_get_separate_graphs_inside_and_outside_region(compiled_graphs):
    model, x = Gather(), torch.randn(2, 5, H)
    model.compile(backend="moe")
    enclosed = torch.compile(model.__call__, **REDUCE_OVERHEAD)
    for _ in range(2):
        assert_close(enclosed(x), model(x))
    assert [graph.is_recordable for graph in compiled_graphs] == [True, False]


@torch.no_grad()
@pytest.mark.parametrize("backend", ["eager", "moe"])
def test_enclosing_region_keeps_capacity_of_submodule(backend, compiled_graphs):
    layer, x = Gather(), torch.randn(2, 5, H)
    expected = moe_compile.reference(layer, CAPPED)(x)
    layer.compile(backend="moe", options=CAPPED)
    assert_close(torch.compile(nn.Sequential(layer), backend=backend)(x), expected, **TOLERANCE)


@torch.no_grad()
def test_enclosing_region_inlines_submodule_with_same_options(compiled_graphs):
    model = nn.Sequential(Gather(), Gather())
    for module in (*model, model):
        module.compile(backend="moe", options=CAPPED)
    torch.compile(model, backend="moe", options=CAPPED)(torch.randn(2, 5, H))
    assert {count_fused_layers(graph.module) for graph in compiled_graphs} == {2}


class Stateful(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.moe, self.update = Gather(), update

    def forward(self, x, state):
        y = self.moe(x)
        self.update(self, state, y)
        return y


def replace_on_argument(module, state, y):
    state.total = state.total + y


def accumulate_on_argument(module, state, y):
    state.total += y


def replace_on_module(module, state, y):
    module.mean = y.mean()


class State:
    def __init__(self):
        self.total = torch.zeros(2, 5, H)


@torch.no_grad()
@pytest.mark.parametrize(
    ("update", "is_recordable", "static_count"),
    [(replace_on_argument, False, 0), (accumulate_on_argument, True, 1), (replace_on_module, True, 0)],
)
def test_state_update_decides_recording(update, is_recordable, static_count, compiled_graphs):
    torch.compile(Stateful(update), backend="moe", **REDUCE_OVERHEAD)(torch.randn(2, 5, H), State())
    (graph,) = compiled_graphs
    assert (graph.is_recordable, len(get_static_state_names(graph.module))) == (is_recordable, static_count)


class Fragmented(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Gather(), Gather()

    def forward(self, x, attention_mask):
        torch._dynamo.graph_break()
        return self.second(self.first(x))


@torch.no_grad()
@pytest.mark.parametrize("dynamic", [False, True])
def test_padding_is_one_input_of_graph_that_never_reads_mask(dynamic, compiled_graphs):
    model, options = Fragmented(), {"capacity_factor": 0.75}
    compiled = torch.compile(model, backend="moe", dynamic=dynamic, options=options)
    with moe_compile.reference(model, options) as reference:
        for pad_counts, length in [([0, 2], 6), ([4, 1], 6), *[([3, 0, 5], 9)] * dynamic]:
            x, mask = torch.randn(len(pad_counts), length, H), make_left_padded_mask(pad_counts, length, "cpu")
            assert_close(compiled(x, mask), reference(x, mask), **TOLERANCE)
    (graph,) = compiled_graphs
    padding = graph.module.graph.find_nodes(op="placeholder")[-1]
    assert padding.meta["example_value"].dtype == torch.bool and len(padding.users) == 2


@torch.no_grad()
def test_mask_with_data_dependent_token_count_raises(compiled_graphs):
    class Unpadded(Fragmented):
        def forward(self, x, attention_mask):
            rows = x[attention_mask.bool()]
            torch._check(rows.shape[0] > 1)
            return self.first(rows[None])

    compiled = torch.compile(Unpadded(), backend="moe", fullgraph=True, options=CAPPED)
    with pytest.raises(MoECompileError, match="data-dependent"):
        compiled(torch.randn(2, 6, H), make_left_padded_mask([0, 2], 6, "cpu"))
