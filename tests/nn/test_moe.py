"""Each router against its published definition, computed token by token in Python."""

import copy
import io
import math
import pickle
import runpy
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from moe_compile import routing_stats
from moe_compile.errors import MoECompileError, OptionError
from moe_compile.nn import MoE, experts

H, I = 16, 8
ROUTERS = {"topk": 2, "switch": 1, "gshard": 2, "st_moe": 2, "vmoe": 2, "expert_choice": 2, "deepseek_v3": 3}
NO_NOISE = {"jitter": 0, "noise": 0, "threshold": 0}
every_router = pytest.mark.parametrize("router", ROUTERS)


def make_layer(router, E=16, **settings):
    return MoE(H, I, E, ROUTERS[router], router=router, **settings)


def make_skewed_input(*shape):
    return 2 * (torch.randn(*shape, H) + torch.randn(H))


def make_identity_router_layer(router, E, top_k, **settings):
    """Return a layer whose logits are the first E features of x."""
    layer = MoE(H, I, E, top_k, router=router, dtype=torch.float64, **settings)
    layer.router.weight.data = torch.eye(E, H, dtype=torch.float64)
    return layer


def embed_logits(logits):
    logits = torch.as_tensor(logits, dtype=torch.float64)
    return torch.cat([logits, torch.randn(len(logits), H - logits.shape[1], dtype=torch.float64)], 1)


def embed_probabilities(rows):
    return embed_logits(torch.tensor(rows, dtype=torch.float64).log())


def apply_swiglu(x, up, down):
    gate, value = (up @ x).chunk(2)
    return down @ (F.silu(gate) * value)


def combine_experts(layer, x, routes):
    """Return y from one {expert: weight} for each token."""
    up, down = layer.experts.up, layer.experts.down
    rows = zip(x, routes, strict=True)
    return torch.stack(
        [sum((w * apply_swiglu(row, up[e], down[e]) for e, w in route.items()), 0 * row) for row, route in rows]
    )


def test_default_is_dropless_softmax_top_k():
    layer, x = MoE(H, I, 6, 2, shared_experts=2, dtype=torch.float64), make_skewed_input(20).double().requires_grad_()
    probabilities = (x @ layer.router.weight.T).softmax(1)
    top_ids = [sorted(range(6), key=lambda e, p=p: -p[e])[:2] for p in probabilities]
    routes = [{e: p[e] / p[pair].sum() for e in pair} for p, pair in zip(probabilities, top_ids, strict=True)]
    shared = torch.stack([apply_swiglu(row, layer.shared.up.weight, layer.shared.down.weight) for row in x])
    load = [sum(e in pair for pair in top_ids) for e in range(6)]
    loss = 0.01 * 6 * sum(load[e] / 40 * probabilities[:, e].mean() for e in range(6))
    expected, y = combine_experts(layer, x, routes) + shared, layer(x)
    assert_close((y, layer.aux_loss), (expected, loss))
    assert (layer.stats.load.tolist(), layer.stats.kept.tolist(), layer.stats.drop_rate) == (load, load, 0)
    assert layer.stats.imbalance == pytest.approx(max(load) / (40 / 6))
    leaves = [x, *layer.parameters()]
    assert_close(
        *(torch.autograd.grad(a.square().sum() + b, leaves) for a, b in [(y, layer.aux_loss), (expected, loss)])
    )


def test_switch_matches_worked_example():
    layer = make_identity_router_layer("switch", 2, 1).eval()
    x = embed_probabilities([[0.6, 0.4], [0.7, 0.3], [0.9, 0.1], [0.2, 0.8]])  # C = floor(1.25 · 4 / 2) = 2
    assert_close(layer(x), combine_experts(layer, x, [{0: 0.6}, {0: 0.7}, {}, {1: 0.8}]))
    assert layer.aux_loss.item() == pytest.approx(0.01 * 2 * (0.75 * 0.6 + 0.25 * 0.4))
    assert (layer.stats.load.tolist(), layer.stats.kept.tolist(), layer.stats.drop_rate) == ([3, 1], [2, 1], 0.25)


