import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrayflow as af
from tests.support import (
    METHODS,
    assert_same,
    boxes,
    counting,
    downsampled,
    fresh,
    noise,
    read_by_all,
    shapes,
    sizes,
    storage,
    stored,
)


def reduced(values, source_dtype, factors, chunks=None, **options):
    plan = af.plan.downsample(stored(np.array(values, source_dtype), chunks), fresh(), factors=factors, **options)
    plan.run()
    return read_by_all(plan.output.url).tolist()


@given(st.data(), shapes(1, 4, 20), st.sampled_from(["uint8", "int16", "uint64", "float32"]), st.sampled_from(METHODS))
def test_downsampling_equals_tensorstore(data, shape, dtype, method):
    ndim, values = len(shape), noise(shape, dtype, few=method == "mode")
    origin = data.draw(st.just((0,) * ndim) | sizes(ndim, -9, 9))
    factors = data.draw(st.just((2,) * ndim) | sizes(ndim, 1, 5))
    whole, start = downsampled(values, factors, method, origin)
    region = data.draw(st.just(...) | boxes(whole.shape)) if whole.size else ...
    plan = af.plan.downsample(
        stored(values, origin=origin, **data.draw(storage(ndim))),
        fresh(),
        factors=factors,
        method=method,
        region=region,
        block=data.draw(st.none() | sizes(ndim, 1, 9)),
        durable=False,
        **data.draw(storage(ndim)),
    )
    plan.run()
    expected = np.zeros_like(whole)
    expected[region] = whole[region]
    assert_same(read_by_all(plan.output.url), expected, method)
    assert plan.output.origin == start
    assert plan.run().tasks_run == 0


def test_integer_means_neither_truncate_nor_overflow():
    """Case 8."""
    assert reduced(reduced([1, 2, 2, 3], "uint8", 2), "uint8", 2) == [2]
    assert reduced([255, 255], "uint8", 2) == [255]
    assert reduced([0, 1, 1, 2], "uint8", 2) == [0, 2]


def test_an_edge_window_reduces_what_it_has():
    """Case 9."""
    assert reduced([10, 20, 30, 40, 50], "uint8", 2, chunks=4) == [15, 35, 50]


@pytest.mark.parametrize(("method", "translation"), [("mean", -19.825), ("stride", -20)])
def test_coordinates_shift_by_half_a_voxel(method, translation):
    """Case 10."""
    source = stored(counting(4, 6), dims="ty", voxel_size=(60, 0.35), translation=(5, -20))
    af.plan.downsample(source, "b.zarr", factors={"y": 2}, method=method).run()
    assert af.open("b.zarr").voxel_size == (60, 0.7)
    assert af.open("b.zarr").translation == pytest.approx((5, translation))


def test_labels_do_not_pass_through_floats():
    """Case 11."""
    assert reduced([2, 8, 8, 8], "uint64", 4, kind="labels") == [8]
    for method in METHODS:
        assert reduced([2**53 + 1] * 2, "uint64", 2, method=method) == [2**53 + 1]


def test_nodata_is_not_averaged_in():
    """Case 12."""
    assert reduced([100, -9999, -9999, -9999], "int16", 2, nodata=-9999) == [100, -9999]
    assert reduced([1, np.nan, 3, 4], "float32", 2, nodata=np.nan) == [1, 3.5]


def test_windows_follow_absolute_coordinates():
    plan = af.plan.downsample(stored(np.array([0, 10, 20, 30, 40], "uint8"))[1:], "b.zarr", factors=2)
    plan.run()
    assert (plan.output.read().tolist(), plan.output.origin) == ([10, 25, 40], (0,))


def test_a_float_target_gets_the_unrounded_mean():
    assert reduced([1, 2], "uint8", 2, dtype="float32") == [1.5]


def test_a_window_far_larger_than_a_chunk_is_streamed_within_the_budget():
    values = noise((256, 512))
    plan = af.plan.downsample(stored(values, 32), "b.zarr", factors=16, memory="32KiB")
    plan.run()
    assert_same(read_by_all("b.zarr"), downsampled(values, (16, 16), "mean")[0])


def test_a_view_as_the_target():
    target = af.create("t.zarr", (9, 9), dtype="int32", chunks=2)
    af.plan.downsample(stored(counting(10, 8), 3), target[3:8, 1:5], factors=2).run()
    assert_same(target[3:8, 1:5].read(), downsampled(counting(10, 8), (2, 2), "mean")[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factors": 0}, "at least 1"),
        ({"factors": (2, 2, 2)}, "has 3 values"),
        ({"factors": 1.5}, "whole numbers"),
        ({"factors": (2, 2), "per": 0}, "keeps apart"),
        ({"method": "meen"}, "did you mean 'mean'"),
        ({"nodata": np.nan}, "nodata"),
        ({"factor": 2}, "did you mean 'factors'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(af.PlanError, match=message):
        af.plan.downsample(stored(counting(4, 6)), "b.zarr", **options)
