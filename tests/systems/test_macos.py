"""On a model of macOS's documented calls."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.support import race, read_by_all, stored
from tests.systems.programs import program, run


def test_writes_updates_a_plan_and_its_rerun():
    run(
        "macos",
        """
        from arrayflow import checkpoint
        source = af.create("a.zarr", (8, 8), dtype="int32", chunks=4)
        source[...] = np.arange(64).reshape(8, 8)
        for _ in range(2):
            source.update(lambda part: part + 1, token="once")
        plan = af.plan.map_blocks(lambda block: block * 2, "a.zarr", "b.zarr")
        assert (plan.run().tasks_run, plan.run().tasks_run) == (4, 0)
        source[0, 0] = 1000
        assert (plan.run().tasks_run, plan.verify().ok) == (1, True)

        weights = np.random.default_rng(0).standard_normal(2**19)
        checkpoint.save("c", {"w": weights}, 1).result()
        assert np.array_equal(checkpoint.restore("c")["w"], weights)
        assert model.full_syncs and not model.syncs
        """,
    )
    assert read_by_all("b.zarr").ravel().tolist() == [2000, *range(4, 130, 2)]


def test_a_durable_write_reaches_the_disk_or_fails():
    run(
        "macos",
        """
        os.mkdir("s")
        store = open_store("s")
        store.put("k", b"x", expect="")
        file, folder = model.full_syncs
        assert (file.startswith(store.locate("k.")), folder, model.syncs) == (True, store.url, [])

        for number in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # as a network share refuses it
            model.full_sync_error, model.syncs = number, []
            store.put(f"refused-{number}", b"x", expect="")
            assert len(model.syncs) == 2

        model.full_sync_error = errno.EIO
        with pytest.raises(af.StoreError, match="Input/output"):
            store.put("lost", b"x", expect="")
        """,
    )
    assert len(os.listdir("s")) == 4


def test_the_quirks_of_open_pread_and_names():
    with open("large", "wb") as file:
        file.truncate(3 * 2**30)
    stored([1, 2], url="Scan.zarr")
    run(
        "macos",
        """
        from arrayflow import system
        model.open_errors = iter([errno.ENOENT, errno.EPERM])  # while a rival removes the lock file
        open_store("s").put("k", b"x", expect="")
        assert system.read_at(os.open("large", os.O_RDONLY), 0, 3 * 2**30)
        assert open_store("scan.ZARR/new").url == os.path.abspath("Scan.zarr/new")
        with pytest.raises(af.PlanError, match="Scan.zarr"):
            af.plan.copy(af.open("Scan.zarr")[::-1], "scan.zarr", overwrite=True).run()
        """,
    )
    assert (Path("s/k").read_bytes(), read_by_all("Scan.zarr").tolist()) == (b"x", [1, 2])


def test_the_compiled_loops_leave_files_to_python(monkeypatch):
    monkeypatch.setenv("ARRAYFLOW_COMPILED", "1")
    run("macos", "af.create('a.zarr', (64,), dtype='int64', chunks=2)[...] = np.arange(64)")
    assert read_by_all("a.zarr").tolist() == list(range(64))


@pytest.mark.long
def test_racing_writers_lose_nothing_and_apply_each_token_once():
    stored(np.zeros(4, "int64"), 4, "a.zarr")
    racer = """
        array = af.open("a.zarr", "r+")
        print(flush=True); sys.stdin.readline()
        for n in range(30):
            array.update(lambda part: part + 1, token=f"own-{sys.argv[1]}-{n}")
            array.update(lambda part: part + 1000, token=f"shared-{n}")
        """
    assert race([program("macos", racer)] * 3) == [0] * 3
    assert read_by_all("a.zarr").tolist() == [30_090] * 4
