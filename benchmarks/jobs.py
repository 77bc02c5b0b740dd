"""The rows of the benchmark, with the peers of each and the ratio that we mean to hold."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.climate import CODE

MIB = 2**20
OURS = "arrayflow"


@dataclass(frozen=True)
class Job:
    name: str
    tools: dict[str, str]  # each is "module:function" in benchmarks.tools, and ours is the first
    goals: dict[str, float]  # by how a peer's name starts: how many times as long its fastest way should take
    volume: str = (
        "image"  # or "slices", "scan", "dataset", "days", "climate", "fragments", "model", "uint32" or "uint64"
    )
    chunks: tuple[int, ...] = (64, 64, 64)
    shards: tuple[int, ...] | None = None
    synced: bool = False
    method: str = "mean"
    first_level: int = 0
    format: str = "zarr3"
    compression: str | None = "zstd:1"
    shape: tuple[int, ...] | None = None  # the most of the volume to take, where a peer is too slow for all of it
    most_memory: int | None = None
    warmed: int = 2560 * MIB  # before each turn of any tool: what the fastest peer and its output take, and some more
    tolerances: dict[str, str] = field(default_factory=dict)  # the peers whose answer is rightly another, and why


def _tools(ours: str, **peers: str) -> dict[str, str]:
    return {OURS: f"ours:{ours}", **{name.replace("_", " "): tool for name, tool in peers.items()}}


def _tensorstore(job: str) -> dict[str, str]:
    return {f"TensorStore_{way}": f"tensorstore:{job}_{way}" for way in ("in_memory", "streamed")}


_READ = Job("read", _tools("read", TensorStore="tensorstore:read", zarrs="zarr:read"), {"": 1.1})
_WRITE = Job("write", _tools("write", TensorStore="tensorstore:write", zarrs="zarr:write"), {"TensorStore": 1.0})
_PYRAMID = Job("mean pyramid", _tools("pyramid", **_tensorstore("pyramid")), {"TensorStore": 1.5})
_SEGMENT = Job(
    "segment", _tools("segment", cc3d="tensorstore:cc3d"), {"cc3d": 1.2}, most_memory=1024 * MIB, warmed=5120 * MIB
)
_RECHUNK = Job(
    "rechunk", _tools("rechunk", **_tensorstore("rechunk")), {"TensorStore": 1.5}, "slices", most_memory=600 * MIB
)
_HALO = Job("halo map", _tools("halo", Dask="dask:halo"), {"Dask": 2})
_KERNEL = Job("", _tools("kernel", tinybrain="tensorstore:tinybrain"), {"tinybrain": 1})
_LABELS = ("uint32", "uint64")
_OTHER_FORMATS: dict[str, dict[str, Any]] = {
    "N5 gzip": {"format": "n5", "compression": "gzip:5"},
    "N5 zstd": {"format": "n5"},
    "precomputed raw": {"format": "precomputed", "compression": None},
    "precomputed sharded": {"format": "precomputed", "compression": None, "shards": (256, 256, 256)},
    "precomputed labels": {"format": "precomputed", "compression": "compressed_segmentation", "volume": "uint64"},
}
_ON_XARRAY = {"Dask": "xarray:dask", "dask-array": "xarray:dask_array", "Cubed": "xarray:cubed"}
_FAILS = {"Cubed": ("anomaly", "daily maximum", "eddy fluxes", "weighted RMSE", "rolling mean")}

CLIMATE_GOAL = 1.8
"""For the geometric mean of the xarray rows' ratios."""

