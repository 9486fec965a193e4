"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.readers.array_files import Hdf5Arrays as Hdf5Arrays
