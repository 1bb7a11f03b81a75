"""Fused Mixture-of-Experts layers for torch.compile, from unchanged model code.

Names load on first use: torch imports this package from inside `import torch` to honor `TORCH_LOGS=+moe_compile`.
"""

from importlib import import_module
from typing import Any

_SUBMODULES = ("nn", "testing")
_DEFINING_MODULES = {
    "MoECompileError": "errors",
    "Report": "report",
    "expert_parameters": "parallel.api",
    "explain": "inspection",
    "export_onnx": "export.api",
    "export_onnx_generation": "export.api",
    "get_last_routing_stats": "tuning.stats",
    "parallelize": "parallel.api",
    "prepare": "passes.loops.api",
    "reference": "inspection",
    "routing_stats": "tuning.stats",
    "tune_capacity": "tuning.tuner",
}

__all__ = [*_DEFINING_MODULES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in _DEFINING_MODULES:
        return getattr(import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
