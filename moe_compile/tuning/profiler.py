"""Runs a model on batches under any capacity, with one trace for all capacities, and records each layer call."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.kernels.slots import Capacity, count_loads
from moe_compile.ops.layer_call import MoECall, encode_capacity
from moe_compile.options import Options
from moe_compile.runtime.dry_run import create_protected_replica
from moe_compile.runtime.interpreter import intercept_layers
from moe_compile.runtime.routing_records import RoutingRecord
from moe_compile.utils.devices import read_clock
from moe_compile.utils.model_copy import copy_inputs, preserve_rng_state


class BatchInputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class LayerCallStats:
    """The loads and latency of one call of one layer."""

    name: str
    call_index: int  # the number of earlier calls with this name in the same batch
    top_k: int
    load: list[int]  # per expert, before the capacity and without padding
    kept_load: list[int]  # per expert, after the capacity
    slots_per_expert: int | None
    has_own_capacity: bool
    is_decoding: bool
    seconds: float  # to assign the slots and run the experts


def count_records(records: Iterable[RoutingRecord]) -> list[LayerCallStats]:
    """Return the loads of the layer calls of one call of a model."""
    counted: list[LayerCallStats] = []
    for record in records:
        counted.append(_count_record(record, counted))
    return counted


def _count_record(
    record: RoutingRecord, earlier: Sequence[LayerCallStats], is_decoding: bool = False, seconds: float = 0.0
) -> LayerCallStats:
    kept_ids = record.topk_ids if record.kept_ids is None else record.kept_ids
    load, kept_load = (count_loads(ids, record.num_experts).tolist() for ids in (record.topk_ids, kept_ids))
    call_index, top_k = sum(item.name == record.name for item in earlier), record.topk_ids.shape[1]
    slot_count = None if record.slot_count is None else int(record.slot_count)
    return LayerCallStats(
        record.name, call_index, top_k, load, kept_load, slot_count, record.has_own_capacity, is_decoding, seconds
    )


def read_batches(batches: Iterable[Any]) -> Iterator[BatchInputs]:
    """Yield the `args` and `kwargs` of each batch."""
    if isinstance(batches, Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(f"batches must be an iterable of batches, not {type(batches).__name__}: wrap it in a list")
    is_empty = True
    for batch in batches:
        is_empty = False
        if isinstance(batch, BatchInputs):
            yield batch
        elif isinstance(batch, Tensor):
            yield BatchInputs((batch,), {})
        elif isinstance(batch, tuple | list):  # a DataLoader turns tuples into lists
            yield BatchInputs(tuple(batch), {})
        elif isinstance(batch, Mapping):
            yield BatchInputs((), dict(batch))
        else:
            raise TypeError(f"a batch must be a tensor, an args tuple or a kwargs dict, not {type(batch).__name__}")
    if is_empty:
        raise ValueError("batches is empty")


class RoutingProfiler(AbstractContextManager["RoutingProfiler"]):
    """Runs a replica, so the model's buffers and attributes are unchanged. Use it as a context manager.

    Under FSDP2 each call needs all ranks, whose numbers of batches and of search steps may differ. So on exit a rank
    repeats a batch for as long as another rank makes calls.
    """

    def __init__(self, model: nn.Module, options: Options) -> None:
        self._model = create_protected_replica(model)
        options = dataclasses.replace(options, collect_routing_stats=True)
        self._run = intercept_layers(self._model, options, self._profile_layer)
        self._capacity: Capacity | None = None
        self._records: list[LayerCallStats] = []
        units = torch_compat.get_fsdp_unit_replicas(self._model)
        self._shard_groups = {group: device for unit in units for group, device in unit.get_shard_groups().items()}
        self._last_inputs: BatchInputs | None = None

    def call_model(self, capacity: Capacity | None, /, *args: Any, **kwargs: Any) -> Any:
        """Return the model's output under `capacity`."""
        self._is_any_rank_active(True)
        return self._run_model(capacity, args, kwargs)

    def _is_any_rank_active(self, is_active: bool) -> bool:
        for group, device in self._shard_groups.items():
            flag = torch.tensor(int(is_active), device=device)
            dist.all_reduce(flag, dist.ReduceOp.MAX, group)
            is_active = bool(flag)
        return is_active

    def _run_model(self, capacity: Capacity | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._capacity, self._records = capacity, []
        with torch.no_grad():
            return self._run(*args, **kwargs)

    def profile_batches(self, capacity: Capacity | None, batches: Iterable[BatchInputs]) -> list[LayerCallStats]:
        records = []
        with preserve_rng_state():
            for inputs in batches:
                self._last_inputs, (args, kwargs) = inputs, copy_inputs(*inputs)
                self.call_model(capacity, *args, **kwargs)
                records += self._records
        if not any(any(record.load) for record in records):
            cause = "the batches contain only padding" if records else "`moe_compile.explain` lists the fused layers"
            raise MoECompileError(f"no token reached an MoE layer of {type(self._model).__name__}: {cause}")
        return records

    def _profile_layer(self, name: str, layer: MoECall) -> Tensor:
        is_decoding = layer.capacity is not None and layer.capacity.is_decoding_step(layer.sequence_length)
        layer = dataclasses.replace(layer, capacity_config=encode_capacity(self._capacity))
        start = read_clock(layer.x.device)
        y = layer.run_fused(capped := layer.apply_capacity())
        seconds = read_clock(layer.x.device) - start
        settings = name, layer.experts.num_experts, layer.max_expert_load is not None
        record = RoutingRecord(*settings, *layer.record_routing(capped))
        self._records.append(_count_record(record, self._records, is_decoding, seconds))
        return y

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._run, preserve_rng_state():
            while error_type is None and self._last_inputs is not None and self._is_any_rank_active(False):
                self._run_model(self._capacity, *copy_inputs(*self._last_inputs))
