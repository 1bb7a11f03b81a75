"""`moe-compile tune`."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moe_compile.cli import datasets, model_loading, output
from moe_compile.cli.arguments import parse_count, parse_encoding, parse_fraction, parse_names, parse_numbers
from moe_compile.errors import MoECompileError
from moe_compile.utils import plotting

if TYPE_CHECKING:
    from moe_compile.tuning.profiler import BatchInputs

_MAX_CHARACTERS_PER_TOKEN = 64
_DATA_HELP = "plain text or JSON Lines; may be repeated (default: the inputs that a factory returns)"
_FIELD_HELP = "the field with a record's text or messages; repeat it to join several (default: text or messages)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--data", type=Path, action="append", default=[], metavar="FILE", help=_DATA_HELP)
    add("--format", choices=datasets.FORMATS, help="(default: detected from the file's suffix and content)")
    add("--field", action="append", default=[], metavar="NAME", help=_FIELD_HELP)
    add("--encoding", type=parse_encoding, default="utf-8", help="(default: utf-8)")
    add("--length", type=parse_count, default=512, help="tokens in a sequence (default: 512)")
    add("--batch-size", type=parse_count, default=1, help="sequences in a call (default: 1)")
    add("--batches", type=parse_count, default=4, help="maximum number of batches to read (default: 4)")

    add = parser.add_argument_group("sweep").add_argument
    add("--max-drop-rate", type=parse_fraction, default=0.001, help="a fraction or a percentage (default: 0.1%%)")
    add("--factors", type=parse_numbers, metavar="F,F,...", help="(default: 1,1.25,1.5,2,3)")
    add("--priorities", type=parse_names, metavar="P,P,...", help="(default: all)")
    add("--repeats", type=parse_count, default=2, help="runs per latency measurement (default: 2)")
    add("--plot", type=Path, metavar="FILE", help="plot the trade-off curves")
    add("--plot-load", type=Path, metavar="FILE", help="plot each expert's load with and without a capacity")
    add("--load-factor", type=float, metavar="F", help="capacity factor for --plot-load (default: tuned)")

    model_loading.add_source_arguments(parser)
    parser.add_argument("--dtype", choices=model_loading.DTYPES, help="(default: the model's dtype)")


def run_command(arguments: argparse.Namespace) -> int:
    import torch

    from moe_compile.tuning import tuner
    from moe_compile.tuning.profiler import BatchInputs

    factors, priorities = arguments.factors or tuner.DEFAULT_FACTORS, arguments.priorities or tuner.PRIORITIES
    options = arguments.options
    if arguments.load_factor is not None:
        if arguments.plot_load is None:
            raise MoECompileError("--load-factor needs --plot-load")
        factors = [*factors, arguments.load_factor]
    tuner.create_sweep(factors, priorities, options)  # validate the settings before loading the model
    for path in filter(None, (arguments.plot, arguments.plot_load)):
        plotting.check_path(path)

    tokens = _read_tokens(arguments) if arguments.data else None
    if tokens is None and not model_loading.is_factory(arguments.model):
        raise MoECompileError("pass --data FILE with representative text: the expert load depends on the input")
    loaded = model_loading.load_model(arguments)
    model, metric = loaded.model, None
    if tokens is None:
        batches = [BatchInputs(loaded.args, loaded.kwargs)]
    else:
        input_ids = [torch.tensor(batch, device=next(model.parameters()).device) for batch in tokens]
        can_generate, is_seq2seq = hasattr(model, "generate"), "decoder_input_ids" in loaded.kwargs
        extra_kwargs = {"use_cache": False} if can_generate else {}
        batches = [BatchInputs((), dict.fromkeys(loaded.kwargs, batch) | extra_kwargs) for batch in input_ids]
        metric = _create_perplexity_metric(batches) if can_generate and not is_seq2seq else None

    with output.show_progress("tuning") as report_progress:
        tuning = tuner.tune_capacity(
            model,
            batches,
            max_drop_rate=arguments.max_drop_rate,
            metric=metric,
            factors=factors,
            priorities=priorities,
            options=options,
            repeats=arguments.repeats,
            progress=report_progress,
        )
    shape = [len(tokens), len(tokens[0]), len(tokens[0][0])] if tokens else None
    heading = "Batches × sequences × tokens: {} × {} × {}.\n\n".format(*shape) if shape else ""
    output.print_result(arguments, f"{heading}{tuning}", {**tuning.to_dict(), "data_shape": shape})
    if arguments.plot:
        tuning.plot(arguments.plot)
    if arguments.plot_load:
        tuning.trial(arguments.load_factor or tuning.capacity_factor).stats.plot(arguments.plot_load)
    return 0


def _read_tokens(arguments: argparse.Namespace) -> list[list[list[int]]]:
    if missing := [path for path in arguments.data if not path.is_file()]:
        raise MoECompileError(f"--data {missing[0]} is not a file")
    max_tokens = arguments.batches * arguments.batch_size * arguments.length
    max_characters = max_tokens * _MAX_CHARACTERS_PER_TOKEN
    documents = itertools.chain.from_iterable(
        datasets.read_documents(path, arguments.format, arguments.field, arguments.encoding, max_characters)
        for path in arguments.data
    )
    tokenizer = model_loading.load_tokenizer(arguments)
    return datasets.pack_documents(documents, tokenizer, arguments.batch_size, arguments.length, max_tokens)


def _create_perplexity_metric(batches: list[BatchInputs]) -> Callable[[Callable[..., Any]], float]:
    """Return a metric that computes a model's perplexity on `batches`, which must have equal shapes."""
    import torch
    import torch.nn.functional as F

    def perplexity(model: Callable[..., Any]) -> float:  # the tuner reports this function's name
        losses = []
        for _, kwargs in batches:
            logits = model(**kwargs).logits[:, :-1].float()
            losses.append(F.cross_entropy(logits.flatten(0, 1), kwargs["input_ids"][:, 1:].flatten()))
        return float(torch.stack(losses).double().mean().exp())

    return perplexity
