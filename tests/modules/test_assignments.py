"""An assignment to a DataModule's argument takes effect, or raises."""

import inspect

import pytest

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
from tests.support import digests
from tests.toy import ToyData

ASSIGNABLE = {
    "batch_size",
    "num_workers",
    "seed",
    "transform",
    "train_transform",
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
def test_the_others_give_what_the_constructor_does(change, place, tmp_path):
    folder = write_captioned_data(tmp_path).folder
    (name, value), *_ = change.items()
    is_the_mixtures = name == "batch_size" if place == "mixture" else getattr(value, "uint8", False)
    if place != "alone" and is_the_mixtures:
        place = {"source": "mixture", "mixture": "source"}[place]

    def make(**arguments):
        own = arguments if place != "mixture" else {}
        source = CaptionedDataModule(folder, image_size=16, **own)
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


def test_a_subclass_keeps_its_own_attributes_of_those_names():
    class Own(SyntheticCaptionDataModule):
        def __init__(self):
            super().__init__(8, image_size=16, buckets=False)
            self.edit = "my note"

        def setup(self, stage=None):
            self.train_transform = "my pipeline"

        def grow(self):
            self.image_size = 32

    data = Own()
    data.setup()
    data.edit = "another note"
    assert batches_of(data) == batches_of(
        SyntheticCaptionDataModule(8, image_size=16, buckets=False)
    )
    with pytest.raises(LitDataError, match="`image_size` cannot be changed"):
        data.grow()
