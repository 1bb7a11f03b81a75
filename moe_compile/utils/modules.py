"""Shared utilities for `nn.Module` trees and module paths."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from moe_compile import torch_compat


def is_sharded(model: nn.Module) -> bool:
    """Return whether `parallelize` has replaced the class of any submodule with a sharded subclass."""
    return any(hasattr(type(module), "unsharded_class") for module in model.modules())


def find_common_module_path(parameter_paths: Iterable[str]) -> str:
    """Return the path of the lowest common ancestor module of `parameter_paths`."""
    levels = zip(*(path.split(".")[:-1] for path in parameter_paths), strict=False)
    return ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


def get_rank(tensor: Tensor) -> int:
    """Return `tensor.dim()`, or 0 for the uninitialized tensor of a lazy module."""
    return 0 if nn.parameter.is_lazy(tensor) else tensor.dim()


def contains_path(outer_path: str, inner_path: str) -> bool:
    return not outer_path or f"{inner_path}.".startswith(f"{outer_path}.")


def has_path_overlap(path: str, other_path: str) -> bool:
    """Return whether either module path contains the other."""
    return contains_path(path, other_path) or contains_path(other_path, path)


def get_module_paths(model: nn.Module) -> dict[nn.Module, str]:
    """Return the path of each submodule, without the wrappers of `torch.compile`."""
    return {module: f"{path}.".replace("_orig_mod.", "")[:-1] for path, module in model.named_modules()}


def check_and_unwrap_module(model: Any) -> nn.Module:
    """Return `model` without the wrapper of `torch.compile`. Raise TypeError if it is not a module."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return torch_compat.unwrap_module(model)
