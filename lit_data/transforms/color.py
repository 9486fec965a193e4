"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.transforms.augmentation import ColorShift as ColorShift
from lit_data.transforms.augmentation import shift_by_mask as shift_by_mask
