"""Small files, written by the libraries that people write them with."""

import netCDF4
import numpy as np
import rasterio
import xarray as xr
import zarr

UTM = rasterio.Affine(30, 0, 500_000, 0, -30, 4_100_000)


def netcdf(path, values, dims=None, fill=None, format="NETCDF4", **attrs):
    """One variable, `v`, with these stored numbers."""
    values = np.asarray(values)
    dims = dims or ("time", "y", "x")[-values.ndim :]
    with netCDF4.Dataset(path, "w", format=format) as file:
        for dim, size in zip(dims, values.shape, strict=True):
            file.createDimension(dim, size)
        variable = file.createVariable("v", values.dtype.str[1:], dims, fill_value=fill)
        variable.set_auto_maskandscale(False)
        variable.setncatts(attrs)
        variable[...] = values
    return path


def by_netcdf4(path):
    """The values of `v` as netCDF4 masks and unpacks them, with NaN for those that are missing."""
    with netCDF4.Dataset(path) as file:
        return np.ma.filled(file["v"][...].astype("f8"), np.nan)


def decoded(url):
    """The values of one of our arrays, as netCDF4 reads a file with the same numbers and attributes."""
    stored = xr.open_dataset(url, engine="arrayflow", mask_and_scale=False)["data"]
    attrs = {
        name: np.array(value, stored.dtype) if name.startswith(("valid_", "missing_")) else value
        for name, value in stored.attrs.items()
        if not isinstance(value, dict | list) or name.startswith(("valid_", "missing_"))
    }
    fill = attrs.pop("_FillValue", None)
    return by_netcdf4(netcdf("decoded.nc", stored.values, stored.dims, fill, **attrs))


def geotiff(path, values, transform=UTM, crs="EPSG:32633", edit=None, **options):
    bands = values.reshape(-1, *values.shape[-2:])
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with rasterio.open(
        path, "w", "GTiff", **shape, dtype=values.dtype, crs=crs, transform=transform, **options
    ) as file:
        if edit:
            edit(file)
        file.write(bands)
    return path


def ome_zarr(path, values, axes, version="0.4", scale=None, **fields):
    """An image of one level, as another tool writes it. `axes` has each one's name, or its name and type."""
    types = {"t": "time", "c": "channel"}
    axes = [(axis, types.get(axis, "space")) if isinstance(axis, str) else axis for axis in axes]
    transforms = [{"type": "scale", "scale": list(scale or [1.0] * values.ndim)}]
    image = {
        "axes": [{"name": name, "type": kind} for name, kind in axes],
        "datasets": [{"path": "0", "coordinateTransformations": transforms}],
    }
    fields = {name.replace("_", "-"): value for name, value in fields.items()}
    if version == "0.4":
        attributes, names = {"multiscales": [{"version": version, **image}], **fields}, None
    else:
        attributes, names = {"ome": {"version": version, "multiscales": [image], **fields}}, [name for name, _ in axes]
    group = zarr.create_group(path, zarr_format=2 if version == "0.4" else 3, attributes=attributes)
    group.create_array("0", data=values, dimension_names=names)
    return path


def ome_labels(image, name, values, axes, version="0.4", **fields):
    attributes = {"labels": [name]} if version == "0.4" else {"ome": {"version": version, "labels": [name]}}
    zarr.create_group(f"{image}/labels", zarr_format=2 if version == "0.4" else 3, attributes=attributes)
    return ome_zarr(f"{image}/labels/{name}", values, axes, version, **fields)
