import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import arrayflow as af
from tests.support import assert_same, counting, files, noise, read_by_all, stored

PAIRS = {1: 2**64 - 1, 2**63 + 1: 1, 3: 0, 99: 5}
OLD, NEW = (np.array(list(each), "uint64") for each in (PAIRS, PAIRS.values()))
TABLE = pd.DataFrame({"old": OLD, "new": NEW}, index=[9, 3, 5, 1])


@pytest.mark.parametrize(
    "mapping",
    [PAIRS, (OLD, NEW), np.stack([OLD, NEW], 1), TABLE, pa.table(TABLE), pd.Series(NEW, OLD), "map.parquet"],
    ids=lambda each: type(each).__name__,
)
def test_every_kind_of_mapping_keeps_64_bits(mapping):
    TABLE.to_parquet("map.parquet")
    af.plan.relabel(stored(np.array([0, 1, 2**63, 2**63 + 1, 3], "uint64"), 2), "b.zarr", mapping=mapping).run()
    assert read_by_all("b.zarr").tolist() == [0, 2**64 - 1, 2**63, 1, 0]
    assert af.open("b.zarr").kind == "labels"


def test_the_dtype_widens_and_labels_that_are_not_mapped():
    source = stored(np.array([0, -1, 2, 3], "int8"))
    for number, (options, expected) in enumerate(
        [
            ({"mapping": {-1: 7, 255: 9}}, np.array([0, 7, 2, 3], "int8")),
            ({"mapping": {0: 4, 2: 300}, "missing": "zero"}, np.array([4, 0, 300, 0], "int64")),
            ({"mapping": np.array([0, 5, 6])}, np.array([0, -1, 6, 3], "int8")),
            ({"mapping": {}, "mask": np.array([1, 0]), "dtype": "int16"}, np.array([0, -1, 0, 0], "int16")),
        ]
    ):
        af.plan.relabel(source, f"{number}.zarr", **options).run()
        assert_same(read_by_all(f"{number}.zarr"), expected)
    with pytest.raises(af.TaskError, match="lacks the label 3"):
        af.plan.relabel(source, "b.zarr", mapping={-1: 1, 2: 1}, missing="error").run()


def test_millions_of_entries_stay_out_of_the_plan_and_an_edit_of_the_table_is_followed():
    old = np.random.default_rng(0).permutation(2_000_000).astype("uint64") << 40
    labels = old[noise((40, 50), "uint16")]
    plan = None
    for step in (1, 2):
        pd.DataFrame({"note": 0, "new": old + step, "old": old}).to_parquet("map.parquet")
        plan = plan or af.plan.relabel(stored(labels, 16), "b.zarr", mapping="map.parquet", columns=("old", "new"))
        assert len(pickle.dumps(plan)) < 20_000
        plan.run()
        assert_same(read_by_all("b.zarr"), labels + step)


def test_in_place_a_chain_of_ids_moves_one_step_however_often_it_runs(engine):
    labels = stored(counting(6, 8), 2)
    for _ in range(2):
        af.plan.relabel(labels, labels.url, mapping={n: n + 1 for n in range(1, 60)}).run(**engine)
    assert_same(labels.read(), counting(6, 8) + 1)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        (([1, 2, 1], [3, 4, 5]), "duplicate keys, such as 1"),
        ("twice.parquet", "duplicate keys, such as 7"),
        ("gaps.parquet", "missing"),
        ("wide.parquet", "columns="),
        ("absent.parquet", "no Parquet table"),
        ("a.zarr/zarr.json", "does not read as Parquet"),
        ({1: 2.5}, "integers"),
        ({1: 2**64}, "64 bits"),
        (([1, 2], [3]), "shape"),
        (np.ones((2, 2), int), "a dict"),
        ({1: 256}, "256 would change"),
        ({1: -1}, "-1 would change"),
    ],
)
def test_a_wrong_mapping_is_refused_and_changes_nothing(mapping, message):
    labels = stored(counting(4, dtype="uint8"), 2, "a.zarr")
    pd.DataFrame({"a": [7, 7], "b": [1, 2]}).to_parquet("twice.parquet")
    pd.DataFrame({"a": [1, 2], "b": pd.array([1, None])}).to_parquet("gaps.parquet")
    pd.DataFrame({"a": [1], "b": [1], "c": [1]}).to_parquet("wide.parquet")
    before = files()
    with pytest.raises(af.ArrayflowError, match=message):
        af.plan.relabel(labels, labels, mapping=mapping)
    with pytest.raises(af.PlanError, match="integer labels"):
        af.plan.relabel(labels.astype(float), "b.zarr", mapping={})
    assert files() == before


