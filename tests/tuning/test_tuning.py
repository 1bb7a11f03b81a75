"""`routing_stats`, `tune_capacity`, and the `tune` command with its data files."""

import copy
import json
import re

import capacity_reference
import pytest
import torch
from hf_models import create_tiny_model
from torch import nn

import moe_compile
from moe_compile import MoECompileError, routing_stats, tune_capacity
from moe_compile.cli import datasets
from moe_compile.cli.main import main
from moe_compile.nn import MoE

pytestmark = pytest.mark.usefixtures("cached_matches")

E, K, H = 4, 2, 8
PNG_SIGNATURE = b"\x89PNG"


class TwoLayers(nn.Module):
    """Two layers, so that drops in the first change the routing of the second."""

    def __init__(self):
        super().__init__()
        self.first, self.second = MoE(H, 8, E, K), MoE(H, 8, E, K)
        self.first.experts.down.data *= 30
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, attention_mask=None):
        self.calls += 1
        return self.second(x + self.first(x))

    @torch.no_grad()
    def run_reference(self, x, attention_mask=None, **options):
        """Return the expected output, and each layer's loads before and after the capacity."""
        rows, loads = x.flatten(0, 1), []
        padding = torch.zeros(len(rows), dtype=torch.bool) if attention_mask is None else attention_mask.flatten() == 0
        for layer in (self.first, self.second):
            topk_weights, topk_ids = (rows @ layer.router.weight.T).softmax(1).topk(K)
            topk_weights = topk_weights / topk_weights.sum(1, keepdim=True)
            kept_ids, topk_weights, _ = capacity_reference.assign_slots(
                topk_ids, topk_weights, E, x.shape[1], padding=padding, **options
            )
            loads.append([[int((ids == e).sum()) for e in range(E)] for ids in (topk_ids[~padding], kept_ids)])
            y = layer.experts(rows, kept_ids, topk_weights, None)
            rows = rows + y
        return y.view_as(x), torch.tensor(loads)


def compute_drop_rate(model, batches, **options):
    before, after = sum(model.run_reference(x, **options)[1] for x in batches).sum((0, 2)).tolist()
    return (before - after) / before


def create_skewed_input(length=24):
    return torch.randn(2, length, H) + 1


def test_stats_match_reference_and_leave_model_unchanged(tmp_path):
    model, options = TwoLayers(), {"capacity_factor": 0.75, "priority": "score"}
    x, mask = [create_skewed_input() for _ in range(3)], (torch.rand(2, 24) > 0.3).long()
    state, rng_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    stats = routing_stats(model, iter([x[0], (x[1],), {"x": x[2], "attention_mask": mask}]), options)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (state, rng_state))

    calls = torch.stack([model.run_reference(*inputs, **options)[1] for inputs in [x[:1], x[1:2], (x[2], mask)]])
    assert [layer.name for layer in stats.layers] == ["first", "second"]
    for layer, loads in zip(stats.layers, calls.unbind(1), strict=True):
        before, after = loads.sum(0).tolist()
        assert (list(layer.load), list(layer.kept), layer.capacity) == (before, after, 18)
        assert layer.imbalance == pytest.approx(max(before) / ((96 + int(mask.sum())) * K / E))
        assert layer.peak_imbalance == pytest.approx(
            max(float(load.max() / load.float().mean()) for load in loads[:, 0])
        )
        assert layer.drop_rate == pytest.approx(1 - sum(after) / sum(before))
        assert layer.padding_rate == pytest.approx(1 - sum(after) / (3 * E * 18))
    assert stats.drop_rate == pytest.approx(1 - float(calls[:, :, 1].sum() / calls[:, :, 0].sum()))
    assert re.search(r"\| second +\| 4 +\| 18 ", str(stats)) and "balance loss" in str(stats)
    assert json.loads(json.dumps(stats.to_dict()))["layers"][1]["capacity"] == 18
    stats.plot(tmp_path / "load.png")
    assert (tmp_path / "load.png").read_bytes().startswith(PNG_SIGNATURE)
    with pytest.raises(MoECompileError, match="suffix"):
        stats.plot(tmp_path / "load.doc")


def test_stats_use_eval_capacity_and_report_model_capacity():
    stats = routing_stats(
        TwoLayers().eval(), [create_skewed_input()], {"capacity_factor": 0.5, "eval_capacity_factor": None}
    )
    assert (stats.drop_rate, stats.padding_rate, stats.layers[0].capacity) == (0, 0, None)
    assert "balance loss" not in str(stats) and "of its own" not in str(stats)
    stats = routing_stats(MoE(H, 8, E, K, expert_capacity=5), [create_skewed_input()])
    assert max(stats.layers[0].load) == stats.layers[0].capacity == 5 and "of its own" in str(stats)
    tuning = tune_capacity(
        MoE(H, 8, E, K, expert_capacity=5), [create_skewed_input()], factors=[1], priorities=["position"]
    )
    assert "of its own" in str(tuning) and tuning.to_dict()["own_capacity"]


