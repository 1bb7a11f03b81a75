"""Benchmark results and their JSON Lines format. The field names are the stored keys."""

from __future__ import annotations

import dataclasses
import json
import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

from moe_compile.errors import MoECompileError


@dataclass
class LayerResult:
    """One benchmark case. Results with the same title and machine form a table. Times are medians, in seconds."""

    title: str
    machine: str
    layer: str
    dtype: str
    tokens: int
    routing: str
    ours: str  # the name of the implementation whose speedup is reported
    rivals: list[str]  # the baselines: "best peer" is the fastest; any other implementation gets a separate column
    seconds: dict[str, float] = field(default_factory=dict)
    samples: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # implementation name -> reason
    failed: bool = False  # ours raised an exception or gave a wrong result
    graphed: list[str] = field(default_factory=list)  # the implementations that ran as a CUDA graph
    imbalance: float | None = None  # maximum expert load / mean load
    flops: int | None = None
    floor: float | None = None  # roofline time
    bandwidth: float | None = None  # bytes per second
    matmul_rate: float | None = None  # FLOP per second
    saved_bytes: int | None = None
    least_saved_bytes: int | None = None
    floor_beaten: bool = False  # a measured time was below the roofline, and is stored as `floor`

    def record_samples(self, name: str, samples: list[float], calls_per_sample: int = 1) -> None:
        self.seconds[name], self.samples[name] = statistics.median(samples) / calls_per_sample, len(samples)

    def compute_slowdown(self, name: str) -> float:
        """Return the time of `name` divided by the fastest baseline's, or NaN if either is missing."""
        best_seconds = min((self.seconds[key] for key in self.rivals if key in self.seconds), default=None)
        return self.seconds.get(name, math.nan) / (best_seconds or math.nan)

    @property
    def speedup(self) -> float | None:
        ratio = 1 / self.compute_slowdown(self.ours)
        return None if math.isnan(ratio) else ratio


@dataclass
class ModelResult:
    """One implementation's result on a full model."""

    title: str
    machine: str
    contender: str
    skipped: str | None = None
    failed: bool = False
    forward: float | None = None  # seconds for the prompt, or for a call of a model that does not generate
    tokens_per_second: float | None = None
    first_call: float | None = None  # seconds, including compilation
    peak_bytes: int | None = None  # allocated during a call, excluding the weights
    export: float | None = None  # seconds to export to ONNX, including verification
    load: float | None = None  # seconds for onnxruntime to load the export


BenchmarkResult = LayerResult | ModelResult
_RESULT_TYPES: dict[str, Any] = {"layer": LayerResult, "model": ModelResult}
_CASE_FIELDS = ("title", "machine", "layer", "dtype", "tokens", "routing", "contender")
_TYPE_DESCRIPTIONS = {
    float: "a positive number",
    int: "a non-negative integer",
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def serialize_result(result: BenchmarkResult) -> dict[str, Any]:
    if isinstance(result, LayerResult):
        return {"kind": "layer", **dataclasses.asdict(result), "speedup": result.speedup}
    return {"kind": "model", **dataclasses.asdict(result)}


def append_result(path: Path, result: BenchmarkResult) -> None:
    with path.open("a") as file:
        file.write(json.dumps(serialize_result(result)) + "\n")


def read_results(path: Path) -> list[BenchmarkResult]:
    """Return the results in the file at `path`, keeping only the latest result of each case."""
    latest: dict[tuple[Any, ...], BenchmarkResult] = {}
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeError as error:
        raise MoECompileError(f"{path} is not UTF-8 text ({error}): save it as UTF-8") from error
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            result = _parse_result(line)
        except (ValueError, TypeError) as error:
            message = f"line {line_number} of {path} is not a result of `moe-compile bench`: {error}"
            raise MoECompileError(message) from error
        latest[tuple(getattr(result, name, None) for name in _CASE_FIELDS)] = result
    if not latest:
        raise MoECompileError(f"{path} contains no results")
    return list(latest.values())


def _parse_result(line: str) -> BenchmarkResult:
    fields = json.loads(line)
    _check_value("the line", fields, dict)
    fields.pop("speedup", None)
    if (result_type := _RESULT_TYPES.get(str(fields.pop("kind", None)))) is None:
        raise ValueError('kind must be "layer" or "model"')
    result = result_type(**fields)
    for name, annotation in get_type_hints(result_type).items():
        _check_value(name, getattr(result, name), annotation)
    return result


def _check_value(name: str, value: Any, annotation: Any) -> None:
    """Raise a ValueError that names `name` unless the JSON `value` is valid for a field of type `annotation`."""
    expected_type, type_args = get_origin(annotation) or annotation, get_args(annotation)
    if NoneType in type_args:
        if value is not None:
            _check_value(name, value, type_args[0])
        return
    if expected_type is float:
        is_valid = type(value) in (int, float) and 0 < value < math.inf
    else:
        is_valid = type(value) is expected_type and (expected_type is not int or value >= 0)
    if not is_valid:
        raise ValueError(f"{name} must be {_TYPE_DESCRIPTIONS[expected_type]}, not {json.dumps(value)[:40]}")
    if type_args:
        for key, item in value.items() if expected_type is dict else enumerate(value):
            _check_value(f"{name}[{json.dumps(key)}]", item, type_args[-1])


def group_by_table(results: list[Any]) -> dict[tuple[str, str], list[Any]]:
    """Group `results` by title and machine."""
    groups: dict[tuple[str, str], list[Any]] = {}
    for result in results:
        groups.setdefault((result.title, result.machine), []).append(result)
    return groups
