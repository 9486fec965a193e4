import warnings

import pytest

from lit_data import BadSampleError, LitDataError, LitDataWarning, LoaderOptions
from tests.contract.ranks import on_ranks
from tests.contract.training import Probe
from tests.support import quiet_trainer
from tests.toy import ToyData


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

    tolerant = ToyData(sizes=(400,), bad=range(100), loader=LoaderOptions(max_bad_fraction=0.4))
    assert len(list(tolerant.train_dataloader())) == 200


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
