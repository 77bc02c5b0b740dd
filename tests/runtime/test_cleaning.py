import os
import re
from pathlib import Path

import numpy as np
import pytest

import arrayflow as af
from arrayflow.stores import open_store
from tests.support import assert_same, counting, files, noise, python, stored


def test_clean_removes_leftovers_and_nothing_else():
    plan = af.plan.segment(stored(noise((8, 8)), 4), "b.zarr", threshold=128, scratch="tmp")
    plan.run()
    scratch = len(files("tmp"))
    Path("tmp/notes.txt").write_text("not ours")
    kept = files("b.zarr")
    Path("b.zarr/c/0/0.abc.__tmp").write_text("half")
    Path("b.zarr/c/0/0.__lock").touch()
    assert plan.clean() == af.Cleaning(scratch=scratch, temporary=2, markers=0)
    assert (files("b.zarr"), list(files("tmp"))) == (kept, ["tmp/notes.txt"])
    assert plan.run().tasks_run == 0


def test_cleaning_a_plan_that_never_ran_writes_nothing():
    assert af.plan.segment(counting(4), "b.zarr").clean() == af.Cleaning(0, 0, 0)
    assert os.listdir() == []


def test_markers_go_only_when_they_are_old_and_their_plan_has_finished():
    array = stored(counting(4), 2)
    plan = af.plan.map_blocks(lambda x: x + 10 if 1 in x or os.path.exists("mended") else x.typo, array, array, block=4)
    with pytest.raises(af.TaskError):
        plan.run()
    array[1] = 0  # Replaces the tag, so that only the marker tells of the change.
    assert plan.clean(marker_days=0).markers == 0
    Path("mended").touch()
    plan.run()
    assert (plan.clean().markers, plan.clean(marker_days=0).markers, plan.run().tasks_run) == (0, 2, 0)
    assert array.read().tolist() == [11, 0, 13, 14]


def test_a_write_whose_temporary_file_is_cleaned_away_still_lands(monkeypatch):
    array, rename = stored(counting(2), 2), os.rename

    def rename_after_losing_the_file(temporary, key):
        monkeypatch.setattr(os, "rename", rename)
        os.unlink(temporary)
        rename(temporary, key)

    monkeypatch.setattr(os, "rename", rename_after_losing_the_file)
    array[...] = -counting(2)
    assert_same(array.read(), -counting(2))


@pytest.mark.on("local", "sidecars", "gcs", "moto")
def test_a_group_is_cleaned_by_its_url(root):
    array = stored(counting(4), 2, f"{root}/group.zarr/deep/a")
    array.update(np.negative, token="once")
    labels = af.plan.segment(array, f"{root}/group.zarr/labels")
    labels.run()
    store = open_store(root)
    data = {key: version for key, version in store.walk() if not re.search("/(scratch|applied)/", key)}
    assert af.clean(f"{root}/group.zarr").markers == 0
    assert af.clean(f"{root}/group.zarr", marker_days=0) == af.Cleaning(scratch=0, temporary=0, markers=2)
    assert (dict(store.walk()), labels.run().tasks_run) == (data, 0)
    array.update(np.negative, token="once")  # The last update of an object is its tag too.
    assert_same(array.read(), -counting(4))
    with pytest.raises(af.NotFoundError, match="no array or group"):
        af.clean(root)


def test_the_command_takes_an_array():
    stored(counting(4), 2, "a.zarr").update(np.negative)
    assert "2 markers" in python("-m", "arrayflow", "clean", "a.zarr", "--marker-days", 0).stdout
