# TEMPORARY
"""Former names."""

from lit_data.loading.position import Resumption as Resumption
