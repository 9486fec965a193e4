import shutil
from functools import partial

import pytest

from lit_data import FeatureWriter, LitDataError, LoaderOptions, TarCaptionDataModule
from lit_data.testing import write_tar_caption_data
from lit_data.testing.captioned import draw_items, write_table
from tests.contract.suite import reject
from tests.features.support import AUGMENTED, Encoder, captioned, items, passes, write
from tests.features.test_families import FAMILIES
from tests.sources.support import KINDS, LAYOUTS, ids_of
from tests.support import digest, quiet_trainer

PIXELS = ("image", "low_quality", "edited_image", "condition")


def without_pixels(batches):
    return [digest({n: batch[n] for n in sorted(batch) if n not in PIXELS}) for batch in batches]


def everything(data):
    return without_pixels([*passes(data, 2), *data.val_dataloader()])


def ever_less_of(folder):
    """Leave the data whole, then remove any loose images, and then all. Yield what is left."""
    yield "all"
    if images := [path for path in folder.rglob("*") if path.suffix in (".jpg", ".png", ".mp4")]:
        for path in images:
            path.unlink()
        yield "no images"
    shutil.rmtree(folder)
    yield "nothing"


def check_the_same_batches(make, data_folder, tmp_path, is_table=False):
    write(make(), tmp_path / "f", ("train", "val"), variants=2)
    expected = everything(make(features=tmp_path / "f"))
    for left in ever_less_of(data_folder):
        cold = LoaderOptions(cache_dir=tmp_path / left)
        data = make(features=tmp_path / "f", load_images=False, loader=cold)
        assert everything(data) == expected
        assert not set(PIXELS) & set(data.batch_at(0))
        # A table's index names the files that are checked. Shards and folders need none.
        if left == "nothing" or not is_table:
            assert not list(cold.cache_dir.glob("indexes/rows*"))


@pytest.mark.parametrize("kind", KINDS)
def test_the_batches_of_any_source_are_the_same_whatever_is_left_of_it(kind, tmp_path):
    path = LAYOUTS[kind](tmp_path / "data", items(36))
    options = {"val_fraction": 0.3, "caption_dropout": 0.3, "shard_window": 2, **AUGMENTED}
    options |= {} if kind == "folder" else {"keep": ["aesthetic", "shapes"]}
    make, is_table = partial(captioned, path, **options), kind in ("imagefolder", "infinity")
    check_the_same_batches(make, tmp_path / "data", tmp_path, is_table)


@pytest.mark.parametrize("family", ["super-resolution", "text-to-image", "tar videos"])
def test_so_are_those_of_the_other_captioned_modules(family, tmp_path):
    make = partial(FAMILIES[family](tmp_path / "data").build, batch_size=2)
    check_the_same_batches(make, tmp_path / "data", tmp_path)


def test_weights_lengths_and_bad_samples_are_as_with_images(tmp_path):
    videos = draw_items(12, as_videos=True)
    videos = [item._replace(columns={"w": 0.5 + n % 3}) for n, item in enumerate(videos)]
    table = write_table(tmp_path / "data", videos)
    options = {"frames": [2, 8], "fps": 8, "batch_size": {2: 3, 8: 1}, "val_fraction": 0.2}
    options |= {"columns": {"weight": "w"}}
    bad = ids_of(captioned(table, **options))[2]
    make = partial(captioned, table, transform=partial(reject, {bad}), **options)
    check_the_same_batches(make, tmp_path / "data", tmp_path, is_table=True)
    summary = make(features=tmp_path / "f", load_images=False).summary()
    assert summary["train"].left_out["samples without stored features"] == 1


def test_edits_lose_their_second_image_too(tmp_path):
    sizes = {"tars": 2, "rows_per_tar": 3, "val_rows": 1, "videos": 0, "val_videos": 0}
    manifest = write_tar_caption_data(tmp_path / "data", image_size=32, **sizes).edits
    make = partial(TarCaptionDataModule, manifest, val_manifest=manifest, edit=True, image_size=32)
    check_the_same_batches(partial(make, batch_size=1), tmp_path / "data", tmp_path)


