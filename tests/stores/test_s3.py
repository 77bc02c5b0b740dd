"""Servers of the S3 API that list in another order than that of names, or that damage an upload."""

import zlib
from types import SimpleNamespace

import pytest

from arrayflow.stores import ABSENT, open_store
from tests.support import counting, stored

pytestmark = pytest.mark.on("moto")
ORDERS = {
    "sorted": None,
    "scattered": lambda name: zlib.crc32(name.partition("/")[2].encode()),
    # Each page is sorted, but c/2 to c/9 come after all the others.
    "long names first": lambda name: (-len(name), name),
    "reversed": lambda name: [-ord(letter) for letter in name],
}


@pytest.fixture
def listing(place, monkeypatch):
    def change(order, start_after):
        monkeypatch.setattr(place.server.backend, "order", ORDERS[order])
        monkeypatch.setattr(place.server.backend, "start_after", start_after)
        place.server.reset()

    return change


@pytest.fixture
def row(place):
    """More objects than one page for a few keys holds. c/12 and c/15 are absent."""
    store = open_store(place.url)
    versions = dict.fromkeys((f"c/{n}" for n in range(60)), ABSENT)
    for key in sorted(set(versions) - {"c/12", "c/15"}):
        versions[key] = store.put(key, b"x", expect=ABSENT)
    return SimpleNamespace(
        versions=versions, some={f"c/{n}": versions[f"c/{n}"] for n in (2, 3, 10, 11, 12, 13, 14, 15)}
    )


def test_no_kind_of_listing_hides_an_object(place, listing, row):
    kinds = [(order, start_after) for order in ORDERS for start_after in ("ignored", "refused")]
    for kind in [*kinds, ("scattered", "honoured"), ("reversed", "honoured")]:
        listing(*kind)
        store = open_store(place.url)
        assert store.versions(row.some) == row.some, kind
        assert store.versions(row.versions) == row.versions, kind


@pytest.mark.on("moto", "minio")
def test_a_sorted_listing_still_answers_for_absent_objects(place, row):
    store = open_store(place.url)
    for listings in (2, 1):  # The first look also tests the server.
        place.server.reset()
        assert store.versions(row.some) == row.some
        assert [request.action for request in place.server.log] == ["list"] * listings


def test_a_directory_bucket_answers_for_a_whole_folder_in_one_listing(place, listing, row):
    listing("scattered", "refused")
    assert open_store(place.url).versions(row.versions) == row.versions
    assert [(request.action, request.status) for request in place.server.log] == [("list", 400), ("list", 200)]


def test_a_write_of_fill_leaves_no_old_values(place, listing):
    array = stored(counting(100), 1, place.url)
    listing("scattered", "ignored")
    array[20:36] = 0
    assert not array[20:36].read().any()


def test_folders_are_listed_and_cleared_in_any_order(place, listing):
    store, keys = open_store(place.url), ["a/1", "a/b/2", "a/c/3", "ab"]
    store.create((key, b"x") for key in keys)
    listing("reversed", "refused")
    assert (store.names("a"), sorted(dict(store.walk()))) == (["1", "b", "c"], keys)
    store.clear("a")
    assert store.names() == ["ab"]


def test_an_upload_that_does_not_match_its_hash_is_sent_again(place):
    body = b"<Error><Code>XAmzContentSHA256Mismatch</Code><Message>It does not match.</Message></Error>"
    place.server.inject(lambda _: (400, {}, body), "write", times=2)
    store = open_store(place.url)
    assert store.put("k", b"x", expect=ABSENT) == store.get("k").version
    assert len(place.server.faults) == 2
