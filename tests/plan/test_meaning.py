"""Operations that combine values honour what a file says of them: labels, missing values and packing."""

import warnings
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import rasterio
import scipy.ndimage as ndi
import tifffile
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import arrayflow as af
from tests.datasets import read, to_zarr
from tests.files import by_netcdf4, decoded, geotiff, netcdf, ome_labels, ome_zarr
from tests.support import fresh, noise, stored

IDS = np.array([[10, 10], [10, 50]], "uint8")
COLOURS = np.random.default_rng(0).integers(0, 256, (256, 3), "uint8")


def result(builder, source, **options):
    plan = builder(source, target := fresh(), **options)
    plan.run()
    return target


def values_of(builder, source, **options):
    return af.open(result(builder, source, **options)).read()


def palette_png(path, palette):
    (image := Image.fromarray(IDS)).putpalette(palette.tobytes())
    image.save(path)
    return path


def nifti_labels():
    (image := nibabel.Nifti1Image(IDS, np.eye(4))).header.set_intent("label")
    nibabel.save(image, "a.nii")
    return "a.nii"


LABEL_IMAGES = {
    "image-label in 0.4": lambda: ome_zarr("a.zarr", IDS, "yx", image_label={}),
    "image-label in 0.5": lambda: ome_zarr("a.zarr", IDS, "yx", "0.5", image_label={"colors": []}),
    "a level by its own path": lambda: ome_zarr("a.zarr", IDS, "yx", image_label={}) + "/0",
    "only listed under labels": lambda: ome_labels(ome_zarr("a.zarr", IDS, "yx"), "cells", IDS, "yx"),
    "NIfTI's intent": nifti_labels,
    "a GeoTIFF's colour table": lambda: geotiff(
        "a.tif", IDS, edit=lambda file: file.write_colormap(1, dict(enumerate(map(tuple, COLOURS.tolist()))))
    ),
    "a PNG's palette": lambda: palette_png("a.png", COLOURS),
    "flag_values": lambda: netcdf("a.nc", IDS, flag_values=np.array([10, 50], "u1"), flag_meanings="sea land") + "/v",
    "flag_masks in Zarr": lambda: stored(IDS, attrs={"flag_masks": [2, 8, 16, 32]}).url,
}


@pytest.mark.parametrize("write", LABEL_IMAGES.values(), ids=LABEL_IMAGES)
def test_labels_are_not_averaged(write):
    source = write()
    assert af.open(source).kind == "labels"
    assert af.open(result(af.plan.pyramid, source, levels=2), level=1).read().item() == 10
    assert af.open(source).downsampled(2).read().item() == 10
    assert values_of(af.plan.downsample, result(af.plan.copy, source), factors=2).item() == 10
    for keyword in ({"method": "mean"}, {"kind": "image"}):
        assert values_of(af.plan.downsample, source, factors=2, **keyword).item() == 20
    with pytest.warns(UserWarning, match="labels or categories"):
        af.plan.reduce(source, "mean.zarr")


def test_what_only_looks_like_categories_is_averaged():
    ramp = np.outer(np.arange(256), [0, 1, 0]).astype("uint8")
    tifffile.imwrite("fiji.tif", IDS, imagej=True, colormap=COLOURS.T.astype("uint16") * 257)
    ice = netcdf("a.nc", IDS, flag_values=np.array([251, 254], "u1"), valid_range=np.array([0, 100], "u1")) + "/v"
    for source in (palette_png("a.png", ramp), "fiji.tif", ice):
        assert values_of(af.plan.downsample, source, factors=2).item() == 20


