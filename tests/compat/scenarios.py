"""What a release writes, and what today's code must make of it.

    python -m tests.compat.scenarios write|check CODE [NAME ...]

Both versions run this same program in the same folder, so it uses only the public API. CODE is the folder from which
arrayflow must have been imported. Each scenario works in a folder of its own. Its `write` returns plain values, which
its `check` is given. The outcome of each goes into `write.json` or `check.json` in that folder.
"""

import dataclasses
import functools
import hashlib
import io
import json
import os
import pickle
import re
import shutil
import sys
import traceback
from pathlib import Path

import numba
import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.ndimage as ndi
import tifffile
import xarray as xr
from numpy.testing import assert_equal
from PIL import Image

import arrayflow as af
from tests.compat import lab

SCENARIOS = {}


def add(kind, *arguments, **cases):
    """Each case is the last argument of a scenario of that kind, or a tuple of its last arguments."""
    for name, case in cases.items():
        key = f"{kind.prefix}-{name}"
        assert key not in SCENARIOS, key
        SCENARIOS[key] = kind(*arguments, *(case if isinstance(case, tuple) else [case]))


class NoSuchBuilderError(Exception):
    """The scenario is for a builder that is newer than the release."""


class Builders:
    """Stands for `af.plan`, and notes which of its names are used."""

    def __init__(self):
        self.used = set()

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in af.plan.__all__:
            raise NoSuchBuilderError(name)
        self.used.add(name)
        return getattr(af.plan, name)


plan = Builders()

# These are the inputs that the scenarios share. The release writes them, and nothing changes them afterwards.

SHAPE = (8, 16, 24)
VALUES = ndi.uniform_filter(np.random.default_rng(0).integers(1, 200, SHAPE).astype("uint16"), 3)
LABELS = ndi.label(VALUES >= 110)[0].astype("uint32")
COUNTS = np.arange(1, 65, dtype="int32").reshape(8, 8)
KEPT = np.arange(4 * 8 * 12).reshape(4, 8, 12) % 12 < 5
SERIES = np.arange(1, 60 * 14 * 14 + 1, dtype="int32").reshape(60, 14, 14)
SPACE = {"dims": ("z", "y", "x"), "voxel_size": (2, 1, 1), "units": "micrometer"}
HASHED = {"hash": "murmurhash3_x86_128", "preshift_bits": 1, "minishard_bits": 1, "shard_bits": 2}
CHUNKS = (4, 8, 8)


def store(path, values, chunks=CHUNKS, **options):
    array = af.create(path, values.shape, dtype=values.dtype, chunks=chunks, **options)
    array[...] = values
    return array


def given(name):
    return f"../inputs/{name}"


def raw():
    return af.open(given("raw.zarr"))


def labels():
    return af.open(given("labels.zarr"))


def mask():
    return af.open(given("mask.zarr"))


def weather(start=0, stop=8):
    rng, dims = np.random.default_rng(1), ("time", "lat", "lon")
    heat = np.where(rng.random((12, 4, 6)) < 0.2, np.nan, rng.integers(-2000, 2000, (12, 4, 6)) * 0.01 + 280)
    dataset = xr.Dataset(
        {
            "heat": (dims, heat, {"units": "K"}),
            "rain": (dims, rng.random((12, 4, 6), "float32")),
            "height": (dims[1:], np.arange(24.0).reshape(4, 6)),
        },
        {"time": pd.date_range("2000-01-27", periods=12), "lat": np.arange(4.0), "lon": np.arange(6) * 60.0},
        {"title": "weather"},
    )
    dataset.heat.encoding = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}
    return dataset.isel(time=slice(start, stop))


def cells(start, stop):
    return [{"image": np.full((5 + n, 6), n, "uint8"), "label": n % 3} for n in range(start, stop)]


def write_inputs():
    store("raw.zarr", VALUES, attrs={"stain": "DAPI", "exposure": 2}, **SPACE)
    store("labels.zarr", LABELS, kind="labels", **SPACE)
    store("mask.zarr", KEPT, (4, 4, 4), dims=SPACE["dims"])
    store("moved.zarr", VALUES, origin=(-3, 5, 0), translation=(0.5, 0, 7), format="zarr2", fill_value=9, **SPACE)
    store("sharded.zarr", VALUES, (2, 4, 4), shards=CHUNKS, **SPACE)
    store("raw.n5", VALUES, **SPACE)
    store("raw.precomputed", VALUES, **SPACE)
    store("hashed.precomputed", VALUES, sharding=HASHED, **SPACE)
    store("series.zarr", SERIES, (2, 14, 14))
    store("seeds.zarr", np.where(VALUES >= 120, LABELS, 0), kind="labels", **SPACE)
    store("affinities.zarr", np.random.default_rng(2).random((3, *SHAPE), "float32"), (3, *CHUNKS), dims="czyx")
    tifffile.imwrite("scan.tif", VALUES, imagej=True, metadata={"axes": "ZYX"})
    Path("slices").mkdir()
    for z, plane in enumerate(VALUES):
        tifffile.imwrite(f"slices/z{z}.tif", plane)
    np.save("scan.npy", VALUES)
    weather().to_netcdf("weather.nc", engine="h5netcdf")
    af.plan.copy("weather.nc", "weather.zarr", chunks={"time": 2, "lat": 2}).run()
    pd.DataFrame({"old": [1, 2, 3], "new": [2, 1, 0]}).to_parquet("mapping.parquet")
    Path("weights.txt").write_text("4")
    table = af.samples.create("cells", {"image": "image", "label": "class_label"})
    table.extend(cells(0, 10))
    table.commit("load")
    Path("job.yaml").write_text(JOB)


