"""On a model of NFS, whose clients cache names and attributes."""

import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

import arrayflow as af
from arrayflow import compiled
from arrayflow.stores import ABSENT, open_store
from tests.support import assert_same, noise, read_by_all, stored
from tests.systems.file_systems import Nfs, mount

KEYS = [f"c/0/{n}" for n in range(5)]


@pytest.fixture(params=["python", "compiled"])
def nfs(request, share, monkeypatch):
    model = Nfs(monkeypatch, share)
    if request.param == "compiled":
        # The real loops call libc, past the model. These make the same calls through it.
        monkeypatch.setattr(compiled, "loops", compiled.Loops(SimpleNamespace(**LOOPS)))
        monkeypatch.setattr(compiled, "expect", lambda *_: None)
    yield model
    model.close()


def _look(path):
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_mtime_ns, status.st_size


def _read(path):
    try:
        with open(path, "rb") as file:
            return _look(path), file.read()
    except FileNotFoundError:
        return (), b""


LOOPS = {
    "look": lambda paths: list(map(_look, paths)),
    "read": lambda paths, most: list(map(_read, paths)),
    "fill": lambda paths, *_: [None] * len(paths),
    "publish": lambda paths, *_: [False] * len(paths),
}
LOOKS = {
    "get": lambda store: [store.get(key).data for key in KEYS],
    "get_each": lambda store: [bytes(data) for _, data in store.get_each(KEYS, 8)],
    "head": lambda store: [store.head(key) for key in KEYS],
    "versions": lambda store: store.versions(KEYS),
    "names": lambda store: store.names("c/0"),
    "walk": lambda store: list(store.walk()),
}


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
def test_a_client_sees_what_another_has_created_replaced_edited_or_removed(nfs, look):
    store = open_store("share/new/s", durable=False)
    changes = [
        lambda: store.create((key, b"first") for key in KEYS[:4]),
        lambda: store.put(KEYS[0], b"second", expect=store.head(KEYS[0]).version, tag="t"),
        lambda: store.put(KEYS[4], b"third", expect=ABSENT),
        lambda: Path("share/new/s", KEYS[1]).write_bytes(b"edited in place"),
        lambda: store.delete(KEYS[2], expect=store.head(KEYS[2]).version),
        store.clear,
    ]
    seen = [look(store)]
    for number, change in enumerate(changes):
        nfs.client = "writer"
        change()
        nfs.client = f"with an empty cache {number}"
        expected = look(store)
        nfs.client = "a"
        seen.append(look(store))
        assert seen[-1] == expected
    assert seen[0] == seen[-1] != seen[1]


def test_a_condition_is_checked_against_the_server(nfs):
    store = open_store("share/s", durable=False)
    version = store.put("old", b"ours", expect=ABSENT)
    assert store.versions(["old", "new", "many"]) == {"old": version, "new": ABSENT, "many": ABSENT}
    nfs.client = "b"
    for key in ("old", "new", "many"):
        store.put(key, b"theirs", expect=store.head(key).version)
    nfs.client = "a"
    assert store.create([("many", b"ours"), ("free", b"ours")]).keys() == {"free"}
    with pytest.raises(af.ConflictError):
        store.put("new", b"ours", expect=ABSENT)
    with pytest.raises(af.ConflictError):
        store.delete("old", expect=version)
    assert [Path("share/s", key).read_bytes() for key in ("old", "new", "many")] == [b"theirs"] * 3


def test_a_tag_is_found_if_it_is_written_just_before_its_file_is_opened(nfs, monkeypatch):
    store, open_file = open_store("share/s", durable=False), os.open
    store.put("other", b"", expect=ABSENT)
    assert not os.path.exists(store.locate("k.__tag"))

    def after_a_rival(path, *arguments):
        if path == store.locate("k") and nfs.client == "a":
            nfs.client = "b"
            store.put("k", b"x", expect=ABSENT, tag="theirs")
            nfs.client = "a"
        return open_file(path, *arguments)

    monkeypatch.setattr(os, "open", after_a_rival)
    assert store.head("k").tag == "theirs"


