"""A rerun repairs what the first release made of files that it misread, and leaves the rest done."""

import contextlib
import json
import os
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import xarray as xr

import arrayflow as af
from tests.compat.misread import MISPLACED, RIGHT, WRONG
from tests.compat.releases import RELEASES, search_path
from tests.datasets import PACKED
from tests.datasets.test_cells import model
from tests.datasets.test_many_files import day, days, save
from tests.files import geotiff, netcdf, ome_labels, ome_zarr
from tests.support import noise, python, stored

pytestmark = [pytest.mark.compat, pytest.mark.filterwarnings("ignore::UserWarning")]


def write_sources():
    values, grey = noise((8, 8)), {"photometric": "minisblack"}
    gaps = np.where(values < 60, -9999, values.astype("i2"))
    days(range(3))
    for n in range(2):
        save(day(n), f"packed/{n}.nc", encoding={"tas": PACKED | {"add_offset": 280.0 + n}})
    ome_zarr("labels.zarr", values, "yx", image_label={})
    ome_labels(ome_zarr("image.zarr", values, "yx"), "cells", values, "yx")
    netcdf("gaps.nc", gaps.astype("f4"), fill=-9999)
    netcdf("whole.nc", values.astype("i2"), fill=-9999)
    netcdf("plain.nc", values.astype("i2"))
    netcdf("default.nc", np.where(gaps < 0, -32767, gaps))
    netcdf("range.nc", values.astype("i2"), scale_factor=0.1, valid_range=np.array([0, 100], "i2"))
    netcdf("flags.nc", values % 3, flag_values=np.arange(3, dtype="u1"))
    geotiff("nodata.tif", gaps, nodata=-9999)
    geotiff("placed.tif", values)
    model().assign_coords(lon=("lon", [177.0, 179, -179, -177][::-1], {"units": "degrees_east"})).roll(
        lon=1, roll_coords=True
    ).to_netcdf("model.nc")
    triangles = {"v": ("cell", np.ones(4)), "corners": (("cell", "nv"), np.ones((4, 3)))}
    xr.Dataset(triangles, {"cell": ("cell", np.arange(4.0), {"bounds": "corners"})}).to_netcdf("cells.nc")
    for count in (5, 5, 2):
        tifffile.imwrite("batches.tif", noise((count, 6, 7)), append=True, **grey)
    tifffile.imwrite(
        "imagej.tif", noise((6, 8, 8)), imagej=True, resolution=(4, 4), metadata={"axes": "ZYX", "unit": "um"}
    )
    tifffile.imwrite("flim.ome.tif", noise((6, 8, 8)), metadata={"axes": "HYX"}, **grey)
    nibabel.save(nibabel.Nifti1Image(noise((4, 5, 6)), np.diag([-2, 2, 3, 1])), "flipped.nii")
    stored(noise((8, 8, 8)), url="mixed.zarr", dims="zyx", voxel_size=(1, 250, 250), units=("um", "nm", "nm"))
    Path("slices").mkdir()
    for number in (30, 20, 10):
        tifffile.imwrite(f"slices/z_-{number}.tif", values + number)


@pytest.fixture(scope="module")
def folder(extracted, tmp_path_factory):
    with contextlib.chdir(root := tmp_path_factory.mktemp("misread")):
        write_sources()
    python(
        "-m", "tests.compat.misread", cwd=root, env={**os.environ, "PYTHONPATH": search_path(extracted(RELEASES[0]))}
    )
    return root


def contents(root):
    """All the data and metadata of an output, without our records of runs."""
    paths = (path for path in Path(root).rglob("*") if path.is_file() and "_arrayflow" not in path.parts)
    is_json = {"zarr.json", ".zattrs", ".zarray", ".zmetadata", "attributes.json", "info"}
    found = {str(path.relative_to(root)): path.read_bytes() for path in paths}
    return {
        name: json.dumps(json.loads(data), sort_keys=True) if Path(name).name in is_json else data
        for name, data in found.items()
    }


@pytest.mark.parametrize("name", WRONG | MISPLACED | RIGHT)
def test_a_rerun_gives_what_a_first_run_does(folder, monkeypatch, name):
    monkeypatch.chdir(folder / name)
    build = (WRONG | MISPLACED | RIGHT)[name]
    build("new").run()
    assert name in RIGHT or contents("out") != contents("new")
    is_done = build("out").status().done == build("out").task_count
    report = build("out").run()
    assert contents("out") == contents("new")
    assert (report.tasks_run == 0) == is_done == (name not in WRONG)
    assert build("out").run().tasks_run == 0
    assert build("out").verify().ok


def test_nothing_else_is_replaced_without_overwrite(extracted):
    geotiff("a.tif", noise((8, 8), "i2"), nodata=-9999)
    geotiff("b.tif", noise((8, 8), "i2"), nodata=-9999)
    stored(noise((8, 8)), url="plain.zarr")
    program = """
import arrayflow as af
af.plan.copy("a.tif", "copy").run()
af.plan.segment("a.tif", "ids").run()
af.plan.downsample("plain.zarr", "half", factors=2).run()
af.plan.overlay(af.plan.segment("a.tif", "cells"), af.plan.pyramid("a.tif", "image", levels=2), name="mine").run()
"""
    python("-c", program, env={**os.environ, "PYTHONPATH": search_path(extracted(RELEASES[0]))})
    for build in (
        lambda: af.plan.copy("b.tif", "copy"),
        lambda: af.plan.copy("a.tif", "copy", chunks=4),
        lambda: af.plan.copy("a.tif", "ids"),
        lambda: af.plan.downsample("plain.zarr", "half", factors=4),
        lambda: af.plan.downsample("plain.zarr", "half", factors=(1, 2)),
    ):
        with pytest.raises(af.PlanError, match="overwrite=True"):
            build()
    labels = contents("image/labels")
    af.plan.pyramid("a.tif", "image", levels=2).run()
    assert (af.open("image").fill_value, contents("image/labels")) == (-9999, labels)
