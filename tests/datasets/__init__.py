"""Datasets to work on, and xarray's answers."""

import importlib.metadata
import pprint
import warnings

import numpy as np
import xarray as xr
import zarr

OSTIA = str(
    importlib.metadata.distribution("iris-sample-data").locate_file("iris_sample_data/sample_data/ostia_monthly.nc")
)
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}


def ostia():
    return xr.load_dataset(OSTIA, engine="netcdf4")


def weather(steps=10, start="2000-01-27", freq="D", seed=0, **calendar):
    """A little of everything: packed and missing values, integers, text, scalars and a coordinate on two axes."""
    rng, shape, dims = np.random.default_rng(seed), (steps, 5, 7), ("time", "lat", "lon")
    heat = np.where(rng.random(shape) < 0.2, np.nan, rng.integers(-2000, 2000, shape) * 0.01 + 280)
    dataset = xr.Dataset(
        {
            "heat": (dims, heat, {"units": "K"}),
            "rain": (dims, np.where(rng.random(shape) < 0.2, np.nan, rng.random(shape)).astype("f4")),
            "storms": (("lat", "time"), rng.integers(0, 3, (5, steps), "i4")),
            "height": (("lat", "lon"), np.arange(35.0).reshape(5, 7)),
            "crs": ((), 7, {"name": "sphere"}),
        },
        {
            "time": xr.date_range(start, periods=steps, freq=freq, **calendar),
            "lat": np.linspace(-1, 1, 5, dtype="f4"),
            "lon": ("lon", np.arange(7) * 360 / 7, {"units": "degrees_east"}),
            "area": (("lat", "lon"), np.arange(35.0).reshape(5, 7) + 1),
            "station": ("lat", np.array(["a", "bé", "c", "d", "ee"], object)),
            "level": 850,
        },
        {"title": "weather <b>"},
    )
    dataset.heat.encoding = dict(PACKED)
    return dataset


def to_zarr(dataset, path, chunks=None, zarr_format=3, **options):
    encoding = {
        name: {
            **{key: variable.encoding[key] for key in PACKED if key in variable.encoding},
            "chunks": tuple((chunks or {}).get(dim, n) for dim, n in variable.sizes.items()),
        }
        for name, variable in dataset.data_vars.items()
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Consolidated metadata is not in the v3 spec yet.
        dataset.to_zarr(path, zarr_format=zarr_format, encoding=encoding if chunks else None, **options)
    return path


def read(path, **options):
    """What xarray reads through zarr-python. It must be the same with and without the consolidated metadata."""
    found, listed = (xr.open_zarr(path, chunks=None, consolidated=flag, **options).load() for flag in (True, False))
    xr.testing.assert_identical(found, listed)
    return found


def assert_consolidated(path):
    def metadata(flag):
        members = zarr.open_group(path, mode="r", use_consolidated=flag).members(max_depth=None)
        return {
            name: pprint.pformat({**node.metadata.to_dict(), "consolidated_metadata": None}) for name, node in members
        }

    assert metadata(True) == metadata(False)


def assert_close(found, expected):
    for name, variable in expected.variables.items():
        if variable.dtype.kind == "M" and name not in expected.indexes:  # xarray's own means of times are rounded.
            assert abs(found[name].variable - variable).max() < np.timedelta64(1, "ms")
            found = found.assign({name: variable})
    xr.testing.assert_allclose(found, expected, rtol=2e-6)
    assert all(found.indexes[dim].equals(index) for dim, index in expected.indexes.items())
