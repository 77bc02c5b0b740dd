"""What is fingerprinted is what runs, whatever the user's objects do meanwhile."""

import dataclasses
import functools
import importlib
import pickle
import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import xarray as xr
import zarr

import arrayflow as af
from arrayflow.identity import copying
from tests.support import assert_same, counting, fresh, read_by_all, stored

ONES = np.ones(4, "float32")


@pytest.fixture
def module(monkeypatch):
    """Writes a module of the user's in the working folder, and imports it or reloads it."""
    name = f"helper_{fresh('')}"
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(text):
        Path(f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        return importlib.reload(sys.modules[name]) if name in sys.modules else importlib.import_module(name)

    yield write
    sys.modules.pop(name, None)


def value_of(url):
    (value,) = set(read_by_all(url).tolist())
    return value


def on_workers(client, helper):
    """Have each worker import the module as it is now."""
    client.run(
        lambda folder, name: sys.path.insert(0, folder) or (__import__(name) and None), str(Path.cwd()), helper.__name__
    )
    return {"engine": "dask", "client": client}


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("def f(b): return b * %d", lambda helper: helper.f),
        ("def f(b): return b * %d", lambda helper: lambda b: helper.f(b)),
        ("GAIN = %d\ndef f(b): return b * GAIN", lambda helper: helper.f),
        ("class Model:\n def __call__(self, b): return b * %d", lambda helper: helper.Model()),
        ("class Model:\n GAIN = %d\n def __call__(self, b): return b * self.GAIN", lambda helper: helper.Model()),
    ],
    ids=["function", "attribute", "global", "class", "class attribute"],
)
@pytest.mark.parametrize("versioned", [False, True])
def test_a_worker_with_an_old_module_runs_the_new_code(dask_client, module, text, function, versioned):
    """Case 29."""
    source, engine = stored(ONES, 1), on_workers(dask_client, module(text % 2))
    for gain in (2, 100):
        # A version stands for the values that a function captures, so only its code is compared.
        version = gain if versioned and "GAIN" not in text else None
        plan = af.plan.map_blocks(function(module(text % gain)), source, "b.zarr", version=version)
        assert plan.run(**engine).tasks_run == 4
        assert value_of("b.zarr") == gain
        assert plan.run().tasks_run == 0


def test_a_setting_made_at_run_time_reaches_the_workers(dask_client, module):
    config = module("GAIN = 2")
    engine, config.GAIN = on_workers(dask_client, config), 100
    af.plan.map_blocks(lambda b: b * config.GAIN, ONES, "b.zarr").run(**engine)
    assert value_of("b.zarr") == 100


@pytest.mark.parametrize("way", ["lock", "import"])
def test_a_worker_that_cannot_get_the_new_code_says_that_its_own_is_old(dask_client, module, way):
    """Case 29."""
    text = "import threading\nLOCK = threading.Lock()\ndef f(b):\n with LOCK: return b * %d"
    engine = on_workers(dask_client, module(text % 2))
    helper = module(text % 100)
    exec(f"def importing(b):\n import {helper.__name__} as h\n return h.f(b)", names := {})
    plan = af.plan.map_blocks(helper.f if way == "lock" else names["importing"], stored(ONES, 1), "b.zarr")
    with pytest.raises(af.TaskError, match=r"worker's code is old: the code of helper_\w+\.f"):
        plan.run(**engine)
    assert plan.status().missing == 4


def test_a_model_that_each_worker_loads_into_its_module_is_no_difference(dask_client, module):
    helper = module("GAIN = None\ndef load():\n global GAIN\n GAIN = 5\ndef f(b): return b * GAIN")
    engine = on_workers(dask_client, helper)
    dask_client.run(lambda name: sys.modules[name].load(), helper.__name__)
    af.plan.map_blocks(helper.f, ONES, "b.zarr").run(**engine)
    assert value_of("b.zarr") == 5


@pytest.mark.parametrize("edit", ["GAINS = None", "GAINS.clear()"])
def test_a_setting_that_is_emptied_reaches_the_workers(dask_client, module, edit):
    helper = module("GAINS = [2]\ndef f(b):\n b[:] = GAINS[0] if GAINS else 7\n return b")
    engine = on_workers(dask_client, helper)
    exec(edit, vars(helper))
    af.plan.map_blocks(helper.f, ONES, "b.zarr").run(**engine)
    assert value_of("b.zarr") == 7


