"""Records the comparisons that a loop makes, and classifies their operands by origin.

An operand is constant if no trace gives it a value that the first trace did not, since the first trace runs every
expert and the others differ from it in sizes and routing only. A constant that meets a variable operand is a
threshold, whatever its value. A comparison with a variable operand must have both outcomes in the verified traces,
unless its operands diverge as the token count grows.
"""

from __future__ import annotations

import collections
import enum
import itertools
import math
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from moe_compile.passes.analysis.op_table import Op, get_data_inputs, has_category, is_pointwise, is_rational
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.fx_utils import get_argument, get_fake_value, get_op_name, get_shape, is_float

UNBOUNDED_COUNT = 1 << 26  # a constant from here on means "no limit"


class ComparisonKind(enum.Enum):
    CONDITION = enum.auto()  # a comparison operator on Python numbers
    COMPARISON = enum.auto()  # one of tensors, or the implicit one of a slice, a clamp or a `min`
    QUOTIENT = enum.auto()  # a rounding division, whose outcome is whether the quotient is nonzero
    REMAINDER = enum.auto()  # the same for Python's `%`
    OFFSET = enum.auto()  # a sum or a scale, which may move a threshold
    LENGTH = enum.auto()  # the end of a range, which may truncate an iteration
    BRANCH = enum.auto()  # a test of a boolean tensor
    CONJUNCTION = enum.auto()  # a mask's `&` or `any`, whose outcome is whether an element is true
    FLAG = enum.auto()  # a test of a boolean variable
    INDEX = enum.auto()  # a lookup of `left` in a table of `right` items
    IRREGULAR = enum.auto()  # any other function of `left`


_BOUND_KINDS = (ComparisonKind.COMPARISON, ComparisonKind.QUOTIENT, ComparisonKind.REMAINDER)


_timestamps = itertools.count()


class Execution(NamedTuple):
    """One execution of a comparison of two numbers."""

    timestamp: int
    left: float
    right: float
    outcome: bool


@dataclass
class Observation:
    """All executions of one comparison in one trace."""

    kind: ComparisonKind
    line: str
    left_values: set[float] = field(default_factory=set)
    right_values: set[float] = field(default_factory=set)
    outcomes: set[bool] = field(default_factory=set)
    nonzero_outcomes: set[bool] = field(default_factory=set)  # except where just one operand was 0, as an empty load is
    min_difference: float = math.inf  # of left - right
    max_difference: float = -math.inf
    execution_count: int = 0
    executions: list[Execution] = field(default_factory=list)  # of a CONDITION or a COMPARISON of two numbers
    is_tensor_operator: bool = False  # such as `==` or `<`
    is_scalar: bool = True  # no operand had several elements

    def record_execution(self, left: Any, right: Any, outcome: Any) -> None:
        """Record one execution. The arguments are numbers, or tensors that broadcast."""
        self.execution_count += 1
        if isinstance(left, Tensor) or isinstance(right, Tensor):
            left, right = (torch.as_tensor(operand).to("cpu", torch.float64) for operand in (left, right))
            differences = left - right
            self.is_scalar &= differences.numel() == 1
            if differences.numel():
                self.left_values.update(left.unique().tolist())
                self.right_values.update(right.unique().tolist())
                outcome = outcome.cpu().expand_as(differences)
                self.outcomes.update(outcome.unique().tolist())
                if len(self.nonzero_outcomes) < 2:
                    self.nonzero_outcomes.update(outcome[(left == 0) == (right == 0)].unique().tolist())
                self._add_differences(*map(float, differences.aminmax()))
        else:
            if self.kind in (ComparisonKind.CONDITION, ComparisonKind.COMPARISON):
                self.executions.append(Execution(next(_timestamps), left, right, bool(outcome)))
            self.left_values.add(left)
            self.right_values.add(right)
            self.outcomes.add(bool(outcome))
            if (left == 0) == (right == 0):
                self.nonzero_outcomes.add(bool(outcome))
            self._add_differences(left - right, left - right)

    def _add_differences(self, smallest: float, largest: float) -> None:
        self.min_difference = min(self.min_difference, smallest)
        self.max_difference = max(self.max_difference, largest)


