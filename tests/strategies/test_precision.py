"""Fields that 16 bits would spoil."""

import numpy as np
import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule

from lit_data import (
    BatchLayout,
    CaptionedDataModule,
    LitDataError,
    LoaderOptions,
    MixedDataModule,
    Normalization,
)
from lit_data.testing import write_captioned_data
from lit_data.testing.examples import EXAMPLES
from tests.strategies.support import Idle, Recorder
from tests.support import digest, quiet_trainer
from tests.toy import ToyData

HALVES = {"bf16-true": torch.bfloat16, "16-true": torch.float16}


class Model(Idle, LightningModule):
    def forward(self, batch):
        self.got = batch
        return self.layer.weight.sum()


def with_places(sample, rng):
    place = np.float32([100_001.5])
    return sample | {"place": place, "places": place.repeat(2), "nested": {"place": place}}


class Placed(ToyData):
    layout = BatchLayout(
        {"image": Normalization()}, ragged=("places",), full_precision=("place", "places", "nested")
    )

    def __init__(self, **options):
        super().__init__(transform=with_places, **options)


def fed(data, precision, steps=1):
    recorder = Recorder()
    trainer = quiet_trainer(max_steps=steps, precision=precision, callbacks=[recorder])
    trainer.fit(Model(), data)
    return recorder


def assert_only_spared(fields, batch, plain, dtype):
    assert batch["image"].dtype == dtype
    assert [digest(batch[name]) for name in fields] == [digest(plain[name]) for name in fields]


@pytest.mark.parametrize("precision", HALVES)
@pytest.mark.parametrize("uint8", [False, True])
def test_a_familys_declared_fields_reach_the_model_as_they_were(precision, uint8):
    data = Placed(loader=LoaderOptions(uint8=uint8))
    recorder, fields = fed(data, precision), data.layout.full_precision
    for split, batch in (("train", recorder.trained[0]), ("val", recorder.evaluated[0])):
        assert_only_spared(fields, batch, data.batch_at(split=split), HALVES[precision])


def test_double_precision_still_widens_them():
    assert fed(Placed(), "64-true").trained[0]["place"].dtype == torch.float64


def test_each_source_of_a_mixture_decides_for_its_own_batches():
    data = MixedDataModule({"spared": Placed(), "cast": ToyData(transform=with_places)})
    types = {batch["source"]: batch["place"].dtype for batch in fed(data, "bf16-true", 20).trained}
    assert types == {"spared": torch.float32, "cast": torch.bfloat16}


@pytest.mark.filterwarnings("ignore::lit_data.errors.LitDataWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("family", "field", "place_in_original"),
    [("quadruped", "boxes", 5), ("region", "areas", 2), ("tar_captions", "fps", 2)],
)
def test_the_families_spare_their_ids_and_source_units(family, field, place_in_original, tmp_path):
    data = EXAMPLES[family](tmp_path).build(batch_size=2)
    batch, plain = fed(data, "bf16-true").evaluated[0], data.batch_at(split="val")
    assert_only_spared([field], batch, plain, torch.bfloat16)

    ours, theirs = (data.as_original(each)[place_in_original] for each in (batch, plain))
    part = {"boxes": ..., "areas": (..., 6), "fps": "fps"}[field]
    assert torch.equal(ours[part], theirs[part])


@pytest.mark.filterwarnings("ignore::lit_data.errors.LitDataWarning")
def test_kept_columns_are_spared(tmp_path):
    files = write_captioned_data(tmp_path)
    data = CaptionedDataModule(files.parquet, image_size=32, keep=["aesthetic"])
    batch = fed(data, "bf16-true").trained[0]
    assert batch["meta"]["aesthetic"].is_floating_point()
    assert_only_spared(["meta"], batch, data.batch_at(), torch.bfloat16)


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_fabric_spares_them_when_asked(precision):
    data, fabric = Placed(), Fabric(accelerator="cpu", precision=precision)
    data.keep_full_precision(fabric)
    model = fabric.setup(Model())
    batch = next(iter(fabric.setup_dataloaders(data.train_dataloader())))
    for call in (lambda: model(batch), lambda: model(batch=batch)):
        call()
        assert_only_spared(["place"], model.got, batch, torch.bfloat16)


def test_a_trainer_that_gets_only_a_loader_spares_them_when_asked():
    data, recorder = Placed(), Recorder()
    trainer = quiet_trainer(precision="bf16-true", callbacks=[recorder])
    data.keep_full_precision(trainer)
    trainer.validate(Model(), data.val_dataloader(), verbose=False)
    assert recorder.evaluated[0]["place"].dtype == torch.float32


def test_one_name_in_place_of_a_tuple_is_an_error():
    with pytest.raises(LitDataError, match="`full_precision` must be a tuple"):
        BatchLayout({}, full_precision="boxes")
