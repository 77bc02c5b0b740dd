import errno
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import arrayflow as af
from arrayflow.stores import ABSENT, open_store
from arrayflow.stores.locks import KeyLock
from tests.support import python, race, stored

OURS = """
import sys, arrayflow as af
from arrayflow.stores import open_store
store, done = open_store("."), 0
print(flush=True); sys.stdin.readline()
while done < 100:
    entry = store.get("n")
    try:
        store.put("n", b"%d" % (int(entry.data) + 1), expect=entry.version)
        done += 1
    except af.ConflictError:
        pass
"""
THEIRS = """
import os, sys, tensorstore as ts
store, done = ts.KvStore.open({"driver": "file", "path": os.getcwd() + "/"}).result(), 0
print(flush=True); sys.stdin.readline()
while done < 100:
    old = store.read("n").result()
    done += bool(store.write("n", b"%d" % (int(old.value) + 1), if_equal=old.stamp.generation).result().generation)
"""


def test_tensorstore_and_arrayflow_exclude_each_other():
    Path("n").write_text("0")
    assert race([OURS, OURS, THEIRS, THEIRS]) == [0] * 4
    assert Path("n").read_text() == "400"


CREATES = """
import sys; from arrayflow import compiled; from arrayflow.stores import open_store
compiled.expect(0)
[open_store("warm").create((f"f/{n + k}", b"") for k in range(3)) for n in (0, 3)]
store = open_store("s", durable=False); print(flush=True); sys.stdin.readline()
objects = [(f"{n // 12}/{n}", sys.argv[1].encode()) for n in range(600)]
won = [key for n in range(0, 600, 6) for key in store.create(objects[n : n + 6])]
open(sys.argv[1], "w").write(" ".join(won))
"""
THEY_CREATE = """
import os, sys, tensorstore as ts
spec = {"driver": "file", "path": os.getcwd() + "/s/", "context": {"file_io_sync": False}}
store = ts.KvStore.open(spec).result(); absent = store.read("0").result().stamp.generation
print(flush=True); sys.stdin.readline()
keys = [f"{n // 12}/{n}" for n in range(600)]
won = [n for n in keys if store.write(n, sys.argv[1], if_equal=absent).result().generation]
open(sys.argv[1], "w").write(" ".join(map(str, won)))
"""


@pytest.mark.long
@pytest.mark.on("local", "compiled")
def test_each_key_has_one_creator_when_many_are_created_together(place):
    assert race([CREATES, CREATES, THEY_CREATE, THEY_CREATE]) == [0] * 4
    winners = sorted((key, racer) for racer in "0123" for key in Path(racer).read_text().split())
    assert winners == sorted((str(path.relative_to("s")), path.read_text()) for path in Path("s").glob("*/*"))
    assert len(winners) == 600


@pytest.mark.on("local", "compiled")
@pytest.mark.parametrize("meanwhile", ["a rival", "a sweep", "nothing"])
def test_a_new_folder_appears_whole_and_synced_unless_something_comes_between(place, monkeypatch, meanwhile):
    store, events, sync = open_store("s"), [], os.fsync
    store.put("other", b"", expect=ABSENT)

    def interfere(fd):
        events.append((os.fstat(fd).st_ino, Path("s/f").exists()))
        if len(events) == 1 and meanwhile != "nothing":
            store.put("f/b", b"theirs", expect=ABSENT) if meanwhile == "a rival" else store.sweep()
        sync(fd)

    monkeypatch.setattr(os, "fsync", interfere)
    created = store.create((f"f/{name}", b"ours") for name in "abc")
    ours = {"a rival": "ac", "a sweep": "", "nothing": "abc"}[meanwhile]
    assert created == {f"f/{name}": store.head(f"f/{name}").version for name in ours}
    found = {path.name: path.read_bytes() for path in Path("s/f").iterdir()}
    assert found == ({"b": b"theirs"} if meanwhile == "a rival" else {}) | dict.fromkeys(ours, b"ours")
    assert sorted(os.listdir("s")) == ["f", "other"]
    if meanwhile == "nothing":
        assert events[:4] == [(os.stat(f"s/f/{name}").st_ino, False) for name in ("a", "b", "c", "")]
        assert (os.stat("s").st_ino, True) in events


def test_a_sweep_between_two_files_of_a_new_folder_publishes_neither():
    store = open_store("s")

    def objects():
        yield "f/a", b"a"
        assert store.sweep() == 1
        yield "f/b", b"b"

    assert (store.create(objects()), list(store.walk())) == ({}, [])


def test_creating_many_waits_for_a_lock_that_is_held_and_syncs_before_it_renames(monkeypatch):
    os.mkdir("s")
    events, sync, rename, link = [], os.fsync, os.rename, os.link
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), sync(fd)))
    monkeypatch.setattr(os, "rename", lambda old, new: (events.append("rename"), rename(old, new)))
    linked = threading.Semaphore(0)
    monkeypatch.setattr(os, "link", lambda *paths: (linked.release(), link(*paths)))
    with ThreadPoolExecutor() as pool, KeyLock("s/b"):
        created = pool.submit(open_store("s").create, [(key, b"ours") for key in "abc"])
        assert linked.acquire(timeout=60)
        assert linked.acquire(timeout=60)
        Path("s/b").write_text("theirs")
    assert (sorted(created.result()), sorted(os.listdir("s"))) == (["a", "c"], ["a", "b", "c"])
    first, last, folder = (os.stat(path).st_ino for path in ("s/a", "s/c", "s"))
    assert (events[0], events[2:]) == (first, [last, "rename", "rename", folder])


