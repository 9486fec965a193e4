import multiprocessing
from dataclasses import replace

import pytest

from lit_data import LoaderOptions
from lit_data.testing.subject import write_subject_data
from tests.contract import loader_contract
from tests.families.subject.support import STREAMING_WARNING, make_subject

pytestmark = pytest.mark.filterwarnings(STREAMING_WARNING)
SPLITS = (0.6, 0.2, 0.2)


def write(folder):
    return write_subject_data(folder, shards=5, accepted=7)


def write_even(folder):
    """Shards that fill their batches exactly, so that even a streamed pass has each sample once."""
    return write_subject_data(folder, shards=5, accepted=6, style="coco")


def make_indexed(files, **arguments):
    return make_subject(files.shards, backgrounds=files.backgrounds, splits=SPLITS, **arguments)


def make_streaming(files, loader=None, **arguments):
    # The suite takes an epoch for a pass, which is nine batches shared by the ranks.
    steps = 4 if multiprocessing.parent_process() else 9
    options = {
        "streaming": True,
        "shard_window": 2,
        "loader": replace(loader or LoaderOptions(), steps_per_epoch=steps),
    }
    return make_subject(files.shards, splits=SPLITS, **options, **arguments)


TestIndexed = loader_contract(write, make_indexed)
TestStreaming = loader_contract(write_even, make_streaming, whole=True)