def test_a_checkpoint_serves_with_images_and_without(table, store):
    data = captioned(table, features=store, load_images=False)
    loader = iter(data.train_dataloader())
    next(loader)
    resumed = captioned(table, features=store)
    resumed.load_state_dict(data.state_dict())
    assert without_pixels(passes(resumed)) == without_pixels(loader)


def test_other_filters_choose_among_the_stored_samples(table, store):
    options = {"filters": [("aesthetic", ">", 4.5)], "batch_size": 1}
    data = captioned(table, features=store, load_images=False, **options)
    assert ids_of(data) == ids_of(captioned(table, **options))
    assert len(passes(data)) == len(ids_of(data)) < 18
    shutil.rmtree(table.parent)
    with pytest.raises(LitDataError, match=r"is needed in spite of .* `filters` was"):
        captioned(table, features=store, load_images=False, **options).setup("fit")


@pytest.mark.parametrize("kind", ["table", "folder", "manifest"])
def test_an_edited_caption_is_never_served_as_it_was(kind, tmp_path):
    first, *others = items(18)
    path = LAYOUTS[kind](tmp_path / "data", [first, *others])
    write(captioned(path), tmp_path / "f")
    LAYOUTS[kind](tmp_path / "data", [first._replace(caption=first.caption.swapcase()), *others])
    summary = captioned(path, features=tmp_path / "f", load_images=False).summary()["train"]
    assert (summary.records, summary.left_out) == (17, {"samples without stored features": 1})


def test_shards_may_be_gone_while_their_sidecars_stay(tmp_path):
    shards = LAYOUTS["sidecars"](tmp_path / "data", items(18))
    write(captioned(shards), tmp_path / "f")
    for tar in shards.glob("*.tar"):
        tar.unlink()
    assert len(ids_of(captioned(shards, features=tmp_path / "f", load_images=False))) == 18


def test_where_the_data_is_gone_earlier_sweeps_are_counted(tmp_path, caplog):
    shards = LAYOUTS["tars"](tmp_path / "data", draw_items(24))
    for tar in sorted(shards.glob("*.tar")):
        write(captioned(tar), tmp_path / "f")
    assert len(ids_of(captioned(shards, features=tmp_path / "f", load_images=False))) == 24
    shutil.rmtree(shards)
    summary = captioned(shards, features=tmp_path / "f", load_images=False).summary()["train"]
    assert (summary.records, list(summary.left_out.values())[-1]) == (12, 12)
    assert "The data ['data'] is gone" in caplog.text


def test_a_sweep_takes_the_data_as_it_is_when_the_sweep_is_made(table, tmp_path):
    data = captioned(table)
    data.setup("fit")
    write_table(table.parent, draw_items(19))
    assert write(data, tmp_path / "f").encoded.total() == 19
    sweep = data.sweep("train")
    write_table(table.parent, draw_items(20))
    with pytest.raises(LitDataError, match="has changed since this run indexed it"):
        quiet_trainer(callbacks=[FeatureWriter(tmp_path / "f")]).predict(Encoder(), sweep)


def test_it_needs_features_and_has_a_plot_but_no_original_form(table, tmp_path):
    with pytest.raises(LitDataError, match="`load_images=False` needs `features`"):
        captioned(table, load_images=False).setup("fit")
    for family in ("super-resolution", "tar videos"):
        example = FAMILIES[family](tmp_path / family)
        write(example.build(), tmp_path / family / "f")
        data = example.build(features=tmp_path / family / "f", load_images=False, batch_size=1)
        assert "latents: bfloat16" in data.preview().axes[0].texts[0].get_text()
        with pytest.raises(LitDataError, match="`as_original` needs the images"):
            data.as_original(data.batch_at(0))