class Observations(dict[Hashable, Observation]):
    """The comparisons of one trace, by their location in the code."""

    def record(self, key: Hashable, kind: ComparisonKind, line: str, left: Any, right: Any, outcome: Any) -> None:
        if (key, kind) not in self:
            self[key, kind] = Observation(kind, line)
        self[key, kind].record_execution(left, right, outcome)

    def record_nodes(self, nodes: Iterable[Node], data: Collection[Node]) -> None:
        """Record the comparisons that tensor operators make. `data` are the floats that derive from the tokens."""
        for node in nodes:
            operands, comparisons = map_arg(node.args, get_fake_value), _get_size_comparisons(node)
            if not any(source in data for source in node.all_input_nodes):
                comparisons += [*_get_range_comparisons(node), *_get_value_comparisons(node, operands)]
            for index, (kind, left, right, outcome) in enumerate(comparisons):
                if outcome is None:
                    outcome = left > right
                key = node.meta["site"], get_op_name(node), index
                self.record(key, kind, node.meta["line"], left, right, outcome)
                self[key, kind].is_tensor_operator = has_category(node, Op.COMPARISON)


def _get_size_comparisons(node: Node) -> list[tuple[ComparisonKind, Any, Any, Any]]:
    """Return a slice's implicit comparisons of each bound with the size of the sliced dimension."""
    if get_op_name(node) not in ("slice", "slice_scatter"):
        return []
    offset = 1 if get_op_name(node) == "slice" else 2
    size = get_shape(node.all_input_nodes[0])[get_argument(node, offset, "dim", 0)]
    start, end = get_argument(node, offset + 1, "start") or 0, get_argument(node, offset + 2, "end")
    bounds = (start, size if end is None or end >= sys.maxsize else end, get_argument(node, offset + 3, "step", 1))
    return [(ComparisonKind.COMPARISON, size, abs(bound), None) for bound in bounds]


def _get_range_comparisons(node: Node) -> list[tuple[ComparisonKind, Any, Any, Any]]:
    """Return the comparison with the value at which a result of at most 2 bytes per element overflows or rounds."""
    result = get_fake_value(node)
    if not isinstance(result, Tensor) or result.dtype.itemsize > 2 or result.dtype == torch.bool:
        return []
    if get_op_name(node) in ("full", "opaque") or (
        get_op_name(node) != "_to_copy" and get_data_inputs(node) is not None
    ):
        return []
    exact_limit = 2 / torch.finfo(result.dtype).eps if is_float(node) else torch.iinfo(result.dtype).max
    unrounded = get_fake_value(node.all_input_nodes[0]) if get_op_name(node) == "_to_copy" else result
    return [(ComparisonKind.COMPARISON, unrounded.double(), exact_limit, None)]


