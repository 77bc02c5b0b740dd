"""`region_graph` and `agglomerate` equal the plain algorithms on the whole volume, for any blocks."""

import collections
import os
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import scipy.ndimage as ndi
from skimage.measure import label

import arrayflow as af
from arrayflow.array.stored import StoredVolume
from tests.support import repairs


def fragments(rng, shape, size=12):
    """Cells around random points, with gaps and with ids in no order."""
    noise = rng.random(shape)
    nearest = ndi.distance_transform_edt(
        noise > max(1 / size, noise.min()), return_distances=False, return_indices=True
    )
    cells = label((np.ravel_multi_index(nearest, shape) + 1) * (rng.random(shape) > 0.02), connectivity=1)
    return np.append(0, rng.permutation(cells.max()) + 1)[cells].astype("u4")


def edges_of(labels, affinities):
    found = collections.defaultdict(lambda: [0, 0])
    for axis, weights in enumerate(affinities):
        own, weights = np.moveaxis(labels, axis, 0), np.moveaxis(weights, axis, 0)
        for a, b, weight in zip(*(each.ravel().tolist() for each in (own[1:], own[:-1], weights[1:])), strict=True):
            if a and b and a != b:
                edge = found[min(a, b), max(a, b)]
                edge[:] = edge[0] + weight, edge[1] + 1
    return dict(sorted(found.items()))


def agglomerated(labels, affinities, threshold):
    """For uint8 affinities, in exact arithmetic."""
    edges, objects = {pair: (*edge, pair) for pair, edge in edges_of(labels, affinities).items()}, labels.copy()
    while edges:
        (a, b), (total, count, _) = min(edges.items(), key=lambda e: (-e[1][0] / e[1][1], e[1][2]))
        if Fraction(total, count * 255) < threshold:
            break
        objects[objects == b] = a
        del edges[a, b]
        for pair in [pair for pair in edges if b in pair]:
            old, new = edges.pop(pair), tuple(sorted((a, sum(pair) - b)))
            twin = edges.get(new, (0, 0, old[2]))
            edges[new] = old[0] + twin[0], old[1] + twin[1], min(old[2], twin[2])
    return objects


def stored(values, url, chunks):
    af.plan.copy(values, url, chunks=chunks, durable=False).run()
    return url


def check_random(seed, **run):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(*[(40, 90), (15, 45), (6, 16)][seed % 3], seed % 3 + 1).tolist())
    labels, threshold = fragments(rng, shape), float(rng.choice([0.01, 0.31, 0.47, 0.57]))
    # Three levels make many ties.
    weights = rng.choice([0, 128, 255] if seed % 2 else 256, (len(shape), *shape)).astype("u1")
    how = {"affinities": stored(weights, "weights.zarr", 9)}
    if seed % 5 == 0:
        how = {"boundaries": weights[0]}
        weights = np.array([255 - np.maximum(weights[0], np.roll(weights[0], 1, axis)) for axis in range(len(shape))])
        threshold /= 2
    chunks = tuple(rng.integers(3, 12, len(shape)).tolist())
    source, options = stored(labels, "in.zarr", chunks), {"block": chunks, "durable": False, **how}
    graph = af.plan.region_graph(source, "edges.parquet", **options)
    objects = af.plan.agglomerate(source, "out.zarr", threshold=threshold, **options)
    af.plan.together(graph, objects).run(**run)
    expected = [(a, b, count, total / (count * 255)) for (a, b), (total, count) in edges_of(labels, weights).items()]
    assert [tuple(row.values()) for row in graph.output.to_pylist()] == expected
    np.testing.assert_array_equal(found := objects.output.read(), agglomerated(labels, weights, threshold), strict=True)
    pairs = np.unique([labels[labels > 0], found[labels > 0]], axis=1).T
    np.testing.assert_array_equal(pd.read_parquet("out.zarr.parquet")[["fragment", "object"]], pairs)


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", "12"))))
def test_it_equals_the_whole_volume_algorithm(seed):
    check_random(seed)


@pytest.mark.long
@pytest.mark.parametrize("engine", ["dask", "beam"])
def test_on_other_engines(engine, request):
    check_random(4, engine=engine, **{"client": request.getfixturevalue("dask_client")} if engine == "dask" else {})


@pytest.mark.long
def test_it_equals_waterz():
    import waterz

    rng = np.random.default_rng(0)
    labels = fragments(rng, (40, 50, 60), 60).astype("u8")
    weights = ndi.uniform_filter(rng.random((3, *labels.shape), "f4"), (1, 3, 3, 3))
    source = stored(labels, "in.zarr", 16)
    for threshold in (0.53, 0.5):
        (plan := af.plan.agglomerate(source, "out.zarr", affinities=weights, threshold=threshold, block=16)).run()
        (expected,) = waterz.agglomerate(weights, [1 - threshold], fragments=labels.copy())
        counts = [len(np.unique(each)) for each in (expected, plan.output.read(), expected << 32 | plan.output.read())]
        assert 20 < counts[0] == counts[1] == counts[2] < 0.9 * labels.max()


