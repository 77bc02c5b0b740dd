"""`resample` equals SciPy for any chunks, blocks and budget."""

import os

import numpy as np
import pytest
import scipy.ndimage as ndi
from scipy.spatial.transform import Rotation

import arrayflow as af
from arrayflow.array.stored import StoredVolume
from tests.plan.test_mosaic import geotiff
from tests.support import noise

EXAMPLES = int(os.environ.get("EXAMPLES", "40"))


def stored(values, chunks=8, url="in.zarr", **options):
    af.plan.copy(values, url, chunks=chunks, durable=False, **options).run()
    return url


def resampled(source, run=None, **options):
    plan = af.plan.resample(source, "out.zarr", durable=False, overwrite=True, **options)
    plan.run(**run or {})
    return plan.output


def check_random(seed, **run):
    rng = np.random.default_rng(seed)
    ndim, order = int(rng.integers(1, 4)), int(rng.choice([0, 1, 1, 3]))
    values = rng.uniform(-100, 100, rng.integers(1, 40, ndim))
    values = (abs(values) if seed % 3 == 1 else values).astype(["f4", "u2", "i2"][seed % 3])
    matrix = [
        np.eye(ndim) + rng.normal(0, 0.4, (ndim, ndim)),
        rng.choice([0.1, 0.5, 1, 1.5, -1, 3], ndim),
        np.diag(rng.choice([0.3, 0.5, 1, 2], ndim))[rng.permutation(ndim)],
        np.eye(ndim) + np.eye(ndim, k=1) * rng.choice([0.1, 0.5, -2]),
    ][rng.integers(4)]
    offset, shape = rng.choice([0, 0, 0.5, -3, 0.7, 11], ndim), tuple(rng.integers(1, 50, ndim).tolist())
    boundary = str(rng.choice(["constant", "nearest"]))
    expected = ndi.affine_transform(values, matrix, offset, shape, order=order, mode=boundary, cval=7)
    source = stored(values, tuple(rng.integers(3, 20, ndim).tolist()))
    how = {"matrix": matrix, "offset": offset, "shape": shape, "order": order, "boundary": boundary, "cval": 7}
    found = resampled(source, run, **how, chunks=tuple(rng.integers(6, 30, ndim).tolist()), memory="4MiB").read()
    np.testing.assert_allclose(found, expected, 0, 0 if order < 3 else 1e-3 if seed % 3 == 0 else 1, strict=True)
    np.testing.assert_array_equal(af.plan.resample(values, **how).output.read(), found)


@pytest.mark.filterwarnings("ignore:The behavior of affine_transform")
@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_it_equals_scipy(seed):
    check_random(seed)


@pytest.mark.long
@pytest.mark.parametrize("engine", ["dask", "beam"])
def test_on_other_engines(engine, request):
    check_random(3, engine=engine, **{"client": request.getfixturevalue("dask_client")} if engine == "dask" else {})


@pytest.mark.parametrize("how", [{"voxel_size": 0.5}, {"shape": (24, 5, 7)}, {"voxel_size": {"z": 0.7}}])
def test_each_element_lies_where_its_coordinates_say(how):
    """The source holds a linear function of its own coordinates."""

    def ramp(array):
        axes = zip(array.translation, array.box.start, array.box.stop, array.voxel_size, strict=True)
        z, y, x = np.ix_(*(at + np.arange(start, stop) * size for at, start, stop, size in axes))
        return z + 2 * y - 3 * x

    where = {"dims": "zyx", "voxel_size": (2, 0.25, 0.25), "translation": (5, -1, 0), "units": "micrometer"}
    source = af.create("in.zarr", (9, 20, 30), dtype="f8", chunks=8, **where)
    source[...] = ramp(source)
    out = resampled(source[1:, 2:], **how)
    inner = np.s_[2:-2, 1:-1, 1:-1]
    np.testing.assert_allclose(out.read()[inner], ramp(out)[inner], atol=1e-9)
    assert (out.units, out.dims) == (source.units, source.dims)
    np.testing.assert_allclose(np.multiply(out.shape, out.voxel_size), (16, 4.5, 7.5), atol=0.35)


def test_channels_are_left_alone_and_a_rotation_keeps_the_voxel_size():
    values, turn = noise((2, 12, 14, 16), "uint8"), Rotation.from_rotvec([0.2, 0.3, 0.1]).as_matrix()
    out = resampled(stored(values, dims="czyx", voxel_size=(1, 4, 4, 4)), matrix=np.c_[turn / 2, [1, 2, 3]], dtype="f4")
    expected = [ndi.affine_transform(each, turn / 2, (1, 2, 3), order=1, output="f4") for each in values]
    np.testing.assert_array_equal(out.read(), expected)
    np.testing.assert_allclose([out.voxel_size, out.translation], [(1, 2, 2, 2), (0, 4, 8, 12)])


def test_labels_take_the_nearest_value_with_all_their_bits():
    labels = np.array([2**63 + 1, 5], "u8")
    out = resampled(stored(labels, kind="labels"), shape=4)
    assert (out.read().tolist(), out.kind) == (labels.repeat(2).tolist(), "labels")


