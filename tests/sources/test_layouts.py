"""The same files give the same samples, however they are stored and wherever they lie."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

from lit_data import LoaderOptions, SuperResolutionDataModule, TextToImageDataModule
from lit_data.plans.base import BatchKey
from lit_data.readers import media
from lit_data.testing.captioned import Item, write_folder, write_parquet, write_webdataset
from tests.sources.support import KINDS, LAYOUTS, WITH_COLUMNS, evaluate, ids_of, make, samples_of
from tests.support import assert_same_pixels, digest, digests, encode, noise

RESOLUTION = {1.0: (32, 32), 1.5: (48, 32), 0.666: (32, 48)}


def contents(samples):
    """img2dataset's layouts alone know the size from before their resizing."""
    unshared = {"sample_id": "", "original_size": ""}
    return sorted(digest(sample | unshared) for sample in samples.values())


@pytest.fixture(scope="module")
def expected(items, tmp_path_factory):
    return evaluate(write_folder(tmp_path_factory.mktemp("folder"), items))


def test_a_sample_is_pillows_centre_crop_of_its_file(items, expected):
    sizes = {"1:1": (32, 32), "3:2": (24, 40), "2:3": (40, 24)}
    for item in items:
        sample = expected[item.name]
        (height, width), (rows, columns) = item.size, sizes[sample["bucket"]]
        scale = min(height / rows, width / columns)
        high, wide = round(rows * scale), round(columns * scale)
        top, left = round((height - high) / 2), round((width - wide) / 2)
        crop = Image.open(io.BytesIO(item.content)).crop((left, top, left + wide, top + high))
        levels = (sample["image"].permute(1, 2, 0) + 1) * 127.5
        assert_same_pixels(levels, crop.resize((columns, rows), Image.Resampling.BILINEAR))
        assert (sample["caption"], sample["original_size"].tolist()) == (
            item.caption,
            [height, width],
        )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pixels_and_captions(layout, items, expected, tmp_path):
    assert contents(evaluate(LAYOUTS[layout](tmp_path, items))) == contents(expected)


def test_every_kind_of_source_gives_the_same_clips(videos, tmp_path):
    options = {"frames": [2, 8], "fps": 8}
    reference = evaluate(write_folder(tmp_path / "folder", videos), **options)
    assert {len(sample["image"]) for sample in reference.values()} == {2, 8}
    for layout in ("sidecars", "tars", "parquet", "table", "manifest"):
        found = evaluate(LAYOUTS[layout](tmp_path / layout, videos), **options)
        assert contents(found) == contents(reference), layout


@pytest.mark.parametrize("layout", WITH_COLUMNS)
def test_every_layout_filters_and_keeps_columns_alike(layout, items, tmp_path):
    options = {
        "filters": [("aesthetic", ">=", 6), ("width", "<", 124)],
        "keep": ["aesthetic", "shapes"],
    }
    found = evaluate(WITH_COLUMNS[layout](tmp_path, items), **options).values()
    wanted = [item for item in items if item.columns["aesthetic"] >= 6 and item.size[1] < 124]
    rows = [(s["caption"], *(value.item() for value in s["meta"].values())) for s in found]
    assert sorted(rows) == sorted((item.caption, *item.columns.values()) for item in wanted)
    assert {tuple(v.dtype for v in s["meta"].values()) for s in found} == {
        (torch.float64, torch.int64)
    }


@pytest.mark.parametrize("kind", [TextToImageDataModule, SuperResolutionDataModule])
def test_the_other_families_take_every_source(kind, items, tmp_path):
    def pairs(layout):
        path = LAYOUTS[layout](tmp_path / layout, items[:6])
        data = kind(path, val_meta_folder=path, resolution=RESOLUTION, batch_size=1)
        return sorted(
            (digest(b["image"]), b["caption"], b["bucket"]) for b in data.val_dataloader()
        )

    found = {layout: pairs(layout) for layout in KINDS}
    assert found == dict.fromkeys(KINDS, found["infinity"])
    assert len(found["infinity"]) == 6


