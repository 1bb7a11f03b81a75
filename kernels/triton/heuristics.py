"""Tile heuristics: pure functions of the layer's shape and the device properties, and the tile table's JSON file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from moe_compile.kernels.integer_math import divide_up


class Tile(NamedTuple):
    """The configuration of one GEMM: a [block_m, block_n] accumulator, and `block_k` reduction elements per iteration.

    In the tier "gemv", `block_m` is the number of a token's experts per iteration, and `stages` is an unroll factor.
    """

    block_m: int
    block_n: int  # of gate and up together
    block_k: int
    warps: int
    stages: int
    group: int = 1  # GROUP_M: row blocks that run concurrently, and so share weights in L2
    tma: bool = False
    persistent: bool = False  # use the kernel in `persistent_gemm`, if it supports the layer


class LayerTiles(NamedTuple):
    """The tile of each GEMM. The first three share the sort's blocks, so their `block_m` and `group` are equal."""

    up: Tile
    down: Tile  # also the gradient of x
    hidden: Tile  # the gradient of the pre-activations
    weight: Tile  # the gradient of the weights


TileTable = Mapping[str, LayerTiles]

# The mean load selects the tier. "gemv" is the path without a sort.
TIERS = ("gemv", "decode", "small", "medium", "large")
GEMV_MAX_LOAD, SMALL_MAX_LOAD, MEDIUM_MAX_LOAD = 0.5, 8, 64
DECODE_MAX_ASSIGNMENTS = 128
STORE_N = 64  # the columns of one TMA store in a persistent kernel
_JSON_KEYS = {"block_m": "rows", "block_n": "columns", "block_k": "depth"}  # other fields are stored by their names


def _make_tiles(forward: Tile, weight: Tile, hidden: Tile | None = None) -> LayerTiles:
    return LayerTiles(forward, forward, hidden or forward, weight)


_GEMV = LayerTiles(Tile(1, 8, 1024, 4, 2), Tile(8, 2, 256, 4, 4), Tile(1, 16, 16, 4, 2), Tile(64, 128, 16, 4, 2))
_SM80 = {
    "gemv": _GEMV,
    "decode": _make_tiles(Tile(16, 64, 128, 4, 4), Tile(64, 128, 16, 4, 2)),
    "small": _make_tiles(Tile(16, 128, 128, 4, 3, 4), Tile(64, 128, 16, 4, 2)),
    "medium": _make_tiles(Tile(64, 128, 64, 4, 4, 4), Tile(64, 128, 32, 4, 3), Tile(64, 64, 64, 4, 4, 4)),
    "large": _make_tiles(Tile(128, 128, 64, 8, 4, 8), Tile(128, 128, 64, 8, 3)),
}
_SM90 = {
    **_SM80,
    "small": _make_tiles(Tile(16, 128, 128, 4, 4, 4), Tile(64, 128, 16, 4, 2)),
    "medium": _make_tiles(Tile(64, 128, 64, 4, 4, 4, True), Tile(128, 128, 32, 8, 3)),
    "large": _make_tiles(
        Tile(128, 256, 64, 8, 4, 8, True), Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 4, 3, 8, True)
    ),
}
DEFAULT_TABLES: dict[str, TileTable] = {
    "sm80": _SM80,
    "sm90": _SM90,
    "sm100": _SM90,
    "gfx942": {
        "gemv": _GEMV,
        "decode": _make_tiles(Tile(16, 64, 128, 2, 2), Tile(64, 128, 16, 4, 2)),
        "small": _make_tiles(Tile(16, 128, 128, 4, 2, 4), Tile(64, 128, 16, 4, 2)),
        "medium": _make_tiles(Tile(64, 128, 64, 4, 2, 4), Tile(64, 128, 32, 4, 2)),
        "large": _make_tiles(Tile(128, 256, 64, 8, 2, 4), Tile(128, 128, 64, 8, 2), Tile(128, 128, 64, 8, 2, 4)),
    },
}


@dataclass(frozen=True, eq=False)
class DeviceProperties:
    arch: str  # a key of DEFAULT_TABLES
    num_sms: int
    max_shared_memory: int  # bytes per program
    table: TileTable

    @property
    def has_tma(self) -> bool:
        """These architectures also support programmatic dependent launch."""
        return self.arch in ("sm90", "sm100")


