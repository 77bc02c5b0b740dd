"""An array that a function makes on demand."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from arrayflow.array.casting import cast
from arrayflow.array.creating import blank_spec
from arrayflow.array.handle import Array, view_of
from arrayflow.array.patches import as_slices
from arrayflow.array.specs import check_keywords, derive_spec
from arrayflow.array.strips import pieces
from arrayflow.array.trace import AMBIENT, Trace
from arrayflow.array.view import Part, View
from arrayflow.array.volume import Volume
from arrayflow.errors import ConfigError, PlanError
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Grid, Ranges
from arrayflow.geometry.axes import PerAxis
from arrayflow.identity.encoding import digest
from arrayflow.runtime.fingerprint import checked_fingerprint
from arrayflow.runtime.functions import UserFunction

_KEYWORDS = ("dims", "origin", "voxel_size", "units", "translation", "kind", "fill_value")


def virtual(
    fn: Callable[[Box], ArrayLike],
    shape: int | Sequence[int],
    dtype: DTypeLike,
    chunks: PerAxis[int] | None = None,
    *,
    version: str | int | None = None,
    **coordinates: Any,
) -> Array:
    """A read-only array whose chunks `fn(box)` makes when they are read, from their absolute Box.

    Args:
        fn: must be deterministic. A plan knows it by `version`, or else by its fingerprint when the plan is built.
            The Arrays that it captures count as inputs.
        coordinates: dims, origin, voxel_size, units, translation, kind and fill_value, as for `af.create`.
    """
    check_keywords("af.virtual", coordinates, _KEYWORDS)
    if not callable(fn):
        raise ConfigError("the first argument of af.virtual must be a function of a Box")
    spec = replace(
        derive_spec(blank_spec(shape, dtype), {**coordinates, "chunks": chunks}), format="virtual", keeps_chunks=True
    )
    return Array(View.of(Virtual(fn, spec, version)))


class Virtual(Volume):
    is_computed = True

    def __init__(self, function: Callable[[Box], ArrayLike], spec: Spec, version: str | int | None) -> None:
        self.spec, self._function, self._version = spec, UserFunction(function), version
        captured: list[Array] = []
        with suppress(PlanError):  # If it needs a version, a plan says so.
            checked_fingerprint(function, captured)
        self.inputs = tuple(map(view_of, captured))
        self.url = f"<virtual {getattr(function, '__name__', 'array')}>"
        self.identity = digest(self.url, spec.box, spec.chunks, str(spec.dtype))

    def meaning(self, own: Container[str] = ()) -> tuple[object, ...]:
        version = checked_fingerprint(self._function.load()) if self._version is None else str(self._version)
        return self.identity, version, [view.volume.meaning() for view in self.inputs]

    def under(self, ranges: Ranges) -> list[Part]:
        return [(view, view.box) for view in self.inputs]

    @property
    def read_overhead(self) -> int:
        return 3 * math.prod(self.spec.chunks) * self.spec.dtype.itemsize

    def load(self, ranges: Ranges, out: NDArray[Any], trace: Trace) -> None:
        grid = Grid.over(self.spec.box, self.spec.chunks)
        for piece in pieces(ranges, grid.cell)[1]:
            trace.check()
            box = grid.box(piece.cell)
            result = self._call(box, trace)
            if result is None or np.shape(result) not in (box.shape, ()):
                found = "None" if result is None else f"shape {np.shape(result)}"
                raise ConfigError(f"the function of {self.url} returned {found} for {box}; return shape {box.shape}")
            values = np.broadcast_to(cast(np.asarray(result), self.spec.dtype, self.url), box.shape)
            out[piece.places] = values[as_slices(piece.ranges)]

    def _call(self, box: Box, trace: Trace) -> ArrayLike | None:
        own = Trace(threads=1)
        own.needs_latest, token = trace.needs_latest, AMBIENT.set(own)
        try:
            result: Any = self._function(box)
            values = None if result is None else np.asarray(result)
        finally:
            AMBIENT.reset(token)
        for identity in {volume.identity for view in self.inputs for volume in view.volumes} & set(own.seen):
            trace.saw(identity, own.seen[identity])
        return values