def test_categories_in_a_dataset():
    netcdf("a.nc", IDS, flag_values=np.array([10, 50], "u1"), flag_meanings="sea land")
    xr.testing.assert_identical(read(result(af.plan.copy, "a.nc")), xr.load_dataset("a.nc"))
    for source in ("a.nc", xr.load_dataset("a.nc")):
        coarse = read(result(af.plan.downsample, source, factors=2)).v
        assert (coarse.item(), coarse.dtype, coarse.flag_meanings) == (10, np.uint8, "sea land")
    for builder, options in ((af.plan.reduce, {}), (af.plan.downsample, {"factors": 2, "method": "mean"})):
        with pytest.warns(UserWarning, match="holds categories"):
            mean = read(result(builder, "a.nc", **options)).v
        assert (mean.item(), mean.attrs) == (20, {})


def numbers(dtype, *gaps):
    """Small numbers, with the gaps in turn at a fifth of the places and in all of one corner."""
    values = (noise((4, 6, 8)) % 90 + 5).astype(dtype)
    holes = noise((4, 6, 8), seed=1) < 50
    holes[:, :2, :2] = True
    values[holes] = np.resize(np.array(gaps, dtype), holes.sum())
    return values


PACKING = {"scale_factor": 0.1, "add_offset": 273.0}
CONVENTIONS = {
    "_FillValue of floats": (numbers("f4", -9999), {"fill": -9999}),
    "_FillValue of 1e20, and NaN": (numbers("f4", 1e20, np.nan), {"fill": 1e20}),
    "_FillValue of NaN": (numbers("f8", np.nan), {"fill": np.nan}),
    "_FillValue of integers": (numbers("i2", -1), {"fill": -1}),
    "_FillValue of 64 bits": (numbers("i8", -(2**62) - 1), {"fill": -(2**62) - 1}),
    "several missing_value": (numbers("i4", -1, -2, -3), {"fill": -1, "missing_value": np.array([-2, -3], "i4")}),
    "valid_range": (numbers("u1", 0, 250), {"valid_range": np.array([1, 100], "u1")}),
    "valid_min": (numbers("f4", -5, -6), {"valid_min": np.float32(0)}),
    "valid_max and packing": (numbers("i2", 250), {"valid_max": np.int16(100), **PACKING}),
    "a negative scale": (numbers("i2", -7, 250), {"fill": -7, "valid_max": np.int16(100), "scale_factor": -0.5}),
    "the default of floats": (numbers("f4", 9.969209968386869e36), {}),
    "the default of integers": (numbers("i2", -32767), {"format": "NETCDF3_CLASSIC"}),
    "the default, packed": (numbers("i2", -32767), PACKING),
    "_Unsigned": ((numbers("u1", 155) + 100).view("i1"), {"fill": -1, "_Unsigned": "true"}),
}
each_convention = pytest.mark.parametrize(("values", "attrs"), CONVENTIONS.values(), ids=CONVENTIONS)


