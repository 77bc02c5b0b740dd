"""The records of runs, and `af.runs`."""

import getpass
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest
import xarray as xr
from google.oauth2.credentials import Credentials

import arrayflow as af
from arrayflow.runtime import heartbeats, history, recorder
from tests.support import CHECKOUT, assert_same, counting, files, python, read_by_all, stored


def fussy(block):
    if 11 in block:
        raise ValueError("eleven")
    return block


def failing(plan, **engine):
    with pytest.raises(af.TaskError) as failure:
        plan.run(**engine)
    return failure.value


def until(find):
    deadline = time.monotonic() + 120
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def test_a_record_says_who_ran_what_and_how_it_ended(engine):
    before, source = datetime.now(UTC), stored(counting(4, 4), 2)
    report = af.plan.segment(af.plan.copy(source, "b.zarr"), "c.zarr").run(**engine)
    (run,) = af.runs("b.zarr")
    assert af.runs("c.zarr") == af.runs(".") == [run]
    assert (run.state, run.user, run.host, run.engine) == ("done", getpass.getuser(), platform.node(), engine["engine"])
    assert before <= run.started < run.updated <= datetime.now(UTC)
    assert (run.report, run.done, run.tasks, run.failures) == (report, report.tasks_run, report.tasks_run, [])
    b, c = (str(Path(name).resolve()) for name in ("b.zarr", "c.zarr"))
    assert [(step.name, step.sources, step.target) for step in run.steps] == [
        ("copy", [source.url], b),
        ("segment", [b], c),
    ]


def test_a_failure_keeps_its_box_and_the_users_file_and_line(engine):
    def local(block):  # Its code travels to the workers, where a module's would only be named.
        return block // len({}["key"]) if 11 in block else block

    plan = af.plan.copy(af.plan.map_blocks(local, stored(counting(4, 4), 2, origin=(10, -2)), "b.zarr"), "c.zarr")
    error, line = failing(plan, **engine), local.__code__.co_firstlineno + 1
    assert f"KeyError: 'key' (raised at {__file__}:{line}, in local)" in str(error)
    (run,) = plan.runs()
    assert (run.state, run.failed, [step.done for step in run.steps], run.report) == ("failed", 1, [3, 0], None)
    (failure,) = run.failures
    assert (failure.box, failure.region) == (af.Box((12, 0), (14, 2)), np.s_[2:4, 2:4])
    assert f'File "{__file__}", line {line}, in local\n    return block // len(' in failure.traceback
    for text in ("[12:14, 0:2]: KeyError", "region=[[2, 4], [2, 4]]", f"line {line}, in local"):
        assert text in str(run)
        assert text in str(failure)
        assert text in run._repr_html_()
    assert "KeyError" in repr(af.runs("b.zarr"))


def dataset():
    return xr.Dataset({name: (("t", "x"), counting(4, 4)) for name in "uv"}, {"t": range(4)})


def on_dataset(block):
    fussy(block.u.values)
    return block


@pytest.mark.parametrize(
    "build",
    [
        lambda source, **more: af.plan.map_blocks(fussy, source, "b.zarr", **more),
        lambda source, **more: af.plan.map_blocks(fussy, source[1:].T, "b.zarr", **more),
        lambda source, **more: af.plan.map_blocks(fussy, source, af.open(source.url, "r+"), **more),
        lambda source, **more: af.plan.blend(fussy, source, "b.zarr", patch=2, overlap=1, block=2, **more),
        lambda source, **more: af.plan.segment_with(fussy, source, "b.zarr", block=2, halo=1, **more),
        lambda _, **more: dataset().arrayflow.map_blocks(
            on_dataset, "b.zarr", chunks={"t": 2, "x": 2}, template=dataset(), **more
        ),
    ],
    ids=["plain", "view", "in-place", "blend", "segment_with", "xarray"],
)
def test_the_region_of_a_failure_reproduces_it(build):
    import arrayflow.xarray  # noqa: F401

    source = stored(counting(8, 4), 2, origin=(4, 8))
    failing(plan := build(source))
    failure = plan.runs()[-1].failures[0]
    shutil.rmtree("b.zarr", ignore_errors=True)
    alone = build(stored(counting(8, 4), 2, origin=(4, 8)), region=failure.region)
    assert alone.task_count < plan.task_count
    assert "eleven" in str(failing(alone))


@pytest.mark.long
def test_a_delayed_and_a_transform_leave_records_too(dask_client):
    plan = af.plan.map_blocks(fussy, stored(counting(12), 2), "b.zarr")
    with pytest.raises(af.TaskError):
        plan.to_dask().compute(scheduler=dask_client)
    with pytest.raises(Exception, match="eleven"), beam.Pipeline("FnApiRunner") as pipeline:
        _ = pipeline | plan.to_beam()
    assert [(run.engine, run.state, run.done, run.failed) for run in af.runs("b.zarr")] == [
        ("dask", "failed", 5, 1),
        ("beam", "failed", 5, 1),
    ]


