"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.transforms.geometry import to_corners as to_corners
from lit_data.transforms.geometry import to_corner_and_size as to_corner_and_size
from lit_data.transforms.geometry import grown_corners as grown_corners
from lit_data.transforms.geometry import clip as clip
from lit_data.transforms.geometry import overlaps_image as overlaps_image
from lit_data.transforms.geometry import pixel_boxes as pixel_boxes