def test_a_folder_that_was_absent_can_be_written_and_cleared(nfs):
    store = open_store("share/s", durable=False)
    assert store.names() == open_store("share/t").names() == []
    nfs.client = "b"
    for name in "st":
        open_store(f"share/{name}").put("f/k", b"theirs", expect=ABSENT)
    nfs.client = "a"
    store.put("f/own", b"ours", expect=ABSENT)
    open_store("share/t").clear()
    assert (os.listdir("share"), sorted(os.listdir("share/s/f"))) == (["s"], ["k", "own"])


def test_racing_clients_lose_nothing_and_apply_each_token_once(nfs):
    array = stored(np.zeros(4, "int64"), 4, "share/a.zarr")

    def add(client):
        nfs.thread.client = client
        for n in range(10):
            array.update(lambda part: part + 1, token=f"{client}-{n}")
            array.update(lambda part: part + 1000, token=f"shared-{n}")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add, "xyz"))
    assert read_by_all("share/a.zarr").tolist() == [10_030] * 4


def test_a_step_reads_the_chunks_that_another_worker_wrote_in_the_step_before(nfs):
    values = noise((8, 16)) | 1
    stored(values, 2, "share/a.zarr")
    halves = {"a": np.s_[:, :8], "b": np.s_[:, 8:]}
    nfs.client = "b"
    af.plan.copy("share/a.zarr", "share/b.zarr", region=halves["b"]).run()
    assert not af.open("share/b.zarr")[halves["a"]].read().any()
    nfs.client = "a"
    af.plan.copy("share/a.zarr", "share/b.zarr", region=halves["a"]).run()
    nfs.client = "b"
    af.plan.median("share/b.zarr", "share/c.zarr", size=3).run()
    assert_same(read_by_all("share/c.zarr"), ndimage.median_filter(values, 3))
    nfs.client = "a"
    assert af.plan.median("share/b.zarr", "share/c.zarr", size=3).run().tasks_run == 0


@pytest.mark.parametrize("call", ["pread", "fstat"])
def test_a_file_that_another_client_removes_while_it_is_open_is_opened_again(share, monkeypatch, call):
    mount(monkeypatch, share, "nfs4")
    store, real, stale = open_store("share/s"), getattr(os, call), ["k" if call == "pread" else "k.__lock"]

    def once_stale(fd, *arguments):
        if os.path.basename(os.readlink(f"/proc/self/fd/{fd}")) in stale:
            stale.clear()
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(fd, *arguments)

    monkeypatch.setattr(os, call, once_stale)
    store.put("k", b"x", expect=ABSENT)
    Path("share/s/.nfs000000000189806400000085").touch()  # what the client that has it open makes of such a file
    assert (store.get("k").data, store.names(), stale) == (b"x", ["k"], [])


def test_versions_are_those_of_a_disk(share, monkeypatch):
    mount(monkeypatch, share, "nfs4")
    for folder in ("share", "disk"):
        version, status = open_store(folder).put("k", b"x", expect=ABSENT), os.stat(f"{folder}/k")
        assert (type(version), version) == (str, f"{status.st_ino:x}-{status.st_mtime_ns:x}-1")


@pytest.mark.parametrize("option", ["nolock", "local_lock=all", "nocto"])
def test_a_mount_that_keeps_its_locks_or_caches_to_itself_is_warned_of(share, monkeypatch, option):
    mount(monkeypatch, share, "nfs", f"rw,{option},hard")
    with pytest.warns(UserWarning, match=f"share is mounted with {option}, so writers on two machines"):
        stored([1], url="share/a.zarr")


def test_a_disk_beside_the_mount_pays_nothing(share, monkeypatch):
    mount(monkeypatch, share, "nfs")
    store, calls = open_store("shared"), []
    store.put("c/k", b"x", expect=ABSENT)

    def note(frame, event, call):
        if event == "c_call" and call.__module__ == "posix" and call is not os.fspath:
            calls.append(call.__name__)

    sys.setprofile(note)
    try:
        store.get("c/k")
        store.versions(["c/k", "c/absent"])
    finally:
        sys.setprofile(None)
    assert calls == ["open", "fstat", "pread", "close", "stat", "stat"]