def test_another_threshold_reuses_the_graph_and_an_edit_rewrites_only_its_objects(monkeypatch):
    labels = np.arange(1, 257, dtype="u2").reshape(16, 16).repeat(4, 0).repeat(4, 1)
    walls, read, load = np.full(labels.shape, 255, "u1"), collections.Counter(), StoredVolume.load
    walls[1, 2:6], walls[41, 46:50] = 0, 127
    source, boundaries = stored(labels, "in.zarr", 16), stored(walls, "walls.zarr", 16)
    monkeypatch.setattr(StoredVolume, "load", lambda v, *a: read.update([v.store.name]) or load(v, *a))

    def run(threshold):
        read.clear()
        report = af.plan.agglomerate(source, "out.zarr", boundaries=boundaries, threshold=threshold, block=16).run()
        return report, dict(read), len(np.unique(af.open("out.zarr").read()))

    assert run(0.2)[2] == 255
    assert run(0.2)[0].tasks_run == 0
    assert run(0.1)[1:] == ({"in.zarr": 1}, 254)
    af.open(boundaries, "r+")[1, 2:6] = 255
    assert run(0.1)[1:] == ({"in.zarr": 5, "walls.zarr": 4}, 255)  # Four blocks see that chunk, and one is written.


def test_a_mask_a_region_and_no_target():
    rng = np.random.default_rng(1)
    labels, weights = fragments(rng, (30, 30)), rng.integers(0, 256, (2, 30, 30), "u1")
    keep = np.indices(labels.shape)[0] < 20
    labels = label(labels * keep * (np.indices(labels.shape)[1] >= 5), connectivity=1)
    how = {"affinities": weights, "threshold": 0.47, "table": "table.parquet", "block": 8}
    step = af.plan.agglomerate(stored(np.where(labels, labels, 999 * ~keep), "in.zarr", 8), mask=keep, **how)
    af.plan.copy(step, "out.zarr").run()
    np.testing.assert_array_equal(af.open("out.zarr").read(), agglomerated(labels, weights, 0.47))
    graph = af.plan.region_graph("in.zarr", "edges.parquet", affinities=weights, region=np.s_[3:17, 9:])
    graph.run()
    pairs = list(zip(*graph.output.select(["a", "b"]).to_pydict().values(), strict=True))
    assert pairs == list(edges_of(labels[3:17, 9:], weights[:, 3:17, 9:]))


def test_precomputed_fragments_and_affinities():
    rng = np.random.default_rng(2)
    labels, weights = fragments(rng, (9, 10, 11)), rng.integers(0, 256, (3, 9, 10, 11), "u1")
    how = {"format": "precomputed", "dims": ("x", "y", "z", "channel"), "chunks": (4, 4, 4, -1)}
    source = af.plan.copy(labels[..., None], "in", **how)
    affinities = af.plan.copy(np.moveaxis(weights, 0, -1), "weights", **how)
    (plan := af.plan.agglomerate(source, "out", affinities=affinities, threshold=0.53)).run()
    np.testing.assert_array_equal(plan.output.read()[..., 0], agglomerated(labels, weights, 0.53))


def test_bad_data_is_an_error_and_the_last_result_stays():
    labels, walls = np.repeat([1, 2, 3, 4, 5, 6], 4), np.zeros(24)
    how = {"threshold": 0.5, "block": 12}
    af.plan.agglomerate(stored(labels, "in.zarr", 12), "out.zarr", boundaries=walls, **how).run()
    with pytest.raises(af.TaskError, match="has the value nan, where floats must lie from 0 to 1"):
        af.plan.agglomerate("in.zarr", "out.zarr", boundaries=walls * np.nan, **how).run()
    af.open("in.zarr", "r+")[16:20] = 2
    with pytest.raises(af.TaskError, match="fragment 2 is in pieces"):
        af.plan.agglomerate("in.zarr", "out.zarr", boundaries=walls, **how).run()
    assert af.open("out.zarr").read().tolist() == pd.read_parquet("out.zarr.parquet").object.tolist() * 4 == [1] * 24


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"affinities": np.ones((3, 4, 4))}, "one channel of that shape for each axis"),
        ({"affinities": np.ones((4, 4))}, "one channel of that shape for each axis"),
        ({"boundaries": np.ones((4, 5))}, "shape"),
        ({"boundaries": np.ones((4, 4), int)}, "floats, uint8 or uint16"),
        ({}, "either affinities= or boundaries="),
        ({"boundaries": np.ones((4, 4)), "threshold": 128}, "divide it by 255"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(af.PlanError, match=message):
        af.plan.agglomerate(np.ones((4, 4), "u4"), "out.zarr", **{"threshold": 0.5} | options)


@repairs
def test_ome_axes_and_a_damaged_table():
    rng = np.random.default_rng(3)
    labels, weights = fragments(rng, (6, 7, 8)), rng.integers(0, 256, (3, 6, 7, 8), "u1")
    source, affinities = (
        af.plan.copy(values, url, dims="tczyx") for values, url in ((labels[None, None], "in"), (weights[None], "aff"))
    )
    (plan := af.plan.agglomerate(source, "out.zarr", affinities=affinities, threshold=0.53)).run()
    np.testing.assert_array_equal(plan.output.read()[0, 0], agglomerated(labels, weights, 0.53))
    with open("out.zarr.parquet/part-000000.parquet", "wb") as file:
        file.write(b"damaged")
    assert not plan.verify().ok
    plan.run()
    assert plan.verify().ok