def test_an_in_place_plan_that_stopped_is_finished_by_a_mended_one():
    labels, swap = stored(np.repeat([1, 2, 3, 4], 2), 2), [(1, 2), (2, 1)]
    with pytest.raises(af.TaskError, match="lacks the label"):
        af.plan.relabel(labels, labels, mapping=swap, missing="error").run()
    with pytest.raises(af.PlanError, match="version=") as refusal:
        af.plan.relabel(labels, labels, mapping=swap).run()
    version = str(refusal.value).split("version='")[1].split("'")[0]
    af.plan.relabel(labels, labels, mapping=pd.DataFrame({"new": [2, 1, 7], "old": [1, 2, 3]}), version=version).run()
    assert labels.read()[::2].tolist() == [2, 1, 7, 4]
    with pytest.raises(af.PlanError, match="would erase"):
        af.plan.relabel(labels, labels, mapping=swap, mask=np.arange(8) < 3)


def strips():
    """Eight blocks of two ids each, and a last one that has id 1 again."""
    labels = np.repeat([*range(1, 17), 1, 0], 2).astype("uint32")
    return labels.astype(int), stored(labels, 4)


@pytest.mark.parametrize("form", ["dict", *(pytest.param(each, marks=pytest.mark.long) for each in ("file", "fused"))])
def test_a_changed_mapping_reads_only_the_blocks_with_a_changed_id(form, engine):
    labels, source = strips()

    def plan(mapping):
        if form == "file":
            pd.DataFrame({"old": list(mapping), "new": list(mapping.values())}).to_parquet("map.parquet")
        given = {"mapping": "map.parquet" if form == "file" else mapping}
        if form == "fused":
            return af.plan.copy(af.plan.relabel(source, **given), "out.zarr", chunks=4, block=4)
        return af.plan.relabel(source, "out.zarr", block=4, **given)

    first = plan({5: 6}).run(**engine)
    changed = plan({5: 6, 1: 9})
    assert changed.status() == af.Status(7, 2, 0)
    assert "<the mapping" in str(changed.status())
    report = changed.run(**engine)
    assert (first.tasks_run, report.tasks_run) == (9, 2)
    assert report.bytes_read < first.bytes_read / 2
    assert_same(read_by_all("out.zarr"), np.select([labels == 5, labels == 1], [6, 9], labels).astype("uint32"))
    assert changed.verify().ok
    assert plan({1: 9}).run(check="receipts").tasks_run == 1
    assert plan({1: 9, 0: 3}).run().objects_written == 1
    assert_same(read_by_all("out.zarr"), np.select([labels == 0, labels == 1], [3, 9], labels).astype("uint32"))


def test_two_mappings_of_one_array_stay_apart_in_an_expression():
    labels, source = strips()
    for one, other in (({1: 2}, {3: 4}), ({3: 4}, {1: 2}), ({3: 4}, {3: 4}), ({3: 4}, {3: 5})):
        both = [af.lazy(af.plan.relabel(source, mapping=each)) for each in (one, other)]
        af.plan.copy(100 * both[0] + both[1], "out.zarr", chunks=4, block=4).run()
        expected = [100 * one.get(n, n) + other.get(n, n) for n in labels.tolist()]
        assert af.open("out.zarr").read().tolist() == expected


@pytest.mark.long
def test_min_size_counts_after_the_mapping_and_keeps_ids(engine):
    labels = noise((20, 24), "uint16") % 40 * 1000
    source, mapping = stored(labels, 8), {1000: 2000, 3000: 0}
    mapped = np.vectorize(lambda n: mapping.get(n, n))(labels).astype("uint16")
    for least in (12, 14):
        plan = af.plan.relabel(source, "large.zarr", mapping=mapping, min_size=least)
        plan.run(**engine)
        expected = np.where(np.bincount(mapped.ravel())[mapped] >= least, mapped, 0)
        assert 2000 in expected
        assert len(np.unique(expected)) < 30
        assert_same(read_by_all("large.zarr"), expected)
    assert plan.run().tasks_run == 0


