"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.transforms.geometry import Filter as Filter
from lit_data.transforms.geometry import resize as resize
from lit_data.transforms.geometry import resize_all as resize_all
from lit_data.transforms.geometry import filters_vertically_first as filters_vertically_first
from lit_data.transforms.geometry import pillow_taps as pillow_taps
from lit_data.transforms.geometry import torch_taps as torch_taps
from lit_data.transforms.geometry import pick as pick