def _get_value_comparisons(node: Node, operands: Sequence[Any]) -> list[tuple[ComparisonKind, Any, Any, Any]]:
    op_name, result = get_op_name(node), get_fake_value(node)
    is_regular = (
        has_category(node, Op.REGULAR | Op.SELECTION | Op.SLICE)
        or is_rational(node)
        or get_data_inputs(node) is not None
    )
    if op_name in ("full", "scalar_tensor", "lift_fresh"):  # a `min`, a sort or a search may compare it with a load
        constants = result.flatten()[: 1 if op_name == "full" else None]
        return [] if result.dtype == torch.bool else [(ComparisonKind.LENGTH, 0, constants.clamp(min=0), None)]
    if op_name in ("select", "index", "index_select", "gather") and is_float(node):
        indices = map(get_fake_value, node.all_input_nodes[1:]) if op_name != "select" else operands[2:]
        return [(ComparisonKind.INDEX, index, operands[0].numel(), None) for index in indices]
    if not operands or not isinstance(first := operands[0], Tensor):
        is_irregular = not is_regular and isinstance(result, Tensor)
        return [(ComparisonKind.IRREGULAR, result.numel(), 0, False)] if is_irregular else []
    if first.dtype == torch.bool:
        if op_name in ("bitwise_and", "logical_and") and result.numel() > 0:
            return [(ComparisonKind.CONJUNCTION, 0, 0, bool(result.any()))]
        if is_regular or has_category(node, Op.ZERO_TEST) or is_pointwise(node):
            return []
    if has_category(node, Op.COMPARISON):
        return [(ComparisonKind.COMPARISON, first, operands[1], result)]
    if has_category(node, Op.BOUND):
        bounds = *operands[1:], *map_arg(node.kwargs, get_fake_value).values()
        return [(ComparisonKind.COMPARISON, first, bound, None) for bound in bounds if bound is not None]
    if has_category(node, Op.QUOTIENT | Op.MODULO) and not is_rational(node):
        return [(ComparisonKind.QUOTIENT, first, operands[1], first.abs() >= abs(operands[1]))]
    if has_category(node, Op.ZERO_TEST) or (op_name == "_to_copy" and result.dtype == torch.bool):
        return [(ComparisonKind.COMPARISON, first, 0, first != 0)]
    if has_category(node, Op.ROUNDING) or (op_name == "_to_copy" and first.is_floating_point() and not is_float(node)):
        return [(ComparisonKind.QUOTIENT, first, 1, first.abs() >= 1)]
    if op_name in ("add", "sub", "rsub", "mul", "div") and isinstance(operands[1], int | float):
        return [(ComparisonKind.OFFSET, first, get_offset(op_name in ("mul", "div"), operands[1]), None)]
    if is_regular or op_name == "_to_copy":
        return []
    sizes = [] if is_pointwise(node) else [first.numel()]
    return [
        (ComparisonKind.IRREGULAR, operand, 0, None)
        for operand in (*sizes, *operands)
        if isinstance(operand, Tensor | int)
    ]


def get_offset(is_scale: bool, constant: float) -> float:
    """Return the count at which adding `constant` to it, or scaling it by `constant`, starts to matter."""
    return 1 / abs(constant) if is_scale and 0 < abs(constant) < 1 else abs(constant)


@dataclass(frozen=True)
class TraceSummary:
    observations: Observations
    token_count: int
    is_regular: bool  # False if its ids or weights were given values that the router does not produce
    capacity: int | None  # that the loop applies itself


@dataclass(frozen=True)
class Threshold:
    count: int
    is_exact: bool  # whether loads of exactly this count must be tried, besides greater ones
    is_per_expert: bool
    is_branch: bool  # whether Python code may branch at exactly this count
    line: str = field(compare=False)


