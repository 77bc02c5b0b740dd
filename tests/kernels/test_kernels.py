import platform
import warnings

import numba
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st

import arrayflow as af
from arrayflow.kernels import bitruns, components, halving, windows
from arrayflow.kernels.downsample import downsample
from tests.support import FLOATS, INTEGERS, METHODS, assert_same, boxes, downsampled, noise, shapes, sizes

WINDOWS = [
    (2,),
    (3,),
    (2, 2),
    (1, 2),
    (2, 1),
    (4, 3),
    (2, 2, 2),
    (1, 2, 2),
    (2, 1, 2),
    (3, 2, 30),
    (2, 2, 2, 2),
    (1, 2, 1, 2, 2),
]


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS])
def test_every_method_equals_tensorstore(dtype):
    for seed, factors in enumerate(WINDOWS):
        rng = np.random.default_rng(seed)
        shape = (*rng.integers(1, 8, len(factors) - 1), 150 + seed)
        for method in METHODS:
            for few, origin in [(True, (0,) * len(shape)), (False, tuple(rng.integers(-5, 5, len(shape)).tolist()))]:
                data = noise(shape, dtype, seed, few)
                expected = downsampled(data, factors, method, origin)[0]
                assert_same(downsample(data, factors, method, origin), expected, method)


def test_complex_numbers():
    data = noise((7, 9), "complex64", few=True)
    for method in ("mean", "stride"):
        assert_same(downsample(data, (2, 3), method), downsampled(data, (2, 3), method)[0], method)
    assert_same(downsample(data, (7, 3), "max")[0], data.reshape(7, 3, 3).max((0, 2)))
    assert downsample(np.array([1j, 5, 5, 5]), (2,), "mean", nodata=5).tolist() == [1j, 5]


@given(sizes(2, 1, 4), st.sampled_from(["mean", "min", "max"]), st.sampled_from([np.nan, -1.0]))
def test_nodata_is_left_out_like_numpy_leaves_out_nan(factors, method, nodata):
    data = noise((12, 12), "float64")
    data[noise((12, 12), "bool", 1) | noise((12, 12), "bool", 2)] = np.nan
    with warnings.catch_warnings(action="ignore"):
        expected = getattr(np, f"nan{method}")(data.reshape(12 // factors[0], factors[0], -1, factors[1]), (1, 3))
    found = downsample(np.nan_to_num(data, nan=nodata), factors, method, nodata=nodata)
    assert_same(found, np.nan_to_num(expected, nan=nodata), method)


def test_nan_and_huge_floats():
    data = np.array([1, np.nan, 2, np.nan, np.nan, 1, 5, 5, np.nan])
    for method in ("mean", "min", "max", "median"):
        assert np.isnan(downsample(data, (3,), method)).all()
    assert_same(downsample(data, (3,), "mode"), np.array([1, np.nan, 5]))
    for factor in (2, 4):
        assert set(downsample(np.full(4, 1.7e308), (factor,), "mean")) == {1.7e308}


@given(st.data(), shapes(1, 5), st.floats(0.1, 0.9))
def test_labels_equal_scipy(data, shape, density):
    mask = np.random.default_rng(1).random(shape) < density
    connectivity = data.draw(st.integers(1, len(shape)))
    expected, count = scipy.ndimage.label(mask, scipy.ndimage.generate_binary_structure(len(shape), connectivity))
    found = components.label(mask, (True,) * len(shape), connectivity)
    assert_same(found.paint(np.arange(1, count + 1, dtype=expected.dtype)), expected)
    assert found.sizes.tolist() == np.bincount(expected.reshape(-1))[1:].tolist()


def test_kernels_release_the_gil_and_are_cached():
    compiled = [
        value
        for module in (bitruns, components, halving, windows)
        for value in vars(module).values()
        if isinstance(value, numba.core.dispatcher.Dispatcher) and not value.targetoptions.get("forceinline")
    ]
    assert len(compiled) >= 10
    assert all(kernel.targetoptions["nogil"] and kernel.stats.cache_path for kernel in compiled)


@given(st.data(), st.integers(0, 3), st.sampled_from([32, 63, 64, 65, 128, 150]), st.integers(20, 250))
def test_wide_rows_of_booleans_are_labelled_as_scipy_does(data, rank, width, density):
    shape = (*data.draw(sizes(rank, 1, 5)), width)
    joined = (*data.draw(st.tuples(*[st.booleans()] * rank)), True)
    connectivity = data.draw(st.sampled_from([1, 1, sum(joined)]))
    structure = scipy.ndimage.generate_binary_structure(rank + 1, connectivity)
    for axis in np.flatnonzero(~np.array(joined)):
        np.moveaxis(structure, axis, 0)[::2] = False
    values = noise(shape, seed=density) < density
    expected, count = scipy.ndimage.label(values, structure)
    found, part = components.label(values, joined, connectivity), data.draw(boxes(shape))
    box = af.Box((span.start for span in part), (span.stop for span in part))
    assert_same(found.paint(np.arange(1, count + 1, dtype="int32"), box), expected[part])
    assert found.sizes.tolist() == np.bincount(expected.reshape(-1))[1:].tolist()


@pytest.mark.parametrize(("factors", "method"), [((2, 2, 2), "mean"), ((3, 1, 2), "mode"), ((1, 2, 2), "max")])
def test_an_array_of_many_rows_is_reduced_in_slabs_alike(factors, method):
    data, origin = noise((301, 233, 3), few=True), (-5, 1, 0)
    assert_same(downsample(data, factors, method, origin), downsampled(data, factors, method, origin)[0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("shape", "sigma"), [((300,), (2.5,)), ((5, 3, 140), (4, 0.1, 1)), ((9, 150, 1), (1, 0, 3))])
def test_the_compiled_gaussian_gives_scipys_bits_or_is_not_used(shape, sigma, dtype, monkeypatch):
    from arrayflow.kernels import filters, gaussian

    monkeypatch.setattr(filters, "_WORTH_COMPILING", 0)
    values = noise(shape, dtype)
    values.flat[7] = np.nan
    expected = scipy.ndimage.gaussian_filter(values, sigma)
    np.testing.assert_array_equal(filters.gaussian(values, sigma, 4, None), expected, strict=True)
    assert gaussian.equals_scipy() or platform.machine() != "x86_64"
