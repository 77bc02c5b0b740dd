"""`arrayflow runs`, and what `arrayflow info` says of unfinished outputs, levels and labels."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import tifffile
import xarray as xr
from typer.testing import CliRunner

import arrayflow as af
from arrayflow.cli.commands import app
from tests.support import counting, stored


def cli(*arguments, status=0):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def partly(url, *flags):
    return json.loads(cli("info", url, "--json", *flags))["partly_written"]


@pytest.fixture
def damaged():
    """A source with one chunk that does not decode, and a function that mends it."""
    array = stored(counting(8, 8), 2, "a.zarr", dims="yx")
    good = Path("a.zarr/c/1/1").read_bytes()
    Path("a.zarr/c/1/1").write_bytes(b"junk")
    return array, lambda: Path("a.zarr/c/1/1").write_bytes(good)


def test_runs_shows_the_latest_run_in_full(damaged):
    Path("job.yaml").write_text("steps: {cubes: {op: copy, source: a.zarr, target: out/b.zarr, block: 2}}")
    assert "no run is recorded" in cli("runs", "job.yaml")
    cli("run", "job.yaml", status=1)
    shown = cli("runs", "out/b.zarr")
    for text in ("failed: 15 of 16 tasks done, 1 failed", "step cubes: 15/16", "cubes [2:4, 2:4]: ", "Traceback"):
        assert text in shown
    assert cli("runs", "out") == cli("runs", "job.yaml") == shown
    damaged[1]()
    cli("run", "job.yaml")
    assert ("Traceback" in cli("runs", "out"), "Traceback" in cli("runs", "out", "--all")) == (False, True)
    assert cli("runs", "out").splitlines()[0].endswith("/out/b.zarr")
    first, second = json.loads(cli("runs", "out", "--json"))
    assert (first["failures"][0]["region"], second["report"]["tasks_run"]) == ([[2, 4], [2, 4]], 1)
    assert "check the path" in cli("runs", "absent", status=2)


def test_info_says_partly_written_until_a_run_has_finished(damaged):
    def copy(**options):
        with suppress(af.TaskError):
            af.plan.copy(damaged[0], "b.zarr", block=2, **options).run()

    copy()
    assert "only partly written: its run failed, with 15 of 16 tasks done" in cli("info", "b.zarr")
    copy(region=np.s_[4:])
    assert "15 of 16" in partly("b.zarr")
    damaged[1]()
    copy(region=np.s_[:4])
    assert (partly("b.zarr"), partly("a.zarr"), "partly written" in cli("info", "b.zarr")) == (None, None, False)


def test_info_names_a_part_that_no_region_covered():
    source = stored(counting(8, 8), 2, origin=(10, 0))
    af.plan.copy(source, "b.zarr", region=np.s_[:3]).run()
    assert partly("b.zarr") == "plans have written only regions of it, and not [13:18, 0:8]"
    af.open("b.zarr", "r+")[3:] = 1
    af.plan.copy(source[:2], af.create("mine.zarr", like=source)[:2]).run()
    assert partly("b.zarr") is partly("mine.zarr") is None


def test_info_sees_a_gap_through_any_level_a_dataset_and_many_runs(monkeypatch):
    af.plan.pyramid(counting(8, 8), "p.ome.zarr", levels=2, chunks=2, region=np.s_[:4]).run()
    af.plan.copy(xr.Dataset({"u": ("t", counting(4))}), "d.zarr", chunks={"t": 2}, region={"t": slice(2)}).run()
    for arguments in (["p.ome.zarr"], ["p.ome.zarr", "--level", "1"], ["p.ome.zarr/1"], ["d.zarr"]):
        assert "only regions" in partly(*arguments)
    monkeypatch.setattr("arrayflow.runtime.claims.KEPT", 2)
    for start in range(5):
        af.plan.copy(counting(6), "b.zarr", chunks=1, region=np.s_[start : start + 1]).run()
    assert partly("b.zarr").endswith("and not [5:6], as far as its last 2 runs show")


def test_a_plan_in_place_does_not_complete_an_output(damaged):
    with pytest.raises(af.TaskError):
        af.plan.copy(damaged[0], "b.zarr", block=2).run()
    af.plan.map_blocks(np.invert, "b.zarr", "b.zarr").run()
    assert partly("b.zarr") == "its run failed, with 15 of 16 tasks done"


@pytest.mark.on("gcs")
def test_what_cannot_be_read_hides_nothing_else(damaged, place):
    for name in ("b.zarr", "c.zarr", "locked/d.zarr"):
        with pytest.raises(af.TaskError):
            af.plan.copy(damaged[0], f"{place.url}/{name}").run()
    place.server.inject(403, "read", "b.zarr/_arrayflow/runs/", times=99)
    place.server.inject(403, "list", "locked", times=99)
    with pytest.warns(UserWarning, match="is left out.*403"):
        assert [run.steps[0].target for run in af.runs(place.url)] == [f"{place.url}/c.zarr"]
    assert partly(f"{place.url}/locked/d.zarr") == "a run that writes it has not finished"


def test_info_knows_an_unfinished_image_and_dataset(damaged):
    data = xr.Dataset({"u": xr.open_dataarray("a.zarr", engine="arrayflow"), "v": (("y", "x"), counting(8, 8))})
    plans = [af.plan.pyramid(damaged[0], "p.ome.zarr", levels=2), af.plan.copy(data, "d.zarr")]
    for plan in plans:
        with pytest.raises(af.TaskError):
            plan.run()
    for url in ("p.ome.zarr", "p.ome.zarr/1", "d.zarr", "d.zarr/v"):
        assert "only partly written: its run failed" in CliRunner().invoke(app, ["info", url]).output
    damaged[1]()
    af.plan.together(*plans).run()
    assert [partly(url) for url in ("p.ome.zarr", "p.ome.zarr/1", "d.zarr", "d.zarr/v")] == [None] * 4


def test_info_lists_levels_and_labels():
    af.plan.pyramid(counting(8, 8), "p.ome.zarr", levels=3, voxel_size=0.5).run()
    af.plan.overlay(counting(8, 8) % 2, "p.ome.zarr", name="cells").run()
    shown = cli("info", "p.ome.zarr")
    assert "level 2      (2, 2), voxel size (2.0, 2.0)\nlabels       cells" in shown
    with tifffile.TiffWriter("a.tif") as file:
        file.write(counting(32, 32), subifds=1)
        file.write(counting(16, 16), subfiletype=1)
    facts = json.loads(cli("info", "a.tif", "--json"))
    assert ([level["shape"] for level in facts["levels"]], facts["labels"]) == ([[32, 32], [16, 16]], [])