class ComparisonSite:
    """One comparison, across all traces."""

    def __init__(self, key: Hashable, traces: Sequence[TraceSummary]) -> None:
        present = [trace for trace in traces if key in trace.observations]
        self._regular = [(summary.token_count, summary.observations[key]) for summary in present if summary.is_regular]
        observations = [observation for _, observation in self._regular] or [present[0].observations[key]]
        first = observations[0]
        self.kind, self.line = first.kind, first.line
        self.is_per_expert = any(observation.execution_count > 1 for observation in observations)
        left = set().union(*(observation.left_values for observation in observations))
        right = set().union(*(observation.right_values for observation in observations))
        self._is_left_constant, self._is_right_constant = left <= first.left_values, right <= first.right_values
        self._is_unclassified = len(self._regular) == 1 and present[0] is not traces[0]
        self.is_constant = self._is_left_constant and self._is_right_constant
        self.constants = set[float]()
        self._max_variable, self._is_bounded = 0.0, False
        if self._is_left_constant != self._is_right_constant:
            self.constants, variables = (left, right) if self._is_left_constant else (right, left)
            self._max_variable = max(map(abs, variables), default=0)
            first_variables = first.right_values if self._is_left_constant else first.left_values
            self._is_bounded = self._max_variable <= max(map(abs, first_variables), default=0)
        all_observations = [trace.observations[key] for trace in present]
        nonzero_outcomes = set().union(*(item.nonzero_outcomes for item in all_observations))
        is_integral = all(float(operand).is_integer() for operand in left | right)
        is_empty_test = self.constants == {1} and is_integral and len(nonzero_outcomes) == 1
        is_trivial = self.is_constant or is_empty_test or self.constants == {0}
        # An outcome that only an expert without tokens had shows nothing about the code that it selects.
        needs_tokens = self.kind in (ComparisonKind.CONDITION, ComparisonKind.COMPARISON) and not is_trivial
        self.outcomes = nonzero_outcomes if needs_tokens else set().union(*(item.outcomes for item in all_observations))
        self._has_operands = any(item.outcomes for item in all_observations)
        self.is_size_branch = self.kind is ComparisonKind.CONDITION and not is_trivial and len(self.outcomes) == 2
        # Whether it selects code by a size, other than by whether an expert has tokens.
        is_test = self.kind is ComparisonKind.CONDITION or (
            first.is_tensor_operator and all(item.is_scalar for item in all_observations)
        )
        is_uniform = all(len(item.left_values) == len(item.right_values) == 1 for item in all_observations)
        self.is_two_way_test = is_test and len(set().union(*(item.outcomes for item in all_observations))) == 2
        self.is_size_test = not self.is_constant and (
            self.kind is ComparisonKind.REMAINDER or (self.is_two_way_test and (is_uniform or not is_trivial))
        )
        self.key, self._present = key, present
        # Whether a load meets a bound that differs between experts.
        self.has_expert_bounds = (
            needs_tokens
            and not all(item.min_difference == item.max_difference == 0 for item in all_observations)
            and not self._is_left_constant
            and not self._is_right_constant
            and any(
                min(len(item.left_values), len(item.right_values), item.execution_count) > 1
                for item in all_observations
            )
        )
        # Of the routings that may decide between two variable operands, the standard traces lack exact balance.
        self.needs_equal_loads = (
            (self.kind is ComparisonKind.CONDITION or first.is_tensor_operator)
            and len(self.outcomes) == 1
            and not (self._is_left_constant or self._is_right_constant)
            and not all(item.min_difference == item.max_difference == 0 for item in all_observations)
        )
        self.needs_empty_masks = self.kind is ComparisonKind.CONJUNCTION and False not in self.outcomes
        self.executions = [trace.observations[key].executions if key in trace.observations else [] for trace in traces]
        self._is_unconditional = key in min(traces, key=lambda trace: trace.token_count).observations
        self._max_token_count = max((token_count for token_count, _ in self._regular), default=1)

    def is_decided_by_overflow(self) -> bool:
        """Return True if it compares with the loop's capacity, or tests for a single token, which cannot overflow."""

        def has_operand(get_value: Callable[[TraceSummary], int | None]) -> bool:
            observations = [(get_value(trace), trace.observations[self.key]) for trace in self._present]
            return all({value} in (item.left_values, item.right_values) for value, item in observations)

        is_single_token_test = self.constants == {1} and has_operand(lambda trace: trace.token_count)
        return self.is_two_way_test and (is_single_token_test or has_operand(lambda trace: trace.capacity))

    def get_variable_operand(self, execution: Execution) -> float:
        return execution.right if self._is_left_constant else execution.left

    def may_have_outcome(self, value: float, outcome: bool) -> bool:
        """Return False if the traces show that a variable operand of `value` cannot give `outcome`."""
        if len(self.constants) != 1:
            return True
        (constant,) = self.constants

        def get_sign(operand: float) -> int:
            return (operand > constant) - (operand < constant)

        return not any(
            execution.outcome != outcome and get_sign(self.get_variable_operand(execution)) == get_sign(value)
            for execution in itertools.chain(*self.executions)
        )

    def is_covered(self, num_experts: int) -> bool:
        """Return True if no call can give this comparison an outcome that no trace did."""
        if self.kind in (ComparisonKind.OFFSET, ComparisonKind.LENGTH, ComparisonKind.FLAG):
            return True
        if self.kind in (ComparisonKind.BRANCH, ComparisonKind.CONJUNCTION):
            return True in self.outcomes and (self.kind is ComparisonKind.CONJUNCTION or False in self.outcomes)
        if self.kind is ComparisonKind.INDEX:  # a fixed table may have any value at an index that no trace used
            return self._is_left_constant or not self._is_right_constant
        if self.kind is ComparisonKind.IRREGULAR:
            return self.is_constant
        if len(self.outcomes) == 2 or not self._has_operands or (self.is_constant and not self._is_unclassified):
            return True
        is_linear = self._max_variable <= self._max_token_count * num_experts
        if self.constants and min(map(abs, self.constants)) >= UNBOUNDED_COUNT and is_linear:
            return True
        if self._is_bounded and self._max_variable < num_experts <= min(self.constants, default=0):
            # A range check of the ids.
            return True
        return not self._is_unclassified and self._has_diverging_operands()

    def _has_diverging_operands(self) -> bool:
        """Return True if one operand is never below the other, and no nearer to it in the longest traces."""
        if not self._is_unconditional and any(abs(constant) > 2 for constant in self.constants):
            return False  # no trace has shown the comparison at small counts
        for sign in (1, -1):
            if self._is_left_constant if sign == 1 else self._is_right_constant:
                continue  # a growing count catches up with any constant
            margins = [
                (token_count, observation.min_difference if sign == 1 else -observation.max_difference)
                for token_count, observation in self._regular
            ]
            shortest = min(token_count for token_count, _ in margins)
            is_short = [
                token_count == shortest or 2 * token_count <= self._max_token_count for token_count, _ in margins
            ]
            short_margin = min(margin for (_, margin), short in zip(margins, is_short, strict=True) if short)
            if short_margin >= 0 and all(margin >= short_margin for _, margin in margins):
                return True
        return False

    def _get_rounding_error(self) -> float:
        """Return the distance from a positive integer of a quotient's increase per token, which rounding hides."""
        divisors = set().union(*(observation.right_values for _, observation in self._regular))
        if self.kind is not ComparisonKind.QUOTIENT or len(divisors) != 1 or 0 in divisors:
            return 0
        points = sorted({(count, value) for count, observation in self._regular for value in observation.left_values})
        if len(dict(points)) == len(points):  # it may be a function of the token count
            slopes = [(v2 - v1) / (t2 - t1) for (t1, v1), (t2, v2) in itertools.pairwise(points)]
        else:
            slopes = []
        if not slopes or not math.isclose(min(slopes), max(slopes)):  # it may be proportional to a load
            slopes = [v2 - v1 for v1, v2 in itertools.pairwise(sorted({value for _, value in points}))]
        slope = abs(min(slopes, default=0) / divisors.pop())
        return abs(slope - round(slope)) if 0.5 < slope < math.inf else 0

    def get_thresholds(self, num_experts: int) -> Iterator[Threshold]:
        if (rounding_error := self._get_rounding_error()) > 1 / UNBOUNDED_COUNT:
            yield Threshold(math.ceil(1 / rounding_error), False, False, False, self.line)
        if self.kind is ComparisonKind.INDEX:
            return
        if self.kind is ComparisonKind.LENGTH:
            constants = self._regular[0][1].right_values if self._regular and self._is_right_constant else set()
            constants = {constant for constant in constants if constant > num_experts}
        else:
            constants = self.constants
        is_covered = self.is_covered(num_experts)
        min_count = 2 if is_covered else 1  # the standard traces give some expert a load of 0 and of 1
        min_count = 0 if self.is_size_branch else min_count
        for constant in map(abs, constants):
            counts = {constant}
            if self._max_variable > self._max_token_count * num_experts:  # a count of elements
                counts = {constant * self._max_token_count / self._max_variable}
            elif not is_covered and 0 < constant < 1:  # a load's fraction of the tokens
                counts = {1 / constant}
            elif not is_covered and self._max_variable:  # a fraction of the token count
                counts.add(constant * self._max_token_count / self._max_variable)
            for count in (count for count in counts if min_count < count < UNBOUNDED_COUNT):
                # A remainder returns to zero at exactly its divisor.
                is_exact = self.kind is not ComparisonKind.LENGTH
                is_branch = self.kind in (ComparisonKind.CONDITION, ComparisonKind.REMAINDER)
                yield Threshold(math.ceil(count), is_exact, self.is_per_expert, is_branch, self.line)


