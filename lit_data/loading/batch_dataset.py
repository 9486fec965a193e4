# TEMPORARY
"""Former names."""

from lit_data.loading.batches import BatchDataset as BatchDataset

TrainingDataset = EvaluationDataset = BatchDataset
