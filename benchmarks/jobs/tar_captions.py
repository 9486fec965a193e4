"""Tar captions at 256: bucketed photos, and 16 frames at 8 a second from 720p H.264."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from benchmarks.baselines.tar_captions import PlainClips, PlainImages
from benchmarks.job import Job, Ours, decode_jpeg, repeated
from lit_data.arrays import Array
from lit_data.captioned.buckets import STANDARD_ASPECTS, nearest_aspects
from lit_data.readers.video.clips import ClipReader, VideoBackend
from lit_data.readers.video.timeline import ClipOptions
from lit_data.storage.files import Blob
from lit_data.testing.videos import encode_video
from lit_data.writers import write_tar, write_tsv

CLIP = "16:8"
VIDEOS, VIDEO_FRAMES, VIDEO_RATE, VIDEO_SIZE = 4, 96, 24, (1280, 720)


def images(photos: list[Path], folder: Path, count: int = 1600) -> Job:
    """Photos in their nearest buckets."""
    photos = repeated(photos, count)
    content = {photo: photo.read_bytes() for photo in set(photos)}
    table = _write_shard(folder, "jpg", [(content[photo], _bucket_of(photo)) for photo in photos])
    baseline = PlainImages(table, folder)
    return Job(
        ours=Ours("TarCaptionDataModule", {"manifest": table}),
        baseline=baseline,
        batches=baseline.batches,
        decode=lambda number: decode_jpeg(photos[number % len(photos)]),
    )


def clips(photos: list[Path], folder: Path, backend: VideoBackend = "auto") -> Job:
    """Four-second videos that pan and zoom over the photos."""
    options = {"preset": "veryfast"}
    videos = [encode_video(_pan(photo), VIDEO_RATE, options=options) for photo in photos[:VIDEOS]]
    table = _write_shard(folder, "mp4", [(video, "16:9") for video in islice(cycle(videos), 200)])
    rng = np.random.default_rng(0)

    def decode(number: int) -> None:
        choose = ClipOptions.parse(CLIP).draw(rng).frame_numbers
        video = videos[number % len(videos)]
        ClipReader(backend).read(
            Blob(video, "video"), choose, fit=lambda frame: frame[:1, :1].copy()
        )

    ours = Ours("TarCaptionDataModule", {"manifest": table, "clip": CLIP, "video_backend": backend})
    return Job(ours, PlainClips(table, folder), decode)


def _write_shard(folder: Path, suffix: str, files: list[tuple[bytes, str]]) -> Path:
    """Write some files, each with its bucket, as a tar and its TSV."""
    named = {f"{number:05}.{suffix}": file for number, file in enumerate(files)}
    write_tar(folder / "shard.tar", {name: content for name, (content, _) in named.items()}.items())
    rows = [
        {"tar": "shard.tar", "file": name, "image_bucket": bucket, "caption": "A photo."}
        for name, (_, bucket) in named.items()
    ]
    return write_tsv(folder / "shard.tsv", rows)


def _bucket_of(photo: Path) -> str:
    with Image.open(photo) as image:
        width, height = image.size
    return STANDARD_ASPECTS[nearest_aspects(np.array([width]), np.array([height]))[0]].name


def _pan(photo: Path) -> Iterator[Array]:
    with Image.open(photo) as image:
        backdrop = np.asarray(ImageOps.fit(image.convert("RGB"), VIDEO_SIZE))
    for zoom in np.linspace(1.1, 1.3, VIDEO_FRAMES):
        left, top = (1 - zoom) * np.array(VIDEO_SIZE) * (0.9, 0.5)
        yield cv2.warpAffine(backdrop, np.array([[zoom, 0, left], [0, zoom, top]]), VIDEO_SIZE)


JOBS = {
    "tar-image": images,
    "tar-video": clips,
    "tar-video-decord": partial(clips, backend="decord"),
}
