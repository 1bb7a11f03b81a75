"""Runs a few fixed seeds of `fuzzer`."""

import pytest
from fuzzer import check_random_layer
from mutated_loops import check_mutated_loop


@pytest.mark.parametrize("seed", [*range(40), 1015, 1650])  # the last two resemble layers with a token limit
def test_random_layer_matches_eager(seed):
    model, fused = check_random_layer(seed)
    assert fused or model.mutation_site


@pytest.mark.parametrize("seed", [*range(4), 220, 10090, 20103])  # the last three have rare size branches
def test_mutated_loop_matches_eager(seed):
    check_mutated_loop(seed)
