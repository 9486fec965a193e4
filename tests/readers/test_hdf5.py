import h5py
import numpy as np
import pytest

from lit_data.errors import BadSampleError, LitDataError
from lit_data.readers.array_files import Hdf5Arrays
from lit_data.storage.files import Storage
from tests.servers import http_server  # noqa: F401

VALUES = np.arange(6, dtype=">f4").reshape(2, 3)


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["big-endian é"] = VALUES
        file["link"] = h5py.SoftLink("big-endian é")
        file.create_group("group")
        file["text"] = "a"
        file["type"] = np.dtype("f4")
        file["null"] = h5py.Empty("f4")
        file["dangling"] = h5py.SoftLink("nowhere")
        file["circle"] = h5py.SoftLink("circle")
        file.create_dataset("unwritten", (2, 3), "f4")
    return tmp_path / "a.h5"


@pytest.mark.parametrize("name", ["big-endian é", "link"])
def test_an_array_comes_in_the_machines_byte_order(path, name):
    array = Hdf5Arrays(Storage(), str(path)).read(name)
    assert (array.dtype, array.tolist()) == (np.float32, VALUES.tolist())


@pytest.mark.parametrize(
    "name", ["group", "text", "type", "null", "dangling", "circle", "unwritten", "absent"]
)
def test_what_is_no_array_of_numbers_is_a_bad_sample(path, name):
    with pytest.raises(BadSampleError, match=rf"a\.h5:{name}: unreadable HDF5 entry"):
        Hdf5Arrays(Storage(), str(path)).read(name)


def test_a_cut_or_damaged_file_is_named(path):
    with h5py.File(path, "w") as file:
        file["a"] = VALUES
    whole = path.read_bytes()
    for content in (whole[: len(whole) // 2], whole.replace(b"SNOD", b"????")):
        path.write_bytes(content)
        with pytest.raises(LitDataError, match=r"Cannot open .*a\.h5 as HDF5"):
            Hdf5Arrays(Storage(), str(path)).names()


def test_an_outage_is_no_bad_sample(path, http_server, monkeypatch):  # noqa: F811
    arrays = Hdf5Arrays(Storage(), f"{http_server.serve(path.parent)}/a.h5")
    assert arrays.read("link").tolist() == VALUES.tolist()

    def fail(*_):
        raise ConnectionResetError

    monkeypatch.setattr("lit_data.storage.remote.RETRY_DELAYS", ())
    monkeypatch.setattr("fsspec.spec.AbstractBufferedFile.read", fail)
    with pytest.raises(LitDataError, match="Check the connection") as raised:
        arrays.read("link")
    assert not isinstance(raised.value, BadSampleError)
