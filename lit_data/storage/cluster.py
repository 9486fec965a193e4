"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.storage.files import Cluster as Cluster
