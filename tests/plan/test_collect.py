"""`collect` gives the rows that its function finds in the whole array, for any blocks."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.ndimage as ndi

import arrayflow as af
from tests.support import noise

VALUES = noise((20, 30, 40), "float32")


def peaks(block, names="zyx"):
    places = np.nonzero(block == ndi.maximum_filter(block, 5))
    return {**dict(zip(names, places, strict=True)), "height": block[places]}


@pytest.fixture
def source():
    where = {"dims": "zyx", "voxel_size": (2, 0.5, 0.5), "translation": (1, 0, 0)}
    af.plan.copy(VALUES, "in.zarr", chunks=(5, 7, 9), durable=False, **where).run()
    return af.open("in.zarr", "r+")


def collected(fn, source, run=None, **options):
    (plan := af.plan.collect(fn, source, "out.parquet", durable=False, **options)).run(**run or {})
    return plan.output.to_pandas()


@pytest.mark.parametrize("options", [{"block": 5}, {"block": (20, 14, 9), "memory": "1MiB"}, {}])
def test_it_equals_the_whole_array(source, options):
    found, expected = collected(peaks, source, halo=2, **options), pd.DataFrame(peaks(VALUES))
    pd.testing.assert_frame_equal(found[["z", "y", "x", "height"]], expected)
    assert found.physical_z.tolist() == (1 + 2 * expected.z).tolist()


@pytest.mark.long
@pytest.mark.parametrize("engine", ["dask", "beam"])
def test_on_other_engines(source, engine, request):
    run = {"engine": engine, **({"client": request.getfixturevalue("dask_client")} if engine == "dask" else {})}
    found = collected(lambda block: np.argwhere(block == ndi.maximum_filter(block, 5)), source, run, halo=2)
    pd.testing.assert_frame_equal(found[list("zyx")], pd.DataFrame(peaks(VALUES))[list("zyx")])


def test_more_rows_than_a_page_holds(source):
    found = collected(lambda block: np.argwhere(block == block), source, memory="1MiB")
    np.testing.assert_array_equal(found[list("zyx")], np.argwhere(VALUES == VALUES))


@pytest.mark.parametrize(
    "form",
    [pd.DataFrame, pa.table, lambda c: pd.DataFrame(c).to_dict("records"), lambda c: pd.DataFrame(c).to_records(False)],
)
def test_other_forms_of_rows_with_text_and_fractions(source, form):
    def spots(block):
        found = peaks(block)
        return form(found | {"x": found["x"] + 0.5, "name": [f"{each:.{int(each) % 5}f}" for each in found["height"]]})

    found, expected = collected(spots, source[:10], halo=3, block=(10, 14, 18)), peaks(VALUES[:10])
    assert (found.x.tolist(), found.name[0][:2]) == ((expected["x"] + 0.5).tolist(), str(expected["height"][0])[:2])


def test_a_slice_a_mask_a_region_and_per(source):
    keep, expected = np.indices(VALUES.shape)[2] % 2 == 0, pd.DataFrame(peaks(VALUES))
    found = collected(peaks, source, halo=2, mask=keep, region={"y": slice(4, 22)})
    assert found.height.tolist() == expected.query("x % 2 == 0 and 4 <= y < 22").height.tolist()
    found = collected(peaks, source[7:9], halo=2, per="z", kwargs={"names": "rc"}, coordinates=["r", "c"])
    assert found.query("z == 8").height.tolist() == peaks(VALUES[8], "rc")["height"].tolist()


def test_an_edit_calls_the_function_only_near_it(source):
    plan = af.plan.collect(peaks, source, "out.parquet", halo=2, block=(5, 7, 9))
    first = plan.run()
    source[0, 0, 0] = 1e9
    assert plan.run().bytes_read < first.bytes_read / 8
    assert plan.output["height"][0].as_py() == 1e9
    assert plan.run().tasks_run == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows, box: rows | {"late": rows["x"]} if box.start[0] else rows, "for one block, and .* for another"),
        (lambda rows, box: rows | {"height": rows["x"]} if box.start[0] else rows, r"height \(int64\)"),
        (lambda rows, box: {"height": rows["height"]}, "lack 'z'"),
        (lambda rows, box: rows | {"x": rows["x"] * np.nan}, "finite"),
        (lambda rows, box: rows | {"all": 3}, "for every row"),
        (lambda rows, box: np.ones((3, 4)), r"shape \(rows, 3\)"),
    ],
)
def test_bad_rows_are_an_error_and_the_table_stays(source, change, message):
    before = collected(peaks, source, block=(10, 35, 45))
    with pytest.raises(af.TaskError, match=message):
        collected(lambda block, box: change(peaks(block), box), source, block=(10, 35, 45))
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), before)


def test_no_rows(source):
    assert collected(lambda block: None, source).shape == (0, 6)


def test_masked_values_become_nan():
    found = collected(lambda block: {"axis_0": [0], "size": np.ma.array([-9999.0], mask=True)}, np.ones(3))
    assert found["size"].isna().all()
