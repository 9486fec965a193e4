import gc
import io
import struct
import time
from importlib.util import find_spec

import av
import numpy as np
import pytest

from lit_data.errors import BadSampleError, LitDataError
from lit_data.readers.video import clips
from lit_data.readers.video.clips import installed_backend
from lit_data.readers.video.timeout import call_within
from lit_data.storage.files import Blob
from lit_data.testing.videos import encode_video
from tests.support import noise
from tests.videos import numbered, numbers_in, read_every_way, sound_only, timed_video

NEEDS_DECORD = pytest.mark.skipif(not find_spec("decord"), reason="decord is not installed")
backends = pytest.mark.parametrize("backend", ["pyav", pytest.param("decord", marks=NEEDS_DECORD)])

FRAMES = 40
B_FRAMES = "bframes=3:b-adapt=0:scenecut=0"
ENCODINGS = {
    "one key frame": {"options": {"x264-params": B_FRAMES}},
    "closed groups": {"options": {"x264-params": f"{B_FRAMES}:keyint=10"}},
    "open groups": {"options": {"x264-params": f"{B_FRAMES}:keyint=10:open-gop=1"}},
    "matroska": {"container": "matroska", "options": {"x264-params": f"{B_FRAMES}:keyint=10"}},
    "vp9": {"container": "webm", "codec": "libvpx-vp9", "options": {"g": "10"}},
    "hevc": {"codec": "libx265", "options": {"x265-params": "keyint=10:pools=none:log-level=0"}},
    "mpeg-4": {"codec": "mpeg4", "options": {"bf": "2"}},
    "avi": {"container": "avi", "options": {"x264-params": f"{B_FRAMES}:keyint=10"}},
    "transport stream": {
        "container": "mpegts",
        "options": {"x264-params": f"{B_FRAMES}:keyint=10"},
    },
}


def read(data, backend, numbers=(0,), **limits):
    return read_every_way(Blob(data, "a.tar:v.mp4", **limits), lambda _: numbers, backend)


