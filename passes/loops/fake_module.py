"""A copy of a module without weight storage or hooks, whose matmuls are never computed."""

from __future__ import annotations

import functools
import types
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.passes.analysis.op_table import Op, get_op_names
from moe_compile.passes.loops.isolation import StateCopier
from moe_compile.utils import offloading

aten = torch.ops.aten

_MATMULS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}  # the index of the first matrix operand
_GROUPED = get_op_names(Op.GROUPED)
_COPIES = ("_to_copy", "clone", "index", "index_select", "cat", "stack")
_MODULE_TABLES = frozenset(name for name, item in vars(nn.Module()).items() if isinstance(item, dict | set))
_HOOK_TABLES = frozenset(name for name in _MODULE_TABLES if "_hooks" in name)


class FakeModule(StateCopier):
    """Each weight matrix is an expanded scalar. `run_operator` returns random values for a matmul with one."""

    def __init__(
        self,
        module: nn.Module,
        num_experts: int | None = None,
        gathered_dtype: torch.dtype | None = None,
        replace_code: Callable[[types.CodeType], types.CodeType] = lambda code: code,
        extra_builtins: Mapping[str, Any] | None = None,
    ) -> None:
        """Vectors of length `num_experts` become ones, so that a router's bias favors no expert.

        Sharded parameters take the dtype `gathered_dtype`, if it is given.
        """
        super().__init__(replace_code, extra_builtins or {})
        self._gathered_dtype, self._num_experts = gathered_dtype, num_experts
        self._generators = {torch.device("cpu"): self.generator}
        self.call_module: Callable[..., Any] = lambda module, /, *args, **kwargs: module.forward(*args, **kwargs)
        self._empty_hook_tables: dict[str, Any] = dict.fromkeys(_HOOK_TABLES, {})  # noqa: RUF024  # no hook is called
        self.module: nn.Module = self.copy(module)
        self.tensors = dict([*self.module.named_parameters(), *self.module.named_buffers()])
        self.originals = {path: self.get_original(tensor) for path, tensor in self.tensors.items()}
        self._paths: dict[Hashable, tuple[str, Tensor]] = {
            torch_compat.get_storage_key(tensor): (path, tensor)
            for path, tensor in self.tensors.items()
            if tensor.dim() > 1 and tensor.is_floating_point()
        }
        self._vector_paths = {
            torch_compat.get_storage_key(tensor): path
            for path, tensor in self.tensors.items()
            if tensor.dim() < 2 and isinstance(tensor, nn.Parameter)
        }
        self.override_matmul: Callable[[Tensor], Tensor] = lambda result: result

    def _copy_module(self, module: nn.Module) -> nn.Module:
        duplicate = self._register(module, object.__new__(self.copy(type(module))))
        state = vars(duplicate)
        state.update(self._empty_hook_tables)
        original = offloading.get_state_without_device_hook(module, torch_compat.get_state_without_hooks(module))
        for key, item in original.items():
            if key not in _HOOK_TABLES and (not isinstance(item, types.MethodType) or is_replaced(module, key, True)):
                state[key] = type(item)() if key in _MODULE_TABLES and not item else self.copy(item)
        state[torch_compat.COMPILED_CALL] = types.MethodType(self._call_without_hooks, duplicate)
        return duplicate

    def _call_without_hooks(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_module(module, *args, **kwargs)

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.is_nested:
            return tensor.detach().clone()
        device = "cpu" if tensor.is_meta else tensor.device
        one = torch.ones((), dtype=(is_distributed(tensor) and self._gathered_dtype) or tensor.dtype, device=device)
        is_parameter = isinstance(tensor, nn.Parameter)
        if is_parameter and tensor.dim() > 1:
            duplicate = one.expand(tensor.shape)
        elif tensor.is_meta or not torch_compat.is_plain_tensor(tensor) or _is_freed(tensor):
            duplicate = one.expand(tensor.shape).clone()
        elif tensor.is_floating_point() and tensor.shape == (self._num_experts,):
            duplicate = torch.ones_like(tensor)
        else:
            duplicate = tensor.detach().clone()
        return nn.Parameter(duplicate, False) if is_parameter else duplicate

    def get_weight_path(self, tensor: Any) -> str | None:
        """Return the path of the parameter that `tensor` is a view of, or of the matrix that it is a copy of."""
        if not isinstance(tensor, Tensor):
            return None
        key = torch_compat.get_storage_key(tensor)
        return self._paths[key][0] if key in self._paths else self._vector_paths.get(key)

    def _get_matrix_path(self, tensor: Any) -> str | None:
        return self._paths.get(torch_compat.get_storage_key(tensor), (None,))[0] if isinstance(tensor, Tensor) else None

    def get_matmul_weight(self, op: Any, args: Any) -> Tensor | None:
        """Return the weight operand if `op` is a matmul that has one, or else None."""
        op_name = op.overloadpacket.__name__
        if op_name not in _MATMULS and op_name not in _GROUPED:
            return None
        first = _MATMULS.get(op_name, 0)
        return next((operand for operand in args[first : first + 2] if self._get_matrix_path(operand)), None)

    def run_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.is_view:
            return op(*args, **kwargs)
        op_name = op.overloadpacket.__name__
        if op.namespace.endswith(("c10d", "c10d_functional")):
            raise MoECompileError("a dry run must not communicate with other processes")
        if (weight := self.get_matmul_weight(op, args)) is not None:
            left, right = args[_MATMULS.get(op_name, 0) :][:2]
            size = (*left.shape[:-1], *right.shape[-1:][: right.dim() - 1])
            generator = torch.Generator().manual_seed(zlib.crc32(str(self.get_weight_path(weight)).encode()))
            return self.override_matmul(torch.randn(size, generator=generator, device="cpu")).to(
                left.device, left.dtype
            )
        if has_tag(op, "nondeterministic_seeded"):
            return torch_compat.call_with_generator(op, args, kwargs, self._get_generator)
        first: Any = (args[0][0] if op_name in ("cat", "stack") else args[0]) if args else None
        path = self._get_matrix_path(first)
        respects_strides = op_name in _COPIES or op_name == "embedding" or has_tag(op, "pointwise")
        if not respects_strides and not torch_compat.get_written_arguments(op, args, kwargs):
            # Some kernels ignore the strides.
            args = [arg.contiguous() if self._get_matrix_path(arg) else arg for arg in args]
        if path is None:
            return op(*args, **kwargs)
        if op_name in _COPIES and not any(first.stride()) and not get_boolean_indices(op, args):
            meta_args = torch_compat.tree_map(lambda leaf: leaf.to("meta") if isinstance(leaf, Tensor) else leaf, args)
            meta_result = op(*meta_args, **{key: item for key, item in kwargs.items() if key != "device"})
            result = first.new_ones((), dtype=meta_result.dtype).expand(meta_result.shape)
        elif torch_compat.get_written_arguments(op, args, kwargs) and not any(first.stride()):
            return first
        else:
            result = op(*args, **kwargs)
        if isinstance(result, Tensor) and result.dim() > 1 and op_name != "embedding":
            self._paths[torch_compat.get_storage_key(result)] = path, result
        return result

    def _get_generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        return self._generators[device]


@functools.cache
def has_tag(op: Any, tag_name: str) -> bool:
    """Return True if `op` has the `torch.Tag` named `tag_name`. It is cached, since comparing tags is slow."""
    return getattr(torch.Tag, tag_name) in op.tags


def iterate_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors among an operator's arguments or results. It is several times faster than a pytree."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from iterate_tensors(value)


def _is_freed(tensor: Tensor) -> bool:
    """Return True if the storage is empty, as sharding wrappers leave a gathered weight between its uses."""
    return tensor.layout == torch.strided and tensor.untyped_storage().nbytes() == 0


def get_boolean_indices(op: Any, args: Any) -> list[Tensor]:
    """Return the boolean indices of an `aten.index` call."""
    indices = args[1] if op is aten.index.Tensor else ()
    return [index for index in indices if index is not None and index.dtype == torch.bool]


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def get_unsharded_class(module: nn.Module) -> Any:
    """Return the class of `module`, or the one that it had before `parallelize`."""
    return getattr(type(module), "unsharded_class", type(module))


def is_replaced(module: nn.Module, name: str, inside_hook: bool = False) -> bool:
    """Return True if the user has overridden the method `name` on the instance.

    A device hook counts, unless it only moves inputs, or `inside_hook` says that it still runs around the method.
    """
    ignores_hook = inside_hook or offloading.has_input_only_device_hook(module)
    override = vars(module).get(offloading.get_method_attribute(module, name) if ignores_hook else name)
    return (
        override is not None
        and not is_installed(override)
        and getattr(override, "__func__", override) is not getattr(type(module), name, None)
    )


def is_installed(value: object) -> bool:
    """Return True if `value` is a method that `method_patching` installed."""
    return isinstance(value, types.MethodType) and hasattr(value.__func__, "moe_lifted_methods")
