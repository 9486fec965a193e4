"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.readers.images.decode import JPEG_START as JPEG_START
from lit_data.readers.images.decode import plain_jpeg_size as plain_jpeg_size
from lit_data.readers.images.decode import decode_jpeg as decode_jpeg
from lit_data.readers.images.decode import lacks_jpeg_metadata as lacks_jpeg_metadata
from lit_data.readers.images.decode import jpeg_profile as jpeg_profile
