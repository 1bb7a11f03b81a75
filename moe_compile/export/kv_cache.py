"""Adapts a transformers language model to a prompt call and a decoding call, with its KV cache as tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.export.signature import ExportSignature, NamedTensors
from moe_compile.padding import compute_padding
from moe_compile.python_compat import get_signature

PAST, PRESENT, MASK = "past_key_values", "present", "attention_mask"
_TOKEN_INPUTS = ("input_ids", MASK, "position_ids")


class _StaticCacheLayer(DynamicLayer):
    """One layer's KV cache of a fixed length. `update` writes one token at `position`."""

    is_compileable = True

    def __init__(self, keys: Tensor, values: Tensor, position: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.position, self.is_initialized = keys, values, position, True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        def write_states(cache: Any, states: Tensor) -> Tensor:
            return cache.scatter(2, self.position.expand(states.shape), states)

        self.keys, self.values = write_states(self.keys, key_states), write_states(self.values, value_states)
        return self.keys, self.values

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.keys.shape[2], 0  # type: ignore[union-attr]

    def get_seq_length(self) -> Any:
        return self.position


def _get_current_position(mask: Tensor) -> Tensor:
    """Return the last position at which `mask` is nonzero in any sequence."""
    return ((mask != 0) * torch.arange(mask.shape[1])).amax((0, 1))


def _get_past_states(inputs: NamedTensors) -> list[tuple[Tensor, Tensor]]:
    layer_count = sum(name.startswith(PAST) for name in inputs) // 2
    return [(inputs[f"{PAST}.{layer}.key"], inputs[f"{PAST}.{layer}.value"]) for layer in range(layer_count)]


def _get_state_names(layer: Any) -> set[str]:
    return {name for name, state in vars(layer).items() if isinstance(state, Tensor) and state.dim()}


def _name_present_states(layers: Sequence[Any]) -> NamedTensors:
    return {
        f"{PRESENT}.{index}.{suffix}": tensor
        for index, layer in enumerate(layers)
        for suffix, tensor in (("key", layer.keys), ("value", layer.values))
    }


class CachedDecoder:
    """Builds the signatures and inputs of both graphs. The KV cache grows if `cache_length` is None, else is static."""

    def __init__(self, model: nn.Module, cache_length: int | None) -> None:
        parameters = get_signature(model.forward).parameters
        config: Any = getattr(model, "config", None)
        self._cache_keyword = next((name for name in (PAST, "cache") if name in parameters), "")
        if not hasattr(config, "get_text_config") or config.is_encoder_decoder or not self._cache_keyword:
            raise MoECompileError(
                f"{type(model).__name__} is not a transformers decoder-only language model with a KV cache: "
                "use export_onnx"
            )
        self.cache_length, self.vocab_size = cache_length, config.get_text_config().vocab_size
        self._input_names = [name for name in _TOKEN_INPUTS if name in parameters]
        self._has_cache_position = "cache_position" in parameters
        if MASK not in self._input_names:
            raise MoECompileError(f"{type(model).__name__} takes no {MASK}: use export_onnx")

    def check_cache(self, model: nn.Module) -> None:
        """Raise unless `model` returns logits and its cache consists of keys and values for every layer."""
        result = model(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=True, return_dict=True)
        if getattr(result, "logits", None) is None:
            raise MoECompileError(f"{type(model).__name__} returns no logits: load it with its language-model head")
        layers = next((cache.layers for cache in result.values() if isinstance(cache, Cache)), [])
        if not layers or any(_get_state_names(layer) != {"keys", "values"} for layer in layers):
            raise MoECompileError(
                f"the cache of {type(model).__name__} is not just keys and values for each layer: use export_onnx"
            )

    def forward(self, model: Callable[..., Any], inputs: NamedTensors, cache: Cache | None = None) -> NamedTensors:
        """Call `model` on `inputs`. The cache keeps every position, also in layers with a sliding window."""
        if cache is None:
            cache = DynamicCache()
            for keys, values in _get_past_states(inputs):
                layer = DynamicLayer()
                layer.lazy_initialization(keys, values)
                layer.keys, layer.values = keys, values
                cache.layers.append(layer)
            past_length = sum(keys.shape[2] for keys, _ in _get_past_states(inputs)[:1])
            torch_compat.assume_true(inputs[MASK].shape[1] == past_length + inputs["input_ids"].shape[1])
        kwargs: dict[str, Any] = {self._cache_keyword: cache, **{name: inputs[name] for name in self._input_names}}
        if self._has_cache_position and cache.layers and isinstance(first := cache.layers[0], _StaticCacheLayer):
            kwargs["cache_position"] = first.position[None]
        logits = model(**kwargs, use_cache=True, return_dict=True).logits
        return {"logits": logits, **_name_present_states(cache.layers)}

    def pad_to_cache_length(self, tensors: NamedTensors) -> NamedTensors:
        """Pad the attention mask and the KV cache in `tensors` to `cache_length`."""

        def pad_tensor(name: str, tensor: Tensor) -> Tensor:
            if self.cache_length is not None and name == MASK:
                return F.pad(tensor, (0, self.cache_length - tensor.shape[1]))
            if self.cache_length is not None and name.startswith((PAST, PRESENT)):
                return F.pad(tensor, (0, 0, 0, self.cache_length - tensor.shape[2]))
            return tensor

        return {name: pad_tensor(name, tensor) for name, tensor in tensors.items()}

    def create_prompt_signature(self, example: NamedTensors) -> ExportSignature:
        dynamic = {name: {0: "batch_size", 1: "sequence_length"} for name in example if self.cache_length is None}
        return ExportSignature(
            lambda *call: self.pad_to_cache_length(self.forward(*call)), example, lambda _: MASK, dynamic
        )

    def create_step_signature(self, example: NamedTensors) -> ExportSignature:
        if self.cache_length is None:
            lengths = {MASK: {1: "total_sequence_length"}}
            lengths |= {name: {2: "past_sequence_length"} for name in example if name.startswith(PAST)}
            dynamic = {name: {0: "batch_size", **lengths.get(name, {})} for name in example}
            return ExportSignature(self.forward, example, lambda _: MASK, dynamic)

        def call_model(model: Callable[..., Any], inputs: NamedTensors) -> NamedTensors:
            position = _get_current_position(inputs[MASK])
            layers: Any = [_StaticCacheLayer(*states, position) for states in _get_past_states(inputs)]
            return self.forward(model, inputs, Cache(layers=layers))

        return ExportSignature(
            call_model, self.pad_to_cache_length(example), lambda _: MASK, compute_padding_mask=_compute_step_padding
        )

    def create_random_prompt(self, batch_size: int, length: int, padded: bool = False) -> NamedTensors:
        """Return random inputs of the prompt graph. With `padded`, the first sequence is left-padded."""
        mask = torch.ones(batch_size, length, dtype=torch.long)
        mask[0, : length // 3 * padded] = 0
        tokens = torch.randint(self.vocab_size, mask.shape)
        return dict(zip(_TOKEN_INPUTS, (tokens, mask, (mask.cumsum(1) - 1).clamp(min=0)), strict=True))

    def create_random_step(self, prompt: NamedTensors, outputs: NamedTensors) -> NamedTensors:
        """Return random inputs of the decoding step after `prompt`, with a cache of the prompt's length."""
        mask = prompt[MASK]
        tokens = torch.randint(self.vocab_size, (len(mask), 1))
        inputs = (tokens, F.pad(mask, (0, 1), value=1), prompt["position_ids"][:, -1:] + 1)
        return dict(zip(_TOKEN_INPUTS, inputs, strict=True)) | {
            name.replace(PRESENT, PAST): tensor[:, :, : mask.shape[1]]
            for name, tensor in outputs.items()
            if name.startswith(PRESENT)
        }


def _compute_step_padding(mask: Tensor, batch: Tensor, name: str, batch_first: bool) -> Tensor:
    return compute_padding(mask.index_select(1, _get_current_position(mask)[None]), batch, name, batch_first)
