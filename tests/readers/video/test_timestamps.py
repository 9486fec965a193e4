"""Videos whose headers, packets or tracks do not say what a player shows."""

import io
import math
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from lit_data.readers.media import measure
from lit_data.readers.video.timeline import ClipDraw
from lit_data.storage.files import Blob
from lit_data.testing.videos import encode_video
from tests.readers.video.test_clips import B_FRAMES, ENCODINGS, backends
from tests.support import encode
from tests.videos import copied, numbered, numbers_in, read_every_way, timed_video

FORMATS = {
    "mp4": {},
    "matroska": {"container": "matroska"},
    "webm": {"container": "webm", "codec": "libvpx"},
    "avi": {"container": "avi", "codec": "mpeg4"},
    "transport stream": {"container": "mpegts"},
    "flv": {"container": "flv"},
}
FAST_THEN_SLOW = np.concatenate([np.arange(40) / 40, 1 + np.arange(20) / 10])


def clip_of(data, draw, backend="pyav"):
    """Return the numbers that a clip's frames show, and its `fps`."""
    clip = read_every_way(Blob(data, "v"), draw.frame_numbers, backend)
    return numbers_in(clip.frames), draw.delivered_rate(clip.timeline)


def every_frame(data, backend):
    clip = read_every_way(Blob(data, "v"), lambda video: np.arange(video.frame_count), backend)
    return numbers_in(clip.frames)


def as_played(data):
    with av.open(io.BytesIO(data)) as file:
        file.streams.video[0].codec_context.thread_count = 1
        planes = [frame.to_ndarray()[:64, :, None] for frame in file.decode(video=0)]
    return numbers_in(np.stack(planes))


def seconds_of(data):
    measures = measure(Blob(data, "v"), "videos")
    return measures.frame_count / measures.rate


@backends
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("stated", [60, 1000])
def test_a_wrong_rate_in_the_header_is_not_believed(kind, stated, backend):
    data = timed_video(numbered(40), np.arange(40) / 10, rate=stated, **FORMATS[kind])
    assert clip_of(data, ClipDraw(4, 5, 0), backend) == ([0, 2, 4, 6], 5)
    assert clip_of(data, ClipDraw(3, 24, 0), backend) == ([0, 1, 2], pytest.approx(10, rel=0.015))
    assert seconds_of(data) == pytest.approx(4, abs=0.11)


@backends
@pytest.mark.parametrize("kind", FORMATS)
def test_at_a_variable_rate_frames_are_chosen_by_time(kind, backend):
    data = timed_video(numbered(60), FAST_THEN_SLOW, **FORMATS[kind])
    numbers, fps = clip_of(data, ClipDraw(12, 5, 0), backend)
    assert (FAST_THEN_SLOW[numbers], fps) == (pytest.approx(np.arange(12) / 5), 5)
    assert seconds_of(data) == pytest.approx(2.9, abs=0.25)


def test_a_repeated_timestamp_does_not_bring_back_the_headers_rate():
    def repeat_one(packets):
        packets[20].pts = packets[20].dts = packets[19].pts
        return packets

    whole = timed_video(numbered(40), np.arange(40) / 10, rate=1000, **FORMATS["webm"])
    data = copied([whole], "webm", repeat_one)
    assert clip_of(data, ClipDraw(4, 5, 0.7)) == ([23, 25, 27, 29], 5)
    assert seconds_of(data) == pytest.approx(4)


def test_a_span_and_every_frame_at_a_variable_rate():
    data = timed_video(numbered(60), FAST_THEN_SLOW)
    assert clip_of(data, ClipDraw(3, 5, 0, (2, 3))) == ([50, 52, 54], 5)
    assert clip_of(data, ClipDraw(3, math.inf, 0)) == ([0, 1, 2], pytest.approx(40))
    assert clip_of(data, ClipDraw(3, math.inf, 0, (2, 3))) == ([50, 51, 52], pytest.approx(10))


def test_a_frame_that_is_held_is_shown_until_the_next_one():
    data = timed_video(numbered(8), [0, 0.1, 0.2, 0.3, 1.3, 1.4, 1.5, 1.6])
    assert clip_of(data, ClipDraw(9, 5, 0)) == ([0, 2, 3, 3, 3, 3, 3, 5, 7], 5)


def test_a_jump_in_a_transport_streams_clock_is_no_pause():
    times = np.arange(20) / 10 + 3600 * (np.arange(20) >= 10)
    data = timed_video(numbered(20), times, container="mpegts")
    assert clip_of(data, ClipDraw(4, 5, 0.5)) == ([7, 9, 11, 13], 5)


@pytest.mark.parametrize("kind", ENCODINGS)
@pytest.mark.parametrize("rate", [24, Fraction(30000, 1001)], ids=str)
@pytest.mark.parametrize("count", [9, 40])
def test_a_constant_rate_is_kept_exactly(kind, rate, count):
    blob = Blob(encode_video(numbered(count), rate, **ENCODINGS[kind]), "v")
    with av.open(io.BytesIO(blob.data)) as file:
        stream = file.streams.video[0]
        stated = float(stream.average_rate or stream.guessed_rate)
    assert stated == pytest.approx(float(rate), rel=0.05)
    assert read_every_way(blob, lambda _: [0]).timeline == (count, stated, None)
    assert measure(blob, "videos") == (64, 96, count, stated)


