import time
from collections import Counter

import apache_beam as beam
import numpy as np
import pytest
import scipy.ndimage as ndi
from apache_beam.testing.util import assert_that, equal_to

import arrayflow as af
from arrayflow.beam import Block, ReadBlocks, WriteBlocks
from arrayflow.geometry import Grid
from tests.support import assert_same, by_tensorstore, counting, noise, read_by_all, stored


def pipeline(*flags):
    return beam.Pipeline(argv=["--runner=FnApiRunner", *flags])


def pairs(values, block, origin=None):
    whole = af.Box.of(values.shape, origin)
    return [(box, values[box.within(whole)]) for box in Grid.over(whole, block)]


def test_blocks_come_with_their_absolute_boxes():
    values = counting(7, 9)
    array = stored(values, 2, origin=(-3, 10), dims="yx")
    expected = [
        (af.Box((-3, 12), (1, 18)), values[:4, 2:8].tolist()),
        (af.Box((-1, 12), (4, 18)), values[2:, 2:8].tolist()),
    ]
    with pipeline() as p:
        blocks = p | ReadBlocks(array, block={"y": 3, "x": -1}, halo=1, region={"y": "0:6", "x": "3:7"})
        assert blocks.element_type == beam.typehints.Tuple[af.Box, np.ndarray]
        assert_that(blocks | beam.MapTuple(lambda box, block: (box, block.tolist())), equal_to(expected))
        sums = (
            p | ReadBlocks(array.url) | beam.MapTuple(lambda box, block: int(block.sum())) | beam.CombineGlobally(sum)
        )
        assert_that(sums, equal_to([values.sum()]), label="whole")


@pytest.mark.parametrize("flags", [(), pytest.param("beam_processes", marks=pytest.mark.long)])
@pytest.mark.parametrize("boundary", [None, "wrap"])
def test_a_filter_between_read_and_write_has_no_seams(request, flags, boundary):
    values = noise((13, 17))
    target = af.create("b.zarr", values.shape, dtype="u1", chunks=2, shards=4)
    with pipeline(*(flags and request.getfixturevalue(flags))) as p:
        blocks = p | ReadBlocks(stored(values, 3), block=5, halo=2, boundary=boundary) | beam.Reshuffle()
        _ = blocks | beam.MapTuple(lambda box, block: (box, ndi.maximum_filter(block, 5))) | WriteBlocks(target)
    assert_same(read_by_all("b.zarr"), ndi.maximum_filter(values, 5, mode=boundary or "reflect"))


@pytest.mark.on("gcs")
@pytest.mark.parametrize("storage", [{"chunks": 4}, {"chunks": 2, "shards": 4}])
def test_each_object_is_written_once_even_if_every_bundle_runs_twice(place, storage):
    target = stored(np.full((12, 12), -1, "i4"), url=f"{place.url}/b.zarr", **storage)
    values = counting(11, 10)
    place.server.reset()
    with pipeline("--direct_runner_bundle_repeat=1") as p:
        pieces = pairs(values[:8], (8, 9), (1, 0)) + pairs(values[8:], (2, 3), (9, 0))
        written = p | beam.Create(pieces) | WriteBlocks(target.url, storage_options=place.options)
        assert_that(written | beam.Map(lambda box: box.size) | beam.CombineGlobally(sum), equal_to([values.size]))
    writes = Counter(each.name for each in place.server.requests("write"))
    assert (len(writes), set(writes.values())) == (9, {1})
    assert_same(target.read(), np.pad(values, ((1, 0), (0, 2)), constant_values=-1))


def test_hashed_shards_are_written_too():
    sharding = {"hash": "murmurhash3_x86_128", "preshift_bits": 0, "minishard_bits": 1, "shard_bits": 1}
    target = af.create("b", (8, 8, 4, 1), dtype="u2", chunks=(4, 4, 2, 1), format="precomputed", sharding=sharding)
    with pipeline() as p:
        _ = p | beam.Create(pairs(counting(8, 7, 4, 1), (3, 3, 3, 1))) | WriteBlocks(target)
    assert_same(by_tensorstore("b"), np.pad(counting(8, 7, 4, 1, dtype="u2"), ((0, 0), (0, 1), (0, 0), (0, 0))))


def test_a_box_is_a_deterministic_key():
    coder = beam.coders.registry.get_coder(af.Box)
    box, block = af.Box(np.array([-1, 2**40]), (3, 2**41)), Block((0,), (9,), af.Box((1,), (8,)))
    assert coder.is_deterministic()
    assert (coder.decode(coder.encode(box)), coder.decode(coder.encode(block)).core) == (box, block.core)
    array = stored(counting(4), 2)
    with pipeline() as p:
        joined = (p | ReadBlocks(array, 2), p | ReadBlocks(stored(counting(4)[::-1], 2), 2)) | beam.CoGroupByKey()
        assert_that(
            joined | beam.MapTuple(lambda box, both: (both[0][0] + both[1][0]).tolist()), equal_to([[5, 5]] * 2)
        )


def test_a_plan_waits_for_what_is_upstream_and_hands_on_its_report():
    values, middle = counting(8, 8), af.create("a.zarr", (8, 8), dtype="i4", chunks=4)
    with pipeline() as p:
        written = (
            p
            | beam.Create(pairs(values, (3, 8)))
            | beam.Map(lambda pair: time.sleep(0.1) or pair)
            | WriteBlocks(middle)
        )
        report = written | af.plan.copy(middle, "b.zarr").to_beam()
        nothing = report | beam.Filter(lambda _: False) | af.plan.copy(values, "c.zarr").to_beam()
        assert_that(report | beam.Map(lambda each: each.objects_written), equal_to([4]))
        total = (
            nothing
            | ReadBlocks(af.plan.copy(middle, "b.zarr").output)
            | beam.MapTuple(lambda _, block: block.sum().item())
        )
        assert_that(total | beam.CombineGlobally(sum), equal_to([values.sum()]), label="total")
    assert_same(read_by_all("c.zarr"), values)


def test_the_source_of_a_petabyte_is_small_and_splits():
    read = ReadBlocks(af.create("a.zarr", (5000, 350_000, 500_000), dtype="u1", chunks=(16, 128, 128)), block=256)
    _ = (p := pipeline()) | read
    assert p.to_runner_api().ByteSize() < 50_000
    whole = read._read.initial_restriction(None)
    parts = list(read._read.split(None, whole))
    assert (len(parts), sum(part.size() for part in parts)) == (1000, 20 * 1368 * 1954)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([(af.Box((0,), (2,)), np.ones(3))], "have shape"),
        ([(af.Box((3,), (5,)), np.ones(2))], "not inside"),
        ([(af.Box((0,), (1,)), np.full(1, 0.5))], "0.5 would change"),
        ([(af.Box((0,), (2,)), np.ones(2)), (af.Box((1,), (3,)), np.zeros(2))], "overlap"),
        ([(af.Box((0,), (4,)), np.ones(4)), (af.Box((1,), (3,)), np.zeros(2))], "overlap"),
        ([(af.Box((0,), (4,)), np.ones(4)), (af.Box((0,), (4,)), np.zeros(4))], "overlap"),
        ([np.ones(2)], "[Tt]ype"),
    ],
)
def test_pairs_that_would_be_stored_wrongly_are_errors(given, message):
    with pytest.raises(Exception, match=message), pipeline() as p:
        _ = p | beam.Create(given) | WriteBlocks(stored(counting(4), 4))
