"""The kernel targets, by the names that the option `kernels` takes.

To add a target, write a module with the functions of `interface.TargetModule`, and add an entry to `TARGETS`.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch

from moe_compile.description import ExpertsSpec
from moe_compile.errors import MoECompileError
from moe_compile.kernels.interface import TargetModule, get_pre_activation_shape

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    module_name: str  # relative to this package. It is imported on first use, since `required_package` may be missing
    required_package: str | None = None
    dtypes: tuple[torch.dtype, ...] | None = None  # None is every dtype
    default_device_type: str | None = None  # on which `kernels="auto"` tries this target
    synchronizes: bool = False  # it reads device memory on the host, so a CUDA graph cannot capture it
    # Maps the description, T·k and the capacity to the shape of the matrix that a forward saves for its backward.
    get_saved_shape: Callable[[ExpertsSpec, int, int | None], tuple[int, int]] = get_pre_activation_shape

    @functools.cached_property
    def module(self) -> TargetModule:
        return cast(TargetModule, importlib.import_module(f"{__package__}.{self.module_name}"))

    @functools.cached_property
    def is_installed(self) -> bool:
        return self.required_package is None or importlib.util.find_spec(self.required_package) is not None

    def find_unsupported_reason(
        self, device: torch.device, dtype: torch.dtype, experts: ExpertsSpec | None = None
    ) -> str | None:
        """Return why this target cannot run such a layer, or None if it can."""
        if not self.is_installed:
            return f"the package {self.required_package} is not installed"
        if self.dtypes is not None and dtype not in self.dtypes:
            return f"these kernels do not support {dtype}"
        return self.module.find_unsupported_reason(device, experts)


AUTO = "auto"
FALLBACK = "torch"  # AUTO selects it if no default target supports a layer
REFERENCE = "reference"  # runs inside the expert-parallel exchange for `moe_compile.reference`. It is not an option
_GENERATED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

TARGETS = {
    "triton": Target("triton.target", required_package="triton", dtypes=_GENERATED_DTYPES, default_device_type="cuda"),
    "cpu": Target("cpu.target", required_package="numba", dtypes=_GENERATED_DTYPES, default_device_type="cpu"),
    FALLBACK: Target("torch.target", synchronizes=True),
    REFERENCE: Target("reference", synchronizes=True, get_saved_shape=lambda *_: (0, 0)),
}
LINEAR_TARGET = "cpu"  # its module also has `apply_linears`, for dense layers
OPTION_VALUES = (AUTO, *(name for name in TARGETS if name != REFERENCE))


def choose_target(kernels: str, device: torch.device, dtype: torch.dtype, experts: ExpertsSpec) -> str:
    """Resolve the option `kernels` to a key of `TARGETS`. Raise if it names a target that cannot run the layer."""
    if kernels != AUTO:
        if reason := TARGETS[kernels].find_unsupported_reason(device, dtype, experts):
            raise MoECompileError(f'kernels="{kernels}" cannot be used: {reason}')
        return kernels
    device_type = device.type
    for name, target in TARGETS.items():
        if target.default_device_type == device_type:
            if not (reason := target.find_unsupported_reason(device, dtype, experts)):
                return name
            log.debug("the %s kernels cannot be used: %s", name, reason)
    return FALLBACK
