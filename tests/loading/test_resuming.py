"""Resuming at another batch size."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import chain, islice, takewhile
from operator import eq

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_data import (
    LitDataError,
    LitDataWarning,
    LoaderOptions,
    MixedDataModule,
    QuadrupedDataModule,
    TarCaptionDataModule,
)
from lit_data.loading.resuming import Resumer
from lit_data.loading.state import LoaderState
from lit_data.plans.base import BatchKey
from lit_data.plans.buckets import BucketPlan
from lit_data.plans.mixture import MixturePlan
from lit_data.plans.windows import FullShufflePlan
from lit_data.testing import write_quadruped_data, write_tar_caption_data
from tests.contract.ranks import on_ranks
from tests.contract.training import Probe, SaveEverywhere, fit
from tests.plans.test_schedule import buckets_of
from tests.plans.test_windows import rows
from tests.support import digest
from tests.toy import ToyData

SOURCE = 10**6
MOST_RANKS, LARGEST_BATCH = 4, 6
ENOUGH = MOST_RANKS * LARGEST_BATCH
"""A group of this many records never repeats them to fill a step."""


# Plans


@st.composite
def sources(draw):
    """A maker of plans by batch size, and each record's group and draws in a pass."""
    seed, synced = draw(st.integers(0, 2**40)), draw(st.booleans())
    if draw(st.booleans()):
        buckets = buckets_of(draw(st.lists(st.integers(ENOUGH, 90), min_size=1, max_size=3)))
        groups = {record: (name, 1) for name, own in buckets.items() for record in own}
        return lambda size: BucketPlan(buckets, size, seed, synced), groups
    shares = draw(st.sampled_from([(1.0,), (0.6, 0.0, 0.4)]))
    data = rows(draw(st.integers(90, 160)), draw(st.integers(1, 30)), shares, seed=seed)
    by_shard = draw(st.sampled_from([(1,), (1, 2, 0), (1, 1, 1, 1, 6)]))
    data.weight[:] = [by_shard[shard % len(by_shard)] for shard in data.shard]
    window = draw(st.sampled_from([None, 1, 5, "all"]))
    assume(all(data.weight[data.group == group].sum() >= ENOUGH for group in set(data.group)))

    def make(size):
        if window == "all":
            return FullShufflePlan(data.plan(size).shard_groups, size, seed, synced)
        return data.plan(size, seed, synced=synced, window=window)

    return make, dict(
        enumerate(zip(data.group.tolist(), data.weight.astype(int).tolist(), strict=True))
    )


def mixture_of(makers, weights):
    def make(sizes):
        plans = {str(n): maker(sizes[n]) for n, maker in enumerate(makers)}
        return MixturePlan(
            plans, range(0, 3 * SOURCE, SOURCE), {0: tuple(filter(None, weights))}, seed=5
        )

    return make


def stints_of(sizes):
    return st.lists(st.tuples(sizes, st.integers(1, MOST_RANKS), st.integers(0, 9)), min_size=2)


def run(make, stints):
    """Yield the pass and the records of each rank's batch, through a checkpoint at each stint."""
    state = LoaderState()
    for size, ranks, steps in stints:
        plan, workers_plan = make(size), make(size)
        fingerprint = {"batch_size": str(size), "plan": plan.fingerprint()}
        resumed = Resumer(plan, fingerprint).carry_over(state, ranks)
        state, schedule = resumed.state, resumed.schedule
        assert not resumed.warnings
        keys = (schedule.batch_parts(state.position, rank) for rank in range(ranks))
        for step in islice(zip(*keys, strict=True), steps):
            assert not plan.synced or len({key.batch.group for key in step}) == 1
            for key in step:
                if key.batching != workers_plan.batching:
                    workers_plan = workers_plan.rebatched(key.batching)
                records = workers_plan.records(key.batch)
                part = len(records) // key.parts
                assert part in (size if isinstance(size, tuple) else [size])
                yield key.batch.pass_index, records[key.part * part :][:part]
        reached = replace(state, position=schedule.advance(state.position, steps))
        state = LoaderState.from_dict(json.loads(json.dumps(reached.to_dict())))


def assert_passes_are_whole(batches, groups):
    by_pass = {}
    for pass_index, records in batches:
        assert len({groups[record][0] for record in records}) == 1
        by_pass.setdefault(pass_index, Counter()).update(records)
    assert len(by_pass) >= 3
    for seen in list(by_pass.values())[:-1]:
        assert all(count <= groups[record][1] for record, count in seen.items())
        lost = Counter()
        for record, (name, weight) in groups.items():
            lost[name] += weight - seen[record]
        assert max(lost.values()) < ENOUGH


