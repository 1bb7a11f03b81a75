"""Records an eager run as a functional graph of decomposed ATen calls, which the analysis passes read."""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from moe_compile import torch_compat
from moe_compile.passes.analysis.decompositions import DECOMPOSITIONS
from moe_compile.passes.analysis.op_table import Op, get_data_inputs, get_op_names
from moe_compile.passes.fx_utils import get_fake_value, get_numel, get_op_name, is_float
from moe_compile.passes.loops.fake_module import FakeModule, iterate_tensors
from moe_compile.passes.loops.layer_discovery import find_user_frame

aten = torch.ops.aten

RANDOM_REASON = "the layer draws random numbers after its router, as dropout does"


def opaque(*inputs: Node) -> None:
    """The node target of an input, and of a value that cannot be analyzed."""


def _decompose_repeat(x: Tensor, repeats: list[int]) -> Tensor:
    sizes = [1] * (len(repeats) - x.dim()) + list(x.shape)
    spaced = aten.view.default(x, [n for size in sizes for n in (1, size)])
    tiled = aten.expand.default(spaced, [n for pair in zip(repeats, sizes, strict=True) for n in pair])
    dense = aten.clone.default(tiled, memory_format=torch.contiguous_format)
    return aten.view.default(dense, [repeat_count * size for repeat_count, size in zip(repeats, sizes, strict=True)])


def _decompose_copy(target: Tensor, source: Tensor, *_: Any) -> Tensor:
    source = source if source.dtype == target.dtype else aten._to_copy.default(source, dtype=target.dtype)
    return source if source.shape == target.shape else aten.expand.default(source, target.shape)


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **DECOMPOSITIONS,
    aten.repeat.default: _decompose_repeat,
    aten.copy.default: _decompose_copy,
    aten.fill.Tensor: _decompose_copy,
    aten._reshape_alias.default: lambda x, size, _: aten.view.default(x, size),
}
_ACCUMULATIONS = get_op_names(Op.ACCUMULATE) | {"index_copy", "scatter"}


@dataclass(eq=False)
class TensorEntry:
    """A tensor and the node of its current value. That of a view is recomputed after each write to its root."""

    tensor: Tensor  # without its elements, if it has rows of features
    node: Node
    step: int  # in which it was made; -1 before the run
    layout: tuple[Any, ...]  # the shape, the strides and the storage offset
    parent: TensorEntry | None = None
    view: tuple[Any, tuple[Any, ...]] = (None, ())
    version: int = 0
    readers: list[Node] = field(default_factory=list)  # of a root: the nodes whose values lie in its memory

    @property
    def root(self) -> TensorEntry:
        return self if self.parent is None else self.parent.root


