"""Runs on `odd_data`, whose broken and unusual rows each index treats in its own way.

`odd_rows.json` is what `record` gave with the code of commit ca45eab, by the first rules.
`odd_rows_2.json` has the parts that a new run gives differently by the second rules.
"""

import re
from functools import partial
from itertools import islice
from pathlib import Path

from lit_data import (
    CaptionedDataModule,
    Degradation,
    LitDataError,
    LoaderOptions,
    MixedDataModule,
    SubjectFilter,
    SubjectPromptDataModule,
    SuperResolutionDataModule,
    TarCaptionDataModule,
    TextToImageDataModule,
)
from tests.compatibility.runs import RESOLUTION

RECORDED = {
    1: Path(__file__).with_name("odd_rows.json"),
    2: Path(__file__).with_name("odd_rows_2.json"),
}
STOP, STEPS = 3, 20
LOADER = LoaderOptions(steps_per_epoch=STEPS, max_bad_fraction=1)
COMMON = {"batch_size": 3, "seed": 3, "loader": LOADER}


def tar_captions(manifest="tsvs/manifest.tsv", **arguments):
    return TarCaptionDataModule(f"odd_rows/{manifest}", image_size=16, **COMMON | arguments)


def lines(kind=TextToImageDataModule, data="odd_rows/lines", **arguments):
    options = {"image_root": "odd_rows/images", "resolution": RESOLUTION}
    return kind(data, **options, **COMMON | arguments)


def subject(**arguments):
    sizes = {"image_size": 64, "subject_size": 8}
    return SubjectPromptDataModule("odd_rows/subjects/{0..5}.tar", **sizes, **COMMON | arguments)


def streamed(**arguments):
    """With a filter of its own, as it would use the index that another case has left."""
    return subject(streaming=True, filter=SubjectFilter(min_logit=0.5), **arguments)


def captioned(data, **arguments):
    return CaptionedDataModule(f"odd_rows/{data}", image_size=16, **COMMON | arguments)


def mixture():
    sources = {
        "tsvs": tar_captions(),
        "lines": lines(),
        "subjects": subject(),
        "shards": captioned("shards"),
    }
    return MixedDataModule(sources, seed=3, loader=LOADER)


CASES = {
    "tsvs": partial(tar_captions, val_manifest="odd_rows/tsvs/first.tsv"),
    "tsvs, merged": partial(tar_captions, min_bucket_size=4, shard_window="all"),
    "tsvs, square": partial(tar_captions, buckets=False),
    "tsvs, edits": partial(tar_captions, "tsvs/edits.tsv", edit=True, batch_size=2),
    "tsvs, clips": partial(tar_captions, "clips/0.tsv", clip="2:10", batch_size=2),
    "lines": partial(lines, val_meta_folder="odd_rows/lines/a.jsonl"),
    "lines, merged": partial(lines, min_bucket_size=9, sync_buckets=True),
    "lines, filtered": partial(
        lines, filters=[["text", "!=", "short 2"]], columns={"weight": None}
    ),
    "lines, captions optional": partial(
        lines, SuperResolutionDataModule, degradation=Degradation(blur_sigma=None)
    ),
    "subjects": subject,
    "subjects, split": partial(subject, splits=(0.6, 0.4, 0), shard_window="all"),
    "subjects, streamed": partial(streamed, shard_window=2),
    "subjects, streamed by count": partial(streamed, samples_per_shard=9),
    "captioned, tsvs": partial(captioned, "tsvs/manifest.tsv", val_fraction=0.2),
    "captioned, lines": partial(captioned, "lines", root="odd_rows/images"),
    "captioned, shards": partial(captioned, "shards", columns={"weight": "often"}, shard_window=2),
    "mixture": mixture,
}


def contents_of(data):
    """Each split's records by number, what it leaves out, and what indexing counts as skipped."""
    contents = {}
    for split, summary in data.summary().items():
        records = data.dataset(split)
        if split in ("train", "val"):
            groups = records.groups().items()
            contents[f"{split} ids"] = [_id_of(records, n) for n in range(summary.records)]
            contents[f"{split} groups"] = [[name, list(map(int, own))] for name, own in groups]
            contents[f"{split} left out"] = summary.left_out
            contents[f"{split} notes"] = {name: _counts_in(n) for name, n in summary.notes.items()}
    return contents | {"skipped at setup": dict(data.skipped)}


def _id_of(records, record):
    try:
        return records.sample_id(record)
    except LitDataError:  # Streaming gives numbers to a shard that accepts nothing, too.
        return None


def _counts_in(note):
    """Cut a note before its first path, which is followed by the words of other libraries."""
    return re.split(r"/|; the first is", note)[0]


def samples_in(batches):
    """Each batch's ids and texts, and for each sample a few numbers that tell its pixels."""
    texts, looks = [], []
    for batch in batches:
        fields = [
            batch[n] for n in ("sample_id", "caption", "prompt", "edit_instruction") if n in batch
        ]
        texts.append(["|".join(parts) for parts in zip(*fields, strict=True)])
        looks += [_looks_of(batch, sample) for sample in range(len(batch["sample_id"]))]
    return {"batches": texts, "looks": looks}


def _looks_of(batch, sample):
    """The image's size, the colours of its left quarter and of an edit's, and any condition."""
    looks = list(batch["image"].shape[-2:])
    for image in (batch[name][sample] for name in ("image", "edited_image") if name in batch):
        looks += image[..., : image.shape[-1] // 4].mean((-1, -2)).flatten()[:3].tolist()
    if "condition" in batch:
        looks += batch["condition"][sample].mean((0, 1, 2)).tolist()
    return [round(number, 2) for number in looks]


def record(make):
    """Take a state in the middle of an epoch, and read the rest of the epoch after loading it."""
    data, resumed = make(), make()
    run = contents_of(data)
    run["first batches"] = samples_in(islice(data.train_dataloader(), STOP))["batches"]
    run["state"] = data.state_dict()
    resumed.load_state_dict(run["state"])
    return run | rest_of(resumed)


def rest_of(data):
    rest = samples_in(data.train_dataloader())
    if data.dataset("val") is not None:
        rest["val batches"] = samples_in(data.val_dataloader())["batches"]
    return rest | {"skipped": dict(data.skipped)}
