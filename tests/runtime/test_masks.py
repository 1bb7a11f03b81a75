"""Masks, token layouts and packed documents: each is unambiguous or raises."""

import pytest
import torch
import torch._functorch.config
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
from hf_models import create_input_ids, create_tiny_model
from torch import nn

import moe_compile
from moe_compile import MoECompileError
from moe_compile.documents import find_restarts
from moe_compile.padding import read_mask

pytestmark = pytest.mark.usefixtures("cached_matches")

PER_SEQUENCE = {**CAPPED, "scope": "sequence"}


def make_visibility(*rows):
    """Return a 4-D mask of one sequence, from a string of keys for each query."""
    return torch.tensor([[key == "1" for key in row] for row in rows])[None, None]


@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.parametrize(
    ("rows", "expected_valid"),
    [
        (("000", "010", "011"), "011"),  # left padding
        (("100", "110", "110"), "110"),  # right padding
        (("011", "011", "011"), "011"),  # bidirectional
        (("100", "010", "011"), "111"),  # packed
        (("10000", "11000", "11000"), "110"),  # right padding, in a static cache
        (("11111", "01000", "01100"), "011"),  # a pad query that attends to every key
        (("11100", "11110", "11110"), "110"),  # after two cached tokens
        (("10000", "11100", "11100"), "111"),  # a bidirectional block, in a static cache
        (("1110000", "0001100", "0001110", "0000000"), "1110"),  # continuous batching, with a pad token
        (("01100", "00110", "00010"), "110"),  # a sliding window
        (("01110",), "1"),
    ],
)
def test_4d_mask_marks_valid_tokens(rows, expected_valid, is_additive):
    mask = make_visibility(*rows)
    mask = torch.where(mask, 0, -torch.inf) if is_additive else mask
    padding = read_mask(mask, (1, len(rows)), "attention_mask", batch_first=True, check_values=True)
    assert "".join("0" if is_pad else "1" for is_pad in padding[0]) == expected_valid


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.tensor([[0, 0, -torch.inf]]), "other than 0 and 1"),
        (torch.tensor([[0, 0, -10000]]), "negative"),
        (torch.zeros(1, 3), "opposite convention"),
        (torch.zeros(1, 3, dtype=torch.bool), "opposite convention"),
        (make_visibility("100", "110", "111").float(), "must be additive"),
        (make_visibility("011", "001", "000"), "own key"),  # True where masked
        (make_visibility("11110", "11110", "11110"), "own key"),  # bidirectional with a cache, or right padding
        (torch.ones(1, 3, 3), "shape"),
        (torch.ones(3, 1), "batch_first=True"),
        ([[1, 1, 1]], "type list"),
    ],
)
def test_ambiguous_mask_raises(mask, message):
    with pytest.raises(MoECompileError, match=f"{message}.*attention_mask_argument"):
        read_mask(mask, (1, 3), "attention_mask", batch_first=True, check_values=True)


class Transformed(nn.Module):
    def __init__(self, transform):
        super().__init__()
        self.moe, self.transform = Gather(), transform

    def forward(self, x, attention_mask):
        return self.moe(self.transform(x).contiguous())


@torch.no_grad()
@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x.mean(1),
        lambda x: x.mean(1, keepdim=True),
        lambda x: x[:, :3],
        lambda x: x.transpose(0, 1),
        lambda x: x.flip(1),
        lambda x: x[:, x[0, :, 0].argsort()],
    ],
    ids=["pooled", "pooled_keepdim", "truncated", "transposed", "flipped", "sorted"],
)
def test_mask_of_other_tokens_raises(transform):
    with pytest.raises(MoECompileError, match="attention_mask_argument"):
        moe_compile.reference(Transformed(transform), CAPPED)(make_skewed_input(4, 4), make_padded_mask(4, 4))


@torch.no_grad()
def test_mask_can_be_ignored():
    model, x, mask = Transformed(lambda x: x.mean(1)), make_skewed_input(), make_padded_mask()
    assert_near(
        moe_compile.reference(model, {"capacity_factor": 9, "attention_mask_argument": None})(x, mask), model(x, mask)
    )
    assert len(moe_compile.explain(model, (x, mask)).fused) == 1  # without a capacity, no mask is needed