def held_plan(target="b.zarr"):
    """Its last task waits for the file `go`, and another fails."""
    go = Path("go").resolve()

    def held(block):
        while 16 in block and not go.exists():
            time.sleep(0.02)
        return fussy(block)

    first = af.plan.copy(stored(counting(16), 2), "first.zarr")
    return af.plan.copy(af.plan.map_blocks(held, first, target, version=1), "last.zarr")


@pytest.mark.long
def test_a_run_shows_its_progress_failures_and_slow_task_while_it_lasts(engine, monkeypatch, capsys):
    monkeypatch.setattr(heartbeats, "SLOW_SECONDS", 0.5)
    seen, lines = [], []

    def watch():
        try:
            until(Path("b.zarr/_arrayflow/runs").exists)
            seen.extend(until(lambda: [run for run in af.runs("b.zarr") if run.slow and run.done == 14 and run.failed]))
            until(lambda: lines.append(capsys.readouterr().err) or "slow: map_blocks [14:16] has" in "".join(lines))
        finally:
            Path("go").touch()

    (watcher := threading.Thread(target=watch)).start()
    failing(held_plan(), **engine, progress=True)
    watcher.join()
    assert (seen[0].state, [step.done for step in seen[0].steps]) == ("running", [8, 6, 0])
    assert (seen[0].failures[0].box, seen[0].slow[0][:26]) == (af.Box((10,), (12,)), "map_blocks [14:16] has run")
    assert re.search(r"whole job \d+/24, stage \d of 3", "".join(lines))
    assert [run.done for run in af.runs("first.zarr")] == [15]
    assert len(files("first.zarr/_arrayflow/runs")) == 1


@pytest.mark.long
def test_a_run_that_was_killed_goes_silent(monkeypatch):
    script = f"import runpy; runpy.run_path({__file__!r})['held_plan']().run()"
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(CHECKOUT)}) as run:
        try:
            until(lambda: Path("b.zarr").exists() and [each for each in af.runs("b.zarr") if each.done == 14])
        finally:
            run.kill()
    monkeypatch.setattr(heartbeats, "GRACE_SECONDS", -3 * heartbeats.LONGEST)
    (run,) = af.runs("b.zarr")
    assert (run.state, run.done, run.slow, "it was killed" in str(run)) == ("silent", 14, [], True)


@pytest.mark.on("gcs")
def test_the_writes_of_a_record_follow_the_time_and_not_the_tasks(place):
    started = time.monotonic()
    af.plan.copy(stored(counting(200), 1), f"{place.url}/b.zarr", block=1).run()
    beats = (time.monotonic() - started) / heartbeats.SHORTEST
    assert 2 <= len(place.server.requests("write", "/runs/")) <= 2 + beats
    listed = python("-m", "arrayflow", "runs", f"{place.url}/b.zarr", "--storage-options", json.dumps(place.options))
    assert "done: 200 of 200 tasks done" in listed.stdout


def test_old_records_are_pruned_unless_their_runs_may_be_alive(monkeypatch):
    monkeypatch.setattr(recorder, "KEPT", 3)
    plan = af.plan.copy(counting(2), "b.zarr")
    plan.run()
    plan.run()
    alive, dead = sorted(Path("b.zarr/_arrayflow/runs").iterdir())
    alive.write_text(json.dumps(json.loads(alive.read_text()) | {"state": "running"}))
    dead.write_text(json.dumps(json.loads(dead.read_text()) | {"state": "running", "updated": "2020-01-01T00:00:00Z"}))
    reports = [plan.run() for _ in range(6)]
    assert [run.report for run in af.runs("b.zarr")[1:]] == reports[-3:]
    assert (alive.exists(), dead.exists()) == (True, False)


@pytest.mark.parametrize(
    ("target", "build", "parts"),
    [
        ("p.ome.zarr", lambda url: af.plan.pyramid(counting(8, 8), url, levels=2), ["0", "1"]),
        (
            "v",
            lambda url: af.plan.pyramid(counting(4, 4, 4, dtype="u1"), url, levels=2, format="precomputed"),
            ["2_2_2"],
        ),
        ("d.zarr", lambda url: af.plan.copy(dataset(), url), ["u", "v", "t"]),
        ("d.zarr", lambda url: af.plan.append(dataset(), url, dim="t"), ["u", "t"]),
        ("table", lambda url: af.plan.measure(counting(4, 4), url), []),
    ],
    ids=["image", "precomputed", "dataset", "append", "table"],
)
def test_every_kind_of_target_and_its_parts_show_the_run(target, build, parts):
    af.plan.copy(counting(2), "other.zarr").run()
    report = build(target).run()
    shutil.move(target, Path("moved", target) if not Path("moved").mkdir() else None)
    for part in ("", *parts):
        assert [run.report for run in af.runs(Path("moved", target, part))] == [report]


