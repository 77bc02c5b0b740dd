"""On a model of gcsfuse and the like, where inode numbers change with each mount."""

import os
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import arrayflow as af
from arrayflow.formats.precomputed.suffixes import SuffixedStore
from arrayflow.stores import ABSENT, open_store
from tests.compat import releases
from tests.files import netcdf
from tests.support import counting, python, read_by_all, stored
from tests.systems.file_systems import Fuse, mount

pytestmark = pytest.mark.filterwarnings("ignore:.*may not reach other machines")


@pytest.fixture
def fuse(share, monkeypatch):
    return Fuse(monkeypatch, share)


def assert_done(plan):
    status, report = plan.status(), plan.run()
    assert (status.stale, status.missing, report.tasks_run, report.bytes_read) == (0, 0, 0, 0), str(status)


@pytest.mark.on("local", "compiled")
def test_finished_plans_stay_done_after_a_remount_and_edits_are_still_seen(place, fuse):
    source = stored(counting(8, 8), 2, "share/a.zarr")
    np.save("share/a.npy", counting(8, 8))
    os.utime("share/a.npy", (1_700_000_000,) * 2)  # An upload by rsync keeps whole seconds.
    for n in range(2):
        netcdf(f"share/day{n}.nc", counting(1, 2, 2))
    plans = [
        lambda: af.plan.map_blocks(np.negative, "share/a.zarr", "share/b.zarr", block=4, depends_on="share/a.npy"),
        lambda: af.plan.copy("share/a.npy", "share/c.zarr"),
        lambda: af.plan.copy("share/day*.nc", "share/days.zarr", concat_dim="time"),
    ]
    assert all(plan().run().tasks_run for plan in plans)
    fuse.remount()
    for plan in plans:
        assert_done(plan())
    source[0, 0] = 7
    assert plans[0]().run().tasks_run == 1
    assert read_by_all("share/b.zarr")[0, 0] == -7


@pytest.mark.parametrize(("kind", "tick"), [("fuse.gcsfuse", 1), ("fuse.sshfs", 10**9)])
def test_an_update_that_was_killed_before_its_marker_is_not_applied_again(share, monkeypatch, kind, tick):
    fuse, utime = Fuse(monkeypatch, share, kind), os.utime
    monkeypatch.setattr(os, "utime", lambda fd, ns: utime(fd, ns=tuple(n - n % tick for n in ns)))
    array = stored([0, 0], 2, "share/a.zarr")
    array.update(lambda part: part + 1, token="once")
    shutil.rmtree("share/a.zarr/_arrayflow/applied")
    fuse.remount()
    array.update(lambda part: part + 1, token="once")
    assert array.read().tolist() == [1, 1]


def test_a_clock_of_whole_seconds_does_not_make_two_files_one(share, monkeypatch):
    Fuse(monkeypatch, share, "fuse.sshfs")
    utime, rename = os.utime, os.rename
    monkeypatch.setattr("time.time_ns", lambda: 1_700_000_000 * 10**9)
    monkeypatch.setattr(os, "utime", lambda fd, ns: utime(fd, ns=tuple(n - n % 10**9 for n in ns)))
    store = open_store("share/s")
    first = store.put("k", b"1", expect=ABSENT)
    with open("share/s/k"):  # FUSE does not use an inode number again at once, and now the disk does not either.
        store.delete("k", expect=first)
        second = store.put("k", b"2", expect=ABSENT)
    assert second != first

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(os, "rename", lambda old, new: rename(old, new) if new.endswith(".__tag") else 1 / 0)
        store.put("k", b"3", expect=second, tag="of a killed writer")
    store.put("k", b"4", expect=second)
    assert store.head("k").tag is None


def test_a_store_above_the_mount_gives_the_same_versions(fuse):
    version = open_store("share").put("k", b"x", expect=ABSENT)
    fuse.remount()
    assert open_store(".").versions(["share/k"]) == dict(open_store(".").walk()) == {"share/k": version}


def test_a_worker_that_is_sent_a_store_looks_at_its_own_mounts(share, monkeypatch):
    sent = pickle.dumps(open_store("share"))
    fuse = Fuse(monkeypatch, share)
    version = (store := pickle.loads(sent)).put("k", b"x", expect=ABSENT)
    fuse.remount()
    assert store.head("k").version == version


def test_a_stored_version_with_an_inode_number_counts_for_a_file_that_cloudvolume_compressed(fuse):
    Path("share/k.gz").write_bytes(b"x")
    status, store = os.stat("share/k.gz"), SuffixedStore(open_store("share"), 9)
    before = {"k": f".gz {status.st_ino:x}-{status.st_mtime_ns:x}-1"}
    fuse.remount()
    assert before == pickle.loads(pickle.dumps(store.versions(["k"])))
    Path("share/k.gz").write_bytes(b"xx")
    assert before != store.versions(["k"])


@pytest.mark.parametrize(("kind", "count"), [("fuse.gcsfuse", 1), ("macfuse", 1), ("fuse.glusterfs", 0), ("xfs", 0)])
def test_writers_are_warned_once_that_locks_stay_on_this_machine(share, monkeypatch, kind, count):
    stored([1], url="share/a.zarr")
    mount(monkeypatch, share, kind)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        af.plan.copy("share/a.zarr", "elsewhere.zarr").run()
        assert not caught
        stored([1], url="share/b.zarr")
        stored([1], url="share/c.zarr")
    assert [f"share is a {kind} mount, whose locks" in str(each.message) for each in caught] == [True] * count


RELEASED = """
import os, shutil, numpy as np, pytest, arrayflow as af
from tests.systems.file_systems import Fuse
Fuse(pytest.MonkeyPatch(), os.path.abspath("share"))
for name in "ac":
    af.create(f"share/{name}.zarr", (4, 4), dtype="int32", chunks=2)[...] = 1
af.plan.copy("share/a.zarr", "share/b.zarr", block=2).run()
af.open("share/c.zarr", "r+").update(lambda part: part + 1, token="once")
shutil.rmtree("share/c.zarr/_arrayflow/applied")
"""


@pytest.mark.long
@pytest.mark.parametrize("is_remounted", [False, True])
@pytest.mark.parametrize("release", releases.RELEASES)
def test_the_receipts_and_tags_of_a_release_still_count(share, monkeypatch, release, is_remounted):
    code = releases.extract(release, Path("release").resolve())
    python("-c", RELEASED, env=os.environ | {"PYTHONPATH": releases.search_path(code)})
    fuse = Fuse(monkeypatch, share)
    if is_remounted:
        fuse.remount()
    assert_done(af.plan.copy("share/a.zarr", "share/b.zarr", block=2))
    af.open("share/c.zarr", "r+").update(lambda part: part + 1, token="once")
    assert (read_by_all("share/c.zarr") == 2).all()
