import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arrayflow as af
from arrayflow.stores import open_store
from tests.support import assert_same, counting, stored

pytestmark = pytest.mark.on("local", "memory", "gcs", "minio")


def write_at_once(array, values, pieces):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda piece: array[piece].write(values[piece]), pieces))


def tiles(shape, size):
    return itertools.product(*([slice(i, i + size) for i in range(0, n, size)] for n in shape))


def test_writers_that_share_a_chunk_all_keep_their_part(root):
    """Case 1."""
    array = af.create(root, (10, 10), dtype="int32", chunks=4)
    write_at_once(array, counting(10, 10), tiles((10, 10), 2))
    assert_same(array.read(), counting(10, 10))


def test_writers_that_share_a_shard_all_keep_their_part(root):
    """Case 2."""
    array = af.create(f"{root}/a", (8, 8, 8), dtype="int32", chunks=2, shards=4)
    write_at_once(array, counting(8, 8, 8), tiles((8, 8, 8), 2))
    assert_same(array.read(), counting(8, 8, 8))
    report = af.plan.copy(array, f"{root}/b", block=2).run()
    assert (report.tasks_run, report.objects_written, report.conflicts) == (8, 8, 0)


def test_a_region_that_starts_inside_a_chunk(root):
    """Case 3."""
    array = stored(np.full(15, -1), 3, root)
    write_at_once(array[1:13], counting(12), [np.s_[:6], np.s_[6:]])
    assert array.read().tolist() == [-1, *range(1, 13), -1, -1]


def test_a_rival_between_read_and_write_is_merged(root):
    array, calls = stored([0, 0], 2, root), []

    def add(part):
        if not calls:
            array[1] = 5
        calls.append(part.tolist())
        return part + 1

    array.update(add)
    assert calls == [[0, 0], [0, 5]]
    assert array.read().tolist() == [1, 6]


def test_endless_rivals_end_in_a_conflict_error(root, brief_retries):
    array, rival = stored([0, 0], 2, root), itertools.count(1)
    with pytest.raises(af.ConflictError, match="kept changing"):
        array[:1].update(lambda part: (array[1].write(next(rival)), part + 1)[1])
    assert array[0].read() == 0


def test_a_token_takes_effect_once_whatever_is_written_between(root):
    array = stored([0, 0, 0], 2, root)
    array.update(lambda part: part + 1, token="a/../b")
    array.update(lambda part: part - 1, token="other")
    array[0] = 10
    for token in ("a/../b", "other"):
        array.update(lambda part: part + 100, token=token)
    assert array.read().tolist() == [10, 0, 0]


@pytest.mark.parametrize("fault", [af.ConflictError, KeyboardInterrupt])
def test_an_update_whose_reply_is_lost_is_not_applied_twice(root, monkeypatch, fault):
    array, kind = stored([0, 0], 2, root), type(open_store(root))
    put = kind.put

    def put_then_fail(store, key, data, **options):
        monkeypatch.setattr(kind, "put", put)
        put(store, key, data, **options)
        raise fault

    monkeypatch.setattr(kind, "put", put_then_fail)
    try:
        array.update(lambda part: part + 1, token="t")
    except KeyboardInterrupt:
        array[1] = 1  # Replaces the tag, so only its marker can say that the update landed.
        array[1] = 7
        array.update(lambda part: part + 1, token="t")
        array[1] = 1
    assert array.read().tolist() == [1, 1]


def test_a_shard_is_read_at_one_version(root, monkeypatch):
    array, kind = stored(counting(8), 2, root, shards=8), type(open_store(root))
    get = kind.get

    def replace_after_the_index(store, key, span=None):
        entry = get(store, key, span)
        if key == "c/0":
            monkeypatch.setattr(kind, "get", get)
            array[...] = [0, 0, 0, 0, 9, 9, 9, 9]
        return entry

    monkeypatch.setattr(kind, "get", replace_after_the_index)
    assert array.read().tolist() == [0, 0, 0, 0, 9, 9, 9, 9]


def test_an_update_that_fails_part_way_gives_the_token_that_finishes_it(root):
    array = stored(counting(4), 2, root)
    with pytest.raises(AttributeError) as failure:
        array.update(lambda part: part + 10 if 1 in part else part.typo)
    array.update(lambda part: part + 10, token=failure.value.__notes__[0].split("'")[1])
    assert_same(array.read(), counting(4) + 10)