def quietly(function, *arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of windows with no value
        return function(*arguments, **options)


def rounding(values, attrs):
    """One array keeps its type, so a mean of integers is rounded."""
    return 1e-4 + (values.dtype.kind != "f") * abs(attrs.get("scale_factor", 1)) / 2


@each_convention
@pytest.mark.parametrize("method", ["mean", "max"])
def test_downsampling_leaves_missing_values_out(values, attrs, method):
    truth = by_netcdf4(netcdf("a.nc", values, **attrs))
    expected = quietly(getattr(np, f"nan{method}"), truth.reshape(4, 3, 2, 4, 2), (2, 4))
    options = {"factors": {"y": 2, "x": 2}, "method": method}
    alone = result(af.plan.downsample, "a.nc/v", **options)
    assert_allclose(decoded(alone), expected, atol=rounding(values, attrs))
    assert_allclose(decoded(result(af.plan.downsample, "a.nc", **options) + "/v"), expected, atol=1e-4)
    assert_array_equal(af.open("a.nc/v").downsampled(**options).read(), af.open(alone).read())
    image = result(af.plan.pyramid, "a.nc/v", levels=2, **options)
    assert_array_equal(af.open(image, level=1).read(), af.open(alone).read())
    assert_array_equal(af.open(image).read().view(values.dtype), values)


@each_convention
@pytest.mark.parametrize("method", ["mean", "min", "sum", "std", "count"])
def test_reduce_leaves_missing_values_out(values, attrs, method):
    truth = by_netcdf4(netcdf("a.nc", values, **attrs))
    expected = (truth == truth).sum(0) if method == "count" else quietly(getattr(np, f"nan{method}"), truth, 0)
    for source, inside in (("a.nc/v", ""), ("a.nc", "/v")):
        assert_allclose(
            decoded(result(af.plan.reduce, source, dim="time", method=method) + inside), expected, atol=1e-3
        )


@each_convention
@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
def test_a_copy_keeps_the_meaning(values, attrs, format):
    expected = quietly(np.nanmean, by_netcdf4(netcdf("a.nc", values, **attrs)), 0)
    alone, whole = (result(af.plan.copy, source, format=format, chunks=2) for source in ("a.nc/v", "a.nc"))
    assert_allclose(decoded(result(af.plan.reduce, alone, dim="time")), expected, atol=1e-3)
    for dataset in (whole, af.plan.copy("a.nc", "unwritten.zarr")):
        assert_allclose(decoded(result(af.plan.reduce, dataset, dim="time") + "/v"), expected, atol=1e-3)


def test_partial_extremes_of_integers_merge_past_their_gaps():
    values = np.full((40, 3), 7, "u1")
    values[:20, 0], values[33, 0], values[:, 1], values[5, 2] = 255, 3, 255, 255
    source = stored(values, (2, 3), attrs={"_FillValue": 255})
    assert "partial" in af.plan.reduce(source, "a.zarr", dim=0).explain()
    assert values_of(af.plan.reduce, source, dim=0, method="max").tolist() == [7, 255, 7]
    assert values_of(af.plan.reduce, source, dim=0, method="min").tolist() == [3, 255, 7]


def test_the_inputs_that_first_showed_these_faults():
    netcdf("a.nc", np.array([[280, 280], [280, -9999]], "f4"), fill=-9999)
    assert (
        values_of(af.plan.downsample, "a.nc/v", factors=2).item() == values_of(af.plan.reduce, "a.nc/v").item() == 280
    )
    netcdf("b.nc", np.array([50, 250, 60, 70], "i2"), valid_range=np.array([0, 100], "i2"), **PACKING)
    assert_allclose(read(result(af.plan.downsample, "b.nc", factors=2)).v, [278, 279.5])
    assert_allclose(read(result(af.plan.downsample, xr.load_dataset("b.nc"), factors=2)).v, [278, 279.5])
    assert_allclose(decoded(result(af.plan.downsample, "b.nc/v", factors=2)), [278, 279.5])
    netcdf("c.nc", np.array([50, 250, 60, 70], "i2"), valid_range=np.array([273, 283], "f4"), **PACKING)
    assert_allclose(read(result(af.plan.downsample, "c.nc", factors=2)).v, [278, 279.5])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_variable_that_xarray_wrote_opened_alone(zarr_format):
    dataset = xr.Dataset({"v": (("y", "x"), [[280, 280], [280, np.nan]])})
    dataset.v.encoding["_FillValue"] = -9999.0
    source = to_zarr(dataset, "a.zarr", zarr_format=zarr_format) + "/v"
    for each in (
        source,
        result(af.plan.copy, source),
        result(af.plan.copy, source, format="n5"),
        af.open(source).astype("f4"),
    ):
        assert values_of(af.plan.downsample, each, factors=2).item() == 280
    own = stored(np.array([[9, 1]], "u1"), format="zarr2", dims="yx", fill_value=9)
    assert values_of(af.plan.downsample, own, factors=2).item() == 5


@pytest.mark.parametrize(
    ("dtype", "nodata", "text"),
    [
        ("f4", -9999, "-9999"),
        ("i2", -9999, "-9999.0"),
        ("u1", 0, "0"),
        ("f4", np.nan, "nan"),
        ("f4", np.finfo("f4").min, "-3.40282e+38"),
    ],
)
def test_a_geotiffs_nodata(dtype, nodata, text):
    values = np.array([[100, 100, nodata, nodata], [100, nodata, nodata, nodata]], dtype)
    tifffile.imwrite("a.tif", values, extratags=[(42113, "s", 0, text)])
    image = result(af.plan.pyramid, "a.tif", levels=2)
    assert_array_equal(decoded(f"{image}/1"), [[100, np.nan]])
    assert values_of(af.plan.reduce, "a.tif").item() == 100
    assert_array_equal(af.open(image).fill_value, np.array(nodata, dtype))


def test_an_explicit_nodata_wins():
    geotiff("a.tif", np.array([[100, 7], [20, 60]], "u1"), nodata=100)
    assert values_of(af.plan.downsample, "a.tif", factors=2).item() == 29
    assert values_of(af.plan.downsample, "a.tif", factors=2, nodata=7).item() == 60


def test_packing_in_geotiff_imagej_and_hdf5():
    def calibrate(file):
        file.scales, file.offsets = [0.5], [10]

    geotiff("gdal.tif", IDS, edit=calibrate)
    tifffile.imwrite("fiji.tif", IDS, imagej=True, metadata={"cf": 0, "c0": 10, "c1": 0.5})
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=IDS).attrs.update(scale_factor=[0.5], add_offset=10.0)
    for source in ("gdal.tif", "fiji.tif", "a.h5"):
        assert values_of(af.plan.reduce, source).item() == 20
        assert decoded(result(af.plan.downsample, source, factors=2)).item() == 20
        assert values_of(af.plan.segment, source, threshold=20).tolist() == [[0, 0], [0, 1]]


