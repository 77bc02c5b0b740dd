import inspect
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage as ndi
import tifffile
import zarr
from typer.testing import CliRunner

import arrayflow as af
from arrayflow.cli.commands import app
from arrayflow.plan.request import Options
from tests.datasets import OSTIA
from tests.support import assert_same, counting, downsampled, files, noise, outside_data, python, read_by_all, stored

JOB = """
steps:
  nuclei: {op: segment, source: "step:smooth", target: out/labels.zarr, threshold: 1.3e2}
  raw:    {op: copy, source: scan.tif, target: out/raw.zarr, chunks: [4, 8, 8], memory: 512 mb}
  scales: {op: pyramid, source: "step:raw", target: out/raw.ome.zarr, levels: 3, factors: {y: 2, x: 2}}
  smooth: {op: map_blocks, function: "mylab.filters:denoise", source: "step:raw", target: out/smooth.zarr, halo: 1,
           kwargs: {size: 3}}
"""


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def cli(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.parametrize(
    "flags", ["", "--engine dask --workers 2", "--scheduler", "--engine beam -- --runner=FnApiRunner"]
)
@pytest.mark.long
def test_a_job_runs_on_each_engine(flags, request):
    values = noise((10, 20, 24))
    tifffile.imwrite("scan.tif", values)
    Path("mylab").mkdir()
    Path("mylab/filters.py").write_text(
        "import scipy.ndimage as n\ndef denoise(x, size): return n.uniform_filter(x, size)"
    )
    Path("job.yaml").write_text("\N{BYTE ORDER MARK}" + JOB.replace("\n", "\r\n"))
    if flags == "--scheduler":  # Its workers cannot import mylab.
        flags += " " + request.getfixturevalue("dask_client").scheduler.address
    done = python("-m", "arrayflow", "run", "job.yaml", "--json", *flags.split())
    labels, count = ndi.label(ndi.uniform_filter(values, 3) >= 130)
    assert json.loads(done.stdout)["results"] == {"nuclei": {"objects": count}}
    assert_same(read_by_all("out/labels.zarr"), labels.astype("uint32"))
    assert af.open("out/raw.ome.zarr", level=2).shape == (10, 5, 6)
    assert python("-m", "arrayflow", "run", "job.yaml").stdout.startswith("0 tasks run")


def test_plan_status_verify_and_info():
    stored(counting(4, 6), 2, "a.zarr", dims="yx", attrs={"note": "[bold]text[/bold]"})
    Path("job.yaml").write_text("steps: {b: {op: copy, source: a.zarr, target: b.zarr, region: {x: 2:06}}}")
    assert cli("plan", "job.yaml").stdout == af.plan.load("job.yaml").explain() + "\n"
    assert json.loads(cli("plan", "job.yaml", "--json").stdout)["task_count"] == 4
    assert cli("status", "job.yaml").stdout == "0 done, 0 stale, 4 missing\n"
    assert not Path("b.zarr").exists()
    assert [cli(command, "job.yaml").exit_code for command in ("verify", "run", "verify")] == [1, 0, 0]
    facts = json.loads(cli("info", "b.zarr", "--json").stdout)
    assert (facts["shape"], facts["dtype"], facts["chunks"], facts["dims"]) == ([4, 6], "int32", [2, 2], ["y", "x"])
    assert "[bold]text[/bold]" in cli("info", "b.zarr").stdout


def step(fields, op="copy", source="a.zarr", target="b.zarr"):
    return f"steps:\n  s: {{op: {op}, source: '{source}', target: '{target}', {fields}}}"


@pytest.mark.parametrize(
    ("job", "status", "message"),
    [
        (step("", source="absent.zarr"), 2, "absent.zarr does not exist"),
        (step("chunks: [2, 2, 2]"), 2, "steps.s: chunks=[2, 2, 2] has 3 values, but the array has 2 axes"),
        (step("factors: 0", "downsample"), 2, "factors takes whole numbers of at least 1"),
        (step("treshold: 3", "segment"), 2, "steps.s.treshold: unknown key; did you mean 'threshold'?"),
        (
            "steps: {s: {op: copy, sorce: a.zarr, target: b.zarr}}",
            2,
            "steps.s.sorce: unknown key; did you mean 'source'?",
        ),
        ("step: {}", 2, "step: unknown key; did you mean 'steps'?"),
        ("steps: {s: {op: copy, target: b.zarr}}", 2, "steps.s.source: this key is missing"),
        (step("", "segmnt"), 2, "did you mean 'segment'?"),
        (step("chunks: [2, x]"), 2, "steps.s.chunks: 'x' is wrong here"),
        (step("levels: true", "pyramid"), 2, "steps.s.levels"),
        (step("", target="theirs.zarr"), 2, "overwrite=True"),
        (step("", source="step:t"), 2, "no step 't'"),
        (step("", source="step:s"), 2, "circle: s -> s"),
        (step("chunks: 2, chunks: 3"), 2, "'chunks' is given twice"),
        (step("function: 'no_such_module:f'", "map_blocks"), 2, "cannot import 'no_such_module'"),
        (step("function: 'numpy:negatve'", "map_blocks"), 2, "did you mean 'negative'?"),
        (step("function: 'numpy:ravel'", "map_blocks"), 1, "returned shape (4,)"),
        (step("function: 'math:sqrt'", "map_blocks"), 1, "s [0:2, 0:2]"),
        (step("", target="${UNSET_NAME}/b.zarr"), 2, "line 2: UNSET_NAME is not set"),
        (step("", target="${a b}"), 2, "write a variable as"),
        ("", 2, "starts with 'steps:'"),
        ("steps: {}", 2, "steps"),
        ("steps: [", 2, "line 1"),
        ("steps:\n\ts: {}", 2, "line 2, column 1: this line has a tab"),
        ("steps: !!python/name:os.getcwd", 2, "not valid YAML"),
        ("steps: \0", 2, "not text"),
        pytest.param("steps: " + "[" * 5000, 2, "nested", id="deep"),
        pytest.param(
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
            2,
            "aliases",
            id="wide",
        ),
    ],
)
def test_bad_input_gives_one_message_and_changes_nothing(job, status, message):
    stored(counting(4, 6), 2, "a.zarr")
    stored(counting(4, 6), 2, "theirs.zarr")
    Path("job.yaml").write_text(job)
    before = files()
    result = cli("run", "job.yaml")
    assert (result.exit_code, result.stdout, result.stderr.count("error:")) == (status, "", 1)
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert files().items() >= before.items()
    assert status == 1 or files() == before


@pytest.mark.parametrize(
    "arguments",
    [
        "run absent.yaml",
        "run job.yaml job.yaml",
        "run job.yaml --engine spark",
        "run job.yaml --engine local -- --runner=X",
        "info absent",
        "run",
    ],
)
def test_wrong_calls(arguments):
    np.save("a.npy", counting(2))
    Path("job.yaml").write_text(step("", source="a.npy"))
    assert cli(*arguments.split()).exit_code == 2


def test_job_keys_are_the_builders_keywords():
    step = af.plan.job_schema()["properties"]["steps"]["additionalProperties"]
    steps = {each["if"]["properties"]["op"]["const"]: each["then"] for each in step["allOf"]}
    assert set(steps) >= set(af.plan.__all__) - {"job_schema", "load", "store", "together"}
    for op, schema in steps.items():
        keywords = {*inspect.signature(getattr(af.plan, op)).parameters, *Options.__annotations__}
        keys = set(schema["properties"]) - {"op", "function", "source", "labels", "target"}
        assert keys == keywords - {"fn", "source", "labels", "target", "options"}


def test_a_folder_of_slices_becomes_sharded_ome_zarr_in_one_command():
    from ome_zarr_models import open_ome_zarr

    command = ["convert", str(outside_data("flyem") / "slices"), "a.ome.zarr", "--chunks", "64", "--shards", "128"]
    command += ["--voxel-size", "10", "--units", "nanometer", "--json"]
    reports = [json.loads(CliRunner().invoke(app, command).stdout) for _ in range(2)]
    assert reports[0]["tasks_run"] > reports[1]["tasks_run"] == 0
    assert read_by_all("a.ome.zarr/0").sum() == 2_031_651_896
    last = af.open("a.ome.zarr", level=-1)
    assert (last.shape, last.shards, last.voxel_size, last.dims) == ((63,) * 3, (128,) * 3, (40,) * 3, tuple("zyx"))
    assert open_ome_zarr(zarr.open_group("a.ome.zarr", mode="r"))


def test_convert_copies_and_names_a_bad_flag():
    stored(counting(4, 5, 6), url="a.zarr")
    assert CliRunner().invoke(app, ["convert", "a.zarr", "b.n5", "--chunks", "2,3,4"]).exit_code == 0
    assert (af.open("b.n5").format, af.open("b.n5").chunks) == ("n5", (2, 3, 4))
    done = CliRunner().invoke(app, ["convert", "a.zarr", "c.n5", "--chunks", "2x3"])
    assert (done.exit_code, "--chunks takes numbers" in done.stderr) == (2, True)


def test_one_liners_equal_their_builders():
    values = noise((6, 8, 10))
    stored(values, 4, "a.zarr", dims="zyx")
    for line in (
        "copy a.zarr copy.zarr --chunks z=-1,x=2 --region 0:6,0:8,2:4 --dtype uint16",
        "downsample a.zarr down.zarr --factors y=2,x=2 --method max",
        "pyramid a.zarr p.zarr --levels 2 --engine beam -- --runner=FnApiRunner",
        "segment p.zarr labels.zarr --level 0 --threshold 2e2 --connectivity 26",
        "reduce a.zarr sum.zarr --dim z,2 --method sum",
        f"append {OSTIA} t.zarr",
        "reduce t.zarr months.zarr --by time.month --variables surface_temperature",
        "preview p.zarr labels.zarr -o a.png --at z=1",
        "segment a.zarr never.zarr --explain",
    ):
        assert cli(*line.split()).exit_code == 0, line
    assert af.open("copy.zarr").chunks == (6, 4, 2)
    assert_same(read_by_all("copy.zarr"), np.pad(values[..., 2:4].astype("u2"), ((0, 0), (0, 0), (2, 6))))
    assert_same(read_by_all("down.zarr"), downsampled(values, (1, 2, 2), "max")[0])
    assert_same(read_by_all("labels.zarr"), ndi.label(values >= 200, np.ones((3, 3, 3)))[0].astype("u4"))
    assert_same(read_by_all("sum.zarr"), values.sum((0, 2)))
    assert json.loads(cli("info", "months.zarr", "--json").stdout)["variables"]["month"]["sizes"] == {"month": 12}
    assert (Path("a.png").exists(), Path("never.zarr").exists()) == (True, False)


def test_variables_are_values_and_never_yaml(monkeypatch):
    stored(counting(4, 6), 2, "007", format="zarr3")
    for name, value in {"IN": "007", "N": "3", "NOTE": "a, b: {c} # ${N}", "EMPTY": ""}.items():
        monkeypatch.setenv(name, value)
    attrs = """attrs: {note: ${NOTE}, text: "${N}", real: ${X:-1e3}, plain: '$${N} $5', default: ${EMPTY:-a b}}"""
    Path("job.yaml").write_text(
        "# ${UNSET}\n"
        f"steps: {{s: {{op: copy, source: ${{IN}}, target: ${{OUT:-b}}.zarr, chunks: [${{N}}, 2], {attrs}}}}}"
    )
    af.plan.load("job.yaml").run()
    assert dict(af.open("b.zarr").attrs) == {
        "note": "a, b: {c} # ${N}",
        "text": "3",
        "real": 1000,
        "plain": "${N} $5",
        "default": "a b",
    }
    assert af.plan.load("job.yaml", {"N": 1, "OUT": "c"}).output.chunks == (1, 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("memory", ["512MB", "512 mib", "5e8"])
def test_a_job_from_another_editor_means_the_same(encoding, memory):
    stored(counting(2000), 10, "a.zarr")
    Path("job.yaml").write_text(step(f"chunks: 1e3, memory: {memory}"), encoding, newline="\r\n")
    assert af.plan.load("job.yaml").output.chunks == (1000,)
