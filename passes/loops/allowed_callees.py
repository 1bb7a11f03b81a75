"""The allow list of library functions that the replaced code may call, and what each implies for its verification."""

from __future__ import annotations

import collections
import enum
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from moe_compile.passes.loops.isolation import HOST_GENERATORS, discard_output


class CalleeCategory(enum.Enum):
    PURE = enum.auto()  # its result is a regular function of its arguments
    HIGHER_ORDER = enum.auto()  # pure, and calls an argument
    TORCH = enum.auto()  # allowed if its result is tensors, which `OpRecorder` records, or can be evaluated again
    MUTATOR = enum.auto()  # allowed on an object that the call has created
    EXTREMUM = enum.auto()
    ROUNDING = enum.auto()
    LENGTH = enum.auto()  # the numbers and lengths among its arguments may truncate or select its result
    TRUNCATION = enum.auto()  # like LENGTH, and compares them with each other
    OUTPUT = enum.auto()  # prints or logs its arguments, which the fused layer omits
    LOG_LEVEL = enum.auto()  # depends on a logger's level
    REDUCTION = enum.auto()  # combines booleans
    LOOKUP = enum.auto()  # compares its argument with the keys or items of a container
    ATTRIBUTE = enum.auto()
    SUBMODULES = enum.auto()  # iterates over a module's children or parameters
    IRREGULAR = enum.auto()  # allowed on constants only
    RANDOM = enum.auto()
    UNKNOWN = enum.auto()


def _create_table(**names_by_category: str) -> dict[str, CalleeCategory]:
    return {name: CalleeCategory[category] for category, names in names_by_category.items() for name in names.split()}


_FUNCTIONS = {
    "builtins": _create_table(
        PURE="len list tuple dict set frozenset str repr format float enumerate reversed sum iter next "
        "isinstance issubclass callable slice bool type",
        HIGHER_ORDER="map filter",
        EXTREMUM="min max abs",
        ROUNDING="int round divmod",
        LENGTH="range sorted",
        TRUNCATION="zip",
        OUTPUT="print",
        REDUCTION="any all",
        ATTRIBUTE="getattr hasattr",
        IRREGULAR="pow",
    ),
    "math": collections.defaultdict(
        lambda: CalleeCategory.IRREGULAR, _create_table(PURE="prod", ROUNDING="ceil floor trunc")
    ),
    "itertools": _create_table(
        PURE="chain from_iterable product pairwise zip_longest count",
        HIGHER_ORDER="accumulate starmap groupby",
        LENGTH="repeat",
        TRUNCATION="islice batched compress",
    ),
    "functools": _create_table(HIGHER_ORDER="reduce partial"),
    "operator": _create_table(PURE="add index", LENGTH="mul itemgetter"),
    "collections": _create_table(PURE="defaultdict OrderedDict Counter", TRUNCATION="deque"),
    "contextlib": _create_table(PURE="nullcontext"),
    "typing": _create_table(PURE="cast"),
    "numpy": _create_table(
        PURE="zeros ones empty tolist item copy flatten ravel reshape int64 int32 float32 float64",
        LENGTH="array asarray arange cumsum sum concatenate append insert diff nonzero flatnonzero where unique "
        "bincount argsort sort split stack repeat astype max min",
        REDUCTION="any all",
        EXTREMUM="minimum maximum",
    ),
}
_CONTAINER_METHODS = _create_table(
    PURE="keys values items copy numel",
    LOOKUP="get index count",
    MUTATOR="append appendleft extend insert add update setdefault pop popleft remove discard clear sort reverse",
)
_LOGGER_METHODS = _create_table(
    OUTPUT="debug info warn warning error exception critical fatal log", LOG_LEVEL="isEnabledFor getEffectiveLevel"
)
_MODULE_METHODS = _create_table(
    PURE="_wrapped_call_impl _call_impl keys values items __getitem__ __len__ __iter__",
    SUBMODULES="children named_children modules named_modules parameters named_parameters get_submodule",
)
# Torch functions whose result is no tensor, and depends only on what the lifted method checks or `OpRecorder` records.
TORCH_METADATA_FUNCTIONS = frozenset({
    "size", "dim", "ndimension", "numel", "nelement", "element_size", "type", "is_floating_point", "is_complex",
    "is_tensor", "item", "tolist", "numpy", "equal", "__len__", "Size", "finfo", "iinfo", "device", "promote_types",
    "result_type", "no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "autocast", "record_function",
    "is_autocast_enabled", "get_autocast_dtype", "get_autocast_gpu_dtype", "get_autocast_cpu_dtype", "_check",
    "_assert", "is_compiling", "is_dynamo_compiling", "is_exporting", "is_scripting", "is_tracing", "is_in_onnx_export",
})  # fmt: skip
# Torch functions whose integer arguments are exact sizes or indices, which `OpRecorder` records.
TORCH_SHAPE_FUNCTIONS = frozenset({
    "view", "reshape", "expand", "repeat", "tile", "broadcast_to", "unflatten", "narrow", "select", "split", "zeros",
    "ones", "empty", "full", "new_zeros", "new_ones", "new_empty", "new_full", "one_hot", "bincount", "rearrange",
})  # fmt: skip
# `OpRecorder` does not record what these do to autograd.
_AUTOGRAD_METHODS = ("register_hook", "retain_grad", "requires_grad_", "detach_", "backward", "grad", "apply_", "map_")
TENSOR_ATTRIBUTES = frozenset({"shape", "ndim", "dtype", "device", "T", "mT", "layout", "is_sparse", "is_nested"})
DEVICE_ATTRIBUTES = frozenset({"is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu"})