def test_a_worker_keeps_its_own_start_time_and_process_id(dask_client, module):
    text = "import os, threading, time\nT0, PID, LOCK = time.time(), os.getpid(), threading.Lock()\n"
    helper = module(text + "def f(b):\n with LOCK: return b * (PID == os.getpid() and T0 > 0)")
    af.plan.map_blocks(helper.f, ONES, "b.zarr").run(**on_workers(dask_client, helper))
    assert value_of("b.zarr") == 1


@dataclasses.dataclass
class Settings:
    gain: float


SHARED = {
    "dict": (lambda: {"gain": 0}, lambda cfg, k: cfg.update(gain=k), lambda cfg: cfg["gain"]),
    "nested array": (lambda: [{"k": np.zeros(1)}], lambda cfg, k: cfg[0]["k"].fill(k), lambda cfg: cfg[0]["k"][0]),
    "dataclass": (lambda: Settings(0), lambda cfg, k: setattr(cfg, "gain", k), lambda cfg: cfg.gain),
    "with a lock": (
        lambda: types.SimpleNamespace(gain=0, lock=threading.Lock()),
        lambda cfg, k: setattr(cfg, "gain", k),
        lambda cfg: cfg.gain,
    ),
    "of a package": (lambda: np.poly1d([9.0]), lambda cfg, k: cfg.coeffs.fill(k), lambda cfg: cfg(0)),
}


@pytest.mark.parametrize("kind", SHARED)
@pytest.mark.parametrize("version", [None, 1])
def test_each_plan_keeps_its_kwargs_as_they_were(kind, version):
    """Case 30."""
    make, change, read = SHARED[kind]
    cfg, plans = make(), []
    for gain in (1, 2, 3):
        change(cfg, gain)
        plans.append(
            af.plan.map_blocks(lambda b, cfg: b * read(cfg), ONES, f"{gain}.zarr", kwargs={"cfg": cfg}, version=version)
        )
    af.plan.together(*plans).run()
    assert [value_of(f"{gain}.zarr") for gain in (1, 2, 3)] == [1, 2, 3]
    assert [plan.run().tasks_run for plan in plans] == [0, 0, 0]


def test_kwargs_too_large_to_copy_warn_when_they_change(monkeypatch):
    monkeypatch.setattr(copying, "MOST_COPIED_BYTES", 0)
    cfg = {"k": np.ones(1)}
    plan = af.plan.map_blocks(lambda b, cfg: b * cfg["k"][0], ONES, "b.zarr", kwargs={"cfg": cfg})
    plan.run()
    cfg["k"][0] = 2
    with pytest.warns(UserWarning, match=r"kwargs\['cfg'\] has changed"):
        plan.run()
    assert value_of("b.zarr") == 2


def test_a_function_still_fills_the_users_own_lists():
    log, seen = ["start"], []
    plan = af.plan.map_blocks(
        lambda b, log: log.append(1) or seen.append(1) or b, stored(ONES, 2), "b.zarr", kwargs={"log": log}
    )
    assert (plan.run().tasks_run, plan.run().tasks_run, log, seen) == (2, 0, ["start", 1, 1], [1, 1])


def test_a_buffer_or_a_dict_that_the_function_writes_to_is_its_own_side_effect():
    buffer, counts = np.zeros(1, "f4"), {"calls": 0}

    def count():
        nonlocal counts
        counts |= {"calls": counts["calls"] + 1}

    plan = af.plan.map_blocks(lambda b: np.multiply(b, 2, out=buffer), stored(ONES, 1), "b.zarr")
    assert (plan.run(workers=1).tasks_run, plan.run().tasks_run) == (4, 0)
    af.plan.map_blocks(lambda b: count() or b, stored(ONES, 1), "c.zarr").run(workers=1)
    assert counts == {"calls": 4}


@pytest.mark.parametrize("in_kwargs", [False, True])
def test_a_module_that_is_passed_as_a_value_counts_whole(module, in_kwargs):
    """Case 31."""
    config = module("GAIN = 2")

    def apply(block, config):
        return block * config.GAIN

    given = {"fn": apply, "kwargs": {"config": config}} if in_kwargs else {"fn": lambda b: apply(b, config)}
    plan = af.plan.map_blocks(source=ONES, target="b.zarr", **given)
    plan.run()
    config.GAIN = 100
    assert not plan.verify().ok
    plan.run()
    assert value_of("b.zarr") == 100


def test_a_partial_that_passes_for_its_function():
    """Case 32."""

    def scale(block, k):
        return block * k

    for k in (2, 100):
        af.plan.map_blocks(functools.update_wrapper(functools.partial(scale, k=k), scale), ONES, "b.zarr").run()
        assert value_of("b.zarr") == k


