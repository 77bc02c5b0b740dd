import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrayflow as af
from tests.support import assert_same, boxes, counting, files, fresh, stored

HASHED = {"format": "precomputed", "sharding": {"hash": "murmurhash3_x86_128", "shard_bits": 1}}


@given(st.sampled_from([{}, {"shards": 4}, {"format": "n5"}, {"format": "precomputed"}, HASHED]), st.data())
def test_writes_are_seen_only_inside_until_the_end(layout, data):
    before = counting(5, 6, 3)
    array, values = stored(before, 2, fresh(""), **layout), before.copy()
    with af.transaction() as txn:
        inside = array.with_transaction(txn)
        for step in range(data.draw(st.integers(1, 5))):
            key = data.draw(boxes(values.shape) | st.just(([4, 0], [1, 5])) | st.just(np.s_[::-2]))
            if step % 2:
                inside[key].update(lambda part: 2 * part)
                values[key] *= 2
            else:
                buffer = -counting(*values[key].shape)
                array[key].with_transaction(txn)[...] = values[key] = buffer
                buffer[...] = 0
            box = data.draw(boxes(values.shape))
            assert_same(inside[box].read(), values[box])
        assert_same(inside.with_transaction(None).read(), before)
    assert_same(array.read(), values)


def test_an_exception_drops_the_writes():
    array = stored(counting(6), 2)
    before = files()
    with pytest.raises(ZeroDivisionError), af.transaction() as txn:
        (inside := array.with_transaction(txn)).write_async(0).result() or 1 / 0
    assert files() == before
    for late in (inside.read, lambda: inside.write(1), txn.commit):
        with pytest.raises(af.ConfigError, match="has ended"):
            late()


@pytest.mark.on("gcs")
def test_each_object_is_written_once(place):
    array = stored(counting(8), 2, place.url, shards=4)
    place.server.log.clear()
    with af.transaction() as txn:
        for n in range(8):
            array.with_transaction(txn)[n] = -n
    assert sum(request.action == "write" for request in place.server.log) == 2


@pytest.mark.parametrize("changed", ["written", "only read", "absent", "file"])
def test_a_change_to_what_was_read_is_a_conflict(changed):
    np.save("c.npy", counting(2))
    target, other = stored(counting(4), 2), stored(np.array([1, 1, 0, 0]), 2)
    txn = af.transaction()
    read = {"written": target[:2], "only read": other[:2], "absent": other[2:], "file": af.open("c.npy")}[changed]
    target.with_transaction(txn)[...] = af.concatenate([read, read]).with_transaction(txn).read() + 1
    np.save("c.npy", counting(2) + 1) if changed == "file" else read.write(5)
    before = files()
    with pytest.raises(af.ConflictError, match="changed after the transaction read it"):
        txn.commit()
    assert files() == before


def test_what_was_not_read_is_merged():
    array = stored(counting(4), 4)
    with af.transaction() as txn:
        array.with_transaction(txn)[:2] = 0
        assert array.with_transaction(txn)[1].read() == 0
        array[1:3] = 9
    assert array.read().tolist() == [0, 0, 9, 4]


@pytest.mark.on("local", "gcs", "minio")
def test_no_increment_is_lost(root):
    array = stored(counting(1), url=root)

    def increment(_):
        while True:
            try:
                with af.transaction(atomic=True) as txn:
                    return array.with_transaction(txn).write(array.with_transaction(txn).read() + 1)
            except af.ConflictError:
                pass

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment, range(24)))
    assert array.read().tolist() == [25]


@pytest.mark.on("gcs", "minio")
def test_a_lost_reply_is_no_conflict(place):
    array = stored(counting(1), url=place.url)
    with af.transaction() as txn:
        array.with_transaction(txn).update(lambda part: part + 1)
        place.server.inject("drop", "write")
    assert array.read().tolist() == [2]


def test_refusals():
    array = stored(counting(8), 2, shards=4)
    assert "atomic for each stored object" in af.transaction.__doc__.splitlines()[0]
    with af.transaction(atomic=True) as txn:
        inside = array.with_transaction(txn)
        inside[:4] = 0
        for attempt, match in [
            (lambda: pickle.dumps(inside), "stays in its process"),
            (lambda: af.plan.copy(inside[[0]], "b"), "through a transaction"),
            (lambda: inside.update(abs, token="t"), "no token"),
            (lambda: af.open(array.url).with_transaction(txn).write(1), "open for reading"),
        ]:
            with pytest.raises(af.ConfigError, match=match):
                attempt()
    inside = array.with_transaction(txn := af.transaction(atomic=True))
    for attempt in (lambda: af.concatenate([inside[:4], inside[4:]]).write(1), txn.commit):
        with pytest.raises(af.ConfigError, match="cannot cover both"):
            attempt()
    assert array.read().tolist() == [0, 0, 0, 0, 5, 6, 7, 8]
