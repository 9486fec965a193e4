import os
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_data import LitDataError, LitDataWarning, LoaderOptions, SubjectFilter
from lit_data.plans.base import BatchKey
from lit_data.plans.streaming import StreamingPlan, shards_to_try
from tests.contract.ranks import on_ranks
from tests.contract.training import SaveEverywhere, fit
from tests.contract.two_ranks import DDP
from tests.families.subject.support import (
    STREAMING_WARNING,
    first_batch,
    ids_of,
    keys_of,
    make_subject,
    members,
    write_tar,
)
from tests.support import digests

pytestmark = pytest.mark.filterwarnings(STREAMING_WARNING)


def streamed(shards, steps, options=(), **arguments):
    loader = LoaderOptions(steps_per_epoch=steps, **dict(options))
    return make_subject(shards, streaming=True, loader=loader, **arguments)


def uneven(folder, counts=(4, 8, 2, 0)):
    """Shards that accept so many samples each, and reject one."""
    good, rejected = members(), members(box=[0, 0, 5, 5])
    for shard, count in enumerate(counts):
        samples = {f"{shard}-{number}": good for number in range(count)}
        write_tar(folder / f"{shard}.tar", samples | {"small": rejected})
    return folder


def batches_of(plan, pass_index):
    return [plan.records(BatchKey(pass_index, 0, number)) for number in range(plan.lengths[0])]


@settings(max_examples=20)
@given(st.integers(1, 12), st.integers(1, 3), st.integers(1, 5), st.integers(0, 9))
def test_a_pass_over_even_shards_has_each_record_once(shards, batches, window, seed):
    plan = StreamingPlan(shards, 2 * batches, lambda some: (some[0], 2 * batches), 2, seed, window)
    whole = batches_of(plan, seed)
    assert sorted(record for batch in whole for record in batch) == [*range(2 * batches * shards)]
    for number, batch in enumerate(whole):
        key = BatchKey(seed, 0, number)
        kin = {record % shards for record in batch + plan.substitutes(key, 0, 9)}
        assert kin == {plan.shard_window(key)[0]}


def test_each_shard_goes_to_one_worker_if_the_window_divides():
    plan = StreamingPlan(32, 10, lambda some: (some[0], 10), 2, seed=0, window=8)
    readers = {(batch[0] % 32, number % 4) for number, batch in enumerate(batches_of(plan, 0))}
    assert len(readers) == 32


def test_it_starts_on_4000_names_and_opens_only_what_it_reads(files, tmp_path, http_server):
    (served := tmp_path / "served").mkdir()
    first = shards_to_try(4000, seed=0)[:4]
    for shard, file in zip(first, files.shards.iterdir(), strict=True):  # No other one exists.
        (served / f"{shard:05}.tar").write_bytes(file.read_bytes())
    url = http_server.serve(served) + "/{00000..03999}.tar"

    def make():
        return streamed(url, 8, {"cache_dir": tmp_path / "cache"}, shard_window=4)

    data = make()
    assert data.summary()["train"].records == 4000 * 6
    assert len(http_server.downloads) == 1
    whole = list(data.train_dataloader())
    assert {name.partition("/")[0] for name in ids_of(whole)} == http_server.downloads.keys()
    assert http_server.downloads == {f"{shard:05}.tar": 1 for shard in first}

    stopped, resumed = make(), make()
    list(islice(stopped.train_dataloader(), 5))
    resumed.load_state_dict(stopped.state_dict())
    assert digests(resumed.train_dataloader()) == digests(whole[5:])


def test_uneven_shards_drop_and_repeat_but_not_the_same_samples(tmp_path):
    loader = streamed(uneven(tmp_path, (4, 8, 2)), 6, samples_per_shard=4).train_dataloader()
    passes = [Counter(keys_of(loader)) for _ in range(8)]
    for visits in passes:
        by_shard = [sorted(n for key, n in visits.items() if key[0] == s) for s in "012"]
        assert by_shard == [[1] * 4, [1] * 4, [2, 2]]
    assert len(sum(passes, Counter())) == 14


def test_it_says_that_a_pass_is_not_exact(own_files):
    data = streamed(own_files.shards, 3)
    with pytest.warns(LitDataWarning, match="takes 6 samples from each shard"):
        data.setup("fit")
    assert "drops or repeats" in repr(data.summary())
    assert data.summary()["train"].left_out == {"too white": 2}