@pytest.mark.parametrize("router", ["gshard", "st_moe"])
def test_top_2_prioritizes_first_choices_and_has_larger_eval_capacity(router):
    layer = make_identity_router_layer(router, 4, 2, threshold=0)
    rows = [[0.3, 0.5, 0.1, 0.1], [0.2, 0.1, 0.6, 0.1], [0.5, 0.3, 0.1, 0.1], [0.6, 0.2, 0.1, 0.1]]
    x = embed_logits(torch.tensor(rows, dtype=torch.float64).log() + 3)  # so every logsumexp is 3
    dropless_routes = [{1: 5 / 8, 0: 3 / 8}, {2: 3 / 4, 0: 1 / 4}, {0: 5 / 8, 1: 3 / 8}, {0: 3 / 4, 1: 1 / 4}]
    capped_routes = [{1: 5 / 8}, {2: 3 / 4}, {0: 5 / 8, 1: 3 / 8}, {0: 3 / 4}]  # C = floor(1.25 · 8 / 4) = 2
    assert_close(layer(x), combine_experts(layer, x, capped_routes))
    balance = 4 * (2 / 4 * 0.4 + 1 / 4 * 0.275 + 1 / 4 * 0.225)
    assert layer.aux_loss.item() == pytest.approx(0.01 * balance + (0.001 * 9 if router == "st_moe" else 0))
    assert (layer.stats.z_loss, layer.stats.drop_rate) == (pytest.approx(9), 3 / 8)
    assert_close(layer.eval()(x), combine_experts(layer, x, dropless_routes))  # C = 4


@pytest.mark.parametrize(("router", "probability"), [("gshard", 0.2), ("st_moe", 0.5)])
def test_second_choice_below_threshold_is_sampled_in_training(router, probability):
    layer, x = make_identity_router_layer(router, 2, 2), embed_probabilities([[0.9, 0.1]] * 4000)
    layer(x)
    assert layer.stats.load.tolist() == [4000, pytest.approx(4000 * probability, rel=0.1)]
    layer.eval()(x)
    assert layer.stats.load.tolist() == [4000, 4000]


def test_vmoe_prioritizes_tokens_by_largest_weight():
    layer = make_identity_router_layer("vmoe", 3, 2).eval()
    x = embed_probabilities([[0.5, 0.3, 0.2], [0.6, 0.3, 0.1], [0.7, 0.2, 0.1]])  # C = floor(1.05 · 6 / 3) = 2
    assert_close(layer(x), combine_experts(layer, x, [{}, {0: 0.6, 1: 0.3}, {0: 0.7, 1: 0.2}]))


@pytest.mark.parametrize(("router", "logit", "expected"), [("vmoe", 0.25, 0.2398), ("switch", 0.01, 0.125)])
def test_training_noise_has_published_scale(router, logit, expected):
    """`expected` is the probability that normal noise of 1/E, or a jitter of ±1%, reverses a margin of `logit`."""
    layer = make_identity_router_layer(router, 4, 1)
    x = embed_logits([[1 + logit, 1, -9, -9]] * 8000)
    layer(x)
    assert layer.stats.load[1] / 8000 == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("settings", "routes", "drop_rate"),
    [
        ({"capacity_factor": 0.5}, [{}, {}, {0: 0.9}, {1: 0.8}], 0.5),
        ({}, [{1: 0.4}, {0: 0.7}, {0: 0.9}, {1: 0.8}], 0),
        ({"capacity_factor": 1.5}, [{0: 0.6, 1: 0.4}, {0: 0.7, 1: 0.3}, {0: 0.9}, {1: 0.8}], 0),
        ({"capacity_factor": 0.5, "scope": "sequence"}, [{1: 0.4}, {0: 0.7}, {0: 0.9}, {1: 0.8}], 0),
        ({"expert_capacity": 9}, [{0: 0.6, 1: 0.4}, {0: 0.7, 1: 0.3}, {0: 0.9, 1: 0.1}, {0: 0.2, 1: 0.8}], 0),
    ],
)
def test_expert_choice_matches_worked_examples(settings, routes, drop_rate):
    layer = make_identity_router_layer("expert_choice", 2, 1, **settings)
    x = embed_probabilities([[0.6, 0.4], [0.7, 0.3], [0.9, 0.1], [0.2, 0.8]])
    assert_close(layer(x.view(2, 2, H)).view(4, H), combine_experts(layer, x, routes))
    assert (layer.stats.imbalance, layer.stats.drop_rate, layer.aux_loss) == (1, drop_rate, 0)


