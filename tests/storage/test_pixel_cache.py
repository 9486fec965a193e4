"""The pixel cache spares decoding, and never changes a batch."""

import errno
import os
import shutil
from collections import Counter, namedtuple

import av
import numpy as np
import pytest
from lightning.pytorch import LightningModule
from PIL import ExifTags, Image

from lit_data import (
    CaptionedDataModule,
    LitDataWarning,
    LoaderOptions,
    MixedDataModule,
    QuadrupedDataModule,
    SuperResolutionDataModule,
)
from lit_data.readers.images import decode
from lit_data.readers.video.clips import ClipReader
from lit_data.storage import pixel_cache
from lit_data.testing import write_captioned_data, write_quadruped_data
from lit_data.writers import write_tar
from tests.support import digests, encode, noise, quiet_trainer, run_cli

COUNT = 12
SMALL, LARGE = (90, 110), (300, 400)  # A large file goes by its revision, and not its content.


class Idle(LightningModule):
    def training_step(self, batch):
        return None

    def validation_step(self, batch):
        return None

    def configure_optimizers(self):
        return None


@pytest.fixture
def decodes(monkeypatch):
    """Counts how often each file is decoded in this process."""
    counts, image, clip = Counter(), decode._decode, ClipReader.read
    monkeypatch.setattr(
        decode, "_decode", lambda blob, *rest: counts.update([blob.name]) or image(blob, *rest)
    )
    monkeypatch.setattr(
        ClipReader,
        "read",
        lambda s, blob, *rest: counts.update([blob.name]) or clip(s, blob, *rest),
    )
    return counts


def write_photos(folder, size=SMALL, count=COUNT):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        (folder / f"{number}.png").write_bytes(encode(noise(*size, number)))
        (folder / f"{number}.txt").write_text(f"noise {number}")
    return folder


@pytest.fixture
def make(tmp_path):
    def make(data=None, *, loader={}, kind=CaptionedDataModule, **arguments):  # noqa: B006
        if data is None and not (data := tmp_path / "photos").exists():
            write_photos(data)
        if kind is CaptionedDataModule:
            arguments = {"image_size": 48, "buckets": False} | arguments
        options = LoaderOptions(**{"cache_dir": tmp_path / "cache"} | loader)
        return kind(data, **{"batch_size": 2, "loader": options} | arguments)

    return make


@pytest.fixture
def entries(tmp_path):
    return lambda: sorted(tmp_path.glob("cache/pixels/*/*/*"))


def passes(data, count=1):
    loader = data.train_dataloader()
    return [digests(map(data.to_float, loader)) for _ in range(count)]


ON, OFF = {"pixel_cache": True}, {"pixel_cache": False}


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("options", [{}, {"uint8": True}, {"device_transforms": True}])
@pytest.mark.parametrize("crop", ["center", "random"])
def test_each_file_is_decoded_once_over_passes_and_runs(
    make, tmp_path, decodes, size, options, crop
):
    write_photos(tmp_path / "photos", size)
    expected = passes(make(crop=crop, loader=OFF | options), 3)
    decodes.clear()
    assert passes(make(crop=crop, loader=ON | options), 3) == expected
    assert passes(make(crop=crop, loader=ON | options), 3) == expected
    # A random crop that happens to be the middle one is kept apart.
    assert COUNT <= decodes.total() <= COUNT + 4 * (crop == "random")


@pytest.mark.parametrize("crop", ["center", "random", "patch", "none"])
@pytest.mark.parametrize("paired", [False, True])
def test_super_resolution(make, tmp_path, decodes, crop, paired):
    high = write_photos(tmp_path / "high", (404, 332), 4)
    low = write_photos(tmp_path / "low", (101, 83), 4) if paired else None
    arguments = {"kind": SuperResolutionDataModule, "crop": crop, "low_quality_root": low}
    arguments["resolution"] = {1.0: (128, 128)}
    expected = passes(make(high, loader=OFF, **arguments), 3)
    decodes.clear()
    assert passes(make(high, loader=ON, **arguments), 3) == expected
    assert set(decodes.values()) == {1}


def test_a_large_file_is_not_even_read_again(make, tmp_path, monkeypatch):
    data = make(write_photos(tmp_path / "photos", LARGE), loader=ON)
    expected = passes(data)
    monkeypatch.setattr("lit_data.storage.samples._read_local", lambda *_: pytest.fail("read"))
    assert passes(make(loader=ON)) == expected


@pytest.mark.parametrize("frames", [2, 4])
def test_a_short_video_is_decoded_once(make, tmp_path, decodes, frames):
    files = write_captioned_data(tmp_path / "data")
    arguments = {"frames": frames, "fps": 8, "val_data": files.videos}

    def run(options):
        data = make(files.videos, loader=options, **arguments)
        return passes(data, 3), digests(data.val_dataloader()), digests(data.val_dataloader())

    expected = run(OFF)
    decodes.clear()
    assert run(ON) == expected
    assert set(decodes.values()) == {2}  # Once for each split.


