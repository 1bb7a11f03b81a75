"""The routing of each compiled model's latest call, under the option `collect_routing_stats`."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from moe_compile.passes.loops.layer_discovery import join_path
from moe_compile.utils.modules import get_module_paths, has_path_overlap


class RoutingRecord(NamedTuple):
    """One call of one layer. The tensors are those of `MoECall.record_routing`, and stay on their device."""

    name: str
    num_experts: int
    has_own_capacity: bool
    topk_ids: Tensor
    kept_ids: Tensor | None = None
    slot_count: Tensor | None = None


@dataclass(frozen=True)
class _RecordedCall:
    order: int
    records: Sequence[RoutingRecord]


_latest_calls: weakref.WeakKeyDictionary[object, _RecordedCall] = weakref.WeakKeyDictionary()
_call_counter = itertools.count()


def store_records(owner: object, records: Sequence[RoutingRecord]) -> None:
    """`owner` is the module that was called, or the wrapper of a function."""
    _latest_calls[owner] = _RecordedCall(next(_call_counter), records)


def find_records(owner: object) -> list[RoutingRecord] | None:
    """Return the records of the latest call of `owner`, or of each submodule that was compiled or called by itself."""
    paths = get_module_paths(owner) if isinstance(owner, nn.Module) else {owner: ""}
    calls = {path: _latest_calls[item] for item, path in paths.items() if item in _latest_calls}
    latest_paths: list[str] = []
    for path in sorted(calls, key=lambda path: -calls[path].order):
        if not any(has_path_overlap(path, other) for other in latest_paths):
            latest_paths.append(path)
    latest_records = (add_prefix(path, calls[path].records) for path in calls if path in latest_paths)
    return list(itertools.chain(*latest_records)) if calls else None


def add_prefix(path: str, records: Sequence[RoutingRecord]) -> list[RoutingRecord]:
    return [record._replace(name=join_path(path, record.name)) for record in records]
