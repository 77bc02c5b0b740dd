"""On a model of Windows. The test's own process makes the files, in the folder that stands for drive C:."""

import json
import os

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

import arrayflow as af
from arrayflow import checkpoint, samples
from tests.files import netcdf
from tests.servers import Server, Web
from tests.support import assert_same, files, stored
from tests.systems.programs import run

# A read in text mode would drop the 13 before a 10, and end at the 26.
VALUES = np.resize(np.array([13, 10, 26, 0, 7], "uint8"), (4, 6, 8))


@pytest.fixture(autouse=True)
def _drive():
    os.makedirs("C:/work")
    np.save("expected.npy", VALUES)
    stored(VALUES, (2, 3, 4), "C:/work/a.zarr", compression=None)


@pytest.mark.long
def test_every_module_imports():
    listed = """
        import importlib, pkgutil
        for module in pkgutil.walk_packages(af.__path__, "arrayflow."):
            # `compiled.load` imports these two, and goes on without them.
            if module.name not in ("arrayflow.__main__", "arrayflow.compiled.files", "arrayflow.compiled.memory"):
                print(importlib.import_module(module.name).__name__)
        assert not any(af.compiled.load())
        """
    assert {"arrayflow.stores.locks", "arrayflow.beam", "arrayflow.cli.jobs"} < set(run("windows", listed).split())


def test_every_spelling_of_a_path_names_one_array():
    stored(VALUES, 4, "server/share/a b.zarr")
    stored(VALUES, 4, "C:/top.zarr")
    spellings = {
        "C:/work/a.zarr": [
            *("a.zarr", "..\\work\\a.zarr\\", "\\work\\a.zarr", "C:\\work\\a.zarr", "c:/work/a.zarr"),
            *(
                "C://work/a.zarr",
                "file:///C:/work/a.zarr",
                "file://localhost/C:/work/a.zarr",
                "file://C:\\work\\a.zarr",
            ),
        ],
        "C:/top.zarr": ["C:\\top.zarr"],
        "//server/share/a b.zarr": ["\\\\server\\share\\a b.zarr", "file://server/share/a%20b.zarr"],
    }
    code = """
        import json
        for url, spellings in json.loads(sys.argv[1]).items():
            for array in map(af.open, spellings):
                assert array.url == url, array.url
                assert np.array_equal(array.read(), np.load("expected.npy"))
            store = open_store(url)
            assert store.parent().child(store.name).url == url and store.parent().holds(store)
        assert open_store("C:\\\\").parent() is None
        with pytest.raises(af.NotFoundError):
            af.open("C:\\\\work\\\\absent.zarr")
        with pytest.raises(af.StoreError, match="directory"):
            open_store("a.zarr").get("c")
        """
    run("windows", code, json.dumps(spellings))


