"""Generates the guard that the values which enter the verified statements are like those of the traces."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from moe_compile.ops import loop_runtime
from moe_compile.passes.loops.guards import PredicateWriter
from moe_compile.passes.loops.isolation import PRIMITIVE_TYPES


class InputSignature(PredicateWriter):
    """Requires each type, dtype, rank, value and ratio of two sizes that was the same in all traces."""

    def __init__(
        self,
        tokens: Sequence[Tensor],
        autocast: torch.dtype | None,
        checks_device: bool,
        output_shape: tuple[int, ...] | None,
        output_order: list[int],
    ) -> None:
        """`tokens` has the x of each trace. `output_shape` is that of y in the first, unless y is written in place.

        `output_order` lists the dimensions of y from the outermost in memory.
        """
        self._output_shape, self._output_order, self.parameters = output_shape, output_order, list[str]()
        super().__init__(Tensor=Tensor, autocast=loop_runtime.get_autocast_dtype, is_row_major=_is_row_major)
        self._sizes: dict[str, list[int]] = {"1": [1] * len(tokens)}  # an expression's value in each trace
        self.add_parameter(tokens)
        self.add_condition("v0.numel() > 0", f"autocast(v0.device.type) == {self.name_constant(autocast)}")
        if checks_device:
            self.add_condition(f"(v0.is_meta or v0.device == {self.name_constant(tokens[0].device)})")

    def add_parameter(self, values: Sequence[Any]) -> bool:
        """Add a parameter that had `values` in the traces. Return False, and add none, if it cannot be checked."""
        name, first = f"v{len(self.parameters)}", values[0]
        if all(isinstance(item, Tensor) and (item.dtype, item.dim()) == (first.dtype, first.dim()) for item in values):
            dtype = self.name_constant(first.dtype)
            self.add_condition(
                f"isinstance({name}, Tensor)", f"{name}.dtype == {dtype}", f"{name}.dim() == {first.dim()}"
            )
            for dim in range(first.dim()):
                self._add_size(f"{name}.shape[{dim}]", [item.shape[dim] for item in values])
            if sum(len({item.shape[dim] for item in values}) > 1 for dim in range(first.dim())) > 1:
                self._add_size(f"{name}.numel()", [item.numel() for item in values])
            if (
                first.shape == self._output_shape
                and first.is_floating_point()
                and _is_row_major(first, self._output_order)
            ):
                # The loop's y may inherit its strides, unlike the operator's.
                self.add_condition(f"is_row_major({name}, {self._output_order})")
        elif isinstance(first, torch.device):
            self.add_condition(f"isinstance({name}, {self.name_constant(torch.device)})")
        elif _is_constant(first) and all(type(item) is type(first) and item == first for item in values):
            constant = self.name_constant(first)
            if first is None or isinstance(first, bool):
                self.add_condition(f"{name} is {first}")
            else:
                self.add_condition(f"type({name}) is type({constant})", f"{name} == {constant}")
        else:
            return False
        self.parameters.append(name)
        return True

    def _add_size(self, expression: str, sizes: list[int]) -> None:
        for other, other_sizes in self._sizes.items():
            if 0 not in other_sizes and len(ratios := set(map(Fraction, sizes, other_sizes))) == 1:
                ratio = ratios.pop()
                self.add_condition(f"{expression} * {ratio.denominator} == {other} * {ratio.numerator}")
                return
        self._sizes[expression] = sizes


def _is_constant(value: object) -> bool:
    return isinstance(value, PRIMITIVE_TYPES) or (type(value) in (tuple, dict) and not value)


def _is_row_major(tensor: Tensor, order: list[int]) -> bool:
    """Return True if the strides of `tensor` do not increase along the dimensions `order`."""
    if order == sorted(order) and tensor.is_contiguous():
        return True
    strides = [tensor.stride(dim) for dim in order if tensor.shape[dim] != 1]
    return all(strides[index - 1] >= strides[index] for index in range(1, len(strides)))
