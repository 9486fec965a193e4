"""The same samples, each with several files, as every kind of source."""

import json
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lit_data import Field
from lit_data.writers import write_tsv
from tests.sources.support import make, put, samples_of


class Written(NamedTuple):
    """Some data, the arguments that open it, and the template of a field's `column`."""

    path: object
    column: str
    arguments: dict = {}  # noqa: RUF012

    def fields(self, **kinds):
        """Each field is given as its kind, or as the arguments of `Field`."""
        given = {n: {"kind": each} if isinstance(each, str) else each for n, each in kinds.items()}
        return {n: Field(self.column.replace("NAME", n), **each) for n, each in given.items()}

    def open(self, fields, kind=make, **arguments):
        return kind(self.path, fields=self.fields(**fields), **self.arguments | arguments)

    def evaluate(self, fields, **arguments):
        """The samples in their order. A caption is its sample's number."""
        data = self.open(fields, val_data=self.path, **arguments)
        return sorted(samples_of(data).values(), key=lambda sample: int(sample["caption"]))


def _extension(content):
    return "png" if content.startswith(b"\x89PNG") else "jpg" if content[0] == 0xFF else "mp4"


def _files(samples, pattern):
    """Yield each sample's files as name to path, and all paths with their contents."""
    paths = [
        {name: pattern.format(name=name, n=n, ext=_extension(each)) for name, each in own.items()}
        for n, own in enumerate(samples)
    ]
    pairs = zip(paths, samples, strict=True)
    return paths, {own[name]: each for own, sample in pairs for name, each in sample.items()}


def _captions(samples, pattern):
    return {pattern.format(n=n): str(n) for n in range(len(samples))}


def _rows(paths, **more):
    names = dict.fromkeys(name for own in paths for name in own)
    return [
        {"caption": str(n), **dict.fromkeys(names), **own, **more} for n, own in enumerate(paths)
    ]


def paired_folders(root, samples):
    put(root, _files(samples, "{name}/{n}.{ext}")[1] | _captions(samples, "image/{n}.txt"))
    return Written(root / "image", "../NAME/{stem}.*")


def parent_of_folders(root, samples):
    return paired_folders(root, samples)._replace(path=root)


def one_folder(root, samples):
    files = {
        name.replace(".image", ""): each
        for name, each in _files(samples, "{n}.{name}.{ext}")[1].items()
    }
    return Written(put(root, files | _captions(samples, "{n}.txt")), "NAME.*")


def members(root, samples):
    files = _files(samples, "{n}.{name}.{ext}")[1] | _captions(samples, "{n}.txt")
    media = f"image.{_extension(samples[0]['image'])}"
    return Written(put(root, {"0.tar": files}) / "0.tar", "NAME.*", {"columns": {"media": media}})


def sidecars(root, samples):
    rows = [{"key": str(n), "caption": str(n)} for n in range(len(samples))]
    return members(put(root, {"0.parquet": rows}), samples)


def folders_in_a_tar(root, samples):
    files = _files(samples, "{name}/{n}.{ext}")[1] | _captions(samples, "image/{n}.txt")
    return Written(put(root, {"0.tar": files}) / "0.tar", "../NAME/{stem}.*")


def beside_shards(root, samples):
    files = _files(samples, "{name}/{n}.{ext}")[1]
    own = {name[6:]: files.pop(name) for name in list(files) if name.startswith("image/")}
    put(root, files | {"shards/0.tar": own | _captions(samples, "{n}.txt")})
    return Written(root / "shards", "../../NAME/{key}.*")


def manifest(root, samples):
    paths, files = _files(samples, "{name}/{n}.{ext}")
    rows = [{k: v or "" for k, v in row.items()} for row in _rows(paths, tar="0.tar")]
    put(root, {"0.tar": files})
    return Written(
        write_tsv(root / "0.tsv", [row | {"file": row["image"]} for row in rows]), "NAME"
    )


def parquet(root, samples):
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    rows = _rows(
        [{name: {"bytes": each, "path": "a.png"} for name, each in own.items()} for own in samples]
    )
    schema = pa.schema([(name, pa.string() if name == "caption" else kind) for name in rows[0]])
    root.mkdir(exist_ok=True, parents=True)
    pq.write_table(pa.Table.from_pylist(rows, schema), root / "0.parquet", 2)
    return Written(root / "0.parquet", "NAME")


def table(root, samples):
    paths, files = _files(samples, "{name}/{n}.{ext}")
    return Written(put(root, files | {"all.csv": _rows(paths)}), "NAME")


def joined(root, samples):
    paths, files = _files(samples, "{name}/{n}.{ext}")
    rows = _rows(paths)
    own = [{"image": row["image"], "caption": row.pop("caption")} for row in rows]
    put(root, files | {"all.jsonl": own, "more.parquet": rows})
    return Written(root / "all.jsonl", "NAME", {"join": root / "more.parquet"})


def infinity(root, samples):
    paths, files = _files(samples, "{name}/{n}.{ext}")
    lines = (
        json.dumps({"image_path": own["image"], "long_caption": str(n)})
        for n, own in enumerate(paths)
    )
    return Written(put(root, files | {"a.jsonl": "\n".join(lines)}) / "a.jsonl", "../NAME/{stem}.*")


SOURCES = {
    each.__name__: each
    for each in (
        *(paired_folders, parent_of_folders, one_folder, members, sidecars, folders_in_a_tar),
        *(beside_shards, manifest, parquet, table, joined, infinity),
    )
}
KINDS = ["paired_folders", "members", "manifest", "parquet", "table"]
"""One for each way in which a field's file is read."""


def ramps(height, width):
    """Red rises to the right and green downwards, alike at every size."""
    y, x = np.meshgrid(*((np.arange(n) + 0.5) / n for n in (height, width)), indexing="ij")
    return np.stack([x * 255, y * 255, x * 0], axis=-1).round().astype(np.uint8)


def levels(pixels):
    return (pixels + 1) * 127.5
