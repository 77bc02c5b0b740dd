import functools
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage as ndi
from hypothesis import given
from hypothesis import strategies as st

import arrayflow as af
from tests.support import (
    assert_same,
    boxes,
    counting,
    fresh,
    noise,
    read_by_all,
    repairs,
    shapes,
    sizes,
    storage,
    stored,
)

PADS = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}


@given(st.data(), shapes(), st.sampled_from(["int32", "float64"]), st.sampled_from([*PADS, "grid-wrap"]))
def test_a_halo_map_equals_the_filter_on_the_whole_array(data, shape, dtype, boundary):
    ndim, values = len(shape), noise(shape, "int8").astype(dtype)
    halo, crop = data.draw(sizes(ndim, 0, 3)), data.draw(st.just(...) | boxes(shape))
    weights = counting(*(2 * h + 1 for h in halo))
    region = data.draw(st.just(...) | boxes(values[crop].shape))
    plan = af.plan.map_blocks(
        functools.partial(ndi.correlate, weights=weights),
        stored(values, **data.draw(storage(ndim)))[crop],
        fresh(),
        halo=halo,
        boundary=boundary,
        cval=7,
        region=region,
        block=data.draw(st.none() | sizes(ndim, 1, 9)),
        durable=False,
        **data.draw(storage(ndim)),
    )
    plan.run()
    expected = np.zeros_like(values[crop])
    expected[region] = ndi.correlate(values[crop], weights, mode=boundary, cval=7)[region]
    assert_same(read_by_all(plan.output.url), expected)


@given(sizes(2, 1, 5), sizes(2, 0, 12), st.tuples(*[st.sampled_from(list(PADS))] * 2))
def test_blocks_are_padded_like_numpy_pads(shape, halo, modes):
    padded = values = counting(*shape)
    for axis in range(2):
        padded = np.pad(padded, [(halo[axis],) * 2 if a == axis else (0, 0) for a in range(2)], PADS[modes[axis]])

    def check(block, box):
        assert_same(block, padded[box.within(af.Box.of(shape).grow(halo))])
        return block

    plan = af.plan.map_blocks(check, stored(values, 2), fresh(), halo=halo, boundary=modes, block=2, durable=False)
    assert plan.run().tasks_run == plan.task_count


def test_a_halo_wider_than_the_array():
    """Case 15."""
    af.plan.map_blocks(lambda x: np.convolve(x, np.ones(7, int), "same"), stored([1, 2], 1), "b.zarr", halo=3).run()
    assert read_by_all("b.zarr").tolist() == [11, 10]


def test_several_sources_keywords_and_no_trim():
    a, b = counting(9, 10), noise((9, 10), "int8")

    def core(x, y, scale):
        return (x[:, 2:] - x[:, :-2]) * scale + y[:, 1:-1]

    sources = [stored(a, 4, dims="yx"), stored(b, 3, origin=5)]
    options = {"halo": {"x": 1}, "boundary": {"x": "wrap"}, "trim": False, "kwargs": {"scale": 0.5}, "dtype": "float32"}
    af.plan.map_blocks(core, sources, "c.zarr", **options).run()
    assert_same(read_by_all("c.zarr"), ((np.roll(a, -1, 1) - np.roll(a, 1, 1)) * 0.5 + b).astype("float32"))


