"""The argparse types of the command-line arguments."""

from __future__ import annotations

import argparse
import codecs
import contextlib
import json
import math
from collections.abc import Callable
from typing import Any


def _create_type(
    description: str, convert: Callable[[str], Any], is_valid: Callable[[Any], bool] = lambda _: True
) -> Callable[[str], Any]:
    """Return an argparse type, whose error says that the text is not `description`."""

    def parse_argument(text: str) -> Any:
        with contextlib.suppress(ValueError, LookupError):
            if is_valid(value := convert(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {description}")

    return parse_argument


def _parse_fraction(text: str) -> float:
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def _parse_option(text: str) -> tuple[str, Any]:
    key, value = text.split("=", 1)
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key, value


def parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


parse_count = _create_type("a positive integer", int, lambda count: count >= 1)
parse_seconds = _create_type("a number of seconds", float, lambda seconds: 0 <= seconds < math.inf)
parse_fraction = _create_type(
    "a fraction below 1, such as 0.001 or 0.1%", _parse_fraction, lambda value: 0 <= value < 1
)
parse_numbers = _create_type("a list of numbers, such as 1,1.25,2", lambda text: list(map(float, text.split(","))))
parse_encoding = _create_type("an encoding", lambda name: codecs.lookup(name).name)
parse_option = _create_type("of the form KEY=VALUE", _parse_option, lambda option: option[0] != "")
