"""Arrays and plans on remote stores, when nothing goes wrong."""

import gzip
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage as ndi
import tensorstore as ts
import tifffile
import zarr
from fsspec.registry import known_implementations

import arrayflow as af
from arrayflow.stores import ABSENT, open_store
from tests.servers import BUCKET, Server, Web
from tests.support import assert_same, counting, downsampled, files, noise, python, read_by_all, stored

on = pytest.mark.on
pytestmark = on("gcs", "moto")
OPT_IN = {"unconditional_writes": True}


@pytest.mark.parametrize("storage", [{"format": "zarr2"}, {"shards": (8, 6)}], ids=["v2", "shards"])
def test_zarr_python_reads_what_we_write_and_the_reverse(place, storage):
    from gcsfs.core import GCSFileSystem
    from s3fs import S3FileSystem

    values = noise((10, 11), "int16")
    stored(values, (4, 3), f"{place.url}/ours", **storage)
    system = (GCSFileSystem if place.kind == "gcs" else S3FileSystem)(use_listings_cache=False, **place.options)
    path = place.url.partition("://")[2]
    system.get(f"{path}/ours", "ours", recursive=True)
    assert_same(read_by_all("ours"), values)
    format = 2 if "format" in storage else 3
    zarr.create_array("theirs", data=values, chunks=(4, 3), shards=storage.get("shards"), zarr_format=format)
    system.pipe({f"{path}/{name}": data for name, data in files("theirs").items()})
    assert_same(af.open(f"{place.url}/theirs")[1:9, ::-2].read(), values[1:9, ::-2])


@on("gcs")
def test_a_large_object_keeps_its_condition_and_gives_its_version(place):
    store, data = open_store(place.url), bytes(51 * 2**20)
    version = store.put("k", data, expect=ABSENT)
    with pytest.raises(af.ConflictError):
        store.put("k", data, expect=ABSENT)
    store.delete("k", expect=version)


@on("minio")
def test_a_large_s3_object_keeps_its_condition(place):
    store = open_store(place.url)
    version = store.put("k", b"small", expect=ABSENT)
    with pytest.raises(af.ConflictError):
        store.put("k", bytes(101 * 2**20), expect="0" * 32)
    assert store.head("k").version == version


@on("gcs")
def test_an_object_that_gcs_inflates_is_read_in_ranges(place):
    name = place.url.removeprefix(f"gs://{BUCKET}/")
    place.server.backend.store(name, gzip.compress(b"0123456789"), {"contentEncoding": "gzip"})
    assert open_store(place.url).get("", slice(2, 5))[1:] == (10, None, b"234")


def test_versions_come_from_listings_or_else_one_by_one(place):
    plan = af.plan.copy(stored(counting(4, 4), 1, f"{place.url}/a"), f"{place.url}/b", block=4)
    plan.run()
    place.server.reset()
    assert plan.status().done == 1
    assert (len(place.server.requests("list")), place.server.requests("stat|read", "/c/")) == (2, [])
    place.server.inject(403, "list", times=99)
    assert plan.status().done == 1
    assert len(place.server.requests("stat", "/c/")) == 32


@on("gcs")
def test_new_chunks_take_one_request_each_and_a_rival_among_them_is_overwritten(place):
    array = af.create(place.url, 32, dtype="int32", chunks=2)
    place.server.inject(lambda do: (array[6].write(-1), do())[1], "write", "/c/3$")
    array[...] = counting(32)
    assert {request.name[-3:] for request in place.server.requests("stat", "/c/")} == {"c/3"}
    assert_same(array.read(), counting(32))


def test_a_handle_works_in_forked_children(place):
    """Case 26."""
    stored(counting(8), 2, place.url)
    script = f"""if True:
        import multiprocessing, arrayflow as af
        array = af.open({place.url!r}, "r+", storage_options={place.options!r})
        array.read()
        def add(i): array[i].update(lambda value: value + 10)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(add, range(0, 8, 2))
        print(array.read().tolist())
    """
    assert python("-c", script).stdout.strip() == "[11, 2, 13, 4, 15, 6, 17, 8]"