def test_every_kind_of_source_is_read(monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir("C:/work")
        stored(VALUES, 2, "sharded.zarr", shards=(4, 6, 8))
        stored(VALUES, 4, "a.n5", format="n5")
        af.plan.pyramid("a.zarr", "image.ome.zarr", levels=2, dims=("z", "y", "x")).run()
        np.save("a.npy", VALUES)
        tifffile.imwrite("a.tif", VALUES, photometric="minisblack")
        tifffile.imwrite("packed.tif", VALUES, photometric="minisblack", compression="zlib")
        nibabel.save(nibabel.Nifti1Image(VALUES, np.eye(4)), "a.nii.gz")
        with h5py.File("a.h5", "w") as file:
            file.create_dataset("in/here", data=VALUES, compression="gzip")
        for folder in ("slices", "slices/notes", "days", "days/more"):
            os.mkdir(folder)
        for n, plane in enumerate(VALUES):
            Image.fromarray(plane).save(f"slices/z{n}.png")
            netcdf(f"days/{'more/' * (n > 1)}{n}.nc", plane[None])
        checkpoint.save("steps", {"w": VALUES}, 1).result()
        table = samples.create("table", {"n": "generic"})
        table.append({"n": 26})
        table.commit("one row")
    before = files("C:")
    run(
        "windows",
        r"""
        import xarray as xr
        from arrayflow import checkpoint, samples
        expected = np.load("expected.npy")
        names = r"sharded.zarr a.n5 image.ome.zarr a.npy a.tif packed.tif a.nii.gz a.h5\in\here"
        for name in [*names.split(), "slices", r"slices\*.png", r"slices\*", r"sl*\z?.png", r"slices\z{z}.png"]:
            assert np.array_equal(af.open("C:\\work\\" + name).read(), expected), name
        for days in (r"days\**\*.nc", [r"days\0.nc", r"C:\work\days\1.nc", r"days\more\*.nc"]):
            af.plan.copy(days, "memory://days", concat_dim="time", overwrite=True).run()
            assert np.array_equal(af.open("memory://days/v").read(), expected)
        assert np.array_equal(checkpoint.restore(r"C:\work\steps")["w"], expected)
        assert samples.open(r"C:\work\table")[0]["n"] == 26
        """,
    )
    assert files("C:") == before


def test_local_writes_are_refused_at_once_with_the_way_out():
    before = files("C:"), sorted(os.walk("C:"))
    run(
        "windows",
        """
        from arrayflow import checkpoint, samples
        store = open_store("a.zarr")
        for write in (
            lambda: af.create("new.zarr", (2,), dtype="uint8"),
            lambda: af.create("a.zarr", (2,), dtype="uint8", overwrite=True),
            lambda: af.open("a.zarr", "r+"),
            lambda: af.plan.copy("a.zarr", "new.zarr"),
            lambda: af.plan.pyramid("a.zarr", "new.ome.zarr"),
            lambda: af.plan.copy("a.zarr", "memory://new", scratch="scratch"),
            lambda: af.clean("a.zarr"),
            lambda: checkpoint.save("steps", {"w": np.ones(2)}, 1),
            lambda: samples.create("table", {"n": "generic"}),
            lambda: store.put("k", b"x", expect=""),
            lambda: store.create([("k", b"x")]),
            lambda: store.delete("zarr.json", expect=store.head("zarr.json").version),
            store.clear,
            store.sweep,
        ):
            with pytest.raises(af.ConfigError, match="on Windows.*bucket, or run it in WSL"):
                write()
        """,
    )
    assert (files("C:"), sorted(os.walk("C:"))) == before


def test_a_cache_sees_a_write_within_one_tick_of_the_clock():
    run(
        "windows",
        """
        writer = af.create("memory://a", (2,), dtype="uint8")
        reader = af.open("memory://a", cache="1MiB")
        for value in (1, 2, 3):
            writer[...] = value
            assert reader.read().tolist() == [value] * 2
        """,
    )


@pytest.mark.long
@pytest.mark.on("gcs", "moto")
def test_plans_run_from_local_files_and_http_to_a_bucket(place):
    code = """
        import json, fsspec.config
        root, options, web = sys.argv[1:]
        fsspec.config.conf[root[:2]] = json.loads(options)
        plan = af.plan.map_blocks(lambda block: block + 1, r"C:\\work\\a.zarr", f"{root}/b.zarr", block=(2, 6, 8))
        assert (plan.run().tasks_run, plan.run().tasks_run, plan.verify().ok) == (2, 0, True)
        af.plan.copy(f"{web}/a.zarr", f"{root}/c.zarr").run()
        array = af.open(f"{root}/c.zarr", "r+", cache=af.Cache("1MiB", disk="C:/cache"))
        for _ in range(2):
            array.read()
            array.update(lambda part: part + 2, token="once")
            assert np.array_equal(array.read(), np.load("expected.npy") + 2)
        """
    with Server(Web("C:/work")) as web:
        run("windows", code, place.url, json.dumps(place.options), web.url)
    assert_same(af.open(f"{place.url}/b.zarr").read(), VALUES + 1)
    assert_same(af.open(f"{place.url}/c.zarr").read(), VALUES + 2)
    assert files("C:/cache")
