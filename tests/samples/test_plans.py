import os
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage as ndi

import arrayflow as af
from arrayflow import samples
from arrayflow.ops.tables import sorting
from arrayflow.ops.tables.samples import SamplesTarget
from tests.support import assert_same, counting, noise, stored

IMAGE = noise((9, 20, 24), "uint16")
LABELS = ndi.label(IMAGE > 50_000)[0]


def check_crops(table, labels=LABELS):
    boxes = [(label, box) for label, box in enumerate(ndi.find_objects(labels), 1) if box]
    for row, (label, box) in zip(table, boxes, strict=True):
        box = tuple(
            slice(max(each.start - 2, 0), min(each.stop + 2, n)) for each, n in zip(box, IMAGE.shape, strict=True)
        )
        assert (row["label"], row["box"].tolist()) == (
            label,
            [getattr(each, end) for end in ("start", "stop") for each in box],
        )
        assert_same(row["image"], IMAGE[box])
        assert_same(row["mask"], labels[box] == label)


@pytest.mark.parametrize("engine", ["local", "dask", pytest.param("beam", marks=pytest.mark.long)], indirect=True)
def test_crops_and_a_map_of_them_on_every_engine(engine):
    plan = af.plan.crops(stored(LABELS, 8), "t", image=IMAGE, margin=2, block=16)
    assert plan.run(**engine).result == {"rows": LABELS.max()}
    check_crops(table := samples.open("t"))

    def doubled(row):
        return [{"image": row["image"] / 2, "note/text": f"{row['label']}"}] * int(row["label"] % 3) or None

    mapped = table.map(doubled, "u", block=100)
    mapped.run(**engine)
    assert mapped.output.columns == {"image": "image", "note/text": "text"}
    assert mapped.output["note/text"][:] == [f"{n}" for n in range(1, len(table) + 1) for _ in range(n % 3)]
    assert_same(mapped.output["image"][0], table["image"][0] / 2)
    assert (plan.run().tasks_run, mapped.run().tasks_run, mapped.verify().ok, len(mapped.output.log())) == (
        0,
        0,
        True,
        2,
    )


@pytest.mark.on("local", "gcs")
def test_each_row_lands_once_though_tasks_fail_after_their_writes(root, monkeypatch):
    monkeypatch.setattr(sorting, "_MOST_ROWS", 50)
    failed = set()
    for name, work in (("write", SamplesTarget.write), ("publish", SamplesTarget.publish)):

        def flaky(self, *args, work=work):
            work(self, *args)
            if args[-2] not in failed:
                failed.add(args[-2])
                raise ConnectionError

        monkeypatch.setattr(SamplesTarget, name, flaky)
    plan = af.plan.crops(stored(LABELS, 8), root, image=IMAGE, margin=2, block=(9, 20, 8))
    assert plan.run().retries == len(failed) == 4
    check_crops(plan.output)
    assert len(plan.output.log()) == 2


def test_a_rerun_is_a_new_version_and_never_hides_the_users_commits():
    labels = stored(LABELS, 8)
    plan = af.plan.crops(labels, "t", image=IMAGE, margin=2, block=16)
    assert not plan.verify().ok
    plan.run()
    first = plan.output.version
    os.remove(lost := next(Path("t/chunks").glob("*/1")))
    assert plan.verify().problems == [f"missing: {lost.resolve()}"]
    labels[:3] = 0
    plan.run()
    check_crops(plan.output, labels.read())
    assert len(samples.open("t", version=first)) == LABELS.max()

    (table := samples.open("t", "r+")).add_column("verdict", "text")
    table.commit()
    assert (plan.run().tasks_run, "verdict" in plan.output.columns) == (0, True)
    labels[3] = 0
    with pytest.raises(af.TaskError, match="commits that no plan made"):
        plan.run()
    af.plan.crops(labels, "t", image=IMAGE, margin=2, block=16, overwrite=True).run()
    check_crops(plan.output, labels.read())
    assert plan.output.log()[1].version == table.version


def test_a_map_redoes_only_the_rows_that_changed_and_fills_an_empty_table():
    table, calls = samples.create("t", {"a": "generic"}), []
    table.extend({"a": n} for n in range(10))
    samples.create("u", {"b": {"kind": "class_label", "dtype": "uint8"}})
    for change in (len, lambda _: table.append({"a": 10}), lambda _: table["a"].__setitem__(0, 50)):
        change(table), table.commit()
        table.map(lambda row: calls.append(1) or {"b": row["a"] * 2}, "u", block=4, version=1).run()
    assert (len(calls), samples.open("u")["b"].dtype) == (10 + 3 + 4, np.uint8)
    assert samples.open("u")["b"][:] == [100, *range(2, 22, 2)]


def test_per_huge_ids_and_mistakes():
    labels = np.full((2, 3, 3), 2**64 - 1, "uint64")
    af.plan.crops(stored(labels, dims="tyx", origin=(5, 0, -1)), "t", per="t", margin=1).run()
    table = samples.open("t")
    assert (table[1]["label"], table[1]["box"].tolist(), table[1]["mask"].shape) == (
        2**64 - 1,
        [6, 0, -1, 7, 3, 2],
        (3, 3),
    )
    with pytest.raises(af.TaskError, match=r"column 'mask', the result of row 0: .*rank 1"):
        table.map(lambda row: {"mask": row["mask"][0]}, "u").run()
    with pytest.raises(af.TaskError, match="column 'v', from row 1"):
        table.map(lambda row: {"v": [1, 0.5][row["box"][0] - 5]}, "v", block=1).run()
    with pytest.raises(af.TaskError, match="of label 1 needs memory="):
        af.plan.crops(stored(np.ones((600, 600), "uint8"), 100), "w", memory="2MiB").run()
    (mine := samples.create("mine", {"a": "text"})).append({"a": "x"})
    mine.commit()
    for build in (
        lambda: table.map(dict, "t"),
        lambda: table.map(dict, "mine"),
        lambda: af.plan.crops(counting(3) / 2, "x"),
    ):
        with pytest.raises(af.PlanError):
            build()


def test_a_map_follows_the_targets_latest_columns_and_its_own_schema():
    (table := samples.create("t", {"a": "generic"})).append({"a": 1})
    (target := samples.create("u", {"x": "generic"})).add_column(
        "y", {"kind": "class_label", "class_names": ["a", "b"]}
    )
    table.commit(), target.commit()
    plan = table.map(lambda row: {"x": 1, "y": "b"}, target, schema={"x": {"dtype": "float64"}, "z": "text"})
    plan.run()
    assert (plan.output[0], plan.output["x"].dtype) == ({"x": 1, "y": 1, "z": None}, np.float64)
    target.branch("other")
    with pytest.raises(af.PlanError, match="branch main"):
        table.map(dict, target)
