"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.errors import Ambiguity as Ambiguity
from lit_data.errors import Ambiguities as Ambiguities
from lit_data.errors import note_ambiguity as note_ambiguity
from lit_data.errors import is_thorough as is_thorough
