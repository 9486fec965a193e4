"""A family without files, written as a user's would be. Only its synced plan is not public API."""

from lit_data import BaseDataModule, BatchLayout, Normalization
from tests.toy_dataset import ToyDataset


class ToyData(BaseDataModule):
    layout = BatchLayout({"image": Normalization()}, shared=("bucket",))

    def __init__(self, sizes=(21,), val_sizes=(5, 4), synced=False, bad=(), **common):
        super().__init__(**{"batch_size": 2} | common)
        self.sizes = {"train": sizes, "val": val_sizes, "test": val_sizes}
        self.synced, self.bad = synced, bad

    def build_dataset(self, split):
        sizes = self.sizes[split]
        return None if sizes is None else ToyDataset(self.storage, sizes, self.synced, self.bad)