def test_a_video_whose_key_frames_cannot_be_sought_is_not_kept(make, tmp_path):
    (folder := tmp_path / "videos").mkdir()
    for name, parameters in ("a", "intra-refresh=1:keyint=8:bframes=0"), ("b", "keyint=8"):
        with av.open(folder / f"{name}.mp4", "w") as file:
            stream = file.add_stream(
                "libx264", 8, {"x264-params": parameters}, width=128, height=64
            )
            for number in range(40):
                frame = av.VideoFrame.from_ndarray(np.roll(noise(64, 128), number, axis=1))
                file.mux(stream.encode(frame))
            file.mux(stream.encode())
    arguments = {"frames": 2, "fps": 8, "batch_size": 1, "columns": {"caption": None}}
    cached, plain = (make(folder, loader=options, **arguments) for options in (ON, OFF))
    assert passes(cached, 12) == passes(plain, 12)
    assert cached.skipped == plain.skipped != {}


# Changed files


@pytest.mark.parametrize("size", [SMALL, (300, 700)])
@pytest.mark.parametrize("in_tar", [False, True])
def test_a_file_that_is_replaced_with_its_size_and_time_kept(make, tmp_path, size, in_tar):
    def write(seed):
        images = [encode(noise(size[0] * 2, size[1], seed + n), "BMP") for n in range(4)]
        if in_tar:
            members = [(f"{n}.bmp", image) for n, image in enumerate(images)]
            paths = [tmp_path / "photos/0.tar"]
            write_tar(paths[0], members)
        else:
            paths = [tmp_path / f"photos/{n}.bmp" for n in range(4)]
            for path, image in zip(paths, images, strict=True):
                path.write_bytes(image)
        for path in paths:
            os.utime(path, (1e9, 1e9))

    (tmp_path / "photos").mkdir()
    write(0)
    before = passes(make(loader=ON, columns={"caption": None}))
    write(10)
    after = passes(make(loader=ON, columns={"caption": None}))
    assert before != after == passes(make(loader=OFF, columns={"caption": None}))


def test_a_file_that_is_replaced_between_two_passes(make, tmp_path):
    folder = write_photos(tmp_path / "photos", LARGE, 2)
    (table := tmp_path / "rows.csv").write_text(
        "file_name,caption\nphotos/0.png,a\nphotos/1.png,b\n"
    )
    cached, plain = (make(table, loader=options).train_dataloader() for options in (ON, OFF))
    assert digests(cached) == digests(plain)
    (folder / "0.png").write_bytes(encode(noise(*LARGE, 99)))
    assert digests(cached) == digests(plain)


