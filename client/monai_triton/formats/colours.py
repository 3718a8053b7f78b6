"""One colour per label, the same in every output."""

import colorsys

_GOLDEN_TURN = 0.381966


def label_colour(index: int) -> tuple[int, int, int]:
    """Return the colour of a report's label, counted from 0. Neighbours get distant hues."""
    red, green, blue = colorsys.hsv_to_rgb((0.06 + index * _GOLDEN_TURN) % 1, 0.85, 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)
