"""A small synthetic data set in the formats of `TarCaptionDataModule`."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lit_data.captioned.buckets import Aspect
from lit_data.plans.seeding import keyed_generator
from lit_data.testing.scenes import Scene, draw_scene
from lit_data.testing.videos import encode_video
from lit_data.writers import encode_image, write_tar, write_tsv

BUCKET = "drawings"
"""The storage bucket that the manifests name."""

_VIDEO_RATE = 24
_jpeg = partial(encode_image, kind="JPEG", quality=90)

_Cells = dict[str, Any]
_Members = dict[str, bytes]


@dataclass(frozen=True)
class TarCaptionFiles:
    """The manifests that `write_tar_caption_data` wrote, and its tars.

    Attributes:
        root: The folder, which all paths in the files start from.
        manifest: Images, with a shard TSV for each tar.
        val_manifest: Other images.
        edits: The training images with their edits, for `edit=True`.
        videos: Videos, for `clip`.
        val_videos: Other videos.
        camera: The training videos with camera paths.
        wind: The training videos with winds.
        point: The training videos with point forces.
        tars: The tars of `manifest`.

    Examples:
        >>> from lit_data.testing import write_tar_caption_data
        >>> write_tar_caption_data("data").manifest.name
        'images.tsv'
    """

    root: Path
    manifest: Path
    val_manifest: Path
    edits: Path
    videos: Path
    val_videos: Path
    camera: Path
    wind: Path
    point: Path
    tars: list[Path]


def write_tar_caption_data(
    root: str | Path,
    *,
    tars: int = 3,
    rows_per_tar: int = 8,
    val_rows: int = 7,
    videos: int = 8,
    val_videos: int = 3,
    video_frames: int = 24,
    image_size: int = 64,
    aspects: Sequence[str] = ("3:2", "2:3"),
    seed: int = 0,
) -> TarCaptionFiles:
    """Draw shapes on sky and grass, and write them into tars with TSVs and manifests.

    Args:
        root: The folder to write to. It is made if need be.
        tars: How many tars of training images to write.
        rows_per_tar: How many images each holds. Their edits lie in tars of their own.
        val_rows: How many validation images to draw.
        videos: How many training videos to draw. Each pans over a scene at 24 frames a second.
        val_videos: How many validation videos to draw.
        video_frames: How many frames each video has.
        image_size: The images have about this many pixels, squared. Ask the DataModule for at
            most 1.4 times this, or it leaves them out.
        aspects: The buckets, which the rows take in turn.
        seed: Decides the drawings.
    """
    writer = _Writer(Path(root).expanduser(), image_size, aspects, seed)
    video = partial(_video, frame_count=video_frames)
    numbers = [range(n * rows_per_tar, (n + 1) * rows_per_tar) for n in range(tars)]
    images = [writer.shard("images", n, rows, _image) for n, rows in enumerate(numbers)]
    edits = [writer.shard("edits", n, rows, _edit, "images") for n, rows in enumerate(numbers)]
    clips = writer.shard("videos", 0, range(videos), video)
    return TarCaptionFiles(
        root=writer.root,
        manifest=writer.manifest("images", images),
        val_manifest=writer.manifest("val", [writer.shard("val", 0, range(val_rows), _image)]),
        edits=writer.manifest("edits", edits),
        videos=writer.manifest("videos", [clips]),
        val_videos=writer.manifest(
            "val_videos", [writer.shard("val_videos", 0, range(val_videos), video)]
        ),
        camera=writer.manifest("camera", [_with_columns(clips, _camera_columns)]),
        wind=writer.manifest("wind", [_with_columns(clips, _wind_columns)]),
        point=writer.manifest("point", [_with_columns(clips, _point_columns)]),
        tars=[writer.root / rows[0]["tar"] for rows in images if rows],
    )


class _Writer:
    def __init__(self, root: Path, image_size: int, aspects: Sequence[str], seed: int) -> None:
        self.root = root
        self.image_size = image_size
        self.aspects = aspects
        self.seed = seed
        (root / "shards").mkdir(parents=True, exist_ok=True)

    def shard(
        self,
        name: str,
        number: int,
        rows: Iterable[int],
        make: Callable[[Scene, str], tuple[_Cells, _Members]],
        scenes_of: str | None = None,
    ) -> list[_Cells]:
        """Write one tar, and return its rows."""
        tar, table = f"shards/{name}_{number:03}.tar", []
        members: _Members = {}
        for row in rows:
            bucket = self.aspects[row % len(self.aspects)]
            height, width = Aspect.parse(bucket).size(self.image_size, 2)
            scene = draw_scene(keyed_generator(self.seed, scenes_of or name, row), (height, width))
            cells, files = make(scene, f"{scene.shapes[0].kind}/{row:05}")
            members |= files
            table.append(
                {"tar": tar, **cells, "width": width, "height": height, "image_bucket": bucket}
                | {"caption": f"A {scene.shapes[0].kind}.", "long_caption": scene.caption()}
            )
        write_tar(self.root / tar, members.items())
        return table

    def manifest(self, name: str, tables: list[list[_Cells]]) -> Path:
        """Write some shard TSVs, and a manifest of them."""
        entries = []
        for number, rows in enumerate(tables):
            path = f"shards/{name}_{number:03}.tsv"
            write_tsv(self.root / path, rows)
            entries.append({"tsv": path, "bucket": BUCKET, "caption": "caption", "weight": 1})
        return write_tsv(self.root / f"{name}.tsv", entries)


def _image(scene: Scene, stem: str) -> tuple[_Cells, _Members]:
    return {"file": f"{stem}.jpg"}, {f"{stem}.jpg": _jpeg(scene.image)}


def _edit(scene: Scene, stem: str) -> tuple[_Cells, _Members]:
    cells, members = _image(scene, stem)
    edited = f"{stem}_edited.jpg"
    cells |= {"edited_file": edited, "edit_instruction": "Invert it.", "visual_file": "none"}
    return cells, members | {edited: _jpeg(255 - scene.image)}


def _video(scene: Scene, stem: str, frame_count: int) -> tuple[_Cells, _Members]:
    height, width = scene.image.shape[:2]
    frames = (np.roll(scene.image, -number, axis=1) for number in range(frame_count))
    poses = [{"transform_matrix": _pose(number / width)} for number in range(frame_count)]
    camera = {"w": width, "h": height, "fl_x": width, "fl_y": width, "frames": poses}
    members = {
        f"{stem}.mp4": encode_video(frames, _VIDEO_RATE, options={"preset": "veryfast"}),
        f"{stem}.json": json.dumps(camera).encode(),
    }
    return {"file": f"{stem}.mp4"}, members


def _pose(turn: float) -> list[list[float]]:
    """Return the matrix of a camera that turns to the right, and moves that way."""
    cos, sin = math.cos(turn), math.sin(turn)
    return [[cos, 0, -sin, turn], [0, 1, 0, 0], [sin, 0, cos, 0], [0, 0, 0, 1]]


def _with_columns(rows: list[_Cells], columns: Callable[[int, _Cells], _Cells]) -> list[_Cells]:
    return [row | columns(number, row) for number, row in enumerate(rows)]


def _camera_columns(number: int, row: _Cells) -> _Cells:
    return {"camera_file": row["file"].replace(".mp4", ".json")}


def _wind_columns(number: int, row: _Cells) -> _Cells:
    return {"force_caption": "A wind.", "wind_speed": 2 + 3 * number, "wind_angle": 40 * number}


def _point_columns(number: int, row: _Cells) -> _Cells:
    force = {"force": 2 + 3 * number, "angle": 40 * number, "coordx": 0.3, "coordy": 0.6}
    return {"force_caption": "A poke.", **force}
