"""The frozen description of a layer's experts: the interface between the front ends and the kernels.

    hidden = activation(ups[0](x), ups[1](x), ...)        one up projection, or two for a gated expert
    y[t]   = Σⱼ topk_weights[t, j] · down(hidden)         with the expert topk_ids[t, j]

With `score_first` the routing weight scales x instead of the result. The tensors are passed separately, as a
flat list `params` of contiguous tensors. An id outside [0, E) means no expert.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Ref:
    """A value of an activation. Its inputs are numbered first, then the result of each step."""

    index: int


@dataclass(frozen=True)
class Step:
    """One pointwise ATen call, such as `Step("clamp.default", (Ref(0), None, 7.0))`."""

    op: str  # "name.overload" in torch.ops.aten
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()

    def map_arguments(self, function: Callable[[Any], Any]) -> Step:
        kwargs = tuple((key, function(arg)) for key, arg in self.kwargs)
        return Step(self.op, tuple(map(function, self.args)), kwargs)


@dataclass(frozen=True)
class Activation:
    """The pointwise function between an expert's matmuls. Its result is its last value."""

    arity: int
    steps: tuple[Step, ...]

    def __call__(self, *inputs: Tensor) -> Tensor:
        values = list(inputs)

        def resolve_arg(arg: Any) -> Any:
            return values[arg.index] if isinstance(arg, Ref) else arg

        for step in self.steps:
            name, overload = step.op.split(".")
            op = getattr(getattr(torch.ops.aten, name), overload)
            values.append(op(*map(resolve_arg, step.args), **{key: resolve_arg(arg) for key, arg in step.kwargs}))
        return values[-1]


@dataclass(frozen=True)
class ExpertWeight:
    """A strided view of `params`: one weight matrix or bias of every expert. Offsets and strides count elements.

    Stacked experts are all in `params[param_index]`, `expert_stride` apart. Without an `expert_stride`, expert e is in
    `params[param_index + e]`. Views of one tensor never overlap. Other modules access both layouts by these methods.
    """

    param_index: int
    shape: tuple[int, ...]  # (out, in) of a matrix, (out,) of a bias
    strides: tuple[int, ...]
    offset: int = 0
    expert_stride: int | None = None

    @property
    def is_stacked(self) -> bool:
        return self.expert_stride is not None

    @property
    def expert_steps(self) -> tuple[int, int]:
        """The increments of the index in `params` and of the offset, from one expert to the next."""
        return (1, 0) if self.expert_stride is None else (0, self.expert_stride)

    def get_param_indices(self, num_experts: int) -> range:
        """Return the indices of the tensors in `params` that this weight reads."""
        return range(self.param_index, self.param_index + (1 if self.is_stacked else num_experts))

    def select(self, params: Sequence[Tensor], expert: int) -> Tensor:
        """Return one expert's matrix or bias, as a view."""
        index_step, offset_step = self.expert_steps
        source = params[self.param_index + expert * index_step]
        return _make_view(source, self.shape, self.strides, self.offset + expert * offset_step)

    def unbind(self, params: Sequence[Tensor], num_experts: int) -> Sequence[Tensor]:
        """Return `select` of each expert. Autograd allocates the gradient of a stacked parameter only once."""
        if self.is_stacked:
            return self.stack(params, num_experts).unbind()
        return [self.select(params, expert) for expert in range(num_experts)]

    def stack(self, params: Sequence[Tensor], num_experts: int) -> Tensor:
        """Return all experts as [E, *shape]: a view of stacked weights, a copy of per-expert ones."""
        if self.expert_stride is None:
            return torch.stack(list(self.unbind(params, num_experts)))
        shape, strides = (num_experts, *self.shape), (self.expert_stride, *self.strides)
        return _make_view(params[self.param_index], shape, strides, self.offset)

    def allocate_gradient(self, params: Sequence[Tensor], num_experts: int) -> Tensor:
        """Return one uninitialized buffer for the gradients of this weight's parameters, stacked if per-expert."""
        source = params[self.param_index]
        return source.new_empty(source.shape if self.is_stacked else (num_experts, *source.shape))

    def view_gradient(self, buffer: Tensor, params: Sequence[Tensor], num_experts: int) -> Tensor:
        """Return this weight's view [E, *shape] of a buffer from `allocate_gradient`."""
        expert_stride = self.expert_stride or params[self.param_index].numel()
        return _make_view(buffer, (num_experts, *self.shape), (expert_stride, *self.strides), self.offset)

    def split_gradient(self, buffer: Tensor) -> Sequence[Tensor]:
        """Return the gradient of each of this weight's parameters, as views of a buffer from `allocate_gradient`."""
        return [buffer] if self.is_stacked else buffer.unbind()


