"""A published step outlasts a power cut."""

import errno
import os
import stat
from pathlib import Path

import numpy as np
import pytest

import arrayflow as af
from arrayflow import checkpoint
from arrayflow.checkpoint.folder import WHOLE, Folder
from tests.power import Syncs
from tests.support import assert_same


@pytest.mark.parametrize("world", [1, 2])
def test_all_of_a_step_is_on_the_disk_before_it_is_published(world, monkeypatch):
    syncs, replace, seen = Syncs(monkeypatch), Folder.replace, []

    def publishing(folder, old, state, *rest, **facts):
        if state == WHOLE:
            paths = [path for path in Path("c/data").rglob("*") if path.is_file() and "_ranks" not in path.parts]
            seen.append((len(paths) > 8, syncs.at_risk(paths)))
        return replace(folder, old, state, *rest, **facts)

    def tree(rank):  # Two hosts share a chunk of this.
        part = slice(len(values) * rank // world, len(values) * (rank + 1) // world)
        return {"w": checkpoint.Shard(values[part], part, values.shape), "b": np.ones((2, 3)), "c": np.zeros(4)}

    monkeypatch.setattr(Folder, "replace", publishing)
    values = np.random.default_rng(0).standard_normal(1_000_001)
    empty = {"e": np.ones((0, 2))}
    for pending in [checkpoint.save("c", tree(rank) | empty, 1, rank=rank, world=world) for rank in range(world)]:
        pending.result()
    assert seen == [(True, [])]
    assert syncs.at_risk(["c/steps/1.json"]) == []
    assert_same(checkpoint.restore("c")["w"], values)


@pytest.mark.parametrize("has_kind", [stat.S_ISREG, stat.S_ISDIR])
def test_a_parameter_that_cannot_be_synced_fails_the_save(has_kind, monkeypatch):
    def failing(fd, sync=os.fsync):
        status = os.fstat(fd)
        if has_kind(status.st_mode) and status.st_ino in {p.stat().st_ino for p in Path("c").glob("data/2/*/w/*")}:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(fd)

    checkpoint.save("c", {"w": np.ones(3)}, 1).result()
    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises(af.StoreError, match=r"cannot sync .*/w/.*free some space"):
        checkpoint.save("c", {"w": np.ones(3)}, 2, keep=1).result()
    assert checkpoint.steps("c") == [1]