def test_a_pattern_counts_by_its_text():
    """Case 33."""
    for text, runs in [("ab", 1), ("ab", 0), ("abc", 1)]:
        pattern = re.compile(text)
        plan = af.plan.map_blocks(lambda b: b * pattern.match("abc").end(), ONES, "b.zarr", block=4)  # noqa: B023
        assert (plan.run().tasks_run, value_of("b.zarr")) == (runs, len(text))


def test_an_opaque_object_runs_again_and_warns_once_unless_there_is_a_version():
    """Case 33."""
    import cv2

    image = (counting(32, 32) ** 2 % 90).astype("uint8")
    clahe = cv2.createCLAHE(clipLimit=1, tileGridSize=(1, 1))
    plan = af.plan.map_blocks(lambda b: clahe.apply(b), image, "b.zarr", block=32)
    with pytest.warns(UserWarning, match=r"cv2\.CLAHE in `clahe`.*version="):
        plan.run()
    before = read_by_all("b.zarr")
    clahe.setClipLimit(40)
    assert plan.status().reasons == {"arrayflow cannot see into the cv2.CLAHE in `clahe`; pass version=": 1}
    assert plan.run(check="receipts").tasks_run == 1
    assert_same(read_by_all("b.zarr"), clahe.apply(image))
    assert (before != clahe.apply(image)).any()
    versioned = af.plan.map_blocks(lambda b: clahe.apply(b), image, "b.zarr", block=32, version=1)
    assert (versioned.run().tasks_run, versioned.run().tasks_run) == (1, 0)


def test_a_handle_of_a_file_that_depends_on_names_is_not_opaque():
    flat = zarr.open_array(stored(ONES * 2, url="flat.zarr").url)
    plan = af.plan.map_blocks(lambda b: b * flat[0], ONES, "b.zarr", block=4, depends_on="flat.zarr")
    assert (plan.run().tasks_run, plan.run().tasks_run) == (1, 0)
    flat[...] = 3
    assert (plan.run().tasks_run, value_of("b.zarr")) == (1, 3)


def test_objects_that_are_nested_too_deeply_run_again():
    chain = functools.reduce(lambda inner, _: [inner], range(5000), [])
    plan = af.plan.map_blocks(lambda b: b * len(chain), ONES, "b.zarr", block=4)
    with pytest.warns(UserWarning, match="nested too deeply"):
        assert (plan.run().tasks_run, plan.run().tasks_run) == (1, 1)


EDITS = {
    "global": ("GAIN = 2\ndef f(b): return b * GAIN", "GAIN = 100"),
    "helper": ("def g(): return 2\ndef f(b): return b * g()", "def g(): return 100"),
    "dict": ("CFG = {'k': 2}\ndef f(b): return b * CFG['k']", "CFG['k'] = 100"),
    "dict beside a store": ("CFG = {'k': 2}\ndef f(b):\n b[:] = CFG['k']\n return b", "CFG['k'] = 100"),
    "attribute": ("class Cfg: pass\nCFG = Cfg(); CFG.k = 2\ndef f(b): return b * CFG.k", "CFG.k = 100"),
    "closure": ("f = (lambda k: lambda b: b * k)(2)", "f.__closure__[0].cell_contents = 100"),
}
DEFERRED_EDITS = {
    "array": ("import numpy\nK = numpy.full(1, 2, 'f4')\ndef f(b): return b * K[0]", "K[0] = 100"),
    "dict that it might change": ("CFG = {'k': 2}\ndef f(b):\n b[:] = CFG.get('k')\n return b", "CFG['k'] = 100"),
    "of a package": ("import numpy\nP = numpy.poly1d([2.0])\ndef f(b): return b * float(P(0))", "P.coeffs[0] = 100"),
}


@pytest.mark.parametrize("kind", EDITS | DEFERRED_EDITS)
@pytest.mark.parametrize("way", ["threads", "cluster", "beam"])
def test_a_deferred_run_uses_the_function_as_it_was_when_the_run_was_made(module, request, kind, way):
    """Case 34."""
    text, edit = (EDITS | DEFERRED_EDITS)[kind]
    helper = module(text)
    plan = af.plan.map_blocks(helper.f, stored(ONES, 2), "b.zarr")
    run = plan.to_beam() if way == "beam" else plan.to_dask()
    exec(edit, vars(helper))
    if way == "beam":
        import apache_beam as beam

        with beam.Pipeline("FnApiRunner") as pipeline:
            _ = pipeline | run
    else:
        run.compute(scheduler=request.getfixturevalue("dask_client") if way == "cluster" else "threads")
    assert (value_of("b.zarr"), plan.status().stale) == (2, 2)
    assert (plan.run().tasks_run, value_of("b.zarr")) == (2, 100)


