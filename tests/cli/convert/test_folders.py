"""`lit-data convert folder-to-jsonl` and `folder-to-tars`."""

import multiprocessing
import os
import signal
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pytest
from PIL import Image

from lit_data import (
    LitDataError,
    SuperResolutionDataModule,
    TarCaptionDataModule,
    TextToImageDataModule,
    TinyAutoencoder,
)
from lit_data.cli.convert import captioned_folder
from lit_data.cli.convert.captioned_folder import CaptionedFolder
from lit_data.storage.files import Storage
from lit_data.testing.videos import encode_video
from tests.cli.convert.support import contents, left_out, write
from tests.support import encode, noise, quiet_trainer, run_cli

JPEG = encode(noise(48, 64), "JPEG")
both_formats = pytest.mark.parametrize("kind", ["jsonl", "tars"])


def write_photos(count):
    write({f"{n:02}.jpg": JPEG for n in range(count)})
    write({f"{n:02}.txt": f"photo {n}" for n in range(count)})


def video(**options):
    return encode_video((noise(32, 48, seed) for seed in range(12)), **options)


def convert(kind, *more, folder="photos", output="out"):
    run_cli("convert", f"folder-to-{kind}", f"--folder={folder}", f"--out={output}", *more)


def opened(kind, output="out"):
    if kind == "jsonl":
        return TextToImageDataModule(output, val_meta_folder=output, resolution="0.06M")
    manifest = f"{output}/images.tsv"
    return TarCaptionDataModule(manifest, val_manifest=manifest, image_size=32, multiple=2)


def is_tall_by_caption(data):
    return {
        caption: batch["image"].shape[-2] > batch["image"].shape[-1]
        for batch in data.val_dataloader()
        for caption in batch["caption"]
    }