JOB = """
steps:
  raw: {op: copy, source: ../inputs/scan.tif, target: raw.zarr, chunks: [4, 8, 8], region: {z: "0:8"}, memory: 64MiB}
  clean: {op: map_blocks, function: "scipy.ndimage:median_filter", kwargs: {size: 3}, halo: 1, source: "step:raw",
          target: clean.zarr}
  objects: {op: segment, source: "step:clean", target: out.zarr, threshold: "${THRESHOLD}", min_size: 2}
"""


def contents(output):
    """An output as plain values, which either version can unpickle and compare."""
    if isinstance(output, list):
        return [contents(each) for each in output]
    if isinstance(output, af.Array):
        facts = ("chunks", "shards", "dims", "origin", "voxel_size", "units", "translation", "kind", "fill_value")
        described = {name: getattr(output, name) for name in (*facts, "format")}
        return {"values": output.read(), "dtype": str(output.dtype), "attrs": dict(output.attrs), **described}
    if isinstance(output, xr.DataArray):
        output = output.to_dataset(name="data")
    if isinstance(output, xr.Dataset):
        return {name: (each.dims, each.values, each.attrs) for name, each in output.variables.items()}, output.attrs
    if isinstance(output, pa.Table):
        return output.to_pydict()
    assert isinstance(output, af.samples.Table), type(output)
    return dict(output.columns), [{name: output[name][row] for name in output.columns} for row in range(len(output))]


def assert_done(built):
    """Returns the report of a run that had nothing to do."""
    status = built.status()
    assert status.done > 0, status
    assert (status.stale, status.missing) == (0, 0), status
    report = built.run()
    assert (report.tasks_run, report.objects_written) == (0, 0), report
    verification = built.verify()
    assert verification.ok, verification.problems
    return report


class Finished:
    """The release finishes a plan. Today's code reads the same output, and has nothing to do."""

    prefix = "finished"

    def __init__(self, build, read=None):
        self.build, self.read = build, read

    def outputs(self, built):
        return contents(self.read() if self.read else built.output)

    def write(self):
        report = self.build().run()
        assert report.tasks_run > 0
        return self.outputs(self.build()), report.result

    def check(self, written):
        built = self.build()
        report = assert_done(built)
        assert_equal((self.outputs(built), report.result), written)


def levels(path, count):
    return lambda: [af.open(path, level=level) for level in range(count)]


def copied(source, target="out.zarr", **options):
    return lambda: plan.copy(source() if callable(source) else given(source), target, **options)


def ramp(box):
    return np.indices(box.shape).sum(0) + sum(box.start)


def virtual_over_an_array():
    array = raw()
    return af.virtual(lambda box: array[tuple(map(slice, box.start, box.stop))].read() + 1, SHAPE, "uint16", CHUNKS)


def rechunk(source, target="out.zarr", **options):
    built = plan.copy(source, target, memory=12_000, **options)
    assert "2 stages" in built.explain(), built.explain()
    return built


