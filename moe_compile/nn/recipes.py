"""Router presets: the settings of each published router, which a user can override."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moe_compile import options
from moe_compile.errors import OptionError


@dataclass(frozen=True)
class Recipe:
    """How a router scores, selects and balances. docs/layer.md describes each field."""

    score: str = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    jitter: float = 0.0
    noise: float = 0.0
    threshold: float = 0.0
    balance_loss: float = 0.01
    balance_first_choices: bool = False
    z_loss: float = 0.0
    bias_rate: float = 0.0


EXPERT_CHOICE = "expert_choice"
_TOP_2 = {"capacity_factor": 1.25, "eval_capacity_factor": 2.0, "priority": "choice", "balance_first_choices": True}
_PRESETS: dict[str, dict[str, Any]] = {
    "topk": {},
    "switch": {"capacity_factor": 1.25, "jitter": 0.01},
    "gshard": {**_TOP_2, "threshold": 0.5},
    "st_moe": {**_TOP_2, "threshold": 0.2, "z_loss": 0.001},
    "vmoe": {"capacity_factor": 1.05, "priority": "token", "normalize": False, "noise": 1.0},
    EXPERT_CHOICE: {"capacity_factor": 1.0, "normalize": False, "balance_loss": 0.0},
    "deepseek_v3": {
        "score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5, "balance_loss": 0.0, "bias_rate": 0.001,
    },
}  # fmt: skip
_DEFAULTS = dataclasses.asdict(Recipe())
_OPTIONS = (*options.CAPACITY_OPTIONS, "kernels")
_TOKEN_CHOICE_SETTINGS = ("normalize", "groups", "top_groups", "threshold", "balance_loss", "balance_first_choices",
                      "bias_rate", "priority", "overflow", "renormalize")  # fmt: skip


def resolve_recipe(
    router: str, num_experts: int, top_k: int, overrides: Mapping[str, Any]
) -> tuple[Recipe, options.Options]:
    """Apply `overrides` to the preset named `router`, and validate the result."""
    options.check_choice("router", router, _PRESETS)
    for key in overrides:
        if key not in _DEFAULTS and key not in _OPTIONS:
            nearest = options.find_nearest(key, [*_DEFAULTS, *_OPTIONS])
            raise OptionError(f"unknown setting {key!r}; the nearest is {nearest!r}")
    settings = dict(_PRESETS[router])
    if "capacity_factor" in overrides or overrides.get("expert_capacity") is not None:
        settings = {key: value for key, value in settings.items() if not key.endswith("capacity_factor")}
    settings.update(overrides)
    recipe = Recipe(**{key: value for key, value in settings.items() if key in _DEFAULTS})
    parsed = options.parse_options({key: value for key, value in settings.items() if key in _OPTIONS})
    _check_values(recipe)
    _check_sizes(recipe, num_experts, top_k)
    if router == "switch" and top_k != 1:
        raise OptionError(f'router="switch" is top-1, but top_k={top_k}: router="st_moe" is its top-2 successor')
    if router == EXPERT_CHOICE:
        if parsed.train_capacity is None or parsed.eval_capacity is None:
            raise OptionError(f'router="{router}" needs a capacity: it is the number of tokens that an expert selects')
        if unused_keys := [key for key in _TOKEN_CHOICE_SETTINGS if overrides.get(key)]:
            raise OptionError(f'{unused_keys[0]} has no meaning under router="{router}", where experts select tokens')
    return recipe, parsed


def _check_values(recipe: Recipe) -> None:
    options.check_choice("score", recipe.score, ("softmax", "sigmoid"))
    for name, default in _DEFAULTS.items():
        value = getattr(recipe, name)
        if isinstance(default, bool):
            options.check_flag(name, value)
        elif isinstance(default, int):
            options.check_count(name, value)
        elif isinstance(default, float):
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            options.check_value(name, value, is_number and 0 <= value < math.inf, "a number of at least 0")


def _check_sizes(recipe: Recipe, num_experts: int, top_k: int) -> None:
    if top_k > num_experts:
        raise OptionError(f"top_k={top_k} is more than num_experts={num_experts}")
    if num_experts % recipe.groups:
        raise OptionError(f"groups={recipe.groups} does not divide num_experts={num_experts}: pass a divisor as groups")
    if recipe.groups > 1 and recipe.top_groups > recipe.groups:
        raise OptionError(f"top_groups={recipe.top_groups} is more than groups={recipe.groups}")
    if top_k > (candidate_count := recipe.top_groups * (num_experts // recipe.groups)):
        raise OptionError(
            f"top_k={top_k} is more than the {candidate_count} experts in top_groups={recipe.top_groups} groups"
        )
