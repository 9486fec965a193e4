"""TEMPORARY."""

from lit_data.family import Split as Split
from lit_data.modules.run import run_of

splits_of = run_of
