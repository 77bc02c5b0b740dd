"""What describes a dataset's cells stays true: bounds, areas, longitudes, grid mappings and transforms."""

import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray  # noqa: F401
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import arrayflow as af
from tests.datasets import read, to_zarr
from tests.support import fresh, noise


def result(builder, source, **options):
    builder(source, target := fresh(), **options).run()
    return read(target)


def cells(edges):
    return np.stack([edges[:-1], edges[1:]], -1)


def model(months=4, lat=(0.0, 1, 2, 3, 4)):
    """As CMIP writes it."""
    edges, lat = pd.date_range("2000-01-01", periods=months + 1, freq="MS").values, np.array(lat)
    links = {"grid_mapping": "crs", "cell_measures": "area: areacella", "cell_methods": "area: mean"}
    dataset = xr.Dataset(
        {
            "tas": (("time", "lat", "lon"), noise((months, len(lat) - 1, 4), "f4"), links),
            "pr": (("time", "lat", "lon"), noise((months, len(lat) - 1, 4), "f4", 1)),
            "time_bnds": (("time", "nv"), cells(edges)),
            "lat_bnds": (("lat", "nv"), cells(lat)),
            "areacella": (("lat", "lon"), np.ones((len(lat) - 1, 4), "f4")),
            "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
        },
        {
            "time": ("time", edges[:-1] + np.timedelta64(14, "D"), {"bounds": "time_bnds"}),
            "lat": ("lat", cells(lat).mean(1), {"bounds": "lat_bnds"}),
            "lon": ("lon", np.arange(4.0), {"units": "degrees_east"}),
        },
    )
    dataset.time.encoding["units"] = "days since 2000-01-01"
    return dataset


@pytest.fixture(params=["file", "xarray", "decoded links", "plan"])
def source(request):
    model().to_netcdf("a.nc")
    if request.param == "plan":
        return af.plan.copy("a.nc", "a.zarr", dtype="float64")
    return (
        "a.nc"
        if request.param == "file"
        else xr.load_dataset("a.nc", decode_coords="all" if " " in request.param else True)
    )


def test_bounds_span_their_cells_and_areas_add_up(source):
    coarse = result(af.plan.downsample, source, factors={"time": 3, "lat": 2, "lon": 2}, method="max")
    assert coarse.lat_bnds.values.tolist() == [[0, 2], [2, 4]]
    assert_array_equal(coarse.time_bnds, cells(pd.to_datetime(["2000-01-01", "2000-04-01", "2000-05-01"]).values))
    assert coarse.areacella.values.tolist() == [[4, 4], [4, 4]]
    af.plan.pyramid(source, "p.zarr", levels=3).run()
    assert (read("p.zarr/2").lat_bnds.values.tolist(), read("p.zarr/2").areacella.item()) == ([[0, 4]], 16)


@pytest.mark.parametrize("is_swapped", [False, True])
def test_bounds_of_a_falling_axis_with_a_short_last_window(is_swapped):
    dataset = model(lat=[5.0, 4, 3, 2, 1, 0]).isel(nv=[1, 0] if is_swapped else [0, 1])
    coarse = result(af.plan.downsample, dataset, factors={"lat": 2})
    assert_array_equal(coarse.lat_bnds, cells(np.array([5, 3, 1, 0]))[:, :: -1 if is_swapped else 1])
    assert coarse.areacella.values[:, 0].tolist() == [2, 2, 1]
    assert_array_equal(
        result(af.plan.downsample, dataset, factors={"lat": 2}, method="stride").lat_bnds, dataset.lat_bnds[::2]
    )


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [2, 1, 0, 3]])
def test_the_corners_of_a_curved_grid_across_the_date_line(order):
    def corners(nodes):
        return np.stack([nodes[:-1, :-1], nodes[:-1, 1:], nodes[1:, 1:], nodes[1:, :-1]], -1)[..., order]

    def wrapped(degrees):
        return (degrees + 180) % 360 - 180

    j, i = np.mgrid[:5, :7]
    nodes = {"lat": 3 * j + 0.5 * i + 0.01 * i * i, "lon": 175.3 + 2 * i - 0.7 * j}
    dataset = xr.Dataset({"v": (("j", "i"), np.ones((4, 6)))})
    for name, own in nodes.items():
        attrs = {"bounds": f"{name}_vertices", "units": "degrees_east" if name == "lon" else "degrees_north"}
        dataset.coords[name] = ("j", "i"), wrapped(corners(own).mean(-1)), attrs
        dataset[f"{name}_vertices"] = ("j", "i", "vertex"), wrapped(corners(own))
    coarse = result(af.plan.downsample, dataset, factors={"j": 2, "i": 3})
    for name, own in nodes.items():
        assert_allclose(coarse[f"{name}_vertices"], wrapped(corners(own[::2, ::3])))
        assert_allclose(coarse[name], wrapped(corners(own).mean(-1).reshape(2, 2, 2, 3).mean((1, 3))))


