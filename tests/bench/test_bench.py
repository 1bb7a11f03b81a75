"""The benchmark's logic. No test depends on measured times."""

import dataclasses
import json
import math
import sys

import pytest
import torch

from moe_compile.bench import hardware, layer_benchmark, layers, reporting, results, shapes, timer
from moe_compile.bench.baselines import VARIANTS, BenchmarkVariant, Implementation
from moe_compile.bench.inputs import LayerWeights
from moe_compile.bench.results import LayerResult, ModelResult
from moe_compile.bench.runner import BenchmarkConfig
from moe_compile.cli import bench
from moe_compile.cli.main import main
from moe_compile.errors import MoECompileError

CPU = torch.device("cpu")
MEASURE_BANDWIDTH, GET_FREE_BYTES = hardware.measure_bandwidth, hardware.get_free_bytes  # unpatched
SHAPE = shapes.BenchmarkShape("tiny", 32, 16, 8, 2)
OURS, LOOP = Implementation("ours", layers.create_builtin_layer), Implementation("loop", layers.ExpertLoopLayer)


@pytest.fixture(autouse=True)
def fixed_hardware(monkeypatch):
    monkeypatch.setattr(hardware, "measure_bandwidth", lambda device: 1e9)
    monkeypatch.setattr(hardware, "measure_matmul_rate", lambda device, dtype: 1e10)
    monkeypatch.setattr(hardware, "get_uncached_bytes", lambda device: 100_000)
    monkeypatch.setattr(hardware, "get_free_bytes", lambda device: 1e9)


@pytest.fixture
def clock(monkeypatch):
    """Return a factory of functions that advance a fake clock by `seconds`."""
    now = [0.0]
    monkeypatch.setattr(timer.time, "perf_counter", lambda: now[0])
    return lambda seconds: lambda: now.__setitem__(0, now[0] + seconds)


def run_sweep(ours, *baselines, token_counts=(5,), backward=False):
    config = BenchmarkConfig(CPU, 0, token_counts=token_counts, routings=["even"], backward=backward)
    variant = BenchmarkVariant("test", ours, list(baselines))
    return list(layer_benchmark.time_layer(config, variant, SHAPE, torch.float32, lambda name: None))


def test_layer_names_and_sizes_are_parsed():
    assert shapes.parse_shapes("all") == list(shapes.NAMED_SHAPES.values())
    assert shapes.parse_shapes("Granite+64,32,8,2") == [
        shapes.NAMED_SHAPES["granite"],
        shapes.BenchmarkShape("64,32,8,2", 64, 32, 8, 2),
    ]
    assert shapes.parse_shapes("org/granite") is None
    assert list(bench._VARIANT_HELP) == list(VARIANTS)


def test_timer_stops_sampling_only_slow_baselines(clock):
    functions = {
        "ours": clock(0.5),
        "quick": clock(0.001),
        "near": clock(0.0015),
        "slow": clock(0.003),
        "far": clock(0.1),
    }
    samples = timer.time_interleaved(functions, CPU, 4, baselines=["quick", "near", "slow", "far"])
    assert {name: len(times) for name, times in samples.items()} == {
        "ours": 8,
        "quick": 8,
        "near": 8,
        "slow": 3,
        "far": 2,
    }
    assert timer.compute_medians(samples)["near"] == pytest.approx(0.0015)


def test_fastest_baseline_is_sampled_like_ours_after_time_limit(clock):
    samples = timer.time_interleaved(
        {"ours": clock(2), "best": clock(3), "slow": clock(5)}, CPU, 1, baselines=["best", "slow"]
    )
    assert {name: len(times) for name, times in samples.items()} == {"ours": 3, "best": 3, "slow": 1}


def test_all_bandwidth_patterns_run(monkeypatch):
    monkeypatch.setattr(hardware, "get_uncached_bytes", lambda device: 1 << 20)
    monkeypatch.setattr(hardware, "_RATE_TIME_LIMIT", 0)
    assert MEASURE_BANDWIDTH(CPU) > 0


