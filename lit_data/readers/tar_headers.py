"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.readers.tar import Extent as Extent
from lit_data.readers.tar import CutError as CutError
from lit_data.readers.tar import regular_files as regular_files
from lit_data.readers.tar import has_tar_magic as has_tar_magic
