"""TEMPORARY."""

from lit_data.features.files import decode_fields as decode_fields
