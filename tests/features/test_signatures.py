"""A store is checked by making some of its samples again."""

import shutil
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lit_data import LitDataError, RegionDistillDataModule, SuperResolutionDataModule
from lit_data.testing.captioned import write_folder, write_table
from lit_data.writers import write_tar, write_tsv
from tests.features.support import captioned, check_features, passes, plain_item, plain_items, write
from tests.features.test_families import region

either_way = pytest.mark.parametrize("load_images", [True, False])
REFUSED = "are of other samples|None of the"


def darker_by(levels):
    return lambda sample, rng: sample | {"image": sample["image"].clamp(min=levels) - levels}


def turned(way, sample, rng):
    return sample | {"image": sample["image"].flip(-1 if way == "across" else -2)}


def prefixed(word, sample, rng):
    return sample | {"caption": f"{word} {sample['caption']}"}


def marked(level, sample, rng):
    sample["image"][:, :2, :2] = level
    return sample


@either_way
@pytest.mark.parametrize(
    ("swept", "changed", "field"),
    [
        (darker_by(10), darker_by(13), "image"),
        (partial(turned, "across"), partial(turned, "down"), "image"),
        (partial(marked, 0), partial(marked, 255), "image"),
        (partial(prefixed, "sks"), partial(prefixed, "ohwx"), "caption"),
        (darker_by(10), None, "image"),
        (None, darker_by(10), "image"),
    ],
)
def test_other_code_is_refused(table, tmp_path, swept, changed, field, load_images):
    write(captioned(table, transform=swept), store := tmp_path / "f")
    captioned(table, transform=swept, features=store, load_images=load_images).setup("fit")
    with pytest.raises(LitDataError, match=f"are of other samples: `{field}` of"):
        captioned(table, transform=changed, features=store, load_images=load_images).setup("fit")
    with pytest.raises(LitDataError, match=f"are of other samples: `{field}` of"):
        write(captioned(table, transform=changed), store)


def rounded(sample, rng):
    noise = torch.randint(-1, 2, sample["image"].shape)
    return sample | {"image": (sample["image"] + noise).clamp(0, 255).byte()}


def test_other_code_with_the_same_result_but_for_rounding_is_accepted(table, store):
    data = captioned(table, features=store, transform=rounded)
    assert sum(len(batch["latents"]) for batch in passes(data)) == 18
    assert not data.skipped


def test_a_transform_with_a_generator_of_its_own_serves_only_without_images(table, tmp_path):
    own = np.random.default_rng(0)

    def jitter(sample, rng):
        return darker_by(40)(sample, rng) if own.random() < 0.3 else sample

    build = partial(captioned, table, train_transform=jitter)
    write(build(), tmp_path / "f", variants=2)
    assert not write(build(), tmp_path / "f", variants=2).encoded
    assert len(build(features=tmp_path / "f", load_images=False).dataset("train")) == 18
    with pytest.raises(LitDataError, match="A transform gives another at each call"):
        build(features=tmp_path / "f").setup("fit")


def test_a_transform_that_is_assigned_later_is_checked_too(table, store):
    data = captioned(table, features=store)
    data.setup("fit")
    data.transform = darker_by(10)
    with pytest.raises(LitDataError, match="are of other samples"):
        data.train_dataloader()


def only_for(name, sample, rng):
    return darker_by(50)(sample, rng) if sample["sample_id"] == name else sample


def test_a_change_that_setup_does_not_meet_is_met_when_it_is_loaded(tmp_path):
    folder = write_folder(tmp_path / "data", plain_items(80))
    write(captioned(folder), tmp_path / "f")
    data = captioned(folder, features=tmp_path / "f", transform=partial(only_for, "01.bmp"))
    assert len(check_features(passes(data))) == 79
    assert data.skipped.keys() == {"stale features"}


def two_columns(kind, folder):
    folder.mkdir()
    pairs = [(item, plain_item("", 200 - n)) for n, item in enumerate(plain_items(6))]
    if kind == "parquet":
        rows = [{"a": a.content, "b": b.content, "text": a.caption} for a, b in pairs]
        pq.write_table(pa.Table.from_pylist(rows), folder / "all.parquet")
        return folder, "a", "b"
    members = [
        (f"{a.name[:2]}.{ending}", content)
        for a, b in pairs
        for ending, content in (("a.bmp", a.content), ("bmp", b.content), ("txt", b"A photo."))
    ]
    if kind == "tars":
        write_tar(folder / "all.tar", members)
        return folder, "a.bmp", "bmp"
    for name, content in members:
        (folder / name).write_bytes(content)
    rows = [{"a": f"{a.name[:2]}.a.bmp", "b": a.name, "text": "A photo."} for a, _ in pairs]
    return write_tsv(folder / "list.tsv", rows), "a", "b"


@either_way
@pytest.mark.parametrize("kind", ["parquet", "tars", "table"])
def test_another_media_column_is_refused(kind, load_images, tmp_path):
    path, first, second = two_columns(kind, tmp_path / "data")
    write(captioned(path, columns={"media": first}), tmp_path / "f")
    data = captioned(
        path, columns={"media": second}, features=tmp_path / "f", load_images=load_images
    )
    with pytest.raises(LitDataError, match=REFUSED):
        data.setup("fit")


@either_way
def test_another_root_is_refused_unless_it_is_a_copy(load_images, tmp_path):
    table = write_table(tmp_path / "data", plain_items(6))
    write(captioned(table), tmp_path / "f")
    build = partial(captioned, table, features=tmp_path / "f", load_images=load_images)
    assert len(build(root=shutil.copytree(table.parent, tmp_path / "copy")).dataset("train")) == 6
    others = write_folder(tmp_path / "other", [plain_item(f"{n:02}", 99) for n in range(6)])
    with pytest.raises(LitDataError, match=REFUSED):
        build(root=others).setup("fit")


@either_way
def test_another_low_quality_root_is_refused(load_images, tmp_path):
    for shade in (0, 99):
        small = [plain_item(f"{n:02}", shade, size=(8, 8)) for n in range(4)]
        write_folder(tmp_path / str(shade), small)
    targets = write_folder(tmp_path / "hr", plain_items(4))
    build = partial(SuperResolutionDataModule, targets, resolution={1.0: (16, 16)})
    write(build(low_quality_root=tmp_path / "0"), tmp_path / "f")
    data = build(low_quality_root=tmp_path / "99", features=tmp_path / "f", load_images=load_images)
    with pytest.raises(LitDataError, match=REFUSED):
        data.setup("fit")


def test_another_normalisation_is_refused_if_the_model_saw_it(tmp_path):
    build = partial(RegionDistillDataModule, **region(tmp_path / "data").arguments)
    other = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
    write(build(), tmp_path / "f")
    with pytest.raises(LitDataError, match="are of other samples: `image`, `crops`"):
        build(features=tmp_path / "f", **other).dataset("train")
