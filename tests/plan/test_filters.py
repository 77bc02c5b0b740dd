import numpy as np
import pytest
import scipy.ndimage as ndi
from hypothesis import given
from hypothesis import strategies as st
from skimage.morphology import ball

import arrayflow as af
from tests.support import assert_same, fresh, noise, read_by_all, shapes, sizes, stored

MODES = st.sampled_from(["reflect", "nearest", "mirror", "wrap", "constant"])
GREY = {"erode": ndi.grey_erosion, "dilate": ndi.grey_dilation, "open": ndi.grey_opening, "close": ndi.grey_closing}


def filtered(build, source, **options):
    plan = build(source, fresh(), durable=False, **{"chunks": 4, "block": 4} | options)
    plan.run()
    return read_by_all(plan.output.url)


@given(st.data(), shapes(side=10), st.floats(0.5, 6), st.sampled_from([0, 5, 100]))
def test_distance_is_scipys_up_to_its_limit(data, shape, most, threshold):
    values, voxel = noise(shape), data.draw(st.tuples(*[st.sampled_from([0.7, 1, 2.5])] * len(shape)))
    source, inside = stored(values, 8, voxel_size=voxel), values >= threshold
    found = filtered(af.plan.distance, source, max_distance=most, threshold=threshold)
    expected = np.full(shape, most) if inside.all() else np.minimum(ndi.distance_transform_edt(inside, voxel), most)
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert_same(found, filtered(af.plan.distance, inside, max_distance=most, voxel_size=voxel, block=-1))


@given(st.data(), shapes(side=8), MODES)
def test_gaussian_and_median_are_scipys(data, shape, mode):
    values = noise(np.add(shape, 3), data.draw(st.sampled_from(["uint8", "float32"])))
    sigma, size = np.divide(data.draw(sizes(len(shape), 0, 3)), 2), data.draw(sizes(len(shape), 1, 4))
    expected = ndi.gaussian_filter(values.astype("float32"), sigma, mode=mode)
    assert_same(filtered(af.plan.gaussian, values, sigma=sigma, boundary=mode), expected)
    assert_same(filtered(af.plan.median, values, size=size, boundary=mode), ndi.median_filter(values, size, mode=mode))


@pytest.mark.parametrize("operation", GREY)
@pytest.mark.parametrize("dtype", ["bool", "int16"])
def test_morphology_is_scipys(operation, dtype):
    values, scipys = ndi.maximum_filter(noise((7, 9, 11), dtype), 2), GREY[operation]
    assert_same(filtered(af.plan.morphology, values, operation=operation, radius=(0, 1, 2)), scipys(values, (1, 3, 5)))
    round = filtered(af.plan.morphology, values, operation=operation, radius=2, footprint="ball")
    assert_same(round, scipys(values, footprint=ball(2)))


def test_time_and_channel_are_left_alone():
    values = noise((3, 2, 9, 8))
    source = stored(values, dims="tcyx")
    expected = np.rint(ndi.gaussian_filter(values.astype("float32"), (0, 0, 1, 1))).astype("uint8")
    assert_same(filtered(af.plan.gaussian, source, sigma=1, dtype="uint8", per="c"), expected)
    assert_same(filtered(af.plan.median, source, size={"t": 3}), ndi.median_filter(values, (3, 1, 1, 1)))
    distances = filtered(af.plan.distance, source, max_distance=9, threshold=40)
    np.testing.assert_allclose(distances[1, 1], ndi.distance_transform_edt(values[1, 1] >= 40), rtol=1e-6)
    rounded = filtered(af.plan.distance, source, max_distance=9, threshold=40, dtype="uint8")
    assert_same(rounded, np.rint(distances).astype("uint8"))


def test_nan_spreads_and_huge_labels_stay_exact():
    found = filtered(af.plan.median, np.array([1, 2, np.nan, 4, 5, 9, 7], "float16"), size=3)
    assert_same(found, np.array([1, np.nan, np.nan, np.nan, 5, 7, 7], "float16"))
    huge = np.array([2**60 + 1, 0, 0, 0, 2**60 + 3], "uint64")
    assert_same(filtered(af.plan.morphology, huge, operation="dilate"), huge[[0, 0, 2, 4, 4]])


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (af.plan.gaussian, {"sigma": -1}, "negative"),
        (af.plan.gaussian, {"sigma": 1e6}, "budget"),
        (af.plan.median, {"size": 100}, "limit"),
        (af.plan.morphology, {"operation": "opening"}, "did you mean 'open'"),
        (af.plan.distance, {"max_distance": 0}, "above 0"),
        (af.plan.distance, {"max_distance": 1, "units": ("mm", "nm")}, "one unit"),
    ],
)
def test_wrong_keywords_are_refused(build, options, message):
    with pytest.raises(af.PlanError, match=message):
        build(np.zeros((8, 8)), "b.zarr", **options)
