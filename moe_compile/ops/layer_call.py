"""One call of a layer in a rewritten graph: applies the capacity, then runs the fused operator or the reference."""

from __future__ import annotations

import functools
import json
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from moe_compile.description import ExpertsSpec, cast_parameters, decode_spec
from moe_compile.kernels import reference, registry
from moe_compile.kernels.slots import Capacity, SlotAssignment, assign_slots
from moe_compile.ops import expert_parallel, fused_experts
from moe_compile.padding import get_token_grid

CappedRouting = tuple[Tensor, Tensor, int | None]  # `topk_ids`, `topk_weights` and `max_expert_load` after the capacity


@dataclass(frozen=True)
class MoECall:
    """The fields are constants and tensors, which a graph node can have as arguments: see `passes.graph.lowering`."""

    x: Tensor  # [T, H]
    topk_ids: Tensor  # [T, k], before the capacity
    topk_weights: Tensor  # [T, k]
    params: list[Tensor]
    description: str
    max_expert_load: int | None  # a bound on every load even without `capacity`, from the layer's own capacity
    dtype: torch.dtype  # that the experts compute in
    batch: Tensor  # only its shape is read: [sequences, ..., H], [length, ..., H], or [T, H] for one sequence
    router_scores: Tensor | None  # with T·E elements: the input of the router's top-k
    padding: Tensor | None  # [T], True at pad tokens
    capacity_config: str | None  # the Capacity's fields, as JSON
    kernels: str
    group_key: str | None = None  # of the expert-parallel group; `params` then are this rank's shards
    documents: Tensor | None = None  # [T]: each token's document, if rows may be packed
    model_capacity: int | None = None  # the capacity in a graph layer's own code. Only `intercept_layers` sets it

    @property
    def experts(self) -> ExpertsSpec:
        return decode_spec(self.description)

    @property
    def capacity(self) -> Capacity | None:
        return None if self.capacity_config is None else _decode_capacity(self.capacity_config)

    @property
    def sequence_length(self) -> int:
        return self._get_sequence_length(self.capacity)

    def _get_sequence_length(self, capacity: Capacity | None) -> int:
        return get_token_grid(self.batch.shape[:-1], 1, capacity is None or capacity.batch_first)[1]

    def get_score_matrix(self) -> Tensor | None:
        """Return `router_scores` as [T, E]."""
        return None if self.router_scores is None else self.router_scores.reshape(-1, self.experts.num_experts)

    def compute_capacity(self) -> int | None:
        """Return the C to report: that of the options, or else the layer's own."""
        if self.capacity is None:
            return self.model_capacity or self.max_expert_load
        token_count, top_k = self.topk_ids.shape
        return self.capacity.compute_capacity(token_count, self.sequence_length, top_k, self.experts.num_experts)

    def assign_slots(self, capacity: Capacity) -> SlotAssignment:
        routing, length = (self.topk_ids, self.topk_weights), self._get_sequence_length(capacity)
        token_inputs = self.get_score_matrix(), self.padding, self.documents
        return assign_slots(*routing, self.experts.num_experts, capacity, length, *token_inputs)

    def apply_capacity(self) -> CappedRouting:
        if self.capacity is None:
            return self.topk_ids, self.topk_weights, self.max_expert_load
        assignment = self.assign_slots(self.capacity)
        # The slot count of packed documents depends on the data, and a dropless layout needs only T·k rows.
        max_load = assignment.max_expert_load if self.documents is None else None
        return assignment.topk_ids, assignment.topk_weights, max_load

    def run_fused(self, capped_routing: CappedRouting | None = None) -> Tensor:
        """`capped_routing` is the result of `apply_capacity`, if the caller has it."""
        topk_ids, topk_weights, max_load = capped_routing = capped_routing or self.apply_capacity()
        if self.group_key is not None:
            return self._run_parallel(capped_routing, self.group_key, self.kernels)
        inputs = self.x, topk_ids, topk_weights, self.params
        return fused_experts.layer(*inputs, self.description, max_load, self.kernels, self.dtype)

    def record_routing(self, capped_routing: CappedRouting) -> list[Tensor]:
        """Return the ids [T, k]. If the layer has slots, add the ids that it keeps, and its slots per expert.

        A pad token's ids are outside [0, E). The loads are counted only when the statistics are requested.
        """
        kept_ids, _, max_load = capped_routing
        topk_ids = (
            self.topk_ids.clone() if self.padding is None else self.topk_ids.masked_fill(self.padding[:, None], -1)
        )
        if self.capacity is not None and self.documents is not None:
            sizes = topk_ids.shape[1], self.experts.num_experts
            return [topk_ids, kept_ids, self.capacity.compute_document_capacities(self.documents, *sizes).sum()]
        if max_load is None:
            return [topk_ids]
        slot_count = topk_ids.new_full((), max_load, dtype=torch.int64)
        return [topk_ids, topk_ids.clone() if self.capacity is None else kept_ids, slot_count]

    def run_reference(self) -> Tensor:
        topk_ids, topk_weights, _ = capped_routing = self.apply_capacity()
        if self.group_key is not None:
            return self._run_parallel(capped_routing, self.group_key, registry.REFERENCE)
        params = cast_parameters(self.params, self.dtype)
        with torch.autocast(self.x.device.type, enabled=False):
            return reference.compute_layer(self.x.to(self.dtype), topk_ids, topk_weights, params, self.experts)

    def _run_parallel(self, capped_routing: CappedRouting, group_key: str, kernels: str) -> Tensor:
        topk_ids, topk_weights, max_load = capped_routing
        inputs = self.x.to(self.dtype), topk_ids, topk_weights, self.params
        return expert_parallel.run_layer(*inputs, self.experts, max_load, kernels, group_key)


def encode_capacity(capacity: Capacity | None) -> str | None:
    return None if capacity is None else json.dumps(asdict(capacity))


@functools.lru_cache(maxsize=256)
def _decode_capacity(capacity_config: str) -> Capacity:
    return Capacity(**json.loads(capacity_config))


def run_fused_layer(*fields: object) -> Tensor:
    """Run a layer from the `fields` of its call. Graphs for Inductor call this in place of the layer."""
    return MoECall(*fields).run_fused()  # type: ignore[arg-type]


def run_recorded_layer(*fields: object) -> tuple[Tensor, ...]:
    """Like `run_fused_layer`, but also return the results of `MoECall.record_routing`."""
    layer = MoECall(*fields)  # type: ignore[arg-type]
    capped_routing = layer.apply_capacity()
    return layer.run_fused(capped_routing), *layer.record_routing(capped_routing)