def test_the_next_shard_stands_in_for_one_that_accepts_nothing(tmp_path, caplog):
    keys = keys_of(streamed(uneven(tmp_path, (4, 0, 0)), 6).train_dataloader())
    assert Counter(keys) == {f"0-{number}": 3 for number in range(4)}
    assert "Skipped shard 1.tar, which accepts nothing: {'box area': 1}" in caplog.text


def test_a_filter_that_rejects_everything_is_an_error_with_the_counts(tmp_path):
    data = streamed(uneven(tmp_path), 6, filter=SubjectFilter(min_ids=3))
    with pytest.raises(LitDataError, match=r"4 shards in a row.*'ids in box': 14"):
        data.setup("fit")


def test_bad_samples_are_replaced_and_counted_from_workers(tmp_path, caplog):
    samples = {key: members() for key in "abc"} | {"d": members(json=b"{")}
    data = streamed(write_tar(tmp_path / "a.tar", samples), 2, samples_per_shard=4, num_workers=1)
    assert set(keys_of(data.train_dataloader())) == set("abc")
    assert data.skipped["bad annotation"] >= 1
    assert "a.tar/d" in caplog.text


def test_the_bad_samples_of_a_shard_that_accepts_nothing_are_named_or_raise(tmp_path, caplog):
    write_tar(uneven(tmp_path, (4,)) / "1.tar", {key: members(json=b"{") for key in "ab"})
    list(streamed(tmp_path, 4).train_dataloader())
    assert [caplog.text.count(f"1.tar:{key}") for key in "ab"] == [1, 1]
    with pytest.raises(LitDataError, match=r"Bad sample .*1\.tar:a"):
        list(streamed(tmp_path, 4, {"on_error": "raise"}).train_dataloader())


def test_a_missing_shard_is_an_error_when_it_is_reached(tmp_path):
    data = streamed(uneven(tmp_path, (4, 4)) / "{0..2}.tar", 6, samples_per_shard=4, num_workers=1)
    with pytest.raises(LitDataError, match=r"/2\.tar"):
        list(data.train_dataloader())


def test_a_cut_shard_is_reported(tmp_path):
    shard = uneven(tmp_path, (4,)) / "0.tar"
    shard.write_bytes(shard.read_bytes()[: shard.read_bytes().index(b"small.jpg")])
    with pytest.warns(LitDataWarning, match=r"0\.tar is incomplete"):
        first_batch(streamed(shard, 2))


def test_true_counts_once_every_shard_is_indexed_but_a_resume_keeps_its_plan(tmp_path):
    folder = uneven(tmp_path)
    whole = digests(streamed(folder, 7).train_dataloader())
    stopped = streamed(folder, 7)
    list(islice(stopped.train_dataloader(), 3))

    indexed = digests(make_subject(folder).train_dataloader())
    exact = streamed(folder, 7)
    assert digests(exact.train_dataloader()) == indexed != whole
    assert "streaming" not in exact.summary()["train"].notes

    resumed = streamed(folder, 7)
    resumed.setup("fit")
    resumed.load_state_dict(stopped.state_dict())
    assert digests(resumed.train_dataloader()) == whole[3:]


def train_and_resume(folder, caches):
    rank = int(os.environ["LOCAL_RANK"])

    def make():
        return streamed(folder, 5, {"cache_dir": caches[rank]}, num_workers=2, samples_per_shard=4)

    saver, options = SaveEverywhere(folder / "checkpoints"), DDP | {"max_epochs": 2}
    whole, _ = fit(make(), options, callbacks=[saver])
    return whole.trained, fit(make(), options, saver.stops[2].path)[0].trained


@pytest.mark.slow
def test_two_ranks_on_uneven_shards_keep_equal_steps_and_resume_exactly(tmp_path):
    folder, caches = uneven(tmp_path), [tmp_path / "indexed", tmp_path / "fresh"]
    make_subject(folder, loader=LoaderOptions(cache_dir=caches[0])).setup("fit")  # One node only.
    ranks = on_ranks(train_and_resume, folder, caches)
    for whole, resumed in ranks:
        assert len(whole) == 10
        assert resumed == whole[3:]
    alone = streamed(folder, 20, samples_per_shard=4).train_dataloader()
    together = [batch.digest for step in zip(*(r[0] for r in ranks), strict=True) for batch in step]
    assert together == digests(alone)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"streaming": True}, "steps_per_epoch"), ({"samples_per_shard": 9}, "streaming=True")],
)
def test_options_that_need_each_other(files, arguments, message):
    with pytest.raises(LitDataError, match=message):
        make_subject(files.shards, **arguments)
