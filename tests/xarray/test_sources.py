"""The stores and arrays of other libraries as sources, and what tells a rerun that each has changed."""

import json
import os
import pickle

import dask.array as da
import fsspec
import icechunk
import numpy as np
import pytest
import xarray as xr
import zarr
from kerchunk.combine import MultiZarrToZarr
from kerchunk.hdf import SingleHdf5ToZarr
from zarr.storage import FsspecStore, LocalStore, MemoryStore, WrapperStore, ZipStore

import arrayflow as af
from tests.xarray.cases import assert_equal_to_rounding, stored_result, weather

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Consolidated metadata")
CHUNKS = {name: {"chunks": (10, 6, 8)} for name in "tuv"}
STORES = {
    "local": lambda: LocalStore("in.zarr"),
    "memory": MemoryStore,
    "wrapped": lambda: WrapperStore(LocalStore("in.zarr")),
    "fsspec": lambda: FsspecStore.from_url(f"file://{os.getcwd()}/in.zarr", {"auto_mkdir": True}),
    "fsspec's memory": lambda: FsspecStore.from_url(f"memory://{os.getcwd()}/in.zarr"),
}


def daily(source, **options):
    return af.open_dataset(source, **options).t.resample(time="1D").mean()


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("kind", STORES)
def test_a_zarr_store_and_an_edit_of_it(kind, zarr_format):
    store, data = STORES[kind](), weather(40)
    data.to_zarr(store, group="run/one", zarr_format=zarr_format, encoding=CHUNKS)
    group = zarr.open_group(store, path="run/one")
    for source, options in ((store, {"group": "run/one"}), (group, {})):
        xr.testing.assert_identical(af.open_dataset(source, **options).compute(), data)
    plan = af.plan.copy(group["u"], "u.zarr", block=(10, 6, 8))
    assert (plan.run().tasks_run, plan.run().tasks_run) == (4, 0)
    group["u"][35] = data.u[35] = 7
    assert af.plan.copy(group["u"], "u.zarr", block=(10, 6, 8)).run().tasks_run == 1
    np.testing.assert_array_equal(plan.output.read(), data.u)
    np.testing.assert_array_equal((af.lazy(group["u"]) + group["v"]).read(), data.u + data.v)


def test_a_zip_store_with_shards():
    values = np.arange(64).reshape(8, 8)
    with ZipStore("a.zip", mode="w") as store:
        zarr.create_array(store, data=values, chunks=(2, 2), shards=(4, 4))
    with ZipStore("a.zip") as store:
        array = af.open(zarr.open_array(store, mode="r"))
        np.testing.assert_array_equal(array[1:3, 5:].read(), values[1:3, 5:])
        with pytest.raises(af.ArrayflowError, match="can only be read"):
            af.open(store, "r+")


def test_two_stores_with_one_path_are_two_arrays():
    one, two = (zarr.create_array(MemoryStore(), name="a", data=np.full(4, n)) for n in (1, 2))
    assert (af.lazy(two) - af.lazy(one)).read().tolist() == [1] * 4


def test_icechunk_snapshots():
    repository, data = icechunk.Repository.create(icechunk.local_filesystem_storage("repo")), weather(44)
    session = repository.writable_session("main")
    data.isel(time=slice(40)).to_zarr(session.store, consolidated=False, encoding=CHUNKS)
    xr.testing.assert_identical(af.open_dataset(session).compute(), data.isel(time=slice(40)))
    first = session.commit("twenty days")
    stored_result(daily(repository.readonly_session("main")))
    again = stored_result(daily(repository.readonly_session("main").store))[0]
    assert (again.tasks_run, again.bytes_read) == (0, 0)

    session = repository.writable_session("main")
    data.isel(time=slice(40, None)).to_zarr(session.store, consolidated=False, append_dim="time")
    zarr.open_array(session.store, path="t")[0] = data.t[0] = 1
    session.commit("two more days, and a correction")
    new, old = repository.readonly_session("main"), repository.readonly_session(snapshot_id=first)
    assert_equal_to_rounding(stored_result(daily(new))[1], data.t.resample(time="1D").mean())
    change = pickle.loads(pickle.dumps(af.open_dataset(new).t - af.open_dataset(old).t))
    assert_equal_to_rounding(change.compute(), data.t - weather(40).t)


