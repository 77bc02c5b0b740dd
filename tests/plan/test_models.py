"""segment_with and blend."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import label

import arrayflow as af
from tests.support import (
    assert_same,
    boxes,
    canonical,
    fan_in,
    fresh,
    noise,
    outside_data,
    read_by_all,
    shapes,
    sizes,
    storage,
    stored,
)


def result(build, fn, source, **options):
    plan = build(fn, source, fresh(), durable=False, **options)
    plan.run()
    return read_by_all(plan.output.url)


def components(block, connectivity=1):
    return label(block, connectivity=connectivity).astype("uint64") * 2**40  # Any ids will do.


@pytest.mark.long
@given(st.data(), shapes(side=10), st.booleans(), st.sampled_from([0.5, 1]))
def test_components_of_blocks_make_the_components_of_the_whole(data, shape, has_mask, min_overlap):
    ndim, values, region = len(shape), noise(shape) % 3, data.draw(st.just(...) | boxes(shape))
    connectivity, mask = data.draw(st.integers(1, ndim)), noise(shape, seed=1) > 60 if has_mask else None
    options = {"halo": data.draw(sizes(ndim, 0, 4).filter(any)), "min_overlap": min_overlap, **data.draw(storage(ndim))}
    source = stored(values, 8, origin=data.draw(sizes(ndim, -5, 5)))
    with fan_in(data.draw(st.sampled_from([2, 32]))):
        labels = result(
            af.plan.segment_with,
            components,
            source,
            kwargs={"connectivity": connectivity},
            mask=mask,
            region=region,
            block=3,
            **options,
        )
    expected = np.zeros(shape, "uint32")
    expected[region] = canonical(components((values if mask is None else values * mask)[region], connectivity))
    assert_same(labels, expected)


@pytest.mark.long
@pytest.mark.parametrize(("connectivity", "count"), [(1, 559), (3, 554)])
def test_the_flyem_bodies_are_partitioned_as_in_one_piece(connectivity, count):
    with np.load(outside_data("flyem") / "bodies.npz") as archive:
        bodies = archive["bodies"]
    labels = result(
        af.plan.segment_with, components, stored(bodies, 64), kwargs={"connectivity": connectivity}, halo=4, block=64
    )
    assert labels.max() == count
    assert_same(labels, canonical(components(bodies, connectivity)))


def test_neighbours_that_touch_at_a_border_stay_apart_and_per_keeps_channels():
    values = np.zeros((2, 3, 4, 12), "uint8")
    values[:, 1, :, 2:6], values[:, 1, :3, 6:9] = 7, 9
    source = stored(values, (1, 1, 4, 6), dims="tcyx")
    labels = result(af.plan.segment_with, lambda block: block[1], source, halo=2, per="t", drop_axes="c")
    assert_same(labels, canonical(values[:, 1] * np.array([1, 2])[:, None, None]))


def test_a_speck_that_two_blocks_give_to_different_objects_joins_nothing():
    def speckled(block, box):
        labels = np.zeros((12, 32), int)
        labels[:5, 4:20], labels[6:10, 12:28], labels[11, 15] = 1, 2, 2 if box.start[1] else 1
        return labels[:, box.start[1] : box.stop[1]]

    assert result(af.plan.segment_with, speckled, np.ones((12, 32)), halo=(0, 4), chunks=(12, 16)).max() == 2


@pytest.mark.parametrize(("min_overlap", "count"), [(0.5, 1), (0.51, 2)])
def test_objects_join_where_they_agree_enough(min_overlap, count):
    def disagreeing(block, box):
        index = np.arange(box.start[0], box.stop[0])
        return ((index >= 5) & (index < 12) if box.start[0] else (index >= 2) & (index < 9)).astype(int)

    # In the overlap from 4 to 12 they share 4 elements of 8.
    assert (
        result(af.plan.segment_with, disagreeing, np.zeros(16), chunks=8, halo=4, min_overlap=min_overlap).max()
        == count
    )


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda block: block[1:], "returned shape"),
        (lambda block: block / 2, "float64 labels"),
        (lambda block: block > 0, "bool labels"),
        (lambda block: -block, "negative"),
        (lambda block: (block, {}), "tuple"),
    ],
)
def test_a_wrong_result_is_an_error_and_the_last_labels_stay(fn, message):
    source = stored(np.ones(8, int), 4)
    af.plan.segment_with(np.copy, source, "b.zarr", halo=1).run()
    with pytest.raises(af.TaskError, match=message):
        af.plan.segment_with(fn, source, "b.zarr", halo=1).run()
    assert read_by_all("b.zarr").tolist() == [1] * 8


def test_an_edit_calls_the_segmenter_only_near_it():
    source, calls = stored(noise(64) % 2, 4), []
    plan = af.plan.segment_with(
        lambda block: calls.append(1) or label(block), source, "b.zarr", halo=1, block=4, version=1
    )
    plan.run()
    source[30] = 5
    plan.run()
    assert len(calls) == 16 + 3
    assert_same(plan.output.read(), canonical(label(source.read())))


def centred(patch):
    """Its result for an element depends on where the patch lies."""
    return patch - patch.mean(dtype="float64")


def by_whole_array(fn, values, patch, overlap):
    padded = np.pad(values, [(0, max(p - n, 0)) for p, n in zip(patch, values.shape, strict=True)], "symmetric")
    total, weight, window, starts = np.zeros(padded.shape), np.zeros(padded.shape), np.ones(()), []
    for n, p, o in zip(padded.shape, patch, overlap, strict=True):
        rise = np.clip(np.minimum(np.arange(p) + 0.5, p - 0.5 - np.arange(p)) / (o or 1e-9), 0, 1)
        window = np.multiply.outer(window, 3 * rise**2 - 2 * rise**3)
        starts.append(sorted({min(start, n - p) for start in range(0, n, p - o)}))
    for picks in np.ndindex(*map(len, starts)):
        place = tuple(slice(own[k], own[k] + p) for own, k, p in zip(starts, picks, patch, strict=True))
        total[place] += window * fn(padded[place])
        weight[place] += window
    return (total / weight)[tuple(map(slice, values.shape))], np.prod(list(map(len, starts)))


@given(st.data(), shapes(side=8), st.booleans())
def test_blend_is_the_weighted_mean_and_the_same_to_the_bit_for_any_blocks(data, shape, is_cut):
    ndim, values, calls = len(shape), noise(shape), []
    patch = data.draw(sizes(ndim, 2, 7))
    options = {"patch": patch, "overlap": [data.draw(st.integers(0, n // 2)) for n in patch], "version": 1}
    whole = result(af.plan.blend, centred, values, chunks=-1, **options)
    expected, count = by_whole_array(centred, values, patch, options["overlap"])
    np.testing.assert_allclose(whole, expected, atol=1e-4)

    region, mask = (data.draw(boxes(shape)), noise(shape, seed=1) > 200) if is_cut else (..., None)
    source = stored(values, 8, origin=data.draw(sizes(ndim, -5, 5)))
    options |= {"region": region, "mask": mask, "block": data.draw(sizes(ndim, 1, 9)), **data.draw(storage(ndim))}
    cut = result(af.plan.blend, lambda each: calls.append(each.shape) or centred(each), source, **options)
    expected = np.zeros_like(whole)
    expected[region] = (np.where(mask, whole, 0) if is_cut else whole)[region]
    assert_same(cut, expected)
    assert set(calls) <= {patch}
    assert len(calls) <= count if is_cut else len(calls) == count


def test_batches_channels_and_per():
    values = noise((2, 3, 9, 11))

    def model(batch, box):
        assert (batch.shape, len(box)) == ((4, 3, 6, 5), 4)
        return np.stack([batch[:, 0], batch[:, 2]], 1)

    axes = {"per": "t", "drop_axes": "c", "new_axes": {"class": 2}}
    source = stored(values, (1, 1, 4, 4), dims="tcyx")
    assert_same(result(af.plan.blend, model, source, patch=(6, 5), batch=4, dtype="uint8", **axes), values[:, ::2])
    assert_same(result(af.plan.blend, lambda patch: patch[::-1], source[0], patch=2, dtype="uint8"), values[0, ::-1])


def test_blend_follows_its_source_and_its_weights_and_resumes():
    source, calls = stored(noise(200), 10), []
    Path("weights").write_text("2")

    def model(patch, state):
        calls.append(1)
        if os.path.exists("broken") and len(calls) > 30:
            raise RuntimeError("out of memory")
        return patch * state

    setup = {"setup": lambda: float(Path("weights").read_text()), "depends_on": "weights", "version": 1}
    plan = af.plan.blend(model, source, "b.zarr", patch=8, overlap=3, block=10, **setup)
    Path("broken").touch()
    with pytest.raises(af.TaskError):
        plan.run(workers=1)
    os.remove("broken")
    calls.clear()
    plan.run()
    assert len(calls) == 40 - 30
    assert plan.run().tasks_run == 0
    calls.clear()
    source[100] = 0
    plan.run()
    assert len(calls) < 15
    assert_same(plan.output.read(), source.read() * np.float32(2))
    Path("weights").write_text("30")
    plan.run()
    assert_same(plan.output.read(), source.read() * np.float32(30))


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (af.plan.segment_with, {"halo": 0}, "matched in the halo"),
        (af.plan.segment_with, {"halo": 1, "min_overlap": 0}, "above 0"),
        (af.plan.blend, {"patch": 4, "overlap": 4}, "smaller than the patch"),
        (af.plan.blend, {"patch": 4, "batch": 0}, "batch"),
        (af.plan.blend, {"patch": (2, 4), "per": 0}, "cuts an axis"),
        (af.plan.blend, {"patch": 4, "dtype": "bool"}, "means"),
    ],
)
def test_wrong_keywords_are_refused(build, options, message):
    with pytest.raises(af.PlanError, match=message):
        build(np.copy, np.zeros((8, 8), int), "b.zarr", **options)


def test_blend_refuses_a_wrong_shape_and_its_own_source():
    source = stored(np.ones(8, "float32"), 4)
    with pytest.raises(af.TaskError, match=r"shape \(3,\) for shape \(4,\)"):
        result(af.plan.blend, np.diff, source, patch=4)
    with pytest.raises(af.PlanError, match="overlaps"):
        af.plan.blend(np.copy, source, source, patch=1)
