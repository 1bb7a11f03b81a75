"""The tile heuristics, the tile table's file, and the sweep."""

import dataclasses
import itertools
import json
from pathlib import Path

import pytest
import torch

from moe_compile.errors import MoECompileError
from moe_compile.kernels.integer_math import divide_up
from moe_compile.kernels.triton.heuristics import (
    DEFAULT_TABLES,
    DeviceProperties,
    LayerShape,
    LayerTiles,
    choose_splits,
    choose_tier,
    choose_tiles,
    encode_tile,
    estimate_shared_memory,
    read_table,
    write_table,
)

pytest.importorskip("triton.language")
from moe_compile.kernels.triton import device_properties, sweep, target

H100 = DeviceProperties("sm90", 132, 227 * 1024, DEFAULT_TABLES["sm90"])
GPUS = [
    H100,
    DeviceProperties("sm80", 108, 163 * 1024, DEFAULT_TABLES["sm80"]),
    DeviceProperties("sm80", 82, 99 * 1024, DEFAULT_TABLES["sm80"]),
    DeviceProperties("sm100", 148, 227 * 1024, DEFAULT_TABLES["sm100"]),
    DeviceProperties("gfx942", 304, 64 * 1024, DEFAULT_TABLES["gfx942"]),
]
QWEN3 = LayerShape(128, 2048, 768, 2048, 2, 2, "ieee")
GRANITE = LayerShape(32, 1024, 512, 1024, 2, 2, "ieee")
MIXTRAL = LayerShape(8, 4096, 14336, 4096, 2, 2, "ieee")


def choose_layer_tiles(gpu, shape, assignment_count, training=False):
    return choose_tiles(
        gpu, shape, choose_tier(assignment_count, assignment_count, shape.num_experts, training), assignment_count
    )


@pytest.mark.parametrize(("load", "tile"), [(8, (16, 128, 128)), (64, (64, 128, 64)), (2048, (128, 256, 64))])
def test_sm90_tiles_depend_on_mean_load(load, tile):
    tiles = choose_layer_tiles(H100, QWEN3, 128 * load)
    assert tiles.up[:3] == tiles.down[:3] == tile


def test_persistent_tiles_require_tma_and_addressable_16_bit_layer():
    table = {"large": LayerTiles(*(tile._replace(persistent=True) for tile in H100.table["large"]))}
    gpu, addressable = dataclasses.replace(H100, table=table), QWEN3._replace(tma_addressable=True)
    assert all(tile.persistent for tile in choose_layer_tiles(gpu, addressable, 2**17))
    for other_gpu, shape in [
        (gpu, QWEN3),
        (gpu, addressable._replace(itemsize=4)),
        (dataclasses.replace(gpu, arch="sm80"), addressable),
    ]:
        assert not any(tile.persistent for tile in choose_layer_tiles(other_gpu, shape, 2**17))


def test_tier_depends_on_load_and_training():
    assert choose_tier(8, 8, 128, training=False) == "gemv"
    assert choose_tier(8, 8, 128, training=True) == "small"
    assert choose_tier(128, 128, 128, training=False) == "decode"
    assert choose_tier(128, 128, 128, training=True) == choose_tier(129, 129, 128, training=False) == "small"
    assert choose_tier(128, 128, 8, training=False) == "medium"  # blocks of 16 would read the weights twice
    assert choose_tier(10**6, 64 * 32, 64, training=False) == "medium"  # expert choice: capacity sets the load


@pytest.mark.parametrize(("shape", "k"), [(QWEN3, 8), (GRANITE, 8), (MIXTRAL, 2)])
def test_one_token_occupies_all_sms(shape, k):
    tiles = choose_layer_tiles(H100, shape._replace(top_k=k), k)
    assert k * divide_up(2 * shape.intermediate_size, tiles.up.block_n) >= H100.num_sms
    assert divide_up(shape.output_size, tiles.down.block_n) >= H100.num_sms


@pytest.mark.parametrize("k_major", [False, True])
def test_gemv_tiles_are_valid(k_major):
    for H, I, arity, k in itertools.product((1, 100, 7168), (1, 52, 14336), (1, 2), (1, 3, 6, 8, 10, 32)):
        tiles = choose_layer_tiles(H100, LayerShape(64, H, I, H, arity, 2, "ieee", False, k, (k_major, k_major)), k)
        assert tiles.up.block_n >= arity
        for tile in tiles[:2]:
            assert all(size.bit_count() == 1 for size in tile[:3])
            assert tile.block_m * tile.block_n * tile.block_k <= 64 * 32 * tile.warps  # accumulators per thread


