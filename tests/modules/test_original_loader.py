"""The loaders that stand in for the research projects' own."""

import pickle
from functools import partial
from itertools import chain, islice

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import DeepSpeedPrecision

from lit_data import (
    LitDataError,
    LitDataWarning,
    LoaderOptions,
    MixedDataModule,
    SyntheticCaptionDataModule,
)
from lit_data.testing.examples import EXAMPLES
from tests.contract.ranks import fork_server, on_ranks
from tests.support import digest, quiet_trainer
from tests.toy import ToyData

TRAINERS = {
    "region": "clipself",
    "subject": None,
    "quadruped": "3danimals",
    "super_resolution": None,
    "tar_captions": "starflow",
}


@pytest.fixture(scope="module", params=EXAMPLES)
def family(request, example_of):
    return example_of(request.param), TRAINERS[request.param]


def synthetic(count=12, **arguments):
    small = {"image_size": 16, "buckets": False, "batch_size": 2, "num_val_samples": 5}
    return SyntheticCaptionDataModule(count, **small | arguments)


def digests(loader):
    return [digest(list(each) if isinstance(each, tuple) else each) for each in loader]


def ids(loader):
    return [name for _, _, meta in loader for name in meta["sample_id"]]


@pytest.mark.parametrize("split", ["train", "val"])
def test_it_yields_what_as_original_makes_of_each_batch(family, split):
    example, trainer = family
    data = example.build()
    own = getattr(data, f"{split}_dataloader")()
    loader = example.build(num_workers=1, loader=LoaderOptions(uint8=True)).original_loader(
        split, trainer
    )
    assert digests(loader) == digests(data.as_original(batch, trainer=trainer) for batch in own)
    records = data.summary()[split].records
    assert (len(loader), loader.num_batches, loader.num_samples) == (len(own), len(own), records)
    assert loader.dataset.total_num_samples == loader.dataset.total_samples() == records


def test_it_resumes_on_the_next_batch_from_its_own_state_or_the_datamodules(family):
    example, trainer = family
    build = partial(example.build, batch_size=1, loader=LoaderOptions(steps_per_epoch=3))
    data = build()
    loader = data.original_loader(trainer=trainer)
    batches = iter(loader)
    next(batches)
    states = loader.state_dict(), data.state_dict()
    rest = digests(batches) + digests(islice(loader, 1))

    resumed = build(num_workers=1).original_loader(trainer=trainer)
    resumed.load_state_dict(states[0])
    assert digests(resumed) + digests(islice(resumed, 1)) == rest
    (again := build()).load_state_dict(states[1])
    assert digests(again.original_loader(trainer=trainer)) == rest[:-1]


def test_a_trainer_of_another_family_is_refused_at_once(family):
    example, trainer = family
    other = "clipself" if trainer == "starflow" else "starflow"
    data = example.build()
    with pytest.raises(LitDataError, match=f"`trainer` must be None.*; got '{other}'"):
        data.original_loader(trainer=other)
    with pytest.raises(LitDataError, match="`trainer` must be None"):
        data.as_original(data.batch_at(), trainer=other)


@pytest.mark.parametrize("owner", [lambda x: x, lambda x: x.dataset, lambda x: x.sampler])
def test_set_epoch_starts_at_that_epoch(owner):
    counting = synthetic().original_loader()
    epochs = [ids(counting) for _ in range(4)]
    assert epochs[2] != epochs[0]
    loader = synthetic().original_loader()
    owner(loader).set_epoch(2)
    assert ids(loader) == epochs[2]
    loader.dataset._shuffle_all()
    assert ids(loader) == epochs[3]


def test_set_epoch_after_a_loaded_state_finishes_that_epoch():
    loader = synthetic().original_loader()
    ids(loader)
    batches = iter(loader)
    next(batches)
    resumed = synthetic().original_loader()
    resumed.load_state_dict(loader.state_dict())
    assert loader.state_dict()["epoch"] == 1
    resumed.dataset.set_epoch(1)
    assert ids(resumed) == ids(batches)


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch):
        self.seen += ids([batch])
        return self.weight.sum()

    def predict_step(self, batch):
        return ids([batch])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Original(SyntheticCaptionDataModule):
    def train_dataloader(self):
        return self.original_loader()

    def as_original(self, batch):  # As it was written before there were trainers to name.
        return super().as_original(batch)


