"""Runs the programs in pipelines/ and the jobs in configs/."""

import json
import os
import re
import runpy
import socket
import sys

import apache_beam as beam
import jsonschema
import numpy as np
import pytest
import scipy.ndimage as ndi
import tifffile
import xarray as xr
import yaml

import arrayflow as af
from arrayflow.formats.precomputed.meshes import Meshes
from arrayflow.stores import open_store
from tests.datasets import OSTIA, assert_close, ostia, read
from tests.support import CHECKOUT, assert_same, downsampled, noise, outside_data, python, read_by_all
from tests.xarray.cases import assert_equal_to_rounding, weather

SCAN = ndi.uniform_filter(noise((20, 40, 50), "uint16"), 3)
BEAM_JOBS = {
    "pyramid": "scan.tif out --levels 2 --chunk 16",
    "segment": "scan.tif out --threshold 36000",
    "rechunk": "sst.nc out --chunks time=-1,latitude=8",
    "evaluate": "forecast.zarr truth.zarr out",
    "mixed": "scan.tif out --step 1000",
}
DATAFLOW = "--runner=DataflowRunner --dry_run=True --no_auth --project=some-project --region=europe-west1 --temp_location=gs://bucket/temp"
DATAFLOW += " --staging_location=gs://bucket/staging --sdk_location=container --sdk_container_image=image:1"


@pytest.fixture(autouse=True)
def _inputs(_own_folder, monkeypatch):
    tifffile.imwrite("scan.tif", SCAN, imagej=True, metadata={"axes": "ZYX"})
    os.symlink(OSTIA, "sst.nc")
    monkeypatch.setenv("SOURCE", "scan.tif")


def forecasts():
    """They forecast no change, and the last two reach past the end of the truth."""
    truth = weather(60, "1D")[["t", "u"]].rename(lat="latitude", lon="longitude")
    return truth.expand_dims(lead=np.arange(3) * np.timedelta64(1, "D").astype("m8[ns]"), axis=1), truth


def run(monkeypatch, name, *flags):
    for data, url in zip(forecasts(), ("forecast.zarr", "truth.zarr"), strict=True) if name == "evaluate" else ():
        af.plan.copy(data, url, chunks={"time": 8}).run()
    monkeypatch.setattr(sys, "argv", [name, *BEAM_JOBS[name].split(), *flags])
    runpy.run_path(str(CHECKOUT / "pipelines" / f"beam_{name}.py"), run_name="__main__")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("name", BEAM_JOBS)
