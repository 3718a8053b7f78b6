"""One colour per label, the same in every output."""

import colorsys

_GOLDEN_TURN = 0.381966


def label_colour(index: int) -> tuple[int, int, int]:
    """`index` counts the report's labels from 0. Neighbours get hues that lie far apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.06 + index * _GOLDEN_TURN) % 1, 0.85, 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)
