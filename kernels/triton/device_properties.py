"""Queries the device, the tile table and the precision settings on which the Triton launches depend."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import torch

import triton
from moe_compile.errors import MoECompileError
from moe_compile.kernels.triton.heuristics import DEFAULT_TABLES, DeviceProperties, read_table

INTERPRETED = bool(triton.knobs.runtime.interpret)
TILES_ENV_VAR = "MOE_COMPILE_TILES"


def find_unsupported_device_reason(device: torch.device) -> str | None:
    """Return why the kernels cannot run on `device`, or None if they can."""
    if device.type == "cpu":
        return None if INTERPRETED else "the tensors are on the CPU, and Python was started without TRITON_INTERPRET=1"
    if device.type not in ("cuda", "meta"):
        return f"the Triton kernels do not run on {device.type}"
    if device.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need compute capability 8.0 or later"
    return None


@functools.cache
def get_device_properties(device: torch.device) -> DeviceProperties:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        # Consumer Blackwell (12) has Ampere's matrix instructions and its small shared memory.
        arch = "gfx942" if torch.version.hip else {9: "sm90", 10: "sm100"}.get(properties.major, "sm80")
        num_sms = properties.multi_processor_count
        max_shared_memory = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    else:  # the interpreter uses the sm90 code path, and runs one program at a time
        arch, num_sms, max_shared_memory = "sm90", 1, 227 * 1024
    table = dict(DEFAULT_TABLES[arch])
    if path := os.environ.get(TILES_ENV_VAR):
        try:
            table.update(read_table(Path(path)))
        except (OSError, ValueError) as error:
            raise MoECompileError(f"{TILES_ENV_VAR}={path} is not a tile table: {error}") from error
    return DeviceProperties(arch, num_sms, max_shared_memory, table)


def get_dot_precision(dtype: torch.dtype) -> str:
    """Return the `input_precision` for `tl.dot`, whose default for fp32 is TF32 regardless of torch's setting."""
    allow_tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allow_tf32 and not torch.version.hip else "ieee"


def get_launch_options(warps: int = 4, stages: int = 2) -> dict[str, Any]:
    """Return Triton's launch options. `enable_fp_fusion` is explicit because its default depends on the version."""
    return {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
