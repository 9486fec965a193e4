# TEMPORARY
"""Former names."""

from typing import Any

from lit_data.loading.batches import BatchDataset as BatchDataset


class PaddingDataset(BatchDataset):
    """Calls a subclass's `_accepted`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.annotate: Any = getattr(self, "_accepted", None)
