"""Decompositions that reduce an ATen trace to the operators of `op_table`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _fill_like(like: Tensor, size: Sequence[int], fill: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
    """Return a constant that does not depend on `like`. Uninitialized floats are NaN, so that reads are detected."""
    dtype = dtype or like.dtype
    fill = (math.nan if dtype.is_floating_point else 0) if fill is None else fill
    return aten.full.default(list(size), fill, dtype=dtype, device=kwargs.get("device") or like.device)


def _create_factories(op_name: str, fill: float | None) -> dict[Any, Callable[..., Tensor]]:
    def create_tensor(size: Sequence[int], dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
        device = kwargs.get("device") or "cpu"
        return _fill_like(None, size, fill, dtype or torch.get_default_dtype(), device=device)  # type: ignore[arg-type]

    return {
        getattr(aten, f"{op_name}_like").default: lambda like, **kwargs: _fill_like(like, like.shape, fill, **kwargs),
        getattr(aten, f"new_{op_name}").default: lambda like, size, **kwargs: _fill_like(like, size, fill, **kwargs),
        aten.empty.memory_format if op_name == "empty" else getattr(aten, op_name).default: create_tensor,
    }


def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    ends = itertools.accumulate(sizes)
    return [aten.slice.Tensor(x, dim, end - size, end) for size, end in zip(sizes, ends, strict=True)]


def _split_evenly(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    return _split(x, [min(size, x.shape[dim] - start) for start in range(0, x.shape[dim], size)], dim)


def _transpose(x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor:
    order = list(range(x.dim()))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return aten.permute.default(x, order)


def _squeeze(x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    dims = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
    dropped = {dim % max(x.dim(), 1) for dim in dims}
    return aten.view.default(x, [size for dim, size in enumerate(x.shape) if size != 1 or dim not in dropped])


def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim %= x.dim() + 1
    return aten.view.default(x, [*x.shape[:dim], 1, *x.shape[dim:]])


def _add_bias(matmul: Callable[..., Tensor]) -> Callable[..., Any]:
    def decompose(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
        return matmul(left, right) + bias if beta == alpha == 1 else NotImplemented

    return decompose


def _mv(matrix: Tensor, vector: Tensor) -> Tensor:
    return _squeeze(aten.mm.default(matrix, _unsqueeze(vector, 1)), 1)


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    linear, gate = _split_evenly(x, x.shape[dim] // 2, dim)
    return linear * gate.sigmoid()


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **_create_factories("zeros", 0),
    **_create_factories("ones", 1),
    **_create_factories("empty", None),
    aten.full_like.default: lambda like, fill, **kwargs: _fill_like(like, like.shape, fill, **kwargs),
    aten.new_full.default: _fill_like,
    aten.fill.Scalar: lambda like, fill: _fill_like(like, like.shape, fill),
    aten.zero.default: lambda like: _fill_like(like, like.shape, 0),
    aten.copy.default: lambda like, source, *_: aten._to_copy(source, dtype=like.dtype).expand(like.shape).contiguous(),
    aten.split.Tensor: _split_evenly,
    aten.split_with_sizes.default: _split,
    aten.unbind.int: lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
    aten.stack.default: lambda tensors, dim=0: aten.cat.default([_unsqueeze(item, dim) for item in tensors], dim),
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), _squeeze),
    aten.unsqueeze.default: _unsqueeze,
    aten._unsafe_view.default: aten.view.default,
    aten.alias.default: lambda x: aten.view.default(x, x.shape),
    aten.embedding.default: lambda table, ids, padding=-1, scaled=False, sparse=False: (
        aten.index.Tensor(table, [ids]) if padding < 0 and not (scaled or sparse) else NotImplemented
    ),
    aten.addmm.default: _add_bias(aten.mm.default),
    aten.baddbmm.default: _add_bias(aten.bmm.default),
    aten.addmv.default: _add_bias(_mv),
    aten.mv.default: _mv,
    aten.addcmul.default: lambda base, left, right, value=1: base + left * right * value,
    aten.glu.default: _glu,
    aten.log_sigmoid_forward.default: lambda x: (-aten.softplus.default(-x), x),
}
