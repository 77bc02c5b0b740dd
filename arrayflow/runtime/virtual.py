"""An array that a function makes on demand."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from arrayflow.array.casting import cast
from arrayflow.array.creating import blank_spec
from arrayflow.array.handle import Array
from arrayflow.array.masked import unmasked
from arrayflow.array.patches import as_slices
from arrayflow.array.specs import check_keywords, derive_spec
from arrayflow.array.strips import pieces
from arrayflow.array.trace import Trace
from arrayflow.array.view import Part, View
from arrayflow.errors import ConfigError
from arrayflow.expr.functions import FunctionVolume, UserFunction
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Box, Grid, Ranges
from arrayflow.geometry.axes import PerAxis
from arrayflow.identity.encoding import digest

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
    """Make a read-only array whose chunks a function computes when they are read.

    Args:
        fn: Gets the absolute Box of a chunk, and returns its values, or one value for all of it. It must be
            deterministic. The Arrays that it captures count as inputs of the plans that read the result.
        shape: The number of elements along each axis.
        dtype: The dtype that the function's results are cast to.
        chunks: The shape of the boxes that `fn` gets. By default, as for `af.create`.
        version: Stands for the function in plans. By default they go by its fingerprint, as `map_blocks` does.
        **coordinates: `dims`, `origin`, `voxel_size`, `units`, `translation`, `kind` and `fill_value`, as for
            `af.create`.

    Returns:
        A lazy Array.

    Example:
        >>> squares = af.virtual(lambda box: np.arange(box.start[0], box.stop[0]) ** 2, 10**6, "int64", chunks=100)
        >>> squares[1000:1002].read().tolist()
        [1000000, 1002001]
    """
    check_keywords("af.virtual", coordinates, _KEYWORDS)
    if not callable(fn):
        raise ConfigError("the first argument of af.virtual must be a function of a Box")
    spec = replace(
        derive_spec(blank_spec(shape, dtype), {**coordinates, "chunks": chunks}), format="virtual", keeps_chunks=True
    )
    return Array(View.of(Virtual(fn, spec, version)))


class Virtual(FunctionVolume):
    def __init__(self, function: Callable[[Box], ArrayLike], spec: Spec, version: str | int | None) -> None:
        self.spec, self.function = spec, UserFunction(function, version=version, is_hashed_alone=True)
        self.url = f"<virtual {getattr(function, '__name__', 'array')}>"
        self.identity = digest(self.url, spec.box, spec.chunks, str(spec.dtype))

    @property
    def inputs(self) -> tuple[View, ...]:  # type: ignore[override]
        return self.function.captured

    @property
    def functions(self) -> list[UserFunction]:
        return [self.function]

    def meaning(self, own: Container[str] = ()) -> tuple[object, ...]:
        return self.identity, self.function.latest_version(), [view.volume.meaning() for view in self.inputs]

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
            result = self.function(trace, None, box)
            if result is None or np.shape(result) not in (box.shape, ()):
                found = "None" if result is None else f"shape {np.shape(result)}"
                raise ConfigError(f"the function of {self.url} returned {found} for {box}; return shape {box.shape}")
            values = np.broadcast_to(cast(unmasked(result), self.spec.dtype, self.url), box.shape)
            out[piece.places] = values[as_slices(piece.ranges)]
