"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.readers.coco import Id as Id
from lit_data.readers.coco import id_text as id_text
