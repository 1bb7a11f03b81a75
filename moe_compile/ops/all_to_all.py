"""The all-to-all exchange of expert parallelism, overlapped with the experts' computation.

Each assignment is one row. Rows for this rank's own experts form the local batch, and rows received from other ranks
form the remote batch. The forward and the backward both have this schedule:

    start sending rows -> run the local batch -> wait -> run the remote batch -> return its results -> combine

All ranks of a group must make the same calls in the same order.
"""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moe_compile.errors import MoECompileError

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by item size
_HISTORY_LENGTH = 4  # the number of earlier dispatches that predict a message size


@dataclass(frozen=True)
class ExpertParallelGroup:
    """The ranks over which a layer's experts are sharded."""

    rank: int
    size: int
    device_group: Any  # the process group that transfers the rows
    host_group: Any  # a gloo group of the same ranks, to exchange sizes without a device synchronization
    ranks_by_host: tuple[int, ...]  # for each rank of `host_group`, which is sorted, its rank in `device_group`
    # For each recent dispatch, the bytes that each rank sent to each peer under a capacity. Equal on all ranks.
    size_history: deque[list[int]] = field(default_factory=lambda: deque(maxlen=_HISTORY_LENGTH))


_groups: dict[str, ExpertParallelGroup] = {}


def register_group(process_group: Any) -> str:
    """Return the key by which graphs refer to this rank of `process_group`. Every rank of the group must call it."""
    key = f"{process_group.group_name}:{process_group.rank()}/{process_group.size()}"
    if key not in _groups or _groups[key].device_group is not process_group:
        ranks = dist.get_process_group_ranks(process_group)
        host_group: Any = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
        ranks_by_host = tuple(map(ranks.index, dist.get_process_group_ranks(host_group)))
        rank, size = process_group.rank(), process_group.size()
        _groups[key] = ExpertParallelGroup(rank, size, process_group, host_group, ranks_by_host)
    return key


def get_group(key: str) -> ExpertParallelGroup:
    return _groups[key]


class GradientMode(enum.IntEnum):
    """Which gradients a layer's backward computes. It determines the backward's collectives."""

    NONE = 0
    PARAMETERS = 1
    ALL = 2  # also those of x and the routing weights


class RankHeader(NamedTuple):
    """The metadata of a call that a rank sends with its row counts."""

    has_tokens: int  # if 0, the rank accepts the others' dtype, and any gradient mode up to its own
    has_capacity: int
    dtype_index: int
    hidden_size: int
    gradient_mode: int


class RowBatch(NamedTuple):
    """The input of a top-1 layer over this rank's experts."""

    x: Tensor  # [n, H]
    topk_ids: Tensor  # [n, 1], relative to this rank's first expert. Padding rows have the id `experts_per_rank`
    topk_weights: Tensor  # [n, 1]


class ExchangeLayout(NamedTuple):
    """The layout of one call. A slot is a row index into [the rows for each peer in rank order, the local batch]."""

    slots: Tensor  # [T, k]. An assignment without an expert has the slot count
    token_indices: Tensor  # [slot count]: each slot's token, and 0 for padding
    table: Tensor  # on the host. Row r has rank r's row count for each rank, and then its RankHeader


