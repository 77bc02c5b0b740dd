"""The chunk manager, through which xarray makes, computes and stores Lazies.

xarray imports this whenever it handles any chunked array, so the rest of arrayflow loads only when it is used.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing
from xarray.namedarray.parallelcompat import ChunkManagerEntrypoint

from arrayflow.errors import UnsupportedFunctionError

_UNCHUNKED = "arrayflow-unchunked"


class ChunkManager(ChunkManagerEntrypoint):  # type: ignore[misc]
    """xarray's `chunked_array_type="arrayflow"`. The methods are those that xarray documents for a chunk manager."""

    def __init__(self) -> None:
        # xarray's default is its only manager, or else Dask. Being installed must not change that.
        others = _other_managers()
        if len(others) < 2 and "dask" not in others and xr.get_options()["chunk_manager"] == "dask":
            xr.set_options(chunk_manager=next(iter(others), _UNCHUNKED))

    def is_chunked_array(self, data: Any) -> bool:
        module = sys.modules.get("arrayflow.api.lazy")
        return module is not None and isinstance(data, module.Lazy)

    def chunks(self, data: Any) -> Any:
        return data.chunks

    def normalize_chunks(self, chunks: Any, shape: Any = None, *, previous_chunks: Any = None, **_: Any) -> Any:
        from arrayflow.geometry.chunking import chunk_lengths, chunk_shape

        return chunk_lengths(shape, chunk_shape(chunks, shape, previous_chunks or shape))

    def from_array(self, data: Any, chunks: Any, **_: Any) -> Any:
        from arrayflow.xarray import hooks
        from arrayflow.xarray.chunking import chunked

        hooks.install()
        return chunked(data, chunks)

    def rechunk(self, data: Any, chunks: Any, **_: Any) -> Any:
        return data.rechunk(chunks)

    def compute(self, *data: Any, **options: Any) -> tuple[Any, ...]:
        from arrayflow.xarray.computing import computed

        return computed(data, **options)

    def persist(self, *data: Any, **_: Any) -> tuple[Any, ...]:
        return tuple(each.persist() if self.is_chunked_array(each) else each for each in data)

    def store(self, sources: Any, targets: Any, **options: Any) -> Any:
        from arrayflow.xarray.computing import store

        return store(sources, targets, **options)

    def unify_chunks(self, *arrays_and_dims: Any, **_: Any) -> tuple[dict[str, Any], list[Any]]:
        return {}, list(arrays_and_dims[::2])  # The planner needs no common chunks.

    def shuffle(self, x: Any, indexer: list[list[int]], axis: int, chunks: Any) -> Any:
        return x.take(np.concatenate(indexer).astype(int), axis)

    @property
    def array_api(self) -> Any:
        from arrayflow.xarray.chunking import full

        return SimpleNamespace(full=full)

    def map_blocks(self, func: Callable[..., Any], *args: Any, dtype: Any = None, **options: Any) -> Any:
        """xarray uses it for the functions of single elements that decode and encode variables."""
        from arrayflow.xarray.chunking import mapped

        if any(options.pop(name, None) is not None for name in ("chunks", "drop_axis", "new_axis")):
            raise UnsupportedFunctionError("this changes the shape of blocks, which a Lazy cannot do; load it first")
        return mapped(func, args, options, dtype)

    def apply_gufunc(self, func: Callable[..., Any], signature: str, *args: Any, **options: Any) -> Any:
        from arrayflow.xarray.computing import apply_gufunc

        return apply_gufunc(func, signature, args, **options)

    def reduction(self, arr: Any, func: Callable[..., Any], *, axis: Any = None, dtype: Any = None, **_: Any) -> Any:
        """xarray uses it for the first or last value along one axis."""
        from arrayflow.xarray.computing import reduced

        return reduced(arr, func, axis, dtype)

    def get_auto_chunk_size(self) -> int:
        return 2**25


def _other_managers() -> set[str]:
    names = {each.name for each in importlib.metadata.entry_points(group="xarray.chunkmanagers")}
    return names - {"arrayflow", _UNCHUNKED} - (set() if importlib.util.find_spec("dask") else {"dask"})


class Unchunked(ChunkManagerEntrypoint):  # type: ignore[misc]
    """The default where arrayflow is the only real chunk manager. With it, `xr.open_zarr` chunks nothing."""

    available = not _other_managers()

    def __init__(self) -> None:
        pass

    def is_chunked_array(self, data: Any) -> bool:
        return False

    def normalize_chunks(self, chunks: Any, shape: Any = None, **_: Any) -> Any:
        return tuple((length,) for length in shape)

    def from_array(self, data: Any, chunks: Any, **_: Any) -> Any:
        if isinstance(data, indexing.ImplicitToExplicitIndexingAdapter):
            return indexing.MemoryCachedArray(data.array)
        return data

    def get_auto_chunk_size(self) -> int:
        return 2**25

    def _unused(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("no array is chunked by this manager")

    chunks = compute = apply_gufunc = _unused