def test_a_task_reads_only_the_chunks_that_it_maps_to_and_an_edit_redoes_only_those(monkeypatch):
    values, shear, read, load = noise((64, 96), "uint8"), [[1, 0], [1, 1]], [], StoredVolume.load
    how = {"matrix": shear, "shape": (64, 32), "order": 0, "chunks": (64, 8), "block": (64, 8)}
    plan = af.plan.resample(stored(values), "out.zarr", **how)
    monkeypatch.setattr(StoredVolume, "load", lambda v, r, *a: read.extend(v.keys(r)) or load(v, r, *a))
    plan.run()
    assert len(read) <= 4 * 8 * 3  # The box around what each task maps to has 72 chunks.
    af.open("in.zarr", "r+")[63, 90] = values[63, 90] = 1
    assert plan.run().tasks_run <= 2
    np.testing.assert_array_equal(plan.output.read(), ndi.affine_transform(values, shear, 0, (64, 32), order=0))


def test_it_fuses_and_stays_sparse():
    source = af.create("in.zarr", (64, 64), dtype="f4", chunks=8)
    source[:4, :4] = 1
    report = af.plan.copy(af.plan.resample(af.lazy(source) * 2, voxel_size=0.5).output * 3, "out.zarr").run()
    expected = ndi.zoom(source.read() * 2, 2, order=1, mode="nearest", grid_mode=True) * 3
    np.testing.assert_array_equal(af.open("out.zarr").read(), expected)
    assert (report.objects_written, report.scratch_bytes) == (4, 0)


def test_a_large_reduction_fits_a_small_budget():
    values = noise((300, 200, 200), "uint8")
    expected = ndi.affine_transform(values, np.eye(3) * 20, 9.5, (15, 10, 10), order=1)
    np.testing.assert_array_equal(resampled(stored(values, 32), voxel_size=20, memory="2MiB").read(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matrix": [[1, 2], [2, 4]]}, "singular"),
        ({"matrix": np.ones((3, 3))}, "does not suit 2 axes"),
        ({"matrix": [[1, 0], [0]]}, "rows of numbers"),
        ({"matrix": [1, np.nan]}, "finite"),
        ({"matrix": np.eye(3), "offset": 1}, "leave offset"),
        ({}, "needs one of"),
        ({"shape": 3, "voxel_size": 1}, "needs one of"),
        ({"voxel_size": 0}, "signs"),
        ({"voxel_size": 1e-20}, r"2\*\*40"),
        ({"shape": 3, "order": 2}, "order is"),
        ({"shape": 3, "order": 1, "kind": "labels"}, "only 0 for labels"),
        ({"shape": 3, "boundary": "wrap"}, "no boundary"),
        ({"offset": 1, "cval": -1}, "cval"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(af.PlanError, match=message):
        af.plan.resample(np.ones((4, 4), "u1"), "out.zarr", **options)


@pytest.mark.parametrize("order", [0, 1])
def test_a_shape_equals_zoom_to_the_bit(order):
    values = noise((60, 6), "uint8")
    expected = ndi.zoom(values, 1.5, order=order, mode="nearest", grid_mode=True)
    np.testing.assert_array_equal(resampled(values, shape=(90, 9), order=order).read(), expected)


def test_a_voxel_size_in_other_units_leaves_time_and_channels_alone():
    where = {"dims": "tcyx", "voxel_size": (5, 1, 0.5, 0.5), "units": ("second", None, "micrometer", "micrometer")}
    omero = {"omero": {"channels": [{"label": "a"}, {"label": "b"}]}}
    out = resampled(stored(noise((1, 2, 4, 4), "uint8"), **where, attrs=omero), voxel_size=250, units="nanometer")
    assert (out.shape, out.voxel_size, out.translation) == ((1, 2, 8, 8), (5, 1, 250, 250), (0, 0, -125, -125))
    assert (out.units, out.attrs["omero"]) == (("second", None, "nanometer", "nanometer"), omero["omero"])


def test_a_rounded_rotation_is_a_rotation():
    turn = Rotation.from_euler("xyz", [20, 60, 100], degrees=True).as_matrix().round(3)
    np.testing.assert_allclose(resampled(np.ones((4, 4, 4)), matrix=turn).voxel_size, 1, atol=0.01)


@pytest.mark.parametrize(("how", "size"), [({"shape": 80}, 15), ({"voxel_size": (-40, 40)}, 40)])
def test_a_map_keeps_its_corner(how, size):
    geotiff("map.tif", noise((40, 40), "uint8"), 500)
    np.testing.assert_allclose(resampled("map.tif", **how).attrs["spatial:transform"], [size, 0, 500, 0, -size, 900])


def test_cval_may_need_the_targets_dtype():
    assert resampled(np.ones(2, "u1"), offset=1, dtype="i2", cval=-1).read().tolist() == [1, -1]


def test_a_rotated_map_warns_that_it_loses_its_place():
    geotiff("map.tif", noise((8, 8), "uint8"), 500)
    with pytest.warns(UserWarning, match="spatial:transform"):
        assert "spatial:transform" not in resampled("map.tif", matrix=[[0, 1], [1, 0]]).attrs
