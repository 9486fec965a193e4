"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.transforms.on_device import blur as blur
