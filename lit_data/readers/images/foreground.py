"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.readers.images.maps import decode_foreground as decode_foreground
