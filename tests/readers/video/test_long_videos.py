"""A clip from a long video costs only its own packets."""

import io
import os
import struct
import threading
import time
from functools import cache

import av
import numpy as np
import pytest

from lit_data import CaptionedDataModule, LoaderOptions
from lit_data.errors import BadSampleError, UnreachableError
from lit_data.readers.media import measure
from lit_data.readers.video import file as video_file
from lit_data.readers.video.clips import ClipReader
from lit_data.readers.video.timeout import call_within, untimed
from lit_data.storage.files import Blob, Storage, Unread
from lit_data.storage.samples import open_sample
from lit_data.testing.videos import encode_video
from lit_data.writers import write_tar
from tests.inputs.families import write_files
from tests.readers.video.test_clips import B_FRAMES, backends
from tests.servers import http_server  # noqa: F401
from tests.support import noise
from tests.videos import numbered, numbers_in, read_every_way, unread

LOOP, GROUP, FRAMES = 60, 20, 1800
CLIP = np.arange(1205, 1237, 2)


@cache
def long_video(container="mp4", first=0, **options):
    """A few megabytes of frames that spell `first` + their number modulo `LOOP`, beside noise."""
    frames = list(numbered(first + LOOP))[first:]
    loop = encode_video(
        (np.vstack([frame, noise(32, 96, seed)]) for seed, frame in enumerate(frames)),
        options={"x264-params": f"{B_FRAMES}:keyint={GROUP}:qp=12"},
    )
    with av.open(file := io.BytesIO(), "w", container, options) as output:
        track = output.add_stream_from_template(av.open(io.BytesIO(loop)).streams.video[0])
        for start in range(0, FRAMES, LOOP):
            with av.open(io.BytesIO(loop)) as source:
                for packet in (packet for packet in source.demux() if packet.size):
                    packet.pts += start * packet.duration
                    packet.dts += start * packet.duration
                    packet.stream = track
                    output.mux(packet)
    return file.getvalue()


def group_bytes(data):
    return len(data) * GROUP // FRAMES


@pytest.fixture
def reader(tmp_path):
    return ClipReader("pyav", 60, Storage(cache_dir=tmp_path / "cache"))


def reads_of_clip(reader, data):
    reads = []
    clip = reader.read(Blob(unread(data, reads), "v"), lambda _: CLIP)
    assert numbers_in(clip.frames) == list(CLIP % LOOP)
    assert clip.timeline == (FRAMES, pytest.approx(24), None)
    return reads


def tables(reader):
    return list(reader.storage.cache_dir.glob("indexes/video-*.index"))


@pytest.mark.parametrize(
    ("container", "options"),
    [("mp4", {}), ("mp4", {"movflags": "frag_keyframe"}), ("matroska", {}), ("flv", {})],
    ids=["mp4", "fragments", "matroska", "flv"],
)
def test_a_later_clip_takes_one_read_within_its_groups(container, options, reader):
    data = long_video(container, **options)
    reads_of_clip(reader, data)
    (read,) = reads_of_clip(reader, data)
    assert len(read) <= 2 * group_bytes(data)


def test_a_transport_stream_is_sought(reader):
    data = long_video("mpegts")
    reads_of_clip(reader, data)
    assert sum(map(len, reads_of_clip(reader, data))) < len(data) / 8


def test_the_first_clip_of_an_mp4_leaves_most_of_it_unread(reader):
    assert sum(map(len, reads_of_clip(reader, long_video()))) < len(long_video()) / 4


def test_listing_takes_reads_of_bounded_size(reader, monkeypatch):
    monkeypatch.setattr(video_file, "LARGEST_READ", 2**18)
    assert max(map(len, reads_of_clip(reader, long_video("matroska")))) == 2**18


def test_short_videos_leave_nothing_in_the_cache(reader):
    reader.read(Blob(unread(encode_video(numbered())), "v"), lambda _: [0])
    assert not reader.storage.cache_dir.exists()


def test_a_table_is_checked_once(reader, monkeypatch):
    for _ in range(2):
        reads_of_clip(reader, long_video())
    monkeypatch.delattr("lit_data.storage.packed._checksum_of_rest")
    reads_of_clip(reader, long_video())


@pytest.mark.parametrize(
    "damage", [lambda data: data[:999], lambda data: data[:-9000] + bytes(9000)]
)
def test_a_damaged_table_is_made_again(damage, reader):
    for _ in range(2):
        reads_of_clip(reader, long_video())
    (table,) = tables(reader)
    table.write_bytes(damage(sound := table.read_bytes()))
    reads_of_clip(reader, long_video())
    assert table.read_bytes() == sound


