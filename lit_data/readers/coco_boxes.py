"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.readers.coco import FRACTIONS as FRACTIONS
from lit_data.readers.coco import box_fault as box_fault
from lit_data.readers.coco import enclosing_box as enclosing_box