class OpRecorder:
    """Builds the graph. A node's meta has its "val", and its "step", call "site", source "line" and "grad" mode."""

    def __init__(
        self,
        fake_module: FakeModule,
        run: Callable[[Any, Any, Any], Any],
        max_saved_numel: int,
        feature_sizes: Collection[int],
    ) -> None:
        """`run` computes an operator. Tensors of up to `max_saved_numel` elements are cloned before a write.

        A float tensor whose last dimension is one of `feature_sizes` is recorded without its elements.
        """
        self.graph, self.step = Graph(), -1
        self.parameters: dict[Node, str] = {}
        self.writes: list[tuple[int, TensorEntry]] = []  # by step
        self.elided: set[Node] = set()  # operands that the graph omits because they, or their factors, are zero
        self._fake_module, self._run = fake_module, run
        self._max_saved_numel, self._feature_sizes = max_saved_numel, feature_sizes
        self._finalizers: list[weakref.ref[Tensor]] = []
        self._paths = {id(tensor): path for path, tensor in fake_module.tensors.items()}
        self._entries: dict[int, TensorEntry] = {}
        self._dispatch_mode = torch_compat.intercept_aten(self.record_operator)
        self._aliases: list[Tensor] = []  # keeps their ids from being reused
        self._placeholders: dict[tuple[Any, ...], Tensor] = {}
        self._zero_nodes: set[Node] = set()
        self._node_count = 0

    def get_entry(self, tensor: Tensor) -> TensorEntry:
        if id(tensor) not in self._entries:
            node = self._add_entry(tensor, self._emit_node(opaque, (), {}, tensor), step=-1).node
            if (path := self._paths.get(id(tensor))) is not None and tensor.is_floating_point():
                self.parameters[node], original = path, self._fake_module.originals[path]
                node.meta["val"] = torch.empty_strided(
                    original.shape, original.stride(), dtype=original.dtype, device="meta"
                )
                self._entries[id(tensor)].readers.clear()
        return self._entries[id(tensor)]

    def find_root(self, tensor: Tensor) -> TensorEntry | None:
        """Return the entry that owns the memory of `tensor`, or None if no operator has used `tensor`."""
        return self._entries[id(tensor)].root if id(tensor) in self._entries else None

    def get_node(self, tensor: Tensor) -> Node:
        return self._get_current_node(self.get_entry(tensor))

    def record_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten.lift_fresh.default:
            self._add_entry(args[0], self._emit_node(aten.lift_fresh.default, (), {}, args[0]))
            return args[0]
        if op is aten.detach.default and (not torch.is_grad_enabled() or _is_constant(self.get_node(args[0]))):
            op, args = aten.view.default, (args[0], args[0].shape)  # torch detaches what its factories return
        if written := torch_compat.get_written_arguments(op, args, kwargs):
            return self._record_in_place(op, args, kwargs, written)
        if (decomposition := _DECOMPOSITIONS.get(op)) is not None or torch_compat.is_composite(op):
            with self._dispatch_mode:
                result = (decomposition or op.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        node_args, node_kwargs = self._get_nodes(args, kwargs)
        result = self._run(op, args, kwargs)
        if not isinstance(result, Tensor):
            if isinstance(result, tuple | list):
                tuple_node = self._emit_node(op, node_args, node_kwargs, result)
                for index, element in enumerate(result):
                    self._add_entry(element, self._emit_node(operator.getitem, (tuple_node, index), {}, element))
            return result
        node = self._emit_call(op, node_args, node_kwargs, result)
        entry = self._add_entry(result, node)
        if op.is_view:
            entry.parent, entry.view = self.get_entry(args[0]), (op, tuple(node_args[1:]))
            entry.version = entry.root.version
            entry.root.readers.append(node)
        return result

    def _get_nodes(self, args: Any, kwargs: Any) -> Any:
        return map_aggregate((args, kwargs), lambda arg: self.get_node(arg) if isinstance(arg, Tensor) else arg)

    def _emit_call(self, op: Any, args: Any, kwargs: Any, result: Tensor) -> Node:
        """Return the node of a call, simplified for an empty expert's rows, or zeros that only give it a gradient."""
        op_name = op.overloadpacket.__name__
        operands = [arg for arg in args if isinstance(arg, Node)]
        if op_name in _ACCUMULATIONS and any(not get_numel(arg) for arg in operands[1:]):
            return args[0]
        if op_name == "cat" and result.numel():
            return self._emit_node(
                op, ([operand for operand in args[0] if get_numel(operand)], *args[1:]), kwargs, result
            )
        if not result.is_floating_point():
            return self._emit_node(op, args, kwargs, result)
        times_zero = op_name == "mul" and any(map(_is_zero, args))
        is_zero_sum = op_name == "sum" and (not get_fake_value(args[0]).numel() or _is_zero(args[0]))
        if not result.numel() or times_zero or is_zero_sum:
            self.elided.update(operands if result.numel() else ())
            return self._emit_node(aten.full.default, (list(result.shape), 0), {"dtype": result.dtype}, result)
        for addend, zero in (args, args[::-1]) if op_name == "add" and not kwargs and len(args) == 2 else ():
            value = get_fake_value(addend) if isinstance(addend, Node) else None
            matches_result = value is not None and (value.shape, value.dtype) == (result.shape, result.dtype)
            is_scalar = not isinstance(zero, Node) or not get_fake_value(zero).dim()
            if matches_result and _is_zero(zero) and is_scalar and addend.meta["grad"] == torch.is_grad_enabled():
                self.elided.update([zero] if isinstance(zero, Node) else [])
                return addend
        return self._emit_node(op, args, kwargs, result)

    def _record_in_place(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        op_name, target = op.overloadpacket.__name__, written[0]
        packet = getattr(aten, op_name[:-1], None) if op_name.endswith("_") and op.namespace == "aten" else None
        functional_op = getattr(packet, op.__name__.partition(".")[2], None)
        if functional_op is not None and functional_op.is_view:  # such as unsqueeze_
            entry = self.get_entry(target)
            entry.tensor = before = aten.alias.default(target)
            self._entries[id(before)], entry.node.meta["val"] = entry, before
            self._aliases.append(before)
            after = self._entries[id(target)] = self.get_entry(
                self.record_operator(functional_op, (before, *args[1:]), kwargs)
            )
            after.tensor = target
            return op(*args, **kwargs)
        operands = list(iterate_tensors((*args, *kwargs.values())))
        if functional_op is None or len(written) > 1:
            inputs = list(map(self.get_node, operands))
            result = self._run(op, args, kwargs)
            for tensor in written:
                self._record_write(self.get_entry(tensor), self._emit_opaque(inputs, tensor, op))
            return result
        has_one_dtype = all(operand.dtype == target.dtype for operand in operands if operand.is_floating_point())
        if op_name[:-1] in _ACCUMULATIONS and self._has_feature_rows(target) and has_one_dtype:
            # The functional form would copy all of y for each expert.
            entry, (node_args, node_kwargs) = self.get_entry(target), self._get_nodes(args, kwargs)
            self._run(op, args, kwargs)
            node = self._emit_call(functional_op, node_args, node_kwargs, target)
            if node is not node_args[0]:
                self._record_write(entry, node)
            else:
                self.writes.append((self.step, entry.root))
            return target
        result = self.record_operator(functional_op, args, kwargs)
        if result.dtype != target.dtype:
            result = self.record_operator(aten._to_copy.default, (result,), {"dtype": target.dtype})
        entry, node = self.get_entry(target), self.get_node(result)
        if (
            target.numel()
            and node is not self._get_current_node(entry)
            and not _is_same_view(entry, self.get_entry(result))
        ):
            for reader in entry.root.readers if entry.root.tensor.numel() <= self._max_saved_numel else ():
                reader.meta["val"] = self._drop_elements(get_fake_value(reader).clone())
            entry.root.readers.clear()
            self._run(aten.copy_.default, (target, result), {})
            self._record_write(entry, node)
        else:  # it may change `target` at other sizes
            self.writes.append((self.step, entry.root))
        return target

    def _record_write(self, entry: TensorEntry, node: Node) -> None:
        if entry.parent is None:
            entry.version += 1
            self.writes.append((self.step, entry))
        else:
            (op, args), parent_tensor = entry.view, entry.parent.tensor
            op_name, before = op.overloadpacket.__name__, self._get_current_node(entry.parent)
            if op_name in ("select", "slice"):
                after = self._emit_node(
                    getattr(aten, f"{op_name}_scatter").default, (before, node, *args), {}, parent_tensor
                )
            elif op_name == "view":
                after = self._emit_node(op, (node, list(parent_tensor.shape)), {}, parent_tensor)
            elif op_name == "permute":
                order = [dim % parent_tensor.dim() for dim in args[0]]
                after = self._emit_node(
                    op, (node, [order.index(dim) for dim in range(parent_tensor.dim())]), {}, parent_tensor
                )
            else:
                after = self._emit_opaque([before, node], parent_tensor, op)
            entry.root.readers.append(after)
            self._record_write(entry.parent, after)
            entry.version = entry.root.version
        entry.node = node

    def _get_current_node(self, entry: TensorEntry) -> Node:
        if entry.parent is not None and entry.version != entry.root.version:
            op, args = entry.view
            entry.node = self._emit_node(op, (self._get_current_node(entry.parent), *args), {}, entry.tensor)
            entry.node.meta["is_recomputed"] = True
            entry.version = entry.root.version
            entry.root.readers.append(entry.node)
        return entry.node

    def _emit_opaque(self, inputs: list[Node], tensor: Tensor, op: Any) -> Node:
        node = self._emit_node(opaque, tuple(inputs), {}, tensor)
        node.meta["opaque"] = f"the layer writes through `{op.overloadpacket.__name__}`, which cannot be analyzed"
        if torch.Tag.nondeterministic_seeded in op.tags:
            node.meta["opaque"] = RANDOM_REASON
        return node

    def _add_entry(self, tensor: Tensor, node: Node, step: int | None = None) -> TensorEntry:
        stored, layout = self._drop_elements(tensor), _get_layout(tensor)
        entry = self._entries[id(tensor)] = TensorEntry(stored, node, self.step if step is None else step, layout)
        if stored is not tensor:  # its memory is freed with the last reference, and its id may be reused
            self._finalizers.append(weakref.ref(tensor, functools.partial(self._entries.pop, id(tensor))))
        entry.readers += [node] * (get_fake_value(node) is tensor)
        return entry

    def _emit_node(self, target: Any, args: Any, kwargs: Any, result: Any) -> Node:
        self._node_count += 1
        node = self.graph.create_node("call_function", target, tuple(args), dict(kwargs), name=f"n{self._node_count}")
        frame = find_user_frame()
        site, line = frame and (frame.f_code, frame.f_lasti), frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"
        data_inputs = get_data_inputs(node) if get_op_name(node) != "_to_copy" else node.all_input_nodes
        if _is_zero(node) or (data_inputs and self._zero_nodes.issuperset(data_inputs)):
            self._zero_nodes.add(node)
        stored = self._drop_elements(result, node in self._zero_nodes) if isinstance(result, Tensor) else result
        node.meta.update(val=stored, step=self.step, site=site, line=line or "unknown", grad=torch.is_grad_enabled())
        return node

    def _has_feature_rows(self, tensor: Tensor) -> bool:
        return (
            tensor.dim() > 1
            and tensor.shape[-1] in self._feature_sizes
            and tensor.is_floating_point()
            and tensor.numel() > 0
        )

    def _drop_elements(self, tensor: Tensor, is_zero: bool = False) -> Tensor:
        """Return an expanded 0 or NaN in place of rows of features, whose values the analysis never reads."""
        if not self._has_feature_rows(tensor) or id(tensor) in self._paths:
            return tensor
        key = tensor.shape, tensor.dtype, tensor.device, is_zero
        if key not in self._placeholders:
            with torch_compat.outside_tracing():
                self._placeholders[key] = tensor.new_full((), 0 if is_zero else math.nan).expand(tensor.shape)
        return self._placeholders[key]


def _is_constant(node: Node) -> bool:
    return not is_float(node) or (not node.all_input_nodes and get_op_name(node) != "opaque")


def _is_zero(arg: Any) -> bool:
    if isinstance(arg, Node):
        return get_op_name(arg) == "full" and bool(arg.args[1] == 0)
    return isinstance(arg, int | float) and arg == 0


def _is_same_view(first: TensorEntry, second: TensorEntry) -> bool:
    """Return True if a copy from one to the other changes nothing, as at the end of `y[i] += z`."""
    return first.root is second.root and first.layout == second.layout


def _get_layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()
