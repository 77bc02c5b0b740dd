"""What the operations of segmentation do alike: engines, reruns, scale and memory."""

import pickle
import tracemalloc
from functools import partial

import numpy as np
import pytest
import scipy.ndimage as ndi
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.measure import label

import arrayflow as af
from tests.support import fresh, noise, stored

BUILDERS = {
    "watershed": af.plan.watershed,
    "min_depth": partial(af.plan.watershed, min_depth=3),
    "seeds": lambda source, target, **more: af.plan.watershed(source, target, seeds=seeds_for(source), **more),
    "segment_with": partial(af.plan.segment_with, lambda block: label(block > 128), halo=2),
    "blend": partial(af.plan.blend, lambda patch: patch - patch.mean(), patch=12, overlap=2),
    "relabel": partial(af.plan.relabel, mapping=np.arange(256)[::-1]),
    "measure": lambda source, target, **more: af.plan.measure(source, target, intensity=source, **more),
    "distance": partial(af.plan.distance, max_distance=3, threshold=110),
    "gaussian": partial(af.plan.gaussian, sigma=0.5),
    "morphology": partial(af.plan.morphology, operation="open"),
}
each_builder = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


def seeds_for(source):
    def sparse(box):
        index = sum(
            np.ix_(*(np.arange(a, b) * (7 + 6 * n) for n, (a, b) in enumerate(zip(box.start, box.stop, strict=True))))
        )
        return np.where(index % 53, 0, index % 250 + 1)

    return af.virtual(sparse, source.shape, "uint8", 16, version=1)


def output(plan):
    return plan.output.read().tolist() if isinstance(plan.output, af.Array) else plan.output.to_pydict()


def in_one_block(build, source):
    plan = build(source, fresh(), block=-1)
    plan.run()
    return output(plan)


@pytest.mark.long
@pytest.mark.parametrize("engine", ["dask", pytest.param("beam", marks=pytest.mark.exhaustive)], indirect=True)
@settings(max_examples=5)
@given(data=st.data())
def test_every_engine_gives_what_one_block_does(engine, data):
    shape = data.draw(st.tuples(st.integers(13, 20), st.integers(13, 28)))
    chunks = data.draw(st.tuples(st.integers(4, 9), st.integers(4, 9)))
    block = (chunks[0] * data.draw(st.integers(1, 2)), 2 * chunks[1])
    source = stored(ndi.uniform_filter(noise(shape, seed=data.draw(st.integers(0, 999))), 2), chunks)
    plans = [build(source, fresh(), block=block) for build in BUILDERS.values()]
    af.plan.together(*plans).run(**engine)
    for plan, build in zip(plans, BUILDERS.values(), strict=True):
        assert output(plan) == in_one_block(build, source)
        assert plan.run().tasks_run == 0


@pytest.mark.long
@each_builder
def test_after_an_edit_only_the_blocks_near_it_are_read_and_cleaning_undoes_nothing(build):
    source = stored(ndi.uniform_filter(noise((16, 320)), 2), 16)
    plan = build(source, "b.zarr", block=16)
    first = plan.run()
    source[5:9, 100:104] = 255
    assert 0 < plan.run().bytes_read < first.bytes_read / 2
    assert output(plan) == in_one_block(build, source)
    plan.clean()
    assert (plan.run().tasks_run, plan.verify().ok) == (0, True)


@each_builder
def test_a_source_that_grows_is_followed(build):
    values = ndi.uniform_filter(noise((30, 9)), 2)
    source = stored(values[:17], 4)
    build(source, "b.zarr", block=4).run()
    source.resize(values.shape)[17:] = values[17:]
    plan = build(source, "b.zarr", block=4)
    plan.run()
    assert output(plan) == in_one_block(build, source)


@each_builder
def test_a_plan_for_a_petabyte_is_small_and_a_far_corner_of_it_runs(build):
    source = af.create("a.zarr", (5000, 350_000, 500_000), dtype="uint8", chunks=(16, 128, 128))
    whole = build(source, "all.zarr")
    assert len(pickle.dumps(whole)) + len(whole.explain()) < 40_000
    corner = np.s_[-4:, -8:, -8:]
    source[corner] = noise((4, 8, 8))
    plan = build(source, "b.zarr", region=corner)
    plan.run()
    assert plan.output[corner].read().any() if isinstance(plan.output, af.Array) else plan.output.num_rows


@pytest.mark.long
@each_builder
def test_a_task_keeps_to_its_budget_on_noise(build):
    source, budget = stored(noise((96, 96, 96)), 16), 24 * 2**20
    build(source[:20, :20, :20], "warm.zarr").run()
    plan = build(source, "b.zarr", memory=budget, durable=False)
    tracemalloc.start()
    try:
        plan.run(workers=1)
        assert tracemalloc.get_traced_memory()[1] < 1.25 * budget
    finally:
        tracemalloc.stop()


def test_a_chunk_that_is_too_large_for_the_budget_is_labelled_in_parts():
    source = stored(ndi.uniform_filter(noise((512, 512)), 5), -1)
    plan = af.plan.watershed(source, "b.zarr", memory="8MiB")
    plan.run()
    assert output(plan) == in_one_block(af.plan.watershed, source)


def test_a_volume_with_more_elements_than_can_be_numbered_is_refused():
    source = af.create("a.zarr", (2**19, 2**19, 2**19), dtype="uint8", chunks=64)
    assert af.plan.segment(source, "b.zarr", threshold=1).task_count > 2**20
    with pytest.raises(af.ConfigError, match=r"at most 2\*\*56 elements; give it a region"):
        af.plan.watershed(source, "c.zarr")