def test_places_that_are_refused(place):
    scheme = place.url[:2]
    stored(counting(2), 2, f"{place.url}/scan.zarr")
    for error, match, call in [
        (af.NotFoundError, "did you mean 'scan.zarr'", lambda: af.open(f"{place.url}/scna.zarr")),
        (af.ArrayflowError, "no bucket", lambda: af.create(f"{scheme}://nowhere/a", 2, dtype="uint8")),
        (af.NotFoundError, "no bucket", lambda: af.open(f"{scheme}://nowhere/a")),
        (af.ConfigError, "bucket's name", lambda: af.open(f"{scheme}://")),
        (af.ConfigError, r"'\.\.'", lambda: af.open(f"{place.url}/x/../scan.zarr")),
        (af.ConfigError, "two slashes", lambda: af.create(Path(place.url), 2, dtype="uint8")),
        (af.ConfigError, "must be a dict", lambda: af.open(place.url, storage_options="anon")),
        (af.StoreError, "whole bucket", lambda: af.create(f"{scheme}://{BUCKET}", 2, dtype="uint8", overwrite=True)),
        (af.ExistsError, "exists", lambda: af.create(f"{place.url}//scan.zarr/", 2, dtype="uint8")),
        (af.PlanError, "overlaps", lambda: af.plan.copy(f"{place.url}/scan.zarr", place.url, overwrite=True)),
    ]:
        with pytest.raises(error, match=match):
            call()
    assert af.open(f"{place.url}/scan.zarr").read().tolist() == [1, 2]


@on("moto")
def test_one_name_on_two_servers_is_not_taken_for_one_array(place, minio_server):
    source = stored(counting(2), 2, place.url, storage_options=place.options)
    with pytest.raises(af.PlanError, match="different endpoints"):
        af.plan.map_blocks(np.negative, source, place.url, storage_options=minio_server.options)


@pytest.mark.parametrize("package", ["gcsfs", "s3fs"])
def test_a_missing_extra_is_named(package):
    url = f"{'gs' if package == 'gcsfs' else 's3'}://bucket/a"
    done = python("-c", f"import sys, arrayflow; sys.modules[{package!r}] = None; arrayflow.open({url!r})", check=False)
    assert f"arrayflow[{package[:-2]}]" in done.stderr


def test_an_image_is_read_over_http_by_ranges():
    values = noise((32, 32))
    af.plan.pyramid(values, "a b.ome.zarr", levels=2, chunks=4, shards=16, voxel_size=3).run()
    with Server(Web(".")) as server:
        level = af.open(f"{server.url}/a%20b.ome.zarr", level=1)
        theirs = ts.open({"driver": "zarr3", "kvstore": f"{server.url}/a%20b.ome.zarr/1"}).result().read().result()
        server.reset()
        assert_same(level[:4, :4].read(), theirs[:4, :4])
        assert (level.voxel_size, [request.status for request in server.requests(name="/c/")]) == ((6, 6), [206, 206])
        for write in (
            lambda: af.open(level.url, "r+"),
            lambda: af.create(f"{server.url}/b", 2, dtype="uint8"),
            lambda: af.plan.copy(values, f"{server.url}/b"),
            lambda: af.plan.pyramid(f"{server.url}/a%20b.ome.zarr", levels=3),
        ):
            with pytest.raises(af.ConfigError, match="read-only"):
                write()
        with pytest.raises(af.NotFoundError, match="check the path"):
            af.open(f"{server.url}/nothing")


@pytest.mark.parametrize("validator", ["ETag", None])
def test_an_edit_behind_a_web_server_is_noticed(validator):
    source = stored(counting(8), 2, "a.zarr")
    with Server(Web(".", validator=validator)) as server:
        plan = af.plan.copy(f"{server.url}/a.zarr", "b.zarr")
        assert (plan.run().tasks_run, plan.run().tasks_run) == (4, 0)
        source[5] = 0
        assert plan.run().tasks_run == 1
    assert_same(read_by_all("b.zarr"), source.read())


