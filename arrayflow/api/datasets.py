"""`af.open_dataset`."""

from __future__ import annotations

from typing import Any

from arrayflow.errors import ConfigError, require


def open_dataset(source: Any, **options: Any) -> Any:
    """Open an xarray Dataset whose variables are Lazies. Ordinary xarray code on it then builds an expression.

    Only metadata, coordinates and small variables of text or times are read. Give the result of your code to
    `af.plan.copy`, or call `compute()` on a part of it.

    Args:
        source: A Zarr group, a NetCDF or HDF5 file, a glob, folder or list of NetCDF files, or a plan that writes a
            dataset. It may also be a zarr-python store or group, an Icechunk session, or kerchunk references.
        options: `group`, `concat_dim`, `storage_options`, `drop_variables`, and the keywords of `xr.decode_cf`.

    Returns:
        An `xarray.Dataset`.

    Example:
        >>> import xarray as xr
        >>> days = xr.date_range("2020-01-30", periods=4)
        >>> _ = af.plan.copy(xr.Dataset({"t": ("time", [1.0, 3.0, 5.0, 9.0])}, {"time": days}), "t.zarr").run()
        >>> months = af.open_dataset("t.zarr").groupby("time.month")
        >>> _ = af.plan.copy(months - months.mean(), "anomaly.zarr").run()
        >>> af.open("anomaly.zarr/t").read().tolist()
        [-1.0, 1.0, -2.0, 2.0]
    """
    for name in {"engine", "chunked_array_type"} & set(options):
        raise ConfigError(f"af.open_dataset takes no {name}=; leave it out")
    xr = require("xarray", "xarray", "af.open_dataset")
    return xr.open_dataset(source, engine="arrayflow", chunked_array_type="arrayflow", **{"chunks": {}, **options})
