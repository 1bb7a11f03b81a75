"""The kernel interface: the arguments that the operators pass to a target, and the functions that it implements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from moe_compile.description import ExpertsSpec, ExpertWeight


@dataclass(slots=True)
class KernelArgs:
    """The arguments of one call of a layer. Every tensor is contiguous, and T is at least 1."""

    x: Tensor  # [T, H]
    topk_ids: Tensor  # [T, k], int32 or int64, may repeat in a row. An id outside [0, E) and its weight are ignored
    topk_weights: Tensor  # [T, k], any float dtype
    params: Sequence[Tensor]  # in x's dtype
    experts: ExpertsSpec
    max_expert_load: int | None  # an upper bound on every expert's load, so E·C slots suffice. None is dropless

    def check_max_load(self, max_load: int) -> None:
        if self.max_expert_load is not None and max_load > self.max_expert_load:
            raise ValueError(f"an expert's load of {max_load} exceeds the capacity of {self.max_expert_load}")


@dataclass(frozen=True, slots=True)
class Gradients:
    """The uninitialized buffers that a backward fills completely. A gradient that is not required has none."""

    x: Tensor | None
    topk_weights: Tensor | None
    expert_weights: dict[ExpertWeight, Tensor]  # strided views [E, *weight.shape], stacked or per-expert

    def get_expert_strides(self) -> tuple[tuple[ExpertWeight, int], ...]:
        """Return each of `expert_weights` with the expert stride of its view, as a hashable key."""
        return tuple((weight, view.stride(0)) for weight, view in self.expert_weights.items())


def get_pre_activation_shape(experts: ExpertsSpec, assignment_count: int, capacity: int | None) -> tuple[int, int]:
    """Return [T·k or E·C, arity·I]: the up projections' results in each slot, in an order that the target chooses."""
    slot_count = assignment_count if capacity is None else experts.num_experts * capacity
    return slot_count, len(experts.ups) * experts.intermediate_size


class TargetModule(Protocol):
    """The functions of a module in the registry. `saved` has x's dtype and the shape of `Target.get_saved_shape`."""

    def find_unsupported_reason(self, device: torch.device, experts: ExpertsSpec | None) -> str | None:
        """Return why the kernels cannot run on `device`, or cannot run `experts` if that is not None, or else None."""

    def forward(self, args: KernelArgs, saved: Tensor | None) -> Tensor:
        """Return y [T, out_features], and fill `saved` unless it is None."""

    def backward(self, args: KernelArgs, saved: Tensor, grad_y: Tensor, gradients: Gradients) -> None:
        """Fill `gradients`, without modifying `saved`."""
