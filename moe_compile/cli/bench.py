"""`moe-compile bench`."""

from __future__ import annotations

import argparse
import difflib
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from moe_compile.bench import reporting, results, shapes
from moe_compile.bench.results import BenchmarkResult
from moe_compile.bench.shapes import BenchmarkShape
from moe_compile.cli import model_loading, output
from moe_compile.cli.arguments import parse_count, parse_seconds
from moe_compile.cli.model_loading import DTYPES
from moe_compile.errors import MoECompileError
from moe_compile.utils import plotting

if TYPE_CHECKING:
    from moe_compile.bench.runner import BenchmarkConfig

MODEL_HELP = (
    f"a layer ({', '.join(shapes.NAMED_SHAPES)}, or sizes H,I,E,k), several joined by +, or all; a model (a Hugging "
    "Face id, a local directory, or package.module:factory, such as moe_compile.bench.architectures:granite); or a "
    ".jsonl file of earlier results to print again"
)
_VARIANT_HELP = {
    "stacked": "transformers' layer against its three experts implementations, with and without Inductor",
    "transposed": "the same, with weights stored [in, out]",
    "loop": "a Python loop over expert modules against eager and Inductor",
    "capped": "capacity factor 1.25 against dropless",
    "one-hot": "GShard's dispatch against eager and Inductor",
    "nn": "moe_compile.nn.MoE against transformers' layer, both uncompiled",
    "ready": "moe_compile.nn.MoE, uncompiled, against all the baselines of stacked",
}
_ROUTINGS = ("even", "skewed")
_DEFAULT_TOKENS = {"cpu": [1, 16, 128, 512, 2048], "cuda": [1, 16, 128, 2048, 8192, 32768], "onnx": [1, 16, 128, 512]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dtype", nargs="+", choices=DTYPES, help="(default: a model's dtype; bfloat16, plus float32 on a CPU)")
    add("--threads", type=parse_count, help="CPU threads (default: torch's)")
    add("--budget", type=parse_seconds, metavar="SECONDS", help="time limit per case (default: 1.5; 20 for a model)")
    add("--skip", nargs="+", default=[], metavar="PEER", help="baselines to skip, by their names in the table")
    add("--out", type=Path, metavar="FILE.jsonl", help="append each result to this file as soon as it is measured")
    add("--chart", type=Path, metavar="FILE.png", help="plot the results")
    add("--onnx", action="store_true", help="time ONNX exports in onnxruntime, on the CPU; -o sets their capacity")
    model_loading.add_source_arguments(parser)

    add = parser.add_argument_group("for a layer").add_argument
    variants = "; ".join(f"{name}: {description}" for name, description in _VARIANT_HELP.items())
    add("--variant", choices=_VARIANT_HELP, default="stacked", help=f"{variants} (default: stacked)")
    add("--tokens", nargs="+", type=parse_count, metavar="T", help="(default: 1 to 2048; on a GPU, to 32768)")
    add("--routing", nargs="+", choices=_ROUTINGS, default=_ROUTINGS, help="(default: both)")
    add("--backward", action="store_true", help="time forward + backward")
    add("--graph-tokens", type=int, default=512, metavar="T", help="use CUDA graphs up to this size (default: 512)")
    add("--lock", type=Path, metavar="FILE", help="lock file that serializes device use between processes")

    add = parser.add_argument_group("for a model").add_argument
    add("--batch-size", type=parse_count, default=1, help="prompts per batch (default: 1)")
    add("--length", type=parse_count, default=32, help="tokens in a prompt (default: 32)")
    add("--new-tokens", type=parse_count, default=32, help="decoding steps to time (default: 32)")
    add("--static-cache", action="store_true", help="use a fixed-length KV cache; -o mode=reduce-overhead implies it")
    add("--warm", action="store_true", help="keep the compiler's caches, instead of timing a cold compile")


def run_command(arguments: argparse.Namespace) -> int:
    for path in filter(None, (arguments.out, arguments.chart, arguments.lock)):
        path.parent.mkdir(parents=True, exist_ok=True)
    if arguments.chart:
        plotting.check_path(arguments.chart)
    if arguments.out:
        arguments.out.open("a").close()  # fail before the first case if it is not writable
    all_results: list[BenchmarkResult] = []
    try:
        if arguments.model.endswith(".jsonl"):
            all_results = results.read_results(Path(arguments.model))
        else:
            for result in _run_benchmarks(arguments):
                all_results.append(result)
                if arguments.out:
                    results.append_result(arguments.out, result)
    finally:
        if all_results:  # also after an interrupt or an error
            records = list(map(results.serialize_result, all_results))
            output.print_result(arguments, reporting.format_tables(all_results), records)
    if arguments.chart:
        reporting.draw_chart(all_results, arguments.chart)
    if any(result.failed for result in all_results):
        raise MoECompileError("moe-compile itself failed in some cases: the results give the reasons")
    if not any(result.seconds if isinstance(result, results.LayerResult) else result.forward for result in all_results):
        raise MoECompileError("nothing could be timed: the results give the reasons")
    return 0


def _run_benchmarks(arguments: argparse.Namespace) -> Iterator[BenchmarkResult]:
    layer_shapes = shapes.parse_shapes(arguments.model)

    import torch

    from moe_compile.bench.runner import BenchmarkConfig
    from moe_compile.options import parse_options

    uses_cuda_graphs = parse_options(arguments.options).inductor.get("triton.cudagraphs", False)
    device = model_loading.resolve_device(arguments)
    if device.type not in ("cpu", "cuda"):
        raise MoECompileError(f"--device must be a cpu or cuda device, not {device}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    if arguments.lock and (arguments.onnx or layer_shapes is None):
        raise MoECompileError("--lock is for layers, without --onnx")
    default_time_limit = 20 if layer_shapes is None else 6 if arguments.onnx else 1.5
    config = BenchmarkConfig(
        device,
        default_time_limit if arguments.budget is None else arguments.budget,
        arguments.options,
        arguments.skip,
        token_counts=sorted(set(arguments.tokens or _DEFAULT_TOKENS["onnx" if arguments.onnx else device.type])),
        routings=arguments.routing,
        backward=arguments.backward,
        max_graph_tokens=arguments.graph_tokens,
        lock_path=arguments.lock,
        new_tokens=arguments.new_tokens,
        static_cache=arguments.static_cache or uses_cuda_graphs,
        cold_compile=not arguments.warm,
    )
    if arguments.onnx:
        return _time_onnx(arguments, config, layer_shapes)
    if layer_shapes is None:
        return _time_model(arguments, config)
    if uses_cuda_graphs:
        raise MoECompileError("a layer's CUDA graphs are set by --graph-tokens, not by an option")
    return _time_layers(arguments, config, layer_shapes)


def _time_layers(
    arguments: argparse.Namespace, config: BenchmarkConfig, layer_shapes: list[BenchmarkShape]
) -> Iterator[BenchmarkResult]:
    import torch

    from moe_compile.bench.baselines import VARIANTS
    from moe_compile.bench.layer_benchmark import time_layer

    variant = VARIANTS[arguments.variant](config.options, config.device)
    _check_skipped_names(config.skipped_names, [*(baseline.name for baseline in variant.baselines), "liger"])
    for baselines in (variant.baselines, variant.extra_baselines):
        baselines[:] = [item for item in baselines if item.name.removesuffix("-untuned") not in config.skipped_names]
    dtypes = arguments.dtype or (["float32", "bfloat16"] if config.device.type == "cpu" else ["bfloat16"])
    case_count = len(layer_shapes) * len(dtypes) * len(config.token_counts)
    with output.show_progress("measuring the hardware", case_count) as report_progress:
        for shape, dtype in itertools.product(layer_shapes, dtypes):
            yield from time_layer(config, variant, shape, getattr(torch, dtype), report_progress)


def _time_model(arguments: argparse.Namespace, config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    from moe_compile.bench.model_benchmark import IMPLEMENTATIONS, time_model

    name = arguments.model
    close_matches = difflib.get_close_matches(name.lower(), [*shapes.NAMED_SHAPES, "all"], 1)
    if close_matches and "/" not in name and not model_loading.is_factory(name) and not Path(name).exists():
        raise MoECompileError(f"{name!r} is not a layer; the nearest is {close_matches[0]!r}")
    if arguments.backward or arguments.tokens or arguments.variant != "stacked":
        raise MoECompileError(f"--backward, --tokens and --variant are for layers, and {name} names a model")
    _check_skipped_names(config.skipped_names, [baseline for baseline in IMPLEMENTATIONS if baseline != "ours"])
    for dtype in arguments.dtype or [None]:
        loaded = model_loading.load_model(argparse.Namespace(**vars(arguments) | {"dtype": dtype}))
        with output.show_progress("warming up") as report_progress:
            yield from time_model(config, name, loaded.model, loaded.args, loaded.kwargs, report_progress)


def _time_onnx(
    arguments: argparse.Namespace, config: BenchmarkConfig, layer_shapes: list[BenchmarkShape] | None
) -> Iterator[BenchmarkResult]:
    from moe_compile.export.api import require_onnx

    require_onnx()
    from moe_compile.bench import onnx_benchmark

    if arguments.backward or arguments.variant != "stacked" or arguments.dtype not in (None, ["float32"]):
        raise MoECompileError("--onnx times a forward in float32: leave out --backward, --variant and --dtype")
    _check_skipped_names(config.skipped_names, onnx_benchmark.BASELINES)
    if layer_shapes is None:
        model = model_loading.load_model(argparse.Namespace(**vars(arguments) | {"dtype": None, "device": "cpu"})).model
        prompt = model_loading.create_example_tokens(model, arguments.batch_size, arguments.length)["input_ids"]
        with output.show_progress("exporting", 2) as report_progress:
            yield from onnx_benchmark.time_model(config, arguments.model, model, prompt, report_progress)
        return
    with output.show_progress("exporting", len(layer_shapes) * len(config.token_counts)) as report_progress:
        for shape in layer_shapes:
            yield from onnx_benchmark.time_layer(config, shape, report_progress)


def _check_skipped_names(names: Collection[str], baselines: Collection[str]) -> None:
    for name in names:
        if name not in baselines:
            raise MoECompileError(f"--skip {name}: the baselines are {', '.join(baselines)}")
