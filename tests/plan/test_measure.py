import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.ndimage as ndi
from hypothesis import given
from hypothesis import strategies as st

import arrayflow as af
from arrayflow.ops.tables import measure, sorting
from tests.support import boxes, counting, fan_in, files, fresh, noise, python, shapes, sizes, stored


def measured(labels, **options):
    plan = af.plan.measure(labels, path := fresh(".parquet"), durable=False, **options)
    count = plan.run().result["objects"]
    table = pd.read_parquet(path)
    assert len(table) == count
    return table


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(sorting, "_MOST_ROWS", 2)
    monkeypatch.setattr(sorting, "PASS_PAGES", 3)
    monkeypatch.setattr(measure, "PASS_PAGES", 3)


@given(st.data(), shapes(side=10), st.sampled_from(["uint8", "int32", "float32", "float64"]), st.booleans())
def test_the_table_equals_scipys_for_any_blocks(small_pages, data, shape, dtype, is_cut):
    ndim, labels, values = len(shape), noise(shape, seed=1) % 20, noise(shape, dtype)
    origin = data.draw(sizes(ndim, -5, 5))
    options = {"region": data.draw(boxes(shape)), "mask": noise(shape, seed=2) > 60} if is_cut else {}
    source = stored(labels, data.draw(sizes(ndim, 2, 6)), origin=origin)
    with fan_in(data.draw(st.sampled_from([2, 32]))):
        table = measured(source, intensity=stored(values, 5), block=data.draw(sizes(ndim, 3, 9)), **options)
    whole = measured(source, intensity=values, block=-1, **options)
    pd.testing.assert_frame_equal(table, whole, check_exact=True)

    if is_cut:
        inside = np.zeros(shape, bool)
        inside[options["region"]] = True
        labels = labels * (inside & options["mask"])
    ids, counts = np.unique(labels[labels > 0], return_counts=True)
    assert (table.label.tolist(), table["size"].tolist()) == (ids.tolist(), counts.tolist())
    if not len(ids):
        return
    found, centres = ndi.find_objects(labels), np.array(ndi.center_of_mass(labels > 0, labels, ids))
    for axis, first in enumerate(origin):
        assert (table[f"start_{axis}"] - first).tolist() == [found[n - 1][axis].start for n in ids]
        assert (table[f"stop_{axis}"] - first).tolist() == [found[n - 1][axis].stop for n in ids]
        np.testing.assert_allclose(table[f"centroid_{axis}"] - first, centres[:, axis], atol=1e-12)
    with np.errstate(all="ignore"):
        for name, fn in {
            "mean": ndi.mean,
            "min": ndi.minimum,
            "max": ndi.maximum,
            "std": ndi.standard_deviation,
        }.items():
            np.testing.assert_allclose(table[name], fn(values.astype(float), labels, ids), rtol=1e-9, atol=1e-9)


def test_physical_columns_huge_ids_and_per(small_pages):
    labels = np.zeros((2, 4, 6), "uint64")
    labels[:, 1:3, 2:6], labels[1, 0, 0] = 2**64 - 1, 2**53 + 1
    source = stored(labels, 2, dims="tyx", voxel_size=(1, 0.5, 2), translation=(0, 10, 0), origin=(5, 0, 100))
    table = measured(source, per="t", block=2, intensity=np.where(labels == 2**53 + 1, np.nan, 1e9 + counting(6) % 2))
    assert table[["t", "label"]].to_dict("list") == {"t": [5, 6, 6], "label": [2**64 - 1, 2**53 + 1, 2**64 - 1]}
    expected = {"size": 8, "start_x": 102, "centroid_y": 1.5, "physical_size": 8, "physical_centroid_y": 10.75}
    expected |= {"physical_start_x": 203, "physical_stop_x": 211, "mean": 1e9 + 0.5, "std": 0.5}
    assert {name: table[name][0] for name in expected} == expected
    assert table.loc[1, ["mean", "min", "max", "std"]].isna().all()


@pytest.mark.on("local", "gcs", "minio")
def test_a_rerun_follows_edits_and_the_table_shrinks(small_pages, root):
    source = stored(counting(4, 8), 2, f"{root}/a")
    plan = af.plan.measure(source, f"{root}/t.parquet", block=2)
    assert plan.run().result == {"objects": 32}
    again = plan.run()
    assert (again.tasks_run, again.result, plan.verify().ok) == (0, {"objects": 32}, True)
    source[0, 0] = 2
    assert plan.run().tasks_run == 2
    source[1:] = 0
    plan.run()
    assert plan.output.select(["label", "size"]).to_pydict() == {"label": list(range(2, 9)), "size": [2] + [1] * 6}
    source[...] = 0
    assert plan.run().result == {"objects": 0}
    assert (plan.output.num_rows, plan.verify().ok) == (0, True)


