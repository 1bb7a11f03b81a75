"""Private APIs of Inductor and of its CUDA graph trees."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.mutation_guard import GenerationTracker
from torch.fx import GraphModule


def get_inductor_decompositions() -> Mapping[Any, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def compile_with_inductor(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any],
    cacheable_functions: Sequence[Callable[..., Any]],
    cache_key: str,
    region_name: str | None = None,
    extra_decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    get_context: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
) -> Callable[..., Any]:
    """Compile a Dynamo graph. `cache_key` represents the code of `cacheable_functions` in Inductor's caches.

    Code is generated in `get_context()`, also that of a backward, which is compiled in its first call.
    """
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def generate_code(*args: Any, **kwargs: Any) -> Any:
        with get_context():
            return compile_fx_inner(*args, **kwargs)

    cacheable = {f"{function.__module__}.{function.__name__}": cache_key for function in cacheable_functions}
    marked = config.unsafe_marked_cacheable_functions | cacheable
    patches = {"unsafe_marked_cacheable_functions": marked} if cacheable else {}
    # Only a torch whose `torch.compile` takes `name` has this parameter.
    keywords: dict[str, Any] = {"compile_region_name": region_name} if region_name else {}
    if extra_decompositions:
        keywords["decompositions"] = {**get_inductor_decompositions(), **extra_decompositions}
    return compile_fx(module, inputs, inner_compile=generate_code, config_patches={**patches, **options}, **keywords)  # type: ignore[return-value]


def realize_tensor(tensor: Tensor) -> Tensor:
    """Make Inductor materialize `tensor` contiguously instead of recomputing it in each consumer."""
    from torch._inductor import inductor_prims

    return inductor_prims.force_stride_order(tensor, tensor.new_empty(tensor.shape).stride())


def uses_cuda_graphs(inductor_options: Mapping[str, Any]) -> bool:
    from torch._inductor import config

    return inductor_options.get("triton.cudagraphs", config.triton.cudagraphs)


def continue_cuda_graph_step() -> None:
    """Cancel the step increment of the next compiled call, which would free the outputs of this step's CUDA graphs."""
    GenerationTracker.generation -= 1


def start_cuda_graph_step() -> None:
    """Increment the step as a compiled call does, for a call whose outermost frame is not compiled."""
    GenerationTracker.generation += 1


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def check_inductor_option(name: str, value: Any) -> None:
    """Raise the RuntimeError that `torch.compile` would for this Inductor option."""
    torch._TorchCompileInductorWrapper(None, {name: value}, None)
