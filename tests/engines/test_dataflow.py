"""`run(engine="beam")` on a runner that answers as Dataflow does."""

from pathlib import Path

import pytest
from apache_beam.io.filesystems import FileSystems

import arrayflow as af
from tests.engines import dataflow
from tests.support import assert_same, counting, read_by_all, stored

pytestmark = pytest.mark.long


@pytest.fixture
def on_dataflow(tmp_path):
    return {"engine": "beam", "options": [dataflow.FLAG, f"--temp_location={tmp_path / 'temp'}"]}


@pytest.fixture
def no_shared_folder(monkeypatch):
    def refuse(*_):
        raise OSError("the worker cannot reach it")

    monkeypatch.setattr(FileSystems, "create", refuse)


def fussy(block):
    if 5 in block:
        raise KeyError("five")
    return block


@pytest.mark.usefixtures("no_shared_folder")
def test_the_report_comes_back_in_the_record(on_dataflow):
    report = af.plan.segment(stored(counting(8) % 3, 2), "b.zarr").run(**on_dataflow)
    assert (report.result, dataflow.jobs[-1].state) == ({"objects": 3}, "DONE")
    assert report == af.runs("b.zarr")[-1].report
    assert read_by_all("b.zarr").tolist() == [1, 1, 0, 2, 2, 0, 3, 3]


def test_failed_tasks_fail_the_job_and_keep_their_exception(on_dataflow):
    with pytest.raises(af.TaskError, match=r"\[4:6\]: KeyError: 'five'") as failure:
        af.plan.map_blocks(fussy, stored(counting(8), 2), "b.zarr").run(**on_dataflow)
    assert (type(failure.value.__cause__), dataflow.jobs[-1].state) == (KeyError, "FAILED")
    assert not list(Path("temp").iterdir())


@pytest.mark.usefixtures("no_shared_folder")
def test_the_record_alone_names_the_failed_tasks(on_dataflow):
    with pytest.raises(af.TaskError, match=r"\[4:6\]: KeyError: 'five' \(raised at .*test_dataflow.py"):
        af.plan.map_blocks(fussy, stored(counting(8), 2), "b.zarr").run(**on_dataflow)


def test_a_target_that_is_taken_gives_the_usual_error_and_gets_no_record(on_dataflow):
    plan = af.plan.copy(stored(counting(8), 2), "b.zarr")
    stored(counting(3), url="b.zarr")
    with pytest.raises(af.ExistsError):
        plan.run(**on_dataflow)
    assert af.runs("b.zarr") == []
    assert_same(read_by_all("b.zarr"), counting(3))


def test_status_and_verify_come_back_too(on_dataflow):
    plan = af.plan.copy(stored(counting(8), 2), "b.zarr")
    assert plan.status(**on_dataflow) == af.Status(done=0, stale=0, missing=4)
    assert not Path("b.zarr").exists()
    plan.run()
    Path("b.zarr/c/1").unlink()
    assert plan.verify(**on_dataflow).problem_count == 1


@pytest.mark.usefixtures("no_shared_folder")
def test_with_no_shared_folder_status_needs_a_runner_with_string_sets(on_dataflow):
    plan = af.plan.copy(stored(counting(8), 2), "b.zarr")
    assert plan.status("beam").missing == 4
    with pytest.raises(af.TaskError, match="--temp_location"):
        plan.status(**on_dataflow)


def test_ctrl_c_cancels_the_job(on_dataflow, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(dataflow.Job, "wait_until_finish", interrupt)
    with pytest.raises(KeyboardInterrupt):
        af.plan.copy(stored(counting(8), 2), "b.zarr").run(**on_dataflow)
    assert dataflow.jobs[-1].state == "CANCELLED"
