import pickle

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import arrayflow as af
from arrayflow.api.array import view_of
from tests.support import METHODS, assert_same, counting, downsampled, files, fresh, noise, shapes, sizes, stored

FORMATS = [{}, {"format": "n5"}, {"shards": 6, "chunks": 2}]


@st.composite
def keys(draw, shape):
    """Mostly valid ones."""
    items, axis = [], 0
    for _ in range(draw(st.integers(0, len(shape) + 1))):
        n = shape[axis] if axis < len(shape) else 2
        index = st.integers(-n - (draw(st.integers(0, 15)) == 7), max(n - 1, 0))
        kind = draw(st.sampled_from(["array", "array", "list", "slice", "slice", "int", "mask", "new", "dots", "flag"]))
        width = int(kind not in ("new", "dots", "flag"))
        if kind == "array":
            items.append(
                draw(
                    npst.arrays("int16", st.sampled_from([(3,), (3,), (1,), (2, 1), (2, 3), (), (0,)]), elements=index)
                )
            )
        elif kind == "mask":
            width = draw(st.integers(1, 2))
            items.append(noise(shape[axis : axis + width] or (2,), bool, draw(st.integers(0, 9))))
        else:
            others = {
                "list": st.lists(index, max_size=3),
                "slice": st.slices(n + 1),
                "int": index,
                "flag": st.booleans(),
            }
            items.append(draw(others.get(kind, st.just(None if kind == "new" else ...))))
        axis += width
    return items[0] if len(items) == 1 and draw(st.booleans()) else tuple(items)


def array_of(values, data):
    options = {"chunks": data.draw(sizes(values.ndim, 1, 4)), **data.draw(st.sampled_from(FORMATS))}
    return stored(values, url=fresh(""), **options)


@settings(max_examples=8 * settings().max_examples)
@given(shapes(side=5), st.data())
def test_chains_of_views_read_and_write_as_numpy_does(shape, data):
    whole = counting(*shape)
    array = view = array_of(whole, data)
    places, writes = np.arange(whole.size).reshape(shape), True
    for _ in range(data.draw(st.integers(1, 4))):
        step = data.draw(st.sampled_from(["index"] * 4 + ["transpose", "concatenate", "stack"]))
        if step == "index":
            key = data.draw(keys(places.shape))
            try:
                places = np.asarray(places[key])
            except IndexError:
                with pytest.raises(IndexError):
                    view[key]
                continue
            view = view[key]
        elif step == "transpose":
            order = data.draw(st.permutations(range(places.ndim)))
            places, view = places.transpose(order), view.transpose(order)
        elif places.ndim:
            axis, writes = data.draw(st.integers(-places.ndim, places.ndim - 1)), False
            other = view[(*[slice(None)] * (axis % places.ndim), slice(None, None, -1))]
            places, view = (
                getattr(np, step)([places, np.flip(places, axis)], axis),
                getattr(af, step)([view, other], axis),
            )
        assert view.shape == places.shape
    assert_same(pickle.loads(pickle.dumps(view)).read(), np.asarray(whole.ravel()[places]))
    # An element that is in a concatenation twice gets equal values.
    values = (
        -counting(*places.shape)
        if writes and data.draw(st.booleans()) and not repeats(places)
        else -places.astype("int32")
    )
    view[...] = values
    whole.ravel()[places] = values
    assert_same(array.read(), whole)


def repeats(places):
    return len(np.unique(places)) < places.size


def test_the_last_of_equal_indices_wins():
    values, key = counting(5, 6), ([4, 0, 4, 0], slice(None, None, -2))
    array = stored(values, 2)
    array[key] = values[key] = -counting(4, 3)
    assert_same(array.read(), values)


@given(shapes(side=6), st.data())
def test_outer_and_absolute_indices(shape, data):
    values, origin = counting(*shape), data.draw(sizes(len(shape), -9, 9))
    array = stored(values, 2, origin=origin, dims="abc"[: len(shape)])
    picks = [data.draw(st.lists(st.integers(0, n - 1), max_size=4)) for n in shape]
    assert_same(array.oindex[tuple(picks)].read(), values[np.ix_(*picks)])
    assert_same(array.isel(dict(zip(array.dims, picks, strict=True))).read(), values[np.ix_(*picks)])
    assert_same(array.at[..., np.add(picks[-1], origin[-1]).astype(int)].read(), values[..., picks[-1]])
    with pytest.raises(IndexError, match="absolute"):
        array.at[[origin[0] - 1]]
    masks = [noise((n,), bool) for n in shape]
    array.oindex[tuple(masks)] = values[np.ix_(*masks)] = 0
    assert_same(array.read(), values)


def test_bad_indices():
    array = stored(counting(4, 5))
    for key in [1.5, "x", [0.5], np.array([2**63 + 1], "uint64"), (..., ...), [[0, 1], [2]], np.float64(1), {}]:
        with pytest.raises((IndexError, ValueError)):
            array[key]
    with pytest.raises(ValueError, match="zero"):
        array[[0], ::0]


def test_names_and_coordinates_follow():
    array = stored(counting(4, 5, 6), 2, dims="zyx", voxel_size=(3, 2, 1), origin=(0, 7, 0), attrs={"a": 1})
    view = array[[3, 0], 1:]
    assert (view.dims, view.origin, view.voxel_size, dict(view.attrs)) == (tuple("zyx"), (0, 8, 0), (1, 2, 1), {"a": 1})
    assert array[[3, 0], :, [1, 2]].dims == (None, "y")
    assert af.stack([array, array.transpose()], dim="t").dims == tuple("tzyx")
    assert af.concatenate([array, array.transpose()], "y").shape == (4, 10, 6)


