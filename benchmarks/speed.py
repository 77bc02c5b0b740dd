"""Runs one job with each of its tools in turn, and checks that they agree."""

from __future__ import annotations

import glob
import importlib
import logging
import os
import shutil
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from benchmarks import measuring
from benchmarks.case import LEVELS, VARIABLES, Case, Values
from benchmarks.climate import CODE
from benchmarks.jobs import OURS, Job

# A peer that is this many times slower than we are, and that no goal is about, runs only once.
_FAR_BEHIND = 3
_NEAR_FLOOR = 1.25  # A job that takes at most this many times its floor has met its goal, whatever the peers take.


@dataclass
class Figures:
    start_up: float  # a new process, its imports, and the job on a small volume
    seconds: list[float] = field(default_factory=list)
    peak: int = 0


@dataclass
class Row:
    job: Job
    tools: dict[str, Figures]
    floor: float | None

    def seconds(self, tool: str) -> float:
        return statistics.median(self.tools[tool].seconds)

    def ratio(self, tool: str) -> float:
        """The median of the rounds' ratios, which slow drifts of the machine cancel out of."""
        return statistics.median(map(float.__truediv__, self.tools[tool].seconds, self.tools[OURS].seconds))

    @property
    def verdicts(self) -> list[tuple[str, float, float]]:
        """For each goal: the fastest peer that it is about, the ratio, and the goal."""
        found = []
        for start, goal in self.job.goals.items():
            peer = min(
                (name for name in self.tools if not name.startswith(OURS) and name.startswith(start)), key=self.ratio
            )
            found.append((peer, self.ratio(peer), goal))
        return found

    @property
    def is_met(self) -> bool:
        fits = self.tools[OURS].peak < (self.job.most_memory or np.inf)
        is_at_floor = self.seconds(OURS) <= _NEAR_FLOOR * (self.floor or 0)
        return fits and (is_at_floor or all(ratio >= goal for _, ratio, goal in self.verdicts))


def compare(job: Job, source: str, small: str, folder: str, repeats: int) -> Row:
    from benchmarks.floor import floor

    case = Case(source, f"{folder}/out", job.chunks, job.shards, job.synced, job.method, job.first_level)
    case = replace(case, format=job.format, compression=job.compression)
    row = Row(job, {}, None)
    with ExitStack() as stack:
        processes = {name: stack.enter_context(measuring.new_process()) for name in job.tools}
        for name, tool in job.tools.items():
            started = time.perf_counter()
            processes[name].submit(_measure, tool, replace(case, source=small), None, 0).result()
            row.tools[name] = Figures(time.perf_counter() - started)
            _empty(case)
        expected = None
        for repeat in range(repeats):
            for name, tool in job.tools.items():
                has_goal = name == OURS or any(map(name.startswith, job.goals))
                if repeat and not has_goal and row.ratio(name) > _FAR_BEHIND:
                    continue
                summary = _variables if job.volume == "climate" else _SUMMARIES.get(job.name.partition(",")[0])
                usual = "float32" if job.volume == "climate" else "close" if summary else "exact"
                check = None if repeat else job.tolerances.get(name, usual)
                seconds, peak, answer = processes[name].submit(_measure, tool, case, check, job.warmed).result()
                answer = (summary or _stored_answer)(case) if check and answer is None else answer
                row.tools[name].seconds.append(seconds)
                row.tools[name].peak = max(row.tools[name].peak, peak)
                if check and name == OURS:
                    expected = answer
                    if job.volume == "climate":
                        row.floor = floor(
                            [f"{source}/{each}" for each in CODE[job.method].reads], _data_variables(case)
                        )
                    elif (
                        not tool.endswith(("kernel", "measure", "days", "agglomerate"))
                        and job.format == "zarr3"
                        and job.volume != "model"
                    ):
                        row.floor = floor([] if tool.endswith("write") else _arrays(source), _outputs(case))
                elif check and not _agree(answer, expected, check, source):
                    raise SystemExit(f"{job.name}: {name} and arrayflow give different values")
                _empty(case)
    return row


def _measure(tool: str, case: Case, check: str | None, memory: int) -> tuple[float, int, list[str] | Values | None]:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    module, function = tool.split(":")
    work = getattr(importlib.import_module(f"benchmarks.tools.{module}"), function)(case)
    os.sync()
    measuring.warm(memory)
    measuring.forget_peak()
    started = time.perf_counter()
    result = work()
    seconds, peak = time.perf_counter() - started, measuring.resident(peak=True)
    result = result() if callable(result) else result
    if check is None:
        return seconds, peak, None
    if module == "checkpoints":
        tree = result or importlib.import_module("benchmarks.tools.checkpoints").stored(case)
        return seconds, peak, [_digest(tree[name]) for name in sorted(tree)]
    if function in ("kernel", "tinybrain"):
        return seconds, peak, result
    return seconds, peak, [_digest(result)] if isinstance(result, np.ndarray) else None


