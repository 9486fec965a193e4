"""Runs and stores of commit ca45eab, on data whose samples later rules make differently.

`first_rules.json` and the stores in `features_1/first_rules` were recorded with that commit's code.
"""

import io
import json
from functools import partial
from itertools import islice
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from lit_data import (
    CaptionedDataModule,
    MixedDataModule,
    SuperResolutionDataModule,
    TarCaptionDataModule,
)
from tests.compatibility import runs, stores
from tests.contract.training import Probe
from tests.features.support import Encoder, write
from tests.inputs.test_colors import BGR
from tests.support import encode, quiet_trainer, turning
from tests.tars import tar_bytes
from tests.videos import timed_video

RECORDED = Path(__file__).with_name("first_rules.json")
STORES = stores.FOLDERS[1] / "first_rules"
SIZES = [(48, 32)] * 8 + [(32, 48)] * 4 + [(18, 42), (32, 48), (48, 32)]
TURNED = 13


def _halves(height, width, number=0):
    """Its left half tells its number, its colours and whether it was mirrored."""
    pixels = np.full((height, width, 3), 20, np.uint8)
    pixels[:, : width // 2] = 220, 90 + 8 * number, 40
    return pixels


def _photos():
    for n, (height, width) in enumerate(SIZES):
        content = encode(
            _halves(height, width, n), icc_profile=BGR, **turning(1 + 5 * (n == TURNED))
        )
        yield f"{n}.png", content, f"light on the left, {n}", height, width


def _files():
    rows = list(_photos())
    yield from ((f"photos/{name}", content) for name, content, *_ in rows)
    lines = [f'{name},"{text}",{h},{w},{10 * h},{10 * w}' for name, _, text, h, w in rows]
    header = "file,text,height,width,original_height,original_width"
    yield "photos/list.csv", "\n".join([header, *lines])
    lines = [{"image_path": name, "h_div_w": h / w, "text": text} for name, _, text, h, w in rows]
    yield "photos/lines.jsonl", "\n".join(map(json.dumps, lines))
    yield "tars/0.tar", tar_bytes({name: content for name, content, *_ in rows})
    lines = [f"0.tar\t{name}\t{text}\t{h}\t{w}" for name, _, text, h, w in rows]
    yield "tars/0.tsv", "\n".join(["tar\tfile\tcaption\theight\twidth", *lines])

    urls = [f"memory://first-rules/{name}?version=7" for name, *_ in rows[:8]]
    fsspec.filesystem("memory").pipe({url: row[1] for url, row in zip(urls, rows, strict=False)})
    yield "urls.csv", "\n".join(["file,text", *(f"{url},a photo" for url in urls)])

    members = {name: content for name, content, *_ in rows[:8]}
    yield "shards/0.tar", tar_bytes(members | {f"{n}.txt": b"a photo" for n in range(8)})
    pq.write_table(pa.table({"key": list("76543210")}), sidecar := io.BytesIO())
    yield "shards/0.parquet", sidecar.getvalue()

    for n in range(4):
        frames = [_halves(32, 32, n)] * 3
        settings = {"form": "yuv420p10le", "color_trc": (16, 18)[n % 2]}
        yield f"videos/{n}.mkv", timed_video(frames, [0, 0.1, 0.2], "matroska", "ffv1", **settings)
        yield f"videos/{n}.txt", "a clip"


def write_data(folder):
    for name, content in _files():
        (path := folder / "odd" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def captioned(data="odd/photos/list.csv", **arguments):
    return CaptionedDataModule(data, image_size=16, flip=True, **runs.COMMON | arguments)


def tar_captions(**arguments):
    options = {"image_size": 16, "min_bucket_size": 4}
    return TarCaptionDataModule("odd/tars/0.tsv", **options, **runs.COMMON | arguments)


def super_resolution(**arguments):
    options = {"resolution": runs.RESOLUTION, "min_bucket_size": 8}
    return SuperResolutionDataModule("odd/photos/lines.jsonl", **options, **runs.COMMON | arguments)


def mixture(**arguments):
    sources = {"photos": captioned(), "tars": tar_captions()}
    return MixedDataModule(sources, seed=3, loader=runs.COMMON["loader"], **arguments)


CASES = {
    "captioned": captioned,
    "tar_captions": tar_captions,
    "super_resolution": super_resolution,
    "mixture": mixture,
    "videos": partial(captioned, "odd/videos", frames=2),
    "urls": partial(captioned, "odd/urls.csv", val_fraction=0.3),
    "sidecars": partial(captioned, "odd/shards"),
}


def looks_of(batch):
    """Each sample's height, width, any `original_size`, and the colour of its left quarter."""
    images = batch["image"]
    sizes = torch.tensor(images.shape[-2:]).expand(len(images), 2)
    quarters = images[..., : images.shape[-1] // 4].mean((-1, -2)).reshape(len(images), -1)[:, :3]
    return {"looks": torch.cat([sizes, batch.get("original_size", sizes), quarters], 1)}


def described(batches):
    return [
        [batch["sample_id"], looks_of(batch)["looks"].double().round(decimals=2).tolist()]
        for batch in batches
    ]


def record():
    recorded = {}
    for name, make in CASES.items():
        data, trainer = make(), quiet_trainer(max_steps=runs.STOP, limit_val_batches=0)
        trainer.fit(Probe(), data)
        after = described(islice(make().train_dataloader(), runs.STOP, None))
        recorded[name] = {"state": data.state_dict(), "after": after}
        write(make(), STORES / name, variants=2, model=Encoder(looks_of))
    return recorded
