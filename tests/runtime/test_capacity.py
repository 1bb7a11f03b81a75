"""The backend's capacity options, compared with `capacity_reference` applied inside the eager model."""

import copy

import pytest
import torch
import transformers
from capacity_models import (
    CAPPED,
    ResidualModel,
    assert_near,
    copy_with_reference_routing,
    make_padded_mask,
    make_skewed_input,
)
from graph_models import E, Gather, H
from hf_models import create_input_ids, create_tiny_model, reinitialize_parameters
from torch import nn

import moe_compile
from moe_compile import MoECompileError
from moe_compile.nn import MoE

pytestmark = pytest.mark.usefixtures("cached_matches")


def test_outputs_and_gradients_match_reference_with_all_options():
    options = {
        **CAPPED, "rounding": "ceil", "min_capacity": 2, "priority": "token", "overflow": "reroute",
        "renormalize": True, "scope": "sequence",
    }  # fmt: skip
    model, x, mask = ResidualModel(), make_skewed_input().requires_grad_(), make_padded_mask()
    outputs = torch.compile(model, backend="moe", options=options)(x, mask), model.compute_reference(x, mask, **options)
    assert_near(*((y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])) for y in outputs))


@pytest.mark.parametrize(
    "options",
    [
        {"capacity_factor": 1.0, "priority": "choice", "overflow": "reroute"},
        {"expert_capacity": 2, "priority": "score", "scope": "sequence"},
        {"capacity_factor": 0.1, "min_capacity": 3, "renormalize": True},
    ],
)
def test_reference_matches_independent_implementation(options):
    model, x, mask = ResidualModel(), make_skewed_input(), make_padded_mask()
    assert_near(
        moe_compile.reference(model, options)(x, attention_mask=mask), model.compute_reference(x, mask, **options)
    )


@torch.no_grad()
def test_capacity_factor_depends_on_training_mode(no_inductor):
    model, x = ResidualModel(), make_skewed_input()
    compiled = torch.compile(model, backend="moe", options={"capacity_factor": 0.5, "eval_capacity_factor": 1.0})
    for training, factor in [(True, 0.5), (False, 1.0), (True, 0.5)]:
        assert_near(compiled.train(training)(x), model.compute_reference(x, capacity_factor=factor))


@torch.no_grad()
def test_capacity_scales_with_length_without_recompiling():
    options = {"capacity_factor": 2 / 3}
    model = ResidualModel()
    compiled = torch.compile(model, backend="moe", dynamic=True, options=options)
    for step, shape in enumerate([(3, 10), (2, 9), (5, 31), (2, 400), (4, 4)]):
        x, mask = make_skewed_input(*shape), make_padded_mask(*shape)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            y = compiled(x, mask)
        assert_near(y, model.compute_reference(x, mask, **options))


@torch.no_grad()
def test_factor_does_not_cap_decoding_step():
    model, x = ResidualModel(), make_skewed_input(12, 1)
    assert_near(moe_compile.reference(model, {"capacity_factor": 0.1})(x), model(x))


def test_buffers_do_not_grow_with_unfillable_capacity(aot_only):
    def measure_saved_elements(options):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.numel()) or tensor, lambda t: t
        ):
            assert_near(
                torch.compile(model, backend="moe", options={"kernels": "torch", **options})(x), model(x).detach()
            )
        return max(sizes)

    model, x = MoE(H, 8, E, 2), make_skewed_input(3, 40)
    assert measure_saved_elements({"expert_capacity": 10**9}) == measure_saved_elements({})


@torch.no_grad()
def test_built_in_layer_uses_backend_options():
    options = {**CAPPED, "overflow": "reroute", "scope": "sequence"}
    layer, capped_layer, x = MoE(H, 8, E, 2), MoE(H, 8, E, 2, **options), make_skewed_input()
    capped_layer.load_state_dict(layer.state_dict())
    assert_near(moe_compile.reference(layer, options)(x), capped_layer(x))
    assert capped_layer.stats.drop_rate > 0


