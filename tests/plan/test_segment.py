import os
import re
import shutil
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import scipy.ndimage as ndi
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import arrayflow as af
from arrayflow.geometry import Box, Grid
from arrayflow.geometry.sizes import parse_bytes
from arrayflow.ops.labelling.tables import Numbering
from arrayflow.ops.labelling.tree import Shaping
from tests.support import (
    assert_same,
    boxes,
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


def reference(values, structure, multilabel=False, min_size=0, stable=False):
    """SciPy's components, of each value apart for `multilabel`, numbered by their first elements."""
    firsts = []
    names = np.zeros(values.shape, np.int64)
    for mask in [values == value for value in set(values.flat) - {0}] if multilabel else [values != 0]:
        labels, _ = ndi.label(mask, structure)
        for label, first, size in zip(*np.unique(labels, return_index=True, return_counts=True), strict=True):
            if label and size >= min_size:
                names[labels == label] = first + 1
                firsts.append(first + 1)
    return (names if stable else np.searchsorted([0, *sorted(firsts)], names)).astype("uint32"), len(firsts)


def segmented(source, **options):
    plan = af.plan.segment(source, fresh(), durable=False, **options)
    count = plan.run().result["objects"]
    return read_by_all(plan.output.url), count


@given(st.data(), shapes(1, 4), st.integers(60, 220), st.sampled_from([2, 4, 32]))
def test_segment_equals_scipy_element_for_element(data, shape, threshold, fan):
    ndim, values = len(shape), noise(shape)
    connectivity = data.draw(st.integers(1, ndim))
    source = stored(values, origin=data.draw(sizes(ndim, -5, 5)), **data.draw(storage(ndim)))
    options = {"block": data.draw(st.none() | sizes(ndim, 1, 9)), **data.draw(storage(ndim))}
    with fan_in(fan):
        labels, count = segmented(source, threshold=threshold, connectivity=connectivity, **options)
    expected, expected_count = ndi.label(values >= threshold, ndi.generate_binary_structure(ndim, connectivity))
    assert_same(labels, expected.astype("uint32"))
    assert count == expected_count


@pytest.mark.long
@given(st.data(), shapes(2, 3), st.booleans(), st.integers(0, 6), st.booleans(), st.sampled_from([2, 32]))
def test_the_other_keywords_in_any_combination(data, shape, multilabel, min_size, stable, fan):
    ndim, values = len(shape), (noise(shape) % 3).astype("int16") * -300
    per = data.draw(st.lists(st.integers(0, ndim - 1), max_size=1))
    connectivity = data.draw(st.integers(1, ndim - len(per)))
    structure = ndi.generate_binary_structure(ndim, connectivity)
    for axis in per:
        np.moveaxis(structure, axis, 0)[::2] = False
    region = data.draw(st.just(...) | boxes(shape))
    options = {"multilabel": multilabel, "min_size": min_size, "ids": "stable" if stable else "sequential", "per": per}
    with fan_in(fan):
        labels, count = segmented(
            stored(values, **data.draw(storage(ndim))), connectivity=connectivity, region=region, **options
        )
    expected = np.zeros(shape, "uint32")
    expected[region], expected_count = reference(values[region], structure, multilabel, min_size, stable)
    assert_same(labels, expected)
    assert count == expected_count


@pytest.mark.parametrize(("connectivity", "count"), [(6, 2), (18, 2), (26, 1)])
def test_contact_at_a_chunk_corner(connectivity, count):
    """Case 13."""
    values = np.zeros((4, 4, 4), bool)
    values[1, 1, 1] = values[2, 2, 2] = True
    assert segmented(stored(values, 2), connectivity=connectivity, block=2)[1] == count


def test_labels_never_overflow():
    """Case 14."""
    values = np.zeros((512, 512), "uint8")
    values[::2, ::2] = 1
    source = stored(values, 128)
    labels, count = segmented(source)
    assert count == labels.max() == 65_536
    for target, options in [("b.zarr", {"dtype": "uint16"}), (af.create("c.zarr", (512, 512), dtype="uint16"), {})]:
        with pytest.raises(af.PlanError, match=r"overflow.*uint32"):
            af.plan.segment(source, target, **options)


def test_the_output_is_wide_enough_and_is_labels():
    source = af.create("a.zarr", (2048, 2048, 1500), dtype="float32", chunks=128, fill_value=np.nan)
    sequential, stable = (af.plan.segment(source, "b.zarr", ids=ids).output for ids in ("sequential", "stable"))
    assert (sequential.dtype, stable.dtype, stable.kind, stable.fill_value) == ("uint32", "uint64", "labels", 0)


@pytest.mark.long
@pytest.mark.parametrize(("neighbours", "grey", "bodies"), [(6, 14_813, 559), (18, 4_614, 554), (26, 3_299, 554)])
def test_flyem_has_its_known_counts(neighbours, grey, bodies):
    folder = outside_data("flyem")
    volume = np.stack([np.asarray(Image.open(path)) for path in sorted((folder / "slices").glob("*.png"))])
    labels, count = segmented(stored(volume, 64), threshold=128, connectivity=neighbours)
    assert count == grey
    structure = ndi.generate_binary_structure(3, {6: 1, 18: 2, 26: 3}[neighbours])
    assert np.array_equal(labels, ndi.label(volume >= 128, structure)[0])
    with np.load(folder / "bodies.npz") as archive:
        assert segmented(stored(archive["bodies"], 64), multilabel=True, connectivity=neighbours)[1] == bodies


@pytest.mark.parametrize(("shards", "memory"), [(None, 2**20), ((32, 64, 64), 3 * 2**20)])
@pytest.mark.long
def test_the_volume_is_never_held(shards, memory):
    values = ndi.uniform_filter(noise((128, 192, 256)), 7) > 135
    source = stored(values, (16, 32, 32))
    segmented(source[:20, :40, :40])  # Loads the kernels.
    plan = af.plan.segment(source, "b.zarr", memory=memory, shards=shards, durable=False)
    tracemalloc.start()
    try:
        plan.run(workers=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < plan.output.nbytes / 3
    assert np.array_equal(plan.output.read(), ndi.label(values)[0])


@pytest.mark.long
@pytest.mark.parametrize("ids", ["stable", "sequential"])
def test_reruns(ids):
    values = noise((48, 48)) > 160
    source = stored(values, 4)
    plan = af.plan.segment(source, "b.zarr", ids=ids, block=4, durable=False)
    first = plan.run()
    values[1, 1] = source[1, 1] = not values[1, 1]
    edited = plan.run()
    expected, count = reference(values, None, stable=ids == "stable")
    assert_same(plan.output.read(), expected)
    assert ids == "sequential" or edited.tasks_run < first.tasks_run / 10

    shutil.rmtree("b.zarr/_arrayflow/scratch")
    again = plan.run()
    assert (again.tasks_run, again.bytes_read, again.result) == (0, 0, {"objects": count})
    assert plan.status().done == plan.task_count
    values[20:30] = source[20:30] = True
    plan.run()
    assert_same(plan.output.read(), reference(values, None, stable=ids == "stable")[0])


def test_a_run_that_stopped_between_stages_is_not_taken_for_finished():
    source = stored(np.array([1, 0, 0, 0, 1, 1, 0, 1]), 2)
    plan = af.plan.segment(source, "b.zarr")
    plan.run()
    source[0] = 0
    af.plan.segment(source, "b.zarr").run()
    source[0] = 1
    with mock.patch.object(Numbering, "merge", side_effect=OSError), pytest.raises(af.TaskError):
        plan.run()
    shutil.rmtree("b.zarr/_arrayflow/scratch")
    plan.run()
    assert plan.output.read().tolist() == [1, 0, 0, 0, 2, 2, 0, 3]


def test_the_source_is_read_once_and_a_change_after_that_leaves_the_output_stale():
    source, start = stored(np.array([1, 0, 0, 1, 1, 0]), 3), Numbering.start
    plan, size = af.plan.segment(source, "b.zarr"), sum(os.path.getsize(f"{source.url}/c/{n}") for n in (0, 1))
    with mock.patch.object(Numbering, "start", lambda *args: (source[2].write(1), start(*args))[1]):
        assert plan.run().bytes_read == size
    assert plan.output.read().tolist() == [1, 0, 0, 2, 2, 0]
    assert plan.status().stale
    plan.run()
    assert plan.output.read().tolist() == [1, 0, 2, 2, 2, 0]


def test_a_piece_on_a_face_that_changes_only_its_value_between_the_passes_is_an_error():
    source, start = stored(np.array([0, 0, 1, 1, 1, 0]), 3), Numbering.start
    plan = af.plan.segment(source, "b.zarr", multilabel=True, block=(3,))
    with (
        mock.patch.object(Numbering, "start", lambda *args: (source[2].write(2), start(*args))[1]),
        pytest.raises(af.TaskError, match="source changed"),
    ):
        plan.run()


def test_labels_that_change_between_the_passes_are_an_error():
    source = stored(np.array([1, 0, 0, 1, 1, 0]), 3)
    start = Numbering.start
    plan = af.plan.segment(source, "b.zarr", multilabel=True)
    with (
        mock.patch.object(Numbering, "start", lambda *args: (source[2].write(1), start(*args))[1]),
        pytest.raises(af.TaskError, match="source changed"),
    ):
        plan.run()
    plan.run()
    assert plan.output.read().tolist() == [1, 0, 2, 2, 2, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"connectivity": 6}, "1, 2, 4, 8"),
        ({"connectivity": 0}, "connectivity"),
        ({"threshold": "high"}, "number"),
        ({"threshold": np.nan}, "number"),
        ({"ids": "stabel"}, "did you mean 'stable'"),
        ({"min_size": -1}, "at least 0"),
        ({"multilabel": True}, "integer labels"),
        ({"per": (0, 1)}, "axes"),
        ({"dtype": "float32"}, "overflow"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(af.PlanError, match=message):
        af.plan.segment(stored(noise((4, 6), "float32")), "b.zarr", **options)


def most_rows_in_a_merge(values, **options):
    rows = []
    merge = Numbering.merge

    def counted(self, children, box):
        rows.append(sum(int(child["open"].sum()) for child in children) * (len(children) > 1))
        return merge(self, children, box)

    with mock.patch.object(Numbering, "merge", counted):
        labels, _ = segmented(stored(values, 8), block=8, **options)
    assert_same(labels, ndi.label(values, np.ones((3, 3, 3)) if options else None)[0].astype("uint32"))
    return max(rows)


@pytest.mark.parametrize("options", [{}, {"connectivity": 26}])
def test_only_objects_that_span_three_blocks_go_up_the_tree(options):
    values = np.zeros((32, 32, 24), bool)
    values[np.ix_(*(np.arange(n) % 4 % 3 == 0 for n in values.shape))] = True  # Cubes on every face, edge and corner.
    assert most_rows_in_a_merge(values, **options) == 0
    values[4:20, 3, 3] = True
    assert most_rows_in_a_merge(values, **options) >= 2


@pytest.mark.parametrize("stable", [False, True])
def test_the_tree_of_a_petabyte_has_small_faces_and_counts_within_the_budget(stable):
    domain, budget = (5_000, 350_000, 500_000), 2**29
    shaping = Shaping(domain, (True,) * 3, stable, budget)
    tree = shaping.tree(Grid.over(Box.of(domain), (128, 256, 256)))
    for grid in tree:
        z, y, x = map(min, grid.cell, domain)
        faces = [area for area, cut in ((y * x, z < 5_000), (z * x, y < 350_000), (z * y, x < 500_000)) if cut]
        assert sum(faces) <= 2 * 5_000 * 500_000  # A slab's face is 35 times that.
        assert stable or x == 500_000 or z * y * 160 * 4 <= budget
    assert tree[-1].count == 1


@pytest.mark.parametrize("multilabel", [False, True])
def test_explain_counts_the_reads_that_a_run_makes(multilabel):
    plan = af.plan.segment(stored(noise((64, 64)) | 1, 32, compression=None), "b.zarr", multilabel=multilabel)
    assert len(re.findall(r"32 x 32 +4 KiB", plan.explain())) * 4096 == plan.run().bytes_read


@pytest.mark.long
def test_the_smallest_budget_holds_thin_blocks_whose_faces_are_all_objects():
    values = np.zeros((12, 384, 384), "uint8")
    values[1:-1] = (np.indices((10, 384, 384))[1:].sum(0) % 2 + 1) + 2 * (np.arange(10) // 2 % 2)[:, None, None]
    source = stored(values, (4, 128, 128))
    segmented(source[:, :140, :140], multilabel=True)  # Loads the kernels.
    with pytest.raises(af.PlanError) as refusal:
        af.plan.segment(source, "b.zarr", multilabel=True, memory=1)
    budget = parse_bytes("memory", re.search("memory='(.*?)'", str(refusal.value))[1])
    tracemalloc.start()
    try:
        report = af.plan.segment(source, "b.zarr", multilabel=True, memory=budget, durable=False).run(workers=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert report.result == {"objects": 5 * 384 * 384}
    assert peak < 1.25 * budget