def test_free_memory_is_unlimited_only_without_psutil(monkeypatch):
    total_bytes = pytest.importorskip("psutil").virtual_memory().total
    assert GET_FREE_BYTES(CPU) < total_bytes
    monkeypatch.setitem(sys.modules, "psutil", None)
    assert GET_FREE_BYTES(CPU) == math.inf


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_includes_freed_tensor():
    assert hardware.measure_peak_bytes(lambda: torch.ones(16 << 20), CPU) in (None, pytest.approx(64 << 20, rel=0.25))


@pytest.mark.parametrize(("second_rate", "is_beaten"), [(1e10, False), (1e6, True)])
def test_roofline_never_exceeds_measured_time(second_rate, is_beaten, monkeypatch):
    rates = iter([1e7, second_rate])
    monkeypatch.setattr(hardware, "measure_bandwidth", lambda device: next(rates))
    monkeypatch.setattr(timer, "time_interleaved", lambda *_: {"ours": [2e-4], "loop": [1e-4]})
    (result,) = run_sweep(OURS, LOOP, token_counts=[64])
    assert (result.floor, result.floor_beaten) == (1e-4 if is_beaten else result.flops / 1e10, is_beaten)
    assert ("b marks" in reporting.format_tables([result])) == is_beaten


@pytest.mark.parametrize(("token_count", "distinct_count"), [(1, 6), (64, 3)])
def test_implementations_get_different_inputs_if_few_experts_are_active(token_count, distinct_count, monkeypatch):
    outputs = []

    def run_three_rounds(functions, *_):
        outputs.extend(
            tuple(function()[0].round(decimals=2).flatten().tolist()[:4]) for function in [*functions.values()] * 3
        )
        return {name: [1.0] for name in functions}

    monkeypatch.setattr(timer, "time_interleaved", run_three_rounds)
    run_sweep(Implementation("ours", layers.ExpertLoopLayer), LOOP, token_counts=[token_count])
    assert len(set(outputs)) == distinct_count


def test_ready_and_stacked_variants_have_same_baselines():
    builtin, stacked = (VARIANTS[name]({}, CPU) for name in ("ready", "stacked"))
    assert builtin.ours.backend is None
    assert [baseline.name for baseline in builtin.baselines] == [baseline.name for baseline in stacked.baselines]


def test_sampled_inputs_are_skewed_or_free_of_ties():
    weights = LayerWeights.create_random(shapes.BenchmarkShape("", 256, 8, 32, 2), torch.bfloat16, CPU)
    even, skewed, skewed_again = (
        weights.compute_loads(weights.sample_input(4096, routing)) for routing in ("even", "skewed", "skewed")
    )
    assert skewed.max() > 1.5 * even.max() and skewed.argmax() != skewed_again.argmax()
    x = weights.sample_input_without_ties(4096)
    bfloat16_logits, float32_logits = (
        x.to(dtype) @ weights.router.to(dtype).T for dtype in (torch.bfloat16, torch.float32)
    )
    assert torch.equal(*(logits.topk(2).indices.sort().values for logits in (bfloat16_logits, float32_logits)))


@pytest.mark.parametrize("with_transformers", [True, False])
def test_all_layers_agree_forward_and_backward(with_transformers, monkeypatch):
    if with_transformers:
        pytest.importorskip("transformers.integrations.moe")
    else:
        monkeypatch.setattr(layers, "has_transformers", lambda: False)
    variant = VARIANTS["nn"]({}, CPU)
    baselines = [
        *variant.baselines,
        Implementation("dense", layers.AllExpertsLayer),
        Implementation("modules", layers.ModuleListLayer),
    ]
    (result,) = run_sweep(variant.ours, *baselines, token_counts=[64], backward=True)
    assert not result.skipped and len(result.seconds) == 6
    assert result.flops == 3 * 6 * 64 * 2 * 32 * 16
    floor = max(3 * 8 * 3 * 32 * 16 * 4 / 1e9, result.flops / 1e10)
    assert result.floor == pytest.approx(min(floor, *result.seconds.values()))
    assert result.least_saved_bytes == 4 * 64 * (32 + 2 * 2 * 16) < result.saved_bytes < 2 * result.least_saved_bytes


