"""`tune_capacity`: sweeps capacity factors and priorities, and finds the smallest factor that meets a drop rate."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from moe_compile.errors import MoECompileError, OptionError, check_argument
from moe_compile.kernels.slots import CAUSAL_PRIORITIES, PRIORITIES, Capacity
from moe_compile.options import parse_options
from moe_compile.report import format_table
from moe_compile.tuning import plots
from moe_compile.tuning.profiler import LayerCallStats, RoutingProfiler, read_batches
from moe_compile.tuning.stats import BALANCE_ADVICE, HIGH_DROP_RATE, OWN_CAPACITY_NOTE, RoutingStats, format_percent
from moe_compile.utils.model_copy import preserve_rng_state

DEFAULT_FACTORS = (1.0, 1.25, 1.5, 2.0, 3.0)
_MIN_BRACKET_RATIO = 1.019  # ends the bisection. Factors have three digits, so neighbors differ by at most 1%
_MIN_FACTOR = 0.01
_SWEPT_OPTIONS = ("capacity_factor", "eval_capacity_factor", "expert_capacity")

Metric = Callable[[Callable[..., Any]], float]


@dataclass(frozen=True)
class CapacityTrial:
    """The measurements under one capacity, or dropless if `capacity_factor` is None."""

    capacity_factor: float | None
    priority: str | None
    latency: float  # seconds per batch in the MoE layers: assigning slots and running the experts
    metric: float | None
    stats: RoutingStats = dataclasses.field(repr=False)

    @property
    def drop_rate(self) -> float:
        return self.stats.drop_rate

    @property
    def padding_rate(self) -> float:
        return self.stats.padding_rate

    @property
    def causal(self) -> bool:
        return self.priority is None or self.priority in CAUSAL_PRIORITIES

    def to_dict(self) -> dict[str, Any]:
        keys = ("capacity_factor", "priority", "causal", "drop_rate", "padding_rate", "latency", "metric")
        return {key: getattr(self, key) for key in keys}


@dataclass(frozen=True, repr=False)
class TuningResult:
    capacity_factor: float  # the smallest that meets `max_drop_rate`, to within 2%
    priority: str  # the priority of the search
    max_drop_rate: float
    metric_name: str | None
    dropless: CapacityTrial
    trials: tuple[CapacityTrial, ...]  # the sweep and the chosen factor, by priority and then by factor

    def trial(self, capacity_factor: float, priority: str | None = None) -> CapacityTrial:
        """Return the entry of `trials` with these settings. `priority` defaults to that of the search."""
        by_setting = {(trial.capacity_factor, trial.priority): trial for trial in self.trials}
        return by_setting[capacity_factor, priority or self.priority]

    @property
    def advice(self) -> str | None:
        """Advice on the balance loss, if a factor of at least 1 drops more than `HIGH_DROP_RATE`."""
        searched = (trial for trial in self.trials if trial.priority == self.priority)
        factors = [trial.capacity_factor or 0 for trial in searched if trial.drop_rate > HIGH_DROP_RATE]
        return f"At factor {max(factors):g}, more than {BALANCE_ADVICE}" if max(factors, default=0) >= 1 else None

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Plot drop rate, padding rate, latency and the metric against the factor, with one curve per priority."""
        plots.draw_curves(self, path)

    def to_dict(self) -> dict[str, Any]:
        keys = ("capacity_factor", "priority", "max_drop_rate", "metric_name", "advice")
        trials = [trial.to_dict() for trial in (self.dropless, *self.trials)]
        own_capacity = self.dropless.stats.own_capacity
        return {**{key: getattr(self, key) for key in keys}, "own_capacity": own_capacity, "trials": trials}

    def __str__(self) -> str:
        rows = [
            {
                "factor": "dropless" if trial.capacity_factor is None else f"{trial.capacity_factor:g}",
                "priority": trial.priority or "",
                "dropped": format_percent(trial.drop_rate),
                "padding": format_percent(trial.padding_rate),
                "MoE ms per batch": f"{1e3 * trial.latency:.{0 if trial.latency >= 0.1 else 2}f}",
                **({self.metric_name: _format_metric(trial)} if self.metric_name else {}),
            }
            for trial in (self.dropless, *self.trials)
        ]
        notes = [
            f"The smallest factor that drops at most {format_percent(self.max_drop_rate)} under priority "
            f'"{self.priority}" is {self.capacity_factor:g}.'
        ]
        if self.dropless.stats.own_capacity:
            notes.append(OWN_CAPACITY_NOTE)
        if self.metric_name and not all(trial.causal for trial in self.trials):
            notes.append("Not causal: a later token can take an earlier one's slot, so the metric may be optimistic.")
        return "\n".join([format_table(rows), "", *notes, *filter(None, [self.advice])])

    __repr__ = __str__


def _format_metric(trial: CapacityTrial) -> str:
    return f"{trial.metric:.4g}{'' if trial.causal else ' (not causal)'}"


