"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.transforms.augmentation import Warp as Warp
