import shutil
from pathlib import Path

import numpy as np
import pytest

import arrayflow as af
from tests.support import counting, stored


def relabelled(mapping, **options):
    return af.plan.relabel("labels.zarr", "out.zarr", mapping=mapping, **{"block": 4, **options})


@pytest.fixture(autouse=True)
def _labels():
    stored(counting(16, dtype="uint8"), 4, "labels.zarr")


def test_a_run_says_that_it_overwrites_an_edit_and_keeps_a_copy(engine):
    relabelled({}).run()
    relabelled({15: 1}).run()  # The receipt of the edited block stays that of the first plan.
    af.open("out.zarr", "r+")[5] = 99
    plan = relabelled({15: 2})
    assert "a run will overwrite any edit" in str(plan.status())
    with pytest.warns(UserWarning, match="overwrote 1 stored object that had been changed"):
        report = plan.run(**engine)
    ((folder, count),) = report.overwritten.items()
    assert (count, plan.output[5].read()) == (1, counting(16)[5])
    assert folder in str(report)
    assert af.runs("out.zarr")[-1].report.overwritten == report.overwritten
    plan.clean()
    shutil.copytree(folder, "out.zarr", dirs_exist_ok=True)
    assert af.open("out.zarr")[5].read() == 99


@pytest.mark.on("local", "gcs", "minio")
def test_erasing_a_chunk_and_painting_an_empty_one_are_edits_too(root):
    plan = af.plan.copy(np.repeat([0, 1, 2], 2), root, chunks=2)
    plan.run()
    af.open(root, "r+")[:4] = [7, 7, 0, 0]
    with pytest.warns(UserWarning, match="overwrote 2 stored objects"):
        plan.run()
    assert plan.output.read().tolist() == [0, 0, 1, 1, 2, 2]


def test_a_run_that_fails_says_so_too():
    relabelled({}).run()
    af.open("out.zarr", "r+")[5] = 99
    with pytest.warns(UserWarning, match="overwrote 1"), pytest.raises(af.TaskError):
        relabelled({n: n for n in range(12)}, missing="error").run()


def test_the_writes_of_plans_and_a_move_are_no_edits():
    relabelled({}).run()
    shutil.copytree("out.zarr/_arrayflow/receipts", "receipts")
    relabelled({1: 2}).run()
    shutil.copytree("receipts", "out.zarr/_arrayflow/receipts", dirs_exist_ok=True)  # as if killed before its receipt
    assert not relabelled({1: 2}).run().overwritten
    relabelled({1: 3}, block=16).run()
    assert not relabelled({1: 4}).run().overwritten
    shutil.move(shutil.copytree("out.zarr", "copy.zarr", copy_function=shutil.copy), "moved.zarr")
    assert not af.plan.relabel("labels.zarr", "moved.zarr", mapping={1: 5}, block=4).run().overwritten
    assert not [path for path in Path("moved.zarr/_arrayflow").glob("overwritten/**/*") if path.is_file()]


def test_a_correction_in_place_is_an_edit():
    relabelled({}).run()
    af.plan.relabel("out.zarr", "out.zarr", mapping={2: 3}, block=16).run()
    with pytest.warns(UserWarning, match="overwrote 1 stored object"):
        relabelled({}).run()
