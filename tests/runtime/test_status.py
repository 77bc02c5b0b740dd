"""`status` counts each step and says why tasks are stale, and a plan that is used again follows its source."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage as ndi
import tifffile
import zarr

import arrayflow as af
from tests.support import assert_same, counting, noise, python, read_by_all, stored


def scaled(gain=2, **keywords):
    def scale(block, offset=0):
        return np.add(block * gain, offset)

    return af.plan.map_blocks(scale, "a.zarr", "b.zarr", **keywords)


@pytest.fixture
def source():
    return stored(counting(4), 2, "a.zarr")


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ({}, {"gain": 3}, "the value of gain changed"),
        ({}, {"halo": 1}, "the parameter halo changed from (0,) to (1,)"),
        ({"kwargs": {"offset": 1}}, {"kwargs": {"offset": 2}}, "kwargs['offset'] changed"),
        ({"version": 1}, {"version": "b"}, "version= changed from '1' to 'b'"),
    ],
)
def test_a_changed_argument_is_named(source, before, after, reason):
    scaled(**before).run()
    assert scaled(**after).status().reasons == {reason: 2}


def test_a_changed_package_function_or_operation_is_named(source, monkeypatch):
    scaled().run()
    monkeypatch.setattr(np, "__version__", (old := np.__version__) and "99.0")
    assert scaled().status().reasons == {f"package numpy changed from {old} to 99.0": 2}
    assert (
        "the operation changed from map_blocks to median" in af.plan.median(source, "b.zarr", size=1).status().reasons
    )
    for text in ("def f(b): return b + 1", "def f(b): return b + 2"):
        exec(text, names := {"__name__": "__main__"})
        reasons = (plan := af.plan.map_blocks(names["f"], source, "b.zarr")).status().reasons
        plan.run()
    assert reasons == {"the code of f changed": 2}


def test_a_ufunc_follows_the_version_of_its_package(source, monkeypatch):
    af.plan.map_blocks(np.negative, source, "b.zarr").run()
    monkeypatch.setattr(np, "__version__", "99.0")
    assert af.plan.map_blocks(np.negative, source, "b.zarr").run().tasks_run == 2


def test_a_parameter_of_a_builder_is_named(source):
    af.plan.segment(source, "b.zarr", threshold=2).run()
    assert list(af.plan.segment(source, "b.zarr", threshold=3).status().reasons) == [
        "the parameter threshold changed from 2 to 3"
    ]


def test_changed_inputs_and_outputs_are_named(source):
    Path("model.txt").write_text("1")
    plan = scaled(depends_on="model.txt")
    plan.run()
    source[0] = 9
    os.unlink("b.zarr/c/1")
    Path("model.txt").write_text("22")
    assert plan.status().reasons == {
        f"{os.getcwd()}/model.txt, which depends_on names, changed": 2,
        f"the input {source.url} changed": 1,
        f"the output {plan.output.url} was changed or removed, and a run will overwrite any edit there": 1,
    }


def test_a_source_at_another_path_is_named(source):
    af.plan.copy(source, "b.zarr").run()
    shutil.move("a.zarr", "moved.zarr")
    (reason,) = af.plan.copy("moved.zarr", "b.zarr").status().reasons
    assert "another path than" in reason
    assert "moved.zarr" in reason


def test_no_captured_value_is_stored_and_paths_only_in_the_records_of_runs(source):
    secret = "hunter2"
    af.plan.map_blocks(lambda b, key: b * len(secret + key), source, "b.zarr", kwargs={"key": "sesame"}).run()
    texts = {path: path.read_text() for path in Path("b.zarr/_arrayflow").rglob("*.json")}
    assert "the value of secret" in "".join(texts.values())
    assert not any(word in "".join(texts.values()) for word in (secret, "sesame"))
    assert {path.parent.name for path, text in texts.items() if os.getcwd() in text} == {"runs"}


def test_each_step_is_counted(source, engine):
    first = scaled()
    first.run()
    source[0] = 9
    status = af.plan.copy(first, "c.zarr").status(**engine)
    assert dataclasses.astuple(status) == (1, 1, 2)
    b, c = first.output.url, os.path.abspath("c.zarr")
    assert status.steps == {b: af.Status(1, 1, 0), c: af.Status(0, 0, 2)}
    assert str(status).splitlines() == [
        "1 done, 1 stale, 2 missing",
        f"{b}: 1 done, 1 stale, 0 missing",
        f"  1 stale: the input {source.url} changed",
        f"{c}: 0 done, 0 stale, 2 missing",
    ]


@pytest.mark.long
def test_the_command_gives_steps_and_reasons(source):
    job = "steps:\n  raw: {op: copy, source: a.zarr, target: b.zarr}\n"
    job += "  smooth: {op: gaussian, source: 'step:raw', target: c.zarr, sigma: %s}\n"
    Path("job.yaml").write_text(job % 1)
    af.plan.load("job.yaml").run()
    Path("job.yaml").write_text(job % 1.1)
    assert python("-m", "arrayflow", "status", "job.yaml").stdout.splitlines() == [
        "2 done, 2 stale, 0 missing",
        "raw: 2 done, 0 stale, 0 missing",
        "smooth: 0 done, 2 stale, 0 missing",
        "  2 stale: the parameter sigma changed",
    ]
    found = json.loads(python("-m", "arrayflow", "status", "job.yaml", "--json").stdout)
    assert found["steps"]["smooth"] == {
        "done": 0,
        "stale": 2,
        "missing": 0,
        "reasons": {"the parameter sigma changed": 2},
    }


def test_descriptions_go_with_their_claims(source, monkeypatch):
    monkeypatch.setattr("arrayflow.runtime.claims.KEPT", 2)
    for gain in range(6):
        scaled(gain).run()
    assert len(os.listdir("b.zarr/_arrayflow/plans")) == 3


VALUES = noise((12, 8))


@pytest.mark.parametrize(
    "build",
    [
        lambda url: af.plan.map_blocks(ndi.median_filter, "a.zarr", url, halo=1, kwargs={"size": 3}),
        lambda url: af.plan.pyramid(af.plan.gaussian("a.zarr", f"mid-{url}", sigma=1), url),
        lambda url: af.plan.segment("a.zarr", url, threshold=128),
        lambda url: af.plan.reduce("a.zarr", url, dim=0, method="sum"),
    ],
    ids=["map_blocks", "chain", "segment", "reduce"],
)
def test_a_plan_that_is_used_again_follows_a_source_that_has_grown(build, monkeypatch):
    stored(VALUES[:6], 4, "a.zarr")
    plan = build("reused.zarr")
    both = af.plan.together(plan, af.plan.copy("a.zarr", "copy.zarr"))
    both.run()
    zarr.open_array("a.zarr").append(VALUES[6:])
    (fresh := build("fresh.zarr")).run()
    monkeypatch.chdir("..")
    assert both.status().missing
    both.run()
    assert plan.run().tasks_run == 0
    assert_same(plan.output.read(), fresh.output.read())


def test_it_follows_a_folder_of_slices_a_file_and_a_handle_that_is_resized():
    def grow(count):
        np.save("a.npy", VALUES[:count])
        handle.resize((count, 8))[...] = VALUES[:count]
        for number in range(count):
            tifffile.imwrite(f"slices/z{number}.tif", VALUES[number : number + 1])

    os.mkdir("slices")
    handle = stored(VALUES[:2], 2)
    grow(2)
    plans = [af.plan.copy(source, f"{n}.zarr", chunks=1) for n, source in enumerate(["slices", "a.npy", handle])]
    for count in (2, 3):
        grow(count)
        for plan in plans:
            plan.run()
            assert_same(plan.output.read().reshape(-1, 8), VALUES[:count])


def test_following_keeps_the_kwargs_as_they_were(source):
    cfg = {"gain": 2}
    plan = af.plan.map_blocks(lambda b, cfg: b * cfg["gain"], "a.zarr", "b.zarr", kwargs={"cfg": cfg})
    cfg["gain"] = 3
    source.resize(6)[...] = 1
    plan.run()
    assert read_by_all("b.zarr").tolist() == [2] * 6


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (lambda: af.plan.copy(af.open("a.zarr")[::2], "b.zarr"), "open the source again"),
        (lambda: af.plan.copy(af.open("a.zarr"), "b.zarr"), "open the source again"),
        (lambda: af.plan.copy(af.plan.copy("a.zarr", "mid.zarr").output, "b.zarr"), "open the source again"),
        (lambda: af.plan.copy("a.zarr", stored(counting(4), url="b.zarr")), r"has shape \(4,\)"),
    ],
    ids=["view", "handle", "output", "fixed target"],
)
def test_a_plan_that_cannot_follow_says_so(source, build, why):
    plan = build()
    plan.run()
    source.resize(6)
    with pytest.warns(UserWarning, match=rf"a.zarr has grown from \(4,\) to \(6,\).*cannot follow.*{why}"):
        assert plan.run().tasks_run == 0


def test_a_view_of_the_start_does_not_ask_for_more(source):
    plan = af.plan.copy(af.open("a.zarr")[:2], "b.zarr")
    source.resize(6)
    assert plan.run().tasks_run == 1
