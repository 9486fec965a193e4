"""No single flipped bit or cut of a cache file goes unnoticed."""

import io
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_data.storage.cache_folder import CheckedCopy, DamageError, open_checked, write_sums
from lit_data.storage.packed import PackedIndex

BLOCK = 2**14
CONTENT = random.Random(0).randbytes(3 * BLOCK + 5)
places = st.builds(
    lambda block, step: max(0, block * BLOCK + step), st.integers(0, 4), st.integers(-9, 9)
)


def test_every_bit_of_an_index_is_covered(tmp_path):
    file, path = io.BytesIO(), tmp_path / "a.index"
    PackedIndex({"numbers": np.arange(3)}).write(file)
    path.write_bytes(sound := file.getvalue())
    assert PackedIndex.open(path)["numbers"].tolist() == [0, 1, 2]
    with path.open("r+b", buffering=0) as stored:  # Truncating it each time would sync the disk.
        for bit in range(8 * len(sound)):
            stored.seek(0)
            stored.write((int.from_bytes(sound) ^ 1 << bit).to_bytes(len(sound)))
            assert PackedIndex.open(path) is None, bit


@pytest.fixture(scope="module")
def copy_of(tmp_path_factory):
    """Open some content as if it were a copy of `CONTENT`."""
    folder = tmp_path_factory.mktemp("copies")
    (folder / "sound").write_bytes(CONTENT)
    write_sums(folder / "sound", folder / "sums")

    def copy_of(content):
        path = folder / "copy"
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        return CheckedCopy(path, folder / "sums")

    return copy_of


@settings(max_examples=60)
@given(places, st.booleans(), st.lists(st.tuples(places, places | st.just(-1)), max_size=4))
def test_a_damaged_copy_reads_as_the_sound_file(copy_of, place, cut, reads):
    place %= len(CONTENT)
    rest = b"" if cut else bytes([CONTENT[place] ^ 1]) + CONTENT[place + 1 :]
    damaged, plain = copy_of(CONTENT[:place] + rest), io.BytesIO(CONTENT)
    assert not damaged.is_sound()
    with open_checked(damaged, lambda: copy_of(CONTENT)) as file:
        for start, size in reads:
            file.seek(start), plain.seek(start)
            assert (file.read(size), file.tell()) == (plain.read(size), plain.tell())
        assert file.seek(0, io.SEEK_END) == len(CONTENT)


def test_a_disk_that_spoils_every_copy_ends_in_an_error(copy_of):
    file = open_checked(copy_of(b"x"), lambda: copy_of(b"y"))
    with file, pytest.raises(DamageError, match=r"copy is damaged\. Check the disk"):
        file.read()