@pytest.mark.parametrize("layout", ["bare tars", "parquet", "folder"])
def test_a_measured_photo_lands_in_its_upright_bucket(layout, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = encode(noise(40, 60), "JPEG", exif=exif)
    photos = [Item(f"{n}.jpg", photo, "Turned.", (40, 60), {}) for n in range(2)]
    found = evaluate(LAYOUTS[layout](tmp_path, photos)).values()
    assert [(s["bucket"], s["original_size"].tolist()) for s in found] == [("2:3", [60, 40])] * 2


def test_folders_globs_brace_ranges_lists_and_pipes_name_the_same_shards(items, tmp_path):
    folder = write_webdataset(tmp_path, items)
    ids = ids_of(make(folder))
    assert ids[0] == "00000.tar:000000000"
    for given in ("*", "*.tar", "{00000..00001}.tar"):
        assert ids_of(make(f"{folder}/{given}")) == ids
    assert ids_of(make(sorted(folder.glob("*.tar")))) == ids
    piped = evaluate(f"pipe:cat {folder}/{{00000..00001}}.tar")
    assert contents(piped) == contents(evaluate(folder))


def test_a_glob_picks_images_and_finds_their_captions(items, tmp_path):
    found = evaluate(f"{write_folder(tmp_path, items)}/*1.*")
    assert {name: s["caption"] for name, s in found.items()} == {
        i.name: i.caption for i in items[1::10]
    }


def test_a_file_without_a_telling_name_is_known_by_its_content(items, expected, tmp_path):
    for layout, name in {
        "binary parquet": "",
        "table": "",
        "imagefolder": "metadata.jsonl",
    }.items():
        path = LAYOUTS[layout](tmp_path / layout, items) / name
        assert contents(evaluate(path.rename(path.with_name("data.bin")))) == contents(expected)
    tar = write_webdataset(tmp_path, items, per_shard=99, sidecars=False) / "00000.tar"
    assert contents(evaluate(tar.rename(tmp_path / "shard"))) == contents(expected)


@pytest.mark.parametrize("layout", ["sidecars", "binary parquet"])
def test_given_sizes_spare_indexing_all_images_but_a_probe(layout, items, tmp_path, monkeypatch):
    path, read = LAYOUTS[layout](tmp_path, items), []
    monkeypatch.setattr("lit_data.sources.measuring._PROBED_LOCAL_IMAGES", 2)
    monkeypatch.setattr("lit_data.sources.measuring._measure", lambda *_: pytest.fail("measured"))
    monkeypatch.setattr(
        "lit_data.sources.measuring.orientation_to_apply", lambda blob, **_: read.append(blob)
    )
    for _ in range(2):
        assert make(path).summary()["train"].records == len(items)
        assert len(read) == 2


@pytest.mark.parametrize("layout", ["bare tars", "parquet", "table", "folder", "manifest"])
def test_headers_are_read_once_whatever_the_filters(layout, items, tmp_path, monkeypatch):
    path = LAYOUTS[layout](tmp_path, items)
    make(path, num_workers=2).setup("fit")
    for name in ("measure_image", "measure_image_file"):
        monkeypatch.setattr(media, name, lambda *_, **__: pytest.fail("measured again"))
    assert len(make(path, filters=[("height", ">", 100)]).dataset("train")) == len(items) // 3


def test_a_row_group_is_decoded_once_for_all_workers(items, tmp_path):
    data = make(
        write_parquet(tmp_path, items),
        num_workers=2,
        loader=LoaderOptions(cache_dir=tmp_path / "c"),
    )
    loader = data.train_dataloader()
    first = digests(loader)
    copies = {path: path.stat().st_ino for path in (tmp_path / "c/shards").glob("*.tar")}
    assert digests(loader) != first
    assert len(copies) == 4
    assert {path: path.stat().st_ino for path in (tmp_path / "c/shards").glob("*.tar")} == copies


def test_only_what_cannot_be_read_singly_gets_a_window(items, tmp_path):
    def has_window(layout, **options):
        plan = (
            make(LAYOUTS[layout](tmp_path / layout, items), **options)
            .train_dataloader()
            .sampler.plan
        )
        return bool(plan.shard_window(BatchKey(0, int(np.argmax(plan.lengths)), 0)))

    assert [has_window(name) for name in ("sidecars", "manifest", "folder")] == [False] * 3
    assert [has_window("gzipped"), has_window("parquet"), has_window("tars", shard_window=1)] == [
        True
    ] * 3


REMOTE = {
    "sidecars": "{00000..00001}.tar",
    "bare tars": "{0,1}.tar",
    "parquet": "train-{00000..00001}.parquet",
    "imagefolder": "metadata.jsonl",
    "table": "list.tsv",
    "manifest": "manifest.tsv",
}


def batches_of(path, cache, storage_options=None, **arguments):
    loader = LoaderOptions(cache_dir=cache, storage_options=storage_options)
    return digests(make(path, loader=loader, flip=True, **arguments).train_dataloader())


@pytest.mark.parametrize("layout", REMOTE)
def test_remote_data_gives_the_batches_of_a_local_disk(layout, items, http_server, tmp_path):
    LAYOUTS[layout](folder := tmp_path / "data", items)
    found = batches_of(f"{http_server.serve(folder)}/{REMOTE[layout]}", tmp_path / "b")
    assert found == batches_of(f"{folder}/{REMOTE[layout]}", tmp_path / "a")


@pytest.mark.parametrize("layout", ["sidecars", "parquet", "imagefolder", "folder", "manifest"])
def test_a_folder_in_a_bucket_is_listed(layout, items, s3_server, tmp_path):
    LAYOUTS[layout](tmp_path / "bucket/data", items[:6])
    url = f"{s3_server.serve(tmp_path / 'bucket')}/data"
    found = batches_of(url, tmp_path / "b", s3_server.storage_options)
    assert found == batches_of(tmp_path / "bucket/data", tmp_path / "a")


def test_remote_videos_are_measured_and_read(videos, http_server, tmp_path):
    table = LAYOUTS["table"](tmp_path / "data", videos)
    url = f"{http_server.serve(table.parent)}/{table.name}"
    assert batches_of(url, tmp_path / "b", frames=4) == batches_of(table, tmp_path / "a", frames=4)


def test_parquet_opens_from_a_server_without_lengths_or_ranges(items, http_server, tmp_path):
    path = LAYOUTS["binary parquet"](tmp_path / "data", items)
    http_server.seekable = False
    url = f"{http_server.serve(path.parent)}/{path.name}"
    assert batches_of(url, tmp_path / "b") == batches_of(path, tmp_path / "a")


def test_a_full_shuffle_asks_for_single_members_of_tars_that_are_not_cached(
    items, http_server, tmp_path
):
    url = f"{http_server.serve(write_webdataset(tmp_path / 'data', items))}/{REMOTE['sidecars']}"
    first = batches_of(url, tmp_path / "cache")
    for copy in (tmp_path / "cache/shards").glob("*.tar"):
        copy.unlink()
    http_server.reset()
    assert batches_of(url, tmp_path / "cache") == first
    assert (http_server.downloads.total(), http_server.ranges.total()) == (0, len(items))


@pytest.mark.parametrize("extra", [{}, {"h_div_w": 1.0}], ids=["table", "infinity"])
def test_jsonl_files_in_two_folders_each_find_their_own_images(extra, items, tmp_path, monkeypatch):
    for name, item in zip("ab", items, strict=False):
        write_folder(tmp_path / name / "images", [item._replace(name="0.jpg")])
        line = {"image_path": "images/0.jpg", "text": str(item.size)} | extra
        (tmp_path / name / "data.jsonl").write_text(json.dumps(line))
    monkeypatch.chdir(tmp_path / "a")
    found = evaluate(tmp_path / "*/data.jsonl").values()
    assert [str(tuple(s["original_size"].tolist())) for s in found] == [s["caption"] for s in found]
    assert len(found) == 2


def test_a_folder_and_globs_of_it_agree_on_ids_splits_and_folder_captions(items, tmp_path):
    write_folder(tmp_path, [item._replace(name=f"{n}/image.jpg") for n, item in enumerate(items)])

    def held_out(path):
        data = make(path, val_fraction=0.4, columns={"caption": "folder"})
        return {name: sample["caption"] for name, sample in samples_of(data).items()}

    expected = held_out(tmp_path)
    assert 3 < len(expected) < 18
    assert all(name == f"{caption}/image.jpg" for name, caption in expected.items())
    assert held_out(tmp_path / "*") == held_out(tmp_path / "*/*.jpg") == expected
    write_folder(tmp_path, items[:1])
    assert len(ids_of(make(tmp_path / "*"))) == len(items) + 1


def test_a_turned_photo_with_its_stored_size_in_a_table_gets_its_upright_bucket(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    write_webdataset(
        tmp_path, [Item("a.jpg", encode(noise(40, 60), "JPEG", exif=exif), "A", (40, 60), {})]
    )
    assert [sample["bucket"] for sample in evaluate(tmp_path).values()] == ["2:3"]