@pytest.mark.parametrize("given", [lambda data: data, Original.original_loader])
@pytest.mark.parametrize("step", [2, 6, 8])
def test_it_resumes_under_a_trainer(given, step, tmp_path):
    def fit(checkpoint=None, **options):
        data = Original(6, image_size=16, buckets=False, batch_size=1)
        quiet_trainer(max_epochs=2, **options).fit(
            model := Model(), given(data), ckpt_path=checkpoint
        )
        return model.seen

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = fit(callbacks=[saver], enable_checkpointing=True)
    assert len(whole) == 12
    assert fit(tmp_path / f"step={step}.ckpt") == whole[step:]


def test_a_precision_that_rounds_labels_is_warned_of():
    with pytest.warns(LitDataWarning, match="rounds every float"):
        quiet_trainer(max_steps=1, precision="bf16-true").fit(Model(), Original(72, image_size=16))


def test_the_warning_goes_by_what_the_plugin_casts_and_not_by_its_name():
    class WithoutItsEngine(DeepSpeedPrecision):
        def optimizer_step(self, optimizer, model, closure):
            closure()

        def backward(self, *_):
            pass

    trainer = quiet_trainer(max_steps=1, plugins=[WithoutItsEngine("bf16-mixed")])
    with pytest.warns(LitDataWarning, match="rounds every float"):
        trainer.fit(Model(), Original(72, image_size=16))
    quiet_trainer(max_steps=1, precision="bf16-mixed").fit(Model(), Original(72, image_size=16))


def test_prediction_and_fabric_take_it():
    data = synthetic()
    predicted = quiet_trainer().predict(Model(), data.original_loader("test"))
    assert list(chain(*predicted)) == [f"synthetic-val:{n}" for n in range(5)]
    prepared = Fabric(accelerator="cpu").setup_dataloaders(data.original_loader())
    assert ids(prepared) == ids(synthetic().original_loader())
    assert prepared.dataset.total_num_samples == 12


def _on_a_rank():
    Fabric(accelerator="cpu", devices=2, strategy="ddp").launch()
    train, val = (synthetic().original_loader(split) for split in ("train", "val"))
    return ids(train), ids(val), train.num_batches, train.num_samples


@pytest.mark.slow
def test_ranks_share_the_data_and_count_their_own_steps():
    first, second = on_ranks(_on_a_rank)
    assert sorted(first[0] + second[0]) == sorted(f"synthetic:{n}" for n in range(12))
    assert sorted(first[1] + second[1]) == [f"synthetic-val:{n}" for n in range(5)]
    assert first[2:] == second[2:] == (3, 12)


@pytest.mark.slow
def test_it_can_be_pickled_and_have_workers_that_get_a_pickle(family):
    example, trainer = family
    data = example.build(num_workers=1, loader=LoaderOptions(multiprocessing_context=fork_server()))
    loader = pickle.loads(pickle.dumps(data.original_loader("val", trainer)))
    assert digests(loader) == digests(example.build().original_loader("val", trainer))


def test_a_filler_is_warned_of():
    data = synthetic(num_val_samples=1, loader=LoaderOptions(pad_evaluation=True))
    data.set_ranks(rank=1, num_replicas=2)
    with pytest.warns(LitDataWarning, match="padding, which the original's form cannot mark"):
        list(data.original_loader("val"))


def test_a_mixture_gives_each_sources_form_and_knows_all_their_buckets():
    sources = {
        "video": synthetic(18, clip="3:16", image_size=64, buckets=True),
        "images": synthetic(18, image_size=96, buckets=True, num_val_samples=0),
    }
    data = MixedDataModule(sources)
    loader, found = data.original_loader(trainer="starflow"), set()
    for images, _, meta in loader:
        bucket, is_video = loader.dataset.get_batch_modes(images)
        assert bucket == meta["bucket"]
        found.add((is_video, *meta["fps"].tolist()))
    assert found == {(True, 16, 16), (False, 0, 0)}
    assert loader.dataset.total_num_samples == 36
    assert len(ids(data.original_loader("val", "starflow"))) == 5


def test_a_mixture_refuses_what_a_source_cannot_give():
    with pytest.raises(LitDataError, match="`trainer` must be None or 'starflow'"):
        MixedDataModule([synthetic()]).original_loader(trainer="clipself")
    with pytest.raises(LitDataError, match="Source 1 is a ToyData, which has no `as_original`"):
        MixedDataModule([synthetic(), ToyData()]).original_loader()


def test_a_split_must_exist():
    with pytest.raises(LitDataError, match="`split` must be one of"):
        synthetic().original_loader("starflow")
    with pytest.raises(LitDataError, match="was given no val data"):
        synthetic(num_val_samples=0).original_loader("val")
