"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.storage.cache_folder import DamageError as DamageError
from lit_data.storage.cache_folder import CheckedCopy as CheckedCopy


from lit_data.storage.cache_folder import open_checked, write_sums

CheckedFile = open_checked
