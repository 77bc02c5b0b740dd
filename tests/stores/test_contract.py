"""What every store must do. A read-only store is filled through the folder that it serves."""

import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import arrayflow as af
from arrayflow.stores import ABSENT, NOTHING, bucket, open_store
from tests.servers import Server, Web

ATOMIC = ["local", "compiled", "sidecars", "memory", "gcs", "minio"]
CONDITIONAL = [*ATOMIC, "moto"]
WRITABLE = [*CONDITIONAL, "fsspec"]
WEB = {
    "http": {},
    "http-no-ranges": {"ranges": False},
    "http-dates": {"validator": "Last-Modified"},
    "http-bare": {"validator": None, "head": False},
    "http-gzip": {"compress": True},
}
on = pytest.mark.on
pytestmark = on(*WRITABLE)


@pytest.fixture
def store(place):
    if place.kind == "fsspec":
        return open_store(f"dir://store::{os.getcwd()}", options={"unconditional_writes": True})
    return open_store(place.url, options=place.options)


@pytest.fixture
def served(place, store):
    """A store to read, and a function that puts bytes where it finds them."""

    def put(key, data):
        store.put(key, data, expect=store.head(key).version)

    def put_and_pack(key, data):
        put(key, data)
        archive = shutil.make_archive(f"{len(os.listdir())}", "zip", ".", "store")
        served.store = open_store(f"zip://store::{archive}")

    served = SimpleNamespace(store=store, put=put_and_pack if place.kind == "zip" else put)
    if place.kind in WEB:
        with Server(Web(".", **WEB[place.kind])) as server:
            served.store = open_store(f"{server.url}/store")
            yield served
    else:
        yield served


every_store = on(*WRITABLE, *WEB, "zip")


@every_store
def test_an_absent_key(served):
    served.put("other", b"x")
    assert served.store.get("a/b") == served.store.get("a/b", slice(-4, None)) == served.store.head("a/b") == NOTHING
    assert served.store.versions(["a/b"]) == {"a/b": ABSENT}
    assert served.store.head("") == NOTHING
    assert list(served.store.walk("a")) == []


@every_store
def test_bytes_come_with_the_version_that_every_lookup_gives(served):
    for key in ("k", "a/b/c", "sp ace/\N{SNOWMAN}%20#?+&{0}*"):
        seen = {ABSENT}
        for data in (b"", b"0123456789", b"\n--\r\n\n"):
            served.put(key, data)
            store, version = served.store, served.store.head(key).version
            assert version not in seen
            seen.add(version)
            assert store.get(key) == store.child(key).get("") == (version, len(data), None, data)
            assert store.head(key) == (version, len(data), None, b"")
            assert store.versions([key]) == dict(store.walk(key)) == {key: version}
            assert pickle.loads(pickle.dumps(store)).head(key).version == version


@every_store
def test_ranges(served):
    spans = [slice(2, 5), slice(-4, None), slice(4), slice(8, 99), slice(-99, None), slice(50, 60), slice(3, 3)]
    for data in (b"0123456789", b""):
        served.put("k", data)
        for span in spans:
            assert served.store.get("k", span) == (served.store.head("k").version, len(data), None, data[span])


@every_store
def test_many_versions_at_once(served):
    present = [f"c/{y}/{x}" for y in (0, 1, 10) for x in range(12) if (x + y) % 5]
    for key in present:
        served.put(key, key.encode())
    for wanted in ([f"c/{y}/{x}" for y in range(12) for x in range(12)], [f"c/10/{x}" for x in range(2, 14)]):
        assert served.store.versions(wanted) == {key: served.store.head(key).version for key in wanted}


@on(*WEB, "zip")
def test_a_read_only_store_says_so(served):
    served.put("k", b"x")
    version = served.store.head("k").version
    for change in (
        lambda store: store.put("k", b"y", expect=version),
        lambda store: store.delete("k", expect=version),
        lambda store: store.clear(),
    ):
        with pytest.raises(af.StoreError, match=r"read-only|unconditional_writes"):
            change(served.store)
    assert served.store.get("k").data == b"x"


def test_a_write_gives_the_version_that_it_made(store):
    assert list(store.walk()) == store.names() == []
    store.delete("k", expect=ABSENT)
    version = store.put("k", memoryview(b"bytes"), expect=ABSENT)
    assert dict(store.walk()) == {"k": version}
    with store.batch() as batched:
        version = batched.put("a/k", bytearray(b"x"), expect=ABSENT)
    assert store.get("a/k").version == version


def test_creating_many_leaves_out_those_that_exist(store):
    taken = store.put("a/1", b"theirs", expect=ABSENT)
    created = store.create((f"a/{n}", b"ours") for n in range(3))
    assert (sorted(created), store.create([])) == (["a/0", "a/2"], {})
    assert dict(store.walk()) == created | {"a/1": taken}


def test_a_failed_condition_changes_nothing(place, store):
    old = store.put("k", b"old", expect=ABSENT)
    new = store.put("k", b"newer", expect=old)
    for key, expect in [("k", ABSENT), ("k", old), ("absent", new)]:
        if (place.kind, key) != ("minio", "absent"):  # MinIO takes that write, which is why we delete no chunk there.
            with pytest.raises(af.ConflictError):
                store.put(key, b"lost", expect=expect)
        with pytest.raises(af.ConflictError):
            store.delete(key, expect=expect)
    assert dict(store.walk()) == {"k": new}
    store.delete("k", expect=new)
    assert store.get("k") == NOTHING


@on(*CONDITIONAL)
def test_a_version_comes_back_only_where_the_store_says_so(store):
    versions = [ABSENT]
    for n in range(10 if store.versions_repeat else 300):
        versions.append(store.put("k", b"ab"[n % 2 :][:1], expect=versions[-1]))
    assert len(set(versions)) == (3 if store.versions_repeat else len(versions))


@on(*CONDITIONAL)
def test_a_tag_is_written_with_the_bytes(store):
    version = store.put("k", b"1", expect=ABSENT, tag="mine")
    with store.editing("k") as found, store.editing("absent") as nothing:
        assert (found, nothing) == ((version, 1, "mine", b"1"), NOTHING)
    assert (store.head("k").tag, store.names()) == ("mine", ["k"])
    store.put("k", b"2", expect=version)
    assert store.head("k").tag is None


def test_folders(store, monkeypatch):
    monkeypatch.setattr(bucket, "PAGE", 2)
    for key in ("a/1", "a/b/2", "a/b/3", "ab", "c"):
        store.put(key, b"x", expect=ABSENT)
    assert store.names() == ["a", "ab", "c"]
    assert store.names("a") == store.child("a").names() == ["1", "b"]
    assert sorted(key for key, _ in store.walk("a")) == ["a/1", "a/b/2", "a/b/3"]
    assert store.child("a/b").parent().get("1").data == b"x"
    assert (store.child("a/b").name, store.child("a").parent().url) == ("b", store.url)
    assert store.holds(store.child("a"))
    assert not store.child("a").holds(store.child("ab"))
    store.clear("a")
    store.clear("c")
    assert store.names() == ["ab"]


@on(*ATOMIC)
def test_racing_increments_are_all_kept(store):
    def increment(_):
        while True:
            entry = store.get("n")
            try:
                return store.put("n", b"%d" % (int(entry.data or 0) + 1), expect=entry.version)
            except af.ConflictError:
                pass

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(increment, range(60)))
    assert store.get("n").data == b"60"
