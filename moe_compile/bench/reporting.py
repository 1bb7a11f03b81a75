"""Formats benchmark results as Markdown tables, and as a chart with one panel per table."""

from __future__ import annotations

import itertools
import math
import statistics
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_compile.bench.results import BenchmarkResult, LayerResult, ModelResult, group_by_table
from moe_compile.errors import MoECompileError
from moe_compile.report import format_table
from moe_compile.utils import plotting


def format_tables(results: list[BenchmarkResult]) -> str:
    paragraphs: list[str] = []
    for (title, machine), group in group_by_table(results).items():
        format_group = _format_layer_table if isinstance(group[0], LayerResult) else _format_model_table
        paragraphs += [f"**{title}**", machine, *format_group(group)]
    return "\n\n".join(paragraphs)


def format_metric(value: float | None, scale: float = 1, unit: str = "") -> str:
    """Format `value * scale` with three significant digits and no exponent. Return "" for None."""
    if value is None:
        return ""
    value *= scale
    return f"{value:,.{max(2 - math.floor(math.log10(value or 100)), 0)}f}{unit}"


def _divide_or_none(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _format_ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}×"


def _format_layer_table(results: list[LayerResult]) -> Iterator[str]:
    ours, baselines = results[0].ours, list(dict.fromkeys(name for result in results for name in result.rivals))
    names = list(dict.fromkeys([ours, *baselines, *(name for result in results for name in result.seconds)]))
    baseline_label = baselines[0] if len(baselines) == 1 else "best peer"
    speedups = {baseline_label: [r.speedup for r in results]} | {
        name: [_divide_or_none(r.seconds.get(name), r.seconds.get(ours)) for r in results]
        for name in names
        if name != ours and name not in baselines
    }
    rows = [
        {
            "layer": r.layer,
            "dtype": r.dtype,
            "T": f"{r.tokens:,}",
            "routing": r.routing,
            **{name: format_metric(r.seconds.get(name), 1e3, " g" * (name in r.graphed)) for name in names},
            **{f"vs {name}": _format_ratio(column[index]) for name, column in speedups.items()},
            "floor": format_metric(r.floor, 1e3, " b" * r.floor_beaten),
            "of floor": f"{r.floor / r.seconds[ours]:.0%}" if r.floor and ours in r.seconds else "",
            "TFLOP/s": format_metric(_divide_or_none(r.flops, r.seconds.get(ours)), 1e-12),
            "saved / least": _format_ratio(_divide_or_none(r.saved_bytes, r.least_saved_bytes)),
        }
        for index, r in enumerate(results)
    ]
    yield format_table(rows)

    notes = ["Times are medians in ms" + ("; g marks a CUDA graph." if any(r.graphed for r in results) else ".")]
    for name, column in speedups.items():
        if ratios := list(filter(None, column)):
            mean, worst = _format_ratio(statistics.geometric_mean(ratios)), _format_ratio(min(ratios))
            notes.append(f"Against {name}: geometric mean {mean}, worst case {worst}.")
    notes += [*_format_roofline_notes([r for r in results if r.floor]), *_format_skip_notes(results)]
    yield "\n".join(f"- {note}" for note in notes)


def _format_roofline_notes(results: list[LayerResult]) -> Iterator[str]:
    def format_range(rates: list[float | None], scale: float) -> str:
        ordered = sorted(filter(None, rates))
        return " to ".join(dict.fromkeys(format_metric(rate, scale) for rate in ordered[:1] + ordered[-1:]))

    if results:
        matmul_rates = ", ".join(
            f"{format_range([r.matmul_rate for r in results if r.dtype == dtype], 1e-12)} TFLOP/s in {dtype}"
            for dtype in dict.fromkeys(r.dtype for r in results)
        )
        bandwidth = format_range([r.bandwidth for r in results], 1e-9)
        yield f"The floor is the roofline for {bandwidth} GB/s and {matmul_rates}."
    if any(r.floor_beaten for r in results):
        yield "b marks a case where a contender exceeded those rates. Its time is shown; the floor may be lower."