def cast_parameters(params: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return `params` contiguous and in `dtype`, as ExpertWeight requires. A tensor that is both is not copied."""
    return [param.to(dtype).contiguous() for param in params]


def _make_view(source: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    # The slice keeps the storage offset out of traced graphs, where it could change between calls.
    return (source.view(-1)[offset:] if offset else source).as_strided(shape, strides)


@dataclass(frozen=True)
class Projection:
    weight: ExpertWeight
    bias: ExpertWeight | None = None


@dataclass(frozen=True)
class ExpertsSpec:
    """The structure and the weight layout of a layer's experts."""

    num_experts: int
    ups: tuple[Projection, ...]  # weights [I, H], one for each input of the activation
    activation: Activation
    down: Projection  # weight [out_features, I]
    score_first: bool = False  # the user's code scales x by the routing weight
    score_hidden: bool = False  # the user's code scales `hidden` by the routing weight; `down` then has no bias
    skips_unused: bool = False  # the layer's code leaves the gradients of an expert without assignments at None

    def requires_scaled_hidden(self, dtype: torch.dtype) -> bool:
        """Return whether a target must scale `hidden`. The order matters only in float16, which may overflow."""
        return self.score_hidden and dtype == torch.float16

    def requires_scaled_output(self, dtype: torch.dtype) -> bool:
        """Return whether a target must scale the result of `down`, and in a backward its gradient."""
        return not (self.score_first or self.score_hidden) and dtype == torch.float16

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """Cached, since kernels look up a spec on every call. It hashes only integers, so pickling preserves it."""
        layouts = ((weight.offset, weight.shape) for weight in self.get_weights())
        return hash((self.num_experts, len(self.activation.steps), *layouts))

    @property
    def in_features(self) -> int:
        return self.ups[0].weight.shape[1]

    @property
    def intermediate_size(self) -> int:
        return self.down.weight.shape[1]

    @property
    def out_features(self) -> int:
        return self.down.weight.shape[0]

    def get_weights(self) -> Iterator[ExpertWeight]:
        for projection in (*self.ups, self.down):
            yield projection.weight
            if projection.bias is not None:
                yield projection.bias

    def get_weights_by_param_index(self) -> dict[int, ExpertWeight]:
        """Return one weight for each distinct `param_index`. Weights that share it read the same parameters."""
        return {weight.param_index: weight for weight in self.get_weights()}

    def encode(self) -> str:
        """Return the JSON that operators take. It includes the source digest, so Inductor's cache keys do too."""
        return json.dumps([compute_source_digest(), self], default=_to_json, separators=(",", ":"))


def describe_stacked_experts(E: int, H: int, I: int, activation: Activation) -> ExpertsSpec:
    """Describe `params` of shapes [E, arity·I, H], with the gate's rows first, and [E, H, I]."""
    arity = activation.arity
    ups = tuple(Projection(ExpertWeight(0, (I, H), (H, 1), index * I * H, arity * I * H)) for index in range(arity))
    return ExpertsSpec(E, ups, activation, Projection(ExpertWeight(1, (H, I), (I, 1), 0, H * I)))


@functools.lru_cache(maxsize=256)
def decode_spec(text: str) -> ExpertsSpec:
    """Invert `ExpertsSpec.encode`."""
    return _from_json(json.loads(text)[1])


# Saved programs and pickles store these tags, and each class's fields by position. A renamed class keeps its tag.
_JSON_TAGS: dict[type, str] = {
    Ref: "Ref",
    Step: "Step",
    Activation: "Activation",
    ExpertWeight: "Window",
    Projection: "Projection",
    ExpertsSpec: "Experts",
}
_CLASSES_BY_TAG = {tag: tagged_class for tagged_class, tag in _JSON_TAGS.items()}


def _to_json(instance: Any) -> dict[str, list[Any]]:
    return {_JSON_TAGS[type(instance)]: [getattr(instance, field.name) for field in dataclasses.fields(instance)]}


def _from_json(value: Any) -> Any:
    if isinstance(value, dict):
        ((tag, fields),) = value.items()
        return _CLASSES_BY_TAG[tag](*map(_from_json, fields))
    return tuple(map(_from_json, value)) if isinstance(value, list) else value


@functools.cache
def compute_source_digest() -> str:
    """Return a hash of the package's source, on which traced graphs depend."""
    directories = Path(__file__).parent.walk(follow_symlinks=True)  # `kernels` and `passes` are links in a checkout
    digest = hashlib.sha256()
    for file in sorted(directory / name for directory, _, names in directories for name in names):
        if file.suffix == ".py":
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
