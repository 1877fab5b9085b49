"""The font of every picture, and users' text made fit for it."""

from functools import cache

from PIL import ImageFont


@cache
def font(size_px: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's own, which has more alphabets than Pillow's."""
    import matplotlib

    return ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", size_px)


def legible(text: str, most: int, any_glyph: bool = False) -> str:
    """One line of at most `most` characters. One that the font lacks is written as its escape, and not as a box."""
    drawn = (each.isprintable() and (any_glyph or ord(each) in _glyphs()) for each in text)
    text = "".join(each if can else ascii(each)[1:-1] for each, can in zip(text, drawn, strict=True))
    return text if len(text) <= most else f"{text[: (most - 1) // 2]}…{text[len(text) - most // 2 :]}"


@cache
def _glyphs() -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    return frozenset(FT2Font(str(font(12).path)).get_charmap())
