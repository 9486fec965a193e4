"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.transforms.degradation import Blur as Blur
from lit_data.transforms.degradation import blur_and_shrink as blur_and_shrink
from lit_data.transforms.degradation import bordered_lines as bordered_lines
