"""Parses the command line, and runs one subcommand.

A subcommand is a module of this package with `add_arguments(parser)` and `run_command(arguments) -> int`. It imports
torch inside `run_command`, so that `--help` is fast, and passes its result to `output.print_result`.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from moe_compile.cli import output
from moe_compile.cli.arguments import parse_option
from moe_compile.errors import MoECompileError

_COMMANDS = {
    "explain": "show which MoE layers are fused, and why the others are declined",
    "bench": "time a layer or a model against stock PyTorch and other installed baselines",
    "export": "write a model as ONNX",
    "tune": "find the smallest capacity factor whose drop rate is at most --max-drop-rate",
}
_MODEL_HELP = "a Hugging Face id, a local model directory, or package.module:factory"
_OPTION_HELP = "an option of the backend, such as capacity_factor=1.25 or priority=score; may be repeated"


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="moe-compile",
        description="Fused Mixture-of-Experts layers for PyTorch.",
        epilog=f"Each command takes a MODEL: {_MODEL_HELP}. `moe-compile COMMAND --help` lists its other arguments.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in argv[:1]:
            module = import_module(f"moe_compile.cli.{name}")
            add = command.add_argument
            add("model", metavar="MODEL", help=getattr(module, "MODEL_HELP", _MODEL_HELP))
            add("--json", action="store_true", help="print the result as JSON")
            add("--traceback", action="store_true", help="print the traceback of an error")
            add("-o", "--option", type=parse_option, action="append", metavar="KEY=VALUE", help=_OPTION_HELP)
            module.add_arguments(command)
            command.set_defaults(run_command=module.run_command)
    arguments = parser.parse_args(argv)
    arguments.options = dict(arguments.option or ())
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    try:
        with output.reserve_stdout() as arguments.stdout:
            return arguments.run_command(arguments)
    except BrokenPipeError:  # the reader closed the pipe, as `| head` does
        return 141
    except KeyboardInterrupt:
        print("moe-compile: interrupted", file=sys.stderr)
        return 130
    except (Exception, SystemExit) as error:  # a model's module may be a script that exits when it is imported
        if arguments.traceback:
            raise
        print(f"moe-compile: error: {_format_error(error)}", file=sys.stderr)
        return 1


def _format_error(error: BaseException) -> str:
    if isinstance(error, MoECompileError | OSError):
        return str(error)
    first_paragraph = str(error).strip().partition("\n\n")[0]  # Dynamo's messages continue with a stack trace
    return f"{type(error).__name__}: {first_paragraph}\nAdd --traceback for the stack trace."
