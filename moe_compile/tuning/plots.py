"""The plots of `RoutingStats.plot` and `TuningResult.plot`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from moe_compile.utils import plotting

if TYPE_CHECKING:
    from moe_compile.tuning.stats import RoutingStats
    from moe_compile.tuning.tuner import TuningResult

_BLUE, _ORANGE, _GREEN, _PINK, _GRAY = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#555555"
_MAX_COLUMNS = 4


def draw_loads(stats: RoutingStats, path: str | os.PathLike[str]) -> None:
    panels = plotting.create_panels(
        len(stats.layers), _MAX_COLUMNS, lambda columns, rows: (max(3.2 * columns, 7), 1.8 * rows + 1.4), sharey=True
    )
    for panel, layer in zip(panels, stats.layers, strict=True):
        experts = range(len(layer.load))
        load, kept = ([count / layer.calls for count in counts] for counts in (layer.load, layer.kept))
        panel.bar(experts, load, 0.9, color=_ORANGE, label="load before the cap")
        panel.bar(experts, kept, 0.55, color=_BLUE, label="after the cap")
        panel.axhline(sum(load) / len(load), color="black", linestyle=":", linewidth=1.2, label="mean load")
        if layer.capacity is not None:
            panel.axhline(layer.capacity, color="black", linewidth=1, label="capacity")
        metrics = f"imbalance {layer.imbalance:.2f}, {layer.drop_rate:.1%} dropped"
        panel.set_title(f"{layer.name or '(model)'}\n{metrics}", fontsize=9)
        panel.xaxis.get_major_locator().set_params(integer=True)
    panels[0].figure.supxlabel("expert", fontsize=10)
    panels[0].figure.supylabel("assignments per call", fontsize=10)
    _save_figure(panels[0], path)


def draw_curves(tuning: TuningResult, path: str | os.PathLike[str]) -> None:
    curves = {
        "drop_rate": ("assignments dropped, %", 100),
        "padding_rate": ("slots that are padding, %", 100),
        "latency": ("MoE layers, ms per batch", 1e3),
        **({} if tuning.metric_name is None else {"metric": (tuning.metric_name, 1)}),
    }
    panels = plotting.create_panels(len(curves), _MAX_COLUMNS, lambda columns, _: (3.4 * columns, 3.8))
    priorities = dict.fromkeys(trial.priority for trial in tuning.trials)
    for panel, (key, (title, scale)) in zip(panels, curves.items(), strict=True):
        panel.set_prop_cycle(color=[_BLUE, _ORANGE, _GREEN, _PINK], marker=["o", "s", "^", "v"])
        for priority in priorities:
            trials = [trial for trial in tuning.trials if trial.priority == priority]
            factors = [trial.capacity_factor for trial in trials]
            values = [scale * getattr(trial, key) for trial in trials]
            panel.plot(factors, values, markersize=4, label=f"{priority}{'' if trials[0].causal else ' (not causal)'}")
        panel.axhline(scale * getattr(tuning.dropless, key), color=_GRAY, linestyle=":", label="dropless")
        label = f"{tuning.capacity_factor:g}: drops at most {100 * tuning.max_drop_rate:g}%"
        panel.axvline(tuning.capacity_factor, color=_GRAY, linestyle="--", linewidth=1, label=label)
        panel.set(title=title, xlabel="capacity factor")
        if key != "metric":
            panel.set_ylim(0, 1.05 * panel.get_ylim()[1])
    _save_figure(panels[0], path)


def _save_figure(panel: Any, path: str | os.PathLike[str]) -> None:
    """Add the legend of `panel` to its figure, and save the figure to `path`."""
    handles, labels = panel.get_legend_handles_labels()
    panel.figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False, fontsize=9)
    plotting.save_figure(panel.figure, path)
