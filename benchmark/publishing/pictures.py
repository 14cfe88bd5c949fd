"""Figures as small files."""

import io
from collections.abc import Callable
from typing import Any

from PIL import Image  # comes with matplotlib

from tianshou_like.studies import figures


def small_png(draw: Callable[[Any], object]) -> bytes:
    """The figure in 256 colours, at about half the usual size: git keeps every version of it."""
    with Image.open(io.BytesIO(figures.render(draw, "png"))) as picture, io.BytesIO() as file:
        picture.convert("RGB").quantize(256).save(file, "png", optimize=True, dpi=picture.info["dpi"])
        return file.getvalue()
