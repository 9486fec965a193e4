import warnings
from itertools import islice

import numpy as np
import pytest

from lit_data import BadSampleError, LitDataError, LitDataWarning, LoaderOptions
from tests.contract.ranks import on_ranks
from tests.contract.training import Probe
from tests.support import quiet_trainer
from tests.toy import ToyData
from tests.toy_dataset import ToyDataset


def test_a_replacement_is_not_in_the_batch_already():
    data = ToyData(sizes=(8,), batch_size=4, bad={0})
    loader = data.train_dataloader()
    assert all(len(set(batch["sample_id"])) == 4 for _ in range(8) for batch in loader)
    assert data.skipped["spoilt"] >= 8


def test_the_last_good_record_of_a_bucket_fills_its_batches():
    batches = list(ToyData(sizes=(4,), bad={0, 1, 2}).train_dataloader())
    assert [batch["record"].tolist() for batch in batches] == [[3, 3], [3, 3]]


@pytest.mark.parametrize("size", [4, 1000])
def test_an_all_bad_bucket_ends_in_an_error(size):
    data = ToyData(sizes=(size,), bad=range(size), num_workers=1)
    with pytest.raises(LitDataError, match=r"no replacement.*toy-\d+\.png: spoilt") as raised:
        next(iter(data.train_dataloader()))
    assert "Traceback" not in str(raised.value)


def test_too_many_bad_samples_raise_but_only_after_a_hundred():
    read = []
    data = ToyData(sizes=(400,), bad=range(100))
    with pytest.raises(LitDataError, match=r"`max_bad_fraction` \(0.1\).*toy-\d+\.png"):
        read.extend(name for batch in data.train_dataloader() for name in batch["sample_id"])
    assert 98 <= len(read) + data.skipped.total() <= 110

    tolerant = ToyData(sizes=(120,), bad=range(30), loader=LoaderOptions(max_bad_fraction=0.4))
    assert len(list(tolerant.train_dataloader())) == 60


@pytest.mark.parametrize("share", [0.3, 0.6, 1.0])
def test_much_data_that_is_over_the_limit_fails_after_few_reads(share):
    reads = []

    def spoil(sample, rng):
        reads.append(sample["record"])
        if sample["record"] % 100 < 100 * share:
            raise BadSampleError(sample["sample_id"], "spoilt")
        return sample

    with pytest.raises(LitDataError, match=r"`max_bad_fraction`|no replacement"):
        list(ToyData(sizes=(10**6,), transform=spoil).train_dataloader())
    assert len(reads) < 600


def test_a_limit_of_zero_tolerates_not_even_one_that_the_audit_would_miss():
    first = next(iter(ToyData(sizes=(10**6,)).train_dataloader()))["record"].tolist()
    data = ToyData(sizes=(10**6,), bad=first[:1], loader=LoaderOptions(max_bad_fraction=0))
    with pytest.raises(LitDataError, match="1 of 1000000 samples are bad"):
        list(islice(data.train_dataloader(), 60))


def test_evenly_spread_bad_samples_under_the_limit_end_no_rank():
    over_the_limit = 0
    for rank in range(4):
        data = ToyData(sizes=(10_000,), batch_size=8, bad={*range(0, 10_000, 11)})
        data.set_ranks(rank=rank, num_replicas=64)
        assert len(list(data.train_dataloader())) == 19
        over_the_limit += data.skipped.total() > 0.1 * (19 * 8 + data.skipped.total())
    assert over_the_limit


class ShardedDataset(ToyDataset):
    def plan(self, batch_size, seed):
        shards = np.arange(len(self)) // 40
        return self.make_plan(batch_size, seed, shards=shards, shard_window=self.window)


class ShardedData(ToyData):
    """20 shards of 40 records, of which the tenth is bad."""

    def __init__(self, window):
        super().__init__(sizes=(20 * 40,), val_sizes=None, batch_size=16, bad=range(360, 400))
        self.window = window

    def build_dataset(self, split):
        dataset = ShardedDataset(self.storage, self.sizes[split], False, self.bad)
        dataset.window = self.window
        return dataset


