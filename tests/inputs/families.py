"""The same few images, written in each family's format and read through its DataModule."""

import io
import json
import zlib
from dataclasses import dataclass, field
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

import lit_data
from tests.support import digest, encode, noise
from tests.tars import tar_bytes

SIZE = (40, 100)
PIXELS = noise(*SIZE) // 2  # Dark, as the subject family rejects white images.


def box_in(size):
    height, width = size
    return [width * 3 // 10, height * 3 // 10, width * 7 // 10, height * 7 // 10]


def ids_in(size, value=1, dtype=np.uint8):
    ids, (x0, y0, x1, y1) = np.zeros(size, dtype), box_in(size)
    ids[y0 + 1 : y1, x0:x1] = value
    return ids


@dataclass
class Item:
    """An image's file, and what its annotations say."""

    image: bytes = field(default=encode(PIXELS), repr=False)
    stem: str = "odd"
    suffix: str = "jpg"
    size: tuple = SIZE
    caption: str = "a dog"
    mask: bytes | None = None

    @property
    def name(self):
        return f"{self.stem}.{self.suffix}"

    @property
    def mask_file(self):
        return self.mask or encode(ids_in(self.size))


def png_chunk(kind, content):
    return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


class Family:
    """`files` gives a data set's files by name, and `arguments` finds them in a folder."""

    def __repr__(self):
        return self.options.get("video_backend", type(self).__name__)

    def with_options(self, **options):
        other = type(self)()
        other.options = self.options | options
        return other

    def write(self, folder, items, changed=(), **options):
        """Return the DataModule of some items, with some files changed or added."""
        write_files(folder, self.files(items) | dict(changed))
        return self.open(folder, **options)

    def open(self, folder, batch_size=1, num_workers=0, **loader):
        return getattr(lit_data, self.module)(
            *self.arguments(folder),
            **self.options,
            batch_size=batch_size,
            num_workers=num_workers,
            loader=lit_data.LoaderOptions(uint8=True, **loader),
        )


class Region(Family):
    module = "RegionDistillDataModule"
    options = {"mode": "proposal", "image_size": 64, "crop_size": 16, "teacher": None}  # noqa: RUF012

    def arguments(self, folder):
        return folder / "coco.json", folder / "images"

    def files(self, items):
        images = {f"images/{item.name}": item.image for item in items}
        return images | {"coco.json": json.dumps(self.content(items))}

    def content(self, items):
        images = [
            {"id": n, "file_name": item.name, "height": item.size[0], "width": item.size[1]}
            for n, item in enumerate(items)
        ]
        return {
            "images": images,
            "annotations": [
                {"id": n, "image_id": n, **self.annotation(item)} for n, item in enumerate(items)
            ],
            "categories": [{"id": 1, "name": items[0].caption}],
        }

    def annotation(self, item):
        x0, y0, x1, y1 = box_in(item.size)
        return {"category_id": 1, "bbox": [x0, y0, x1 - x0, y1 - y0]}


class RegionCaptions(Region):
    options = Region.options | {"mode": "caption", "crop_size": 64}

    def annotation(self, item):
        return {"caption": item.caption}


class Subject(Family):
    module = "SubjectPromptDataModule"
    options = {"image_size": 64, "subject_size": 16, "augment": False}  # noqa: RUF012

    def arguments(self, folder):
        return (folder,)

    def files(self, items):
        return {"shard.tar": tar_bytes(self.members(items))}

    def members(self, items):
        return {name: data for item in items for name, data in self._members_of(item).items()}

    def _members_of(self, item):
        content = {"bboxes": [box_in(item.size)], "cat_names": ["dog"]}
        return {
            item.name: item.image,
            f"{item.stem}.png": item.mask_file,
            f"{item.stem}.txt": item.caption.encode(),
            f"{item.stem}.json": json.dumps(content).encode(),
        }


class Quadruped(Family):
    module = "QuadrupedDataModule"
    options = {"mode": "image", "image_size": 64, "mask_size": 64, "val_images": 0}  # noqa: RUF012

    def arguments(self, folder):
        return (folder / "dog",)

    def files(self, items):
        return {
            f"dog/train/{item.stem}_{ending}": content
            for item in items
            for ending, content in {
                f"rgb.{item.suffix}": item.image,
                "mask.png": item.mask_file,
                "box.txt": "7 10 20 100 40 512 512 0.5",
            }.items()
        }


class TextToImage(Family):
    module = "TextToImageDataModule"
    options = {"resolution": {1.0: (64, 64)}, "crop": "none"}  # noqa: RUF012

    def arguments(self, folder):
        return (folder / "meta",)

    def files(self, items):
        images = {f"images/{item.name}": item.image for item in items}
        return images | {"meta/lines.jsonl": "".join(map(self.line, items))}

    def line(self, item):
        ratio = item.size[0] / item.size[1]
        line = {"image_path": f"images/{item.name}", "h_div_w": ratio, "text": item.caption}
        return json.dumps(line) + "\n"


class SuperResolution(TextToImage):
    module = "SuperResolutionDataModule"


class TarCaptions(Family):
    module = "TarCaptionDataModule"
    options = {"image_size": 64, "buckets": False, "flip": False}  # noqa: RUF012

    def arguments(self, folder):
        return (folder / "rows.tsv",)

    def files(self, items):
        rows = [f"shard.tar\t{i.name}\t{i.caption}\t{i.size[1]}\t{i.size[0]}\n" for i in items]
        table = "".join(["tar\tfile\tcaption\twidth\theight\n", *rows])
        return {"shard.tar": tar_bytes(self.members(items)), "rows.tsv": table}

    def members(self, items):
        return {item.name: item.image for item in items}


REGION, REGION_CAPTIONS, SUBJECT, QUADRUPED = Region(), RegionCaptions(), Subject(), Quadruped()
TEXT_TO_IMAGE, SUPER_RESOLUTION, TAR_CAPTIONS = TextToImage(), SuperResolution(), TarCaptions()
WITH_SHAPES = (REGION, SUBJECT, QUADRUPED)
WITH_CAPTIONS_ONLY = (REGION_CAPTIONS, TEXT_TO_IMAGE, SUPER_RESOLUTION, TAR_CAPTIONS)
IN_TARS = (SUBJECT, TAR_CAPTIONS)
FAMILIES = (*WITH_SHAPES, *WITH_CAPTIONS_ONLY)
VIDEO_BACKENDS = [
    TAR_CAPTIONS.with_options(clip="3:24", video_backend=name)
    for name in (["pyav", "decord"] if find_spec("decord") else ["pyav"])
]


def items(*stems):
    """Items that differ in their pixels."""
    return [Item(encode(noise(*SIZE, seed) // 2), stem) for seed, stem in enumerate(stems)]


def batches(data):
    return list(data.train_dataloader())


def contents(data):
    """What one pass gives, less the names. No sample may be bad."""
    names = ("sample_id", "image_id")
    found = [digest({k: v for k, v in batch.items() if k not in names}) for batch in batches(data)]
    assert found
    assert not data.skipped
    return found


every_family = pytest.mark.parametrize("family", FAMILIES, ids=repr)


def with_cases(cases, common):
    """Try all `cases` on a family that decodes at once and one that defers it, and one on each."""
    pairs = [
        (family, case)
        for family in FAMILIES
        for case in (cases if family in (SUBJECT, TEXT_TO_IMAGE) else [common])
    ]
    return pytest.mark.parametrize(("family", "case"), pairs, ids=str)


def by_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def assert_bad(family, folder, item, good, reason, detail="", **options):
    """The item is counted and never given, and the message names it."""
    data = family.write(folder, [good, item], **options)
    assert len({batch["sample_id"][0] for batch in batches(data)}) == 1
    assert data.skipped == {reason: 1}
    with pytest.raises(lit_data.LitDataError, match=rf"odd.*: {reason}.*{detail}"):
        batches(family.open(folder, on_error="raise", **options))
