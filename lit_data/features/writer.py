"""Writing a store: checking a model's outputs, adding them to files, and making the index."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import deflate
import numpy as np
import torch
from torch import Tensor

from lit_data.arrays import Array
from lit_data.datasets.base import RecordDataset
from lit_data.errors import LitDataError, for_message, warn
from lit_data.features.datasets import keys_of, list_records, places_among
from lit_data.features.files import (
    FeatureSlice,
    StoredRow,
    bytes_of,
    dtype_name,
    read_table,
    tensor_of,
    write_table,
)
from lit_data.features.recipes import as_json
from lit_data.features.store import (
    FILE_PREFIX,
    INDEX_NAME,
    ROWS,
    SETTINGS_NAME,
    StoreSettings,
    differences,
    tensor_name,
)
from lit_data.features.sweep import SweepPart, SweptSample
from lit_data.parallel import thread_map
from lit_data.plans.buckets import group_numbers
from lit_data.storage.files import Storage, join
from lit_data.storage.folders import list_folder


class FeatureColumn(NamedTuple):
    """One feature of a batch: a tensor on the CPU for each sample, and whether it was a list."""

    tensors: Sequence[Tensor]
    ragged: bool


def columns_of(outputs: Any, count: int, batch_fields: Sequence[str]) -> dict[str, FeatureColumn]:
    """Check the outputs for a batch of so many samples. A `sample_id` among them is passed over."""
    names = [n for n in outputs if n != "sample_id"] if isinstance(outputs, Mapping) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise LitDataError(
            '`predict_step` must return features by name, such as {"latents": latents}; got '
            f"{list(outputs) if isinstance(outputs, Mapping) else type(outputs).__name__}."
        )
    if taken := [name for name in names if name in batch_fields]:
        raise LitDataError(
            f"`predict_step` returned {taken[0]!r}, which is a field of the batch already. "
            "Give the feature another name."
        )
    return {name: _column(name, outputs[name], count) for name in names}


def _column(name: str, value: Any, count: int) -> FeatureColumn:
    if _is_real_array(value) and value.shape[:1] == (count,):
        return FeatureColumn(_on_cpu(value).unbind(), ragged=False)
    is_listed = isinstance(value, list | tuple) and len(value) == count
    if is_listed and all(map(_is_real_array, value)):
        return FeatureColumn(list(map(_on_cpu, value)), ragged=True)
    raise LitDataError(
        f"`predict_step` returned {_form_of(value)} as {name!r}, for a batch of {count}. Return a "
        "real tensor whose first dimension is the batch, or a list with one for each sample."
    )


def _is_real_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, Tensor) and not value.is_complex()


def _on_cpu(value: Tensor | np.ndarray[Any, Any]) -> Tensor:
    return value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(value.copy())


def _form_of(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"a list of {len(value)} {'/'.join(sorted({type(v).__name__ for v in value}))}"
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.dtype} of shape {list(value.shape)}"
    return f"a {type(value).__name__}"


@dataclass
class Schema:
    """What must hold throughout a store, so that any samples of a group make a batch.

    Attributes:
        features: Each feature's `dtype`, and whether it is `ragged`.
        shapes: For each group, the shapes of those that are not.
    """

    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    shapes: dict[str, dict[str, list[int]]] = field(default_factory=dict)

    def add(self, other: "Schema", folder: str) -> None:
        """Take in the schema of more samples, or say how it differs."""
        self.features = self.features or other.features
        if other.features != self.features:
            raise LitDataError(
                f"{folder} holds {_listed(self.features)}, and cannot also take "
                f"{_listed(other.features)}. Keep the model and `precision` as they were, or "
                "write to another folder."
            )
        for group, shapes in other.shapes.items():
            for name, known in self.shapes.setdefault(group, shapes).items():
                if shapes[name] != known:
                    raise LitDataError(
                        f"Samples that may share a batch have `{name}` of shapes {known} and "
                        f"{shapes[name]}. Pad it to one size, or return a list with a tensor for "
                        f"each sample; then write to another folder than {folder}."
                    )


class FileWriter:
    """Writes `<prefix>-00000.safetensors` and so on into a store's folder.

    Attributes:
        files: How many it has written.
    """

    def __init__(self, storage: Storage, folder: str, prefix: str, schema: Schema) -> None:
        self.storage, self.folder, self.prefix, self.schema = storage, folder, prefix, schema
        self.files = 0
        self._begin_file()

    @property
    def size(self) -> int:
        """The bytes that are not written yet."""
        return len(self._rows) + sum(map(len, self._features.values()))

    def add(
        self,
        group: str,
        places: Sequence[tuple[int, int]],
        samples: Sequence[SweptSample],
        columns: Mapping[str, FeatureColumn],
    ) -> None:
        """Add a batch of one group. `places` has each sample's key and variant."""
        for schema in _schemas_of(group, columns):
            self.schema.add(schema, self.folder)
        for slot, ((key, variant), sample) in enumerate(zip(places, samples, strict=True)):
            pieces = {}
            for name, column in columns.items():
                tensor, flat = column.tensors[slot], self._features[name]
                content = bytes_of(tensor)
                checksum = deflate.crc32(content)
                pieces[name] = FeatureSlice(len(flat), len(content), list(tensor.shape), checksum)
                flat += content
            name_in_bytes = sample.sample_id.encode(errors="surrogatepass")
            row = StoredRow(key, variant, name_in_bytes, sample.fields, pieces).encode()
            self._table.append((key, variant, len(self._rows), len(row)))
            self._rows += row

    def flush(self) -> None:
        """Write what has been added, if anything has."""
        if not self._table:
            return
        table: Array = np.array(self._table, np.uint64)
        arrays = dict(zip(("keys", "variants", "starts", "sizes"), table.T, strict=True))
        tensors = {ROWS: tensor_of("uint8", [-1], self._rows)}
        for name, flat in self._features.items():
            dtype = self.schema.features[name]["dtype"]
            tensors[tensor_name(name)] = tensor_of(dtype, [-1 if flat else 0], flat)
        path = join(self.folder, f"{self.prefix}-{self.files:05}.safetensors")
        self._begin_file()  # So that a write that fails is not tried again on the way out.
        write_table(self.storage, path, arrays, asdict(self.schema), tensors)
        self.files += 1

    def _begin_file(self) -> None:
        self._table: list[tuple[int, int, int, int]] = []
        self._rows, self._features = bytearray(), defaultdict[str, bytearray](bytearray)


