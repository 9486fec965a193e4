import os
import signal
from collections import Counter

import numpy as np
import pytest
import pytorch_lightning
import safetensors.torch
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_data import FeatureWriter, LitDataError, LitDataWarning, LoaderOptions
from lit_data.testing.captioned import draw_items, write_folder, write_table
from tests.contract.training import CrashError
from tests.features.support import (
    Encoder,
    both,
    captioned,
    check_features,
    data_files,
    encoded_ids,
    latents_of,
    passes,
    write,
)
from tests.sources.support import ids_of
from tests.support import digest, quiet_trainer


def many_kinds(batch):
    image = batch["image"]
    return {
        "sample_id": batch["sample_id"],
        "pooled": image[:, :1].half(),
        "mean": image.double().mean((1, 2, 3)).numpy(),
        "bright": image[:, 0, 0] > 0,
        "tokens": [
            each.flatten()[: len(name) % 2 * 5].bfloat16()
            for each, name in zip(image, batch["caption"], strict=True)
        ],
        "strided": image[:, 0, :2, 0].T.contiguous().T[:, :1],
        "nothing": [torch.empty(0, 3) for _ in image],
    }


def test_types_and_shapes_come_back_as_they_were_returned(table, tmp_path):
    write(captioned(table, multiple=2), tmp_path / "f", model=Encoder(many_kinds))
    batches = passes(captioned(table, multiple=2, features=tmp_path / "f", num_workers=1))
    for batch in batches:
        live = many_kinds(batch)
        live["mean"] = torch.from_numpy(live["mean"])
        assert digest({name: batch[name] for name in live}) == digest(live)
    assert len({batch["pooled"].shape for batch in batches}) == 3


def test_the_files_are_few_and_open_with_safetensors(table, tmp_path):
    write(captioned(table), tmp_path / "f")
    (path,) = data_files(tmp_path / "f")
    live = torch.cat([latents_of(batch).flatten() for batch in captioned(table).sweep("train")])
    assert torch.equal(safetensors.torch.load_file(path)["features.latents"], live)


def test_files_end_by_size_or_by_time(table, store, tmp_path):
    write(captioned(table), tmp_path / "timed", flush_seconds=0)
    assert 1 < len(data_files(store)) < len(data_files(tmp_path / "timed")) == 9


def test_a_crashed_job_goes_on_without_encoding_anything_again(table, tmp_path):
    first = Encoder(crash_at=5)
    with pytest.raises(CrashError):
        write(captioned(table), tmp_path / "f", variants=3, model=first)
    with pytest.raises(LitDataError, match="unfinished"):
        captioned(table, features=tmp_path / "f").setup("fit")
    data = captioned(table, loader=LoaderOptions(eval_batch_size=5), num_workers=2)
    second = write(data, tmp_path / "f", variants=3)
    assert first.encoded.total() == 10
    assert first.encoded + second.encoded == Counter((i, n) for i in ids_of(data) for n in range(3))
    check_features(passes(captioned(table, features=tmp_path / "f")))
    assert not write(data, tmp_path / "f", variants=3).encoded


def test_sigterm_keeps_what_is_encoded(table, tmp_path):
    def terminate(batch):
        os.kill(os.getpid(), signal.SIGTERM)
        return both(batch)

    with pytest.raises(SIGTERMException):
        write(captioned(table), tmp_path / "f", model=Encoder(terminate))
    assert write(captioned(table), tmp_path / "f").encoded.total() == 16


def test_a_limited_run_leaves_the_store_unfinished_and_its_loader_whole(table, tmp_path):
    sweep, model = captioned(table).sweep("train"), Encoder()
    trainer = quiet_trainer(callbacks=[FeatureWriter(tmp_path / "f")], limit_predict_batches=5)
    with pytest.warns(LitDataWarning, match="was cut short"):
        trainer.predict(model, sweep)
    assert not (tmp_path / "f/train/index.safetensors").exists()
    assert len(list(sweep)) == 9
    trainer.predict(model, sweep)
    assert (trainer.num_predict_batches, set(model.encoded.values())) == ([4], {1})
    assert len(check_features(passes(captioned(table, features=tmp_path / "f")))) == 18


def test_only_new_and_recaptioned_rows_are_encoded_later(table, store):
    items = draw_items(21)
    items[4] = items[4]._replace(caption="Another caption.")
    write_table(table.parent, items)
    left_out = captioned(table, features=store).summary()["train"].left_out
    assert left_out == {"samples without stored features": 4}
    encoded = write(captioned(table, features=store), store).encoded
    assert {name for name, _ in encoded} == {items[n].name for n in (4, 18, 19, 20)}
    assert len(check_features(passes(captioned(table, features=store, batch_size=1)))) == 21