@pytest.mark.parametrize(("limit", "factors"), [(0.001, [1.0, 4.0]), (0, [0.5]), (0.6, [2.0])])
def test_chosen_factor_is_minimal_within_two_percent(limit, factors):
    model, batches = TwoLayers(), [create_skewed_input(100), create_skewed_input(100)]
    tuning = tune_capacity(model, iter(batches), max_drop_rate=limit, factors=factors, priorities=["choice"], repeats=1)
    rates = [
        compute_drop_rate(model, batches, capacity_factor=tuning.capacity_factor * n, priority="choice")
        for n in (1, 0.98)
    ]
    assert tuning.trial(tuning.capacity_factor).drop_rate == rates[0] <= limit < rates[1]


def test_sweep_evaluates_metric_under_each_capacity(tmp_path):
    model, x = TwoLayers(), create_skewed_input()

    def size(run):
        return run(x).norm()

    tuning = tune_capacity(model, [x], metric=size, factors=[1.0, 0.5], options={"renormalize": True})
    assert (len(tuning.trials), tuning.priority, model.calls) == (9, "position", 0)
    assert tuning.dropless.metric == pytest.approx(float(model(x).detach().norm()))
    for trial in tuning.trials:
        options = {"capacity_factor": trial.capacity_factor, "priority": trial.priority, "renormalize": True}
        assert trial.metric == pytest.approx(float(model.run_reference(x, **options)[0].norm()), rel=1e-4)
        assert trial.drop_rate == compute_drop_rate(model, [x], **options)
    rows = [row for row in str(tuning).splitlines() if re.match(r"\| \d", row)]
    assert [("not causal" in row) for row in rows] == [False] * 3 + [True] * 6
    assert "size" in str(tuning) and re.search("At factor 1, .* balance loss", str(tuning))
    tuning.plot(tmp_path / "curves.svg")
    assert "<svg" in (tmp_path / "curves.svg").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_drop_rate": 1}, "max_drop_rate=1"),
        ({"repeats": 0}, "repeats=0"),
        ({"metric": "perplexity"}, "metric='perplexity'"),
        ({"factors": []}, "factors="),
        ({"factors": [-1]}, "capacity_factor=-1"),
        ({"priorities": "score"}, "priorities='score'"),
        ({"priorities": ["scores"]}, "nearest is 'score'"),
        ({"options": {"expert_capacity": 3}}, "expert_capacity"),
        ({"batches": []}, "batches is empty"),
        ({"batches": {"x": 1}}, "iterable of batches"),
        ({"batches": ["text"]}, "not str"),
        ({"batches": [torch.ones(6, 1, H)]}, "decoding step"),
        ({"batches": [(torch.ones(2, 3, H), torch.zeros(2, 3))]}, "only padding"),
        ({"model": nn.Linear(H, H)}, "MoE layer of Linear"),
    ],
)
def test_invalid_arguments_raise(settings, message):
    with pytest.raises((MoECompileError, TypeError, ValueError), match=message):
        tune_capacity(**{"model": TwoLayers(), "batches": [create_skewed_input()], **settings})


