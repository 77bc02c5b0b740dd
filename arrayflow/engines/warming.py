"""Compiles kernels before they are needed, by running each builder on a tiny array. Numba keeps them on disk.

Run as a module, it takes pairs such as `watershed:float32`.
"""

from __future__ import annotations

import os
import subprocess
import sys
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow import plan
from arrayflow.api.lazy import lazy
from arrayflow.errors import ArrayflowError
from arrayflow.runtime.workload import Workload
from arrayflow.stores.concurrency import cores

IMAGES, LABELS = ("uint8", "uint16", "float32"), ("uint32", "uint64")
_MOST_HELPERS = 4
_SMALL: dict[str, Any] = {"block": 32, "durable": False}

Exercise = Callable[[NDArray[Any], str], Any]
"""Makes a plan from a tiny array and a path."""


def _labels_too(values: NDArray[Any], path: str, **options: Any) -> Any:
    kind: Any = "labels" if values.dtype.name in LABELS else "image"
    return plan.pyramid(values, path, levels=3, chunks=16, kind=kind, durable=False, **options)


def _segmented(values: NDArray[Any], path: str) -> Any:
    own: dict[str, Any] = {"multilabel": True} if values.dtype.name in LABELS else {"threshold": 2}
    return plan.segment(values, path, chunks=32, **own, **_SMALL)


_EXERCISES: dict[str, tuple[tuple[str, ...], list[Exercise]]] = {
    "pyramid": ((*IMAGES, *LABELS), [_labels_too]),
    "precomputed": (LABELS, [lambda values, path: _labels_too(values, path, format="precomputed", dims="xyz")]),
    "percentile": (IMAGES, [lambda values, path: plan.copy(np.percentile(lazy(values), 1), path)]),
    "gaussian": (IMAGES, [lambda values, path: plan.gaussian(values, path, sigma=1, **_SMALL)]),
    "distance": (IMAGES[:1], [lambda values, path: plan.distance(values, path, max_distance=2, **_SMALL)]),
    "resample": (
        IMAGES,
        [lambda values, path: plan.resample(values, path, matrix=(np.eye(3) + 0.1).tolist(), **_SMALL)],
    ),
    "segment": ((IMAGES[0], *LABELS), [_segmented]),
    "overlay": (LABELS, [_labels_too]),
    "watershed": (
        IMAGES[2:],
        [
            lambda values, path: plan.watershed(values, path, min_depth=1, chunks=32, **_SMALL),
            lambda values, path: plan.watershed(values, path, chunks=32, **_SMALL),
        ],
    ),
    "relabel": (LABELS, [lambda values, path: plan.relabel(values, path, mapping={1: 2}, **_SMALL)]),
    "measure": (LABELS, [lambda values, path: plan.measure(values, path, intensity=values.astype("f4"), **_SMALL)]),
    "agglomerate": (
        LABELS[:1],
        [
            lambda values, path: plan.agglomerate(
                np.indices(values.shape, values.dtype)[2] // 5 + 1,
                path,
                boundaries=values / 4,
                threshold=0.5,
                chunks=32,
                **_SMALL,
            )
        ],
    ),
}


def usual() -> list[tuple[str, str]]:
    """Each builder that has kernels, with each dtype that it is often given."""
    return [(name, dtype) for name, (dtypes, _) in _EXERCISES.items() for dtype in dtypes]


def exercise(name: str, dtype: str) -> None:
    values = (np.arange(8 * 8 * 72).reshape(8, 8, 72) // 5 % 4).astype(dtype)  # A narrow last block has other kernels.
    for each in _EXERCISES[name][1]:
        with warnings.catch_warnings(action="ignore"):
            each(values, f"memory://warming/{uuid.uuid4().hex}/out").run(workers=1, progress=False)


@contextmanager
def ahead(workloads: Iterable[Workload]) -> Iterator[Callable[[], None]]:
    """Gives a function to call now and then during a run.

    Numba compiles one kernel at a time in a process. So once this one has had to compile, others start on the spare
    cores. They take the kernels of the plan's last steps, and work backwards.
    """
    helpers: list[subprocess.Popen[bytes]] = []

    def look() -> None:
        if not helpers and _is_compiling() and not getattr(sys, "frozen", False):
            steps = [
                (each.operation.name, each.operation.sources[0].dtype.name)
                for each in workloads
                if each.operation.sources
            ]
            later = [f"{name}:{dtype}" for name, dtype in dict.fromkeys(steps[:0:-1]) if name in _EXERCISES]
            environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
            quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            for first in range(count := min(cores() - 1, len(later), _MOST_HELPERS)):
                with suppress(OSError):
                    command = [sys.executable, "-m", __name__, *later[first::count]]
                    helpers.append(subprocess.Popen(command, env=environment, **quiet))

    try:
        yield look
    finally:
        for helper in helpers:
            helper.kill()
            helper.wait()


def _is_compiling() -> bool:
    module = sys.modules.get("arrayflow.compiled.compiling")
    return any(each.stats.cache_misses for each in getattr(module, "cached", ()))


if __name__ == "__main__":
    for pair in sys.argv[1:]:
        with suppress(ArrayflowError):  # such as a builder whose extra is not installed
            exercise(*pair.split(":"))