@pytest.mark.parametrize(
    ("fn", "options", "whole", "dims"),
    [
        (lambda x: np.stack([x, -x]), {"new_axes": {"c": 2}, "halo": 1}, lambda x: np.stack([x, -x]), "ctyx"),
        (
            lambda x: np.stack([x, -x]),
            {"new_axes": {"c": 2}, "per": "t", "chunks": {"c": 1}},
            lambda x: np.stack([x, -x], 1),
            "tcyx",
        ),
        (
            lambda x: np.stack([x, -x], -1),
            {"new_axes": {"c": 2}, "dims": "tyxc"},
            lambda x: np.stack([x, -x], -1),
            "tyxc",
        ),
        (lambda x: x.max(1), {"drop_axes": "y", "halo": 2}, lambda x: x.max(1), "tx"),
        (lambda x: x.max(), {"drop_axes": (0, 1, 2)}, lambda x: np.asarray(x.max()), ""),
        (
            lambda x: ndi.maximum_filter(x, (3, 5)),
            {"per": ("t",), "halo": (1, 2)},
            lambda x: ndi.maximum_filter(x, (1, 3, 5)),
            "tyx",
        ),
    ],
)
def test_axes_that_come_and_go(fn, options, whole, dims):
    values = noise((3, 7, 9), "int16") // 2
    plan = af.plan.map_blocks(fn, stored(values, (2, 3, 4), dims="tyx", origin=(1, 2, 3)), "b.zarr", **options)
    plan.run()
    assert_same(read_by_all("b.zarr"), whole(values))
    assert "".join(plan.output.dims or "") == dims


def test_setup_runs_once_and_again_when_a_file_it_depends_on_changes():
    def load():
        with open("loads.log", "a") as log:
            log.write("x")
        return int(Path("model.txt").read_text())

    Path("model.txt").write_text("2")
    plan = af.plan.map_blocks(
        lambda x, state: x * state, stored(counting(8), 1), "b.zarr", setup=load, depends_on=["model.txt"]
    )
    assert (plan.run(workers=4).tasks_run, plan.run().tasks_run, Path("loads.log").read_text()) == (8, 0, "x")
    Path("model.txt").write_text("30")
    assert plan.status().stale == 8
    plan.run()
    assert_same(read_by_all("b.zarr"), counting(8) * 30)


def test_an_exception_names_the_box_and_keeps_its_cause_and_the_finished_work():
    def fussy(block):
        if 5 in block:
            raise ZeroDivisionError("five")
        return block

    with pytest.raises(af.TaskError, match=r"(?s)1 task failed.*\[4:6\]: ZeroDivisionError: five") as failure:
        af.plan.map_blocks(fussy, stored(counting(8), 2), "b.zarr").run()
    assert isinstance(failure.value.__cause__, ZeroDivisionError)
    assert read_by_all("b.zarr").tolist() == [1, 2, 3, 4, 0, 0, 7, 8]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x[1:], r"returned shape \(3,\).*shape \(4,\) was expected"),
        (lambda x: None, "None"),
        (lambda x: sys.exit(), "sys.exit"),
        (lambda x: x / 7, "would change"),
    ],
)
def test_a_wrong_result_changes_nothing(fn, message):
    target = stored(np.full(4, 9, "int32"), 2)
    with pytest.raises(af.TaskError, match=message):
        af.plan.map_blocks(fn, stored(counting(4), 2), target, halo=1, block=2).run(retries=3)
    assert target.read().tolist() == [9] * 4


def test_sources_line_up_by_axis_name():
    sources = [stored(counting(4, 4), dims="yx"), stored(counting(4, 4).T, dims="xy")]
    af.plan.map_blocks(np.subtract, sources, "b.zarr").run()
    assert not read_by_all("b.zarr").any()


def test_a_function_that_is_mended_part_way_in_place_is_not_applied_twice():
    array = stored(counting(4), 2)
    with pytest.raises(af.TaskError):  # This one changes nothing, so it stands in nobody's way.
        af.plan.map_blocks(lambda x: x.typo, array, array).run()
    with pytest.raises(af.TaskError):
        af.plan.map_blocks(lambda x: x + 100 if 1 in x else x.typo, array, array).run()
    with pytest.raises(af.PlanError, match="only part") as refusal:
        af.plan.map_blocks(lambda x: x + 100, array, array).run()
    version = re.search("version='(.*?)'", str(refusal.value))[1]
    af.plan.map_blocks(lambda x: x + 100, array, array, version=version).run()
    assert array.read().tolist() == [101, 102, 103, 104]


