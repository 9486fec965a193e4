"""What a COCO annotation's `bbox` may hold in place of x, y, width and height in pixels."""

import math
from typing import Any

from lit_data.arrays import Size

FRACTIONS = "boxes in 0..1 and not in pixels"
"""The fault of boxes that were exported for YOLO, or divided by the image's size."""

_OUTSIDE = "boxes outside their image"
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
        return _OUTSIDE
    return FRACTIONS if min(width, height) < 1 and max(box) <= _WHOLE else None


def enclosing_box(box: Any, attributes: Any) -> Any:
    """Return the upright box round one that CVAT's `rotation` turns about its centre."""
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    if not rotation or box_fault(box, (0, 0)) not in (None, _OUTSIDE):
        return box
    try:
        angle = math.radians(float(rotation))
        cos, sin = abs(round(math.cos(angle), 12)), abs(round(math.sin(angle), 12))
    except (TypeError, ValueError):
        return None  # Which is counted as a box that is not four numbers.
    x, y, width, height = box
    across, down = width * cos + height * sin, width * sin + height * cos
    return x + (width - across) / 2, y + (height - down) / 2, across, down
