# TEMPORARY
"""Former names."""

from lit_data.plans.base import Subset as Subset
