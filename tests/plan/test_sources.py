import h5py
import nibabel
import numpy as np
import pytest
import scipy.ndimage as ndi
from PIL import Image

import arrayflow as af
from tests.support import assert_same, by_tensorstore, counting, downsampled, noise, stored

HASHED = {"hash": "murmurhash3_x86_128", "shard_bits": 1, "preshift_bits": 1}


def test_every_kind_of_source_and_target_on_every_engine(engine):
    values = noise((6, 5, 4))
    with h5py.File("a.h5", "w") as file:
        file["x"] = values
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), "a.nii.gz")
    for n, plane in enumerate(values):
        Image.fromarray(plane).save(f"{n}.png")
    first = af.plan.copy(values, "first.n5", chunks=3)
    parts = [
        af.open("a.h5/x", cache="1MiB"),
        af.open("a.nii.gz"),
        af.open("*.png", dims="xyz"),
        first.output[[0, 1, 2, 3, 4, 5]],
        stored(values, 3, "p", format="precomputed", sharding=HASHED),
        stored(values.repeat(2, 0), 4).downsampled((2, 1, 1), "max"),
        af.virtual(lambda box: values[box.within(af.Box.of(values.shape))], values.shape, "uint8", 4),
    ]
    source = af.concatenate(parts)
    targets = {"a.n5": {}, "a.precomputed": {"shards": 8}, "b.precomputed": {"sharding": HASHED}}
    plan = af.plan.together(*(af.plan.copy(source, name, chunks=4, **more) for name, more in targets.items()))
    plan.run(**engine)
    for name in targets:
        assert_same(by_tensorstore(name).reshape(-1, 5, 4), np.concatenate([values] * len(parts)))
    assert plan.run().tasks_run == 0
    assert plan.verify().ok


@pytest.mark.on("gcs", "minio")
@pytest.mark.parametrize("layout", [{"format": "n5"}, {"format": "precomputed"}, {"sharding": HASHED}])
def test_a_pyramid_in_a_bucket(root, layout):
    values = noise((9, 8, 7))
    plan = af.plan.pyramid(stored(values, 4), root, levels=2, **layout)
    plan.run()
    assert_same(af.open(root, level=1).read().squeeze(), downsampled(values, (2, 2, 2), "mean")[0])
    assert plan.run().tasks_run == 0


def test_a_view_reruns_only_where_its_sources_changed():
    a, b = stored(counting(8, 4), 2), stored(-counting(4, 4), 2)
    view = af.concatenate([a[[7, 6, 1, 0]], b.downsampled((2, 1), "min")])
    plan = af.plan.copy(view, "c", chunks=(2, 4), block=(2, 4))
    assert plan.run().tasks_run == 3
    for array, row, tasks in [(a, 3, 0), (a, 7, 1), (b, 3, 1)]:
        array[row] = -99
        assert plan.run().tasks_run == tasks
        assert_same(plan.output.read(), view.read())
    assert af.plan.copy(af.concatenate([a[[7, 6, 0, 1]], b[:2]]), "c", chunks=(2, 4)).run().objects_written == 2


def test_a_virtual_source_is_known_by_its_function():
    def run(value, **options):
        return af.plan.copy(af.virtual(lambda box: value, (4,), "int8", 4, **options), "a").run().tasks_run

    assert [run(1), run(1), run(2), run(3, version=1), run(4, version=1)] == [1, 0, 1, 1, 0]


def test_a_region_travels_through_views_and_scratch_carries_their_versions():
    source = stored(noise((16, 12)), (1, 12))
    first = af.plan.copy(source, "a", chunks=(2, 12))
    af.plan.copy(first.output.downsampled((2, 1))[[7, 0]], "b", region=[(0, 1), None]).run()
    assert not af.open("a")[:14].read().any()
    labels = af.plan.segment(af.concatenate([source, source[::-1]]), "c", threshold=150, block=8, chunks=4)
    for _ in range(2):
        labels.run()
        values = np.concatenate([source.read(), source.read()[::-1]])
        assert_same(labels.output.read(), ndi.label(values >= 150)[0].astype("uint32"))
        source[3] = 255


def test_a_target_cannot_hide_behind_a_view():
    array = stored(counting(4), 2)
    for source in (array[[3, 2, 1, 0]], af.concatenate([array[2:], array[:2]])):
        with pytest.raises(af.PlanError, match="overlaps"):
            af.plan.map_blocks(abs, source, array)
        with pytest.raises(af.PlanError, match="takes a stored array"):
            af.plan.copy(counting(4), source)


@pytest.mark.parametrize("operation", ["copy", "segment"])
def test_a_stack_that_gains_or_swaps_an_array_reruns_only_there(operation):
    def run(*numbers):
        view = af.stack([arrays[n] for n in numbers])
        report = getattr(af.plan, operation)(view, "out", block=(1, 4, 4), per=0).run()
        expected = view.read() if operation == "copy" else (view.read() != 0) * np.arange(1, 4)[: len(view), None, None]
        np.testing.assert_array_equal(af.open("out").read(), expected)
        return report.tasks_run if operation == "copy" else report.objects_written

    arrays = [stored(counting(4, 4) * (counting(4, 4) > 4 * n)) for n in range(4)]
    assert [run(0, 1), run(0, 1, 2), run(0, 3, 2), run(3, 0, 2), run(3, 0, 2)] == [2, 1, 1, 2, 0]


def test_a_virtual_source_follows_what_its_function_captures():
    source, factor = stored(counting(4), 2), [2]
    view = af.virtual(lambda box: source[box].read() * factor[0], (4,), "int32", 2)

    def run():
        report = af.plan.copy(af.concatenate([view]), "a", block=2).run()
        assert_same(af.open("a").read(), source.read() * factor[0])
        return report.tasks_run

    assert (run(), run()) == (2, 0)
    source[3] = 9
    assert run() == 1
    factor[0] = 3
    assert run() == 2


def test_a_task_reruns_when_an_input_no_longer_reaches_as_far():
    a, b = stored(counting(8), 8), stored(-counting(8), 8)
    for cut in (8, 4):
        af.plan.copy(af.concatenate([a[:cut], b])[:8], "c").run()
    assert af.open("c").read().tolist() == [1, 2, 3, 4, -1, -2, -3, -4]