def test_other_ways_of_decoding_share_no_entry(make, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(2):
        rgba = np.dstack([noise(*SMALL, number), noise(*SMALL, 9)[..., 0]])
        Image.fromarray(rgba).save(folder / f"{number}.png")
    for ground in ("white", "black", "drop"):
        runs = (
            make(columns={"caption": None}, loader=o | {"transparency": ground}) for o in (ON, OFF)
        )
        assert passes(next(runs)) == passes(next(runs))


def test_an_ambiguous_file_is_warned_of_by_a_run_that_never_opens_it(make, tmp_path):
    root = write_quadruped_data(tmp_path / "animals")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    for path in root.rglob("*rgb.*"):
        Image.open(path).copy().save(path, exif=exif)
    for _ in range(2):
        with pytest.warns(LitDataWarning, match="turned by its metadata"):
            passes(make(root, kind=QuadrupedDataModule, loader=ON, image_size=32))


def test_a_bad_file_stays_bad(make, tmp_path):
    folder = write_photos(tmp_path / "photos")
    (folder / "3.png").write_bytes((folder / "3.png").read_bytes()[:-900])
    cached, plain = make(loader=ON), make(loader=OFF)
    assert passes(cached, 3) == passes(plain, 3)
    assert cached.skipped == plain.skipped == {"damaged image": 3}


# Faults of the disk


DAMAGE = {
    "emptied": lambda data: b"",
    "cut in the header": lambda data: data[:20],
    "cut": lambda data: data[:-1],
    "a flipped bit": lambda data: data[:-5] + bytes([data[-5] ^ 1]) + data[-4:],
    "zeros": lambda data: bytes(len(data)),
    "a huge header": lambda data: b"\xff" * 4 + data[4:],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_entries_are_written_again(make, entries, decodes, damage):
    expected = passes(make(loader=ON))
    for path in entries():
        path.write_bytes(damage(path.read_bytes()))
    assert passes(make(loader=ON)) == passes(make(loader=ON)) == expected
    assert set(decodes.values()) == {2}


def test_an_entry_under_anothers_name_is_not_served(make, entries):
    expected = passes(make(loader=ON))
    first, *others = sorted(entries(), key=lambda path: -path.stat().st_size)
    for path in others:
        shutil.copy(first, path)
    assert passes(make(loader=ON)) == expected


def test_a_full_disk_costs_only_time(make, monkeypatch, decodes, entries):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected, data = passes(make(loader=OFF), 2), make(loader=ON)
    data.setup("fit")
    with monkeypatch.context() as patch:
        patch.setattr(pixel_cache.os, "fdopen", full)
        assert passes(data, 2) == expected
    assert set(decodes.values()) == {4}
    assert not entries()
    assert [size for _, size, _ in pixel_cache.pixel_folders(data.storage.cache_dir)] == [0]


def test_a_folder_that_cannot_be_made_is_named(make, tmp_path, caplog):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/pixels").touch()
    assert passes(make(loader=ON), 2) == passes(make(loader=OFF), 2)
    assert caplog.text.count("Cannot keep pixels") == 1


# When it is on


@pytest.mark.parametrize(
    ("limits", "is_on"),
    [
        ({"max_epochs": 1}, False),
        ({"max_epochs": 2}, True),
        ({"max_steps": 3, "accumulate_grad_batches": 2, "max_epochs": 1}, False),
        ({"max_epochs": 3, "limit_train_batches": 2}, False),
    ],
)
def test_by_default_a_trainer_of_several_passes_has_it(
    make, decodes, entries, caplog, limits, is_on
):
    quiet_trainer(**limits).fit(Idle(), make(val_data=make().hparams["data"]))
    folders = {path.parents[1] for path in entries()}
    lines = [line for line in caplog.messages if "train pixels" in line]
    assert len(lines) == is_on
    if is_on:
        assert len(folders) == 2
        assert any(str(folder) in lines[0] for folder in folders)
        assert "about 197kB" in lines[0]
        assert decodes.total() == 2 * COUNT + 4  # Both splits, and the sanity check.


@pytest.mark.parametrize("workers", [0, 2])
def test_a_plain_loop_has_it_once_a_second_pass_begins(make, entries, workers):
    loader = make(num_workers=workers).train_dataloader()
    list(loader)
    assert not entries()
    for _ in range(3):
        list(loader)
    assert len(entries()) == 2 * COUNT


def test_workers_share_it(make, decodes):
    expected = passes(make(loader=ON, num_workers=2))
    assert passes(make(loader=ON)) == expected
    assert not decodes


@pytest.mark.parametrize("lacking", ["cache_size", "free disk", "a local disk", "permission"])
def test_by_default_it_is_off_without(make, entries, monkeypatch, lacking):
    options = {"cache_size": {"cache_size": 300_000}, "permission": OFF}.get(lacking, {})
    if lacking == "free disk":
        usage = namedtuple("Usage", "free")(600_000)
        monkeypatch.setattr(pixel_cache.shutil, "disk_usage", lambda _: usage)
    if lacking == "a local disk":
        mount = namedtuple("Mount", "mountpoint fstype")
        mounts = [mount("/", "ext4"), mount(str(make().storage.cache_dir.parent), "nfs4")]
        monkeypatch.setattr(pixel_cache.psutil, "disk_partitions", lambda all: mounts)
    passes(make(loader=options), 3)
    assert not entries()


def test_it_can_keep_a_fixed_part_of_larger_data(make, entries, decodes, caplog):
    options = ON | {"cache_size": 200_000}
    passes(make(loader=options))
    kept, caplog_text = entries(), caplog.text
    decodes.clear()
    assert passes(make(loader=options), 3) == passes(make(loader=OFF), 3)
    assert entries() == kept
    assert sum(path.stat().st_size for path in kept) <= 100_000
    assert set(decodes.values()) == {3, 6}  # The same files are spared in each pass.
    assert "Keeping 100kB of about 197kB" in caplog_text


def test_data_that_no_run_uses_makes_room(make, tmp_path, entries):
    options = ON | {"cache_size": 500_000}
    passes(make(loader=options))
    old = set(entries())
    passes(make(write_photos(tmp_path / "other", (70, 70)), loader=options))
    assert len(entries()) == 2 * COUNT
    assert old.isdisjoint(entries())


def test_the_sources_of_a_mixture_are_judged_apart(make, tmp_path, entries):
    small, large = make(), make(write_photos(tmp_path / "other", LARGE), image_size=256)
    options = LoaderOptions(cache_size=10**6)
    passes(MixedDataModule([small, large], loader=options), 4)
    assert len(entries()) == 2 * COUNT


def test_check_and_batch_at_leave_it_alone(make, entries):
    make(loader=ON).batch_at(20)
    flags = {"data": make().hparams["data"], "loader.cache_dir": make().storage.cache_dir}
    flags["loader.pixel_cache"] = "true"
    run_cli("check", "--data=CaptionedDataModule", *(f"--data.{n}={v}" for n, v in flags.items()))
    assert not entries()


def test_the_command_shows_and_clears_it_under_a_run(make, tmp_path, entries, capsys):
    loader, plain = make(loader=ON).train_dataloader(), make(loader=OFF).train_dataloader()
    assert digests(loader) == digests(plain)
    run_cli("cache", "--cache_dir", tmp_path / "cache")
    assert "pixels, split" in capsys.readouterr().out
    run_cli("cache", "--cache_dir", tmp_path / "cache", "--clear", "pixels")
    assert not entries()
    assert list(tmp_path.glob("cache/indexes/*.index"))
    assert digests(loader) == digests(plain)
    assert len(entries()) == 2 * COUNT
