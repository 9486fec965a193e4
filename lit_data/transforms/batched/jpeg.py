"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.transforms.on_device import MACROBLOCK as MACROBLOCK
from lit_data.transforms.on_device import quantization_tables as quantization_tables
from lit_data.transforms.on_device import through_jpeg as through_jpeg
