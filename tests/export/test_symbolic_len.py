"""`len` of a tensor keeps a dynamic size dynamic, wherever the model calls it."""

import builtins
import threading

import pytest
import torch
from onnx_utils import assert_close, load_onnx
from torch import nn

from moe_compile import export_onnx
from moe_compile.export.symbolic_len import patch_len


class Batch:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def compute_mean(self):
        return self.rows.sum(0) / len(self.rows)


class Base(nn.Module):
    def forward(self, x):
        return x.reshape(len(x), -1)


class Derived(Base):
    @property
    def row_count(self):
        return len(self.rows)

    def forward(self, x):
        assert "len" not in globals()
        self.rows, batch = x, Batch(x)
        return super().forward(x) * len(x), Base.forward(self, x), x * self.row_count, batch.compute_mean() * len(batch)


def test_len_is_symbolic_in_methods_properties_and_helper_classes(tmp_path):
    model, builtin_len = Derived(), len
    export_onnx(model, (torch.randn(3, 2),), tmp_path / "model.onnx", dynamic_shapes=({0: "rows"},))
    assert builtins.len is builtin_len
    x = torch.randn(11, 2)
    assert_close(load_onnx(tmp_path / "model.onnx")(x), list(model(x)))


def test_dynamo_compiles_while_len_is_patched():
    class Conditional(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x * len(x), lambda x: -x, (x,)) + len(x)

    with patch_len():
        program = torch.export.export(Conditional(), (torch.ones(3),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert program.module()(torch.ones(5)).tolist() == [10] * 5
    assert torch.compile(lambda x: x * len(x), backend="eager", fullgraph=True)(torch.ones(2)).tolist() == [2, 2]


def test_patch_preserves_lengths_in_other_threads_and_is_undone_on_error():
    lengths, builtin_len = [], len
    sized_objects = ["abc", torch.ones(4, 2), Batch([1, 2]), nn.ModuleList([Base()])]
    with pytest.raises(TypeError, match="has no len"), patch_len():
        thread = threading.Thread(target=lambda: lengths.extend(map(len, sized_objects)))
        thread.start()
        thread.join()
        len(1)
    assert lengths == [3, 4, 2, 1] and builtins.len is builtin_len