def _schemas_of(group: str, columns: Mapping[str, FeatureColumn]) -> list[Schema]:
    """Return a batch's schema, and a second one if its lists mix types."""
    shapes = {name: list(c.tensors[0].shape) for name, c in columns.items() if not c.ragged}
    dtypes = {name: sorted(set(map(dtype_name, c.tensors))) for name, c in columns.items()}
    return [
        Schema(
            {name: {"dtype": dtypes[name][end], "ragged": c.ragged} for name, c in columns.items()},
            {group: shapes},
        )
        for end in (0, -1)
    ]


def _listed(features: Mapping[str, Mapping[str, Any]]) -> str:
    return ", ".join(
        f"`{name}` ({'lists of ' * kind['ragged']}{kind['dtype']})"
        for name, kind in features.items()
    )


class StoreContents:
    """The rows that a store's files hold, finished or not. A row that is there twice counts once.

    Attributes:
        files: Each file's `name`, `size` and tensors' `offsets`.
        schema: What they have in common.
        keys: The samples that have any row.
        places: The `files`, `starts` and `sizes` of their rows, by variant; 0 where absent.
    """

    def __init__(self, storage: Storage, folder: str, per_record: int) -> None:
        self.storage, self.folder = storage, folder
        listed = list_folder(storage, folder).files
        names = [n for n in listed if n.startswith(FILE_PREFIX) and n.endswith(".safetensors")]
        tables = list(thread_map(lambda name: read_table(storage, join(folder, name)), names))
        self.files: list[dict[str, Any]] = [
            {"name": name, "size": table.size, "offsets": table.offsets}
            for name, table in zip(names, tables, strict=True)
        ]
        self.schema = Schema()
        for table in tables:
            self.schema.add(Schema(**table.meta), folder)

        def column(name: str) -> Array:
            return np.concatenate([np.empty(0, np.uint64), *(t.arrays[name] for t in tables)])

        self.keys, entries = np.unique(column("keys"), return_inverse=True)
        shape, rows = (len(self.keys), per_record), (entries, column("variants"))
        self.places: dict[str, Array] = {
            "files": np.zeros(shape, np.int32),
            "starts": np.zeros(shape, np.int64),
            "sizes": np.zeros(shape, np.int32),
        }
        counts = [len(table.arrays["keys"]) for table in tables]
        self.places["files"][rows] = np.arange(len(tables)).repeat(counts)
        self.places["starts"][rows], self.places["sizes"][rows] = column("starts"), column("sizes")

    def has(self, keys: Array) -> Array:
        """Tell for each variant of some samples whether it is stored."""
        present = np.pad(self.places["sizes"] > 0, ((0, 1), (0, 0)))  # The last is for place -1.
        return np.asarray(present[places_among(self.keys, keys)])

    def write_index(self, records: RecordDataset, keys: Array, origin: dict[str, Any]) -> int:
        """Finish the store, and count the swept records that have all their variants in it.

        They are listed in it if their `origin` is given: parts of a `SplitDescription`.
        """
        stored = np.asarray(self.has(keys).all(axis=1))
        if not stored.any():
            raise LitDataError(f"Nothing was stored in {self.folder}, as every sample is bad.")
        swept = places_among(self.keys, keys[stored])
        is_other = np.asarray(self.places["sizes"].all(axis=1))
        is_other[swept] = False
        order = np.concatenate([swept, np.flatnonzero(is_other)])
        arrays = {name: array[order] for name, array in {"keys": self.keys, **self.places}.items()}
        meta: dict[str, Any] = {"features": self.schema.features, "files": self.files}
        meta["swept"] = len(swept)
        if origin:
            columns, listed = list_records(records, stored)
            arrays, meta["listed"] = arrays | columns, listed | origin
        write_table(self.storage, join(self.folder, INDEX_NAME), arrays, meta, {})
        return len(swept)


