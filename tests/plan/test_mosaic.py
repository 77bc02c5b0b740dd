"""`mosaic` equals laying the tiles out in NumPy."""

import os
import pickle

import numpy as np
import pytest
import rasterio

import arrayflow as af
from arrayflow.array.stored import StoredVolume

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN", "ignore:invalid value")


def geotiff(path, values, east, crs="EPSG:32633"):
    profile = {"height": len(values), "width": values.shape[1], "count": 1, "dtype": values.dtype, "crs": crs}
    with rasterio.open(path, "w", transform=rasterio.Affine(30, 0, east, 0, -30, 900), **profile) as file:
        file.write(values, 1)


def laid_out(tiles, starts, blend):
    starts = np.subtract(starts, np.min(starts, 0))
    shape = np.max(starts + [tile.shape for tile in tiles], 0)
    layers, weights = np.full((2, len(tiles), *shape), np.nan)
    for layer, weight, tile, start in zip(layers, weights, tiles, starts, strict=True):
        place = tuple(map(slice, start, start + tile.shape))
        layer[place] = tile
        ramps = np.ix_(*(np.minimum(np.arange(n) + 1, n - np.arange(n)) for n in tile.shape))
        weight[place] = np.where(np.isnan(tile), np.nan, np.prod(np.broadcast_arrays(*ramps), 0))
    found = {
        "linear": np.nansum(layers * weights, 0) / np.nansum(weights, 0),
        "max": np.nanmax(layers, 0),
        "first": np.take_along_axis(layers, (~np.isnan(layers)).argmax(0)[None], 0)[0],
    }[blend]
    return np.nan_to_num(found if tiles[0].dtype.kind == "f" else np.rint(found)).astype(tiles[0].dtype)


def check_random(seed, **run):
    rng = np.random.default_rng(seed)
    ndim, count, blend = int(rng.integers(1, 4)), int(rng.integers(1, 7)), ["linear", "first", "max"][seed % 3]
    tiles = [rng.uniform(-999, 999, rng.integers(1, 25, ndim)).astype(["i2", "f4"][seed % 2]) for _ in range(count)]
    tiles = [np.where(tile > 900, np.nan, tile) if seed % 2 else tile for tile in tiles]
    starts = rng.integers(-10, 20, (count, ndim))
    sources = [af.plan.copy(tile, f"{n}.zarr", chunks=int(rng.integers(4, 20))) for n, tile in enumerate(tiles)]
    plan = af.plan.mosaic(sources, "out.zarr", positions=starts, blend=blend, chunks=int(rng.integers(7, 30)))
    plan.run(**run)
    np.testing.assert_allclose(plan.output.read(), laid_out(tiles, starts, blend), 1e-6, strict=True)
    np.testing.assert_array_equal(
        af.plan.mosaic(tiles, positions=starts, blend=blend).output.read(), plan.output.read()
    )
    assert plan.output.translation == tuple(starts.min(0))


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", "18"))))
def test_it_equals_numpy(seed):
    check_random(seed)


@pytest.mark.long
@pytest.mark.parametrize("engine", ["dask", "beam"])
def test_on_other_engines(engine, request):
    check_random(6, engine=engine, **{"client": request.getfixturevalue("dask_client")} if engine == "dask" else {})


def test_tiles_of_one_image_are_placed_by_their_coordinates():
    where = {"dims": "yx", "voxel_size": (0.3, 0.1), "units": "micrometer"}
    whole, urls = np.random.default_rng(0).integers(0, 999, (20, 30), "u2"), []
    for y, x in [(8, 12), (0, 0), (0, 12), (8, 0)]:
        urls.append(f"{y}-{x}.zarr")
        af.plan.copy(whole[y : y + 12, x : x + 18], urls[-1], translation=(5 + y * 0.3, x * 0.1), **where).run()
    (plan := pickle.loads(pickle.dumps(af.plan.mosaic(urls, "out.zarr")))).run()
    np.testing.assert_array_equal(plan.output.read(), whole)
    np.testing.assert_allclose([plan.output.translation, plan.output.voxel_size], [(5, 0), (0.3, 0.1)], atol=1e-12)


