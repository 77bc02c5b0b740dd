"""arrayflow with its defaults: receipts, conditional commits and a budget of 512 MiB.

It uses its compiled loops from the start, as a process does once it has had a few thousand chunks, so that loading
them counts as start-up and not as part of some round.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from typing import Any

import numpy as np

import arrayflow as af
from arrayflow import compiled
from benchmarks.case import (
    AFFINITIES,
    FLAT,
    INTENSITY,
    LEAST_AFFINITY,
    LEVELS,
    MESH_LEVELS,
    MONTHS,
    PERCENTILES,
    SERIES,
    SIGMA,
    THRESHOLD,
    TURN,
    Case,
    Work,
    cleaned,
    edges,
    normalised,
)
from benchmarks.climate import CODE

os.environ.setdefault(compiled.SETTING, "1")


def read(case: Case) -> Work:
    return lambda: af.open(case.source).read(case.order)


def write(case: Case) -> Work:
    data = af.open(case.source).read(case.order)
    options = {"dtype": data.dtype, "format": case.format, "compression": case.compression, **_storage(case)}
    return lambda: af.create(case.target, data.shape, **options).write(data)


def read_uncompiled(case: Case) -> Work:
    os.environ[compiled.SETTING] = "0"
    return read(case)


def write_uncompiled(case: Case) -> Work:
    os.environ[compiled.SETTING] = "0"
    return write(case)


def pyramid(case: Case, **engine: Any) -> Work:
    options = {"levels": LEVELS, "factors": 2, "method": case.method, **_storage(case)}
    if not case.first_level:
        return lambda: _run(af.plan.pyramid(case.source, case.target, **options), engine)
    shutil.copytree(case.source, f"{case.target}/0", copy_function=os.link)
    return lambda: _run(af.plan.pyramid(f"{case.target}/0", **options), engine)


def kernel(case: Case) -> Work:
    from arrayflow.kernels.downsample import downsample
    from benchmarks.tools.tensorstore import loaded

    data = loaded(case.source)  # As for tinybrain: what a process has just freed decides what fresh pages cost.
    return lambda: downsample(data, (2, 2, 2), case.method)


def segment(case: Case) -> Work:
    return lambda: _run(af.plan.segment(case.source, case.target, threshold=THRESHOLD, **_storage(case)), {})


def watershed(case: Case) -> Work:
    return lambda: _run(af.plan.watershed(case.source, case.target, **_storage(case)), {})


def resample(case: Case) -> Work:
    return lambda: _run(af.plan.resample(case.source, case.target, matrix=TURN.tolist(), **_storage(case)), {})


def agglomerate(case: Case) -> Work:
    options = {"affinities": case.source + AFFINITIES, "threshold": LEAST_AFFINITY, **_storage(case)}
    return lambda: _run(af.plan.agglomerate(case.source, case.target, **options), {})


def mesh(case: Case) -> Work:
    shutil.copytree(case.source, case.target)
    return lambda: _run(af.plan.mesh(case.target, levels=MESH_LEVELS, durable=case.synced), {})


def measure(case: Case) -> Work:
    options: dict[str, Any] = {"intensity": case.source + INTENSITY, "durable": case.synced}
    return lambda: _run(af.plan.measure(case.source, case.target, **options), {})


def rechunk(case: Case) -> Work:
    return lambda: _run(af.plan.copy(case.source, case.target, **_storage(case)), {})


def dataset(case: Case) -> Work:
    return lambda: _run(af.plan.copy(case.source, case.target, chunks=SERIES, durable=case.synced), {})


def climate(case: Case) -> Work:
    def work() -> None:
        _run(af.plan.copy(CODE[case.method].apply(af.open_dataset(case.source)), case.target, durable=case.synced), {})

    return work


def days(case: Case) -> Work:
    os.environ["XDG_CACHE_HOME"] = f"{case.target}-cache"  # It is emptied after each turn, so every file is opened.
    return lambda: _run(af.plan.copy(f"{case.source}/*.nc", case.target, chunks=MONTHS, durable=case.synced), {})


def halo(case: Case, **engine: Any) -> Work:
    options = {"halo": 1, "boundary": "nearest", **_storage(case)}
    return lambda: _run(af.plan.map_blocks(edges, case.source, case.target, **options), engine)


def clean_up(case: Case, smoothed: Callable[[Any], Any] = lambda even: even) -> Work:
    def work() -> None:
        eight = cleaned(af.lazy(case.source), af.lazy(case.source + FLAT), smoothed)
        _run(af.plan.copy(eight, case.target, **_storage(case)), {})

    return work


def clean_up_smoothly(case: Case) -> Work:
    return clean_up(case, lambda even: af.plan.gaussian(even, sigma=SIGMA).output)


def normalise(case: Case) -> Work:
    def work() -> None:
        raw = af.lazy(case.source)
        eight = normalised(raw, *np.percentile(raw, PERCENTILES))
        _run(af.plan.pyramid(eight, case.target, levels=LEVELS, factors=2, **_storage(case)), {})

    return work


def pyramid_on_cluster(case: Case) -> Work:
    from benchmarks.tools.dask import cluster

    return pyramid(case, engine="dask", client=cluster())


def halo_on_cluster(case: Case) -> Work:
    from benchmarks.tools.dask import cluster

    return halo(case, engine="dask", client=cluster())


def pyramid_on_beam(case: Case) -> Work:
    from benchmarks.tools.beam import FLAGS

    return pyramid(case, engine="beam", options=FLAGS)


def _storage(case: Case) -> dict[str, Any]:
    return {"chunks": case.chunks, "shards": case.shards, "durable": case.synced}


def _run(plan: af.Plan, engine: dict[str, Any]) -> None:
    plan.run(progress=False, **engine)
