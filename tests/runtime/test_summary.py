"""On a bucket, a rerun with no change needs only listings."""

import numpy as np
import pytest

import arrayflow as af
from arrayflow.runtime import summary
from arrayflow.stores import open_store
from tests.support import assert_same, noise, stored

pytestmark = pytest.mark.on("gcs")
VALUES = noise((32, 32))
PLANS = {
    "copy": lambda source, out: af.plan.copy(source, out, block=8),
    "pyramid": lambda source, out: af.plan.pyramid(source, out, levels=2, chunks=4, block=8),
    "segment": lambda source, out: af.plan.segment(source, out, threshold=128, block=8),
    "rechunk": lambda source, out: af.plan.copy(source, out, chunks=(32, 1), memory="12KiB"),
}


@pytest.fixture(autouse=True)
def _few_tasks_count(monkeypatch):
    monkeypatch.setattr(summary, "FEWEST_TASKS", 1)


def reads_of_receipts(place, plan):
    place.server.log.clear()
    report = plan.run()
    return report, sum("receipts" in each.name and each.action == "read" for each in place.server.log)


@pytest.mark.parametrize("name", PLANS)
def test_no_receipt_is_read_until_something_changes(name, place):
    source = stored(VALUES, (1, 32) if name == "rechunk" else 8, f"{place.url}/a.zarr")
    plan = PLANS[name](source, f"{place.url}/out.zarr")
    first = plan.run()
    for _ in range(2):
        report, count = reads_of_receipts(place, plan)
        assert (report.tasks_run, count, report.results) == (0, 0, first.results)
    source[:8, :8] = 0
    assert plan.run().tasks_run
    expected = PLANS[name](source, "expected.zarr")
    expected.run()
    assert_same(plan.output.read(), expected.output.read())


def test_whatever_a_receipt_would_show_is_still_noticed(place, monkeypatch):
    source, out = stored(VALUES, 8, f"{place.url}/a.zarr"), f"{place.url}/out.zarr"
    gain = np.ones(32, "uint8")
    plan = af.plan.copy(af.lazy(source) * gain, out, block=8)
    plan.run()
    open_store(out).clear("_arrayflow/receipts/compute/0_8")
    assert plan.run().tasks_run == 4
    af.open(out, "r+")[9, 9] = VALUES[9, 9] ^ 1
    with pytest.warns(UserWarning, match="overwrote 1"):
        plan.run()
    gain[0] = 0
    assert af.plan.copy(af.lazy(source) * gain, out, block=8).run().tasks_run == 4


@pytest.mark.filterwarnings("ignore:the run overwrote")
@pytest.mark.parametrize("edited", ["a.zarr", "out.zarr"])
def test_an_edit_just_before_the_summary_is_not_hidden_by_it(edited, place, monkeypatch):
    source, save = stored(VALUES, 8, f"{place.url}/a.zarr"), summary.save
    plan = af.plan.copy(source, f"{place.url}/out.zarr", block=8)

    def late(*arguments):
        af.open(f"{place.url}/{edited}", "r+")[31, 31] = VALUES[31, 31] ^ 1
        save(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(summary, "save", late)
        plan.run()
    assert plan.run().tasks_run == 1
    assert_same(plan.output.read(), source.read())
