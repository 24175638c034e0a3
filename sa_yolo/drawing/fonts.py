"""Find an installed font for text in any script."""

import os
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
_FONT_DIRECTORIES = (
    *("/usr/share/fonts", "/usr/local/share/fonts", "~/.local/share/fonts", "~/.fonts"),
    *("/System/Library/Fonts", "/Library/Fonts", "~/Library/Fonts"),
    *("%WINDIR%/Fonts", "%LOCALAPPDATA%/Microsoft/Windows/Fonts"),
)


def get_font_for_text(text: str, size: int) -> Font:
    """Return a font of `size` pixels that has the glyphs of `text`, or else the built-in font."""
    return _load_font(find_font_file(text), size)


def can_draw_text(text: str) -> bool:
    """Return whether an installed font has all the glyphs of `text`."""
    return text.isascii() or find_font_file(text) is not None


def find_font_file(text: str) -> str | None:
    """Return the font file for `text`, or None if the built-in font suffices or no font has all its glyphs."""
    if text.isascii():
        return None
    # Omit the digits of a score, so that all captions of a class share a cache key.
    return _find_font_with_glyphs(
        frozenset(character for character in text if character.strip() and character not in "0123456789.")
    )


@cache
def _load_font(file: str | None, size: int) -> Font:
    return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)


@lru_cache(maxsize=1024)
def _find_font_with_glyphs(characters: frozenset[str]) -> str | None:
    for file in _list_installed_fonts():
        with suppress(OSError, ValueError):
            font = ImageFont.truetype(file, 16, layout_engine=ImageFont.Layout.BASIC)
            missing_glyph = bytes(font.getmask("\uffff"))  # this font's missing-glyph bitmap
            if all(bytes(font.getmask(character)) != missing_glyph for character in sorted(characters, reverse=True)):
                return file
    return None


@cache
def _list_installed_fonts() -> list[str]:
    """List the font files in order of preference. Regular faces have the shortest names."""
    paths = []
    for name in _FONT_DIRECTORIES:
        directory = Path(os.path.expandvars(name)).expanduser()
        paths += [path for path in directory.rglob("*") if path.suffix.lower() in (".ttf", ".ttc", ".otf")]
    paths.sort(key=lambda path: ("Bold" in path.name, "Sans" not in path.name, len(path.name), path.name))
    matplotlib = find_spec("matplotlib")
    if matplotlib and matplotlib.origin:
        paths.insert(0, Path(matplotlib.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf")
    return [str(path) for path in paths]
