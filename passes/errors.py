"""The error with which a front end declines a layer."""

from __future__ import annotations

import enum
from collections.abc import Iterable

from torch.fx import Node


class Stage(enum.IntEnum):
    """The check that a candidate boundary failed. A later stage's reason is more specific to the layer."""

    BOUNDARY = enum.auto()  # y depends on other tensors than the proposed inputs
    ROUTER_DATAFLOW = enum.auto()  # an unsupported operator before the experts: the boundary may include the router
    WEIGHTED_SUM = enum.auto()  # y differs from the reference
    INDEX_DATAFLOW = enum.auto()  # a loop selects its tokens by other values than the routing
    EXPERT_DATAFLOW = enum.auto()  # an unsupported operator after an up projection
    EDGE_CASES = enum.auto()  # y equals the reference for some routings or layouts only
    DESCRIPTION = enum.auto()  # the operator cannot represent the layer


class DeclineError(Exception):
    """A layer cannot be fused with certainty.

    `reason` is shown to the user with `source`, a "file:line", or else with the source line of `node`.
    """

    def __init__(
        self, reason: str, node: Node | None = None, stage: Stage = Stage.DESCRIPTION, source: str = ""
    ) -> None:
        super().__init__(reason)
        self.reason, self.node, self.stage, self.source = reason, node, stage, source


def get_furthest_error(errors: Iterable[DeclineError], default: DeclineError) -> DeclineError:
    """Return the first of the `errors` with the latest stage, or `default` if there are none."""
    return max(errors, key=lambda error: error.stage, default=default)