def _format_skip_notes(results: list[LayerResult]) -> Iterator[str]:
    cases: dict[tuple[str, str, str], dict[str, None]] = {}
    for result in results:
        for name, reason in result.skipped.items():
            cases.setdefault((name, f"{result.layer} in {result.dtype}", reason), {})[f"{result.tokens:,}"] = None
    for (name, layer, reason), token_counts in cases.items():
        yield f"Not timed: {name} on {layer} at T = {' / '.join(token_counts)}: {reason}."


def _format_model_table(results: list[ModelResult]) -> Iterator[str]:
    ours = next((result for result in results if result.contender == "ours"), ModelResult("", "", ""))
    forward_label = "prompt" if any(result.tokens_per_second for result in results) else "forward"
    rows = [
        {
            "contender": r.contender,
            "tokens/s": format_metric(r.tokens_per_second),
            "ours, generating": _format_ratio(_divide_or_none(ours.tokens_per_second, r.tokens_per_second)),
            f"{forward_label}, ms": format_metric(r.forward, 1e3),
            f"ours, {forward_label}": _format_ratio(_divide_or_none(r.forward, ours.forward)),
            "export, s": format_metric(r.export),
            "load, s": format_metric(r.load),
            "first call, s": format_metric(r.first_call),
            "peak beyond the weights, MB": "" if r.peak_bytes is None else f"{r.peak_bytes / 1e6:,.1f}",
        }
        for r in results
    ]
    yield format_table(rows)
    if skipped := [f"- Not timed: {result.contender}: {result.skipped}." for result in results if result.skipped]:
        yield "\n".join(skipped)


def draw_chart(results: list[BenchmarkResult], path: Path) -> None:
    groups = group_by_table([result for result in results if isinstance(result, LayerResult) or result.forward])
    if not groups:
        raise MoECompileError("none of these results has a timing to plot")
    panels = plotting.create_panels(len(groups), 2, lambda columns, rows: (6 * columns, 4 * rows))
    for axes, ((title, machine), group) in zip(panels, groups.items(), strict=True):
        axes.set_title("\n".join([*textwrap.wrap(title, 70), machine.partition(";")[0]]), fontsize=10)
        (_draw_layers if isinstance(group[0], LayerResult) else _draw_models)(axes, group)
    plotting.save_figure(panels[0].figure, path, dpi=130)


def _draw_layers(axes: Any, results: list[LayerResult]) -> None:
    lines: dict[str, dict[int, list[float]]] = {}
    for result in sorted(results, key=lambda result: result.tokens):
        if result.speedup:
            lines.setdefault(f"{result.layer}, {result.dtype}", {}).setdefault(result.tokens, []).append(result.speedup)
    axes.axhline(1, color="gray", linestyle="--", label="best peer")
    for label, points in lines.items():
        axes.plot(list(points), list(map(statistics.geometric_mean, points.values())), marker="o", label=label)
    token_counts = sorted({result.tokens for result in results})
    axes.set(xscale="log", xlabel="tokens", ylabel="speedup vs best peer", ylim=(0, axes.get_ylim()[1] * 1.05))
    ticks = [tick for previous, tick in itertools.pairwise([0, *token_counts]) if tick > 1.6 * previous]
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.minorticks_off()
    axes.legend(frameon=False, fontsize=8)


def _draw_models(axes: Any, results: list[ModelResult]) -> None:
    speeds = {r.contender: r.tokens_per_second or 1 / r.forward for r in results if r.forward}
    bars = axes.barh(list(speeds), list(speeds.values()), color=["C0" if n == "ours" else "silver" for n in speeds])
    axes.bar_label(bars, fmt="{:,.1f}", padding=2)
    axes.invert_yaxis()
    axes.set_xlabel("tokens/s" if any(result.tokens_per_second for result in results) else "calls/s")