def run_forward(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, run_experts: Callable[[RowBatch], Sequence[Tensor]],
    group: ExpertParallelGroup, *, experts_per_rank: int, max_expert_load: int | None, has_tokens: bool,
    gradient_mode: int,
) -> list[Tensor]:  # fmt: skip
    """Return y for this rank's tokens, then the ExchangeLayout's fields, then the saved tensors of the two batches.

    `run_experts` is called on the local batch, and then on the remote batch. It returns y and the tensors to save.
    `topk_weights` has the dtype `get_weight_dtype(x.dtype)`. Without `has_tokens`, y has the other ranks' dtype.
    With a `max_expert_load`, the host reads no device memory, and does not wait before the local batch has run.
    """
    slots, row_counts = _assign_slots(topk_ids, experts_per_rank, max_expert_load, group)
    slot_count, sent_count = sum(row_counts), sum(row_counts) - row_counts[group.rank]

    def scatter_to_slots(values: Tensor, padding_value: int) -> Tensor:
        return values.new_full((slot_count + 1,), padding_value).scatter_(0, slots.flatten(), values.flatten())[:-1]

    token_indices = scatter_to_slots(torch.arange(topk_ids.numel(), device=topk_ids.device) // topk_ids.shape[1], 0)
    slot_ids = scatter_to_slots(topk_ids.long() % experts_per_rank, experts_per_rank)
    slot_weights = scatter_to_slots(topk_weights, 0)

    def gather_batch(slot_range: slice) -> RowBatch:
        rows = x.index_select(0, token_indices[slot_range])
        return RowBatch(rows, slot_ids[slot_range, None].clone(), slot_weights[slot_range, None].clone())

    header = RankHeader(has_tokens, max_expert_load is not None, _DTYPES.index(x.dtype), x.shape[1], gradient_mode)
    dispatch = _AsyncDispatch(gather_batch(slice(sent_count)), row_counts, header, group)
    if max_expert_load is None:
        dispatch.send_remainder()
        x = x.to(dispatch.dtype)
    local_y, *local_saved = run_experts(gather_batch(slice(sent_count, None)))
    if max_expert_load is not None:
        dispatch.send_remainder()
    remote_y, *remote_saved = run_experts(dispatch.wait())
    returned_y = _AllToAll(remote_y, _get_peer_row_counts(dispatch.table).T, group).wait()
    y = _gather_slots(returned_y, local_y, slots).sum(1, dtype=x.dtype)
    return [y, *ExchangeLayout(slots, token_indices, dispatch.table), *local_saved, *remote_saved]


def split_saved(saved: Sequence[Tensor]) -> tuple[ExchangeLayout, Sequence[Tensor], Sequence[Tensor]]:
    """Split the results of `run_forward` after y into the layout and the tensors of the local and remote batch."""
    layout, batches = ExchangeLayout(*saved[: len(ExchangeLayout._fields)]), saved[len(ExchangeLayout._fields) :]
    return layout, batches[: len(batches) // 2], batches[len(batches) // 2 :]


def run_backward(
    grad_y: Tensor, saved: Sequence[Tensor], run_experts: Callable[..., list[Tensor]], group: ExpertParallelGroup
) -> list[Tensor]:
    """Return the gradients of x, of the routing weights and of the parameters.

    `run_experts` maps the gradient of a batch's output and its saved tensors to that batch's gradients in the same
    order. Below `GradientMode.ALL` both omit the first two.
    """
    layout, local_saved, remote_saved = split_saved(saved)
    row_counts = _get_peer_row_counts(layout.table)
    sent_count = int(row_counts[group.rank].sum())
    transfer = _AllToAll(grad_y.index_select(0, layout.token_indices[:sent_count]), row_counts, group)
    local_grads = run_experts(grad_y.index_select(0, layout.token_indices[sent_count:]), *local_saved)
    remote_grads = run_experts(transfer.wait(), *remote_saved)
    if get_gradient_mode(layout.table) < GradientMode.ALL:
        return _accumulate_gradients(local_grads, remote_grads)

    transfer = _AllToAll(_pack_rows(*remote_grads[:2]), row_counts.T, group)
    parameter_grads = _accumulate_gradients(local_grads[2:], remote_grads[2:])
    returned_grads = _unpack_rows(transfer.wait(), grad_y.dtype, local_grads[0].shape[1])
    grad_x, grad_weights = (_gather_slots(returned_grads[index], local_grads[index], layout.slots) for index in (0, 1))
    return [grad_x.sum(1, dtype=grad_x.dtype), grad_weights.squeeze(2), *parameter_grads]


def get_weight_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the routing weights in a RowBatch whose x has `dtype`."""
    return torch.promote_types(dtype, torch.float32)


def create_table(group: ExpertParallelGroup) -> Tensor:
    """Return an uninitialized `ExchangeLayout.table`."""
    return torch.empty(group.size, group.size + len(RankHeader._fields), dtype=torch.int64, device="cpu")


def get_gradient_mode(table: Tensor) -> int:
    """Return the GradientMode that all ranks use."""
    return min(header.gradient_mode for header in _get_headers(table))


def _get_headers(table: Tensor) -> list[RankHeader]:
    return [RankHeader(*row[len(table) :]) for row in table.tolist()]


def _get_peer_row_counts(table: Tensor) -> Tensor:
    """Return [sender, receiver] row counts. The diagonal is zero, since the local batch is not sent."""
    return table[:, : len(table)].clone().fill_diagonal_(0)


def _assign_slots(
    topk_ids: Tensor, experts_per_rank: int, max_expert_load: int | None, group: ExpertParallelGroup
) -> tuple[Tensor, list[int]]:
    """Return the slots [T, k] and the row count for each rank, which with `max_expert_load` depends only on shapes."""
    flat_ids = topk_ids.flatten().long()
    owner_ranks = flat_ids // experts_per_rank
    segments = torch.where(owner_ranks == group.rank, group.size - 1, owner_ranks - (owner_ranks > group.rank).long())
    segments.masked_fill_((owner_ranks < 0) | (owner_ranks >= group.size), group.size)
    sorted_segments, order = segments.sort(stable=True)
    starts = torch.searchsorted(sorted_segments, torch.arange(group.size + 1, device=topk_ids.device))
    slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=topk_ids.device))
    if max_expert_load is None:
        row_counts = starts.diff().tolist()
        row_counts.insert(group.rank, row_counts.pop())
    else:
        row_counts = [min(experts_per_rank * max_expert_load, len(order))] * group.size
        slots += segments * row_counts[0] - starts[segments]
    return slots.masked_fill_(segments == group.size, sum(row_counts)).view(topk_ids.shape), row_counts


def _gather_slots(returned_rows: Tensor, local_rows: Tensor, slots: Tensor) -> Tensor:
    """Return each assignment's row [T, k, width], with zeros for an assignment without an expert."""
    return torch.cat([returned_rows, local_rows, local_rows.new_zeros(1, local_rows.shape[1])])[slots]


def _accumulate_gradients(totals: Sequence[Tensor], addends: Sequence[Tensor]) -> list[Tensor]:
    return [total.add_(addend) for total, addend in zip(totals, addends, strict=True)]


def _pack_rows(rows: Tensor, scalars: Tensor) -> Tensor:
    """Append the bits of `scalars` [n, m], in the routing weights' dtype, to `rows` [n, H] for a single transfer."""
    word_dtype = _INTEGER_DTYPES[rows.itemsize]
    word_count = scalars.shape[1] * scalars.itemsize // rows.itemsize
    return torch.cat([rows.view(word_dtype), scalars.flatten().view(word_dtype).view(len(rows), word_count)], dim=1)


def _unpack_rows(words: Tensor, dtype: torch.dtype, hidden_size: int) -> tuple[Tensor, Tensor]:
    """Invert `_pack_rows`. Both results are contiguous copies."""
    chunks = words.tensor_split([hidden_size], 1)
    rows, scalars = (chunk.clone(memory_format=torch.contiguous_format) for chunk in chunks)
    return rows.view(dtype), scalars.view(get_weight_dtype(dtype))


class _AllToAll:
    """An asynchronous all-to-all in which rank s sends `row_counts[s, r]` of its `rows` to rank r."""

    def __init__(self, rows: Tensor, row_counts: Tensor, group: ExpertParallelGroup) -> None:
        self.input_counts, self.output_counts = row_counts[group.rank].tolist(), row_counts[:, group.rank].tolist()
        self._output, self._work = rows.new_empty(sum(self.output_counts), *rows.shape[1:]), None
        if row_counts.any():  # all ranks have the same `row_counts`, so all of them skip the collective or none does
            # NCCL has no int16, so everything is sent as bytes.
            output_bytes, input_bytes = self._output.view(torch.uint8), rows.contiguous().view(torch.uint8)
            self._work = dist.all_to_all_single(
                output_bytes, input_bytes, self.output_counts, self.input_counts, group.device_group, async_op=True
            )

    def wait(self) -> Tensor:
        """Return the received rows in sender order. With NCCL, the current stream waits and the host does not."""
        if self._work is not None:
            self._work.wait()
        return self._output


class _AsyncDispatch:
    """Sends a RowBatch before the ranks know each other's sizes, which an all-to-all needs.

    The sizes are gathered asynchronously. Meanwhile each message's prefix is sent, at a size that every rank predicts
    from the group's `size_history`: a shorter one is padded. Once the sizes have arrived, a second all-to-all sends the
    remainder, if any message was longer. A dropless rank's prediction is zero, so its whole message is the remainder.
    """

    def __init__(self, batch: RowBatch, row_counts: list[int], header: RankHeader, group: ExpertParallelGroup) -> None:
        self._group, self.dtype, self.table = group, batch.x.dtype, create_table(group)
        local_row = torch.tensor([*row_counts, *header], dtype=torch.int64, device="cpu")
        table_rows = [self.table[rank] for rank in group.ranks_by_host]
        self._table_work: Any = dist.all_gather(table_rows, local_row, group.host_group, async_op=True)

        self._hidden_size = header.hidden_size
        scalars = torch.cat([batch.topk_weights, batch.topk_ids.to(batch.topk_weights.dtype)], dim=1)
        self._payload = _pack_rows(batch.x, scalars).flatten().view(torch.uint8)
        row_counts = [0 if rank == group.rank else row_count for rank, row_count in enumerate(row_counts)]
        self._messages = self._payload.split([row_count * self._get_row_bytes() for row_count in row_counts])

        predicted_bytes = torch.tensor([[0] * group.size, *group.size_history], device="cpu").amax(0)
        self._prefix_bytes = predicted_bytes[:, None].repeat(1, group.size).fill_diagonal_(0)
        sizes = self._prefix_bytes[group.rank].tolist()
        if sizes == list(map(len, self._messages)):
            prefixes = self._payload
        else:
            pairs = zip(self._messages, sizes, strict=True)
            prefixes = torch.cat([F.pad(message[:size], (0, max(size - len(message), 0))) for message, size in pairs])
        self._prefix = _AllToAll(prefixes, self._prefix_bytes, group)

    def send_remainder(self) -> None:
        """Wait for the table, check that the ranks agree, set `dtype`, and start sending the remaining bytes."""
        self._table_work.wait()
        headers, gradient_mode = _get_headers(self.table), get_gradient_mode(self.table)
        active_headers = [header for header in headers if header.has_tokens]
        active_settings = {(header.dtype_index, header.gradient_mode) for header in active_headers}
        is_consistent = len(active_settings) <= 1 and all(mode == gradient_mode for _, mode in active_settings)
        if len({header.hidden_size for header in headers}) > 1 or not is_consistent:
            self._prefix.wait()
            raise MoECompileError(_describe_mismatch(headers))
        if active_headers:
            self.dtype = _DTYPES[active_headers[0].dtype_index]

        self._message_bytes = _get_peer_row_counts(self.table) * self._get_row_bytes()
        max_bytes = self._message_bytes.amax(1).tolist()
        capped_bytes = [size * header.has_capacity for size, header in zip(max_bytes, headers, strict=True)]
        self._group.size_history.append(capped_bytes)
        remainders = self._payload
        if any(sizes := self._prefix.input_counts):
            remainders = torch.cat([message[size:] for message, size in zip(self._messages, sizes, strict=True)])
        self._remainder = _AllToAll(remainders, (self._message_bytes - self._prefix_bytes).clamp(min=0), self._group)

    def wait(self) -> RowBatch:
        """Return the remote batch. Its size and contents do not depend on the prediction."""
        prefixes, remainders = self._prefix.wait(), self._remainder.wait()
        sizes = self._message_bytes[:, self._group.rank].tolist()
        if sizes == self._prefix.output_counts:
            payload = prefixes
        elif sizes == self._remainder.output_counts:
            payload = remainders
        else:
            chunks = prefixes.split(self._prefix.output_counts), remainders.split(self._remainder.output_counts)
            messages = zip(*chunks, sizes, strict=True)
            payload = torch.cat([chunk for prefix, remainder, size in messages for chunk in (prefix[:size], remainder)])
        itemsize = self.dtype.itemsize
        words = payload.view(_INTEGER_DTYPES[itemsize]).view(-1, self._get_row_bytes() // itemsize)
        x, scalars = _unpack_rows(words, self.dtype, self._hidden_size)
        return RowBatch(x, scalars[:, 1:].long(), scalars[:, :1].clone(memory_format=torch.contiguous_format))

    def _get_row_bytes(self) -> int:
        """Return the size of a row: x, the routing weight, and the id in the weight's dtype."""
        return self._hidden_size * self.dtype.itemsize + 2 * get_weight_dtype(self.dtype).itemsize


def _describe_mismatch(headers: Sequence[RankHeader]) -> str:
    details = "; ".join(
        f"rank {rank}: {_DTYPES[header.dtype_index]}, hidden size {header.hidden_size}, "
        f"gradients: {GradientMode(header.gradient_mode).name.lower()}"
        for rank, header in enumerate(headers)
    )
    return (
        "the ranks of an expert-parallel layer differ in their dtype or in what needs a gradient, "
        f"or run different layers ({details})"
    )
