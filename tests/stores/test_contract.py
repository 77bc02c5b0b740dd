"""What every writable store must do."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import arrayflow as af
from arrayflow.stores import ABSENT, NOTHING, open_store


@pytest.fixture
def store(root):
    return open_store(root)


def test_an_absent_key(store):
    assert store.get("a/b") == store.head("a/b") == NOTHING
    assert store.versions(["a/b"]) == {"a/b": ABSENT}
    assert list(store.walk()) == store.names() == []
    store.delete("a/b", expect=ABSENT)


@pytest.mark.parametrize("data", [b"", b"0123456789"])
@pytest.mark.parametrize("key", ["k", "a/b/c", "sp ace/\N{SNOWMAN}%20#?"])
def test_what_is_put_comes_back_with_its_version(store, key, data):
    version = store.put(key, memoryview(data), expect=ABSENT)
    assert version != ABSENT
    assert store.get(key) == (version, len(data), None, data)
    assert store.head(key) == (version, len(data), None, b"")
    assert store.versions([key]) == dict(store.walk()) == {key: version}


@pytest.mark.parametrize(
    "span", [slice(2, 5), slice(-4, None), slice(4), slice(8, 99), slice(-99, None), slice(50, 60)]
)
def test_ranges(store, span):
    version = store.put("k", b"0123456789", expect=ABSENT)
    assert store.get("k", span) == (version, 10, None, b"0123456789"[span])


def test_a_failed_condition_changes_nothing(store):
    old = store.put("k", b"old", expect=ABSENT)
    new = store.put("k", b"new", expect=old)
    for key, expect in [("k", ABSENT), ("k", old), ("absent", new)]:
        with pytest.raises(af.ConflictError):
            store.put(key, b"lost", expect=expect)
        with pytest.raises(af.ConflictError):
            store.delete(key, expect=expect)
    assert dict(store.walk()) == {"k": new}
    store.delete("k", expect=new)
    assert store.get("k") == NOTHING


def test_a_version_never_comes_back(store):
    versions = [ABSENT]
    for n in range(300):
        versions.append(store.put("k", b"ab"[n % 2 :][:1], expect=versions[-1]))
    assert len(set(versions)) == len(versions)


def test_a_tag_is_written_with_the_bytes(store):
    version = store.put("k", b"1", expect=ABSENT, tag="mine")
    assert store.get("k").tag == store.head("k").tag == "mine"
    store.put("k", b"2", expect=version)
    assert store.get("k").tag is None


def test_folders(store):
    for key in ("a/1", "a/b/2", "ab", "c"):
        store.put(key, b"x", expect=ABSENT)
    assert store.names() == ["a", "ab", "c"]
    assert store.names("a") == store.child("a").names() == ["1", "b"]
    assert sorted(key for key, _ in store.walk("a")) == ["a/1", "a/b/2"]
    assert store.child("a/b").parent().get("1").data == b"x"
    assert store.holds(store.child("a"))
    assert not store.child("a").holds(store.child("ab"))
    store.clear("a")
    assert store.names() == ["ab", "c"]


def test_batches_and_pickles_reach_the_same_objects(store):
    with store.batch() as batched:
        version = batched.put("a/k", b"x", expect=ABSENT)
    assert pickle.loads(pickle.dumps(store)).get("a/k").version == version


def test_racing_increments_are_all_kept(store):
    def increment(_):
        while True:
            entry = store.get("n")
            try:
                return store.put("n", b"%d" % (int(entry.data or 0) + 1), expect=entry.version)
            except af.ConflictError:
                pass

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(increment, range(150)))
    assert store.get("n").data == b"150"
