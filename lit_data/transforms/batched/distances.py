"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.transforms.on_device import BYTES_PER_PIXEL as BYTES_PER_PIXEL
from lit_data.transforms.on_device import mask_distances as mask_distances
