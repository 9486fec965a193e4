"""Apart from its DataModule, so that spawned workers need not import Lightning."""

import numpy as np

from lit_data import BadSampleError, RecordDataset
from lit_data.plans.buckets import BucketPlan


class ToyDataset(RecordDataset):
    def __init__(self, storage, sizes, synced, bad):
        super().__init__(storage)
        self.bucket_of = np.repeat(np.arange(len(sizes)), sizes)
        self.synced, self.bad = synced, bad

    def __len__(self):
        return len(self.bucket_of)

    def sample_id(self, record):
        return f"toy-{record}"

    def groups(self):
        return {
            f"bucket {b}": np.flatnonzero(self.bucket_of == b) for b in np.unique(self.bucket_of)
        }

    def plan(self, batch_size, seed):
        return BucketPlan(self.groups(), batch_size, seed, self.synced)

    def load(self, record, rng):
        if record in self.bad:
            raise BadSampleError(f"toy-{record}.png", "spoilt")
        bucket = int(self.bucket_of[record])
        image = rng.integers(0, 256, (4, 4 + 40 * bucket, 3), np.uint8)
        return {"record": record, "image": image, "bucket": bucket}
