"""An assignment to a DataModule's argument takes effect, or raises."""

import inspect
from collections import Counter
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from lit_data import (
    CaptionedDataModule,
    LitDataError,
    LoaderOptions,
    MixedDataModule,
    SubjectPromptDataModule,
    SyntheticCaptionDataModule,
    TarCaptionDataModule,
)
from lit_data.testing import write_captioned_data, write_subject_data
from tests.compatibility import runs
from tests.contract.training import fit
from tests.features.support import write
from tests.support import digests
from tests.toy import ToyData

ASSIGNABLE = {
    "batch_size",
    "num_workers",
    "seed",
    "transform",
    "train_transform",
    "exclude",
    "loader",
    "weights",
}


def invert(sample, rng):
    return sample | {"image": 255 - sample["image"]}


def batches_of(data):
    return digests(data.train_dataloader())


@pytest.mark.parametrize(
    "name",
    [
        "region",
        "subject",
        "quadruped, image",
        "text to image",
        "super resolution",
        "tar captions",
        "captioned",
        "synthetic",
        "mixture",
    ],
)
def test_an_argument_that_cannot_change_is_refused(name):
    data = runs.RUNS[name]()
    for argument in inspect.signature(type(data)).parameters.keys() - ASSIGNABLE:
        with pytest.raises(LitDataError, match=f"`{argument}` cannot be changed"):
            setattr(data, argument, 128)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_captioned_data(tmp_path_factory.mktemp("photos"), images=12, videos=0).folder


@pytest.mark.parametrize(
    "change",
    [
        {"batch_size": 3},
        {"seed": 1},
        {"transform": invert},
        {"train_transform": invert},
        {"loader": LoaderOptions(uint8=True)},
        {"loader": LoaderOptions(reduced_jpeg=True)},
    ],
)
@pytest.mark.parametrize("place", ["alone", "source", "mixture"])
def test_the_others_give_what_the_constructor_does(change, place, folder):
    (name, value), *_ = change.items()
    is_the_mixtures = name == "batch_size" if place == "mixture" else getattr(value, "uint8", False)
    if place != "alone" and is_the_mixtures:
        place = {"source": "mixture", "mixture": "source"}[place]

    def make(**arguments):
        own = arguments if place != "mixture" else {}
        source = CaptionedDataModule(folder, image_size=16, **{"batch_size": 4} | own)
        outer = {} if own else arguments
        return source, source if place == "alone" else MixedDataModule([source], **outer)

    source, data = make()
    before = batches_of(make()[1])
    data.setup("fit")
    setattr(data if place == "mixture" else source, name, value)
    assert batches_of(data) == batches_of(make(**change)[1]) != before


def test_a_seed_that_decides_the_splits_takes_effect_too(tmp_path):
    shards = write_subject_data(tmp_path, shards=6, accepted=2).shards

    def make(seed):
        return SubjectPromptDataModule(shards, splits=(0.5, 0.5, 0), image_size=64, seed=seed)

    def held_out(data):
        return [data.dataset("val").sample_id(n) for n in range(len(data.dataset("val")))]

    before = held_out(data := make(0))
    data.seed = 1
    assert held_out(data) == held_out(make(1)) != before
    assert data.hparams["seed"] == 1


def test_a_mixtures_weights_may_be_assigned_or_edited():
    def make(weights):
        return MixedDataModule({"a": ToyData(), "b": ToyData()}, weights)

    data = make({"a": 1, "b": 1})
    data.setup("fit")
    data.weights = {"a": 1, "b": 4}
    assert data.batch_at(3)["sample_id"] == make({"a": 1, "b": 4}).batch_at(3)["sample_id"]
    data.weights["a"] = 16
    assert [batch["source"] for batch in data.train_dataloader()].count("a") == 16
    with pytest.raises(LitDataError, match="one number for each"):
        data.weights = {"c": 1}


def test_a_wrong_value_is_refused_at_once():
    with pytest.raises(LitDataError, match="`batch_size` must be an integer"):
        TarCaptionDataModule("a.tsv").batch_size = "8"


def test_an_assignment_during_fit_holds_from_the_next_epoch_on():
    class Schedule(Callback):
        def on_train_epoch_end(self, trainer, model):
            trainer.datamodule.weights = [1, 9]
            trainer.datamodule.transform = lambda sample, rng: (
                sample | {"sample_id": str(sample["source"])}
            )

    data = MixedDataModule([ToyData((20,)), ToyData((20,))], [1, 1], num_workers=1)
    model, _ = fit(data, {"max_epochs": 2}, callbacks=[Schedule()])
    assert Counter(batch.ids[0] for batch in model.trained[20:]) == {"0": 2, "1": 18}
    assert {batch.ids[0] for batch in model.evaluated[-4:]} == {"1"}


def test_a_sources_assignments_are_kept_by_its_mixture():
    source = SyntheticCaptionDataModule(8, buckets=False)
    data = MixedDataModule([source], loader=LoaderOptions(transparency="black"))
    source.loader, source.batch_size = LoaderOptions(eval_batch_size=5), 2
    data.setup("fit")
    assert (source.loader.eval_batch_size, source.loader.transparency) == (5, "black")
    data.loader = LoaderOptions()
    assert source.loader == LoaderOptions(eval_batch_size=5)
    assert data.hparams["sources"][0]["init_args"]["batch_size"] == 2


def test_a_source_of_two_mixtures_takes_each_ones_options():
    source = ToyData(val_sizes=(12,))
    both = [MixedDataModule([source], loader={"eval_batch_size": size}) for size in (3, 4)]
    assert [len(data.val_dataloader()) for data in both] == [4, 3]


def test_a_mixture_with_features_follows_an_assigned_loader(tmp_path):
    write(MixedDataModule([ToyData(val_sizes=(12,))]), tmp_path, ["val"])
    data = MixedDataModule([ToyData(val_sizes=(12,))], features=tmp_path)
    assert len(data.val_dataloader()) == 6
    data.loader = LoaderOptions(eval_batch_size=4)
    assert len(data.val_dataloader()) == 3


def test_a_familys_subclass_may_repeat_a_value_but_not_change_it():
    class Own(CaptionedDataModule):
        def __init__(self, size):
            super().__init__("photos", image_size=16)
            self.data, self.image_size = Path("photos"), size

    with pytest.raises(LitDataError, match="`image_size` cannot be changed"):
        Own(32)
    with pytest.raises(LitDataError, match="`image_size` cannot be changed"):
        Own(16).image_size = 32


def test_a_subclass_that_builds_its_datasets_keeps_its_own_attributes():
    class Own(ToyData):
        def setup(self, stage=None):
            self.train_transform, self.features = "my pipeline", 512

    (data := Own()).setup()
    data.features = 1024
    assert batches_of(data) == batches_of(ToyData())
