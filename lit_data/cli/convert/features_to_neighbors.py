"""Finding each image's nearest others by the cosine of a stored vector, in bounded memory.

An image comes first in its own list. Of a store with variants, the first is used.
"""

import json
import tempfile
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lit_data.arrays import Array
from lit_data.checks import PositiveInt, checked
from lit_data.cli.convert.conversion import local_output
from lit_data.cli.output import blaming_output, counted, show
from lit_data.errors import LitDataError, only
from lit_data.features.files import decode_fields
from lit_data.features.store import SETTINGS_NAME, FeatureStore, StoreSettings
from lit_data.parallel import thread_map
from lit_data.progress import progress_bar
from lit_data.storage.files import Storage, join, publish, resolve

_QUERIES, _CANDIDATES = 1024, 16384  # A block of their cosines takes 64 MiB.


def features_to_neighbors(features: str, field: str, out: str, count: int = 30) -> None:
    """Write the `neighbors` file of RegionDistillDataModule from a stored vector for each image.

    Args:
        features: The folder or URL that a FeatureWriter has filled from that DataModule's sweep.
        field: The name under which `predict_step` returned the vectors.
        out: A new local JSON file.
        count: How many of the nearest by cosine each image gets, itself included.
    """
    checked("count", count, PositiveInt)
    output = local_output(out, "file")
    if output.exists():
        raise LitDataError(f"{output} exists already. Remove it, or choose another file.")
    store = _open(Storage(), resolve(features), field)
    with blaming_output(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=output.parent) as scratch:
            ids = []
            for image_id, vector in _unit_vectors(store, field):
                ids.append(image_id)
                scratch.write(vector.numpy().tobytes())
            scratch.flush()
            _require_distinct(ids, store)
            vectors = np.memmap(scratch, np.float32, "r").reshape(len(ids), -1)
            count = min(count, len(ids))
            with publish(output) as draft, draft.open("w") as file:
                for own, nearest in enumerate(_nearest(vectors, count)):
                    line = f"{json.dumps(str(ids[own]))}: {json.dumps([ids[n] for n in nearest])}"
                    file.write(f"{',' if own else '{'}\n{line}")
                file.write("\n}\n")
    show(f"Wrote the {count} nearest of {counted(len(ids), 'image')} to {output}")


def _open(storage: Storage, features: str, field: str) -> FeatureStore:
    folder = join(features, "train")
    if (settings := StoreSettings.read(storage, folder)) is None:
        raise LitDataError(
            f"{features} holds no training features: there is no {join(folder, SETTINGS_NAME)}. "
            "Give the folder that `FeatureWriter` was given."
        )
    store = FeatureStore.open(storage, folder, settings)
    if field not in store.features:
        raise LitDataError(f"{folder} has no {field!r}. --field is one of {list(store.features)}.")
    if store.features[field]["ragged"]:
        raise LitDataError(f"{field!r} was stored as lists. Store one vector for each image.")
    return store


def _unit_vectors(store: FeatureStore, field: str) -> Iterator[tuple[int | str, Tensor]]:
    total = store.index.meta["swept"]
    found = thread_map(lambda entry: only(store.read_all([entry], [0], [field])), range(total))
    for stored in progress_bar("Reading", "vectors", found, total):
        vector, image_id = stored.features[field], decode_fields(stored.row.fields).get("image_id")
        if image_id is None:
            raise LitDataError(
                f"The samples in {store.folder} have no `image_id`. Sweep a "
                "RegionDistillDataModule on the annotations that the neighbours are for."
            )
        if vector.squeeze().ndim > 1:
            raise LitDataError(
                f"{field!r} has shape {list(vector.shape)}. Store one vector for each image, "
                "such as the class token or the mean of the patches."
            )
        if not (vector.float().isfinite().all() and vector.any()):
            raise LitDataError(
                f"{field!r} of image {image_id} is zero or not finite, and so has no cosine. "
                "Check the encoder and its `precision`."
            )
        yield image_id, functional.normalize(vector.flatten().double(), dim=0).float()


def _require_distinct(ids: list[int | str], store: FeatureStore) -> None:
    if len(set(ids)) < len(ids):
        raise LitDataError(f"Several samples in {store.folder} share an `image_id`. Give each one.")


def _nearest(vectors: Array, count: int) -> Iterator[list[int]]:
    """Yield the rows that are nearest to each in turn, keeping the best of each block."""
    for start in progress_bar("Searching", "blocks", range(0, len(vectors), _QUERIES)):
        queries = torch.tensor(vectors[start : start + _QUERIES])
        best, rows = torch.empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.int64)
        for first in range(0, len(vectors), _CANDIDATES):
            cosines = queries @ torch.tensor(vectors[first : first + _CANDIDATES]).T
            cosines.diagonal(start - first).fill_(2)  # Itself, even before its duplicates.
            top = cosines.topk(min(count, cosines.shape[1]))
            best, rows = torch.cat([best, top.values], 1), torch.cat([rows, top.indices + first], 1)
            best, places = best.topk(min(count, best.shape[1]))
            rows = rows.gather(1, places)
        yield from rows.tolist()
