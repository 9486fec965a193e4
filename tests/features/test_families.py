"""In every family, a sample with stored features is the very sample that was swept."""

from collections import Counter
from functools import partial

import pytest
import torch
from torchvision.transforms import v2

from lit_data import (
    LitDataError,
    LitDataWarning,
    LoaderOptions,
    MixedDataModule,
    QuadrupedDataModule,
    RegionDistillDataModule,
    SubjectPromptDataModule,
    SuperResolutionDataModule,
    SyntheticCaptionDataModule,
    TarCaptionDataModule,
    TextToImageDataModule,
)
from lit_data.testing import (
    write_quadruped_data,
    write_region_data,
    write_subject_data,
    write_super_resolution_data,
    write_tar_caption_data,
)
from lit_data.testing.captioned import write_webdataset
from lit_data.testing.examples import Example
from tests.contract.suite import reject
from tests.families.quadruped.support import NO_SKIPS
from tests.families.super_resolution.support import SMALL
from tests.features.support import (
    AUGMENTED,
    captioned,
    check_features,
    draws_in,
    items,
    passes,
    write,
)
from tests.sources.support import ids_of
from tests.support import digest, digests
from tests.toy import ToyData

NOT_STORED = "samples without stored features"


def region(root):
    files = write_region_data(root, images=6, val_images=2)
    names = ("annotations", "image_root", "val_annotations", "val_image_root")
    options = {"mode": "grid", "image_size": 64, "crop_size": 16, "max_boxes": 4}
    return Example(RegionDistillDataModule, {n: getattr(files, n) for n in names} | options)


def subject(root):
    files = write_subject_data(root, accepted=2, rejected=1)
    paths = {"shards": files.shards, "backgrounds": files.backgrounds}
    options = {"image_size": 64, "subject_size": 32, "splits": [0.75, 0.25, 0.0]}
    return Example(SubjectPromptDataModule, paths | options)


def quadruped(root, **options):
    write_quadruped_data(root, sequences=1, frames=5, few_shot_images=4, size=16)
    small = {"image_size": 16, "mask_size": 16, "val_images": 1, **NO_SKIPS}
    return Example(QuadrupedDataModule, {"root": root, "flip": True} | small | options)


def infinity(kind, root, **options):
    files = write_super_resolution_data(root, images=12, val_images=3, resolution=SMALL)
    paths = {"meta_folder": files.meta_folder, "val_meta_folder": files.val_meta_folder}
    return Example(kind, paths | {"resolution": SMALL} | options)


def tar_videos(root):
    sizes = {"tars": 1, "rows_per_tar": 1, "val_rows": 1, "videos": 6, "val_videos": 2}
    files = write_tar_caption_data(root, **sizes, image_size=32)
    paths = {"manifest": files.videos, "val_manifest": files.val_videos}
    return Example(TarCaptionDataModule, paths | {"clip": "4:8", "image_size": 32})


def webdataset(root):
    options = {"val_fraction": 0.3, "shard_window": 2, **AUGMENTED}
    return Example(captioned, {"path": write_webdataset(root, items(18), per_shard=6), **options})


FAMILIES = {
    "region": region,
    "subject": subject,
    "random windows": partial(
        quadruped, mode="sequence", num_frames=2, windows="random", flow=True, background=True
    ),
    "balanced": partial(quadruped, color_jitter=(1, 0.2, 0.1)),
    "super-resolution": partial(infinity, SuperResolutionDataModule),
    "text-to-image": partial(infinity, TextToImageDataModule, **AUGMENTED),
    "tar videos": tar_videos,
    "webdataset": webdataset,
    "synthetic": lambda root: Example(
        SyntheticCaptionDataModule,
        {"num_samples": 6, "num_val_samples": 3, "image_size": 16, "buckets": False},
    ),
}


@pytest.fixture(scope="module", params=FAMILIES)
def make(request, tmp_path_factory):
    return partial(FAMILIES[request.param](tmp_path_factory.mktemp("data")).build, batch_size=1)


def by_draw(batches, without=()):
    """Batches of one, by their sample and variant."""
    return {
        draws_in(batch)[0]: digest({name: batch[name] for name in sorted(batch.keys() - without)})
        for batch in batches
    }


@pytest.mark.parametrize("variants", [0, 2])
def test_training_and_evaluation_get_what_was_swept(make, variants, tmp_path):
    plain = make()
    encoded = write(plain, tmp_path, ("train", "val"), variants).encoded
    draws = [(name, n) for name in ids_of(plain) for n in range(variants or 1)]
    assert encoded == Counter(draws + [(name, 0) for name in ids_of(plain, "val")])

    data = make(features=tmp_path, seed=plain.seed)
    trained = passes(data, 2)
    assert {variant for _, variant in check_features(trained)} == set(range(variants or 1))
    swept = by_draw(plain.sweep("train", variants))
    assert by_draw(trained, without=("latents", "text")).items() <= swept.items()
    evaluated = list(data.val_dataloader())
    check_features(evaluated)
    assert by_draw(evaluated, ("latents", "text")) == by_draw(plain.val_dataloader())


