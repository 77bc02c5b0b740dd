import itertools

import numpy as np
import pytest
import scipy.ndimage as ndi
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from skimage import morphology, segmentation

import arrayflow as af
from tests.support import (
    assert_same,
    boxes,
    canonical,
    fan_in,
    fresh,
    noise,
    read_by_all,
    shapes,
    sizes,
    storage,
    stored,
)


def watershed(source, **options):
    plan = af.plan.watershed(source, fresh(), durable=False, **options)
    plan.run()
    return read_by_all(plan.output.url)


def blocked(data, values, **options):
    """The watershed of the values, cut up at random."""
    ndim = values.ndim - options.get("affinities", False)
    source = stored(values, origin=data.draw(sizes(values.ndim, -5, 5)), chunks=8)
    with fan_in(data.draw(st.sampled_from([2, 32]))):
        return watershed(source, block=data.draw(sizes(ndim, 3, 9)), **data.draw(storage(ndim)), **options)


def distinct(data, shape):
    """Heights with no ties, rough or smooth."""
    rough = np.random.default_rng(data.draw(st.integers(0, 99))).random(shape)
    order = ndi.gaussian_filter(rough, data.draw(st.sampled_from([0, 1]))).reshape(-1).argsort()
    return order.argsort().reshape(shape).astype("float32")


def by_the_rule(heights, connectivity=1, inside=None):
    """The documented rule, element by element."""
    inside = np.ones(heights.shape, bool) if inside is None else inside
    offsets = np.argwhere(ndi.generate_binary_structure(heights.ndim, connectivity)) - 1
    elements = list(map(tuple, np.argwhere(inside)))
    index = {at: n for n, at in enumerate(elements)}
    around = {at: [to for step in offsets if step.any() and (to := tuple(at + step)) in index] for at in elements}
    lowest = {at: min([at, *around[at]], key=heights.__getitem__) for at in elements}
    level = {at: [to for to in around[at] if heights[to] == heights[at]] for at in elements if lowest[at] == at}

    def components(pairs):
        ends = np.array([(index[a], index[b]) for a, b in pairs]).reshape(-1, 2).T.astype(int)
        return connected_components(coo_array((np.ones(len(pairs)), ends), (len(index),) * 2), directed=False)[1]

    flats = [(at, to) for at in level for to in level[at] if to in level]
    plateaus, exits = components(flats), {}
    for pair in ((at, to) for at in level for to in level[at] if to not in level):
        exits.setdefault(plateaus[index[pair[0]]], pair)
    labels = np.zeros(heights.shape, int)
    labels[inside] = components([*lowest.items(), *flats, *exits.values()]) + 1
    return canonical(labels)


@given(st.data(), shapes(side=10))
def test_with_no_ties_it_is_scikit_images(data, shape):
    heights, connectivity = distinct(data, np.add(shape, 2)), data.draw(st.integers(1, len(shape)))
    expected = segmentation.watershed(heights, connectivity=connectivity)
    assert_same(blocked(data, heights, connectivity=connectivity), canonical(expected))