def test_an_array_that_no_plan_wrote_has_no_runs_and_a_wrong_path_is_an_error(monkeypatch):
    af.plan.copy(stored(counting(2), url="a.zarr"), "b.zarr").run()
    assert af.runs("a.zarr") == []
    with pytest.raises(af.NotFoundError, match="check the path"):
        af.runs("c.zarr")
    monkeypatch.setattr(history, "MOST_FOLDERS", 2)
    with pytest.raises(af.ConfigError, match="give one target"):
        af.runs(".")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "upgrade arrayflow"), ({"steps": 3}, "damaged"), ({"failed": "x"}, "damaged"), (None, "JSON")],
)
def test_a_record_that_cannot_be_read_is_left_out_with_a_warning(change, message):
    plan = af.plan.copy(counting(2), "b.zarr")
    plan.run()
    (path,) = Path("b.zarr/_arrayflow/runs").iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | change) if change else "")
    report = plan.run()
    with pytest.warns(UserWarning, match=message):
        assert [run.report for run in af.runs("b.zarr")] == [report]


def test_version_1_of_the_format_reads():
    page = (Path(__file__).parents[2] / "docs" / "formats.md").read_text()
    example = re.search(r"## Records of runs.*?```json\n(.*?)```", page, re.DOTALL)[1]
    Path("b.zarr/_arrayflow/runs").mkdir(parents=True)
    Path("b.zarr/_arrayflow/runs/a.json").write_text(example)
    (run,) = af.runs("b.zarr")
    assert (run.state, run.done, run.tasks, run.failures[0].region) == ("failed", 63, 64, np.s_[32:48, 0:16])


@pytest.mark.on("gcs")
def test_a_record_that_cannot_be_written_does_not_fail_the_run(place):
    place.server.inject(403, "write", "/runs/", times=99)
    with pytest.warns(UserWarning, match="record of this run could not be written"):
        af.plan.copy(counting(4), f"{place.url}/b.zarr").run()
    assert_same(af.open(f"{place.url}/b.zarr").read(), counting(4))


@pytest.mark.on("moto")
def test_no_credential_reaches_a_record(place, engine, monkeypatch):
    monkeypatch.setenv("LAB_API_TOKEN", "from-the-environment")
    monkeypatch.setattr(sys, "argv", ["job.py", "--password=from-the-command"])
    options = place.options
    leaks = f"{options} https://me:in-a-url@host/a?sig=in-a-query Bearer in-a-header"
    leaks += " from-the-environment" * (engine["engine"] != "dask")  # Those workers have started already.

    def leaky(block):
        try:
            len(dict(password="in-the-code") + 1)  # noqa: C408
        except TypeError as error:
            raise RuntimeError(leaks) from error

    url = f"{place.url}/b.zarr"
    failing(af.plan.map_blocks(leaky, counting(2), url, storage_options=options), **engine)
    written = b"".join(each.body for each in place.server.requests("write", "/runs/")).decode()
    assert "RuntimeError" in written
    assert "len(dict(password=" in written
    for secret in (options["key"], options["secret"], "in-a-", "in-the-code", "from-the-"):
        assert secret not in written


@pytest.mark.on("gcs")
def test_secrets_are_hidden_as_other_libraries_spell_them(place, monkeypatch):
    variables = {
        "DB_PASSWORD": "SECRET\\'\"1",
        "OPENAI_APIKEY": "SECRET",
        "DB_PWD": "a\nSECRET",
        "USE_TOKEN": "false",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    login = Credentials("first-token", refresh_token="refresh-4")

    def leaky(block):
        login.token = "renewed-5"
        words = f"{login.token} {login.refresh_token} url: /a.pt?sv=1&sig=sas-6 postgresql://me:slash/7@db/x"
        raise ValueError(f"Basic indexing: {variables} {words} Basic dXNlcjg=" + '''it's code-9'''[:0])  # fmt: skip

    options = {"storage_options": place.options | {"token": login}, "version": 1}
    failing(af.plan.map_blocks(leaky, counting(2), f"{place.url}/b.zarr", **options))
    (failure,) = af.runs(f"{place.url}/b.zarr")[0].failures
    for secret in ("SECRET", "refresh-4", "renewed-5", "sas-6", "slash", "dXNlcjg", "code-9"):
        assert secret not in str(failure)
    for harmless in ("Basic indexing", "false", "/a.pt", "db/x"):
        assert harmless in failure.error


def test_a_run_that_gives_up_says_so():
    error = failing(af.plan.map_blocks(fussy, np.full(200, 11), "b.zarr", chunks=1, block=1))
    assert "gives up after 50 failures" in str(error)
    assert "gives up after 50 failures" in af.runs("b.zarr")[0].error


def test_an_exception_that_cannot_be_printed_keeps_its_box():
    class MuteError(Exception):
        def __str__(self):
            return 4

    def mute(block):
        raise MuteError

    assert "[0:2]: MuteError" in str(failing(af.plan.map_blocks(mute, counting(2), "b.zarr")))


def test_text_from_an_error_stays_text():
    def shouting(block):
        raise ValueError("<script>\x1b[2J\ud800" + "x" * 10**6)

    failing(af.plan.map_blocks(shouting, counting(2), "b.zarr"))
    (run,) = af.runs("b.zarr")
    assert "<script>" not in run._repr_html_()
    assert "\x1b" not in f"{run} {run!r} {run.failures[0]}"
    assert len(f"{run} {run._repr_html_()}".encode()) < 50_000
    assert not read_by_all("b.zarr").any()
