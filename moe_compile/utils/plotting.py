"""Creates and saves matplotlib figures without using pyplot's global state."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_compile.errors import MoECompileError, import_optional


def create_panels(
    panel_count: int, max_columns: int, get_size: Callable[[int, int], tuple[float, float]], sharey: bool = False
) -> list[Any]:
    """Return `panel_count` axes in a new figure, whose size in inches is `get_size(columns, rows)`."""
    columns, rows = min(panel_count, max_columns), math.ceil(panel_count / max_columns)
    figure = import_optional("matplotlib.figure", "plot").Figure(figsize=get_size(columns, rows), layout="constrained")
    for index, panel in enumerate(figure.subplots(rows, columns, sharey=sharey, squeeze=False).flat):
        panel.spines[["top", "right"]].set_visible(False)
        if index >= panel_count:
            panel.remove()
    return figure.axes


def check_path(path: str | os.PathLike[str]) -> str:
    """Return the image format of the suffix of `path`, by default PNG. Raise if the image cannot be written."""
    file, formats = Path(path), import_optional("matplotlib.figure", "plot").Figure().canvas.get_supported_filetypes()
    file_format = file.suffix[1:].lower() or "png"
    if file_format not in formats:
        raise MoECompileError(f"cannot write the plot {file}: its suffix must be one of {', '.join(formats)}")
    if file.is_dir() or not file.parent.is_dir():
        raise MoECompileError(f"cannot write the plot {file}: it must name a file in a directory that exists")
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        raise MoECompileError(f"cannot write the plot {file}: permission denied")
    return file_format


def save_figure(figure: Any, path: str | os.PathLike[str], dpi: int = 100) -> None:
    """Render `figure` in memory and then write it to `path`, so that an error leaves no partial file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=check_path(path), dpi=dpi)
    Path(path).write_bytes(buffer.getvalue())
