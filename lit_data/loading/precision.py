# TEMPORARY
"""Former names."""

from lit_data.loading.lightning import casts_to_16_bits as casts_to_16_bits
from lit_data.loading.lightning import keep_full_precision as keep_full_precision
