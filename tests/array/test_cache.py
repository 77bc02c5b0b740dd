import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrayflow as af
from tests.servers import Server, Web
from tests.support import assert_same, boxes, counting, fresh, noise, stored


@pytest.fixture
def web():
    with Server(Web(".")) as server:
        yield server


def fetched(server):
    """The chunks that were downloaded since the last call."""
    names = [request.name for request in server.log if request.action == "read" and "/c/" in request.name]
    server.log.clear()
    return sorted(names)


@given(st.sampled_from([{}, {"shards": 6}, {"format": "n5"}, {"format": "precomputed"}]), st.data())
def test_a_cache_changes_no_value(layout, data):
    values, path = counting(7, 8, 3), fresh("")
    writer = stored(values, 3, path, **layout)
    cached = af.open(path, "r+", cache=data.draw(st.sampled_from([1, "2KiB", "1MiB"])), durable=False)
    cached = cached[..., 0] if cached.ndim == 4 else cached
    for step in range(5):
        box = data.draw(boxes(values.shape))
        assert_same(cached[box].read(), values[box])
        box = data.draw(boxes(values.shape))
        data.draw(st.sampled_from([writer, cached]))[box] = values[box] = step
    cached.read()[...] = -1
    assert_same(cached[[6, 0]].read(), values[[6, 0]])


def test_chunks_are_checked_and_fetched_only_when_they_change(web):
    writer = stored(counting(8), 2, "a")
    array = af.open(f"{web.url}/a", cache="1GiB")
    array.read()
    assert len(fetched(web)) == 4
    writer[2] = -1
    assert pickle.loads(pickle.dumps(array))[2].read() == -1
    assert (array.read().sum(), fetched(web)) == (32, ["a/c/1"])
    shutil.rmtree("a")
    with pytest.raises(af.NotFoundError):
        array.read()


def test_the_least_recently_used_go_first(web):
    stored(noise((4, 10_000)), (1, -1), "a")
    array = af.open(f"{web.url}/a", cache=25_000)
    for row in (0, 1, 0, 2, 0, 1):
        array[row].read()
    assert fetched(web) == ["a/c/0/0", "a/c/1/0", "a/c/1/0", "a/c/2/0"]


def test_staleness_spares_requests_but_not_our_own_writes(web, monkeypatch):
    writer, cache = stored(counting(4), 2, "a"), af.Cache("1MiB", staleness=1000)
    array, own = af.open(f"{web.url}/a", cache=cache), af.open("a", "r+", cache=cache)
    array.read(), own.read()
    web.log.clear()
    writer[0] = 0
    assert (array[0].read(), own[0].read(), web.log) == (1, 1, [])
    own[3] = 0
    assert own.read().tolist() == [0, 2, 3, 0]
    monkeypatch.setattr("time.monotonic", lambda now=time.monotonic: now() + 1001)
    assert array[0].read() == 0


@pytest.mark.parametrize("size", [1, "1MiB"])
def test_concurrent_reads_of_a_chunk_fetch_it_once(web, size):
    stored(counting(8), 8, "a")
    array = af.open(f"{web.url}/a", cache=size)
    array[:0].read()
    web.latency = 0.3
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: int(array[n].read()), range(8))) == list(range(1, 9))
    assert fetched(web) == ["a/c/0"]


def test_the_disk_tier_serves_other_caches_within_its_size(web):
    def read(size="1GiB"):
        assert_same(af.open(f"{web.url}/a", cache=af.Cache(1, disk="kept", disk_size=size)).read(), writer.read())
        return fetched(web)

    writer = stored(noise((6, 8000)), (1, -1), "a")
    assert (len(read()), read()) == (6, [])
    writer[1, 0] = writer[1, 0].read() ^ 1
    assert read() == ["a/c/1/0"]
    next(Path("kept").glob("*/*")).write_bytes(b"damaged")
    assert len(read()) == 1
    writer[...] = noise((6, 8000), seed=1)
    read(30_000)
    assert 0 < sum(map(os.path.getsize, Path("kept").glob("*/*"))) <= 30_000


def test_files_and_plans_go_through_it(web):
    np.save("a.npy", counting(300, 400))
    array = af.open(f"{web.url}/a.npy", cache="1GiB")
    plan = af.plan.copy(array, "b.zarr")
    plan.run()
    web.log.clear()
    assert_same(array[::7].read(), counting(300, 400)[::7])
    assert {request.action for request in web.log} == {"stat"}
    np.save("a.npy", -counting(300, 400))
    plan.run()
    assert_same(plan.output.read(), -counting(300, 400))


def test_bad_settings():
    Path("file").touch()
    for options in [{"size": "much"}, {"staleness": -1}, {"disk": "gs://b/c"}, {"disk": "file"}]:
        with pytest.raises(af.ConfigError):
            af.Cache(**{"size": 1, **options})


def test_a_plan_takes_no_stale_chunk():
    writer = stored(counting(4), 2, "a")
    cached = af.open("a", cache=af.Cache("1MiB", staleness=1000))
    cached.read()
    writer[0] = 9
    af.plan.copy(cached, "b").run()
    assert af.open("b")[0].read() == 9


def test_a_cached_handle_reads_what_a_shrink_has_left():
    writer, cached = stored(counting(10), 4, "a"), af.open("a", cache="1MiB")
    writer.resize(6)
    assert cached[4:6].read().tolist() == [5, 6]
    with pytest.raises(af.ConflictError):
        cached[8].read()