def get_callee_name(callee: Any) -> str:
    return str(getattr(callee, "__name__", type(callee).__name__))


def classify_callee(callee: Any) -> CalleeCategory:
    """Return the category of `callee`, which is a function, a method or a class of a library."""
    name, owner = get_callee_name(callee), getattr(callee, "__self__", None)
    if isinstance(owner, types.ModuleType):
        owner = None
    if isinstance(owner, str):
        return CalleeCategory.PURE if name in ("format", "join") else CalleeCategory.IRREGULAR
    if callee is discard_output:
        return CalleeCategory.OUTPUT
    if type(owner).__module__ == "logging":
        return _LOGGER_METHODS.get(name, CalleeCategory.UNKNOWN)
    if isinstance(owner, HOST_GENERATORS):
        return CalleeCategory.RANDOM
    if isinstance(owner, Tensor):
        return CalleeCategory.UNKNOWN if name in _AUTOGRAD_METHODS else CalleeCategory.TORCH
    if isinstance(owner, nn.Module):
        return _MODULE_METHODS.get(name, CalleeCategory.UNKNOWN)
    if isinstance(owner, numpy.ndarray | numpy.generic):
        return CalleeCategory.MUTATOR if name == "sort" else _FUNCTIONS["numpy"].get(name, CalleeCategory.UNKNOWN)
    if isinstance(owner, Sequence | Mapping | set | frozenset):
        return _CONTAINER_METHODS.get(name, CalleeCategory.UNKNOWN)
    if isinstance(callee, type) and issubclass(callee, BaseException):
        return CalleeCategory.PURE
    if isinstance(callee, torch.jit.ScriptFunction | torch.ScriptMethod):  # its branches cannot be monitored
        has_branches = any(op_name in str(callee.inlined_graph) for op_name in ("prim::If", "prim::Loop", "prim::min"))  # type: ignore[union-attr]
        return CalleeCategory.UNKNOWN if has_branches else CalleeCategory.TORCH
    package = _get_package(callee, owner)
    if package in ("torch", "einops"):
        is_unrecorded = name in _AUTOGRAD_METHODS or isinstance(owner, torch.Generator)
        return CalleeCategory.UNKNOWN if is_unrecorded else CalleeCategory.TORCH
    try:
        return _FUNCTIONS[package][name]
    except KeyError:
        return CalleeCategory.UNKNOWN


def _get_package(callee: Any, owner: Any) -> str:
    defining_class = getattr(callee, "__objclass__", owner if isinstance(owner, type) else type(callee))
    module_name = getattr(callee, "__module__", None) or defining_class.__module__
    return str(module_name).partition(".")[0].lstrip("_")
