"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.readers.images.decode import Fits as Fits
from lit_data.readers.images.decode import SIDEWAYS as SIDEWAYS
from lit_data.readers.images.decode import orientation_to_apply

turn_for = orientation_to_apply
from lit_data.readers.images.decode import orientation_for_annotations

turn_under_annotations = orientation_for_annotations
from lit_data.readers.images.decode import require_upright_bucket as require_upright_bucket
from lit_data.readers.images.decode import was_misrecorded as was_misrecorded
from lit_data.readers.images.decode import exif_orientation

orientation_of = exif_orientation
from lit_data.readers.images.decode import may_hold_png_orientation

may_turn_png = may_hold_png_orientation
from lit_data.readers.images.decode import oriented as oriented
