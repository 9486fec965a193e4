"""`sync_buckets` on two real ranks. The contract suite holds super-resolution to it."""

from functools import partial

from tests.contract.ranks import on_ranks
from tests.contract.training import Probe, SaveEverywhere, fit
from tests.contract.two_ranks import DDP
from tests.families.super_resolution.support import SMALL, make_text_to_image

OPTIONS = DDP | {"max_epochs": 2, "limit_val_batches": 0}
STOP = 2


class BucketProbe(Probe):
    def __init__(self):
        super().__init__()
        self.buckets = []

    def training_step(self, batch):
        assert batch["image"].shape[2:] == SMALL[batch["bucket"]]["pixel"]
        self.buckets.append(batch["bucket"])
        return super().training_step(batch)


def buckets_on_rank(make, folder):
    """Return the buckets of an unsynced run, a synced one, and that one resumed in mid-epoch."""
    synced, saver = partial(make, sync_buckets=True), SaveEverywhere(folder)
    free, _ = fit(make(), OPTIONS, model=BucketProbe())
    whole, _ = fit(synced(), OPTIONS, callbacks=[saver], model=BucketProbe())
    resumed, _ = fit(synced(), OPTIONS, saver.stops[STOP - 1].path, model=BucketProbe())
    assert resumed.trained == whole.trained[STOP:]
    return free.buckets, whole.buckets, resumed.buckets


def test_only_sync_buckets_keeps_two_ranks_on_one_bucket_also_after_a_resume(files, tmp_path):
    make = partial(make_text_to_image, files)
    free, whole, resumed = zip(*on_ranks(buckets_on_rank, make, tmp_path), strict=True)
    assert free[0] != free[1]
    assert whole[0] == whole[1]
    assert resumed[0] == resumed[1]
    assert set(resumed[0]) == set(SMALL)