class LayerShape(NamedTuple):
    """The properties of a layer on which the tile heuristics depend."""

    num_experts: int
    input_size: int
    intermediate_size: int
    output_size: int
    arity: int
    itemsize: int
    precision: str  # of tl.dot on fp32: "ieee" or "tf32"
    has_long_activation: bool = False
    top_k: int = 1
    k_major: tuple[bool, bool] = (True, True)  # whether K is contiguous in the up and in the down weights
    tma_addressable: bool = False  # TMA can address every weight and every activation buffer


def next_power_of_two(size: int) -> int:
    """Return the smallest power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def choose_tier(assignment_count: int, slot_count: int, num_experts: int, training: bool) -> str:
    mean_load = min(assignment_count, slot_count) / num_experts
    if assignment_count <= GEMV_MAX_LOAD * num_experts and not training:
        return "gemv"
    if assignment_count <= DECODE_MAX_ASSIGNMENTS and mean_load <= SMALL_MAX_LOAD and not training:
        return "decode"
    return "small" if mean_load <= SMALL_MAX_LOAD else "medium" if mean_load <= MEDIUM_MAX_LOAD else "large"


def choose_tiles(gpu: DeviceProperties, shape: LayerShape, tier: str, row_count: int) -> LayerTiles:
    """Return the tiles of `tier`, fitted to `shape` and `gpu`. `row_count` is the maximum number of used slots."""
    _, H, I, H_out, arity, *_ = shape
    tiles = gpu.table[tier]
    if tier == "gemv":
        up = _fit_gemv(tiles.up, gpu, row_count, 1, arity, I, H, shape.k_major[0])
        down = _fit_gemv(tiles.down, gpu, row_count // shape.top_k, shape.top_k, 1, H_out, I, shape.k_major[1])
        return tiles._replace(up=up, down=down)
    up, down, hidden, weight = tiles
    if shape.has_long_activation and hidden.block_m * hidden.block_n > 64 * 32 * hidden.warps:
        hidden = hidden._replace(warps=2 * hidden.warps)  # fewer accumulator registers per thread
    # Rounded, so that all token counts share a few compiled kernels.
    block_count = next_power_of_two(max(min(row_count, shape.num_experts), row_count // up.block_m))
    weight = weight._replace(block_n=min(weight.block_n, max(16, next_power_of_two(max(H, H_out)))))
    return LayerTiles(
        _fit_resources(_fit_block_n(up, gpu, block_count, arity * I, 16 * arity), gpu, shape, H),
        _fit_resources(_fit_block_n(down, gpu, block_count, max(H_out, H), 16), gpu, shape, I),
        _fit_resources(_fit_block_n(hidden, gpu, block_count, I, 16), gpu, shape, H_out),
        _fit_resources(weight, gpu, shape, None),
    )


def _fit_gemv(
    tile: Tile, gpu: DeviceProperties, row_count: int, expert_count: int, matrix_count: int, N: int,
    K: int, k_major: bool,
) -> Tile:  # fmt: skip
    """Reshape a "gemv" tile for [row_count, N] outputs, each from `matrix_count` weights of `expert_count` experts."""
    element_count = tile.block_m * tile.block_n * tile.block_k
    max_block_m = expert_count & -expert_count if expert_count % 2 == 0 else next_power_of_two(expert_count)
    block_m = min(tile.block_m, max_block_m)
    if k_major:
        block_k = max(1, min(element_count // (block_m * max(tile.block_n, matrix_count)), next_power_of_two(K)))
        # Avoid a last iteration that is mostly masked.
        while block_k > 128 and 8 * divide_up(K, block_k) * block_k > 9 * K:
            block_k //= 2
        block_n = element_count // (block_m * block_k)
    else:  # N is contiguous: read entire cache lines, unless that leaves SMs idle
        block_n = 64
        while block_n > 16 and row_count * divide_up(N, block_n) < 2 * gpu.num_sms:
            block_n //= 2
        tile, block_n = tile._replace(warps=min(2 * tile.warps, 8), stages=1), block_n * matrix_count
        block_k = max(1, min(2 * element_count // (block_m * block_n), next_power_of_two(K)))
    block_n = max(matrix_count, min(block_n, matrix_count * next_power_of_two(N)))
    stages = min(tile.stages, divide_up(K, block_k))
    return tile._replace(block_m=block_m, block_n=block_n, block_k=block_k, stages=stages)


def _fit_block_n(tile: Tile, gpu: DeviceProperties, block_count: int, N: int, min_block_n: int) -> Tile:
    """Reduce `block_n` if it exceeds N, or if the grid would leave SMs idle."""
    block_n, block_k = tile.block_n, tile.block_k
    if tile.block_m == 16:  # memory-bound: a second program on each SM keeps more loads in flight
        while block_n > min_block_n and block_count * divide_up(N, block_n) < 2 * gpu.num_sms:
            block_n, block_k = block_n // 2, min(2 * block_k, 256)
    else:
        while block_n > 64 and block_count * divide_up(N, block_n) < gpu.num_sms:
            block_n //= 2
    return tile._replace(block_n=max(min_block_n, min(block_n, next_power_of_two(N))), block_k=block_k)


def _fit_resources(tile: Tile, gpu: DeviceProperties, shape: LayerShape, K: int | None) -> Tile:
    """Shrink `tile` to the reduction size K, and to fit the registers and shared memory at this dtype."""
    has_tma = gpu.has_tma and shape.itemsize == 2
    is_persistent = tile.persistent and has_tma and shape.tma_addressable and tile.block_n >= 2 * STORE_N
    tile = tile._replace(tma=tile.tma and has_tma, persistent=is_persistent)
    if shape.itemsize == 4:
        # Without tensor cores, both operand tiles are kept in registers.
        max_block_k = (16 if shape.precision == "ieee" else 32) * (4 if tile.block_m == 16 else 1)
        tile = tile._replace(block_n=min(tile.block_n, 64), block_k=min(tile.block_k, max_block_k))
    if K is not None:
        tile = tile._replace(block_k=max(16, min(tile.block_k, next_power_of_two(K))))
    max_bytes = gpu.max_shared_memory
    while estimate_shared_memory(tile, gpu, shape.itemsize) > max_bytes and (tile.stages > 3 or tile.block_k > 16):
        tile = tile._replace(stages=tile.stages - 1) if tile.stages > 3 else tile._replace(block_k=tile.block_k // 2)
    return tile


def estimate_shared_memory(tile: Tile, gpu: DeviceProperties, itemsize: int) -> int:
    """Return the bytes of the main loop's buffers, with a margin for barriers and indices."""
    is_async = gpu.has_tma and tile.block_m >= 64  # the tensor cores read one buffer while the others fill
    buffer_count = tile.stages if is_async else max(1, tile.stages - 1)
    staging_bytes = tile.persistent * tile.block_m * STORE_N * itemsize
    return buffer_count * (tile.block_m + tile.block_n) * tile.block_k * itemsize + staging_bytes + 2048


