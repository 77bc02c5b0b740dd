"""How a job file is read: its YAML, the forms of a source, and its schema."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import tifffile
import xarray as xr

import arrayflow as af
from arrayflow.plan.jobs.reading import read_yaml
from tests.support import CHECKOUT, assert_same, counting, stored

VALUES = counting(2, 6, 8)


def load(**steps):
    Path("job.yaml").write_text("steps:\n" + "".join(f"  {name}: {{{step}}}\n" for name, step in steps.items()))
    return af.plan.load("job.yaml")


def read(text):
    Path("job.yaml").write_text(text)
    return read_yaml("job.yaml", {"DAY": "2024-01-31", "N": "3"})


@pytest.mark.parametrize("head", ["", "%YAML 1.1\n---\n"])
def test_scalars_are_decimal_numbers_or_else_text(head):
    numbers = {"1e3": 1000.0, "010": 10, "1_000": 1000, ".5e3": 500.0, "-.inf": -np.inf, "${N}": 3, "TRUE": True}
    texts = ["no", "on", "10:20", "2024-01-31", "2024-01-31T10:00:00", "0x1F", "0o7", "0b1", "1_", "1_2.5", "="]
    found = read(head + "".join(f"- {each}\n" for each in [*numbers, *texts, "${DAY}"]))
    assert repr(found) == repr([*numbers.values(), *texts, "2024-01-31"])


def test_braces_may_be_written_tightly():
    found = read('{a:[1, 2], b:, 0:{c: d}, "e":{"f":1}, g: s3://h/i, j: [1:2, 3:], k: 4:, l:}')
    assert found == {"a": [1, 2], "b": None, 0: {"c": "d"}, "e": {"f": 1}, "g": "s3://h/i"} | {
        "j": ["1:2", "3:"],
        "k": "4:",
        "l": None,
    }


def test_a_merged_key_may_be_replaced_but_no_key_given_twice():
    assert read("a: &a {p: 1, q: ${N}}\nb: {<<: *a, p: 2}")["b"] == {"p": 2, "q": 3}
    with pytest.raises(af.ConfigError, match=r"^line 2, column 1: this key is given twice; keep one$"):
        read("1: secret\n01: secret")


def test_a_file_over_the_size_limit_is_refused():
    with pytest.raises(af.ConfigError, match="limit of 1 MiB"):
        read("#" * 2**20 + "\n")


@pytest.mark.parametrize(
    ("select", "key"),
    [
        ('{c: 1, y: "1:5"}', np.s_[1, 1:5]),
        ("{x: 1:7:2, c: -1}", np.s_[-1, :, 1:7:2]),
        ('{y: "::-1", 2: [5, 0, 5]}', np.s_[:, ::-1, [5, 0, 5]]),
        ("{}", ...),
    ],
)
@pytest.mark.parametrize("path", ["a.zarr", "step:raw"])
def test_select_takes_what_numpy_does(path, select, key):
    stored(VALUES, 4, "a.zarr", dims="cyx")
    raw = "op: copy, source: a.zarr, target: raw.zarr"
    load(part=f"op: copy, source: {{path: {path}, select: {select}}}, target: part.zarr", raw=raw).run()
    assert_same(af.open("part.zarr").read(), VALUES[key])


def test_a_level_and_a_series_go_wherever_an_array_does():
    af.plan.pyramid(stored(VALUES, dims="cyx"), "p.zarr", levels=2, factors=[1, 2, 2], method="stride").run()
    small = VALUES[0, ::2, ::2]
    with tifffile.TiffWriter("two.tif") as file:
        file.write(np.zeros((5, 5), "int32"))
        file.write(small % 4, photometric="minisblack")
    level, series = "{path: p.zarr, level: 1, select: {c: 0}}", "{path: two.tif, series: 1}"
    load(
        listed=f"op: map_blocks, function: 'numpy:add', source: [{level}, {series}], target: sum.zarr",
        masked=f"op: copy, source: {level}, mask: {series}, target: masked.zarr",
        beside="op: copy, source: {path: two.tif, select: {0: 1}}, series: 1, target: row.zarr",
    ).run()
    assert_same(af.open("sum.zarr").read(), small + small % 4)
    assert_same(af.open("masked.zarr").read(), np.where(small % 4, small, 0))
    assert_same(af.open("row.zarr").read(), small[1] % 4)


@pytest.mark.on("moto")
def test_a_part_of_a_remote_source_is_opened_with_the_jobs_credentials(place):
    stored(VALUES, url=f"{place.url}/a", storage_options=place.options)
    step = {"op": "copy", "source": {"path": f"{place.url}/a", "select": {0: 1}}, "target": "b.zarr"}
    text = json.dumps({"storage_options": place.options, "steps": {"s": step}})
    Path("job.yaml").write_text(text.replace('"0": 1', "0: 1"))
    af.plan.load("job.yaml").run()
    assert_same(af.open("b.zarr").read(), VALUES[1])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{path: a.zarr, levl: 1}", "steps.s.source.levl: unknown key; did you mean 'level'?"),
        ("{level: 1}", "steps.s.source.path: this key is missing"),
        ("{path: [a.zarr]}", "steps.s.source.path: it should be one path"),
        ("{path: a.zarr, level: top}", "steps.s.source.level: 'top' is wrong here"),
        ("{path: a.zarr, select: [1]}", "steps.s.source.select: it should be a dict by axis name"),
        ("{path: a.zarr, select: {y: 1-3}}", "steps.s.source.select.y: '1-3' is wrong here"),
        ("{path: a.zarr, select: {y: '::0'}}", "a step other than 0"),
        ("{path: a.zarr, select: {y: true}}", "True is wrong here"),
        ("{path: a.zarr, select: {yy: 1}}", "which the array does not have; did you mean 'y'?"),
        ("{path: a.zarr, select: {y: [0, 6]}}", "steps.s: select takes the index 6 of the axis 'y', which has 6"),
        ("{path: a.zarr, select: {y: '7:9'}}", "select takes nothing of the axis 'y'"),
        ("{path: a.npy, select: {y: 1}}", "axes have no names; use numbers"),
        ("{path: 'step:raw', level: 1}", "steps.s.source.level: a step gives only its first array"),
        ("{path: 'step:rav', select: {y: 1}}", "no step 'rav'; did you mean 'raw'?"),
        ("{path: 'step:s', select: {y: 1}}", "circle: s -> s"),
        ("{path: 'step:table', select: {y: 1}}", "the step 'table' writes a dataset or a table"),
        ("3", "3 is wrong here: it should be a path, 'step:NAME', {path: ...} or a list"),
    ],
)
def test_a_wrong_source_is_explained(source, message):
    stored(VALUES, 4, "a.zarr", dims="cyx")
    np.save("a.npy", VALUES)
    with pytest.raises(af.ConfigError) as raised:
        load(
            raw="op: copy, source: a.zarr, target: raw.zarr",
            table="op: measure, source: a.zarr, target: t.parquet",
            s=f"op: copy, source: {source}, target: b.zarr",
        )
    assert message in str(raised.value)


def test_a_part_of_a_step_that_writes_a_dataset_is_refused():
    xr.Dataset({"v": ("t", [1, 2])}).to_netcdf("a.nc", engine="h5netcdf")
    with pytest.raises(af.ConfigError, match="writes a dataset"):
        load(a="op: copy, source: a.nc, target: a", b="op: copy, source: {path: step:a, select: {t: 0}}, target: b")


def test_a_step_that_is_only_taken_after_still_runs():
    stored(VALUES, 4, "a.zarr")
    model = "op: copy, source: a.zarr, target: model.zarr, chunks: 3"
    load(b="op: copy, source: a.zarr, target: b.zarr, like: step:model", model=model).run()
    assert af.open("b.zarr").chunks == af.open("model.zarr").chunks
    assert_same(af.open("model.zarr").read(), VALUES)


def test_loosely_typed_keywords_mean_what_they_do_in_python():
    values = stored(np.array([1, np.nan, 3, 5], "float32"), url="f.zarr")
    labels = stored(counting(4), url="l.zarr")
    af.plan.together(
        af.plan.downsample(values, "down.zarr", factors=2, nodata=np.nan),
        af.plan.relabel(labels, "new.zarr", mapping={2: 7}),
        af.plan.map_blocks(np.negative, labels, "minus.zarr", version=1.5),
    ).run()
    job = load(
        down="op: downsample, source: f.zarr, target: down.zarr, factors: 2, nodata: nan",
        new="op: relabel, source: l.zarr, target: new.zarr, mapping: {'2': 7}",
        minus="op: map_blocks, function: 'numpy:negative', source: l.zarr, target: minus.zarr, version: 1.5",
    )
    assert job.run().tasks_run == 0


def test_a_target_cannot_be_a_step():
    with pytest.raises(af.ConfigError, match=r"steps\.s\.target: this is a path or URL, not another step"):
        load(s="op: copy, source: a.zarr, target: step:t")


@pytest.mark.parametrize(
    ("step", "fits"),
    [
        ({"op": "measure", "source": "a.zarr"}, True),
        ({"op": "measure", "labels": {"path": "a.zarr", "level": 0, "select": {"c": 1, "y": "1:3", "x": [0]}}}, True),
        ({"op": "median", "source": "a.zarr", "size": {"y": "${N:-3}"}, "mask": None}, True),
        ({"op": "measure"}, False),
        ({"op": "measure", "source": "a.zarr", "labels": "a.zarr"}, False),
        ({"op": "measure", "source": {"path": "a.zarr", "lvl": 0}}, False),
        ({"op": "median", "source": "a.zarr"}, False),
        ({"op": "median", "source": "a.zarr", "size": True}, False),
        ({"op": "append", "source": "a.zarr"}, False),
        ({"op": "segment", "source": "a.zarr", "ids": "random"}, False),
    ],
)
def test_the_schema_and_the_loader_agree(step, fits):
    stored(VALUES, 4, "a.zarr", dims="cyx")
    job = {"steps": {"s": step | {"target": "b"}}}
    assert jsonschema.Draft202012Validator(af.plan.job_schema()).is_valid(job) == fits
    Path("job.yaml").write_text(json.dumps(job))
    if fits:
        assert af.plan.load("job.yaml").task_count > 0
    else:
        with pytest.raises(af.ConfigError, match=r"steps\.s\.\w+"):
            af.plan.load("job.yaml")


def test_the_example_jobs_fit_the_schema():
    schema = af.plan.job_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    variables = {"SOURCE": "a.tif", "DATASET": "a.nc"}
    jobs = [read_yaml(str(path), variables) for path in (CHECKOUT / "configs").glob("*.yaml")]
    assert {jsonschema.Draft202012Validator(schema).is_valid(job) for job in jobs} == {True}