def test_variants_differ_from_each_other_and_from_the_plain_sample(make):
    variants = by_draw(make().sweep("train", 2), without=["variant"])
    plain = by_draw(make().sweep("train"))
    assert any(variants[name, 0] != variants[name, 1] for name, _ in plain)
    assert any(variants[name, 1] != plain[name, 0] for name, _ in plain)


def test_samples_that_the_store_lacks_are_left_out_of_every_plan(make, tmp_path, caplog):
    names = ids_of(make())
    bad = set(names[1::3])
    options = LoaderOptions(max_bad_fraction=1)
    write(make(transform=partial(reject, bad), loader=options), tmp_path)
    data = make(features=tmp_path, transform=partial(reject, bad))
    records = data.dataset("train")
    assert ids_of(data) == [name for name in names if name not in bad]
    assert records.left_out[NOT_STORED] == len(bad)
    assert f"Left out {len(bad)} of {len(names)} train samples" in caplog.text
    seen = {name for name, _ in check_features(passes(data, 2))}
    assert seen.isdisjoint(bad)
    assert not data.skipped


@pytest.mark.parametrize("family", ["super-resolution", "text-to-image", "tar videos", "balanced"])
def test_a_plain_sweep_is_what_evaluation_makes_of_the_same_data(family, tmp_path):
    kind, arguments = FAMILIES[family](tmp_path)
    if family == "balanced":
        augmented = kind(**arguments)
        expected = kind(**arguments | {"flip": False, "color_jitter": None}).sweep("train", 1)
    else:
        own = "manifest" if family == "tar videos" else "meta_folder"
        augmented = kind(**arguments | {f"val_{own}": arguments[own]}, batch_size=1)
        expected = augmented.val_dataloader()
    assert by_draw(augmented.sweep("train")) == by_draw(expected, without=["variant"])


def noisy(sample, rng):
    return sample | {"image": sample["image"].roll(int(rng.integers(16)), -1)}


def test_random_transforms_draw_what_they_drew_in_the_sweep(table, tmp_path):
    options = {"transform": noisy, "train_transform": v2.ColorJitter(hue=0.5)}
    write(captioned(table, **options), tmp_path / "f", variants=3)
    assert len(check_features(passes(captioned(table, features=tmp_path / "f", **options), 4))) > 18


def test_a_train_transform_is_no_part_of_a_plain_store(table, store):
    data = captioned(table, features=store, train_transform=noisy)
    with pytest.warns(LitDataWarning, match="`train_transform` is not applied"):
        check_features(passes(data))


def test_either_executor_and_uint8_serve_one_store(table, tmp_path):
    options = LoaderOptions(uint8=True, device_transforms=True)
    write(captioned(table, loader=options), tmp_path / "f")
    check_features(passes(captioned(table, features=tmp_path / "f")))
    data = captioned(table, features=tmp_path / "f", loader=options)
    for batch in map(data.to_float, passes(data)):
        live = batch["image"].flatten(1)[:, ::7]
        torch.testing.assert_close(batch["latents"].float(), live, atol=0.02, rtol=0)


def test_a_users_own_family_is_swept_and_held_to_its_numbers(tmp_path):
    write(ToyData(), tmp_path, ("train", "val"), variants=2)
    check_features(passes(ToyData(features=tmp_path)))
    assert Counter(digests(ToyData().sweep("val"))) == Counter(digests(ToyData().val_dataloader()))


def mixture(table, load_images=True, **arguments):
    sources = {
        "a/b": captioned(table, val_fraction=0.3, load_images=load_images, **AUGMENTED),
        "synthetic": SyntheticCaptionDataModule(8, image_size=8, buckets=False),
    }
    return MixedDataModule(sources, **{"train_transform": noisy} | arguments)


def test_a_mixture_is_swept_into_a_store_for_each_source(table, tmp_path):
    write(mixture(table), tmp_path / "f", ("train", "val"), variants=2)
    data = mixture(table, features=tmp_path / "f")
    batches = passes(data, 2)
    check_features(batches)
    check_features(data.val_dataloader())
    assert {batch["source"] for batch in batches} == {"a/b", "synthetic"}
    light = passes(mixture(table, load_images=False, features=tmp_path / "f"), 2)
    assert [digest(batch["latents"]) for batch in light] == [digest(b["latents"]) for b in batches]
    assert all(("image" in batch) == (batch["source"] == "synthetic") for batch in light)


def test_mixtures_that_share_a_source_keep_their_own_features_and_transforms(table, tmp_path):
    source = captioned(table)
    plain, before = MixedDataModule([source]), digests(passes(MixedDataModule([source])))
    for folder, transform in ((tmp_path / "a", None), (tmp_path / "b", noisy)):
        write(MixedDataModule([source], transform=transform), folder)
        check_features(passes(MixedDataModule([source], transform=transform, features=folder)))
    assert digests(passes(plain)) == before
    assert "latents" not in source.batch_at(0)


def test_a_sources_own_store_serves_in_a_mixture_unless_that_transforms_it(table, store):
    check_features(passes(MixedDataModule([captioned(table, features=store)])))
    with pytest.raises(LitDataError, match="of other samples: `image` of"):
        MixedDataModule([captioned(table, features=store)], transform=noisy).setup("fit")
