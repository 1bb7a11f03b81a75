"""Finds the arguments of a call that describe its tokens: attention masks, and the boundaries of packed documents."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from moe_compile.errors import OptionError
from moe_compile.options import Options
from moe_compile.python_compat import get_signature

POSITION_IDS = "position_ids"
DOCUMENT_OFFSETS = "cu_seq_lens_q"  # this and the next are transformers' arguments for varlen attention
_MAX_DOCUMENT_LENGTH = "max_length_q"
DECODER_PREFIX = "decoder_"


@dataclass(slots=True)
class TokenArguments:
    """The arguments of one call, by name."""

    masks: Mapping[str, Any] = field(default_factory=dict)
    boundaries: Mapping[str, Tensor] = field(default_factory=dict)  # of documents; empty unless the scope needs them
    inputs: Sequence[Tensor] = ()  # the other tensors with two or more dimensions, in the order of the signature
    input_grid: tuple[int, int] | None = None  # (sequence count, length) of `inputs[0]`, if known
    is_packed_decoding: bool = False
    guard_key: Hashable = None  # the properties of these arguments that affect lowering
    _copy: TokenArguments | None = None

    def copy_tensors(self) -> TokenArguments:
        """Return a copy that later writes to the masks and boundaries do not change. It is made only once."""
        if self._copy is None:
            masks, boundaries = (
                {name: item.clone() if isinstance(item, Tensor) else item for name, item in table.items()}
                for table in (self.masks, self.boundaries)
            )
            self._copy = replace(self, masks=masks, boundaries=boundaries)
        return self._copy


def is_in_decoder(layer_path: str) -> bool:
    return "decoder" in layer_path.split(".")


class ArgumentReader:
    """Maps the arguments of calls of `forward` to their names."""

    def __init__(self, forward: Callable[..., Any], mask_name: str | None, batch_first: bool = True) -> None:
        try:
            parameters = list(get_signature(forward).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        self._names = [parameter.name for parameter in parameters]
        self._positional_names = [item.name for item in parameters if item.kind <= item.POSITIONAL_OR_KEYWORD]
        takes_keywords = not parameters or parameters[-1].kind is parameters[-1].VAR_KEYWORD
        if mask_name not in (None, Options.attention_mask_argument, *self._names) and not takes_keywords:
            raise OptionError(
                f"option attention_mask_argument={mask_name!r} is not valid: the model's arguments are "
                f"{', '.join(self._names)}"
            )
        self._mask_name, self._batch_first = mask_name, batch_first
        self._mask_names = () if mask_name is None else (mask_name, DECODER_PREFIX + mask_name)
        self.has_decoder = DECODER_PREFIX + (mask_name or "attention_mask") in self._names

    def get_prefix(self, layer_path: str) -> str:
        """Return the name prefix of the arguments that describe the tokens of the layer at `layer_path`."""
        return DECODER_PREFIX if self.has_decoder and is_in_decoder(layer_path) else ""

    def get_mask_name(self, layer_path: str) -> str | None:
        return self._mask_name and self.get_prefix(layer_path) + self._mask_name

    def read(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], with_documents: bool = False) -> TokenArguments:
        named_args = dict(zip(self._positional_names, args, strict=False))
        unnamed_args = args[len(named_args) :]
        if kwargs:
            named_args |= {name: kwargs[name] for name in self._names if name in kwargs} | kwargs  # type: ignore[operator]
        masks = {}
        for name in self._mask_names:
            mask = named_args.pop(name, None)
            if isinstance(mask, dict):  # one mask per attention type
                mask = mask.get("full_attention", next(iter(mask.values()), None))
            if mask is not None:
                masks[name] = mask
        boundary_names = (POSITION_IDS, DECODER_PREFIX + POSITION_IDS, DOCUMENT_OFFSETS) if with_documents else ()
        boundaries = {name: named_args[name] for name in boundary_names if isinstance(named_args.get(name), Tensor)}
        inputs = [item for item in (*unnamed_args, *named_args.values()) if isinstance(item, Tensor) and item.dim() > 1]
        grid = self._get_input_grid(inputs[0]) if inputs else None
        max_length = named_args.get(_MAX_DOCUMENT_LENGTH)
        is_packed_decoding = isinstance(max_length, int) and max_length == 1
        guard_key = (*masks, *boundaries, grid and grid[1] == 1)
        return TokenArguments(masks, boundaries, inputs, grid, is_packed_decoding, guard_key)

    def _get_input_grid(self, tensor: Tensor) -> tuple[int, int] | None:
        """Return (sequence count, length) for 2-D token ids or 3-D activations, and otherwise None."""
        if tensor.is_nested or tensor.dim() != (3 if tensor.is_floating_point() else 2):
            return None
        rows, columns = tensor.shape[:2]
        return (rows, columns) if self._batch_first or tensor.dim() == 2 else (columns, rows)