def make_4d_mask(mask, key_count, dtype):
    """Return the mask that `generate` passes for a prompt, with a static cache of length `key_count`."""
    visible = torch.zeros(len(mask), 1, mask.shape[1], key_count, dtype=torch.bool)
    visible[..., : mask.shape[1]] = mask.bool()[:, None, None, :]
    visible = visible.tril()
    return visible if dtype == torch.bool else torch.where(visible, 0, torch.finfo(dtype).min)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_padding_is_read_from_4d_mask(dtype):
    model, x, mask = ResidualModel(), make_skewed_input(), make_padded_mask()
    y = moe_compile.reference(model, CAPPED)(x, make_4d_mask(mask, 16, dtype))
    assert_near(y, model.compute_reference(x, mask, **CAPPED))


@torch.no_grad()
def test_padding_is_read_from_last_columns_of_2d_mask():
    model, x, mask = ResidualModel(), make_skewed_input(), make_padded_mask(3, 14)
    assert_near(moe_compile.reference(model, CAPPED)(x, mask), model.compute_reference(x, mask[:, 4:], **CAPPED))


@torch.no_grad()
def test_padding_takes_no_slot_in_language_model(aot_only):
    model, ids, mask = create_tiny_model("mixtral", num_hidden_layers=1), create_input_ids(3, 9), make_padded_mask(3, 9)
    expected = copy_with_reference_routing(model, {"": mask}, **CAPPED)(ids, mask).logits
    unmasked = copy_with_reference_routing(model, {"": torch.ones_like(mask)}, **CAPPED)(ids, mask).logits
    model.compile(backend="moe", options=CAPPED)
    valid_mask = mask.bool()
    assert_near(model(ids, mask, use_cache=False).logits[valid_mask], expected[valid_mask])
    assert not torch.allclose(unmasked[valid_mask], expected[valid_mask], atol=1e-2)


@torch.no_grad()
def test_generate_on_wrapper_raises_with_capacity(no_inductor):
    model, ids = create_tiny_model("mixtral", num_hidden_layers=1), create_input_ids(1, 4)
    capped = torch.compile(model, backend="moe", options=CAPPED)
    for wrapper in (capped, copy.deepcopy(capped)):
        with pytest.raises(MoECompileError, match=r"call model\.compile"):
            wrapper.generate(ids, max_new_tokens=1)
    assert_near(capped(ids).logits, moe_compile.reference(model, CAPPED)(ids).logits)
    dropless = torch.compile(model, backend="moe").generate(ids, max_new_tokens=1)
    assert torch.equal(dropless, model.generate(ids, max_new_tokens=1))


def test_padding_reaches_layers_across_ddp_buckets(aot_only, tmp_path):
    model = ResidualModel(nn.Sequential(Gather(), nn.Linear(H, 20000), nn.Linear(20000, H), Gather()))
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        model.compile(backend="moe", options=CAPPED)
        for length in (6, 9):  # the second length makes the padding's size symbolic
            x, mask = make_skewed_input(3, length), make_padded_mask(3, length)
            actual = wrapped(x, mask)
            actual.sum().backward()
            assert_near(actual, moe_compile.reference(model, CAPPED)(x, mask))
        assert len(aot_only) > 2  # each of the two graphs was split
    finally:
        torch.distributed.destroy_process_group()


