"""Kernels are compiled ahead of their use."""

import os

import psutil
import pytest

from tests.support import python

pytestmark = pytest.mark.long

JOB = """
import numpy as np, psutil, subprocess, arrayflow as af
started, popen = [], subprocess.Popen
subprocess.Popen = lambda *given, **more: started.append(popen(*given, **more)) or started[-1]
image = af.plan.pyramid(np.arange(40**3, dtype="uint16").reshape(40, 40, 40) % 999, "image.zarr", chunks=16)
labels = af.plan.segment(image, "labels.zarr", threshold=500, chunks=32)
af.plan.measure(labels, "objects.parquet", intensity=image).run()
from arrayflow.compiled.compiling import cached
helpers = [each for each in started if "arrayflow.engines.warming" in each.args]
print(sum(len(each.stats.cache_misses) for each in cached), len(helpers), sum(each.poll() is None for each in helpers))
"""


@pytest.fixture
def cold(tmp_path):
    return os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}


def test_after_warm_a_job_compiles_nothing(cold):
    assert "kernels are ready" in python("-m", "arrayflow", "warm", env=cold).stdout
    assert python("-c", JOB, env=cold).stdout.split() == ["0", "0", "0"]


def test_a_first_run_has_helpers_and_ends_them(cold):
    compiled, helpers, left = map(int, python("-c", JOB, env=cold).stdout.split())
    assert (bool(compiled), helpers, left) == (True, min(len(psutil.Process().cpu_affinity()) - 1, 2), 0)