def test_bounds_that_cannot_be_joined_are_dropped_with_a_warning():
    dataset = xr.Dataset(
        {"v": ("cell", np.ones(4), {"actual_range": [0, 1]}), "corners": (("cell", "nv"), np.ones((4, 3)))},
        {"clat": ("cell", np.arange(4.0), {"bounds": "corners"})},
    )
    with pytest.warns(UserWarning, match="actual_range, corners"):
        coarse = result(af.plan.downsample, dataset, factors=2)
    assert ("corners" in coarse, coarse.clat.attrs, coarse.v.attrs) == (False, {}, {})


@pytest.mark.parametrize(
    ("longitudes", "factor", "expected"),
    [
        ([179, -179], 2, [180]),
        ([177, 179, -179, -177], 2, [178, -178]),
        ([178, -178, -174], 3, [-178]),
        ([358, 0, 2, 4], 2, [359, 3]),
        ([0, 90, 180, 270], 4, [135]),
    ],
)
def test_longitudes_are_averaged_across_the_seam(longitudes, factor, expected):
    lon = np.array(longitudes, "f4"), {"units": "degrees_east"}
    dataset = xr.Dataset({"v": ("x", np.ones(len(longitudes))), "track": ("x", *lon)}, {"x": ("x", *lon)})
    coarse = result(af.plan.downsample, dataset, factors=factor)
    assert coarse.x.values.tolist() == coarse.track.values.tolist() == expected


@pytest.mark.parametrize("method", ["std", "mean", "count"])
def test_reducing_over_time_leaves_the_grid_alone(source, method):
    expected = model()
    for options in ({"dim": "time"}, {"by": "time.quarter"}):
        found = result(af.plan.reduce, source, method=method, **options)
        for name in ("lat_bnds", "crs", "areacella"):
            xr.testing.assert_equal(found[name].variable, expected[name].variable)
        edges = pd.to_datetime(["2000-01-01", *["2000-04-01"] * ("by" in options), "2000-05-01"]).values
        assert_array_equal(found.time_bnds, cells(edges).squeeze())
    assert found.tas.attrs.get("cell_methods") == {
        "std": "area: mean time: standard_deviation",
        "mean": "area: mean time: mean",
    }.get(method)


def test_reducing_over_space_gives_its_extent_and_area():
    found = result(af.plan.reduce, model(), dim=["lat", "lon"])
    assert (found.lat_bnds.values.tolist(), found.areacella.item()) == ([0, 4], 16)
    assert result(af.plan.reduce, model()).lat_bnds.values.tolist() == [0, 4]


def test_a_variable_comes_with_what_its_attributes_name(source):
    assert set(result(af.plan.copy, source, variables=["tas"]).variables) == set(model().variables) - {"pr"}


def test_an_append_of_one_variable_to_a_target_without_its_companions():
    af.plan.append(model()[["pr"]].isel(time=[0]), "a.zarr", dim="time").run()
    af.plan.append(model(), "a.zarr", dim="time", variables="pr").run()
    xr.testing.assert_equal(read("a.zarr"), model()[["pr"]])


TEN_METRES = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)


