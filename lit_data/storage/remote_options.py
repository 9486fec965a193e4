"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.storage.remote import is_http as is_http
from lit_data.storage.remote import with_defaults as with_defaults
