"""An in-place plan takes effect once, through upgrades and moves. Where that cannot be told, it is refused."""

import collections
import functools
import json
import os
import re
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import arrayflow as af
from arrayflow.identity import lasting, packages
from arrayflow.identity.walk import Walk
from tests.support import counting, python, read_by_all, stored


@pytest.fixture
def array():
    return stored(np.zeros(4), 1, "a.zarr")


def apply(fn, url="a.zarr", others=(), again=False, **keywords):
    return af.plan.map_blocks(fn, [url, *others], url, **keywords).run(again=again, workers=1).tasks_run


def values(url="a.zarr"):
    return read_by_all(url).tolist()


def refusal(*arguments, **keywords):
    """The `version=` that the refusal offers."""
    with pytest.raises(af.PlanError, match=r"cannot tell.*version=.*again=True") as refused:
        apply(*arguments, **keywords)
    return re.search("version='(.*?)'", str(refused.value))[1]


def check(box):
    """Fails on the last two elements while the file `broken` exists."""
    if box.start[0] > 1 and os.path.exists("broken"):
        raise OSError


def halfway(*arguments, **keywords):
    Path("broken").touch()
    with pytest.raises(af.TaskError):
        apply(*arguments, **keywords)
    Path("broken").unlink()


def increment(block, box, add=np.add):
    check(box)
    return add(block, 1)


def upgrade_numpy(monkeypatch):
    monkeypatch.setattr(np, "__version__", "99.0")


def upgrade_python(monkeypatch):
    """Every function gets other bytecode."""
    code = Walk._code
    monkeypatch.setattr(Walk, "_code", lambda walk, each: (code(walk, each), "new"))
    monkeypatch.setattr(lasting, "PYTHON", "cpython-399")


@pytest.mark.long
def test_the_same_script_after_an_upgrade_of_numpy(array):
    """Case 27."""
    script = (
        "import numpy as np, arrayflow as af; %s; af.plan.map_blocks(lambda b: np.add(b, 1), 'a.zarr', 'a.zarr').run()"
    )
    for step in ("0", "np.__version__ = '99.0'"):
        python("-c", script % step)
        assert values() == [1] * 4


@pytest.mark.parametrize("upgrade", [upgrade_numpy, upgrade_python])
@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize(
    "keywords",
    [{}, {"kwargs": {"add": lambda a, b: np.sum([a + b], 0)}}, {"version": 1}],
    ids=["plain", "kwargs", "version"],
)
def test_an_upgrade_neither_repeats_a_plan_nor_strands_it(array, monkeypatch, upgrade, is_finished, keywords):
    fn = lambda block, box, **more: np.asarray(increment(block, box, **more))  # noqa: E731
    (apply if is_finished else halfway)(fn, **keywords)
    upgrade(monkeypatch)
    plan = af.plan.map_blocks(fn, "a.zarr", "a.zarr", **keywords)
    left = 0 if is_finished else 2
    assert plan.status() == af.Status(4 - left, 0, left)
    assert (plan.run().tasks_run, values(), plan.verify().ok) == (left, [1] * 4, True)
    monkeypatch.undo()
    monkeypatch.chdir(Path(array.url).parent)
    assert (apply(fn, **keywords), apply(fn, again=True, **keywords), values()) == (0, 4, [2] * 4)


def test_an_upgrade_that_rewrites_an_installed_function(array, monkeypatch):
    folder = Path("site-packages").resolve()
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    for version, body in [("1", "b + 1"), ("2", "1 + b * 1")]:
        (folder / "lab_tools.py").write_text(f"__version__ = '{version}'\ndef bump(b): return {body}")
        monkeypatch.delitem(sys.modules, "lab_tools", raising=False)
        packages.file_checksum.cache_clear()
        apply(__import__("lab_tools").bump)
        assert values() == [1] * 4
    del sys.modules["lab_tools"]


@pytest.mark.parametrize("upgrade", [upgrade_numpy, upgrade_python, lambda _: None])
def test_another_function_is_applied(array, monkeypatch, upgrade):
    apply(lambda b: np.add(b, 1))
    upgrade(monkeypatch)
    apply(lambda b: np.multiply(b, 10))
    assert values() == [10] * 4


def test_other_values_make_another_plan_unless_an_upgrade_may_have_computed_them(array, monkeypatch):
    def add(step):
        return lambda block: block + step

    for step in (1, 2, np.array([3.0])):
        apply(add(step))
    upgrade_numpy(monkeypatch)
    version = refusal(add(np.nextafter([3.0], 4)))
    assert (apply(add(np.nextafter([3.0], 4)), version=version), values()) == (0, [6] * 4)


def test_code_with_no_source_is_refused_after_an_upgrade_of_python(array, monkeypatch):
    fn = eval("lambda block, box: increment(block, box)")
    halfway(fn)
    upgrade_python(monkeypatch)
    assert (apply(fn, version=refusal(fn)), values()) == (2, [1] * 4)
    assert apply(fn) == 0


@pytest.mark.parametrize("in_kwargs", [False, True])
@pytest.mark.parametrize("is_finished", [True, False])
def test_another_state_of_a_packages_object_is_refused(array, in_kwargs, is_finished):
    def plan(stamp):
        curve = np.poly1d([1.0, 1.0])
        curve.fitted_at = stamp
        if in_kwargs:
            return {"fn": lambda b, box, curve: check(box) or curve(b), "kwargs": {"curve": curve}}
        return {"fn": lambda b, box: check(box) or curve(b)}

    (apply if is_finished else halfway)(**plan(1))
    assert "cannot tell" in next(iter(af.plan.map_blocks(source=array, target=array, **plan(2)).status().reasons))
    apply(**plan(2), version=refusal(**plan(2)))
    assert values() == [1] * 4
    apply(**plan(3), again=True)
    assert values() == [2] * 4


