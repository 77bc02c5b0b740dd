import pickle

import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from xarray.testing import assert_identical

import arrayflow as af
from tests.datasets import OSTIA, ostia, read, to_zarr, weather
from tests.support import counting, downsampled, python, stored

PLACED = {"dims": ("x", "y", "z"), "voxel_size": (4, 4, 40), "units": "nanometer", "origin": (-2, 0, 3)}


@pytest.mark.parametrize("format", ["zarr2", "zarr3", "n5", "precomputed"])
def test_arrays_and_pyramids_have_physical_coordinates(format):
    values = counting(8, 6, 4, dtype="uint16")
    af.plan.pyramid(stored(values, 4, **PLACED), "p", levels=2, factors=(2, 2, 1), format=format).run()
    fine = xr.open_dataarray("p", engine="arrayflow").squeeze().transpose("x", "y", "z")
    np.testing.assert_array_equal(fine, values, strict=True)
    assert (fine.x.values.tolist(), fine.z.values.tolist()) == (list(range(-8, 24, 4)), [120, 160, 200, 240])
    assert fine.x.attrs["units"] in ("nanometer", "nm")
    first, second = xr.open_datatree("p", engine="arrayflow").children.values()
    assert_identical(first.to_dataset(), xr.open_dataset("p", engine="arrayflow"))
    assert_identical(second.to_dataset(), xr.open_dataset("p", engine="arrayflow", level=1))
    np.testing.assert_array_equal(second["data"].squeeze(), downsampled(values, (2, 2, 1), "mean")[0])
    np.testing.assert_array_equal(second["x"], fine.x.coarsen(x=2).mean())


def test_source_files_open_too():
    values = counting(5, 6, 7, dtype="uint16")
    tifffile.imwrite(
        "a.tif", values, imagej=True, resolution=(2, 2), metadata={"axes": "ZYX", "unit": "um", "spacing": 3}
    )
    np.save("a.npy", values)
    with h5py.File("a.h5", "w") as file:
        file["a"], file["inner/b"], file["inner/c"] = values, values + 1, values + 2
    assert xr.open_dataarray("a.tif", engine="arrayflow").sel(z=3, y=0.5, x=1).item() == values[1, 1, 2]
    np.testing.assert_array_equal(xr.open_dataarray("a.npy", engine="arrayflow"), values)
    np.testing.assert_array_equal(xr.open_datatree("a.h5", engine="arrayflow")["inner/c"], values + 2)
    assert list(xr.open_dataset("a.h5", engine="arrayflow", group="inner")) == ["b", "c"]
    assert list(xr.open_datatree("a.npy", engine="arrayflow").data_vars) == ["data"]
    assert_identical(xr.load_dataset(OSTIA, engine="arrayflow"), ostia())


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "options", [{}, {"decode_times": False, "drop_variables": ["rain", "area"]}, {"decode_cf": False}]
)
def test_a_dataset_is_what_xarrays_own_backend_gives(zarr_format, options):
    to_zarr(weather(), "a.zarr", {"time": 3}, zarr_format)
    found = xr.open_dataset("a.zarr", engine="arrayflow", chunks={}, **options)
    assert found.heat.chunks[0] == (3, 3, 3, 1)
    assert_identical(pickle.loads(pickle.dumps(found)).load(), read("a.zarr", **options))
    to_zarr(found.load(), "again.zarr")


def test_a_fill_value_of_zero_is_not_taken_for_missing():
    group = zarr.open_group("a.zarr", zarr_format=2)
    group.create_array("v", data=np.array([0, 1, 0], "int32"), fill_value=0, attributes={"_ARRAY_DIMENSIONS": ["x"]})
    af.plan.reduce("a.zarr", "count.zarr", method="count").run()
    for path in ("a.zarr", "a.zarr/v"):
        np.testing.assert_array_equal(
            xr.open_dataarray(path, engine="arrayflow"), np.array([0, 1, 0], "int32"), strict=True
        )
    assert read("count.zarr").v == 3


@pytest.mark.on("gcs")
def test_nothing_is_read_until_it_is_asked_for(place):
    values = counting(8, 8)
    array = stored(values, 2, f"{place.url}/a.zarr", dims="yx", voxel_size=0.5, attrs={"scale_factor": 2})
    place.server.reset()
    opened, direct = xr.open_dataarray(array.url, engine="arrayflow"), array[::-2, 1:].to_xarray("v")
    assert not place.server.requests("read", "/c/")
    np.testing.assert_array_equal(opened.isel(y=[7, 0], x=3), 2 * values[[7, 0], 3])
    assert len(place.server.requests("read", "/c/")) == 2
    expected = xr.DataArray(values, {"y": np.arange(8) / 2, "x": np.arange(8) / 2}, name="v", attrs={"scale_factor": 2})
    assert_identical(direct, expected[::-2, 1:])


def test_listing_the_backends_loads_little_and_brings_the_accessor():
    python("-c", "import sys, xarray; xarray.backends.list_engines()['arrayflow']; xarray.Dataset().arrayflow\n"
           "assert 'arrayflow.array' not in sys.modules")  # fmt: skip