def test_a_view_of_a_view_is_one_view_and_reads_only_its_chunks():
    boxes = []
    huge = af.virtual(lambda box: boxes.append(box.start) or sum(box.start), (10**9, 10**9), "int64", 10)
    view = huge[[5, 10**8, 77, 10**9 - 1]][::-1, 3:][[0, 3]].transpose()[[0, 10**6], [0, 1]]
    assert view_of(view).volume.inputs[0].volume is view_of(huge).volume
    assert not boxes
    assert view.read().tolist() == [10**9 - 10, 10**6]
    assert sorted(boxes) == [(0, 10**6), (10**9 - 10, 0)]
    boxes.clear()
    af.concatenate([huge, huge]).downsampled(2, "max")[:: 10**9 // 2, 0].read()
    assert boxes == [(0, 0), (0, 0)]


def test_a_scattered_write_commits_each_object_once(monkeypatch):
    array, keys = stored(counting(8, 8), 2, shards=4), []
    store = type(view_of(array).volume.store)
    put = store.put
    monkeypatch.setattr(store, "put", lambda self, key, *more, **how: keys.append(key) or put(self, key, *more, **how))
    array[[0, 3, 1, 7], [0, 3, 2, 7]] = 0
    assert sorted(keys) == ["c/0/0", "c/1/1"]


def test_writes_line_up_by_name():
    import xarray

    target, source = stored(np.zeros((2, 3, 3), "int32"), dims="zyx"), stored(counting(3, 3), dims="xy")
    for data in (source, xarray.DataArray(counting(3, 3), dims=("x", "y"))):
        target[...] = 0
        target[...] = data
        assert_same(target.read(), np.stack([counting(3, 3).T] * 2))
    target[...] = stored(counting(2), dims="z")
    assert target[:, 2, 2].read().tolist() == [1, 2]
    target[0] = stored(counting(3, 3))
    assert_same(target[0].read(), counting(3, 3))
    with pytest.raises(af.ConfigError, match="has the axis 'w'"):
        target[...] = stored(counting(3), dims="w")


@given(shapes(), st.sampled_from(METHODS), st.data())
def test_downsampled_equals_tensorstore(shape, method, data):
    values, origin = noise(shape, "int16", few=True), data.draw(sizes(len(shape), -9, 9))
    factors = data.draw(sizes(len(shape), 1, 4))
    expected, start = downsampled(values, factors, method, origin)
    source = stored(values, data.draw(sizes(len(shape), 2, 5)), origin=origin)
    view, key = source.downsampled(factors, method), tuple(data.draw(st.slices(n)) for n in expected.shape)
    assert_same(view[key].read(), expected[key])
    if expected.size:
        planned = af.plan.downsample(source, fresh(), factors=factors, method=method).output
        assert (view.origin, view.voxel_size, view.translation) == (start, planned.voxel_size, planned.translation)


def test_concatenations():
    small, wide = stored(counting(3, dtype="uint8"), 2), stored(counting(4, dtype="int16"), 2)
    both = af.concatenate([small, wide])
    assert both.dtype == "int16"
    before = files()
    for key in (slice(None), [6, 0]):
        with pytest.raises(af.ConfigError, match="-1 would change"):
            both[key] = -1
    assert files() == before
    for _ in range(2):
        af.concatenate([wide[:1], wide[1:2], small]).update(lambda part: part + 1, token="once")
    assert both.read().tolist() == [2, 3, 4, 2, 3, 3, 4]
    for _ in range(100):
        both = af.concatenate([both, np.ones(1, "int16")])
    assert both[5:9].read().tolist() == [3, 4, 1, 1]
    with pytest.raises(af.ConfigError, match="nest at most 32"):
        [both := af.concatenate([both[1:]]) for _ in range(40)]
    for bad in ([], [small, stored(counting(2, 2))], ["a.zarr"]):
        for join in (af.concatenate, af.stack):
            with pytest.raises(af.ConfigError):
                join(bad)


def test_virtual():
    ramp = af.virtual(lambda box: np.arange(*box.start, *box.stop), shape=(7,), dtype="int8", chunks=(3,), origin=-2)
    assert ramp[::-2].read().tolist() == [4, 2, 0, -2]
    for function, match in [(lambda box: np.ones(2), "returned shape"), (lambda box: 999, "would change")]:
        with pytest.raises(af.ConfigError, match=match):
            af.virtual(function, shape=3, dtype="int8").read()
    for view in (ramp, ramp[[0]], stored(counting(4)).downsampled(2)):
        with pytest.raises(af.ConfigError, match="can only be read"):
            view[...] = 0


def test_a_comparison_is_never_taken_for_a_mask():
    array = stored(counting(4))
    for compare in (lambda: array != 1, lambda: array == array, lambda: 1 in array):
        with pytest.raises(TypeError, match="read"):
            compare()
    assert (counting(4) == array).all()
    assert {array: 1}[array] == 1


def test_a_token_counts_once_however_a_concatenation_is_cut():
    array = stored(counting(4), 2)
    both = af.concatenate([array, stored(counting(1))])
    for view in (both[:2], both):
        view.update(lambda part: part + 100, token="k")
    assert array.read().tolist() == [101, 102, 103, 104]


def test_isel_refuses_what_xarray_would_take_for_points():
    values = np.arange(12).reshape(3, 4)
    array, picks = stored(values, dims="yx"), xr.DataArray([2, 0], dims="point")
    with pytest.raises(af.ConfigError, match="stand for points"):
        array.isel(y=picks, x=picks)
    apart = {"y": picks, "x": picks.rename(point="other")}
    assert_same(array.isel(apart).read(), xr.DataArray(values, dims=("y", "x")).isel(apart).values)
