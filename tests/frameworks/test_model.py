"""Runs pipelines/model.py."""

import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import CHECKOUT, assert_same, python, read_by_all
from tests.test_demo import sample, sample_path

pytestmark = pytest.mark.frameworks

PROGRAM, SOURCE = CHECKOUT / "pipelines" / "model.py", sample_path("nuclei.tif")


@pytest.fixture(scope="module")
def on_threads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    assert python(PROGRAM, SOURCE, folder).stdout.count("loads the model") == 1
    return folder


def test_the_network_finds_the_nuclei_in_the_half_that_it_did_not_see(on_threads):
    found, published = read_by_all(on_threads / "labels.zarr")[:, 128:] > 0, sample("nuclei_label.tif")[:, 128:] > 0
    assert np.sum(found & published) / np.sum(found | published) > 0.7


@pytest.mark.parametrize("name", ["dask", "beam"])
def test_each_worker_process_loads_it_once_and_the_result_is_the_same(
    on_threads, name, beam_processes, monkeypatch, capfd
):
    os.mkdir("out")
    shutil.copy(on_threads / "weights.pt", "out")
    if name == "dask":
        output = python(PROGRAM, SOURCE, "out", "--engine=dask", "--workers=2").stdout
    else:
        monkeypatch.setattr(sys, "argv", ["model.py", str(SOURCE), "out", "--engine=beam", *beam_processes])
        runpy.run_path(str(PROGRAM), run_name="__main__")
        output = capfd.readouterr().out
    loads = re.findall(r"process (\d+) loads", output)
    assert len(loads) == len(set(loads)) == 2
    assert_same(read_by_all(Path("out/scores.zarr")), read_by_all(on_threads / "scores.zarr"))