def test_deepseek_v3_matches_reference():
    layer = MoE(H, I, 32, 6, router="deepseek_v3", dtype=torch.float64)
    layer.router.bias.normal_(-1, 0.3)  # negative selection scores, which a group mask of 0 would outrank
    x, bias, routes = make_skewed_input(40).double(), layer.router.bias.tolist(), []
    for logits in (x @ layer.router.weight.T).tolist():
        score = [1 / (1 + math.exp(-logit)) for logit in logits]
        biased_score = [s + b for s, b in zip(score, bias, strict=True)]
        groups = sorted(
            range(8), key=lambda g, biased_score=biased_score: sum(sorted(biased_score[4 * g : 4 * g + 4])[2:])
        )[4:]
        selected = sorted((e for e in range(32) if e // 4 in groups), key=biased_score.__getitem__)[-6:]
        routes.append({e: 2.5 * score[e] / sum(score[c] for c in selected) for e in selected})
    assert_close(layer(x), combine_experts(layer, x, routes))
    assert (layer.aux_loss, layer.stats.drop_rate) == (0, 0)


def test_update_bias_uses_load_accumulated_in_training(tmp_path):
    layer = make_identity_router_layer("deepseek_v3", 3, 1, groups=1)
    layer(embed_logits([[5, 0, 0]] * 3))
    layer(embed_logits([[0, 5, 0]] * 2 + [[0, 0, 5]]))
    layer.eval()(embed_logits([[0, 0, 5]] * 9))
    assert not layer.router.bias.any()
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        layer.update_bias(dist.group.WORLD)
    finally:
        dist.destroy_process_group()
    layer.update_bias()
    assert_close(layer.state_dict()["router.bias"], torch.tensor([-0.001, 0, 0.001]))


def test_bias_stays_float32_after_cast():
    layer = make_layer("deepseek_v3")
    layer.router.bias.fill_(1.001)
    assert_close(layer.bfloat16().router.bias, torch.full((16,), 1.001), atol=0, rtol=0)


def cast_buffer_data(layer):
    layer.router.bias.data = layer.router.bias.bfloat16()  # as FSDP does


def replace_buffer(layer):
    layer.router.bias = layer.router.bias.half()  # as DDP's mixed precision does


@pytest.mark.parametrize("cast", [cast_buffer_data, replace_buffer, lambda layer: layer.type(torch.half).float()])
def test_bias_stays_exact_when_buffers_are_cast(cast):
    layer, x = make_layer("deepseek_v3"), make_skewed_input(600)
    layer.router.bias.normal_(3, 0.02)
    original = copy.deepcopy(layer)
    original.load_state_dict(copy.deepcopy(original).half().float().state_dict())
    layer.load_state_dict(original.state_dict())
    for _ in range(2):
        cast(layer)
        assert torch.equal(layer(x), original(x))
        layer.update_bias(), original.update_bias()
        assert_close(dict(layer.named_buffers()), dict(original.named_buffers()), atol=0, rtol=0)
    for transfer in (copy.deepcopy, lambda module: module.load_state_dict(original.state_dict()) and module):
        cast(layer)
        assert_close(transfer(layer).state_dict(), original.state_dict(), atol=0, rtol=0)


def test_write_to_cast_bias_is_kept():
    layer = make_layer("deepseek_v3")
    cast_buffer_data(layer)
    layer.router.bias.fill_(2)
    assert_close(layer.state_dict()["router.bias"], torch.full((16,), 2.0))


def test_pickle_with_attributes_of_version_0_3_trains():
    original, x = make_layer("deepseek_v3", balance_loss=1.0), make_skewed_input(24)

    class OldPickler(pickle.Pickler):
        def reducer_override(self, module):
            if not isinstance(module, torch.nn.Module):
                return NotImplemented
            state = {name: value for name, value in vars(module).items() if name != "_bias_alias"}
            state |= {"aux_loss": None, "_loss_has_graph": True} if module is original else {}
            return object.__new__, (type(module),), state

    OldPickler(file := io.BytesIO()).dump(original)
    layer = pickle.loads(file.getvalue())
    assert layer.aux_loss is None
    cast_buffer_data(layer)
    for module in (layer, original):
        (module(x).sum() + module.aux_loss).backward()
        module.update_bias()
    assert_close(*((module.state_dict(), module.router.weight.grad) for module in (layer, original)))


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("geglu", lambda h: F.gelu(h[:, :I]) * h[:, I:]),
        ("gelu", F.gelu),
        ("relu", F.relu),
        ("relu2", lambda h: h.relu() ** 2),
    ],
)
def test_activation_matches_reference(activation, function):
    layer, x = MoE(H, I, 1, 1, activation=activation, shared_experts=1), torch.randn(5, H)
    routed = function(x @ layer.experts.up[0].T) @ layer.experts.down[0].T
    assert_close(layer(x), routed + layer.shared.down(function(layer.shared.up(x))))


