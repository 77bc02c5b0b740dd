import multiprocessing
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import arrayflow as af
from tests.support import assert_same, counting, files, noise, python, shapes, storage, stored


@given(st.data(), shapes(0, 4))
def test_chains_of_views_read_and_write_like_numpy(data, shape):
    model = counting(*shape)
    array = stored(model, **data.draw(storage(len(shape))))
    view, expected = array, model
    for _ in range(3):
        key = data.draw(basic_indices(expected.shape, allow_newaxis=True, allow_ellipsis=False))
        key = (*(key if isinstance(key, tuple) else (key,)), ...)
        order = data.draw(st.permutations(range(expected[key].ndim)))
        view, expected = view[key].transpose(order), expected[key].transpose(order)
        assert_same(np.asarray(view), expected)
    expected[...] = noise(expected.shape, "int32") // 2
    view.write(expected)
    assert_same(array.read(), model)
    view.update(lambda part: part + 1)
    expected += 1
    assert_same(array.read(), model)


@pytest.mark.parametrize("key", [4, -5, (0, 0, 0), (..., ...), 1.0, [0, 4], [True], "x"])
def test_bad_indices(key):
    with pytest.raises(IndexError):
        stored(counting(4, 5))[key]


def test_a_view_does_no_io_and_reads_only_its_chunks():
    array = stored(counting(8, 8), 2, "a.zarr")
    for path in Path("a.zarr/c").glob("[123]/*"):
        path.write_bytes(b"damaged")
    assert array[2:].shape == (6, 8)
    assert_same(array[1, ::3].read(), counting(8, 8)[1, ::3])


def test_views_keep_every_element_in_its_place():
    array = stored(counting(9, 8), dims=("y", "x"), origin=(-7, 13), voxel_size=(0.5, 2), translation=(10, 0))

    def positions(a, axis):
        return [a.translation[axis] + (a.origin[axis] + i) * a.voxel_size[axis] for i in range(a.shape[axis])]

    assert array[2:, 3:].origin == (-5, 16)
    for key in (np.s_[2:7], np.s_[1::3], np.s_[::-2]):
        assert positions(array[key], 0) == positions(array, 0)[key]
    assert array.isel(y=2).dims == ("x",)
    assert array.transpose("x", "y").voxel_size == (2.0, 0.5)
    assert_same(array.at[-7:-5, 14].read(), counting(9, 8)[:2, 1])
    assert_same(array[af.Box((-6, 13), (-5, 15))].read(), counting(9, 8)[1:2, :2])
    with pytest.raises(IndexError, match="outside -7:2"):
        array.at[-8:0]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 256),
        ("uint8", -1),
        ("uint8", 1.5),
        ("int32", np.nan),
        ("int64", np.uint64(2**63)),
        ("int64", 2.0**63),
        ("uint64", 2**70),
        ("float64", 2**53 + 1),
        ("float32", 1e300),
        ("float32", 1j),
        ("bool", 2),
        ("uint8", "text"),
        ("uint8", None),
    ],
)
def test_a_lossy_write_is_refused(dtype, value):
    array = af.create("a.zarr", 3, dtype=dtype)
    with pytest.raises(af.ConfigError, match=r"a\.zarr"):
        array[...] = value
    assert not array.read().any()


@pytest.mark.parametrize(
    ("dtype", "value"), [("uint8", 255.0), ("float32", 0.1), ("int64", -(2.0**63)), ("bool", 1), ("float32", -(2**63))]
)
def test_a_write_that_fits_is_cast(dtype, value):
    array = af.create("a.zarr", 3, dtype=dtype)
    array[...] = value
    assert_same(array.read(), np.full(3, value, dtype))


def test_astype_is_the_way_to_ask_for_loss():
    assert stored(np.array([300.7])).astype("int32").astype("uint8").read().tolist() == [44]


def test_all_fill_chunks_are_absent_unless_that_is_an_error():
    array = stored([1, 2, 3, 4], 2, "a.zarr")
    array[:2] = 0
    assert os.listdir("a.zarr/c") == ["1"]
    strict = af.open("a.zarr", "r+", missing="error")
    with pytest.raises(af.NotFoundError, match="c/0"):
        strict.read()
    strict[:2] = 0
    assert strict.read().tolist() == [0, 0, 3, 4]


def test_a_handle_does_not_outlive_its_array():
    array = stored(counting(4), url="a.zarr")
    stored(counting(4, dtype="float32"), url="a.zarr", overwrite=True)
    with pytest.raises(af.ConflictError, match="open it again"):
        array[...] = 1
    shutil.rmtree("a.zarr")
    with pytest.raises(af.NotFoundError):
        array.read()