def test_two_deferred_runs_of_one_plan_each_keep_their_own(module):
    helper = module(EDITS["global"][0])
    plan = af.plan.map_blocks(helper.f, ONES, "b.zarr")
    first, helper.GAIN = plan.to_dask(), 100
    second = plan.to_dask()
    for run, gain in [(first, 2), (second, 100)]:
        run.compute(scheduler="threads")
        assert value_of("b.zarr") == gain


def test_a_change_that_no_copy_can_undo_is_an_error(module):
    helper = module("GAIN = 2\nclass Model:\n def __call__(self, b): return b * GAIN")
    run, helper.GAIN = af.plan.map_blocks(helper.Model(), ONES, "b.zarr").to_dask(), 100
    with pytest.raises(af.PlanError, match="GAIN changed after the run was made"):
        run.compute(scheduler="threads")
    assert not Path("b.zarr").exists()


def edited_in_mid_run(plan_of, function, edit):
    """Run the plan, and make the edit while its second call waits."""
    calls, arrived, go = threading.Semaphore(1), threading.Event(), threading.Event()

    def waiting(block):
        if not calls.acquire(blocking=False):
            arrived.set()
            assert go.wait(60)
        return function(block)

    plan = plan_of(waiting)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(plan.run, workers=1)
        assert arrived.wait(60)
        edit()
        go.set()
        run.result()
    return plan


@pytest.mark.parametrize("kind", EDITS)
@pytest.mark.parametrize("target", ["b.zarr", "a.zarr"])
def test_an_edit_during_a_run_does_not_reach_it(module, kind, target):
    helper, source = module(EDITS[kind][0]), stored(ONES, 1, "a.zarr")
    plan = edited_in_mid_run(
        lambda fn: af.plan.map_blocks(fn, source, target), helper.f, lambda: exec(EDITS[kind][1], vars(helper))
    )
    assert value_of(target) == 2
    assert plan.status().stale == 4


def test_an_array_that_is_edited_during_a_run_is_reported():
    gain = np.full(1, 2, "f4")
    with pytest.warns(UserWarning, match="changed during the run"):
        plan = edited_in_mid_run(
            lambda fn: af.plan.map_blocks(fn, stored(ONES, 1), "b.zarr"), lambda b: b * gain[0], lambda: gain.fill(100)
        )
    assert (plan.run().tasks_run, value_of("b.zarr")) == (4, 100)


def test_a_virtual_array_follows_its_function_too(module):
    helper = module("GAIN = 2\ndef f(box): return GAIN")
    plan = af.plan.copy(af.virtual(helper.f, 4, "f4", 2), "b.zarr")
    helper.GAIN = 3
    run, helper.GAIN = plan.to_dask(), 100
    run.compute(scheduler="threads")
    assert value_of("b.zarr") == 3
    assert (plan.run().tasks_run, plan.run().tasks_run, value_of("b.zarr")) == (2, 0, 100)


@pytest.mark.parametrize("cache", ["functools.cache", pytest.param("numba.njit", marks=pytest.mark.long)])
def test_a_cache_does_not_keep_an_old_global(module, cache):
    helper = module(f"import functools, numba\nGAIN = 2\n@{cache}\ndef g(): return GAIN\ndef f(b): return b * g()")
    for helper.GAIN in (2, 100):
        af.plan.map_blocks(helper.f, ONES, "b.zarr").run()
        assert value_of("b.zarr") == helper.GAIN


def test_a_plan_that_was_pickled_runs_and_stays_done():
    plan = af.plan.map_blocks(
        lambda b, k: b * k + scipy.stats.norm.ppf(0.5), stored(ONES, 2), "b.zarr", kwargs={"k": 3}
    )
    assert pickle.loads(pickle.dumps(plan)).run().tasks_run == 2
    assert (plan.run().tasks_run, value_of("b.zarr")) == (0, 3)