@pytest.mark.parametrize("name", ["c.npy", "f.npy", "raw.tif", "tiles.tif", "unnamed"])
def test_a_remote_file_is_read_by_region(name):
    values = noise((6, 500, 400), "uint16")
    if name.endswith("npy"):
        np.save(name, np.asarray(values, order=name[0].upper()))
    else:
        tifffile.imwrite(name, values, **{"tile": (64, 64), "compression": "zlib"} if "tiles" in name else {})
    with Server(Web(".")) as server:
        array = pickle.loads(pickle.dumps(af.open(f"{server.url}/{name}")))
        assert_same(array[::-2, 3:490:7, 1:].read(), values[::-2, 3:490:7, 1:])
        server.reset()
        assert_same(array[2:4, 10:20, 30:40].read(), values[2:4, 10:20, 30:40])
        assert sum(request.sent for request in server.log) < values.nbytes / 20
        server.inject(lambda do: (os.truncate(name, values.size), do())[1], "read")
        with pytest.raises(af.ConflictError, match="changed while"):
            array.read()


def test_a_cache_in_a_url_hides_no_edit(tmp_path):
    source = stored(counting(2), 2, "a.zarr")
    plan = af.plan.copy(f"simplecache::file://{tmp_path}/a.zarr", "b.zarr")
    plan.run()
    source[0] = 9
    plan.run()
    assert read_by_all("b.zarr").tolist() == [9, 2]


def test_urls_that_differ_in_their_query_are_different_sources():
    with Server(Web(".", validator="Last-Modified")) as server:
        for number in (1, 2):
            np.save("a.npy", [number])
            os.utime("a.npy", (0, 0))
            af.plan.copy(f"{server.url}/a.npy?id={number}", "b.zarr").run()
            assert read_by_all("b.zarr").tolist() == [number]


def test_a_zip_is_a_source(tmp_path):
    values = noise((16, 16))
    af.plan.pyramid(values, "a.ome.zarr", levels=2, chunks=4, shards=8).run()
    shutil.make_archive("packed", "zip", ".", "a.ome.zarr")
    level = af.open("zip://a.ome.zarr::packed.zip", level=1)
    assert level.url == f"zip://a.ome.zarr/1::file://{tmp_path}/packed.zip"
    plan = af.plan.copy(level, "b.zarr")
    assert (plan.run().tasks_run, plan.run().tasks_run) == (1, 0)
    assert_same(read_by_all("b.zarr"), downsampled(values, (2, 2), "mean")[0])
    af.open("a.ome.zarr", "r+", level=1)[...] = 7
    os.replace(shutil.make_archive("next", "zip", ".", "a.ome.zarr"), "packed.zip")
    assert (plan.run().tasks_run, read_by_all("b.zarr").mean(), level.read().mean()) == (1, 7, 7)
    with pytest.raises(af.ArrayflowError, match=r"absent\.zip"):
        af.open("zip://a.ome.zarr::absent.zip")


def test_a_store_without_conditions_takes_whole_objects_once_the_user_opts_in(tmp_path):
    values = noise((10, 10))
    source = stored(values, 4)
    url = f"dir://out/%s::{tmp_path}"
    with pytest.raises(af.PlanError, match="unconditional_writes"):
        af.plan.copy(source, url % "a")
    labels = af.plan.segment(source, url % "labels", threshold=128, storage_options=OPT_IN)
    plan = af.plan.together(labels, af.plan.pyramid(source, url % "image", levels=2, storage_options=OPT_IN))
    assert (plan.run().tasks_run > 0, plan.run().tasks_run, plan.verify().ok) == (True, 0, True)
    np.testing.assert_array_equal(read_by_all("out/labels"), ndi.label(values >= 128)[0])

    array = af.create(url % "image", like=source, overwrite=True, storage_options=OPT_IN)
    array[4:, :8] = 7
    before = files("out")
    for write in (
        lambda: array[:6].write(1),
        lambda: array.update(np.negative),
        lambda: array.attrs.update(a=1),
        lambda: af.plan.map_blocks(np.negative, array, array),
        lambda: af.plan.copy(source, array, region=np.s_[:, :5]),
    ):
        with pytest.raises(af.ConfigError, match="no conditional writes"):
            write()
    assert files("out") == before
    assert read_by_all("out/image").sum() == 7 * 6 * 8


def test_a_protocol_whose_package_is_missing(monkeypatch):
    known = {"class": "no_such_package.System", "err": "Install no_such_package"}
    monkeypatch.setitem(known_implementations, "odd", known)
    with pytest.raises(af.ConfigError, match="Install no_such_package"):
        af.open("odd://a")
