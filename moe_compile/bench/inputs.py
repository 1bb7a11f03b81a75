"""Random layer weights, and random inputs with even or skewed routing."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_compile.bench.shapes import BenchmarkShape

_LOGIT_SKEWS = {"even": 0.0, "skewed": 0.5}  # standard deviation of the experts' mean logits; that of tokens is 1
_MIN_LOGIT_MARGIN = 0.04  # between the k-th and the next logit; exceeds bfloat16's rounding error
_MAX_RESAMPLES = 200


@dataclass(frozen=True)
class LayerWeights:
    shape: BenchmarkShape
    router: Tensor  # [E, H]
    gate_up: Tensor  # [E, 2·I, H], gate rows first
    down: Tensor  # [E, H, I]

    @classmethod
    def create_random(cls, shape: BenchmarkShape, dtype: torch.dtype, device: torch.device) -> LayerWeights:
        """Return weights with standard deviation 1/sqrt(fan_in). For speed, experts copy slices of one sample."""

        def create_stack(out_features: int, in_features: int) -> Tensor:
            pool = (torch.randn(out_features + shape.E, in_features, device=device) / math.sqrt(in_features)).to(dtype)
            return torch.stack([pool[expert : expert + out_features] for expert in range(shape.E)])

        router = (torch.randn(shape.E, shape.H, device=device) / math.sqrt(shape.H)).to(dtype)
        return cls(shape, router, create_stack(2 * shape.I, shape.H), create_stack(shape.H, shape.I))

    def clone(self) -> LayerWeights:
        return LayerWeights(self.shape, self.router.clone(), self.gate_up.clone(), self.down.clone())

    @functools.cached_property
    def transposed(self) -> LayerWeights:
        """A copy with the same shapes, whose expert matrices are stored [in, out]."""
        return LayerWeights(self.shape, self.router, *(stack.mT.contiguous().mT for stack in (self.gate_up, self.down)))

    def sample_input(self, token_count: int, routing: str = "even") -> Tensor:
        """Return x [1, T, H]. With `routing="skewed"`, each call favors different experts."""
        offset = _LOGIT_SKEWS[routing] * torch.randn(self.shape.E, device=self.router.device) @ self.router.float()
        return (torch.randn(1, token_count, self.shape.H, device=offset.device) + offset).to(self.router.dtype)

    def sample_inputs(self, token_count: int, routing: str) -> list[Tensor]:
        """Return several results of `sample_input` to cycle through: more for a small `token_count`."""
        return [self.sample_input(token_count, routing) for _ in range(min(max(4096 // token_count, 4), 32))]

    def sample_input_without_ties(self, token_count: int) -> Tensor:
        """Return x [1, T, H] without router near-ties, so that all correct layers select the same experts."""
        x, tied_indices = self.sample_input(token_count), torch.arange(token_count, device=self.router.device)
        for _ in range(_MAX_RESAMPLES):
            top_logits = self._compute_logits(x[0, tied_indices]).topk(self.shape.k + 1).values
            tied_indices = tied_indices[top_logits[:, -2] - top_logits[:, -1] < _MIN_LOGIT_MARGIN]
            if not len(tied_indices):
                break
            x[0, tied_indices] = self.sample_input(len(tied_indices))[0]
        return x

    def compute_loads(self, x: Tensor) -> Tensor:
        """Return the number of assignments per expert, [E]."""
        return self._compute_logits(x).topk(self.shape.k).indices.flatten().bincount(minlength=self.shape.E)

    def _compute_logits(self, x: Tensor) -> Tensor:
        return x.detach().float() @ self.router.float().T
