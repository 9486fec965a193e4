import io
import json
import tarfile

import numpy as np

from lit_data import SubjectPromptDataModule
from lit_data.families.subject.cutouts import SubjectDraws
from lit_data.families.subject.dataset import SampleDraws
from lit_data.loading.collation import as_tensors
from lit_data.transforms.augmentation import Warp
from tests.support import encode, noise

SMALL = {"image_size": 64, "subject_size": 32, "batch_size": 2}
LOW, HIGH = (0.0, 0.0), (0.999999, 0.999999)
BOX = [20, 10, 60, 50]
STREAMING_WARNING = "ignore:Streaming takes:lit_data.errors.LitDataWarning"


def make_subject(shards, **arguments):
    return SubjectPromptDataModule(shards, **SMALL | arguments)


def first_batch(data):
    return next(iter(data.train_dataloader()))


def ids_of(batches):
    return [name for batch in batches for name in batch["sample_id"]]


def keys_of(batches):
    return [name.rpartition("/")[2] for name in ids_of(batches)]


def records_by_key(dataset):
    return {dataset.sample_id(r).rpartition("/")[2]: r for r in range(len(dataset))}


def pinned_batch(data, record, **choices):
    """A batch of one record with chosen offsets, as the loader would collate it."""
    place = choices.pop("place", LOW)
    draws = SubjectDraws(**{"background_crop": LOW, "position": place, "warp": Warp()} | choices)
    sample = data.dataset("train").make(record, SampleDraws(place, [draws] * 2))
    tensors = as_tensors(data.layout, sample)
    return data.to_float({k: v[None] if hasattr(v, "shape") else [v] for k, v in tensors.items()})


def ids_with(*boxes, size=(80, 100), dtype=np.uint8):
    """An id map in which object i + 1 fills box i but for its first row."""
    ids = np.zeros(size, dtype)
    for number, (x0, y0, x1, y1) in enumerate(boxes, start=1):
        ids[y0 + 1 : y1, x0:x1] = number
    return ids


def members(box=BOX, label="dog", caption="a dog", **changes):
    """The files of a sound COCO-style sample of 100 x 80 pixels. None removes one."""
    sound = {
        "jpg": encode(noise(80, 100) // 2, "JPEG"),
        "png": encode(ids_with(box)),
        "json": json.dumps({"bboxes": [box], "cat_names": [label]}).encode(),
        "txt": caption.encode(),
    }
    return {extension: data for extension, data in (sound | changes).items() if data is not None}


def write_tar(path, samples, extra=(), mode="w"):
    """Write samples by key, after some members by name."""
    named = {f"{key}.{kind}": data for key, each in samples.items() for kind, data in each.items()}
    with tarfile.open(path, mode) as tar:
        for name, data in (dict(extra) | named).items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return path


def read_tar(path):
    with tarfile.open(path) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def one_sample(folder, sample, **arguments):
    return make_subject(write_tar(folder / "one.tar", {"a": sample}), batch_size=1, **arguments)
