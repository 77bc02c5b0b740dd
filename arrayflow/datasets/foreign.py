"""A variable of xarray's as a volume. Nothing says when its values change, so their checksum is their version."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from arrayflow.array.io_context import IOContext
from arrayflow.array.view import View
from arrayflow.array.volume import Volume
from arrayflow.datasets.dask_chunks import DaskChunks
from arrayflow.errors import PlanError, warn
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Frame, Index, Ranges
from arrayflow.identity import pickling
from arrayflow.identity.encoding import checksum, digest
from arrayflow.stores import ABSENT, Store, Version
from arrayflow.system import real_path

_MOST_REMEMBERED = 100_000
_MOST_REPEATS = 4


class ForeignVolume(Volume):
    is_keyed_by_reads = True

    def __init__(self, name: str, variable: Any, dtype: np.dtype[Any] | None = None) -> None:
        """`dtype` is one of the same size, as which its values are seen."""
        dims, dtype = tuple(map(str, variable.dims)), dtype or variable.dtype
        chunks = _chunks(variable)
        spec = Spec.plain("xarray", variable.shape, dtype, chunks or (1,) * len(dims), Frame.plain(len(dims)))
        self.spec = replace(spec, frame=replace(spec.frame, dims=dims), keeps_chunks=bool(chunks))
        self.url, self.identity = f"<xarray {name}>", digest("xarray", name, dims, str(variable.dtype))
        self._variable, self._known = variable, dict[str, Version]()

    def load(self, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        ctx.check()
        values = self._values(ranges)
        out[...] = values if values.dtype == out.dtype or out.dtype.kind != "i" else values.view(out.dtype)
        ctx.count("bytes_read", values.nbytes)
        ctx.saw(self.identity, dict.fromkeys(self.keys(ranges), _version(values)))

    def keys(self, ranges: Ranges) -> Iterable[str]:
        return [",".join(f"{r.start}:{r.stop}:{r.step}" for r in ranges)]

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        """Each is worked out once in a run, since many tasks may have come from the same read."""
        return {key: self._known.get(key) or self._look(key) for key in keys}

    def forget(self) -> None:
        self._known = {}

    def confirm(self, ranges: Ranges | None = None, ctx: IOContext | None = None) -> None:
        self.forget()

    def lies_in(self, folder: Store) -> bool:
        place = f"{folder.url.rpartition('://')[2]}/"
        return any(f"{path}/".startswith(place) for path in self._paths)

    @cached_property
    def _paths(self) -> set[str]:
        """Whatever could be a path in the description of the variable, which has those that it is read from."""
        found: set[str] = set()

        class Finder(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: object) -> int | None:
                if isinstance(value, str | os.PathLike) and "\0" not in (text := str(value)):
                    found.update([text.rpartition("://")[2], *([real_path(text)] * ("/" in text or "." in text))])
                return 0 if isinstance(value, np.ndarray | os.PathLike) else None

        with suppress(Exception):
            Finder(io.BytesIO()).dump(self._variable)
        return found

    def _look(self, key: str) -> Version:
        ranges = tuple(range(*map(int, part.split(":"))) for part in key.split(",") if part)
        if any(indices[-1] >= size for indices, size in zip(ranges, self.spec.shape, strict=True)):
            return ABSENT
        if len(self._known) >= _MOST_REMEMBERED:
            self.forget()
        version = self._known[key] = _version(self._values(ranges))
        return version

    def _values(self, ranges: Ranges) -> NDArray[Any]:
        if isinstance(self._variable, bytes):
            self._variable = pickle.loads(self._variable)
        if all(ranges) and self._dask:
            return self._dask.read(ranges)
        part = self._variable[tuple(slice(r.start, r.stop, r.step) for r in ranges)]
        return np.asarray(part.to_numpy() if part.chunks is not None else part.values)

    @cached_property
    def _dask(self) -> DaskChunks | None:
        data = self._variable.data if self._variable.chunks is not None else None
        return DaskChunks(data) if hasattr(data, "__dask_graph__") else None

    def warn_of_repeats(self) -> None:
        if self._dask and (repeats := self._dask.repeats()) > _MOST_REPEATS:
            warn(
                f"each chunk of {self.url} needs much of its Dask graph, as after subtracting a mean or rechunking, so "
                f"this plan would do that work up to {repeats:,.0f} times; open the data with af.open_dataset in "
                "place of Dask, and run the same code on that"
            )

    def __getstate__(self) -> dict[str, Any]:
        try:
            pickled = self._variable if isinstance(self._variable, bytes) else pickling.dumps(self._variable)
        except Exception as error:
            raise PlanError(f"{self.url} cannot be sent to workers ({error}); open it by its path or URL") from error
        kept = {name: value for name, value in vars(self).items() if name != "_dask"}
        return {**kept, "_variable": pickled, "_known": {}}


def foreign_view(name: str, variable: Any, dtype: np.dtype[Any] | None = None) -> View:
    """If the variable is from the output of a plan, the view names that plan's operation, which then runs first."""
    layer = variable._data
    while not hasattr(layer, "view") and hasattr(layer, "array"):
        layer = layer.array
    producer = layer.view.producer if isinstance(getattr(layer, "view", None), View) else None
    (volume := ForeignVolume(name, variable, dtype)).warn_of_repeats()
    return replace(View.of(volume), producer=getattr(producer, "bundle", None) and producer)


def _chunks(variable: Any) -> Index | None:
    if variable.chunks is not None:
        return tuple(max(sizes) for sizes in variable.chunks)
    preferred = variable.encoding.get("preferred_chunks") or {}
    sizes = [preferred.get(dim, 0) for dim in variable.dims]
    return tuple(int(np.max(size)) for size in sizes) if sizes and all(sizes) else None


def _version(values: NDArray[Any]) -> Version:
    if values.dtype.hasobject:
        return digest(values.tolist())
    return checksum(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