JOBS = [
    *(
        replace(job, tools=job.tools | {f"{OURS} with no compiled loops": f"ours:{job.name}_uncompiled"})
        for job in (_READ, _WRITE)
    ),
    Job("write, synced", _tools("write", TensorStore="tensorstore:write"), {"TensorStore": 1.2}, synced=True),
    replace(_PYRAMID, tools=_PYRAMID.tools | {"Dask": "dask:pyramid"}),
    replace(_PYRAMID, name="mean pyramid, no level 0", first_level=1),
    *(replace(_PYRAMID, name=f"mode pyramid, {dtype}", volume=dtype, method="mode") for dtype in _LABELS),
    replace(_KERNEL, name="mean kernel", tolerances={"tinybrain": "rounding"}),
    *(
        replace(_KERNEL, name=f"mode kernel, {dtype}", volume=dtype, method="mode", tolerances={"tinybrain": "ties"})
        for dtype in _LABELS
    ),
    _SEGMENT,
    replace(_RECHUNK, tools=_RECHUNK.tools | {"Dask": "dask:rechunk", "Cubed": "zarr:cubed_rechunk"}),
    _HALO,
    *(
        Job(name, _tools(function, Dask=f"dask:{function}"), {"Dask": 1.5}, "scan", shape=(256, 1024, 1024))
        for name, function in (
            ("clean-up", "clean_up"),
            ("clean-up with a Gaussian", "clean_up_smoothly"),
            ("normalise, then a pyramid", "normalise"),
        )
    ),
    Job("watershed", _tools("watershed", **{"scikit-image": "scipy:watershed"}), {"": 10}, shape=(256, 512, 512)),
    *(
        Job(
            f"resample, against {peer}",
            _tools("resample", **{peer: tool}),
            {"": goal},
            shape=(256, 512, 512),
            tolerances={peer: "rounding"},
        )
        for peer, tool, goal in (("SciPy", "scipy:resample", 3), ("dask-image", "dask:resample", 1))
    ),
    Job(
        "agglomerate",
        _tools("agglomerate", waterz="scipy:waterz"),
        {"": 1},
        "fragments",
        shape=(256, 512, 512),
        tolerances={"waterz": "float32"},
    ),
    Job(
        "mesh",
        _tools("mesh", Igneous="igneous:mesh"),
        {"": 1},
        "uint32",
        format="precomputed",
        compression="compressed_segmentation",
        shape=(256, 256, 256),
    ),
    Job("measure", _tools("measure", SciPy="scipy:measure"), {"": 3}, "uint32", shape=(256, 512, 512)),
    *(
        replace(job, name=f"{job.name}, {label}", goals={"": 1}, most_memory=None, **storage)  # type: ignore[arg-type]
        for label, storage in (("sharded", {"shards": (256, 256, 256)}), ("32^3", {"chunks": (32, 32, 32)}))
        for job in (_READ, _WRITE, _PYRAMID, _SEGMENT, _RECHUNK, _HALO)
    ),
    *(
        Job(f"{job}, {label}", _tools(job, TensorStore=f"tensorstore:{job}"), {"TensorStore": 1}, **storage)
        for label, storage in _OTHER_FORMATS.items()
        for job in ("read", "write")
    ),
    Job("pyramid, Dask cluster", _tools("pyramid_on_cluster", Dask="dask:pyramid_on_cluster"), {"Dask": 3}),
    Job("halo map, Dask cluster", _tools("halo_on_cluster", Dask="dask:halo_on_cluster"), {"Dask": 3}),
    Job("pyramid, Beam", {OURS: "ours:pyramid_on_beam", "xarray-beam": "beam:pyramid"}, {"xarray-beam": 3}),
    Job(
        "dataset rechunk",
        {
            OURS: "ours:dataset",
            "xarray with Dask": "dask:dataset",
            "xarray with Dask, untuned": "dask:dataset_untuned",
            "xarray-beam": "beam:dataset",
        },
        {"xarray": 1},
        "dataset",
    ),
    Job(
        "daily files",
        {OURS: "ours:days", "xarray with Dask": "dask:days", "xarray with a Dask cluster": "dask:days_on_cluster"},
        {"xarray": 1.5},
        "days",
    ),
    *(
        Job(
            f"xarray: {name}",
            {OURS: "ours:climate"}
            | {peer: tool for peer, tool in _ON_XARRAY.items() if name not in _FAILS.get(peer, ())},
            {"": 1},
            "climate",
            method=name,
        )
        for name in CODE
    ),
    *(
        Job(
            f"checkpoint {job}",
            {OURS: f"checkpoints:{job}", "Orbax": f"checkpoints:orbax_{job}"},
            {"": 1.2},
            "model",
            warmed=10240 * MIB,
        )
        for job in ("save", "restore")
    ),
    Job(
        "checkpoint, training blocked",
        {OURS: "checkpoints:begin", "one copy": "checkpoints:copy", "Orbax": "checkpoints:orbax_begin"},
        {"one copy": 0.67},
        "model",
        warmed=10240 * MIB,
    ),
]
