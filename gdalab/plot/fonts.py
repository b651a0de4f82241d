"""Fallback fonts for characters that matplotlib's default font lacks, such as CJK names."""

import functools
from collections.abc import Iterator
from contextlib import suppress

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


def add_fallback_fonts(figure: Figure) -> None:
    """Append installed font families to each text with a character that the default font lacks."""
    for axis in figure.axes:  # the labels of categorical ticks are created on demand
        axis.get_xticklabels()
        axis.get_yticklabels()
    texts = figure.findobj(Text)
    characters = {character for text in texts for character in text.get_text()}
    default_font = font_manager.get_font(fontManager.findfont(FontProperties()))
    missing = {
        character
        for character in characters
        if character.isprintable() and not default_font.get_char_index(ord(character))
    }
    families = _find_font_families(frozenset(missing))
    for text in texts:
        if missing.intersection(text.get_text()):
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))


@functools.lru_cache
def _find_font_families(characters: frozenset[str]) -> list[str]:
    """Return installed families that together cover as many of `characters` as possible."""
    if not characters:
        return []
    coverage = {
        path: {character for character in characters if font.get_char_index(ord(character))}
        for path, font in _open_system_fonts()
    }
    families = []
    for path in sorted(coverage, key=lambda path: -len(coverage[path])):
        if coverage[path] & characters:
            characters -= coverage[path]
            fontManager.addfont(path)  # matplotlib's cache omits fonts installed after it was built
            families.append(FT2Font(path).family_name)
    return families


def _open_system_fonts() -> Iterator[tuple[str, FT2Font]]:
    for path in sorted(font_manager.findSystemFonts()):
        with suppress(OSError, RuntimeError):  # FreeType can't read the file
            font = FT2Font(path)
            # The Last Resort font maps every character to a box.
            if font.scalable and "LastResort" not in font.family_name.replace(" ", ""):
                yield path, font
