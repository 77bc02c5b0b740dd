"""arrayflow and Orbax on a transformer of 2 GiB in JAX arrays. Both use zstd level 1, and sync what they write."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from arrayflow import checkpoint
from benchmarks.case import Case, Work

LAYERS, WIDTH, WORDS = 10, 2048, 16384


@functools.cache
def model(source: str) -> dict[str, Any]:
    """Random float32 weights. The source only says whether this is the warm-up."""
    width, rng = WIDTH // (32 if source.endswith("True") else 1), np.random.default_rng(0)
    layer: dict[str, tuple[int, ...]] = dict.fromkeys("qkvo", (width, width)) | {
        "up": (width, 4 * width),
        "down": (4 * width, width),
    }
    layer |= dict.fromkeys(("norm_1", "norm_2", "bias_1", "bias_2"), (width,))
    shapes = {f"layer_{n}_{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    shapes["embedding"] = WORDS, width
    return {name: jax.numpy.array(0.02 * rng.standard_normal(shape, np.float32)) for name, shape in shapes.items()}


def save(case: Case) -> Work:
    tree = model(case.source)
    return lambda: checkpoint.save(case.target, tree, 0).result()


def begin(case: Case) -> Work:
    tree = model(case.source)
    return lambda: checkpoint.save(case.target, tree, 0).result


def restore(case: Case) -> Work:
    save(case)()
    _cache(case.target)
    return lambda: jax.block_until_ready(checkpoint.restore(case.target, like=_like(case)))


def copy(case: Case) -> Work:
    tree = {name: np.asarray(each) for name, each in model(case.source).items()}
    return lambda: {name: each.copy() for name, each in tree.items()}


def orbax_save(case: Case) -> Work:
    work = orbax_begin(case)
    return lambda: work()()


def orbax_begin(case: Case) -> Work:
    tree, saver = model(case.source), _orbax()

    def work() -> Any:
        saver.save(case.target, tree)
        return saver.wait_until_finished

    return work


def orbax_restore(case: Case) -> Work:
    orbax_save(case)()
    _cache(case.target)
    return lambda: jax.block_until_ready(_orbax().restore(case.target, _like(case)))


def stored(case: Case) -> Any:
    is_ours = os.path.exists(f"{case.target}/steps")
    return checkpoint.restore(case.target) if is_ours else _orbax().restore(case.target)


def _cache(folder: str) -> None:
    """Both restore from the page cache, and arrayflow's save leaves nothing there."""
    for path in Path(folder).rglob("*"):
        if path.is_file():
            path.read_bytes()


def _like(case: Case) -> Any:
    arrays = model(case.source).items()
    return {name: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=each.sharding) for name, each in arrays}


@functools.cache
def _orbax() -> Any:
    import orbax.checkpoint

    return orbax.checkpoint.StandardCheckpointer()
