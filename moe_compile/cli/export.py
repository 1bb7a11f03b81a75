"""`moe-compile export`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import io
from pathlib import Path
from typing import Any

from moe_compile.cli import model_loading, output
from moe_compile.cli.arguments import parse_count
from moe_compile.errors import MoECompileError

_NEW_TOKENS = 128
_SIZE_NAMES = {0: "batch_size", 1: "sequence_length"}
_OUTPUT_HELP = "FILE.onnx for one call of the model, or a directory for a language model's prompt and decoding graphs"
_DYNAMIC_HELP = "the inputs' dynamic dimensions in a dropless FILE.onnx (default: 0 1 for token ids, else none)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("output", type=Path, metavar="OUTPUT", help=_OUTPUT_HELP)
    add("--capacity-factor", type=float, metavar="FACTOR", help="makes every shape static (default: dropless)")
    add("--max-length", type=parse_count, help=f"KV cache length, if capped (default: --length + {_NEW_TOKENS})")
    add("--dynamic", nargs="*", type=int, metavar="DIM", help=_DYNAMIC_HELP)
    model_loading.add_arguments(parser, device="cpu")


def run_command(arguments: argparse.Namespace) -> int:
    from moe_compile.export.api import export_onnx, export_onnx_generation, parse_export_options, require_onnx

    require_onnx()
    keywords = {"capacity_factor": arguments.capacity_factor, "options": arguments.options}
    is_capped = parse_export_options(**keywords).eval_capacity is not None
    is_single_graph = arguments.output.suffix == ".onnx"
    if arguments.dynamic and (is_capped or not is_single_graph):
        raise MoECompileError("--dynamic is for a FILE.onnx without a capacity")
    if arguments.max_length and is_single_graph:
        raise MoECompileError("--max-length is for a directory: a FILE.onnx has no KV cache")
    loaded = model_loading.load_model(arguments)
    if not (is_single_graph or hasattr(loaded.model, "generate")):
        raise MoECompileError(f"{type(loaded.model).__name__} does not generate text, so OUTPUT must end in .onnx")
    with output.show_progress("exporting and checking"), contextlib.redirect_stdout(io.StringIO()):
        if is_single_graph:
            keywords |= _get_input_keywords(loaded, arguments.dynamic, is_capped)
            summary = export_onnx(loaded.model, loaded.args, arguments.output, **keywords)
        else:
            keywords |= {"batch_size": arguments.batch_size, "prompt_length": arguments.length}
            max_length = arguments.max_length or arguments.length + _NEW_TOKENS
            summary = export_onnx_generation(loaded.model, arguments.output, max_length=max_length, **keywords)
    output.print_result(arguments, summary, {**dataclasses.asdict(summary), "files": list(map(str, summary.files))})
    return 0


def _get_input_keywords(loaded: model_loading.LoadedModel, dims: list[int] | None, is_capped: bool) -> dict[str, Any]:
    """Return `kwargs` and `dynamic_shapes` for `export_onnx`. `dims` is the value of --dynamic."""
    import torch

    kwargs, default_dims = loaded.kwargs, []
    if hasattr(loaded.model, "config") and "input_ids" in kwargs:
        kwargs = {"attention_mask": torch.ones_like(kwargs["input_ids"]), **kwargs}
        default_dims = [] if is_capped else [0, 1]
    ranks = [value.dim() if torch.is_tensor(value) else 0 for value in (*loaded.args, *kwargs.values())]
    if invalid_dims := [dim for dim in dims or () if not 0 <= dim < max(ranks, default=0)]:
        raise MoECompileError(f"--dynamic {invalid_dims[0]}: no input has a dimension with that index")
    names = {dim: _SIZE_NAMES.get(dim, f"size_{dim}") for dim in (default_dims if dims is None else dims)}
    dynamic_shapes = [{dim: name for dim, name in names.items() if dim < rank} for rank in ranks]
    return {"kwargs": kwargs, "dynamic_shapes": dynamic_shapes if names else None}