@pytest.mark.parametrize("durable", [True, False])
def test_a_durable_write_syncs_the_file_then_renames_then_syncs_its_folders(monkeypatch, tmp_path, durable):
    events, sync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), sync(fd)))
    monkeypatch.setattr(os, "rename", lambda *paths: (events.append("rename"), rename(*paths)))
    open_store("s", durable=durable).put("a/k", b"x", expect=ABSENT)
    above, file, folder, top = (os.stat(path).st_ino for path in (tmp_path, "s/a/k", "s/a", "s"))
    assert events == ([above, file, "rename", folder, top] if durable else ["rename"])


def test_a_full_disk_leaves_the_old_object_and_nothing_else(monkeypatch):
    store, write = open_store("s"), os.write
    version = store.put("k", b"old", expect=ABSENT)

    def half_then_full(fd, data):
        write(fd, data[:2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", half_then_full)
        with pytest.raises(af.StoreError, match="No space left"):
            store.put("k", b"new bytes", expect=version)
    assert os.listdir("s") == ["k"]
    assert store.get("k").data == b"old"


def test_a_killed_writer_blocks_nobody():
    store = open_store("s")
    version = store.put("k", b"old", expect=ABSENT)
    dying = "import os; from arrayflow.stores import *; os.rename = lambda *_: os.kill(os.getpid(), 9)"
    assert python("-c", f"{dying}; open_store('s').put('k', b'new', expect={version!r})", check=False).returncode == -9
    assert store.names() == ["k"]
    assert Path("s/k.__lock").read_bytes() == b""
    store.put("k", b"next", expect=version)
    assert store.get("k").data == b"next"


def test_a_coarse_clock_still_changes_the_version(monkeypatch):
    utime = os.utime
    monkeypatch.setattr(os, "utime", lambda fd, ns: utime(fd, ns=tuple(n - n % 10**9 for n in ns)))
    store, versions = open_store("s", durable=False), [ABSENT]
    for _ in range(20):
        versions.append(store.put("k", b"x", expect=versions[-1]))
    assert len(set(versions)) == 21


def test_rivals_within_one_tick_of_the_clock_do_not_bring_a_version_back():
    array, calls = stored([0, 3], 2, "a.zarr", compression=None), []
    moment = os.stat("a.zarr/c/0").st_mtime_ns

    def add(part):
        # As TensorStore writes: two renames, after which many file systems are back at the first inode.
        for value in () if calls else (4, 5):
            Path("new").write_bytes(np.array([0, value]).tobytes())
            os.utime("new", ns=(moment, moment))
            os.rename("new", "a.zarr/c/0")
        calls.append(1)
        return part + 1

    array[0].update(add)
    assert array.read().tolist() == [1, 5]


@pytest.mark.on("sidecars")
def test_a_writer_that_dies_after_its_sidecar_leaves_the_old_tag(root, monkeypatch):
    store, rename = open_store(root), os.rename
    version = store.put("k", b"old", expect=ABSENT, tag="first")
    monkeypatch.setattr(os, "rename", lambda old, new: rename(old, new) if new.endswith(".__tag") else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        store.put("k", b"new", expect=version, tag="second")
    assert "second" in Path(f"{root}/k.__tag").read_text()
    assert store.head("k") == (version, 3, "first", b"")


def test_a_marker_is_on_disk_before_the_tag_that_it_stands_for_is_replaced(monkeypatch):
    array = stored([0, 0], 2, "a.zarr")
    array.update(lambda part: part + 1)
    shutil.rmtree("a.zarr/_arrayflow")
    events, sync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), sync(fd)))
    monkeypatch.setattr(os, "rename", lambda old, new: (events.append(new), rename(old, new)))
    af.open("a.zarr", "r+")[0] = 5
    assert events.index(os.stat("a.zarr/_arrayflow/applied/c/0").st_ino) < events.index(os.path.abspath("a.zarr/c/0"))


def test_what_cannot_be_read_is_not_taken_for_absent():
    os.makedirs("s/folder")
    os.symlink("nowhere", "s/link")
    for key in ("folder", "link"):
        with pytest.raises(af.StoreError, match=key):
            open_store("s").get(key)


def test_the_working_directory_is_never_cleared():
    Path("notes.txt").write_text("keep")
    with pytest.raises(af.StoreError, match="refusing"):
        af.create(".", (2,), dtype="uint8", overwrite=True)
    assert os.listdir() == ["notes.txt"]


def test_urls(tmp_path):
    assert open_store("a b").url == open_store(tmp_path / "a b").url == open_store((tmp_path / "a b").as_uri()).url
    for url in ("", "memory://", "nope://x", 7):
        with pytest.raises(af.ConfigError):
            open_store(url)


def test_a_memory_store_is_refused_in_another_process():
    Path("store.pickle").write_bytes(pickle.dumps(open_store("memory://here")))
    done = python("-c", "import pickle; pickle.load(open('store.pickle', 'rb')).get('k')", check=False)
    assert "memory of another process" in done.stderr
