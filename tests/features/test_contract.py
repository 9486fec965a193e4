"""The loader's promises hold with features, of which some are missing."""

from lit_data.testing.captioned import draw_items, write_webdataset
from tests.contract import loader_contract
from tests.features.support import AUGMENTED, captioned, write

OPTIONS = {"val_fraction": 0.25, "caption_dropout": 0.2, "shard_window": 2, **AUGMENTED}


def write_store(folder):
    shards = write_webdataset(folder / "shards", draw_items(48))
    narrow = captioned(shards, filters=[("aesthetic", ">", 4.3)], **OPTIONS)
    write(narrow, folder / "features", ("train", "val"), variants=3)
    return folder


def make(folder, **arguments):
    return captioned(folder / "shards", features=folder / "features", **OPTIONS | arguments)


TestWithImages = loader_contract(write_store, make, whole=True)
