"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.transforms.on_device import Axis as Axis
from lit_data.transforms.on_device import tap_count as tap_count
from lit_data.transforms.on_device import resize_levels as resize_levels
from lit_data.transforms.on_device import interpolate_linearly as interpolate_linearly
