"""A node and an operation from another package work in Python, in job files and as a command, on every engine."""

import os
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage as ndi

import arrayflow as af
from arrayflow.extend import Lazy, Node, node_of
from tests.support import CHECKOUT, counting, noise, python, stored

EXAMPLE = CHECKOUT / "examples" / "peaks"


@pytest.fixture
def installed(monkeypatch):
    """The example, laid out as pip would, where new processes find it. Gives the right answer for raw.zarr."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    (info := Path("site/arrayflow_peaks-1.0.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n")
    ((group, entries),) = project["entry-points"].items()
    (info / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items()))
    shutil.copy(EXAMPLE / "arrayflow_peaks.py", "site")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    data = stored(noise((20, 30)), 8, "raw.zarr").read()
    return (data == ndi.maximum_filter(data, 5, mode="nearest")) & (data > 100)


def test_the_example_is_short():
    assert len((EXAMPLE / "arrayflow_peaks.py").read_text().splitlines()) <= 60


def test_in_python_and_in_a_job(installed):
    Path("job.yaml").write_text("""
steps:
  found: {op: peaks, source: raw.zarr, radius: 2, threshold: 100}
  spots: {op: segment, source: "step:found", target: spots.zarr}
""")
    program = """
import arrayflow as af
plan = af.plan.peaks("raw.zarr", "out.zarr", radius=2, threshold=100, chunks=8)
print(plan.explain(), af.plan.peaks.__doc__, af.plan.load("job.yaml").explain())
first = plan.run().tasks_run
assert (plan.run().tasks_run, af.plan.peaks("raw.zarr", "out.zarr", radius=3).status().stale) == (0, first)
af.plan.load("job.yaml").run()
"""
    printed = python("-c", program).stdout
    assert printed.startswith("peaks\n")
    assert all(text in printed for text in ("fused WindowMaximum, equal", "target: Where", "radius: How far"))
    assert "barrier" not in printed
    np.testing.assert_array_equal(af.open("out.zarr"), installed)
    np.testing.assert_array_equal(af.open("spots.zarr"), ndi.label(installed)[0])


@pytest.mark.parametrize(
    "engine", ["local", *(pytest.param(each, marks=pytest.mark.long) for each in ("dask", "beam"))]
)
def test_as_a_command(installed, engine):
    python("-m", "arrayflow", "peaks", "raw.zarr", "out.zarr", "--radius", 2, "--threshold", 100, "--engine", engine)
    np.testing.assert_array_equal(af.open("out.zarr"), installed)


def test_a_change_to_a_nodes_code_or_parameters_makes_its_output_stale():
    def node_class(body):
        namespace = {"Node": Node, "__name__": "__main__"}
        exec(f"class Own(Node):\n    def compute(self, box, read):\n        return {body}", namespace)
        return namespace["Own"]

    def tasks_run(body, table):
        return af.plan.copy(Lazy(node_class(body)([node_of(source)], table)), "out.zarr").run().tasks_run

    source, table = stored(counting(4), 4), np.zeros(5000)
    assert [tasks_run("read(0, box) + 1", table), tasks_run("read(0, box) + 1", table)] == [1, 0]
    assert tasks_run("read(0, box) + 2", table) == 1
    table[2500] = 1  # NumPy's repr would not show this.
    assert tasks_run("read(0, box) + 2", table) == 1


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda self, box, read: read(0, self.box), r"needs\(\) does not list"),
        (lambda self, box, read: read(0, box) / 2, "gave float64"),
        (lambda self, box, read: read(0, box)[:1], r"of shape \(1,\)"),
    ],
)
def test_a_node_that_breaks_its_word_is_an_error(compute, message):
    node = type("Own", (Node,), {"compute": compute, "__module__": __name__})([node_of(stored(counting(8), 2))])
    with pytest.raises(af.ConfigError, match=message):
        Lazy(node)[2:4].read()


def test_nodes_that_differ_only_in_an_attribute_are_not_taken_for_one():
    class Scaled(Node):
        def __init__(self, source, factor):
            super().__init__([source])
            self.source, self.factor = source, factor

        def compute(self, box, read):
            return read(0, box) * self.factor

    x = node_of(np.arange(4))
    assert (Lazy(Scaled(x, 2)) + Lazy(Scaled(x, 3))).read().tolist() == [0, 5, 10, 15]
