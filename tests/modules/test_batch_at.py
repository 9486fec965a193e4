"""`batch_at` and `preview` against what real Trainers trained on."""

import argparse
import os

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

from lit_data import LitDataError, LitDataWarning, LoaderOptions, MixedDataModule
from tests.contract.ranks import on_ranks
from tests.contract.training import Probe, SaveEverywhere, fit, seen
from tests.support import quiet_trainer
from tests.toy import ToyData


def toy(**options):
    loader = LoaderOptions(max_bad_fraction=1)
    return ToyData(**{"sizes": (13, 10), "synced": True, "bad": (3,), "loader": loader} | options)


def mixture():
    sources = {"pairs": toy(), "triples": ToyData(batch_size=3)}
    return MixedDataModule(sources, loader=LoaderOptions(max_bad_fraction=1))


def replayed(data, steps, **place):
    return [seen(data.batch_at(step, **place)) for step in steps]


@pytest.mark.parametrize("make", [toy, mixture])
def test_every_step_and_checkpoint_gives_the_batch_that_was_trained_on(make, tmp_path):
    saver, data = SaveEverywhere(tmp_path), make()
    model, _ = fit(make(), {"max_epochs": 4, "limit_train_batches": 5}, callbacks=[saver])
    assert replayed(data, range(20)) == model.trained
    for stop in saver.stops:
        if stop.batches < 20:
            assert seen(data.batch_at(checkpoint=stop.path)) == model.trained[stop.batches]
    assert replayed(data, range(20), checkpoint=saver.stops[9].path) == model.trained


def train_on_two_ranks(checkpoint, folder):
    options, runs = {"devices": 2, "strategy": "ddp", "max_epochs": 3}, {}
    for make in (toy, mixture):
        runs[make.__name__] = fit(make(), options)[0].trained
    saver = SaveEverywhere(folder)
    runs["widened"] = fit(toy(), options, checkpoint, [saver])[0].trained
    model = Probe()
    quiet_trainer(devices=2, strategy="ddp").validate(model, toy(bad=()), verbose=False)
    return runs | {"evaluated": model.evaluated, "late": saver.stops[-1].path}


@pytest.mark.slow
def test_it_follows_each_of_two_ranks_also_after_a_resume_from_one(tmp_path):
    checkpoint = tmp_path / "one.ckpt"
    fit(toy(), {"max_steps": 3})[1].save_checkpoint(checkpoint)
    for rank, runs in enumerate(on_ranks(train_on_two_ranks, checkpoint, tmp_path)):
        place = {"rank": rank, "world_size": 2}
        for make in (toy, mixture):
            trained = runs[make.__name__]
            assert replayed(make(), range(len(trained)), **place) == trained
        steps = range(3, 3 + len(runs["widened"]))
        assert replayed(toy(), steps, checkpoint=checkpoint, **place) == runs["widened"]
        assert replayed(toy(), steps, **place) != runs["widened"]
        steps = range(len(runs["evaluated"]))
        assert replayed(toy(bad=()), steps, split="val", **place) == runs["evaluated"]
        with pytest.raises(LitDataError, match="Step 4 comes before the checkpoint"):
            toy().batch_at(4, checkpoint=runs["late"], **place)


@pytest.mark.parametrize("make", [toy, mixture])
def test_looking_moves_no_run(make, tmp_path):
    checkpoint, options = tmp_path / "later.ckpt", {"max_steps": 14}
    undisturbed = make()
    model, trainer = fit(undisturbed, options)
    trainer.save_checkpoint(checkpoint)

    class Look(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step not in (1, 6, 11, 12):  # The toy's pass ends with step 11.
                return
            state, random = data.state_dict(), torch.get_rng_state()
            data.batch_at(checkpoint=checkpoint)
            data.batch_at(50, rank=1, world_size=2)
            data.batch_at(split="val")
            assert data.state_dict() == state
            assert torch.equal(torch.get_rng_state(), random)

    data = make()
    data.preview(checkpoint=checkpoint)
    assert fit(data, options, callbacks=[Look()])[0].trained == model.trained
    assert data.skipped == undisturbed.skipped


def test_a_plain_loops_state_is_a_checkpoint_too(tmp_path):
    data = toy()
    batches = iter(data.train_dataloader())
    next(batches)
    state, following = data.state_dict(), seen(next(batches))
    torch.save({"data": state}, tmp_path / "loop.pt")
    for checkpoint in (state, tmp_path / "loop.pt"):
        assert seen(toy().batch_at(checkpoint=checkpoint)) == following
    with pytest.raises(LitDataError, match="Only a Trainer's checkpoint"):
        toy().batch_at(5, checkpoint=state)
    with pytest.warns(LitDataWarning, match="seed was 0 and is now 1"):
        toy(seed=1).batch_at(checkpoint=state)


def test_a_checkpoints_objects_are_passed_over_and_never_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    objects = [argparse.Namespace(rate=1), np.arange(3), {tmp_path}, MakesFolder(), torch.ones(2)]
    torch.save({"ToyData": toy().state_dict(), "objects": objects}, tmp_path / "odd.ckpt")
    assert seen(toy().batch_at(checkpoint=tmp_path / "odd.ckpt")) == seen(toy().batch_at())
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step": -1}, "`step` must be an integer of at least 0"),
        ({"rank": 2, "world_size": 2}, "`rank` must be less than `world_size`"),
        ({"split": "dev"}, "`split` must be one of"),
        ({"split": "val", "step": 5}, "steps 0 to 4; got 5"),
        ({"split": "val", "checkpoint": {}}, "goes with the train split"),
        ({"checkpoint": {"state_dict": {}}}, "holds 0 positions"),
        ({"checkpoint": "absent.ckpt"}, "Cannot open .*absent.ckpt"),
        ({"checkpoint": __file__}, "Cannot read the checkpoint"),
    ],
)
def test_a_wrong_place_is_explained(arguments, message):
    with pytest.raises(LitDataError, match=message):
        toy().batch_at(**arguments)


def test_a_family_without_a_plot_shows_its_images_fields_and_ids():
    data = toy(loader=LoaderOptions(uint8=True), batch_size=3)
    batch, figure = data.batch_at(2), data.preview(2, max_samples=2)
    drawn = [image.get_array() for panel in figure.axes for image in panel.images]
    assert np.array_equal(drawn, batch["image"][:2].movedim(1, -1))
    texts = [text.get_text() for panel in figure.axes for text in panel.texts]
    assert f"record: {batch['record'][1]}\nbucket: {batch['bucket']}" in texts[1]
    caption = " ".join(figure.get_supxlabel().split())
    assert caption == f"train, step 2, rank 0 of 1: {', '.join(batch['sample_id'])}"