OPEN_GROUPS = {
    "h264": {"options": {"x264-params": f"{B_FRAMES}:keyint=10:open-gop=1:repeat-headers=1"}},
    "hevc": ENCODINGS["hevc"],
    "mpeg-2": {"codec": "mpeg2video", "options": {"bf": "2", "g": "10"}},
}


@backends
@pytest.mark.parametrize("codec", OPEN_GROUPS)
@pytest.mark.parametrize("container", ["matroska", "mpegts"])
@pytest.mark.parametrize("early", [0, 3], ids=["at a key frame", "before one"])
def test_a_stream_copy_gives_the_frames_that_are_played(codec, container, early, backend):
    def cut(packets):
        second_key = [place for place, each in enumerate(packets) if each.is_keyframe][1]
        return packets[second_key - early :]

    whole = encode_video(numbered(), **OPEN_GROUPS[codec])
    data = copied([whole], container, cut)
    shown = every_frame(data, backend)
    assert shown == list(range(shown[0], 40))
    assert 9 <= shown[0] <= 12
    assert clip_of(data, ClipDraw(2, 24, 0.5), backend)[0] == shown[(len(shown) - 1) // 2 :][:2]


@backends
def test_frames_that_are_not_coded_repeat_the_one_before(backend):
    def skip_some(packets):
        for number in (11, 30):
            # A P-frame's header: one second's mark, its time in five bits, and "not coded".
            bits = f"0101{number % 24:05b}10" + "01111"
            empty = av.Packet(b"\0\0\1\xb6" + int(bits, 2).to_bytes(2))
            empty.pts = empty.dts = packets[number].dts
            empty.time_base = packets[number].time_base
            packets[number] = empty
        return packets

    whole = encode_video(numbered(), container="avi", codec="mpeg4", options={"g": "1"})
    data = copied([whole], "avi", skip_some)
    assert (
        every_frame(data, backend) == as_played(data) == [n for n in range(40) if n not in (11, 30)]
    )
    assert clip_of(data, ClipDraw(4, 24, 9.5 / 37), backend) == ([9, 10, 10, 12], 24)


@backends
@pytest.mark.parametrize("time_step", [0, 1], ids=["same time", "own time"])
def test_vp8s_hidden_references_are_no_frames(time_step, backend):
    def hide_copies(packets):
        for packet in packets:
            if packet.pts in (500, 1000):
                hidden = av.Packet(bytes([bytes(packet)[0] & ~0x10]) + bytes(packet)[1:])
                hidden.pts = hidden.dts = packet.pts - time_step
                hidden.time_base = packet.time_base
                yield hidden
            yield packet

    whole = encode_video(numbered(), container="webm", codec="libvpx", options={"g": "1"})
    data = copied([whole], "webm", hide_copies)
    assert every_frame(data, backend) == list(range(40))
    assert clip_of(data, ClipDraw(4, 12, 0.5), backend) == ([17, 19, 21, 23], 12)


@backends
def test_a_cut_in_the_middle_loses_only_the_frames_that_need_it(backend):
    def cut(packets):
        keys = [place for place, each in enumerate(packets) if each.is_keyframe]
        last = packets[keys[1] - 1]
        ending = av.Packet(bytes(last) + b"\0\0\0\2\x48\1")  # With the end of a sequence.
        ending.pts, ending.dts, ending.time_base = last.pts, last.dts, last.time_base
        return [*packets[: keys[1] - 1], ending, *packets[keys[2] :]]

    data = copied([encode_video(numbered(), **ENCODINGS["hevc"])], "matroska", cut)
    assert every_frame(data, backend) == as_played(data)


@backends
@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_the_default_track_is_read_and_never_a_thumbnail(container, backend):
    frames = list(numbered())
    still, first, second = (encode_video(part) for part in (frames[:1], frames[10:15], frames[20:]))
    for tracks, default, start in [
        ([first, second], 0, 10),
        ([first, second], 1, 20),
        ([first, second], None, 10),
        ([still, second], 0, 20),
        ([still, first], None, 10),
    ]:
        data = copied(tracks, container, default=default)
        assert every_frame(data, backend)[:2] == [start, start + 1]
        assert seconds_of(data) == pytest.approx((5 if start == 10 else 20) / 24, abs=0.01)


@backends
def test_av1_and_webm_without_a_duration_are_sound(backend):
    assert every_frame(encode_video(numbered(8), codec="libsvtav1"), backend) == list(range(8))
    data = encode_video(numbered(8), container="webm", codec="libvpx")
    at = data.index(b"\x44\x89\x88")  # The duration, which makes way for as many void bytes.
    assert every_frame(data[:at] + b"\xec\x89\0" + data[at + 3 :], backend) == list(range(8))


@backends
@pytest.mark.parametrize("kind", ["WEBP", "GIF", "PNG"])
def test_an_animation_is_a_video_with_its_own_delays(kind, backend):
    first, *rest = map(Image.fromarray, numbered(12))
    delays = [100] * 5 + [300] + [100] * 6
    data = encode(first, kind, save_all=True, append_images=rest, duration=delays, lossless=True)
    assert clip_of(data, ClipDraw(7, 5, 0), backend) == ([0, 2, 4, 5, 6, 8, 10], 5)
    assert seconds_of(data) == pytest.approx(1.4)
