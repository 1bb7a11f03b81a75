"""The properties of a layer that depend only on its description, computed once for all calls."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from moe_compile.description import Activation, ExpertsSpec, ExpertWeight, Ref, Step
from moe_compile.kernels.gate_up_layout import find_gate_up_layout
from moe_compile.kernels.triton.activation_codegen import ActivationFunctions, lower_activation
from moe_compile.kernels.triton.heuristics import LayerShape


@dataclass(frozen=True)
class KernelSpec:
    experts: ExpertsSpec  # with gate and up swapped if necessary, so that they are in address order
    activation: ActivationFunctions
    up_weights: tuple[ExpertWeight, ...]  # interleaved gate and up are one matrix [2·I, H]
    merged_up_weights: tuple[ExpertWeight, ...]  # for the backward: adjacent gate and up are one matrix too
    stacked_params: tuple[int, ...]  # the indices in `params` of the stacked weights and biases
    needs_address_table: bool  # some weight or bias has one parameter per expert

    @property
    def is_interleaved(self) -> bool:
        return len(self.up_weights) < len(self.experts.ups)

    def create_shape(self, itemsize: int, precision: str, top_k: int, tma_addressable: bool) -> LayerShape:
        experts = self.experts
        return LayerShape(
            num_experts=experts.num_experts,
            input_size=experts.in_features,
            intermediate_size=experts.intermediate_size,
            output_size=experts.out_features,
            arity=len(experts.ups),
            itemsize=itemsize,
            precision=precision,
            has_long_activation=self.activation.is_long,
            top_k=top_k,
            k_major=(self.up_weights[0].strides[1] == 1, experts.down.weight.strides[1] == 1),
            tma_addressable=tma_addressable,
        )


@functools.lru_cache(maxsize=256)
def make_kernel_spec(experts: ExpertsSpec) -> KernelSpec:
    if len(experts.ups) == 2 and experts.ups[0].weight.offset > experts.ups[1].weight.offset:
        experts = dataclasses.replace(experts, ups=experts.ups[::-1], activation=_swap_inputs(experts.activation))
    layout, views = find_gate_up_layout(experts), experts.get_weights_by_param_index()
    return KernelSpec(
        experts,
        lower_activation(experts.activation),
        up_weights=layout.matrices if layout.is_interleaved else tuple(up.weight for up in experts.ups),
        merged_up_weights=layout.matrices,
        stacked_params=tuple(source for source, view in views.items() if view.is_stacked),
        needs_address_table=not all(view.is_stacked for view in views.values()),
    )


def _swap_inputs(activation: Activation) -> Activation:
    """Return `activation` with its two inputs swapped."""

    def swap_ref(arg: Any) -> Any:
        return Ref(1 - arg.index) if isinstance(arg, Ref) and arg.index < 2 else arg

    steps = activation.steps or (Step("clone.default", (Ref(1),)),)
    return Activation(2, tuple(step.map_arguments(swap_ref) for step in steps))
