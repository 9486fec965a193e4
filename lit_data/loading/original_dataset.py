# TEMPORARY
"""Former names."""

from lit_data.loading.original import BatchShape as BatchShape
from lit_data.loading.original import DatasetFacts as DatasetFacts