def test_like_takes_after_a_view():
    model = stored(counting(8, 6), (2, 3), shards=(4, 6), dims="yx", voxel_size=2, compression="gzip", fill_value=3)
    made = af.create("b.zarr", like=model[2:].transpose(), dtype="float32")
    assert (made.shape, made.chunks, made.shards, made.dims) == ((6, 6), (3, 2), (6, 4), ("x", "y"))
    assert (made.origin, made.voxel_size, made.fill_value, made.compression) == ((0, 2), (2, 2), 3, "gzip:5")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunks": (2, 2, 2)}, "has 3 values"),
        ({"chunks": 0}, "at least 1"),
        ({"chunks": 2.5}, "whole numbers"),
        ({"chunks": 10**5}, "under 2 GB"),
        ({"chunks": 2, "shards": 3}, "whole chunks"),
        ({"shards": 4, "format": "zarr2"}, "no shards"),
        ({"chunk": 2}, "did you mean 'chunks'"),
        ({"dtype": "uint9"}, "not a NumPy type"),
        ({"dtype": object}, "cannot store dtype"),
        ({"format": "hdf5"}, "zarr3"),
        ({"compression": "zst"}, "did you mean 'zstd'"),
        ({"compression": "gzip:99"}, "0 to 9"),
        ({"fill_value": 300}, "fill_value"),
        ({"dims": ("x", "x")}, "different names"),
        ({"voxel_size": np.nan}, "finite"),
        ({"attrs": {"a": {1, 2}}}, "JSON"),
        ({"shape": (-1, 2)}, "at least 0"),
    ],
)
def test_a_bad_create_changes_nothing_even_with_overwrite(options, message):
    stored(counting(4), url="a.zarr")
    before = files()
    with pytest.raises(af.ConfigError, match=message):
        af.create("a.zarr", **{"shape": (4, 4), "dtype": "uint8", "overwrite": True, **options})
    assert files() == before


def test_open_and_create_refusals():
    stored(counting(4), url="scan.zarr")
    with pytest.raises(af.ExistsError, match="overwrite=True"):
        af.create("scan.zarr", 4, dtype="uint8")
    with pytest.raises(af.NotFoundError, match=r"did you mean 'scan\.zarr'"):
        af.open("scna.zarr")
    with pytest.raises(af.ConfigError, match=r"mode='r\+'"):
        af.open("scan.zarr")[0] = 1
    with pytest.raises(af.ConfigError, match="mode='w'"):
        af.open("scan.zarr", "w")
    with pytest.raises(af.ConfigError, match=r"shape \(3,\)"):
        af.open("scan.zarr", "r+")[:2] = [1, 2, 3]


def test_a_pickled_handle_works_from_another_directory():
    Path("view.pickle").write_bytes(pickle.dumps(stored(counting(6), 2, "a.zarr")[1::2]))
    code = "import os, pickle; view = pickle.load(open('view.pickle', 'rb')); os.chdir('/'); print(view.read())"
    assert python("-c", code).stdout.strip() == "[2 4 6]"


@pytest.mark.filterwarnings("ignore:.*use of fork.*may lead to deadlocks")
@pytest.mark.parametrize("dtype", ["int64", "M8[s]"])
def test_a_handle_survives_fork(dtype):
    """Case 26, on the fast path and through zarr."""
    values = counting(4, 256, 64, dtype=dtype)
    array = stored(values, (1, 128, 64))
    array.read()

    def child(row):
        array[row] = array[row, ::-1].read()

    children = [multiprocessing.get_context("fork").Process(target=child, args=(row,)) for row in range(4)]
    for process in children:
        process.start()
    for process in children:
        process.join()
    assert_same(array.read(), values[:, ::-1])


def test_errors_pickle_and_share_a_base():
    for name in ("Plan", "Config", "NotFound", "Exists", "Conflict", "CorruptData", "Store", "Task"):
        error = pickle.loads(pickle.dumps(getattr(af, f"{name}Error")("why")))
        assert isinstance(error, af.ArrayflowError)
        assert (type(error).__name__, str(error)) == (f"{name}Error", "why")


def test_importing_arrayflow_imports_nothing_heavy():
    loaded = set(python("-c", "import sys, arrayflow; arrayflow.plan; print(*sys.modules)").stdout.split())
    assert "arrayflow.plan" in loaded
    assert not loaded & {"zarr", "numba", "scipy", "dask", "apache_beam", "xarray", "tifffile", "fsspec", "pydantic"}
