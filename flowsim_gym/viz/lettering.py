"""The font of every picture, and users' text made fit to be shown."""

from collections.abc import Callable
from functools import cache

from PIL import ImageFont


@cache
def font(size_px: int) -> ImageFont.FreeTypeFont:
    """Return Matplotlib's own font, which has more alphabets than Pillow's."""
    import matplotlib

    return ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", size_px)


def escaped(text: str, shown: Callable[[str], bool] = str.isprintable) -> str:
    """Spell out control characters, since they would steer a terminal or turn the text around."""
    return "".join(each if shown(each) else ascii(each)[1:-1] for each in text)


def legible(text: str, most: int) -> str:
    """Shorten text to one line of at most `most` characters, and spell out those that the font lacks."""
    text = escaped(text, lambda each: each.isprintable() and ord(each) in _glyphs())
    return text if len(text) <= most else f"{text[: (most - 1) // 2]}…{text[len(text) - most // 2 :]}"


@cache
def _glyphs() -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    return frozenset(FT2Font(str(font(12).path)).get_charmap())