@torch.no_grad()
def test_mask_is_read_from_named_argument(no_inductor):
    class Renamed(ResidualModel):
        def forward(self, x, valid, attention_mask=None):
            return super().forward(x)

    model, x, mask, options = (
        Renamed(),
        make_skewed_input(),
        make_padded_mask(),
        {**CAPPED, "attention_mask_argument": "valid"},
    )
    actual = torch.compile(model, backend="moe", options=options)(x, mask, attention_mask=mask.flip(1))
    assert_near(actual, model.compute_reference(x, mask, **CAPPED))
    stats = moe_compile.routing_stats(model, [(x, mask)], {"attention_mask_argument": "valid"})
    assert sum(stats.layers[0].load) == 2 * mask.sum()
    with pytest.raises(ValueError, match=r"attention_mask_argument='mask'.*x, valid"):
        moe_compile.explain(model, (x, mask), options={"attention_mask_argument": "mask"})


@torch.no_grad()
def test_source_mask_is_not_applied_to_decoder():
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Linear(H, H), Gather()

        def forward(self, source, target, attention_mask):
            return self.decoder(target + self.encoder(source).mean(1, keepdim=True))

    with pytest.raises(MoECompileError, match=r"encoder's input.*attention_mask_argument"):
        moe_compile.reference(Translator(), CAPPED)(make_skewed_input(), make_skewed_input(), make_padded_mask())


@torch.no_grad()
@pytest.mark.parametrize("scope", ["batch", "sequence"])
def test_sequence_first_equals_transposed_batch_first(scope, no_inductor):
    model, options = ResidualModel(), {**CAPPED, "scope": scope, "overflow": "reroute"}
    compiled = torch.compile(model, backend="moe", options={**options, "batch_first": False})
    for shape in [(4, 4), (1, 12), (5, 1)]:  # the last is a decoding step
        x, mask = make_skewed_input(*shape), make_padded_mask(*shape)
        actual = compiled(x.transpose(0, 1).contiguous(), mask).transpose(0, 1)
        assert_near(actual, model.compute_reference(x, mask, **options))


@pytest.mark.parametrize(("training", "grad", "expected"), [(True, True, 3), (True, False, 12), (False, True, 12)])
def test_training_step_is_never_decoding_step(training, grad, expected):
    layer = moe_compile.nn.MoE(H, 8, E, 2, **CAPPED).train(training)
    with torch.set_grad_enabled(grad):
        report = moe_compile.explain(ResidualModel().train(training), (make_skewed_input(12, 1),), options=CAPPED)
        layer(make_skewed_input(12, 1) + 9)
    assert report.fused[0].capacity == expected
    assert bool(layer.stats.drop_rate > 0) == (expected < 12)


@pytest.mark.parametrize(
    ("position_ids", "mask", "expected"),
    [
        ([0, 1, 0, 0, 1], [1, 1, 1, 1, 1], [2, 3]),
        ([2, 3, 4, 2, 3], [1, 1, 1, 1, 1], [3]),
        ([1, 1, 0, 1, 2], [0, 0, 1, 1, 1], []),
        ([0, 1, 2, 0, 0], [1, 1, 1, 0, 0], []),
        ([0, 1, 9, 0, 1], [1, 1, 0, 1, 1], [3]),
        ([0, 1, 5, 5, 8], [1, 1, 1, 1, 1], []),
    ],
)
def test_documents_start_where_positions_restart(position_ids, mask, expected):
    restarts = find_restarts(torch.tensor([position_ids]), torch.tensor([mask]) == 0)
    assert restarts[0].nonzero().flatten().tolist() == expected


class Packed(ResidualModel):
    def forward(self, x, attention_mask=None, position_ids=None):
        return super().forward(x)


def test_packed_documents_equal_separate_sequences(aot_only):
    model, x = Packed(), make_skewed_input(2, 14).requires_grad_()
    compiled = torch.compile(model, backend="moe", options=PER_SEQUENCE)
    for rows in ([[5, 9], [14]], [[8, 2, 4], [3, 11]]):
        position_ids = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
        documents = x.view(1, -1, H).split([length for row in rows for length in row], 1)
        expected = torch.cat([model.compute_reference(document, **PER_SEQUENCE) for document in documents], 1).view_as(
            x
        )
        outputs = compiled(x, position_ids=position_ids), expected
        assert_near(*((y, torch.autograd.grad(y.square().sum(), x)) for y in outputs))
    assert len(aot_only) == 1
    stats = moe_compile.routing_stats(model, [(x, None, position_ids)], PER_SEQUENCE)
    assert stats.layers[0].capacity == 2 + 1 + 1 + 1 + 2
    with pytest.raises(MoECompileError, match=r"position_ids.*shape \(2, 9\)"):
        compiled(x, position_ids=position_ids[:, :9])


