"""Maps a model's nested arguments and outputs to the named tensors of an ONNX graph."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moe_compile.errors import MoECompileError
from moe_compile.export.model_conversion import to_exportable_tensor
from moe_compile.padding import compute_padding
from moe_compile.python_compat import get_signature
from moe_compile.runtime.token_arguments import ArgumentReader
from moe_compile.torch_compat import tree_flatten_with_path

NamedTensors = dict[str, Tensor]
_CONSTANT_TYPES = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device)
_CACHE_KEY = "past_key_values"


@dataclasses.dataclass(frozen=True)
class ExportSignature:
    """One way to call a model, as a graph with named tensors for inputs and outputs."""

    # Maps the model, or a callable like it, and the inputs to the outputs.
    call_model: Callable[[Callable[..., Any], NamedTensors], NamedTensors]
    example: NamedTensors
    get_mask_name: Callable[[str], str | None]  # a layer's module path -> the name of its attention mask input
    # Maps an input to its dynamic dimensions, each with a name or a Dim.
    dynamic_sizes: Mapping[str, Mapping[int, Any]] = dataclasses.field(default_factory=dict)
    compute_padding_mask: Callable[[Tensor, Tensor, str, bool], Tensor] = compute_padding


def create_signature(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any, mask_name: str | None
) -> ExportSignature:
    """Name the input tensors after the parameters of `forward`. Non-tensor arguments become constants."""
    names = _get_positional_names(model, args, kwargs)
    arguments = {**dict(zip(names, args, strict=True)), **kwargs}
    example = {}
    for name, leaf in _flatten_tree(arguments):
        if isinstance(leaf, Tensor):
            example[name] = leaf
        elif not isinstance(leaf, _CONSTANT_TYPES):
            raise MoECompileError(
                f"the input {name} is a {type(leaf).__name__}, which an ONNX graph cannot take: pass tensors, or use "
                "export_onnx_generation for a KV cache"
            )

    def call_model(model: Callable[..., Any], inputs: NamedTensors) -> NamedTensors:
        bound_args = _replace_tensors(arguments, (inputs[name] for name in example))
        result = model(*(bound_args[name] for name in names), **{name: bound_args[name] for name in kwargs})
        outputs = _flatten_tree(result if _is_record(result) else {"output": result})
        return {
            f"output.{name}" if name in inputs else name: leaf
            for name, leaf in outputs
            if isinstance(leaf, Tensor) and _CACHE_KEY not in name.split(".")
        }

    reader = ArgumentReader(model.forward, mask_name)
    mask_inputs: dict[str | None, str] = {}
    for key, mask in reader.read(args, kwargs).masks.items():
        aliases = [name for name, tensor in example.items() if tensor is mask]
        if not aliases:
            raise MoECompileError(f"{key} must be a tensor, not a {type(mask).__name__}")
        mask_inputs[key] = key if key in aliases else aliases[0]
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection, or AdditionalInputs
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
    return ExportSignature(
        call_model,
        {name: to_exportable_tensor(tensor) for name, tensor in example.items()},
        lambda layer: mask_inputs.get(reader.get_mask_name(layer)),
        dict(_parse_dynamic_sizes(_to_dicts(arguments), dynamic_shapes, "")),
    )


def _get_positional_names(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    signature = get_signature(model.forward)
    signature.bind(*args, **kwargs)
    names: list[str] = []
    for name, parameter in signature.parameters.items():
        names += [f"{name}.{n}" for n in range(len(args))] if parameter.kind is parameter.VAR_POSITIONAL else [name]
    return names[: len(args)]


def _is_record(tree: Any) -> bool:
    return isinstance(tree, Mapping) or dataclasses.is_dataclass(tree) or hasattr(tree, "_asdict")


def _get_children(tree: Any) -> dict[Any, Any] | None:
    """Return the children by key, or None for a leaf. pytree treats dataclasses and `BatchEncoding` as leaves."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, Mapping):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if isinstance(tree, list | tuple):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    return dict(tree) if isinstance(tree, Mapping) else None


def _to_dicts(tree: Any) -> Any:
    children = _get_children(tree)
    return tree if children is None else {key: _to_dicts(child) for key, child in children.items()}


def _flatten_tree(tree: Any) -> list[tuple[str, Any]]:
    """Return each leaf with its path, such as `batch.x`."""
    leaves: Any = tree_flatten_with_path(_to_dicts(tree), is_leaf=lambda node: not isinstance(node, dict))[0]
    return [(".".join(str(entry.key) for entry in path), leaf) for path, leaf in leaves]


def _replace_tensors(tree: Any, tensors: Iterator[Tensor]) -> Any:
    """Return `tree` with its tensors replaced by `tensors`, which are in the order of `_flatten_tree`."""
    if (children := _get_children(tree)) is None:
        return next(tensors) if isinstance(tree, Tensor) else tree
    children = {key: _replace_tensors(child, tensors) for key, child in children.items()}
    if dataclasses.is_dataclass(tree) or hasattr(tree, "_fields"):
        return type(tree)(**children)
    return type(tree)(children if isinstance(tree, Mapping) else children.values())  # type: ignore[call-arg]


def _parse_dynamic_sizes(tree: Any, spec: Any, path: str) -> Iterator[tuple[str, dict[int, Any]]]:
    """Yield each input's dynamic sizes from `spec`, which mirrors `tree` as `dynamic_shapes` does in torch.export."""
    if spec is None:
        return
    label = path or "the inputs"
    if not isinstance(spec, Mapping | list | tuple):
        raise TypeError(f"dynamic_shapes must contain a dict, a tuple or None for {label}, not {spec!r}")
    children, rank = tree if isinstance(tree, dict) else {}, tree.dim() if isinstance(tree, Tensor) else 0
    if not isinstance(spec, Mapping):
        if len(spec) > (rank or len(children)):
            raise MoECompileError(f"dynamic_shapes has too many entries for {label}")
        spec = dict(zip(children or range(rank), spec, strict=False))
    keys = [*children, *range(-rank, rank)]
    if unknown := [key for key in spec if key not in keys]:
        raise MoECompileError(f"dynamic_shapes names {unknown[0]!r}, which is not among {label}: {keys}")
    if rank:
        yield path, {dim % rank: size for dim, size in spec.items() if size is not None}
    for key, child in children.items():
        yield from _parse_dynamic_sizes(child, spec.get(key), f"{path}.{key}" if path else key)
