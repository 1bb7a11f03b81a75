import pytest
import torch

from moe_compile.kernels.cpu import call_layout, heuristics, instruction_set


@pytest.fixture(autouse=True)
def isolated_threads_and_layouts():
    if instruction_set.get_host_instruction_set() is None:
        pytest.skip("the CPU kernels do not support this processor")
    thread_count = torch.get_num_threads()
    call_layout.build_layout.cache_clear()
    call_layout.build_linear_layout.cache_clear()
    yield
    torch.set_num_threads(thread_count)
    call_layout.build_layout.cache_clear()


@pytest.fixture(params=["AVX2", "AVX512", "AVX512_BF16", "NEON"])
def tile_set(request, monkeypatch):
    """Make the target generate the tiles of each instruction set, regardless of the host's."""
    selected = getattr(instruction_set, request.param)
    monkeypatch.setattr(instruction_set, "get_host_instruction_set", lambda: selected)
    return selected


@pytest.fixture
def shrink_blocks(monkeypatch):
    """Return a function that reduces the block sizes, so that small layers have many waves and use every tile."""

    def reduce_block_sizes():
        choose_blocking = heuristics.choose_blocking

        def choose_small_blocking(*args):
            blocking = choose_blocking(*args)
            blocking.transposing_width, blocking.copying_width = blocking.panel_width, 2 * blocking.panel_width
            blocking.transposing_words, blocking.copying_words, blocking.dot_words = 22, 9, 2 * blocking.lanes
            blocking.gradient_words = 11
            blocking.dot_max_rows = blocking.direct_max_rows = 7
            return blocking

        monkeypatch.setattr(heuristics, "choose_blocking", choose_small_blocking)
        constants = {"BLOCK_ROWS": 20, "MAX_WAVE_SIZE": 9000, "GRADIENT_TASK_ROWS": 23, "MIN_PRODUCTS_PER_THREAD": 1}
        for name, value in constants.items():
            monkeypatch.setattr(heuristics, name, value)
        call_layout.build_layout.cache_clear()

    return reduce_block_sizes
