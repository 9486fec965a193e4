from importlib.util import find_spec

import numpy as np
import pytest

from lit_data import TarCaptionDataModule
from lit_data.captioned.dataset import CaptionDraws
from lit_data.errors import only
from lit_data.readers.video.timeline import ClipDraw
from lit_data.views.pixel_work import rendered
from lit_data.writers import write_tar, write_tsv

NEEDS_DECORD = pytest.mark.skipif(not find_spec("decord"), reason="decord is not installed")
BACKENDS = ["pyav", pytest.param("decord", marks=NEEDS_DECORD)]


def make(manifest, **arguments):
    return TarCaptionDataModule(manifest, **{"image_size": 32, "batch_size": 2} | arguments)


def write_shard(folder, rows, members, name="a"):
    """Write a tar and its TSV. Rows get the `tar` column, and a caption if they have none."""
    folder.mkdir(parents=True, exist_ok=True)
    write_tar(folder / f"{name}.tar", members.items())
    rows = [{"tar": f"{name}.tar", "caption": "text"} | row for row in rows]
    return write_tsv(folder / f"{name}.tsv", rows)


def members_of(dataset):
    return [dataset.sample_id(record).partition(":")[2] for record in range(len(dataset))]


def describe(dataset, member, **draws):
    return only(
        dataset.describe_drawn([members_of(dataset).index(member)], [CaptionDraws(**draws)])
    )


def load(dataset, member, **draws):
    return rendered(describe(dataset, member, **draws))


def clip_from(start, length, rate, timeline):
    """The draw that starts a clip on a given frame."""
    starts = ClipDraw(length, rate, 0).last_start(timeline) + 1
    return ClipDraw(length, rate, (start + 0.5) / starts)


def levels(images):
    """Turn `[..., 3, H, W]` in -1..1 into `[..., H, W, 3]` in 0..255."""
    return np.moveaxis((np.asarray(images, np.float64) + 1) * 127.5, -3, -1)