def choose_subtile_n(tile: Tile, block_n: int, values_per_thread: int) -> int:
    """Return the columns per epilogue iteration that give a thread `values_per_thread` elements of each tensor."""
    return min(block_n, max(16, values_per_thread * 32 * tile.warps // tile.block_m))


def choose_splits(gpu: DeviceProperties, program_count: int, mean_load: int, block_k: int) -> int:
    """Return the split-K factor with which a weight gradient, at `program_count` programs per split, fills `gpu`."""
    return max(1, min(gpu.num_sms // program_count, mean_load // (8 * block_k)))


def encode_tile(tile: Tile) -> dict[str, int]:
    return {_JSON_KEYS.get(field, field): value for field, value in tile._asdict().items()}


def _decode_tile(entry: dict[str, Any]) -> Tile:
    fields = {key: field for field, key in _JSON_KEYS.items()}
    return Tile(**{fields.get(key, key): value for key, value in entry.items()})


def write_table(table: TileTable, path: Path) -> None:
    """Replace the file at `path` atomically, so that an interrupted write leaves the previous table."""
    entries = {
        tier: {role: encode_tile(tile) for role, tile in tiles._asdict().items()} for tier, tiles in table.items()
    }
    temporary_path = path.with_name(path.name + ".part")
    temporary_path.write_text(json.dumps(entries, indent=1) + "\n")
    temporary_path.replace(path)


def read_table(path: Path) -> TileTable:
    """Read the tile table at `path`. Raise ValueError, with the cause, if it is invalid."""
    try:
        entries = json.loads(path.read_text("utf-8-sig")).items()
        table = {
            tier: LayerTiles(**{role: _decode_tile(tile) for role, tile in roles.items()}) for tier, roles in entries
        }
    except (TypeError, AttributeError) as error:
        raise ValueError(f"each tier must map up, down, hidden and weight to the fields of a tile ({error})") from error
    for tier, tiles in table.items():
        if tier not in TIERS:
            raise ValueError(f"{tier!r} is not one of the tiers {TIERS}")
        if tier != "gemv" and len({(tile.block_m, tile.group) for tile in tiles[:3]}) > 1:
            raise ValueError(f"up, down and hidden of {tier!r} differ in rows or group")
    return table