def raster(rows, columns):
    coordinates = {"y": 3_999_995 - 10.0 * np.arange(rows), "x": 500_005 + 10.0 * np.arange(columns)}
    dataset = xr.Dataset({"v": (("y", "x"), np.ones((rows, columns)))}, coordinates)
    return dataset.rio.write_crs(32633).rio.write_transform(TEN_METRES)


@pytest.mark.parametrize(("method", "shift"), [("mean", 0), ("stride", -0.5)])
def test_the_transform_of_a_grid_mapping(method, shift):
    dataset = raster(4, 6)
    dataset.to_netcdf("a.nc")
    af.plan.pyramid("a.nc", "a.zarr", levels=2, method=method).run()
    for level, expected in enumerate([TEN_METRES, TEN_METRES @ rasterio.Affine(2, 0, shift, 0, 2, shift)]):
        found = read(f"a.zarr/{level}", decode_coords="all")
        assert (found.rio.crs, found.rio.transform(recalc=True)) == (32633, expected)
        assert found.drop_vars(["x", "y"]).rio.transform() == expected
    with pytest.warns(UserWarning, match="GeoTransform"):
        assert "GeoTransform" not in result(af.plan.reduce, "a.nc", dim="x").spatial_ref.attrs


@pytest.mark.parametrize("on_group", [False, True])
@pytest.mark.parametrize(
    ("registration", "corner", "box"), [("pixel", [0, 40], [0, 0, 60, 40]), ("node", [5, 35], [5, 15, 45, 35])]
)
def test_geozarrs_transform(on_group, registration, corner, box):
    attrs = {
        "spatial:dimensions": ["row", "column"],
        "spatial:transform": [10, 0, 0, 0, -10, 40],
        "spatial:registration": registration,
        "spatial:shape": [4, 6],
        "spatial:bbox": [0, 0, 60, 40],
        "proj:code": "EPSG:32633",
    }
    dataset = xr.Dataset(
        {"v": (("column", "row"), np.ones((6, 4)), {} if on_group else attrs)}, attrs=attrs if on_group else {}
    )
    expected = attrs | {
        "spatial:transform": [20, 0, corner[0], 0, -20, corner[1]],
        "spatial:shape": [2, 3],
        "spatial:bbox": box,
    }
    coarse = result(af.plan.downsample, to_zarr(dataset, "a.zarr"), factors=2)
    assert (coarse if on_group else coarse.v).attrs == expected
    af.plan.downsample("a.zarr/v", "alone.zarr", factors=2).run()
    assert ({key: af.open("alone.zarr").attrs[key] for key in attrs}, af.open("alone.zarr").voxel_size) == (
        expected,
        (20, -20),
    )


@pytest.mark.parametrize("is_bottom_up", [False, True])
@pytest.mark.parametrize("method", ["mean", "stride"])
def test_coordinates_and_transform_agree_where_the_last_window_is_short(is_bottom_up, method):
    dataset = raster(7, 10)
    coarse = result(
        af.plan.downsample, dataset.isel(y=slice(None, None, -1 if is_bottom_up else 1)), factors=4, method=method
    )
    left, width, _, top, _, height = map(float, coarse.spatial_ref.GeoTransform.split())
    assert (width, height) == (40, -40)
    assert coarse.x.values.tolist() == [left + 20 + 40 * n for n in range(3)]
    assert sorted(coarse.y.values, reverse=True) == [top - 20 - 40 * n for n in range(2)]


@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
def test_an_append_keeps_the_stated_extents_true(format):
    def month(n, **attrs):
        step = model()[["pr"]].isel(time=[n]).assign_attrs(time_coverage_start=f"from {n}", time_coverage_end=f"to {n}")
        return step.assign(pr=step.pr.assign_attrs(attrs))

    for n in (0, 1, 1):
        af.plan.append(month(n, actual_range=[n, 10 * n]), "a.zarr", dim="time", format=format).run()
    assert read("a.zarr").attrs == {"time_coverage_start": "from 0", "time_coverage_end": "to 1"}
    assert read("a.zarr").pr.attrs == {"actual_range": [0, 10]}
    with pytest.warns(UserWarning, match="actual_range"):
        af.plan.append(month(2), "a.zarr", dim="time").run()
    assert read("a.zarr").pr.attrs == {}