add(
    Finished,
    copy=copied("raw.zarr"),
    copy_with_every_keyword=copied(
        "raw.zarr",
        chunks={"z": 2, "x": -1},
        dtype="float32",
        compression={"name": "blosc", "level": 3, "cname": "lz4"},
        fill_value=float("nan"),
        format="zarr2",
        attrs={"b": 1, "a": [2, 3]},
        origin=(1, 2, 3),
        translation=0.5,
        memory="8MiB",
    ),
    copy_with_a_mask=lambda: plan.copy(raw(), "out.zarr", mask=mask()),
    copy_with_a_numpy_mask=copied("raw.zarr", mask=KEPT),
    region_as_slices=copied("raw.zarr", region=np.s_[2:7, :, 3:20]),
    region_as_a_dict=copied("raw.zarr", region={"x": slice(8, 24), "y": [0, 8]}),
    region_as_a_box=lambda: plan.copy(given("moved.zarr"), "out.zarr", region=af.Box((-3, 5, 0), (2, 13, 16))),
    block_as_a_list=copied("raw.zarr", block=[4, 16, 8]),
    block_as_a_dict=copied("raw.zarr", block={"y": 16, "z": 8}),
    rechunk=lambda: rechunk(given("series.zarr"), chunks=(25, 5, 5)),
    rechunk_with_its_own_scratch=lambda: rechunk(given("series.zarr"), chunks=(25, 5, 5), scratch="scratch"),
    to_shards=copied("raw.zarr", chunks=(2, 4, 4), shards=(4, 8, 16), compression="gzip:5"),
    to_n5=copied("raw.zarr", "out.n5"),
    to_precomputed=copied("raw.zarr", "out.precomputed"),
    to_precomputed_labels=copied("labels.zarr", "out.precomputed", chunks=4, shards=8),
    to_hashed_precomputed=copied("raw.zarr", "out.precomputed", sharding=HASHED),
    from_zarr2=copied("moved.zarr"),
    from_shards=copied("sharded.zarr"),
    from_n5=copied("raw.n5"),
    from_precomputed=copied("raw.precomputed"),
    from_hashed_precomputed=copied("hashed.precomputed"),
    from_tiff=copied("scan.tif", chunks=CHUNKS),
    from_slices=copied("slices", chunks=CHUNKS),
    from_a_glob=copied("slices/*.tif", chunks=CHUNKS),
    from_npy=copied("scan.npy", chunks=CHUNKS),
    from_a_netcdf_variable=copied("weather.nc/rain", chunks=3),
    from_numpy=copied(lambda: VALUES, chunks=CHUNKS),
    view_strided=copied(lambda: raw()[1:, ::2, ::-3]),
    view_of_a_plane=copied(lambda: raw()[3, None]),
    view_transposed=copied(lambda: raw().transpose("x", "z", "y")),
    view_cast=copied(lambda: raw().astype("float32")),
    view_fancy=copied(lambda: raw()[[7, 0, 2]]),
    view_of_points=copied(lambda: raw()[VALUES > 115]),
    view_outer=copied(lambda: raw().oindex[[1, 5], :, [20, 3, 4]]),
    view_concatenated=copied(lambda: af.concatenate([raw(), af.open(given("sharded.zarr"))[:3]], "z")),
    view_stacked=copied(lambda: af.stack([raw(), labels()], dim="c")),
    view_downsampled=copied(lambda: raw().downsampled((1, 2, 3), "max", nodata=100)),
    virtual=copied(lambda: af.virtual(ramp, SHAPE, "int32", CHUNKS, **SPACE)),
    virtual_with_a_version=copied(lambda: af.virtual(ramp, SHAPE, "int32", CHUNKS, version=2)),
    virtual_over_an_array=copied(virtual_over_an_array),
    downsample=lambda: plan.downsample(raw(), "out.zarr"),
    downsample_with_nodata=lambda: plan.downsample(
        given("moved.zarr"), "out.zarr", factors={"y": 2, "x": 3}, method="median", nodata=100
    ),
    downsample_labels=lambda: plan.downsample(labels(), "out.zarr", factors=2, mask=mask()),
    pyramid=(lambda: plan.pyramid(raw(), "out.ome.zarr", levels=3), levels("out.ome.zarr", 3)),
    pyramid_with_steps=(
        lambda: plan.pyramid(
            raw(), "out.ome.zarr", factors=[(1, 2, 2), (2, 2, 2)], method="min", nodata=0, format="zarr2", mask=mask()
        ),
        levels("out.ome.zarr", 3),
    ),
    pyramid_to_n5=(lambda: plan.pyramid(raw(), "out.n5", levels=2), levels("out.n5", 2)),
    pyramid_to_precomputed=(
        lambda: plan.pyramid(raw(), "out.precomputed", levels=2, sharding=HASHED),
        levels("out.precomputed", 2),
    ),
    overlay=(
        lambda: plan.overlay(labels(), plan.pyramid(raw(), "out.ome.zarr", levels=2), name="nuclei"),
        levels("out.ome.zarr/labels/nuclei", 2),
    ),
    gaussian=lambda: plan.gaussian(raw(), "out.zarr", sigma=1),
    gaussian_with_a_constant=lambda: plan.gaussian(
        raw(), "out.zarr", sigma={"y": 0.5, "x": 1.5}, boundary="constant", cval=7, dtype="uint16", block=CHUNKS
    ),
    median=lambda: plan.median(raw(), "out.zarr", size=3, boundary="nearest", per="z"),
    morphology=lambda: plan.morphology(raw(), "out.zarr", operation="close", radius=1, footprint="ball"),
    distance=lambda: plan.distance(raw(), "out.zarr", max_distance=3, threshold=100),
    segment=lambda: plan.segment(raw(), "out.zarr", threshold=110, block=CHUNKS),
    segment_with_every_keyword=lambda: plan.segment(
        labels(), "out.zarr", connectivity=26, multilabel=True, min_size=3, ids="stable", mask=mask(), block=CHUNKS
    ),
    segment_each_plane=lambda: plan.segment(raw(), "out.zarr", threshold=109.5, per="z", region={"x": slice(0, 16)}),
    segment_with=lambda: plan.segment_with(
        components, raw(), "out.zarr", halo=2, min_overlap=0.4, min_size=2, kwargs={"level": 112}, block=CHUNKS
    ),
    watershed=lambda: plan.watershed(raw(), "out.zarr", invert=True, min_depth=3, threshold=100, block=CHUNKS),
    watershed_with_seeds=lambda: plan.watershed(
        raw(), "out.zarr", seeds=given("seeds.zarr"), invert=True, mask=mask(), block=CHUNKS
    ),
    watershed_of_affinities=lambda: plan.watershed(
        given("affinities.zarr"), "out.zarr", affinities=True, threshold=0.7, block=CHUNKS
    ),
    blend=lambda: plan.blend(np.sqrt, raw(), "out.zarr", patch=8, overlap=2, block=CHUNKS),
    blend_in_batches=lambda: plan.blend(
        lambda patches: np.stack([patches > 100, patches <= 100], 1),
        raw(),
        "out.zarr",
        patch=(10, 8, 8),
        overlap={"x": 4},
        batch=2,
        new_axes={"class": 2},
        boundary="constant",
        cval=3,
    ),
    relabel_with_a_dict=lambda: plan.relabel(labels(), "out.zarr", mapping={3: 1, 1: 2, 2: 0}),
    relabel_with_arrays=lambda: plan.relabel(
        labels(), "out.zarr", mapping=(np.array([2, 1]), np.array([7, 2**40])), missing="zero"
    ),
    relabel_with_parquet=lambda: plan.relabel(
        labels(), "out.zarr", mapping=given("mapping.parquet"), columns=("old", "new")
    ),
    measure=lambda: plan.measure(labels(), "out.parquet", intensity=raw(), block=CHUNKS),
    measure_each_plane=lambda: plan.measure(labels(), "out.parquet", per="z"),
    crops=lambda: plan.crops(labels(), "out", image=raw(), margin=1),
    reduce=lambda: plan.reduce(raw(), "out.zarr", dim="z", method="std"),
    reduce_by_labels=lambda: plan.reduce(raw(), "out.zarr", dim="x", method="sum", by=np.arange(24) % 3),
    chain=lambda: plan.segment(
        plan.gaussian(plan.copy(given("scan.tif"), "raw.zarr", chunks=CHUNKS).output[:, 2:], "smooth.zarr", sigma=1),
        "out.zarr",
        threshold=101,
    ),
    together=(
        lambda: plan.together(plan.copy(raw(), "a.zarr"), plan.downsample(raw(), "b.zarr", method="stride")),
        lambda: [af.open("a.zarr"), af.open("b.zarr")],
    ),
    job_file=(lambda: plan.load(given("job.yaml"), {"THRESHOLD": 103}), lambda: af.open("out.zarr")),
    dataset_copy=lambda: plan.copy(given("weather.nc"), "out.zarr", chunks={"time": -1, "lat": 2}),
    dataset_copy_to_zarr2=lambda: plan.copy(given("weather.zarr"), "out.zarr", variables=["heat"], format="zarr2"),
    dataset_copy_from_memory=lambda: plan.copy(weather(), "out.zarr", chunks={"time": 3}),
    dataset_downsample=lambda: plan.downsample(given("weather.zarr"), "out.zarr", factors={"lon": 3, "lat": 2}),
    dataset_pyramid=(
        lambda: plan.pyramid(given("weather.zarr"), "out.zarr", levels=2, factors={"lat": 2, "lon": 2}),
        lambda: [xr.open_dataset("out.zarr", engine="arrayflow", group=level) for level in "01"],
    ),
    dataset_reduce=lambda: plan.reduce(given("weather.zarr"), "out.zarr", dim="time", by="time.month"),
    dataset_reduce_two_axes=lambda: plan.reduce(given("weather.nc"), "out.zarr", dim=["lon", "lat"], method="max"),
    dataset_map_blocks=lambda: labelled(given("weather.zarr")).map_blocks(
        lambda block: block.rolling(lon=3, center=True).mean(), "out.zarr", halo={"lon": 1}, boundary={"lon": "wrap"}
    ),
    table_map=lambda: af.samples.open(given("cells")).map(mirrored, "out", block=4, kwargs={"axis": 0}),
)


