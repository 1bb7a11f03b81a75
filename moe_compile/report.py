"""The report of fused and declined layers, and table formatting."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


@dataclass(frozen=True)
class Fused:
    name: str  # the layer's module path; empty for the model itself
    num_experts: int
    top_k: int
    capacity: int | None
    kernel: str


@dataclass(frozen=True)
class Declined:
    name: str
    reason: str
    source: str  # "file:line"
    layer_class: str = ""

    def __str__(self) -> str:
        return f"{self.name or self.layer_class or 'the layer'} ({self.source}): {self.reason}"


@dataclass
class Report:
    fused: list[Fused] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)

    def __str__(self) -> str:
        layer_count = len(self.fused) + len(self.declined)
        if not layer_count:
            return "No MoE layer was found."
        fused = [
            {
                "layer": layer.name or "(model)",
                "experts": layer.num_experts,
                "top-k": layer.top_k,
                "capacity": layer.capacity or "dropless",
                "kernel": layer.kernel,
            }
            for layer in self.fused
        ]
        declined = [
            {"declined": layer.name or "(model)", "reason": layer.reason, "source": layer.source}
            for layer in self.declined
        ]
        tables = [format_table(rows) for rows in (fused, declined) if rows]
        return "\n\n".join([f"{len(self.fused)} of {layer_count} MoE layers fused", *tables])

    __repr__ = __str__


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Return an aligned Markdown table with the keys of the rows as headers. Empty columns are omitted."""
    headers = [header for row in rows[:1] for header in row if any(str(other[header]) for other in rows)]
    table = Table(*headers, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(Text(str(row[header])) for header in headers))
    output = io.StringIO()
    Console(file=output, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines() if line.strip())