def remuxed(data, first_shown=0, **options):
    """Copy a video's packets, as `ffmpeg -ss ... -c copy` does."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", "mp4", options) as target:
        stream = source.streams.video[0]
        copy = target.add_stream_from_template(stream)
        for packet in (packet for packet in source.demux(stream) if packet.size):
            packet.pts -= first_shown * packet.duration
            packet.dts -= first_shown * packet.duration
            packet.stream = copy
            target.mux(packet)
    return file.getvalue()


def noisy(**options):
    return encode_video((noise(64, 96, seed) for seed in range(12)), **options)


def with_a_hole():
    data = noisy()
    middle = len(data) // 2
    return data[:middle] + bytes(9000) + data[middle + 9000 :]


@pytest.fixture(scope="module")
def video():
    return encode_video(numbered(), **ENCODINGS["closed groups"])


@backends
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_frames_asked_for_are_delivered(backend, encoding):
    data, rng = encode_video(numbered(), **ENCODINGS[encoding]), np.random.default_rng(0)
    choices = [range(FRAMES), [39], [0, 0, 39], [9, 10], [8, 19, 28], [5, 3]]
    choices += [np.sort(rng.integers(0, FRAMES, 5)) for _ in range(6)]
    for numbers in choices:
        clip = read(data, backend, numbers)
        assert numbers_in(clip.frames) == clip.numbers.tolist() == list(numbers)
        assert clip.timeline == pytest.approx((FRAMES, 24, None))
        assert clip.source_size == (64, 96)


def test_pyav_reads_av1():
    data = encode_video(numbered(), codec="libsvtav1", options={"preset": "12"})
    assert numbers_in(read(data, "pyav", range(1, FRAMES, 3)).frames) == list(range(1, FRAMES, 3))


@backends
def test_frames_that_a_cut_hides_are_not_counted(video, backend):
    clip = read(remuxed(video, first_shown=5), backend, [0, 1, 34])
    assert (clip.timeline.frame_count, numbers_in(clip.frames)) == (35, [5, 6, 39])


@backends
@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_rotation_metadata_is_applied(backend, rotation):
    image = np.zeros((32, 64, 3), np.uint8)
    image[:16, :16] = 255
    (frame,) = read(encode_video([image] * 2, rotation=rotation), backend).frames
    assert np.array_equal(frame > 127, np.rot90(image, rotation // 90) > 127)


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((1, 0, 0, 0, -1), np.flipud),
        ((-1, 0, 0, 0, 1), np.fliplr),
        ((0, 1, 0, 1, 0), np.transpose),
        ((0,) * 5, np.asarray),
    ],
    ids=["flipped", "mirrored", "turned and mirrored", "zeros"],
)
@backends
def test_the_whole_display_matrix_is_applied(matrix, shown, backend):
    image = np.zeros((32, 64, 3), np.uint8)
    image[:16, :16] = 255
    data = bytearray(encode_video([image]))
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, *(value << 16 for value in matrix))
    (frame,) = read(bytes(data), backend).frames
    assert np.array_equal(frame[..., 0] > 127, shown(image[..., 0]) > 127)


@backends
def test_a_single_frame_can_be_repeated(backend):
    clip = read(encode_video(numbered(1)), backend, [0, 0, 0])
    assert (clip.timeline.frame_count, numbers_in(clip.frames)) == (1, [0, 0, 0])


@backends
def test_bad_files_are_bad_samples(backend):
    streamable = remuxed(noisy(), movflags="frag_keyframe")
    for data, reason in [
        (b"", "not a video"),
        (b"<html>\n<title>403 Forbidden</title>", "not a video"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n", "not a video"),
        (noise(20, 20).tobytes(), "damaged video"),
        (noisy()[:20000], "damaged video"),
        (with_a_hole(), "damaged video"),
        (streamable[: len(streamable) // 2], "damaged video"),
        (noisy(container="matroska")[:200], "damaged video"),
        (sound_only(), "no video stream"),
    ]:
        with pytest.raises(BadSampleError, match=r"a\.tar:v\.mp4") as raised:
            read(data, backend, range(12))
        assert raised.value.reason == reason


@backends
def test_limits(video, backend):
    with pytest.raises(BadSampleError, match="96 x 64 is over `max_pixels`"):
        read(video, backend, max_pixels=6000)
    with pytest.raises(BadSampleError, match="it has 40 frames, but frame 40 is needed"):
        read(video, backend, [0, 40])


@NEEDS_DECORD
def test_no_decord_reader_outlives_a_read_or_its_error(video):
    import decord

    read(video, "decord")
    with pytest.raises(BadSampleError) as kept:
        read(with_a_hole(), "decord", range(12))
    assert kept.value.reason == "damaged video"
    assert not [thing for thing in gc.get_objects() if type(thing) is decord.VideoReader]


@NEEDS_DECORD
def test_decords_torch_bridge_makes_no_difference(video):
    import decord

    with decord.bridge.use_torch():
        assert numbers_in(read(video, "decord", [3, 7]).frames) == [3, 7]


def test_auto_takes_pyav_and_decord_must_be_installed(monkeypatch):
    monkeypatch.setattr(clips, "find_spec", lambda name: None)
    assert installed_backend("auto") == "pyav"
    with pytest.raises(LitDataError, match="pip install decord"):
        installed_backend("decord")


@pytest.mark.parametrize("seconds", [0, 60])
def test_a_bounded_call_passes_on_results_and_errors(seconds):
    assert call_within(seconds, lambda: 7) == 7
    with pytest.raises(TimeoutError, match="its own"):
        call_within(seconds, lambda: (_ for _ in ()).throw(TimeoutError("its own")))


def test_a_bounded_call_is_given_up():
    with pytest.raises(TimeoutError):
        call_within(0.01, lambda: time.sleep(0.5))


@NEEDS_DECORD
@pytest.mark.parametrize(
    "colors",
    [{}, {"colorspace": 1}, {"color_range": 2}, {"colorspace": 9, "form": "yuv420p10le"}],
    ids=["untagged", "BT.709", "full range", "BT.2020"],
)
def test_decord_decodes_a_plain_video_to_the_same_pixels(colors, monkeypatch):
    image = np.kron(noise(4, 6), np.ones((16, 16, 1), np.uint8))
    data = timed_video([image] * 3, [0, 0.1, 0.2], **colors)
    expected = read(data, "pyav", [1]).frames
    monkeypatch.delattr("lit_data.readers.video.with_pyav.PyAvVideo._frames_by_seeking")
    difference = abs(read(data, "decord", [1]).frames - expected.astype(int))
    assert difference[:, 8::16, 8::16].max() <= 3


def test_metadata_need_not_be_utf8():
    data = encode_video(numbered(2), container="matroska").replace(b"Lavf", b"\xe9t\xe9 ")
    assert numbers_in(read(data, "pyav", [0, 1]).frames) == [0, 1]


@backends
@pytest.mark.parametrize("width", [16, 40, 48])
def test_narrow_frames_have_three_channels(backend, width):
    video = Blob(encode_video(np.full((2, 32, width, 3), 200, np.uint8)), "narrow.mp4")
    frames = clips.ClipReader(backend).read(video, lambda _: np.arange(2)).frames
    assert frames.shape == (2, 32, width, 3)
    assert abs(frames.astype(int) - 200).max() <= 2
