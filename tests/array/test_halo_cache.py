import numpy as np
import pytest
import scipy.ndimage as ndi
from hypothesis import given, settings
from hypothesis import strategies as st

import arrayflow as af
from arrayflow import buffers
from arrayflow.array import halo_cache
from arrayflow.array.io_context import IOContext
from arrayflow.formats.bytecodecs import Zstd
from arrayflow.geometry import Box
from tests.support import stored


@pytest.fixture(autouse=True)
def _small_chunks_too(monkeypatch):
    monkeypatch.setattr(halo_cache, "LEAST_CHUNK_BYTES", 0)


def noise(*shape):
    return np.random.default_rng(0).integers(1, 256, shape, np.uint8)


def with_halo(array, box):
    ctx = IOContext(threads=1)
    ctx.has_halo = True
    return array._view.read(box, ctx)


@pytest.mark.parametrize("shards", [None, 16])
@pytest.mark.parametrize("halo", [1, 3])
def test_a_halo_map_decodes_each_chunk_once(monkeypatch, halo, shards):
    values, decoded, decode = noise(48, 48, 48), [], Zstd.decode
    af.create("a.zarr", values.shape, dtype="uint8", chunks=8, shards=shards)[...] = values
    monkeypatch.setattr(Zstd, "decode", lambda *given: decoded.append(1) or decode(*given))
    size = {"size": 2 * halo + 1}
    plan = af.plan.map_blocks(ndi.maximum_filter, "a.zarr", "b.zarr", halo=halo, kwargs=size, block=16)
    plan.run(workers=1)
    assert len(decoded) == 6**3
    assert np.array_equal(plan.output.read(), ndi.maximum_filter(values, **size))
    assert not halo_cache._cache.entries


@pytest.mark.parametrize("format", ["zarr3", "n5", "precomputed"])
def test_any_reads_and_writes_in_any_order_give_numpys_values(format):
    shape = (13, 18, 23)
    array = af.create("a", shape, dtype="uint8", chunks=(4, 5, 4), format=format)
    axes = (st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True).map(sorted) for n in shape)
    boxes = st.tuples(*axes).map(lambda ends: Box(*zip(*ends, strict=True)))

    @settings(max_examples=15)
    @given(st.lists(st.tuples(boxes, st.sampled_from([None, None, None, 0, 7])), min_size=4, max_size=12))
    def check(steps):
        array[...] = values = noise(*shape)
        with buffers.reusing():
            for box, written in steps:
                index = box.within(Box.of(shape))
                if written is None:
                    found = with_halo(array, box)
                    assert np.array_equal(found, values[index])
                    found[...] = 0  # A user's function may change its block.
                else:
                    array[index] = values[index] = written

    check()


def test_a_chunk_that_changes_between_two_blocks_is_decoded_again():
    array = stored(noise(16), 4)
    with buffers.reusing():
        with_halo(array, Box((0,), (9,)))
        assert halo_cache._cache.entries
        array[7:9] = 0
        assert with_halo(array, Box((7,), (16,))).tolist() == [0, 0, *noise(16)[9:]]


def test_it_keeps_to_its_limit(monkeypatch):
    monkeypatch.setattr(halo_cache, "MOST_BYTES", 64)
    array = stored(noise(64, 16), 4)
    with buffers.reusing():
        with_halo(array, Box((0, 0), (64, 9)))
        assert 0 < sum(slab.nbytes for entry in halo_cache._cache.entries.values() for _, slab in entry.slabs) <= 64