@torch.no_grad()
def test_fragment_with_flattened_tokens_keeps_sequences():
    class Flattening(ResidualModel):
        def forward(self, x):
            rows = x.flatten(0, 1)
            torch._dynamo.graph_break()
            return x + self.moe(rows).view_as(x)

    model = Flattening()
    for options, x in [
        (PER_SEQUENCE, make_skewed_input()),
        (CAPPED, make_skewed_input(12, 1)),
    ]:
        # The second is a decoding step.
        assert_near(moe_compile.reference(model, options)(x), model.compute_reference(x, **options))


def test_recomputed_backward_uses_mask_of_its_call(aot_only):
    model, x, masks = (
        ResidualModel(),
        make_skewed_input().requires_grad_(),
        [make_padded_mask(), make_padded_mask().flip(1)],
    )
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        compiled = torch.compile(model, backend="moe", options=CAPPED)
        outputs = [compiled(x, mask) for mask in masks]
        for y, mask in zip(outputs, masks, strict=True):
            assert_near(
                *(torch.autograd.grad(y.square().sum(), x) for y in (y, model.compute_reference(x, mask, **CAPPED)))
            )


@pytest.mark.skipif(not hasattr(transformers, "ContinuousBatchingConfig"), reason="needs continuous batching")
@torch.no_grad()
def test_generate_batch_caps_each_request_separately(no_inductor):
    model, prompts = (
        create_tiny_model("mixtral", num_hidden_layers=1),
        [create_input_ids(1, length) for length in (12, 7, 9)],
    )
    options = {"capacity_factor": 0.3, "scope": "sequence"}

    def predict(model, prompt):
        return [int(model(prompt).logits[0, -1].argmax())]

    expected = [predict(copy_with_reference_routing(model, {"": prompt}, **options), prompt) for prompt in prompts]
    assert expected != [predict(model, prompt) for prompt in prompts]
    model.compile(backend="moe", options=options)
    settings = transformers.GenerationConfig(max_new_tokens=1, eos_token_id=-1, do_sample=False)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
    results = model.generate_batch([prompt[0].tolist() for prompt in prompts], settings, batching)
    assert [result.generated_tokens for result in results.values()] == expected


@torch.no_grad()
def test_factor_does_not_cap_packed_decoding_step():
    class Varlen(ResidualModel):
        def forward(self, x, max_length_q):
            return super().forward(x)

    model, x = Varlen(), make_skewed_input(1, 12)
    assert_near(moe_compile.reference(model, CAPPED)(x, max_length_q=1), model(x, 1))


def test_export_applies_mask_name_and_layout(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    class Renamed(ResidualModel):
        def forward(self, x, valid, position_ids):
            return super().forward(x)

    options = {**PER_SEQUENCE, "batch_first": False, "attention_mask_argument": "valid"}
    model, x, mask, path = Renamed().eval(), make_skewed_input(), make_padded_mask(), tmp_path / "model.onnx"
    inputs = {"x": x.transpose(0, 1).contiguous(), "valid": mask, "position_ids": torch.arange(10).repeat(3, 1)}
    moe_compile.export_onnx(model, (), path, kwargs=inputs, options=options)
    session = onnxruntime.InferenceSession(path)
    actual = session.run(None, {item.name: inputs[item.name].numpy() for item in session.get_inputs()})[0]
    assert_near(torch.from_numpy(actual).transpose(0, 1), model.compute_reference(x, mask, **PER_SEQUENCE).detach())
    with pytest.raises(MoECompileError, match="one document in each row"):
        packed = {**inputs, "position_ids": inputs["position_ids"] % 5}
        moe_compile.export_onnx(model, (), path, kwargs=packed, options=options)


@pytest.mark.parametrize(
    "kwargs",
    [{"cu_seq_lens_q": torch.tensor([0, 4, 10, 20, 30])}, {"decoder_position_ids": torch.arange(10).repeat(3, 1) % 5}],
    ids=lambda kwargs: next(iter(kwargs)),
)
def test_export_rejects_packed_documents_in_any_argument(kwargs, tmp_path):
    pytest.importorskip("onnxruntime")

    class Packed(ResidualModel):
        def forward(self, x, cu_seq_lens_q=None, decoder_position_ids=None):
            return super().forward(x)

    with pytest.raises(MoECompileError, match=f"{next(iter(kwargs))} starts a document"):
        moe_compile.export_onnx(
            Packed().eval(), (make_skewed_input(),), tmp_path / "model.onnx", kwargs=kwargs, options=PER_SEQUENCE
        )
