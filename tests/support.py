"""Inputs, and other people's answers."""

import importlib
import os
import subprocess
import sys
import uuid
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorstore as ts
import zarr
from hypothesis import strategies as st

import arrayflow as af

CHECKOUT = Path(__file__).resolve().parent.parent
INTEGERS = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
FLOATS = ["float16", "float32", "float64"]
METHODS = ["mean", "mode", "median", "min", "max", "stride"]


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def outside_data(name):
    """A folder of the real data that lies beside the checkout, since its licences and size keep it out."""
    path = Path(os.environ.get("ARRAYFLOW_TEST_DATA", CHECKOUT.parent / "shared" / "data")) / name
    if not path.exists():
        missing(f"the test data {name} is not at {path}")
    return path


def fresh(suffix=".zarr"):
    return uuid.uuid4().hex[:12] + suffix


def stored(data, chunks=None, url=None, **options):
    data = np.asarray(data)
    array = af.create(url or fresh(), data.shape, dtype=data.dtype, chunks=chunks, durable=False, **options)
    array[...] = data
    return array


def counting(*shape, dtype="int32"):
    return np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape).astype(dtype)


def noise(shape, dtype="uint8", seed=0, few=False):
    """Values over the whole range of the dtype, or with `few` only some of them, so that there are ties."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    size = 3 if few else shape
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, size, dtype, endpoint=True)
    else:
        values = np.asarray(rng.normal(0, 100, size) + (1j * rng.normal(0, 100, size) if dtype.kind == "c" else 0))
    return np.asarray(rng.choice(values, shape) if few else values).astype(dtype)


def sizes(ndim, low, high):
    return st.tuples(*[st.integers(low, high)] * ndim)


@st.composite
def shapes(draw, fewest=1, most=3, side=14):
    ndim = draw(st.integers(fewest, most))
    return draw(sizes(ndim, 1, {0: 1, 1: 3 * side, 2: side + 6, 3: side}.get(ndim, 6)))


@st.composite
def storage(draw, ndim):
    """The keywords of `af.create` that decide where elements are stored."""
    chunks = draw(sizes(ndim, 2, 7))
    if draw(st.booleans()):
        return {"chunks": chunks, "shards": None, "format": draw(st.sampled_from(["zarr2", "zarr3"]))}
    return {"chunks": chunks, "shards": tuple(np.multiply(chunks, draw(sizes(ndim, 1, 3)))), "format": "zarr3"}


@st.composite
def boxes(draw, shape):
    starts = [draw(st.integers(0, n - 1)) for n in shape]
    return tuple(slice(start, draw(st.integers(start + 1, n))) for start, n in zip(starts, shape, strict=True))


def tensorstore_open(path, **more):
    drivers = {"zarr.json": "zarr3", ".zarray": "zarr", "attributes.json": "n5", "info": "neuroglancer_precomputed"}
    driver = next(driver for name, driver in drivers.items() if os.path.exists(f"{path}/{name}"))
    return ts.open({"driver": driver, "kvstore": {"driver": "file", "path": str(path)}, **more}).result()


def by_tensorstore(path, **more):
    return tensorstore_open(path, **more).read().result()


def read_by_all(path):
    """The array's values, which zarr-python, TensorStore and arrayflow must agree on."""
    ours = af.open(path).read()
    np.testing.assert_array_equal(zarr.open_array(str(path), mode="r")[...], ours, strict=True)
    np.testing.assert_array_equal(tensorstore_open(path).read().result(), ours, strict=True)
    return ours


def downsampled(data, factors, method, origin=None):
    """TensorStore's answer, and its origin."""
    view = ts.downsample(ts.array(data).translate_to[origin or (0,) * data.ndim], factors, method)
    return view.read().result(), view.origin


def assert_same(found, expected, method="exact"):
    if expected.dtype.kind in "fc" and method == "mean":
        tolerance = 500 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(found, expected, rtol=tolerance / 100, atol=tolerance, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def canonical(labels):
    """The same partition, numbered as scipy.ndimage.label would."""
    values, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    ranks = np.where(values == 0, -1, first).argsort().argsort() + (0 not in values)
    return ranks[inverse].reshape(labels.shape).astype("uint32")


def fan_in(count):
    return mock.patch.object(importlib.import_module("arrayflow.ops.labelling.tree"), "FAN_IN", count)


def files(folder="."):
    """Every file under a folder, with its bytes."""
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def race(programs):
    """Run each program with its number as argument, and give the exit statuses.

    A program prints a line when it is ready and then reads one, so that all start their work together.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen([sys.executable, "-c", code, str(n)], **pipes) for n, code in enumerate(programs)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write(b"\n")
        racer.stdin.flush()
    for racer in racers:
        racer.communicate()
    return [racer.returncode for racer in racers]


def python(*arguments, check=True, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


repairs = pytest.mark.filterwarnings("ignore:the run overwrote")
"""For a test that damages an output, and has a run put that right."""
