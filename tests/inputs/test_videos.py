"""Videos that a player stretches, turns, blends or tone-maps."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from lit_data import CaptionedDataModule, LoaderOptions
from lit_data.storage.files import Blob, Decoding
from lit_data.testing.videos import encode_video
from tests.inputs.families import TAR_CAPTIONS, VIDEO_BACKENDS, Item, batches, write_files
from tests.readers.video.test_clips import backends
from tests.support import encode
from tests.videos import numbered, read_every_way, timed_video

SQUEEZED = np.pad(np.full((32, 16, 3), 255, np.uint8), [(16, 16), (24, 24), (0, 0)])
TIMES = np.arange(3) / 24


def anamorphic(ratio=Fraction(2), **options):
    """A square that is stored half as wide as it is shown."""
    return timed_video([SQUEEZED] * 24, np.arange(24) / 24, sample_aspect_ratio=ratio, **options)


def first_frame(data, backend="pyav", **choices):
    blob = Blob(data, "v", decoding=Decoding(**choices))
    return read_every_way(blob, lambda _: [0], backend).frames[0]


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
    (batch,) = batches(family.write(tmp_path, [Item(video, suffix="mp4", size=stored)]))
    assert batch["bucket"] == bucket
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


PQ, HLG, BT709, BT2020, P3 = 16, 18, 1, 9, 12  # FFmpeg's numbers.
SRGB_TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
LUMA = np.array([0.2627, 0.678, 0.0593])


def signal_of(nits, transfer):
    """BT.2100's encoding of a display's light."""
    if transfer == PQ:
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = nits / 1000 * max(LUMA @ nits / 1000, 1e-9) ** (-0.2 / 1.2)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


def flat_video(signal, transfer, primaries=BT2020, codec="libx264"):
    """One colour in 10 bits, with BT.2020's matrix."""
    luma = LUMA @ signal
    levels = (
        64 + 876 * luma,
        512 + 896 * (signal[2] - luma) / 1.8814,
        512 + 896 * (signal[0] - luma) / 1.4746,
    )
    with av.open(file := io.BytesIO(), "w", "mp4") as output:
        stream = output.add_stream(codec, 24, width=64, height=64, pix_fmt="yuv420p10le")
        tags = {"color_trc": transfer, "color_primaries": primaries, "colorspace": BT2020}
        for name, value in (tags | {"thread_count": 1, "options": {"qp": "0"}}).items():
            setattr(stream.codec_context, name, value)
        for _ in range(3):
            frame = av.VideoFrame(64, 64, "yuv420p10le")
            for plane, level in zip(frame.planes, levels, strict=True):
                plane.update(np.full(plane.buffer_size // 2, round(level), np.uint16))
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def shown_color(family, folder, video):
    first_frame(video)
    (batch,) = batches(family.write(folder, [Item(video, suffix="mp4", size=(64, 64))]))
    return batch["image"][0, 0, :, 8, 8].numpy().astype(int)


@pytest.mark.parametrize("family", VIDEO_BACKENDS, ids=repr)
@pytest.mark.parametrize("transfer", [PQ, HLG], ids=["PQ", "HLG"])
def test_hdr_shows_the_colours_that_it_was_made_of(family, transfer, fresh):
    for color in ([0, 0, 0], [40, 40, 40], [118, 118, 118], [200, 60, 40], [60, 120, 210]):
        values = np.array(color) / 255
        light = np.where(values < 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
        video = flat_video(signal_of(203 * np.dot(SRGB_TO_BT2020, light), transfer), transfer)
        assert shown_color(family, fresh(), video) == pytest.approx(color, abs=3)


@pytest.mark.parametrize("transfer", [PQ, HLG], ids=["PQ", "HLG"])
def test_highlights_above_reference_white_are_rolled_off(transfer, fresh):
    videos = (
        flat_video(signal_of(np.full(3, nits), transfer), transfer) for nits in (203, 400, 990)
    )
    greys = [shown_color(VIDEO_BACKENDS[0], fresh(), video) for video in videos]
    assert np.array(greys) == pytest.approx(np.array([[240] * 3, [250] * 3, [253] * 3]), abs=1)


def test_a_wide_gamut_video_is_converted_as_a_colour_profile_is(tmp_path):
    video = flat_video(np.array([200, 80, 60]) / 255, BT709, P3)
    write_files(tmp_path, {"a.mp4": video, "a.txt": "red"})

    def color(**options):
        loader = LoaderOptions(uint8=True, **options)
        data = CaptionedDataModule(tmp_path, frames=2, batch_size=1, loader=loader)
        return batches(data)[0]["image"][0, 0, :, 8, 8].tolist()

    assert color(srgb=False) == pytest.approx([200, 80, 60], abs=3)
    assert color() == pytest.approx([216, 70, 51], abs=3)


@pytest.mark.parametrize("kind", ["gif", "webp"])
def test_a_table_may_name_animations(kind, tmp_path):
    first, *rest = map(Image.fromarray, numbered(6))
    animation = encode(first, kind, save_all=True, append_images=rest, duration=100)
    write_files(tmp_path, {f"a.{kind}": animation, "list.csv": f"video,text\na.{kind},stripes\n"})
    (batch,) = batches(CaptionedDataModule(tmp_path / "list.csv", frames=6, batch_size=1))
    assert (batch["frame_index"].tolist(), batch["fps"].item()) == ([[0, 1, 2, 3, 4, 5]], 10)
