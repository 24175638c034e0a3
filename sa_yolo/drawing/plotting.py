"""Image grids, and the Matplotlib settings that all plots share."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, ImageDraw

from sa_yolo.drawing.fonts import find_font_file, get_font_for_text
from sa_yolo.io.files import open_atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CAPTION_HEIGHT = 22
_LINE_HEIGHT = 16
_MARGIN = 2


def save_image_grid(path: Path, cells: Sequence[tuple[str, Image.Image]], column_count: int) -> None:
    """Save captioned images as a PNG grid.

    Args:
        path: The output file.
        cells: (caption, image) pairs. A caption may have several lines.
        column_count: The maximum number of images in a row.
    """
    caption_height = _CAPTION_HEIGHT + _LINE_HEIGHT * max(caption.count("\n") for caption, _ in cells)
    cell_width = max(image.width for _, image in cells)
    cell_height = max(image.height for _, image in cells) + caption_height
    column_width = cell_width + 2 * _MARGIN
    row_count = math.ceil(len(cells) / column_count)
    grid = Image.new("RGB", (column_width * min(column_count, len(cells)), cell_height * row_count), "white")
    for index, (caption, image) in enumerate(cells):
        cell = Image.new("RGB", (cell_width, cell_height), "white")  # its bounds clip a long caption
        cell.paste(image, (0, caption_height))
        ImageDraw.Draw(cell).text((2, 4), caption, fill="black", font=get_font_for_text(caption.replace("\n", " "), 13))
        row, column = divmod(index, column_count)
        grid.paste(cell, (column * column_width + _MARGIN, row * cell_height))
    with open_atomic(path) as file:
        grid.save(file, "PNG", compress_level=1)


@contextmanager
def open_figure(
    path: Path, size: tuple[float, float], texts: Sequence[str] = (), for_print: bool = False
) -> Iterator[Figure]:
    """Yield a figure, and save it as a PNG when the block ends.

    Args:
        path: The output file.
        size: The figure's (width, height) in inches.
        texts: The user-provided strings that it will show. They are rendered literally, in a font with their glyphs.
        for_print: Whether to use 300 dpi and also save a PDF.

    Example:
        >>> with open_figure(Path("loss.png"), (4, 3)) as figure:  # doctest: +SKIP
        ...     figure.subplots().plot([3, 2, 1])
    """
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.font_manager import fontManager, get_font

    families = ["DejaVu Sans"]
    for font in set(filter(None, map(find_font_file, texts))):
        fontManager.addfont(font)
        families.append(get_font(font).family_name)
    style = {"text.parse_math": False, "font.family": families, "axes.spines.top": False, "axes.spines.right": False}
    file_formats = ["png"]
    if for_print:
        style |= {"pdf.fonttype": 42, "font.size": 9}  # journals reject the default Type 3 fonts
        file_formats.append("pdf")
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `draw_boxes` warns once
        figure = Figure(figsize=size, dpi=300 if for_print else 120, layout="constrained")
        yield figure
        for file_format in file_formats:
            with open_atomic(path.with_suffix(f".{file_format}")) as file:
                figure.savefig(file, format=file_format)