def test_gemm_tiles_are_valid():
    layers = [QWEN3, MIXTRAL, LayerShape(1, 1, 1, 1, 2, 2, "ieee"), LayerShape(60, 100, 3000, 7, 1, 2, "ieee", True)]
    formats = [(2, "ieee"), (4, "ieee"), (4, "tf32")]
    for gpu, layer, (itemsize, precision), exponent in itertools.product(GPUS, layers, formats, range(0, 22, 3)):
        shape = layer._replace(itemsize=itemsize, precision=precision, tma_addressable=exponent % 2 == 0)
        tiles = choose_layer_tiles(gpu, shape, 2**exponent, training=True)
        assert len({(tile.block_m, tile.group) for tile in tiles[:3]}) == 1
        assert tiles.up.block_n >= 16 * layer.arity
        for tile in tiles:
            assert all(size >= 16 and size.bit_count() == 1 for size in tile[:3])
            assert estimate_shared_memory(tile, gpu, itemsize) <= gpu.max_shared_memory
            assert gpu.has_tma or not tile.tma


def test_token_counts_share_few_tiles():
    assert len({choose_layer_tiles(H100, GRANITE._replace(top_k=8), 8 * T)[:2] for T in range(1, 5000)}) <= 8


def test_split_k_requires_small_grid_and_long_reduction():
    assert choose_splits(H100, program_count=16, mean_load=10**5, block_k=64) == 8
    assert choose_splits(H100, program_count=500, mean_load=10**5, block_k=64) == 1
    assert choose_splits(H100, program_count=16, mean_load=100, block_k=64) == 1


def test_table_file_overrides_defaults_and_is_validated(tmp_path, monkeypatch):
    path, get_device_properties = tmp_path / "tiles.json", device_properties.get_device_properties.__wrapped__
    monkeypatch.setenv(device_properties.TILES_ENV_VAR, str(path))
    write_table({"large": DEFAULT_TABLES["gfx942"]["large"]}, path)
    assert get_device_properties(torch.device("cpu")).table == {
        **DEFAULT_TABLES["sm90"],
        "large": DEFAULT_TABLES["gfx942"]["large"],
    }
    path.write_text(path.read_text().replace('"rows": 128', '"rows": 64', 1))
    with pytest.raises(MoECompileError, match="differ in rows"):
        get_device_properties(torch.device("cpu"))


def test_released_table_format_loads_unchanged(monkeypatch):
    path = Path(__file__).parents[2] / "data" / "0.2" / "tiles.json"
    monkeypatch.setenv(device_properties.TILES_ENV_VAR, str(path))
    table = device_properties.get_device_properties.__wrapped__(torch.device("cpu")).table
    for tier, roles in json.loads(path.read_text()).items():
        for role, fields in roles.items():
            assert encode_tile(getattr(table[tier], role)) == {**fields, "persistent": False}
    assert table["gemv"] == DEFAULT_TABLES["sm90"]["gemv"]


def test_sweep_resumes_from_existing_table(tmp_path):
    path, tuned = tmp_path / "tiles.json", {"large": DEFAULT_TABLES["gfx942"]["large"]}
    write_table(tuned, path)
    sweep.main([str(path), "--layer", "16,16,2,1", "--tier", "decode", "--seconds", "0"])
    assert read_table(path) == {**device_properties.get_device_properties(torch.device("cpu")).table, **tuned}


def test_sweep_does_not_overwrite_unrelated_file(tmp_path, capsys):
    path = tmp_path / "config.json"
    path.write_text('{"large": 1}')
    with pytest.raises(SystemExit):
        sweep.main([str(path)])
    assert "is not a tile table" in capsys.readouterr().err
    assert path.read_text() == '{"large": 1}'


def test_sweep_keeps_only_faster_correct_tiles(tmp_path, monkeypatch):
    forward = target.forward

    def corrupt_two_warp_results(args, saved, gpu):
        return forward(args, saved, gpu) * (2 if gpu.table["decode"].up.warps == 2 else 1)

    monkeypatch.setattr(target, "forward", corrupt_two_warp_results)
    monkeypatch.setattr(sweep, "_CHOICES", {"warps": (2, 4, 8)})
    monkeypatch.setattr(
        sweep, "measure_milliseconds", lambda run_pass, gpu: sum(tile.warps for tile in gpu.table["decode"])
    )
    path = tmp_path / "tiles.json"
    sweep.main([str(path), "--layer", "16,16,2,1", "--tier", "decode"])
    tiles = read_table(path)["decode"]
    assert (tiles.up.warps, tiles.down.warps) == (4, 2)
    assert json.loads(path.with_suffix(".json.log").read_text().splitlines()[0])["error"] == "the results differ"


def test_sweep_writes_results_before_time_limit(tmp_path, monkeypatch):
    path = tmp_path / "tiles.json"
    clock = type("Clock", (), {"monotonic": itertools.count().__next__, "perf_counter": itertools.count().__next__})
    monkeypatch.setattr(sweep, "time", clock)
    sweep.main([str(path), "--layer", "16,16,1,1", "--tier", "small", "--seconds", "1.5"])
    (line,) = path.with_suffix(".json.log").read_text().splitlines()
    assert json.loads(line)["ms"] > 0
    assert set(read_table(path)) == set(DEFAULT_TABLES["sm90"])
