"""Loads MODEL as a module with example inputs. A repository's code runs only with --trust-remote-code."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moe_compile.cli.arguments import parse_count
from moe_compile.errors import MoECompileError, import_optional

if TYPE_CHECKING:
    import torch

DTYPES = ("float32", "bfloat16", "float16")
_FACTORY_PATTERN = re.compile(r"([\w./\\-]+):(\w+)")


@dataclass
class LoadedModel:
    model: torch.nn.Module  # in eval mode
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


def add_source_arguments(parser: argparse.ArgumentParser, device: str | None = None) -> None:
    """Add the arguments that select the model's weights, remote code and device."""
    default_device = device or "cuda if available"
    parser.add_argument("--device", default=device, help=f"such as cpu or cuda:1 (default: {default_device})")
    parser.add_argument("--random-weights", action="store_true", help="load only a Hugging Face model's config")
    parser.add_argument("--trust-remote-code", action="store_true", help="run code from the model's repository")


def add_arguments(parser: argparse.ArgumentParser, device: str | None = None) -> None:
    """Add all the arguments that `load_model` reads."""
    add_source_arguments(parser, device)
    parser.add_argument("--dtype", choices=DTYPES, help="(default: the model's dtype)")
    parser.add_argument("--batch-size", type=parse_count, default=1, help="sequences in the example input (default: 1)")
    parser.add_argument("--length", type=parse_count, default=16, help="tokens per sequence (default: 16)")


def resolve_device(arguments: argparse.Namespace) -> torch.device:
    import torch

    try:
        return torch.empty(0, device=arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise MoECompileError(f"--device {arguments.device} cannot be used: {error}") from error


def load_model(arguments: argparse.Namespace, allow_meta: bool = False) -> LoadedModel:
    """Return the model with the factory's example inputs, or else with random token ids."""
    import torch

    from moe_compile import torch_compat

    device, dtype = resolve_device(arguments), arguments.dtype and getattr(torch, arguments.dtype)
    is_meta = device.type == "meta"
    if is_meta and not allow_meta:
        raise MoECompileError("--device meta has no tensor data, so only `explain` can use it")
    torch.manual_seed(0)
    random_weights = is_meta or arguments.random_weights
    with device if random_weights else torch.device("cpu"):
        if is_factory(arguments.model):
            loaded = _call_factory(arguments.model)
        else:
            loaded = LoadedModel(load_pretrained(arguments.model, arguments.trust_remote_code, dtype, random_weights))
    if (first_parameter := next(loaded.model.parameters(), None)) is None:
        raise MoECompileError(f"{arguments.model} has no parameters")
    loaded.model.to(device, None if dtype == first_parameter.dtype else dtype).eval()
    if not (loaded.args or loaded.kwargs):
        loaded.kwargs = create_example_tokens(loaded.model, arguments.batch_size, arguments.length)
        if is_meta:
            loaded.kwargs["use_cache"] = False  # Dynamo cannot trace the initialization of a KV cache on this device

    def move_input(leaf: Any) -> Any:
        return leaf.to(device, dtype if leaf.is_floating_point() else None) if torch.is_tensor(leaf) else leaf

    return LoadedModel(loaded.model, *torch_compat.tree_map(move_input, (loaded.args, loaded.kwargs)))


def load_tokenizer(arguments: argparse.Namespace) -> Any:
    if is_factory(arguments.model):
        raise MoECompileError("text needs a tokenizer, so MODEL must be a Hugging Face id or a model directory")
    name, trust_remote_code = arguments.model, arguments.trust_remote_code
    with _translate_load_errors(f"the tokenizer of {name}", name, trust_remote_code) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers may accept a missing vocabulary file
        raise MoECompileError(f"cannot load the tokenizer of {name}: it has no vocabulary")
    return tokenizer


def is_factory(model: str) -> bool:
    return _FACTORY_PATTERN.fullmatch(model) is not None and not Path(model).exists()


def create_example_tokens(model: torch.nn.Module, batch_size: int, length: int) -> dict[str, Any]:
    """Return random token ids as the keyword inputs of a transformers model."""
    import torch

    config: Any = getattr(model, "config", None)
    if not hasattr(config, "get_text_config"):
        raise MoECompileError(f"{type(model).__name__} needs example inputs: have the factory return (model, args)")
    ids = torch.randint(config.get_text_config().vocab_size, (batch_size, length))
    return {"input_ids": ids, **({"decoder_input_ids": ids.clone()} if config.is_encoder_decoder else {})}


def _call_factory(name: str) -> LoadedModel:
    import torch

    module, function = name.split(":")
    if module.startswith(".") or "/" in module or "\\" in module or (module.endswith(".py") and Path(module).is_file()):
        raise MoECompileError(f"{name}: use a module name importable from here, such as package.module:{function}")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        factory = getattr(importlib.import_module(module), function, None)
    except ModuleNotFoundError as error:
        raise MoECompileError(f"cannot import {module} from {os.getcwd()}: {error}") from error
    if not callable(factory):
        raise MoECompileError(f"{module} has no function or class {function!r}")
    result = factory()
    values = result if isinstance(result, tuple) else (result,)
    if not 1 <= len(values) <= 3 or not all(map(isinstance, values, (torch.nn.Module, tuple, dict))):
        raise MoECompileError(
            f"{name} must return a model, (model, args) or (model, args, kwargs), with args a tuple and kwargs a dict; "
            f"it returned ({', '.join(type(value).__name__ for value in values)})"
        )
    return LoadedModel(*values)


def load_pretrained(
    name: str, trust_remote_code: bool, dtype: torch.dtype | None, random_weights: bool
) -> torch.nn.Module:
    with _translate_load_errors(name, name, trust_remote_code) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        if not trust_remote_code and _uses_hub_kernel(config):
            raise _create_remote_code_error(name)
        auto_class = _get_auto_class(transformers, config)
        if random_weights:
            return auto_class.from_config(config, dtype=dtype or config.dtype, trust_remote_code=trust_remote_code)
        return auto_class.from_pretrained(name, dtype=dtype or "auto", trust_remote_code=trust_remote_code)


@contextlib.contextmanager
def _translate_load_errors(description: str, name: str, trust_remote_code: bool) -> Iterator[Any]:
    """Yield the transformers module, and convert its exceptions to a `MoECompileError` that names `description`."""
    if not Path(name).is_dir() and (Path(name).exists() or name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise MoECompileError(f"{name} is not a directory")
    transformers = import_optional("transformers", "transformers")
    try:
        yield transformers
    except MoECompileError:
        raise
    except Exception as error:
        if not trust_remote_code and "trust_remote_code" in str(error):
            raise _create_remote_code_error(name) from error
        hint = "" if Path(name).is_dir() else ", which is interpreted as a Hugging Face id"
        raise MoECompileError(f"cannot load {description}{hint}: {error}") from error


def _create_remote_code_error(name: str) -> MoECompileError:
    return MoECompileError(f"{name} contains custom code: review it, then pass --trust-remote-code")


def _uses_hub_kernel(config: Any) -> bool:
    """Return True if an attention or experts implementation is `owner/name`: transformers imports it from the Hub."""
    return any(
        _uses_hub_kernel(value) if hasattr(value, "sub_configs") else "/" in str(value)
        for key, value in vars(config).items()
        if "_implementation" in key or hasattr(value, "sub_configs")
    )


def _get_auto_class(transformers: Any, config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    auto_map = getattr(config, "auto_map", None) or {}
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in auto_map
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
