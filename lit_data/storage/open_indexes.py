"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.storage.packed import OpenIndexes as OpenIndexes
