"""`train_transform`, and reading arguments back."""

import pickle
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torchvision.transforms import v2

from lit_data import (
    CaptionedDataModule,
    LitDataError,
    MixedDataModule,
    RegionDistillDataModule,
    SyntheticCaptionDataModule,
    TinyAutoencoder,
)
from lit_data.testing.examples import EXAMPLES
from tests.support import digests

synthetic = partial(SyntheticCaptionDataModule, 36, num_val_samples=9, image_size=16, flip=False)


def mark(letter, sample, rng):
    return sample | {"marks": sample.get("marks", "") + letter}


def marks(data):
    return [data.batch_at(split=split)["marks"][0] for split in ("train", "val")]


@pytest.mark.parametrize("family", EXAMPLES)
def test_it_runs_after_transform_in_training_only_and_arguments_read_back(family, example_of):
    example = example_of(family)
    data = example.build(transform=partial(mark, "a"), train_transform=partial(mark, "b"))
    assert marks(data) == ["ab", "a"]
    assert {name: getattr(data, name) for name in example.arguments} == example.arguments


def test_a_mixture_runs_its_sources_transforms_first():
    a, b, c, d = (partial(mark, letter) for letter in "abcd")
    data = MixedDataModule(
        [synthetic(transform=a, train_transform=b)], transform=c, train_transform=d
    )
    assert marks(data) == ["abcd", "ac"]
    assert (data.transform, data.train_transform) == (c, d)


def test_a_subclasss_own_attribute_of_that_name_is_left_alone():
    class Own(SyntheticCaptionDataModule):
        def __init__(self, train_transform):
            super().__init__(36, image_size=16, flip=False)
            self.train_transform = train_transform

    assert digests([Own(v2.Grayscale()).batch_at()]) == digests([synthetic().batch_at()])


@pytest.mark.parametrize("mixed", [False, True])
def test_the_frames_and_halves_of_a_sample_share_a_torchvision_draw(mixed):
    def make(**arguments):
        source = partial(synthetic, clip="3:8", edit=True)
        return MixedDataModule([source()], **arguments) if mixed else source(**arguments)

    inverted, outcomes = make(train_transform=v2.Compose([v2.RandomInvert()])), set()
    for before, after in zip(make().train_dataloader(), inverted.train_dataloader(), strict=True):
        same = [(before[n] == after[n]).flatten(2).all(2) for n in ("image", "edited_image")]
        outcomes |= set(map(tuple, torch.cat(same, 1).tolist()))
    assert outcomes == {(True,) * 6, (False,) * 6}


def test_torchvisions_draws_do_not_depend_on_the_workers():
    augment = v2.Compose([v2.RandomResizedCrop(8), v2.ColorJitter(0.5)])
    first, second = (
        digests(synthetic(train_transform=augment, num_workers=n).train_dataloader())
        for n in (0, 2)
    )
    assert first == second


def test_a_family_with_boxes_refuses_a_torchvision_transform():
    with pytest.raises(LitDataError, match="Give `train_transform` a function of a sample"):
        RegionDistillDataModule("a.json", "b", train_transform=v2.RandomHorizontalFlip())


def test_lightning_cli_links_an_argument_to_the_model():
    class Linked(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments("data.image_size", "model.width", apply_on="instantiate")

    with mock.patch.object(sys, "argv", ["train.py", "--data.data=photos", "--data.image_size=24"]):
        assert Linked(TinyAutoencoder, CaptionedDataModule, run=False).model.hparams.width == 24


def test_floats_must_be_normalised_by_the_transform_that_makes_them():
    to_float = v2.ToDtype(torch.float32, scale=True)
    with pytest.raises(LitDataError, match="gave floats that it has not normalised"):
        synthetic(train_transform=to_float).batch_at()
    whole = torch.nn.Sequential(to_float, v2.Normalize([0.5], [0.5]))
    torch.testing.assert_close(
        synthetic(train_transform=whole).batch_at()["image"], synthetic().batch_at()["image"]
    )


class WithALambda(SyntheticCaptionDataModule):
    def __init__(self, choose=lambda count: count):
        super().__init__(choose(36))


def test_a_subclasss_own_arguments_are_not_kept():
    data = pickle.loads(pickle.dumps(WithALambda()))
    assert (data.num_samples, hasattr(data, "choose")) == (36, False)