class Seq2Seq(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = ResidualModel(), ResidualModel()

    def forward(self, source, attention_mask, target, decoder_attention_mask=None):
        return self.decoder(target + self.encoder(source).mean(1, keepdim=True))


@torch.no_grad()
def test_decoder_reads_decoder_attention_mask():
    model, source, target, mask = Seq2Seq(), make_skewed_input(), make_skewed_input(), make_padded_mask()
    capped = moe_compile.reference(model, CAPPED)
    memory = model.encoder.compute_reference(source, mask, **CAPPED).mean(1, keepdim=True)
    for target_mask in (mask.flip(0), None):
        expected = model.decoder.compute_reference(target + memory, target_mask, **CAPPED)
        assert_near(capped(source, mask, target, decoder_attention_mask=target_mask), expected)


@torch.no_grad()
@pytest.mark.parametrize("sparse", [(1, 0), (0, 1)])
def test_generate_caps_encoder_and_decoder(sparse, no_inductor):
    config = transformers.SwitchTransformersConfig(
        vocab_size=96, d_model=16, d_kv=8, d_ff=24, num_heads=2, num_layers=2, num_decoder_layers=2, num_experts=E,
        num_sparse_encoder_layers=sparse[0], num_sparse_decoder_layers=sparse[1], decoder_start_token_id=0,
    )  # fmt: skip
    config.encoder_sparse_step, config.decoder_sparse_step = (2 * layer_count for layer_count in sparse)
    model, ids = (
        reinitialize_parameters(transformers.SwitchTransformersForConditionalGeneration(config)).eval(),
        create_input_ids(2, 9),
    )
    options, start = {"expert_capacity": 1}, torch.zeros(2, 1, dtype=torch.long)

    def generate_first_logits():
        return model.generate(ids, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0]

    with moe_compile.reference(model, options) as reference:  # Switch's graph breaks use up the recompile limit
        expected = reference(ids, decoder_input_ids=start).logits[:, 0]
    dropless = generate_first_logits()
    model.compile(backend="moe", options=options)
    assert_near(generate_first_logits(), expected)
    assert_near(model(ids, decoder_input_ids=start).logits[:, 0], expected)
    assert not sparse[0] or not torch.allclose(expected, dropless, atol=1e-2)
    model.compile(backend="eager")
    assert_near(generate_first_logits(), dropless)


class Normed(Gather):
    def act(self, gate, up):
        return (gate * up).softmax(-1)


class Hashed(Gather):
    def route(self, x):
        scores = self.router(x)
        ids = (scores.topk(2).indices + 1) % E
        return ids, scores.gather(1, ids).sigmoid()


@pytest.mark.parametrize(
    ("create_model", "options", "mask", "message"),
    [
        (lambda: ResidualModel(nn.Linear(H, H)), CAPPED, None, "no MoE layer of ResidualModel was fused"),
        (lambda: ResidualModel(Normed()), CAPPED, None, "capacity needs every MoE layer fused.* moe "),
        (lambda: ResidualModel(Hashed()), {**CAPPED, "overflow": "reroute"}, None, "reroute"),
        (ResidualModel, CAPPED, torch.ones(3, 4), r"attention_mask.* shape \(3, 4\)"),
        (ResidualModel, {"capacity_factor": 0}, None, "capacity_factor=0"),
        (ResidualModel, {"capacity": 4}, None, "unknown option 'capacity'"),
        (ResidualModel, {**CAPPED, "expert_capacity": 4}, None, "not both"),
    ],
)
@torch.no_grad()
def test_inapplicable_capacity_raises(create_model, options, mask, message, no_inductor):
    with pytest.raises(MoECompileError, match=message):
        torch.compile(create_model(), backend="moe", options=options)(make_skewed_input(), mask)


@torch.no_grad()
def test_eager_fallback_raises_with_capacity(no_inductor):
    compiled = torch.compile(ResidualModel(), backend="moe", options=CAPPED)
    compiled(make_skewed_input())
    with torch.compiler.set_stance("force_eager"), pytest.raises(MoECompileError, match="did not reach the backend"):
        compiled(make_skewed_input())


@torch.no_grad()
def test_two_compiles_of_one_class_keep_separate_capacities():
    model, x = ResidualModel(), make_skewed_input()
    assert_near(torch.compile(model, backend="moe")(x), model(x))
    assert_near(torch.compile(model, backend="moe", options=CAPPED)(x), model.compute_reference(x, **CAPPED))


@torch.no_grad()
def test_submodule_compiled_without_capacity_raises(no_inductor):
    def compile_nested(options):
        inner = torch.compile(Gather(), backend="moe", options=options)
        return torch.compile(nn.Sequential(ResidualModel(), ResidualModel(inner)), backend="moe", options=CAPPED)

    model, x = compile_nested(CAPPED), make_skewed_input()
    assert_near(model(x), moe_compile.reference(model, CAPPED)(x))
    with pytest.raises(MoECompileError, match=r"declined: 1\.moe"):
        compile_nested({})(x)


@torch.no_grad()
def test_compiled_model_can_be_recompiled_with_capacity(no_inductor):
    model, x, mask = ResidualModel(), make_skewed_input(), make_padded_mask()
    recompiled = torch.compile(torch.compile(model, backend="eager"), backend="moe", options=CAPPED)
    assert_near(recompiled(x, mask), model.compute_reference(x, mask, **CAPPED))
