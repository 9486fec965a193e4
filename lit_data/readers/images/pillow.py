"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.readers.images.decode import open_image as open_image
from lit_data.readers.images.decode import pillow_settings as pillow_settings
