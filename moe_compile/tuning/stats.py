"""`routing_stats`: the expert loads of a model on the user's data, before and after a capacity."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from moe_compile.errors import MoECompileError
from moe_compile.options import parse_options
from moe_compile.report import format_table
from moe_compile.runtime import routing_records
from moe_compile.tuning import plots
from moe_compile.tuning.profiler import LayerCallStats, RoutingProfiler, count_records, read_batches
from moe_compile.utils.modules import check_and_unwrap_module

HIGH_DROP_RATE = 0.1
OWN_CAPACITY_NOTE = "The model applies a capacity of its own first. Loads and drop rates exclude its drops."
BALANCE_ADVICE = (
    f"{HIGH_DROP_RATE:.0%} is dropped, so the router is unbalanced on this data: "
    "if you train the model, raise the coefficient of its balance loss."
)


@dataclass(frozen=True)
class LayerStats:
    """One layer's statistics, summed over its calls. Loads exclude padding tokens."""

    name: str
    top_k: int
    calls: int
    load: tuple[int, ...]  # per expert, before the capacity
    kept: tuple[int, ...]  # per expert, after the capacity
    slots: int | None  # per expert; None if dropless
    peak_imbalance: float  # the maximum imbalance of one call
    own_capacity: bool  # the layer's code applies a capacity itself, before `load` is counted

    @property
    def imbalance(self) -> float:
        """The maximum load divided by the mean load."""
        return _compute_imbalance(self.load)

    @property
    def drop_rate(self) -> float:
        return _compute_drop_rate([self])

    @property
    def padding_rate(self) -> float:
        """The fraction of slots that are empty."""
        return _compute_padding_rate([self])

    @property
    def capacity(self) -> float | None:
        """The number of slots per expert, averaged over calls."""
        return None if self.slots is None else self.slots / self.calls


@dataclass(frozen=True, repr=False)
class RoutingStats:
    layers: tuple[LayerStats, ...]

    @classmethod
    def from_records(cls, records: Iterable[LayerCallStats]) -> RoutingStats:
        by_layer: dict[tuple[str, int, int], list[LayerCallStats]] = {}
        for record in records:
            by_layer.setdefault((record.name, record.call_index, len(record.load)), []).append(record)
        return cls(tuple(map(_sum_records, by_layer.values())))

    @property
    def drop_rate(self) -> float:
        """The fraction of assignments that are dropped, over all layers and batches."""
        return _compute_drop_rate(self.layers)

    @property
    def padding_rate(self) -> float:
        return _compute_padding_rate(self.layers)

    @property
    def own_capacity(self) -> bool:
        return any(layer.own_capacity for layer in self.layers)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Plot each layer's loads before and after the capacity, with the mean load and the capacity as lines."""
        plots.draw_loads(self, path)

    def to_dict(self) -> dict[str, Any]:
        derived = ("imbalance", "drop_rate", "padding_rate", "capacity")
        layers = [dataclasses.asdict(layer) | {key: getattr(layer, key) for key in derived} for layer in self.layers]
        return {"drop_rate": self.drop_rate, "padding_rate": self.padding_rate, "layers": layers}

    def __str__(self) -> str:
        notes = [
            f"In all, {format_percent(self.drop_rate)} of the assignments are dropped and "
            f"{format_percent(self.padding_rate)} of the slots are padding. "
            "Capacities and loads are those of an average call."
        ]
        if self.own_capacity:
            notes.append(OWN_CAPACITY_NOTE)
        if self.drop_rate > HIGH_DROP_RATE:
            notes.append(f"More than {BALANCE_ADVICE}")
        return "\n".join([format_table(list(map(_format_row, self.layers))), "", *notes])

    __repr__ = __str__


def routing_stats(model: nn.Module, batches: Iterable[Any], options: Mapping[str, Any] | None = None) -> RoutingStats:
    """Run `model` on `batches` under the backend's `options`, in its current mode, and count each expert's load.

    A batch is a tensor, an `args` tuple or a `kwargs` dict. The model is not modified.
    """
    settings = parse_options(options)
    with RoutingProfiler(model, settings) as profiler:
        records = profiler.profile_batches(settings.get_capacity(model.training), read_batches(batches))
    return RoutingStats.from_records(records)


def get_last_routing_stats(model: Any) -> RoutingStats:
    """Return the statistics of the latest call of a model that was compiled with `collect_routing_stats`.

    The compiled call does not synchronize with the host. This function does.
    """
    is_function = not isinstance(model, nn.Module) and hasattr(model, "get_moe_wrapper")
    wrapper = model.get_moe_wrapper() if is_function else None
    owner = check_and_unwrap_module(model) if wrapper is None else wrapper if wrapper.model is None else wrapper.model
    records = routing_records.find_records(owner)
    if records is None:
        raise MoECompileError(
            f"no call of {type(model).__name__} has recorded its routing: compile it with "
            'options={"collect_routing_stats": True}, and call it'
        )
    return RoutingStats.from_records(count_records(records))


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage, with enough digits to compare it with a small `max_drop_rate`."""
    return f"{100 * fraction:.3g}%" if fraction >= 1e-5 or not fraction else "<0.001%"


def _format_row(layer: LayerStats) -> dict[str, object]:
    return {
        "layer": layer.name or "(model)",
        "experts": len(layer.load),
        "capacity": "dropless" if layer.capacity is None else f"{layer.capacity:.0f}",
        "load": f"{min(layer.load) / layer.calls:.0f} to {max(layer.load) / layer.calls:.0f}",
        "after the cap": f"{min(layer.kept) / layer.calls:.0f} to {max(layer.kept) / layer.calls:.0f}",
        "imbalance": f"{layer.imbalance:.2f}",
        "worst call": f"{layer.peak_imbalance:.2f}",
        "dropped": format_percent(layer.drop_rate),
        "padding": format_percent(layer.padding_rate),
    }


def _sum_records(records: Sequence[LayerCallStats]) -> LayerStats:
    first = records[0]
    slot_counts = [record.slots_per_expert for record in records if record.slots_per_expert is not None]
    return LayerStats(
        first.name + (f" #{first.call_index + 1}" if first.call_index else ""),
        first.top_k,
        len(records),
        tuple(map(sum, zip(*(record.load for record in records), strict=True))),
        tuple(map(sum, zip(*(record.kept_load for record in records), strict=True))),
        sum(slot_counts) if len(slot_counts) == len(records) else None,
        max(_compute_imbalance(record.load) for record in records),
        any(record.has_own_capacity for record in records),
    )


def _compute_imbalance(load: Sequence[int]) -> float:
    return max(load) * len(load) / max(sum(load), 1)


def _compute_drop_rate(layers: Sequence[LayerStats]) -> float:
    assignment_count = sum(sum(layer.load) for layer in layers)
    return (assignment_count - sum(sum(layer.kept) for layer in layers)) / max(assignment_count, 1)


def _compute_padding_rate(layers: Sequence[LayerStats]) -> float:
    slot_count = sum(sum(layer.kept) if layer.slots is None else layer.slots * len(layer.kept) for layer in layers)
    return (slot_count - sum(sum(layer.kept) for layer in layers)) / max(slot_count, 1)