@pytest.mark.parametrize("window", [1, 2, 8])
def test_one_bad_shard_ends_no_resume(window):
    data, states, batches = ShardedData(window), [], []
    for batch in data.train_dataloader():
        batches.append(batch["record"].tolist())
        states.append((data.state_dict(), data.skipped.total()))
    good = set(range(20 * 40)) - set(data.bad)
    assert {record for batch in batches for record in batch} == good
    assert min(len(set(batch)) for batch in batches) == 16
    troubled = [step for step in range(49) if states[step + 1][1] > states[step][1]]
    assert troubled
    for step in troubled[:: 1 + len(troubled) // 4]:
        resumed = ShardedData(window)
        resumed.load_state_dict(states[step][0])
        taken = [batch["record"].tolist() for batch in islice(resumed.train_dataloader(), 10)]
        assert taken == batches[step + 1 : step + 11]


@pytest.mark.filterwarnings("ignore:A step needs")
@pytest.mark.parametrize("synced", [False, True])
def test_a_bucket_without_a_good_sample_gives_way_to_another(synced):
    by_rank = []
    for rank in range(2):
        data = ToyData(sizes=(12, 40, 1), bad={52}, synced=synced)
        data.set_ranks(rank=rank, num_replicas=2)
        loader = data.train_dataloader()
        by_rank.append([batch for _ in range(4) for batch in loader])
        assert all(batch["image"].shape[0] == 2 for batch in by_rank[-1])
    assert {batch["bucket"] for batches in by_rank for batch in batches} == {0, 1}
    assert data.skipped["spoilt"] >= 1
    if synced:
        assert [b["bucket"] for b in by_rank[0]] == [b["bucket"] for b in by_rank[1]]


def test_bad_samples_at_the_start_of_evaluation_do_not_end_it():
    data = ToyData(val_sizes=(1150,), batch_size=50, bad=range(110))
    assert sum(len(batch["sample_id"]) for batch in data.val_dataloader()) == 1040


def test_a_rank_whose_evaluation_samples_are_all_bad_takes_a_padding_batch():
    data = ToyData(val_sizes=(40,), bad={0, 1})
    data.set_ranks(rank=0, num_replicas=20)
    with pytest.warns(LitDataWarning, match="Every evaluation sample of rank 0 is bad.*padding"):
        (batch,) = data.val_dataloader()
    assert batch["is_padding"]


def test_a_sample_is_named_once_and_counted_each_time(caplog):
    data = ToyData(bad={1})
    for _ in range(20):  # One in nine, but never a hundred samples in one round.
        list(data.val_dataloader())
    assert data.skipped == {"spoilt": 20}
    assert caplog.text.count("toy-1.png: spoilt") == 1


def test_a_wholly_bad_evaluation_batch_is_left_out():
    model = Probe()
    quiet_trainer().validate(model, ToyData(val_sizes=(6,), bad={2, 3}))
    assert [batch.ids for batch in model.evaluated] == [["toy-0", "toy-1"], ["toy-4", "toy-5"]]


def test_an_evaluation_without_a_good_sample_is_an_error():
    with pytest.raises(LitDataError, match=r"Every evaluation sample.*toy-8\.png"):
        list(ToyData(bad=range(9)).val_dataloader())


def uneven_validations():
    results = []
    for arguments in ({"batch_size": 1, "val_sizes": (5,)}, {"val_sizes": (8,), "bad": {2, 3}}):
        model = Probe()
        with warnings.catch_warnings(
            record=True, action="always", category=LitDataWarning
        ) as caught:
            quiet_trainer(devices=2, strategy="ddp").validate(model, ToyData(**arguments))
        results.append((len(model.evaluated), any("sync_dist" in str(w.message) for w in caught)))
    with pytest.raises(LitDataError, match="1 batches, too few for 2 ranks"):
        quiet_trainer(devices=2, strategy="ddp").fit(Probe(), ToyData(sizes=(3,)))
    return results


def test_ranks_that_cannot_take_equal_steps_finish_with_a_warning():
    assert on_ranks(uneven_validations) == [[(3, True), (2, False)], [(2, True), (1, True)]]


def test_control_characters_in_a_name_are_escaped():
    assert (
        str(BadSampleError("a\x1b[2J\né.jpg", "missing file")) == r"a\x1b[2J\né.jpg: missing file"
    )


def test_a_limit_that_is_assigned_later_counts():
    data = ToyData(sizes=(400,), bad=range(100), loader=LoaderOptions(max_bad_fraction=0.4))
    data.loader = LoaderOptions(max_bad_fraction=0.1)
    with pytest.raises(LitDataError, match=r"`max_bad_fraction` \(0.1\)"):
        list(data.train_dataloader())
