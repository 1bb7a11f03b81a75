"""Shared by the benchmarks: the configuration, the correctness check, failure handling, and a layer's timed step."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe_compile.errors import MoECompileError
from moe_compile.utils.numerics import TOLERANCES

log = logging.getLogger(__name__)

OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class BenchmarkConfig:
    device: torch.device
    time_limit: float  # seconds of timing per case
    options: Mapping[str, Any] = field(default_factory=dict)  # backend options
    skipped_names: Collection[str] = ()  # baseline names
    # For a layer:
    token_counts: Sequence[int] = ()  # ascending
    routings: Sequence[str] = ()
    backward: bool = False
    max_graph_tokens: int = 0  # up to this token count, a forward on a GPU runs as a CUDA graph
    lock_path: Path | None = None  # the lock file shared by processes on the same device
    # For a model:
    new_tokens: int = 0
    static_cache: bool = False
    cold_compile: bool = False  # whether each implementation compiles with empty caches


def format_options(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in options.items())


def check_error(name: str, error: float, dtype: torch.dtype, tolerance_factor: float = 1) -> None:
    """Raise if `error` exceeds `tolerance_factor * TOLERANCES[dtype]`, so that a wrong result is not timed."""
    if not error <= tolerance_factor * TOLERANCES[dtype]:
        raise MoECompileError(f"wrong result: {name} has a relative error of {error:.2g}")


@contextlib.contextmanager
def record_failure(name: str, reasons: dict[str, str]) -> Iterator[None]:
    """Suppress an exception of the implementation `name`, and store a one-line description of it in `reasons`."""
    try:
        yield
    except Exception as error:
        log.debug("%s failed", name, exc_info=True)
        reasons[name] = describe_error(error)


def describe_error(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return OUT_OF_MEMORY
    message = " ".join(str(error).strip().splitlines()[:2])[:300]
    return message if isinstance(error, MoECompileError) else f"{type(error).__name__}: {message}"


class LayerStep:
    """Runs one implementation, cycling through copies of its layer so that no weights stay in the cache."""

    def __init__(self, layers: Sequence[nn.Module], call_counter: Iterator[int], grad_y: Tensor | None) -> None:
        """All implementations share `call_counter`, as they share the weights. `grad_y=None` skips the backward."""
        self._layers = [(layer.train(grad_y is not None), list(layer.parameters())) for layer in layers]
        self._call_counter, self._grad_y = call_counter, grad_y

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """Return y, then the gradients of x and of the parameters. Enable grad mode only if there is a backward."""
        layer, parameters = self._layers[next(self._call_counter) % len(self._layers)]
        y = layer(x)
        if self._grad_y is None:
            return (y,)
        return y, *torch.autograd.grad(y, [x, *parameters], self._grad_y, allow_unused=True)

    def compute_outputs(self, x: Tensor) -> dict[str, Tensor]:
        """Return named outputs for comparison, which do not depend on the layer's weight layout."""
        y, *gradients = self(x)
        outputs = {"the output": y.detach()}
        if gradients:
            norms = [torch.linalg.vector_norm(g, dim=-1, dtype=torch.float32) for g in gradients[1:] if g is not None]
            norm = torch.cat([row_norms.flatten() for row_norms in norms]).double().norm()
            outputs |= {"the gradient of x": gradients[0], "the norm of the weights' gradients": norm}
        return outputs

    def measure_saved_bytes(self, x: Tensor) -> int:
        """Return the size of the tensors saved for backward, excluding parameters."""
        layer, parameters = self._layers[0]
        storage_bytes: dict[int, int] = {}

        def record_storage(tensor: Tensor) -> Tensor:
            storage_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
            layer(x)
        parameter_addresses = {parameter.untyped_storage().data_ptr() for parameter in parameters}
        return sum(size for address, size in storage_bytes.items() if address not in parameter_addresses)

    def bind_inputs(self, inputs: Iterator[Tensor]) -> Callable[[], object]:
        """Return a function that runs this step on the next of `inputs`."""
        return lambda: self(next(inputs))

    def capture_cuda_graph(self, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
        """Capture one CUDA graph with a call per input, and return its `replay`; None if the layer synchronizes."""
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        try:
            self(inputs[0])
        except RuntimeError as error:
            if "synchronizing" in str(error):
                return None
            raise
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for x in inputs:
                self(x)
        graph.replay()
        return graph.replay