@both_formats
def test_every_image_comes_back_upright_with_its_caption(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    write(
        {
            "a.jpg": JPEG,
            "a.txt": '"big dog\n',
            "dogs/a.JPG": JPEG,
            "dogs/a.TXT": "two\r\nlines\twith a tab".encode("utf-8-sig"),
            "dogs/é [1] \u202f.v2.png": encode(noise(64, 48)),
            "dogs/é [1] \u202f.v2.txt": "żółć 犬".encode("utf-16"),
            "phone.jpg": encode(noise(48, 64), "JPEG", exif=exif),
            "phone.jpg.txt": 'say "cheese"',
            '"twin".webp': encode(noise(48, 64), "WEBP"),
            '"twin".txt': "NaN",
            ".DS_Store": "",
            "._a.jpg": "",
        }
    )
    convert(kind)
    assert is_tall_by_caption(opened(kind)) == {
        '"big dog': False,
        "two lines with a tab": False,
        "żółć 犬": True,
        'say "cheese"': True,
        "NaN": False,
    }
    assert left_out() == {}


def test_both_formats_train():
    write_photos(8)
    write({"a.mp4": video(), "a.txt": "wide", "b.mov": video(rotation=90), "b.txt": "tall"})
    convert("jsonl", output="meta")
    convert("tars", "--shard_size=3")
    clips = {"val_manifest": "out/videos.tsv", "clip": "4:12", "batch_size": 1}
    videos = TarCaptionDataModule("out/videos.tsv", image_size=32, multiple=2, **clips)
    images = TarCaptionDataModule("out/images.tsv", image_size=32)
    for data in (SuperResolutionDataModule("meta", resolution="0.06M"), images, videos):
        trainer = quiet_trainer(max_epochs=1)
        trainer.fit(TinyAutoencoder(), data)
        assert (trainer.global_step, data.skipped) == (2, {})
    assert is_tall_by_caption(videos) == {"wide": False, "tall": True}
    assert images.summary()["train"].notes["tars"] == "3"
    assert [path.name for path in Path("meta").glob("*.jsonl")] == ["0.750_000000008.jsonl"]


@both_formats
def test_whatever_is_left_out_is_named_and_counted(kind, capsys):
    write_photos(1)
    captioned = {
        "cut.jpg": JPEG[: len(JPEG) // 2],
        "page.jpg": "<html>",
        "back\\slash.jpg": JPEG,
        "cut_short.mp4": video()[:-900],
    }
    write(captioned | {f"{name}.txt": "text" for name in captioned})
    write({f"bare/{n}.jpg": JPEG for n in range(7)})
    write({"blank.jpg": JPEG, "blank.txt": " \n", "latin.jpg": JPEG, "latin.txt": b"caf\xe9 noir"})
    write({"orphan.txt": "text", "apple.heic": "?", "link.txt": "text"})
    Path("photos/link.jpg").symlink_to("nowhere")
    convert(kind)
    assert left_out() == {f"bare/{n}.jpg": "no caption" for n in range(7)} | {
        "cut.jpg": "damaged image",
        "page.jpg": "not an image",
        "back\\slash.jpg": "unusable name",
        "cut_short.mp4": "damaged video" if kind == "tars" else "this format holds no videos",
        "blank.jpg": "empty caption",
        "latin.jpg": "unreadable caption",
        "orphan.txt": "caption of nothing",
        "apple.heic": "unknown kind of file",
        "link.jpg": "missing file",
    }
    printed = capsys.readouterr().out
    assert "Wrote 1 sample to" in printed
    assert "left out, no caption: 7\n    bare/0.jpg" in printed
    assert "names all 16 files" in printed
    assert list(is_tall_by_caption(opened(kind))) == ["photo 0"]


@pytest.mark.parametrize(("suffix", "name"), [("_cap.txt", "a_cap.txt"), ("CAP", "a.cap")])
def test_a_caption_suffix_needs_no_dot(suffix, name):
    write({"a.jpg": JPEG, name: "a dog"})
    source = CaptionedFolder(Storage(), "photos", suffix, ["images"])
    assert [sample.caption for sample in source.read("images")] == ["a dog"]


def test_a_file_over_the_limit_is_left_out():
    write_photos(1)
    source = CaptionedFolder(Storage(max_member_size=100), "photos", "txt", ["images"])
    assert not list(source.read("images"))
    assert [error.reason for error in source.left_out] == ["file too large"]


def test_nothing_usable_is_an_error_that_leaves_nothing():
    write({"a.jpg": JPEG, "a.caption": "a dog"})
    with pytest.raises(SystemExit, match=r"has no usable .*a\.jpg: no caption.*`caption_suffix`"):
        convert("tars")
    assert [path.name for path in Path().iterdir()] == ["photos"]
    convert("tars", "--caption_suffix=.caption")
    assert list(is_tall_by_caption(opened("tars"))) == ["a dog"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output": "photos"}, "photos exists already"),
        ({"output": "photos/00.jpg"}, "00.jpg exists already"),
        ({"output": "photos/00.jpg/out"}, "Cannot write to"),
        ({"output": "memory://out"}, "must be a local folder"),
        ({"folder": "nowhere"}, "Cannot list .*nowhere"),
    ],
)
def test_a_wrong_path_is_one_line_and_changes_nothing(arguments, message):
    write_photos(1)
    before = contents(".")
    with pytest.raises(SystemExit, match=message):
        convert("tars", **arguments)
    assert contents(".") == before


def test_an_empty_output_folder_is_used_unless_the_shell_is_in_it(monkeypatch):
    write_photos(1)
    Path("out").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("out")
        with pytest.raises(SystemExit, match="the working directory"):
            convert("tars", folder="../photos", output=".")
    convert("tars")
    assert Path("out/images.tsv").exists()


def stop_at_the_third_file(monkeypatch, stop):
    read = CaptionedFolder.read

    def stopping(self, kind):
        for number, sample in enumerate(read(self, kind)):
            if number == 2:
                stop()
            yield sample

    monkeypatch.setattr(CaptionedFolder, "read", stopping)


def test_an_interrupted_run_leaves_nothing(monkeypatch):
    write_photos(4)
    stop_at_the_third_file(monkeypatch, mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        convert("tars")
    assert [path.name for path in Path().iterdir()] == ["photos"]


@both_formats
def test_a_killed_run_leaves_no_data_set(kind, monkeypatch):
    write_photos(4)
    with monkeypatch.context() as patch:
        stop_at_the_third_file(patch, lambda: os.kill(os.getpid(), signal.SIGKILL))
        process = multiprocessing.get_context("fork").Process(target=convert, args=(kind,))
        process.start()
        process.join()
    assert process.exitcode == -signal.SIGKILL
    assert not Path("out").exists()
    with pytest.raises(LitDataError):
        opened(kind, "out.partial").summary()
    with pytest.raises(SystemExit, match=r"out\.partial exists: .* remove that folder"):
        convert(kind)


@both_formats
def test_the_same_folder_gives_the_same_bytes_and_both_can_move(kind):
    write_photos(6)
    convert(kind)
    convert(kind, output="again")
    assert contents("out") == contents("again")
    Path("moved").mkdir()
    for name in ("photos", "out"):
        Path(name).rename(f"moved/{name}")
    assert len(is_tall_by_caption(opened(kind, "moved/out"))) == 6


@both_formats
def test_the_output_may_lie_within_the_folder_and_the_folder_may_be_a_url(kind, tmp_path):
    write_photos(1)
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put("photos", url, recursive=True)
    convert(kind, output="photos/out")
    convert(kind, folder=url)
    for output in ("photos/out", "out"):
        assert list(is_tall_by_caption(opened(kind, output))) == ["photo 0"]


def test_a_tar_ends_when_it_is_full_and_mixes_the_folder(monkeypatch):
    write_photos(12)
    monkeypatch.setattr(captioned_folder, "_FULL_TAR_BYTES", 5 * len(JPEG))
    convert("tars")
    tables = sorted(Path("out/shards").glob("*.tsv"))
    names = [np.loadtxt(table, str, skiprows=1, usecols=1).tolist() for table in tables]
    assert len(names) == 3
    listed = [name for table in names for name in table]
    assert listed != sorted(listed) == [f"{n:02}.jpg" for n in range(12)]