def read_documents(tmp_path, name, content, file_format=None, fields=(), encoding="utf-8"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(datasets.read_documents(tmp_path / name, file_format, fields, encoding, 1000))


CHAT = [{"role": "user", "content": "a b"}]


@pytest.mark.parametrize(
    ("name", "content", "settings", "expected"),
    [
        ("a.txt", "\ufeffcafé\r\n\r\nau lait\r\n", {}, ["café\n\nau lait"]),
        ("a.txt", "café".encode("utf-16"), {"encoding": "utf-16"}, ["café"]),
        ("a.txt", "[1] {a note}", {}, ["[1] {a note}"]),
        ("a.txt", '{"text": "a"}', {"file_format": "text"}, ['{"text": "a"}']),
        ("a.txt", '\n{"id": 1, "text": "a"}\n', {}, ["a"]),
        ("a.JSONL", '\ufeff"a"\r\n\r\n{"text": null}\r\n{"text": "b\u2028c"}', {}, ["a", "b\u2028c"]),
        ("a.json", '[\n {"text": "a"},\n "b"\n]', {}, ["a", "b"]),
        ("a.jsonl", '{"q": "a", "n": 1, "r": "b"}', {"fields": ["q", "r"]}, ["a\nb"]),
        ("a.jsonl", json.dumps({"id": "x", "messages": CHAT}), {}, [CHAT]),
    ],
)
def test_reader_accepts_common_formats_and_encodings(tmp_path, name, content, settings, expected):
    assert read_documents(tmp_path, name, content, **settings) == expected


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.txt", "café au".encode("cp1252"), {}, "--encoding"),
        ("a.txt", "cafe".encode("utf-16-le"), {}, "--encoding"),
        ("a.jsonl", '"cafe"'.encode("utf-16"), {}, "is not utf-8 text .* such as utf-16"),
        ("a.txt", "cafe", {"fields": ["text"]}, "--format jsonl"),
        ("a.csv", "id,text", {}, "is a table"),
        ("a.jsonl", '"a"\n\n{"text": "b\n', {}, "line 3, column 10"),
        ("a.jsonl", '"a"\n{"id": "x", "body": "b"}', {}, "line 2 .* --field.* 'id', 'body'"),
        ("a.jsonl", '{"id": "x"}', {}, "line 1 has no field 'text'"),
        ("a.jsonl", '{"text": 5}', {}, "'text' must hold text"),
        ("a.json", '["a", 5]', {}, "record 2"),
    ],
)
def test_reader_reports_cause_of_invalid_file(tmp_path, name, content, settings, message):
    with pytest.raises(MoECompileError, match=message):
        read_documents(tmp_path, name, content, **settings)


@pytest.fixture(scope="module")
def tokenizer():
    import tokenizers
    import transformers

    word_level = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate("?^$abcdefgh")}, "?")
    )
    word_level.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}h {{ message.content }} ${% endfor %}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=word_level, eos_token="$", chat_template=template)


def test_documents_are_packed_into_full_batches(tokenizer):
    assert datasets.pack_documents(["a b", CHAT, "c d e"], tokenizer, 2, 2, 100) == [
        [[3, 4], [2, 10]],
        [[3, 4], [2, 5]],
    ]
    assert datasets.pack_documents(["a b c"], tokenizer, 2, 8, 100) == [[[3, 4, 5]]]
    assert datasets.pack_documents(iter(lambda: "a", None), tokenizer, 1, 2, 4) == [[[3, 2]], [[3, 2]]]
    with pytest.raises(MoECompileError, match="0 tokens"):
        datasets.pack_documents([], tokenizer, 1, 2, 4)


def test_tune_command_reports_perplexity_for_model_directory(tmp_path, tokenizer, capsys):
    model, ids = create_tiny_model("mixtral", num_hidden_layers=1), torch.randint(3, 11, (2, 32))
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "data.txt").write_text(" ".join(tokenizer.convert_ids_to_tokens(ids.flatten().tolist())))
    flags = (
        f"--data {tmp_path}/data.txt --length 32 --factors 1,2 --priorities position,score --max-drop-rate 1% --json"
    )
    plot_flags = f"--plot {tmp_path}/curves.png --plot-load {tmp_path}/load.png --load-factor 1.25"
    assert main(["tune", str(tmp_path), *flags.split(), *plot_flags.split()]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["data_shape"], result["max_drop_rate"], result["metric_name"]) == ([2, 1, 32], 0.01, "perplexity")
    dropless, first = result["trials"][:2]
    capped = moe_compile.reference(model, {"capacity_factor": 1})
    with torch.no_grad():
        expected = [sum(run(row, labels=row).loss / 2 for row in ids[:, None]).exp().item() for run in (model, capped)]
    assert [dropless["metric"], first["metric"]] == pytest.approx(expected, rel=1e-4)
    assert first["drop_rate"] > 0.01
    assert all((tmp_path / name).read_bytes().startswith(PNG_SIGNATURE) for name in ("curves.png", "load.png"))


def test_tune_command_accepts_factory(tmp_path, monkeypatch, capsys):
    source = "import torch, moe_compile\ndef make(): return moe_compile.nn.MoE(8, 8, 4, 1), (torch.randn(64, 8),)"
    (tmp_path / "tuned_layer.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["tune", "tuned_layer:make", "--factors", "1", "--priorities", "token"]) == 0
    assert 'at most 0.1% under priority "token" is ' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "pass --data"),
        ("--data missing.txt", "missing.txt is not a file"),
        ("--plot missing/curves.png", "directory that exists"),
        ("--priorities scor", "nearest is 'score'"),
        ("--load-factor 1", "needs --plot-load"),
    ],
)
def test_tune_command_validates_flags_before_loading_model(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    assert main(["tune", str(tmp_path), *flags.split()]) == 1
    assert message in capsys.readouterr().err
