"""Fillers, and which runs get them."""

from collections import Counter
from types import SimpleNamespace

import pytest
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy

from lit_data import LitDataError, LoaderOptions, MixedDataModule
from tests.support import digests
from tests.toy import ToyData

PADDED = LoaderOptions(pad_evaluation=True)


def on_each_rank(data, world_size):
    loader, rounds = data.val_dataloader(), []
    for rank in range(world_size):
        data.set_ranks(rank=rank, num_replicas=world_size)
        rounds.append(list(loader))
        assert len(rounds[-1]) == len(loader)
    return rounds


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(
    ("sizes", "bad", "world_size", "fillers"),
    [
        pytest.param((3,), (), 2, 1, id="uneven"),
        pytest.param((4,), (0,), 2, 1, id="a bad first batch"),
        pytest.param((4,), (1, 3), 2, 2, id="only bad batches"),
        pytest.param((1,), (), 4, 3, id="fewer samples than ranks"),
        pytest.param((2, 3), (0, 1, 2, 4), 3, 5, id="one good sample, in another bucket"),
    ],
)
def test_ranks_take_equal_steps_and_count_each_sample_once(
    sizes, bad, world_size, fillers, num_workers
):
    data = ToyData(val_sizes=sizes, bad=bad, batch_size=1, num_workers=num_workers, loader=PADDED)
    rounds = on_each_rank(data, world_size)
    batches = [batch for own in rounds for batch in own]

    assert len(set(map(len, rounds))) == 1
    assert [batch["is_padding"] for batch in batches if "is_padding" in batch] == [True] * fillers
    real = [int(batch["record"]) for batch in batches if "is_padding" not in batch]
    assert sorted(real) == [record for record in range(sum(sizes)) if record not in bad]
    assert data.skipped == Counter(spoilt=len(bad))


def test_the_real_batches_are_those_of_a_run_that_does_not_pad():
    padded, plain = on_each_rank(ToyData(loader=PADDED), 2), on_each_rank(ToyData(), 2)
    assert list(map(digests, padded)) == list(map(digests, plain))


def test_a_mixtures_filler_is_from_the_source_of_its_step_and_can_be_replayed():
    sources = {name: ToyData(val_sizes=(n,), batch_size=1) for name, n in (("a", 2), ("b", 1))}
    data = MixedDataModule(sources, loader=PADDED)
    filler = on_each_rank(data, 2)[1][1]
    assert (filler["source"], filler["is_padding"]) == ("b", True)
    assert digests([data.batch_at(1, rank=1, world_size=2, split="val")]) == digests([filler])


def test_data_without_one_good_sample_is_an_error():
    data = ToyData(val_sizes=(3,), bad=(0, 1, 2), loader=PADDED)
    with pytest.raises(LitDataError, match=r"no sample to pad.*all 3 records.*spoilt"):
        list(data.val_dataloader())


@pytest.mark.parametrize(
    ("strategy", "option", "steps"),
    [(FSDPStrategy, None, 2), (FSDPStrategy, False, 1), (DDPStrategy, None, 1)],
)
def test_the_strategy_decides_unless_the_option_does(strategy, option, steps):
    data = ToyData(val_sizes=(3,), batch_size=1, loader=LoaderOptions(pad_evaluation=option))
    loader = data.val_dataloader()
    data.trainer = SimpleNamespace(
        state=SimpleNamespace(status="running", fn="validate"),
        strategy=strategy(),
        distributed_sampler_kwargs={"rank": 1, "num_replicas": 2},
    )
    assert len(loader) == steps