def test_named_activation_needs_only_table_entry(monkeypatch):
    monkeypatch.setitem(experts.ACTIVATIONS, "reglu", experts._make_gated("relu.default"))
    test_activation_matches_reference("reglu", lambda h: h[:, :I].relu() * h[:, I:])


@every_router
def test_padding_does_not_affect_other_tokens(router):
    layer = make_layer(router, expert_capacity=2, z_loss=0.1, shared_experts=1, **NO_NOISE)
    padding, x = torch.rand(3, 10) < 0.4, make_skewed_input(3, 10)
    results = []
    for inputs in [(x[~padding],), (x.masked_fill(padding[..., None], math.nan), padding)]:
        y = layer(*inputs)
        grads = torch.autograd.grad(y.square().sum() + layer.aux_loss, list(layer.parameters()))
        results.append((y if len(inputs) == 1 else y[~padding], layer.aux_loss, layer.stats, grads))
    assert_close(*results, atol=1e-4, rtol=1e-4)
    assert not y[padding].any()


@every_router
@pytest.mark.parametrize("shape", [(0, H), (2, 0, H), (H,), (3, 1, H), (2, 3, 4, H)])
def test_edge_case_shapes_give_finite_metrics(router, shape):
    layer = make_layer(router, scope="sequence")
    y = layer(torch.randn(shape))
    assert y.shape == shape
    assert all(metric.isfinite().all() for metric in (layer.aux_loss, layer.stats.imbalance, *layer.stats))


@pytest.mark.parametrize("router", ["st_moe", "vmoe", "expert_choice", "deepseek_v3"])
def test_layer_is_one_graph_without_host_sync_for_every_length(router):
    layer = make_layer(router, shared_experts=1, **NO_NOISE)
    original = copy.deepcopy(layer)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for step, length in enumerate([9, 2, 50]):
        x, padding = make_skewed_input(3, length), torch.rand(3, length) < 0.2
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            y = compiled(x, padding)
        assert_close((y, layer.aux_loss, layer.stats), (original(x, padding), original.aux_loss, original.stats))
    assert_close(dict(layer.named_buffers()), dict(original.named_buffers()))
    make_layer(router, device="meta")(x.to("meta"), padding.to("meta"))  # a sync would need data


def test_aux_loss_can_be_read_inside_compiled_function():
    layer, x = make_layer("topk"), make_skewed_input(24)

    def compute_loss(x):
        return layer(x).sum() + 100 * layer.aux_loss

    losses = [run(x) for run in (torch.compile(compute_loss, backend="eager", fullgraph=True), compute_loss)]
    assert_close(*((loss, torch.autograd.grad(loss, layer.router.weight)) for loss in losses))