def tune_capacity(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    max_drop_rate: float = 0.001,
    metric: Metric | None = None,
    factors: Sequence[float] = DEFAULT_FACTORS,
    priorities: Sequence[str] = PRIORITIES,
    options: Mapping[str, Any] | None = None,
    repeats: int = 2,
    progress: Callable[[str], None] | None = None,
) -> TuningResult:
    """Sweep `factors` and `priorities` on `batches`, and find the smallest factor that meets `max_drop_rate`.

    `metric(run)` returns a number; `run` is called like the model, under the trial's capacity. `options` are the
    backend's other options; the search uses their `priority`, or else `priorities[0]`. Each layer's latency is the
    minimum of `repeats` runs. `progress` is called with a description at the start of each step. The model runs in its
    current mode, and is not modified.
    """
    is_number = isinstance(max_drop_rate, int | float) and not isinstance(max_drop_rate, bool)
    check_argument("max_drop_rate", max_drop_rate, is_number and 0 <= max_drop_rate < 1, "at least 0 and below 1")
    check_argument("repeats", repeats, isinstance(repeats, int) and repeats >= 1, "an integer of at least 1")
    check_argument("metric", metric, metric is None or callable(metric), "a function from the model to a number")
    sweep = create_sweep(factors, priorities, options)
    template, inputs = sweep[0], list(read_batches(batches))

    def create_capacity(factor: float) -> Capacity:
        return dataclasses.replace(template, capacity_factor=factor)

    settings = dataclasses.replace(parse_options(options), train_capacity=template, eval_capacity=template)
    with RoutingProfiler(model, settings) as profiler:

        def report_progress(step: str, capacity: Capacity | None) -> None:
            setting = f"factor {capacity.capacity_factor:g}, {capacity.priority}" if capacity else "dropless"
            if progress is not None:
                progress(f"{step} {setting}")

        @functools.cache
        def profile_once(capacity: Capacity | None) -> list[LayerCallStats]:
            report_progress("routing", capacity)
            return profiler.profile_batches(capacity, inputs)

        @functools.cache
        def run_trial(capacity: Capacity | None) -> CapacityTrial:
            runs = [profile_once(capacity)]
            report_progress("measuring", capacity)
            runs += [profiler.profile_batches(capacity, inputs) for _ in range(repeats - 1)]
            seconds = sum(min(record.seconds for record in records) for records in zip(*runs, strict=False))
            with preserve_rng_state():
                score = None if metric is None else float(metric(functools.partial(profiler.call_model, capacity)))
            factor, priority = (None, None) if capacity is None else (capacity.capacity_factor, capacity.priority)
            return CapacityTrial(factor, priority, seconds / len(inputs), score, RoutingStats.from_records(runs[0]))

        def meets_limit(factor: float) -> bool:
            return RoutingStats.from_records(profile_once(create_capacity(factor))).drop_rate <= max_drop_rate

        report_progress("warming up", None)
        if all(record.is_decoding for record in profiler.profile_batches(None, inputs)):
            raise MoECompileError("every batch has one token per sequence, and a factor does not cap a decoding step")
        dropless = run_trial(None)
        for capacity in sweep:
            run_trial(capacity)
        swept = [capacity.capacity_factor or 0 for capacity in sweep if capacity.priority == template.priority]
        min_factor = _find_min_factor(meets_limit, swept, max(len(layer.load) for layer in dropless.stats.layers))
        capacities = sorted(
            {*sweep, create_capacity(min_factor)}, key=lambda key: (PRIORITIES.index(key.priority), key.capacity_factor)
        )
        trials = tuple(map(run_trial, capacities))

    name = getattr(metric, "__name__", "")
    metric_name = None if metric is None else name if name.isidentifier() else "metric"
    return TuningResult(min_factor, template.priority, max_drop_rate, metric_name, dropless, trials)


def create_sweep(
    factors: Sequence[float], priorities: Sequence[str], options: Mapping[str, Any] | None
) -> list[Capacity]:
    """Validate the arguments and return the capacities to sweep. Those with the search's priority come first."""
    parse_options(options)
    base_options = {key: value for key, value in (options or {}).items() if value is not None}
    if conflicts := [key for key in _SWEPT_OPTIONS if key in base_options]:
        raise OptionError(f"options must not set {conflicts[0]}: the tuner sweeps the capacity, see `factors`")
    for name, values in (("factors", factors), ("priorities", priorities)):
        is_list = isinstance(values, Collection) and not isinstance(values, str) and None not in list(values)
        check_argument(name, values, is_list and len(values) > 0, "a list of at least one value")
    names = [base_options["priority"], *priorities] if "priority" in base_options else priorities
    settings = [{"capacity_factor": factor, "priority": name} for name, factor in itertools.product(names, factors)]
    capacities = (parse_options(base_options | setting).train_capacity for setting in settings)
    return list(dict.fromkeys(filter(None, capacities)))


def _find_min_factor(meets_limit: Callable[[float], bool], swept: Sequence[float], max_factor: float) -> float:
    """Bracket the smallest factor that satisfies `meets_limit`, starting from the `swept` factors, and bisect.

    Each step runs the model: a drop changes the routing of later layers, so dropless loads would not predict it. From
    `max_factor` on, C = T.
    """
    high = min(filter(meets_limit, swept), default=max(swept, default=1.0))
    low = max((factor for factor in swept if factor < high), default=None)
    while not meets_limit(high):
        if high >= max_factor:
            raise MoECompileError(
                "no factor meets max_drop_rate: tokens select the same expert twice, and C is at most T"
            )
        low, high = high, _round_factor(2 * high)
    while low is None and high > _MIN_FACTOR:
        half = max(_round_factor(high / 2), _MIN_FACTOR)
        low, high = (None, half) if meets_limit(half) else (half, high)
    while low is not None and high > low * _MIN_BRACKET_RATIO:
        middle = _round_factor(math.sqrt(low * high))
        low, high = (low, middle) if meets_limit(middle) else (middle, high)
    return high


def _round_factor(factor: float) -> float:
    return float(f"{factor:.3g}")