@pytest.mark.long
@given(st.data(), shapes(side=10), st.sampled_from(["uint8", "int64", "float64", "bool"]), st.booleans())
def test_plateaus_follow_the_rule(data, shape, dtype, has_mask):
    heights = (ndi.uniform_filter(noise(shape), data.draw(st.integers(1, 3))) // 100).astype(dtype)
    connectivity, inside = data.draw(st.integers(1, len(shape))), noise(shape, seed=1) > 40 if has_mask else None
    labels = blocked(data, heights, connectivity=connectivity, mask=inside)
    assert_same(labels, by_the_rule(heights, connectivity, inside))
    if not has_mask and min(shape) > 2 and np.ptp(heights.astype(int)):
        minima = morphology.local_minima(heights, connectivity=connectivity)
        assert labels.max() == ndi.label(minima, ndi.generate_binary_structure(len(shape), connectivity))[1]


@pytest.mark.long
@given(st.data(), shapes(side=10), st.booleans())
def test_with_no_ties_seeds_grow_as_in_scikit_image(data, shape, has_mask):
    heights, connectivity = distinct(data, shape), data.draw(st.integers(1, len(shape)))
    seeds = np.where(noise(shape, seed=2) < data.draw(st.integers(0, 40)), noise(shape, seed=3) % 5, 0)
    inside = noise(shape, seed=1) > 60 if has_mask else None
    expected = segmentation.watershed(heights, seeds, connectivity, mask=inside).astype("uint64")
    huge = np.where(seeds, np.uint64(2**64 - 9) + seeds, 0)
    labels = blocked(data, heights, seeds=huge, connectivity=connectivity, mask=inside)
    assert_same(labels, np.where(expected, np.uint64(2**64 - 9) + expected, 0))


@pytest.mark.long
@given(st.data(), shapes(side=10), st.sampled_from(["seeds", "min_depth", "neither"]), st.booleans())
def test_with_ties_nothing_depends_on_the_blocks(data, shape, kind, affinities):
    values = noise((len(shape), *shape) if affinities else shape) // data.draw(st.sampled_from([8, 64]))
    seeds = np.where(noise(shape, seed=2) < 20, noise(shape, seed=3) % 5, 0)
    options = {"seeds": {"seeds": seeds}, "min_depth": {"min_depth": 2}, "neither": {}}[kind]
    options |= {"affinities": affinities, "mask": data.draw(st.sampled_from([None, noise(shape, seed=1) > 40]))}
    options["connectivity"] = 1 if affinities else data.draw(st.integers(1, len(shape)))
    whole = watershed(values, chunks=-1, **options)
    assert_same(blocked(data, values, **options), whole)
    if kind == "min_depth":  # It only joins basins.
        plain = watershed(values, chunks=-1, **options | {"min_depth": 0})
        assert len(set(zip(plain.flat, whole.flat, strict=True))) == len(np.unique(plain))


@pytest.mark.long
@given(st.data(), shapes(side=10), st.integers(1, 60))
@pytest.mark.filterwarnings("ignore:Setting the shape on a NumPy array:DeprecationWarning:skimage")
def test_min_depth_keeps_one_basin_for_each_of_scikit_images_h_minima(data, shape, depth):
    heights = distinct(data, np.add(shape, 3))
    deep = morphology.h_minima(heights.astype(int), depth, ndi.generate_binary_structure(len(shape), 1)) > 0
    deep.flat[heights.argmin()] = True
    labels = blocked(data, heights, min_depth=depth)
    assert sorted(labels[deep]) == list(range(1, labels.max() + 1))


@pytest.mark.long
@given(st.data(), shapes(side=8), st.booleans())
def test_each_element_follows_its_strongest_edge(data, shape, has_seeds):
    affinities, index = distinct(data, (len(shape), *shape)), np.arange(np.prod(shape)).reshape(shape)
    edges = sorted(
        (-affinities[(axis, *at)], index[at], index[tuple(at - np.eye(len(shape), dtype=int)[axis])])
        for axis, at in itertools.product(range(len(shape)), np.ndindex(shape))
        if at[axis]
    )
    seeds = np.where(noise(shape, seed=2) < 30, index + 1, 0)
    groups, marked = index.reshape(-1).copy(), seeds.reshape(-1) > 0 if has_seeds else np.zeros(index.size, bool)
    for _, a, b in edges:  # Kruskal's method. With no seeds, an element is marked once it has its strongest edge.
        if not (marked[a] and marked[b]):
            groups[groups == groups[a]] = groups[b]
            marked[groups == groups[b]] = marked[a] or marked[b] or not has_seeds
    expected = canonical(np.where(marked | (not has_seeds), groups + 1, 0).reshape(shape))
    labels = blocked(data, affinities, affinities=True, **({"seeds": seeds} if has_seeds else {}))
    assert_same(canonical(labels), expected)
    assert not has_seeds or (labels[seeds > 0] == seeds[seeds > 0]).all()


@pytest.mark.long
@given(st.data(), shapes(2, 3, 8), st.sampled_from([{}, {"min_depth": 1}]))
def test_per_region_threshold_and_invert(data, shape, depth):
    heights, region, axis = noise(shape) // 32, data.draw(boxes(shape)), data.draw(st.integers(0, len(shape) - 1))
    labels = blocked(data, heights, region=region, per=axis, invert=True, threshold=2, **depth)
    planes = [by_the_rule(-plane.astype(int), 1, plane >= 2) for plane in np.moveaxis(heights[region], axis, 0)]
    expected = np.zeros(shape, int)
    expected[region] = np.stack([np.where(plane, plane + 1000 * n, 0) for n, plane in enumerate(planes)], axis)
    assert_same(labels, canonical(expected))


def test_a_plateau_through_many_blocks_stays_whole():
    heights = np.full((3, 60), 5, "uint8")
    assert (watershed(heights, chunks=2, block=2) == 1).all()
    heights[2, 0] = heights[0, -1] = 0
    labels = watershed(heights, chunks=2, block=2)
    assert (labels[:, :-2] == 1).all()
    assert_same(labels, by_the_rule(heights))


@pytest.mark.parametrize("depth", [0, 1e-300])
def test_infinite_heights_are_heights(depth):
    heights = np.array([-np.inf, -np.inf, -np.inf, 1, np.inf, np.inf, np.inf, np.inf, 0])
    assert watershed(heights, chunks=1, min_depth=depth).tolist() == [1] * 7 + [2] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": np.ones((4, 5), int)}, r"shape \(4, 6\)"),
        ({"seeds": np.ones((4, 6))}, "integer labels"),
        ({"seeds": np.ones((4, 6), int), "min_depth": 1}, "leave out"),
        ({"min_depth": -1}, "negative"),
        ({"affinities": True}, "one channel for each"),
        ({"min_size": -1}, "min_size"),
    ],
)
def test_wrong_keywords_are_refused(options, message):
    with pytest.raises(af.PlanError, match=message):
        af.plan.watershed(np.zeros((4, 6)), "b.zarr", **options)


def test_values_that_have_no_order_are_errors_and_the_last_result_stays():
    source = stored(noise((6, 8), "float32"), 4)
    plan = af.plan.watershed(source, "b.zarr")
    plan.run()
    before, source[5, 2] = plan.output.read(), np.nan
    with pytest.raises(af.TaskError, match=r"NaN at \(5, 2\).*mask="):
        plan.run()
    assert_same(plan.output.read(), before)
    assert watershed(source, mask=~np.isnan(source.read()))[5, 2] == 0
    with pytest.raises(af.TaskError, match="would change"):
        watershed(np.array([2**60, 2**60 + 1]))
    with pytest.raises(af.TaskError, match="label -1"):
        watershed(np.zeros(2), seeds=np.array([-1, 1]))
