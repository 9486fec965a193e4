"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.readers.text import decode_json as decode_json
from lit_data.readers.text import decode_sample_json as decode_sample_json
from lit_data.readers.text import keys_in as keys_in
from lit_data.readers.text import whole_characters as whole_characters