def find_sites(traces: Sequence[TraceSummary]) -> list[ComparisonSite]:
    """Return each comparison of `traces`. `traces[0]` must run every expert."""
    return [ComparisonSite(key, traces) for key in dict.fromkeys(key for trace in traces for key in trace.observations)]


def _is_feasible(conditions: Sequence[tuple[ComparisonSite, bool]]) -> bool:
    """Return False if no value of the variable operand that the sites share gives each of them its outcome."""
    constants = {0.0}.union(*(site.constants for site, _ in conditions))
    return any(
        all(site.may_have_outcome(value, outcome) for site, outcome in conditions)
        for constant in constants
        for value in (math.nextafter(constant, -math.inf), constant, math.nextafter(constant, math.inf))
    )


def _is_decided_by(site: ComparisonSite, branch: ComparisonSite) -> bool:
    """Return True if `site` runs only after one outcome of `branch`, which determines its own outcome."""
    if len(site.outcomes) != 1 or not any(site.executions):
        return False
    return any(
        all(
            set(map(site.get_variable_operand, executions))
            == {branch.get_variable_operand(item) for item in branch_executions if item.outcome == outcome}
            for executions, branch_executions in zip(site.executions, branch.executions, strict=True)
        )
        and not _is_feasible([(branch, outcome), (site, False in site.outcomes)])
        for outcome in (False, True)
    )


