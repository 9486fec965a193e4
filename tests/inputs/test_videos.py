"""Videos that a player stretches, turns, blends or tone-maps."""

import json
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from lit_data import CaptionedDataModule, LitDataWarning
from lit_data.readers.video.clips import ClipReader
from lit_data.storage.files import Blob, Decoding
from lit_data.testing.videos import encode_video
from tests.inputs.families import TAR_CAPTIONS, VIDEO_BACKENDS, Item, batches, write_files
from tests.readers.video.test_clips import backends
from tests.support import encode, run_cli
from tests.videos import numbered, timed_video

SQUEEZED = np.pad(np.full((32, 16, 3), 255, np.uint8), [(16, 16), (24, 24), (0, 0)])
TIMES = np.arange(3) / 24


def anamorphic(ratio=Fraction(2), **options):
    """A square that is stored half as wide as it is shown."""
    return timed_video([SQUEEZED] * 24, np.arange(24) / 24, sample_aspect_ratio=ratio, **options)


def first_frame(data, backend="pyav", **choices):
    blob = Blob(data, "v", decoding=Decoding(**choices))
    return ClipReader(backend).read(blob, lambda _: [0]).frames[0]


def extent(frame):
    bright = frame[..., 0] > 127
    return bright.any(axis=1).sum(), bright.any(axis=0).sum()


@backends
@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"container": "matroska"},
        {"container": "mpegts"},
        {"container": "avi", "codec": "mpeg4"},
    ],
    ids=repr,
)
def test_pixels_are_made_square(kind, backend):
    frame = first_frame(anamorphic(**kind), backend)
    assert (frame.shape, extent(frame)) == ((64, 128, 3), (32, 32))


def test_pixels_that_are_nearly_square_stay_as_they_are():
    assert first_frame(anamorphic(Fraction(1009, 1000))).shape == (64, 64, 3)


def test_a_video_is_bucketed_by_the_shape_that_is_shown(tmp_path):
    write_files(tmp_path, {"a.mp4": anamorphic(), "a.txt": "a square"})
    (batch,) = batches(
        CaptionedDataModule(tmp_path, frames=2, buckets=["1:1", "2:1"], batch_size=1)
    )
    assert (batch["bucket"], batch["original_size"].tolist()) == ("2:1", [[64, 128]])


@pytest.mark.parametrize(
    ("video", "stored", "bucket"),
    [
        (anamorphic(), (64, 64), "16:9"),
        (encode_video([SQUEEZED[:36]] * 3, rotation=90), (36, 64), "9:16"),
    ],
    ids=["stretched", "turned"],
)
def test_a_table_with_the_stored_size(video, stored, bucket, tmp_path):
    family = TAR_CAPTIONS.with_options(clip="3:24", buckets=True)
    with pytest.warns(LitDataWarning, match="odd.mp4: shown in another shape than recorded"):
        batches(family.write(tmp_path, [Item(video, suffix="mp4", size=stored)]))
    assert batches(family.open(tmp_path, orientation="upright"))[0]["bucket"] == bucket


@backends
def test_stored_leaves_a_video_unturned(backend):
    data = encode_video([SQUEEZED[:36]], rotation=90)
    assert first_frame(data, backend, orientation="stored").shape == (36, 64, 3)


INK = np.zeros((32, 32, 4), np.uint8)
INK[:, :16, 3], INK[:2, :, 3], INK[:, 16:, 1] = 255, 255, 200


@backends
@pytest.mark.parametrize(
    "data",
    [
        timed_video([INK] * 3, TIMES, "mov", "png", form="rgba"),
        timed_video([INK] * 3, TIMES, "webm", "libvpx-vp9", form="yuva420p"),
        *(
            encode(
                INK, kind, save_all=True, append_images=[Image.fromarray(INK[:, ::-1])], duration=50
            )
            for kind in ("GIF", "PNG", "WEBP")
        ),
    ],
    ids=["MOV", "WebM", "GIF", "APNG", "WebP"],
)
def test_a_transparent_video_is_blended(data, backend):
    assert first_frame(data, backend)[16, [4, 28]] == pytest.approx(
        np.array([[0] * 3, [255] * 3]), abs=4
    )
    assert first_frame(data, backend, transparency="black")[16, 28] == pytest.approx([0] * 3, abs=4)


def hdr(transfer):
    return timed_video([SQUEEZED] * 3, TIMES, form="yuv420p10le", color_trc=transfer)


@pytest.mark.parametrize("family", VIDEO_BACKENDS, ids=repr)
@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_is_warned_of_once(family, transfer, tmp_path):
    videos = [Item(hdr(transfer), stem, "mp4", (64, 64)) for stem in "ab"]
    with pytest.warns(LitDataWarning, match=r"shard.tar:.\.mp4: HDR video") as heard:
        batches(family.write(tmp_path, videos))
    assert len(heard) == 1


def test_check_counts_hdr_videos(tmp_path, capsys):
    videos = {"a.mp4": hdr(16), "b.mp4": hdr(18), "c.mp4": hdr(1)}
    write_files(tmp_path, videos | {f"{name}.txt": "a square" for name in videos})
    data = "--data=CaptionedDataModule", f"--data.data={tmp_path}", "--data.frames=2"
    run_cli("check", *data, "--data.batch_size=1", "--json")
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["splits"]["train"]["ambiguous"]["HDR video"]["count"]) == (True, 2)


@pytest.mark.parametrize("kind", ["gif", "webp"])
def test_a_table_may_name_animations(kind, tmp_path):
    first, *rest = map(Image.fromarray, numbered(6))
    animation = encode(first, kind, save_all=True, append_images=rest, duration=100)
    write_files(tmp_path, {f"a.{kind}": animation, "list.csv": f"video,text\na.{kind},stripes\n"})
    (batch,) = batches(CaptionedDataModule(tmp_path / "list.csv", frames=6, batch_size=1))
    assert (batch["frame_index"].tolist(), batch["fps"].item()) == ([[0, 1, 2, 3, 4, 5]], 10)