def test_joined_arrays_keep_a_meaning_that_they_share():
    first, second, other = (
        af.open(netcdf(f"{n}.nc", np.array([4, fill], "i2"), fill=fill) + "/v") for n, fill in enumerate([-1, -1, -2])
    )
    assert values_of(af.plan.reduce, af.concatenate([first, second])).item() == 4
    with pytest.warns(UserWarning, match="differ in their packing or missing values"):
        af.plan.reduce(af.concatenate([first, other]), "a.zarr")
    Path("s").mkdir()
    for n, nodata in enumerate([50, 50]):
        geotiff(f"s/{n}.tif", IDS, nodata=nodata)
    assert values_of(af.plan.reduce, "s").item() == 10
    geotiff("s/2.tif", IDS, nodata=0)
    with pytest.raises(af.ConfigError, match=r"2\.tif has .* but .*0\.tif has"):
        af.open("s")


@pytest.mark.parametrize(
    "name", ["_FillValue of floats", "_FillValue of 1e20, and NaN", "valid_range", "a negative scale"]
)
def test_filters_leave_missing_values_out(name):
    values, attrs = CONVENTIONS[name]
    truth = by_netcdf4(netcdf("a.nc", values, dims=("z", "y", "x"), **attrs))
    present, options = truth == truth, {"chunks": (2, 3, 4), "block": (2, 3, 4)}

    def window(function):
        return np.where(present, quietly(ndi.generic_filter, truth, function, 3), np.nan)

    def upper_middle(each):
        return np.sort(each)[np.count_nonzero(each == each) // 2]

    smooth = ndi.gaussian_filter(np.where(present, truth, 0), 1) / ndi.gaussian_filter(present * 1.0, 1)
    assert_allclose(
        decoded(result(af.plan.gaussian, "a.nc/v", sigma=1, **options)), np.where(present, smooth, np.nan), 1e-5
    )
    assert_allclose(decoded(result(af.plan.median, "a.nc/v", size=3, **options)), window(upper_middle))
    for operation, function in (("erode", np.nanmin), ("dilate", np.nanmax)):
        assert_allclose(decoded(result(af.plan.morphology, "a.nc/v", operation=operation, **options)), window(function))
    assert_allclose(
        values_of(af.plan.distance, "a.nc/v", max_distance=9, **options), ndi.distance_transform_edt(present), 1e-6
    )


@pytest.mark.parametrize(
    "name", ["_FillValue of 1e20, and NaN", "_FillValue of 64 bits", "valid_range", "valid_max and packing"]
)
def test_labelling_and_measuring_leave_missing_values_out(name):
    values, attrs = CONVENTIONS[name]
    truth = by_netcdf4(netcdf("a.nc", values, dims=("z", "y", "x"), **attrs))
    present, level = truth == truth, np.nanmedian(truth) + 0.01
    assert_array_equal(values_of(af.plan.segment, "a.nc/v"), ndi.label(present)[0])
    assert_array_equal(values_of(af.plan.segment, "a.nc/v", threshold=level), ndi.label(truth >= level)[0])
    assert_array_equal(
        values_of(af.plan.watershed, "a.nc/v"), values_of(af.plan.watershed, np.nan_to_num(truth), mask=present)
    )
    assert_array_equal(values_of(af.plan.copy, np.ones(truth.shape, bool), mask="a.nc/v"), present)
    labels = np.ones(truth.shape, "u1") + (np.arange(8) >= 4)
    labels[:, :2, :2] = 3
    (plan := af.plan.measure(stored(labels, (2, 3, 4)), "t.parquet", intensity="a.nc/v", block=(2, 3, 4))).run()
    assert plan.output["size"].to_pylist() == [80, 96, 16]
    for method in ("mean", "min", "max", "std"):
        expected = [quietly(getattr(np, f"nan{method}"), truth[labels == label]) for label in (1, 2, 3)]
        assert_allclose(plan.output[method], expected, 1e-6)


def test_nodata_among_labels_is_no_object():
    geotiff("a.tif", IDS, nodata=50)
    (plan := af.plan.measure("a.tif", "t.parquet")).run()
    assert plan.output["label"].to_pylist() == [10]


def test_a_change_of_the_missing_value_alone_makes_the_output_stale():
    source = stored(IDS, attrs={"_FillValue": 50})
    af.plan.downsample(source, "a.zarr", factors=2).run()
    source.attrs["_FillValue"] = 10
    plan = af.plan.downsample(source, "a.zarr", factors=2)
    assert "missing values" in str(plan.status())
    assert (plan.run().tasks_run, plan.output.read().item(), plan.run().tasks_run) == (1, 50, 0)


@pytest.mark.parametrize("dtype", ["f4", "i2", "u1"])
def test_a_masked_array_as_a_source(dtype):
    source = np.ma.masked_equal(IDS.astype(dtype), 50)
    assert values_of(af.plan.downsample, source, factors=2).item() == values_of(af.plan.reduce, source).item() == 10
    assert_array_equal(decoded(result(af.plan.copy, source)), [[10, 10], [10, np.nan]])
    assert values_of(af.plan.copy, IDS, mask=source).tolist() == [[10, 10], [10, 0]]


def test_a_masked_array_as_a_result():
    def hide(block):
        return np.ma.masked_equal(block, 50)

    floats, expected = stored(IDS.astype("f4")), [[10, 10], [10, np.nan]]
    (plan := af.plan.map_blocks(hide, floats, "a.zarr")).run()
    assert_array_equal(plan.output.read(), expected)
    floats.update(hide)
    assert_array_equal(floats.read(), expected)
    with pytest.raises(af.TaskError, match="would lose its mask"):
        af.plan.map_blocks(hide, IDS, "b.zarr").run()
    with pytest.raises(af.ConfigError, match="would lose its mask"):
        stored(IDS).write(hide(IDS))
    assert_array_equal(stored(np.ma.masked_equal(IDS, 99)).read(), IDS)


def test_objects_that_join_across_time_or_channels_are_warned_of():
    values = noise((2, 2, 3, 4, 5)) > 150
    source = stored(values, dims="tczyx")
    with pytest.warns(UserWarning, match=r"per=\['t', 'c'\]"):
        assert_array_equal(values_of(af.plan.segment, source), ndi.label(values)[0])
    assert_array_equal(values_of(af.plan.segment, source, per=[]), ndi.label(values)[0])
    assert_array_equal(values_of(af.plan.segment, source[:1, :1])[0, 0], ndi.label(values[0, 0])[0])


def test_the_one_channel_of_a_precomputed_volume_is_not_in_the_way():
    values = noise((6, 7, 8))
    af.plan.copy(plain := stored(values, dims="zyx"), "p", format="precomputed").run()

    def as_plain(builder, **options):
        return values_of(builder, "p", **options)[..., 0].T

    assert_array_equal(
        as_plain(af.plan.segment, threshold=200, connectivity=26).T, ndi.label(values.T >= 200, np.ones((3, 3, 3)))[0]
    )
    assert_array_equal(
        as_plain(af.plan.watershed, connectivity=26).T, values_of(af.plan.watershed, values.T, connectivity=26)
    )
    seeds = stored(ndi.label(values < 9)[0], dims="zyx")
    assert_array_equal(
        as_plain(af.plan.watershed, seeds=seeds).T, values_of(af.plan.watershed, values.T, seeds=seeds.read().T)
    )
    assert_array_equal(
        values_of(af.plan.copy, plain, mask=af.open(result(af.plan.copy, seeds, format="precomputed", dtype="u4"))),
        values * (values < 9),
    )
    expected = ndi.mean(values, seeds.read(), np.arange(1, seeds.read().max() + 1))
    for labels, intensity in ((seeds, "p"), (result(af.plan.copy, seeds, format="precomputed", dtype="u4"), plain)):
        (plan := af.plan.measure(labels, fresh(".parquet"), intensity=intensity)).run()
        assert_allclose(plan.output["mean"], expected)


def test_a_colour_table_that_was_added_later_or_looks_like_a_scale():
    colours = {1: (255, 255, 255), 2: (255, 255, 0), 3: (255, 128, 0), 4: (255, 0, 0)}
    with rasterio.open(geotiff("a.tif", np.array([[1, 1], [1, 4]], "u1")), "r+") as file:
        file.write_colormap(1, colours)
    image = af.open(result(af.plan.pyramid, "a.tif", levels=2), level=1)
    carried = image.to_xarray().attrs["image-label"]["colors"]
    assert (image.read().item(), {each["label-value"]: tuple(each["rgba"][:3]) for each in carried}) == (1, colours)


def test_a_valid_range_that_is_left_over_from_packing_hides_nothing():
    netcdf("a.nc", np.full((2, 2), 280.0))
    with h5py.File("a.nc", "r+") as file:
        file["v"].attrs["valid_range"] = np.array([-127, 127], "i2")
    with pytest.warns(UserWarning, match="left over from packing"):
        assert read(result(af.plan.downsample, "a.nc", factors=2)).v.item() == 280


def test_a_function_that_gets_missing_values_as_numbers_is_warned_of():
    geotiff("a.tif", IDS, nodata=50)
    with pytest.warns(UserWarning, match="attrs={'missing_value': 50}"):
        af.plan.map_blocks(np.copy, "a.tif", "a.zarr")
    (same := af.plan.map_blocks(np.copy, "a.tif", "a.zarr", attrs={"missing_value": 50})).run()
    assert values_of(af.plan.reduce, same).item() == 10


def test_an_unnamed_mask_fits_a_precomputed_volume():
    volume, keep = stored(np.ones((4, 5, 6), "u1"), format="precomputed"), noise((4, 5, 6), bool)
    assert_array_equal(values_of(af.plan.segment, volume.url, mask=keep)[..., 0], ndi.label(keep)[0])
