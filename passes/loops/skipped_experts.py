"""Determines whether a loop leaves the parameters of an unused expert out of its output's autograd graph.

The recorded graph omits the work on an unused expert's zero rows, which gives that expert a gradient.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor

from moe_compile import torch_compat
from moe_compile.description import ExpertsSpec
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.loops.fake_module import iterate_tensors


class WeightDependencies:
    """Tracks, for the memory of each floating-point tensor in a run, the weights that it was computed from."""

    def __init__(self, get_weight_path: Callable[[Tensor], str | None]) -> None:
        self._get_weight_path = get_weight_path
        self._paths: dict[Hashable, set[str]] = {}
        self._results: list[Tensor] = []  # alive, so that no storage key is reused

    def record_call(self, operands: Any, result: Any) -> Any:
        """Record that `result` depends on `operands`, and return it. It may share an operand's memory."""
        paths = set().union(*map(self.get_paths, filter(Tensor.is_floating_point, iterate_tensors(operands))))
        for tensor in filter(Tensor.is_floating_point, iterate_tensors([result])) if paths else ():
            self._paths[torch_compat.get_storage_key(tensor)] = paths
            self._results.append(tensor)
        return result

    def get_paths(self, tensor: Tensor) -> set[str]:
        path = self._get_weight_path(tensor)
        return {path} if path else self._paths.get(torch_compat.get_storage_key(tensor), set())


def record_unused_experts(
    experts: ExpertsSpec, paths: Sequence[str], runs: Iterable[tuple[set[str], set[str]]], grad: bool
) -> ExpertsSpec:
    """Return `experts` with `skips_unused` set if the output depends on no weight of an expert without tokens.

    `paths` names the operator's `params`. Each of `runs` has the paths of the weights that were applied to tokens, and
    those that the output depends on. With `grad`, raises DeclineError unless all runs treat all unused weights alike.
    """
    weights = [weight for weight in experts.get_weights() if weight.expert_stride is None]
    if not any(len(weight.shape) == 2 for weight in weights):
        return dataclasses.replace(experts, skips_unused=False)
    expert_paths = [{paths[weight.param_index + expert] for weight in weights} for expert in range(experts.num_experts)]
    is_skipped = {
        path not in dependencies
        for applied, dependencies in runs
        for weight_paths in expert_paths
        if applied and applied.isdisjoint(weight_paths)
        for path in weight_paths
    }
    if grad and len(is_skipped) > 1:
        raise DeclineError(
            "an expert without tokens gets a gradient of None in some calls or parameters, and of zero in others"
        )
    return dataclasses.replace(experts, skips_unused=True in is_skipped)
