from collections import Counter

import pytest
import torch

from lit_data import (
    BatchLayout,
    LitDataError,
    LitDataWarning,
    LoaderOptions,
    MixedDataModule,
    Normalization,
)
from tests.contract.training import fit
from tests.support import digests
from tests.toy import ToyData


class SignedToyData(ToyData):
    layout = BatchLayout({"image": Normalization((0.5,) * 3, (0.5,) * 3)}, shared=("bucket",))


def two_sources(first=(), second=(), **arguments):
    sources = {
        "unit": ToyData(**{"sizes": (20,), "batch_size": 2} | dict(first)),
        "signed": SignedToyData(**{"sizes": (30,), "batch_size": 5} | dict(second)),
    }
    return MixedDataModule(sources, **arguments)


def add_trail(mark):
    return lambda sample, rng: {"image": sample["image"], "trail": sample.get("trail", "") + mark}


def test_each_source_keeps_its_batch_size_and_normalisation():
    batches = list(two_sources().train_dataloader())
    forms = Counter((b["source"], len(b["image"]), bool(b["image"].min() < 0)) for b in batches)
    assert forms == {("unit", 2, False): 10, ("signed", 5, True): 6}
    data = two_sources(loader=LoaderOptions(uint8=True))
    assert digests(map(data.to_float, data.train_dataloader())) == digests(batches)


@pytest.mark.parametrize("weights", [{"signed": 3, "unit": 1}, [0.25, 0.75]])
def test_weights_are_shares_of_the_steps(weights):
    sources = Counter(b["source"] for b in two_sources(weights=weights).train_dataloader())
    assert sources == {"unit": 4, "signed": 12}


def test_sources_in_a_list_are_named_by_their_place():
    data = MixedDataModule([ToyData(), ToyData(batch_size=3)], [1, 1])
    assert {(b["source"], len(b["image"])) for b in data.train_dataloader()} == {(0, 2), (1, 3)}


def test_a_source_given_twice_is_not_shuffled_alike():
    toy = ToyData()
    batches = list(MixedDataModule([toy, toy]).train_dataloader())
    first, second = ([b["sample_id"] for b in batches if b["source"] == key] for key in (0, 1))
    assert first != second


def test_the_mixtures_transform_follows_the_sources_own():
    data = two_sources(first={"transform": add_trail("own ")}, transform=add_trail("common"))
    trails = {(b["source"], b["trail"][0]) for b in data.train_dataloader()}
    assert trails == {("unit", "own common"), ("signed", "common")}


def test_a_transform_can_drop_a_field_named_source_unless_it_is_a_mixtures():
    class Tagged(ToyData):
        def build_dataset(self, split):
            records = super().build_dataset(split)
            load = records.load
            records.load = lambda record, rng: load(record, rng) | {"source": "camera"}
            return records

    assert "source" in Tagged().batch_at()
    assert "source" not in Tagged(transform=add_trail("")).batch_at()

    toy = ToyData(transform=add_trail(""), train_transform=lambda s, rng: s | {"saw": s["source"]})
    batch = MixedDataModule({"toy": toy}).batch_at()
    assert (batch["source"], batch["saw"][0]) == ("toy", "toy")


def test_evaluation_gives_the_batches_of_each_source_that_has_the_split():
    options = {"loader": LoaderOptions(eval_batch_size=3)}
    batches = list(two_sources(second=options).val_dataloader())
    assert [batch.pop("source") for batch in batches] == ["unit"] * 5 + ["signed"] * 4
    alone = [*ToyData().val_dataloader(), *SignedToyData(**options).val_dataloader()]
    assert digests(batches) == digests(alone)

    without = {"val_sizes": None}
    assert {b["source"] for b in two_sources(first=without).test_dataloader()} == {"signed"}
    assert not fit(two_sources(without, without), {"max_epochs": 1})[0].evaluated


def test_the_summary_lists_each_sources_groups_and_batch_size():
    train = two_sources(first={"sizes": (20, 4)}).summary()["train"]
    assert (train.records, train.steps) == (54, 18)
    assert train.groups == {"unit: bucket 0": 20, "unit: bucket 1": 4, "signed: bucket 0": 30}
    assert train.notes == {"unit: batch size": "2", "signed: batch size": "5"}


def test_storage_options_reach_the_sources_that_have_none_of_their_own(tmp_path):
    own = {"loader": LoaderOptions(cache_size=5)}
    data = two_sources(first=own, loader=LoaderOptions(cache_dir=tmp_path, cache_size=9))
    storages = [part.records.storage for part in data.dataset("train").sources]
    assert [(s.cache_dir, s.cache_size) for s in storages] == [(tmp_path, 5), (tmp_path, 9)]


def test_workers_asked_of_a_source_alone_are_not_dropped_in_silence():
    with pytest.warns(LitDataWarning, match="Set it on the MixedDataModule"):
        two_sources(first={"num_workers": 2})


def test_a_checkpoint_holds_no_credentials_of_a_source(tmp_path):
    secret = {"loader": LoaderOptions(storage_options={"secret": "hush"})}
    fit(two_sources(first=secret), {"max_steps": 1})[1].save_checkpoint(tmp_path / "a.ckpt")
    assert "hush" not in repr(torch.load(tmp_path / "a.ckpt", weights_only=True))
    with pytest.raises(LitDataError, match=r"Pass it again: .*sources="):
        MixedDataModule.load_from_checkpoint(tmp_path / "a.ckpt")


@pytest.mark.parametrize("key", [0, "toy"])
def test_a_mixture_from_saved_arguments_has_datamodules_as_its_sources(key):
    saved = MixedDataModule({key: ToyData()} if key else [ToyData()]).hparams
    assert isinstance(MixedDataModule(**saved).sources[key], ToyData)


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        ({}, None, "`sources` is empty"),
        (ToyData(), None, "a dictionary or a list"),
        (["data.tsv"], None, "Source 0 must be a lit_data DataModule"),
        ([two_sources()], None, "itself a mixture"),
        ([{"class_path": "builtins.dict"}], None, "no lit_data DataModule 'builtins.dict'"),
        ({"a": ToyData()}, {"b": 1}, r"one number for each of \['a'\]"),
        ([ToyData()], [1, 2], "one number for each"),
        ([ToyData()], 1, "`weights` must be a dictionary or a list"),
        ([ToyData()], [0], "a number above 0"),
        ([ToyData()], [float("nan")], "a number of at least 0"),
        ([ToyData(sizes=None)], None, "no train data"),
    ],
)
def test_wrong_arguments_are_explained(sources, weights, message):
    with pytest.raises(LitDataError, match=message):
        MixedDataModule(sources, weights).setup("fit")