def references(data, days):
    singles = []
    for day in range(days):
        if not os.path.exists(path := os.path.abspath(f"day{day}.nc")):
            encoding = {"t": {"zlib": True, "shuffle": True}, "time": {"units": "hours since 2020-01-01"}}
            data.isel(time=slice(2 * day, 2 * day + 2)).to_netcdf(path, engine="h5netcdf", encoding=encoding)
        with open(path, "rb") as file:
            singles.append(SingleHdf5ToZarr(file, path, inline_threshold=100).translate())
    return MultiZarrToZarr(
        singles, concat_dims=["time"], identical_dims=["lat", "lon", "zone"], inline_threshold=0
    ).translate()


def saved(document, name="refs.json"):
    with open(name, "w") as file:
        json.dump(document, file)
    return name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["dict", "json", "parquet"])
def test_references(form):
    source = references(data := weather(8), 4)
    if form == "parquet":
        from fsspec.implementations.reference import LazyReferenceMapper

        table = LazyReferenceMapper.create("refs.parq", fs=fsspec.filesystem("file"), record_size=3, engine="pyarrow")
        for key in sorted(source["refs"]):
            table[key] = source["refs"][key]
        table.flush()
    source = {"dict": source, "json": saved(source), "parquet": "refs.parq"}[form]
    xr.testing.assert_equal(pickle.loads(pickle.dumps(af.open_dataset(source))).compute(), data)
    assert af.plan.copy(source, "copy.zarr").run().tasks_run
    assert af.plan.copy(source, "copy.zarr").run().bytes_read == 0
    xr.testing.assert_equal(xr.open_zarr("copy.zarr").load(), data)


@pytest.mark.filterwarnings("ignore")
def test_a_new_day_of_references_is_all_that_is_read():
    data, options = weather(22), {"block": {"time": 1}, "chunks": {"time": 1}}
    first = stored_result(daily(saved(references(data, 10))), **options)[0]
    second, found = stored_result(daily(saved(references(data, 11))), **options)
    assert second.bytes_read < first.bytes_read / 4
    assert_equal_to_rounding(found, data.t.resample(time="1D").mean())
    os.remove("day3.nc")
    with pytest.raises(af.ArrayflowError, match=r"day3.nc, which does not exist"):
        daily("refs.json").compute()


@pytest.mark.parametrize("text", ["[1]", "{", '{"a": 1}', ""])
def test_json_that_is_no_references(text):
    with open("other.json", "w") as file:
        file.write(text)
    with pytest.raises(af.ConfigError, match="holds no kerchunk references"):
        af.open_dataset("other.json")


def test_two_reference_urls_are_two_arrays():
    def array(byte):
        meta = {"shape": [1], "chunks": [1], "dtype": "|u1", "compressor": None, "filters": None, "order": "C"}
        found = {"a/.zarray": json.dumps({**meta, "fill_value": 0, "zarr_format": 2}), "a/0": byte}
        return af.lazy("reference://a", storage_options={"fo": found})

    assert (array("c") - array("a")).read().tolist() == [2]


LOADED = []


def counted(chunks):
    def load(block_id=None):
        LOADED.append(block_id)
        return np.full((2, 3), float(block_id[0]))

    LOADED.clear()
    data = da.map_blocks(load, chunks=((2,) * chunks, (3,)), meta=np.empty((0, 0)))
    return xr.Dataset({"t": (("time", "x"), data)})


def test_a_dask_source_is_optimised_once_and_each_chunk_is_loaded_once(monkeypatch):
    source, calls, optimise = counted(200) * 2 + 1, [], da.Array.__dask_optimize__
    monkeypatch.setattr(
        da.Array, "__dask_optimize__", staticmethod(lambda *a, **k: calls.append(1) or optimise(*a, **k))
    )
    found = stored_result(source, block={"time": 4})[1]
    assert (len(LOADED), len(calls)) == (200, 1)
    xr.testing.assert_equal(found, source.compute())


@pytest.mark.parametrize("key", [np.s_[3:17:3, ::-1], np.s_[::-2, 1], np.s_[5:5], np.s_[7, 2]])
def test_parts_of_a_dask_operand(key):
    values = np.arange(60.0).reshape(20, 3)
    np.testing.assert_array_equal(af.lazy(da.from_array(values, ((1, 7, 12), (2, 1))))[key].read(), values[key])


def test_a_dask_source_whose_chunks_all_need_each_other_warns():
    source = counted(40)
    af.plan.copy(source.rolling(time=2).mean(), "near.zarr")
    with pytest.warns(UserWarning, match="af.open_dataset"):
        af.plan.copy(source - source.mean("time"), "anomaly.zarr")
    assert not LOADED
