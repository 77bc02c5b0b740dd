import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import arrayflow as af
from arrayflow.buffers import aligned
from arrayflow.stores import ABSENT, open_store, tags
from tests.power import Syncs


@pytest.mark.parametrize("has_attributes", [True, False])
@pytest.mark.parametrize("durable", [True, False])
def test_everything_is_synced_when_the_block_ends_and_not_before(durable, has_attributes, monkeypatch):
    if not has_attributes:
        monkeypatch.setattr(tags, "attach", lambda fd, tag: False)
    syncs = Syncs(monkeypatch)
    with open_store("new/s", durable=durable).draft() as draft:
        draft.put("k", b"newer", expect=draft.put("k", b"new", expect=ABSENT))
        draft.child("a/b").put("c/k", b"x", expect=ABSENT, tag="t")
        with draft.child("d").batch() as batch:
            batch.create((f"e/{n}", b"x") for n in range(3))
        assert not syncs.contents | syncs.names
    written = sorted(str(path) for path in Path("new").rglob("*") if path.is_file())
    assert len(written) == 6 - has_attributes
    assert syncs.at_risk(written) == ([] if durable else written)


def test_a_write_above_a_draft_is_synced_at_once(monkeypatch):
    syncs = Syncs(monkeypatch)
    with open_store("s/d").draft() as draft:
        draft.parent().put("k", b"x", expect=ABSENT)
        assert syncs.at_risk(["s/k"]) == []


def test_a_removal_is_synced_and_what_is_gone_is_no_error(monkeypatch):
    version = (store := open_store("s")).put("a/k", b"x", expect=ABSENT)
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino))
    with store.draft() as draft:
        draft.delete("a/k", expect=version)
        draft.put("b/k", b"x", expect=ABSENT)
        store.clear("b")
    assert sorted(synced) == sorted(os.stat(path).st_ino for path in ("s", "s/a"))


def test_the_disk_is_kept_up_with_a_long_draft(monkeypatch):
    monkeypatch.setattr("arrayflow.stores.draft._PACE_BYTES", 30)
    syncs = Syncs(monkeypatch)
    with open_store("s").draft() as draft:
        draft.create((str(n), bytes(10)) for n in range(7))
        assert {inode for inode, *_ in syncs.contents} == {os.stat(f"s/{n}").st_ino for n in (2, 5)}


def test_a_sync_that_failed_is_not_made_good_by_a_later_one(monkeypatch):
    def lost(fd):
        raise OSError(errno.EIO, "Input/output error")

    def write_and_carry_on():
        with open_store("s").draft() as draft, monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lost)
            with suppress(af.StoreError):
                draft.put("k", b"x", expect=ABSENT)

    monkeypatch.setattr("arrayflow.stores.draft._PACE_BYTES", 1)
    with pytest.raises(af.StoreError, match=r"cannot sync .*s/k: Input/output"):
        write_and_carry_on()


@pytest.mark.parametrize("is_allowed", [True, False])
@pytest.mark.parametrize(("start", "size"), [(0, 2**20), (0, 2**20 + 777), (3, 2**21), (0, 5)])
def test_a_write_stores_every_byte(start, size, is_allowed, monkeypatch):
    def refusing(fd, command, argument=0, call=fcntl.fcntl):
        if command == fcntl.F_SETFL and argument & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return call(fd, command, argument)

    if not is_allowed:
        monkeypatch.setattr(fcntl, "fcntl", refusing)
    data = aligned(start + size)[start:]
    data[:] = np.random.default_rng(0).integers(0, 256, size)
    with open_store("s").draft() as draft:
        version = draft.put("a/b", data.data, expect=ABSENT)
    assert Path("s/a/b").read_bytes() == data.tobytes()
    assert open_store("s").head("a/b").version == version


def test_a_write_to_a_full_disk_leaves_nothing(monkeypatch):
    def full(fd, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        with pytest.raises(af.StoreError, match="free some space"), open_store("s").draft() as draft:
            draft.put("a", aligned(2**20).data, expect=ABSENT)
    assert os.listdir("s") == []
