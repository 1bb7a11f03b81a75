"""Errors that a user can act on."""

from importlib import import_module
from types import ModuleType


class MoECompileError(RuntimeError):
    """The requested operation does not support this model or input. The message names the cause."""


class OptionError(MoECompileError, ValueError):
    """An option has an unknown name or a bad value."""


def check_argument(name: str, value: object, is_valid: bool, expected: str) -> None:
    if not is_valid:
        raise OptionError(f"{name}={value!r} is not valid: it must be {expected}")


def import_optional(module_name: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the `extra` that installs it."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise MoECompileError(
            f'this needs the package {error.name!r}: run `pip install ".[{extra}]"` in the moe-compile checkout'
        ) from error