def to_the_third_pass(stints, groups):
    size, ranks, _ = stints[-1]
    least = min(size) if isinstance(size, tuple) else size
    draws = sum(weight for _, weight in groups.values())
    return [*stints, (size, ranks, 2 * draws // (least * ranks) + 1)]


def of_all(drawn):
    return {
        number * SOURCE + record: ((number, name), weight)
        for number, (_, own) in enumerate(drawn)
        for record, (name, weight) in own.items()
    }


batch_sizes = st.integers(1, LARGEST_BATCH)


@settings(max_examples=30)
@given(sources(), stints_of(batch_sizes))
def test_a_chain_of_resumes_repeats_nothing_and_loses_only_remainders(source, stints):
    make, groups = source
    assert_passes_are_whole(run(make, to_the_third_pass(stints, groups)), groups)


@settings(max_examples=20)
@given(st.tuples(sources(), sources()), stints_of(st.tuples(batch_sizes, batch_sizes)))
def test_so_does_a_mixture(drawn, stints):
    make, groups = mixture_of([make for make, _ in drawn], [None, None]), of_all(drawn)
    assert_passes_are_whole(run(make, to_the_third_pass(stints, groups)), groups)


@settings(max_examples=20)
@given(
    st.tuples(sources(), sources()),
    st.floats(0.2, 5),
    st.lists(st.tuples(st.tuples(batch_sizes, batch_sizes), st.integers(0, 60)), min_size=2),
)
def test_with_weights_each_group_goes_on_in_its_own_order(drawn, weight, stints):
    """On one rank, as a mixture's pass leaves out the batches that fill no step."""
    make, groups = mixture_of([make for make, _ in drawn], [1.0, weight]), of_all(drawn)
    taken = {name: [] for name, _ in groups.values()}
    for _, records in run(make, [(sizes, 1, steps) for sizes, steps in stints]):
        taken[groups[records[0]][0]] += records
    for number, (make_source, _) in enumerate(drawn):
        plan = make_source(1)
        for group in plan.lengths.nonzero()[0].tolist():
            first = number * SOURCE + plan.records(BatchKey(0, group, 0))[0]
            left, pass_index = taken[groups[first][0]], 0
            while left:
                keys = (BatchKey(pass_index, group, n) for n in range(plan.lengths[group]))
                order = [number * SOURCE + plan.records(key)[0] for key in keys]
                same = len(list(takewhile(bool, map(eq, left, order))))
                assert same == len(left) or len(order) - same < LARGEST_BATCH
                # The next pass may begin with the very records that were left over.
                ends = range(same, max(same - LARGEST_BATCH, 0), -1)
                following = plan.records(BatchKey(pass_index + 1, group, 0))[0] + number * SOURCE
                same = next(n for n in ends if left[n : n + 1] in ([], [following]))
                left, pass_index = left[same:], pass_index + 1


# DataModules


def samples_of(batch):
    tensors = {name: value for name, value in batch.items() if torch.is_tensor(value)}
    names = enumerate(batch["sample_id"])
    return [(name, digest({k: value[n] for k, value in tensors.items()})) for n, name in names]


def steps_on(make, ranks, steps, state=None):
    """Return each step's samples over all ranks, and the state that is reached."""
    by_rank = []
    for rank in range(ranks):
        data = make()
        data.set_ranks(rank=rank, num_replicas=ranks)
        if state:
            data.load_state_dict(state)
        loader = data.train_dataloader()
        batches = (batch for _ in range(steps) for batch in loader)
        by_rank.append(list(map(samples_of, islice(batches, steps))))
    return [list(chain(*step)) for step in zip(*by_rank, strict=True)], data.state_dict()


def toys(batch_size, **arguments):
    return ToyData(sizes=(70, 41), batch_size=batch_size, **arguments)


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    options = {"tars": 6, "rows_per_tar": 24, "videos": 0, "val_videos": 0, "image_size": 16}
    return write_tar_caption_data(tmp_path_factory.mktemp("tars"), **options).manifest


@pytest.fixture(scope="module")
def makers(tars, tmp_path_factory):
    animals = write_quadruped_data(tmp_path_factory.mktemp("animals"), size=16)
    lenient = LoaderOptions(max_bad_fraction=1)
    return {
        "buckets": toys,
        "synced": partial(toys, synced=True),
        "bad samples": partial(toys, bad=range(0, 111, 3), loader=lenient),
        "tars": lambda size: TarCaptionDataModule(tars, image_size=16, batch_size=size),
        "balanced": lambda size: QuadrupedDataModule(
            animals, image_size=8, mask_size=8, batch_size=size
        ),
        "mixture": lambda size: MixedDataModule([toys(size), toys(2 * size, seed=1)], [1, 2]),
    }


@pytest.mark.filterwarnings("ignore:.*repeat")
@pytest.mark.parametrize(
    "kind", ["buckets", "synced", "bad samples", "tars", "balanced", "mixture"]
)
def test_a_batch_split_among_more_ranks_has_the_very_same_samples(makers, kind):
    make = makers[kind]
    whole, _ = steps_on(partial(make, 8), 2, 13)
    _, state = steps_on(partial(make, 8), 2, 3)
    halved, state = steps_on(partial(make, 4), 4, 5, state)
    quartered, state = steps_on(partial(make, 2), 8, 1, state)
    again, _ = steps_on(partial(make, 8), 2, 4, state)
    assert halved + quartered + again == whole[3:]


def as_format_1(state):
    return {name: value for name, value in state.items() if name != "batching"} | {"version": 1}


@pytest.mark.parametrize("kind", ["buckets", "tars"])
def test_a_state_of_format_1_resumes_at_other_sizes_too(makers, kind):
    make = makers[kind]
    before, state = steps_on(partial(make, 8), 1, 4)
    for size, ranks in [(4, 2), (3, 1)]:
        expected, _ = steps_on(partial(make, size), ranks, 5, state)
        assert steps_on(partial(make, size), ranks, 5, as_format_1(state))[0] == expected
        names = [name for step in before + expected for name, _ in step]
        assert len(set(names)) == len(names)


def test_workers_that_are_older_than_the_state_follow_it():
    _, state = steps_on(partial(toys, 5), 1, 3)
    expected, _ = steps_on(partial(toys, 3), 1, 6, state)
    data = toys(3, num_workers=2)
    loader = data.train_dataloader()
    next(iter(loader))
    data.load_state_dict(state)
    assert list(map(samples_of, islice(loader, 6))) == expected


def test_a_trainer_goes_on_at_another_size_and_batch_at_follows_it(tmp_path):
    saver = SaveEverywhere(tmp_path / "first")
    first, _ = fit(ToyData(sizes=(61,), batch_size=5), {"max_steps": 4}, callbacks=[saver])
    make, later = partial(ToyData, sizes=(61,), batch_size=3), SaveEverywhere(tmp_path / "second")
    second, _ = fit(make(), {"max_steps": 4 + 15}, saver.stops[3].path, callbacks=[later])
    names = [name for batch in first.trained + second.trained[:13] for name in batch.ids]
    assert len(set(names)) == len(names) == 59

    third, _ = fit(make(), {"max_steps": 4 + 15}, later.stops[1].path)
    assert third.trained == second.trained[2:]
    for checkpoint in (saver.stops[3].path, later.stops[1].path):
        assert digest(make().batch_at(4 + 14, checkpoint=checkpoint)) == second.trained[14].digest
    with pytest.raises(LitDataError, match="comes before the checkpoint"):
        make().batch_at(2, checkpoint=later.stops[1].path)


def names_in(batches):
    return [name for batch in batches for name in batch.ids]


class PlansItsSteps(Probe):
    """Makes Lightning ask for the loader before it restores its counts."""

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


@pytest.mark.parametrize(
    ("before", "after", "model"), [(3, 8, Probe), (8, 3, Probe), (4, 12, PlansItsSteps)]
)
def test_a_resumed_epoch_ends_with_its_pass(tmp_path, before, after, model):
    make, saver = partial(ToyData, sizes=(24,)), SaveEverywhere(tmp_path)
    first, _ = fit(make(batch_size=before), {"max_epochs": 1}, callbacks=[saver])
    for stop in saver.stops:
        second, _ = fit(make(batch_size=after), {"max_epochs": 2}, stop.path, model=model())
        left = (24 - before * stop.batches) // after
        assert len(second.trained) == left + 24 // after, stop
        one_pass = names_in(first.trained[: stop.batches] + second.trained[:left])
        assert len(set(one_pass)) == len(one_pass)
        assert len(set(names_in(second.trained[left:]))) == 24


@pytest.mark.parametrize(("size", "ranks", "left"), [(3, 1, 21), (40, 1, 1), (4, 4, 4)])
def test_so_does_that_of_a_plain_loop(size, ranks, left):
    make = partial(ToyData, sizes=(80,))
    data = make(batch_size=size)
    data.set_ranks(rank=0, num_replicas=ranks)
    data.load_state_dict(steps_on(partial(make, batch_size=8), 1, 2)[1])
    loader = data.train_dataloader()
    assert [len(list(loader)) for _ in range(2)] == [left, 80 // (size * ranks)]


def test_a_weighted_mixture_keeps_the_share_of_its_epoch_that_is_done():
    def make(size):
        sources = [ToyData(sizes=(120,), batch_size=size, seed=seed) for seed in (0, 1)]
        return MixedDataModule(sources, [1, 3])

    _, a_quarter = steps_on(partial(make, 6), 1, 10)
    _, a_half = steps_on(partial(make, 4), 1, 15, a_quarter)
    (data := make(10)).load_state_dict(a_half)
    assert len(list(data.train_dataloader())) == 12


@pytest.mark.filterwarnings("ignore:.*repeat")
def test_a_plan_that_is_not_resizable_warns_of_any_other_size(makers):
    _, state = steps_on(partial(makers["balanced"], 4), 1, 2)
    with pytest.warns(LitDataWarning, match="batch_size was 4 and is now 3.*start of pass 1"):
        steps_on(partial(makers["balanced"], 3), 1, 1, state)


class Recorder(Probe):
    def training_step(self, batch):
        self.evaluated.append(samples_of(batch))
        return super().training_step(batch)


def train_on_rank(manifest, ranks, size, folder, checkpoint):
    data = TarCaptionDataModule(manifest, image_size=16, batch_size=size, num_workers=1)
    saver, options = SaveEverywhere(folder), {"devices": ranks, "strategy": "ddp", "max_epochs": 2}
    model, _ = fit(data, options, checkpoint, [saver], Recorder())
    return model.evaluated, saver.stops[2].path


def resume_on_four(manifest, folder, checkpoint):
    """Resume two runs in one launch, as starting the ranks is what takes the time."""
    split, _ = train_on_rank(manifest, 4, 4, folder / "four", checkpoint)
    options = {"devices": 4, "strategy": "ddp", "max_epochs": 1, "limit_val_batches": 0}
    model, _ = fit(ToyData((80,), batch_size=4), options, folder / "batch-4.ckpt")
    return split, names_in(model.trained)


@pytest.mark.slow
def test_four_ranks_go_on_from_two_of_twice_their_size_and_from_one_of_their_size(tars, tmp_path):
    options = {"max_steps": 5, "limit_val_batches": 0}
    alone, _ = fit(ToyData((80,), batch_size=4), options, callbacks=[SaveEverywhere(tmp_path)])
    whole = on_ranks(train_on_rank, tars, 2, 8, tmp_path / "two", None)
    resumed = on_ranks(resume_on_four, tars, tmp_path, whole[0][1], world_size=4)
    before, after = (
        [list(chain(*step)) for step in zip(*(rank[0] for rank in ranks), strict=True)]
        for ranks in (whole, resumed)
    )
    assert len(after) > 10
    assert after == before[3:]

    seen = [*names_in(alone.trained[:4]), *chain(*(names for _, names in resumed))]
    assert len(seen) == len(set(seen)) == 80


def ids_trained(data, is_bare, ranks, options, checkpoint=None, callbacks=()):
    data.set_ranks(rank=ranks[0], num_replicas=ranks[1])
    model, _ = fit(data.train_dataloader() if is_bare else data, options, checkpoint, callbacks)
    return [name for batch in model.trained for name in batch.ids]


@pytest.mark.parametrize("is_bare", [False, True], ids=["datamodule", "loader"])
@pytest.mark.parametrize(
    ("before", "after", "size", "steps", "epochs"),
    [
        (1, 4, 2, 4, 2),
        (1, 4, 2, 12, 1),
        (1, 4, 2, 12, 2),
        (4, 1, 2, 2, 1),
        (2, 5, 2, 5, 2),
        (1, 4, 2, 20, 1),
        (1, 4, 2, 20, 2),
        (1, 1, 4, 4, 1),
    ],
)
def test_each_epoch_ends_with_its_pass_on_other_ranks(
    before, after, size, steps, is_bare, epochs, tmp_path
):
    options, seen = {"max_epochs": epochs, "limit_val_batches": 0}, Counter()
    for rank in range(before):
        saver = ModelCheckpoint(
            tmp_path / str(rank), "{step}", every_n_train_steps=steps, save_top_k=-1
        )
        first = options | {"enable_checkpointing": True}
        seen.update(
            ids_trained(
                ToyData((40,), batch_size=2), is_bare, (rank, before), first, None, [saver]
            )[: 2 * steps]
        )
    for rank in range(after):
        checkpoint = tmp_path / f"0/step={steps}.ckpt"
        seen.update(
            ids_trained(
                ToyData((40,), batch_size=size), is_bare, (rank, after), options, checkpoint
            )
        )
    assert Counter(seen.values()) == {epochs: 40}
