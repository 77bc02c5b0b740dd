import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import tifffile

import arrayflow as af
from tests.support import assert_same, counting, noise, read_by_all


@pytest.mark.parametrize(
    ("shape", "options", "dims"),
    [
        ((5, 40, 50), {}, ("z", "y", "x")),
        ((5, 40, 50), {"byteorder": ">", "bigtiff": True}, ("z", "y", "x")),
        ((5, 40, 50), {"compression": "zlib", "rowsperstrip": 7, "predictor": True}, ("z", "y", "x")),
        ((5, 40, 50), {"compression": "lzw", "tile": (16, 32), "metadata": None}, ("z", "y", "x")),
        ((40, 50), {"compression": "zlib"}, ("y", "x")),
        ((40, 50, 3), {"photometric": "rgb", "tile": (16, 16)}, ("y", "x", "c")),
        ((3, 40, 50), {"photometric": "rgb", "planarconfig": "separate", "compression": "zlib"}, ("c", "y", "x")),
        ((5, 2, 40, 50), {"imagej": True, "metadata": {"axes": "ZCYX"}}, ("z", "c", "y", "x")),
        ((5, 2, 40, 50), {"ome": True, "metadata": {"axes": "TZYX"}, "compression": "zlib"}, ("t", "z", "y", "x")),
    ],
)
def test_tiff(shape, options, dims):
    values = noise(shape, "uint16")
    tifffile.imwrite("scan.TIF", values, **options)
    array = pickle.loads(pickle.dumps(af.open("scan.TIF")))
    assert array.dims == dims
    assert_same(array[1::2, ..., :1:-3].read(), values[1::2, ..., :1:-3])
    af.plan.copy("scan.TIF", "a.zarr", chunks=16).run()
    assert_same(read_by_all("a.zarr"), values)


@pytest.mark.parametrize(
    "values",
    [counting(4, 5, 6), np.asfortranarray(counting(4, 5)), counting(7, dtype=">f8"), np.array(3), np.zeros((0, 2))],
)
def test_npy(values):
    np.save("a.npy", values)
    af.plan.copy("a.npy", "a.zarr").run()
    np.testing.assert_array_equal(read_by_all("a.zarr"), values)


def test_a_changed_file_is_copied_again():
    np.save("a.npy", counting(4))
    plan = af.plan.copy("a.npy", "a.zarr")
    plan.run()
    assert plan.run().tasks_run == 0
    np.save("b.npy", -counting(4))
    os.replace("b.npy", "a.npy")
    plan.run()
    assert_same(plan.output.read(), -counting(4))


@pytest.mark.parametrize("options", [None, {}, {"compression": "zlib"}, {"compression": "zlib", "metadata": None}])
def test_a_cut_off_file_is_an_error(options):
    name = "a.npy" if options is None else "a.tif"
    np.save(name, noise((6, 50, 50))) if options is None else tifffile.imwrite(name, noise((6, 50, 50)), **options)
    os.truncate(name, os.path.getsize(name) // 2)
    with pytest.raises(af.CorruptDataError, match=name):
        af.open(name).read()


def test_files_that_are_not_sources():
    Path("notes.txt").write_text("hello")
    np.save("objects.npy", np.array([{}]))
    np.save("a.npy", counting(3))
    with pytest.raises(af.NotFoundError, match="not a TIFF, HDF5"):
        af.open("notes.txt")
    with pytest.raises(af.CorruptDataError, match="objects"):
        af.open("objects.npy")
    with pytest.raises(af.ConfigError, match="can only be read"):
        af.open("a.npy", "r+")