def test_with_min_size_a_merge_still_reruns_only_its_blocks():
    labels, source = strips()
    af.plan.relabel(source, "large.zarr", mapping={}, min_size=3, block=4).run()
    assert af.open("large.zarr").read().tolist() == (labels == 1).tolist()
    report = af.plan.relabel(source, "large.zarr", mapping={3: 4}, min_size=3, block=4).run()
    assert report.tasks_run == 3  # The block is measured, the table is written, and the block is relabelled.
    assert af.open("large.zarr").read().tolist() == np.select([labels == 1, np.isin(labels, (3, 4))], [1, 4]).tolist()


def test_the_mapping_may_come_from_another_step():
    walls = np.zeros(8)
    walls[4] = 1
    fragments, coarse = stored(np.repeat([1, 2, 3, 4], 2), 2, "fragments.zarr"), stored(np.arange(5), url="coarse.zarr")
    stored(walls, url="walls.zarr")
    Path("job.yaml").write_text(
        """
steps:
  small: {op: relabel, source: coarse.zarr, target: small.zarr, mapping: "step:merged"}
  merged: {op: agglomerate, source: fragments.zarr, boundaries: walls.zarr, threshold: 0.5, target: merged.zarr}
"""
    )
    af.plan.load("job.yaml").run()
    assert af.open("small.zarr").read().tolist() == [0, 1, 1, 3, 3]
    assert af.open("merged.zarr").read().tolist() == [1, 1, 1, 1, 3, 3, 3, 3]
    sizes = af.plan.measure(fragments, "sizes.parquet")
    plan = af.plan.relabel(coarse, "sizes.zarr", mapping=sizes, columns=("label", "size"), missing="zero")
    plan.run()
    fragments[1] = 4
    plan.run()
    assert plan.output.read().tolist() == [0, 1, 2, 2, 3]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "mapping= or min_size="),
        ({"min_size": -1}, "min_size"),
        ({"min_size": 2, "target": None}, "give table="),
        ({"min_size": 2, "target": "a.zarr"}, "in place"),
        ({"mapping": {}, "table": "t.parquet"}, "is for min_size="),
        ({"mapping": lambda: af.plan.copy("a.zarr", "c.zarr")}, "which copy does not"),
        ({"mapping": lambda: af.plan.measure("a.zarr", "t.parquet"), "version": 1}, "not for another step's"),
    ],
)
def test_what_min_size_and_a_step_refuse(keywords, message):
    stored(counting(4), 2, "a.zarr")
    before, keywords = files(), {name: each() if callable(each) else each for name, each in keywords.items()}
    with pytest.raises(af.PlanError, match=message):
        af.plan.relabel("a.zarr", **{"target": "b.zarr", **keywords})
    assert files() == before


def test_the_table_of_sizes_replaces_no_other():
    source = stored(np.repeat([1, 2, 3], 2), 2)
    af.plan.agglomerate(source, "a.zarr", boundaries=np.zeros(6), threshold=0.5).run()
    af.plan.measure(source, "b.zarr.parquet").run()
    before = files()
    with pytest.raises(af.PlanError, match="would replace the mapping"):
        af.plan.relabel(source, "a.zarr", mapping="a.zarr.parquet", min_size=2, overwrite=True)
    with pytest.raises(af.ExistsError, match="another step's table"):
        af.plan.relabel(source, "b.zarr", min_size=2)
    with pytest.raises(af.ExistsError, match="another step's table"):
        af.plan.agglomerate(source, "b.zarr", boundaries=np.zeros(6), threshold=0.5)
    assert files() == before


def test_unsigned_labels_may_get_negative_ids():
    plan = af.plan.relabel(np.array([1, 2**32 - 1], "uint32"), "a.zarr", mapping={1: -1})
    plan.run()
    assert plan.output.read().tolist() == [-1, 2**32 - 1]