def test_retries():
    first = threading.Lock()

    def flaky(block):
        if first.acquire(blocking=False):
            raise OSError("once")
        return block

    assert af.plan.map_blocks(flaky, stored(counting(4), 2), "b.zarr").run(retries=1).retries == 1
    assert_same(read_by_all("b.zarr"), counting(4))


def test_nor_is_one_that_was_killed_before_its_first_marker(monkeypatch):
    array = stored(counting(4), 2)
    monkeypatch.setattr("arrayflow.array.commit._mark", lambda *_: 1 / 0)
    with pytest.raises(af.TaskError):
        af.plan.map_blocks(lambda x: x + 1, array, array, block=4).run()
    with pytest.raises(af.PlanError, match="only part"):
        af.plan.map_blocks(lambda x: 1 + x, array, array).run()
    assert array.read().tolist() == [2, 3, 3, 4]


@pytest.mark.parametrize("in_place", [True, False])
def test_a_plan_that_wrote_nothing_does_not_undo_a_finished_one(in_place):
    array = stored(counting(4), 2)
    for _ in range(2):
        af.plan.map_blocks(lambda x: x + 1, array, array).run()
        with pytest.raises(af.TaskError):
            af.plan.map_blocks(lambda x: x.typo, array if in_place else counting(4), array).run()
    assert_same(array.read(), counting(4) + 1)


@repairs
def test_a_script_that_copies_and_then_works_in_place_can_be_run_again_after_a_failure():
    def script():
        af.plan.copy(source, "b.zarr").run()
        af.plan.map_blocks(lambda x: x + 10 if 1 in x or Path("mended").exists() else x.typo, "b.zarr", "b.zarr").run()

    source = stored(counting(4), 2)
    with pytest.raises(af.TaskError):
        script()
    Path("mended").touch()
    for _ in range(2):
        script()
        assert_same(read_by_all("b.zarr"), counting(4) + 10)


def test_in_place_takes_effect_once_through_a_failure():
    def increment(block):
        if Path("broken").exists() and 3 in block:
            raise OSError
        return block + 1

    def plan(**options):
        return af.plan.map_blocks(increment, "a.zarr", "a.zarr", **options)

    stored(counting(8), 2, "a.zarr")
    Path("broken").touch()
    with pytest.raises(af.TaskError):
        plan(block=4).run()
    Path("broken").unlink()
    plan(block=6).run()
    assert_same(read_by_all("a.zarr"), counting(8) + 1)
    assert (plan().run().tasks_run, plan().status().missing) == (0, 0)
    plan().run(again=True)
    assert_same(read_by_all("a.zarr"), counting(8) + 2)

    af.plan.map_blocks(np.negative, "a.zarr", "a.zarr", region=np.s_[3:]).run()
    plan().run()
    assert read_by_all("a.zarr").tolist() == [4, 5, 6, -5, -6, -7, -8, -9]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"halo": -1}, "at least 0"),
        ({"halo": (1, 1, 1)}, "has 3 values"),
        ({"halo": 1, "target": "a.zarr"}, "other tasks overwrite"),
        ({"halo": 10**6}, "budget"),
        ({"boundary": "reflct"}, "did you mean 'reflect'"),
        ({"halo": {"y": 1}, "per": "y"}, "only one of"),
        ({"new_axes": {"x": 2}}, "new_axes"),
        ({"kwargs": {"sigma": 1}}, "cannot be called"),
        ({"setup": lambda: 1}, "state"),
        ({"depends_on": "absent.pt"}, "does not exist"),
        ({"resources": {"GPU": "yes"}}, "number"),
        ({"fn": "text"}, "functions"),
        ({"source": ["a.zarr", np.zeros((2, 2))]}, "one shape"),
    ],
)
def test_refusals(options, message):
    stored(counting(4, 6), 2, "a.zarr", dims="yx")
    with pytest.raises(af.PlanError, match=message):
        af.plan.map_blocks(**{"fn": lambda x, y=0: x, "source": "a.zarr", "target": "b.zarr", **options})
    assert not Path("b.zarr").exists()
