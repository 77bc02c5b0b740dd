"""What a release told its users to write, in its pages and its job files, runs on today's code."""

import os
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage as ndi
import tifffile
import xarray as xr

import arrayflow as af
from tests.compat.releases import files_with
from tests.datasets import OSTIA, assert_close, ostia, read
from tests.support import CHECKOUT, assert_same, downsampled, noise, python
from tests.test_docs import run_examples

pytestmark = pytest.mark.compat

Z, Y, X = np.ogrid[:20, :40, :50]
BALLS = np.minimum(*((Z - 10) ** 2 + (Y - 20) ** 2 + (X - middle) ** 2 for middle in (12, 37))) < 49
SCAN = (BALLS * 40000 + noise(BALLS.shape, "uint8")).astype("uint16")


@pytest.fixture(autouse=True)
def _todays_code(monkeypatch):
    assert Path(af.__file__).resolve().parent.parent == CHECKOUT
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))


@pytest.mark.parametrize(("release", "page"), files_with("^```python", "README.md", "pipelines/README.md", "docs/*.md"))
def test_the_examples_of_a_page_run(extracted, release, page):
    folder = extracted(release)
    assert page, "the release has no examples"
    # The examples' processes have this same environment and folder.
    python("-c", f"import arrayflow; assert arrayflow.__file__ == {af.__file__!r}, arrayflow.__file__")
    assert "Traceback" not in run_examples(folder / page)


def assert_two_balls(path):
    assert_same(af.open(path).read().astype("int32"), ndi.label(BALLS)[0])


def assert_two_crops(path):
    assert len(af.samples.open(path)) == 2


# A job that is not named here must still run, verify, and then have nothing to do.
ANSWERS = {
    "convert": lambda: assert_same(af.open("out/raw.precomputed").read()[..., 0].T, SCAN),
    "daily": lambda: assert_close(
        read("out/climatology.zarr")[["surface_temperature"]],
        ostia()[["surface_temperature"]].groupby("time.month").mean(),
    ),
    "demo": lambda: assert_two_crops("out/demo/crops"),
    "filter": lambda: assert_same(af.open("out/denoised.zarr").read(), ndi.median_filter(SCAN, 3)),
    "model": lambda: assert_two_balls("out/instances.zarr"),
    # Its mapping joins the two balls.
    "objects": lambda: np.testing.assert_equal(af.open("out/proofread.zarr").read()[10, 20, [0, 12, 37]], [0, 1, 1]),
    "pyramid": lambda: assert_same(af.open("out/thumbnail.zarr").read(), downsampled(SCAN, (4, 8, 8), "max")[0]),
    "rechunk": lambda: xr.testing.assert_identical(read("out/series.zarr"), ostia()),
    "segment": lambda: assert_two_balls("out/objects.zarr"),
}


@pytest.mark.parametrize(("release", "job"), files_with("^steps:", "configs/*.yaml"))
def test_a_job_file_runs(extracted, release, job):
    folder = extracted(release)
    assert job, "the release has no job files"
    os.makedirs("out/demo")
    for path in ("scan.tif", "out/demo/nuclei.tif"):
        tifffile.imwrite(path, SCAN, imagej=True, metadata={"axes": "ZYX"})
    os.symlink(OSTIA, "sst.nc")
    plan = af.plan.load(folder / job, {"SOURCE": "scan.tif", "DATASET": "sst.nc", "OUT": "out", "LEVELS": 2})
    assert plan.run().tasks_run > 0
    assert plan.verify().ok
    assert plan.run().objects_written == 0
    if answer := ANSWERS.get(Path(job).stem):
        answer()