def _agree(answer: list[str] | Values | None, expected: list[str] | Values | None, check: str, source: str) -> bool:
    if check == "exact":
        return answer == expected
    assert isinstance(answer, np.ndarray)
    assert isinstance(expected, np.ndarray)
    if check == "close":
        return answer.shape == expected.shape and np.allclose(answer, expected, rtol=1e-9, atol=1e-9)
    if check == "float32":  # A peer's float32 sum of a month of temperatures may be off by that much.
        return answer.shape == expected.shape and np.allclose(answer, expected, rtol=1e-4, atol=2e-3, equal_nan=True)
    if check == "rounding":
        return bool(np.abs(answer.astype(np.int16) - expected).max() <= 1)
    # Where two labels differ, they must be equally frequent in their window.
    from benchmarks.tools.tensorstore import loaded

    z, y, x = differing = np.nonzero(answer != expected)
    windows = loaded(source).reshape([size for n in answer.shape for size in (n, 2)])[z, :, y, :, x, :].reshape(-1, 8)
    return np.array_equal(*((windows == values[differing][:, None]).sum(1) for values in (answer, expected)))


def _outputs(case: Case) -> list[str]:
    if case.format != "zarr3" or not os.path.exists(f"{case.target}/1"):
        return _arrays(case.target) if os.path.exists(case.target) else []
    # xarray-beam writes each level as a group with one array.
    levels = [f"{case.target}/{level}" for level in range(case.first_level, LEVELS)]
    return [f"{level}/0" if os.path.exists(f"{level}/0/zarr.json") else level for level in levels]


def _arrays(path: str) -> list[str]:
    return [f"{path}/{name}" for name in VARIABLES if os.path.exists(f"{path}/{name}")] or [path]


def _stored_answer(case: Case) -> list[str]:
    """As TensorStore reads it, here, so that the reading takes no memory in a tool's process."""
    from benchmarks.tools.tensorstore import loaded

    return [_digest(loaded(path)) for path in _outputs(case)]


def _basin_count(case: Case) -> Values:
    """Each tool has its own rule for plateaus, but one basin for each minimum."""
    from benchmarks.tools.tensorstore import loaded

    return np.array(loaded(case.target).max())


def _table(case: Case) -> Values:
    from pyarrow.parquet import read_table

    table = read_table(case.target)
    return np.array([table[name] for name in sorted(table.column_names) if not name.startswith("physical")], float)


def _data_variables(case: Case) -> list[str]:
    import xarray as xr

    return [f"{case.target}/{name}" for name in sorted(xr.open_zarr(case.target, chunks=None).data_vars)]


def _variables(case: Case) -> Values:
    from benchmarks.tools.tensorstore import loaded

    return np.stack([loaded(path) for path in _data_variables(case)])


def _values(case: Case) -> Values:
    from benchmarks.tools.tensorstore import loaded

    return loaded(case.target)


def _object_count(case: Case) -> Values:
    """Each tool gives its objects other ids, and waterz's float32 means order a few close merges differently."""
    return np.array(np.count_nonzero(np.bincount(_values(case).ravel())))


def _meshed_ids(case: Case) -> Values:
    """Each tool simplifies in its own way, and Igneous may lose an object of a few voxels."""
    import arrayflow as af
    from arrayflow.formats.precomputed.meshes import Meshes
    from arrayflow.stores import open_store

    ids, sizes = np.unique(af.open(case.source).read(), return_counts=True)
    return np.intersect1d(ids[sizes >= 27], list(Meshes(open_store(f"{case.target}/mesh"))))


_SUMMARIES: dict[str, Callable[[Case], list[str] | Values]] = {
    "watershed": _basin_count,
    "measure": _table,
    "mesh": _meshed_ids,
    "resample": _values,
    "agglomerate": _object_count,
}


def _digest(values: Values) -> str:
    return f"{values.shape} {values.dtype} {xxhash.xxh3_128_hexdigest(np.ascontiguousarray(values).data)}"


def _empty(case: Case) -> None:
    for path in glob.glob(f"{glob.escape(case.target)}*"):
        shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)
