"""The PyAV back end. It reads and decodes only the packets that the wanted frames depend on."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, dropwhile, islice
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter
from typing_extensions import override

from lit_data.arrays import Array, Size
from lit_data.errors import BadSampleError
from lit_data.readers.video.base import Video
from lit_data.readers.video.display import Display
from lit_data.readers.video.file import Effort
from lit_data.readers.video.packets import (
    HIDDEN_TIME,
    NO_TIME,
    Track,
    key_before,
    known_time,
    list_packets,
    open_stream,
    packets_of,
    read_packets,
)
from lit_data.readers.video.timeline import Timeline
from lit_data.storage.packed import PackedIndex

# Joining such files makes their clock jump. Players go straight on after so many seconds.
_FORMATS_WITH_JUMPS, _JUMP = ("mpegts", "mpeg"), 10
_LEAST_DISTINCT_TIMES = 0.75


class PyAvVideo(Video):
    """A video that PyAV decodes, on the calling thread alone.

    Its table is that of `list_packets` with the timeline added. If each frame has a time of its
    own, the table's `places` says which packet gives which frame; otherwise that is empty.
    """

    _decoder: Any = None

    def open(self) -> None:
        """Get the table of packets, which tells each frame's number and time without decoding."""
        self._load("index")

    def measure(self) -> Size:
        """Decode the first frame, and take the times from the file's index if it has one."""
        with self._as_bad_sample(), open_stream(self.file) as stream:
            self._start_decoder(track := Track.of(stream, self.blob))
            packets, times = packets_of(stream), []

            def noted(packet: Any) -> Any:
                times.append(track.time_of(packet))
                return packet

            rest = map(noted, dropwhile(lambda packet: not packet.is_keyframe, packets))
            size = self._display_of(self._first_frame(rest)).size
            if stream.frames and len(stream.index_entries) > 1:
                times = [entry.timestamp for entry in stream.index_entries if entry.size]
            else:
                times += map(track.time_of, packets)
            self.timeline = timeline = _timeline_of(np.array(times, np.int64), track)
            if timeline.times is None and stream.duration:  # Trimming may hide indexed frames.
                seconds = float(stream.duration * stream.time_base)
                count = min(timeline.frame_count, round(seconds * timeline.rate + 0.25))
                self.timeline = timeline._replace(frame_count=count)
        return size

    def look_closer(self) -> bool:
        """Stop trusting the file's index, or else decode every packet to see which give a frame."""
        if self._table.meta["from_index"]:
            self._load("packets")
            return True
        count = self.timeline.frame_count
        self._load("frames")
        return self.timeline.frame_count != count

    @override
    def frames(self, numbers: Sequence[int]) -> Iterator[Array]:
        reformatter = VideoReformatter()
        find = self._frames_by_seeking if len(self._table["places"]) else self._frames_by_counting
        try:
            with self._as_bad_sample():
                for frame in find(numbers):
                    self.is_exact &= _has_plain_bytes(frame.format)
                    yield self._display_of(frame).pixels(frame, reformatter, self.blob)
        except BadSampleError as error:
            # An index that names the wrong key frames makes a sound video look damaged.
            if not (self._table.meta["from_index"] and error.reason == "damaged video"):
                raise

    @override
    def close(self) -> None:
        self._decoder = None

    # Which frames there are

    def _load(self, effort: Effort) -> None:
        self._table = table = self.file.table(effort, lambda: self._make_table(effort))
        times = table["times"] if len(table["times"]) else None
        self.timeline = Timeline(table.meta["frame_count"], table.meta["rate"], times)
        with self._as_bad_sample():
            self._start_decoder(Track(*table.meta["track"]))
        self.is_exact = bool(self._decoder.codec.lossless and not self._decoder.codec.lossy)

    def _make_table(self, effort: Effort) -> PackedIndex:
        with self._as_bad_sample():
            listed = list_packets(self.file, trust_index=effort == "index")
            self._table, self._track = table, track = listed.table, listed.table.meta["track"]
            # A video that was cut without re-encoding starts with packets that are never shown.
            start, shown = self._start, ~table["hidden"]
            shown[:start] = False
            if self._starts_in_an_open_group(shown):
                self._start_decoder(track)
                shown &= table["pts"] >= self._first_frame(self._all_packets()).pts
            times = listed.times[shown]
            if effort == "frames" or listed.may_have_empty_packets:
                self._start_decoder(track)
                decoded = [known_time(frame.pts) for frame in self._decode_all(self._all_packets())]
                times = times if len(decoded) == len(times) else np.array(decoded, np.int64)
        count, rate, seconds = _timeline_of(times, track)
        can_seek = track.is_timed or listed.is_intra_only
        places = start + _places_of(times if can_seek else times[:0], table["pts"][start:])
        arrays = {name: table[name] for name in ("offsets", "sizes", "pts", "hidden", "keys")}
        arrays |= {"places": places, "times": np.empty(0) if seconds is None else seconds}
        return PackedIndex(arrays, table.meta | {"frame_count": count, "rate": rate})

    @property
    def _start(self) -> int:
        """The place of the first key frame. A recorded broadcast has other packets before it."""
        return int(self._table["keys"][0]) if len(self._table["keys"]) else 0

    def _starts_in_an_open_group(self, shown: Array) -> bool:
        """Tell whether frames come before the first key frame, and so may need what was cut."""
        if not (self._track.is_timed and shown.any()):
            return False
        return bool(NO_TIME < self._table["pts"][shown].min() < self._table["pts"][self._start])

    # Decoding

    def _start_decoder(self, track: Track) -> None:
        self._track, self._decoder = track, track.open_decoder(self.blob)

    def _all_packets(self) -> Iterator[Any]:
        return read_packets(self.file, self._table, range(self._start, len(self._table["sizes"])))

    def _first_frame(self, packets: Iterable[Any]) -> Any:
        frame = next(self._decode_all(packets), None)
        if frame is None:
            raise self.damaged("no frame could be decoded")
        self._decoder.flush_buffers()
        return frame

    def _display_of(self, frame: av.VideoFrame) -> Display:
        pixel_aspect = self._track.pixel_aspect or self._decoder.sample_aspect_ratio
        self.stored_size = frame.height, frame.width
        return Display.of(frame, float(pixel_aspect or 1), self.blob)

    def _frames_by_seeking(self, numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
        pts, places = self._table["pts"], self._table["places"][numbers].tolist()
        wanted, stretches = set(pts[places].tolist()), self._stretches(places)
        packets = read_packets(self.file, self._table, list(chain.from_iterable(stretches)))
        keys = self._table["keys"]
        for stretch in stretches:
            passed = set(
                pts[keys[slice(*keys.searchsorted([stretch.start, stretch.stop]))]].tolist()
            )
            unchecked_key = int(pts[stretch.start]) if self._table.meta["from_index"] else NO_TIME
            for packet in chain(islice(packets, len(stretch)), [None]):
                # The decoder drops an unwanted frame unless another one is predicted from it.
                is_wanted = packet is None or packet.pts in wanted
                self._decoder.skip_frame = "DEFAULT" if is_wanted else "NONREF"
                for frame in self._decode(packet):
                    if frame.pts == unchecked_key and not frame.key_frame:
                        return
                    if frame.pts in passed and frame.pict_type != PictureType.I:
                        self.has_true_keys = False
                    if frame.pts in wanted:
                        yield frame
            self._decoder.flush_buffers()

    def _frames_by_counting(self, numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
        wanted = set(numbers)
        counted = zip(range(numbers[-1] + 1), self._decode_all(self._all_packets()), strict=False)
        return (frame for number, frame in counted if number in wanted)

    def _stretches(self, places: list[int]) -> list[range]:
        """Return the runs of packets that lead from a key frame up to some packets."""
        stretches: list[range] = []
        for place in sorted(places):
            start = self._key_frame_for(place)
            while stretches and start <= stretches[-1].stop:
                start = min(start, stretches.pop().start)
            stretches.append(range(start, place + 1))
        return stretches

    def _key_frame_for(self, place: int) -> int:
        pts, key = self._table["pts"], key_before(self._table, place)
        # A frame that is shown before the key frame that it follows also needs the one before.
        while key > self._start and pts[key] > pts[place]:
            key = key_before(self._table, key - 1)
        return max(key, self._start)

    def _decode_all(self, packets: Iterable[Any]) -> Iterator[av.VideoFrame]:
        return chain.from_iterable(map(self._decode, chain(packets, [None])))

    def _decode(self, packet: Any) -> list[av.VideoFrame]:
        if packet is not None:
            self._track.add_rotation(packet)
        frames = [frame for frame in self._decoder.decode(packet) if frame.pts != HIDDEN_TIME]
        if any(frame.is_corrupt for frame in frames):
            raise self.damaged("a frame is corrupt")
        return frames

    @contextmanager
    def _as_bad_sample(self) -> Iterator[None]:
        with self.file.raising_failures():
            try:
                yield
            except (av.FFmpegError, ValueError) as error:  # ValueError: a seek to before the start.
                raise self.damaged(getattr(error, "strerror", None) or str(error)) from None


def _timeline_of(times: Array, track: Track) -> Timeline:
    times = np.sort(times)
    distinct = np.count_nonzero(times[1:] != times[:-1]) + 1
    # Browsers give a frame the time of the one before now and then; joined files repeat all.
    if NO_TIME in times[:1] or distinct < _LEAST_DISTINCT_TIMES * len(times):
        return Timeline(len(times), track.rates[0] if track.rates else 0.0)
    seconds = times.astype(np.float64) * track.time_base
    gaps = np.diff(seconds)
    if track.format in _FORMATS_WITH_JUMPS and (gaps > _JUMP).any():
        seconds = np.cumsum([0, *np.where(gaps > _JUMP, np.median(gaps), gaps)])
    return Timeline.of(seconds, track.rates)


def _places_of(times: Array, pts: Array) -> Array:
    """Return each time's last place in `pts`, in order of time, or none unless all have one."""
    times, order = np.sort(times), np.argsort(pts, kind="stable")
    places = order[pts[order].searchsorted(times, "right") - 1].astype(np.int32)
    is_own = NO_TIME not in times[:1] and (times[1:] != times[:-1]).all()
    return places if is_own and np.array_equal(pts[places], times) else places[:0]


def _has_plain_bytes(form: Any) -> bool:
    """Tell whether a pixel format becomes 8-bit RGB without any arithmetic."""
    return (form.is_rgb or form.name == "gray") and all(each.bits == 8 for each in form.components)
