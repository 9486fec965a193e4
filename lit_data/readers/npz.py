"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.readers.array_files import read_npz as read_npz