def _iterate_paths(branches: Sequence[ComparisonSite]) -> Iterator[dict[ComparisonSite, Execution]]:
    """Yield the executions of `branches` in each iteration of each trace, after those that run once per call."""
    for trace_executions in zip(*(site.executions for site in branches), strict=True):
        sites = {item: site for site, items in zip(branches, trace_executions, strict=True) for item in items}
        prefix = {sites[item]: item for item in sorted(sites) if not sites[item].is_per_expert}
        path: dict[ComparisonSite, Execution] = {}
        for execution in (item for item in sorted(sites) if sites[item].is_per_expert):
            if sites[execution] in path:
                yield prefix | path
                path = {}
            path[sites[execution]] = execution
        yield prefix | path


def _covers_all_paths(branches: Sequence[ComparisonSite]) -> bool:
    """Return True if each of `branches` had each feasible outcome after each sequence of outcomes of the others."""
    paths = list(_iterate_paths(branches))
    if len({next((site for site in path if site.is_per_expert), None) for path in paths} - {None}) > 1:
        return False  # the start of an iteration is ambiguous
    outcomes = collections.defaultdict(set)  # by the preceding outcomes and the site
    for path in paths:
        if all((item.left == 0) == (item.right == 0) for item in path.values()):  # or the expert had no tokens
            conditions = [(site, execution.outcome) for site, execution in path.items()]
            for index, (site, outcome) in enumerate(conditions):
                outcomes[tuple(conditions[:index]), site].add(outcome)

    def has_same_operand(first: ComparisonSite, second: ComparisonSite) -> bool:
        return all(
            first.get_variable_operand(path[first]) == second.get_variable_operand(path[second])
            for path in paths
            if first in path and second in path
        )

    return {site for _, site in outcomes} == set(branches) and not any(
        _is_feasible([*(condition for condition in prefix if has_same_operand(condition[0], site)), (site, outcome)])
        for (prefix, site), observed in outcomes.items()
        for outcome in {False, True} - observed
    )


def check_coverage(sites: Sequence[ComparisonSite], num_experts: int, has_capacity: bool) -> None:
    """Raise DeclineError if some call could take a path through the loop that no trace took."""
    branches = [site for site in sites if site.is_size_branch]
    for site in sites:
        if not site.is_covered(num_experts) and not any(_is_decided_by(site, branch) for branch in branches):
            raise DeclineError(
                "the loop has a branch or a bound that depends on sizes, and that no trace took", source=site.line
            )
        # An outcome that was traced only below the capacity does not show whether its code applies the capacity.
        if has_capacity and site.is_size_test and not site.is_decided_by_overflow():
            raise DeclineError("the loop has a capacity and another branch that depends on sizes", source=site.line)
    if len(branches) > 1 and not _covers_all_paths(branches):
        reason = "the loop has two branches that depend on sizes, and no trace took every combination"
        raise DeclineError(reason, source=branches[1].line)
    variable = [site for site in sites if site.kind in _BOUND_KINDS and not site.is_constant]
    bounds = [site for site in variable if len(site.outcomes) == 2 and site.constants != {0}]
    for site in sites if branches or len(bounds) > 1 else ():
        if site.kind is ComparisonKind.FLAG and len(site.outcomes) == 1:
            raise DeclineError(
                "the loop has a branch that no trace took, and that may depend on sizes", source=site.line
            )