@pytest.mark.filterwarnings("ignore:arrayflow cannot see")
def test_an_opaque_function_is_refused_the_second_time(array):
    steps = (1 for _ in range(99))

    def fn(block):
        return block + next(steps)

    apply(fn)
    version = refusal(fn)
    assert refusal(fn, version="mine") == version
    assert (apply(fn, version=version), values()) == (0, [1] * 4)
    assert (apply(fn, again=True), values()) == (4, [2] * 4)


def test_a_new_version_is_a_new_plan(array):
    assert [apply(lambda b: b + 1, version=version) for version in (1, 1, 2)] == [4, 0, 4]


def test_a_mended_function_that_has_finished_the_job_needs_its_version_no_more(array):
    halfway(increment)
    with pytest.raises(af.PlanError, match="only part") as refused:
        apply(mended := lambda block: block + 1)
    assert apply(mended, version=re.search("version='(.*?)'", str(refused.value))[1]) == 2
    assert (apply(mended), values()) == (0, [1] * 4)


@pytest.mark.parametrize("make", [lambda: collections.defaultdict(int), lambda: {"calls": 0}])
def test_a_cache_that_an_earlier_plan_has_filled_does_not_make_it_another_function(array, make):
    def program():
        seen = make()

        def fn(block):
            seen["calls"] += 1
            return block + 1

        return fn

    fn = program()
    af.plan.map_blocks(fn, counting(2), "other.zarr").run()
    apply(fn)
    refusal(program())
    assert values() == [1] * 4


VOLATILE = {
    "time": "T0 = time.time(); fn = lambda b: print(time.time() - T0) or b + 1",
    "clock": "T0 = time.perf_counter(); fn = lambda b: print(T0) or b + 1",
    "date": "NAME = f'run-{datetime.datetime.now()}.log'; fn = lambda b: print(NAME) or b + 1",
    "id": "RUN = uuid.uuid4().hex; fn = lambda b: print(RUN) or b + 1",
    "folder": "LOG = os.path.abspath('calls.log'); fn = lambda b: print(LOG) or b + 1",
    "unused option": "args = argparse.Namespace(step=1, workers=workers); fn = lambda b: b + args.step",
}


@pytest.mark.parametrize("kind", VOLATILE)
def test_a_value_that_differs_in_each_process_does_not_make_it_a_new_plan(array, monkeypatch, kind):
    def program(workers):
        os.mkdir(str(workers))
        monkeypatch.chdir(str(workers))
        exec("import argparse, datetime, os, time, uuid\n" + VOLATILE[kind], names := {"workers": workers})
        return names["fn"]

    apply(program(1), array.url)
    refusal(program(2), array.url)
    assert values(array.url) == [1] * 4


def test_a_list_that_is_in_the_order_of_a_set_is_refused(array):
    apply(functools.partial(lambda b, names: b + len(names), names=["a", "b"]))
    refusal(functools.partial(lambda b, names: b + len(names), names=["b", "a"]))


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("is_finished", [True, False])
def test_a_project_that_is_moved_with_its_other_inputs(move, is_captured, is_finished):
    def plan(folder):
        flat = af.open(f"{folder}/flat.zarr")
        if is_captured:
            return {"fn": lambda b, box: check(box) or b + flat[box].read(), "url": f"{folder}/a.zarr"}
        return {"fn": lambda b, flat, box: check(box) or b + flat, "url": f"{folder}/a.zarr", "others": [flat]}

    stored(np.zeros(4), 1, "old/a.zarr")
    stored(np.arange(4.0) + 1, 1, "old/flat.zarr")
    (apply if is_finished else halfway)(**plan("old"))
    move("old", "new")
    assert (apply(**plan("new")), values("new/a.zarr")) == (0 if is_finished else 2, [1, 2, 3, 4])


def test_frames_are_added_one_by_one_but_a_copy_of_the_last_is_refused(array):
    for number in (1, 2, 3):
        apply(np.add, others=[stored(np.full(4, number, float), 1, f"{number}.zarr")])
    shutil.copytree("3.zarr", "copy.zarr")
    refusal(np.add, others=["copy.zarr"])
    shutil.rmtree("3.zarr")
    assert (apply(np.add, others=["copy.zarr"]), values()) == (0, [6] * 4)


def test_an_array_that_has_grown_is_not_changed_twice_where_it_is_old(array):
    plan = af.plan.map_blocks(increment, "a.zarr", "a.zarr")
    plan.run()
    array.resize(6)
    with pytest.warns(UserWarning, match="has grown.*cannot follow"):
        assert plan.run().tasks_run == 0
    with pytest.raises(af.PlanError, match=r"applied to \[0:4\].*region=.*again=True"):
        apply(increment)
    assert (apply(increment, region=np.s_[4:]), values()) == (2, [1] * 6)


@pytest.mark.parametrize("damage", ["", "{", '{"version": 2}', None])
def test_without_its_description_an_upgraded_plan_is_refused(array, monkeypatch, damage):
    fn = lambda block: np.add(block, 1)  # noqa: E731
    apply(fn)
    (path,) = Path("a.zarr/_arrayflow/plans").iterdir()
    assert json.loads(path.read_text())["version"] == 1
    path.unlink() if damage is None else path.write_text(damage)
    upgrade_numpy(monkeypatch)
    assert (apply(fn, version=refusal(fn)), values()) == (0, [1] * 4)


def test_a_module_made_at_run_time_is_the_users_own(array, monkeypatch):
    config = types.ModuleType("made_config")
    monkeypatch.setitem(sys.modules, "made_config", config)
    for config.STEP in (1, 1, 2):
        apply(lambda b: b + config.STEP)
    assert values() == [3] * 4
