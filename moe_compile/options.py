"""Validation of the backend's options, and their frozen form."""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch._inductor

from moe_compile import torch_compat
from moe_compile.errors import OptionError, check_argument
from moe_compile.kernels import registry
from moe_compile.kernels.slots import PRIORITIES, Capacity

_CHOICES: dict[str, Collection[str]] = {
    "rounding": ("floor", "ceil"),
    "priority": PRIORITIES,
    "overflow": ("drop", "reroute"),
    "scope": ("batch", "sequence"),
    "kernels": registry.OPTION_VALUES,
    "compile_scope": ("model", "moe_layers"),
}
_FACTORS = ("capacity_factor", "eval_capacity_factor")
_MIN_VALUES = {"expert_capacity": 1, "min_capacity": 0}
_FLAGS = ("renormalize", "strict", "batch_first", "collect_routing_stats")
_NULLABLE = (*_FACTORS, "expert_capacity", "attention_mask_argument", "mode")
_OPTION_NAMES = (*_FACTORS, *_MIN_VALUES, *_CHOICES, *_FLAGS, "attention_mask_argument", "mode")
CAPACITY_OPTIONS = (*_FACTORS, *_MIN_VALUES, "rounding", "priority", "overflow", "renormalize", "scope")


@dataclass(frozen=True)
class Options:
    train_capacity: Capacity | None = None
    eval_capacity: Capacity | None = None
    kernels: str = registry.AUTO
    strict: bool = False
    inductor: Mapping[str, Any] = field(default_factory=dict)
    attention_mask_argument: str | None = "attention_mask"
    batch_first: bool = True
    compile_scope: str = "model"
    collect_routing_stats: bool = False  # statistics exclude padding, so masks are read even without a capacity

    @property
    def has_capacity(self) -> bool:
        return self.train_capacity is not None or self.eval_capacity is not None

    @property
    def requires_fusion(self) -> bool:
        """Whether a declined layer is an error."""
        return self.strict or self.has_capacity

    @property
    def fusion_requirement(self) -> str | None:
        """The option that makes a declined layer an error, as messages name it."""
        return "the capacity" if self.has_capacity else "strict=True" if self.strict else None

    def get_capacity(self, training: bool) -> Capacity | None:
        return self.train_capacity if training else self.eval_capacity


def parse_options(options: Mapping[str, Any] | None, mode: str | None = None) -> Options:
    """Validate the dict that users pass as `options`. `mode` is torch.compile's own argument."""
    if not isinstance(options, Mapping | None):
        raise OptionError(f"options must be a dict, not {type(options).__name__}")
    provided = {"mode": mode, **(options or {})}
    moe_options = {key: value for key, value in provided.items() if key in _OPTION_NAMES}
    for key, value in moe_options.items():
        _check_option(key, value)
    inductor = dict(torch._inductor.list_mode_options(moe_options["mode"] or "default"))
    inductor.update(_parse_inductor_option(key, value) for key, value in provided.items() if key not in _OPTION_NAMES)

    factors = [key for key in _FACTORS if moe_options.get(key) is not None]
    if factors and moe_options.get("expert_capacity") is not None:
        raise OptionError(f"pass either expert_capacity or {factors[0]}, not both")
    field_names = {capacity_field.name for capacity_field in dataclasses.fields(Capacity)}
    config = Capacity(**{key: value for key, value in moe_options.items() if key in field_names})

    def make_capacity(factor: float | None, training: bool) -> Capacity | None:
        if factor is None:
            return None if config.expert_capacity is None else dataclasses.replace(config, training=training)
        return dataclasses.replace(config, capacity_factor=float(str(factor)), training=training)

    train_factor, eval_factor = config.capacity_factor, moe_options.get("eval_capacity_factor", config.capacity_factor)
    return Options(
        make_capacity(train_factor, training=True),
        make_capacity(eval_factor, training=False),
        inductor=inductor,
        **{key: value for key, value in moe_options.items() if hasattr(Options, key)},
    )


def _check_option(key: str, value: Any) -> None:
    if value is None and key in _NULLABLE:
        return
    if key in _FACTORS:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        check_value(key, value, is_number and 0 < value < math.inf, "a number above 0, or None")
    elif key in _MIN_VALUES:
        check_count(key, value, _MIN_VALUES[key])
    elif key in _FLAGS:
        check_flag(key, value)
    elif key == "attention_mask_argument":
        check_value(key, value, isinstance(value, str) and value.isidentifier(), "the name of an argument, or None")
    else:
        check_choice(key, value, _CHOICES.get(key) or list(torch._inductor.list_mode_options()))


def check_value(name: str, value: Any, is_valid: bool, expected: str) -> None:
    check_argument(f"option {name}", value, is_valid, expected)


def check_flag(name: str, value: Any) -> None:
    check_value(name, value, isinstance(value, bool), "True or False")


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    is_integer = isinstance(value, int) and not isinstance(value, bool)
    check_value(name, value, is_integer and value >= minimum, f"an integer of at least {minimum}")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        expected = f"one of {', '.join(map(repr, choices))}; the nearest is {find_nearest(value, choices)!r}"
        check_value(name, value, False, expected)


def _parse_inductor_option(key: Any, value: Any) -> tuple[str, Any]:
    name, inductor_names = str(key).replace("-", "_"), torch._inductor.list_options()
    if name not in inductor_names:
        close_matches = difflib.get_close_matches(name, _OPTION_NAMES, n=1, cutoff=0.75)
        nearest_name = find_nearest(name, close_matches or [*_OPTION_NAMES, *inductor_names])
        raise OptionError(f"unknown option {key!r}; the nearest is {nearest_name!r}")
    try:
        torch_compat.check_inductor_option(name, value)
    except RuntimeError as error:
        raise OptionError(f"option {key}={value!r} is not valid: {error}") from None
    return name, value


def find_nearest(name: object, choices: Collection[str]) -> str:
    return difflib.get_close_matches(str(name), choices, n=1, cutoff=0)[0]
