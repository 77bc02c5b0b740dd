"""On a model of a CIFS share, where only a file's owner may set its times."""

import os

import numpy as np
import pytest

import arrayflow as af
from arrayflow.stores import ABSENT, open_store
from tests.support import counting, read_by_all, stored
from tests.systems.file_systems import Cifs, mount


@pytest.fixture
def cifs(share, monkeypatch):
    return Cifs(monkeypatch, share)


def test_each_write_changes_the_version(cifs):
    store, versions = open_store("share/s", durable=False), [ABSENT]
    for n in range(10):
        versions.append(store.put("k", b"%d" % n, expect=versions[-1], tag=f"t{n}"))
        assert store.head("k")[:3] == (versions[-1], 1, f"t{n}")
    assert len(set(versions)) == 11
    assert sorted(os.listdir("share/s")) == ["k", "k.__tag"]


def test_a_clock_that_was_set_back_is_not_waited_for_and_one_that_stands_is_an_error(cifs, monkeypatch):
    store, now = open_store("share/s"), cifs.now()
    first = store.put("k", b"1", expect=ABSENT)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    cifs.now = lambda: now - 3600 * 10**9
    second = store.put("k", b"2", expect=first)
    with pytest.raises(af.StoreError, match="does not keep modification times"):
        store.put("k", b"3", expect=second)
    assert (second != first, store.get("k").data, os.listdir("share/s")) == (True, b"2", ["k"])


def test_a_share_that_caches_attributes_is_warned_of(share, monkeypatch):
    mount(monkeypatch, share, "cifs", "rw,serverino,actimeo=1")
    with pytest.warns(UserWarning, match="caches attributes.*mount it with actimeo=0"):
        stored([1], url="share/a.zarr")


@pytest.mark.on("local", "compiled")
def test_updates_a_plan_and_its_rerun(place, cifs):
    source = stored(counting(8, 8), 4, "share/a.zarr")
    for _ in range(2):
        source.update(lambda part: part + 1, token="once")
    plan = af.plan.map_blocks(np.negative, "share/a.zarr", "share/b.zarr")
    assert (plan.run().tasks_run, plan.status().done) == (4, 4)
    source[0, 0] = 0
    assert plan.run().tasks_run == 1
    assert read_by_all("share/b.zarr").ravel().tolist() == [0, *range(-3, -66, -1)]
