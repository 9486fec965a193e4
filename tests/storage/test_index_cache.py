import multiprocessing
import os
import pickle
import signal
import time
from functools import partial
from itertools import count

import numpy as np
import pytest

from lit_data import LitDataError, LitDataWarning
from lit_data.storage.files import Storage
from lit_data.storage.indexes import cached_index
from lit_data.storage.packed import PackedIndex, pack_strings

WORDS = ["", "one", "zwölf", "\udcff"]


class Source:
    def __init__(self, folder):
        self.path, self.log = folder / "source.txt", folder / "builds"
        self.path.write_text("7")
        self.log.touch()
        self.storage = Storage(cache_dir=folder / "cache")

    def index(self, during_build=lambda: None):
        def build():
            with self.log.open("a") as log:
                log.write("x")
            during_build()
            numbers = np.full((5000, 2), int(self.path.read_text()))
            arrays = {"numbers": numbers, **pack_strings("words", WORDS), "none": np.zeros((0, 4))}
            return PackedIndex(arrays, {"kind": "test"})

        return cached_index(self.storage, "test-1", build, files=[str(self.path)])

    def builds(self):
        return len(self.log.read_text())

    def cache_file(self):
        (path,) = self.storage.cache_dir.rglob("*.index")
        return path


@pytest.fixture
def source(tmp_path):
    return Source(tmp_path)


def test_an_index_is_built_once_and_pickles_as_its_path(source):
    source.index()
    pickled = pickle.dumps(source.index())
    index = pickle.loads(pickled)
    assert source.builds() == 1
    assert len(pickled) < 1000
    assert list(index.strings("words")) == WORDS
    assert (index["numbers"] == 7).all()
    assert (index["none"].shape, index.meta["kind"]) == ((0, 4), "test")


def test_a_changed_source_is_indexed_again_and_a_stale_copy_is_refused(source):
    stale = pickle.dumps(source.index())
    source.path.write_text("81")
    assert (source.index()["numbers"] == 81).all()
    with pytest.raises(LitDataError, match="rebuilt during this run"):
        pickle.loads(stale)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-100],
        lambda data: data[:9] + b"\xff" + data[10:],
        lambda data: data[:5000] + b"\x01" + data[5001:],
        lambda data: b"NOTOURS!" + data[8:],
    ],
    ids=["empty", "cut", "header", "content", "magic"],
)
def test_a_damaged_cache_is_rebuilt(source, damage):
    source.index()
    source.cache_file().write_bytes(damage(source.cache_file().read_bytes()))
    assert (source.index()["numbers"] == 7).all()
    assert source.builds() == 2


def test_processes_that_ask_at_once_build_once(source):
    fork = multiprocessing.get_context("fork")
    jobs = [fork.Process(target=source.index, args=(lambda: time.sleep(0.2),)) for _ in range(3)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert [job.exitcode for job in jobs] == [0, 0, 0]
    assert source.builds() == 1


def test_a_process_killed_while_building_blocks_no_one(source):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    job = multiprocessing.get_context("fork").Process(target=source.index, args=(die,))
    job.start()
    job.join()
    assert (source.index()["numbers"] == 7).all()


def test_an_unusable_cache_folder_warns_and_the_index_stays_in_memory(source):
    source.storage.cache_dir.write_text("a file is in the way")
    with pytest.warns(LitDataWarning, match="Cannot write to the cache folder"):
        index = source.index()
    assert list(pickle.loads(pickle.dumps(index)).strings("words")) == WORDS


def build_number(storage, numbers, **arguments):
    """Get an index, and tell which build it came from."""

    def build():
        return PackedIndex({}, {"build": next(numbers)})

    return cached_index(storage, "counter-1", build, **arguments).meta["build"]


def test_other_settings_get_their_own_index_and_another_revision_replaces_it(source):
    get = partial(build_number, source.storage, count(1))
    assert [get(settings=each) for each in "aba"] == [1, 2, 1]
    assert [get(settings="a", revision=each) for each in (1, 1, 2, 1)] == [3, 3, 4, 5]
    assert len(list(source.storage.cache_dir.rglob("*.index"))) == 2


def test_an_index_is_replaced_with_the_one_that_it_depends_on(source):
    get = partial(build_number, source.storage, count(1))
    assert [get(depends_on=[source.index()]) for _ in range(2)] == [1, 1]
    source.path.write_text("81")
    assert get(depends_on=[source.index()]) == 2
    assert len(list(source.storage.cache_dir.rglob("counter*.index"))) == 1


def test_nothing_is_cached_that_depends_on_an_index_in_memory_or_on_none(source):
    get = partial(build_number, source.storage, count(1))
    in_memory = [source.index(), PackedIndex({})]
    assert [get(depends_on=each) for each in (in_memory, in_memory, [], [])] == [1, 2, 3, 4]


@pytest.mark.parametrize(("shared", "builds"), [(True, [1, 1, 2]), (False, [1, 2, 3])])
def test_only_a_shared_index_of_the_same_revision_comes_from_another_node(tmp_path, shared, builds):
    found, numbers = [], count(1)
    for node, revision in enumerate("aab"):
        storage = Storage(cache_dir=tmp_path / str(node), index_dir=str(tmp_path / "shared"))
        found.append(build_number(storage, numbers, shared=shared, revision=revision))
    assert found == builds
