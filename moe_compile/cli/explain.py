"""`moe-compile explain`."""

from __future__ import annotations

import argparse
import dataclasses

from moe_compile.cli import model_loading, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_loading.add_arguments(parser)
    parser.epilog = "With -o strict=true or a capacity, the exit status is 1 unless there are layers and all are fused."


def run_command(arguments: argparse.Namespace) -> int:
    import torch

    from moe_compile.inspection import explain
    from moe_compile.options import parse_options

    requires_fusion = parse_options(arguments.options).requires_fusion
    loaded = model_loading.load_model(arguments, allow_meta=True)
    with output.show_progress("tracing the model"), torch.no_grad():
        report = explain(loaded.model, loaded.args, loaded.kwargs, arguments.options)
    output.print_result(arguments, report, dataclasses.asdict(report))
    return int(requires_fusion and (bool(report.declined) or not report.fused))