def test_a_captured_array_is_an_input_of_the_tasks_that_read_it(engine):
    """Case 35."""
    flat = stored(ONES * 2, 1)
    plan = af.plan.map_blocks(lambda b, box: b * flat[box].read(), stored(ONES, 1), "b.zarr")
    assert (plan.run(**engine).tasks_run, plan.run(**engine).tasks_run) == (4, 0)
    flat[2] = 100
    assert plan.status().reasons == {f"the input {flat.url} changed": 1}
    assert not plan.verify().ok
    assert plan.run(**engine).tasks_run == 1
    assert read_by_all("b.zarr").tolist() == [2, 2, 100, 2]


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def reading(way, flat):
    """The keywords of `map_blocks` for a function that gets at the flat field in that way."""
    if way == "xarray":
        dataset = xr.open_dataset(flat.url, engine="arrayflow")
        return {"fn": lambda b: b * next(iter(dataset.data_vars.values())).values[0]}
    cached = functools.cache(lambda: flat.read())
    return {
        "setup": {"fn": lambda b, state: b * state[0], "setup": lambda: flat.read()},
        "thread": {"fn": lambda b: b * in_a_thread(flat.read)[0]},
        "cache": {"fn": lambda b: b * cached()[0]},
        "kwargs": {"fn": lambda b, flat: b * flat[0].read(), "kwargs": {"flat": flat}},
        "version": {"fn": lambda b: b * flat[0].read(), "version": 1},
        "returned": {"fn": lambda b: flat[: len(b)]},
        "concatenated": {"fn": lambda b, both: b * both[5].read(), "kwargs": {"both": af.concatenate([ONES, flat])}},
    }[way]


@pytest.mark.parametrize("way", ["setup", "thread", "cache", "kwargs", "version", "returned", "concatenated", "xarray"])
@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_an_edit_of_a_captured_array_reaches_every_task(way, is_rebuilt):
    """Case 35, with the same objects in one process."""
    flat, source = stored(ONES * 2, dims="x"), stored(ONES, 1)
    build = functools.partial(af.plan.map_blocks, source=source, target="b.zarr", **reading(way, flat))
    plan = build if is_rebuilt else functools.cache(build)
    assert (plan().run().tasks_run, plan().run().tasks_run) == (4, 0)
    flat[...] = 100
    assert (plan().run().tasks_run, value_of("b.zarr")) == (4, 100)
    assert plan().run().tasks_run == 0


@pytest.mark.parametrize("builder", ["blend", "segment_with", "xarray", "table"])
def test_other_builders_track_captured_arrays(builder):
    flat, source = stored(np.array([1])), stored(np.ones(12, "int32"), 4, dims="x")

    def scale(block):
        return block * int(flat[0].read())

    if builder == "table":
        table = af.samples.create("rows", {"v": "generic"})
        table.extend([{"v": np.ones(1)}])
        table.commit("one row")
    plan, result = {
        "blend": lambda: (af.plan.blend(scale, source, "b.zarr", patch=4, overlap=2), lambda out: out.read().min()),
        "segment_with": lambda: (
            af.plan.segment_with(lambda b: scale(b) // 2, source, "b.zarr", halo=2),
            lambda out: out.read().min() + 1,
        ),
        "xarray": lambda: (source.to_xarray("v").arrayflow.map_blocks(scale, "b.zarr"), lambda out: out.v.values.min()),
        "table": lambda: (table.map(lambda row: {"v": scale(row["v"])}, "b"), lambda out: out["v"][0][0]),
    }[builder]()
    plan.run()
    assert (plan.run().tasks_run, result(plan.output)) == (0, 1)
    flat[0] = 2
    plan.run()
    assert result(plan.output) == 2


def test_what_a_function_keeps_in_a_dict_counts_for_all_its_calls():
    flat, kept = stored(ONES, 1), {}

    def scale(block, box):
        if not kept:
            kept["first"] = flat[0].read()
        return block * flat[box].read() + kept["first"]

    plan = af.plan.map_blocks(scale, stored(ONES, 1), "b.zarr")
    plan.run(workers=1)
    flat[0] = 2
    kept.clear()
    plan.run(workers=1)
    assert read_by_all("b.zarr").tolist() == [4, 3, 3, 3]


def test_the_plan_that_makes_a_captured_array_runs_first():
    flat = af.plan.map_blocks(lambda b: b * 3, ONES, "flat.zarr").output
    af.plan.map_blocks(lambda b: b * flat[0].read(), ONES, "b.zarr").run()
    assert value_of("b.zarr") == 3


def test_a_longer_view_of_a_captured_array_is_a_change():
    flat = stored(ONES)
    for stop in (2, 3):
        af.plan.map_blocks(lambda b, part: b * part.read().sum(), ONES, "b.zarr", kwargs={"part": flat[:stop]}).run()
        assert value_of("b.zarr") == stop


def test_a_function_that_reads_its_own_target_is_not_run_again_for_that():
    total = stored(ONES, 2)
    plan = af.plan.map_blocks(lambda b, box: b + total[box].read(), stored(ONES, 2), total)
    assert (plan.run().tasks_run, plan.run().tasks_run, value_of(total.url)) == (2, 0, 2)