def test_verify_finds_a_lost_part_and_a_run_brings_it_back(small_pages):
    plan = af.plan.measure(stored(counting(20), 4), "t.parquet")
    assert "a Parquet table" in plan.explain() + plan._repr_html_()
    plan.run()
    plan.clean()
    os.remove("t.parquet/part-000002.parquet")
    Path("t.parquet/part-000001.parquet.0123456789abcdef.__tmp").write_bytes(b"from a killed writer")
    assert plan.verify().problems == [f"missing: {os.path.abspath('t.parquet/part-000002.parquet')}"]
    plan.run()
    assert pd.read_parquet("t.parquet").label.tolist() == list(range(1, 21))


def test_other_data_is_safe_and_wrong_input_is_refused():
    labels = stored(counting(4), url="a.zarr")
    pd.DataFrame({"mine": [1]}).to_parquet("t.parquet")
    af.plan.copy(labels, "b.zarr").run()
    before = files()
    for source, target, options, message in [
        (labels, "t.parquet", {}, "holds a file"),
        (labels, "b.zarr", {}, "holds an array"),
        (labels, "a.zarr", {"overwrite": True}, "overlaps"),
        (labels.astype(float), "u", {}, "integer labels"),
        (labels, "u", {"intensity": np.ones(5)}, "shape"),
        (labels, "u", {"chunks": 2}, "writes a table"),
        (af.plan.measure(labels, "v"), "u", {}, "writes a table"),
    ]:
        with pytest.raises(af.PlanError, match=message):
            af.plan.measure(source, target, **options)
    assert files() == before
    af.plan.measure(labels, "t.parquet", overwrite=True).run()
    assert len(pd.read_parquet("t.parquet")) == 4


def test_large_chunks_fit_the_default_budget_and_a_refusal_names_one_that_works():
    labels = af.create("a.zarr", (2048, 4096, 4096), dtype="uint32", chunks=256)
    assert af.plan.measure(labels, "t", intensity=labels).task_count
    with pytest.raises(af.PlanError) as refusal:
        af.plan.measure(labels, "t", memory="64MiB")
    assert af.plan.measure(labels, "t", memory=str(refusal.value).split("'")[1]).task_count


@pytest.mark.parametrize("form", ["dict", "first", "last", "named"])
def test_several_channels_have_the_columns_of_each_alone(form):
    labels, image = noise((6, 6, 9), few=True), noise((3, 6, 6, 9), "uint16")
    intensity = {
        "dict": {"0": image[0], "1": stored(image[1], 4), "2": af.lazy(image[2])},
        "first": image,
        "last": np.moveaxis(image, 0, -1),
        "named": stored(np.moveaxis(image, 0, 1)[None], 4, dims="tzcyx"),
    }[form]
    plan = af.plan.measure(stored(labels, 3, dims="zyx"), "all.parquet", intensity=intensity, block=3)
    plan.run()
    ids = np.unique(labels[labels != 0])
    for number, channel in enumerate(image):
        for name, method in {"mean": np.mean, "min": np.min, "max": np.max, "std": np.std}.items():
            expected = [method(channel[labels == each]) for each in ids]
            assert plan.output[f"{name}_{number}"].to_pylist() == pytest.approx(expected)
    assert "mean" not in plan.output.column_names


def test_channels_on_no_clear_axis_or_of_one_name_are_refused():
    with pytest.raises(af.PlanError, match="share columns"):
        af.plan.measure(np.ones(3, int), "all.parquet", intensity={1: np.ones(3), "1": np.ones(3)})
    with pytest.raises(af.PlanError, match="name that axis 'c'"):
        af.plan.measure(np.ones((3, 3), int), "all.parquet", intensity=np.ones((3, 3, 3)))


@pytest.mark.parametrize(
    ("flags", "column"),
    [(["a.zarr"], "mean"), (["t=1.zarr"], "mean"), (["red=a.zarr", "green=t=1.zarr"], "mean_green")],
)
@pytest.mark.long
def test_the_command_takes_one_intensity_or_several_by_name(flags, column):
    for url in ("a.zarr", "t=1.zarr"):
        stored(np.array([2, 2, 4], "uint8"), url=url)
    python("-m", "arrayflow", "measure", "a.zarr", "all.parquet", *(f"--intensity={each}" for each in flags))
    assert pd.read_parquet("all.parquet")[column].tolist() == [2, 4]
