"""The sizes of the layers to time."""

from __future__ import annotations

import re
from dataclasses import dataclass

from moe_compile.errors import MoECompileError


@dataclass(frozen=True)
class BenchmarkShape:
    """The sizes of a layer of gated experts."""

    name: str
    H: int
    I: int
    E: int
    k: int

    @property
    def expert_size(self) -> int:
        """The number of weight elements in one expert."""
        return 3 * self.H * self.I

    def count_flops(self, token_count: int) -> int:
        """Return the FLOPs of the experts' forward."""
        return 2 * token_count * self.k * self.expert_size


NAMED_SHAPES = {
    shape.name: shape
    for shape in (
        BenchmarkShape("granite", 1024, 512, 32, 8),
        BenchmarkShape("olmoe", 2048, 1024, 64, 8),
        BenchmarkShape("qwen1.5-moe", 2048, 1408, 60, 4),
        BenchmarkShape("qwen3-30b", 2048, 768, 128, 8),
        BenchmarkShape("qwen3-next", 2048, 512, 512, 10),
        BenchmarkShape("gpt-oss-20b", 2880, 2880, 32, 4),
        BenchmarkShape("mixtral", 4096, 14336, 8, 2),
        BenchmarkShape("deepseek-v3", 7168, 2048, 256, 8),
    )
}


def parse_shapes(text: str) -> list[BenchmarkShape] | None:
    """Parse `all`, or layer names and `H,I,E,k` sizes joined by `+`. Return None if `text` names no layer."""
    if text == "all":
        return list(NAMED_SHAPES.values())
    specs = text.lower().split("+")
    if not any(spec in NAMED_SHAPES or re.fullmatch(r"[-\d,]*,[-\d,]*", spec) for spec in specs):
        return None
    return [NAMED_SHAPES.get(spec) or _parse_sizes(spec) for spec in specs]


def _parse_sizes(text: str) -> BenchmarkShape:
    if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*){3}", text):
        raise MoECompileError(f"{text!r} is not a layer: pass four sizes H,I,E,k or one of {', '.join(NAMED_SHAPES)}")
    shape = BenchmarkShape(text, *map(int, text.split(",")))
    if shape.k >= shape.E:
        raise MoECompileError(f"in H,I,E,k = {text}, k must be less than E")
    return shape
