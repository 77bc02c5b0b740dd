"""A plan must know its own half-made target, whether a kill left it so or a twin is making it right now."""

import itertools
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import xarray as xr

import arrayflow as af
from arrayflow.stores import concurrency
from arrayflow.stores.local import LocalStore
from tests.support import counting

DATA = counting(4, 4, 4, dtype="uint8")
DATASET = xr.Dataset({"a": (("time", "y", "x"), DATA)}, {"time": [0, 1, 2, 3]})
PLANS = {
    "zarr3": lambda **more: af.plan.copy(DATA, "out/a.zarr", **more),
    "zarr2": lambda **more: af.plan.copy(DATA, "out/a.zarr/b", format="zarr2", **more),
    "n5": lambda **more: af.plan.copy(DATA, "out/a.n5/b", **more),
    "precomputed": lambda **more: af.plan.copy(DATA, "out/a", format="precomputed", **more),
    "zarr3 pyramid": lambda **more: af.plan.pyramid(DATA, "out/a", levels=2, **more),
    "zarr2 pyramid": lambda **more: af.plan.pyramid(DATA, "out/a", levels=2, format="zarr2", **more),
    "n5 pyramid": lambda **more: af.plan.pyramid(DATA, "out/a.n5", levels=2, **more),
    "precomputed pyramid": lambda **more: af.plan.pyramid(DATA, "out/a.precomputed", levels=2, **more),
    "dataset": lambda **more: af.plan.copy(DATASET, "out/a.zarr", **more),
    "append": lambda **more: af.plan.append(DATASET, "out/a.zarr", dim="time", **more),
    "measure": lambda **more: af.plan.measure(DATA, "out/a.parquet", block=4, **more),
    "crops": lambda **more: af.plan.crops(DATA // 40, "out/a", block=4, **more),
}
MANY_MOMENTS = ("zarr3 pyramid", "zarr2 pyramid", "n5 pyramid", "dataset", "append")


def moments(build):
    """Folders that hold `out` as it was whenever a run had just added a name to it, or removed one."""
    kept, last = [], [None]

    def keep():
        names = sorted(path for path in Path("out").rglob("*") if LocalStore(str(path.parent)).names().count(path.name))
        if names != last[0]:
            last[0] = names
            with mock.patch.object(os, "mkdir", calls["mkdir"]):
                kept.append(shutil.copytree("out", f"moment{len(kept)}"))

    def watched(call):
        return lambda *arguments, **options: (call(*arguments, **options), keep())[0]

    os.mkdir("out")
    calls = {name: getattr(os, name) for name in ("mkdir", "rename", "link")}
    plan = build(durable=False)
    keep()
    with ExitStack() as stack:
        for name, call in calls.items():
            stack.enter_context(mock.patch.object(os, name, watched(call)))
        stack.enter_context(mock.patch.object(concurrency._pool, "submit", side_effect=RuntimeError))  # No helpers.
        plan.run(workers=1)
    shutil.rmtree("out")
    return kept


def looks_of_a_build(build, before, after, at):
    """Build the plan while `out` goes from one moment to another, just ahead of look number `at`."""
    looks, shown = itertools.count(), [before]

    def looking(call):
        def look(store, *arguments, **options):
            if "/out" in store.url.removeprefix(os.getcwd()) and next(looks) == at:
                os.rename("out", shown.pop())
                os.rename(after, "out")
                shown.append(after)
            return call(store, *arguments, **options)

        return look

    os.rename(before, "out")
    with (
        mock.patch.object(LocalStore, "names", looking(LocalStore.names)),
        mock.patch.object(LocalStore, "_open", looking(LocalStore._open)),
    ):
        build()
    os.rename("out", shown.pop())
    return next(looks)


@pytest.mark.long
@pytest.mark.parametrize("name", PLANS)
def test_a_run_that_stopped_at_any_moment_is_finished_by_the_next(name):
    found = moments(PLANS[name])
    assert len(found) > 5
    for moment in found:
        os.rename(moment, "out")
        plan = PLANS[name](durable=False)
        plan.run(workers=1)
        assert plan.verify().problems == []
        shutil.rmtree("out")


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in MANY_MOMENTS)) for name in PLANS]
)
def test_a_plan_is_built_while_its_twin_runs(name):
    *early, end = moments(PLANS[name])
    for before in early:
        count = looks_of_a_build(PLANS[name], before, end, None)
        assert count > 2
        for at in range(1, count):
            looks_of_a_build(PLANS[name], before, end, at)
