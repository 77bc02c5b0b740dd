import pickle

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
