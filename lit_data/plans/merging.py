# TEMPORARY
"""Former names."""

from lit_data.plans.buckets import MAX_CROP as MAX_CROP
from lit_data.plans.buckets import Group as Group
from lit_data.plans.buckets import crop_limit as crop_limit
from lit_data.plans.buckets import merge_rare as merge_rare
from lit_data.plans.buckets import shape_ranges as shape_ranges