class WrongOutput(layers.ExpertLoopLayer):
    def forward(self, x):
        return super().forward(x) * 1.01


class WrongGradient(layers.ExpertLoopLayer):
    def run_experts(self, tokens, topk_ids, topk_weights):
        return super().run_experts(tokens.detach(), topk_ids, topk_weights)


def test_wrong_or_oversized_baseline_is_skipped():
    large = Implementation("large", layers.WeightGatherLayer, count_extra_elements=lambda shape, token_count: 1e9)
    wrong = [Implementation("output", WrongOutput), Implementation("gradient", WrongGradient)]
    (result,) = run_sweep(OURS, *wrong, large, backward=True)
    assert list(result.seconds) == ["ours"] and not result.failed
    assert "the output" in result.skipped["output"] and "the gradient of x" in result.skipped["gradient"]
    assert "GB of memory" in result.skipped["large"]


def test_out_of_memory_skips_without_failing():
    def create_layer(weights):
        raise torch.OutOfMemoryError

    for ours in (
        Implementation("ours", create_layer),
        Implementation("ours", layers.create_builtin_layer, count_extra_elements=lambda shape, token_count: 1e9),
    ):
        (result,) = run_sweep(ours, LOOP)
        assert "memory" in result.skipped["ours"] and not result.failed and not result.seconds


def test_unfused_layer_fails():
    (result,) = run_sweep(Implementation("ours", lambda weights: torch.nn.Linear(32, 32), "moe"))
    assert result.failed and "not fused" in result.skipped["ours"]


def test_slow_weight_gather_is_skipped_at_larger_token_counts(monkeypatch):
    times = {"ours": [1.0], "loop": [9.0], "dense": [2.0], "gather": [5.0]}
    monkeypatch.setattr(timer, "time_interleaved", lambda functions, *_: {name: times[name] for name in functions})
    baselines = [LOOP, Implementation("dense", layers.AllExpertsLayer)]
    small_result, large_result = run_sweep(
        OURS, *baselines, Implementation("gather", layers.WeightGatherLayer, gathers_weights=True), token_counts=[1, 4]
    )
    assert "gather" in small_result.seconds and list(large_result.skipped) == ["gather"] and large_result.speedup == 2


def create_result(token_count, **seconds):
    return LayerResult("Title", "Machine", "tiny", "float32", token_count, "even", "ours", ["a", "b"], seconds)


def test_results_file_gives_tables_and_chart(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    first = dataclasses.replace(
        create_result(1, ours=0.001, a=0.008, b=0.009, other=0.003), floor=0.0005, flops=2 * 10**9
    )
    first.bandwidth, first.matmul_rate = 4e10, 2e11
    second = dataclasses.replace(create_result(2048, ours=2.0, b=1.0), skipped={"a": "out of memory"})
    model = [
        ModelResult("Model", "Machine", name, None, False, 0.1, speed) for name, speed in (("eager", 4), ("ours", 10))
    ]
    for item in (create_result(1, ours=9.0), first, second, *model):
        results.append_result(tmp_path / "results.jsonl", item)
    assert main(["bench", str(tmp_path / "results.jsonl"), "--chart", str(tmp_path / "chart.png")]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "| tiny | float32 | 1 | even | 1.00 | 8.00 | 9.00 | 3.00 | 8.00× | 3.00× | 0.500 | 50% | 2.00 |" in text
    assert "geometric mean 2.00×, worst case 0.50×" in text and "9,000" not in text
    assert "Not timed: a on tiny in float32 at T = 2,048: out of memory." in text
    assert "| eager | 4.00 | 2.50× |" in text
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_results_are_read_as_utf8(tmp_path):
    path, expected = tmp_path / "results.jsonl", ModelResult("1 × 32", "Machine", "ours")
    line = json.dumps(results.serialize_result(expected), ensure_ascii=False)
    path.write_text(line, "utf-8-sig")
    assert results.read_results(path) == [expected]
    for encoding in ("utf-16", "cp1252"):
        path.write_text(line, encoding)
        with pytest.raises(MoECompileError, match="is not UTF-8 text"):
            results.read_results(path)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"seconds": {"ours": "fast"}}, 'seconds["ours"] must be a positive number, not "fast"'),
        ({"seconds": {"ours": None}}, 'seconds["ours"] must be a positive number, not null'),
        ({"seconds": {"ours": 0}}, 'seconds["ours"] must be a positive number, not 0'),
        ({"seconds": None}, "seconds must be an object, not null"),
        ({"floor": "1e-3"}, 'floor must be a positive number, not "1e-3"'),
        ({"floor": math.nan}, "floor must be a positive number, not NaN"),
        ({"tokens": -1}, "tokens must be a non-negative integer, not -1"),
        ({"rivals": ["a", 1]}, "rivals[1] must be a string, not 1"),
        ({"kind": ["layer"]}, 'kind must be "layer" or "model"'),
        ({"comment": ""}, "unexpected keyword argument 'comment'"),
    ],
)
def test_invalid_result_error_names_file_line_and_cause(edit, cause, tmp_path, capsys):
    path, record = tmp_path / "results.jsonl", results.serialize_result(create_result(1, ours=1, a=2.0))
    path.write_text(f"{json.dumps(record)}\n\n{json.dumps(record | edit)}\n")
    assert main(["bench", str(path)]) == 1
    error = capsys.readouterr().err
    assert f"line 3 of {path} is not a result" in error and cause in error