def test_an_edit_or_a_move_of_a_tile_redoes_only_its_blocks(monkeypatch):
    tiles, starts = [np.full(10, n, "u1") for n in range(12)], [[8 * n] for n in range(12)]
    urls, read, load = [f"{n}.zarr" for n in range(12)], set(), StoredVolume.load
    af.plan.store(dict(zip(urls, tiles, strict=True))).run()
    af.plan.mosaic(urls, "out.zarr", positions=starts, chunks=8, block=8).run()
    af.open("3.zarr", "r+")[5] = tiles[3][5] = 99
    starts[8] = [65]
    monkeypatch.setattr(StoredVolume, "load", lambda v, *a: read.add(v.store.name) or load(v, *a))
    assert af.plan.mosaic(urls, "out.zarr", positions=starts, chunks=8, block=8).run().tasks_run == 4
    assert read == {f"{n}.zarr" for n in (2, 3, 4, 7, 8, 9)}
    np.testing.assert_array_equal(af.open("out.zarr").read(), laid_out(tiles, starts, "linear"))


@pytest.mark.long
def test_of_ten_thousand_tiles_a_task_opens_only_those_that_it_touches(monkeypatch):
    image, corners = (
        np.arange(301 * 301, dtype="int32").reshape(301, 301),
        [(3 * y, 3 * x) for y, x in np.ndindex(100, 100)],
    )
    for number, (y, x) in enumerate(corners):
        np.save(f"{number}.npy", image[y : y + 4, x : x + 4])
    plan = af.plan.mosaic([f"{n}.npy" for n in range(10_000)], "all.zarr", positions=corners, chunks=30, block=30)
    plan.run()
    np.testing.assert_array_equal(plan.output.read(), image)
    np.save("5555.npy", -image[165:169, 165:169])
    report = plan.run()
    assert report.tasks_run == 1
    assert 0 < report.bytes_read < 200 * 192


def test_a_position_between_elements_warns():
    with pytest.warns(UserWarning, match="moved by up to 0.40"):
        af.plan.mosaic([np.ones(4)] * 2, "out.zarr", positions=[[0], [2.4]])


@pytest.mark.parametrize(
    ("tiles", "options", "message"),
    [
        ([np.ones(4, "u1"), np.ones(4, "u2")], {}, "tile 1 is uint16, and tile 0 is uint8"),
        ([np.ones(4), np.ones((4, 4))], {}, "has the axes"),
        ([np.ones(4), np.ones(4)], {}, "give positions="),
        ([np.ones(4), np.ones(4)], {"positions": [[0]]}, "each of the 2 tiles"),
        ([np.ones(4)], {"positions": [[np.nan]]}, "finite"),
        ([np.ones(4, bool)], {}, "blend='first'"),
        ([np.ones(4)], {"blend": "mean"}, "not known"),
        ("*.tif", {}, "matches some local paths"),
    ],
)
def test_refusals(tiles, options, message):
    with pytest.raises(af.PlanError, match=message):
        af.plan.mosaic(tiles, "out.zarr", **options)


def test_maps_by_a_pattern_keep_their_place_and_a_plan_follows_a_tile_that_moves():
    geotiff("t2.tif", np.full((2, 3), 2, "u1"), 560)
    geotiff("t10.tif", np.full((2, 3), 10, "u1"), 500)
    (plan := af.plan.mosaic("t*.tif", "out.zarr", blend="first")).run()
    assert plan.output.read()[0].tolist() == [10, 10, 2, 2, 2]
    assert (plan.output.attrs["spatial:transform"], plan.output.attrs["crs"]) == (
        [30, 0, 500, 0, -30, 900],
        "EPSG:32633",
    )
    geotiff("t2.tif", np.full((2, 3), 2, "u1"), 590)
    plan.run()
    assert plan.output.read()[0].tolist() == [10, 10, 10, 2, 2, 2]
    geotiff("t3.tif", np.ones((2, 3), "u1"), 590, "EPSG:32634")
    with pytest.raises(af.PlanError, match="2 coordinate systems"):
        plan.run()


def test_missing_labels_and_dtypes():
    af.plan.copy(np.array([255, 2, 2, 2], "u1"), "t.zarr", kind="labels", attrs={"_FillValue": 255}).run()
    where = {"positions": [[0], [2]]}
    assert af.plan.mosaic(["t.zarr"] * 2, blend="max", **where).output.read().tolist() == [0, 2, 2, 2, 2, 2]
    halves = af.plan.mosaic([np.zeros(3, "u1"), np.ones(3, "u1")], dtype="f4", **where)
    assert halves.output.read().tolist() == [0, 0, 0.5, 1, 1]
    assert af.plan.mosaic([np.full(3, 2**64 - 1, "u8")] * 2, **where).output.read().min() > 2**63