def labelled(path):
    import arrayflow.xarray  # noqa: F401  (This adds the accessor.)

    return xr.open_dataset(path, engine="arrayflow").arrayflow


def mirrored(row, axis):
    return [row, row | {"image": np.flip(row["image"], axis)}]


def components(block, level=110):
    return ndi.label(block >= level)[0]


# These are functions of every usual kind, whose fingerprints the receipts hold.

OFFSET = 5
SETTINGS = {"scale": 2, "bias": 1, "names": {"b", "a"}}
TABLE = np.arange(256, dtype="uint16")[::-1]


def shifted(block, by=2, *, times=1):
    return (block + by) * times


def adding(amount):
    return lambda block: block + amount


def with_globals(block):
    return TABLE[block] * SETTINGS["scale"] + SETTINGS["bias"] + OFFSET


def with_a_helper_module(block):
    return lab.amplify(block) + lab.STEP


def with_an_import(block):
    import scipy.ndimage

    return scipy.ndimage.maximum_filter(block, 1) + 1


@dataclasses.dataclass(frozen=True)
class Scaler:
    factor: int
    name: str = "scaler"

    def __call__(self, block):
        return block * self.factor

    def twice(self, block):
        return self(self(block))


@functools.lru_cache
def cached_gain(power):
    return 2**power