def test_a_datamodule_sees_what_its_own_sweep_has_added(table, store):
    data = captioned(table, features=store)
    data.setup("fit")
    data_files(store)[0].unlink()
    write(data, store)
    assert len(check_features(passes(data))) == 18


def test_a_store_may_lie_among_the_images(tmp_path):
    folder = write_folder(tmp_path, draw_items(18))
    write(captioned(folder, val_fraction=0.3), folder / "latents", ("train", "val"))
    data = captioned(folder, val_fraction=0.3, features=folder / "latents", load_images=False)
    assert "lists" in data.summary()["train"].notes["source"]


def test_a_narrower_sweep_loses_nothing(table, store):
    assert not write(captioned(table, filters=[("aesthetic", ">", 5)]), store).encoded
    assert len(check_features(passes(captioned(table, features=store)))) == 18


def test_rare_buckets_stay_merged_as_in_the_sweep(tmp_path):
    items = [item for n, item in enumerate(draw_items(24)) if n % 3 or n < 9]
    table = write_table(tmp_path / "data", items)
    with pytest.raises(CrashError):  # As when memory runs out. It has no say in the buckets.
        write(captioned(table, batch_size=16), tmp_path / "f", model=Encoder(crash_at=0))
    first = Encoder(crash_at=3)
    with pytest.raises(CrashError):
        write(captioned(table, batch_size=4), tmp_path / "f", model=first)
    second = write(captioned(table, batch_size=1), tmp_path / "f")
    assert (first.encoded + second.encoded).total() == len(items)
    data = captioned(table, features=tmp_path / "f", batch_size=1)
    assert len(check_features(passes(data))) == len(items)
    assert len(data.dataset("train").groups()) == 2
    assert len(captioned(table, batch_size=1).dataset("train").groups()) == 3

    write(captioned(table), tmp_path / "g", model=Encoder(lambda batch: {"z": batch["image"]}))
    with pytest.warns(LitDataWarning, match="swept at different batch sizes"):
        captioned(table, features=[tmp_path / "f", tmp_path / "g"]).setup("fit")


def test_the_model_may_change_its_batch_and_lightning_its_precision(table, tmp_path):
    def greedy(batch):
        features = {"latents": batch["image"][:, 0]}
        batch["original_size"].zero_()
        batch.clear()
        return features

    model = Encoder(greedy)
    write(captioned(table), tmp_path / "f", model=model, trainer={"precision": "bf16-true"})
    batch = captioned(table, features=tmp_path / "f", load_images=False).batch_at(0)
    assert batch["latents"].dtype == torch.bfloat16
    assert batch["original_size"].min() == 80


def test_pytorch_lightning_writes_too(table, tmp_path):
    class Model(pytorch_lightning.LightningModule):
        def predict_step(self, batch):
            return both(batch)

    writer = FeatureWriter(tmp_path / "f").for_pytorch_lightning()
    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    pytorch_lightning.Trainer(callbacks=[writer], **options).predict(
        Model(), captioned(table).sweep()
    )
    check_features(passes(captioned(table, features=tmp_path / "f")))


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (latents_of, "must return features by name.*got Tensor"),
        (lambda batch: {"caption": latents_of(batch)}, "a field of the batch already"),
        (lambda batch: {"z": latents_of(batch)[:1]}, r"shape \[1, \d+\] as 'z', for a batch of 2"),
        (lambda batch: {"z": np.array(batch["caption"])}, "Return a real tensor"),
        (lambda batch: {"z": batch["caption"]}, "a list of 2 str as 'z'"),
        (lambda batch: {"z": [torch.ones(1), np.ones(1)]}, "float32.*cannot also take.*float64"),
        (lambda batch: {"z": torch.ones(2, len(batch["caption"][0]))}, "Pad it to one size"),
    ],
)
def test_outputs_that_could_not_be_served_are_refused(table, tmp_path, encode, message):
    with pytest.raises(LitDataError, match=message):
        write(captioned(table), tmp_path / "f", model=Encoder(encode))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_features_that_are_not_finite_are_named_counted_and_never_served(
    table, tmp_path, value, caplog
):
    bad = ids_of(data := captioned(table))[3:5]

    def overflowing(batch):
        features = both(batch)
        features["latents"][[name in bad for name in batch["sample_id"]], 0] = value
        return features

    with pytest.warns(LitDataWarning, match=r"`latents` of '.*' is infinite or NaN") as caught:
        write(data, tmp_path / "f", model=Encoder(overflowing))
    assert sum(each.category is LitDataWarning for each in caught) == 1
    assert data.skipped == {"infinite or NaN features": 2}
    assert all(name in caplog.text for name in bad)
    stored = captioned(table, features=tmp_path / "f", batch_size=1)
    assert len(check_features(passes(stored))) == 16
    assert "infinite or NaN features: 2" in str(stored.summary())
    assert encoded_ids(write(data, tmp_path / "f")) == set(bad)


