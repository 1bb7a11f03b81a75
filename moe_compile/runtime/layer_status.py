"""Pure functions that decide whether each layer of a call was fused, and which warnings or errors follow."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from moe_compile.errors import MoECompileError
from moe_compile.report import Declined
from moe_compile.utils.modules import contains_path, has_path_overlap

NOT_COMPILED = "it did not reach the backend"
NOT_IN_ONE_GRAPH = f"{NOT_COMPILED} as one graph: check it for a graph break or disabled code"
DISABLED = f"{NOT_COMPILED}, since it runs under torch.compiler.disable"
IN_DISPATCH_MODE = f"{NOT_COMPILED}, since Dynamo compiles nothing under a dispatch mode such as FlopCounterMode"
IN_TRANSFORM = "it runs inside a torch.func transform that Dynamo has not traced"
REPLACED_FORWARD = "its `forward` is replaced on the instance, so it cannot be compiled by itself"
NOT_RECOGNIZED = "it was recognized only after its first call: later calls compile it"
FRAME_LIMIT = (
    "its code has reached Dynamo's recompile limit: raise torch._dynamo.config.recompile_limit, or pass dynamic=True"
)
LAYER_LIMIT = "it has reached the recompile limit of a layer: TORCH_LOGS=recompiles lists the failing guards"

# The parameters of a fused op that a call ran. The references are weak, so that offloading can free the weights.
FusedOp = Sequence[weakref.ref[Any]]
FusedOps = Sequence[FusedOp]


class LayerStatus(enum.Enum):
    FUSED = enum.auto()
    DECLINED = enum.auto()  # it ran its original code
    SKIPPED = enum.auto()  # there is no evidence that the call reached it


Statuses = Iterable[tuple[Declined, LayerStatus]]  # each with the report that applies if the layer is declined


@dataclass(eq=False)
class KnownLayer:
    """A layer that a dry run of the entire model found."""

    module: weakref.ref[nn.Module]
    report: Declined
    lifted_module_id: int | None
    is_reached: bool  # by the dry run's inputs
    is_loop_declined: bool


@dataclass
class DiscoveryResult:
    """The result of a dry run in one grad mode and training mode. It references models weakly."""

    includes_graph_layers: bool  # False if only loop layers were searched for
    layers: list[KnownLayer] = field(default_factory=list)
    lifted_methods: set[tuple[int, str | None]] = field(default_factory=set)  # module ids and method names
    is_certain: bool = True  # whether `is_reached` is valid for an actual call with the same inputs
    is_complete: bool = True  # whether the inputs reached every possible layer
    is_random: bool = False  # whether random numbers select the layers, as in LayerDrop
    checked_calls: set[Hashable] = field(default_factory=set)  # the call keys already compared with this result


def find_unfused_layers(discovery: DiscoveryResult, fused_ops: FusedOps) -> tuple[set[KnownLayer], bool]:
    """Return the layers whose parameters no op read, and whether they outnumber the ops that match no layer.

    FSDP gathers parameters into tensors that the module does not own, so an unmatched op may belong to any layer.
    """
    first_parameters = [references[0]() if references else None for references in fused_ops]
    read_ids = {id(parameter) for parameter in first_parameters if parameter is not None}
    parameter_ids = {
        layer: set() if (module := layer.module()) is None else set(map(id, module.parameters()))
        for layer in discovery.layers
    }
    unfused = {layer for layer, ids in parameter_ids.items() if read_ids.isdisjoint(ids)}
    unnamed_count = sum(parameter is None for parameter in first_parameters)
    return unfused, len(unfused) > len(read_ids.difference(*parameter_ids.values())) + unnamed_count


def compute_statuses(discovery: DiscoveryResult, fused_ops: FusedOps | None, has_same_inputs: bool) -> Statuses:
    """Compare a call with a dry run. `fused_ops` is None if the call raised or had no tokens."""
    unfused, is_conclusive = find_unfused_layers(discovery, fused_ops or ())
    is_conclusive &= discovery.includes_graph_layers and fused_ops is not None
    for layer in discovery.layers:
        has_run = layer.is_reached and has_same_inputs
        is_declined = (has_run or not discovery.is_certain) if layer.is_loop_declined else (has_run and is_conclusive)
        if layer not in unfused:
            yield layer.report, LayerStatus.FUSED
        else:
            yield layer.report, LayerStatus.DECLINED if is_declined else LayerStatus.SKIPPED


def prefer_loop_report(discovery: DiscoveryResult, declined: Declined) -> Declined:
    """Return the report for a decline of a graph pass, whose graph may be a fragment of a declined loop."""
    for layer in discovery.layers:
        if (layer.is_loop_declined and not declined.name) or contains_path(layer.report.name, declined.name):
            return layer.report if layer.is_loop_declined else declined
    return declined


def create_diagnostics(
    statuses: Statuses, requirement: str | None, reported: Collection[Declined]
) -> dict[Declined, MoECompileError | UserWarning | None]:
    """Return an error for each declined layer if the option `requirement` needs fusion.

    Otherwise return the declines that `reported` does not cover, with one warning per layer class and reason.
    """
    diagnostics: dict[Declined, MoECompileError | UserWarning | None] = {}
    for layer in (layer for layer, status in statuses if status is LayerStatus.DECLINED):
        earlier = (*reported, *diagnostics)
        is_redundant = layer.reason == NOT_IN_ONE_GRAPH and any(
            has_path_overlap(layer.name, other.name) for other in earlier
        )
        if requirement is not None:
            message = f"{requirement} needs every MoE layer fused, but this one is declined: {layer}"
            diagnostics[layer] = MoECompileError(message)
        elif layer not in earlier and not is_redundant:
            message = f"{layer.layer_class or 'An MoE layer'} is not fused ({layer.source}): {layer.reason}"
            reasons = {other.reason for other in earlier if other.layer_class == layer.layer_class}
            is_new = not reasons or layer.reason not in (*reasons, NOT_IN_ONE_GRAPH)
            diagnostics[layer] = UserWarning(f"moe-compile: {message}") if is_new else None
    return diagnostics