@numba.njit
def compiled_gain(power):
    return 2**power


def load_weight():
    return int(Path("../inputs/weights.txt").read_text())


class Function(Finished):
    """A finished `map_blocks`, whose output is also compared with NumPy's or SciPy's answer."""

    prefix = "function"

    def __init__(self, function, expected, options=None):
        super().__init__(lambda: plan.map_blocks(function, raw(), "out.zarr", **{"block": CHUNKS, **(options or {})}))
        self.expected = expected

    def check(self, written):
        super().check(written)
        assert_equal(af.open("out.zarr").read(), self.expected)


add(
    Function,
    plain=(shifted, VALUES + 2),
    a_lambda=(lambda block: block // 2, VALUES // 2),
    closure=(adding(4), VALUES + 4),
    globals=(with_globals, (255 - VALUES) * 2 + 6),
    partial=(functools.partial(shifted, times=3, by=1), (VALUES + 1) * 3),
    helper_module=(with_a_helper_module, VALUES * 3 + 1),
    from_a_helper_module=(lab.amplify, VALUES * 3),
    dataclass=(Scaler(2), VALUES * 2),
    method=(Scaler(2).twice, VALUES * 4),
    lru_cache=(lambda block: block * cached_gain(2), VALUES * 4),
    numba=(lambda block: block * compiled_gain(2), VALUES * 4),
    ufunc=(np.square, VALUES**2),
    scipy=(ndi.median_filter, ndi.median_filter(VALUES, 3), {"halo": 1, "kwargs": {"size": 3}}),
    scipy_in_a_lambda=(lambda block: ndi.maximum_filter(block, 3), ndi.maximum_filter(VALUES, 3), {"halo": [1, 1, 1]}),
    inner_import=(with_an_import, VALUES + 1),
    kwargs=(shifted, (VALUES + 3) * 2, {"kwargs": {"times": 2, "by": 3}}),
    version=(shifted, VALUES + 2, {"version": "2.1"}),
    setup=(
        lambda block, state: block * state,
        VALUES * 4,
        {"setup": load_weight, "depends_on": given("weights.txt")},
    ),
    depends_on_a_folder=(shifted, VALUES + 2, {"depends_on": [given("slices"), given("weights.txt")]}),
    constant_boundary=(
        lambda block: ndi.minimum_filter(block, (1, 3, 3)),
        ndi.minimum_filter(VALUES, (1, 3, 3), mode="constant", cval=7),
        {"halo": {"y": 1, "x": 1}, "boundary": "constant", "cval": 7},
    ),
    no_trim=(
        lambda block: block[2:, 1:-1, 1:-1],
        np.roll(VALUES, -1, 0),
        {"halo": 1, "trim": False, "boundary": "wrap"},
    ),
    new_axes=(
        lambda block: np.stack([block, block + 1]),
        np.stack([VALUES, VALUES + 1]),
        {"new_axes": {"c": 2}, "block": None},
    ),
    drop_axes=(lambda block: block.max(0), VALUES.max(0), {"drop_axes": "z", "block": None}),
    per=(lambda plane: plane / 2, VALUES / 2, {"per": "z", "dtype": "float64"}),
    box=(lambda block, box: block * 0 + box.start[0], np.indices(SHAPE)[0] // 4 * 4),
    mask=(shifted, np.where(np.kron(KEPT, np.ones((2, 2, 2))), VALUES + 2, 0), {"mask": KEPT}),
)
add(Finished, map_blocks_of_two=lambda: plan.map_blocks(np.add, [labels(), raw()[::-1]], "out.zarr"))


class Edited:
    """One chunk of the source changes after the upgrade. Only a part runs, on the scratch that the release kept."""

    prefix = "edited"

    def __init__(self, before, build, answer=None):
        self.before, self.build, self.answer = before, build, answer

    def write(self):
        return self.build(store("source.zarr", self.before, **SPACE), "out").run().tasks_run

    def check(self, total):
        source, after = af.open("source.zarr", "r+"), self.before.copy()
        source[:3, :7, :7] = after[:3, :7, :7] = self.before.max()
        built = self.build(source, "out")
        report = built.run()
        assert 0 < report.tasks_run < total, (report, total)
        assert_done(built)
        if self.answer:
            assert_equal(built.output.read(), self.answer(after))
        else:
            afresh = self.build(source, "afresh")
            afresh.run()
            assert_equal(contents(built.output), contents(afresh.output))


add(
    Edited,
    VALUES,
    copy=(lambda source, out: plan.copy(source, out, block=CHUNKS), np.asarray),
    median=(
        lambda source, out: plan.median(source, out, size=3, block=CHUNKS),
        lambda values: ndi.median_filter(values, 3),
    ),
    segment=(lambda source, out: plan.segment(source, out, threshold=110, block=CHUNKS), components),
    segment_with=(lambda source, out: plan.segment_with(components, source, out, halo=2, block=CHUNKS), components),
    reduce=(
        lambda source, out: plan.reduce(source, out, dim="x", method="sum", block=(4, 8)),
        lambda values: values.sum(2),
    ),
    watershed=lambda source, out: plan.watershed(source, out, invert=True, min_depth=3, block=CHUNKS),
)
add(Edited, LABELS, measure=lambda source, out: plan.measure(source, out, block=CHUNKS))

# A function is stopped and counted through files, so that it is the same function in both versions.


def calls():
    return Path("calls").read_text().split() if Path("calls").exists() else []


def called(block):
    """Notes a call and returns the block, or fails once the calls that are allowed have been made."""
    if Path("allowed").exists() and len(calls()) >= int(Path("allowed").read_text()):
        raise RuntimeError("stopped on purpose")
    with open("calls", "a") as log:
        log.write(hashlib.sha256(block.tobytes()).hexdigest() + "\n")
    return block


def stop_after(count, work):
    Path("allowed").write_text(str(count))
    try:
        work()
    except (af.TaskError, RuntimeError):
        assert len(calls()) == count, traceback.format_exc()
    else:
        raise AssertionError("the work was not stopped")
    Path("allowed").unlink()


class HalfDone:
    """The release is stopped part-way. Today's code does the rest, and repeats no task that had finished."""

    prefix = "half-done"

    def __init__(self, build, expected, count, may_repeat_calls=False):
        self.build, self.expected, self.count, self.may_repeat_calls = build, expected, count, may_repeat_calls

    def stop(self):
        stop_after(self.count, lambda: self.build().run(workers=1))

    def write(self):
        self.stop()
        status = self.build().status()
        assert min(status.done, status.missing) > 0, status
        return status.done, status.stale, status.missing

    def check(self, counts):
        built, before = self.build(), calls()
        status = built.status()
        assert_equal((status.done, status.stale, status.missing), counts)
        report = built.run(workers=1)
        assert_equal((report.tasks_skipped, report.tasks_run), (status.done, status.stale + status.missing))
        if not self.may_repeat_calls:
            assert not set(before) & set(calls()[len(before) :]), "the function was given a finished block again"
        np.testing.assert_allclose(built.output.read(), self.expected, rtol=1e-6)
        assert_done(built)


def counted_series():
    return af.virtual(lambda box: called(SERIES[box.start[0] : box.stop[0]]), SERIES.shape, "int32", (2, 14, 14))


add(
    HalfDone,
    map_blocks=(
        lambda: plan.map_blocks(lambda block: called(block) + 1, raw(), "out.zarr", halo=1, block=CHUNKS),
        VALUES + 1,
        5,
    ),
    segment_with=(
        lambda: plan.segment_with(lambda block: components(called(block)), raw(), "out.zarr", halo=2, block=CHUNKS),
        LABELS,
        5,
    ),
    # A task of these two makes several calls, and the one that was stopped makes its calls again.
    blend=(
        lambda: plan.blend(lambda patch: called(patch) * 2, raw(), "out.zarr", patch=6, overlap=2, block=CHUNKS),
        VALUES * 2,
        20,
        True,
    ),
    rechunk=(lambda: rechunk(counted_series(), chunks=(25, 5, 5)), SERIES, 15, True),
)

# Each of these adds one in place, so a value that was changed twice or never shows.

PATTERN = re.compile(r"step-(\d+)")


def plus_one(block):
    return called(block) + 1


def plus_a_match(block):
    return called(block) + int(PATTERN.match("step-1")[1])


def plus_a_setting(block, config):
    return called(block) + config.STEP


def plus_a_module(block):
    return plus_a_setting(block, lab)


def plus_a_flat_field():
    flat = af.open("flat.zarr")
    return lambda block, box: called(block) + flat[tuple(map(slice, box.start, box.stop))].read()


def in_place(function, **options):
    # A block has four chunks, so a task can stop between two of them, where it has left no receipt.
    return plan.map_blocks(function, "counts.zarr", "counts.zarr", block=4, **options)


class InPlace:
    prefix = "in-place"

    def __init__(self, build, storage=None):
        self.build, self.storage = build, storage or {"chunks": 2}

    def prepare(self):
        store("counts.zarr", COUNTS, **self.storage)
        store("flat.zarr", np.ones_like(COUNTS), 4)

    def write(self):
        self.prepare()
        self.build().run()
        assert_equal(af.open("counts.zarr").read(), COUNTS + 1)

    def check(self, _):
        report = self.build().run()
        assert_equal(af.open("counts.zarr").read(), COUNTS + 1)
        assert report.tasks_run == 0, report
        assert_done(self.build())


class InPlaceHalfDone(InPlace):
    prefix = "in-place-half-done"

    def write(self):
        self.prepare()
        stop_after(6, lambda: self.build().run(workers=1))
        assert_equal(np.unique(af.open("counts.zarr").read() - COUNTS), [0, 1])

    def check(self, _):
        self.build().run(workers=1)
        assert_equal(af.open("counts.zarr").read(), COUNTS + 1)
        assert_done(self.build())
        assert_equal(af.open("counts.zarr").read(), COUNTS + 1)


class InPlaceWithoutReceipts(InPlaceHalfDone):
    """Receipts are not synced, so a power cut can leave only the tags and markers."""

    prefix = "in-place-without-receipts"

    def write(self):
        super().write()
        shutil.rmtree("counts.zarr/_arrayflow/receipts")


class InPlaceMended(InPlaceHalfDone):
    """Another function is refused on a half-done array, and finishes the job under the version that the error gives."""

    prefix = "in-place-mended"

    def check(self, _):
        def mended(block):
            return block + 2 - 1

        try:
            in_place(mended).run()
        except af.PlanError as error:
            version = re.search(r"version='(\w+)'", str(error))[1]
        else:
            raise AssertionError("another function was let onto the half-done array")
        in_place(mended, version=version).run()
        assert_equal(af.open("counts.zarr").read(), COUNTS + 1)


IN_PLACE = {
    "plain": lambda: in_place(plus_one),
    "version": lambda: in_place(plus_one, version="one"),
    "regex": lambda: in_place(plus_a_match),
    "module": lambda: in_place(plus_a_module),
    "module_in_kwargs": lambda: in_place(plus_a_setting, kwargs={"config": lab}),
    "flat_field": lambda: in_place(plus_a_flat_field()),
    "shards": (lambda: in_place(plus_one), {"chunks": 1, "shards": 2}),
}
add(InPlace, **IN_PLACE)
add(InPlace, relabel=lambda: plan.relabel("counts.zarr", "counts.zarr", mapping={n: n + 1 for n in range(1, 99)}))
add(InPlaceHalfDone, **IN_PLACE)
add(InPlaceWithoutReceipts, plain=IN_PLACE["plain"], regex=IN_PLACE["regex"])
add(InPlaceMended, plain=IN_PLACE["plain"])


class Token:
    """An update under the release's token changes only what the release did not reach."""

    prefix = "token"

    def __init__(self, rows, later=0, markers=True):
        self.rows, self.later, self.markers = rows, later, markers

    def write(self):
        array = store("counts.zarr", COUNTS, 2)
        # A token counts for each chunk, so this is what a whole update leaves when it is stopped after these rows.
        array[: self.rows].update(lambda part: part + 1, token="step-7")
        if not self.markers:  # A writer that is killed between a chunk and its marker leaves only the tag.
            shutil.rmtree("counts.zarr/_arrayflow/applied")
        if self.later:  # This replaces the tags, so only the markers remember the first token.
            array.update(lambda part: part + self.later, token="step-8")
        assert_equal(array.read(), COUNTS + self.later + (np.arange(8) < self.rows)[:, None])

    def check(self, _):
        array = af.open("counts.zarr", "r+")
        array.update(lambda part: part + 1, token="step-7")
        assert_equal(array.read(), COUNTS + self.later + 1)
        array.update(lambda part: part + 1, token="step-9")
        assert_equal(array.read(), COUNTS + self.later + 2)


add(
    Token,
    finished=8,
    half_done=4,
    finished_under_a_later_one=(8, 100),
    half_done_under_a_later_one=(4, 100),
    half_done_with_only_tags=(4, 0, False),
)


class Append:
    prefix = "append"

    def __init__(self, source, format):
        self.source, self.format = source, format

    def append(self, start, stop):
        source = self.source(start, stop)
        return plan.append(source, "daily.zarr", dim="time", chunks={"time": 3}, format=self.format)

    def monthly(self):
        return plan.reduce("daily.zarr", "monthly.zarr", dim="time", by="time.month", variables=["heat", "rain"])

    def write(self):
        self.append(0, 4).run()
        self.append(4, 8).run()
        self.monthly().run()

    def assert_holds(self, steps):
        expected = weather(0, steps)
        xr.testing.assert_allclose(xr.open_dataset("daily.zarr", engine="arrayflow"), expected)
        xr.testing.assert_allclose(self.monthly().output, expected[["heat", "rain"]].groupby("time.month").mean())

    def check(self, _):
        assert_done(self.monthly())
        report = self.append(4, 8).run()
        assert report.objects_written == 0, report
        self.assert_holds(8)
        assert self.append(8, 9).run().objects_written > 0
        self.monthly().run()
        self.assert_holds(9)


def weather_file(start, stop):
    path = Path(f"days-{start}.nc")
    if not path.exists():
        weather(start, stop).to_netcdf(path, engine="h5netcdf")
    return path


add(Append, files=(weather_file, "zarr3"), from_memory=(weather, "zarr2"))


class Checkpoint:
    prefix = "checkpoint"

    def __init__(self, world):
        self.world = world

    def tree(self, step, weights=None):
        plain = {"rate": 0.1, "name": "net", "key": b"\x00\xff", "phase": 1j, "none": None, 3: (True, [step])}
        return {"dense": {"w": COUNTS * step if weights is None else weights, "b": np.float16(2)}, **plain}

    def save(self, step):
        saves = []
        for rank in range(self.world):
            rows = slice(8 * rank // self.world, 8 * (rank + 1) // self.world)
            tree = self.tree(step, af.checkpoint.Shard(COUNTS[rows] * step, rows, COUNTS.shape))
            saves.append(af.checkpoint.save("run", tree, step=step, keep=2, rank=rank, world=self.world))
        for pending in saves:
            pending.result()

    def write(self):
        for step in (1, 2, 3):
            self.save(step)

    def check(self, _):
        assert_equal(af.checkpoint.steps("run"), [2, 3])
        assert_equal(af.checkpoint.restore("run"), self.tree(3))
        assert_equal(af.checkpoint.restore("run", step=2), self.tree(2))
        like = {"dense": {"w": af.checkpoint.Shard(np.zeros((3, 8), "int32"), slice(2, 5), COUNTS.shape)}}
        assert_equal(af.checkpoint.restore("run", like=like)["dense"]["w"].data, COUNTS[2:5] * 3)
        self.save(4)
        assert_equal(af.checkpoint.steps("run"), [3, 4])
        assert_equal([af.checkpoint.restore("run", step=step) for step in (3, 4)], [self.tree(3), self.tree(4)])


add(Checkpoint, one_host=1, three_hosts=3)


class Samples:
    prefix = "samples"

    def __init__(self, chunk_size):
        self.chunk_size = chunk_size

    def write(self):
        kinds = {"image": "image", "label": "class_label", "note": "text", "meta/points": "sequence[generic]"}
        table = af.samples.create("table", kinds, chunk_size=self.chunk_size)
        table.extend(cells(0, 10))
        picture = io.BytesIO()
        Image.fromarray(COUNTS.astype("uint8")).save(picture, "PNG")
        table.append({"image": picture.getvalue(), "note": "bé", "meta/points": [np.arange(3), np.arange(2)]})
        table.append({"image": VALUES.reshape(48, 64).astype("uint8")})
        versions = {table.commit("load"): contents(table)}
        table["label"][7] = 2
        versions[table.commit("mend")] = contents(table)
        table.branch("trial")
        table.extend(cells(10, 11))
        versions[table.commit("try")] = contents(table)
        main = af.samples.open("table")
        return versions, [(each.version, each.message) for each in main.log()], self.shuffled(main)

    def shuffled(self, table):
        """A training run that resumes with `start=` relies on this order."""
        return [row["image"].shape for row in table.stream(columns=["image"], shuffle=True, seed=3)]

    def check(self, written):
        versions, log, order = written
        first, second, third = versions
        table = af.samples.open("table", "r+")
        assert_equal([(each.version, each.message) for each in table.log()], log)
        assert_equal(table.diff(first).edited, {"label": [range(7, 8)]})
        assert_equal(table["image"][10], COUNTS)
        assert_equal(self.shuffled(table), order)
        assert_equal(af.samples.open("table", branch="trial").version, third)
        table.extend(cells(20, 21))
        table.compact()
        table.commit("add")
        rows = contents(af.samples.open("table"))[1]
        assert_equal(rows, [*versions[second][1], {"note": None, "meta/points": None, **cells(20, 21)[0]}])
        for version, expected in versions.items():
            assert_equal(contents(af.samples.open("table", version=version)), expected)


add(Samples, large_chunks="8MB", tiles=1024)


class Schema:
    """Every operation that the release's job files may name is still known, with each of its keys."""

    prefix = "jobs"

    def __init__(self, section):
        self.section = section

    def write(self):
        step = plan.job_schema()["properties"][self.section]["additionalProperties"]
        return set(step["properties"]["op"]["enum"]), set(step["properties"])

    def check(self, written):
        for old, new in zip(written, self.write(), strict=True):
            assert old <= new, old - new


add(Schema, schema="steps")


def perform(action, scenario):
    try:
        if action == "write":
            Path("written.pickle").write_bytes(pickle.dumps(scenario.write()))
        else:
            scenario.check(pickle.loads(Path("written.pickle").read_bytes()))
    except NoSuchBuilderError as error:
        return {"error": traceback.format_exc(), "lacks": str(error)}
    except Exception:
        return {"error": traceback.format_exc()}
    return {"error": None}


def main(action, code, *names):
    assert Path(af.__file__).resolve() == Path(code, "arrayflow", "__init__.py").resolve(), af.__file__
    root = Path.cwd()
    if action == "write":
        Path("inputs").mkdir()
        os.chdir("inputs")
        write_inputs()
    for name in names or SCENARIOS:
        (root / name).mkdir(exist_ok=True)
        os.chdir(root / name)
        Path(f"{action}.json").write_text(json.dumps(perform(action, SCENARIOS[name])))
    (root / f"{action}.json").write_text(json.dumps({"unused": sorted(set(af.plan.__all__) - plan.used)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