@backends
def test_a_video_that_is_replaced_in_place_gets_a_new_table(backend, reader, tmp_path):
    path, reader = tmp_path / "v.mp4", ClipReader(backend, 60, reader.storage)
    size = max(len(long_video(first=first)) for first in (0, 3)) + 8
    blobs = []
    for first in (0, 3):
        data = long_video(first=first)
        path.write_bytes(data + struct.pack(">I4s", size - len(data), b"free"))
        os.truncate(path, size)
        os.utime(path, (1, 1))
        blobs.append(open_sample(reader.storage, str(path)))
        for _ in range(2):
            clip = reader.read(blobs[-1], lambda _: [70, 71])
            assert numbers_in(clip.frames) == [10 + first, 11 + first]
    assert len(tables(reader)) == 1
    with pytest.raises(BadSampleError, match="file changed while it was read"):
        reader.read(blobs[0], lambda _: [70])


@pytest.mark.parametrize("shift", [1, 5])
def test_an_index_that_names_the_wrong_key_frames_is_not_believed(shift):
    data = bytearray(encode_video(numbered(), options={"x264-params": f"{B_FRAMES}:keyint=20"}))
    struct.pack_into(">I", data, data.rindex(b"stss") + 16, 21 + shift)
    clip = read_every_way(Blob(bytes(data), "v"), lambda _: [30, 39])
    assert numbers_in(clip.frames) == [30, 39]


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
@pytest.mark.parametrize("is_cached", [False, True], ids=["new", "cached"])
def test_a_failure_to_read_is_never_taken_for_damage(container, is_cached, reader, capfd):
    data, failing = long_video(container), reader if is_cached else ClipReader("pyav", 60)
    reads_of_clip(failing, data)
    for allowed in range(len(reads_of_clip(failing, data))):
        left = iter(range(allowed))

        def read(start, stop, left=left):
            if next(left, None) is None:
                raise UnreachableError("the server is down")
            return data[start:stop]

        with pytest.raises(UnreachableError):
            failing.read(Blob(Unread(len(data), "1", read), "v"), lambda _: CLIP)
    reads_of_clip(failing, data)
    assert not capfd.readouterr().err


def test_measuring_an_mp4_leaves_most_of_it_unread():
    data, reads = long_video(), []
    assert measure(Blob(unread(data, reads), "v"), "videos") == (96, 96, FRAMES, 24)
    assert sum(map(len, reads)) < len(data) / 4


def test_reading_happens_on_the_calling_thread_with_the_clock_stopped(monkeypatch):
    waited, clock = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(waited))

    def read():
        waited.append(1000)
        return threading.current_thread()

    threads = call_within(60, lambda: {untimed(read) for _ in range(3)})
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("locks", [False, True], ids=["small", "large"])
@pytest.mark.parametrize("source", ["list.csv", "shard.tar"])
def test_clips_are_fetched_by_ranges(source, locks, http_server, tmp_path, monkeypatch):  # noqa: F811
    if locks:
        monkeypatch.setattr(video_file, "_SMALLEST_CACHED_FILE", 0)
    data, names = long_video(), ["a.mp4", "b.mp4"]
    videos, captions = dict.fromkeys(names, data), {"a.txt": b"a", "b.txt": b"b"}
    files = {"list.csv": "video,text\na.mp4,a\nb.mp4,b\n"}
    write_files(tmp_path / "data", videos | files)
    write_tar(tmp_path / "data/shard.tar", (videos | captions).items())
    url = f"{http_server.serve(tmp_path / 'data')}/{source}"

    def module(cache):
        loader = LoaderOptions(
            cache_dir=tmp_path / cache, index_dir=tmp_path / "shared", fetch="ranges", uint8=True
        )
        return CaptionedDataModule(url, frames=16, image_size=96, batch_size=2, loader=loader)

    def bytes_of_a_clip(loader):
        http_server.reset()
        (batch,) = loader
        for clip, numbers in zip(batch["image"], batch["frame_index"], strict=True):
            shown = numbers_in(clip.permute(0, 2, 3, 1).numpy())
            assert shown == (numbers % LOOP).tolist()
        assert not http_server.downloads
        return http_server.sent.total() / len(names)

    module("first node").train_dataloader()
    loader = module("second node").train_dataloader()
    assert bytes_of_a_clip(loader) < len(data) / 4
    assert 0 < bytes_of_a_clip(loader) <= 2 * group_bytes(data)