def test_a_store_of_no_finite_features_says_so(table, tmp_path):
    with pytest.warns(LitDataWarning, match="If float16 has overflowed"):
        write(captioned(table), tmp_path / "f", model=Encoder(lambda b: {"z": b["image"] / 0}))
    for load_images in (True, False):
        with pytest.raises(LitDataError, match="infinite or NaN features for 18"):
            captioned(table, features=tmp_path / "f", load_images=load_images).setup("fit")


@pytest.fixture
def _short_claims(monkeypatch):
    monkeypatch.setattr("lit_data.storage.claims.CLAIM_TIMEOUT", 1.0)


@pytest.mark.usefixtures("_short_claims")
def test_a_second_job_is_refused_before_the_first_has_written_anything(table, tmp_path):
    refusals = []

    def with_rival(batch):
        if not refusals:
            with pytest.raises(LitDataError, match="Another job is writing") as refusal:
                write(captioned(table, flip=True), tmp_path / "f")
            refusals.append(refusal)
        return both(batch)

    write(captioned(table), tmp_path / "f", model=Encoder(with_rival))
    assert len(check_features(passes(captioned(table, features=tmp_path / "f")))) == 18


def test_a_job_whose_claim_has_lapsed_adds_nothing_to_the_other_jobs_store(table, tmp_path):
    def overtaken(batch):
        if not data_files(tmp_path / "f"):
            next(tmp_path.glob("f/train/*.claim")).unlink()
            write(captioned(table, flip=True), tmp_path / "f")
        return {name: [own * 0 for own in values] for name, values in both(batch).items()}

    with pytest.raises(LitDataError, match="Another job is writing"):
        write(captioned(table), tmp_path / "f", model=Encoder(overtaken))
    assert len(data_files(tmp_path / "f")) == 1


@pytest.mark.usefixtures("_short_claims")
def test_a_finished_sweep_removes_what_killed_ones_have_left(table, store):
    before = set((store / "train").iterdir())
    for name in ("features-0-0000-00000.safetensors.partial", "settings.json.0.claim"):
        (store / "train" / name).write_bytes(b"killed")
    write(captioned(table), store)
    assert set((store / "train").iterdir()) == before


def test_a_store_is_not_continued_with_other_samples_or_features(table, store):
    with pytest.raises(LitDataError, match="`image_size` was 16 and is now 24"):
        write(captioned(table, image_size=24), store)
    with pytest.raises(LitDataError, match="begun with `variants=0`, not 2"):
        write(captioned(table), store, variants=2)
    data_files(store)[0].unlink()
    with pytest.raises(LitDataError, match=r"holds `latents` \(bfloat16\), `text` \(lists of"):
        write(captioned(table), store, model=Encoder(lambda b: {"latents": b["image"]}))


def test_other_weights_are_warned_of(table, store):
    model = Encoder()
    model.layer = torch.nn.Linear(1, 1)
    with pytest.warns(LitDataWarning, match="begun by a model with other weights"):
        write(captioned(table), store, model=model)


def test_wrong_loaders_and_folders_are_refused(table, tmp_path):
    data = captioned(table, val_fraction=0.3)
    with pytest.raises(LitDataError, match="needs a sweep"):
        quiet_trainer(callbacks=[FeatureWriter(tmp_path / "f")]).predict(Encoder(), data)
    with pytest.raises(LitDataError, match="would share a folder"):
        write(data, tmp_path / "f", ("val", "test"))
    write_table(tmp_path / "photos/train", draw_items(1))
    with pytest.raises(LitDataError, match="holds other files"):
        write(data, tmp_path / "photos")
    with pytest.raises(LitDataError, match="Cannot write"):
        write(data, table)
    data.set_ranks(rank=1, num_replicas=2)
    with pytest.raises(LitDataError, match="One job must write the whole sweep"):
        write(data, tmp_path / "f")