def test_model_time_may_be_null_but_not_text(tmp_path):
    path = tmp_path / "results.jsonl"
    for forward in (None, "1.5"):
        results.append_result(path, ModelResult("Model", "Machine", "ours", forward=forward))
    with pytest.raises(MoECompileError, match=r'line 2 of .*: forward must be a positive number, not "1\.5"'):
        results.read_results(path)


def test_result_without_our_time_is_formatted():
    assert "| 500 " in reporting.format_tables([dataclasses.replace(create_result(1, a=1.0), floor=0.5)])


def test_metrics_have_three_significant_digits():
    assert list(map(reporting.format_metric, (0.012345, 7, 12345.6, 0, None))) == ["0.0123", "7.00", "12,346", "0", ""]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_command_times_compiled_layer(device, tmp_path, capsys, request):
    if device == "cpu":
        request.getfixturevalue("aot_only")
    command = "bench 64,32,8,2 --dtype bfloat16 --tokens 9 --budget 0 --json --skip eager+inductor batched_mm+inductor"
    skipped = ["grouped_mm+inductor"] if device == "cpu" else ["liger"]
    assert main([*command.split(), *skipped, "--device", device, "--out", str(tmp_path / "results.jsonl")]) == 0
    records = json.loads(capsys.readouterr().out)
    assert records == list(map(results.serialize_result, results.read_results(tmp_path / "results.jsonl")))
    assert [(item["routing"], item["skipped"]) for item in records] == [("even", {}), ("skewed", {})]
    assert ("ours" in records[0]["graphed"]) == (device == "cuda") and "eager" not in records[0]["graphed"]


@pytest.mark.parametrize("cache_flags", [[], ["--static-cache"]])
def test_command_times_generation_with_shared_weights(cache_flags, tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers.integrations.moe")
    import hf_models

    compiled = []
    monkeypatch.setattr(torch, "compile", lambda function: function)
    monkeypatch.setattr(torch.nn.Module, "compile", lambda model, **_: compiled.append(model))
    hf_models.create_tiny_model("granitemoe", num_hidden_layers=1).save_pretrained(tmp_path)
    assert (
        main(["bench", str(tmp_path), "--new-tokens", "3", "--budget", "0", "--json", "--device", "cpu", *cache_flags])
        == 0
    )
    records = json.loads(capsys.readouterr().out)
    assert [item["contender"] for item in records if item["forward"]] == [
        "eager",
        "ours",
        "inductor",
        "batched_mm+inductor",
    ]
    assert [model.config._experts_implementation == "batched_mm" for model in compiled] == [False, False, True]
    assert len({next(model.parameters()).data_ptr() for model in compiled}) == 1