class Progress(NamedTuple):
    """What earlier runs have stored: their schema, and a bit for each variant of each record."""

    schema: Schema
    done: Array


def other_rules(root: str, parts: Sequence[SweepPart]) -> dict[str, int]:
    """Return the stores' rules by their names, if any differ from those of the parts.

    A split that is swept later takes the rules of the training data beside it.
    """
    own, stored = {part.name: part.records.storage.rules.version for part in parts}, {}
    for part in parts:
        _, slash, source = part.name.partition("/")
        for name in dict.fromkeys([f"train{slash}{source}", part.name]):
            if settings := _settings_if_begun(part.records.storage, join(root, name)):
                stored[part.name] = settings.rules
    return {} if own | stored == own else stored


def other_min_sizes(root: str, parts: Sequence[SweepPart]) -> dict[str, list[int]]:
    """Return the stores' `min_sizes` by their names, if any differ from those of the parts."""
    own = {part.name: part.description.min_sizes for part in parts if part.description}
    stored = {}
    for part in parts:
        settings = _settings_if_begun(part.records.storage, join(root, part.name))
        if settings and settings.min_sizes and not differences(settings.recipe, part.recipe()):
            stored[part.name] = settings.min_sizes
    return {} if own | stored == own else stored


class StoreWriter:
    """Takes one store from a sweep to its index.

    One rank calls `begin` and `finish`. In between, all ranks call `resume` and then `add`.

    Args:
        root: The user's folder.
        part: What is swept.
        run: Keeps this run's file names apart from those of others.
    """

    file: FileWriter

    def __init__(self, root: str, part: SweepPart, run: str) -> None:
        self.part, self.folder, self.prefix = part, join(root, part.name), f"{FILE_PREFIX}{run}-"
        self.records, self.storage = part.records, part.records.storage
        self.keys = keys_of(self.records.inner)["keys"]
        groups = self.records.inner.groups()
        self._group_names, self._groups = list(groups), group_numbers(groups, len(self.keys))
        self._origin: dict[str, Any] = {}

    def begin(self, weights: str | None) -> Progress:
        """Begin the store, or check that it was begun for these samples and see what it has."""
        wanted = StoreSettings(self.records.variants, self.part.recipe(), weights=weights)
        wanted.rules = self.storage.rules.version
        if description := self.part.description:
            wanted.min_sizes = description.min_sizes
            self._origin = {
                "names": description.names,
                "selection": as_json(description.selection),
                "inventory": description.inventory(),  # Now, as files may change during the sweep.
            }
        found = StoreSettings.read(self.storage, self.folder)
        if not _has_files(self.storage, self.folder):  # Settings without any files are replaced.
            wanted.write(self.storage, self.folder)
        elif found is None:
            raise LitDataError(
                f"{self.folder} holds other files, and no {SETTINGS_NAME}. Choose another folder."
            )
        else:
            self._require_alike(found, wanted)
        contents = StoreContents(self.storage, self.folder, self.records.per_record)
        return Progress(contents.schema, np.packbits(contents.has(self.keys)))

    def resume(self, progress: Progress, rank: int) -> Array:
        """Get ready to write, and tell which of the part's variants are stored."""
        prefix = f"{self.prefix}{rank:04}"
        self.file = FileWriter(self.storage, self.folder, prefix, progress.schema)
        return np.unpackbits(progress.done, count=len(self.records)).astype(bool)

    def holds(self, sample: SweptSample) -> bool:
        """Tell whether a sample of the sweep belongs to this part."""
        return 0 <= sample.record - self.part.first < len(self.records)

    def add(self, samples: Sequence[SweptSample], columns: Mapping[str, FeatureColumn]) -> None:
        """Add a batch."""
        first, count = self.part.first, self.records.per_record
        records = [divmod(sample.record - first, count) for sample in samples]
        places = [(int(self.keys[record]), variant) for record, variant in records]
        self.file.add(self._group_names[self._groups[records[0][0]]], places, samples, columns)

    def finish(self, files: int) -> str:
        """Write the index, given how many files all ranks have written, and return a report."""
        contents = StoreContents(self.storage, self.folder, self.records.per_record)
        if (seen := sum(file["name"].startswith(self.prefix) for file in contents.files)) < files:
            raise LitDataError(
                f"The ranks wrote {files} files to {self.folder}, and rank 0 sees {seen}. Gather "
                "them in a folder or URL that all nodes see, and run the sweep again there."
            )
        stored = contents.write_index(self.records.inner, self.keys, self._origin)
        news = "" if files else " Nothing was encoded: for other features, choose another folder."
        return for_message(f"{self.folder} has {stored:,} of {len(self.keys):,} samples.{news}")

    def _require_alike(self, found: StoreSettings, wanted: StoreSettings) -> None:
        found.require(wanted.recipe, self.folder)
        if found.variants != wanted.variants:
            raise LitDataError(
                f"{self.folder} was begun with `variants={found.variants}`, not {wanted.variants}. "
                "Keep that number, or write to another folder."
            )
        if None not in (found.weights, wanted.weights) and found.weights != wanted.weights:
            warn(
                f"{self.folder} was begun by a model with other weights, and what it holds is "
                "not encoded again. If this is another model, stop and write to another folder."
            )


def _settings_if_begun(storage: Storage, folder: str) -> StoreSettings | None:
    return StoreSettings.read(storage, folder) if _has_files(storage, folder) else None


def _has_files(storage: Storage, folder: str) -> bool:
    names = list_folder(storage, folder).files if storage.exists(folder, fresh=True) else []
    return any(name != SETTINGS_NAME and not name.endswith(".partial") for name in names)