def test_a_beam_job_runs_on_the_local_runner(monkeypatch, name):
    run(monkeypatch, name)
    if name == "pyramid":
        assert_same(read_by_all("out/1"), downsampled(SCAN, (2, 2, 2), "mean")[0])
    elif name == "segment":
        assert_same(read_by_all("out"), ndi.label(SCAN >= 36000)[0].astype("uint32"))
    elif name == "rechunk":
        xr.testing.assert_identical(read("out"), ostia())
    elif name == "evaluate":
        found = xr.open_zarr("out", decode_timedelta=True).load()
        assert_equal_to_rounding(
            found, runpy.run_path(str(CHECKOUT / "pipelines/beam_evaluate.py"))["scores"](*forecasts())
        )
        # White noise of spread 1 is forecast exactly for now, and not at all for later.
        np.testing.assert_allclose([found.u_rmse, found.u_acc], [[0, 2**0.5, 2**0.5], [1, 0, 0]], atol=0.1)
    else:
        edges = ndi.gaussian_gradient_magnitude(SCAN.astype("float32"), 1)
        assert_same(read_by_all("out/edges.ome.zarr/0"), edges)
        counted = dict(np.loadtxt("out/histogram.csv", int, delimiter=",", skiprows=1))
        assert counted == dict(zip(*np.unique(edges // 1000 * 1000, return_counts=True), strict=True))


@pytest.mark.long
@pytest.mark.parametrize("name", BEAM_JOBS)
def test_its_dataflow_graph_builds_with_no_network(monkeypatch, name):
    from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner

    runners, calls, build = [], [], DataflowRunner.run_pipeline

    def refuse(*args, **_):
        calls.append(args)
        raise OSError("the test has no network")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(DataflowRunner, "run_pipeline", lambda self, *args: runners.append(self) or build(self, *args))
    run(monkeypatch, name, *DATAFLOW.split())
    graph = runners[0].proto_pipeline
    assert not calls
    assert "beam:requirement:pardo:splittable_dofn:v1" in graph.requirements
    assert all(b"image:1" in each.payload for each in graph.components.environments.values())
    assert graph.ByteSize() < 2**20


def test_the_image_has_the_beam_that_the_tests_run():
    assert f"ARG BEAM={beam.__version__}\n" in (CHECKOUT / "pipelines" / "Dockerfile").read_text()


@pytest.mark.long
@pytest.mark.parametrize("cluster", ["local", "scheduler"])
def test_a_cluster_script_runs_a_job(request, cluster):
    argument = "--workers=2" if cluster == "local" else request.getfixturevalue("dask_client").scheduler.address
    python(CHECKOUT / "pipelines" / f"dask_{cluster}.py", CHECKOUT / "configs" / "filter.yaml", argument)
    assert_same(read_by_all("out/denoised.zarr"), ndi.median_filter(SCAN, 3))


@pytest.mark.long
def test_every_kind_of_work_has_a_job_that_runs_and_fits_the_schema():
    schema, ops = json.loads((CHECKOUT / "configs" / "job.schema.json").read_text()), set()
    jsonschema.Draft202012Validator.check_schema(schema)
    for path in sorted((CHECKOUT / "configs").glob("*.yaml")):
        job = yaml.safe_load(re.sub(r": 1e2", ": 100", path.read_text()))  # PyYAML alone reads that as text.
        jsonschema.validate(job, schema)
        ops |= {step["op"] for step in job["steps"].values()}
        if path.stem != "demo":
            af.plan.load(path, {"DATASET": "sst.nc", "THRESHOLD": 36000, "LEVELS": 2}).run()
    assert ops == set(schema["properties"]["steps"]["additionalProperties"]["properties"]["op"]["enum"])
    assert_same(af.open("out/raw.precomputed").read()[..., 0].T, SCAN)
    assert_close(
        read("out/climatology.zarr")[["surface_temperature"]],
        ostia()[["surface_temperature"]].groupby("time.month").mean(),
    )
    for wrong in ({"op": "segment", "treshold": 1}, {"op": "copy", "chunks": "many"}, {"op": "append"}, {"op": "sum"}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"steps": {"s": {"source": "a", "target": "b", **wrong}}}, schema)


@pytest.mark.long
def test_training_resumes_on_another_number_of_hosts():
    python(CHECKOUT / "pipelines" / "train.py", "run", "--hosts=4", "--steps=15")
    assert (
        python(CHECKOUT / "pipelines" / "train.py", "run", "--hosts=3", "--steps=40").stdout.count("from step 15") == 3
    )
    assert af.checkpoint.steps("run") == [20, 30, 40]
    wanted = np.random.default_rng(0).normal(size=(1000, 256))
    np.testing.assert_allclose(af.checkpoint.restore("run")["weights"], wanted * (1 - 0.95**40), atol=1e-5)


@pytest.mark.long
def test_the_neurons_of_flyem_score_as_the_docs_say():
    """The settings were chosen on the first 125 slices."""
    from skimage.metrics import variation_of_information

    af.plan.load(CHECKOUT / "configs" / "neurons.yaml", {"SOURCE": str(outside_data("flyem/slices"))}).run()
    truth = np.load(outside_data("flyem/bodies.npz"))["bodies"][125:]
    scores = [
        variation_of_information(truth, af.open(f"out/{name}.zarr")[125:].read(), ignore_labels=[0])
        for name in ("fragments", "neurons")
    ]
    np.testing.assert_allclose(scores, [[2.35, 0.56], [1.37, 0.84]], atol=0.02)
    ids, sizes = np.unique(af.open("out/neurons.zarr").read(), return_counts=True)
    assert sorted(Meshes(open_store("out/meshes"))) == ids[(sizes >= 1000) & (ids > 0)].tolist()