def test_compiled_training_step_matches_eager():
    layer = make_layer("deepseek_v3", shared_experts=1, capacity_factor=1.0, balance_loss=0.1)
    original, x, results = copy.deepcopy(layer), make_skewed_input(2, 12), []
    layer.compile(backend="moe", fullgraph=True, options={"strict": True})
    for module in (layer, original):
        y = module(x)
        (y.square().sum() + module.aux_loss).backward()
        module.update_bias()
        results.append((y, module.stats, module.router.bias, [param.grad for param in module.parameters()]))
    assert_close(*results, atol=1e-4, rtol=1e-4)
    assert layer.stats.drop_rate > 0


@pytest.mark.parametrize("router", ["st_moe", "deepseek_v3"])
def test_checkpointing_changes_no_gradient(router):
    layer, x, results = make_layer(router, bias_rate=0.5), make_skewed_input(24), []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=False)):
        torch.manual_seed(1)
        loss = run(x).square().sum() + layer.aux_loss
        results.append(torch.autograd.grad(loss, list(layer.parameters())))
    assert_close(*results)


class Checkpointed(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return checkpoint(lambda x: self.layer(x.tanh()).sin(), x, use_reentrant=False)


@pytest.mark.parametrize("backend", [None, "aot_eager", "moe"])
def test_checkpointed_layer_is_one_graph_and_counts_each_call_once(backend, aot_only):
    layer, x = make_layer("st_moe", bias_rate=0.5, **NO_NOISE), make_skewed_input(24)
    original, run = copy.deepcopy(layer), Checkpointed(layer)
    if backend:
        run.compile(backend=backend, fullgraph=True)
    results = []
    for module, y in ((layer, run(x)), (original, original(x.tanh()).sin())):
        (y.sum() + module.aux_loss).backward()
        results.append((y, module.stats, module.router.pending_load, [param.grad for param in module.parameters()]))
    assert_close(*results, atol=1e-4, rtol=1e-4)
    assert sum(routing_stats(run, [x]).layers[0].load) == layer.stats.kept.sum()


def test_aux_loss_retains_no_recomputed_activation():
    layer, storages = make_layer("topk"), []

    def run_block(x):
        hidden = x.exp()
        storages.append(weakref.ref(hidden.untyped_storage()))
        return layer(hidden)

    y = checkpoint(run_block, torch.randn(24, H, requires_grad=True), use_reentrant=False)
    (y.sum() + layer.aux_loss).backward()
    assert [storage() is None for storage in storages] == [True, True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_function_can_return_aux_loss(reentrant):
    layer, batches, results = make_layer("topk", balance_loss=1.0), make_skewed_input(2, 24).requires_grad_(), []

    def run_block(x):
        return layer(x), layer.aux_loss

    for run in (run_block, lambda x: checkpoint(run_block, x, use_reentrant=reentrant)):
        layer.zero_grad()
        sum(y.sum() + loss for y, loss in map(run, batches)).backward()
        results.append([param.grad for param in layer.parameters()])
    assert_close(*results, atol=1e-4, rtol=1e-4)


def run_reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


@pytest.mark.parametrize(
    "wrap",
    [
        run_reentrant,
        lambda function, x: run_reentrant(lambda x: run_reentrant(function, x), x),
        lambda function, x: run_reentrant(lambda x: checkpoint(function, x, use_reentrant=False), x),
        lambda function, x: checkpoint(run_reentrant, function, x, use_reentrant=False),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_aux_loss_trains_under_reentrant_checkpoint(wrap, training):
    """The layer runs twice in each of three checkpoints, and each call's loss has a coefficient of its own."""
    layer, batches, results = (
        make_layer("st_moe", balance_loss=1.0, bias_rate=0.1).train(training),
        make_skewed_input(3, 24),
        [],
    )
    for run in (lambda function, x: function(x), wrap):
        module, inputs, losses = copy.deepcopy(layer), batches.clone().requires_grad_(), []
        module.register_forward_hook(lambda module, *_, losses=losses: losses.append(module.aux_loss))
        torch.manual_seed(1)
        outputs = [run(lambda x, module=module: module(module(x).add_(x)), x) for x in inputs]
        total = torch.stack(outputs).sin().mean() + sum(index * loss for index, loss in enumerate(losses) if index != 2)
        total.backward(retain_graph=True)
        total.backward()
        results.append((total, inputs.grad, module.router.pending_load, [p.grad for p in module.parameters()]))
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("training", [True, False])
def test_aux_loss_that_cannot_reach_router_raises(training, aot_only):
    layer, x = make_layer("topk").train(training), make_skewed_input(24).requires_grad_()
    run_reentrant(layer, x)
    with pytest.raises(MoECompileError, match="use_reentrant=False"):
        layer.aux_loss.backward()
    layer.compile(backend="moe")
    with torch.no_grad():
        layer(x)
    assert not layer.aux_loss.requires_grad
    with pytest.raises(MoECompileError, match="use_reentrant=False"):
        (run_reentrant(layer, x).sum() + layer.aux_loss).backward()

    results = []
    for run in (lambda function, x: function(x), run_reentrant):
        layer.zero_grad()
        y, loss = run(lambda x: (layer(x), layer.aux_loss), x)
        (0 * y.sum() + loss).backward()
        results.append(layer.router.weight.grad)
    assert_close(*results)


@pytest.mark.parametrize("assign", [False, True])
def test_update_bias_works_after_meta_device_initialization(assign):
    saved, layer, x = make_layer("deepseek_v3"), make_layer("deepseek_v3", device="meta"), make_skewed_input(24)
    if not assign:
        layer.to_empty(device="cpu")
        assert not layer.router.pending_load.any()
    layer.load_state_dict(copy.deepcopy(saved.state_dict()), assign=assign)
    for module in (saved, layer):
        module(x)
        module.update_bias()
    assert layer.router.bias.any() and torch.equal(layer.router.bias, saved.router.bias)


def test_router_stays_float32_under_autocast():
    layer, x = make_layer("topk", shared_experts=1), make_skewed_input(64)
    expected, loss = layer(x), layer.aux_loss
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    assert (y.dtype, layer.aux_loss) == (torch.bfloat16, loss)
    assert_close(y.float(), expected, atol=0.1, rtol=0.05)


def test_layer_can_be_copied_after_training_call():
    layer, x = make_layer("st_moe", **NO_NOISE), make_skewed_input(12)
    y = layer(x)
    for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(duplicate(x), y)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"router": "swich"}, "nearest is 'switch'"),
        ({"router": "switch"}, "top-1"),
        ({"activation": "swish"}, "activation='swish'"),
        ({"capacity_facter": 1}, "nearest is 'capacity_factor'"),
        ({"capacity_factor": 0}, "capacity_factor=0"),
        ({"z_loss": -1}, "z_loss=-1"),
        ({"normalize": 1}, "normalize=1"),
        ({"top_k": 7}, "top_k=7"),
        ({"hidden": 1.5}, "hidden=1.5"),
        ({"router": "deepseek_v3"}, "groups=8 does not divide"),
        ({"groups": 6}, "top_groups=1"),
        ({"groups": 2, "top_groups": 3}, "top_groups=3"),
        ({"router": "expert_choice", "capacity_factor": None}, "needs a capacity"),
        ({"router": "expert_choice", "priority": "score"}, "priority has no meaning"),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(OptionError, match=message):
        MoE(**{"hidden": H, "intermediate": I, "num_experts": 6, "top_k": 2, **settings})


def test_invalid_inputs_raise():
    layer = make_layer("topk")
    with pytest.raises(ValueError, match=r"\[..., 16\]"):
        layer(torch.randn(4, 8))
    with pytest.raises(ValueError, match="int64"):
        layer(torch.ones(4, H, dtype=torch.int64))
    with pytest.raises(ValueError, match="attention_mask == 0"):
        layer(torch.randn(2, 4, H), torch.ones(2, 4, dtype=torch.int64))


def test_training_example_balances_load(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["train_routers.py", "--steps", "40", "--plot", str(tmp_path / "routers.png")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_routers.py"), run_name="__main__")
    imbalance = {row[:26].strip(): float(row.split()[-2]) for row in capsys.readouterr().out.strip().splitlines()[1:]}
    assert imbalance["Switch"] < imbalance["Switch, no balance loss"]
    assert imbalance["DeepSeek-V3"] < imbalance["DeepSeek-V3, no bias"]
    assert (tmp_path / "routers.png").read_bytes().startswith(b"\x89PNG")
