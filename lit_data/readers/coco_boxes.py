"""What a COCO annotation's `bbox` may hold in place of x, y, width and height in pixels."""

import math
from typing import Any

from lit_data.arrays import Size

FRACTIONS = "boxes in 0..1 and not in pixels"
"""The fault of boxes that were exported for YOLO, or divided by the image's size."""

_WHOLE = 1.01  # Rounding takes a fraction a little past 1.


def box_fault(box: Any, size: Size) -> str | None:
    """Return why a box cannot be used in an image of a size, whose sides are 0 if unknown."""
    try:
        is_numbers = len(box) == 4 and math.isfinite(sum(box))
    except TypeError:
        is_numbers = False
    if not is_numbers:
        return "boxes that are not four numbers"
    x, y, width, height = box
    if width <= 0 or height <= 0:
        return "boxes without area"
    right, bottom = size[1] or math.inf, size[0] or math.inf
    if x >= right or y >= bottom or x + width <= 0 or y + height <= 0:
        return "boxes outside their image"
    return FRACTIONS if min(width, height) < 1 and max(box) <= _WHOLE else None


def enclosing_box(box: Any, attributes: Any) -> Any:
    """Return the upright box round one that CVAT's `rotation` turns about its centre."""
    try:
        (x, y, width, height), angle = box, math.radians(float(attributes["rotation"]))
        cos, sin = abs(round(math.cos(angle), 12)), abs(round(math.sin(angle), 12))
        if not sin or min(width, height) <= 0 or max(box) <= _WHOLE:
            return box
        across, down = width * cos + height * sin, width * sin + height * cos
        return x + (width - across) / 2, y + (height - down) / 2, across, down
    except (KeyError, TypeError, ValueError):  # No rotation, or a box that `box_fault` refuses.
        return box
